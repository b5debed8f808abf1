"""Causal attention on (tokens, heads, head_dim), kept on the fused kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.backends.torch import kernels


def attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], window: int | None, starts: Tensor | None = None
) -> Tensor:
    """Attention within each of the sequences that lie end to end. `starts` has their bounds, on a CUDA device."""
    if kernels.serves(q):
        return kernels.Attention.apply(q, k, v, lengths, window)
    if len(set(lengths)) == 1:
        q, k, v = (x.unflatten(0, (len(lengths), -1)) for x in (q, k, v))
        return _rows(q, k, v, window).flatten(0, 1)
    if starts is not None and has_flash(q):
        from torch.nn.attention.varlen import varlen_attn

        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        reach = (window - 1 if window else -1, 0)
        return varlen_attn(q, k, v, starts, starts, max(lengths), max(lengths), window_size=reach)  # type: ignore[return-value]
    # One call for each sequence does no work between sequences, as a mask over all of them would.
    sequences = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([_rows(q, k, v, window) for q, k, v in sequences], 1)[0]


def attend_last(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """In generation: the queries are those of the last keys."""
    return _rows(q[None], k[None], v[None], window)[0]


def _rows(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """(rows, length, heads, head_dim). The queries are those of the last keys."""
    queries, keys = q.shape[1], k.shape[1]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None
    if (window is not None and keys > window) or 1 < queries < keys:
        distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
        mask = (distance >= 0) & (distance < (window or keys))
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.is_cuda and (mask is not None or not has_flash(q)):
        # Only the flash kernel takes grouped heads. Without it they would fall to the kernel that holds every score.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None and queries > 1, enable_gqa=group > 1)
    return out.transpose(1, 2)


def has_flash(q: Tensor) -> bool:
    """Windows builds, cards before Ampere and float32 all lack the flash kernel."""
    return (
        q.is_cuda
        and q.dtype != torch.float32
        and q.shape[-1] in range(8, 257, 8)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


class KeyValueCache:
    """One layer's keys and values during generation. Its room doubles, so that a token seldom copies them."""

    def __init__(self) -> None:
        self.held: Tensor | None = None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, start: int, attention: Callable[..., Tensor], **table: Tensor
    ) -> Tensor:
        end = start + len(k)
        if self.held is None or self.held.shape[1] < end:
            larger = k.new_empty((2, max(256, 2 * end), *k.shape[1:]))
            if self.held is not None:
                larger[:, :start] = self.held[:, :start]
            self.held = larger
        self.held[0, start:end], self.held[1, start:end] = k, v
        return attention(q, self.held[0, :end], self.held[1, :end], **table)
