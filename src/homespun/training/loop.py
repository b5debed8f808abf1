"""The training loop. There is no other."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from homespun.backends.engine import Engine, state_names
from homespun.data.batches import Batch, Example, into_passes, trained_tokens
from homespun.errors import HomespunError, Stopped
from homespun.optim.rules import Rates
from homespun.runs.checkpoints import OPTIMIZER, WEIGHTS, Checkpoints, Progress
from homespun.runs.metrics import MetricsLog, Record
from homespun.runs.models import stop_ids
from homespun.sampling import Sampler, Speaker
from homespun.scoring import score_data
from homespun.training.guard import Guard, OutOfRoom
from homespun.training.job import Job
from homespun.training.pace import Pace

log = logging.getLogger(__name__)

MOST_SKIPPED = 3  # non-finite steps in a row
GREEDY = Sampler(max_tokens=64, temperature=0)
SCALE_GROWTH = 1000  # steps between tries of a larger loss scale


@dataclass
class Loop:
    job: Job
    engine: Engine
    progress: Progress
    pace: Pace
    metrics: MetricsLog
    checkpoints: Checkpoints
    guard: Guard
    check_signals: Callable[[], None]
    skipped: int = 0
    upcoming: Sequence[Example] = ()

    def records(self) -> Iterator[Record]:
        """Train to the end, yielding a record for each step and each validation."""
        progress, first = self.progress, self.progress.step
        try:
            self.guard.attempt(self._rehearse)
            while True:
                best = progress.best_loss
                if self.pace.validation_due(progress):
                    yield self._logged(self._validate())
                due = progress.step > first and self.pace.save_due(progress.step)
                if due or progress.finished or progress.best_loss != best:
                    self.save()
                if progress.finished:
                    return
                yield self._logged(self._step())
                if self.skipped >= MOST_SKIPPED or (self.skipped and progress.finished):
                    raise self._diverged("the loss or its gradient is not finite")
        except (Stopped, OutOfRoom):
            self.save()
            raise

    def save(self) -> None:
        if self.skipped or not self.progress.step:  # weights that just gave NaN must not push out a good checkpoint
            return
        started = time.perf_counter()
        self.metrics.sync()
        self.progress.seconds = self.pace.elapsed()
        self.progress.placement["tactics"] = asdict(self.engine.tactics)
        network, optimizer = self.job.work.network, self.job.work.optimizer
        files = {WEIGHTS: list(network.trained), OPTIMIZER: state_names(network, optimizer)}
        self.checkpoints.save(self.progress, files, self.engine.dump)
        self.pace.saved(time.perf_counter() - started)

    def _rehearse(self) -> None:
        """Try the largest pass and a validation pass now, so that neither can be what fails hours in."""
        row = np.zeros(self.job.work.seq_len, np.int32)
        [largest] = self._passes([Example(row, row)] * self.engine.tactics.micro_batch)
        if self.job.chat:  # with text, the first step is as large as any
            self.engine.accumulate(largest, 1.0)
            self.engine.gradients()
            self._check()
            self.engine.step(None)
        self.engine.score(largest)

    def _passes(self, examples: Sequence[Example]) -> list[Batch]:
        return into_passes(examples, self.engine.tactics.micro_batch, self.job.work.seq_len, self.engine.packs)

    def _check(self) -> None:
        self.check_signals()
        self.guard.check()

    def _step(self) -> Record:
        started = time.perf_counter()
        progress, clip = self.progress, self.job.settings.grad_clip
        step = progress.step + 1
        examples = self.upcoming or self._examples(step)
        loss, norm, scale = self.guard.attempt(lambda: self._gradients(examples, step))
        lr, last = self.pace.rate(step)
        if math.isfinite(loss) and math.isfinite(norm):
            progress.updates += 1
            self.engine.step(Rates(lr, (clip / norm if norm > clip > 0 else 1.0) / scale, progress.updates))
            self.skipped = 0
        else:
            log.warning("Step %d is not finite and was not applied.", step)
            self.engine.step(None)
            self.skipped += 1
        tokens = sum(len(example.inputs) for example in examples)
        progress.step, progress.tokens, progress.finished = step, progress.tokens + tokens, last
        self.pace.recent.append(seconds := time.perf_counter() - started)
        record = {"step": step, "loss": loss, "lr": lr, "grad_norm": norm, "tokens": tokens, "seconds": seconds}
        return record | {"memory_bytes": self.engine.memory()} | ({"skipped": True} if self.skipped else {})

    def _gradients(self, examples: Sequence[Example], step: int) -> tuple[float, float, float]:
        """The mean loss, its gradient's norm, and the factor by which the engine's gradient is too large."""
        count, scaled = trained_tokens(examples), self.engine.tactics.precision == "float16"
        scale = self.progress.loss_scale * (2 if step % SCALE_GROWTH == 0 else 1) if scaled else 1.0
        while True:
            # Summed, then divided by the whole step's count: this is why the micro-batch cannot matter.
            for batch in self._passes(examples):
                self._check()
                self.engine.accumulate(batch, scale / count)
            self.upcoming = self._examples(step + 1)  # while a GPU is still busy
            total, norm = self.engine.gradients()
            self.guard.check()
            if math.isfinite(norm) or not math.isfinite(total) or scale <= 1:
                break
            # Float16 overflowed. Doing the step again, not skipping it, keeps the run equal to a bfloat16 one.
            self.engine.step(None)
            scale /= 2
        if scaled and math.isfinite(norm):
            self.progress.loss_scale = scale
        return total / count, norm / scale, scale

    def _validate(self) -> Record:
        started = time.perf_counter()
        scores = self.guard.attempt(lambda: score_data(self.engine, self.job.val, self.job.work.seq_len, self._check))
        if not math.isfinite(scores.loss):
            raise self._diverged("the validation loss is not finite")
        progress, job = self.progress, self.job
        speaker = Speaker(self.engine, job.vocabulary, stop_ids(job.config), job.chat)
        samples = {prompt: "".join(speaker.stream(prompt, GREEDY)) for prompt in job.settings.sample_prompts}
        progress.validated, progress.val_loss = progress.step, scores.loss
        progress.best_loss = min(scores.loss, math.inf if progress.best_loss is None else progress.best_loss)
        self.pace.val_seconds = time.perf_counter() - started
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

    def _logged(self, record: Record) -> Record:
        self.metrics.write(record)
        return record

    def _diverged(self, reason: str) -> HomespunError:
        good = next(iter(self.checkpoints.paths()), None)
        kept = f"The checkpoint of step {good} is intact." if good else "Nothing had been saved yet."
        advice = "Try a lower --lr or a longer --warmup, with --overwrite."
        return HomespunError(f"The run diverged: at step {self.progress.step} {reason}. {kept} {advice}")
