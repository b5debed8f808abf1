"""`homespun plan`: a job's plan on this machine, on hardware from the table of known devices, or on a cluster."""

import logging
import os
import re
from dataclasses import replace
from typing import NamedTuple

from homespun.backends.device_choice import usable_device
from homespun.backends.roofline import measured_roofline
from homespun.backends.workload import Workload
from homespun.cluster.code import CODE_VARIABLE
from homespun.cluster.topology import Topology
from homespun.data.readers.hub import is_remote
from homespun.errors import InputError
from homespun.hardware.bandwidths import Bandwidths, rated_bandwidths
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import SYSTEM_RAM, Roofline, common_ram, known_device, rated_roofline, with_ram
from homespun.hardware.limits import thread_count
from homespun.model.spec import ModelSpec
from homespun.offload.bandwidths import measured_bandwidths
from homespun.planning.budget import local_devices, single_device, with_memory_limit
from homespun.planning.cluster import Member, device_title
from homespun.planning.exchange import Link
from homespun.planning.forecast import Cluster, Participant, forecast
from homespun.planning.offload_cost import offload_cost
from homespun.planning.plan import Comparison, Plan, make_plan
from homespun.planning.planner import DevicePlan, RunPlan, World, plan_run
from homespun.runs.folder import RUNS, RunFolder
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import Settings
from homespun.training.alternatives import Alternative, alternatives, in_4_bits, with_lora
from homespun.training.job import load_new_job, workload_of
from homespun.training.preflight import plan_with_selftest, require_disk
from homespun.training.resolve import JobSpec, resolve
from homespun.training.trackers import require_trackers
from homespun.units import BYTES, RATES, parse, size

log = logging.getLogger(__name__)

# The speed assumed for the link between devices, without --link.
BETWEEN_MACHINES = "1Gbit"  # common Ethernet
BETWEEN_GPUS = "8GB"  # PCIe
BETWEEN_PROCESSES = "500MB"  # loopback


class Machine(NamedTuple):
    """The arguments of `plan` that say what it is planned for. Without `hardware`, that is this machine."""

    hardware: str | None = None
    link: str | None = None
    ram: str | int | None = None


def plan_job(settings: Settings, machine: Machine) -> Plan:
    """The choices come from the planner that `train` uses. Only the speeds are refined, by timing real devices."""
    spec = resolve(settings)
    if spec.config.data or spec.config.objective != "sft":
        log.info(str(spec.choice))
    devices = devices_to_plan_for(settings, machine, spec.model_spec)
    plan, run_plan = plan_on(spec, devices, machine, with_remedies=True)
    if plan.offload:
        say_assumed_ram(machine, devices)
    if not plan.fits:
        return replace(plan, alternatives=[alternative.flags for alternative in alternatives(spec, run_plan)])
    if not machine.hardware:
        require_disk(spec, run_plan, RunFolder(RUNS / spec.config.name))
        require_trackers(spec.config.track)
    if plan.offload and settings.offload == "auto":
        resident = alternatives(spec, run_plan)
        four_bit = in_4_bits(spec, run_plan)
        compared = [four_bit, *resident] if four_bit and four_bit.run_plan.offloads else resident
        comparisons = [_comparison(alternative, machine, spec) for alternative in compared]
        return replace(plan, alternatives=[alternative.flags for alternative in resident], comparisons=comparisons)
    return plan


def devices_to_plan_for(settings: Settings, machine: Machine, model_spec: ModelSpec) -> list[Device]:
    if machine.hardware:
        devices = _known_devices(settings, machine.hardware, _ram_size(machine.ram))
    else:
        devices = _real_devices(settings, model_spec)
    if machine.ram is not None and not (machine.hardware and any(device.kind == "cuda" for device in devices)):
        raise InputError("ram would have no effect: it is the RAM beside an NVIDIA GPU that --hardware names.")
    return devices


def say_assumed_ram(machine: Machine, devices: list[Device]) -> None:
    sizes = dict.fromkeys(f"{(device.ram + SYSTEM_RAM) / 1e9:.0f} GB" for device in devices if device.ram)
    if machine.hardware and machine.ram is None and sizes:
        log.info(
            f"Assuming {' or '.join(sizes)} of RAM beside each GPU. For another size, add --ram, as in --ram 64GB."
        )


def plan_on(
    spec: JobSpec, devices: list[Device], machine: Machine, with_remedies: bool = False
) -> tuple[Plan, RunPlan]:
    if machine.link and len(devices) == 1:
        raise InputError("link would have no effect: there is one device.")

    workload, config = _workload_and_config(spec)
    # Machines that come and go must each hold the whole model.
    world = World(len(devices), _uses_ring(config, devices, machine), sharded=False if config.machines else None)
    if machine.hardware:
        run_plan = plan_run(workload, config, devices, world)
    else:
        run_plan = plan_with_selftest(workload, config, devices, world, only_planning=True)

    bandwidths = _bandwidths(run_plan, machine, spec)
    plan = _timed(run_plan, config, machine, bandwidths, spec if with_remedies else None)
    if plan.offload:
        tightest = run_plan.tightest
        cost = offload_cost(tightest, config, spec.base, _roofline(tightest, machine), bandwidths[tightest.device])
        plan = plan.with_offload_cost(cost)
    return plan, run_plan


def _workload_and_config(spec: JobSpec) -> tuple[Workload, RunConfig]:
    data = spec.config.data
    if not data or any(is_remote(entry) for entry in data):  # a plan is no reason to download a dataset
        return workload_of(spec).with_assumed_data(), spec.config
    job = load_new_job(spec)
    return job.workload, job.config


def _comparison(alternative: Alternative, machine: Machine, spec: JobSpec) -> Comparison:
    plan = _timed(alternative.run_plan, alternative.config, machine, _bandwidths(alternative.run_plan, machine, spec))
    return Comparison(
        flags=alternative.flags,
        offloads=alternative.run_plan.offloads,
        tokens_per_second=plan.tokens_per_second,
        step_seconds=plan.step_tokens / plan.tokens_per_second,
        seconds=plan.seconds,
    )


def _timed(
    run_plan: RunPlan,
    config: RunConfig,
    machine: Machine,
    bandwidths: dict[Device, Bandwidths],
    to_remedy: JobSpec | None = None,
) -> Plan:
    """The tightest device's plan, at the speed of the whole run. A cluster's remedies need its job, `to_remedy`."""
    tightest = run_plan.tightest
    roofline = _roofline(tightest, machine)
    plan = make_plan(tightest.workload, tightest.device, tightest.execution, roofline, bandwidths.get(tightest.device))
    if len(run_plan.devices) == 1:
        return plan
    cluster = _cluster(run_plan, config, machine, bandwidths)
    if to_remedy and run_plan.fits:
        return plan.with_cluster(forecast(cluster, lambda: with_lora(to_remedy, run_plan)), tightest.workload)
    return plan.with_cluster(forecast(cluster, find_remedies=False), tightest.workload)


def _cluster(run_plan: RunPlan, config: RunConfig, machine: Machine, bandwidths: dict[Device, Bandwidths]) -> Cluster:
    def participant(plan: DevicePlan) -> Participant:
        member = Member(plan.device, plan.execution, _roofline(plan, machine), bandwidths.get(plan.device))
        # A real device that trained alone would have all the cores.
        device = plan.device if machine.hardware else replace(plan.device, threads=thread_count())
        alone = member._replace(device=device, roofline=_roofline(replace(plan, device=device), machine))
        return Participant(device_title(device), member, alone, placement={})

    devices = [plan.device for plan in run_plan.devices]
    is_network = bool(machine.hardware or _machines(config) > 1)
    speed = _link_speed(machine.link or _usual_link(run_plan.tightest.device, is_network))
    link = Link.rated(speed, is_network or bool(machine.link), _is_tunnelled(config, devices, machine))
    return Cluster(run_plan.tightest.workload, config, list(map(participant, run_plan.devices)), run_plan.world, link)


def _bandwidths(run_plan: RunPlan, machine: Machine, spec: JobSpec) -> dict[Device, Bandwidths]:
    """Of the devices that offload."""
    devices = {plan.device for plan in run_plan.devices if plan.execution.offload}
    if machine.hardware:
        return {device: rated_bandwidths(device) for device in devices}
    return {device: measured_bandwidths(device, spec.base) for device in devices}


def _roofline(plan: DevicePlan, machine: Machine) -> Roofline:
    find_roofline = rated_roofline if machine.hardware else measured_roofline
    return find_roofline(plan.device, plan.execution.precision)


def _machines(settings: Settings) -> int:
    return settings.machines or max(len(settings.hosts), 1)


def _is_tunnelled(settings: Settings, devices: list[Device], machine: Machine) -> bool:
    """A Mac and another system are taken to join, unless they are given as hosts."""
    if len(settings.hosts) > 1:
        return CODE_VARIABLE in os.environ
    return _machines(settings) > 1 or _systems_differ(devices, machine)


def _uses_ring(settings: Settings, devices: list[Device], machine: Machine) -> bool:
    """As `choose_transport` decides: with MLX anywhere, between a Mac and another system, or through the tunnel."""
    has_mlx = any(device.backend == "mlx" for device in devices)
    return has_mlx or _systems_differ(devices, machine) or _is_tunnelled(settings, devices, machine)


def _systems_differ(devices: list[Device], machine: Machine) -> bool:
    return bool(machine.hardware) and len({device.kind == "metal" for device in devices}) > 1


def _real_devices(settings: Settings, model_spec: ModelSpec) -> list[Device]:
    names = settings.device.split(",")
    if len(names) == 1:
        devices = [single_device(names[0], model_spec, settings)]
    else:
        usable = [usable_device(name, model_spec, settings.train_vision) for name in names]
        devices = local_devices(settings, Topology(usable, []))
    if _machines(settings) > 1:
        log.info("Assuming that every machine is like this one. To plan for different ones, list them in --hardware.")
    return devices * _machines(settings)


def _known_devices(settings: Settings, hardware: str, ram: int | None) -> list[Device]:
    """`hardware` is a comma list of names from the table, in which `4xh100` stands for four of them."""
    devices = []
    for entry in hardware.split(","):
        name = entry.strip()
        count = 1
        if multiple := re.fullmatch(r"([1-9]\d{0,2}) ?[xX] ?(.*)", name):
            count = int(multiple[1])
            name = multiple[2]
        device = known_device(name)
        if device.kind == "cuda":
            device = with_ram(device, ram or common_ram(device))

        # A Mac trains on PyTorch's MPS if the user asks for that, and always where a vision tower is trained.
        wants_mps = settings.device == "mps" and device.kind == "metal"
        if settings.device not in ("auto", device.name, device.name.removesuffix(":0")) and not wants_mps:
            raise InputError(f"hardware {name} has no device {settings.device}.")
        if wants_mps or (device.kind == "metal" and settings.train_vision):
            device = replace(device, name="mps", backend="torch")
        devices += [with_memory_limit(device, settings)] * count
    if (settings.machines or 0) > len(devices):
        raise InputError(f"machines is {settings.machines}, so list the devices of all of them in --hardware.")
    return devices


def _usual_link(device: Device, several_machines: bool) -> str:
    if several_machines:
        return BETWEEN_MACHINES
    return BETWEEN_GPUS if device.kind == "cuda" else BETWEEN_PROCESSES


def _link_speed(text: str) -> int:
    """In bytes a second."""
    try:
        speed = parse(text.lower().removesuffix("/s"), RATES, "1Gbit or 500MB")
    except ValueError as error:
        raise InputError(f"link cannot be {text!r}: {error}.") from None
    if speed < 1000:
        raise InputError(f"link cannot be {text!r}: give a unit, as in 1Gbit.")
    return speed


def _ram_size(ram: str | int | None) -> int | None:
    if ram is None:
        return None
    try:
        num_bytes = parse(str(ram), BYTES, "64GB")
    except ValueError as error:
        raise InputError(f"ram cannot be {ram!r}: {error}.") from None
    if num_bytes <= SYSTEM_RAM:
        raise InputError(f"ram cannot be {ram!r}: the system alone takes {size(SYSTEM_RAM)}. Write it like 64GB.")
    return num_bytes
