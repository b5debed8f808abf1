"""The forward passes over the whole dataset that some objectives take before step 1."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from homespun.backends.engine import ExecutionConfig
from homespun.backends.workload import Workload
from homespun.hardware.bandwidths import Bandwidths
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import Roofline
from homespun.planning.inference import InferencePlanner
from homespun.planning.speed import scoring_seconds


@dataclass(frozen=True)
class ScoringAhead:
    """`Plan.scoring_ahead`. Its field names are public, and are keys of `homespun plan --json`."""

    by: Literal["reference", "teacher"]
    seconds: float | None  # None without data. They are not part of `Plan.seconds`
    peak_bytes: int  # of a teacher, which is gone before the model is loaded. 0 for the reference
    disk_bytes: int  # of a teacher's stored log-probabilities


def scoring_ahead(
    workload: Workload,
    device: Device,
    execution: ExecutionConfig,
    roofline: Roofline,
    bandwidths: Bandwidths | None,
    steps: int | None,
) -> ScoringAhead | None:
    """Only the rows that a run of `steps` reaches are scored."""
    work = workload.objective
    steps = min(filter(None, (steps, workload.epoch_steps))) if workload.epoch_steps else None
    share = steps / workload.processes if steps else None

    if work.reference_passes:
        step = work.reference_passes * scoring_seconds(workload, device, execution, roofline, bandwidths)
        return ScoringAhead("reference", share and share * step, peak_bytes=0, disk_bytes=0)
    if work.teacher is None or work.resident_teacher:
        return None

    planner = InferencePlanner(work.teacher, device, workload.seq_len)
    placed = planner.choose([execution.precision], offload="auto")
    step = scoring_seconds(replace(workload, model_spec=work.teacher), device, placed, roofline, bandwidths)
    id_bytes = 2 if work.teacher.config.vocab_size <= 2**16 else 4
    stored = math.ceil((steps or 0) * workload.step_targets) * work.soft_targets * (4 + id_bytes)
    return ScoringAhead("teacher", share and share * step, planner.peak(placed), stored)
