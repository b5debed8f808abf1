"""Finding flags that would make a run fit, for one that does not, or that fits only by offloading."""

import math
import re
import shlex
from dataclasses import replace
from typing import Any, NamedTuple

from homespun.backends.workload import Workload
from homespun.errors import InputError
from homespun.planning.planner import RunPlan, plan_run
from homespun.settings.presets import PRESETS
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import ARCHITECTURE_SETTINGS, flag
from homespun.storage import hub
from homespun.training.job import workload_of
from homespun.training.resolve import JobSpec, resolve

Change = dict[str, Any]  # settings to add to the command

MAX_HALVINGS = 7
MIN_SEQ_LEN = 64
FOUR_BIT: Change = {"method": "qlora", "quant_bits": 4}


class Alternative(NamedTuple):
    change: Change
    config: RunConfig
    run_plan: RunPlan

    @property
    def flags(self) -> str:
        return " ".join(f"{flag(key)} {shlex.quote(str(value))}" for key, value in self.change.items())


def alternatives(spec: JobSpec, run_plan: RunPlan) -> list[Alternative]:
    """Those that leave the result alone come first, then those that change it least.

    For a run that fits by offloading, they are the changes with which it would not have to.
    """
    unpinned = _unpinned(spec)
    offload = "off" if run_plan.fits else None
    found = []
    for remedy in _remedies(spec, run_plan.tightest.workload):
        fitting = (_fitting(spec, run_plan, unpinned | change, offload) for change in remedy if unpinned | change)
        if alternative := next(filter(None, fitting), None):
            found.append(alternative)
    found = _with_4_bit_download(spec.settings.model, found) + found
    return list({alternative.flags: alternative for alternative in found}.values())


def in_4_bits(spec: JobSpec, run_plan: RunPlan) -> Alternative | None:
    """The same run on the 4-bit model, offloaded or not. None if it is that already, or if that does not fit."""
    if spec.base is None or spec.config.quant_bits == FOUR_BIT["quant_bits"]:
        return None
    return _fitting(spec, run_plan, FOUR_BIT, offload=None)


def with_lora(spec: JobSpec, run_plan: RunPlan) -> tuple[Workload, RunConfig] | None:
    """The job of a full fine-tune with adapters instead. None for any other run, or if that does not fit."""
    if spec.base is None or spec.config.method != "full" or spec.received:
        return None
    found = _fitting(spec, run_plan, {"method": "lora"}, offload=None)
    return (found.run_plan.tightest.workload, found.config) if found else None


def _unpinned(spec: JobSpec) -> Change:
    """Leave to the planner whatever the user fixed that costs memory."""
    settings = spec.settings
    change = {}
    if settings.micro_batch is not None:
        change["micro_batch"] = "auto"
    if settings.recompute != "auto":
        change["recompute"] = "auto"
    if settings.compile == "on":
        change["compile"] = "auto"
    return change


def _remedies(spec: JobSpec, workload: Workload) -> list[list[Change]]:
    """Each remedy is a list of ever stronger changes, of which the first that is enough is offered."""
    shorter = [{"seq_len": seq_len} for seq_len in _halvings(workload.seq_len, MIN_SEQ_LEN)]
    remedies: list[list[Change]] = [[{}]]
    if spec.config.offload != "auto":
        remedies.append([{"offload": "auto"}])
    if spec.received:  # all else is the first machine's to choose
        return remedies
    if spec.config.method == "full":
        remedies.append([{"optimizer_bits": 8}, {"optimizer_bits": 8, "weight_storage": "bfloat16"}])
    if spec.base and spec.config.quant_bits != FOUR_BIT["quant_bits"]:
        eight_bit: Change = {"method": "qlora", "quant_bits": 8}
        remedies.append([{"method": "lora"}])
        remedies.append([eight_bit, FOUR_BIT] + [FOUR_BIT | change for change in shorter])
    remedies.append(shorter)

    image_grid = workload.model_spec.config.image_grid
    if image_grid:
        largest = min(image_grid.max_pixels, workload.seq_len * image_grid.unit_side**2)
        remedies.append([{"image_max_pixels": pixels} for pixels in _halvings(largest, image_grid.min_pixels)])

    is_preset = not (spec.base or spec.architecture or spec.parent)
    if is_preset and not spec.settings.given.keys() & ARCHITECTURE_SETTINGS:
        names = list(PRESETS)
        smaller = names[: names.index(spec.config.model)]
        remedies.append([{"model": name} for name in reversed(smaller)])
    return remedies


def _halvings(value: int, least: int) -> list[int]:
    halved = [value >> count for count in range(1, MAX_HALVINGS + 1)]
    return [number for number in halved if number >= least]


def _fitting(spec: JobSpec, run_plan: RunPlan, change: Change, offload: str | None) -> Alternative | None:
    """None unless the changed run fits. `offload` takes the place of that setting."""
    try:
        changed = _changed(spec, change)
        config = changed.config.replace(offload=offload or changed.config.offload)
        workload = _with_same_data(workload_of(changed), run_plan.tightest.workload, "image_max_pixels" in change)
        changed_plan = plan_run(workload, config, [plan.device for plan in run_plan.devices], run_plan.world)
    except InputError:  # the change conflicts with another setting
        return None
    return Alternative(change, config, changed_plan) if changed_plan.fits else None


def _changed(spec: JobSpec, change: Change) -> JobSpec:
    if spec.received:  # its settings name another machine's files
        return replace(spec, config=spec.config.replace(**change))
    return resolve(spec.settings.replace(**change), base=spec.base, data_kind=spec.found_kind, parent=spec.parent)


def _with_same_data(workload: Workload, measured: Workload, resizes_images: bool) -> Workload:
    """The data is not loaded again: what it showed for the run as it is carries over."""
    if resizes_images:  # the measured images would shrink, so one at the new limit is assumed
        workload = workload.with_assumed_data()
    else:
        workload = replace(
            workload,
            batch_size=measured.batch_size if measured.lengths else workload.batch_size,
            lengths=tuple(min(length, workload.seq_len) for length in measured.lengths),
            trained_share=measured.trained_share,
            patches=measured.patches,
            pairs=tuple(pair for pair in measured.pairs if pair.whole <= 2 * workload.seq_len),
            epoch_steps=measured.epoch_steps,
        )
    workload = replace(workload, seq_len=min(workload.seq_len, measured.seq_len))
    if workload.steps or not measured.steps:
        return workload
    # The run's length is in epochs. Shorter rows of text make more steps, and shorter chats do not.
    growth = 1 if measured.lengths else measured.whole_step_tokens / workload.whole_step_tokens
    return replace(workload, steps=math.ceil(measured.steps * growth))


def _with_4_bit_download(model: str, found: list[Alternative]) -> list[Alternative]:
    """A model that is published in 5, 6 or 8 bits usually is in 4 too, and that is the smaller download."""
    four_bit_model = re.sub(r"(?i)(?<=[-_])[568](?=-?bit)", "4", model)
    if four_bit_model == model or not hub.is_hub_id(model):
        return []
    offered = []
    for alternative in found:
        if alternative.change.get("quant_bits") == 4:
            rest = {key: value for key, value in alternative.change.items() if key not in ("method", "quant_bits")}
            offered.append(alternative._replace(change={"model": four_bit_model} | rest))
    return offered
