"""Calling the kernels of cpu_rows.cpp on PyTorch tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from homespun.backends.torch.kernels.cpu import call, matrix
from homespun.model.layers import Activation

SOURCE = "cpu_rows.cpp"
NORM_GROUP = 32  # the rows whose share of a norm weight's gradient one thread sums

# Each activation is x * sigmoid(x * (linear + cubic * x^2)).
_GELU_LINEAR = math.sqrt(8 / math.pi)
_COEFFICIENTS = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU_LINEAR, _GELU_LINEAR * 0.044715)}


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    _call("rms_norm", x, weight, out, float(eps))
    return out


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = float(eps)
        return rms_norm(x, weight, eps, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        is_trained = ctx.needs_input_grad[1]
        groups = math.ceil(x.shape[:-1].numel() / NORM_GROUP) if is_trained else 0
        grad_x = x.new_empty(x.shape)
        grad_weights = x.new_zeros((groups, x.shape[-1]), dtype=torch.float32)
        _call("rms_norm_backward", x, weight, grad, grad_x, grad_weights, NORM_GROUP, ctx.eps)
        return grad_x, grad_weights.sum(0) if is_trained else None, None, None


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`."""
    assert gate.shape == up.shape
    out = gate.new_empty(gate.shape)
    _call("glu", gate, up, out, *_COEFFICIENTS[activation])
    return out


def glu_backward(
    gate: Tensor, up: Tensor, grad: Tensor, grad_gate: Tensor, grad_up: Tensor, activation: Activation
) -> None:
    _call("glu_backward", gate, up, grad, grad_gate, grad_up, *_COEFFICIENTS[activation])


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
    """`x` is (tokens, heads, head_dim), and the tables are (tokens, 1, head_dim)."""
    out = x.new_empty(x.shape)
    _call("rope", x.flatten(1), cos, sin, out.flatten(1), -1.0 if backward else 1.0)
    return out


def _call(kernel: str, *arguments: Tensor | int | float) -> None:
    """A tensor is passed as a matrix of its last axis. One that is written to must not need a copy for that."""
    with_rows = [_as_rows(x) if isinstance(x, Tensor) else x for x in arguments]  # this keeps any copies alive
    call(kernel, *(matrix(x) if isinstance(x, Tensor) else x for x in with_rows), source=SOURCE)


def _as_rows(x: Tensor) -> Tensor:
    if x.ndim != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()
