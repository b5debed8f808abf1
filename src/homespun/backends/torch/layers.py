"""The small parts of a layer. Their backward passes are written out, so that without a compiler too they keep
only their inputs and make few temporaries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Module = dict[str, Tensor]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on (tokens, heads, head_dim). The first half of `sin` is negated already."""
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, swapped, sin)


def rms_norm(x: Tensor, module: Module, eps: float, dtype: torch.dtype) -> Tensor:
    if x.is_cpu and torch.is_grad_enabled():
        return _RmsNorm.apply(x, module["weight"], eps, dtype)
    return F.rms_norm(x.float(), x.shape[-1:], module["weight"].float(), eps).to(dtype)  # one kernel on a GPU


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.rsqrt(length * length / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight, scale = ctx.saved_tensors
        grad, weight = grad.float(), weight.float()
        unit = x * scale
        product = grad * unit
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = product.mul_(weight).mean(-1, keepdim=True)
        return unit.mul_(-along).addcmul_(grad, weight).mul_(scale).to(x.dtype), grad_weight, None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate, up) if torch.is_grad_enabled() else F.silu(gate).mul_(up)
