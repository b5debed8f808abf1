"""Operations in plain PyTorch, for any device.

The backward passes of the norm and of SwiGLU are written out, so that without a compiler too they keep only their
inputs and make few temporaries.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Bytes of unpacked codes that `dequantize` holds at once. On CUDA, any matrix in an 8B model's layers is one slab.
# MPS and CPUs make float32 copies of a slab, which on a CPU should stay in the cache.
GPU_SLAB = 2**26
MPS_SLAB = 2**23
CPU_SLAB = 2**18


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    halves_swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, halves_swapped, sin)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse_rms = torch.rsqrt(length * length / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        normed = _times(x * inverse_rms, weight)
        return normed if normed.dtype == dtype else normed.to(dtype)  # see `_times`

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad = grad.float()
        weight = weight.float()
        normed = x * inverse_rms
        product = grad * normed
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        # Scaling x does not change the output, so the gradient loses its component along x.
        along_x = product.mul_(weight).mean(-1, keepdim=True)
        grad_x = normed.mul_(-along_x).addcmul_(grad, weight).mul_(inverse_rms)
        return grad_x.to(x.dtype), grad_weight, None, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _times(F.silu(gate), up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        grad_up = F.silu(gate).mul_(grad)
        return grad_gate, grad_up


class GeGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _times(F.gelu(gate, approximate="tanh"), up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
        grad_up = F.gelu(gate, approximate="tanh").mul_(grad)
        return grad_gate, grad_up


def _times(temporary: Tensor, factor: Tensor) -> Tensor:
    """The product, in place unless it is being compiled.

    PyTorch 2.11's compiler silently loses the gradient of an autograd.Function whose output comes from an operator
    that returns its own input, as one that works in place does, or a cast that changes nothing.
    """
    return temporary * factor if torch.compiler.is_compiling() else temporary.mul_(factor)


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's loss, and its gradient by the logits: the probabilities, less 1 at the target."""
    log_probs = torch.log_softmax(logits, -1, dtype=torch.float32)
    losses = -log_probs.gather(1, targets[:, None])
    grad = log_probs.exp_()
    if torch.compiler.is_compiling():  # a comparison fuses into the same loop, where a scatter would not
        is_target = torch.arange(grad.shape[1], device=grad.device) == targets[:, None]
        grad = grad - is_target.float()
    else:
        grad.scatter_add_(1, targets[:, None], grad.new_full((len(grad), 1), -1.0))
    return losses, grad.to(logits.dtype)


def soft_cap_(logits: Tensor, cap: float | None) -> Tensor:
    """Gemma 2's `cap * tanh(logits / cap)`, in place."""
    if not cap:
        return logits
    return logits.div_(cap).tanh_().mul_(cap)


def cap_slope(capped_logits: Tensor, cap: float) -> Tensor:
    return (capped_logits / cap).square_().neg_().add_(1)  # tanh' = 1 - tanh²


def normalized(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each row divided by the sum of its magnitudes, so that float16 can hold it, and those sums as (rows, 1)."""
    sizes = weights.abs().sum(1, keepdim=True)
    return weights / sizes.where(sizes > 0, 1), sizes


def dequantize(codes: Tensor, scales: Tensor, biases: Tensor, out: Tensor) -> None:
    """Fill `out` a slab of rows at a time. Each value is computed in float32, and rounded once.

    A word is the fewest bytes that hold whole codes. Its codes are masked where they lie, and in place of shifting them
    down, their scales are divided by powers of two, which is exact. That leaves two passes over the matrix.
    """
    rows, columns = out.shape
    bits = codes.shape[1] * 8 // columns
    masks, unshift = _code_places(bits, codes.device)
    word_bytes = len(masks) * bits // 8
    slab = {"cpu": CPU_SLAB, "mps": MPS_SLAB}.get(out.device.type, GPU_SLAB) // masks.element_size()
    step = max(1, slab // columns)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        by_group = codes[part].unflatten(1, (scales.shape[1], -1, word_bytes))
        levels = by_group[..., :1].to(masks.dtype)  # (rows, groups, words, 1)
        for byte in range(1, word_bytes):
            levels.add_(by_group[..., byte : byte + 1].to(masks.dtype), alpha=256**byte)
        if bits < 8:
            levels = levels & masks  # (rows, groups, words, codes in a word)
        code_scales = scales[part, :, None, None] * unshift
        code_biases = biases[part, :, None, None]
        values = out[part].view(levels.shape)
        if out.is_mps:  # which finds an operator's graph by its inputs alone, whatever the type of `out`
            values.copy_(torch.addcmul(code_biases.float(), levels, code_scales))
        else:  # CUDA converts the operands and the result inside the kernel, with no float32 copy
            torch.addcmul(code_biases, levels, code_scales, out=values)
        del levels, code_scales  # before the next slab's are made


@cache
def _code_places(bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each code in a word: its mask, and the factor that undoes its shift."""
    word_bits = math.lcm(bits, 8)
    word_dtype = {8: torch.uint8, 24: torch.int32, 40: torch.int64}[word_bits]
    shifts = range(0, word_bits, bits)
    masks = torch.tensor([(2**bits - 1) << shift for shift in shifts], dtype=word_dtype, device=device)
    unshift = torch.tensor([2.0**-shift for shift in shifts], dtype=torch.float32, device=device)
    return masks, unshift
