"""A run from its command to its end. `_train_on_one_device` shows its stages."""

import gc
import logging
import math
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from homespun.charts import draw_runs
from homespun.cluster.addresses import parse_address
from homespun.cluster.code import CODE_VARIABLE, Code
from homespun.cluster.connection import Disconnected, Unreachable
from homespun.cluster.topology import find_topology, require_mlx_here
from homespun.errors import HomespunError, InputError, Stopped
from homespun.hardware.memory import release_heap
from homespun.planning.budget import single_device
from homespun.planning.claims import starting_run
from homespun.planning.planner import World
from homespun.results import readable
from homespun.runs.checkpoints import FILES, OUTER
from homespun.runs.folder import REFERENCE, RUNS, RunFolder
from homespun.runs.measures import scores_of
from homespun.runs.metrics import Record, read_metrics
from homespun.settings.schema import Settings
from homespun.training.announce import announce_finished, announce_job
from homespun.training.events import StepEvent
from homespun.training.lr_finder import require_a_loss_to_sweep, sweep_rates
from homespun.training.monitor import keep_awake
from homespun.training.outcome import warn_if_worse, watched
from homespun.training.preflight import load_and_plan
from homespun.training.recovery import train_with_recovery
from homespun.training.resolve import run_name
from homespun.training.run import Run
from homespun.training.signals import deferred_signals
from homespun.training.trackers import tracked

log = logging.getLogger(__name__)

WITHOUT_OVERWRITE = " Leave --overwrite out of that command, or the run starts over."

Training = Generator[StepEvent, None, RunFolder]  # it returns the folder of the finished run


@readable
@dataclass(frozen=True)
class Trained:
    """What `homespun.train` returns. It stands for its folder wherever a run or a path is named."""

    name: str
    path: Path
    steps: int
    tokens: int
    seconds: float
    loss: float
    val_loss: float
    # Only next-token prediction has these two.
    bits_per_byte: float | None
    token_accuracy: float | None = None  # the share of the validation tokens that were the model's first choice
    # Those of the model that a fine-tune started from.
    val_loss_before: float | None = None
    token_accuracy_before: float | None = None
    # The checkpoint with the lowest validation loss.
    best_step: int | None = None
    best_val_loss: float | None = None
    objective: str = "sft"
    # The last validation and the one before training, in the objective's own terms, such as "reward" or "margin".
    val_scores: dict[str, float] = field(default_factory=dict)
    val_scores_before: dict[str, float] = field(default_factory=dict)
    val_examples: int | None = None  # the held-out rows that they are of. With 0, they are of the training data

    def __fspath__(self) -> str:
        return str(self.path)


def run_training(settings: Settings, show_join_line: Callable[[str], None]) -> Training:
    """Train the run that these settings describe to its end, from wherever it is."""
    topology = find_topology(settings)
    folder = RunFolder(RUNS / run_name(settings))
    code = Code.from_environment() if settings.machines or len(topology.hosts) > 1 else None
    # The supervisors and the network's modules are imported only for a cluster, since they would slow every start.
    if settings.machines:
        from homespun.training.joining import train_as_first_machine

        events = train_as_first_machine(settings, topology, code, show_join_line)
    elif topology.alone:
        events = _train_on_one_device(settings, topology.devices[0])
    else:
        from homespun.training.cluster_launch import train_on_cluster

        events = train_on_cluster(settings, topology, code)
    trackers = settings.track if topology.index == 0 else []  # every machine has the same metrics

    # Once a run that was started over has work of its own, repeating --overwrite would throw that work away.
    must_drop_overwrite = False
    try:
        with _code_hidden(code), starting_run(folder.path, len(topology.devices)), keep_awake(), closing(events):
            for event in tracked(watched(events, folder), trackers, folder, settings):
                must_drop_overwrite = settings.overwrite
                yield event
    except Stopped:
        log.info(_stopped_message(folder, settings.overwrite, must_drop_overwrite))
        raise
    except OSError as error:
        message = f"Training {folder.path} stopped on a system error: {error}."
        message += " Once that is fixed, the same command resumes."
        raise HomespunError(message + (WITHOUT_OVERWRITE if must_drop_overwrite else "")) from error
    except HomespunError as error:
        if must_drop_overwrite and "same command" in str(error):
            error.args = (f"{error}{WITHOUT_OVERWRITE}",)
        raise

    _report_outcome(folder)
    return folder


def join_training(settings: Settings, address: str, typed_code: str | None) -> Training:
    """Take part in another machine's run until it ends. `settings` are only those of this machine."""
    from homespun.training.job_service import OfferedJob
    from homespun.training.joining import train_as_joiner

    if typed_code and ":" in typed_code:  # an error about the address would quote the code
        raise InputError("join takes the address first, and then the code.")
    code = Code.from_environment() if typed_code is None else Code.parse(typed_code)
    if code is None:
        raise InputError(f"join needs the code that the first machine printed after its address, or {CODE_VARIABLE}.")
    require_mlx_here()
    topology = find_topology(settings)
    offered = OfferedJob(parse_address(address, "join"), code)
    try:
        with _code_hidden(code), keep_awake():
            # A printed code shows that the first machine has been listening. Scripts may start in any order.
            offered.reach(wait=typed_code is None)
            folder = yield from train_as_joiner(settings, topology, offered)
    except Stopped:
        log.info("Stopped. To join again, run the line that the first machine printed last.")
        raise
    except (Disconnected, Unreachable) as error:
        raise HomespunError(f"{error} The same command joins again, and keeps what has been received.") from error
    except OSError as error:
        message = f"This machine has left the run on a system error: {error}. Once that is fixed, it can join again."
        raise HomespunError(message) from error

    _report_outcome(folder)
    return folder


@contextmanager
def _code_hidden(code: Code | None) -> Iterator[None]:
    """Trackers, reward functions and child processes have no use for the code, and might record their environment."""
    text = os.environ.pop(CODE_VARIABLE, None) if code else None
    try:
        yield
    finally:
        if text is not None:
            os.environ[CODE_VARIABLE] = text


def _report_outcome(folder: RunFolder) -> None:
    result = summary(folder)
    warn_if_worse(folder, result.val_loss, result.val_loss_before)
    gc.collect()  # free the model before the plotting library is imported
    release_heap()
    draw_runs([folder], folder.loss_plot)


def _stopped_message(folder: RunFolder, overwrite: bool, must_drop_overwrite: bool) -> str:
    step = max(folder.checkpoints.paths(), default=0)
    if not (step or (folder.path / REFERENCE).exists()) or (overwrite and not must_drop_overwrite):
        return "Stopped before anything was saved. The same command starts again."
    command = "The same command without --overwrite" if overwrite else "The same command"
    if not step:
        return f"Stopped. {command} starts again, and keeps what was computed of the reference."
    return f"Stopped. {command} continues {folder.path} from step {step}."


def _train_on_one_device(settings: Settings, device_name: str) -> Generator[StepEvent]:
    with Run(settings) as run:  # resolves the settings
        if settings.lr_sweep:
            require_a_loss_to_sweep(run.spec.config)
        run.claim()
        device = single_device(device_name, run.spec.model_spec, settings)
        checkpoint = run.folder.checkpoints.last(*FILES) if run.resuming else None
        if checkpoint and checkpoint.state.complete:
            run.folder.checkpoints.rewind(checkpoint.state.step)
            announce_finished(run.folder)
            return

        # A run that has taken outer updates keeps to them, so that its momentum is right if the others return.
        world = World(was_cluster=checkpoint is not None and OUTER in checkpoint.checksums)
        if settings.shard or (settings.sync_every > 1 and not world.was_cluster):
            log.warning("shard and sync_every concern several devices. On one, every step is an ordinary step.")
        job, run_plan = load_and_plan(run, [device], world, checkpoint.state if checkpoint else None)
        [plan] = run_plan.devices

        if not run.resuming:
            if settings.lr_sweep:
                sweep = sweep_rates(job, plan, RUNS / f"{job.config.name}-lr.png")
                log.info("The sweep suggests a learning rate of %g. Its plot: %s", sweep.lr, sweep.path)
                job = replace(job, config=job.config.replace(lr=sweep.lr))
            job = run.create(job)

        announce_job(job)
        with deferred_signals(run.folder) as signal:
            yield from train_with_recovery(job, plan, run.folder, checkpoint, signal)


def summary(folder: RunFolder) -> Trained:
    checkpoint = folder.checkpoints.last()
    assert checkpoint
    best = folder.checkpoints.best()
    manifest = folder.manifest()
    before: Record = {}
    latest: Record = {}
    after: Record = {}
    for record in read_metrics(folder.metrics):
        latest |= record
        if "val_loss" in record:
            after = record
        if "loss" not in latest:  # no step has been taken
            before = record
    return Trained(
        name=folder.path.name,
        path=folder.path,
        steps=checkpoint.state.step,
        tokens=checkpoint.state.tokens,
        seconds=checkpoint.state.seconds,
        loss=latest.get("loss", math.nan),
        val_loss=latest.get("val_loss", math.nan),
        bits_per_byte=latest.get("val_bits_per_byte"),
        token_accuracy=latest.get("val_accuracy"),
        val_loss_before=before.get("val_loss"),
        token_accuracy_before=before.get("val_accuracy"),
        best_step=best.state.step if best else None,
        best_val_loss=best.val_loss if best else None,
        objective=manifest.objective,
        val_scores=scores_of(after),
        val_scores_before=scores_of(before),
        val_examples=manifest.val_examples,
    )
