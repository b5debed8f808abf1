"""Cross entropy a chunk of positions at a time, so that the full logits never exist."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.backends.engine import ExecutionConfig
from homespun.backends.torch.arrays import to_device, to_numpy
from homespun.backends.torch.kernels import head_loss
from homespun.backends.torch.kernels.plain import soft_cap_
from homespun.data.batching import Batch, LossTargets
from homespun.storage.safetensors_io import Array


class Head(NamedTuple):
    """The map from hidden states to logits: `soft_cap(scale * (hidden @ weight.T + bias))`.

    It stays outside autograd. The loss adds to its gradients directly, which are None if it is frozen.
    """

    weight: Tensor  # (vocab_size, width), in the type to compute in
    weight_grad: Tensor | None
    bias: Tensor | None = None  # (vocab_size,)
    bias_grad: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None


@torch.no_grad()
def batch_loss(
    hidden: Tensor, head: Head, batch: Batch, scale: float, execution: ExecutionConfig
) -> tuple[Tensor, Tensor]:
    """A micro-batch's loss, and the gradient of `scale` times it by `hidden`, which has a row for each loss target."""
    targets = batch.loss_targets()
    if batch.weigh and head.weight_grad is None and not targets.soft:
        # Nothing is accumulated, and each position's gradient is linear in its weight. So the weights can come last.
        ones = hidden.new_ones((len(hidden), 1), dtype=torch.float32)
        losses, grad = chunked_loss(hidden, head, target_ids(targets, hidden.device), ones, execution)
        targets = weighed_targets(batch, losses)
        grad.mul_(scaled_weights(targets, scale, hidden.device))
        return weighted_sum(losses, targets, execution.loss_chunk), grad
    if batch.weigh:
        targets = weighed_targets(batch, chunked_scores(hidden, head, targets, execution.loss_chunk)[:, :-1])
    scales = scaled_weights(targets, scale, hidden.device)
    losses, grad = chunked_loss(hidden, head, target_ids(targets, hidden.device), scales, execution)
    return weighted_sum(losses, targets, execution.loss_chunk), grad


@torch.no_grad()
def chunked_loss(
    hidden: Tensor, head: Head, targets: Tensor, scales: Tensor, execution: ExecutionConfig
) -> tuple[Tensor, Tensor]:
    """The cross entropies, and the gradient of `sum(scales * cross entropies)` by `hidden`.

    `hidden` is (positions, width), and the others are (positions, targets of each). Each chunk's gradient is taken
    while its logits are at hand, so they are neither kept nor computed twice.
    """
    inputs, matrix = _as_one_product(hidden, head)
    matrix_grad = head.weight_grad
    if head.bias_grad is not None:
        matrix_grad = torch.zeros(matrix.shape, device=matrix.device)

    kernel = head_loss.linear_soft_cross_entropy
    if targets.shape[1] == 1:
        kernel, targets = head_loss.linear_cross_entropy, targets[:, 0]
    losses = torch.empty_like(scales)
    grads = []
    for rows in _chunks(len(hidden), execution.loss_chunk):
        losses[rows], grad = kernel(
            inputs[rows], matrix, matrix_grad, targets[rows], scales[rows], head.soft_cap, execution.compile
        )
        grads.append(grad)

    if head.bias_grad is not None:
        assert head.weight_grad is not None and matrix_grad is not None
        head.weight_grad.add_(matrix_grad[:, :-1])
        head.bias_grad.add_(matrix_grad[:, -1])
    grad_hidden = torch.cat(grads)[:, : hidden.shape[1]].to(hidden.dtype)
    if head.scale != 1:
        grad_hidden *= head.scale
    return losses, grad_hidden


@torch.no_grad()
def chunked_scores(hidden: Tensor, head: Head, targets: LossTargets, chunk: int) -> Tensor:
    """For each position, the cross entropy of each of its targets, and last a 1 if its own is the likeliest token."""
    own = to_device(targets.targets, hidden.device)[:, None]
    ids = target_ids(targets, hidden.device) if targets.soft else own
    inputs, matrix = _as_one_product(hidden, head)
    # A small result kept from each chunk would pin that chunk's freed logits in glibc's heap.
    scores = hidden.new_empty((len(hidden), ids.shape[1] + 1), dtype=torch.float32)
    for rows in _chunks(len(hidden), chunk):
        scores[rows, :-1], scores[rows, -1] = head_loss.linear_scores(
            inputs[rows], matrix, own[rows], ids[rows] if targets.soft else None, head.soft_cap
        )
    return scores


def chunked_top(hidden: Tensor, head: Head, k: int, chunk: int) -> tuple[Tensor, Tensor]:
    """The ids and the log-probabilities of each position's `k` likeliest tokens."""
    inputs, matrix = _as_one_product(hidden, head)
    ids = hidden.new_empty((len(hidden), k), dtype=torch.int32)
    log_probs = torch.empty_like(ids, dtype=torch.float32)
    for rows in _chunks(len(hidden), chunk):
        log_probs[rows], ids[rows] = head_loss.log_probs(inputs[rows], matrix, head.soft_cap).topk(k)
    return ids, log_probs


def target_ids(targets: LossTargets, device: torch.device) -> Tensor:
    """(positions, targets of each), as is `scaled_weights`."""
    return to_device(targets.soft.ids if targets.soft else targets.targets[:, None], device)


def scaled_weights(targets: LossTargets, scale: float, device: torch.device) -> Tensor:
    weights = targets.scaled_weights(scale)
    return to_device(weights if targets.soft else weights[:, None], device)


def weighed_targets(batch: Batch, losses: Tensor) -> LossTargets:
    """With the weights that `batch.weigh` gives for these (positions, targets of each). This waits for the device."""
    assert batch.weigh
    return batch.with_weights(batch.weigh(read_losses(to_numpy(losses), batch))).loss_targets()


def read_losses(losses: Array, batch: Batch) -> Array:
    """From (positions, targets of each) to the shape that `Engine.score` gives."""
    losses = losses[: batch.loss_targets().real]
    return losses if batch.soft_targets else losses[:, 0]


def weighted_sum(losses: Tensor, targets: LossTargets, chunk: int) -> Tensor:
    """Another order of the sum than by chunks would change the last bit of a resumed run's losses."""
    products = losses * scaled_weights(targets, 1, losses.device)
    return sum((part.sum() for part in products.split(chunk)), products.new_zeros(()))


def full_logits(hidden: Tensor, head: Head) -> Tensor:
    """(positions, vocab_size) in float32, for the few positions that generation needs."""
    inputs, matrix = _as_one_product(hidden, head)
    return soft_cap_((inputs @ matrix.T).float(), head.soft_cap)


def _as_one_product(hidden: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Fold the bias into the matrix as one more feature, and the scale into the inputs, so the kernels need neither."""
    matrix = head.weight
    if head.bias is not None:
        hidden = F.pad(hidden, (0, 1), value=1)
        matrix = torch.cat([matrix, head.bias[:, None]], 1)
    if head.scale != 1:
        hidden = hidden * head.scale
    return hidden.to(matrix.dtype), matrix


def _chunks(positions: int, chunk: int) -> list[slice]:
    """A micro-batch that trains on nothing has one empty chunk, so that its gradient has the right shape."""
    return [slice(start, start + chunk) for start in range(0, max(positions, 1), chunk)]
