"""What an engine computes in one pass, and how a step's examples are divided among passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from homespun.tensors import Array
from homespun.units import round_up

UNTRAINED = -1
GRAIN = 32  # sizes are multiples of this: every distinct shape leaves kernels and buffers in some cache


class Picture(NamedTuple):
    """An image, and the size at which the model sees it: in tokens for Qwen, in tiles for SmolVLM."""

    path: str
    rows: int
    columns: int


class Example(NamedTuple):
    """One sequence. `targets[i]` is the token to predict after `inputs[i]`, or UNTRAINED."""

    inputs: Array
    targets: Array
    key: int = 0  # seeds its dropout, which thus does not depend on where or with what it is computed
    place: int = 0  # in its step
    pictures: tuple[Picture, ...] = ()


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end. None attends to another, and each counts positions from 0."""

    inputs: Array
    targets: Array
    lengths: tuple[int, ...]
    keys: tuple[int, ...]
    places: tuple[int, ...]
    pictures: tuple[Picture, ...]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        inputs, targets, keys, places, pictures = zip(*examples, strict=True)
        return cls(
            np.concatenate(inputs), np.concatenate(targets), tuple(map(len, inputs)), keys, places, sum(pictures, ())
        )

    @classmethod
    def empty(cls) -> "Batch":
        return cls.of([Example(np.zeros(GRAIN, np.int32), np.full(GRAIN, UNTRAINED, np.int32))])

    def positions(self) -> Array:
        return np.concatenate([np.arange(length) for length in self.lengths])

    def noise(self) -> Array:
        """A number for each token, from which its dropout follows."""
        return ((np.repeat(self.keys, self.lengths) + self.positions()) * 0x9E3779B1).astype(np.int32)

    def scored(self) -> tuple[Array, Array, int]:
        """The positions at which the head is computed, their targets, and how many are real; the rest pad."""
        picks = np.flatnonzero(self.targets != UNTRAINED)
        padded = np.pad(picks, (0, min(round_up(len(picks), GRAIN), len(self.targets)) - len(picks)), "edge")
        return padded, self.targets[padded].astype(np.int64), len(picks)


def into_passes(examples: Sequence[Example], rows: int, row_length: int, packed: bool) -> list[Batch]:
    """Passes of at most `rows` x `row_length` tokens, the largest first."""
    if all(len(example.inputs) == row_length for example in examples):
        return [Batch.of(examples[start : start + rows]) for start in range(0, len(examples), rows)]
    ordered = sorted(examples, key=lambda example: -len(example.inputs))
    return (_packed if packed else _bucketed)(ordered, rows, row_length)


def _packed(ordered: list[Example], rows: int, row_length: int) -> list[Batch]:
    """Each example goes in the first pass that has room for it."""
    passes: list[list[Example]] = []
    used: list[int] = []
    for example in ordered:
        place = next(
            (place for place, size in enumerate(used) if size + len(example.inputs) <= rows * row_length), len(used)
        )
        if place == len(used):
            passes.append([])
            used.append(0)
        passes[place].append(example)
        used[place] += len(example.inputs)
    fills = (min(round_up(size, GRAIN), rows * row_length) - size for size in used)
    return [Batch.of([*group[:-1], _padded(group[-1], fill)]) for group, fill in zip(passes, fills, strict=True)]


def _bucketed(ordered: list[Example], rows: int, row_length: int) -> list[Batch]:
    """For attention that takes only rows of one length: examples of one bucket share a pass, in powers of two."""
    passes = []
    while ordered:
        length = min(bucket(len(ordered[0].inputs)), row_length)
        alike = sum(bucket(len(example.inputs)) >= length for example in ordered[: rows * row_length // length])
        count = 1 << (alike.bit_length() - 1)
        passes.append(Batch.of([_padded(example, length - len(example.inputs)) for example in ordered[:count]]))
        ordered = ordered[count:]
    return passes


def bucket(length: int) -> int:
    """Four sizes for each doubling, so that padding averages under a tenth of a long row."""
    return round_up(length, max(GRAIN, 1 << max((length - 1).bit_length() - 3, 0)))


def _padded(example: Example, count: int) -> Example:
    """Padding follows the example, so causal attention hides it from every real token."""
    targets = np.pad(example.targets, (0, count), constant_values=UNTRAINED)
    return example._replace(inputs=np.pad(example.inputs, (0, count)), targets=targets)


def trained_tokens(examples: Sequence[Example]) -> int:
    return sum(int((example.targets != UNTRAINED).sum()) for example in examples)
