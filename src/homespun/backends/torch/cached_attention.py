"""Attention in one forward pass of generation: over the new tokens of several sequences, and their KV caches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.block_attention import BlockSparseAttention, attend_cells
from homespun.backends.torch.kernels.sdpa import EndToEnd
from homespun.backends.torch.kv_cache import KVCache, joined
from homespun.backends.torch.packed_feeds import PackedFeeds, Span
from homespun.model.block_mask import History, TokenInfo, cells
from homespun.model.layers import AttentionConfig
from homespun.model.masks import AttentionPattern, Cells


@dataclass
class Slot:
    tokens: list[int] = field(default_factory=list)
    first_feed: int = 0  # its length, beyond which no prefix reaches
    next_position: int = 0  # less than the number of tokens after an image, which takes fewer positions than tokens


@dataclass
class CachedAttention:
    """It serves all the layers that have this description."""

    description: AttentionConfig
    pattern: AttentionPattern  # with the window and the soft cap
    is_custom: bool  # whether there is more to the pattern than those two
    block: int
    packed: PackedFeeds
    slots: Sequence[Slot]  # with the new tokens
    # What the first of those layers works out for the others.
    masks: dict[int, BlockSparseAttention] = field(default_factory=dict)  # by slot
    layouts: dict[tuple[int, ...], EndToEnd] = field(default_factory=dict)

    def __call__(self, cache: KVCache, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        """`k` and `v` are those that `cache.extend` returned."""
        packed = self.packed
        outputs = []
        if packed.chunks:
            outputs.append(self._attend_chunks(q[: packed.chunk_tokens], k, v, cache, table))
        if packed.decoding:
            outputs.append(self._decode(q[packed.chunk_tokens :], cache, table))
        return joined(outputs)

    def _attend_chunks(self, q: Tensor, k: Tensor, v: Tensor, cache: KVCache, table: Tensor | None) -> Tensor:
        packed = self.packed
        window = self.description.window
        lengths = packed.lengths[: len(packed.chunks)]
        key_lengths = packed.cache_reads(cache.window).lengths if packed.has_earlier else lengths
        if self.is_custom or self.description.soft_cap:
            chunks = zip(packed.chunks, q.split(lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
            return joined([self._blockwise(span, cache.held(span.start))(q, k, v, table) for span, q, k, v in chunks])
        if not packed.has_earlier:
            return kernels.attention(q, k, v, lengths, window, self._sequences(lengths).cu_seqlens)
        return kernels.cached_attention(q, k, v, self._sequences(lengths), self._sequences(key_lengths), window)

    def _decode(self, q: Tensor, cache: KVCache, table: Tensor | None) -> Tensor:
        rows = self.packed.cached_rows(cache.window)
        if not self.is_custom:
            return kernels.decode_attention(q, cache.keys, cache.values, rows, self.description.soft_cap)
        k, v = rows.select(cache.keys), rows.select(cache.values)
        return attend_cells(self.pattern, *self._decoding_cells, q[:, :, None], k, v, table)[:, :, 0]

    def _sequences(self, lengths: tuple[int, ...]) -> EndToEnd:
        if lengths not in self.layouts:
            cu_seqlens = to_device(np.cumsum((0, *lengths), dtype=np.int32), self.packed.device)
            self.layouts[lengths] = EndToEnd(lengths, cu_seqlens)
        return self.layouts[lengths]

    def _blockwise(self, span: Span, held: int) -> BlockSparseAttention:
        """A cache holds less than the whole sequence only under a plain window, to which only distances matter."""
        if span.slot not in self.masks:
            slot = self.slots[span.slot]
            history = History(self.pattern, self.description.heads, self.block)
            history.tokens = slot.tokens[span.start - held : span.start]
            history.prefix = min(self.pattern.prefix, slot.first_feed)
            mask = history.extend(slot.tokens[span.start :], held)
            # A prompt is read once, which would not repay compiling flex_attention for it.
            self.masks[span.slot] = BlockSparseAttention(mask, self.packed.device, allow_flex=False)
        return self.masks[span.slot]

    @cached_property
    def _decoding_cells(self) -> tuple[Cells, Tensor]:
        """What the pattern is told, and which keys are seen, as (sequences, heads, 1, the longest one's tokens)."""
        spans = self.packed.decoding
        heads = self.description.heads
        longest = max(span.end for span in spans)
        info = np.zeros((len(TokenInfo._fields), len(spans), longest), np.int32)
        fields = TokenInfo._make(info)
        fields.position[:] = np.arange(longest)
        for row, span in enumerate(spans):
            slot = self.slots[span.slot]
            fields.sequence[row, span.end :] = 1  # padding
            fields.document[row, : span.end] = np.cumsum(np.array(slot.tokens) == self.pattern.eos_id)
            fields.prefix[row] = min(self.pattern.prefix, slot.first_feed)

        rows, head, _, keys = np.ix_(*(np.arange(size, dtype=np.int32) for size in (len(spans), heads, 1, longest)))
        queries = np.array([span.start for span in spans], np.int32).reshape(rows.shape)
        info_on_device, *grid = (to_device(x, self.packed.device) for x in (info, rows, head, queries, keys))
        pattern_cells, same_sequence = cells(TokenInfo._make(info_on_device), heads, *grid)
        return pattern_cells, self.pattern.sees(pattern_cells) & same_sequence
