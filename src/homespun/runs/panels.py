"""Which metrics a run's plot shows under each objective, and which runs may share its axes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from homespun.runs.measures import MEASURES


class Panel(NamedTuple):
    title: str
    metrics: tuple[str, ...]
    is_share: bool = False  # from 0 to 1

    @property
    def plain_title(self) -> str:
        """Without what it says, in brackets, about the plot's styles of line."""
        return re.sub(r" \(.*?\)", "", self.title)


class Section(NamedTuple):
    """Runs with equal sections measure the same thing. Any others would mislead on one axis."""

    title: str
    leading: tuple[Panel, ...]
    details: tuple[Panel, ...] = ()  # one that no run has numbers for is left out

    @property
    def metrics(self) -> set[str]:
        return {name for panel in self.leading + self.details for name in panel.metrics}


def panel_of(name: str) -> Panel:
    label = MEASURES[name].label
    return Panel(label[0].upper() + label[1:], (name,), is_share=MEASURES[name].format.endswith("%"))


NEXT_TOKEN = Section("sft", (Panel("Training loss (line) and validation loss (circles)", ("loss",)),))
ANSWERS = (Panel("Answer length, tokens", ("completion_length",)), panel_of("truncated"), panel_of("entropy"))
PREFERENCES = (
    Panel("Rewards (rejected: dash-dot)", ("chosen_reward", "rejected_reward")),
    Panel("Log-probs (rejected: dash-dot)", ("chosen_logprob", "rejected_logprob")),
)


def section_for(settings: Mapping[str, Any]) -> Section:
    objective = settings.get("objective", "sft")
    if objective == "sft":
        return NEXT_TOKEN
    if objective == "grpo":
        title = f"grpo, rewarded by {_rewards(settings)}. Validation answers greedily"
        return Section(title, (panel_of("reward"),), (panel_of("zero_variance"), *ANSWERS, panel_of("kl")))

    beta = "" if settings.get("beta") is None else f", beta {settings['beta']:g}"
    if objective == "distill":
        on = "the student's answers" if settings["on_policy"] else "given data"
        title = f"distill from {Path(settings['teacher']).name} on {on}{beta}"
        return Section(title, (Panel("Divergence from the teacher", ("loss",)), panel_of("cross_entropy")), ANSWERS)
    if objective == "kto":
        return Section(objective + beta, (panel_of("margin"), panel_of("loss")), (*PREFERENCES, panel_of("kl")))
    if objective in ("dpo", "orpo", "simpo"):
        leading = (panel_of("preference_accuracy"), panel_of("margin"))
        return Section(objective + beta, leading, (panel_of("loss"), *PREFERENCES))
    return Section(objective + beta, (panel_of("loss"),))


def _rewards(settings: Mapping[str, Any]) -> str:
    names = [Path(reward).name for reward in settings["reward"]]
    weights = settings.get("reward_weights") or [1] * len(names)
    return " + ".join(
        name if weight == 1 else f"{weight:g} x {name}" for name, weight in zip(names, weights, strict=True)
    )
