"""The Llama-family decoder in MLX, as functions of a dictionary of weights.

Activations are (rows, length, features). The residual stream stays in float32, and each branch computes in `dtype`.
"""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from homespun.model.network import Network, by_module
from homespun.model.rope import rope_frequencies

Module = dict[str, mx.array]
Layer = dict[str, Module]


class KeyValueCache:
    """One layer's keys and values during generation. Its room doubles, so that a token seldom copies them."""

    def __init__(self) -> None:
        self.held: list[mx.array] = []

    def extend(self, k: mx.array, v: mx.array, start: int) -> list[mx.array]:
        end = start + k.shape[2]
        if not self.held or self.held[0].shape[2] < end:
            room = (*k.shape[:2], max(256, 2 * end) - start, k.shape[3])
            kept = [x[:, :, :start] for x in self.held or (k, v)]
            self.held = [mx.concatenate([x, mx.zeros(room, k.dtype)], 2) for x in kept]
        self.held[0][:, :, start:end], self.held[1][:, :, start:end] = k, v
        return [x[:, :, :end] for x in self.held]


class Decoder:
    def __init__(self, network: Network, dtype: mx.Dtype) -> None:
        self.shape, self.dtype = network.shape, dtype
        frequencies, self.rope_gain = rope_frequencies(self.shape)
        self.periods = mx.array(1 / frequencies)

    def hidden(
        self, weights: Module, x: mx.array, recompute: int = 0, caches: Sequence[KeyValueCache] = (), start: int = 0
    ) -> mx.array:
        """From embedded tokens to what the head reads."""
        outer, layers = by_module(weights, self.shape.layers)
        for index, layer in enumerate(layers):
            block = partial(self.block, cache=caches[index] if caches else None, start=start)
            x = (mx.checkpoint(block) if index < recompute else block)(x, layer)
        return self.norm(x, outer["model.norm"])

    def block(self, x: mx.array, layer: Layer, cache: KeyValueCache | None, start: int) -> mx.array:
        x = x + self.attention(self.norm(x, layer["input_layernorm"]), layer, cache, start)
        h = self.norm(x, layer["post_attention_layernorm"])
        gate = self.project(h, layer["gate_proj"])
        return x + self.project(gate * mx.sigmoid(gate) * self.project(h, layer["up_proj"]), layer["down_proj"])

    def attention(self, h: mx.array, layer: Layer, cache: KeyValueCache | None, start: int) -> mx.array:
        rows, length, _ = h.shape
        size, window = self.shape.head_dim, self.shape.window
        q, k, v = (
            self.project(h, layer[name]).reshape(rows, length, -1, size) for name in ("q_proj", "k_proj", "v_proj")
        )
        if self.shape.qk_norm:
            q, k = self.norm(q, layer["q_norm"]), self.norm(k, layer["k_norm"])
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        rope = partial(
            mx.fast.rope, dims=size, traditional=False, base=None, scale=1.0, offset=start, freqs=self.periods
        )
        q, k = rope(q), rope(k)
        if cache:
            k, v = cache.extend(k, v, start)
        # Metal's fused backward pass takes the word "causal" only: a window or an array falls back to full scores.
        window_size = window if window and k.shape[2] > window else -1
        scale = self.rope_gain**2 / size**0.5
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal", window_size=window_size)
        return self.project(out.swapaxes(1, 2).reshape(rows, length, -1), layer["o_proj"])

    def norm(self, x: mx.array, module: Module) -> mx.array:
        return mx.fast.rms_norm(x, module["weight"], self.shape.norm_eps).astype(self.dtype)

    def project(self, x: mx.array, module: Module) -> mx.array:
        y = x @ module["weight"].astype(self.dtype).T
        return y + module["bias"].astype(self.dtype) if "bias" in module else y
