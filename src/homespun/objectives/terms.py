"""From the terms of a step's loss to the weights on its cross entropies.

A term's weights depend on its examples' log-probabilities. Where a micro-batch holds all of them, the engine asks for
the weights between its forward and its backward pass. Any other term is scored first, which costs a forward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from homespun.data.batching import Batch, Example, ExampleKey
from homespun.objectives.base import Mean, Term, TermValue, sum_metrics
from homespun.storage.safetensors_io import Array


class TermValues:
    """The terms of one step, and their values as they become known."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms
        self.term_of = {example.key: index for index, term in enumerate(terms) for example in term.examples}
        self.values: dict[int, TermValue] = {}
        self.weights: dict[ExampleKey, Array] = {}
        for index, term in enumerate(terms):
            if isinstance(term.evaluate, TermValue):
                self._store(index, term.evaluate)

    @property
    def loss(self) -> float:
        return sum(self.values[index].loss for index in range(len(self.terms)))

    @property
    def metrics(self) -> dict[str, Mean]:
        return sum_metrics(self.values[index].metrics for index in range(len(self.terms)))

    def weigh(
        self, batches: Sequence[Batch], logprobs: Callable[[Sequence[Example]], list[Array]], has_dropout: bool
    ) -> list[Batch]:
        """The batches with their weights, or with the means to get them.

        Scoring has no dropout. So under dropout every term of several examples is scored first, or its value would
        depend on whether a micro-batch has room for it.
        """
        batch_of = {key: number for number, batch in enumerate(batches) for key in batch.keys}

        def is_scored_first(term: Term) -> bool:
            is_split = len({batch_of[example.key] for example in term.examples}) > 1
            return is_split or (has_dropout and len(term.examples) > 1)

        scored_first = [
            index for index, term in enumerate(self.terms) if index not in self.values and is_scored_first(term)
        ]
        self.evaluate(scored_first, logprobs)
        return [self._weighed(batch) for batch in batches]

    def evaluate(self, indices: Sequence[int], logprobs: Callable[[Sequence[Example]], list[Array]]) -> None:
        examples = [example for index in indices for example in self.terms[index].examples]
        self._evaluate(dict(zip((example.key for example in examples), logprobs(examples), strict=True)))

    def _weighed(self, batch: Batch) -> Batch:
        if all(key in self.weights for key in batch.keys if key in self.term_of):
            return batch.with_weights(self._weights_of(batch))
        return replace(batch, weigh=partial(self._weigh_in_pass, batch))

    def _weigh_in_pass(self, batch: Batch, cross_entropies: Array) -> Array:
        logprobs = zip(batch.keys, batch.by_sequence(-cross_entropies), strict=True)
        self._evaluate({key: values for key, values in logprobs if key not in self.weights})
        return self._weights_of(batch)

    def _evaluate(self, logprobs: dict[ExampleKey, Array]) -> None:
        for index in {self.term_of[key] for key in logprobs}:
            examples, evaluate = self.terms[index]
            assert callable(evaluate)
            self._store(index, evaluate([logprobs[example.key].astype(np.float64) for example in examples]))

    def _store(self, index: int, value: TermValue) -> None:
        self.values[index] = value
        self.weights.update(zip((example.key for example in self.terms[index].examples), value.weights, strict=True))

    def _weights_of(self, batch: Batch) -> Array:
        """A batch that only keeps sharded processes in step has no term."""
        weights = [self.weights[key] for key in batch.keys if key in self.term_of]
        return np.concatenate(weights, dtype=np.float32) if weights else np.zeros(0, np.float32)
