"""A teacher whose weights are on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from homespun.backends.engine import Engine, ExecutionConfig
from homespun.data.batching import Example, ExampleKey
from homespun.data.packing import split_micro_batches
from homespun.errors import HomespunError
from homespun.objectives.base import TopLogprobs
from homespun.storage.safetensors_io import Array


@dataclass
class LoadedTeacher:
    engine: Engine
    k: int
    vocab_size: int  # of the tokens that it shares with the student
    seq_len: int

    def follow(self, student: ExecutionConfig) -> None:
        """Beside a student, its micro-batches shrink with the student's when memory runs short."""
        execution = self.engine.execution
        self.engine.execution = replace(execution, micro_batch=student.micro_batch, loss_chunk=student.loss_chunk)

    def top_logprobs(self, examples: Sequence[Example], check: Callable[[], None]) -> list[TopLogprobs]:
        """`check` is called before each micro-batch, and may raise."""
        engine = self.engine
        batches = split_micro_batches(examples, engine.execution.micro_batch, self.seq_len, engine.packs_sequences)
        unshared = engine.model_spec.config.vocab_size - self.vocab_size
        by_key: dict[ExampleKey, TopLogprobs] = {}
        for batch in batches:
            check()
            ids, logprobs = self._shared(*engine.top_logprobs(batch, self.k + unshared))
            tops = map(TopLogprobs, batch.by_sequence(ids), batch.by_sequence(logprobs))
            by_key.update(zip(batch.keys, tops, strict=True))
        return [by_key[example.key] for example in examples]

    def _shared(self, ids: Array, logprobs: Array) -> TopLogprobs:
        """The first k at each position that the student has too. The others count with the rest of the vocabulary."""
        if not np.isfinite(logprobs).all():
            raise HomespunError(
                f"The teacher's log-probabilities are not finite in {self.engine.execution.precision}. "
                "Use a wider --precision, or another teacher."
            )
        kept = np.argsort(ids >= self.vocab_size, axis=-1, kind="stable")[:, : self.k]
        return TopLogprobs(np.take_along_axis(ids, kept, -1), np.take_along_axis(logprobs, kept, -1))
