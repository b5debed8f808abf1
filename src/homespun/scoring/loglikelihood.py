"""How likely a model finds one text after another. It tokenizes and truncates as lm-eval does, so the two agree."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple

import numpy as np

from homespun.backends.engine import Engine
from homespun.data.batching import IGNORE_INDEX, Batch, Example
from homespun.data.packing import split_micro_batches
from homespun.data.tokenizer import Tokenizer
from homespun.errors import HomespunError
from homespun.loading.vocabulary import require_embedded
from homespun.planning.memory import SCORING_TOKENS
from homespun.scoring.perplexity import score_batches

EXAMPLES_AT_ONCE = 512  # packing examples into micro-batches takes time that grows with the square of this


class ContinuationScore(NamedTuple):
    loss: float  # summed over the continuation's tokens, so it is minus the log-likelihood
    hits: int  # how many of them were the model's first choice
    tokens: int


@dataclass
class LoglikelihoodScorer:
    engine: Engine
    tokenizer: Tokenizer
    seq_len: int

    def encode(self, context: str, continuation: str) -> Example:
        """The two are tokenized as one text, and a space at the context's end belongs to the continuation."""
        context_ids, all_ids = self.tokenizer.encode_all([context.rstrip(), context + continuation])
        continuation_ids = all_ids[len(context_ids) :]
        context_ids = self.tokenizer.bos_ids + context_ids
        if not context_ids:  # the first token must be predicted from something
            context_ids = [self.tokenizer.eos_id]
        return self.example(context_ids, continuation_ids)

    def example(self, context: list[int], continuation: list[int]) -> Example:
        """An example whose targets are the continuation. One that is longer than `seq_len` loses its start."""
        vocab_size = self.engine.model_spec.config.vocab_size
        require_embedded(context + continuation, self.tokenizer, vocab_size, "A text to score")
        inputs = np.array(context + continuation, np.int32)[:-1]
        targets = np.array([IGNORE_INDEX] * len(context) + continuation, np.int32)[1:]
        return Example(inputs=inputs[-self.seq_len :], targets=targets[-self.seq_len :])

    def score(self, examples: Sequence[Example]) -> list[ContinuationScore]:
        """One score for each example, in their order."""
        scores = [ContinuationScore(loss=0.0, hits=0, tokens=0)] * len(examples)  # that of an empty continuation
        batches, to_score = tee(self._micro_batches(examples))
        batch_scores = score_batches(self.engine, to_score)
        for batch, (losses, hits) in zip(batches, batch_scores, strict=True):  # of all its targets, end to end
            require_finite(float(losses.sum()))  # a NaN would lose every comparison, and look like a wrong answer
            sequences = zip(batch.rows, batch.by_sequence(losses), batch.by_sequence(hits), strict=True)
            for row, own_losses, own_hits in sequences:
                loss = float(own_losses.astype(np.float64).sum())
                scores[row] = ContinuationScore(loss=loss, hits=int(own_hits.sum()), tokens=len(own_losses))
        return scores

    def _micro_batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        """Batching sorts the examples by length. `Batch.rows` says where each stood, as it does in a training step."""
        numbered = [
            example._replace(row=row) for row, example in enumerate(examples) if (example.targets != IGNORE_INDEX).any()
        ]
        if not numbered:
            return
        row_length = max(len(example.inputs) for example in numbered)
        rows = max(1, SCORING_TOKENS // row_length)
        for start in range(0, len(numbered), EXAMPLES_AT_ONCE):
            group = numbered[start : start + EXAMPLES_AT_ONCE]
            yield from split_micro_batches(group, rows, row_length, self.engine.packs_sequences)


def require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise HomespunError(
            "The model's loss is not finite (NaN or inf). Try an earlier --checkpoint, or --precision float32."
        )
