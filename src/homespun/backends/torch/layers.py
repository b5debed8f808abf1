"""One layer of the decoder, as functions of its tensors. model/layers.py describes what it computes.

Activations are (tokens, features). The residual stream stays in float32, and each branch computes in `inputs.dtype`.
A layer is two halves around its mixer. They see no sequence boundaries, so compiling them once serves every batch and
every layer that has the same description. Experts, whose shapes depend on the data, cut the second half in two.
The second half passes nothing from token to token, so on a long row it can go by tiles (tiles.py).
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from homespun.backends.torch import experts, kernels, recurrent
from homespun.backends.torch.compiling import compiled, mark_length_dynamic
from homespun.backends.torch.linear import LoraInputs, Module, can_join, joined_linear, linear, linears
from homespun.backends.torch.rotary import Rotation, rotate
from homespun.backends.torch.shared_prefixes import SharedPrefixes
from homespun.backends.torch.tiles import by_tiles
from homespun.model.layers import GatedDeltaConfig, LayerConfig, ShortConvConfig

Layer = dict[str, Module]  # by role, such as q_proj
Block = Callable[[Tensor, Layer], Tensor]
# Takes q, k and v as (tokens, heads, head_dim), and as `table` the layer's learned relative bias if it has one.
Attention = Callable[..., Tensor]

# The modules that read one input. Where it pays, those that a layer has are laid side by side to make one product.
QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")
SHARED_INPUTS = (QKV, GATE_UP, recurrent.DELTA_INPUTS)

ALL_TOKENS = slice(None)


class LayerInputs(NamedTuple):
    """What a layer needs in one micro-batch beside its tensors, in a form that the compiler can trace."""

    config: LayerConfig
    dtype: torch.dtype
    rotation: Rotation | None
    lora: LoraInputs


class Mixing(NamedTuple):
    """How a layer's mixer reaches other tokens. The compiler sees none of this."""

    lengths: tuple[int, ...]  # of the sequences that lie end to end
    attention: Attention | None = None
    # In generation, `KVCache.extend` or `RecurrentState.advance` for this forward pass.
    extend_cache: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    advance: recurrent.Advance | None = None
    shared: SharedPrefixes | None = None  # for a recurrent mixer. `attention` has them already


def block(
    x: Tensor,
    per_layer_input: Tensor | None,
    *borrowed_kv: Tensor,
    layer: Layer,
    inputs: LayerInputs,
    mixing: Mixing,
    lends_kv: bool,
    compile: bool,
    mlp_tile: int = 0,
    on_routing: experts.RoutingHook | None = None,
    wanted: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The new residual stream, followed by the layer's keys and values if it lends them to later layers.

    With `wanted`, the second half computes only the tokens with these indices, and the stream has only their rows.
    Whatever may need a gradient is a positional argument or a result, so that a checkpoint sees all of it.
    """
    lent_kv: Sequence[Tensor] = ()
    gate = None
    run = partial(_run, layer=layer, inputs=inputs, compile=compile)

    if inputs.config.attention:
        q, kv, gate = run(before_attention, x)
        if kv and mixing.extend_cache:
            kv = mixing.extend_cache(*kv)
        mixed = _attend(q, *(kv or borrowed_kv), layer=layer, attention=mixing.attention)
        if lends_kv:
            lent_kv = kv
        del q, kv  # without a backward pass to keep them for, the MLP can have their memory
    else:
        mixed = _recur(run(mixer_input, x), layer, inputs, mixing, compile)

    if wanted is not None:
        x = x.index_select(0, wanted)
        mixed = mixed.index_select(0, wanted)
        gate, per_layer_input, noise = (
            None if by_token is None else by_token.index_select(0, wanted)
            for by_token in (gate, per_layer_input, inputs.lora.token_noise)
        )
        inputs = inputs._replace(lora=inputs.lora._replace(token_noise=noise))

    second_half = partial(_second_half, layer=layer, inputs=inputs, compile=compile, on_routing=on_routing)
    if not mlp_tile:
        return second_half(ALL_TOKENS, x, mixed, gate, per_layer_input), *lent_kv
    trained = any(tensor.requires_grad for module in layer.values() for tensor in module.values())
    return by_tiles(second_half, mlp_tile, x, mixed, gate, per_layer_input, trained=trained), *lent_kv


def _second_half(
    tokens: slice,
    x: Tensor,
    mixed: Tensor,
    gate: Tensor | None,
    per_layer_input: Tensor | None,
    *,
    layer: Layer,
    inputs: LayerInputs,
    compile: bool,
    on_routing: experts.RoutingHook | None,
) -> Tensor:
    """All that follows the mixer, for these of the micro-batch's tokens. The activations have only their rows."""
    config = inputs.config
    if tokens != ALL_TOKENS and inputs.lora.token_noise is not None:
        # The compiler would tell views apart by their offsets.
        inputs = inputs._replace(lora=inputs.lora._replace(token_noise=inputs.lora.token_noise[tokens].clone()))
    run = partial(_run, layer=layer, inputs=inputs, compile=compile)

    if not config.experts:
        return run(after_mixer, x, mixed, gate, per_layer_input)
    x, dense, normed = run(before_experts, x, mixed, gate)
    routing = experts.route(x if config.experts.own_norms else normed, layer, config.experts, config.norm_eps)
    if on_routing:
        on_routing(routing._replace(tokens=tokens))
    routed = experts.mixture(normed, routing, layer, config.experts, inputs.lora)
    return run(after_experts, x, dense, routed, per_layer_input)


def _run(
    part: Callable[..., Any], *activations: Tensor | None, layer: Layer, inputs: LayerInputs, compile: bool
) -> Any:
    if compile:
        mark_length_dynamic(*activations, *(inputs.rotation or ()), inputs.lora.token_noise)
        part = compiled(part)
    return part(*activations, layer, inputs)


def present(roles: Sequence[str], layer: Collection[str]) -> list[str]:
    return [role for role in roles if role in layer]


def norm(x: Tensor, module: Module, config: LayerConfig, dtype: torch.dtype, gain: float = 1.0) -> Tensor:
    """An RMSNorm. Its offset and the `gain` go into its weight, where they cost no pass over `x` and no rounding."""
    weight = module["weight"]
    if config.norm_offset:
        weight = weight.float() + config.norm_offset
    if gain != 1:
        weight = weight.float() * gain
    return kernels.rms_norm(x, weight, config.norm_eps, dtype)


# The parts that are compiled. The compiler fails on an `assert` of a bare object, so theirs compare with None.


def mixer_input(x: Tensor, layer: Layer, inputs: LayerInputs) -> Tensor:
    return norm(x, layer["mixer_norm"], inputs.config, inputs.dtype)


def before_attention(x: Tensor, layer: Layer, inputs: LayerInputs) -> tuple[Tensor, Sequence[Tensor], Tensor | None]:
    """The queries, the keys and values if the layer has its own, and the logits of the gate on attention's output."""
    config = inputs.config
    attention = config.attention
    assert attention is not None
    q, kv, gate = _project_qkv(mixer_input(x, layer, inputs), layer, inputs)

    # Every attention kernel divides the scores by sqrt(head_dim). The queries carry any other scale.
    gain = 1.0 if attention.scale is None else attention.scale * attention.head_dim**0.5
    if attention.qk_norm:
        q = norm(q, layer["q_norm"], config, inputs.dtype, gain)
    elif gain != 1:
        q = q * gain
    if not kv:
        return rotate(q, inputs.rotation, is_query=True), (), gate

    k, v = kv
    if attention.qk_norm:
        k = norm(k, layer["k_norm"], config, inputs.dtype)
    if attention.v_norm:
        v = kernels.rms_norm(v, torch.ones(attention.head_dim, device=v.device), config.norm_eps, inputs.dtype)
    return rotate(q, inputs.rotation, is_query=True), (rotate(k, inputs.rotation), v), gate


def after_mixer(
    x: Tensor, mixed: Tensor, gate: Tensor | None, per_layer_input: Tensor | None, layer: Layer, inputs: LayerInputs
) -> Tensor:
    x = _add_mixer(x, mixed, gate, layer, inputs)
    normed = norm(x, layer["mlp_norm"], inputs.config, inputs.dtype)
    return _add_mlp_and_finish(x, _dense_mlp(normed, layer, inputs), per_layer_input, layer, inputs)


def before_experts(
    x: Tensor, mixed: Tensor, gate: Tensor | None, layer: Layer, inputs: LayerInputs
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The residual stream, the dense MLP's output if there is one, and the experts' input."""
    config = inputs.config
    assert config.experts is not None
    x = _add_mixer(x, mixed, gate, layer, inputs)
    normed = norm(x, layer["mlp_norm"], config, inputs.dtype)
    if not config.mlp:
        return x, None, normed
    dense = _dense_mlp(normed, layer, inputs)
    if config.experts.gates_dense_mlp:
        dense = dense * linear(normed, layer["shared_expert_gate"], inputs.lora).sigmoid()
    if config.experts.own_norms:
        dense = norm(dense, layer["dense_out_norm"], config, torch.float32)
        normed = norm(x, layer["experts_norm"], config, inputs.dtype)
    return x, dense, normed


def after_experts(
    x: Tensor, dense: Tensor | None, routed: Tensor, per_layer_input: Tensor | None, layer: Layer, inputs: LayerInputs
) -> Tensor:
    if "experts_out_norm" in layer:
        routed = norm(routed, layer["experts_out_norm"], inputs.config, torch.float32)
    return _add_mlp_and_finish(x, routed if dense is None else routed + dense, per_layer_input, layer, inputs)


# The mixer


def _project_qkv(normed: Tensor, layer: Layer, inputs: LayerInputs) -> tuple[Tensor, Sequence[Tensor], Tensor | None]:
    """As `before_attention`, but before the norms and the rotation. Each is (tokens, heads, features)."""
    attention = inputs.config.attention
    assert attention is not None
    outputs: Sequence[Tensor]
    if attention.fused_qkv:
        widths = [heads * attention.head_dim for heads in (attention.heads, attention.kv_heads, attention.kv_heads)]
        outputs = linear(normed, layer["qkv_proj"], inputs.lora).split(widths, 1)
    else:
        outputs = linears(normed, layer, present(QKV, layer), inputs.lora)
    q = outputs[0].unflatten(1, (attention.heads, -1))
    kv = [y.unflatten(1, (attention.kv_heads, -1)) for y in outputs[1:]]
    if kv:
        v = kv[0] if attention.values_from_k_proj else kv[1]
        # Attention keeps the values, and a view would keep the unrotated q and k too.
        kv = [kv[0], v if attention.v_norm else v.contiguous()]

    gate = None
    if attention.output_gate == "feature":
        q, gate = q.chunk(2, -1)
    elif attention.output_gate == "head":
        gate = linear(normed, layer["g_proj"], inputs.lora)[..., None]
    return q, kv, gate


def _attend(*qkv: Tensor, layer: Layer, attention: Attention | None) -> Tensor:
    assert attention is not None
    options: dict[str, Any] = {"table": layer["relative_bias"]["weight"]} if "relative_bias" in layer else {}
    return attention(*qkv, **options).flatten(1)


def _recur(normed: Tensor, layer: Layer, inputs: LayerInputs, mixing: Mixing, compile: bool) -> Tensor:
    mixer = inputs.config.mixer
    sequences = mixing.lengths, mixing.shared, mixing.advance
    if isinstance(mixer, GatedDeltaConfig):
        eps = inputs.config.norm_eps
        return recurrent.gated_delta(normed, layer, mixer, eps, inputs.lora, *sequences, compile)
    assert isinstance(mixer, ShortConvConfig)
    return recurrent.short_conv(normed, layer, mixer, inputs.lora, *sequences, compile)


def _add_mixer(x: Tensor, mixed: Tensor, gate: Tensor | None, layer: Layer, inputs: LayerInputs) -> Tensor:
    """Attention's output has yet to be projected. That of the other mixers is projected already."""
    if gate is not None:
        mixed = (mixed.unflatten(1, (gate.shape[1], -1)) * gate.sigmoid()).flatten(1)
    if inputs.config.attention:
        mixed = linear(mixed, layer["o_proj"], inputs.lora)
    if inputs.config.sandwich_norms:
        mixed = norm(mixed, layer["mixer_out_norm"], inputs.config, torch.float32)
    return x + mixed


# The MLP


def _dense_mlp(normed: Tensor, layer: Layer, inputs: LayerInputs) -> Tensor:
    mlp = inputs.config.mlp
    assert mlp is not None
    if mlp.fused_gate_up:
        gated = kernels.fused_glu(linear(normed, layer["gate_up_proj"], inputs.lora), mlp.activation)
    elif can_join(normed, layer, GATE_UP, inputs.lora):  # then their gradients are written side by side too
        gated = kernels.fused_glu(joined_linear(normed, layer, GATE_UP, inputs.lora), mlp.activation)
    else:
        gate, up = linears(normed, layer, GATE_UP, inputs.lora)
        gated = kernels.glu(gate, up, mlp.activation)
        del gate, up
    return linear(gated, layer["down_proj"], inputs.lora)


def _add_mlp_and_finish(
    x: Tensor, mlp_output: Tensor, per_layer_input: Tensor | None, layer: Layer, inputs: LayerInputs
) -> Tensor:
    config = inputs.config
    if config.sandwich_norms:
        mlp_output = norm(mlp_output, layer["mlp_out_norm"], config, torch.float32)
    x = x + mlp_output
    if per_layer_input is not None:
        assert config.mlp is not None
        gate = linear(x.to(inputs.dtype), layer["per_layer_gate"], inputs.lora)
        gated = kernels.glu(gate, per_layer_input, config.mlp.activation)
        x = x + norm(
            linear(gated, layer["per_layer_proj"], inputs.lora), layer["per_layer_norm"], config, torch.float32
        )
    if config.scales_output:
        x = x * layer["layer"]["layer_scalar"]
    return x
