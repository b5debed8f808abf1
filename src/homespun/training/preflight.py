"""Planning a job, and refusing one that cannot finish before a weight is loaded."""

import logging
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from homespun.training.job import outline, prepare, with_defaults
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
    settings = with_defaults(given, demo=False)
    device = budgeted_device(settings, hardware)
    work = prepare(given, settings).work if given.data else outline(settings)
    tactics = choose_tactics(work, device, settings)
    ceiling = (rated_ceiling if hardware else measured_ceiling)(device, tactics.precision)
    plan = make_plan(work, device, tactics, ceiling)
    return plan if plan.fits else replace(plan, alternatives=alternatives(given, work, device))


def require_room(given: Settings, work: Work, device: Device, plan: Plan, folder: Path | None) -> None:
    """`folder` holds the checkpoints that this run already has, if any."""
    if given.force:
        if not plan.fits:
            log.warning(
                "The plan needs %s of %s. Going on unguarded, as asked.", size(plan.peak_bytes), size(plan.budget_bytes)
            )
        return
    if not plan.fits:
        parts = ", ".join(f"{name} {size(count)}" for name, count in plan.parts.items() if count)
        ways = "".join(f"\n  {flags}" for flags in alternatives(given, work, device))
        raise InputError(
            f"This run does not fit: it needs {size(plan.peak_bytes)} ({parts}), and the budget on {device.name} is "
            f"{size(plan.budget_bytes)}. Pass --force to try anyway{', or add one of these, which fit:' if ways else '.'}{ways}"
        )
    held = sum(file.stat().st_size for file in folder.glob("step-*/*")) if folder else 0
    free = shutil.disk_usage(RUNS if RUNS.exists() else ".").free
    if plan.disk_bytes - held > free:
        raise InputError(
            f"The checkpoints need {size(plan.disk_bytes - held)} of disk, and {RUNS.resolve()} has {size(free)} free. "
            "Make room, or pass --force."
        )


def alternatives(given: Settings, work: Work, device: Device) -> list[str]:
    """Flags to add that make the run fit. Of each ladder of changes, the first that is enough."""

    def fits(change: dict[str, Any]) -> bool:
        try:
            settings = with_defaults(given.but(**change), demo=False)
            other = outline(settings, like=work)
        except InputError:
            return False
        return peak_bytes(other, device, choose_tactics(other, device, settings)) <= device.budget

    found = (next(filter(fits, ladder), None) for ladder in _ladders(given, work))
    return [
        " ".join(f"{flag(key)} {shlex.quote(str(value))}" for key, value in change.items())
        for change in found
        if change
    ]


def _ladders(given: Settings, work: Work) -> Iterator[list[dict[str, Any]]]:
    """Changes that leave the result alone come first, then those that change it least."""
    asked = {
        "micro_batch": given.micro_batch is not None,
        "recompute": given.recompute != "auto",
        "compile": given.compile == "on",
    }
    if free := {key: "auto" for key, fixed in asked.items() if fixed}:
        yield [free]
    lengths = [work.seq_len >> halvings for halvings in range(1, 8) if work.seq_len >> halvings >= 64]
    yield [free | {"seq_len": length} for length in lengths]
    if given.model.lower() in PRESETS and not given.model_fields_set & set(SHAPE):
        smaller = list(PRESETS)[: list(PRESETS).index(given.model.lower())]
        yield [free | {"model": name} for name in reversed(smaller)]
