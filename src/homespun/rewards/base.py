"""What `compare` and GRPO ask of a way to score answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from homespun.data.prompts import PromptRow
from homespun.rewards.answers import Answer
from homespun.rewards.time_limit import TimeLimit


@dataclass(frozen=True)
class Rewards:
    values: list[float | None]  # one for each answer. None says that the function does not apply to the row
    extras: dict[str, list[Any]] = field(default_factory=dict)  # the columns that it passed to `log_extra`
    logged: dict[str, float] = field(default_factory=dict)  # the mean of what it passed to `log_metric`, by name


class Progress(NamedTuple):
    """How far the model that gave the answers was trained, and how long training can wait for a function."""

    step: int
    max_steps: int | None  # None if a run's length is in minutes
    time_limit: TimeLimit | None = None


class Reward(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def needs_references(self) -> bool: ...

    def check(self, rows: Sequence[PromptRow]) -> None:
        """Raise InputError, before any answer is generated, if these rows could not be scored."""

    def __call__(self, rows: Sequence[PromptRow], answers: Sequence[Answer], progress: Progress) -> Rewards:
        """Score the answer to each row."""
