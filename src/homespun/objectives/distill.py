"""Distillation: the student learns the teacher's distribution of each next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from homespun.data.batching import Example, SoftTargets, numbered
from homespun.data.dataset import Dataset
from homespun.objectives.base import (
    Mean,
    Metrics,
    Policy,
    StepLoss,
    Term,
    TermValue,
    means_over_processes,
    sampling_metrics,
    sum_metrics,
)
from homespun.objectives.divergence import divergence
from homespun.objectives.next_token import size_in_tokens
from homespun.runs.metrics import Record
from homespun.storage.safetensors_io import Array

VAL_ROWS_AT_ONCE = 64
VAL_STEP = 0  # every validation samples with the same random numbers, so that they differ only as the model does


@dataclass(frozen=True)
class Distill:
    """The mean divergence over the step's trained tokens, which are the data's or with `on_policy` the student's."""

    beta: float
    on_policy: bool
    val: Dataset

    has_terms = True

    def start(self, policy: Policy, step: int) -> None:
        pass

    def step_loss(self, policy: Policy, step: int, rows: Sequence[Example], own_rows: Sequence[Example]) -> StepLoss:
        examples, metrics = self._examples(policy, step, own_rows)
        taught, teacher = _with_soft_targets(policy, examples)
        terms = [
            Term([example], partial(self._evaluate, logprobs))
            for example, logprobs in zip(taught, teacher, strict=True)
        ]
        whole_size = None if self.on_policy else size_in_tokens(rows)
        return StepLoss(taught, size_in_tokens(taught), whole_size, terms, metrics)

    def validate(self, policy: Policy) -> Record:
        parts = []
        for rows in self.val.in_order(VAL_ROWS_AT_ONCE):
            examples, metrics = self._examples(policy, VAL_STEP, policy.share(numbered(rows)))
            parts.append(metrics)
            taught, teacher = _with_soft_targets(policy, examples)
            for student_logprobs, teacher_logprobs in zip(policy.logprobs(taught), teacher, strict=True):
                losses, _ = divergence(student_logprobs, teacher_logprobs, self.beta)
                parts.append({"loss": Mean(losses.sum(), len(losses))})
            if not self.on_policy:
                for logprobs in policy.logprobs(examples):
                    parts.append({"cross_entropy": Mean(-logprobs.sum(dtype=np.float64), len(logprobs))})
        return {f"val_{name}": value for name, value in means_over_processes(policy, sum_metrics(parts)).items()}

    def _examples(self, policy: Policy, step: int, rows: Sequence[Example]) -> tuple[Sequence[Example], Metrics]:
        if not self.on_policy:
            return rows, {}
        samples = [sample for [sample] in policy.sample(rows, step)]
        return [sample.example for sample in samples], sampling_metrics(samples)

    def _evaluate(self, teacher: Array, student: Sequence[Array]) -> TermValue:
        losses, grads = divergence(student[0], teacher, self.beta)
        return TermValue(float(losses.sum()), weights=[-grads])


def _with_soft_targets(policy: Policy, examples: Sequence[Example]) -> tuple[list[Example], list[Array]]:
    """The examples with the teacher's likeliest tokens, and its log-probabilities of those."""
    tops = policy.teacher_logprobs(examples)
    taught = [
        example._replace(soft_targets=SoftTargets(top.ids, np.zeros_like(top.logprobs)))
        for example, top in zip(examples, tops, strict=True)
    ]
    return taught, [top.logprobs for top in tops]
