"""Attention with a pattern: flex_attention on CUDA, and elsewhere a block of queries at a time.

The blockwise path keeps no scores. Its backward pass computes each block's again, against the live keys only.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.backends.torch import flex
from homespun.backends.torch.arrays import to_device
from homespun.model.block_mask import BlockMask, TokenInfo, cells
from homespun.model.masks import AttentionPattern, Cells

MASKED = -1e30  # finite, so that a query that sees no key gives no NaN


class Tile(NamedTuple):
    """One block of queries, and the keys that any of them can see."""

    queries: slice
    keys: Tensor  # their indices in the row
    grid: list[Tensor]  # as BlockMask.grid gives it


class BlockSparseAttention:
    """One micro-batch's attention, on (tokens, heads, head_dim), for all layers that have the same pattern."""

    def __init__(self, layout: BlockMask, device: torch.device, allow_flex: bool = True) -> None:
        self.layout = layout
        self.device = device
        self.allow_flex = allow_flex
        self.sees = layout.pattern.sees

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        # From here on, tensors are (rows, heads, length, head_dim).
        q, k, v = (x.unflatten(0, (self.layout.rows, -1)).transpose(1, 2) for x in (q, k, v))
        out = None
        if self.allow_flex and flex.can_run(q, self.layout):
            out = flex.try_attention(q, k, v, table, self.flex_mask)
        if out is None:
            out = _Blockwise.apply(self, q, k, v, q.new_zeros(()) if table is None else table)
        return out.transpose(1, 2).flatten(0, 1)

    @cached_property
    def flex_mask(self) -> flex.FlexMask:
        return flex.make_mask(self.layout, self.device)

    @cached_property
    def token_info(self) -> TokenInfo:
        return TokenInfo._make(to_device(values, self.device) for values in self.layout.token_info)

    @cached_property
    def tiles(self) -> list[Tile]:
        tiles = []
        for query_slice, queries, keys in self.layout.tiles():
            grid = [to_device(indices, self.device) for indices in self.layout.grid(queries, keys)]
            tiles.append(Tile(queries=query_slice, keys=grid[-1].flatten(), grid=grid))
        return tiles

    def attend_tile(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        """`q`, `k` and `v` hold only the tile's own queries and keys."""
        pattern_cells, same_sequence = cells(self.token_info, self.layout.heads, *tile.grid)
        visible = self.sees(pattern_cells) & same_sequence
        return attend_cells(self.layout.pattern, pattern_cells, visible, q, k, v, table)


def attend_cells(
    pattern: AttentionPattern,
    pattern_cells: Cells,
    visible: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
) -> Tensor:
    """On (rows, heads, length, head_dim), with every score in memory."""
    if not pattern.scores and q.is_cpu:  # the fused kernel takes a mask, but no function
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    rows, heads, num_queries, head_dim = q.shape
    _, kv_heads, num_keys, _ = k.shape
    # The query heads that share a key head are stacked, so that the keys need not be repeated.
    scores = q.reshape(rows, kv_heads, -1, head_dim) @ k.mT
    scores = scores.view(rows, heads, num_queries, num_keys).float() * head_dim**-0.5
    for modify in pattern.scores:
        scores = modify(scores, pattern_cells, table)
    probabilities = torch.where(visible, scores, MASKED).softmax(-1).to(v.dtype)
    out = (probabilities.view(rows, kv_heads, -1, num_keys) @ v).view(q.shape)
    return out * visible.any(-1, keepdim=True)  # a query that sees no key gets zeros


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: BlockSparseAttention, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        ctx.attention = attention
        ctx.save_for_backward(q, k, v, table)
        out = torch.empty_like(q)
        for tile in attention.tiles:
            tile_q, tile_k, tile_v = _select(tile, q, k, v)
            out[:, :, tile.queries] = attention.attend_tile(tile, tile_q, tile_k, tile_v, table)
            del tile_k, tile_v  # before the next tile's are copied
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, table = (x.detach() for x in ctx.saved_tensors)
        grad_q, grad_k, grad_v, grad_table = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v, table))
        for tile in ctx.attention.tiles:
            leaves = [x.detach().requires_grad_() for x in (*_select(tile, q, k, v), table)]
            with torch.enable_grad():
                total = (ctx.attention.attend_tile(tile, *leaves) * grad[:, :, tile.queries]).sum()
            by_q, by_k, by_v, by_table = torch.autograd.grad(total, leaves, materialize_grads=True)
            grad_q[:, :, tile.queries] = by_q
            grad_k.index_add_(2, tile.keys, by_k.float())
            grad_v.index_add_(2, tile.keys, by_v.float())
            grad_table += by_table
        return None, grad_q, grad_k, grad_v, grad_table


def _select(tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q[:, :, tile.queries], k.index_select(2, tile.keys), v.index_select(2, tile.keys)
