"""The doctor's rules. Each looks in one trace for one cause, and reports it only if it costs a clear share of the run.

The thresholds were chosen by hand, so that a healthy run gets no findings. `benchmarks/doctor.py` checks them against
real slowdowns, and `docs/doctor.md` lists them.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from homespun.diagnosis.advice import use_less_memory, validate_less_often
from homespun.diagnosis.disk import disk_fixes
from homespun.runs.traces import Finding, Trace
from homespun.units import duration, size

COSTLY_SHARE = 0.15  # Of the time awake. A rule asks for more where some of the cost is normal.
MIN_COSTLY_SECONDS = 0.5  # Less than this is noise, however short the run.
TARGET_PAUSE_SHARE = 0.03  # A suggested interval makes validating, or saving, take this share of the time.
TARGET_UPDATE_SHARE = 0.15  # A suggested batch size makes the update take this share of forward and backward's time.

# The bits of NVML's clock event reasons that mean trouble. The power cap, 0x4, is normal at full load.
GPU_THROTTLE_REASONS = {
    0x8: "hardware slowdown",
    0x20: "software thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}
MAC_HEAVY_THERMAL_PRESSURE = 2  # And above.
MAC_LOW_POWER_MODE = 1
SWAPPING_BYTES_PER_SECOND = 5e6


def findings(trace: Trace) -> list[Finding]:
    return costliest_first([finding for rule in RULES for finding in rule(trace)])


def costliest_first(unsorted: list[Finding]) -> list[Finding]:
    return sorted(unsorted, key=lambda finding: -finding.seconds_lost)


def _is_costly(trace: Trace, seconds: float, share: float = COSTLY_SHARE) -> bool:
    return len(trace.spans) > 0 and seconds > max(share * trace.awake_seconds, MIN_COSTLY_SECONDS)


def _part_of_run(trace: Trace, seconds: float) -> str:
    return f"{duration(seconds)} of {duration(trace.awake_seconds)} ({seconds / trace.awake_seconds:.0%})"


def _working_seconds(trace: Trace) -> float:
    """A slow processor or GPU costs nothing while it waits for the disk."""
    return trace.training_seconds - trace.step_total("disk")


def _paces(trace: Trace) -> NDArray[np.float64]:
    """For each span, the seconds per token, or per step if the log does not count tokens."""
    if all(span.tokens for span in trace.spans):
        return np.array([span.seconds / (span.tokens or 1) for span in trace.spans])
    return np.array([span.seconds / span.steps for span in trace.spans])


def _seconds_beyond_best_pace(trace: Trace) -> float:
    """The time that the run would have saved by always keeping the pace of its own fastest tenth."""
    if not trace.spans:
        return 0.0
    paces = _paces(trace)
    best = np.quantile(paces, 0.1)
    return float(sum(span.seconds * max(1 - best / pace, 0) for span, pace in zip(trace.spans, paces, strict=True)))


# Time that was not spent on training.


def slept(trace: Trace) -> Iterator[Finding]:
    lost = trace.sleep_seconds
    if lost <= min(60, 0.05 * trace.awake_seconds):
        return
    step, longest = max(trace.sleeps, key=lambda sleep: sleep[1])
    evidence = f"The run stood still for {duration(longest)} near step {step}"
    evidence += f", and for {duration(lost)} in all." if len(trace.sleeps) > 1 else "."
    if trace.tokens_per_second:
        evidence += f" While awake, it trains at {trace.tokens_per_second:,.0f} tokens/s."
    yield Finding(
        cause="slept",
        evidence=evidence,
        fix=(
            "Keep the lid open and the power connected, and turn off sleep: caffeinate -i COMMAND on a Mac, "
            "systemd-inhibit COMMAND on Linux, powercfg /change standby-timeout-ac 0 on Windows."
        ),
        basis="measured" if trace.is_homespun else "inferred",
        seconds_lost=lost,
        step=step,
    )


def _suggested_interval(trace: Trace, pause_seconds: float) -> int:
    return math.ceil(pause_seconds / TARGET_PAUSE_SHARE / (trace.seconds_per_step or 1))


def validation_overhead(trace: Trace) -> Iterator[Finding]:
    count = trace.timed_validations
    lost = trace.validation_seconds
    if count > 1 and _is_costly(trace, lost):
        yield Finding(
            cause="validation-overhead",
            evidence=f"{count} validations took {_part_of_run(trace, lost)}.",
            fix=validate_less_often(trace, _suggested_interval(trace, lost / count)),
            seconds_lost=lost,
        )


def checkpoint_overhead(trace: Trace) -> Iterator[Finding]:
    count = trace.timed_saves
    lost = trace.save_seconds
    if count < 2 or not _is_costly(trace, lost):
        return
    interval = _suggested_interval(trace, lost / count)
    fix = f"Save less often: --save-every {interval}"
    if trace.timed_validations > count / 2:  # A validation that improves on the best is saved too.
        fix += f" --eval-every {interval}"
    yield Finding(
        cause="checkpoint-overhead",
        evidence=f"Saving {count} checkpoints took {_part_of_run(trace, lost)}.",
        fix=fix,
        seconds_lost=lost,
    )


# Time that was wasted within the steps.


def data_starved(trace: Trace) -> Iterator[Finding]:
    lost = trace.step_total("data")
    if _is_costly(trace, lost):
        yield Finding(
            cause="data-starved",
            evidence=f"The device waited for data loading for {_part_of_run(trace, lost)}.",
            fix="Keep the tokenized data on a local disk: HOMESPUN_CACHE=/local/folder homespun train ...",
            seconds_lost=lost,
        )


def disk_bound(trace: Trace) -> Iterator[Finding]:
    lost = trace.step_total("disk")
    if not _is_costly(trace, lost):
        return
    traffic = trace.step_total("weight_traffic") + trace.step_total("activation_traffic")
    rate = traffic / (lost + trace.step_total("passes"))
    yield Finding(
        cause="disk-bound",
        evidence=(
            f"The device waited for the disk for {_part_of_run(trace, lost)}. "
            f"Offloading moves {size(traffic / trace.timed_steps)} in each step, at {size(rate)} a second."
        ),
        fix=disk_fixes(trace),
        seconds_lost=lost,
    )


def padding(trace: Trace) -> Iterator[Finding]:
    padding_tokens = trace.step_total("padding")
    padding_share = padding_tokens / max(padding_tokens + trace.step_total("own_tokens"), 1)
    lost = trace.step_total("passes") * padding_share
    if _is_costly(trace, lost, share=0.25):
        yield Finding(
            cause="padding",
            evidence=(
                f"{padding_share:.0%} of the tokens computed were padding. "
                f"The average example has {trace.tokens_per_example:.0f} tokens."
            ),
            fix=(
                "Use --batch-size 16 or more, and sequence packing, "
                "which the families of Homespun's own decoder have on every device but mps."
            ),
            seconds_lost=lost,
        )


def optimizer_overhead(trace: Trace) -> Iterator[Finding]:
    lost = trace.step_total("update")
    if not _is_costly(trace, lost, share=0.4):
        return
    # An update costs the same for any batch size, while forward and backward grow with it.
    update_share = lost / max(trace.step_total("passes"), 1e-9)
    batch_size = math.ceil(trace.settings["batch_size"] * update_share / TARGET_UPDATE_SHARE)
    alternative = ", or with --optimizer adamw" if trace.settings["optimizer"] == "muon" else ""
    yield Finding(
        cause="optimizer-overhead",
        evidence=(
            f"Optimizer updates took {_part_of_run(trace, lost)}, "
            f"with only {trace.tokens_per_step:,.0f} tokens in a step."
        ),
        fix=f"Start over with --batch-size {batch_size}{alternative}.",
        seconds_lost=lost,
    )


# A machine that was slower than it should be.


def contention(trace: Trace) -> Iterator[Finding]:
    used = trace.counter_increase("cpu_seconds")
    measured = len(trace.reading_values("cpu_wait_seconds")) > 0  # Only Linux reports it.
    if measured:
        waited = trace.counter_increase("cpu_wait_seconds")
    elif used and trace.start.get("processes") == 1:
        waited = _estimated_cpu_wait(trace, used)
    else:
        return

    wait_share = waited / max(used + waited, 1e-9)
    threads = trace.start.get("threads", 1)
    # Threads wait for each other at every operation, so the whole step waits for whichever has no core.
    lost = _working_seconds(trace) * min(wait_share * min(threads, 2), 0.9)
    fix = "Stop the other programs."
    if threads > 1:
        fix = f"Stop the other programs, or use fewer threads: OMP_NUM_THREADS={threads // 2} homespun train ..."
    if wait_share > COSTLY_SHARE and _is_costly(trace, lost):
        yield Finding(
            cause="contention",
            evidence=(
                f"The process asked for {used + waited:.0f} s of CPU time and got {used:.0f} s, "
                "because other programs were using the cores."
            ),
            fix=fix,
            basis="measured" if measured else "inferred",
            seconds_lost=lost,
        )


def _estimated_cpu_wait(trace: Trace, used: float) -> float:
    """The CPU time that other programs took beyond the spare cores, up to what this process went without."""
    elapsed = trace.counter_increase("time")
    threads = trace.start["threads"]
    spare = (trace.reading_values("cores")[0] - threads) * elapsed
    used_by_others = trace.counter_increase("machine_cpu_seconds") - used
    went_without = threads * (elapsed - trace.step_total("disk")) - used
    return float(max(min(used_by_others - spare, went_without), 0))


def gpu_throttled(trace: Trace) -> Iterator[Finding]:
    reasons = trace.reading_values("gpu_throttle").astype(int)
    throttled = (reasons & sum(GPU_THROTTLE_REASONS)) != 0
    if not throttled.any():
        return
    clock_share = trace.reading_values("gpu_clock") / trace.reading_values("gpu_top_clock")
    lost = _working_seconds(trace) * float(np.mean(throttled * (1 - clock_share)))
    if _is_costly(trace, lost, share=0.1):
        names = " and ".join(name for bit, name in GPU_THROTTLE_REASONS.items() if (reasons & bit).any())
        yield Finding(
            cause="throttled",
            evidence=(
                f"The GPU reported {names} in {throttled.mean():.0%} of readings, "
                f"and ran at {clock_share[throttled].mean():.0%} of its top clock speed then."
            ),
            fix="Improve its cooling, and check its power cables: nvidia-smi -q -d PERFORMANCE,TEMPERATURE",
            seconds_lost=lost,
        )


def mac_throttled(trace: Trace) -> Iterator[Finding]:
    yield from _mac_slowdown(
        trace,
        slowed=trace.reading_values("thermal_pressure") >= MAC_HEAVY_THERMAL_PRESSURE,
        state="under heavy thermal pressure",
        fix="Put it on a hard, cool surface, with its vents clear.",
    )
    yield from _mac_slowdown(
        trace,
        slowed=trace.reading_values("power_mode") == MAC_LOW_POWER_MODE,
        state="in Low Power Mode",
        fix="Turn off Low Power Mode in System Settings, under Battery.",
    )


def _mac_slowdown(trace: Trace, slowed: NDArray[np.bool_], state: str, fix: str) -> Iterator[Finding]:
    if len(slowed) == 0 or slowed.mean() <= 0.25:
        return
    # A run that was slow throughout has no faster stretch to be measured against, so at least a quarter is assumed.
    assumed_loss = 0.25 * float(slowed.mean()) * _working_seconds(trace)
    yield Finding(
        cause="throttled",
        evidence=f"The Mac was {state} in {slowed.mean():.0%} of readings.",
        fix=fix,
        seconds_lost=max(_seconds_beyond_best_pace(trace), assumed_loss),
    )


def machine_at_start(trace: Trace) -> Iterator[Finding]:
    """What `machines.device_findings` said when the run started. Each of those is taken to cost a factor of ten."""
    for stored in trace.start.get("findings", ()):
        yield Finding(
            cause=stored["cause"],
            evidence=stored["evidence"],
            fix=stored["fix"],
            basis=stored["basis"],
            seconds_lost=0.9 * _working_seconds(trace),
        )


# Memory.


def memory_spill(trace: Trace) -> Iterator[Finding]:
    """Training from swap, or a GPU working from system RAM. Only the strongest sign of it is reported."""
    # A run that spilled throughout has no faster stretch to be measured against, so at least half is assumed.
    lost = max(_seconds_beyond_best_pace(trace), 0.5 * trace.training_seconds)
    if evidence := _gpu_overfull(trace) or _swapping(trace):
        yield Finding("memory-spill", evidence, use_less_memory(trace), basis="measured", seconds_lost=lost)
    elif evidence := _gpu_memory_idle(trace):
        yield Finding("memory-spill", evidence, use_less_memory(trace), basis="inferred", seconds_lost=lost)
    elif evidence := _speed_collapsed(trace):
        lost = _seconds_beyond_best_pace(trace)
        yield Finding("memory-spill", evidence, use_less_memory(trace), basis="inferred", seconds_lost=lost)


def _gpu_overfull(trace: Trace) -> str | None:
    memory = trace.step_values("memory_bytes")
    capacity = trace.reading_values("gpu_total_bytes")
    if len(memory) and len(capacity) and memory.max() > capacity[0]:
        return f"PyTorch has allocated {size(memory.max())} on a GPU that has {size(capacity[0])}."
    return None


def _swapping(trace: Trace) -> str | None:
    swapped = trace.counter_increase("swap_in_bytes")
    if trace.spans and swapped > SWAPPING_BYTES_PER_SECOND * trace.awake_seconds:
        return f"{size(swapped)} were read back from swap, at {size(swapped / trace.awake_seconds)} a second."
    return None


def _gpu_memory_idle(trace: Trace) -> str | None:
    full = trace.reading_values("gpu_used_bytes") > 0.9 * trace.reading_values("gpu_total_bytes")
    busy = trace.reading_values("gpu_busy") > 0.9
    memory_idle = trace.reading_values("gpu_memory_busy") < 0.05
    spilling = full & busy & memory_idle
    if len(spilling) and spilling.mean() > 0.5:
        return (
            f"In {spilling.mean():.0%} of readings the GPU was full and busy while its own memory was idle, "
            "which means that it is working from system RAM."
        )
    return None


def _speed_collapsed(trace: Trace) -> str | None:
    """Other trainers log nothing about swapping, so there a spill can be seen only in the speed."""
    paces = _paces(trace)[1:]  # The first span includes start-up.
    if trace.is_homespun or len(paces) < 6:
        return None
    third = len(paces) // 3
    early = np.median(paces[:third])
    late = np.median(paces[-third:])
    step_tokens = [span.tokens / span.steps for span in trace.spans if span.tokens]
    steps_are_alike = not step_tokens or max(step_tokens) < 1.5 * min(step_tokens)
    swing = np.quantile(paces, 0.98) / np.quantile(paces, 0.02)

    if late > 3 * early:
        change = f"fell {late / early:.1f}-fold and stayed down"
    elif steps_are_alike and swing > 3 and _is_costly(trace, _seconds_beyond_best_pace(trace), share=0.3):
        change = f"varied {paces.max() / paces.min():.1f}-fold between steps of the same size"
    else:
        return None
    return (
        f"The speed {change}, as it does when memory overflows into swap or system RAM. "
        "Another program could also cause that."
    )


def memory_growth(trace: Trace) -> Iterator[Finding]:
    """Memory that rises in every quarter of the run. A rise that levels off is only caches filling."""
    memory = trace.step_values("memory_bytes" if trace.is_homespun else "peak_bytes")
    if len(memory) < 12:
        return
    peaks = [quarter.max() for quarter in np.array_split(memory, 4)]
    rose_each_quarter = (np.diff(peaks) > 0.04 * peaks[0]).all()
    rose_far = peaks[-1] - peaks[0] > max(0.2 * peaks[0], 1e8)
    if not (rose_each_quarter and rose_far):
        return

    evidence = f"Memory use rose steadily from {size(peaks[0])} to {size(peaks[-1])}"
    if trace.is_homespun:
        evidence += f", over {trace.step_values('shapes').max():.0f} different micro-batch shapes"
        fix = "Stop, and resume with --compile off: a compiled graph is kept for each shape."
    else:
        fix = use_less_memory(trace)
    yield Finding(cause="memory-growth", evidence=f"{evidence}.", fix=fix)


# Clusters.


def network_bound(trace: Trace) -> Iterator[Finding]:
    compute_seconds = trace.step_total("slowest_compute")
    if not compute_seconds:
        return
    lost = trace.step_total("network") + trace.step_total("outer")
    if not _is_costly(trace, lost, share=0.3):
        return
    # Sync so much less often that communicating takes at most a tenth of the time that computing does.
    factor = max(10, math.ceil(10 * lost / compute_seconds))
    yield Finding(
        cause="network-bound",
        evidence=f"Communication between the processes took {_part_of_run(trace, lost)}.",
        fix=(
            "Use a faster network, or start over with a larger --batch-size "
            f"or with --sync-every {trace.settings['sync_every'] * factor}."
        ),
        seconds_lost=lost,
    )


def straggler(trace: Trace) -> Iterator[Finding]:
    waits = trace.step_values("device_wait_caused")  # (spans, processes): the average process's wait for each
    if len(waits) == 0 or trace.start["sharded"]:
        return
    lost = float(waits.sum())
    if not _is_costly(trace, lost, share=0.2):
        return

    # A process can be so slow that it is given no examples. Then it finishes first, and is still the cause.
    idle_share = trace.step_values("device_idle").sum(axis=0) / trace.timed_steps  # (processes,)
    if idle_share.max() > 0.5:
        rank = int(idle_share.argmax())
        symptom = f"was given no examples in {idle_share[rank]:.0%} of steps"
    else:
        rank = int(waits.sum(axis=0).argmax())
        last_share = trace.step_values("device_last")[:, rank].sum() / trace.timed_steps
        symptom = f"finished last in {last_share:.0%} of steps"
    yield Finding(
        cause="straggler",
        evidence=f"Process {rank} {symptom}, and the average device waited for {_part_of_run(trace, lost)}.",
        fix=(
            "Stop other programs on its machine, or train without it. "
            f"A larger batch also divides more evenly: --batch-size {2 * trace.settings['batch_size']}."
        ),
        seconds_lost=lost,
    )


RULES: tuple[Callable[[Trace], Iterator[Finding]], ...] = (
    slept,
    validation_overhead,
    checkpoint_overhead,
    data_starved,
    disk_bound,
    padding,
    optimizer_overhead,
    contention,
    gpu_throttled,
    mac_throttled,
    memory_spill,
    memory_growth,
    machine_at_start,
    network_bound,
    straggler,
)
