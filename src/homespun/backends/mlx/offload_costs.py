"""What the passes by layer hold and compute on MLX, beyond one layer's own work. This file must not import MLX."""

from dataclasses import replace

from homespun.backends import memory_terms, offload_terms, time_terms
from homespun.backends.costs import Cost, OffloadMemory
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import LayerShape, largest, total
from homespun.backends.workload import FLOAT32, Workload, itemsize_of
from homespun.model.layers import LayerConfig
from homespun.offload.activation_file import STAGING_BYTES
from homespun.offload.config import HEAD_POSITIONS

SLAB_LOGIT_COPIES = 4  # in float32: a chunk's logits, those without the target, their exponentials, and the target's
STREAMS_IN_TRANSIT = 3  # the next unit's input and gradient, and the last unit's result


def keeps_mlp_output(config: LayerConfig) -> bool:
    """Whether a gradient needs it. Otherwise it is only added to the layer's output."""
    return bool(config.sandwich_norms or config.per_layer_input or config.experts)


def offload_memory(workload: Workload, execution: ExecutionConfig, on_cpu: bool) -> OffloadMemory:
    buffers = sum(offload_terms.weight_slots(workload, execution))
    stored, itemsize = workload.stored_itemsize, itemsize_of(execution.precision)
    if not on_cpu and not workload.model_spec.quantized:  # a GPU gets the matrices as they are stored
        buffers = buffers * stored // itemsize
    if execution.offload.activations is None:
        return OffloadMemory(buffers)
    return OffloadMemory(buffers + STAGING_BYTES, saved=_stashed(workload, execution, on_cpu))


def waiting(workload: Workload, execution: ExecutionConfig, on_cpu: bool) -> int:
    """What is in memory beside the unit that is being computed."""
    config = workload.model_spec.config
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    others = offload_terms.pass_tokens(workload, execution) - tokens
    images = others * FLOAT32 * config.width * (1 + config.image_inputs.deepstack_layers) if workload.patches else 0
    replayed = workload.backward_layers[execution.recompute :]
    one_unit = tokens * int(largest(replayed, lambda layer: _kept_per_token(workload, execution, layer, on_cpu)))
    if execution.offload.activations is None:  # this unit's own are counted with its work
        return images + _stashed(workload, execution, on_cpu) - one_unit
    return images + one_unit + STREAMS_IN_TRANSIT * memory_terms.residual_stream(workload, execution)


def streamed_loss(workload: Workload, execution: ExecutionConfig, dequantizing_bytes: int) -> int:
    """`dequantizing_bytes` is what each weight of a quantized slab takes while it is multiplied."""
    model_spec = workload.model_spec
    width = model_spec.config.width
    tokens = memory_terms.micro_batch_tokens(workload, execution)
    rows = offload_terms.slab_rows(workload)
    positions = max(tokens, min(HEAD_POSITIONS, offload_terms.pass_tokens(workload, execution)))
    needed = positions * width * (itemsize_of(execution.precision) + FLOAT32)  # the hidden states and the sums
    needed += 2 * FLOAT32 * tokens * width  # one micro-batch's new sums, or its targets' rows and its gradient
    needed += SLAB_LOGIT_COPIES * FLOAT32 * min(execution.loss_chunk, tokens) * rows
    return needed + (dequantizing_bytes * rows * width if model_spec.head in model_spec.quantized else 0)


def replay_cost(workload: Workload, execution: ExecutionConfig, micro_batches: int, on_cpu: bool) -> Cost:
    """What the backward pass computes again of the layers that are not checkpointed."""
    replayed = workload.backward_layers[execution.recompute :]
    activated = 0 if execution.mlp_tile else total(replayed, lambda layer: layer.config.active_mlp_width)
    traffic = 4 * itemsize_of(execution.precision) * activated + 10 * FLOAT32 * total(
        replayed, lambda layer: layer.width
    )
    flops = 0.0
    if execution.attention == "fused" and not on_cpu:  # Metal's backward kernel needs more than the output
        flops = time_terms.attention_flops(workload, workload.active_layers)
        flops -= time_terms.attention_flops(workload, execution.recompute)
    return Cost(
        flops=flops,
        traffic=workload.step_tokens * traffic,
        exponentials=workload.step_tokens * activated,
        launching=micro_batches * len(replayed) * time_terms.LAYER_LAUNCH_SECONDS,
    )


def one_layer_at_a_time(workload: Workload, execution: ExecutionConfig) -> ExecutionConfig:
    """The config under which the ordinary estimates count one layer's activations, and each layer's input."""
    return replace(execution, recompute=workload.active_layers)


def _stashed(workload: Workload, execution: ExecutionConfig, on_cpu: bool) -> int:
    """All that the forward pass leaves for the backward pass, and the gradients that wait between layers."""
    replayed = workload.backward_layers[execution.recompute :]
    per_token = total(replayed, lambda layer: _kept_per_token(workload, execution, layer, on_cpu))
    per_token += (workload.active_layers + 1) * FLOAT32 * workload.model_spec.config.width
    across = memory_terms.across_layers(workload, execution) * offload_terms.batches_in_pass(workload, execution)
    return int(per_token * offload_terms.pass_tokens(workload, execution)) + across


def _kept_per_token(workload: Workload, execution: ExecutionConfig, layer: LayerShape, on_cpu: bool) -> int:
    """The outputs that go through `checkpointing.kept`."""
    config = layer.config
    outputs = {role: linear.outputs for role, linear in layer.projections.items()}
    if config.experts:
        outputs["experts_gate_up"] *= config.experts.top_k
    if not keeps_mlp_output(config):
        del outputs["down_proj"]
    roles = config.mixer.projections(layer.width) if execution.mlp_tile else outputs
    values: float = sum(outputs[role] for role in roles)
    if layer.delta:
        values += layer.delta.value_width
    if execution.attention == "blockwise":
        values += workload.most_sharing * layer.query_width
    elif on_cpu:  # and the probabilities
        values += workload.most_sharing * (layer.query_width + layer.heads * workload.seq_len)
    return int(itemsize_of(execution.precision) * values)
