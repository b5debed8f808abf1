"""The objectives on pairs of a chosen and a rejected answer: DPO, SimPO and ORPO.

Each gives both answers a score s, and minimizes -log sigmoid(s_chosen - s_rejected - gamma), plus a share of the chosen
answer's negative log-likelihood (NLL).
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from homespun.data.batching import Example, by_row, trained_tokens
from homespun.data.dataset import Dataset
from homespun.objectives.base import Mean, Policy, StepLoss, Term, TermValue
from homespun.objectives.preference import PreferenceObjective, answer_start, sigmoid, size_in_rows, softplus
from homespun.settings.run_config import RunConfig
from homespun.storage.safetensors_io import Array

MAX_MEAN_LOGPROB = -1e-5  # nearer to 0, an answer's odds are rounding noise, and at 0 they are infinite


class Score(NamedTuple):
    value: float
    slope: float  # its derivative by the log-probability of any one of the answer's tokens
    reward: float  # what TRL logs under that name


class PairObjective(PreferenceObjective):
    def __init__(self, config: RunConfig, val: Dataset) -> None:
        super().__init__(config, val)
        self.pair_weight = 1.0
        self.nll_weight = config.nll_weight or 0.0
        self.gamma = config.simpo_gamma or 0.0

    @abstractmethod
    def score(self, example: Example, logprobs: Array) -> Score:
        """From the log-probabilities of the example's answer."""

    def nll_example(self, chosen: Example) -> Example:
        """With the targets that the NLL is taken over. They end in the answer's."""
        return chosen

    def loss(self, policy: Policy, rows: Sequence[Example], own_rows: Sequence[Example], validating: bool) -> StepLoss:
        # The NLL is a mean over the whole step's tokens, within a loss that is divided by the step's pairs.
        all_chosen = [self.nll_example(chosen) for chosen, _ in by_row(rows)]
        nll_factor = self.nll_weight * len(all_chosen) / trained_tokens(all_chosen)
        terms = [
            Term([self.nll_example(chosen), rejected], partial(self._evaluate, chosen, rejected, nll_factor))
            for chosen, rejected in by_row(own_rows)
        ]
        examples = [example for term in terms for example in term.examples]
        return StepLoss(examples, size_in_rows(own_rows), size_in_rows(rows), terms)

    def _evaluate(self, chosen: Example, rejected: Example, nll_factor: float, logprobs: Sequence[Array]) -> TermValue:
        nll_logprobs, rejected_logprobs = logprobs
        answer = slice(-trained_tokens([chosen]), None)
        chosen_score = self.score(chosen, nll_logprobs[answer])
        rejected_score = self.score(rejected, rejected_logprobs)

        shortfall = self.gamma + rejected_score.value - chosen_score.value
        loss = self.pair_weight * softplus(shortfall) - nll_factor * float(nll_logprobs.sum())

        # A cross entropy is minus a log-probability, so a positive weight makes its token likelier.
        pull = self.pair_weight * sigmoid(shortfall)
        chosen_weights = np.full(len(nll_logprobs), nll_factor)
        chosen_weights[answer] += pull * chosen_score.slope
        rejected_weights = np.full(len(rejected_logprobs), -pull * rejected_score.slope)

        margin = chosen_score.reward - rejected_score.reward
        metrics = {
            "margin": Mean(margin),
            "accuracy": Mean(float(np.heaviside(margin, 0.5))),  # a tie, as at DPO's first step, is half right
            "chosen_reward": Mean(chosen_score.reward),
            "rejected_reward": Mean(rejected_score.reward),
            "chosen_logprob": Mean(nll_logprobs[answer].sum()),
            "rejected_logprob": Mean(rejected_logprobs.sum()),
        }
        return TermValue(loss, [chosen_weights, rejected_weights], metrics)


class Dpo(PairObjective):
    """arXiv 2305.18290. The score is how much likelier an answer has become than it was under the reference."""

    def score(self, example: Example, logprobs: Array) -> Score:
        reward = self.beta * (float(logprobs.sum()) - self.reference[example])
        return Score(reward, self.beta, reward)


class Simpo(PairObjective):
    """arXiv 2405.14734. The score is the mean log-probability of an answer's tokens."""

    def score(self, example: Example, logprobs: Array) -> Score:
        reward = self.beta * float(logprobs.mean())
        return Score(reward, self.beta / len(logprobs), reward)


class Orpo(PairObjective):
    """arXiv 2403.07691. The score is the log odds of that mean, and beta weighs the pair's loss against the NLL."""

    def __init__(self, config: RunConfig, val: Dataset) -> None:
        super().__init__(config, val)
        self.pair_weight = self.beta
        self.nll_weight = 1.0

    def score(self, example: Example, logprobs: Array) -> Score:
        mean = float(logprobs.mean())
        capped = min(mean, MAX_MEAN_LOGPROB)
        complement = -float(np.expm1(capped))  # 1 - p
        return Score(capped - float(np.log(complement)), 1 / (complement * len(logprobs)), self.beta * mean)

    def nll_example(self, chosen: Example) -> Example:
        """As in TRL, the NLL covers the prompt too. A prompt with images is left out, for their placeholders' sake."""
        if chosen.image_refs:
            return chosen
        start = answer_start(chosen)
        return chosen._replace(targets=np.concatenate([chosen.inputs[1 : start + 1], chosen.targets[start:]]))
