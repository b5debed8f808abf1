"""The doctor's rules for a run that has stopped learning what it should. They read the rows of metrics.jsonl.

The limits on entropy, KL and truncation are those of axolotl's guide to stable training. `docs/doctor.md` lists all.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from homespun.runs.folder import RunFolder
from homespun.runs.measures import scores_of
from homespun.runs.metrics import Record, read_metrics
from homespun.runs.traces import Finding

# The rules look at means over a window with at least so many steps and rows, so that no odd batch sets one off.
WINDOW_STEPS = 10
WINDOW_ROWS = 64
FEW_STEPS = 3  # stand for the model as it began, or as it is

MIN_ENTROPY = 0.01  # nats per token
MAX_KL = 2.0  # nats per token
MAX_TRUNCATED = 0.8
MAX_ZERO_VARIANCE = 0.9
SOLVED = 0.9  # of a reward from 0 to 1
# Chosen answers lose some probability in most healthy runs, so these limits are far out.
MAX_CHOSEN_LOSS_FACTOR = 3.0
MAX_CHOSEN_FALL = 10.0  # nats per answer
MAX_CHOSEN_FALL_PER_TOKEN = 2.0


@dataclass(frozen=True)
class Window:
    """The mean of each metric over the window, over the run's first few steps, and over its last few."""

    now: dict[str, float]
    first: dict[str, float]
    last: dict[str, float]
    steps: int
    settings: Mapping[str, Any]

    @property
    def lately(self) -> str:
        return f"In the last {self.steps} steps"

    @property
    def lower_lr(self) -> str:
        return f"--lr {self.settings['lr'] / 3:.1g}"

    @property
    def reward_change(self) -> str:
        return f"The reward went from {self.first['reward']:.3f} to {self.now['reward']:.3f}."

    @property
    def has_solved_the_task(self) -> bool:
        """Then every answer is right, and it is no fault that they are alike."""
        rewards = [name for name in self.now if name.startswith("reward/")]
        is_solved = all(SOLVED <= max(self.now[name], self.last.get(name, 0)) <= 1 for name in rewards)
        return is_solved and any(self.first.get(name, 1) < SOLVED for name in rewards)


class LearningWatch:
    """Takes a run's rows in order, and keeps the findings that hold for the latest of them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.length = max(WINDOW_STEPS, math.ceil(WINDOW_ROWS / settings["batch_size"]))
        self.first: list[dict[str, float]] = []
        self.recent: deque[dict[str, float]] = deque(maxlen=self.length)
        self.findings: list[Finding] = []

    def add(self, record: Record) -> None:
        if "val_loss" in record or record.get("skipped"):
            return
        scores = scores_of(record)
        self.recent.append(scores)
        if len(self.first) < FEW_STEPS:
            self.first.append(scores)
        if len(self.recent) < self.length:
            return
        last = list(self.recent)[-FEW_STEPS:]
        window = Window(_means(self.recent), _means(self.first), _means(last), self.length, self.settings)
        since = {finding.cause: finding.step for finding in self.findings}
        found = [finding for rule in RULES[self.settings["objective"]] if (finding := rule(window))]
        self.findings = [replace(finding, step=since.get(finding.cause, record["step"])) for finding in found]


def watch_of(folder: RunFolder, before_step: float = math.inf) -> LearningWatch | None:
    """With the rows that the run has written. None if no rule concerns its objective."""
    manifest = folder.manifest()
    if manifest.objective not in RULES:
        return None
    watch = LearningWatch(manifest.settings)
    for record in read_metrics(folder.metrics):
        if record["step"] < before_step:
            watch.add(record)
    return watch


def learning_findings(folder: RunFolder) -> list[Finding]:
    watch = watch_of(folder)
    return watch.findings if watch else []


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(column) for name, column in values.items()}


def truncation(window: Window) -> Finding | None:
    share = window.now.get("truncated", 0)
    if share <= MAX_TRUNCATED:
        return None
    limit = window.settings["max_new_tokens"]
    harm = "the reward judges unfinished answers" if "reward" in window.now else "the student is seldom shown an end"
    fix = f"Start over with --max-new-tokens {2 * limit}, or ask for shorter answers in the prompts."
    if "reward" in window.now and window.first["truncated"] < MAX_TRUNCATED / 2:
        fix = (
            "The answers grew during the run. Check whether the reward pays for length, and if it should, "
            f"start over with --max-new-tokens {2 * limit}."
        )
    return Finding(
        cause="truncation",
        evidence=(
            f"{window.lately}, {share:.0%} of the answers were cut off at {limit} tokens, so {harm}. "
            f"At first {window.first['truncated']:.0%} were."
        ),
        fix=fix,
    )


def no_variance(window: Window) -> Finding | None:
    share = window.now["zero_variance"]
    if share <= MAX_ZERO_VARIANCE or window.has_solved_the_task:
        return None
    return Finding(
        cause="no-variance",
        evidence=(
            f"{window.lately}, {share:.0%} of the groups had the same reward for all their answers, and such a group "
            f"teaches nothing. {window.reward_change}"
        ),
        fix=(
            "If that is the highest reward, the model needs harder prompts. Otherwise read the samples in "
            "metrics.jsonl and check the reward on them. Then give partial credit, use easier prompts, or start over "
            f"with --group-size {2 * window.settings['group_size']}."
        ),
    )


def entropy_collapse(window: Window) -> Finding | None:
    entropy, first = window.now["entropy"], window.first["entropy"]
    if entropy >= MIN_ENTROPY or window.has_solved_the_task:
        return None
    fix = f"start over with {window.lower_lr}, or hold the model near its start with {_higher_beta(window)}."
    if first < 2 * MIN_ENTROPY:
        fix = f"start over with --temperature {1.5 * window.settings['temperature']:.2g}."
    return Finding(
        cause="entropy-collapse",
        evidence=(
            f"{window.lately}, the entropy was {entropy:.4f} nats per token, against {first:.4f} at first, so the "
            f"model has stopped trying other answers. {window.reward_change}"
        ),
        fix=f"Unless that is the highest reward, {fix}",
    )


def runaway_kl(window: Window) -> Finding | None:
    kl = window.now.get("kl", 0)
    if kl <= MAX_KL:
        return None
    return Finding(
        cause="runaway-kl",
        evidence=(
            f"{window.lately}, the KL divergence from the starting model was {kl:.3g} nats per token. "
            f"{window.reward_change}"
        ),
        fix=(
            "Read the samples in metrics.jsonl, as the model may be exploiting the reward. "
            f"Start over with {_higher_beta(window)} or {window.lower_lr}."
        ),
    )


def chosen_below_reference(window: Window) -> Finding | None:
    """The reward of DPO and KTO is beta times the change in log-probability, of the very same answers."""
    if "chosen_reward" not in window.now:
        return None
    now = window.now["chosen_logprob"]
    before = now - window.now["chosen_reward"] / window.settings["beta"]
    if now > min(MAX_CHOSEN_LOSS_FACTOR * before, before - MAX_CHOSEN_FALL):
        return None
    change = f"was {now:.1f}, and the starting model gave them {before:.1f}"
    return _chosen_collapse(window, change)


def chosen_below_start(window: Window) -> Finding | None:
    """The reward of SimPO and ORPO is beta times the log-probability per token."""
    now, before = (means["chosen_reward"] / window.settings["beta"] for means in (window.now, window.first))
    if now > before - MAX_CHOSEN_FALL_PER_TOKEN:
        return None
    return _chosen_collapse(window, f"was {now:.2f} per token, against {before:.2f} at first")


def _chosen_collapse(window: Window, change: str) -> Finding:
    fix = f"Check the model's answers with `homespun generate`. If they got worse, start over with {window.lower_lr}"
    if window.settings.get("nll_weight") == 0:
        fix += ", or with --nll-weight 0.2, which also trains on the chosen answers"
    return Finding(
        cause="chosen-collapse",
        evidence=(
            f"{window.lately}, the log-probability of the chosen answers {change}. "
            "So the model is moving to answers that are neither the chosen nor the rejected ones."
        ),
        fix=f"{fix}.",
    )


def _higher_beta(window: Window) -> str:
    return f"--beta {max(2 * window.settings['beta'], 0.04):g}"


RULES: dict[str, Sequence[Callable[[Window], Finding | None]]] = {
    "dpo": [chosen_below_reference],
    "kto": [chosen_below_reference],
    "orpo": [chosen_below_start],
    "simpo": [chosen_below_start],
    "grpo": [truncation, no_variance, entropy_collapse, runaway_kl],
    "distill": [truncation],
}
