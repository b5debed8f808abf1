"""The mixers whose memory of a sequence has a fixed size: Gated DeltaNet, and LFM2's short convolution."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from homespun.backends.mlx import fused
from homespun.backends.mlx.checkpointing import kept
from homespun.backends.mlx.convolution import causal_conv
from homespun.backends.mlx.delta_rule import delta_rule
from homespun.backends.mlx.feeds import Feeds
from homespun.backends.mlx.kv_cache import RecurrentCache, RecurrentState
from homespun.backends.mlx.linear import Module, project
from homespun.backends.mlx.sequences import Sequences
from homespun.model.layers import GatedDeltaConfig
from homespun.model.lora import LoraConfig

L2_NORM_EPS = 1e-6  # transformers fixes it, whatever the config's epsilon


def gated_delta(
    x: mx.array,
    layer: dict[str, Module],
    config: GatedDeltaConfig,
    norm_eps: float,
    lora: LoraConfig | None,
    noise: mx.array | None,
    sequences: Sequences,
    cache: RecurrentCache | None,
) -> mx.array:
    """From and to (rows, length, width). `cache` is for generation, and is updated in place."""
    qkv, z, b, a = (project(x, layer[f"in_proj_{name}"], lora, noise) for name in ("qkv", "z", "b", "a"))
    beta = mx.sigmoid(b.astype(mx.float32))
    decay = {name: array.astype(mx.float32) for name, array in layer["delta_decay"].items()}
    log_decay = -mx.exp(decay["A_log"]) * mx.logaddexp(a.astype(mx.float32) + decay["dt_bias"], 0)

    def mix(qkv: mx.array, log_decay: mx.array, beta: mx.array, conv: Module) -> mx.array:
        convolve_and_recur = partial(_convolve_and_recur, conv=conv, config=config)
        return _by_sequence(convolve_and_recur, sequences, cache, qkv, log_decay, beta)

    # This part is a small share of the layer's arithmetic, and would be most of what it keeps for the backward pass.
    run = mix if cache else mx.checkpoint(mix)
    mixed = kept(run, qkv, log_decay, beta, layer["delta_conv"], replayed_as=mix)  # (rows, length, heads, value_dim)
    normed = fused.rms_norm(mixed, layer["delta_norm"]["weight"], norm_eps).astype(x.dtype)
    return project(fused.swiglu(z, normed.flatten(2)), layer["delta_out_proj"], lora, noise)


def short_conv(
    x: mx.array,
    layer: dict[str, Module],
    lora: LoraConfig | None,
    noise: mx.array | None,
    sequences: Sequences,
    cache: RecurrentCache | None,
) -> mx.array:
    """From and to (rows, length, width). `cache` is for generation, and is updated in place."""
    input_gate, output_gate, values = mx.split(project(x, layer["conv_in_proj"], lora, noise), 3, -1)
    convolved = _by_sequence(partial(causal_conv, module=layer["conv"]), sequences, cache, input_gate * values)
    return project(output_gate * convolved, layer["conv_out_proj"], lora, noise)


def _by_sequence(
    mix: Callable[..., mx.array], sequences: Sequences, cache: RecurrentCache | None, *arrays: mx.array
) -> mx.array:
    """`mix` gets arrays with one sequence in each row, and those sequences' `state`."""
    if cache is None:
        return sequences.apply(partial(mix, state=None), *arrays)
    assert isinstance(sequences, Feeds)
    by_group = zip(sequences.groups, *map(sequences.split, arrays), strict=True)
    return sequences.join([mix(*own, state=cache.of(group.slots)) for group, *own in by_group])


def _convolve_and_recur(
    qkv: mx.array,
    log_decay: mx.array,
    beta: mx.array,
    conv: Module,
    config: GatedDeltaConfig,
    state: RecurrentState | None,
) -> mx.array:
    """Each row is one sequence."""
    qkv = causal_conv(qkv, conv, state)
    key_width = config.key_heads * config.key_dim
    q, k, v = mx.split(qkv * mx.sigmoid(qkv), [key_width, 2 * key_width], -1)
    q = _l2_norm(mx.unflatten(q, -1, (config.key_heads, -1)), length=config.key_dim**-0.5)
    k = _l2_norm(mx.unflatten(k, -1, (config.key_heads, -1)), length=1)
    v = mx.unflatten(v, -1, (config.value_heads, -1))
    output, matrices = delta_rule(q, k, v, log_decay, beta, state.matrices if state else None)
    if state:
        state.matrices = matrices
    return output


def _l2_norm(x: mx.array, length: float) -> mx.array:
    """Scales each vector to this length, by way of the fused RMSNorm."""
    size = x.shape[-1]
    return fused.rms_norm(x, None, L2_NORM_EPS / size) * (length / size**0.5)
