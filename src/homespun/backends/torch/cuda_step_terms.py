"""What a whole step holds, moves and launches on an NVIDIA GPU. This file must not import PyTorch.

cuda_layer_terms.py has one layer's costs. This adds the loss, the update, and the order in which memory is freed.
Sizes are those of the tensors alone, without the allocator's gaps.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from homespun.backends import memory_terms, offload_terms, time_terms
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import largest, total
from homespun.backends.torch.cuda_layer_terms import layer_cost
from homespun.backends.torch.cuda_operations import Bytes, Kernels, Work, dequantize, dequantized_bytes
from homespun.backends.workload import FLOAT32, HALF, Workload
from homespun.model.tensors import TensorSpec
from homespun.optim import stacking
from homespun.optim.rules import Optimizer

PRODUCT_PIECE = 2**25  # elements of the head's gradient that are computed at once, as in kernels/__init__.py
NORM_PIECE = 2**26  # elements of the gradient whose norm is taken at once, as in weights.py
EIGHT_BIT_SCRATCH = 1.1  # encoding 8-bit state can take a stack this far beyond its usual temporaries (counted)


class Launches(NamedTuple):
    """What a phase of a step costs besides its arithmetic. See `Work`."""

    operators: float
    traffic: float
    matmul_traffic: float = 0.0


# Memory.


def kept_activations(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """At the end of the forward pass."""
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    layers = workload.backward_layers[execution.recompute :]
    kept = total(layers, lambda layer: layer_cost(layer, kernels, execution.mlp_tile).kept.at(tokens))
    return _layer_inputs(workload, execution, kernels) + kept


def backward_peak(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """The activations at the worst moment of the layers' backward pass."""
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    residual = memory_terms.residual_stream(workload, execution)
    # The last norm's output and its gradient stay to the end, and the residual stream has a gradient.
    always = _layer_inputs(workload, execution, kernels) + 2 * kernels.itemsize * residual / FLOAT32 + residual
    costs = {layer: layer_cost(layer, kernels, execution.mlp_tile) for layer in set(workload.backward_layers)}
    in_layer = {layer: cost.peak(tokens) for layer, cost in costs.items()}

    peak = max(in_layer.values()) - residual  # a checkpointed layer's input is counted above
    kept = 0.0
    for layer in workload.backward_layers[execution.recompute :]:
        peak = max(peak, kept + in_layer[layer])
        kept += costs[layer].kept.at(tokens)
    # Before the last layer's turn, the trained positions' gradient is scattered into one for all the tokens.
    return always + max(peak, kept + 2 * residual)


def beside_layers(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """What a micro-batch's layers read beside the residual stream: RoPE's two tables, and what some models add."""
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    tables = 2 * kernels.itemsize * tokens * workload.model_spec.config.max_sizes.head_dim
    return tables + memory_terms.across_layers(workload, execution)


def loss_bytes(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """What the loss adds to the activations. Any micro-batch may have a target at every position."""
    if execution.offload.tables:  # with the last norm's input
        return memory_terms.residual_stream(workload, execution) + offload_terms.streamed_loss(workload, execution)
    config = workload.model_spec.config
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    itemsize = kernels.itemsize
    logits = memory_terms.logits_in_chunk(workload, execution)
    if "triton_cross_entropy" not in kernels.disabled:  # the gradient overwrites the logits
        softmax = gradient = itemsize * logits
    else:
        softmax = 2 * itemsize * logits if kernels.compiled else _log_softmax_bytes(logits, itemsize)
        gradient = itemsize * logits
    # The gradient of the chunk's hidden states is scaled in float32.
    gradient += (FLOAT32 + itemsize) * min(execution.loss_chunk, tokens) * config.width
    if _trains_in_16_bits(workload, kernels):
        gradient += itemsize * min(PRODUCT_PIECE, workload.head_weights)
    joining = itemsize * tokens * config.width  # of the chunks' gradients
    # The last norm's input, its output, and that one's gradient.
    hidden = (FLOAT32 + 2 * itemsize) * tokens * config.width
    return hidden + _head_copy(workload, kernels) + max(softmax, gradient, joining)


def validation_bytes(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """The peak of scoring a micro-batch during training."""
    softmax = _scoring_softmax(workload, execution, kernels, _head_copy(workload, kernels))
    waiting = offload_terms.waiting_streams(workload, execution)
    return max(_layer_without_gradients(workload, execution, kernels) + waiting, softmax + waiting / 2)


def inference_bytes(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """The peak of scoring a micro-batch, or of generating as many tokens, from a model that is not being trained."""
    model_spec = workload.model_spec
    head_copy = kernels.itemsize * workload.head_weights if model_spec.head in model_spec.quantized else 0
    scoring = _scoring_softmax(workload, execution, kernels, head_copy)
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    kv_cache = 2 * kernels.itemsize * tokens * sum(layer.kv_width for layer in workload.layers)
    # A generation keeps its adapters cast and joined. The zeros between the joined ones add less than their size.
    adapters = 2 * kernels.itemsize * workload.trained_parameters if model_spec.lora else 0
    layer = _layer_without_gradients(workload, execution, kernels)
    return max(scoring, kv_cache + adapters + layer) + offload_terms.waiting_streams(workload, execution)


@lru_cache(maxsize=16)
def update_scratch(
    optimizer: Optimizer, trained: tuple[tuple[TensorSpec, int], ...], precision: str, fused_adamw: bool
) -> int:
    """For every tensor but Shampoo's matrices."""
    specs = [spec for spec, count in trained if optimizer.rule(spec) != "shampoo" for _ in range(count)]
    scratch = stacking.gpu_scratch(optimizer, specs, precision)
    if not fused_adamw:  # AdamW's tensors then go through the rule in stacks, as Adam's do
        unfused = [spec for spec in specs if optimizer.rule(spec) == "adamw"]
        scratch = max(scratch, stacking.gpu_scratch(replace(optimizer, name="adam"), unfused, precision))
    return int(scratch * EIGHT_BIT_SCRATCH) if optimizer.eight_bit else scratch


def _layer_inputs(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """What checkpointed layers keep, and what all the layers read."""
    inputs = execution.recompute * memory_terms.residual_stream(workload, execution)
    return inputs + beside_layers(workload, execution, kernels)


def _layer_without_gradients(workload: Workload, execution: ExecutionConfig, kernels: Kernels) -> float:
    """Its peak is in the MLP. With tiles it may be in attention, but is then far below that of training."""
    width = workload.model_spec.config.width
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    mlp_width = largest(workload.layers, lambda layer: layer.config.active_mlp_width)
    # The embeddings, the layer's input and the sum after attention; attention's output and the norm's; and SwiGLU's.
    streams = tokens * (3 * FLOAT32 + 2 * kernels.itemsize) * width
    mlp = memory_terms.tile_tokens(workload, execution) * 3 * kernels.itemsize * mlp_width
    # The gate's matrix and the up matrix are copied as one, to be joined, cast or dequantized.
    matrices = dequantized_bytes(kernels, 2 * workload.largest_matrix, workload.layers[-1].bits)
    return streams + mlp + matrices


def _scoring_softmax(workload: Workload, execution: ExecutionConfig, kernels: Kernels, head_copy: int) -> float:
    if execution.offload.tables:
        return offload_terms.streamed_loss(workload, execution, training=False)
    hidden = kernels.itemsize * memory_terms.residual_stream(workload, execution) / FLOAT32
    logits = memory_terms.logits_in_chunk(workload, execution)
    return hidden + head_copy + _log_softmax_bytes(logits, kernels.itemsize)


def _log_softmax_bytes(logits: int, itemsize: int) -> int:
    """The logits, their float32 copy if they are narrower, and the result."""
    return logits * (itemsize + FLOAT32 * (2 if itemsize == HALF else 1))


def _trains_in_16_bits(workload: Workload, kernels: Kernels) -> bool:
    return workload.model_spec.lora is None and kernels.itemsize == HALF


def _head_is_cast(workload: Workload, kernels: Kernels) -> bool:
    """A head whose master is in RAM is narrow already. One that is also the embedding stays in float32."""
    is_narrow = workload.narrowed_to is not None and not workload.model_spec.config.tied
    return _trains_in_16_bits(workload, kernels) and not is_narrow


def _head_copy(workload: Workload, kernels: Kernels) -> int:
    model_spec = workload.model_spec
    if model_spec.head in model_spec.quantized or _head_is_cast(workload, kernels):
        return kernels.itemsize * workload.head_weights
    return 0


# Time.


def forward_backward(workload: Workload, execution: ExecutionConfig, kernels: Kernels, micro_batches: int) -> Launches:
    tokens = workload.step_tokens
    targets = workload.step_targets
    chunks = micro_batches * math.ceil(targets / micro_batches / execution.loss_chunk)
    tiles = time_terms.count_tiles(workload, execution, micro_batches)
    head_work = _streamed_head_work if execution.offload.tables else _head_work
    per_chunk, per_micro_batch = head_work(workload, kernels)
    per_micro_batch += _outside_layers(workload)
    cost = partial(layer_cost, kernels=kernels, mlp_tile=execution.mlp_tile)

    # Each is some work, how many layers repeat it, the tokens that it is done for, and in how many parts.
    pieces = [(per_chunk, 1, targets, chunks), (per_micro_batch, 1, tokens, micro_batches)]
    for layer, repeats in Counter(workload.forward_layers(execution.recompute)).items():
        pieces.append((cost(layer).forward, repeats, tokens, micro_batches))
    for layer, repeats in Counter(workload.forward_layers(recompute=0)).items():
        pieces.append((cost(layer).tile_forward, repeats, tokens, tiles))
    for layer, repeats in Counter(workload.backward_layers).items():
        pieces.append((cost(layer).backward, repeats, tokens, micro_batches))
        pieces.append((cost(layer).tile_backward, repeats, tokens, tiles))

    operators = traffic = matmul_traffic = 0.0
    for work, repeats, size, count in pieces:
        operators += repeats * count * work.operators
        traffic += repeats * work.traffic.at(size, count)
        matmul_traffic += repeats * work.matmul_traffic.at(size, count)
    return Launches(operators, traffic, matmul_traffic)


def _outside_layers(workload: Workload) -> Work:
    """The embedding, RoPE's tables, picking the trained positions, and the last norm (counted)."""
    return Work(35, Bytes(60 * workload.model_spec.config.width))


def _streamed_head_work(workload: Workload, kernels: Kernels) -> tuple[Work, Work]:
    """As `_head_work`, for the online softmax of offload/streamed_head.py. It is taken to be read for each batch."""
    model_spec = workload.model_spec
    config = model_spec.config
    itemsize = kernels.itemsize
    slabs = offload_terms.count_slabs(workload)
    # The maximum, the difference, the exponential and the sum are in float32, between two casts.
    per_logit = 6 * FLOAT32 + (2 * (HALF + FLOAT32) if itemsize == HALF else 0)
    # Each slab adds to the running sums, and its rows are gathered for the targets.
    traffic = per_logit * config.vocab_size + slabs * (6 * itemsize + 2 * FLOAT32) * config.width
    per_chunk = Work(25 * slabs, Bytes(traffic), Bytes(fixed=2 * itemsize * workload.head_weights))
    per_micro_batch = Work(20, Bytes(40 * config.width))
    if model_spec.head in model_spec.quantized:
        whole = dequantize(kernels, workload.head_weights, model_spec.quantized[model_spec.head].bits)
        per_micro_batch += replace(whole, operators=slabs * whole.operators)
    return per_chunk, per_micro_batch


def _head_work(workload: Workload, kernels: Kernels) -> tuple[Work, Work]:
    """For each chunk of the loss, and for each micro-batch."""
    model_spec = workload.model_spec
    itemsize = kernels.itemsize
    weights = workload.head_weights
    if "triton_cross_entropy" not in kernels.disabled:
        operators, per_logit = 2, 2 * itemsize
    elif kernels.compiled:
        operators, per_logit = 2, 3 * itemsize
    else:  # the softmax and the exponential in float32, between two casts
        operators, per_logit = 8, 4 * FLOAT32 + (2 * (HALF + FLOAT32) if itemsize == HALF else 0)
    reading_head = Bytes(fixed=(2 if model_spec.lora else 3) * itemsize * weights)
    per_chunk = Work(7 + operators, Bytes(per_logit * model_spec.config.vocab_size), reading_head)
    per_micro_batch = Work()

    if _head_is_cast(workload, kernels):
        per_micro_batch += Work(1, Bytes(fixed=(FLOAT32 + HALF) * weights))
    if _trains_in_16_bits(workload, kernels):
        pieces = math.ceil(weights / PRODUCT_PIECE)
        per_chunk += Work(2 + 2 * pieces, Bytes(fixed=(HALF + 2 * FLOAT32) * weights))
    if model_spec.head in model_spec.quantized:
        per_micro_batch += dequantize(kernels, weights, model_spec.quantized[model_spec.head].bits)
    return per_chunk, per_micro_batch


# For each way to update a tensor: the operators for one stack, and the bytes moved for one weight (both counted).
FUSED_ADAMW = Launches(operators=1, traffic=48)
MUON_IN_PLACE = Launches(operators=28, traffic=86)
PLAIN_RULE = Launches(operators=9, traffic=63)  # for the weight, and again for each slot of its state
EIGHT_BIT_RULE = Launches(operators=64, traffic=380)


@lru_cache(maxsize=16)
def update(
    optimizer: Optimizer, trained: tuple[tuple[TensorSpec, int], ...], precision: str, compiled: bool, fused_adamw: bool
) -> Launches:
    """With taking the gradient's norm and zeroing it."""
    operators = 10.0 + sum(count * spec.size for spec, count in trained) // NORM_PIECE
    traffic = 0.0
    for spec, count in trained:
        stacks = math.ceil(count / stacking.stack_size(optimizer, spec, precision, on_gpu=True))
        if fused_adamw and stacking.has_fused_adamw(optimizer, spec):
            rule, stacks = FUSED_ADAMW, 0
        elif stacking.runs_muon_in_place(optimizer, spec):
            rule = MUON_IN_PLACE
        elif compiled:  # taken to be as lean as those two
            rule = MUON_IN_PLACE if optimizer.rule(spec) == "muon" else FUSED_ADAMW
        elif optimizer.eight_bit:
            rule = EIGHT_BIT_RULE
        else:
            tensors = 1 + len(optimizer.state(spec))
            rule = Launches(tensors * PLAIN_RULE.operators, tensors * PLAIN_RULE.traffic)
        if optimizer.rule(spec) != "muon":
            stacks *= math.ceil(spec.dims[0] / stacking.slab_rows(optimizer, spec, precision, on_gpu=True))
        operators += stacks * rule.operators
        traffic += count * spec.size * rule.traffic
    return Launches(operators, traffic)
