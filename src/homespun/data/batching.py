"""Examples, and the micro-batch that an engine takes. packing.py divides a step's examples into those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from homespun.storage.safetensors_io import Array
from homespun.units import round_up

IGNORE_INDEX = -1  # the target of a position that is not trained on
NO_ROW = -1  # the row of a sequence that only fills a micro-batch
PAD_MULTIPLE = 32  # sizes are rounded up to this, because every distinct shape leaves kernels and buffers in a cache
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
        shared = shared_lengths(examples, across_rows) if share else ()
        return cls(
            inputs=np.concatenate([example.inputs for example in examples]),
            targets=np.concatenate([example.targets for example in examples]),
            weights=np.concatenate([target_weights(example) for example in examples], dtype=np.float32),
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


def count_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.inputs) for example in examples)


def trained_tokens(examples: Sequence[Example]) -> int:
    return sum(int((example.targets != IGNORE_INDEX).sum()) for example in examples)


def are_siblings(before: Example, example: Example) -> bool:
    return example.row == before.row and example.branch > before.branch


def shared_lengths(examples: Sequence[Example], across_rows: bool = False) -> tuple[int, ...]:
    return 0, *(shared_length(before, example, across_rows) for before, example in pairwise(examples))


def shared_length(before: Example, example: Example, across_rows: bool) -> int:
    """Each sequence keeps at least its last token for itself, and its trained ones if it begins another row.

    So however many rows share a prompt, the head has no more positions than there are tokens to compute.
    """
    in_one_row = are_siblings(before, example)
    if not (in_one_row or across_rows) or before.dropout_seed != example.dropout_seed or example.image_refs:
        return 0
    limit = min(len(before.inputs) - before.padding, len(example.inputs) - example.padding - 1)
    is_own = before.inputs[:limit] != example.inputs[:limit]
    if not in_one_row:
        is_own |= example.targets[:limit] != IGNORE_INDEX
    return int(is_own.argmax()) if is_own.any() else limit


def _joined_soft_targets(examples: Sequence[Example]) -> SoftTargets | None:
    parts = [example.soft_targets for example in examples if example.soft_targets]
    if not parts:
        return None
    return SoftTargets(np.concatenate([part.ids for part in parts]), np.concatenate([part.weights for part in parts]))


def target_weights(example: Example) -> Array:
    return np.ones(len(example.inputs), np.float32) if example.weights is None else example.weights
