"""What one layer of our decoder remembers of the sequences that are being generated."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from homespun.backends.batch_generation import CacheShape
from homespun.backends.mlx.batched_states import BatchedStates
from homespun.backends.mlx.feeds import FeedGroup, Feeds


class KeyValueCache:
    """An attention layer's keys and values, with a row for each slot. Under a window, each row is a ring.

    MLX writes in place only to an array that nothing else holds, and a GPU holds what it reads until its work ends.
    So a forward pass writes once, before it reads, and no view of the cache outlives the pass.
    """

    def __init__(self, slots: int, capacity: int, window: int | None) -> None:
        self.window = window
        self.max_rows = slots
        self.max_length = min(capacity, window or capacity)
        self.buffers: list[mx.array] = []  # the keys and the values, each (rows, kv_heads, length, head_dim)

    def extend(self, k: mx.array, v: mx.array, feeds: Feeds) -> list[mx.array]:
        """Store the new (1, tokens, kv_heads, head_dim). Returns the keys and the values of each group in turn.

        Those are (the group's span, kv_heads, keys, head_dim). A chunk's are in order, and end with its own.
        """
        if not self.buffers:
            self.buffers = [mx.zeros((0, new.shape[2], 0, new.shape[3]), new.dtype) for new in (k, v)]
        self._grow(max(feeds.slots) + 1, max(group.end for group in feeds.groups))
        wrapping = {
            index: [self._after_past(buffer, feeds.split(new)[index], group) for buffer, new in self._beside(k, v)]
            for index, group in enumerate(feeds.groups)
            if self.window and group.length > 1 and group.end > self.window
        }

        tokens, indices = feeds.cache_writes(k.shape[2], self.window)
        for buffer, new in self._beside(k, v):
            buffer[indices] = new.squeeze(0) if tokens is None else new.squeeze(0)[tokens]

        visible = []
        for index, group in enumerate(feeds.groups):
            visible += wrapping.get(index) or [buffer[group.span, :, : group.end] for buffer in self.buffers]
        return visible

    def read(self, slot: int, length: int) -> list[mx.array]:
        """A copy of the slot's first tokens, which does not hold the buffers once it is evaluated."""
        return [mx.take(buffer[:, :, :length], mx.array([slot]), 0) for buffer in self.buffers]

    def write(self, slot: int, contents: Sequence[mx.array]) -> None:
        length = contents[0].shape[2]
        self._grow(slot + 1, length)
        for buffer, new in self._beside(*contents):
            buffer[slot : slot + 1, :, :length] = new

    def erase(self, slot: int, length: int) -> None:
        """A mask gives the next sequence's unfilled places a weight of zero, which would not hide a NaN."""
        for buffer in self.buffers:
            buffer[slot : slot + 1, :, :length] = 0

    def arrays(self) -> list[mx.array]:
        return self.buffers

    def _beside(self, *new: mx.array) -> list[tuple[mx.array, mx.array]]:
        return list(zip(self.buffers, new, strict=True))

    def _grow(self, rows: int, length: int) -> None:
        old_rows, _, old_length, _ = self.buffers[0].shape
        grown = CacheShape(old_rows, old_length).grown(rows, length)
        more_rows = min(self.max_rows, grown.slots) - old_rows
        more_length = min(self.max_length, grown.tokens) - old_length
        if more_rows or more_length:
            padding = [(0, more_rows), (0, 0), (0, more_length), (0, 0)]
            self.buffers = [mx.pad(buffer, padding) for buffer in self.buffers]

    def _after_past(self, buffer: mx.array, chunk: mx.array, group: FeedGroup) -> mx.array:
        """A chunk that goes round the ring overwrites what its first tokens must see, so that is read beforehand."""
        assert self.window
        [start] = group.starts
        chunk = chunk.swapaxes(1, 2)
        places = np.arange(max(start - self.window + 1, 0), start) % self.window
        return mx.concatenate([mx.take(buffer[group.span], mx.array(places), 2), chunk], 2) if len(places) else chunk


class RecurrentState:
    """What a gated delta layer or a short convolution remembers of a batch. None stands for zeros."""

    def __init__(self, conv_inputs: mx.array | None = None, matrices: mx.array | None = None) -> None:
        self.conv_inputs = conv_inputs  # (rows, taps - 1, channels): the last ones
        self.matrices = matrices  # the delta rule's: (rows, value_heads, value_dim, key_dim), in float32

    def arrays(self) -> list[mx.array]:
        return [array for array in (self.conv_inputs, self.matrices) if array is not None]

    def take(self, rows: list[int]) -> "RecurrentState":
        return RecurrentState(*(array[mx.array(rows)] for array in self.arrays()))

    @staticmethod
    def join(states: Sequence["RecurrentState"]) -> "RecurrentState":
        by_kind = zip(*(state.arrays() for state in states), strict=True)
        return RecurrentState(*(mx.concatenate(list(arrays)) for arrays in by_kind))


class RecurrentCache(BatchedStates[RecurrentState]):
    def __init__(self) -> None:
        super().__init__(RecurrentState, RecurrentState.join, RecurrentState.take)

    def arrays(self) -> list[mx.array]:
        return [array for state in self.by_slots.values() for array in state.arrays()]


LayerCache = KeyValueCache | RecurrentCache
