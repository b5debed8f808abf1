"""How each layer's mixer reaches other tokens in a micro-batch. cached_attention.py has generation's way."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from homespun.backends.engine import ExecutionConfig
from homespun.backends.torch import kernels
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.block_attention import BlockSparseAttention
from homespun.backends.torch.layers import Attention, Mixing
from homespun.backends.torch.shared_prefixes import SharedPrefixes, mix
from homespun.data.batching import Batch
from homespun.model.architecture import ModelConfig
from homespun.model.block_mask import make_block_mask
from homespun.model.layers import AttentionConfig
from homespun.model.masks import AttentionPattern


def batch_mixings(
    config: ModelConfig,
    batch: Batch,
    execution: ExecutionConfig,
    device: torch.device,
    shared: SharedPrefixes | None = None,
) -> list[Mixing]:
    """One for each layer, on the path that the plan chose. Layers with the same description share their attention."""
    attentions: dict[AttentionConfig | None, Attention] = {}
    if execution.attention == "blockwise":
        for description, pattern in distinct_patterns(config).items():
            mask = make_block_mask(pattern, description.heads, execution.attention_block, batch)
            attentions[description] = partial(_on_whole_sequences, BlockSparseAttention(mask, device), shared)
    elif _needs_pattern(config):
        raise ValueError("The fused kernels cannot compute a pattern or a soft cap. It needs attention='blockwise'.")
    else:
        cu_seqlens = None
        if device.type in ("cuda", "meta"):
            cu_seqlens = to_device(np.cumsum((0, *batch.lengths), dtype=np.int32), device)
        for description in distinct_patterns(config):
            attentions[description] = partial(
                kernels.attention,
                lengths=batch.lengths,
                window=description.window,
                cu_seqlens=cu_seqlens,
                shared=shared,
            )
    return [Mixing(batch.lengths, attentions.get(layer.attention), shared=shared) for layer in config.layers]


def _on_whole_sequences(
    attention: Attention, shared: SharedPrefixes | None, *qkv: Tensor, table: Tensor | None = None
) -> Tensor:
    return mix(shared, attention, qkv, weights=[table])


def _needs_pattern(config: ModelConfig) -> bool:
    return config.pattern is not None or any(attention.soft_cap for attention in config.attentions)


def distinct_patterns(config: ModelConfig) -> dict[AttentionConfig, AttentionPattern]:
    pairs = zip(config.layers, config.attention_patterns, strict=True)
    return {
        layer.attention: _with_soft_cap(pattern, layer.attention.soft_cap)
        for layer, pattern in pairs
        if layer.attention
    }


@cache  # so that every micro-batch gives flex_attention the same functions
def _with_soft_cap(pattern: AttentionPattern, cap: float | None) -> AttentionPattern:
    return replace(pattern, score=f"softcap({cap}), {pattern.score}") if cap else pattern
