"""Autograd for the gated activations and the rotary positions, on the kernels of either gpu.py or cpu_rows.py."""

from typing import Any, Protocol

import torch
from torch import Tensor

from homespun.model.layers import Activation


class RowKernels(Protocol):
    """What both of those modules have."""

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor: ...

    def glu_backward(
        self, gate: Tensor, up: Tensor, grad: Tensor, grad_gate: Tensor, grad_up: Tensor, activation: Activation
    ) -> None: ...

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor: ...


class Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: RowKernels, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels = kernels
        ctx.activation = activation
        return kernels.glu(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        ctx.kernels.glu_backward(gate, up, grad, grad_gate, grad_up, ctx.activation)
        return None, grad_gate, grad_up, None


class FusedGlu(torch.autograd.Function):
    """The input is the gate and then `up`, side by side. Its gradient is written as one tensor too."""

    @staticmethod
    def forward(ctx: Any, kernels: RowKernels, gate_up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.kernels = kernels
        ctx.activation = activation
        gate, up = gate_up.chunk(2, 1)
        return kernels.glu(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        grad_gate_up = gate_up.new_empty(gate_up.shape)
        ctx.kernels.glu_backward(*gate_up.chunk(2, 1), grad, *grad_gate_up.chunk(2, 1), ctx.activation)
        return None, grad_gate_up, None


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: RowKernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return None, ctx.kernels.rope(grad, cos, sin, backward=True), None, None
