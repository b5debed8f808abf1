"""A run's peak memory, by part. The back end's costs.py gives every term that depends on it, and this adds them up."""

from homespun.backends.costs import costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.workload import Workload, bytes_when_frozen, itemsize_of
from homespun.hardware.devices import Device, Precision
from homespun.model.architecture import ModelConfig
from homespun.model.spec import ModelSpec
from homespun.optim.rules import Optimizer
from homespun.planning.offloading import streamed_bytes
from homespun.planning.sampling import sampling_bytes

# Scoring is not planned as training is. It uses micro-batches of this many tokens, whose activations are small beside
# the weights.
SCORING_TOKENS = 1024


def memory_parts(workload: Workload, device: Device, execution: ExecutionConfig) -> dict[str, int]:
    """Bytes at the peak, for one process. The keys are those of `Plan.parts`."""
    costs = costs_for(device)
    itemsize = itemsize_of(execution.precision)
    micro_batch = costs.micro_batch_memory(workload, execution)
    # Sampling, the micro-batches and the update take turns, so only the largest of them counts.
    passes = micro_batch.activations + micro_batch.attention + micro_batch.loss
    sampling = max(sampling_bytes(workload, execution) - passes, 0)
    freed_before_update = passes + sampling
    trained, state = workload.trained_bytes, workload.state_bytes
    update_scratch = costs.update_scratch(workload, execution)
    if execution.offload.optimizer:
        offloaded = workload.offloaded_optimizer[execution.precision]
        trained, state = offloaded.weights, 0
        update_scratch += offloaded.staging
    parts = {
        "weights": trained + workload.frozen_bytes[itemsize],
        "gradients": workload.trained_bytes,
        "optimizer": state + max(update_scratch - freed_before_update, 0),
        "activations": micro_batch.activations,
        "attention": micro_batch.attention,
        "loss": micro_batch.loss,
    }
    if sampling:
        parts["sampling"] = sampling
    if teacher := workload.objective.resident_teacher:  # its forward pass needs less than the model's two
        parts["teacher"] = bytes_when_frozen(teacher.tensors.values(), itemsize)
    if workload.objective.swaps_weights and workload.model_spec.lora and device.kind != "cuda":
        parts["reference"] = 2 * workload.trained_bytes  # the first adapters, and the current ones while they wait
    if execution.offload:
        parts["weights"] -= streamed_bytes(workload, execution.offload, itemsize)
        parts["buffers"] = costs.offload_memory(workload, execution).buffers
    if workload.model_spec.config.tower:
        tower_weights = _frozen_tower_bytes(workload.model_spec, itemsize)
        parts["weights"] -= tower_weights
        parts["vision"] = tower_weights + micro_batch.vision
    if workload.processes > 1 or workload.local_steps:
        parts["exchange"] = costs.exchange_buffers(workload)
    if workload.shards > 1:
        parts = _sharded(parts, workload)
    parts["runtime"] = costs.runtime(workload.model_spec) + costs.training_runtime(execution, sum(parts.values()))
    return parts


def inference_bytes(model_spec: ModelSpec, device: Device, precision: Precision) -> int:
    """What it takes to load a model for scoring or generating."""
    weights = bytes_when_frozen(model_spec.tensors.values(), itemsize_of(precision))
    # Nothing is updated, so any optimizer will do.
    scoring = Workload(model_spec, Optimizer("sgd", 0.0, 0.0, 0.0), seq_len=SCORING_TOKENS, batch_size=1)
    costs = costs_for(device)
    return weights + costs.inference_scratch(scoring, ExecutionConfig(precision)) + costs.runtime(model_spec)


def requires_blockwise(config: ModelConfig, device: Device, seq_len: int) -> bool:
    """Whether only the "blockwise" attention path can compute this model on rows of this length."""
    return costs_for(device).requires_blockwise(config, seq_len)


def _frozen_tower_bytes(model_spec: ModelSpec, itemsize: int) -> int:
    specs = (model_spec.tensors[name] for name in model_spec.tower)
    return bytes_when_frozen((spec for spec in specs if not spec.trained), itemsize)


def _sharded(parts: dict[str, int], workload: Workload) -> dict[str, int]:
    """The parts under FSDP, which divides the layers among processes and leaves the embedding and the head whole."""
    model_spec = workload.model_spec
    weights_in_layers = workload.layer_weights / model_spec.parameters  # a share of the model
    weights_in_largest = max(layer.weights for layer in workload.layers) / model_spec.parameters
    trained_in_layers = 1.0 if model_spec.lora else weights_in_layers

    def one_shard(total: int, share_in_layers: float) -> int:
        return int(total * (1 - share_in_layers + share_in_layers / workload.shards))

    # The layer being computed and the next are whole, each twice over while it is gathered. So is one layer's gradient.
    gathered = int((4 * parts["weights"] + 2 * parts["gradients"]) * weights_in_largest)
    return parts | {
        "weights": one_shard(parts["weights"], weights_in_layers),
        "gradients": one_shard(parts["gradients"], trained_in_layers),
        "optimizer": one_shard(parts["optimizer"], trained_in_layers),
        "exchange": parts["exchange"] + gathered,
    }
