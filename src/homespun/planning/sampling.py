"""The memory and the time of sampling answers within a training step."""

import math
from dataclasses import dataclass, replace

from homespun.backends import layer_values, time_terms
from homespun.backends.costs import Cost
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import largest, total
from homespun.backends.workload import FLOAT32, Workload, itemsize_of
from homespun.hardware.devices import Device
from homespun.planning.kv_cache import FILL, MAX_SLOTS, PREFILL_CHUNK, CachePlanner

# On an NVIDIA GPU, a pass over more sequences than this dequantizes each matrix before it multiplies by it.
MAX_DECODED_TOKENS = 32
LOGIT_PASSES = 6  # how often sampling goes over a row of logits


@dataclass(frozen=True)
class SamplingPlan:
    """`Plan.sampling`. Its field names are public, and are keys of `homespun plan --json`."""

    answers: int  # in a step
    max_new_tokens: int
    bytes: int  # with `Plan.generation_slots` answers at once. The passes use the same memory afterwards
    share: float  # of a step's time, if every answer reaches `max_new_tokens`


def slot_counts(workload: Workload) -> list[int]:
    """The most first. For each number of rounds, only the count that splits a step most evenly is worth trying."""
    answers = workload.step_examples
    counts = {math.ceil(answers / math.ceil(answers / slots)) for slots in range(1, MAX_SLOTS + 1)}
    return sorted(counts, reverse=True)


def sampling_bytes(workload: Workload, execution: ExecutionConfig) -> int:
    """The slots, and one layer's temporaries for a chunk of prompts."""
    if not execution.generation_slots:
        return 0
    itemsize = itemsize_of(execution.precision)
    slot = CachePlanner(workload.model_spec, execution.precision).slot_bytes(workload.seq_len)
    per_token = largest(workload.layers, lambda layer: 2 * layer_values.kept_per_token(layer, itemsize))
    temporaries = PREFILL_CHUNK * per_token
    if workload.model_spec.quantized:
        dequantizes_head = execution.generation_slots > MAX_DECODED_TOKENS and not execution.offload.tables
        temporaries += itemsize * (workload.head_weights if dequantizes_head else workload.largest_matrix)
    return int(execution.generation_slots * slot / FILL + temporaries)


def sampling_passes(workload: Workload, execution: ExecutionConfig) -> int:
    """The forward passes of a step's sampling. Each gives one token in every slot."""
    if not execution.generation_slots:
        return 0
    return math.ceil(workload.step_examples / execution.generation_slots) * workload.objective.max_new_tokens


def sampling_cost(workload: Workload, device: Device, execution: ExecutionConfig) -> Cost:
    """Every pass reads all the weights and launches every layer, for only a few tokens."""
    passes = sampling_passes(workload, execution)
    if not passes:
        return Cost()
    model_spec = workload.model_spec
    sampled = workload.step_examples * workload.objective.max_new_tokens
    prompt = workload.mean_length - workload.objective.max_new_tokens
    logits = sampled * model_spec.config.vocab_size

    mean_cache = CachePlanner(model_spec, execution.precision).cache_bytes(int((prompt + workload.mean_length) / 2))
    traffic = passes * _weights_read(workload, device, execution) + sampled * mean_cache
    return Cost(
        flops=sampling_flops(workload),
        traffic=traffic + LOGIT_PASSES * FLOAT32 * logits,
        exponentials=logits,
        launching=passes * len(workload.layers) * time_terms.layer_launch_seconds(workload),
    )


def sampling_flops(workload: Workload) -> float:
    if not workload.objective.samples:
        return 0.0
    sampled = workload.step_examples * workload.objective.max_new_tokens
    prompts = workload.batch_size * (workload.mean_length - workload.objective.max_new_tokens)  # each is read once
    in_layers = total(workload.layers, lambda layer: layer.active_weights)
    return 2.0 * ((sampled + prompts) * in_layers + sampled * workload.head_weights)


def as_validation(workload: Workload, prompts: int) -> Workload:
    """A step that samples what a validation does: one answer for each prompt."""
    return replace(workload, batch_size=prompts, objective=replace(workload.objective, branches=1))


def _weights_read(workload: Workload, device: Device, execution: ExecutionConfig) -> float:
    """In one pass. Of a mixture, only the experts that some token chooses."""
    model_spec = workload.model_spec
    slots = min(execution.generation_slots, workload.step_examples)
    weights = workload.head_weights + total(
        workload.layers, lambda layer: min(layer.weights, slots * layer.active_weights)
    )
    itemsize = itemsize_of(execution.precision)
    held = workload.trained_bytes + workload.frozen_bytes[itemsize]
    per_weight = held / model_spec.parameters
    if model_spec.quantized and device.kind == "cuda" and slots > MAX_DECODED_TOKENS:
        per_weight += 2 * itemsize
    return weights * per_weight
