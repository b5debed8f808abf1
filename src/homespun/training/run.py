"""Starting, resuming and finishing a run."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from homespun.backends.engine import Tactics, open_engine
from homespun.charts import draw_runs
from homespun.data.template import PLAIN
from homespun.errors import HomespunError, InputError, Stopped
from homespun.files import clear_partial, is_vacant
from homespun.machine.devices import Device
from homespun.machine.process import release_heap
from homespun.machine.table import rated_ceiling
from homespun.planning.plans import Plan, make_plan
from homespun.planning.tactics import choose_tactics, peak_bytes
from homespun.runs.checkpoints import OPTIMIZER, WEIGHTS, Checkpoint, Progress
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.metrics import MetricsLog, Record, read_metrics
from homespun.runs.models import open_base
from homespun.settings.schema import PLACEMENT, Settings
from homespun.training.guard import Guard
from homespun.training.job import Job, contents, prepare, resolve
from homespun.training.loop import Loop
from homespun.training.pace import Pace, default_eval_every, validation_steps
from homespun.training.preflight import budgeted_device, require_room
from homespun.training.resume import continued
from homespun.training.signals import deferred_signals
from homespun.units import number, size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    name: str
    path: Path
    steps: int
    tokens: int
    seconds: float
    loss: float
    val_loss: float
    bits_per_byte: float


class Tick(NamedTuple):
    """A record, with what a progress display needs beside it."""

    record: Record
    steps: int | None
    seconds_left: float


def run_training(given: Settings) -> Iterator[Tick]:
    """Train the run that these settings describe to its end, from wherever it is."""
    device = budgeted_device(given)
    recipe = resolve(given, demo=not given.data)
    settings = recipe.settings
    digests = contents(settings)
    folder = RunFolder(RUNS / settings.name)
    if recipe.base and recipe.base.path.resolve() == folder.path.resolve():
        raise InputError(f"{folder.path} is the model to start from, so it cannot be this run too. Use another --name.")
    if not (folder.exists() or is_vacant(folder.path) or settings.overwrite):
        raise InputError(f"{folder.path} exists and is not a run. Use another --name, or --overwrite to move it aside.")
    with ExitStack() as held:
        if folder.exists():
            held.enter_context(folder.locked())
        # A run that never took a step has nothing to protect.
        resuming = (
            folder.exists()
            and not settings.overwrite
            and (any(read_metrics(folder.metrics)) or bool(folder.checkpoints.paths()))
        )
        checkpoint = None
        if resuming:
            identity = folder.identity()
            settings = continued(folder, identity, given, settings, digests)
            recipe = replace(recipe, settings=settings, base=open_base(identity) if identity.lora else recipe.base)
            checkpoint = folder.checkpoints.last(WEIGHTS, OPTIMIZER)
        progress = checkpoint.progress if checkpoint else Progress()
        if progress.finished and progress.validated == progress.step:
            log.info("%s is already finished. Pass --overwrite to start it over.", folder.path)
            if not folder.picture.exists():
                draw_runs([folder], folder.picture)
            return

        job = prepare(recipe, folder if resuming else None, weights=False)
        tactics = _tactics(job, device, progress)
        plan = make_plan(job.work, device, tactics, rated_ceiling(device, tactics.precision))
        require_room(recipe, job.work, device, plan, folder.checkpoints.folder if resuming else None)
        if not resuming:
            # Only now, with a run that fits, are the weights fetched. They can show that a template is unusable.
            if job.base and job.base.own and job.chat and job.work.network.lora:
                job = prepare(recipe)
            identity = job.identity(given, digests)
            held.close()  # Windows cannot move a folder in which a lock is open
            if not is_vacant(folder.path):
                log.info("The old run is now %s", folder.set_aside())
            folder.create(identity, job.vocabulary)
            held.enter_context(folder.locked())
        _announce(job, plan, folder, progress)
        try:
            yield from _train(job, device, tactics, plan, folder, checkpoint, progress)
        except Stopped:
            saved = next(iter(folder.checkpoints.paths()), 0)
            log.info("Stopped. The same command continues %s from step %d.", folder.path, saved)
            raise
        except OSError as error:
            raise HomespunError(
                f"Cannot go on with {folder.path}: {error}. Mend that, and the same command resumes."
            ) from error
        gc.collect()  # the model makes way for the plotting library
        release_heap()
        draw_runs([folder], folder.picture)


def _train(
    job: Job,
    device: Device,
    tactics: Tactics,
    plan: Plan,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    progress: Progress,
) -> Iterator[Tick]:
    settings, network = job.settings, job.work.network
    if settings.eval_every is None:
        every = progress.placement.setdefault("eval_every", default_eval_every(plan, job.val.tokens))
        settings = settings.but(eval_every=every)
    clear_partial(folder.path)
    folder.checkpoints.rewind(progress.step)
    chosen = {"precision": tactics.precision, "micro_batch": tactics.micro_batch, "recompute": tactics.recompute}
    folder.write_config(settings.but(device=device.name, compile="on" if tactics.compile else "off", **chosen))
    with (
        deferred_signals() as check_signals,
        closing(MetricsLog(folder.metrics, progress.step, progress.validated)) as metrics,
    ):
        pace = Pace(settings, job.work.steps, progress, validation_steps(plan, job.val.tokens))
        engine = open_engine(device, network, tactics, job.work.optimizer)
        guard = Guard(job, device, engine)
        saved = checkpoint.tensors(WEIGHTS, OPTIMIZER) if checkpoint else {}
        engine.load(job.tensors(saved))
        release_heap()
        for record in Loop(job, engine, progress, pace, metrics, folder.checkpoints, guard, check_signals).records():
            yield Tick(record, job.work.steps, pace.seconds_left(progress.step) if pace.recent else 0.0)


def _tactics(job: Job, device: Device, progress: Progress) -> Tactics:
    """With the same placement as before, the same choices: other ones would round differently."""
    asked = {key: getattr(job.settings, key) for key in PLACEMENT} | {"device": device.name}
    if progress.placement.get("asked") == asked:
        tactics = Tactics(**progress.placement["tactics"])
        if job.settings.force or peak_bytes(job.work, device, tactics) <= device.budget:
            return tactics
    progress.placement["asked"] = asked
    return choose_tactics(job.work, device, job.settings)


def _announce(job: Job, plan: Plan, folder: RunFolder, progress: Progress) -> None:
    settings = job.settings
    log.info(
        "Data: %s. %s tokens to train on, %s to validate on.",
        job.train.tally,
        number(job.train.tokens),
        number(job.val.tokens),
    )
    if settings.val_data:
        log.info("Validation data: %s.", job.val.tally)
    if job.chat:
        kind = (
            "a plain"
            if PLAIN in str(job.vocabulary.template)
            else "the given"
            if settings.chat_template
            else "the model's"
        )
        log.info("Chats use %s template, and answers end with %s.", kind, job.vocabulary.config["eos_token"])
    length = f"{settings.minutes:g} minutes" if settings.minutes else f"{job.work.steps:,} steps"
    trained = f", {settings.method} with {number(plan.trained_parameters)} trained" if job.work.network.lora else ""
    batch = f"{settings.batch_size} chats" if job.chat else f"{settings.batch_size} x {settings.seq_len} tokens"
    log.info(
        f"Model: {number(plan.parameters)} parameters{trained}. "
        f"{length} of {batch}, {settings.optimizer} at {settings.lr:g}."
    )
    log.info(
        f"Device: {plan.device} ({plan.hardware}), {plan.precision}, micro-batch {plan.micro_batch}"
        + (f", {plan.recompute} layers recomputed" if plan.recompute else "")
        + (", compiled" if plan.compile else "")
        + f". About {size(plan.peak_bytes)} of {size(plan.budget_bytes)}."
    )
    log.info("%s %s", f"Resuming from step {progress.step} of" if progress.step else "Starting", folder.path)


def summary(folder: RunFolder) -> Trained:
    checkpoint = folder.checkpoints.last()
    assert checkpoint
    latest: Record = {}
    for record in read_metrics(folder.metrics):
        latest |= record
    progress = checkpoint.progress
    losses = (latest.get(key, float("nan")) for key in ("loss", "val_loss", "val_bits_per_byte"))
    return Trained(folder.path.name, folder.path, progress.step, progress.tokens, progress.seconds, *losses)
