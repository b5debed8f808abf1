"""Calling the matrix product of cpu_matmul.cpp on PyTorch tensors."""

import ctypes

import torch
from torch import Tensor

from homespun.backends.torch.kernels.cpu import call, matrix
from homespun.hardware.devices import processor

SOURCE = "cpu_matmul.cpp"


def _is_amd_with_bfloat16() -> bool:
    name, flags = processor()
    return "AMD" in name and "avx512_bf16" in flags


# Zen 4 and later. Intel's processors are served well by MKL and by AMX.
SUITS_PROCESSOR = _is_amd_with_bfloat16()


def multiplies(a: Tensor, b: Tensor) -> bool:
    """Whether `matmul` takes these matrices, or stacks of them."""
    if not SUITS_PROCESSOR or a.dtype != b.dtype or a.numel() == 0 or b.numel() == 0:
        return False
    return a.ndim == b.ndim == 2 or (a.ndim == b.ndim == 3 and len(a) == len(b))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    addmm_(out, a, b, beta=0.0, alpha=1.0)
    return out


def addmm_(out: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> None:
    """`out = beta * out + alpha * a @ b`. It may be of the other type, and must have a stride of 1."""
    assert a.shape[-1] == b.shape[-2] and a.shape[:-2] == b.shape[:-2] and out.shape == (*a.shape[:-1], b.shape[-1])
    if out.stride(-1) != 1:
        out, a, b = out.mT, b.mT, a.mT
        assert out.stride(-1) == 1
    a, b = _with_unit_stride(a), _with_unit_stride(b)
    count = len(out) if out.ndim == 3 else 1
    strides = [ctypes.c_int64(x.stride(0)) for x in (out, a, b)]
    call("matmul_stack", matrix(out), matrix(a), matrix(b), float(alpha), float(beta), count, *strides, source=SOURCE)


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride()[-2:] else x.clone(memory_format=torch.contiguous_format)
