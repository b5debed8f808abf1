"""Cross entropy from a head that comes a slab of the vocabulary at a time, and where possible only once.

As in flash attention, a softmax is built up from running sums, which are rescaled whenever a larger logit turns up. One
of them is the head's rows weighted by their probabilities, so the gradient needs no second read.

The sums leave out each position's target. Otherwise a likely target's gradient would be the small difference of two
rounded products.

Soft targets have too many rows to look up, so their gradient does take a second read.
"""

from typing import NamedTuple

import mlx.core as mx

from homespun.backends.mlx.checkpointing import depends
from homespun.backends.mlx.linear import Module, matmul_backward
from homespun.backends.mlx.loss import Scores, chunk_slices, logits_of, soft_target_grads, times_slope
from homespun.backends.mlx.micro_batch import MicroBatch

LEFT_OUT = -1e30  # the logit of a token that is not summed. It is finite, so that a slab of one row gives no NaN


class Sums(NamedTuple):
    """Over the slabs so far. The first three are (positions, 1), and all are float32."""

    target_logit: mx.array
    max_logit: mx.array  # of the other tokens
    sum_of_exps: mx.array  # of their logits less that maximum
    weighted_rows: mx.array  # their rows of the head times those exponentials: (positions, features), or no features
    soft_logits: mx.array  # (positions, k), where k is 0 without soft targets


class OnlineSoftmax:
    """For the trained positions of one micro-batch."""

    def __init__(self, hidden: mx.array, batch: MicroBatch, softcap: float | None, chunk: int, training: bool) -> None:
        self.hidden = hidden
        self.targets = batch["targets"]
        self.soft_ids = batch["soft_ids"]
        self.softcap = softcap
        self.sums_rows = training and self.soft_ids is None
        self.chunks = chunk_slices(len(hidden), chunk)
        self.sums = [self._empty_sums(len(range(len(hidden))[rows])) for rows in self.chunks]

    def add_slab(self, first_id: int, slab: Module) -> list[Sums]:
        """`slab` is from `for_many_products`. Returns what is to be evaluated."""
        for number, rows in enumerate(self.chunks):
            # Evaluation is lazy. Unless each chunk waits for the one before, all their logits are held at once.
            hidden = depends(self.hidden[rows], self.sums[max(number - 1, 0) : number])
            self.sums[number] = self._with_slab(self.sums[number], hidden, rows, first_id, slab)
        return self.sums

    def scores(self) -> Scores:
        sums = Sums._make(mx.concatenate(list(pieces)) for pieces in zip(*self.sums, strict=True))
        hits = (sums.target_logit > sums.max_logit)[:, 0]
        if self.soft_ids is None:
            return Scores((_log_normalizer(sums) - sums.target_logit)[:, 0], hits)
        return Scores(_log_normalizer(sums) - sums.soft_logits, hits)

    def hidden_grad(self, target_rows: mx.array, grad_weights: mx.array) -> mx.array:
        """For hard targets, the gradient of sum(grad_weights * cross entropy). `target_rows` are the head's."""
        grads = []
        for rows, sums in zip(self.chunks, self.sums, strict=True):
            # The target's probability falls short of 1 by the sum of the others'.
            target_term = times_slope(sums.sum_of_exps, sums.target_logit, self.softcap) * target_rows[rows]
            factor = mx.exp(sums.max_logit - _log_normalizer(sums)) * grad_weights[rows, None]
            grads.append(((sums.weighted_rows - target_term) * factor).astype(self.hidden.dtype))
        return mx.concatenate(grads)

    def _empty_sums(self, positions: int) -> Sums:
        zeros = mx.zeros((positions, 1))
        features = self.hidden.shape[1] if self.sums_rows else 0
        k = 0 if self.soft_ids is None else self.soft_ids.shape[1]
        weighted_rows, soft_logits = (mx.broadcast_to(zeros, (positions, size)) for size in (features, k))
        return Sums(zeros, zeros + LEFT_OUT, zeros, weighted_rows, soft_logits)

    def _with_slab(self, sums: Sums, hidden: mx.array, rows: slice, first_id: int, slab: Module) -> Sums:
        logits = logits_of(hidden, slab, self.softcap)
        size = logits.shape[1]
        is_target = self.targets[rows, None] == mx.arange(first_id, first_id + size)
        others = mx.where(is_target, LEFT_OUT, logits)
        max_logit = mx.maximum(sums.max_logit, others.max(-1, keepdims=True))
        rescale = mx.exp(sums.max_logit - max_logit)
        exps = mx.exp(others - max_logit)
        weighted_rows = sums.weighted_rows
        if self.sums_rows:
            logits_grad = times_slope(exps, logits, self.softcap).astype(hidden.dtype)
            weighted_rows = rescale * weighted_rows + matmul_backward(logits_grad, slab, columns=hidden.shape[-1])
        soft_logits = sums.soft_logits
        if self.soft_ids is not None:
            columns = _columns(self.soft_ids[rows], first_id, size)
            in_slab = mx.take_along_axis(logits, mx.minimum(columns, size - 1), -1)
            soft_logits = mx.where(columns < size, in_slab, soft_logits)
        return Sums(
            target_logit=sums.target_logit + mx.where(is_target, logits, 0).sum(-1, keepdims=True),
            max_logit=max_logit,
            sum_of_exps=rescale * sums.sum_of_exps + exps.sum(-1, keepdims=True),
            weighted_rows=weighted_rows,
            soft_logits=soft_logits,
        )


class SoftGradient:
    """The gradient of sum(grad_weights * soft targets' cross entropies), from a second read of the head."""

    def __init__(self, softmax: OnlineSoftmax, grad_weights: mx.array) -> None:
        self.softmax = softmax
        self.on_targets, self.on_softmax, self.factor = soft_target_grads(
            softmax.scores().cross_entropies, grad_weights
        )
        self.grads = [mx.zeros(()) for _ in softmax.chunks]  # over the slabs so far, without the factor

    def add_slab(self, first_id: int, slab: Module) -> list[mx.array]:
        """As `OnlineSoftmax.add_slab`."""
        softmax = self.softmax
        assert softmax.soft_ids is not None
        for number, (rows, sums) in enumerate(zip(softmax.chunks, softmax.sums, strict=True)):
            hidden = depends(softmax.hidden[rows], self.grads[max(number - 1, 0) : number])
            logits = logits_of(hidden, slab, softmax.softcap)
            grad = self.on_softmax[rows] * mx.exp(logits - _log_normalizer(sums))
            # The targets of other slabs go to a spare column.
            columns = _columns(softmax.soft_ids[rows], first_id, logits.shape[1])
            grad = mx.put_along_axis(mx.pad(grad, [(0, 0), (0, 1)]), columns, self.on_targets[rows], -1)[:, :-1]
            grad = times_slope(grad, logits, softmax.softcap).astype(hidden.dtype)
            self.grads[number] += matmul_backward(grad, slab, columns=hidden.shape[-1]).astype(mx.float32)
        return self.grads

    def hidden_grad(self) -> mx.array:
        return (mx.concatenate(self.grads) * self.factor).astype(self.softmax.hidden.dtype)


def _columns(ids: mx.array, first_id: int, size: int) -> mx.array:
    """Where the ids are in a slab. Those that are not in it get its size."""
    columns = ids - first_id
    return mx.where((columns >= 0) & (columns < size), columns, size)


def _log_normalizer(sums: Sums) -> mx.array:
    return mx.logaddexp(sums.max_logit + mx.log(sums.sum_of_exps), sums.target_logit)
