"""A run's metrics as curves against tokens, in bounded memory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from homespun.runs.buckets import Buckets
from homespun.runs.measures import VAL, scores_of
from homespun.runs.metrics import Record
from homespun.storage.safetensors_io import Array


class Curve(NamedTuple):
    """Each array has a value for each step or validation, or in a long run for several in a row."""

    steps: Array
    tokens: Array  # Trained on so far.
    means: Array
    highest: Array  # So that a spike of one step still shows.


class _Point(NamedTuple):
    step: int
    tokens: int
    mean: float
    highest: float
    weight: int = 1  # How many it stands for.


def read_curves(records: Iterable[Record], names: Collection[str], start: int = 0) -> dict[str, Curve]:
    """Those of `names`, of each reward, and of `tokens_per_second` and `memory_gb`. Validation's begin with `val_`.

    `start` is the tokens that were trained on before the first record.
    """
    points: dict[str, Buckets[_Point]] = defaultdict(lambda: Buckets(_merge))
    tokens = start
    for record in records:
        tokens += record.get("tokens", 0)
        scores = {name: value for name, value in scores_of(record).items() if name.partition("/")[0] in names}
        if "val_loss" in record:
            scores = {VAL + name: value for name, value in scores.items()}
        elif record.get("loss") is not None:
            scores["tokens_per_second"] = record["tokens"] / max(record["seconds"], 1e-9)
            scores["memory_gb"] = record["memory_bytes"] / 1e9
        for name, value in scores.items():
            points[name].add(_Point(record["step"], tokens, value, value))
    return {name: Curve(*np.array(buckets.items()).T[:-1]) for name, buckets in points.items()}


def _merge(points: Sequence[_Point]) -> _Point:
    weight = sum(point.weight for point in points)
    return _Point(
        step=points[-1].step,
        tokens=points[-1].tokens,
        mean=sum(point.mean * point.weight for point in points) / weight,
        highest=max(point.highest for point in points),
        weight=weight,
    )
