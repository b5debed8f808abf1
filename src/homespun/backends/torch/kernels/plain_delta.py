"""A gated delta layer between its projections, in plain PyTorch: the convolution, the rule and the gated norm.

Each head has a state S of (key_dim, value_dim). For one token, the rule is

    S = decay * S
    S = S + outer(k, beta * (v - k @ S))        what the token writes corrects what its key already reads
    output = q @ S

`_by_chunks` computes the same with matrix products, as in arXiv 2412.06464. All of it is in float32.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.backends.layer_shape import DELTA_CHUNK as CHUNK
from homespun.backends.layer_shape import DELTA_SLABS
from homespun.backends.torch.checkpointing import checkpoint_if_trained
from homespun.backends.torch.compiling import compiled_if, mark_length_dynamic
from homespun.backends.torch.kernels.causal_conv import causal_conv, positions_within
from homespun.model.layers import GatedDeltaConfig

L2_EPS = 1e-6  # in the norm of queries and keys
FORGET = -1e4  # a log decay that leaves nothing of the state, and is finite


class DeltaInputs(NamedTuple):
    qkv: Tensor  # (tokens, qkv_width), before the convolution
    gate: Tensor  # (tokens, value_heads * value_dim), before its SiLU
    log_decay: Tensor  # (tokens, value_heads) in float32, at most 0
    beta: Tensor  # (tokens, value_heads) in float32
    conv_weight: Tensor  # (qkv_width, taps)
    norm_weight: Tensor  # (value_dim,)


def gated_delta(
    inputs: DeltaInputs, config: GatedDeltaConfig, norm_eps: float, lengths: tuple[int, ...], compile: bool
) -> Tensor:
    """Sequences that lie end to end are computed as one, which forgets all at each start. So none is padded."""
    positions = positions_within(lengths, inputs.qkv.device)
    inputs = inputs._replace(log_decay=inputs.log_decay.masked_fill(positions == 0, FORGET))
    return extend(inputs, config, norm_eps, None, None, positions, compile)[0]


def extend(
    inputs: DeltaInputs,
    config: GatedDeltaConfig,
    norm_eps: float,
    conv_inputs: Tensor | None,
    state: Tensor | None,
    positions: Tensor | None = None,
    compile: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output (tokens, value_heads * value_dim), and the `conv_inputs` and `state` from which to go on."""
    if conv_inputs is None or state is None:
        conv_inputs = inputs.beta.new_zeros(config.conv_taps - 1, config.qkv_width)
        state = inputs.beta.new_zeros(config.value_heads, config.key_dim, config.value_dim)
    size = slab_tokens(config, inputs.qkv.device)
    by_token = (inputs.qkv, inputs.gate, inputs.log_decay, inputs.beta)
    # The gradient of a split is a copy, even where it has one piece.
    slabs = zip(*(x.split(size) for x in by_token), strict=True) if len(inputs.qkv) > size else [by_token]
    compute = partial(_slab, config=config, norm_eps=norm_eps, compile=compile)
    outputs = []
    for index, slab in enumerate(slabs):
        slab_positions = None if positions is None else positions[index * size : (index + 1) * size]
        output, conv_inputs, state = checkpoint_if_trained(
            compute, *slab, inputs.conv_weight, inputs.norm_weight, conv_inputs, state, slab_positions
        )
        outputs.append(output)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0], conv_inputs, state


def step(
    inputs: DeltaInputs, config: GatedDeltaConfig, norm_eps: float, conv_inputs: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`extend` by one token of each of several sequences, whose axis comes first. It updates `state` in place."""
    q, k, v, conv_inputs = _convolved_heads(
        inputs.qkv[None], inputs.conv_weight, conv_inputs.transpose(0, 1), None, config
    )
    q, k, v = (x[0, :, :, None] for x in (q, k, v))  # (sequences, heads, 1, dim)
    state *= inputs.log_decay.exp()[..., None, None]
    state.addcmul_(k.mT, inputs.beta[..., None, None] * (v - k @ state))
    output = _gated_norm((q @ state)[:, :, 0], inputs.gate, inputs.norm_weight, norm_eps)
    return output, conv_inputs.transpose(0, 1), state


def slab_tokens(config: GatedDeltaConfig, device: torch.device) -> int:
    slab = DELTA_SLABS["cpu" if device.type == "cpu" else "gpu"]
    return max(slab // config.value_heads // CHUNK, 1) * CHUNK


def _slab(
    qkv: Tensor,
    gate: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    conv_weight: Tensor,
    norm_weight: Tensor,
    conv_inputs: Tensor,
    state: Tensor,
    positions: Tensor | None,
    config: GatedDeltaConfig,
    norm_eps: float,
    compile: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if compile:
        mark_length_dynamic(qkv, gate, positions)
    q, k, v, conv_inputs = compiled_if(compile, _convolved_heads)(qkv, conv_weight, conv_inputs, positions, config)
    output, state = _by_chunks(q, k, v, log_decay, beta, state)
    if compile:
        mark_length_dynamic(output)
    return compiled_if(compile, _gated_norm)(output, gate, norm_weight, norm_eps), conv_inputs, state


def _convolved_heads(
    qkv: Tensor, conv_weight: Tensor, conv_inputs: Tensor, positions: Tensor | None, config: GatedDeltaConfig
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values as (tokens, value_heads, dim), and the convolution's latest inputs."""
    convolved, conv_inputs = causal_conv(qkv.float(), conv_weight, conv_inputs, positions)
    qk_width = 2 * config.key_heads * config.key_dim
    qk, v = F.silu(convolved).split([qk_width, config.qkv_width - qk_width], -1)
    qk = qk.unflatten(-1, (-1, config.key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
    if config.value_heads > config.key_heads:
        qk = qk[..., None, :].expand(*qk.shape[:-1], config.value_heads // config.key_heads, -1).flatten(-3, -2)
    q, k = qk.chunk(2, -2)
    return q * config.key_dim**-0.5, k, v.unflatten(-1, (-1, config.value_dim)), conv_inputs


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(x, x.shape[-1:], weight.float(), eps)
    return (normed.flatten(1) * F.silu(gate.float())).to(gate.dtype)


def _by_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """All chunks are computed together, but for one product each that carries the state across."""
    tokens = len(q)
    q, k, v, log_decay, beta = map(_chunked, (q, k, v, log_decay[..., None], beta[..., None]))

    # decay[i, j] is what is left at token i of token j's write. Each span is summed by itself. As a difference of
    # running sums, it would lose its digits to any strong decay earlier in the chunk.
    decay = log_decay.expand(-1, -1, -1, CHUNK).tril(-1).cumsum(2).exp().tril()
    from_start = log_decay.cumsum(2).exp()
    to_end = decay[:, :, -1:]

    # What a token writes depends on the earlier writes in its chunk. That triangular system's solution is
    # `written = new_values - erased @ state`, for the state at the chunk's start.
    solution = _UnitTriangularInverse.apply(k @ k.mT * decay * beta) * beta.mT
    new_values = solution @ v
    erased = (solution * from_start.mT) @ k

    lasting_keys = k.mT * to_end
    transitions = from_start[:, :, -1:] * _identity(k.shape[-1], k.device) - lasting_keys @ erased
    states, state = _LinearRecurrence.apply(transitions, lasting_keys @ new_values, state)

    written = new_values - erased @ states
    output = torch.addcmul((q @ k.mT * decay) @ written, from_start, q @ states)
    return output.transpose(1, 2).flatten(0, 1)[:tokens], state


def _chunked(x: Tensor) -> Tensor:
    """From (tokens, heads, dim) to (chunks, heads, CHUNK, dim). The zeros that fill the last chunk change no state."""
    if len(x) % CHUNK:
        x = F.pad(x, (0, 0, 0, 0, 0, -len(x) % CHUNK))
    return x.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()


class _UnitTriangularInverse(torch.autograd.Function):
    """The inverses of `I + x.tril(-1)`, for (..., CHUNK, CHUNK). PyTorch's solver takes them one by one on MPS.

    The diagonal blocks double in size at each step, by inverse([[A, 0], [C, B]]) = [[A', 0], [-B' C A', B']].
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        matrices = x.flatten(0, -3)
        first_corners, *later_corners = _corner_masks(x.device)
        inverse = _identity(CHUNK, x.device) - matrices * first_corners
        for corners in later_corners:
            inverse = torch.baddbmm(inverse, inverse @ (matrices * corners), inverse, alpha=-1)
        inverse = inverse.view_as(x)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        [inverse] = ctx.saved_tensors
        return (inverse.mT @ grad @ inverse.mT).tril_(-1).neg_()


class _LinearRecurrence(torch.autograd.Function):
    """`state = transitions[n] @ state + increments[n]`. Returns the state before each step, and after the last."""

    @staticmethod
    def forward(ctx: Any, transitions: Tensor, increments: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        states = torch.cat([state[None], increments])
        steps = states.unbind()
        for transition, before, after in zip(transitions.unbind(), steps[:-1], steps[1:], strict=True):
            after.baddbmm_(transition, before)
        ctx.save_for_backward(transitions, states)
        return states[:-1], states[-1].clone()

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor, grad_last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        transitions, states = ctx.saved_tensors
        grads = torch.cat([grad_states, grad_last[None]])
        steps = grads.unbind()
        for transposed, before, after in reversed([*zip(transitions.mT.unbind(), steps[:-1], steps[1:], strict=True)]):
            before.baddbmm_(transposed, after)
        return grads[1:] @ states[:-1].mT, grads[1:], grads[0].clone()


@lru_cache
@torch.inference_mode(False)
def _identity(size: int, device: torch.device) -> Tensor:
    return torch.eye(size, device=device)


@lru_cache
@torch.inference_mode(False)
def _corner_masks(device: torch.device) -> tuple[Tensor, ...]:
    """For diagonal blocks of 2, 4 and so on up to CHUNK: ones in the lower left quarter of each."""
    masks = []
    for level in range(CHUNK.bit_length() - 1):
        half = torch.arange(CHUNK) >> level
        is_corner = (half[:, None] == half + 1) & (half % 2 == 0)
        masks.append(is_corner.float().to(device))
    return tuple(masks)
