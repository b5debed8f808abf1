"""The part of a layer that treats each token by itself, computed a tile of tokens at a time.

Each tile is checkpointed, so the MLP's activations exist for one tile only, however long the row is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from homespun.backends.torch.checkpointing import backward, is_recomputing

# Takes a tile's place among the tokens, and its rows of each input. Gives its rows of the new residual stream.
Tile = Callable[..., Tensor]


def by_tiles(tile: Tile, size: int, x: Tensor, *others: Tensor | None, trained: bool) -> Tensor:
    """The new residual stream, from the old one `x` and from `others`, all of which have a row for each token.

    It must be the last thing that a layer computes. `trained` says whether any of the layer's weights is.
    """
    if not torch.is_grad_enabled():
        return _forward(tile, size, (x, *others))
    if trained and not x.requires_grad:  # or the backward pass might never run
        x = x.detach().requires_grad_()
    return _Tiled.apply(tile, size, x, *others)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tile: Tile, size: int, x: Tensor, *others: Tensor | None) -> Tensor:
        ctx.tile = tile
        ctx.size = size
        ctx.save_for_backward(x, *others)
        if is_recomputing():  # nothing reads the result, and the backward pass below computes each tile anyway
            return x.new_empty(()).expand_as(x)
        # With gradients enabled, both runs use the same kernels and so choose the same experts. The hooks keep nothing.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: x):
            return _forward(tile, size, (x, *others))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        # Only this layer reads the gradient of its output, so that of `x` can overwrite it.
        grad = grad.contiguous()
        grads = [grad if ctx.needs_input_grad[2] else None]
        for other, is_needed in zip(inputs[1:], ctx.needs_input_grad[3:], strict=True):
            grads.append(other.new_empty(other.shape) if is_needed else None)

        for tokens in _tiles(len(grad), ctx.size):
            leaves = _rows(inputs, tokens)
            with torch.enable_grad():
                backward(ctx.tile(tokens, *leaves), grad[tokens])
            for whole, leaf in zip(grads, leaves, strict=True):
                if whole is not None and leaf is not None:
                    assert leaf.grad is not None
                    whole[tokens] = leaf.grad
            del leaves, leaf  # with their gradients, before the next tile
        return None, None, *grads


def _forward(tile: Tile, size: int, inputs: Sequence[Tensor | None]) -> Tensor:
    x = inputs[0]
    assert x is not None
    output = x.new_empty(x.shape)
    for tokens in _tiles(len(x), size):
        output[tokens] = tile(tokens, *_rows(inputs, tokens)).detach()
    return output


def _tiles(tokens: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _rows(inputs: Sequence[Tensor | None], tokens: slice) -> list[Tensor | None]:
    return [None if x is None else x[tokens].detach().requires_grad_(x.requires_grad) for x in inputs]
