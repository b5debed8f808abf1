"""Linear maps of one input and their adapters as one product, with a backward pass that is written out.

This is for a run without the compiler, where each call and each pass over an activation counts. Autograd would copy
the output to add the adapters to it, add up the input's gradients one by one, and widen each weight's gradient before
adding it to its buffer. Here each sum is made in place, by the kernel that computes its term.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.main_grad import grad_buffer

# The results of `_narrowed_adapters`, by the first map's A. They hold only until the weights change.
NarrowedAdapters = dict[Tensor, tuple[Tensor, Tensor]]


class LinearMaps(NamedTuple):
    """Maps whose outputs lie side by side. Each list has an entry for every map, or is empty."""

    frozen: list[Tensor]  # the exception: one matrix for all the maps, or its codes, scales and biases
    weights: list[Tensor]  # the matrices, if they are trained
    lora_A: list[Tensor]
    lora_B: list[Tensor]
    lora_scale: float


def fused_linear(x: Tensor, maps: LinearMaps, narrowed: NarrowedAdapters | None = None) -> Tensor:
    """From (tokens, inputs) to (tokens, outputs of all the maps), in the type of `x`."""
    if torch.is_grad_enabled():
        return _FusedLinear.apply(x, maps, *maps.weights, *maps.lora_A, *maps.lora_B)
    y, _ = _forward(x, maps, {} if narrowed is None else narrowed)
    return y


def matrix_product(x: Tensor, matrix: Sequence[Tensor]) -> Tensor:
    """`x @ matrix.T`, where `matrix` holds the one tensor, or its codes, scales and biases."""
    return kernels.linear(x, *matrix) if len(matrix) == 1 else kernels.quantized_linear(x, *matrix)


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, maps: LinearMaps, *parameters: Tensor) -> Tensor:
        """`parameters` are those in `maps`. Autograd sees only the tensors that are arguments."""
        y, saved = _forward(x, maps, narrowed={})
        ctx.maps = maps
        ctx.inputs = x.shape[1]
        ctx.save_for_backward(x if parameters else None, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        maps: LinearMaps = ctx.maps
        x, a, b, low_rank, *matrix = ctx.saved_tensors

        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = kernels.matmul(grad, unpacked(matrix, ctx.inputs, grad.dtype))

        grads: list[Tensor | None] = []
        if maps.weights:
            grads += _accumulate_product(maps.weights, grad.T, x)
        if maps.lora_A:
            grad_low_rank = kernels.matmul(grad, b)
            if grad_x is not None:
                kernels.add_product(grad_x, grad_low_rank, a, maps.lora_scale)
            grads_a = kernels.matmul(grad_low_rank.T, x).split(_heights(maps.lora_A))
            grads_b = _diagonal_blocks(kernels.matmul(grad.T, low_rank), _heights(maps.lora_B))
            grads += _accumulate([*maps.lora_A, *maps.lora_B], [*grads_a, *grads_b], maps.lora_scale)
        return grad_x, None, *grads


def _forward(x: Tensor, maps: LinearMaps, narrowed: NarrowedAdapters) -> tuple[Tensor, list[Tensor | None]]:
    """The output, and what the backward pass needs beside `x`."""
    matrix = maps.frozen or _stacked(x.dtype, maps.weights)
    y = matrix_product(x, matrix)
    if not maps.lora_A:
        return y, [None, None, None, *matrix]

    key = maps.lora_A[0]
    if key not in narrowed:
        narrowed[key] = _narrowed_adapters(maps, x.dtype)
    a, b = narrowed[key]
    low_rank = kernels.matmul(x, a.T)
    kernels.add_product(y, low_rank, b.T, maps.lora_scale)
    return y, [a, b, low_rank, *matrix]


def _narrowed_adapters(maps: LinearMaps, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One adapter for all the maps: A is (maps * rank, inputs), and B is block diagonal, (outputs, maps * rank)."""
    a, b = _stacked(dtype, maps.lora_A, maps.lora_B)
    if len(maps.lora_B) > 1 and b.is_cpu:
        b = torch.block_diag(*b.split(_heights(maps.lora_B)))
    elif len(maps.lora_B) > 1:  # in one launch
        b = (b[:, None] * _row_owners(_heights(maps.lora_B), b.device, dtype)).flatten(1)
    return a, b


def unpacked(matrix: list[Tensor], columns: int, dtype: torch.dtype) -> Tensor:
    if len(matrix) == 1:
        return matrix[0].to(dtype)
    codes, scales, biases = matrix
    return kernels.dequantize(codes, scales, biases, columns, dtype)


def _stacked(dtype: torch.dtype, *groups: list[Tensor]) -> list[Tensor]:
    """For each group, its matrices one below the other in `dtype`. One kernel casts and places them all."""
    if all(len(group) == 1 and group[0].dtype == dtype for group in groups):
        return [group[0] for group in groups]
    stacks = []
    targets: list[Tensor] = []
    for group in groups:
        heights = _heights(group)
        stack = group[0].new_empty((sum(heights), group[0].shape[1]), dtype=dtype)
        stacks.append(stack)
        targets += stack.split(heights)
    torch._foreach_copy_(targets, [matrix for group in groups for matrix in group])
    return stacks


@cache
def _row_owners(heights: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """(rows, maps, 1), which is 1 where the row of a stack belongs to the map, and 0 elsewhere."""
    return torch.block_diag(*(torch.ones(height, 1, device=device, dtype=dtype) for height in heights))[..., None]


def _diagonal_blocks(matrix: Tensor, heights: tuple[int, ...]) -> list[Tensor]:
    by_map = matrix.unflatten(1, (len(heights), -1))
    return [rows[:, index] for index, rows in enumerate(by_map.split(heights))]


def _heights(matrices: list[Tensor]) -> tuple[int, ...]:
    return tuple(matrix.shape[0] for matrix in matrices)


def _accumulate_product(weights: list[Tensor], a: Tensor, b: Tensor) -> list[Tensor | None]:
    """`_accumulate` for the gradients that are the rows of `a @ b`."""
    buffers = [buffer for weight in weights if (buffer := grad_buffer(weight)) is not None]
    if not a.is_cpu or len(buffers) < len(weights):
        return _accumulate(weights, kernels.matmul(a, b).split(_heights(weights)))
    # A CPU has no launches to save by one product, and can add each weight's to its buffer as it goes.
    for buffer, rows in zip(buffers, a.split(_heights(weights)), strict=True):
        kernels.add_product(buffer, rows, b)
    return [None] * len(weights)


def _accumulate(parameters: list[Tensor], grads: Sequence[Tensor], scale: float = 1.0) -> list[Tensor | None]:
    """Add each gradient to its parameter's buffer. Those with no buffer, as under FSDP, are returned for autograd."""
    returned: list[Tensor | None] = []
    for parameter, grad in zip(parameters, grads, strict=True):
        if (buffer := grad_buffer(parameter)) is not None:
            buffer.add_(grad, alpha=scale)
            returned.append(None)
        else:
            returned.append(grad if scale == 1 else grad.to(parameter.dtype) * scale)
    return returned
