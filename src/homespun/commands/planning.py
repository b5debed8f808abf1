"""`homespun plan`: a job's plan on this machine, on hardware from the table of known devices, or on a cluster."""

import logging
import re
from dataclasses import replace
from typing import NamedTuple

from homespun.backends.device_choice import usable_device
from homespun.backends.roofline import measured_roofline
from homespun.backends.workload import Workload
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
from homespun.planning.cluster import plan_cluster
from homespun.planning.offload_cost import offload_cost
from homespun.planning.plan import Comparison, Plan, make_plan
from homespun.planning.planner import DevicePlan, RunPlan, World, plan_run
from homespun.runs.folder import RUNS, RunFolder
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import Settings
from homespun.training.alternatives import Alternative, alternatives, in_4_bits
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
    plan, run_plan = plan_on(spec, devices, machine)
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


def plan_on(spec: JobSpec, devices: list[Device], machine: Machine) -> tuple[Plan, RunPlan]:
    if machine.link and len(devices) == 1:
        raise InputError("link would have no effect: there is one device.")

    workload, config = _workload_and_config(spec)
    world = World(size=len(devices), uses_ring=_uses_ring(devices, on_this_machine=not machine.hardware))
    if machine.hardware:
        run_plan = plan_run(workload, config, devices, world)
    else:
        run_plan = plan_with_selftest(workload, config, devices, world, only_planning=True)

    bandwidths = _bandwidths(run_plan, machine, spec)
    plan = _timed(run_plan, config, machine, bandwidths)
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


def _timed(run_plan: RunPlan, config: RunConfig, machine: Machine, bandwidths: dict[Device, Bandwidths]) -> Plan:
    """The tightest device's plan, at the speed of the whole run."""
    tightest = run_plan.tightest
    plan = _with_speed(tightest, machine, bandwidths.get(tightest.device))
    if len(run_plan.devices) == 1:
        return plan
    members = [(member.device, member.execution, _roofline(member, machine)) for member in run_plan.devices]
    best_alone = _best_speed_alone(run_plan, config, machine, bandwidths)
    link = _link_speed(machine.link or _usual_link(tightest.device, bool(machine.hardware or config.hosts)))
    cluster = plan_cluster(tightest.workload, members, link, config.sync_every, best_alone, bandwidths)
    return plan.with_cluster(cluster, tightest.workload)


def _bandwidths(run_plan: RunPlan, machine: Machine, spec: JobSpec) -> dict[Device, Bandwidths]:
    """Of the devices that offload."""
    devices = {plan.device for plan in run_plan.devices if plan.execution.offload}
    if machine.hardware:
        return {device: rated_bandwidths(device) for device in devices}
    return {device: measured_bandwidths(device, spec.base) for device in devices}


def _roofline(plan: DevicePlan, machine: Machine) -> Roofline:
    find_roofline = rated_roofline if machine.hardware else measured_roofline
    return find_roofline(plan.device, plan.execution.precision)


def _with_speed(plan: DevicePlan, machine: Machine, bandwidths: Bandwidths | None) -> Plan:
    return make_plan(plan.workload, plan.device, plan.execution, _roofline(plan, machine), bandwidths)


def _best_speed_alone(
    run_plan: RunPlan, config: RunConfig, machine: Machine, bandwidths: dict[Device, Bandwidths]
) -> float:
    """Tokens a second on the fastest device that can train the model by itself, or 0 if none can."""
    workload = run_plan.tightest.workload.for_cluster(processes=1, sharded=False, sync_every=1)
    best = 0.0
    for device in {plan.device for plan in run_plan.devices}:
        # A real device that trained alone would have all the cores.
        alone = device if machine.hardware else replace(device, threads=thread_count())
        plan = _with_speed(plan_run(workload, config, [alone]).tightest, machine, bandwidths.get(device))
        if plan.fits:
            best = max(best, plan.tokens_per_second)
    return best


def _uses_ring(devices: list[Device], on_this_machine: bool) -> bool:
    """As `choose_transport` decides: with MLX anywhere, or between a Mac and another system."""
    if any(device.backend == "mlx" for device in devices):
        return True
    is_mac = {device.kind == "metal" for device in devices}
    return len(is_mac) > 1 and not on_this_machine


def _real_devices(settings: Settings, model_spec: ModelSpec) -> list[Device]:
    names = settings.device.split(",")
    if len(names) == 1:
        devices = [single_device(names[0], model_spec, settings)]
    else:
        usable = [usable_device(name, model_spec, settings.train_vision) for name in names]
        devices = local_devices(settings, Topology(usable, []))
    if len(settings.hosts) > 1:
        log.info("Assuming that every host is like this one. To plan for different machines, list them in --hardware.")
        return devices * len(settings.hosts)
    return devices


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
