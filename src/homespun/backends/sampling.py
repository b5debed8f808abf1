"""Choosing the next tokens on the device that holds the logits, so that only a few numbers have to be read from it.

The maths is written once, for the arrays of any framework. The random number comes from the host, so a seed gives the
same text on every back end, up to rounding.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from homespun.storage.safetensors_io import Array

MIN_TEMPERATURE = 1e-30  # a lower one would be zero in float32
GUMBEL_BLOCK = 512  # tokens; about the square root of a vocabulary


@dataclass(frozen=True, kw_only=True)
class LogitFilters:
    temperature: float = 0.8  # 0 is greedy decoding
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    # The distribution is the same either way. `generate` leaves this off, so that its seeds keep their texts.
    gumbel_max: bool = False


class Draw(NamedTuple):
    """All that decides one token, beside its logits."""

    filters: LogitFilters
    seen: Array  # (vocab_size,) bool: the tokens so far. Logits beyond its length are padding, and are never chosen
    uniform: float  # a random number from 0 to 1
    # None leaves the token unscored. Otherwise, how many of the likeliest tokens are reported beside it.
    top_logprobs: int | None = None
    offsets: Array | None = None  # (vocab_size,) float32, added to the logits after the repetition penalty


class Sampled(NamedTuple):
    """The outcome of a draw. Its scores are of the model's own distribution, before the temperature and the filters."""

    token: int  # the length of `Draw.seen` if a logit is not finite
    logprob: float | None = None
    entropy: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens with their log-probabilities, the best first


class SamplingOps(NamedTuple):
    """A framework's module, and the two functions that each framework spells in its own way."""

    xp: Any
    sort: Callable[[Any], Any]  # the values along the last axis, in ascending order
    to_device: Callable[[Array], Any]

    def row_max(self, x: Any) -> Any:
        """From (rows, columns) to (rows, 1). PyTorch's `max` would return the indices too, and MLX has no `amax`."""
        return getattr(self.xp, "amax", self.xp.max)(x, 1)[:, None]


def choose_tokens(ops: SamplingOps, logits: Any, draws: Sequence[Sequence[Draw]]) -> list[list[Sampled]]:
    """From float32 logits on a device, (rows, vocab_size), and each row's draws, to what each draw chose.

    Draws with equal options are computed together, and the device is read once.
    """
    in_order = [draw for own in draws for draw in own]
    rows = [row for row, own in enumerate(draws) for _ in own]
    groups = defaultdict(list)
    for index, draw in enumerate(in_order):
        groups[_options(draw)].append(index)

    tables = []
    for indices in groups.values():
        group = [in_order[index] for index in indices]
        group_rows = [rows[index] for index in indices]
        is_every_row = group_rows == list(range(len(draws)))
        group_logits = logits if is_every_row else logits[ops.to_device(np.array(group_rows))]
        tables.append(_outcomes(ops, group_logits[:, : len(group[0].seen)], group))
    values = iter(ops.xp.concatenate([table.reshape(-1) for table in tables]).tolist() if tables else ())

    sampled = {}
    for indices, table in zip(groups.values(), tables, strict=True):
        for index in indices:
            sampled[index] = _as_sampled([next(values) for _ in range(table.shape[1])])
    chosen = (sampled[index] for index in range(len(in_order)))
    return [[next(chosen) for _ in own] for own in draws]


def token_weights(ops: SamplingOps, logits: Any, draws: Sequence[Draw]) -> Any:
    """Each token's probability relative to the likeliest token's. The filters apply in transformers' order.

    Here and below, `logits` has a row for each draw, and the draws have equal options.
    """
    xp, filters = ops.xp, draws[0].filters
    logits = _penalized(ops, logits, draws)
    weights = xp.exp((logits - ops.row_max(logits)) / max(filters.temperature, MIN_TEMPERATURE))

    # Each filter is a threshold, so tokens that are equally likely stay or go together.
    if filters.top_k or filters.top_p < 1:
        ascending = ops.sort(weights)
        if 0 < filters.top_k < weights.shape[1]:
            ascending = ascending[:, -filters.top_k :]
        threshold = ascending[:, :1]
        if filters.top_p < 1:
            mass_so_far = ascending.cumsum(1)
            is_kept = mass_so_far > (1 - filters.top_p) * mass_so_far[:, -1:]
            threshold = -ops.row_max(xp.where(is_kept, -ascending, -1.0))
        weights = xp.where(weights >= threshold, weights, 0.0)
    if filters.min_p:
        weights = xp.where(weights >= filters.min_p, weights, 0.0)
    return weights


def _options(draw: Draw) -> tuple[Any, ...]:
    """`draw.filters` may be of a subclass, whose other fields make no difference here."""
    filters = (getattr(draw.filters, field.name) for field in fields(LogitFilters))
    return (len(draw.seen), draw.top_logprobs, draw.offsets is None, *filters)


def _outcomes(ops: SamplingOps, logits: Any, draws: Sequence[Draw]) -> Any:
    """A float32 row for each draw, which `_as_sampled` reads. That type is exact for ids up to 2 ** 24."""
    xp, top_logprobs = ops.xp, draws[0].top_logprobs
    tokens = _tokens(ops, logits, draws)
    is_finite = xp.isfinite(logits.sum(1))  # one logit that is not makes the sum so too
    columns = [1.0 * xp.where(is_finite, tokens, logits.shape[1])[:, None]]
    if top_logprobs is not None:
        rows = ops.to_device(np.arange(len(draws))[:, None])
        logprobs = logits - xp.logsumexp(logits, 1)[:, None]
        entropy = -(xp.exp(logprobs) * logprobs).sum(1)
        columns += [logprobs[rows, tokens[:, None]], entropy[:, None]]
        if top_logprobs:
            likeliest = xp.argsort(-logits)[:, :top_logprobs]
            columns += [1.0 * likeliest, logprobs[rows, likeliest]]
    return xp.concatenate(columns, 1)


def _as_sampled(outcome: list[float]) -> Sampled:
    if len(outcome) == 1:
        return Sampled(int(outcome[0]))
    token, logprob, entropy, *top = outcome
    count = len(top) // 2
    return Sampled(int(token), logprob, entropy, tuple(zip(map(int, top[:count]), top[count:], strict=True)))


def _tokens(ops: SamplingOps, logits: Any, draws: Sequence[Draw]) -> Any:
    if draws[0].filters.temperature == 0:
        return _penalized(ops, logits, draws).argmax(1)
    weights = token_weights(ops, logits, draws)
    sample = _gumbel_max if draws[0].filters.gumbel_max else _inverse_cdf
    return sample(ops, weights, draws)


def _inverse_cdf(ops: SamplingOps, weights: Any, draws: Sequence[Draw]) -> Any:
    """Rounding shifts all steps of the cumulative distribution, and can turn a rare token into its neighbour."""
    uniforms = ops.to_device(np.array([[draw.uniform] for draw in draws], np.float32))
    # A GPU sums in parallel, so rounding can leave a step at a token that was filtered out. Those are excluded.
    cumulative = ops.xp.where(weights > 0, weights.cumsum(1), -1.0)
    reaches_draw = cumulative >= uniforms * ops.row_max(cumulative)
    return ops.xp.where(reaches_draw, cumulative, math.inf).argmin(1)


def _gumbel_max(ops: SamplingOps, weights: Any, draws: Sequence[Draw]) -> Any:
    """Each weight is divided by exponential noise, and the largest wins. Rounding matters only in a near tie.

    A block of tokens is chosen first, and then a token in it, so that the host need not make noise for every token.
    """
    rows, vocab_size = weights.shape
    padding = ops.to_device(np.zeros((rows, -vocab_size % GUMBEL_BLOCK), np.float32))
    blocks = ops.xp.concatenate([weights, padding], 1).reshape(rows, -1, GUMBEL_BLOCK)
    randoms = (np.random.default_rng(int(draw.uniform * 2**53)) for draw in draws)
    exponentials = np.stack([random.standard_exponential(GUMBEL_BLOCK + blocks.shape[1]) for random in randoms])
    noise = ops.to_device(np.maximum(exponentials, 1e-30).astype(np.float32))  # a weight of 0 must stay 0

    block = (blocks.sum(2) / noise[:, GUMBEL_BLOCK:]).argmax(1)
    within = (blocks[ops.to_device(np.arange(rows)), block] / noise[:, :GUMBEL_BLOCK]).argmax(1)
    return block * GUMBEL_BLOCK + within


def _penalized(ops: SamplingOps, logits: Any, draws: Sequence[Draw]) -> Any:
    penalty = draws[0].filters.repetition_penalty
    if penalty != 1:
        # A repeated token must become less likely whichever sign its logit has.
        lowered = ops.xp.where(logits > 0, logits / penalty, logits * penalty)
        logits = ops.xp.where(ops.to_device(np.stack([draw.seen for draw in draws])), lowered, logits)
    if offsets := [draw.offsets for draw in draws if draw.offsets is not None]:
        logits = logits + ops.to_device(np.stack(offsets))
    return logits
