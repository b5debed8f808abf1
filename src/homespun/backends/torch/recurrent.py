"""The mixers that carry a state of fixed size from token to token: the gated delta rule and the short convolution.

On every path, the backward pass keeps only the outputs of a mixer's input projections, and recomputes the rest.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.checkpointing import checkpoint_if_trained
from homespun.backends.torch.compiling import compiled_if, mark_length_dynamic
from homespun.backends.torch.kernels import plain_delta
from homespun.backends.torch.kernels.causal_conv import causal_conv, positions_within
from homespun.backends.torch.kernels.plain_delta import DeltaInputs
from homespun.backends.torch.kv_cache import Recurrence
from homespun.backends.torch.linear import LoraInputs, Module, linear, linears
from homespun.backends.torch.shared_prefixes import SharedPrefixes, mix
from homespun.model.layers import GatedDeltaConfig, ShortConvConfig

DELTA_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

Advance = Callable[[Sequence[Tensor], Recurrence, Recurrence], Tensor]  # `RecurrentState.advance`, in generation


def gated_delta(
    x: Tensor,
    layer: dict[str, Module],
    config: GatedDeltaConfig,
    norm_eps: float,
    lora: LoraInputs,
    lengths: tuple[int, ...],
    shared: SharedPrefixes | None,
    advance: Advance | None,
    compile: bool,
) -> Tensor:
    """`x` holds sequences of these `lengths` end to end. With `advance`, they go on from their states."""
    qkv, gate, beta_logits, decay_logits = linears(x, layer, DELTA_INPUTS, lora)
    decay = layer["delta_decay"]
    inputs = DeltaInputs(
        qkv=qkv,
        gate=gate,
        log_decay=-decay["A_log"].float().exp() * F.softplus(decay_logits.float() + decay["dt_bias"].float()),
        beta=beta_logits.float().sigmoid(),
        conv_weight=layer["delta_conv"]["weight"].squeeze(1),
        norm_weight=layer["delta_norm"]["weight"],
    )
    by_token = (inputs.qkv, inputs.gate, inputs.log_decay, inputs.beta)
    weights = (inputs.conv_weight, inputs.norm_weight)
    if advance:

        def run(
            rule: Callable[..., Sequence[Tensor]], by_token: Sequence[Tensor], state: Sequence[Tensor]
        ) -> Sequence[Tensor]:
            return rule(DeltaInputs._make([*by_token, *weights]), config, norm_eps, *state)

        mixed = advance(by_token, partial(run, plain_delta.extend), partial(run, plain_delta.step))
    else:

        def packed(*tensors: Tensor) -> Tensor:
            return kernels.gated_delta(DeltaInputs(*tensors), config, norm_eps, lengths, compile)

        mixed = mix(shared, packed, by_token, weights)
    return linear(mixed, layer["delta_out_proj"], lora)


def short_conv(
    x: Tensor,
    layer: dict[str, Module],
    config: ShortConvConfig,
    lora: LoraInputs,
    lengths: tuple[int, ...],
    shared: SharedPrefixes | None,
    advance: Advance | None,
    compile: bool,
) -> Tensor:
    """`x` holds sequences of these `lengths` end to end. With `advance`, they go on from their states."""
    projected = linear(x, layer["conv_in_proj"], lora)
    weight = layer["conv"]["weight"].squeeze(1)
    bias = layer["conv"]["bias"] if config.bias else None
    if advance:

        def scan(inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
            return _gated_conv(inputs[0], weight, bias, earlier=state[0])

        def step(inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
            output, latest = _gated_conv(inputs[0][None], weight, bias, earlier=state[0].transpose(0, 1))
            return output[0], latest.transpose(0, 1)

        mixed = advance([projected], scan, step)
    else:
        packed = partial(_packed_gated_conv, positions=positions_within(lengths, x.device), compile=compile)
        mixed = mix(shared, lambda *tensors: checkpoint_if_trained(packed, *tensors)[0], [projected], [weight, bias])
    return linear(mixed, layer["conv_out_proj"], lora)


def _packed_gated_conv(
    projected: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, compile: bool
) -> tuple[Tensor]:
    if compile:
        mark_length_dynamic(projected, positions)
    mixed, _ = compiled_if(compile, _gated_conv)(projected, weight, bias, positions=positions)
    return (mixed,)


def _gated_conv(
    projected: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    earlier: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the convolution's latest inputs too."""
    input_gate, output_gate, x = projected.chunk(3, -1)
    y, latest = causal_conv(input_gate * x, weight, earlier, positions)
    if bias is not None:
        y = y + bias.to(y.dtype)
    return output_gate * y, latest
