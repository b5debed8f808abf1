"""A plan: whether a run fits, how it will be computed, and how long it will take."""

from dataclasses import dataclass, field, replace

from homespun.backends.engine import Tactics
from homespun.machine.devices import Device
from homespun.machine.table import Ceiling
from homespun.planning.cluster import ClusterPlan
from homespun.planning.memory import memory_parts
from homespun.planning.speed import step_seconds
from homespun.planning.work import Work
from homespun.runs.checkpoints import KEEP_LAST


@dataclass(frozen=True)
class Plan:
    fits: bool
    peak_bytes: int
    budget_bytes: int
    parts: dict[str, int]
    disk_bytes: int
    device: str
    hardware: str
    parameters: int
    trained_parameters: int
    method: str
    seq_len: int
    step_tokens: int
    batch_size: int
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
    steps: int | None  # unknown without data or a length
    seconds: float | None
    alternatives: list[str] = field(default_factory=list)  # flags that make it fit, the nearest first
    cluster: ClusterPlan | None = None  # with several devices, the rest describes the one with the least room

    def together(self, cluster: ClusterPlan, work: Work) -> "Plan":
        length = _length(work, work.step_tokens / cluster.tokens_per_second)
        return replace(
            self, cluster=cluster, tokens_per_second=cluster.tokens_per_second, steps=length[0], seconds=length[1]
        )


def _length(work: Work, step_seconds: float) -> tuple[int | None, float | None]:
    if work.minutes:
        return max(1, round(work.minutes * 60 / step_seconds)), work.minutes * 60
    return work.steps, work.steps and work.steps * step_seconds


def make_plan(work: Work, device: Device, tactics: Tactics, ceiling: Ceiling) -> Plan:
    parts = memory_parts(work, device, tactics)
    seconds = step_seconds(work, device, tactics, ceiling)
    steps, total = _length(work, seconds)
    return Plan(
        fits=sum(parts.values()) <= device.budget,
        peak_bytes=sum(parts.values()),
        budget_bytes=device.budget,
        parts=parts,
        # The last ones, the best, and the one being written.
        disk_bytes=work.checkpoint_bytes * min(KEEP_LAST + 2, steps or KEEP_LAST + 2),
        device=device.name,
        hardware=device.label,
        parameters=work.network.parameters,
        trained_parameters=work.trained,
        method="full" if not work.network.lora else "qlora" if work.network.packed else "lora",
        seq_len=work.seq_len,
        step_tokens=work.step_tokens,
        batch_size=work.batch_size,
        image_tokens=work.image_tokens,
        tokens_per_second=work.step_tokens / seconds,
        steps=steps,
        seconds=total,
        **vars(tactics),
    )
