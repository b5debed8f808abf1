"""A run on a fixed set of devices, as one machine's supervisor sees it. The training is done in worker.py.

For machines that come and go, see joining.py.
"""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TypedDict

from homespun.backends.device_choice import usable_device
from homespun.cluster.code import Code
from homespun.cluster.host_supervisor import HostSupervisor
from homespun.cluster.supervisor import Supervisor
from homespun.cluster.topology import Topology
from homespun.errors import InputError
from homespun.planning.budget import local_devices
from homespun.planning.planner import RunPlan, World
from homespun.rewards.entries import is_python_function
from homespun.runs.folder import RUNS
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import PLACEMENT_SETTINGS, Settings
from homespun.storage.files import fingerprint
from homespun.training.announce import announce_job
from homespun.training.events import StepEvent
from homespun.training.joined_run import JoinedRun
from homespun.training.preflight import load_and_plan
from homespun.training.run import Run
from homespun.training.signals import deferred_signals

log = logging.getLogger(__name__)

# The settings in which the machines of a run may differ.
PER_MACHINE = ("name", "force", "profile", "track", "wandb_project", "trust_remote_code", *PLACEMENT_SETTINGS)


class WorkerPayload(TypedDict):
    settings: dict[str, Any]  # as given
    joined: str | None  # the run's folder, if its job came from another machine
    writes: bool  # whether this machine writes the run folder. Of machines that share a disk, one does
    shard: bool
    disabled: list[tuple[str, ...]]  # for each of this machine's devices, the fast paths that failed their self-test


def train_on_cluster(settings: Settings, topology: Topology, code: Code | None) -> Generator[StepEvent]:
    """Every host has been given the same command and data. A `code` protects what passes between them."""
    refuse_python_rewards(settings)
    devices = local_devices(settings, topology)
    with (
        HostSupervisor(topology, devices, settings.peer_timeout, settings.restarts, code) as supervisor,
        Run(settings) as run,
        _disk_marker(supervisor.nonce),
    ):
        for device in devices:
            usable_device(device.name, run.spec.model_spec, settings.train_vision)

        # First the machines compare their commands and inputs, before any of them tokenizes or writes.
        hosts = supervisor.agree("met", _must_match(run, run.spec.config))
        transport = supervisor.transport(hosts)
        world = World(size=sum(len(host.devices) for host in hosts), uses_ring=transport == "ring")
        writes = _first_on_this_disk([host.nonce for host in hosts]) == topology.index

        # Then the writer on each disk creates or resumes the run, and the others there follow it.
        if writes:
            run.claim()
            job, run_plan = load_and_plan(run, devices, world)
            if not run.resuming:
                run.create(job)
        supervisor.agree("opened", {})
        if not writes:
            run.resume()
            job, run_plan = load_and_plan(run, devices, world)

        # Last they compare what they built. If the model does not fit one device, all of them shard it.
        built = {
            "the tokenizer": fingerprint(job.tokenizer.key, job.tokenizer.chat_key),
            "the model": fingerprint(job.hf_config, job.base.key if job.base else None),
            "the place in the data": fingerprint(asdict(job.lineage) | {"name": ""} if job.lineage else None),
        }
        must_match = _must_match(run, job.config) | built
        hosts = supervisor.agree("prepared", must_match, needs_sharding=bool(run_plan.world.sharded))
        shard = any(host.needs_sharding for host in hosts)

        announce_job(job)
        log.info("Cluster: %d processes on %s%s.", world.size, transport, ", with the layers sharded" if shard else "")
        yield from run_workers(supervisor, settings, run, run_plan, writes, shard)


def run_workers(
    supervisor: Supervisor,
    settings: Settings,
    run: Run | JoinedRun,
    run_plan: RunPlan,
    writes: bool = True,
    shard: bool = False,
) -> Generator[StepEvent]:
    """Train until the run ends or a signal stops it, with a worker for each of this machine's devices."""
    payload = WorkerPayload(
        # The folder is this run's by now, so a worker must not take `overwrite` for an order.
        settings=settings.replace(overwrite=False).given,
        joined=str(run.folder.path) if isinstance(run, JoinedRun) else None,
        writes=writes,
        shard=shard,
        disabled=[plan.device.disabled for plan in run_plan.devices],
    )
    with deferred_signals(run.folder) as supervisor.signal:
        for event in supervisor.results("homespun.training.worker", dict(payload)):
            yield StepEvent(*event)


def refuse_python_rewards(settings: Settings) -> None:
    if any(map(is_python_function, settings.reward)):
        raise InputError(
            "Each device trains in a process of its own, which cannot call a function of this one. "
            'Put the function in a file, and pass reward="FILE.py:NAME".'
        )


def _must_match(run: Run, config: RunConfig) -> dict[str, Any]:
    """What must be the same on every machine. Inputs may lie in different folders, so their contents are compared."""
    excluded = {*PER_MACHINE, *run.digests}
    if run.spec.base or run.spec.parent:
        excluded.add("model")  # its weights are compared once the job is loaded
    values = config.model_dump(exclude=excluded)
    for key, digest in run.digests.items():
        values[f"the content of {key}"] = digest[:12]
    return values


@contextmanager
def _disk_marker(nonce: str) -> Iterator[None]:
    """A file by which machines that share a disk recognize that they do."""
    path = RUNS / f".rendezvous-{nonce}"
    RUNS.mkdir(exist_ok=True)
    path.touch()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _first_on_this_disk(nonces: Sequence[str]) -> int:
    """The index of the first host whose marker is visible from here."""
    visible = {path.name for path in RUNS.glob(".rendezvous-*")}
    return next(index for index, nonce in enumerate(nonces) if f".rendezvous-{nonce}" in visible)
