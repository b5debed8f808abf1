"""A run's reward: the weighted sum of several, as in TRL."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from homespun.data.prompts import PromptRow
from homespun.rewards.answers import Answer
from homespun.rewards.base import Progress, Reward
from homespun.storage.safetensors_io import Array


class Scored(NamedTuple):
    """Each array has a value for each answer, which is NaN where there is none."""

    totals: Array  # a function that returns None adds nothing, and an answer for which all do has no total
    by_name: dict[str, Array]  # before the weights
    logged: dict[str, float]


class WeightedRewards:
    def __init__(self, rewards: Sequence[Reward], weights: Sequence[float]) -> None:
        self.weights = np.array(weights)
        self.by_name: dict[str, Reward] = {}
        for number, reward in enumerate(rewards, 1):
            self.by_name[f"{reward.name}_{number}" if reward.name in self.by_name else reward.name] = reward

    def __call__(self, rows: Sequence[PromptRow], answers: Sequence[Answer], progress: Progress) -> Scored:
        by_name = {name: np.zeros(0) for name in self.by_name}
        logged: dict[str, float] = {}
        for name, reward in self.by_name.items() if rows else ():
            rewards = reward(rows, answers, progress)
            by_name[name] = np.array(rewards.values, float)
            logged |= rewards.logged
        values = np.stack(list(by_name.values()), axis=1)  # (answers, rewards)
        totals = np.where(np.isnan(values).all(1), np.nan, np.nansum(values * self.weights, axis=1))
        return Scored(totals, by_name, logged)
