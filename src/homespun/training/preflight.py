"""The third stage of a run: planning it, and refusing it before a weight is loaded if it cannot finish."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from homespun.backends.device_choice import usable_device
from homespun.backends.fast_paths import FAST_PATHS
from homespun.backends.workload import Workload
from homespun.cluster.transfer import Source
from homespun.errors import InputError
from homespun.hardware.devices import Device
from homespun.planning.execution import offload_obstacle, peak_bytes
from homespun.planning.offload_cost import bytes_to_pack
from homespun.planning.offloading import activation_file_bytes, ram_bytes
from homespun.planning.planner import SINGLE_PROCESS, DevicePlan, RunPlan, World, plan_run, sharding_obstacle
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.state import TrainState
from homespun.selftest.trial import Trial
from homespun.selftest.verdicts import without_failed_copies, without_failed_paths
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import Settings
from homespun.storage.disks import free_space, on_one_disk
from homespun.storage.files import cache_folder
from homespun.training.alternatives import alternatives
from homespun.training.job import Job, load_job
from homespun.training.job_sharing import SharedJob
from homespun.training.job_tokenizer import checks_stop_token, choose_tokenizer
from homespun.training.joined_run import JoinedRun, outline_job
from homespun.training.resolve import JobSpec
from homespun.training.run import Run
from homespun.units import size

log = logging.getLogger(__name__)


def load_and_plan(
    run: Run | JoinedRun, devices: Sequence[Device], world: World = SINGLE_PROCESS, resumed: TrainState | None = None
) -> tuple[Job, RunPlan]:
    """A run that does not fit is refused before its model is downloaded."""
    spec = run.spec

    def plan(job: Job) -> RunPlan:
        run_plan = plan_with_selftest(job.workload, job.config, devices, world, resumed)
        require_memory(spec, run_plan)
        require_disk(spec, run_plan, run.folder if run.resuming else None)
        return run_plan

    weights_pending = spec.base is not None and not spec.base.has_local_weights
    job = run.load_job()
    run_plan = plan(job)

    if isinstance(run, Run) and weights_pending and checks_stop_token(spec) and not run.resuming:
        # This is the one case in which a stage is repeated: the weights, which may be downloaded now, can show that
        # the chat template is unusable. Another template gives other tokens.
        tokenizer = choose_tokenizer(spec, run.files.train, download_weights=True)
        if tokenizer.chat_key != job.tokenizer.chat_key:
            job = load_job(spec, run.files, tokenizer)
            run_plan = plan(job)
    return job, run_plan


def require_room_to_join(
    shared: SharedJob, source: Source, settings: Settings, devices: Sequence[Device], world: World
) -> None:
    """Before `receive_job`, so that a machine on which the run cannot fit is refused before it fetches a model."""
    if not (shared.base or shared.teacher):
        return
    spec, workload = outline_job(shared, source, settings)
    for device in devices:
        usable_device(device.name, spec.model_spec, spec.config.train_vision)
    if not spec.config.force:  # whose warning comes with the plan that is followed
        require_memory(spec, plan_run(workload, spec.config, devices, world))


def plan_with_selftest(
    workload: Workload,
    config: RunConfig,
    devices: Sequence[Device],
    world: World = SINGLE_PROCESS,
    resumed: TrainState | None = None,
    only_planning: bool = False,
) -> RunPlan:
    """Plan, check the fast paths that the plan uses, and plan again without those that fail.

    `only_planning` follows the stored verdicts, and runs a self-test only if its result decides whether the run fits.
    """
    run_plan = plan_run(workload, config, devices, world, resumed)
    run_if_new = not (only_planning and run_plan.fits and _fits_without_fast_paths(workload, config, run_plan))

    tried: set[tuple[str, Trial]] = set()
    while run_plan.fits or config.force:  # a run that will be refused needs no self-test
        trials = {plan.device: _trial(plan) for plan in run_plan.devices}
        new = {device: trial for device, trial in trials.items() if (device.name, trial) not in tried}
        for device, trial in new.items():  # a trial that compiles checks every other path first, uncompiled
            tried |= {(device.name, trial), (device.name, replace(trial, compile=False))}
        checked = {device: without_failed_paths(device, trial, run_if_new) for device, trial in new.items()}
        if all(after == before for before, after in checked.items()):
            break
        # The new plan may compile where the old one did not, and then it has another trial.
        devices = [checked.get(device, device) for device in devices]
        run_plan = plan_run(workload, config, devices, world, resumed)

    # Whether the run offloads is known only now. Its copies never decide whether it fits.
    check_copies = partial(without_failed_copies, run_if_new=(run_plan.fits or config.force) and not only_planning)
    checked = {
        plan.device: check_copies(plan.device, plan.execution.offload, plan.execution.precision)
        for plan in run_plan.devices
    }
    if all(after == before for before, after in checked.items()):
        return run_plan
    return plan_run(workload, config, [checked.get(device, device) for device in devices], world, resumed)


def _fits_without_fast_paths(workload: Workload, config: RunConfig, run_plan: RunPlan) -> bool:
    devices = [replace(plan.device, disabled=tuple(FAST_PATHS)) for plan in run_plan.devices]
    pairs = zip(run_plan.devices, devices, strict=True)
    # Mostly the same execution still fits, and then there is no need to plan again.
    if all(
        peak_bytes(plan.workload, device, replace(plan.execution, compile=False)) <= device.budget
        for plan, device in pairs
    ):
        return True
    return plan_run(workload, config, devices, run_plan.world._replace(sharded=None)).fits


def _trial(plan: DevicePlan) -> Trial:
    workload, execution = plan.workload, plan.execution
    return Trial.like(
        plan.device,
        workload.model_spec,
        execution.precision,
        workload.optimizer.name,
        execution.compile,
        workload.seq_len,
        branches=workload.objective.branches > 1 or execution.row_sharing > 0,
        cluster=workload.processes > 1,
    )


def require_memory(spec: JobSpec, run_plan: RunPlan) -> None:
    if run_plan.fits:
        return
    shortage = _shortage(run_plan.tightest)
    if spec.config.force:
        log.warning(f"The plan says that {shortage}. Training anyway and without the memory guard, as --force asks.")
        return

    message = f"This run does not fit in memory: {shortage}."
    workload = run_plan.tightest.workload
    if run_plan.world.size > 1 and (obstacle := sharding_obstacle(workload, spec.config, run_plan.world)):
        message += f" It cannot be sharded: {obstacle}."
    if spec.config.offload != "off" and (obstacle := offload_obstacle(workload)):
        message += f" It cannot be offloaded: {obstacle}."
    message += " Pass --force to try anyway"
    ways_to_fit = alternatives(spec, run_plan)
    if not ways_to_fit:
        raise InputError(f"{message}.")
    raise InputError(f"{message}, or add one of these:" + "".join(f"\n  {way.flags}" for way in ways_to_fit))


def _shortage(plan: DevicePlan) -> str:
    summary, device = plan.summary, plan.device
    if summary.peak_bytes <= device.budget:
        needed = ram_bytes(plan.workload, device, plan.execution)
        return f"offloading from {device.name} needs {size(needed)} of RAM, and it can have {size(device.ram or 0)}"
    parts = ", ".join(f"{name} {size(count)}" for name, count in summary.parts.items() if count)
    despite = "even with offloading " if summary.offload else ""
    budget = f"the budget on {device.name} is {size(device.budget)}"
    return f"{despite}it needs {size(summary.peak_bytes)} ({parts}), and {budget}"


def require_disk(spec: JobSpec, run_plan: RunPlan, folder: RunFolder | None) -> None:
    """The checkpoints that `folder` holds already will be replaced, so they count as free space."""
    if spec.config.force:
        return
    checkpoints = run_plan.tightest.summary.disk_bytes
    if folder:
        checkpoints -= sum(file.stat().st_size for file in folder.checkpoints.folder.glob("step-*/*"))
    free = free_space(RUNS)
    if checkpoints > free:
        raise InputError(
            f"The checkpoints need {size(checkpoints)} of disk, and {RUNS.resolve()} has {size(free)} free. "
            "Free some disk space, or pass --force."
        )
    if run_plan.offloads:
        _require_cache_disk(spec, run_plan, checkpoints if on_one_disk(RUNS, cache_folder()) else 0)


def _require_cache_disk(spec: JobSpec, run_plan: RunPlan, checkpoints: int) -> None:
    # Each process is planned for a whole step, and together they save no more than that.
    activations = max(activation_file_bytes(plan.workload, plan.device, plan.execution) for plan in run_plan.devices)
    needs = {
        "the packed base": bytes_to_pack(run_plan.devices, spec.base),
        "activations": activations,
        "checkpoints": max(checkpoints, 0),
    }
    needed, free = sum(needs.values()), free_space(cache_folder())
    if needed <= free:
        return
    parts = ", ".join(f"{name} {size(count)}" for name, count in needs.items() if count)
    smaller = " lower --batch-size," if activations else ""
    raise InputError(
        f"With offloading this run needs {size(needed)} of disk ({parts}), and {cache_folder()} has {size(free)} free. "
        f"Free some disk space,{smaller} set HOMESPUN_CACHE to a folder on another disk, or pass --force."
    )
