"""KTO (arXiv 2402.01306), which learns from single answers that are labelled good or bad.

With r the log of how much likelier an answer has become than under the reference, a good answer's loss is
1 - sigmoid(beta (r - z)), and a bad one's is 1 - sigmoid(beta (z - r)).
z estimates the KL divergence from the reference.
"""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from homespun.data.batching import Example, numbered
from homespun.data.dataset import Dataset
from homespun.data.preference_datasets import LabelledDataset
from homespun.errors import InputError
from homespun.objectives.base import Mean, Policy, StepLoss, Term, TermValue, means_over_processes
from homespun.objectives.preference import PreferenceObjective, answer_start, sigmoid, size_in_rows
from homespun.settings.run_config import RunConfig
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

MAX_BALANCE = 1.33  # The paper wants the good answers to weigh from 1 to this many times as much as the bad ones.


class Kto(PreferenceObjective):
    def __init__(self, config: RunConfig, train: Dataset, val: Dataset) -> None:
        super().__init__(config, val)
        if config.batch_size < 2:
            raise InputError("KTO pairs each prompt with another row's answer, so --batch-size must be at least 2.")
        assert isinstance(train, LabelledDataset) and isinstance(val, LabelledDataset)
        assert config.desirable_weight and config.undesirable_weight
        self.train_labels = train.labels
        self.val_labels = val.labels
        self.seq_len = config.seq_len
        self.weights = {True: config.desirable_weight, False: config.undesirable_weight}

    def start(self, policy: Policy, step: int) -> None:
        if step < policy.first_step:
            warn_of_imbalance(self.train_labels, self.weights[True], self.weights[False])
        super().start(policy, step)

    def reference_examples(self, rows: Sequence[Example]) -> Sequence[Example]:
        return [*rows, *mismatched(rows, self.seq_len)]

    def loss(self, policy: Policy, rows: Sequence[Example], own_rows: Sequence[Example], validating: bool) -> StepLoss:
        labels = self.val_labels if validating else self.train_labels
        good_share = float(labels[[row.source for row in rows]].mean())
        kl = self._kl(policy, rows)
        terms = [
            Term([row], partial(self._evaluate, row, bool(labels[row.source]), kl, good_share)) for row in own_rows
        ]
        return StepLoss(own_rows, size_in_rows(own_rows), size_in_rows(rows), terms)

    def _kl(self, policy: Policy, rows: Sequence[Example]) -> float:
        """z: the mean r of the whole step's mismatched answers, or 0 if that is more. It has no gradient."""
        own = policy.share(mismatched(rows, self.seq_len))
        ratios = [self._log_ratio(*scored) for scored in zip(own, policy.logprobs(own), strict=True)]
        means = means_over_processes(policy, {"kl": Mean(sum(ratios), len(ratios))})
        return max(means.get("kl", 0.0), 0.0)

    def _log_ratio(self, example: Example, logprobs: Array) -> float:
        return float(logprobs.sum(dtype=np.float64)) - self.reference[example]

    def _evaluate(
        self, example: Example, is_good: bool, kl: float, good_share: float, logprobs: Sequence[Array]
    ) -> TermValue:
        [answer] = logprobs
        ratio = self._log_ratio(example, answer)
        sign, side = (1, "chosen") if is_good else (-1, "rejected")
        gain = sign * self.beta * (ratio - kl)
        loss = self.weights[is_good] * sigmoid(-gain)
        weights = np.full(len(answer), sign * self.beta * loss * sigmoid(gain))

        reward = self.beta * ratio
        metrics = {f"{side}_reward": Mean(reward), f"{side}_logprob": Mean(answer.sum()), "kl": Mean(kl)}
        if 0 < good_share < 1:  # Over all rows, this averages to the good answers' mean reward less the bad ones'.
            metrics["margin"] = Mean(sign * reward / (good_share if is_good else 1 - good_share))
        return TermValue(loss, [weights], metrics)


def mismatched(rows: Sequence[Example], seq_len: int) -> list[Example]:
    """Each row's prompt with the answer of the row before it. A single row has no other."""
    if len(rows) < 2:
        return []
    examples = []
    for row, other in zip(rows, [rows[-1], *rows[:-1]], strict=True):
        end, start = answer_start(row), answer_start(other)
        inputs = np.concatenate([row.inputs[: end + 1], other.inputs[start + 1 :]])
        targets = np.concatenate([row.targets[:end], other.targets[start:]])
        examples.append(Example(inputs[:seq_len], targets[:seq_len], image_refs=row.image_refs))
    return numbered(examples)


def warn_of_imbalance(labels: Array, desirable_weight: float, undesirable_weight: float) -> None:
    good = int(labels.sum())
    bad = len(labels) - good
    if not (good and bad):
        log.warning(f"Every answer is labelled {'good' if good else 'bad'}. KTO does better with some of each.")
        return
    balance = good * desirable_weight / (bad * undesirable_weight)
    if good == bad or 1 <= round(balance, 2) <= MAX_BALANCE:
        return
    desirable = desirable_weight / balance
    undesirable = undesirable_weight * balance
    log.warning(
        f"The data has {good:,} good and {bad:,} bad answers, so the good ones weigh {balance:.2f} times as much. KTO "
        f"wants 1 to {MAX_BALANCE}. Set either --desirable-weight from {desirable:.3g} to {desirable * MAX_BALANCE:.3g}"
        f", or --undesirable-weight from {undesirable / MAX_BALANCE:.3g} to {undesirable:.3g}."
    )
