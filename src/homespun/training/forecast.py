"""`homespun plan`: a job's plan on this machine, on an imagined one, or on several."""

import logging
import re
from dataclasses import replace

from homespun.backends.ceiling import measured_ceiling
from homespun.cluster.layout import Place
from homespun.errors import InputError
from homespun.machine.devices import Device
from homespun.machine.limits import thread_count
from homespun.machine.table import known_device, rated_ceiling
from homespun.planning.cluster import Member, plan_cluster
from homespun.planning.plans import Plan, make_plan
from homespun.planning.tactics import choose_tactics
from homespun.planning.work import Work
from homespun.settings.schema import Settings
from homespun.training.job import outline, prepare, resolve
from homespun.training.preflight import alternatives, budgeted_device, limited, local_devices
from homespun.units import RATES, parse

log = logging.getLogger(__name__)


def plan_job(given: Settings, hardware: str | None, link: str | None) -> Plan:
    place = Place([name.strip() for name in given.device.split(",")], [])
    devices = (
        _imagined_devices(given, hardware)
        if hardware
        else [budgeted_device(given)]
        if place.alone
        else local_devices(given, place)
    )
    if len(given.hosts) > 1 and not hardware:
        log.info("Taking every host to be like this one. --hardware takes a list of unlike devices.")
        devices *= len(given.hosts)
    recipe = resolve(given)
    work = prepare(recipe, weights=False).work if given.data else outline(recipe)

    def member(work: Work, device: Device) -> Member:
        tactics = choose_tactics(work, device, recipe.settings)
        return device, tactics, (rated_ceiling if hardware else measured_ceiling)(device, tactics.precision)

    def plans(work: Work) -> dict[Device, Plan]:
        return {device: make_plan(work, *member(work, device)) for device in set(devices)}

    if len(devices) == 1:
        [(device, plan)] = plans(work).items()
        if link:
            raise InputError("link would have no effect: there is one device.")
    else:
        whole = (device if hardware else replace(device, threads=thread_count()) for device in set(devices))
        alone = max(
            (plan.tokens_per_second for device in whole if (plan := make_plan(work, *member(work, device))).fits),
            default=0.0,
        )
        work = work.among(len(devices), False, given.sync_every)
        can_shard = all(device.backend == "torch" for device in devices) and not work.local_steps
        if can_shard and (given.shard or not all(plan.fits for plan in plans(work).values())):
            work = replace(work, shards=len(devices))
        device, plan = max(plans(work).items(), key=lambda pair: pair[1].peak_bytes / pair[1].budget_bytes)
        members = {device: member(work, device) for device in set(devices)}
        speed = _link_speed(
            link or ("1Gbit" if hardware or given.hosts else "8GB" if device.kind == "cuda" else "500MB")
        )
        cluster = plan_cluster(work, [members[device] for device in devices], speed, given.sync_every, alone)
        steps = round(work.minutes * 60 * cluster.tokens_per_second / work.step_tokens) if work.minutes else work.steps
        seconds = steps and steps * work.step_tokens / cluster.tokens_per_second
        plan = replace(plan, cluster=cluster, tokens_per_second=cluster.tokens_per_second, steps=steps, seconds=seconds)
    return plan if plan.fits else replace(plan, alternatives=alternatives(recipe, work, device))


def _link_speed(text: str) -> int:
    try:
        speed = parse(text.lower().removesuffix("/s"), RATES, "1Gbit or 500MB")
    except ValueError as error:
        raise InputError(f"link cannot be {text!r}: {error}.") from None
    if speed < 1000:
        raise InputError(f"link cannot be {text!r}: give a unit, as in 1Gbit.")
    return speed


def _imagined_devices(settings: Settings, hardware: str) -> list[Device]:
    """A comma list from the table, in which `4xh100` stands for four."""
    devices = []
    for entry in hardware.split(","):
        count, name = re.fullmatch(r"(?:([1-9]\d{0,2})x)?(.*)", entry.strip(), re.DOTALL).groups()  # type: ignore[union-attr]
        device = known_device(name)
        if settings.device not in ("auto", device.name, device.name.removesuffix(":0")):
            if (settings.device, device.kind) != ("mps", "metal"):
                raise InputError(f"hardware {name} has no device {settings.device}.")
            device = replace(device, name="mps", backend="torch")
        devices += [limited(device, settings)] * int(count or 1)
    return devices
