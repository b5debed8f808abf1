"""The likeliest tokens at each position, from a head that is whole or comes a slab of the vocabulary at a time."""

from typing import NamedTuple

import mlx.core as mx

from homespun.backends.mlx.checkpointing import depends
from homespun.backends.mlx.linear import Module
from homespun.backends.mlx.loss import chunk_slices, logits_of

GROUP = 64  # neighbors in the vocabulary, which are passed over together if even their best is not among the top


class Top(NamedTuple):
    """Over the slabs so far."""

    ids: mx.array  # (positions, at most k), the best first
    logits: mx.array
    log_normalizer: mx.array  # (positions, 1)


class TopTokens:
    """For the trained positions of one micro-batch."""

    def __init__(self, hidden: mx.array, softcap: float | None, chunk: int, k: int) -> None:
        self.hidden = hidden
        self.softcap = softcap
        self.k = k
        self.chunks = chunk_slices(len(hidden), chunk)
        self.tops: list[Top] = []  # for each chunk

    def add_slab(self, first_id: int, slab: Module) -> list[Top]:
        """`slab` is from `for_many_products`. Returns what is to be evaluated."""
        tops: list[Top] = []
        for rows in self.chunks:
            # Evaluation is lazy. Unless each chunk waits for the one before, all their logits are held at once.
            logits = logits_of(depends(self.hidden[rows], tops[-1:]), slab, self.softcap)
            ids, candidates = _candidates(logits, self.k)
            top = Top(first_id + ids, candidates, mx.logsumexp(logits, -1, keepdims=True))
            if self.tops:
                top = _joined(self.tops[len(tops)], top)
            best = _largest(top.logits, self.k)
            tops.append(top._replace(ids=_take(top.ids, best), logits=_take(top.logits, best)))
        self.tops = tops
        return tops

    def logprobs(self) -> tuple[mx.array, mx.array]:
        """The ids and their log-probabilities."""
        ids = mx.concatenate([top.ids for top in self.tops])
        return ids, mx.concatenate([top.logits - top.log_normalizer for top in self.tops])


def _candidates(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """Ids and logits that include the k largest. Metal would sort the whole vocabulary to partition it."""
    positions, size = logits.shape
    if size <= k * GROUP:
        return mx.broadcast_to(mx.arange(size), logits.shape), logits
    if size % GROUP:
        logits = mx.pad(logits, [(0, 0), (0, -size % GROUP)], constant_values=-mx.inf)
    groups = _largest(logits.reshape(positions, -1, GROUP).max(-1), k)
    ids = (GROUP * groups[..., None] + mx.arange(GROUP)).flatten(1)
    return ids, _take(logits, ids)


def _joined(first: Top, second: Top) -> Top:
    return Top(
        ids=mx.concatenate([first.ids, second.ids], 1),
        logits=mx.concatenate([first.logits, second.logits], 1),
        log_normalizer=mx.logaddexp(first.log_normalizer, second.log_normalizer),
    )


def _largest(values: mx.array, k: int) -> mx.array:
    return mx.argsort(-values, -1)[:, :k].astype(mx.int32)


def _take(values: mx.array, indices: mx.array) -> mx.array:
    return mx.take_along_axis(values, indices, -1)
