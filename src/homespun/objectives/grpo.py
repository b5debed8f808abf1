"""Group relative policy optimization (arXiv 2402.03300), as TRL's GRPOTrainer computes it by default.

A step samples a group of answers to each prompt, and makes those likelier that were rewarded above their group's mean.
Each answer is trained on once, by the weights that gave it. So the probability ratio is 1, and is never clipped.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from homespun.data.batching import Example, count_tokens, numbered, trained_tokens
from homespun.data.chat_template import ChatTemplate
from homespun.data.prompt_dataset import PromptDataset
from homespun.errors import RewardError
from homespun.objectives.base import (
    Mean,
    Policy,
    Sample,
    StepLoss,
    StepSize,
    Term,
    TermValue,
    means_over_processes,
    sampling_metrics,
)
from homespun.rewards.answers import generated_answer
from homespun.rewards.base import Progress
from homespun.rewards.time_limit import TimeLimit
from homespun.rewards.weighted import Scored, WeightedRewards
from homespun.runs.metrics import Record
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

STD_EPSILON = 1e-4
TRIAL_GROUPS = (2, 6)  # tried before the first step. The second lot is sampled only if the first teaches nothing
SHOWN_ANSWERS = 3  # in a validation's row


class Groups(NamedTuple):
    """This process's answers, group after group, and their rewards."""

    samples: list[Sample]
    scored: Scored
    all_totals: Array  # (groups, answers in each), of all processes


@dataclass
class Grpo:
    train: PromptDataset
    val: PromptDataset
    template: ChatTemplate
    rewards: WeightedRewards
    group_size: int
    beta: float
    reward_timeout: float
    steps: int | None  # of the whole run, if they are known
    seed: int

    has_terms = True
    steps_taken = 0
    has_warned_of_none = False

    def start(self, policy: Policy, step: int) -> None:
        self.steps_taken = step
        if step == 0:
            self._warn_if_nothing_varies(policy)

    def step_loss(self, policy: Policy, step: int, rows: Sequence[Example], own_rows: Sequence[Example]) -> StepLoss:
        groups = self._groups(policy, self.train, own_rows, step, self.group_size)
        self.steps_taken = step
        examples = [sample.example for sample in groups.samples]
        advantages = group_advantages(groups.scored.totals.reshape(-1, self.group_size))

        if self.beta:
            references = policy.reference_logprobs(examples)
            terms = [
                Term([example], partial(_with_kl, advantage, reference, self.beta))
                for example, advantage, reference in zip(examples, advantages.flat, references, strict=True)
            ]
        else:  # a group without variance has no gradient, and needs no pass
            teaches = np.repeat(advantages.any(1), self.group_size)
            terms = [
                Term([example], _without_kl(advantage, trained_tokens([example])))
                for example, advantage, is_needed in zip(examples, advantages.flat, teaches, strict=True)
                if is_needed
            ]

        metrics = _metrics(groups) | {
            "reward_std": Mean(_std(groups.all_totals)),
            "zero_variance": Mean(1 - group_advantages(groups.all_totals).any(1).mean()),
        }
        size = StepSize(denominator=trained_tokens(examples), tokens=count_tokens(examples))
        return StepLoss([term.examples[0] for term in terms], size, terms=terms, metrics=metrics)

    def validate(self, policy: Policy) -> Record:
        """The reward of greedy answers, which differ between validations only as the model does."""
        prompts = policy.share(numbered(self.val.examples(range(len(self.val)))))
        groups = self._groups(policy, self.val, prompts, step=0, count=1, greedy=True)
        means = means_over_processes(policy, _metrics(groups))

        own = [(sample.example.source, sample.text) for sample in groups.samples[:SHOWN_ANSWERS]]
        shown = sorted(tuple(answer) for answers in policy.all_gather_json(own) for answer in answers)[:SHOWN_ANSWERS]
        samples = {self.val.prompt_row(source).prompt.messages[-1]["content"]: text for source, text in shown}
        scores = {f"val_{name}": mean for name, mean in means.items()}
        return {"val_loss": 0.0 - means["reward"], **scores, "samples": samples}

    def _groups(
        self,
        policy: Policy,
        data: PromptDataset,
        prompts: Sequence[Example],
        step: int,
        count: int,
        greedy: bool = False,
    ) -> Groups:
        """If a reward fails in one process, all of them raise its error, so that they can save together."""
        samples = [sample for group in policy.sample(prompts, step, count, greedy) for sample in group]
        try:
            with policy.timing("rewards"):
                scored = self._score(policy, data, samples)
        except RewardError as error:
            policy.all_gather_json(str(error))
            raise

        results = policy.all_gather_json(scored.totals.tolist())
        if failure := next((result for result in results if isinstance(result, str)), None):
            raise RewardError(failure)
        all_totals = np.concatenate(results).reshape(-1, count)
        if np.isnan(all_totals).any() and not self.has_warned_of_none:
            self.has_warned_of_none = True
            log.warning("For some answers every reward returned None. Those are neither encouraged nor discouraged.")
        return Groups(samples, scored, all_totals)

    def _score(self, policy: Policy, data: PromptDataset, samples: Sequence[Sample]) -> Scored:
        by_source = {source: data.prompt_row(source) for source in {sample.example.source for sample in samples}}
        rows = [by_source[sample.example.source] for sample in samples]
        answers = [
            generated_answer(sample.text, sample.token_ids, row, self.template)
            for sample, row in zip(samples, rows, strict=True)
        ]
        time_limit = TimeLimit(self.reward_timeout, policy.check_in)
        return self.rewards(rows, answers, Progress(self.steps_taken, self.steps, time_limit))

    def _warn_if_nothing_varies(self, policy: Policy) -> None:
        prompts = numbered(self.train.step(1, sum(TRIAL_GROUPS), self.seed))
        tried: list[Groups] = []
        for lot in filter(None, (prompts[: TRIAL_GROUPS[0]], prompts[TRIAL_GROUPS[0] :])):
            tried.append(self._groups(policy, self.train, policy.share(lot), step=0, count=self.group_size))
            if group_advantages(tried[-1].all_totals).any():
                return

        samples = [sample for groups in tried for sample in groups.samples]
        truncated = means_over_processes(policy, sampling_metrics(samples))["truncated"]
        own = [self._describe(groups) for groups in tried if groups.samples]
        described = next(texts[0] for texts in policy.all_gather_json(own[:1]) if texts)
        cut_off = f" {truncated:.0%} of them were cut off, so raise --max-new-tokens." if truncated > 0.5 else ""
        log.warning(
            f"In each of {len(prompts)} trial groups, all {self.group_size} answers got the same reward, and GRPO "
            f"learns only from differences within a group.{cut_off} {described} If that reward is wrong, mend it. If "
            "the model always fails, give partial credit, use easier prompts, raise --group-size, or fine-tune on "
            "good answers first. If it always succeeds, use harder prompts."
        )

    def _describe(self, groups: Groups) -> str:
        sample, total = groups.samples[0], groups.scored.totals[0]
        reward = "None" if np.isnan(total) else f"{total:g}"
        return (
            f"At {self.train.prompt_row(sample.example.source).place}, the answer {sample.text[:200]!r} got {reward}."
        )


def group_advantages(rewards: Array) -> Array:
    """Both are (groups, answers in each). An answer without a reward is left out of its group, and gets 0."""
    advantages = np.zeros_like(rewards)
    for own, group in zip(advantages, rewards, strict=True):
        known = ~np.isnan(group)
        if len(set(group[known])) > 1:
            own[known] = (group[known] - group[known].mean()) / (_std(group) + STD_EPSILON)
    return advantages


def _without_kl(advantage: float, tokens: int) -> TermValue:
    """A token's loss is -advantage * ratio. At a ratio of 1, its derivative by the cross entropy is the advantage."""
    return TermValue(-advantage * tokens, [np.full(tokens, advantage)])


def _with_kl(advantage: float, reference: Array, beta: float, logprobs: Sequence[Array]) -> TermValue:
    """The estimate of the KL is multiplied by the ratio too. The product's derivative by the cross entropy is `gap`."""
    gap = reference - logprobs[0]
    kl = float((np.expm1(gap) - gap).sum())
    return TermValue(beta * kl - advantage * len(gap), [advantage + beta * gap], {"kl": Mean(kl, len(gap))})


def _metrics(groups: Groups) -> dict[str, Mean]:
    known = groups.all_totals[~np.isnan(groups.all_totals)]
    metrics = {"reward": Mean(known.mean() if len(known) else 0.0)}
    for name, values in groups.scored.by_name.items():
        metrics[f"reward/{name}"] = Mean(np.nansum(values), np.isfinite(values).sum())
    logged = {f"logged/{name}": Mean(value) for name, value in groups.scored.logged.items()}
    return metrics | logged | sampling_metrics(groups.samples)


def _std(rewards: Array) -> float:
    """With Bessel's correction, and without the NaNs."""
    known = rewards[~np.isnan(rewards)]
    return float(known.std(ddof=1)) if len(known) > 1 else 0.0
