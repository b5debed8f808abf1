"""How well a model predicts some data."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from homespun.backends.engine import Engine
from homespun.cluster.parallel import Parallel
from homespun.data.batching import Batch
from homespun.data.dataset import Dataset
from homespun.offload.grouping import groups_within
from homespun.planning.inference import PASS_TOKENS
from homespun.results import readable
from homespun.storage.safetensors_io import Array

EXAMPLES_AT_ONCE = 256  # enough to pack or bucket well, and few enough to hold in memory
MAX_EXPONENT = 700  # math.exp overflows just above this


@readable
@dataclass(frozen=True)
class Scores:
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float  # comparable between tokenizers
    accuracy: float  # the share of tokens that were the model's first choice
    tokens: int


def score_data(
    parallel: Parallel,
    data: Dataset,
    row_length: int,
    check: Callable[[], None] = lambda: None,
    pass_tokens: int = PASS_TOKENS,
) -> Scores:
    """Only sums are kept, so memory does not grow with the data. The last two arguments are `score_batches`'."""
    batches = (
        batch
        for examples in data.in_order(EXAMPLES_AT_ONCE)
        for batch in parallel.micro_batches(parallel.share(examples), row_length)
    )
    sums = np.zeros(3)  # the loss, the correct tokens and all tokens
    for losses, correct in score_batches(parallel.engine, batches, check, pass_tokens):
        sums += losses.sum(dtype=np.float64), correct.sum(), len(correct)
    loss_sum, correct_count, count = parallel.all_gather(*sums).sum(0).tolist()

    loss = loss_sum / count
    scored_bytes = max(data.trained_bytes * count / data.trained_tokens, 1)  # the tokens of a prefix are not scored
    return Scores(
        loss=loss,
        perplexity=math.exp(min(loss, MAX_EXPONENT)),
        bits_per_byte=loss_sum / math.log(2) / scored_bytes,
        accuracy=correct_count / count,
        tokens=int(count),
    )


def score_batches(
    engine: Engine, batches: Iterable[Batch], check: Callable[[], None] = lambda: None, pass_tokens: int = PASS_TOKENS
) -> Iterator[tuple[Array, Array]]:
    """`engine.score` of each batch. A streamed model is read once for as many as have `pass_tokens` together.

    `check` is called before each batch, or between the layers of a streamed model.
    """
    if engine.execution.offload.streams_weights:
        for group in groups_within(batches, lambda batch: len(batch.inputs), pass_tokens):
            yield from engine.score_by_layer(group, check)
        return
    for batch in batches:
        check()
        yield engine.score(batch)
