"""The learning-rate finder: a short run at a rising rate, on weights that are then thrown away."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from homespun.charts import draw_sweep
from homespun.errors import HomespunError, InputError
from homespun.planning.budget import single_device
from homespun.planning.planner import DevicePlan
from homespun.results import readable
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import Settings
from homespun.storage.safetensors_io import Array
from homespun.training.job import Job, load_new_job
from homespun.training.preflight import plan_with_selftest, require_memory
from homespun.training.resolve import resolve
from homespun.training.startup import open_trainer

log = logging.getLogger(__name__)

DEFAULT_SPAN = 100  # the default sweep goes from lr / 100 to lr * 100
DEFAULT_STEPS = 100
DIVERGED = 1.5  # the sweep ends when the loss is this many times what it was at first
BACK_OFF = 4  # the rate at the lowest loss is already on the edge of instability, so the suggestion is this much lower
MIN_POINTS = 5


@readable
@dataclass(frozen=True)
class Sweep:
    lr: float  # the suggestion
    rates: list[float]
    losses: list[float]
    path: Path  # of the plot


def find_rate(settings: Settings, path: Path) -> Sweep:
    """Of several devices, the first is used."""
    spec = resolve(settings, demo=not settings.data)
    require_a_loss_to_sweep(spec.config)
    device = single_device(settings.device.partition(",")[0], spec.model_spec, settings)
    job = load_new_job(spec, download_weights=True)
    # A sweep is too short to repay compiling, so the compiler is checked only if the user asks for it.
    config = job.config.replace(compile="off") if job.config.compile == "auto" else job.config
    run_plan = plan_with_selftest(job.workload, config, [device])
    require_memory(spec, run_plan)
    return sweep_rates(job, run_plan.devices[0], path)


def require_a_loss_to_sweep(config: RunConfig) -> None:
    if config.objective == "grpo":
        raise InputError(
            "find-lr and lr_sweep follow the loss, which under objective grpo does not fall as the model improves. "
            "Train a short run at each of a few rates, and compare their rewards with `homespun plot`."
        )


def sweep_rates(job: Job, plan: DevicePlan, path: Path) -> Sweep:
    lr = job.config.lr
    lowest, highest, steps = job.config.lr_sweep or (lr / DEFAULT_SPAN, lr * DEFAULT_SPAN, DEFAULT_STEPS)
    log.info("Sweeping the learning rate from %g to %g over %d steps", lowest, highest, steps)
    rates, losses = _train_at_rising_rate(job, plan, lowest, highest, int(steps))
    if len(losses) < MIN_POINTS:
        raise HomespunError(f"The loss diverged at once, at a learning rate of {lowest:g}. Start --lr-sweep lower.")

    smoothed = _moving_average(losses)
    best = int(smoothed.argmin())
    if best in (0, len(smoothed) - 1):
        log.warning("The lowest loss is at an end of the sweep, so the best rate may lie beyond it.")
    # The bigram init has little to gain in so few steps, so its loss turns upwards well before the rate is unstable.
    back_off = 1 if job.config.init == "bigram" and not job.lineage else BACK_OFF
    suggestion = float(f"{rates[best] / back_off:.2g}")
    draw_sweep(rates, losses, smoothed, suggestion, path)
    return Sweep(suggestion, rates, losses, path)


def _train_at_rising_rate(
    job: Job, plan: DevicePlan, lowest: float, highest: float, steps: int
) -> tuple[list[float], list[float]]:
    config = job.config.replace(
        schedule="rising",
        lr=highest,
        min_lr_ratio=lowest / highest,
        start_step=0,
        minutes=None,
        eval_every=0,
        profile=False,
    )
    trial = replace(job, config=config, workload=replace(job.workload, steps=steps, minutes=None))
    if config.compile == "auto":  # the plan is for the whole run, and a sweep is too short to repay compiling
        plan = replace(plan, execution=replace(plan.execution, compile=False))

    rates: list[float] = []
    losses: list[float] = []
    with open_trainer(trial, plan) as trainer:
        for event in trainer.train():
            if not math.isfinite(event.record["loss"]):
                break
            rates.append(event.record["lr"])
            losses.append(event.record["loss"])
            if len(losses) == steps or np.mean(losses[-3:]) > DIVERGED * np.mean(losses[:3]):
                break
    return rates, losses


def _moving_average(losses: list[float]) -> Array:
    window = max(3, len(losses) // 10) | 1  # odd, so that it is centred
    padded = np.pad(losses, window // 2, mode="edge")
    return np.convolve(padded, np.ones(window) / window, "valid")
