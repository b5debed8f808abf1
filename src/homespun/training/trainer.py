"""The training loop. Pretraining and fine-tuning, on any back end and any number of devices, all go through it."""

import logging
import math
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from homespun.backends.engine import optimizer_state_names
from homespun.cluster.parallel import Parallel
from homespun.data.batching import Example
from homespun.data.packing import split_micro_batches
from homespun.errors import HomespunError, RewardError, Stopped
from homespun.optim.rules import Rates
from homespun.planning.planner import execution_to_json
from homespun.runs.checkpoints import OPTIMIZER, OUTER, WEIGHTS
from homespun.runs.metrics import Record
from homespun.runs.recorder import Recorder
from homespun.runs.state import TrainState
from homespun.storage.direct_io import DiskError
from homespun.storage.safetensors_io import Array
from homespun.training.clock import RunClock
from homespun.training.dry_run import dry_run
from homespun.training.ema import ema_name
from homespun.training.events import StepEvent
from homespun.training.fallback import OutOfMemory
from homespun.training.gradient import GradientStep, StepResult
from homespun.training.job import Job
from homespun.training.memory_guard import MemoryGuard
from homespun.training.monitor import Monitor
from homespun.training.outcome import warn_if_no_better
from homespun.training.policy import TrainedPolicy
from homespun.training.validation import next_token_scores, record_validation, sample_answers, weights_to_validate

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 3  # this many non-finite steps in a row mean that the run has diverged
LOSS_SCALE_GROWTH_INTERVAL = 1000  # steps between attempts to double float16's loss scale
PROFILED_STEP = 3  # counted from this start. By then, compiling is over


class Decision(NamedTuple):
    """What all processes must agree on after a step. If one of them went its own way, the others would hang."""

    lr: float
    is_last_step: bool
    save_due: bool
    stop_signal: int


def _decide(proposals: list[Decision]) -> Decision:
    """Clocks differ between machines, so the first process's decides for all. A signal to any of them stops all."""
    return proposals[0]._replace(stop_signal=int(max(proposal.stop_signal for proposal in proposals)))


@dataclass
class Trainer:
    job: Job
    parallel: Parallel
    state: TrainState
    clock: RunClock
    guard: MemoryGuard
    monitor: Monitor
    recorder: Recorder | None  # None in a process that leaves the run folder to another, and in a learning-rate sweep
    received_signal: Callable[[], int]  # the number of a signal that asks the run to stop, or 0
    check_in: Callable[[], None]  # shows a supervisor that work goes on, and raises Stopped if it may stop at once

    skipped_in_a_row: int = field(init=False, default=0)
    prefetched_rows: list[Example] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.engine = self.parallel.engine
        folder = self.recorder.folder.path if self.recorder else None
        self.policy = TrainedPolicy(
            self.job,
            self.parallel,
            self.guard,
            self.check_in,
            folder,
            lambda: self.state.updates > 0,
            self.monitor.clock,
            self.received_signal,
        )
        self.saved_step = self.state.step if self.state.updates else 0
        # Gradients are summed, so if any device computes in float16, all must scale the loss alike.
        self.scales_loss = bool(self.parallel.all_gather(self.engine.execution.precision == "float16").any())

    def train(self) -> Generator[StepEvent]:
        """Train to the end, yielding an event for each step and each validation."""
        state = self.state
        try:
            dry_run(self.policy)
            self._start_objective()
            # A fine-tune begins with a validation, and any run may have stopped just before one.
            yield from self._validate_and_save(save_due=False)
            while not state.finished:
                with self._profiling() as profiled:
                    record, decision = self.train_step(profiled)
                yield self._log(record)
                if self.skipped_in_a_row >= MAX_SKIPPED_STEPS or (self.skipped_in_a_row and state.finished):
                    raise self._diverged("the loss or its gradient is not finite")
                if decision.stop_signal:
                    raise Stopped(decision.stop_signal)
                yield from self._validate_and_save(decision.save_due)
            self._judge_outcome()
        except Stopped:
            self.save_checkpoint()
            raise
        except RewardError as error:
            self.save_checkpoint()
            if self.recorder:
                folder = self.recorder.folder
                folder.write_manifest(replace(folder.manifest(), reward_failed_at=state.step))
            self.parallel.all_gather(0)  # the first process to fail ends the others, which may still be saving
            raise RewardError(f"{error} {self._what_is_saved()} Mend it, and the same command goes on.") from error
        except OutOfMemory:
            if self.parallel.size == 1:  # saving takes every process, and the others do not know of this error
                self.save_checkpoint()
            raise
        except DiskError as error:
            self.engine.close_files()  # the checkpoint may need the space that the activations took
            if self.parallel.size == 1:
                with suppress(OSError):  # the message says which step is saved
                    self.save_checkpoint()
            raise DiskError(f"{error} {self._what_is_saved()}") from error

    def train_step(self, profiled: bool = False) -> tuple[Record, Decision]:
        state, parallel, monitor = self.state, self.parallel, self.monitor
        step = state.step + 1
        started = monitor.clock()

        with monitor.timing("data"):
            rows = self.prefetched_rows or self.job.rows(step)

        gradient = GradientStep(
            self.policy, monitor, prefetch=lambda: self._prefetch(step + 1), propose=lambda: self._propose(step)
        )
        result = gradient.compute(step, rows, self._loss_scale(step))
        loss, grad_norm = result.loss, result.grad_norm
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)

        decision = _decide([Decision(*proposal) for proposal in result.proposals])
        with monitor.timing("update"):
            if is_finite:
                self._update(decision.lr, grad_norm, result.loss_scale)
            else:
                self._skip_update(step)
        if parallel.sync_every and step % parallel.sync_every == 0:
            with monitor.timing("exchange"), monitor.timing("outer"):
                parallel.sync_weights()

        if step == self.job.config.start_step + 1 and is_finite:
            state.first_loss = loss
        state.step = step
        state.tokens += result.tokens
        state.finished = decision.is_last_step

        record: Record = {"step": step, "loss": loss, "lr": decision.lr, "grad_norm": grad_norm}
        record |= result.metrics
        record |= self._measure_step(result, monitor.clock() - started, profiled)
        if not is_finite:
            record["skipped"] = True
        return record, decision

    def validate(self) -> Record:
        job, state = self.job, self.state
        started = self.monitor.clock()
        self.parallel.sync_weights()
        with weights_to_validate(self.engine, job, state):
            scores = job.objective.validate(self.policy) or next_token_scores(self.policy)
            if not math.isfinite(scores["val_loss"]):
                raise self._diverged("the validation loss is not finite")
            samples = sample_answers(self.engine, job)
            record_validation(state, job.config, scores["val_loss"])

        seconds = self.monitor.clock() - started
        is_first = state.step == 0
        if is_first:  # this one may include compiling, so it says little about the later ones
            state.first_val_seconds = seconds
        else:
            self.clock.validation_took(seconds)
        self.monitor.note("validation", seconds=seconds, first=is_first, last=state.finished)
        record: Record = {"step": state.step, **scores, "val_seconds": seconds}
        if samples:
            record["samples"] = scores.get("samples", {}) | samples
        return record

    def save_checkpoint(self) -> None:
        state, workload = self.state, self.job.workload
        if self.skipped_in_a_row or not state.updates:  # weights that just gave NaN must not push out a good checkpoint
            return
        started = self.monitor.clock()
        self.parallel.sync_weights()
        self.engine.synchronize()  # a failed update raises its error here, before its weights can be saved
        state.seconds = self.clock.elapsed()
        state.execution = execution_to_json(self.engine.execution)  # the memory guard may have changed it

        files = {
            WEIGHTS: workload.model_spec.saved,
            OPTIMIZER: optimizer_state_names(workload.model_spec, workload.optimizer),
        }
        extra = self.parallel.extra_state()
        if extra:
            files[OUTER] = list(extra)

        def fetch(name: str) -> Array:
            return extra[name] if name in extra else self.engine.get_tensor(ema_name(name, workload))

        if self.recorder:
            self.recorder.save(state, files, fetch)
        elif self.parallel.lockstep and state.step != self.saved_step:
            # Fetching a sharded tensor is a collective, so the processes that write nothing take part too.
            for names in files.values():
                for name in names:
                    fetch(name)
        self.saved_step = state.step

        seconds = self.monitor.clock() - started
        self.clock.save_took(seconds)
        self.monitor.note("save", seconds=seconds, last=state.finished)

    def _start_objective(self) -> None:
        started = self.monitor.clock()
        self.job.objective.start(self.policy, self.state.step)
        if self.job.workload.objective.reference_passes:
            self.monitor.note("reference", seconds=self.monitor.clock() - started)

    def _prefetch(self, step: int) -> None:
        """Only rows are prefetched. The objective waits for its own step, since it may depend on the weights."""
        self.prefetched_rows = self.job.rows(step)
        if any(row.image_refs for row in self.prefetched_rows):
            # The images are read in the order in which the micro-batches will need them.
            engine = self.engine
            batches = split_micro_batches(
                self.prefetched_rows, engine.execution.micro_batch, self.job.workload.seq_len, engine.packs_sequences
            )
            engine.prefetch_images(image for batch in batches for image in batch.image_refs)

    def _loss_scale(self, step: int) -> float:
        if not self.scales_loss:
            return 1.0
        if step % LOSS_SCALE_GROWTH_INTERVAL == 0:
            return 2 * self.state.loss_scale
        return self.state.loss_scale

    def _propose(self, step: int) -> Decision:
        lr, is_last_step = self.clock.learning_rate(step, self.state.first_val_seconds)
        return Decision(float(lr), bool(is_last_step), self.clock.save_due(step), self.received_signal())

    def _update(self, lr: float, grad_norm: float, loss_scale: float) -> None:
        max_norm = self.job.config.grad_clip
        clipping = max_norm / grad_norm if 0 < max_norm < grad_norm else 1.0
        self.guard.trim_before_update()
        self.state.updates += 1
        count = self.job.earlier_updates + self.state.updates
        self.parallel.optimizer_step(Rates(lr, grad_scale=clipping / loss_scale, count=count))
        self.skipped_in_a_row = 0
        if self.scales_loss:
            self.state.loss_scale = loss_scale

    def _skip_update(self, step: int) -> None:
        log.warning("The loss or gradient of step %d is not finite (NaN or inf), so its update was skipped.", step)
        self.parallel.optimizer_step(None)
        self.skipped_in_a_row += 1

    def _measure_step(self, result: StepResult, seconds: float, profiled: bool) -> Record:
        cost: Record = {"tokens": result.tokens, "seconds": seconds, "memory_bytes": self.engine.memory_used()}
        if result.reduced.devices:
            cost |= result.reduced.devices.to_json()
        self.clock.step_took(seconds)
        self.monitor.note_step(self.state.step, first=self.clock.steps_timed == 1, profiled=profiled, **cost)
        return cost

    def _validate_and_save(self, save_due: bool) -> Iterator[StepEvent]:
        state = self.state
        best_before = state.best_loss
        if self.clock.validation_due(state):
            yield self._log(self.validate())
        has_one_model = state.step % self.parallel.local_steps == 0
        if state.finished or state.best_loss != best_before or (save_due and has_one_model):
            self.save_checkpoint()

    def _judge_outcome(self) -> None:
        job, state = self.job, self.state
        first_loss, val_loss = state.first_loss, state.val_loss
        if not first_loss or val_loss is None or job.objective.has_terms:
            return
        with weights_to_validate(self.engine, job, state):
            self.policy.within_memory(
                lambda: warn_if_no_better(self.parallel, job, first_loss, val_loss, self.guard.check)
            )

    def _log(self, record: Record) -> StepEvent:
        if self.recorder:
            self.recorder.metrics.write(record)
        return StepEvent(record, self.clock.steps, self.clock.seconds_left(self.state.step))

    @contextmanager
    def _profiling(self) -> Iterator[bool]:
        """Trace the next step if it is the one that --profile is about, and yield whether it is."""
        number = self.clock.steps_timed + 1
        ends_sooner = number < PROFILED_STEP and self.state.step + 1 == self.clock.steps
        due = self.job.config.profile and (number == PROFILED_STEP or ends_sooner)
        if not (due and self.recorder):
            yield due
            return
        folder = self.recorder.folder.path / "profile"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with self.engine.profile(folder):
            yield True
        log.info("Profile, in %s:\n%s", folder, (folder / "table.txt").read_text(encoding="utf-8"))

    def _what_is_saved(self) -> str:
        return f"The checkpoint of step {self.saved_step} is intact." if self.saved_step else "Nothing was saved yet."

    def _diverged(self, reason: str) -> HomespunError:
        kept = self._what_is_saved()
        advice = "Start it over with --overwrite and a lower --lr or a longer --warmup."
        wider = "bfloat16" if self.guard.device.kind == "metal" else "float32"  # every Mac can compute in bfloat16
        if self.scales_loss and not self.state.updates:  # no weight has changed, so the learning rate is not at fault
            advice = f"This model's activations overflow float16. Start it over with --overwrite --precision {wider}."
        elif self.state.step == 0:
            advice = "No weight had changed yet, so the fault is in the model that the run starts from."
        elif self.scales_loss:
            advice += f" If the loss was not rising, the activations overflowed float16: use --precision {wider}."
        return HomespunError(f"The run diverged: at step {self.state.step} {reason}. {kept} {advice}")
