"""What a row costs to train on, and the division of a step's rows that ends soonest.

Every process divides a step by itself, and all must agree. So this uses only integers and the arithmetic that IEEE 754
defines to the bit: no power, no logarithm, and no sum of floats whose order a library chooses.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from homespun.backends.layer_shape import layer_shapes
from homespun.data.batching import PAD_MULTIPLE, Example, count_tokens, trained_tokens
from homespun.model.spec import ModelSpec

MAX_DIVISIONS = 4096  # of the smallest rows, which are all tried. That is 12 rows between two devices
LEAST_GAIN = 1e-3  # for which one of those replaces the greedy division


class Load(NamedTuple):
    """Of a row, or of several."""

    work: int  # in tokens of a short sequence that are not trained on
    tokens: int


class Pace(NamedTuple):
    """A device takes `fixed + per_token * work` seconds for a share of a step."""

    fixed: float
    per_token: float

    def seconds(self, work: int) -> float:
        return self.fixed + self.per_token * work if work else 0.0


class RowCosts:
    """Beside the layers' products, a token pays for attention by its sequence's length, and a target for the head."""

    def __init__(self, model_spec: ModelSpec) -> None:
        config = model_spec.config
        layers = layer_shapes(model_spec, "float32")
        # A weight takes part in three products, or in two if it is frozen. Attention always takes three.
        products = 2 if model_spec.lora else 3
        self.per_token = products * max(sum(layer.active_weights for layer in layers), 1)
        self.per_target = products * config.vocab_size * config.width
        attentions = [layer for layer in layers if layer.config.attention and not layer.config.attention.window]
        self.per_pair = 3 * sum(layer.query_width for layer in attentions)

    def __call__(self, row: Sequence[Example]) -> Load:
        targets = trained_tokens(row)
        if not targets:  # a prompt, whose cost lies in answers that do not exist yet
            return Load(work=1, tokens=0)
        tokens = count_tokens(row)
        pairs = sum(len(example.inputs) ** 2 for example in row)
        return Load(tokens + (targets * self.per_target + pairs * self.per_pair) // self.per_token, tokens)


def share_work(rows: Sequence[Load]) -> int:
    """A small share is a single micro-batch, whose padding is computed too."""
    return sum(row.work for row in rows) + -sum(row.tokens for row in rows) % PAD_MULTIPLE


def assign_greedily(works: Sequence[int], paces: Sequence[Pace]) -> list[int]:
    """A device for each row. The largest goes first, and each to the device that would finish it soonest."""
    owners = [0] * len(works)
    shares = [0] * len(paces)
    for index in sorted(range(len(works)), key=lambda index: -works[index]):
        finish_times = [pace.seconds(share + works[index]) for share, pace in zip(shares, paces, strict=True)]
        owners[index] = finish_times.index(min(finish_times))
        shares[owners[index]] += works[index]
    return owners


def assign_rows(rows: Sequence[Load], paces: Sequence[Pace]) -> list[int]:
    """A device for each row. The large rows are placed greedily, and then the small ones in the best of all ways."""
    paces = _with_margins(paces)
    owners = assign_greedily([row.work for row in rows], paces)
    devices = len(paces)
    ascending = sorted(range(len(rows)), key=lambda index: rows[index])
    count = 0
    while devices > 1 and count < len(rows) and devices ** (count + 1) <= MAX_DIVISIONS:
        count += 1
    small, large = ascending[:count], ascending[count:]

    shares = np.zeros((2, devices, 1), np.int64)  # (work and tokens, devices, divisions)
    for index in large:
        shares[:, owners[index], 0] += rows[index]
    # Written in base `devices`, a division's number has a digit for each small row, which is its owner.
    greedy = 0
    for place, index in enumerate(small):
        added = np.multiply.outer(rows[index], np.eye(devices, dtype=np.int64))  # (2, devices, owners)
        shares = (added[..., None] + shares[:, :, None]).reshape(2, devices, -1)
        greedy += owners[index] * devices**place

    work = shares[0] + -shares[1] % PAD_MULTIPLE  # as in `share_work`
    fixed, per_token = np.array(paces).T[..., None]
    seconds = np.where(work > 0, fixed + per_token * work, 0).max(axis=0)
    best = int(seconds.argmin())
    if seconds[best] < (1 - LEAST_GAIN) * seconds[greedy]:
        for index in small:
            best, owners[index] = divmod(best, devices)
    return owners


def _with_margins(paces: Sequence[Pace]) -> list[Pace]:
    """A slow device aims to finish a little early, as waiting for it wastes more than its own waiting does.

    The margin is the 32nd root of how much slower it is: 7% for a tenth of the speed. That gives the shortest step on
    average if a device's time is about 4% off its prediction.
    """
    least = min(pace.per_token for pace in paces)
    with_margins = []
    for pace in paces:
        margin = pace.per_token / least
        for _ in range(5):
            margin = math.sqrt(margin)
        with_margins.append(Pace(pace.fixed * margin, pace.per_token * margin))
    return with_margins
