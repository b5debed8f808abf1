"""The terms of the time estimate that are the same on every back end. Each back end's costs.py puts them together.

This is a roofline model: a step takes its FLOPs at the matmul rate, plus its other reads and writes at the memory's
bandwidth, plus its exponentials at their own rate. The FLOPs are exact. The counts of reads and writes are rough.
"""

import math
from collections.abc import Callable
from functools import partial

from homespun.backends.costs import Cost
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import DELTA_CHUNK, LayerShape, total
from homespun.backends.wanted_tokens import last_mixing_layer, skips_unwanted
from homespun.backends.workload import FLOAT32, Workload, itemsize_of
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import Roofline
from homespun.model.architecture import ModelConfig

# The share of the roofline's matmul rate that is sustained at the shapes of a real model. Tuned, like the next.
CPU_MATMUL_SHARE = 0.6
GPU_MATMUL_SHARE = 0.85
LAYER_LAUNCH_SECONDS = 4e-4  # of Python and dispatch, for one layer's forward pass
UNHIDDEN_LAUNCH_SHARE = 0.1  # of the launching, an allowance for the part that a busy GPU does not hide

# Bytes that the optimizer reads and writes for each weight. AdamW goes over the weight, its gradient and two moments
# about ten times in float32. Without fusion, decoding and encoding 8-bit state takes many times more.
UPDATE_TRAFFIC = 10 * FLOAT32
EIGHT_BIT_UPDATE_TRAFFIC = 250


def seconds(cost: Cost, device: Device, roofline: Roofline) -> float:
    matmul_share = CPU_MATMUL_SHARE if device.kind == "cpu" else GPU_MATMUL_SHARE
    computing = cost.flops / (roofline.flops * matmul_share)
    computing += cost.traffic / roofline.bandwidth
    computing += cost.exponentials / roofline.exponentials
    if device.kind == "cpu":
        return computing + cost.launching
    # A GPU computes while Python queues the next kernel.
    return max(computing, cost.launching) + UNHIDDEN_LAUNCH_SHARE * cost.launching


def max_loss_chunk(config: ModelConfig, device: Device) -> int:
    """A longer chunk reads the head less often, until its logits outgrow a CPU's cache or take up a GPU's memory."""
    if device.kind == "cpu":  # tuned
        return 512 if config.vocab_size <= 2**14 else 256
    # These keep a chunk to 2**27 logits, for vocabularies of up to 2**17 tokens.
    if config.vocab_size <= 2**15:
        return 4096
    if config.vocab_size <= 2**16:
        return 2048
    return 1024


def max_micro_batch_tokens(device: Device) -> int:
    """Past this a micro-batch gets no faster, because a CPU's caches overflow or a GPU is fully busy. Round figures."""
    if device.kind == "cpu":
        return 512 * max(device.threads, 2)
    return 2**16 if device.kind == "cuda" else 2**13


# The work of a step.


def count_micro_batches(workload: Workload, execution: ExecutionConfig, packs_sequences: bool) -> int:
    if workload.lengths and not packs_sequences:  # at worst, no two examples are of the same length
        return workload.step_examples
    count = math.ceil(workload.step_rows / execution.micro_batch)
    if not workload.row_sharing:
        return count
    # Each micro-batch has the common prefix once, and the rest of its room is for the rows' own tokens.
    room = max(execution.micro_batch * workload.seq_len - workload.common_prefix, 1)
    by_own_tokens = math.ceil((workload.step_tokens - workload.common_prefix) / room)
    return max(count, min(by_own_tokens, workload.batch_size))


def count_tiles(workload: Workload, execution: ExecutionConfig, micro_batches: int) -> int:
    """How many times a step calls one layer's MLP in a pass."""
    if not execution.mlp_tile:
        return micro_batches
    return micro_batches * math.ceil(workload.step_tokens / micro_batches / execution.mlp_tile)


def over_passes(
    workload: Workload, recompute: int, of_layer: Callable[[LayerShape], float], backward: float = 2
) -> float:
    """The sum of `of_layer` over both passes, where a layer's backward pass counts `backward` times."""
    return total(workload.forward_layers(recompute), of_layer) + backward * total(workload.backward_layers, of_layer)


def attention_scores(workload: Workload, layer: LayerShape) -> float:
    """How many a step has in this layer, with those that the causal mask hides."""
    return workload.whole_step_tokens * layer.heads * workload.attention_span(layer)


def forward_backward(workload: Workload, execution: ExecutionConfig, micro_batches: int) -> Cost:
    """Of all the step's micro-batches. A layer's backward pass is taken to be twice the work of its forward pass."""
    config = workload.model_spec.config
    recompute = execution.recompute
    logits = workload.step_targets * config.vocab_size

    traffic = _activation_traffic(workload, execution)
    traffic += 5 * logits * itemsize_of(execution.precision)  # the softmax and its gradient go over them five times
    traffic += _weight_traffic(workload, execution, micro_batches)

    launching = micro_batches * over_passes(workload, recompute, lambda layer: layer_launch_seconds(workload))
    activated = over_passes(workload, recompute, lambda layer: layer.config.active_mlp_width, backward=1)
    cost = Cost(
        flops=forward_backward_flops(workload, recompute),
        traffic=traffic,
        exponentials=workload.step_tokens * activated + logits,
        launching=launching,
    )
    return cost.plus(_tiles(workload, execution, micro_batches)) if execution.mlp_tile else cost


def blockwise_attention(workload: Workload, execution: ExecutionConfig, micro_batches: int) -> Cost:
    """What attention costs beyond a fused kernel when it goes a block at a time, in plain operations."""
    # The backward pass computes the scores again, so it is three times the work of the forward pass and not twice.
    layers = over_passes(workload, execution.recompute, lambda layer: layer.heads > 0, backward=3)
    scores = over_passes(workload, execution.recompute, partial(attention_scores, workload), backward=3)
    blocks = micro_batches * workload.seq_len / execution.attention_block
    return Cost(
        flops=attention_flops(workload, recompute=0) / 3,
        traffic=3 * FLOAT32 * scores,  # their causal half is written and read three times over
        launching=blocks * layers * LAYER_LAUNCH_SECONDS / 2,  # a block takes about half as many kernels as a layer
    )


def repeated_prefix(workload: Workload, execution: ExecutionConfig, micro_batches: int) -> Cost:
    """Where rows share a prefix, each further micro-batch computes it again."""
    if not workload.row_sharing:
        return Cost()
    tokens = (micro_batches - 1) * workload.common_prefix
    return Cost(
        flops=2.0 * tokens * _weights_per_token(workload, execution.recompute),
        traffic=_activation_traffic(workload, execution) * tokens / workload.step_tokens,
    )


def optimizer_update(workload: Workload, fused: bool) -> Cost:
    """`fused` says whether a compiler joins the update's elementwise operations into few kernels."""
    per_weight = EIGHT_BIT_UPDATE_TRAFFIC if workload.optimizer.eight_bit and not fused else UPDATE_TRAFFIC
    return Cost(
        flops=workload.update_flops,
        traffic=per_weight * workload.trained_parameters,
        launching=LAYER_LAUNCH_SECONDS,
    )


def _tiles(workload: Workload, execution: ExecutionConfig, micro_batches: int) -> Cost:
    """What tiles add. The second half of every trained layer is then recomputed, and each tile reads its weights."""
    itemsize = itemsize_of(execution.precision)
    further_tiles = count_tiles(workload, execution, micro_batches) - micro_batches
    recomputed = workload.backward_layers[execution.recompute :]
    activated = workload.step_tokens * total(recomputed, lambda layer: layer.config.active_mlp_width)

    weights = over_passes(workload, workload.active_layers, lambda layer: layer.second_half.weights, backward=1)
    weights_visited = further_tiles * weights + micro_batches * total(
        recomputed, lambda layer: layer.second_half.weights
    )
    # Each pass copies the tiles' results into whole tensors.
    copied = over_passes(workload, 0, lambda layer: 2 * FLOAT32 * layer.width, backward=1.5)
    halves = further_tiles * over_passes(workload, workload.active_layers, lambda layer: 0.5)
    halves += micro_batches * len(recomputed) / 2
    return Cost(
        flops=tile_flops(workload, execution),
        traffic=4 * itemsize * activated
        + workload.step_tokens * copied
        + weights_visited * _bytes_per_visit(workload, execution),
        exponentials=activated,
        launching=halves * layer_launch_seconds(workload),
    )


def layer_launch_seconds(workload: Workload) -> float:
    """The adapters' small matmuls about double the number of kernels."""
    return LAYER_LAUNCH_SECONDS * (2 if workload.model_spec.lora else 1)


def _activation_traffic(workload: Workload, execution: ExecutionConfig) -> float:
    """What the elementwise operations between the matmuls read and write."""

    def per_token(layer: LayerShape) -> float:
        """In the forward pass."""
        values = 4 * layer.config.active_mlp_width  # SwiGLU
        values += 5 * layer.query_width  # RoPE, and rearranging the heads
        values += 3 * sum(layer.adapter_inputs.values())  # each adapter's input and its sum
        residual = 10 * FLOAT32 * layer.width  # two norms at a read and a write, two residual sums at three each
        return values * itemsize_of(execution.precision) + residual

    fusion = 0.5 if execution.compile else 1.0  # compiling is taken to save half of it
    return workload.step_tokens * over_passes(workload, execution.recompute, per_token) * fusion


def _weight_traffic(workload: Workload, execution: ExecutionConfig, micro_batches: int) -> float:
    """Each micro-batch goes over every layer's weights, and each chunk of the loss over the head's."""
    loss_chunks = math.ceil(workload.step_targets / execution.loss_chunk)
    weights_visited = micro_batches * over_passes(workload, execution.recompute, lambda layer: layer.weights, 1)
    weights_visited += loss_chunks * workload.head_weights
    return weights_visited * _bytes_per_visit(workload, execution)


def _bytes_per_visit(workload: Workload, execution: ExecutionConfig) -> int:
    model_spec = workload.model_spec
    if model_spec.lora is None:  # the weight is read, and its gradient is added to
        return 2 * FLOAT32
    if model_spec.quantized:  # the weight is written as it is dequantized, and then read
        return 2 * itemsize_of(execution.precision)
    return itemsize_of(execution.precision)


# FLOPs of a step. A multiplication and an addition count as two.


def forward_backward_flops(workload: Workload, recompute: int) -> float:
    return matmul_flops(workload, recompute) + attention_flops(workload, recompute)


def matmul_flops(workload: Workload, recompute: int) -> float:
    """Of the linear maps, the head and the vision tower. For full training this is the usual 6 x weights x tokens."""
    backward_matmuls = _backward_matmuls(workload)
    layers = workload.step_tokens * _weights_per_token(workload, recompute)
    layers -= (workload.step_tokens - workload.step_targets) * _weights_skipped(workload, recompute)
    head = workload.step_targets * workload.head_weights * (1 + backward_matmuls)
    return 2.0 * (layers + head) + _tower_flops(workload, backward_matmuls)


def _backward_matmuls(workload: Workload) -> int:
    """One for the input's gradient, and another for the weight's unless that is frozen."""
    return 1 if workload.model_spec.lora else 2


def _weights_per_token(workload: Workload, recompute: int) -> float:
    """By how many of the layers' weights a token is multiplied, in both passes."""
    return over_passes(workload, recompute, lambda layer: layer.active_weights, _backward_matmuls(workload))


def _weights_skipped(workload: Workload, recompute: int) -> float:
    """Those of `_weights_per_token` that a token without a target skips."""
    model_spec = workload.model_spec
    wanted_share = workload.step_targets / workload.step_tokens
    if not skips_unwanted(model_spec.config, wanted_share, 0, balances_experts=model_spec.balanced_experts > 0):
        return 0.0
    start = last_mixing_layer(model_spec.config)
    weights = 0.0
    for index, layer in enumerate(workload.layers[start:], start):
        depth = index - model_spec.first_trained
        passes = 1 + (depth >= 0) * _backward_matmuls(workload) + (0 <= depth < recompute)
        weights += passes * (layer.second_half if index == start else layer).active_weights
    return weights


def tile_flops(workload: Workload, execution: ExecutionConfig) -> float:
    """What tiles add. A checkpointed layer computes its second half twice with or without them."""
    recomputed = workload.backward_layers[execution.recompute :] if execution.mlp_tile else ()
    return 2.0 * workload.step_tokens * total(recomputed, lambda layer: layer.second_half.active_weights)


def attention_flops(workload: Workload, recompute: int) -> float:
    """Of two products, the scores and their sum of the values, over the half of the keys that a causal token sees."""

    def per_token(layer: LayerShape) -> float:
        if delta := layer.delta:  # three products with the state, and five within the token's chunk
            return delta.value_width * (3 * delta.key_dim + 5 * DELTA_CHUNK)
        return layer.query_width * workload.attention_span(layer)

    return 2.0 * workload.whole_step_tokens * over_passes(workload, recompute, per_token)


def _tower_flops(workload: Workload, backward_matmuls: int) -> float:
    """As in the first epoch. Later ones reuse a frozen tower's outputs."""
    config = workload.model_spec.config
    if config.tower is None or config.image_grid is None or workload.patches is None:
        return 0.0
    tower = workload.tower_sizes
    # Where the config lists the layers that attend to a whole image, the others attend in windows too small to count.
    full_attention_layers = len(config.tower.vision_config.get("fullatt_block_indexes") or ()) or tower.num_layers
    keys = config.image_grid.unit_patches if config.image_grid.tiled else workload.patches.per_example
    per_patch = 2 * workload.tower_weights + 4 * full_attention_layers * tower.width * keys
    forward = float(workload.step_examples * workload.patches.per_example * per_patch)
    if workload.model_spec.tower_learns:  # its forward pass is counted twice, as with gradient checkpointing
        return forward * (2 + backward_matmuls)
    return forward
