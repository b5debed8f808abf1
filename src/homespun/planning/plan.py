"""A plan: whether a run fits, how it will be computed, and how long it will take."""

from dataclasses import dataclass, field, replace

from homespun.backends.engine import ExecutionConfig
from homespun.backends.workload import Workload
from homespun.hardware.bandwidths import Bandwidths
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import Roofline
from homespun.model.spec import ModelSpec
from homespun.offload.config import Offload
from homespun.planning.cluster import ClusterPlan
from homespun.planning.memory import memory_parts
from homespun.planning.offloading import fits_in_ram
from homespun.planning.sampling import SamplingPlan, sampling_bytes
from homespun.planning.scoring_ahead import ScoringAhead, scoring_ahead
from homespun.planning.speed import sampling_seconds, step_seconds
from homespun.results import readable
from homespun.runs.checkpoints import KEEP_LAST

MAX_CHECKPOINTS = KEEP_LAST + 2  # on disk at once: the last ones, the best one, and the one being written


@dataclass(frozen=True)
class OffloadCost:
    """`Plan.offload_cost`, for one process. Its field names are public, and are keys of `homespun plan --json`."""

    model_layers: int  # of which `Plan.offload.layers` are streamed
    streamed_bytes: int  # the weights that are not on the device
    saved_bytes: int  # the activations that wait off the device, at the most
    packed_bytes: int  # the streamed weights that must first be written to the cache
    ram_bytes: int  # beside a card. On other devices it is 0, since their peak is in RAM
    ram_budget_bytes: int | None
    # What a step moves.
    disk_read_bytes: int
    disk_written_bytes: int
    pcie_bytes: int
    bandwidths: Bandwidths
    speed_share: float  # the run's speed, as a share of the same run's on a device with memory for all of it
    hiding_batch_size: int | None  # the smallest at which computing hides the reading. None if there is none


@dataclass(frozen=True)
class Comparison:
    """An entry of `Plan.comparisons`: the time that the run takes with these flags added."""

    flags: str
    offloads: bool
    tokens_per_second: float
    step_seconds: float
    seconds: float | None


@readable
@dataclass(frozen=True)
class Plan:
    """What `homespun.plan` returns. Its field names are public, and are the keys of `homespun plan --json`."""

    fits: bool
    peak_bytes: int
    budget_bytes: int
    parts: dict[str, int]  # `peak_bytes`, by what it holds
    disk_bytes: int  # for checkpoints. `homespun.plan` adds what offloading takes of the cache
    device: str
    hardware: str
    parameters: int
    trained_parameters: int
    method: str
    seq_len: int
    step_tokens: int
    batch_size: int
    # The ExecutionConfig, where these are described.
    precision: str
    micro_batch: int
    loss_chunk: int
    recompute: int
    compile: bool
    blockwise: bool
    attention_block: int
    image_patches: int
    image_cache: int

    image_tokens: int  # of the largest image
    tokens_per_second: float
    steps: int | None  # None if neither the data nor the settings give the run a length
    seconds: float | None
    alternatives: list[str] = field(default_factory=list)  # flags that make it fit in memory, smallest change first
    cluster: ClusterPlan | None = None  # with several devices, the other fields describe the one with the least room
    mlp_tile: int = 0
    offload: Offload | None = None  # None if everything stays on the device
    offload_cost: OffloadCost | None = None
    # Where the run fits only by offloading: each of `alternatives`, and the 4-bit model if that is not among them.
    comparisons: list[Comparison] = field(default_factory=list)
    generation_slots: int = 0
    sampling: SamplingPlan | None = None  # None unless each step samples its answers
    scoring_ahead: ScoringAhead | None = None  # None unless the data is scored before step 1
    row_sharing: float = 0.0  # 0 unless a prefix that different rows have in common is computed once

    def with_cluster(self, cluster: ClusterPlan, workload: Workload) -> "Plan":
        """The same plan, at the speed of the whole cluster."""
        steps, seconds = _run_length(workload, workload.whole_step_tokens / cluster.tokens_per_second)
        return replace(self, cluster=cluster, tokens_per_second=cluster.tokens_per_second, steps=steps, seconds=seconds)

    def with_offload_cost(self, cost: OffloadCost) -> "Plan":
        assert self.offload
        activation_file = cost.saved_bytes if self.offload.activations == "disk" else 0
        return replace(self, offload_cost=cost, disk_bytes=self.disk_bytes + cost.packed_bytes + activation_file)


def make_plan(
    workload: Workload,
    device: Device,
    execution: ExecutionConfig,
    roofline: Roofline,
    bandwidths: Bandwidths | None = None,
) -> Plan:
    parts = memory_parts(workload, device, execution)
    seconds_per_step = step_seconds(workload, device, execution, roofline, bandwidths)
    steps, seconds = _run_length(workload, seconds_per_step)
    ahead = scoring_ahead(workload, device, execution, roofline, bandwidths, steps)
    if ahead and ahead.peak_bytes > sum(parts.values()):
        parts["teacher"] = ahead.peak_bytes - sum(parts.values())
    peak_bytes = sum(parts.values())
    sampling = None
    if workload.objective.samples:
        sampling = SamplingPlan(
            answers=workload.step_examples,
            max_new_tokens=workload.objective.max_new_tokens,
            bytes=sampling_bytes(workload, execution),
            share=sampling_seconds(workload, device, execution, roofline, bandwidths) / seconds_per_step,
        )
    checkpoints = min(steps, MAX_CHECKPOINTS) if steps else MAX_CHECKPOINTS
    return Plan(
        fits=peak_bytes <= device.budget and fits_in_ram(workload, device, execution),
        peak_bytes=peak_bytes,
        budget_bytes=device.budget,
        parts=parts,
        disk_bytes=checkpoints * workload.checkpoint_bytes + (ahead.disk_bytes if ahead else 0),
        device=device.name,
        hardware=device.label,
        parameters=workload.model_spec.parameters,
        trained_parameters=workload.trained_parameters,
        method=_method(workload.model_spec),
        seq_len=workload.seq_len,
        step_tokens=workload.whole_step_tokens,
        batch_size=workload.batch_size,
        precision=execution.precision,
        micro_batch=execution.micro_batch,
        loss_chunk=execution.loss_chunk,
        recompute=execution.recompute,
        compile=execution.compile,
        blockwise=execution.attention == "blockwise",
        attention_block=execution.attention_block,
        image_patches=execution.image_patches,
        image_cache=execution.image_cache,
        image_tokens=workload.image_tokens,
        tokens_per_second=workload.whole_step_tokens / seconds_per_step,
        steps=steps,
        seconds=seconds,
        mlp_tile=execution.mlp_tile,
        offload=execution.offload or None,
        generation_slots=execution.generation_slots,
        row_sharing=execution.row_sharing,
        sampling=sampling,
        scoring_ahead=ahead,
    )


def _run_length(workload: Workload, seconds_per_step: float) -> tuple[int | None, float | None]:
    """The run's steps and its seconds. The user gives one, and the other follows from the speed."""
    if workload.minutes:
        seconds = workload.minutes * 60
        return max(1, round(seconds / seconds_per_step)), seconds
    if workload.steps is None:
        return None, None
    return workload.steps, workload.steps * seconds_per_step


def _method(model_spec: ModelSpec) -> str:
    if model_spec.lora is None:
        return "full"
    return "qlora" if model_spec.quantized else "lora"
