"""Where each sequence's tokens lie in one forward pass of generation, and where they go in the caches."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from homespun.backends.batch_generation import Feed
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.kernels.sdpa import CachedRows


class Span(NamedTuple):
    """One feed's tokens."""

    slot: int
    tokens: slice  # of the pass
    start: int  # the tokens that the slot had before
    end: int  # and those that it has now


class CacheWrites(NamedTuple):
    tokens: Tensor | None  # those of the pass that are stored, if not all
    slots: Tensor
    places: Tensor


class CacheReads(NamedTuple):
    """The keys of the chunks of prompts, end to end: for each chunk, those that its row held and then its own."""

    lengths: tuple[int, ...]
    slots: Tensor  # (keys,), as is `places`
    places: Tensor
    new: Tensor  # (the chunks' tokens,): which of the keys are their own


class PackedFeeds:
    """The feeds lie end to end: first the `chunks` of prompts, and then those that are `decoding` one token."""

    def __init__(self, feeds: Sequence[Feed], lengths: Sequence[int], device: torch.device) -> None:
        """`lengths` has the tokens in each slot so far."""

        def is_decoding(feed: Feed) -> bool:
            return len(feed.tokens) == 1 and not feed.image_refs

        self.device = device
        self.feeds = sorted(feeds, key=lambda feed: (is_decoding(feed), feed.slot))
        ends = accumulate(len(feed.tokens) for feed in self.feeds)
        self.spans = [
            Span(slot, slice(end - len(tokens), end), lengths[slot], lengths[slot] + len(tokens))
            for (slot, tokens, *_), end in zip(self.feeds, ends, strict=True)
        ]
        self.chunks = self.spans[: sum(not is_decoding(feed) for feed in feeds)]
        self.decoding = self.spans[len(self.chunks) :]
        self.has_earlier = any(span.start for span in self.chunks)  # whether any chunk continues a sequence
        self.lengths = tuple(len(feed.tokens) for feed in self.feeds)
        self.tokens = sum(self.lengths)
        self.chunk_tokens = self.tokens - len(self.decoding)
        self._reads: dict[int | None, CacheReads] = {}
        self._writes: dict[int | None, CacheWrites] = {}
        self._rows: dict[int | None, CachedRows] = {}

    @cached_property
    def decoding_slots(self) -> slice | Tensor:
        """Consecutive slots are a slice, by which their rows are taken without a copy."""
        slots = [span.slot for span in self.decoding]
        if slots == list(range(slots[0], slots[-1] + 1)):
            return slice(slots[0], slots[-1] + 1)
        return to_device(np.array(slots), self.device)

    def cache_reads(self, window: int | None) -> CacheReads:
        if window not in self._reads:
            seen = [np.arange(max(span.start - window, 0) if window else 0, span.end) for span in self.chunks]
            lengths = tuple(map(len, seen))
            positions = np.concatenate(seen)
            slots, starts = np.repeat([(span.slot, span.start) for span in self.chunks], lengths, axis=0).T
            arrays = slots.copy(), positions % window if window else positions, np.flatnonzero(positions >= starts)
            self._reads[window] = CacheReads(lengths, *(to_device(array, self.device) for array in arrays))
        return self._reads[window]

    def cache_writes(self, window: int | None) -> CacheWrites:
        """Where the tokens go in a KVCache with this window. Those that have left the window already are skipped."""
        if window not in self._writes:
            positions = np.concatenate([np.arange(span.start, span.end) for span in self.spans])
            slots, ends = np.repeat([(span.slot, span.end) for span in self.spans], self.lengths, axis=0).T
            stored = np.flatnonzero(ends - positions <= (window or self.tokens))
            places = positions % window if window else positions
            tokens, *where = to_device(np.stack([stored, slots[stored], places[stored]]), self.device)
            self._writes[window] = CacheWrites(tokens if len(stored) < self.tokens else None, *where)
        return self._writes[window]

    def cached_rows(self, window: int | None) -> CachedRows:
        """What the decoding sequences see of a KVCache with this window, once their new tokens are in it."""
        if window not in self._rows:
            slots = [span.slot for span in self.decoding]
            counts = [min(span.end, window or span.end) for span in self.decoding]
            slots_on_device, counts_on_device = (to_device(np.array(x), self.device) for x in (slots, counts))
            self._rows[window] = CachedRows(self.decoding_slots, slots_on_device, counts_on_device, max(counts))
        return self._rows[window]
