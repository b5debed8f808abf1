"""A run that machines join by one line: `train --machines` on the first, and `join` on the others.

The first machine prepares the job, and the others fetch it. From then on they are alike: each has a run folder of its
own and offers the job to newcomers, and its supervisor starts the workers anew whenever a machine comes or goes.
"""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack

from homespun.backends.device_choice import usable_device
from homespun.cluster.addresses import Address, address_hint, listen_address, local_ip_towards
from homespun.cluster.code import CODE_VARIABLE, Code
from homespun.cluster.gateway import Gateway
from homespun.cluster.member_supervisor import MemberSupervisor
from homespun.cluster.topology import Topology, require_mlx_here
from homespun.errors import InputError
from homespun.hardware.devices import Device
from homespun.planning.budget import local_devices
from homespun.planning.claims import starting_run
from homespun.planning.planner import RunPlan, World
from homespun.runs.checkpoints import FILES
from homespun.runs.folder import RUNS, RunFolder
from homespun.settings.schema import Settings
from homespun.training.announce import announce_finished, announce_job
from homespun.training.cluster_launch import refuse_python_rewards, run_workers
from homespun.training.events import StepEvent
from homespun.training.job import Job
from homespun.training.job_service import JobService, OfferedJob
from homespun.training.joined_run import JoinedRun, receive_job
from homespun.training.outcome import watched
from homespun.training.preflight import load_and_plan, require_room_to_join
from homespun.training.run import Run

log = logging.getLogger(__name__)

ShowLine = Callable[[str], None]  # The line holds the code, so it never goes through `logging`.


def train_as_first_machine(
    settings: Settings, topology: Topology, given_code: Code | None, show_line: ShowLine
) -> Generator[StepEvent]:
    assert settings.machines
    _check_settings(settings, topology)
    require_mlx_here()
    address = listen_address(settings.listen)
    code = given_code or Code.new()
    devices = local_devices(settings, topology)
    with Run(settings) as run:
        run.claim()
        checkpoint = run.folder.checkpoints.last(*FILES) if run.resuming else None
        if checkpoint and checkpoint.state.complete:  # so nobody is waited for
            run.folder.checkpoints.rewind(checkpoint.state.step)
            announce_finished(run.folder)
            return
        for device in devices:
            usable_device(device.name, run.spec.model_spec, settings.train_vision)

        with (
            Gateway(address, code) as gateway,
            MemberSupervisor(
                gateway, devices, settings.peer_timeout, settings.restarts, machines=settings.machines
            ) as supervisor,
            JobService(gateway) as service,
        ):
            _invite(gateway, settings, given_code is not None, show_line)  # before tokenizing, which may take long
            job, run_plan = load_and_plan(run, devices, _world(devices, settings.machines))
            if not run.resuming:
                job = run.create(job)
            yield from _train(supervisor, service, settings, run, job, run_plan)


def train_as_joiner(
    settings: Settings, topology: Topology, offered: OfferedJob
) -> Generator[StepEvent, None, RunFolder]:
    """`settings` are only those that each machine has for itself. It returns this machine's copy of the run."""
    with ExitStack() as stack:
        with starting_run(RUNS / "homespun join", len(topology.devices)):  # its folder is not known yet
            devices = local_devices(settings, topology)
            world = _world(devices, machines=2)
            shared = offered.description()
            config = shared.settings_for(settings)
            log.info("Joining %r at %s.", config.name, offered.address)

            own_address = Address(local_ip_towards(offered.address), 0)
            gateway = stack.enter_context(Gateway(own_address, offered.code))
            supervisor = MemberSupervisor(gateway, devices, config.peer_timeout, config.restarts, first=offered.address)
            stack.enter_context(supervisor)
            service = stack.enter_context(JobService(gateway))

            require_room_to_join(shared, offered.files, settings, devices, world)
            run = stack.enter_context(receive_job(shared, offered.files, settings))
            stack.enter_context(starting_run(run.folder.path, len(devices)))

        for device in devices:
            usable_device(device.name, run.spec.model_spec, config.train_vision)
        job, run_plan = load_and_plan(run, devices, world)
        events = _train(supervisor, service, settings, run, job, run_plan)
        stack.callback(events.close)  # the workers end before their folder is unlocked
        yield from watched(events, run.folder)
    return run.folder


def _train(
    supervisor: MemberSupervisor,
    service: JobService,
    settings: Settings,
    run: Run | JoinedRun,
    job: Job,
    run_plan: RunPlan,
) -> Generator[StepEvent]:
    announce_job(job)
    shared = service.offer(run, job)
    supervisor.prepared(shared.must_match, run.folder.path)
    yield from run_workers(supervisor, settings, run, run_plan)


def _check_settings(settings: Settings, topology: Topology) -> None:
    refuse_python_rewards(settings)
    if len(topology.hosts) > 1:
        raise InputError(
            "machines is for a run that others join, and a launcher has started this one on its own machines. "
            f"Leave out --machines. To protect the launcher's run, set {CODE_VARIABLE}."
        )
    if settings.lr_sweep:
        raise InputError("lr_sweep runs on one device. Run `homespun find-lr` there, and pass its result as --lr.")


def _world(devices: Sequence[Device], machines: int) -> World:
    """Who will join is not known, and any machine may be left alone. So each must hold the whole model."""
    return World(size=len(devices) + max(machines - 1, 1), uses_ring=True, sharded=False)


def _invite(gateway: Gateway, settings: Settings, is_code_given: bool, show_line: ShowLine) -> None:
    """A code from the environment is known to the user, who may have chosen that way to keep it out of a log."""
    if is_code_given:
        log.info("On each other machine, set the same %s, and run:", CODE_VARIABLE)
        show_line(f"homespun join {gateway.address}")
    else:
        log.info("Run this on each other machine. The code in it is a secret:")
        show_line(f"homespun join {gateway.address} {gateway.code.reveal()}")
    if not settings.listen and (hint := address_hint(gateway.address)):
        log.info("%s", hint)
