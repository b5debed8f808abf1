"""A causal depthwise convolution over packed sequences, in plain PyTorch.

It is a sum of shifted rows. PyTorch's own convolution wants the tokens last, and knows no boundaries between sequences.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.backends.torch.arrays import to_device


@lru_cache(maxsize=1)  # every layer asks
@torch.inference_mode(False)  # so that a micro-batch that was scored can be trained on next
def positions_within(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Each token's position within its sequence, as (tokens, 1)."""
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    return to_device(positions[:, None], device)


def causal_conv(x: Tensor, weight: Tensor, earlier: Tensor | None, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """The convolution of (tokens, channels) with (channels, taps), and the next call's `earlier`.

    `earlier` holds the `taps - 1` rows before `x`. With `positions`, no token reads from before its sequence's start.
    With `earlier`, both it and `x` may have an axis of sequences before the channels.
    """
    channels, taps = weight.shape
    if earlier is None:
        earlier = x.new_zeros(taps - 1, channels)
    padded = torch.cat([earlier, x])
    y = _Convolution.apply(padded, weight.to(x.dtype).T.contiguous(), positions)
    return y, padded[len(x) :].clone()


class _Convolution(torch.autograd.Function):
    """Autograd would keep each masked copy of the rows, and pad each one's gradient with zeros."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
        ctx.save_for_backward(padded, weight, positions)
        reach = len(weight) - 1
        tokens = len(padded) - reach
        y = padded[reach:] * weight[reach]
        for tap in range(reach):
            y = torch.addcmul(y, _masked(padded[tap : tap + tokens], positions, reach - tap), weight[tap])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        padded, weight, positions = ctx.saved_tensors
        reach = len(weight) - 1
        grad_padded = torch.zeros_like(padded)
        grad_taps = []
        for tap in range(len(weight)):
            rows = slice(tap, tap + len(grad))
            masked = _masked(grad, positions, reach - tap)
            grad_padded[rows].addcmul_(masked, weight[tap])
            if ctx.needs_input_grad[1]:
                grad_taps.append((masked * padded[rows]).sum(0))
        return grad_padded, torch.stack(grad_taps) if grad_taps else None, None


def _masked(x: Tensor, positions: Tensor | None, distance: int) -> Tensor:
    """Zero in the rows of those tokens that have no token of their own sequence so far before them."""
    if positions is None or distance == 0:
        return x
    return x * (positions >= distance)
