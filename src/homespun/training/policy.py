"""The model that is being trained, as an objective sees it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from homespun.cluster.parallel import Parallel
from homespun.data.batching import Example, ExampleKey
from homespun.errors import Stopped
from homespun.objectives.base import Sample, TopLogprobs
from homespun.scoring.perplexity import score_batches
from homespun.storage.safetensors_io import Array
from homespun.teaching.loaded import LoadedTeacher
from homespun.teaching.stored import StoredTeacher
from homespun.training.fallback import OutOfMemory
from homespun.training.initial_weights import InitialWeights
from homespun.training.job import Job
from homespun.training.memory_guard import MemoryGuard
from homespun.training.sampling import PolicySampler

T = TypeVar("T")


@dataclass
class TrainedPolicy:
    """The Policy protocol. All its work is done under the memory guard."""

    job: Job
    parallel: Parallel
    guard: MemoryGuard
    check_in: Callable[[], None]  # shows a supervisor that work goes on, and raises Stopped if it may stop at once
    folder: Path | None
    is_updated: Callable[[], bool]  # whether this run has changed the weights
    clock: Callable[[], float] = time.monotonic
    received_signal: Callable[[], int] = lambda: 0
    teacher: LoadedTeacher | StoredTeacher | None = None

    def __post_init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)  # by phase, since whoever reads this last cleared it
        self._sampler = PolicySampler(self.job, self.parallel.engine, self.check_while_sampling)
        self._initial_weights = InitialWeights(self.job, self.parallel.engine, self.check_in)

    @property
    def first_step(self) -> int:
        return self.job.config.start_step + 1

    @property
    def last_step(self) -> int | None:
        return self.job.workload.steps

    def rows(self, step: int) -> list[Example]:
        return self.job.rows(step)

    def logprobs(self, examples: Sequence[Example]) -> list[Array]:
        return self.within_memory(lambda: self.unguarded_logprobs(examples))

    def unguarded_logprobs(self, examples: Sequence[Example]) -> list[Array]:
        """For work that the guard repeats as a whole."""
        workload = self.job.workload
        batches = self.parallel.micro_batches(examples, workload.seq_len)
        scores = score_batches(self.parallel.engine, batches, self.check, workload.largest_step_tokens)
        by_key: dict[ExampleKey, Array] = {}
        for batch, (losses, _) in zip(batches, scores, strict=True):
            by_key.update(zip(batch.keys, batch.by_sequence(-losses), strict=True))
        assert len({example.key for example in examples}) == len(examples), "the examples are not numbered"
        return [by_key[example.key] for example in examples]

    def reference_logprobs(self, examples: Sequence[Example]) -> list[Array]:
        with self.as_reference():
            return self.logprobs(examples)

    def as_reference(self) -> AbstractContextManager[None]:
        # Even a continued run's first validation computes with its parent's moving average.
        may_differ = self.is_updated() or (self.job.parent and self.job.config.average)
        return self._initial_weights.loaded() if may_differ else nullcontext()

    def teacher_logprobs(self, examples: Sequence[Example]) -> list[TopLogprobs]:
        teacher = self.teacher
        assert teacher
        if isinstance(teacher, StoredTeacher):
            return teacher.top_logprobs(examples)

        def score() -> list[TopLogprobs]:
            teacher.follow(self.parallel.engine.execution)
            return teacher.top_logprobs(examples, self.check)

        with self.timing("teacher"):
            return self.within_memory(score)

    def sample(self, prompts: Sequence[Example], step: int, count: int = 1, greedy: bool = False) -> list[list[Sample]]:
        assert not self.parallel.lockstep, "the processes would take different numbers of forward passes"
        with self.timing("sampling"):
            return self.guard.retry(lambda: self._sampler.sample(prompts, step, count, greedy), sampling=True)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = self.clock()
        yield
        self.seconds[phase] += self.clock() - started

    def share(self, examples: Sequence[Example]) -> Sequence[Example]:
        return self.parallel.share(examples)

    def all_gather_json(self, value: Any) -> list[Any]:
        with self.timing("exchange"):
            return self.parallel.all_gather_json(value)

    def stop_if_asked(self) -> None:
        self.check_in()
        if signal := int(self.parallel.all_gather(self.received_signal()).max()):
            raise Stopped(signal)

    def within_memory(self, work: Callable[[], T]) -> T:
        if not self.parallel.lockstep:
            return self.guard.retry(work)
        try:
            return work()
        except MemoryError as error:  # the other processes would not repeat their part
            raise OutOfMemory(
                f"{str(error) or 'Memory ran out'}, and a sharded step cannot be repeated with less. "
                "Raise --memory-limit or lower --micro-batch, and the same command resumes."
            ) from error

    def check(self) -> None:
        """For a signal and for memory, between micro-batches or layers."""
        self.check_in()
        self.guard.check()

    def check_while_sampling(self) -> None:
        """The heap is not trimmed, as the trimmer's margins are tuned for micro-batches."""
        self.check_in()
        self.guard.check(trim=False)
