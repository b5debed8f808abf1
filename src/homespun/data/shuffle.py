"""The order of the data. It needs no state and no table, so a batch is a pure function of the seed and the step.

Stored runs resume by recomputing this order, so neither the constants nor the hashed text may change.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from homespun.data.stored_rows import source_name
from homespun.errors import InputError

FEISTEL_ROUNDS = 6  # four make a pseudo-random permutation in theory; the other two are a margin for small counts
DRAWS_PER_CYCLE = 10_000  # a mixture repeats after about this many draws, so its weights hold to 1 part in 10,000


def shuffled(index: int, count: int, seed: int, epoch: int) -> int:
    """Where a pseudo-random permutation of range(count) sends `index`.

    A Feistel network permutes all numbers of an even number of bits. Applying it again until the result is below
    `count` ("cycle walking") leaves a permutation of range(count).
    """
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & half_mask
        for feistel_round in range(FEISTEL_ROUNDS):
            digest = hashlib.blake2b(f"{seed} {epoch} {feistel_round} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest, "little") & half_mask)
        index = (left << half_bits) | right
        if index < count:
            return index


def mixed(position: int, ends: Sequence[int], weights: tuple[float, ...], seed: int) -> int:
    """The index of the example at `position` in an endless mixture of sources.

    The sources lie end to end, and `ends` has the index at which each one ends. Each goes through its own epochs.
    """
    cycle = _mixture_cycle(weights)
    finished_cycles, offset = divmod(position, len(cycle.draws))
    source, earlier_draws = cycle.draws[offset]

    # In a run of the first release, a tiny source may have no example of its own. It then uses its neighbour's.
    start = ends[source - 1] if source > 0 else 0
    start = min(start, ends[-1] - 1)
    size = max(ends[source] - start, 1)

    epoch, index = divmod(finished_cycles * cycle.counts[source] + earlier_draws, size)
    return start + shuffled(index, size, seed + source, epoch)


def ends_of_sources(file_ends: Sequence[int], file_counts: Sequence[int], sources: Sequence[str]) -> tuple[int, ...]:
    """Where each source of a mixture ends in the token file. The arguments are those of `Dataset.with_mix`."""
    ends = tuple(file_ends[count - 1] for count in file_counts)
    start = 0
    for source, end in zip(sources, ends, strict=True):
        if end == start:
            raise InputError(
                f"mix gives {source_name(source)} a weight, but it adds no rows. Remove it from --data and --mix."
            )
        start = end
    return ends


class _Draw(NamedTuple):
    source: int
    earlier_draws: int  # from the same source, in this cycle


class _MixtureCycle(NamedTuple):
    draws: list[_Draw]
    counts: list[int]  # how many of the draws each source has


@cache
def _mixture_cycle(weights: tuple[float, ...]) -> _MixtureCycle:
    """Each source's draws are evenly spaced, so that even a single batch has about the right proportions."""
    counts = [max(1, round(DRAWS_PER_CYCLE * weight / sum(weights))) for weight in weights]
    draws = [_Draw(source, earlier) for source, count in enumerate(counts) for earlier in range(count)]
    draws.sort(key=lambda draw: (draw.earlier_draws + 0.5) / counts[draw.source])
    return _MixtureCycle(draws, counts)
