"""Gradient checkpointing. PyTorch's own helpers for it import its compiler, which takes seconds and 100 MB."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

Block = Callable[..., tuple[Tensor, ...]]

_recomputing = ContextVar("recomputing", default=False)


def backward(output: Tensor, grad: Tensor) -> None:
    """The same as `output.backward(grad)`, without that import."""
    _WithGradients.apply([grad], output).backward()


def checkpoint(block: Block, x: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    """`block(x, *others)`, keeping only those until the backward pass. Its weights get their gradients as usual.

    Every activation that the block reads must be an argument, and every one that is read later must be a result.
    """
    if x.requires_grad:
        return _Checkpoint.apply(block, x, *others)
    # With a frozen embedding nothing before the block needs a gradient, and its backward pass would never run. An empty
    # tensor asks for one, so that the gradient of `x` is not computed for nothing.
    return _Checkpoint.apply(lambda _, *inputs: block(*inputs), x.new_empty(0).requires_grad_(), x, *others)


def checkpoint_if_trained(block: Block, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """`checkpoint` for a block whose weights are among its `inputs`. If none needs a gradient, it is only called."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _Checkpoint.apply(block, *inputs)
    return block(*inputs)


def is_recomputing() -> bool:
    """Whether a checkpointed block is being run again. Its results are then differentiated, but not read."""
    return _recomputing.get()


class _WithGradients(torch.autograd.Function):
    """A scalar whose gradients by `outputs` are `grads`. None of those tensors is read."""

    @staticmethod
    def forward(ctx: Any, grads: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.saved_tensors


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        ctx.block = block
        ctx.save_for_backward(*inputs)
        with torch.enable_grad():  # so that both runs use the same compiled code
            return tuple(output.detach() for output in block(*_as_leaves(inputs)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _as_leaves(ctx.saved_tensors)
        with torch.enable_grad():
            _WithGradients.apply(grads, *_recompute(ctx.block, inputs)).backward()
        return None, *(None if x is None else x.grad for x in inputs)


def _recompute(block: Block, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    token = _recomputing.set(True)
    try:
        return block(*inputs)
    finally:
        _recomputing.reset(token)


def _as_leaves(inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if x is None else x.detach().requires_grad_(x.requires_grad) for x in inputs]
