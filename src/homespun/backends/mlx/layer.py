"""One layer of our decoder on MLX: what a LayerConfig describes.

Activations are (rows, length, features). The residual stream stays in float32, and each branch computes in `dtype`.
A row may hold several sequences, so whatever mixes tokens goes through `Sequences.apply`.
"""

import mlx.core as mx

from homespun.backends.mlx import experts, fused
from homespun.backends.mlx.attention import Attention, KeysAndValues
from homespun.backends.mlx.block_attention import BlockSparseAttention
from homespun.backends.mlx.kv_cache import KeyValueCache, LayerCache, RecurrentCache
from homespun.backends.mlx.linear import Module, matmul, project, trained_parts
from homespun.backends.mlx.offload_costs import keeps_mlp_output
from homespun.backends.mlx.recurrent import gated_delta, short_conv
from homespun.backends.mlx.rotary import Positions
from homespun.backends.mlx.sequences import Sequences
from homespun.backends.mlx.tiles import by_tiles
from homespun.backends.mlx.wanted_tokens import WantedTokens
from homespun.model.layers import GatedDeltaConfig, LayerConfig
from homespun.model.lora import LoraConfig

LayerWeights = dict[str, Module]  # by role, such as q_proj

# The modules that only a layer's mixer uses, beside its projections.
MIXER_ROLES = {
    "mixer_norm",
    "mixer_out_norm",
    "q_norm",
    "k_norm",
    "relative_bias",
    "delta_conv",
    "delta_decay",
    "delta_norm",
    "conv",
}


class DecoderLayer:
    """It holds no weights, so equal layers share one."""

    def __init__(self, config: LayerConfig, lora: LoraConfig | None, dtype: mx.Dtype) -> None:
        self.config = config
        self.lora = lora
        self.dtype = dtype
        self.attention = Attention(config, lora) if config.attention else None

    def forward(
        self,
        x: mx.array,
        weights: LayerWeights,
        noise: mx.array | None,
        shared: KeysAndValues,
        per_layer_input: mx.array | None,
        *,
        sequences: Sequences,
        positions: Positions,
        blockwise: BlockSparseAttention | None,
        cache: LayerCache | None,
        shares: bool,
        on_routing: experts.RoutingHook | None = None,
        mlp_tile: int = 0,
        wanted: WantedTokens | None = None,
    ) -> tuple[mx.array, KeysAndValues]:
        """The residual stream after the layer, and its keys and values if it `shares` them with later layers.

        With `wanted`, that stream has only those tokens. So may `x`, if the layer borrows its keys and values.
        Whatever needs a gradient must be a positional argument, because `mx.checkpoint` gives none to an array that a
        function has captured.
        """
        normed = self._norm(x, weights["mixer_norm"]).astype(self.dtype)
        keys_and_values: KeysAndValues = []
        if self.attention:
            assert not isinstance(cache, RecurrentCache)
            mixed, keys_and_values = self.attention(
                normed, weights, noise, shared, sequences, positions, blockwise, cache, wanted
            )
        else:
            assert not isinstance(cache, KeyValueCache)
            mixed = self._recurrent_mixer(normed, weights, noise, sequences, cache)
            mixed = wanted.select(mixed) if wanted else mixed
        if wanted:
            x = x if wanted.is_selected(x) else wanted.select(x)
            noise = wanted.select_noise(noise)
            per_layer_input = None if per_layer_input is None else wanted.select(per_layer_input)
        x = x + self._out_norm(mixed, weights, "mixer_out_norm")
        per_token = [x] if per_layer_input is None else [x, per_layer_input]
        if 0 < mlp_tile < x.shape[0] * x.shape[1]:
            x = self._after_mixer_by_tiles(per_token, weights, noise, on_routing, mlp_tile)
        else:
            x = self._after_mixer(per_token, weights, noise, on_routing)
        return x, keys_and_values if shares else []

    def _after_mixer(
        self,
        per_token: list[mx.array],
        weights: LayerWeights,
        noise: mx.array | None,
        on_routing: experts.RoutingHook | None,
    ) -> mx.array:
        """The part that treats each token by itself. It takes the residual stream, and any per-layer input."""
        x, *per_layer_input = per_token
        x = x + self._out_norm(self._feed_forward(x, weights, noise, on_routing), weights, "mlp_out_norm")
        if per_layer_input:
            x = x + self._per_layer_branch(x, per_layer_input[0], weights, noise)
        if self.config.scales_output:
            x = x * weights["layer"]["layer_scalar"]
        return x

    def _after_mixer_by_tiles(
        self,
        per_token: list[mx.array],
        weights: LayerWeights,
        noise: mx.array | None,
        on_routing: experts.RoutingHook | None,
        size: int,
    ) -> mx.array:
        of_mixer = {*MIXER_ROLES, *self.config.mixer.projections(per_token[0].shape[-1])}
        trained = {role: trained_parts(module, self.lora) for role, module in weights.items() if role not in of_mixer}

        def on_tile(tile: slice, per_token: list[mx.array], trained: LayerWeights) -> mx.array:
            own_weights = {role: module | trained.get(role, {}) for role, module in weights.items()}
            own_noise = None if noise is None else noise.flatten()[None, tile]
            hook = (lambda routing: on_routing(routing._replace(tile=tile))) if on_routing else None
            return self._after_mixer(per_token, own_weights, own_noise, hook)

        return by_tiles(on_tile, size, per_token, trained)

    def _recurrent_mixer(
        self,
        x: mx.array,
        weights: LayerWeights,
        noise: mx.array | None,
        sequences: Sequences,
        cache: RecurrentCache | None,
    ) -> mx.array:
        mixer = self.config.mixer
        if isinstance(mixer, GatedDeltaConfig):
            return gated_delta(x, weights, mixer, self.config.norm_eps, self.lora, noise, sequences, cache)
        return short_conv(x, weights, self.lora, noise, sequences, cache)

    def _feed_forward(
        self, x: mx.array, weights: LayerWeights, noise: mx.array | None, on_routing: experts.RoutingHook | None
    ) -> mx.array:
        """The dense MLP, the mixture of experts, or their sum. `x` is the residual stream."""
        config = self.config.experts
        normed = self._norm(x, weights["mlp_norm"]).astype(self.dtype)
        if config is None:
            return self._mlp(normed, weights, noise)

        routing = experts.route(x if config.own_norms else normed, weights, config, self.config.norm_eps)
        if on_routing:
            routing = on_routing(routing)
        experts_input = self._norm(x, weights["experts_norm"]).astype(self.dtype) if config.own_norms else normed
        routed = experts.mixture(experts_input, routing, weights, config, self.lora, noise)
        if self.config.mlp is None:
            return routed
        dense = self._mlp(normed, weights, noise)
        if config.gates_dense_mlp:
            dense = dense * mx.sigmoid(matmul(normed, weights["shared_expert_gate"]))
        if config.own_norms:
            return self._norm(dense, weights["dense_out_norm"]) + self._norm(routed, weights["experts_out_norm"])
        return dense + routed

    def _mlp(self, x: mx.array, weights: LayerWeights, noise: mx.array | None) -> mx.array:
        config = self.config.mlp
        assert config
        if config.fused_gate_up:
            gate, up = mx.split(project(x, weights["gate_up_proj"], self.lora, noise), 2, -1)
        else:
            gate = project(x, weights["gate_proj"], self.lora, noise)
            up = project(x, weights["up_proj"], self.lora, noise)
        gated = fused.gated(config.activation, gate, up)
        return project(gated, weights["down_proj"], self.lora, noise, keep=keeps_mlp_output(self.config))

    def _per_layer_branch(
        self, x: mx.array, per_layer_input: mx.array, weights: LayerWeights, noise: mx.array | None
    ) -> mx.array:
        assert self.config.mlp
        gate = project(x.astype(self.dtype), weights["per_layer_gate"], self.lora, noise)
        gated = fused.gated(self.config.mlp.activation, gate, per_layer_input)
        return self._norm(project(gated, weights["per_layer_proj"], self.lora, noise), weights["per_layer_norm"])

    def _out_norm(self, branch: mx.array, weights: LayerWeights, role: str) -> mx.array:
        return self._norm(branch, weights[role]) if self.config.sandwich_norms else branch

    def _norm(self, x: mx.array, module: Module) -> mx.array:
        """In float32."""
        return fused.rms_norm(x.astype(mx.float32), module["weight"], self.config.norm_eps, self.config.norm_offset)
