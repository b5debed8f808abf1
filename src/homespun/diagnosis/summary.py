"""A run's speed, where its time went, and how near it came to the device's roofline. The field names are public."""

from dataclasses import dataclass
from typing import TypedDict

from homespun.runs.traces import OBJECTIVE_PHASES, PHASES, Trace

RECENT_SPANS = 20  # The time left is estimated from the speed of this many.


class PhaseRates(TypedDict):
    """What one phase of the step achieved. Its FLOPs are counted, and its bytes are the planner's estimate."""

    flops_per_second: float
    bytes_per_second: float
    bound: str  # "compute", "bandwidth" or "launch overhead".


class RooflineUse(TypedDict):
    """The device's measured peak rates, and the run's use of them. In a cluster, this is about the first device."""

    flops_per_second: float
    bytes_per_second: float
    phases: dict[str, PhaseRates]
    utilisation: float  # The MFU, from 0 to 1, over all the time awake.
    most_gain: float | None  # The speed-up that an MFU of 1 would give. It is unknown if the peak was beaten.
    beaten: bool  # Whether the run computed faster than the measured peak. Its own rate then stands in for that.


@dataclass(frozen=True)
class Summary:
    name: str
    trainer: str
    step: int | None
    steps: int | None
    tokens_per_second: float | None  # While training and awake.
    tokens_per_example: float | None
    seconds_per_step: float | None
    seconds_left: float | None
    seconds: dict[str, float]  # By phase.
    ceiling: RooflineUse | None
    unknown: list[str]


def summarize(trace: Trace) -> Summary:
    return Summary(
        name=trace.name,
        trainer=trace.trainer,
        step=trace.spans[-1].step if trace.spans else None,
        steps=trace.steps,
        tokens_per_second=trace.tokens_per_second,
        tokens_per_example=trace.tokens_per_example,
        seconds_per_step=trace.seconds_per_step,
        seconds_left=_seconds_left(trace),
        seconds=seconds_by_phase(trace),
        ceiling=_roofline_use(trace),
        unknown=trace.unknown,
    )


def seconds_by_phase(trace: Trace) -> dict[str, float]:
    if trace.is_homespun:
        seconds = {phase: trace.step_total(phase) for phase in PHASES}
        for phase in ("disk", *OBJECTIVE_PHASES):
            if len(trace.step_values(phase)):
                seconds[phase] = trace.step_total(phase)
    else:
        seconds = {"training": trace.training_seconds}
    if trace.spans and "first_step_seconds" in trace.start:
        # Compiling is what the first step took beyond an ordinary one.
        ordinary_seconds = trace.spans[0].seconds / trace.spans[0].steps
        compile_seconds = max(trace.start["first_step_seconds"] - ordinary_seconds, 0)
        seconds["loading and compiling"] = trace.start["seconds"] + compile_seconds
    if "reference_seconds" in trace.start:
        seconds["reference"] = trace.start["reference_seconds"]
    seconds["validation"] = trace.validation_seconds
    seconds["saving"] = trace.save_seconds
    seconds["asleep"] = trace.sleep_seconds
    return seconds


def _seconds_left(trace: Trace) -> float | None:
    if not trace.spans or not trace.steps:
        return None
    recent = trace.spans[-RECENT_SPANS:]
    seconds_per_step = sum(span.seconds for span in recent) / sum(span.steps for span in recent)
    return max(trace.steps - recent[-1].step, 0) * seconds_per_step


def _roofline_use(trace: Trace) -> RooflineUse | None:
    if not trace.start or not trace.spans:
        return None
    # The recorded costs are those of one typical step. Forward and backward are scaled by the tokens that this
    # process really computed, while the update costs the same in every step.
    typical_steps = trace.step_total("own_tokens") / trace.start["step_tokens"]
    costs = trace.start["costs"]
    useful_rate = trace.start["useful_flops"] * typical_steps / max(trace.awake_seconds, 1e-9)
    # The update is no evidence of the peak, because a GPU does most of it after its timer has stopped.
    passes_rate = costs["passes"]["flops"] * typical_steps / max(trace.step_total("passes"), 1e-9)
    measured = trace.start["ceiling"]
    roofline = measured | {"flops": max(measured["flops"], passes_rate, useful_rate)}
    beaten = roofline["flops"] > measured["flops"]

    phases = {}
    for phase, cost in costs.items():
        steps = trace.timed_steps if phase == "update" else typical_steps
        phases[phase] = _phase_rates(cost, roofline, steps, trace.step_total(phase))

    mfu = useful_rate / roofline["flops"]
    return RooflineUse(
        flops_per_second=roofline["flops"],
        bytes_per_second=roofline["bandwidth"],
        phases=phases,
        utilisation=mfu,
        most_gain=1 / mfu if mfu and not beaten else None,
        beaten=beaten,
    )


def _phase_rates(cost: dict[str, float], roofline: dict[str, float], steps: float, seconds: float) -> PhaseRates:
    # The phase is bound by whichever resource would take longest if it ran at its peak rate.
    seconds_at_peak = {
        "compute": cost["flops"] / roofline["flops"] + cost["exponentials"] / roofline["exponentials"],
        "bandwidth": cost["traffic"] / roofline["bandwidth"],
        "launch overhead": cost["launching"],
    }
    steps_per_second = steps / max(seconds, 1e-9)
    # A rate above the peak comes from work that outlasted its timer, or from bytes that never left the caches.
    return PhaseRates(
        flops_per_second=min(cost["flops"] * steps_per_second, roofline["flops"]),
        bytes_per_second=min(cost["traffic"] * steps_per_second, roofline["bandwidth"]),
        bound=max(seconds_at_peak, key=lambda resource: seconds_at_peak[resource]),
    )
