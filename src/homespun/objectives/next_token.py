"""Next-token prediction, the objective of pretraining and of supervised fine-tuning."""

from collections.abc import Sequence

from homespun.data.batching import Example, count_tokens, trained_tokens
from homespun.objectives.base import Policy, StepLoss, StepSize


class NextToken:
    """The mean cross entropy over the step's trained tokens."""

    has_terms = False

    def start(self, policy: Policy, step: int) -> None:
        pass

    def step_loss(self, policy: Policy, step: int, rows: Sequence[Example], own_rows: Sequence[Example]) -> StepLoss:
        return StepLoss(own_rows, size=size_in_tokens(own_rows), whole_size=size_in_tokens(rows))

    def validate(self, policy: Policy) -> None:
        return None


def size_in_tokens(examples: Sequence[Example]) -> StepSize:
    return StepSize(denominator=trained_tokens(examples), tokens=count_tokens(examples))
