"""The operations that the decoder and the loss are made of. This file decides which kernel computes each.

    cpu.py, cpu.cpp   Our own kernels for CPUs, compiled on first use.
    cpu_rows.py       Those for norms, activations and rotary positions, with cpu_rows.cpp.
    cpu_matmul.py     Matrix products on AMD's recent processors, with cpu_matmul.cpp.
    cpu_decode.py     Those for generating, with cpu_decode.cpp.
    gpu.py            Our own kernels for GPUs, which are written in triton_kernels.py and run by triton_launch.py.
    row_autograd.py   The gradients of the activations and rotary positions of gpu.py and cpu_rows.py.
    allocator.py      The memory of a CPU's tensors while it offloads, with allocator.cpp.
    onednn.py         PyTorch's other CPU library for matrix products.
    sdpa.py           Attention on PyTorch's fused kernels.
    plain.py          The other operations, in plain PyTorch.

The last two run on any device. They are the fallback of every faster kernel, and what it is tested against.
The output head and its loss are put together in head_loss.py.
Gated delta layers have files of their own: cpu_delta.py and .cpp, fla_delta.py, and plain_delta.py with causal_conv.py.
To add a kernel, write it in a .cpp file or triton_kernels.py, wrap it in the file beside, and add a branch below.
On the meta device the choices are those of an NVIDIA GPU, so that its work can be counted without one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.backends import fast_paths
from homespun.backends.torch.compiling import compiled, mark_length_dynamic
from homespun.backends.torch.kernels import (
    cpu,
    cpu_decode,
    cpu_delta,
    cpu_matmul,
    cpu_rows,
    fla_delta,
    gpu,
    onednn,
    plain,
    plain_delta,
    sdpa,
)
from homespun.backends.torch.kernels.cpu import library
from homespun.backends.torch.kernels.row_autograd import FusedGlu, Glu, Rope, RowKernels
from homespun.backends.torch.kernels.triton_launch import has_triton
from homespun.backends.torch.shared_prefixes import SharedPrefixes, mix
from homespun.model.layers import Activation, GatedDeltaConfig

# Elements in the temporary of `add_product`. A GPU needs larger pieces to stay busy. Both are tuned.
CPU_PRODUCT_PIECE = 2**21
GPU_PRODUCT_PIECE = 2**25


def has_cpu_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether cpu.cpp can compute in this type on this device."""
    if device.type != "cpu" or dtype not in cpu.IS_BFLOAT:
        return False
    return fast_paths.enabled("cpu_kernels") and library() is not None  # a library that is off is not even loaded


def _has_cpu_library(source: str, x: Tensor) -> bool:
    """Whether the kernels of this file compute on `x`. The compiler cannot see into them, and writes its own."""
    if not x.is_cpu or x.dtype not in cpu.IS_BFLOAT or torch.compiler.is_compiling():
        return False
    # Where there is no compiler, only the first library is tried, and says so.
    return fast_paths.enabled("cpu_kernels") and library() is not None and library(source) is not None


def _has_cpu_rows(x: Tensor) -> bool:
    return _has_cpu_library(cpu_rows.SOURCE, x)


def _has_cpu_decoding(x: Tensor) -> bool:
    return _has_cpu_library(cpu_decode.SOURCE, x)


def _has_cpu_matmul(a: Tensor, b: Tensor) -> bool:
    return a.is_cpu and cpu_matmul.multiplies(a, b) and _has_cpu_library(cpu_matmul.SOURCE, a)


def uses_triton(path: str, x: Tensor) -> bool:
    """Whether this fast path computes on `x`. While compiling, the compiler writes kernels of its own."""
    if torch.compiler.is_compiling() or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return False
    return fast_paths.enabled(path) and has_triton(x.device)  # a Triton that is off is not even imported


def _row_kernels(triton_path: str, x: Tensor) -> RowKernels | None:
    if uses_triton(triton_path, x):
        return gpu
    return cpu_rows if _has_cpu_rows(x) else None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: tuple[int, ...],
    window: int | None,
    cu_seqlens: Tensor | None = None,
    shared: SharedPrefixes | None = None,
) -> Tensor:
    """Causal attention within each of the sequences that lie end to end, on (tokens, heads, head_dim).

    On CUDA, `cu_seqlens` holds the start of each sequence and the end of the last. With `shared`, the tensors have only
    the distinct tokens of those sequences.
    """
    if has_cpu_kernels(q.device, q.dtype):
        return cpu.Attention.apply(q, k, v, lengths, window, shared)
    return mix(shared, partial(sdpa.packed_attention, lengths=lengths, window=window, cu_seqlens=cu_seqlens), (q, k, v))


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, queries: sdpa.EndToEnd, keys: sdpa.EndToEnd, window: int | None
) -> Tensor:
    """Attention within each of the sequences that lie end to end, whose queries are those of their last keys."""
    if sdpa.has_flash(q) and fast_paths.enabled("varlen_attention"):
        return sdpa.varlen_attention(q, k, v, queries.cu_seqlens, max(queries.lengths), window, keys)
    parts = zip(q.split(queries.lengths), k.split(keys.lengths), v.split(keys.lengths), strict=True)
    return torch.cat([sdpa.cached_attention(*qkv, window) for qkv in parts])


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, rows: sdpa.CachedRows, soft_cap: float | None) -> Tensor:
    """Attention of one token of each of several sequences, (sequences, heads, head_dim), over their rows of a cache."""
    # For one sequence PyTorch's kernels need no mask, and flash attention divides a long cache among the whole GPU.
    if (len(q) > 1 or soft_cap) and uses_triton("triton_decode_attention", q):
        return gpu.decode_attention(q, keys, values, rows.slots, rows.counts, soft_cap)
    if q.shape[-1] % cpu_decode.FEATURE_MULTIPLE == 0 and _has_cpu_decoding(q):
        return cpu_decode.decode_attention(q, keys, values, rows, soft_cap)
    return sdpa.decode_attention(q, keys, values, rows, soft_cap)


def write_cache(keys: Tensor, values: Tensor, slots: Tensor, places: Tensor, k: Tensor, v: Tensor) -> None:
    """Put each token's `k` and `v`, (tokens, kv_heads, head_dim), at its slot and place in a cache."""
    if k.dtype == v.dtype == keys.dtype and _has_cpu_decoding(k):
        cpu_decode.write_cache(keys, values, slots, places, k, v)
        return
    keys[slots, :, places] = k
    values[slots, :, places] = v


def decodes_on_cpu(x: Tensor, matrix: Sequence[Tensor]) -> bool:
    """Whether `cpu_decode.linear` computes `x @ matrix.T`. Only generation runs in inference mode."""
    is_generating = x.is_cpu and not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return is_generating and cpu_decode.multiplies(x, matrix) and _has_cpu_decoding(x)


def gated_delta(
    inputs: plain_delta.DeltaInputs, config: GatedDeltaConfig, norm_eps: float, lengths: tuple[int, ...], compile: bool
) -> Tensor:
    """A gated delta layer between its projections, within each of the sequences that lie end to end."""
    if has_cpu_kernels(inputs.qkv.device, inputs.qkv.dtype) and library(cpu_delta.SOURCE) is not None:
        return cpu_delta.gated_delta(inputs, config, norm_eps, lengths)
    if fla_delta.applies(inputs.qkv, config):
        return fla_delta.gated_delta(inputs, config, norm_eps, lengths)
    return plain_delta.gated_delta(inputs, config, norm_eps, lengths, compile)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on (tokens, heads, head_dim). The first half of `sin` is negated already."""
    has_row_for_each_token = cos.shape == (len(x), 1, x.shape[-1])
    if has_row_for_each_token and x.dtype == cos.dtype and (own := _row_kernels("triton_rope", x)):
        return Rope.apply(own, x, cos, sin) if torch.is_grad_enabled() else own.rope(x, cos, sin)
    return plain.apply_rope(x, cos, sin)


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Computed in float32, and returned as `dtype`."""
    if uses_triton("triton_rms_norm", x) and x.ndim in (2, 3) and x.shape[-1] <= gpu.MAX_NORM_WIDTH:
        norm = gpu.RmsNorm.apply if torch.is_grad_enabled() else gpu.rms_norm
        return norm(x, weight, eps, dtype)
    # The compiler of PyTorch 2.11 cannot trace a comparison of sets.
    if dtype in cpu.IS_BFLOAT and weight.dtype in cpu.IS_BFLOAT and _has_cpu_rows(x):
        norm = cpu_rows.RmsNorm.apply if torch.is_grad_enabled() else cpu_rows.rms_norm
        return norm(x, weight, eps, dtype)
    if x.is_cpu and torch.is_grad_enabled():
        return plain.RmsNorm.apply(x, weight, eps, dtype)
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(dtype)  # a single kernel on a GPU


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, on (tokens, features)."""
    is_training = torch.is_grad_enabled()
    if own := _row_kernels("triton_swiglu", gate):
        return Glu.apply(own, gate, up, activation) if is_training else own.glu(gate, up, activation)
    if activation == "silu":
        return plain.SwiGlu.apply(gate, up) if is_training else F.silu(gate).mul_(up)
    return plain.GeGlu.apply(gate, up) if is_training else F.gelu(gate, approximate="tanh").mul_(up)


def fused_glu(gate_up: Tensor, activation: Activation) -> Tensor:
    """`glu` of the two halves of one product. With our kernels, their gradients need no concatenating."""
    if torch.is_grad_enabled() and (own := _row_kernels("triton_swiglu", gate_up)):
        return FusedGlu.apply(own, gate_up, activation)
    gate, up = gate_up.chunk(2, 1)
    return glu(gate, up, activation)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in the type of `x`, with gradients."""
    if decodes_on_cpu(x, [weight]):
        return cpu_decode.linear(x, [weight])
    weight = weight.to(x.dtype)
    if not torch.is_grad_enabled():
        return matmul(x, weight.T)
    if onednn.is_faster(x, weight.T):
        return onednn.Linear.apply(x, weight)
    return x @ weight.T


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, outside autograd."""
    return cpu_matmul.matmul(a, b) if _has_cpu_matmul(a, b) else onednn.matmul(a, b)


def addmm(c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    """`beta * c + alpha * a @ b`, for matrices or stacks of them."""
    if _has_cpu_matmul(a, b):
        out = c.clone(memory_format=torch.contiguous_format)
        cpu_matmul.addmm_(out, a, b, beta, alpha)
        return out
    if onednn.is_faster(a, b):
        return beta * c + alpha * matmul(a, b)
    if a.ndim == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    return torch.baddbmm(c, a, b, beta=beta, alpha=alpha)


def add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> None:
    """`total += alpha * a @ b`, without a temporary as large as `total`."""
    if _has_cpu_matmul(a, b):
        cpu_matmul.addmm_(total, a, b, 1.0, alpha)
        return
    if a.dtype == total.dtype and not onednn.is_faster(a, b):
        total.addmm_(a, b, alpha=alpha)
        return
    piece = CPU_PRODUCT_PIECE if total.is_cpu else GPU_PRODUCT_PIECE
    rows = max(onednn.MIN_SIDE, piece // total.shape[1])
    for total_rows, a_rows in zip(total.split(rows), a.split(rows), strict=True):
        total_rows.add_(matmul(a_rows, b), alpha=alpha)


def dequantize(
    codes: Tensor, scales: Tensor, biases: Tensor, columns: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """The (rows, columns) matrix whose `codes` are the bytes of the layout in model/quantization.py.

    `out` may be a slice of a larger matrix. Compiled code must call this from inside a custom operator, as
    `quantized_linear` does.
    """
    if out is None:
        out = codes.new_empty((len(codes), columns), dtype=dtype)
    assert out.shape == (len(codes), columns) and out.dtype == dtype and out.stride(1) == 1
    bits = codes.shape[1] * 8 // columns
    if uses_triton("triton_dequantize", out) and gpu.reads_layout(codes, scales, biases, columns):
        gpu.dequantize(codes, scales, biases, out)
    elif bits in (4, 8) and out.is_contiguous() and has_cpu_kernels(out.device, dtype):
        cpu.dequantize(codes, scales, biases, out)
    else:
        plain.dequantize(codes, scales, biases, out)
    return out


def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """`x @ matrix.T`, with a gradient for `x`. Each pass dequantizes the matrix anew, so only its codes are kept."""
    if torch.compiler.is_compiling():
        return _opaque_forward(x, codes, scales, biases)
    if x.requires_grad and torch.is_grad_enabled():
        return _QuantizedLinear.apply(x, codes, scales, biases)
    return _quantized_forward(x, codes, scales, biases)


def decodes_quantized(x: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> bool:
    """Whether `quantized_linear` multiplies straight from the codes, with no dequantized matrix in memory."""
    is_few_tokens = len(x) <= gpu.MAX_DECODED_TOKENS
    return (
        is_few_tokens
        and uses_triton("triton_quantized_matmul", x)
        and gpu.reads_layout(codes, scales, biases, x.shape[1])
    )


def _quantized_forward(x: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    if decodes_quantized(x, codes, scales, biases):
        return gpu.quantized_matmul(x, codes, scales, biases)
    if decodes_on_cpu(x, [codes, scales, biases]):
        return cpu_decode.linear(x, [codes, scales, biases])
    return matmul(x, dequantize(codes, scales, biases, x.shape[1], x.dtype).T).contiguous()


def _quantized_backward(grad: Tensor, codes: Tensor, scales: Tensor, biases: Tensor, columns: int) -> Tensor:
    return matmul(grad, dequantize(codes, scales, biases, columns, grad.dtype)).contiguous()


class _QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
        _save_quantized(ctx, (x, codes, scales, biases), output=None)
        return _quantized_forward(x, codes, scales, biases)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        codes, scales, biases = ctx.saved_tensors
        return _quantized_backward(grad, codes, scales, biases, ctx.columns), None, None, None


def _save_quantized(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor | None) -> None:
    x, codes, scales, biases = inputs
    ctx.save_for_backward(codes, scales, biases)
    ctx.columns = x.shape[1]


# A compiler that saw both passes would dequantize once and keep the matrix between them, and so keep the whole model.
# It gets operators that it cannot see into. Eager code goes around them, as they cost tens of microseconds a call.
_opaque_forward = torch.library.custom_op("homespun::quantized_linear", _quantized_forward, mutates_args=())
_opaque_backward = torch.library.custom_op("homespun::quantized_linear_backward", _quantized_backward, mutates_args=())
_opaque_forward.register_fake(lambda x, codes, scales, biases: x.new_empty(x.shape[0], codes.shape[0]))
_opaque_backward.register_fake(lambda grad, codes, scales, biases, columns: grad.new_empty(grad.shape[0], columns))
_opaque_forward.register_autograd(
    lambda ctx, grad: (_opaque_backward(grad, *ctx.saved_tensors, ctx.columns), None, None, None),
    setup_context=_save_quantized,
)


def cross_entropy(
    logits: Tensor, targets: Tensor, compile: bool, soft_cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each position's loss (positions, 1), and its gradient by the logits before their cap. They may be overwritten."""
    if uses_triton("triton_cross_entropy", logits):
        return gpu.cross_entropy(logits, targets, soft_cap)
    if has_cpu_kernels(logits.device, logits.dtype):
        return cpu.cross_entropy(logits, targets, soft_cap)

    logits = plain.soft_cap_(logits, soft_cap)
    cap_slope = plain.cap_slope(logits, soft_cap) if soft_cap else None
    if compile:
        mark_length_dynamic(logits, targets)  # the last chunk is shorter
        losses, grad = compiled(plain.cross_entropy)(logits, targets)
    else:
        losses, grad = plain.cross_entropy(logits, targets)
    if cap_slope is not None:
        grad.mul_(cap_slope)
    return losses, grad
