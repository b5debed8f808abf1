"""What the objectives that learn from preferences have in common: their reference, and their validation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from homespun.data.batching import IGNORE_INDEX, Example, by_row, count_tokens, numbered
from homespun.data.dataset import Dataset
from homespun.data.shuffle import shuffled
from homespun.errors import InputError
from homespun.objectives.base import Mean, Policy, StepLoss, StepSize, means_over_processes, sum_metrics
from homespun.objectives.reference import StoredReference
from homespun.objectives.terms import TermValues
from homespun.runs.metrics import Record
from homespun.settings.run_config import RunConfig

VAL_NAMES = {"accuracy": "val_preference_accuracy"}  # `val_accuracy` is the accuracy on tokens


class PreferenceObjective(ABC):
    """The loss is a mean over rows. A validation is one large step, without its gradient."""

    has_terms = True
    reference: StoredReference

    def __init__(self, config: RunConfig, val: Dataset) -> None:
        if not config.beta:
            raise InputError(f"With beta 0, {config.objective} would learn nothing from preferences. Raise --beta.")
        self.beta = config.beta
        self.uses_reference = config.uses_reference
        self.val = val

    def start(self, policy: Policy, step: int) -> None:
        if self.uses_reference:
            self.reference = StoredReference(policy, self.reference_examples, self.val_rows())

    def step_loss(self, policy: Policy, step: int, rows: Sequence[Example], own_rows: Sequence[Example]) -> StepLoss:
        if self.uses_reference:
            self.reference.cover(step)
        return self.loss(policy, rows, own_rows, validating=False)

    def validate(self, policy: Policy) -> Record:
        rows = self.val_rows()
        own = self.loss(policy, rows, policy.share(rows), validating=True)
        terms = TermValues(own.terms)
        terms.evaluate(range(len(own.terms)), policy.logprobs)
        metrics = sum_metrics([{"loss": Mean(terms.loss, own.size.denominator)}, own.metrics, terms.metrics])
        means = means_over_processes(policy, metrics)
        return {VAL_NAMES.get(name, f"val_{name}"): mean for name, mean in means.items()}

    def val_rows(self) -> list[Example]:
        """They are shuffled like a step's, because a file's neighbouring rows often have one prompt."""
        rows = by_row(next(self.val.in_order(len(self.val))))
        order = [shuffled(position, len(rows), seed=0, epoch=0) for position in range(len(rows))]
        return numbered([example for index in order for example in rows[index]])

    def reference_examples(self, rows: Sequence[Example]) -> Sequence[Example]:
        """All that `loss` will look up in the reference."""
        return rows

    @abstractmethod
    def loss(self, policy: Policy, rows: Sequence[Example], own_rows: Sequence[Example], validating: bool) -> StepLoss:
        """As `step_loss`, for rows of the training data or of the validation data."""


def size_in_rows(examples: Sequence[Example]) -> StepSize:
    return StepSize(denominator=len(by_row(examples)), tokens=count_tokens(examples))


def answer_start(example: Example) -> int:
    """The first trained position. Its input is the prompt's last token."""
    return int(np.argmax(example.targets != IGNORE_INDEX))


def softplus(x: float) -> float:
    """-log sigmoid(-x), which overflows for no x."""
    return float(np.logaddexp(0.0, x))


def sigmoid(x: float) -> float:
    return float(np.exp(-softplus(-x)))
