"""The last stage before the first step: loading the weights onto a device, and putting a Trainer together."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

from homespun.backends.engine import Engine
from homespun.backends.roofline import measured_roofline
from homespun.cluster.diloco import diloco_alone
from homespun.cluster.parallel import Parallel, SingleDevice
from homespun.diagnosis.machines import device_findings
from homespun.errors import Stopped
from homespun.planning.claims import claiming_memory
from homespun.planning.planner import DevicePlan
from homespun.planning.speed import step_costs, useful_flops
from homespun.runs.checkpoints import FILES, Checkpoint
from homespun.runs.datasets import write_datasets
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.recorder import Recorder
from homespun.runs.state import TrainState
from homespun.settings.run_config import RunConfig
from homespun.storage.safetensors_io import Array
from homespun.teaching.loaded import LoadedTeacher
from homespun.teaching.placement import Placement
from homespun.teaching.stored import StoredTeacher
from homespun.training.announce import announce_plan, announce_start
from homespun.training.clock import RunClock, default_eval_every, eval_every_for_epochs, validation_steps
from homespun.training.engine_loader import EngineLoader
from homespun.training.job import Job
from homespun.training.monitor import Monitor
from homespun.training.parent_tensors import parent_tensors
from homespun.training.teacher import ALONE, Neighbours, load_teacher, store_teacher
from homespun.training.trainer import Trainer
from homespun.units import round_up

log = logging.getLogger(__name__)

MAX_VAL_SHARE_OF_EPOCH = 0.25  # more validation data than this is too slow to score after each epoch

MakeParallel = Callable[[Engine, Mapping[str, Array]], Parallel]  # from the loaded engine and a checkpoint's tensors


@contextmanager
def open_trainer(
    job: Job,
    plan: DevicePlan,
    folder: RunFolder | None = None,
    checkpoint: Checkpoint | None = None,
    received_signal: Callable[[], int] = lambda: 0,
    make_parallel: MakeParallel | None = None,
    note_progress: Callable[[], None] = lambda: None,
    neighbours: Neighbours = ALONE,
    labels: Sequence[str] = (),
) -> Iterator[Trainer]:
    """Without a `folder`, nothing is written. `note_progress` is called between tensors, micro-batches and layers.

    `make_parallel` and `labels`, which name the processes, are for a cluster.
    """

    def check_in() -> None:
        """A process that trains alone need not finish its step in order to stop."""
        note_progress()
        if plan.workload.processes == 1 and received_signal():
            raise Stopped(received_signal())

    def check_in_for_teacher() -> None:
        """No step has begun, so any process may stop."""
        note_progress()
        if received_signal():
            raise Stopped(received_signal())

    state = checkpoint.state if checkpoint else new_state(job)
    state.placement = plan.placement
    announce_plan(job.config, plan, job.base)
    if folder:
        announce_start(folder, checkpoint)
        write_datasets(folder, job.data_kind, job.train, job.val)

    with claiming_memory(RUNS / job.config.name, plan):
        teacher: LoadedTeacher | StoredTeacher | None = None
        placement = None
        if job.teacher and job.config.on_policy:
            placement = Placement.beside_student(job.teacher, plan).tested()
            plan = replace(plan, device=placement.device)  # a fast path is turned off for the whole process
        elif job.teacher:
            teacher = store_teacher(job, job.teacher, plan, state.step, neighbours, check_in_for_teacher)

        loader = EngineLoader(job, plan, check_in)
        loader.pack(plan.execution)  # like tokenizing, this serves many runs, and is not on the run's clock

        # The monitor ends first, so that it never writes to a closed recorder.
        with ExitStack() as stack, Monitor(lambda event: None, plan.device.serial, warn=folder is not None) as monitor:
            started = monitor.clock() - state.seconds  # loading and compiling count towards `minutes`
            facts = _facts_for_the_doctor(plan)  # this times the device, which must need no memory beside the model

            if placement:  # it comes first, so that the student's limits on memory are those that hold
                teacher = load_teacher(job, placement)
            saved = _saved_tensors(job, checkpoint)
            guard = loader.load(saved)
            engine = guard.engine
            stack.callback(engine.close_files)
            if engine.execution.offload != plan.execution.offload:  # memory ran out while loading
                plan = plan.with_execution(engine.execution)
            parallel = make_parallel(engine, saved) if make_parallel else _alone(job, plan, engine, saved)

            config = _with_intervals(job, plan, parallel, state)
            clock = RunClock(config, job.workload.steps, monitor.clock, started, validation_steps(plan, job.val))
            config_as_run = _with_choices(config, plan)

            recorder = None
            if folder:
                recorder = stack.enter_context(closing(Recorder(folder, state, config_as_run)))
                monitor.write = recorder.write_health
            facts["planned_bytes"] = plan.summary.peak_bytes  # only now is the plan final
            facts["labels"] = list(labels) or [f"{plan.device.name} ({plan.device.label})"]
            monitor.step = state.step
            monitor.note("start", settings=config_as_run.model_dump(), seconds=clock.elapsed() - state.seconds, **facts)
            trainer = Trainer(job, parallel, state, clock, guard, monitor, recorder, received_signal, check_in)
            trainer.policy.teacher = teacher
            yield trainer


def _alone(job: Job, plan: DevicePlan, engine: Engine, saved: Mapping[str, Array]) -> Parallel:
    if plan.workload.local_steps:
        return diloco_alone(engine, job.config.sync_every, saved)
    return SingleDevice(engine)


def _saved_tensors(job: Job, checkpoint: Checkpoint | None) -> Mapping[str, Array]:
    if checkpoint:
        return checkpoint.tensors(*FILES)
    if job.parent:
        return parent_tensors(job.parent.checkpoint, with_optimizer_state=job.earlier_updates > 0)
    return {}


def new_state(job: Job) -> TrainState:
    """Weights that are trained already are validated before the first step, to show what the run changed."""
    step = job.config.start_step
    validates_first = (job.base or job.parent) and step == 0 and job.config.eval_every != 0
    state = TrainState(step=step, validated=-1 if validates_first else step)
    if job.parent:
        state.loss_scale = job.parent.checkpoint.state.loss_scale
    return state


def _with_intervals(job: Job, plan: DevicePlan, parallel: Parallel, state: TrainState) -> RunConfig:
    """The config with the steps between validations and saves settled, alike in every process."""
    config = job.config
    eval_every = config.eval_every
    if eval_every is None:
        defaults = parallel.all_gather(_default_eval_every(job, plan))
        if state.eval_every is None:
            state.eval_every = int(defaults[0, 0])
        eval_every = state.eval_every

    # Between DiLoCo's outer updates there is no one model to validate or save.
    intervals = {"eval_every": round_up(eval_every, parallel.local_steps)}
    if config.save_every:
        intervals["save_every"] = round_up(config.save_every, parallel.local_steps)
    for key, steps in intervals.items():
        if getattr(config, key) not in (None, steps):
            log.info("%s becomes %d, a multiple of sync_every.", key, steps)
    return config.replace(**intervals)


def _default_eval_every(job: Job, plan: DevicePlan) -> int:
    eval_every = default_eval_every(plan, job.val)
    steps = job.workload.steps
    is_cheap = job.val.tokens <= MAX_VAL_SHARE_OF_EPOCH * job.train.tokens
    if steps and job.workload.objective.samples:  # a step's reward is noisy, so the validations are the run's curve
        return min(eval_every, eval_every_for_epochs(steps_per_epoch=1, steps=steps))
    if (job.base or job.parent) and steps and is_cheap:
        return min(eval_every, eval_every_for_epochs(job.train.steps_for_epochs(1, job.config.batch_size), steps))
    return eval_every


def _with_choices(config: RunConfig, plan: DevicePlan) -> RunConfig:
    """For config.yaml. In a cluster each device chooses for itself, so its choices are no setting of the run."""
    if plan.workload.processes > 1:
        return config
    return config.replace(
        device=plan.device.name,
        precision=plan.execution.precision,
        micro_batch=plan.execution.micro_batch,
        recompute=plan.execution.recompute,
        compile="on" if plan.execution.compile else "off",
    )


def _facts_for_the_doctor(plan: DevicePlan) -> dict[str, Any]:
    """The `start` event of health.jsonl. Its keys are part of the stored format."""
    workload, device, execution = plan.workload, plan.device, plan.execution
    roofline = measured_roofline(device, execution.precision)
    costs = {
        phase: {
            "flops": cost.flops,
            "traffic": cost.traffic,
            "exponentials": cost.exponentials,
            "launching": cost.launching,
        }
        for phase, cost in step_costs(workload, device, execution).items()
    }
    findings = device_findings(device, roofline, execution.precision, workload.processes > 1)
    return {
        "device": device.name,
        "threads": device.threads,
        "processes": workload.processes,
        "sharded": workload.shards > 1,
        "steps": workload.steps,
        "step_tokens": workload.whole_step_tokens,
        "ceiling": {"flops": roofline.flops, "bandwidth": roofline.bandwidth, "exponentials": roofline.exponentials},
        "useful_flops": useful_flops(workload),
        "costs": costs,
        "findings": [asdict(finding) for finding in findings],
    }
