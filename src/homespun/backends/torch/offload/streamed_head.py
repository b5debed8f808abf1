"""The loss, scores and logits under a head that comes a slab of the vocabulary at a time.

The softmax is taken online, as in flash attention, with the head's rows as both keys and values. So one reading of the
head gives the loss and its gradient. Each target is kept apart from the other tokens. Where it is nearly certain, its
gradient would otherwise be a small difference of two rounded terms.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.fused_linear import matrix_product, unpacked
from homespun.backends.torch.kernels.plain import cap_slope, normalized, soft_cap_
from homespun.backends.torch.loss import scaled_weights, target_ids
from homespun.backends.torch.offload.weight_stream import WeightStream
from homespun.data.batching import LossTargets

LOWEST = -1e30  # finite, so that a slab that holds only the target gives no NaN


class OnlineSoftmax:
    """For one micro-batch. `hidden` is (positions, width). Only training needs the weights of soft targets at once."""

    def __init__(
        self, hidden: Tensor, targets: LossTargets, soft_cap: float | None, chunk: int, training: bool
    ) -> None:
        self.hidden = hidden
        self.targets = to_device(targets.targets, hidden.device)[:, None]
        self.soft_cap = soft_cap
        self.chunks = _chunks(hidden, chunk)
        self.training = training
        self.target_logits = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        # Over the other tokens so far: the largest logit, and the sum of exp(logit - maximum).
        self.maxima = torch.full_like(self.target_logits, LOWEST)
        self.sums = torch.zeros_like(self.target_logits)
        if training:
            self.target_rows = torch.zeros_like(hidden)  # of the head
            self.row_sums = torch.zeros_like(hidden, dtype=torch.float32)  # the other rows, weighted as in `sums`
        self.soft = _SoftTargets(hidden, targets, training) if targets.soft else None

    def add_slab(self, token_ids: range, matrix: Tensor) -> None:
        columns, is_inside = _columns(self.targets, token_ids)
        for rows in self.chunks:
            logits = _slab_logits(self.hidden[rows], matrix, self.soft_cap)
            slopes = cap_slope(logits, self.soft_cap) if self.soft_cap and self.training else None
            if self.soft:
                self.soft.add_chunk(rows, token_ids, logits, slopes, matrix)
            self._add_chunk(rows, logits, slopes, matrix, columns[rows], is_inside[rows])
            del logits, slopes  # before the next chunk's are made

    def losses(self) -> Tensor:
        """(positions, targets of each)."""
        losses = self._own_losses()
        return losses + (self.target_logits - self.soft.logits) if self.soft else losses

    def scores(self) -> Tensor:
        """As `chunked_scores` gives them."""
        return torch.cat([self.losses(), (self.target_logits > self.maxima).float()], 1)

    def loss_and_grad(self, targets: LossTargets, scale: float) -> tuple[Tensor, Tensor]:
        """As `batch_loss` gives them. This uses up the sums."""
        device = self.hidden.device
        scales = scaled_weights(targets, scale, device)
        total = scales.sum(1, keepdim=True)
        losses = self._own_losses()
        # The gradient by the logits is each other token's probability, and at the target minus the sum of those.
        # With soft targets it is the probability there too, and their weights are taken off afterwards.
        to_probability = torch.exp(self.maxima - self.target_logits - losses) * total
        at_target = torch.exp(-losses) * total if self.soft else -to_probability * self.sums
        if self.soft_cap:
            at_target *= cap_slope(self.target_logits, self.soft_cap)
        grad = self.target_rows
        for rows in self.chunks:
            summed = self.row_sums[rows].mul_(to_probability[rows]).addcmul_(grad[rows], at_target[rows])
            if self.soft:
                summed.addcmul_(self.soft.row_sums[rows], self.soft.sizes[rows], value=-scale)
            grad[rows] = summed
        return (self.losses() * scaled_weights(targets, 1, device)).sum(), grad

    def _add_chunk(
        self, rows: slice, logits: Tensor, slopes: Tensor | None, matrix: Tensor, columns: Tensor, is_inside: Tensor
    ) -> None:
        """Each position's target is at one of these `columns` of its logits, if it is inside this slab at all."""
        picked = logits.gather(1, columns)
        self.target_logits[rows] = picked.where(is_inside, self.target_logits[rows])
        logits.scatter_(1, columns, picked.masked_fill(is_inside, -torch.inf))

        maxima = torch.maximum(self.maxima[rows], logits.amax(1, keepdim=True))
        decay = torch.exp(self.maxima[rows] - maxima)
        powers = logits.sub_(maxima).exp_()
        self.maxima[rows] = maxima
        self.sums[rows].mul_(decay).add_(powers.sum(1, keepdim=True))
        if not self.training:
            return
        if slopes is not None:
            powers *= slopes
        row_sums = self.row_sums[rows]
        torch.addcmul(kernels.matmul(powers.to(matrix.dtype), matrix), row_sums, decay, out=row_sums)
        target_rows = self.target_rows[rows]
        torch.where(is_inside, matrix.index_select(0, columns[:, 0]), target_rows, out=target_rows)

    def _own_losses(self) -> Tensor:
        others = self.maxima + self.sums.log() - self.target_logits  # the log of their odds against the target
        return torch.logaddexp(others, torch.zeros_like(others))


class _SoftTargets:
    """Their logits, and in training the sum of their rows of the head, each times its share of the weights."""

    def __init__(self, hidden: Tensor, targets: LossTargets, training: bool) -> None:
        self.ids = target_ids(targets, hidden.device)
        self.logits = torch.zeros_like(self.ids, dtype=torch.float32)
        self.training = training
        if training:
            self.shares, self.sizes = normalized(scaled_weights(targets, 1, hidden.device))
            self.row_sums = torch.zeros_like(hidden, dtype=torch.float32)

    def add_chunk(self, rows: slice, token_ids: range, logits: Tensor, slopes: Tensor | None, matrix: Tensor) -> None:
        columns, is_inside = _columns(self.ids[rows], token_ids)
        self.logits[rows] = logits.gather(1, columns).where(is_inside, self.logits[rows])
        if not self.training:
            return
        shares = self.shares[rows] * is_inside
        if slopes is not None:
            shares *= slopes.gather(1, columns)
        by_token = torch.zeros_like(logits, dtype=matrix.dtype).scatter_add_(1, columns, shares.to(matrix.dtype))
        self.row_sums[rows] += kernels.matmul(by_token, matrix)


class OnlineTop:
    """The `k` likeliest tokens of each of a micro-batch's positions."""

    def __init__(self, hidden: Tensor, k: int, soft_cap: float | None, chunk: int) -> None:
        self.hidden = hidden
        self.soft_cap = soft_cap
        self.chunks = _chunks(hidden, chunk)
        self.ids = hidden.new_zeros(len(hidden), k, dtype=torch.int32)
        self.logits = torch.full_like(self.ids, LOWEST, dtype=torch.float32)
        self.log_sums = self.logits[:, :1].clone()

    def add_slab(self, token_ids: range, matrix: Tensor) -> None:
        k = self.ids.shape[1]
        for rows in self.chunks:
            logits = _slab_logits(self.hidden[rows], matrix, self.soft_cap)
            self.log_sums[rows] = torch.logaddexp(self.log_sums[rows], logits.logsumexp(1, keepdim=True))
            logits, columns = logits.topk(min(k, len(token_ids)))
            self.logits[rows], best = torch.cat([self.logits[rows], logits], 1).topk(k)
            self.ids[rows] = torch.cat([self.ids[rows], columns + token_ids.start], 1).gather(1, best)

    def top(self) -> tuple[Tensor, Tensor]:
        """As `chunked_top` gives them."""
        return self.ids, self.logits - self.log_sums


def read_head(stream: WeightStream, readers: Sequence[OnlineSoftmax | OnlineTop], check: Callable[[], None]) -> None:
    hidden = readers[0].hidden
    for token_ids, parts in stream.fetch_head():
        matrix = unpacked(parts, hidden.shape[1], hidden.dtype)
        for reader in readers:
            reader.add_slab(token_ids, matrix)
        del matrix  # before the next is dequantized
        check()


def streamed_logits(stream: WeightStream, hidden: Tensor) -> Tensor:
    """For the few positions that generation needs, and before any soft cap."""
    return torch.cat([matrix_product(hidden, parts) for _, parts in stream.fetch_head()], 1)


def _slab_logits(hidden: Tensor, matrix: Tensor, soft_cap: float | None) -> Tensor:
    return soft_cap_(kernels.matmul(hidden, matrix.T).float(), soft_cap)


def _columns(ids: Tensor, slab: range) -> tuple[Tensor, Tensor]:
    """Where these tokens are among a slab's logits, and whether they are in it at all."""
    offsets = ids - slab.start
    columns = offsets.clamp(0, len(slab) - 1)
    return columns, columns == offsets


def _chunks(hidden: Tensor, chunk: int) -> list[slice]:
    return [slice(start, start + chunk) for start in range(0, len(hidden), chunk)]
