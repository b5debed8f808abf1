"""An attention layer, from its normed input to its output projection."""

from functools import partial

import mlx.core as mx
import numpy as np

from homespun.backends.mlx import fused
from homespun.backends.mlx.block_attention import BlockSparseAttention
from homespun.backends.mlx.feeds import FeedGroup, Feeds
from homespun.backends.mlx.images import BatchImages
from homespun.backends.mlx.kv_cache import KeyValueCache
from homespun.backends.mlx.linear import Module, project
from homespun.backends.mlx.rotary import Positions, Rotary
from homespun.backends.mlx.sequences import Sequences
from homespun.backends.mlx.wanted_tokens import WantedTokens
from homespun.model.layers import LayerConfig
from homespun.model.lora import LoraConfig

# A layer's keys and values, each (rows, length, kv_heads, head_dim). The keys are normed but not yet rotated: a layer
# that shares them has the same RoPE as their source, and rotates them along with its queries.
# In generation they are what `KeyValueCache.extend` returns, which are rotated and include the earlier tokens'.
KeysAndValues = list[mx.array]


class Attention:
    """It holds no weights."""

    def __init__(self, layer_config: LayerConfig, lora: LoraConfig | None) -> None:
        assert layer_config.attention
        self.layer_config = layer_config
        self.config = config = layer_config.attention
        self.lora = lora
        self.rotary = Rotary(config)
        self.scale = self.rotary.score_gain * (config.head_dim**-0.5 if config.scale is None else config.scale)

    def __call__(
        self,
        x: mx.array,
        weights: dict[str, Module],
        noise: mx.array | None,
        shared: KeysAndValues,
        sequences: Sequences,
        positions: Positions,
        blockwise: BlockSparseAttention | None,
        cache: KeyValueCache | None,
        wanted: WantedTokens | None = None,
    ) -> tuple[mx.array, KeysAndValues]:
        """`shared` are the source's, in a layer that has one. Without `blockwise`, attention is fused.

        `wanted` is as in `DecoderLayer.forward`. The kernels need a query for every token all the same.
        """
        is_selected = wanted is not None and wanted.is_selected(x)
        output_noise = wanted.select_noise(noise) if wanted else noise
        q, gate, keys_and_values = self._project(x, weights, output_noise if is_selected else noise)
        if wanted and is_selected:
            q = wanted.spread(q, rows=len(shared[0]))
        elif wanted and gate is not None:
            gate = wanted.select(gate)
        if self.config.position_scale:
            beta, period = self.config.position_scale.beta, self.config.position_scale.period
            factors = 1 + beta * np.log1p(positions.of_tokens // period)
            q = (q * mx.array(factors.astype(np.float32))[..., None, None]).astype(q.dtype)

        bias_table = weights.get("relative_bias", {}).get("weight")
        if isinstance(sequences, Feeds):
            if cache:
                k, v = keys_and_values
                keys_and_values = cache.extend(self.rotary.rotate_tokens(k, sequences, positions), v, sequences)
            attended = self._attend_to_cache(q, keys_and_values or shared, bias_table, sequences, positions)
        else:
            attended = self._attend(q, keys_and_values or shared, bias_table, sequences, positions, blockwise)

        if wanted:
            attended = wanted.select(attended)
        if gate is not None:
            attended = attended * mx.sigmoid(gate)
        return project(attended.flatten(2), weights["o_proj"], self.lora, output_noise), keys_and_values

    def _project(
        self, x: mx.array, weights: dict[str, Module], noise: mx.array | None
    ) -> tuple[mx.array, mx.array | None, KeysAndValues]:
        """The queries, the output gate's logits, and the layer's own keys and values if it has any."""
        config = self.config

        def by_head(role: str, heads: int) -> mx.array:
            return mx.unflatten(project(x, weights[role], self.lora, noise), -1, (heads, -1))

        if config.fused_qkv:
            qkv = by_head("qkv_proj", config.heads + 2 * config.kv_heads)
            q, k, v = mx.split(qkv, [config.heads, config.heads + config.kv_heads], 2)
        else:
            q = by_head("q_proj", config.heads)
        gate = None
        if config.output_gate == "feature":
            q, gate = mx.split(q, 2, -1)
        elif config.output_gate == "head":
            gate = by_head("g_proj", config.heads)
        if config.qk_norm:
            q = self._norm(q, weights["q_norm"])
        if config.kv_source is not None:
            return q, gate, []

        if not config.fused_qkv:
            k = by_head("k_proj", config.kv_heads)
            v = k if config.values_from_k_proj else by_head("v_proj", config.kv_heads)
        if config.qk_norm:
            k = self._norm(k, weights["k_norm"])
        if config.v_norm:
            v = fused.rms_norm(v, None, self.layer_config.norm_eps)
        return q, gate, [k, v]

    def _attend(
        self,
        q: mx.array,
        keys_and_values: KeysAndValues,
        bias_table: mx.array | None,
        sequences: Sequences,
        positions: Positions,
        blockwise: BlockSparseAttention | None,
    ) -> mx.array:
        """From and to (rows, length, heads, head_dim), where the sequences are whole."""
        k, v = keys_and_values
        images = self._two_way_images(positions)
        if blockwise or images or not self.rotary.counts_along_rows(positions):
            q, k = (self.rotary.rotate_tokens(array, sequences, positions) for array in (q, k))
            unrotated = None
        else:  # rotating where each sequence has its own row saves gathering them twice
            unrotated = positions
        if blockwise:  # its mask keeps the sequences apart
            whole = (sequences.whole(array, blockwise.mask.rows) for array in (q, k, v))
            whole_q, whole_k, whole_v = _heads_first(*whole)
            attended = sequences.computed(blockwise(whole_q, whole_k, whole_v, bias_table).swapaxes(1, 2))
        else:
            attended = sequences.apply(partial(self._causal_attention, positions=unrotated), q, k, v)
        if images:
            attended = images.attend_both_ways(attended, q, k, v, self.scale, self.config.window)
        return attended

    def _causal_attention(self, q: mx.array, k: mx.array, v: mx.array, positions: Positions | None) -> mx.array:
        """From and to (rows, length, heads, head_dim), with one sequence in each row. With `positions`, it rotates."""
        q, k, v = _heads_first(q, k, v)
        if positions:
            q, k = (self.rotary.rotate_rows(array, positions) for array in (q, k))
        return fused.causal_attention(q, k, v, self.scale, self.config.window, self.config.soft_cap).swapaxes(1, 2)

    def _attend_to_cache(
        self, q: mx.array, cached: KeysAndValues, bias_table: mx.array | None, feeds: Feeds, positions: Positions
    ) -> mx.array:
        """From and to (1, tokens, heads, head_dim)."""
        q = self.rotary.rotate_tokens(q, feeds, positions)
        by_group = zip(feeds.groups, feeds.split(q), cached[::2], cached[1::2], strict=True)
        attended = feeds.join([self._attend_in_group(*own, bias_table, feeds) for own in by_group])
        if images := self._two_way_images(positions):
            k, v = (array.swapaxes(1, 2) for array in cached)
            attended = images.attend_both_ways(attended, q, k, v, self.scale, self.config.window)
        return attended

    def _attend_in_group(
        self, group: FeedGroup, q: mx.array, k: mx.array, v: mx.array, bias_table: mx.array | None, feeds: Feeds
    ) -> mx.array:
        """The queries and the result are (sequences, length, heads, head_dim). The others have their heads first."""
        config = self.config
        q = q.swapaxes(1, 2)
        if not group.block_masks:
            key_mask = feeds.key_mask(group, keys=k.shape[2])
            attended = fused.causal_attention(
                group.to_span(q), k, v, self.scale, config.window, config.soft_cap, key_mask
            )
            return group.from_span(attended).swapaxes(1, 2)
        if forgotten := group.end - k.shape[2]:  # a block mask counts keys from the start, and hides these
            k, v = (mx.pad(array, [(0, 0), (0, 0), (forgotten, 0), (0, 0)]) for array in (k, v))
        blockwise = feeds.blockwise(group.block_masks[config], self.scale, config.soft_cap)
        return blockwise(q, k, v, bias_table).swapaxes(1, 2)

    def _two_way_images(self, positions: Positions) -> BatchImages | None:
        """The pass's images, if their tokens see each other both ways in this layer."""
        images = positions.images
        return images if images and images.inputs.is_bidirectional(self.config.window) else None

    def _norm(self, x: mx.array, module: Module) -> mx.array:
        config = self.layer_config
        return fused.rms_norm(x, module["weight"], config.norm_eps, config.norm_offset).astype(x.dtype)


def _heads_first(*arrays: mx.array) -> list[mx.array]:
    """From (rows, length, heads, head_dim) to (rows, heads, length, head_dim)."""
    return [array.swapaxes(1, 2) for array in arrays]
