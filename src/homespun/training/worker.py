"""One device's process in a run on several. Its supervisor has created the run folder and holds its lock."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

from homespun.backends.engine import Engine
from homespun.cluster.checkpoint_sync import sync_checkpoint
from homespun.cluster.data_parallel import DataParallel, Fsdp
from homespun.cluster.diloco import DiLoCo
from homespun.cluster.load_balancing import LoadBalancer
from homespun.cluster.parallel import Parallel
from homespun.cluster.worker_ipc import WorkerChannel, serve
from homespun.hardware.known_devices import rated_roofline
from homespun.planning.planner import World, plan_run
from homespun.runs.folder import RunFolder
from homespun.settings.schema import Settings
from homespun.storage.safetensors_io import Array
from homespun.training.announce import announce_finished
from homespun.training.cluster_forecast import announce_forecast, survey_cluster
from homespun.training.cluster_launch import WorkerPayload
from homespun.training.events import StepEvent
from homespun.training.joined_run import JoinedRun
from homespun.training.preflight import require_memory
from homespun.training.run import Run
from homespun.training.startup import open_trainer
from homespun.training.teacher import Neighbours

log = logging.getLogger("homespun.training.worker")  # __name__ is __main__ here

# What these loggers say about a running cluster is the same in every process, so one on each machine says it.
SAID_BY_ALL = (
    "homespun.cluster",
    "homespun.objectives.kto",
    "homespun.objectives.reference",
    "homespun.objectives.grpo",
    "homespun.training.outcome",
    "homespun.training.startup",
    "homespun.training.trainer",
    "homespun.training.validation",
    "homespun.training.worker",
)


def train_in_worker(channel: WorkerChannel) -> Iterator[StepEvent]:
    assignment = channel.assignment
    payload = cast(WorkerPayload, channel.payload)
    is_first_here = assignment.local_rank == 0
    writes = payload["writes"] and is_first_here
    group = channel.join()

    run = _open_run(payload)
    job = run.load_job()
    checkpoint = sync_checkpoint(group, run.folder, writes)
    if checkpoint and checkpoint.state.complete:
        if is_first_here and (payload["joined"] or job.config.machines):  # it has just been handed on
            log.info("The run is finished, and %s has the result.", run.folder.path)
        elif is_first_here:
            announce_finished(run.folder)
        return

    world = World(group.size, uses_ring=assignment.transport == "ring", sharded=payload["shard"], was_cluster=True)
    resumed = checkpoint.state if checkpoint else None
    device = replace(assignment.device, disabled=payload["disabled"][assignment.local_rank])
    run_plan = plan_run(job.workload, job.config, [device], world, resumed)
    if not job.config.force:  # the machines may be fewer than its supervisor planned for
        require_memory(run.spec, run_plan)
    [plan] = run_plan.devices

    def make_parallel(engine: Engine, saved: Mapping[str, Array]) -> Parallel:
        if not is_first_here:
            for name in SAID_BY_ALL:
                logging.getLogger(name).setLevel(logging.ERROR)
        cluster, link = survey_cluster(group, assignment, neighbours.size, job, run_plan)
        speeds = group.all_gather_json(plan.summary.tokens_per_second)
        balancer = LoadBalancer(assignment.labels, speeds, payload["shard"], job.config.sync_every)
        if is_first_here:
            channel.note_progress()  # the others wait while it plans
            balancer.was_warned = announce_forecast(cluster, run.spec, run_plan, is_first_start=checkpoint is None)
        if payload["shard"]:
            return Fsdp(engine, group, balancer)
        if job.config.sync_every > 1:
            return DiLoCo(engine, group, balancer, job.config.sync_every, saved)
        parallel = DataParallel(engine, group, balancer)
        parallel.divide_optimizer(link, rated_roofline(plan.device, plan.execution.precision).flops)
        return parallel

    folder = run.folder if writes else None
    neighbours = Neighbours(assignment.local_rank, len(payload["disabled"]), group.barrier)
    with open_trainer(
        job,
        plan,
        folder,
        checkpoint,
        lambda: channel.stop,
        make_parallel if group.size > 1 else None,  # the other machines may have left, or be yet to join
        channel.note_progress,
        neighbours,
        assignment.labels,
    ) as trainer:
        yield from trainer.train()
    group.barrier()  # no process leaves while another is still saving


def _open_run(payload: WorkerPayload) -> Run | JoinedRun:
    settings = Settings(**payload["settings"])
    if payload["joined"]:
        return JoinedRun(RunFolder(Path(payload["joined"])), settings)
    run = Run(settings)
    run.resume()
    return run


if __name__ == "__main__":
    serve(train_in_worker)
