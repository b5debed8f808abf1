"""Choosing the next token on the device that holds the logits, so that only one integer has to be read from it.

The maths is written once, for the arrays of any framework. The random number comes from the host, so a seed gives the
same text on every back end, up to rounding.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from homespun.storage.safetensors_io import Array

MIN_TEMPERATURE = 1e-30  # a lower one would be zero in float32


@dataclass(frozen=True, kw_only=True)
class LogitFilters:
    temperature: float = 0.8  # 0 is greedy decoding
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0


class Draw(NamedTuple):
    """All that decides one token, beside its logits."""

    filters: LogitFilters
    seen: Array  # (vocab_size,) bool: the tokens so far. Logits beyond its length are padding, and are never chosen
    uniform: float  # a random number from 0 to 1
    # None leaves the token unscored. Otherwise, how many of the likeliest tokens are reported beside it.
    top_logprobs: int | None = None


class Sampled(NamedTuple):
    """The outcome of a draw. Its scores are of the model's own distribution, before the temperature and the filters."""

    token: int  # the length of `Draw.seen` if a logit is not finite
    logprob: float | None = None
    entropy: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens with their log-probabilities, the best first


class SamplingOps(NamedTuple):
    """A framework's module, and the two functions that each framework spells in its own way."""

    xp: Any
    sort: Callable[[Any], Any]  # the values, in ascending order
    to_device: Callable[[Array], Any]


def choose_tokens(ops: SamplingOps, logits: Any, draws: Sequence[Sequence[Draw]]) -> list[list[Sampled]]:
    """From float32 logits on a device, (rows, vocab_size), and each row's draws, to what each draw chose."""
    return [
        [Sampled(choose_token(ops, row, draw).item()) for draw in own] for row, own in zip(logits, draws, strict=True)
    ]


def choose_token(ops: SamplingOps, logits: Any, draw: Draw) -> Any:
    """From float32 logits to a scalar on their device: the token, or vocab_size if a logit is not finite."""
    xp = ops.xp
    logits = logits[: len(draw.seen)]
    if draw.filters.temperature == 0:
        token = _penalized(ops, logits, draw).argmax()
    else:
        weights = token_weights(ops, logits, draw)
        # The inverse of the cumulative distribution. A GPU sums in parallel, so rounding can leave a step in it at a
        # token that was filtered out. Those are excluded explicitly.
        cumulative = xp.where(weights > 0, weights.cumsum(0), -1.0)
        reaches_draw = cumulative >= draw.uniform * cumulative.max()
        token = xp.where(reaches_draw, cumulative, math.inf).argmin()
    return xp.where(xp.isfinite(logits).all(), token, len(logits))


def token_weights(ops: SamplingOps, logits: Any, draw: Draw) -> Any:
    """Each token's probability relative to the likeliest token's. The filters apply in transformers' order."""
    xp, filters = ops.xp, draw.filters
    logits = _penalized(ops, logits, draw)
    weights = xp.exp((logits - logits.max()) / max(filters.temperature, MIN_TEMPERATURE))

    # Each filter is a threshold, so tokens that are equally likely stay or go together.
    if filters.top_k or filters.top_p < 1:
        ascending = ops.sort(weights)
        if filters.top_k:
            ascending = ascending[-filters.top_k :]
        threshold = ascending[0]
        if filters.top_p < 1:
            mass_so_far = ascending.cumsum(0)
            is_kept = mass_so_far > (1 - filters.top_p) * mass_so_far[-1]
            threshold = xp.where(is_kept, ascending, 1.0).min()
        weights = xp.where(weights >= threshold, weights, 0.0)
    if filters.min_p:
        weights = xp.where(weights >= filters.min_p, weights, 0.0)
    return weights


def _penalized(ops: SamplingOps, logits: Any, draw: Draw) -> Any:
    penalty = draw.filters.repetition_penalty
    if penalty == 1:
        return logits
    # A repeated token must become less likely whichever sign its logit has.
    lowered = ops.xp.where(logits > 0, logits / penalty, logits * penalty)
    return ops.xp.where(ops.to_device(draw.seen), lowered, logits)
