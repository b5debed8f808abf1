"""Planning a job, and refusing one that cannot finish before a weight is loaded."""

import logging
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from homespun import hub
from homespun.backends.ceiling import measured_ceiling
from homespun.errors import InputError
from homespun.machine.devices import Device, find_device
from homespun.machine.table import known_device, rated_ceiling
from homespun.planning.plans import Plan, make_plan
from homespun.planning.tactics import choose_tactics, peak_bytes
from homespun.planning.work import Work
from homespun.runs.folder import RUNS
from homespun.settings.presets import PRESETS
from homespun.settings.schema import SHAPE, Settings, flag
from homespun.training.job import Recipe, outline, prepare, resolve
from homespun.units import size

log = logging.getLogger(__name__)


def budgeted_device(settings: Settings, hardware: str | None = None) -> Device:
    device = known_device(hardware) if hardware else find_device(settings.device)
    if hardware and settings.device not in ("auto", device.name, device.name.removesuffix(":0")):
        if (settings.device, device.kind) != ("mps", "metal"):
            raise InputError(f"hardware {hardware} has no device {settings.device}.")
        device = replace(device, name="mps", backend="torch")
    limit = settings.memory_limit or device.budget
    if limit > device.budget:
        log.warning(
            "memory_limit only lowers the budget, and %s holds %s without swapping.", device.label, size(device.budget)
        )
    return replace(device, budget=min(limit, device.budget))


def plan_job(given: Settings, hardware: str | None) -> Plan:
    device = budgeted_device(given, hardware)
    recipe = resolve(given)
    settings = recipe.settings
    work = prepare(recipe, weights=False).work if given.data else outline(recipe)
    tactics = choose_tactics(work, device, settings)
    ceiling = (rated_ceiling if hardware else measured_ceiling)(device, tactics.precision)
    plan = make_plan(work, device, tactics, ceiling)
    return plan if plan.fits else replace(plan, alternatives=alternatives(recipe, work, device))


def require_room(recipe: Recipe, work: Work, device: Device, plan: Plan, folder: Path | None) -> None:
    """`folder` holds the checkpoints that this run already has, if any."""
    if recipe.given.force:
        if not plan.fits:
            log.warning(
                "The plan needs %s of %s. Going on unguarded, as asked.", size(plan.peak_bytes), size(plan.budget_bytes)
            )
        return
    if not plan.fits:
        parts = ", ".join(f"{name} {size(count)}" for name, count in plan.parts.items() if count)
        ways = "".join(f"\n  {flags}" for flags in alternatives(recipe, work, device))
        raise InputError(
            f"This run does not fit: it needs {size(plan.peak_bytes)} ({parts}), and the budget on {device.name} is "
            f"{size(plan.budget_bytes)}. Pass --force to try anyway"
            + (f", or add one of these:{ways}" if ways else ".")
        )
    held = sum(file.stat().st_size for file in folder.glob("step-*/*")) if folder else 0
    free = shutil.disk_usage(RUNS if RUNS.exists() else ".").free
    if plan.disk_bytes - held > free:
        raise InputError(
            f"The checkpoints need {size(plan.disk_bytes - held)} of disk, and {RUNS.resolve()} has {size(free)} free. "
            "Make room, or pass --force."
        )


def alternatives(recipe: Recipe, work: Work, device: Device) -> list[str]:
    """Flags to add that make the run fit. Of each ladder of changes, the first that is enough."""

    def fits(change: dict[str, Any]) -> bool:
        try:
            other = resolve(
                recipe.given.but(**{key: None if key == "micro_batch" else value for key, value in change.items()}),
                base=recipe.base,
            )
            guess = outline(other)
        except InputError:
            return False
        guess = replace(guess, seq_len=min(guess.seq_len, work.seq_len)) if recipe.chat else guess
        return peak_bytes(guess, device, choose_tactics(guess, device, other.settings)) <= device.budget

    found = [change for ladder in _ladders(recipe, work) if (change := next(filter(fits, ladder), None))]
    # The same model is usually published at 4 bits too, and that is a smaller download than quantising this one.
    smaller = re.sub(r"(?i)(?<=[-_])[568](?=-?bit)", "4", recipe.given.model)
    if smaller != recipe.given.model and hub.is_hub_id(recipe.given.model):
        found = [
            {"model": smaller} | {key: value for key, value in change.items() if key not in ("method", "quant_bits")}
            for change in found
            if change.get("quant_bits") == 4
        ] + found
    flags = (" ".join(f"{flag(key)} {shlex.quote(str(value))}" for key, value in change.items()) for change in found)
    return list(dict.fromkeys(flags))


def _ladders(recipe: Recipe, work: Work) -> Iterator[list[dict[str, Any]]]:
    """Changes that leave the result alone come first, then those that change it least."""
    given, method = recipe.given, recipe.settings.method
    fixed = {
        "micro_batch": given.micro_batch is not None,
        "recompute": given.recompute != "auto",
        "compile": given.compile == "on",
    }
    free: dict[str, Any] = {key: "auto" for key in fixed if fixed[key]}
    shorter = [{"seq_len": work.seq_len >> halvings} for halvings in range(1, 8) if work.seq_len >> halvings >= 64]
    ladders: list[list[dict[str, Any]]] = [[{}]]
    if method == "full":
        ladders += [[{"optimizer_bits": 8}, {"optimizer_bits": 8, "weight_storage": "bfloat16"}]]
    if recipe.base:
        quantised = [{"method": "qlora", "quant_bits": bits} for bits in (8, 4)]
        ladders += [[{"method": "lora"}], [*quantised, *(quantised[-1] | length for length in shorter)]]
    ladders += [shorter]
    if not recipe.base and not given.model_fields_set & set(SHAPE):
        ladders += [[{"model": name} for name in list(PRESETS)[: list(PRESETS).index(recipe.settings.model)][::-1]]]
    return ([free | change for change in ladder] for ladder in ladders)
