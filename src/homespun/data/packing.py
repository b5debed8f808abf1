"""Dividing a step's examples into micro-batches: packed, with their prefixes shared, or padded to buckets."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from homespun.data.batching import (
    IGNORE_INDEX,
    PAD_MULTIPLE,
    Batch,
    Example,
    are_siblings,
    by_row,
    count_tokens,
    shared_length,
    shared_lengths,
    target_weights,
)
from homespun.units import round_up

# Where prefixes are shared, a micro-batch's whole sequences may have this many times the tokens that it has room for.
# One mixer at a time sees them all, so this bounds its temporaries.
MAX_SHARING = 4
MIN_SAVING = 1 / 32  # different rows share their prefixes only if that saves over this share of their tokens

Group = list[Example]  # of one row, which go in one micro-batch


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


def common_prefix(examples: Sequence[Example]) -> float:
    """How many tokens the average row after the first would save if all of these were in one micro-batch."""
    rows = _by_tokens(by_row(examples))
    return sum(_common_prefixes(rows)) / max(len(rows) - 1, 1)


def _groups(examples: Sequence[Example], size: Callable[[Group], int], capacity: int) -> list[Group]:
    """The examples of each row, cut into several groups only where they are too many for a micro-batch."""
    groups: list[Group] = []
    for example in examples:
        if groups and are_siblings(groups[-1][-1], example) and size([*groups[-1], example]) <= capacity:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups


def _by_tokens(groups: list[Group]) -> list[Group]:
    """In lexicographic order, where each has its longest common prefix with a neighbor."""
    return sorted(groups, key=lambda group: group[0].inputs.astype(np.int32, copy=False).tobytes())


def _common_prefixes(groups: list[Group]) -> list[int]:
    """For each group, the tokens that it shares with the one before."""
    return [0, *(shared_length(before[-1], group[0], across_rows=True) for before, group in pairwise(groups))]


def _computed_tokens(examples: Sequence[Example], share: bool, across_rows: bool = False) -> int:
    return count_tokens(examples) - (sum(shared_lengths(examples, across_rows)) if share else 0)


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
            added = size - shared_length(examples[-1], group[0], across_rows=True)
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
        weights=np.pad(target_weights(example), (0, count)),
        padding=example.padding + count,
    )
