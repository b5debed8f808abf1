"""How long a step takes, and how much of its arithmetic is useful. The back end's costs.py has the terms."""

from dataclasses import replace

from homespun.backends import time_terms
from homespun.backends.costs import Cost, costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.memory_terms import micro_batch_tokens
from homespun.backends.time_terms import forward_backward_flops
from homespun.backends.workload import Workload
from homespun.hardware.bandwidths import Bandwidths, rated_bandwidths
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import Roofline
from homespun.offload.config import NO_OFFLOAD
from homespun.planning.offloading import StepTraffic, forward_pass_traffic, step_traffic, traffic_beside_weights
from homespun.planning.sampling import sampling_cost, sampling_flops, sampling_passes

# Of a transfer's time, an allowance for what computing does not hide: the first layer of a pass is waited for, and
# a copy takes some of the memory's bandwidth.
UNHIDDEN_TRANSFER_SHARE = 0.05


def step_seconds(
    workload: Workload,
    device: Device,
    execution: ExecutionConfig,
    roofline: Roofline,
    bandwidths: Bandwidths | None = None,
) -> float:
    """Without `bandwidths`, offloaded tensors travel at the rated ones."""
    seconds = training_seconds(workload, device, execution, roofline, bandwidths)
    seconds += sampling_seconds(workload, device, execution, roofline, bandwidths)
    if teacher := _teacher_workload(workload):
        seconds += scoring_seconds(teacher, device, replace(execution, offload=NO_OFFLOAD), roofline)
    return seconds


def training_seconds(
    workload: Workload,
    device: Device,
    execution: ExecutionConfig,
    roofline: Roofline,
    bandwidths: Bandwidths | None = None,
) -> float:
    """Of the model's passes over a step's examples, and the update."""
    seconds = costs_for(device).step_seconds(workload, execution, roofline)
    if execution.offload:
        traffic = step_traffic(workload, device, execution)
        seconds = _with_transfers(seconds, workload, execution, traffic, bandwidths or rated_bandwidths(device))
    if passes := _scoring_passes(workload, execution):
        seconds += passes * scoring_seconds(workload, device, execution, roofline, bandwidths)
    return seconds


def backward_seconds(workload: Workload, device: Device, execution: ExecutionConfig, roofline: Roofline) -> float:
    """Of all the step's micro-batches."""
    passes = time_terms.seconds(costs_for(device).step_cost(workload, execution).forward_backward, device, roofline)
    return passes * (1 - _forward_share(workload, execution.recompute))


def update_seconds(workload: Workload, device: Device, execution: ExecutionConfig, roofline: Roofline) -> float:
    return time_terms.seconds(costs_for(device).step_cost(workload, execution).update, device, roofline)


def scoring_seconds(
    workload: Workload,
    device: Device,
    execution: ExecutionConfig,
    roofline: Roofline,
    bandwidths: Bandwidths | None = None,
) -> float:
    """Of a forward pass over a step's examples."""
    computing = time_terms.seconds(_scoring_cost(workload, device, execution), device, roofline)
    return _while_reading(computing, 1, workload, device, execution, bandwidths)


def sampling_seconds(
    workload: Workload,
    device: Device,
    execution: ExecutionConfig,
    roofline: Roofline,
    bandwidths: Bandwidths | None = None,
) -> float:
    passes = sampling_passes(workload, execution)
    if not passes:
        return 0.0
    computing = time_terms.seconds(sampling_cost(workload, device, execution), device, roofline)
    return _while_reading(computing, passes, workload, device, execution, bandwidths)


def _while_reading(
    computing: float,
    passes: int,
    workload: Workload,
    device: Device,
    execution: ExecutionConfig,
    bandwidths: Bandwidths | None,
) -> float:
    """Each forward pass reads the streamed weights once."""
    if not execution.offload.streams_weights:
        return computing
    reading = forward_pass_traffic(workload, execution).seconds(bandwidths or rated_bandwidths(device))
    return _overlapped(computing, passes * reading)


def _scoring_passes(workload: Workload, execution: ExecutionConfig) -> float:
    """Those of the objective, and a share of one for the pairs that are scored first, as no micro-batch holds them."""
    work = workload.objective
    if not work.joint_branches:
        return work.scoring_passes
    capacity = micro_batch_tokens(workload, execution)
    return work.scoring_passes + sum(size for size in workload.row_sizes if size > capacity) / sum(workload.row_sizes)


def _scoring_cost(workload: Workload, device: Device, execution: ExecutionConfig) -> Cost:
    plain = replace(execution, recompute=0, mlp_tile=0, offload=NO_OFFLOAD)
    return costs_for(device).step_cost(workload, plain).forward_backward.times(_forward_share(workload, recompute=0))


def _forward_share(workload: Workload, recompute: int) -> float:
    """The work is divided between the passes as the layers' matmuls are. A frozen weight has none for its gradient."""
    backward_matmuls = (1 if workload.model_spec.lora else 2) * workload.active_layers + recompute
    return len(workload.layers) / (len(workload.layers) + backward_matmuls)


def _teacher_workload(workload: Workload) -> Workload | None:
    teacher = workload.objective.resident_teacher
    return replace(workload, model_spec=teacher) if teacher else None


def hides_reading(
    workload: Workload, device: Device, execution: ExecutionConfig, roofline: Roofline, bandwidths: Bandwidths
) -> bool:
    """Whether reading the streamed weights lengthens a step by no more than a hidden transfer does."""
    computing = costs_for(device).step_seconds(workload, execution, roofline)
    other_traffic = traffic_beside_weights(workload, device, execution)
    without_reading = _with_transfers(computing, workload, execution, other_traffic, bandwidths)
    seconds = _with_transfers(computing, workload, execution, step_traffic(workload, device, execution), bandwidths)
    return seconds <= (1 + UNHIDDEN_TRANSFER_SHARE) * without_reading


def _with_transfers(
    computing: float, workload: Workload, execution: ExecutionConfig, traffic: StepTraffic, bandwidths: Bandwidths
) -> float:
    forward = computing * _forward_share(workload, execution.recompute)
    passes = _overlapped(forward, traffic.forward.seconds(bandwidths))
    passes += _overlapped(computing - forward, traffic.backward.seconds(bandwidths))
    return passes + traffic.update.seconds(bandwidths)


def _overlapped(computing: float, transferring: float) -> float:
    """The next layer's tensors travel while this one computes, so a pass takes as long as the slower of the two."""
    return max(computing + UNHIDDEN_TRANSFER_SHARE * transferring, transferring + UNHIDDEN_TRANSFER_SHARE * computing)


def step_costs(workload: Workload, device: Device, execution: ExecutionConfig) -> dict[str, Cost]:
    """The work of each phase of a step, under the phase's name in health.jsonl."""
    cost = costs_for(device).step_cost(workload, execution)
    passes = cost.forward_backward
    if scoring := _scoring_passes(workload, execution):
        passes = passes.plus(_scoring_cost(workload, device, execution).times(scoring))
    phases = {}
    if workload.objective.samples:
        phases["sampling"] = sampling_cost(workload, device, execution)
    if teacher := _teacher_workload(workload):
        phases["teacher"] = _scoring_cost(teacher, device, execution)
    return phases | {"passes": passes, "update": cost.update}


def useful_flops(workload: Workload) -> float:
    """The FLOPs of a step that count towards MFU, which leaves out recomputation and the optimizer's arithmetic."""
    flops = forward_backward_flops(workload, recompute=0)
    flops += workload.objective.scoring_passes * flops * _forward_share(workload, recompute=0)
    if teacher := _teacher_workload(workload):
        flops += forward_backward_flops(teacher, recompute=0) * _forward_share(teacher, recompute=0)
    return flops + sampling_flops(workload)
