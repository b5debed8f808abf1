"""Examples, and how a step's examples are divided into micro-batches."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from homespun.storage.safetensors_io import Array
from homespun.units import round_up

IGNORE_INDEX = -1  # the target of a position that is not trained on
NO_ROW = -1  # the row of a sequence that only fills a micro-batch
PAD_MULTIPLE = 32  # sizes are rounded up to this, because every distinct shape leaves kernels and buffers in a cache
# Where prefixes are shared, a micro-batch's whole sequences may have this many times the tokens that it has room for.
# One mixer at a time sees them all, so this bounds its temporaries.
MAX_SHARING = 4
MIN_SAVING = 1 / 32  # different rows share their prefixes only if that saves over this share of their tokens
GOLDEN_RATIO_32 = 0x9E3779B1  # 2**32 / phi, the multiplier of Fibonacci hashing


class ImageRef(NamedTuple):
    """An image file, and the size at which the model sees it: in tokens for Qwen, in tiles for SmolVLM."""

    path: str
    rows: int
    columns: int


class SoftTargets(NamedTuple):
    """Several tokens at each trained position, in place of its one target. Both are (trained positions, k)."""

    ids: Array  # distinct within a position
    weights: Array  # float32: the factor on each one's cross entropy, of either sign


ExampleKey = tuple[int, int]  # an example's row and branch


class Example(NamedTuple):
    """One sequence. `targets[i]` is the token to predict after `inputs[i]`, or IGNORE_INDEX."""

    inputs: Array  # (length,)
    targets: Array  # (length,)
    weights: Array | None = None  # (length,): the factor on each target's cross entropy. None means 1 for all
    dropout_seed: int = 0  # so that its dropout does not depend on which device or micro-batch computes it
    row: int = 0  # the index of its row among those of its step
    image_refs: tuple[ImageRef, ...] = ()
    padding: int = 0  # how many of its last tokens only fill the micro-batch
    branch: int = 0  # counts the examples of one row from 0. They follow each other, and are answers to one prompt
    source: int = 0  # the index of its row in its dataset
    soft_targets: SoftTargets | None = None  # with these, `targets` only says which positions are trained

    @property
    def key(self) -> ExampleKey:
        return self.row, self.branch


Group = list[Example]  # of one row, which go in one micro-batch


class LossTargets(NamedTuple):
    """The positions of a batch at which the head is computed. Each array is (positions,).

    The first `real` of them are trained on. The rest repeat the last one with weight 0, to keep the shapes few.
    """

    positions: Array  # indices into the batch's tokens
    targets: Array
    weights: Array  # float32
    real: int
    soft: SoftTargets | None = None  # (positions, k), padded in the same way. They take the place of the two above

    def scaled_weights(self, scale: float) -> Array:
        """The derivative of `scale` times the weighted loss by each cross entropy, or by each soft target's."""
        weights = self.soft.weights if self.soft else self.weights
        return (weights.astype(np.float64) * scale).astype(np.float32)


class DistinctTokens(NamedTuple):
    """The tokens of a batch that are computed. Each of the others repeats one of them, and has its activations."""

    indices: Array  # (distinct tokens,): into the batch's tokens, ascending
    inverse: Array  # (tokens,): for each of the batch's tokens, the distinct one that stands for it

    def total(self, by_token: Array) -> Array:
        """For each distinct token, the float32 sum of `by_token` over those that it stands for."""
        return np.bincount(self.inverse, by_token, len(self.indices)).astype(np.float32)


@dataclass(frozen=True)
class Batch:
    """A micro-batch: sequences laid end to end. None attends to another, and each counts its positions from 0."""

    inputs: Array  # (tokens,)
    targets: Array  # (tokens,)
    weights: Array  # (tokens,)
    lengths: tuple[int, ...]  # of each sequence, as are the next four
    unpadded_lengths: tuple[int, ...]
    dropout_seeds: tuple[int, ...]
    rows: tuple[int, ...]
    branches: tuple[int, ...]
    image_refs: tuple[ImageRef, ...]  # of all sequences, in order
    # (experts,): what the load-balancing loss adds to the gradient of the routers' probabilities, at each token of
    # `balanced_tokens`. It is scaled already.
    router_grads: Array | None = None
    soft_targets: SoftTargets | None = None  # of all sequences, in order
    # From the cross entropies at the trained positions, as `Engine.score` gives them, to their weights. These take the
    # place of the batch's own. An engine calls it once, between its forward and its backward pass.
    weigh: Callable[[Array], Array] | None = None
    # For each sequence, how many of its first tokens repeat those of the one before it. Empty where none does.
    shared: tuple[int, ...] = ()

    @classmethod
    def of(cls, examples: Sequence[Example], share: bool = False, across_rows: bool = False) -> "Batch":
        """With `share`, the batch says which tokens of a row's examples need not be computed again.

        With `across_rows` as well, so it does of the prompts of different rows.
        """
        shared = _shared_lengths(examples, across_rows) if share else ()
        return cls(
            inputs=np.concatenate([example.inputs for example in examples]),
            targets=np.concatenate([example.targets for example in examples]),
            weights=np.concatenate([_weights(example) for example in examples], dtype=np.float32),
            lengths=tuple(len(example.inputs) for example in examples),
            unpadded_lengths=tuple(len(example.inputs) - example.padding for example in examples),
            dropout_seeds=tuple(example.dropout_seed for example in examples),
            rows=tuple(example.row for example in examples),
            branches=tuple(example.branch for example in examples),
            image_refs=tuple(image for example in examples for image in example.image_refs),
            soft_targets=_joined_soft_targets(examples),
            shared=shared if any(shared) else (),
        )

    @classmethod
    def empty(cls) -> "Batch":
        """A batch that trains on nothing."""
        inputs = np.zeros(PAD_MULTIPLE, np.int32)
        targets = np.full(PAD_MULTIPLE, IGNORE_INDEX, np.int32)
        return cls.of([Example(inputs, targets, row=NO_ROW)])

    @property
    def keys(self) -> list[ExampleKey]:
        return list(zip(self.rows, self.branches, strict=True))

    @property
    def computed_tokens(self) -> int:
        return len(self.inputs) - sum(self.shared)

    def distinct_tokens(self) -> DistinctTokens | None:
        """None if no token is shared."""
        if not self.shared:
            return None
        is_distinct = self.positions() >= np.repeat(self.shared, self.lengths)
        inverse = np.cumsum(is_distinct) - 1
        starts = np.cumsum((0, *self.lengths[:-1]))
        for (before, start), count in zip(pairwise(starts), self.shared[1:], strict=True):
            inverse[start : start + count] = inverse[before : before + count]
        return DistinctTokens(np.flatnonzero(is_distinct), inverse)

    def by_sequence(self, values: Array) -> list[Array]:
        """Divide an array that has an entry for each trained position."""
        trained_so_far = np.cumsum(self.targets != IGNORE_INDEX)
        return np.split(values, trained_so_far[np.cumsum(self.lengths)[:-1] - 1])

    def with_weights(self, weights: Array) -> "Batch":
        """`weights` has an entry for each trained position: a number, or with soft targets k of them."""
        if self.soft_targets:
            return replace(self, soft_targets=self.soft_targets._replace(weights=weights), weigh=None)
        by_token = np.zeros(len(self.targets), np.float32)
        by_token[self.targets != IGNORE_INDEX] = weights
        return replace(self, weights=by_token, weigh=None)

    def positions(self) -> Array:
        """Each token's position within its own sequence."""
        return np.concatenate([np.arange(length) for length in self.lengths])

    def noise(self) -> Array:
        """A pseudo-random int32 for each token, from which its dropout mask follows."""
        seeds = np.repeat(self.dropout_seeds, self.lengths)
        return ((seeds + self.positions()) * GOLDEN_RATIO_32).astype(np.int32)

    def balanced_tokens(self) -> Array:
        """Whether the load-balancing loss counts each token. It leaves out padding, and sequences with no target."""
        targets = np.split(self.targets, np.cumsum(self.lengths)[:-1])
        has_target = [(sequence != IGNORE_INDEX).any() for sequence in targets]
        return self.positions() < np.repeat(np.where(has_target, self.unpadded_lengths, 0), self.lengths)

    def loss_targets(self) -> LossTargets:
        trained = np.flatnonzero(self.targets != IGNORE_INDEX)
        padding = min(round_up(len(trained), PAD_MULTIPLE), len(self.targets)) - len(trained)
        positions = np.pad(trained, (0, padding), "edge")
        soft = None
        if self.soft_targets:
            ids, weights = self.soft_targets
            rows = ((0, padding), (0, 0))
            soft = SoftTargets(np.pad(ids.astype(np.int64), rows, "edge"), np.pad(weights.astype(np.float32), rows))
        return LossTargets(
            positions=positions,
            targets=self.targets[positions].astype(np.int64),
            weights=np.pad(self.weights[trained], (0, padding)),
            real=len(trained),
            soft=soft,
        )


def split_micro_batches(
    examples: Sequence[Example], rows: int, row_length: int, pack: bool, share: bool = False, row_sharing: float = 0
) -> list[Batch]:
    """Micro-batches of at most `rows` x `row_length` tokens, the largest first.

    A row's examples stay together if they fit.
    With `pack`, sequences of different lengths share a micro-batch. Without it, they are padded to length buckets.
    With `share` as well, the prefix that a row's examples have in common is computed once, and counts once.
    With `row_sharing` too, so is a prefix of different rows. See the field of that name in ExecutionConfig.
    """
    capacity = rows * row_length
    if pack and share and row_sharing:
        groups = _by_tokens(_groups(examples, partial(_packed_size, share=True), capacity))
        if sum(_common_prefixes(groups)) > MIN_SAVING * count_tokens(examples):
            return _pack_by_prefix(groups, capacity, row_sharing)
    if all(len(example.inputs) == row_length and not example.branch for example in examples):
        return [Batch.of(examples[start : start + rows]) for start in range(0, len(examples), rows)]
    if pack:
        return _pack(_groups(examples, partial(_packed_size, share=share), capacity), capacity, share)
    return _pad_to_buckets(_groups(examples, partial(_padded_size, row_length=row_length), capacity), rows, row_length)


def bucket(length: int) -> int:
    """The padded length. There are four buckets for each doubling, so padding averages under a tenth of a long row."""
    eighth_of_next_power = 1 << max((length - 1).bit_length() - 3, 0)
    return round_up(length, max(PAD_MULTIPLE, eighth_of_next_power))


def by_row(examples: Sequence[Example]) -> list[list[Example]]:
    """The examples of each row together. A row begins at each branch 0."""
    rows: list[list[Example]] = []
    for example in examples:
        if example.branch == 0 or not rows:
            rows.append([])
        rows[-1].append(example)
    return rows


def numbered(examples: Sequence[Example]) -> list[Example]:
    """With each one's `row` set, by which its scores are found again after batching has changed the order."""
    return [example._replace(row=index) for index, row in enumerate(by_row(examples)) for example in row]


def common_prefix(examples: Sequence[Example]) -> float:
    """How many tokens the average row after the first would save if all of these were in one micro-batch."""
    rows = _by_tokens(by_row(examples))
    return sum(_common_prefixes(rows)) / max(len(rows) - 1, 1)


def count_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.inputs) for example in examples)


def trained_tokens(examples: Sequence[Example]) -> int:
    return sum(int((example.targets != IGNORE_INDEX).sum()) for example in examples)


def _groups(examples: Sequence[Example], size: Callable[[Group], int], capacity: int) -> list[Group]:
    """The examples of each row, cut into several groups only where they are too many for a micro-batch."""
    groups: list[Group] = []
    for example in examples:
        if groups and _are_siblings(groups[-1][-1], example) and size([*groups[-1], example]) <= capacity:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups


def _are_siblings(before: Example, example: Example) -> bool:
    return example.row == before.row and example.branch > before.branch


def _shared_lengths(examples: Sequence[Example], across_rows: bool = False) -> tuple[int, ...]:
    return 0, *(_shared_length(before, example, across_rows) for before, example in pairwise(examples))


def _shared_length(before: Example, example: Example, across_rows: bool) -> int:
    """Each sequence keeps at least its last token for itself, and its trained ones if it begins another row.

    So however many rows share a prompt, the head has no more positions than there are tokens to compute.
    """
    are_siblings = _are_siblings(before, example)
    if not (are_siblings or across_rows) or before.dropout_seed != example.dropout_seed or example.image_refs:
        return 0
    limit = min(len(before.inputs) - before.padding, len(example.inputs) - example.padding - 1)
    is_own = before.inputs[:limit] != example.inputs[:limit]
    if not are_siblings:
        is_own |= example.targets[:limit] != IGNORE_INDEX
    return int(is_own.argmax()) if is_own.any() else limit


def _by_tokens(groups: list[Group]) -> list[Group]:
    """In lexicographic order, where each has its longest common prefix with a neighbor."""
    return sorted(groups, key=lambda group: group[0].inputs.astype(np.int32, copy=False).tobytes())


def _common_prefixes(groups: list[Group]) -> list[int]:
    """For each group, the tokens that it shares with the one before."""
    return [0, *(_shared_length(before[-1], group[0], across_rows=True) for before, group in pairwise(groups))]


def _computed_tokens(examples: Sequence[Example], share: bool, across_rows: bool = False) -> int:
    return count_tokens(examples) - (sum(_shared_lengths(examples, across_rows)) if share else 0)


def _packed_size(group: Group, share: bool) -> int:
    return max(_computed_tokens(group, share), -(-count_tokens(group) // MAX_SHARING))


def _longest(group: Group) -> int:
    return max(len(example.inputs) for example in group)


def _padded_size(group: Group, row_length: int) -> int:
    return len(group) * min(bucket(_longest(group)), row_length)


def _pack(groups: list[Group], capacity: int, share: bool) -> list[Batch]:
    """First-fit decreasing: each group goes in the first micro-batch that has room for it."""
    sized = sorted(((_packed_size(group, share), group) for group in groups), key=lambda pair: -pair[0])
    bins: list[list[Example]] = []
    filled: list[int] = []
    for size, group in sized:
        for index, used in enumerate(filled):
            if used + size <= capacity:
                bins[index] += group
                filled[index] += size
                break
        else:
            bins.append(list(group))
            filled.append(size)
    return [_padded_batch(examples, capacity, share) for examples in bins]


def _pack_by_prefix(groups: list[Group], capacity: int, row_sharing: float) -> list[Batch]:
    """First fit, for groups in the order of their tokens. Each takes room only for what it adds to a micro-batch."""
    bins: list[list[Example]] = []
    computed: list[int] = []
    whole: list[int] = []
    for group, most_shared in zip(groups, _common_prefixes(groups), strict=True):
        size, whole_size = _computed_tokens(group, share=True), count_tokens(group)
        for index, examples in enumerate(bins):
            if computed[index] + size - most_shared > capacity or whole[index] + whole_size > row_sharing * capacity:
                continue
            added = size - _shared_length(examples[-1], group[0], across_rows=True)
            if computed[index] + added <= capacity:
                examples += group
                computed[index] += added
                whole[index] += whole_size
                break
        else:
            bins.append(list(group))
            computed.append(size)
            whole.append(whole_size)
    batches = [_padded_batch(examples, capacity, share=True, across_rows=True) for examples in bins]
    return sorted(batches, key=lambda batch: -batch.computed_tokens)


def _padded_batch(examples: list[Example], capacity: int, share: bool, across_rows: bool = False) -> Batch:
    tokens = _computed_tokens(examples, share, across_rows)
    last = _pad(examples[-1], min(round_up(tokens, PAD_MULTIPLE), capacity) - tokens)
    return Batch.of([*examples[:-1], last], share, across_rows)


def _pad_to_buckets(groups: list[Group], rows: int, row_length: int) -> list[Batch]:
    """For attention that takes only rows of one length. The groups of one bucket share a micro-batch."""
    batches = []
    remaining = sorted(groups, key=lambda group: -_longest(group))
    while remaining:
        length = min(bucket(_longest(remaining[0])), row_length)
        room = rows * row_length // length
        candidates = remaining[: bisect_right(list(accumulate(map(len, remaining[:room]))), room)]
        in_bucket = sum(bucket(_longest(group)) >= length for group in candidates)
        count = 1 << (in_bucket.bit_length() - 1)  # rounded down to a power of two, to keep the shapes few
        examples = [example for group in remaining[:count] for example in group]
        batches.append(Batch.of([_pad(example, length - len(example.inputs)) for example in examples]))
        remaining = remaining[count:]
    return batches


def _pad(example: Example, count: int) -> Example:
    """Padding follows the example, so causal attention hides it from every real token."""
    return example._replace(
        inputs=np.pad(example.inputs, (0, count)),
        targets=np.pad(example.targets, (0, count), constant_values=IGNORE_INDEX),
        weights=np.pad(_weights(example), (0, count)),
        padding=example.padding + count,
    )


def _joined_soft_targets(examples: Sequence[Example]) -> SoftTargets | None:
    parts = [example.soft_targets for example in examples if example.soft_targets]
    if not parts:
        return None
    return SoftTargets(np.concatenate([part.ids for part in parts]), np.concatenate([part.weights for part in parts]))


def _weights(example: Example) -> Array:
    return np.ones(len(example.inputs), np.float32) if example.weights is None else example.weights
