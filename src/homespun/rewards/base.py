"""What `compare` asks of a way to score answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from homespun.data.prompts import PromptRow
from homespun.rewards.answers import Answer


@dataclass(frozen=True)
class Rewards:
    values: list[float | None]  # one for each answer. None says that the function does not apply to the row
    extras: dict[str, list[Any]] = field(default_factory=dict)  # the columns that it passed to `log_extra`
    logged: dict[str, float] = field(default_factory=dict)  # the mean of what it passed to `log_metric`, by name


class Reward(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def needs_references(self) -> bool: ...

    def check(self, rows: Sequence[PromptRow]) -> None:
        """Raise InputError, before any answer is generated, if these rows could not be scored."""

    def __call__(self, rows: Sequence[PromptRow], answers: Sequence[Answer], step: int = 0) -> Rewards:
        """Score the answer to each row. `step` is how far the model that gave them was trained."""
