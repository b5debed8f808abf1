"""Causal attention on PyTorch's fused kernels. Tensors are (tokens, heads, head_dim) where nothing else is said.

A GPU has up to three kernels. Flash attention takes grouped heads, packed sequences and windows, but no mask. The
memory-efficient kernel takes all of those but grouped heads, and is the only one on Windows, before Ampere and in
float32. cuDNN's is the fastest on Hopper, but builds a plan for each new shape.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from homespun.backends import fast_paths
from homespun.backends.torch.kernels.plain import soft_cap_

FLASH_HEAD_DIMS = range(8, 257, 8)
HEAD_DIM_MULTIPLE = 8  # the kernels read 16 bytes at a time
# cuDNN gets only lengths that are multiples of this, as in pretraining. There are few of those, and so few plans.
CUDNN_LENGTH_MULTIPLE = 128
CAUSAL_FROM_TOP_LEFT = 1  # of the memory-efficient kernel's CustomMaskType


# Which kernels there are


def on_gpu(x: Tensor) -> bool:
    """Meta tensors, on which a GPU's work is counted, take the branches of an Ampere card."""
    return x.is_cuda or x.is_meta


def has_flash(q: Tensor) -> bool:
    if not on_gpu(q) or q.dtype == torch.float32 or q.shape[-1] not in FLASH_HEAD_DIMS:
        return False
    allowed = q.is_meta or _pytorch_allows(SDPBackend.FLASH_ATTENTION, q.device, q.dtype, q.shape[-1])
    return allowed and fast_paths.enabled("flash_attention")


def has_efficient_varlen(q: Tensor) -> bool:
    if not on_gpu(q) or q.shape[-1] % HEAD_DIM_MULTIPLE:
        return False
    allowed = q.is_meta or _pytorch_allows(SDPBackend.EFFICIENT_ATTENTION, q.device, q.dtype, q.shape[-1])
    return allowed and fast_paths.enabled("efficient_varlen_attention")


@cache
def _pytorch_allows(backend: SDPBackend, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """For both passes. The answer depends on the build, the card and the head size, and on ROCm on much else."""
    cuda = torch.backends.cuda
    is_flash = backend == SDPBackend.FLASH_ATTENTION
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(backend):
        q = torch.empty(1, 2, 16, head_dim, dtype=dtype, device=device, requires_grad=True)
        kv = q[:, :1] if is_flash else q
        params = cuda.SDPAParams(q, kv, kv, None, 0.0, True, is_flash)  # no mask, no dropout, causal, grouped heads
        return cuda.can_use_flash_attention(params) if is_flash else cuda.can_use_efficient_attention(params)


def allowed_kernels(flash: bool, num_queries: int, num_keys: int) -> AbstractContextManager[Any]:
    """Limits what `scaled_dot_product_attention` may choose on a GPU. cuDNN counts as a kind of flash attention."""
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if flash:
        backends.append(SDPBackend.FLASH_ATTENTION)
        if num_queries == num_keys and num_keys % CUDNN_LENGTH_MULTIPLE == 0:
            backends.append(SDPBackend.CUDNN_ATTENTION)
    return sdpa_kernel(backends)


# Sequences that lie end to end


class EndToEnd(NamedTuple):
    lengths: tuple[int, ...]
    cu_seqlens: Tensor  # int32: the start of each sequence, and the end of the last


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], window: int | None, cu_seqlens: Tensor | None
) -> Tensor:
    longest = max(lengths)
    if window is not None and window >= longest:
        window = None
    one_length = len(set(lengths)) == 1
    # The variable-length kernels also skip what lies outside a window, for which the others would need a mask.
    if cu_seqlens is not None and (window or not one_length):
        if has_flash(q) and fast_paths.enabled("varlen_attention"):
            return varlen_attention(q, k, v, cu_seqlens, longest, window)
        if has_efficient_varlen(q):
            return EfficientVarlenAttention.apply(q, k, v, cu_seqlens, longest, window)
    if one_length:
        return equal_length_attention(q, k, v, len(lengths), window)
    return per_sequence_attention(q, k, v, lengths, window)


def equal_length_attention(q: Tensor, k: Tensor, v: Tensor, sequences: int, window: int | None) -> Tensor:
    q, k, v = (x.unflatten(0, (sequences, -1)) for x in (q, k, v))
    return batched_attention(q, k, v, window).flatten(0, 1)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, window: int | None, keys: EndToEnd | None = None
) -> Tensor:
    """Sequences of different lengths in one call of the flash kernel.

    `keys` is for sequences that have more keys than queries. The kernel aligns the last query with the last key.
    """
    from torch.nn.attention.varlen import varlen_attn

    keys_before = window - 1 if window else -1  # -1 means all of them
    options: dict[str, Any] = {"window_size": (keys_before, 0)}
    if _takes_grouped_heads(varlen_attn):
        options["enable_gqa"] = True
    else:
        k, v = repeat_heads(q, k, v, dim=1)
    cu_keys, most_keys = (keys.cu_seqlens, max(keys.lengths)) if keys else (cu_seqlens, longest)
    return cast(Tensor, varlen_attn(q, k, v, cu_seqlens, cu_keys, longest, most_keys, **options))


@cache
def _takes_grouped_heads(varlen_attn: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(varlen_attn).parameters  # PyTorch 2.11's does not


class EfficientVarlenAttention(torch.autograd.Function):
    """Sequences of different lengths in one call of the memory-efficient kernel.

    PyTorch's own derivative of this operator forgets the window, and would keep the repeated keys and values.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, window: int | None
    ) -> Tensor:
        all_k, all_v = repeat_heads(q, k, v, dim=1)
        ctx.options = {
            "bias": None,
            "cu_seqlens_q": cu_seqlens,
            "cu_seqlens_k": cu_seqlens,
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
            "dropout_p": 0.0,
            "custom_mask_type": CAUSAL_FROM_TOP_LEFT,
            "window_size": window,  # it counts the query's own key, as ours does
        }
        out, logsumexp, seed, offset, _, _ = torch.ops.aten._efficient_attention_forward(
            q[None], all_k[None], all_v[None], compute_log_sumexp=True, **ctx.options
        )
        ctx.save_for_backward(q, k, v, out, logsumexp, seed, offset)
        return out[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, logsumexp, seed, offset = ctx.saved_tensors
        all_k, all_v = repeat_heads(q, k, v, dim=1)
        grad_q, grad_k, grad_v, _ = torch.ops.aten._efficient_attention_backward(
            grad[None],
            q[None],
            all_k[None],
            all_v[None],
            out=out,
            logsumexp=logsumexp,
            philox_seed=seed,
            philox_offset=offset,
            bias_requires_grad=False,
            **ctx.options,
        )
        kv_heads = k.shape[1]
        if kv_heads < q.shape[1]:
            grad_k, grad_v = (x.unflatten(2, (kv_heads, -1)).sum(3) for x in (grad_k, grad_v))
        return grad_q[0], grad_k[0], grad_v[0], None, None, None


def per_sequence_attention(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], window: int | None) -> Tensor:
    """One call for each sequence computes no scores between sequences, as a mask over all of them would."""
    queries, keys, values = (x[None].split(lengths, 1) for x in (q, k, v))
    outputs = [batched_attention(q, k, v, window) for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs, 1)[0]


# Rows of one length


def cached_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """The queries are those of the last keys."""
    if on_gpu(q) and window:
        reach = window + len(q) - 1  # no query sees an earlier key, and so a single query needs no mask
        k, v = k[-reach:], v[-reach:]
    return batched_attention(q[None], k[None], v[None], window)[0]


def batched_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """On (rows, length, heads, head_dim). If there are fewer queries than keys, they are those of the last keys."""
    num_queries, num_keys = q.shape[1], k.shape[1]
    mask = _explicit_mask(num_queries, num_keys, window, q.device)
    is_causal = mask is None and num_queries > 1
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=q.shape[1] > k.shape[1])

    if not on_gpu(q):
        return attend(q, k, v).transpose(1, 2)

    # Without flash attention, grouped heads would fall to the kernel that holds every score.
    flash = mask is None and has_flash(q)
    with allowed_kernels(flash, num_queries, num_keys):
        if flash:
            out = attend(q, k, v)
        elif num_queries == 1:  # the heads of a group can stand as the queries of one head, which copies no cache
            out = attend(q.reshape(len(q), k.shape[1], -1, q.shape[-1]), k, v).reshape(q.shape)
        else:
            out = attend(q, *repeat_heads(q, k, v, dim=1))
    return out.transpose(1, 2)


def repeat_heads(q: Tensor, k: Tensor, v: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The keys and the values, with a head for each head of the queries."""
    group_size = q.shape[dim] // k.shape[dim]
    if group_size == 1:
        return k, v
    return k.repeat_interleave(group_size, dim), v.repeat_interleave(group_size, dim)


def _explicit_mask(num_queries: int, num_keys: int, window: int | None, device: torch.device) -> Tensor | None:
    """(queries, keys), or None where `is_causal` says it all, as the fastest kernels take no mask."""
    window_hides_keys = window is not None and num_keys > window
    # `is_causal` aligns the first query with the first key, which is wrong after cached keys.
    follows_cache = 1 < num_queries < num_keys
    if not (window_hides_keys or follows_cache):
        return None
    query_positions = torch.arange(num_keys - num_queries, num_keys, device=device)
    distance = query_positions[:, None] - torch.arange(num_keys, device=device)
    return (distance >= 0) & (distance < (window or num_keys))


# One token of each of several sequences


class CachedRows(NamedTuple):
    """What some sequences see of a cache, (slots, kv_heads, tokens, head_dim): the first `counts` of their rows."""

    selection: slice | Tensor  # the slots, as a slice if they are consecutive
    slots: Tensor  # (sequences,) int64, as is `counts`
    counts: Tensor
    longest: int

    def select(self, cached: Tensor) -> Tensor:
        return cached[:, :, : self.longest][self.selection]


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, rows: CachedRows, soft_cap: float | None) -> Tensor:
    k, v = rows.select(keys), rows.select(values)
    if len(q) == 1 and not soft_cap:  # which needs no mask
        return batched_attention(q[:, None], k.transpose(1, 2), v.transpose(1, 2), window=None)[:, 0]
    visible = torch.arange(rows.longest, device=q.device) < rows.counts[:, None, None, None]
    grouped = q.unflatten(1, (k.shape[1], -1))  # the heads of a group stand as the queries of one head
    if soft_cap:
        scores = soft_cap_((grouped @ k.mT).float() * q.shape[-1] ** -0.5, soft_cap)
        out = torch.where(visible, scores, -torch.inf).softmax(-1).to(v.dtype) @ v
    else:
        with allowed_kernels(False, 1, rows.longest) if on_gpu(q) else nullcontext():
            out = F.scaled_dot_product_attention(grouped, k, v, visible)
    return out.flatten(1, 2)
