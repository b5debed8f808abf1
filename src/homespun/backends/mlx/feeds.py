"""The tokens of one forward pass of generation, which come from many sequences.

They lie end to end in one row, so each matrix is read once for all of them. Whatever mixes tokens takes them by groups:
the sequences that gain one token are a batch together, and each chunk of a prompt is a batch by itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from homespun.backends.mlx.block_attention import BlockSparseAttention
from homespun.backends.mlx.sequences import Sequences
from homespun.model.block_mask import BlockMask
from homespun.model.layers import AttentionConfig


@dataclass(frozen=True)
class FeedGroup:
    slots: tuple[int, ...]  # in ascending order
    starts: tuple[int, ...]  # how many tokens each slot held before
    length: int  # how many each gains
    block_masks: Mapping[AttentionConfig, BlockMask]  # empty where attention is fused

    @cached_property
    def span(self) -> slice:
        """The cache's rows that it attends to. Those of other slots are among them, as leaving them out is a copy."""
        return slice(self.slots[0], self.slots[-1] + 1)

    @cached_property
    def end(self) -> int:
        """The length of its longest sequence."""
        return max(self.starts) + self.length

    def to_span(self, x: mx.array) -> mx.array:
        """From a row for each of its slots to one for each in the span. The others repeat a neighbour."""
        return x if self._fills_span else x[self._row_by_slot]

    def from_span(self, x: mx.array) -> mx.array:
        return x if self._fills_span else x[self._rows_in_span]

    @cached_property
    def _fills_span(self) -> bool:
        return self.slots[-1] - self.slots[0] < len(self.slots)

    @cached_property
    def _row_by_slot(self) -> mx.array:
        return mx.array(np.searchsorted(self.slots, range(self.span.start, self.span.stop)))

    @cached_property
    def _rows_in_span(self) -> mx.array:
        return mx.array([slot - self.slots[0] for slot in self.slots])


class CacheWrites(NamedTuple):
    tokens: mx.array | None  # those that are stored, or None for all. A window forgets the start of a long chunk
    indices: tuple[mx.array, ...]  # of the slot, the head and the place, each (tokens, kv_heads)


class Feeds(Sequences):
    def __init__(self, groups: Sequence[FeedGroup], first_positions: Mapping[int, int]) -> None:
        """`first_positions` are RoPE's, by slot."""
        self.groups = groups
        # These have an entry for each sequence, in the order of the row.
        self.slots = [slot for group in groups for slot in group.slots]
        self.lengths = tuple(group.length for group in groups for _ in group.slots)
        self.first_positions = tuple(first_positions[slot] for slot in self.slots)

        # Equal layers share their index arrays.
        self.blockwise = cache(BlockSparseAttention)
        self._writes: dict[tuple[int, int | None], CacheWrites] = {}
        self._key_masks: dict[tuple[int, int], mx.array] = {}

    def split(self, x: mx.array) -> list[mx.array]:
        """From (1, tokens, ...) to (sequences, length, ...) for each group."""
        if len(self.slots) == 1:
            return [x]
        ends = list(accumulate(len(group.slots) * group.length for group in self.groups))
        pieces = mx.split(x, ends[:-1], 1) if len(ends) > 1 else [x]
        shapes = [(len(group.slots), group.length, *x.shape[2:]) for group in self.groups]
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def join(self, pieces: Sequence[mx.array]) -> mx.array:
        if len(self.slots) == 1:
            return pieces[0]
        return mx.concatenate([piece.reshape(1, -1, *piece.shape[2:]) for piece in pieces], 1)

    def last_tokens(self, x: mx.array) -> mx.array:
        """From (1, tokens, width) to (sequences, width)."""
        return _take_rows(x[0], [end - 1 for end in accumulate(self.lengths)])

    def cache_writes(self, kv_heads: int, window: int | None) -> CacheWrites:
        if (kv_heads, window) not in self._writes:
            self._writes[kv_heads, window] = self._cache_writes(kv_heads, window)
        return self._writes[kv_heads, window]

    def key_mask(self, group: FeedGroup, keys: int) -> mx.array | None:
        """(span, 1, 1, keys): the places in the cache that each sequence has filled. None if all have filled all."""
        if len(group.slots) == 1 or min(group.starts) + 1 >= keys:
            return None
        if (group.slots[0], keys) not in self._key_masks:
            last = np.zeros(group.span.stop, np.int32)  # the slots that it skips see one key, which Metal reads alone
            last[list(group.slots)] = group.starts
            self._key_masks[group.slots[0], keys] = mx.array(np.arange(keys) <= last[group.span, None, None, None])
        return self._key_masks[group.slots[0], keys]

    def _cache_writes(self, kv_heads: int, window: int | None) -> CacheWrites:
        starts = np.array([start for group in self.groups for start in group.starts])
        slots = np.repeat(self.slots, self.lengths)
        places = np.repeat(starts, self.lengths) + np.concatenate([np.arange(length) for length in self.lengths])
        tokens = None
        if window and max(self.lengths) > window:
            is_stored = places >= np.repeat(starts + self.lengths, self.lengths) - window
            tokens = mx.array(np.flatnonzero(is_stored))
            slots, places = slots[is_stored], places[is_stored]
        if window:
            places %= window
        indices = np.broadcast_arrays(slots[:, None], np.arange(kv_heads), places[:, None])
        return CacheWrites(tokens, tuple(mx.array(index.astype(np.int32)) for index in indices))


def rows_of(wanted: Sequence[int], slots: Sequence[int], pieces: list[mx.array]) -> mx.array:
    """The `wanted` slots' rows, where the pieces between them have a row for each of `slots`."""
    return _take_rows(mx.concatenate(pieces), list(map(slots.index, wanted)))


def _take_rows(x: mx.array, rows: Sequence[int]) -> mx.array:
    """Neighbouring rows are a view, which costs no kernel."""
    span = range(rows[0], rows[0] + len(rows))
    return x[span.start : span.stop] if list(rows) == list(span) else x[mx.array(rows)]
