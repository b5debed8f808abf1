"""The training loop. There is no other."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from homespun.backends.engine import state_names
from homespun.cluster.teams import Team
from homespun.data.batches import Batch, Example, into_passes, trained_tokens
from homespun.errors import HomespunError, Stopped
from homespun.optim.rules import Rates
from homespun.runs.checkpoints import OPTIMIZER, OUTER, WEIGHTS, Progress
from homespun.runs.metrics import Record
from homespun.runs.models import stop_ids
from homespun.runs.recorder import Recorder
from homespun.sampling import Sampler, Speaker
from homespun.scoring import score_data
from homespun.training.guard import Guard, OutOfRoom
from homespun.training.job import Job
from homespun.training.monitor import Monitor
from homespun.training.pace import Pace

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_SKIPPED = 3  # non-finite steps in a row
GREEDY = Sampler(max_tokens=64, temperature=0)
SCALE_GROWTH = 1000  # steps between tries of a larger loss scale


@dataclass
class Loop:
    job: Job
    team: Team
    progress: Progress
    pace: Pace
    recorder: Recorder
    guard: Guard
    monitor: Monitor
    signal: Callable[[], int]

    def __post_init__(self) -> None:
        self.engine = self.team.engine
        # If any device needs its gradients scaled, all scale alike, as they are summed.
        self.scaled = bool(self.team.gather(self.engine.tactics.precision == "float16").any())
        self.upcoming: Sequence[Example] = ()
        self.skipped = 0
        self.save_due, self.stop = False, 0

    def records(self) -> Iterator[Record]:
        """Train to the end, yielding a record for each step and each validation."""
        progress = self.progress
        try:
            self._attempt(self._rehearse)
            while True:
                best = progress.best_loss
                if self.pace.validation_due(progress):
                    yield self.recorder.write(self._validate())
                if (self.save_due and self.team.in_step()) or progress.finished or progress.best_loss != best:
                    self.save()
                if progress.finished:
                    return
                with self._profiling():
                    record = self._step()
                yield self.recorder.write(record)
                if self.skipped >= MOST_SKIPPED or (self.skipped and progress.finished):
                    raise self._diverged("the loss or its gradient is not finite")
                if self.stop:
                    raise Stopped(self.stop)
        except (Stopped, OutOfRoom) as error:
            if self.team.alone or isinstance(error, Stopped):  # a team saves together or not at all
                self.save()
            raise

    def save(self) -> None:
        if self.skipped or not self.progress.step:  # weights that just gave NaN must not push out a good checkpoint
            return
        started = self.monitor.clock()
        self.team.settle()
        self.progress.seconds = self.pace.elapsed()
        self.progress.placement["tactics"] = asdict(self.engine.tactics)
        network, extra = self.job.work.network, self.team.extra_state()
        files = {WEIGHTS: list(network.trained), OPTIMIZER: state_names(network, self.job.work.optimizer)}
        files |= {OUTER: list(extra)} if extra else {}
        self.recorder.save(
            self.progress,
            files,
            lambda name: extra[name] if name in extra else self.engine.dump(name),
            self.team.lockstep,
        )
        self.pace.saved(seconds := self.monitor.clock() - started)
        self.monitor.note("save", seconds=seconds, last=self.progress.finished)

    def _step(self) -> Record:
        progress, clip, monitor = self.progress, self.job.settings.grad_clip, self.monitor
        started, step = monitor.clock(), progress.step + 1
        with monitor.timing("data"):
            examples = self.upcoming or self._examples(step)
        loss, norm, scale = self._gradients(examples, step)
        # The first process's clock decides for all, and a signal to any of them stops all.
        views = self.team.gather(*self.pace.rate(step), self.pace.save_due(step), self.signal())
        lr, last, self.save_due = float(views[0, 0]), bool(views[0, 1]), bool(views[0, 2])
        self.stop = int(views[:, 3].max())
        finite = math.isfinite(loss) and math.isfinite(norm)
        progress.updates += finite
        self.skipped = 0 if finite else self.skipped + 1
        with monitor.timing("update"):
            self.team.step(
                Rates(lr, (clip / norm if norm > clip > 0 else 1.0) / scale, progress.updates) if finite else None
            )
        if self.team.settle_due(step):
            with monitor.timing("exchange"), monitor.timing("outer"):
                self.team.settle()
        if not finite:
            log.warning("Step %d is not finite and was not applied.", step)

        tokens = sum(len(example.inputs) for example in examples)
        progress.step, progress.tokens, progress.finished = step, progress.tokens + tokens, last
        self.pace.recent.append(seconds := monitor.clock() - started)
        record = {"tokens": tokens, "seconds": seconds, "memory_bytes": self.engine.memory()} | self.team.facts()
        monitor.note_step(step, first=len(self.pace.recent) == 1, profiled=self.profiled, **record | self.computed)
        return (
            {"step": step, "loss": loss, "lr": lr, "grad_norm": norm} | record | ({} if finite else {"skipped": True})
        )

    def _gradients(self, examples: Sequence[Example], step: int) -> tuple[float, float, float]:
        """The mean loss, its gradient's norm, and the factor by which the engine's gradient is too large."""
        scale = self.progress.loss_scale * (2 if step % SCALE_GROWTH == 0 else 1) if self.scaled else 1.0
        clock = self.monitor.clock
        while True:
            started, mine = clock(), self.team.share(examples)
            # Summed, then divided by the whole step's count: this is why passes and devices cannot matter.
            self._attempt(partial(self._accumulate, mine, scale / self.team.counted(examples, mine)))
            queued = clock()
            self.upcoming = self._examples(step + 1)  # while a GPU is still busy
            prepared = clock()
            total, norm = self.team.gradients(mine, lambda: clock() - started)  # noqa: B023 (called at once)
            # Preparing a batch costs only what it takes beyond the wait for the device that follows it.
            data = max(2 * prepared - queued - clock() + self.team.exchange_seconds, 0.0)
            self.monitor.add(
                data=data,
                exchange=self.team.exchange_seconds,
                passes=clock() - started - data - self.team.exchange_seconds,
            )
            if math.isfinite(norm) or not math.isfinite(total) or scale <= 1:
                break
            # Float16 overflowed. Doing the step again, not skipping it, keeps the run equal to a bfloat16 one.
            self.engine.step(None)
            scale /= 2
        if self.scaled and math.isfinite(norm):
            self.progress.loss_scale = scale
        return total / trained_tokens(examples), norm / scale, scale

    def _accumulate(self, examples: Sequence[Example], scale: float) -> None:
        batches = self.team.passes(self._passes(examples))
        for place, batch in enumerate(batches, 1):
            self._check()
            self.team.accumulate(batch, scale, last=place == len(batches))
        tokens = sum(len(example.inputs) for example in examples)
        self.computed = {"own_tokens": tokens, "padding": sum(len(batch.inputs) for batch in batches) - tokens}
        self.monitor.shapes |= {len(batch.inputs) if self.engine.packs else batch.lengths for batch in batches}

    def _rehearse(self) -> None:
        """Try the largest pass and a validation pass now, so that neither can be what fails hours in."""
        row = np.zeros(self.job.work.seq_len, np.int32)
        [largest] = self._passes([Example(row, row)] * self.engine.tactics.micro_batch)
        if self.job.chat:  # with text, the first step is as large as any
            self.engine.accumulate(largest, 1.0)
            self.engine.wait()
            self._check()
            self.engine.step(None)
        self.engine.score(largest)

    @contextmanager
    def _profiling(self) -> Iterator[None]:
        """The third step, when compiling is over; or the last, if that comes sooner."""
        taken, run = len(self.pace.recent), self.recorder.folder
        due = taken == 2 or (taken < 2 and self.progress.step + 1 == self.pace.steps)
        self.profiled = self.job.settings.profile and due
        if not (self.profiled and run):
            yield
            return
        shutil.rmtree(folder := run.path / "profile", ignore_errors=True)
        folder.mkdir()
        with self.engine.profile(folder):
            yield
        log.info(
            "Profile of step %d, in %s:\n%s",
            self.progress.step,
            folder,
            (folder / "table.txt").read_text(encoding="utf-8"),
        )

    def _attempt(self, work: Callable[[], T]) -> T:
        return work() if self.team.lockstep else self.guard.attempt(work)

    def _check(self) -> None:
        """Between passes. Alone, a process need not finish its step to stop."""
        if self.team.alone and self.signal():
            raise Stopped(self.signal())
        self.guard.check()

    def _passes(self, examples: Sequence[Example]) -> list[Batch]:
        return into_passes(examples, self.engine.tactics.micro_batch, self.job.work.seq_len, self.engine.packs)

    def _validate(self) -> Record:
        started = self.monitor.clock()
        self.team.settle()
        scores = self._attempt(lambda: score_data(self.team, self.job.val, self.job.work.seq_len, self._check))
        if not math.isfinite(scores.loss):
            raise self._diverged("the validation loss is not finite")
        progress, job = self.progress, self.job
        speaker = Speaker(self.engine, job.vocabulary, stop_ids(job.config), job.chat)
        samples = {prompt: "".join(speaker.stream(prompt, GREEDY)) for prompt in job.settings.sample_prompts}
        progress.validated, progress.val_loss = progress.step, scores.loss
        progress.best_loss = min(scores.loss, math.inf if progress.best_loss is None else progress.best_loss)
        self.pace.val_seconds = self.monitor.clock() - started
        self.monitor.note("validation", seconds=self.pace.val_seconds, last=progress.finished)
        return {
            "step": progress.step,
            "val_loss": scores.loss,
            "val_bits_per_byte": scores.bits_per_byte,
            "val_accuracy": scores.accuracy,
            "val_seconds": self.pace.val_seconds,
        } | ({"samples": samples} if samples else {})

    def _examples(self, step: int) -> list[Example]:
        settings = self.job.settings
        examples = self.job.train.step(step, settings.batch_size, settings.seed)
        keys = np.random.default_rng([settings.seed, step]).integers(2**31, size=len(examples)).tolist()
        return [example._replace(key=key) for example, key in zip(examples, keys, strict=True)]

    def _diverged(self, reason: str) -> HomespunError:
        good = self.recorder.saved_step
        kept = f"The checkpoint of step {good} is intact." if good else "Nothing had been saved yet."
        advice = "Try a lower --lr or a longer --warmup, with --overwrite."
        return HomespunError(f"The run diverged: at step {self.progress.step} {reason}. {kept} {advice}")
