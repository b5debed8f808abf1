"""One process's part in a run: an engine, a team and the loop."""

import logging
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from homespun.backends.ceiling import measured_ceiling
from homespun.backends.engine import Engine, Tactics, open_engine
from homespun.cluster.teams import Team
from homespun.data.template import PLAIN
from homespun.diagnosis.machines import device_findings
from homespun.machine.devices import Device
from homespun.machine.process import release_heap
from homespun.machine.table import rated_ceiling
from homespun.planning.memory import goes_by_blocks
from homespun.planning.plans import Plan, make_plan
from homespun.planning.speed import step_costs, useful_flops
from homespun.planning.tactics import choose_tactics, peak_bytes
from homespun.runs.checkpoints import FILES, Checkpoint, Progress
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import Record
from homespun.runs.recorder import Recorder
from homespun.settings.schema import PLACEMENT, Settings
from homespun.tensors import Array
from homespun.training.gradients import Gradients
from homespun.training.guard import Guard
from homespun.training.job import Job
from homespun.training.loop import Loop
from homespun.training.monitor import Monitor
from homespun.training.pace import Pace, default_eval_every, validation_steps
from homespun.units import number, round_up, size

log = logging.getLogger(__name__)


class Tick(NamedTuple):
    """A record, with what a progress display needs beside it."""

    record: Record
    steps: int | None
    seconds_left: float


@dataclass
class Process:
    job: Job
    device: Device
    folder: RunFolder
    checkpoint: Checkpoint | None
    writes: bool = True  # of the processes that share a folder, one does

    def __post_init__(self) -> None:
        start = self.job.settings.start_step
        self.progress = self.checkpoint.progress if self.checkpoint else Progress(step=start, validated=start)
        self.tactics = self._tactics()
        self.plan: Plan = make_plan(
            self.job.work, self.device, self.tactics, rated_ceiling(self.device, self.tactics.precision)
        )

    def ticks(
        self, signal: Callable[[], int], team_for: Callable[[Engine, Mapping[str, Array]], Team]
    ) -> Generator[Tick]:
        """`team_for` gets the loaded engine and the checkpoint's tensors."""
        job, progress = self.job, self.progress
        self._announce()
        pace = Pace(job.settings, job.work.steps, progress, validation_steps(self.plan, job.val.tokens))
        facts = self._facts()  # before the model is loaded, so that timing the device needs no room beside it
        engine = open_engine(
            self.device, job.work.network, self.tactics, job.work.optimizer, sharded=job.work.shards > 1
        )
        guard = Guard(job, self.device, engine)
        saved = self.checkpoint.tensors(*FILES) if self.checkpoint else {}
        engine.load(job.tensors(saved))
        release_heap()
        team = team_for(engine, saved)
        pace.settings = self._paced(team)
        recorder = Recorder(self.folder if self.writes else None, progress, as_run := self._as_run(pace.settings))
        with closing(recorder), Monitor(recorder.write_health, self.device.serial, warn=self.writes) as monitor:
            monitor.step = progress.step
            monitor.note("start", settings=as_run.model_dump(), seconds=pace.elapsed() - progress.seconds, **facts)
            for record in Loop(Gradients(job, team, progress, guard, monitor, signal), pace, recorder).records():
                yield Tick(record, job.work.steps, pace.seconds_left(progress.step) if pace.recent else 0.0)

    def _facts(self) -> dict[str, Any]:
        """What the doctor needs to know of the device and the work."""
        work, device, precision = self.job.work, self.device, self.tactics.precision
        ceiling = measured_ceiling(device, precision)
        return {
            "device": device.name,
            "threads": device.threads,
            "processes": work.processes,
            "sharded": work.shards > 1,
            "steps": work.steps,
            "step_tokens": work.step_tokens,
            "ceiling": ceiling._asdict(),
            "useful_flops": useful_flops(work),
            "costs": {phase: cost._asdict() for phase, cost in step_costs(work, device, self.tactics).items()},
            "findings": [vars(finding) for finding in device_findings(device, ceiling, precision, work.processes > 1)],
        }

    def _tactics(self) -> Tactics:
        """With the same placement as before, the same choices: other ones would round differently."""
        job, placement = self.job, self.progress.placement
        asked = {key: getattr(job.settings, key) for key in PLACEMENT} | {"on": self.device.name}
        if {key: Settings.model_fields[key].default for key in PLACEMENT} | placement.get("asked", {}) == asked:
            tactics = Tactics(**placement["tactics"])
            if job.settings.force or peak_bytes(job.work, self.device, tactics) <= self.device.budget:
                return tactics
        placement["asked"] = asked
        return choose_tactics(job.work, self.device, job.settings)

    def _paced(self, team: Team) -> Settings:
        settings = self.job.settings
        every = settings.eval_every
        if every is None:
            [usual] = team.decide(default_eval_every(self.plan, self.job.val.tokens))
            every = self.progress.placement.setdefault("eval_every", int(usual))
        # Between outer updates there is no one model to validate or save.
        period = 1 if team.alone else settings.sync_every
        paced = settings.but(
            eval_every=round_up(every, period), save_every=settings.save_every and round_up(settings.save_every, period)
        )
        for key in ("eval_every", "save_every"):
            if getattr(settings, key) not in (None, getattr(paced, key)):
                log.info("%s becomes %d, a multiple of sync_every.", key, getattr(paced, key))
        return paced

    def _as_run(self, settings: Settings) -> Settings:
        """For config.yaml. In a cluster each device chooses for itself, so the choices are not one setting."""
        if self.job.work.processes > 1:
            return settings
        chosen = {key: getattr(self.tactics, key) for key in ("precision", "micro_batch", "recompute")}
        return settings.but(device=self.device.name, compile="on" if self.tactics.compile else "off", **chosen)

    def _announce(self) -> None:
        plan = self.plan
        again = f", {plan.recompute} layers recomputed" if plan.recompute else ""
        how = f"{plan.precision}, micro-batch {plan.micro_batch}{again}{', compiled' if plan.compile else ''}"
        settings, by_blocks = self.job.settings, goes_by_blocks(self.job.work, self.device, self.tactics)
        how += f", attention in blocks of {plan.attention_block}" if by_blocks else ""
        if settings.attention_block != Tactics.attention_block and not by_blocks:
            log.info("attention_block is not used: a fused kernel computes this attention.")
        if settings.compile == "on" and not plan.compile:
            log.info("compile is not used: other libraries' models, and attention patterns on MLX, run uncompiled.")
        log.info(
            f"Device: {plan.device} ({plan.hardware}), {how}. "
            f"About {size(plan.peak_bytes)} of {size(plan.budget_bytes)}."
        )
        if self.writes:
            log.info(
                f"Resuming from step {self.progress.step} of %s" if self.checkpoint else "Starting %s", self.folder.path
            )


def announce(job: Job) -> None:
    settings, work = job.settings, job.work
    log.info(
        f"Data: {job.train.tally}. {number(job.train.tokens)} tokens, and {number(job.val.tokens)} to validate on."
    )
    if settings.val_data:
        log.info("Validation data: %s.", job.val.tally)
    if job.chat:
        kind = "your" if settings.chat_template else "the model's"
        kind = "a plain" if PLAIN in str(job.vocabulary.template) else kind
        log.info("Chats use %s template, and answers end with %s.", kind, job.vocabulary.config["eos_token"])
    length = f"{settings.minutes:g} minutes" if settings.minutes else f"{work.steps:,} steps"
    trained = f", {settings.method} with {number(work.trained)} trained" if work.network.lora else ""
    batch = f"{settings.batch_size} chats" if job.chat else f"{settings.batch_size} x {settings.seq_len} tokens"
    log.info(f"Model: {number(work.network.parameters)} parameters{trained}.")
    shape, kind = work.network.shape, job.config["model_type"]
    if shape.foreign:
        log.info(
            "Path: the %s definition from transformers on PyTorch, or from mlx-lm on MLX; length buckets; no dropout.",
            kind,
        )
    else:
        tower = (
            f", and transformers' vision tower, {'trained' if work.network.tower_learns else 'frozen'}"
            if shape.tower
            else ""
        )
        log.info("Path: Homespun's own %s decoder%s.", kind, tower)
    log.info(f"Run: {length} of {batch}, {settings.optimizer} at {settings.lr:g}.")
