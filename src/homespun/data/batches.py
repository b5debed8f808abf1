"""What an engine computes in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from homespun.tensors import Array

UNTRAINED = -1


class Example(NamedTuple):
    """One sequence. `targets[i]` is the token to predict after `inputs[i]`, or UNTRAINED."""

    inputs: Array
    targets: Array


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end. None attends to another, and each counts positions from 0."""

    inputs: Array
    targets: Array
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        inputs, targets = zip(*examples, strict=True)
        return cls(np.concatenate(inputs), np.concatenate(targets), tuple(map(len, inputs)))

    def positions(self) -> Array:
        return np.concatenate([np.arange(length) for length in self.lengths])


def into_passes(examples: Sequence[Example], micro_batch: int) -> list[Batch]:
    return [Batch.of(examples[start : start + micro_batch]) for start in range(0, len(examples), micro_batch)]


def trained_tokens(examples: Sequence[Example]) -> int:
    return sum(int((example.targets != UNTRAINED).sum()) for example in examples)
