"""How well a model predicts some data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from homespun.backends.engine import Engine
from homespun.data.batches import into_passes
from homespun.data.datasets import Dataset


@dataclass(frozen=True)
class Scores:
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float  # comparable between tokenizers
    accuracy: float  # the share of tokens that were the model's first choice
    tokens: int


def score_data(
    engine: Engine, data: Dataset, row_length: int, between_passes: Callable[[], None] = lambda: None
) -> Scores:
    """Only sums are kept, so memory does not grow with the data."""
    total, correct, count = 0.0, 0, 0
    for examples in data.in_order(64 * engine.tactics.micro_batch):
        for batch in into_passes(examples, engine.tactics.micro_batch, row_length, engine.packs):
            between_passes()
            losses, hits = engine.score(batch)
            total, correct, count = (
                total + float(losses.sum(dtype=np.float64)),
                correct + int(hits.sum()),
                count + len(hits),
            )
    loss = total / count
    return Scores(loss, math.exp(min(loss, 700)), total / math.log(2) / max(data.bytes, 1), correct / count, count)
