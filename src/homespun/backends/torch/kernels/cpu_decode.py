"""Calling the kernels of cpu_decode.cpp on PyTorch tensors."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from homespun.backends.torch.kernels.cpu import call, library
from homespun.backends.torch.kernels.sdpa import CachedRows

SOURCE = "cpu_decode.cpp"
MAX_TOKENS = 128  # PyTorch's libraries multiply more than these faster (tuned)
# Multiples of the kernels' ROWS, STEP and LANES on every processor.
ROW_MULTIPLE = 4
COLUMN_MULTIPLE = 32
FEATURE_MULTIPLE = 16


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float


class _Product(ctypes.Structure):
    """`struct Product` in cpu_decode.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "weights", "scales", "biases", "lora_a", "lora_b", "out")),
        *((name, ctypes.c_int32) for name in ("tokens", "rows", "columns", "bits", "group_size", "rank")),
        *((name, ctypes.c_int32) for name in ("bfloat", "threads")),
        ("lora_scale", ctypes.c_float),
    )


def multiplies(x: Tensor, matrix: Sequence[Tensor]) -> bool:
    """Whether `linear` takes these. `matrix` holds the one tensor, or its codes, scales and biases."""
    weights = matrix[0]
    tokens, columns = x.shape
    if tokens > MAX_TOKENS or columns % COLUMN_MULTIPLE or weights.shape[0] < ROW_MULTIPLE:
        return False
    if len(matrix) == 1:
        return weights.dtype in (torch.float32, torch.bfloat16) and weights.is_contiguous()
    return _bits(weights, columns) in (4, 8) and weights.is_contiguous()


def adapts(adapter: Adapter) -> bool:
    """Whether `linear` can add this adapter."""
    a, b, _ = adapter
    return a.shape[0] % ROW_MULTIPLE == 0 and all(x.dtype == torch.float32 and x.is_contiguous() for x in (a, b))


def linear(x: Tensor, matrix: Sequence[Tensor], adapter: Adapter | None = None) -> Tensor:
    """`x @ matrix.T` and the adapter's term, in the type of `x`."""
    x = x.contiguous()
    weights = matrix[0]
    tokens, columns = x.shape
    rows = weights.shape[0]
    out = x.new_empty(tokens, rows)
    product = _Product(
        x=x.data_ptr(),
        weights=weights.data_ptr(),
        out=out.data_ptr(),
        tokens=tokens,
        rows=rows,
        columns=columns,
        bits=_bits(weights, columns),
        bfloat=x.dtype == torch.bfloat16,
        threads=torch.get_num_threads(),
    )
    if len(matrix) > 1:
        scales, biases = (part.float().contiguous() for part in matrix[1:])
        product.scales = scales.data_ptr()
        product.biases = biases.data_ptr()
        product.group_size = columns // scales.shape[1]
    if adapter:
        product.lora_a = adapter.a.data_ptr()
        product.lora_b = adapter.b.data_ptr()
        product.rank = adapter.a.shape[0]
        product.lora_scale = adapter.scale
    if tokens:
        library(SOURCE).linear(ctypes.byref(product))
    return out


def write_cache(keys: Tensor, values: Tensor, slots: Tensor, places: Tensor, k: Tensor, v: Tensor) -> None:
    assert keys.is_contiguous() and values.is_contiguous() and slots.dtype == places.dtype == torch.int64
    _, kv_heads, capacity, head_dim = keys.shape
    tensors = (k.contiguous(), v.contiguous(), keys, values, slots.contiguous(), places.contiguous())
    call("write_cache", *tensors, len(k), kv_heads, capacity, head_dim * k.element_size(), source=SOURCE)


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, rows: CachedRows, soft_cap: float | None) -> Tensor:
    assert keys.is_contiguous() and values.is_contiguous() and q.dtype == keys.dtype == values.dtype
    q = q.contiguous()
    out = torch.empty_like(q)
    arguments = (q, keys, values, rows.slots, rows.counts, out, *q.shape[:2], *keys.shape[1:])
    call("decode_attention", *arguments, ctypes.c_float(soft_cap or 0), q.dtype == torch.bfloat16, source=SOURCE)
    return out


def _bits(weights: Tensor, columns: int) -> int:
    return weights.shape[1] * weights.element_size() * 8 // columns
