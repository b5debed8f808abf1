"""Cross entropy a chunk of positions at a time, so that the full (positions, vocab_size) logits never exist."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from homespun.backends.mlx import fused
from homespun.backends.mlx.linear import Module, matmul, matmul_backward
from homespun.backends.mlx.micro_batch import MicroBatch
from homespun.backends.mlx.model import ModelOutput


class HeadLoss(NamedTuple):
    loss: mx.array
    hidden_grad: mx.array
    head_grad: mx.array | None


class Scores(NamedTuple):
    cross_entropies: mx.array  # (positions,), or with soft targets (positions, k)
    hits: mx.array  # (positions,): whether the target is the likeliest token


def logits_of(hidden: mx.array, head: Module, softcap: float | None) -> mx.array:
    """In float32, as (positions, vocab_size)."""
    return fused.soft_capped(matmul(hidden, head).astype(mx.float32), softcap)


def times_slope(grad: mx.array, logits: mx.array, softcap: float | None) -> mx.array:
    """From a gradient by the logits to one by the logits before the soft cap. The derivative of tanh is 1 - tanh**2."""
    return grad * (1 - (logits / softcap) ** 2) if softcap else grad


def chunk_slices(positions: int, chunk: int) -> list[slice]:
    return [slice(start, start + chunk) for start in range(0, positions, chunk)]


def chunked_loss(output: ModelOutput, batch: MicroBatch, head_grad: mx.array | None, chunk: int) -> HeadLoss:
    """The loss, its gradient by the hidden states, and `head_grad` plus its gradient by the head.

    The loss is sum(loss_weights * cross entropy), and the gradients are those of sum(grad_weights * cross entropy).
    Padding has a weight of 0 in both. Each chunk's gradients are written out by hand while its logits are at hand,
    because automatic differentiation would keep every chunk's logits for the backward pass.
    """
    loss = mx.zeros(())
    hidden_grads: list[mx.array] = []
    for rows in chunk_slices(len(output.hidden), chunk):
        # Evaluation is lazy. Unless each chunk waits for the one before, all their logits are held at once.
        previous_chunk = [loss, *hidden_grads[-1:]]
        if head_grad is not None:
            previous_chunk.append(head_grad)
        hidden = mx.depends(output.hidden[rows], previous_chunk)

        # The gradient by the logits is `factor`, which is (chunk, 1), times `logits_grad`, which 16 bits can hold.
        if batch["soft_ids"] is None:
            cross_entropy, logits_grad = _hard_loss(_logits(hidden, output), batch["targets"][rows], output.softcap)
            factor = batch["grad_weights"][:, None][rows]
        else:
            cross_entropy, logits_grad, factor = _soft_loss(
                _logits(hidden, output), batch["soft_ids"][rows], batch["grad_weights"][rows], output.softcap
            )
        loss = loss + (cross_entropy * batch["loss_weights"][rows]).sum()
        logits_grad = logits_grad.astype(hidden.dtype)
        hidden_grad = matmul_backward(logits_grad, output.head, columns=hidden.shape[-1])
        hidden_grads.append((hidden_grad * factor).astype(hidden.dtype))
        if head_grad is not None:
            head_grad = head_grad + logits_grad.T @ (hidden * factor).astype(hidden.dtype)
    return HeadLoss(loss, mx.concatenate(hidden_grads), head_grad)


def loss_before_weights(
    output: ModelOutput, batch: MicroBatch, head_grad: mx.array | None, chunk: int
) -> tuple[HeadLoss, Callable[[], mx.array]]:
    """The graph of `chunked_loss`, and a function that evaluates the cross entropies without reading the weights.

    Under a frozen head, a hard target's weight only scales its position's gradient, so one pass over the head serves
    both. Otherwise the logits are computed twice.
    """
    if head_grad is not None or batch["soft_ids"] is not None:
        result = chunked_loss(output, batch, head_grad, chunk)
        return result, lambda: chunked_scores(output, batch, chunk).cross_entropies

    by_chunk: list[mx.array] = []
    hidden_grads: list[mx.array] = []
    for rows in chunk_slices(len(output.hidden), chunk):
        hidden = mx.depends(output.hidden[rows], by_chunk[-1:] + hidden_grads[-1:])  # as in `chunked_loss`
        cross_entropy, logits_grad = _hard_loss(_logits(hidden, output), batch["targets"][rows], output.softcap)
        by_chunk.append(cross_entropy)
        hidden_grads.append(matmul_backward(logits_grad.astype(hidden.dtype), output.head, columns=hidden.shape[-1]))
    cross_entropies = mx.concatenate(by_chunk)
    unweighted_grad = mx.concatenate(hidden_grads)

    def evaluate() -> mx.array:
        mx.eval(cross_entropies, unweighted_grad)
        return cross_entropies

    loss = (cross_entropies * batch["loss_weights"]).sum()
    hidden_grad = (unweighted_grad * batch["grad_weights"][:, None]).astype(output.hidden.dtype)
    return HeadLoss(loss, hidden_grad, None), evaluate


def soft_target_grads(cross_entropies: mx.array, weights: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """The gradient of sum(weights * cross entropies) by the logits, in three parts. Both are (positions, k).

    They are its values at the soft targets, its multiple of the softmax elsewhere, and a factor on both that leaves
    them at most 1 in size. They are formed in float32, because large weights may nearly cancel.
    """
    total = weights.sum(-1, keepdims=True)
    on_targets = total * mx.exp(-cross_entropies) - weights
    largest = mx.maximum(mx.abs(total), mx.abs(on_targets).max(-1, keepdims=True))
    divisor = mx.where(largest > 0, largest, 1)
    return on_targets / divisor, total / divisor, largest


def _is_fused(softcap: float | None) -> bool:
    return not softcap and fused.gpu_uses("mlx_cross_entropy")


def _logits(hidden: mx.array, output: ModelOutput) -> mx.array:
    """As `_hard_loss` takes them."""
    return matmul(hidden, output.head) if _is_fused(output.softcap) else logits_of(hidden, output.head, output.softcap)


def _hard_loss(logits: mx.array, targets: mx.array, softcap: float | None) -> tuple[mx.array, mx.array]:
    return _fused_cross_entropy(logits, targets) if _is_fused(softcap) else _cross_entropy(logits, targets, softcap)


def _soft_loss(
    logits: mx.array, ids: mx.array, weights: mx.array, softcap: float | None
) -> tuple[mx.array, mx.array, mx.array]:
    """The cross entropies, and their weighted sum's gradient by the logits, with its factor apart.

    The first soft target's own loss gives the normalizer and the softmax, so the fused kernel serves here too.
    """
    soft_logits = mx.take_along_axis(logits, ids, -1).astype(mx.float32)
    first, first_grad = _hard_loss(mx.depends(logits, [soft_logits]), ids[:, 0], softcap)
    cross_entropies = first[:, None] + (soft_logits[:, :1] - soft_logits)
    on_targets, on_softmax, factor = soft_target_grads(cross_entropies, weights)
    on_targets = times_slope(on_targets, soft_logits, softcap).astype(first_grad.dtype)
    logits_grad = mx.put_along_axis(first_grad * on_softmax.astype(first_grad.dtype), ids, on_targets, -1)
    return cross_entropies, logits_grad, factor


def _fused_cross_entropy(logits: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
    """As `_cross_entropy`, in two kernels that sum in float32 and make no float32 copy of the logits."""
    [cross_entropy], [logits_grad] = mx.vjp(
        lambda logits: mx.fast.cross_entropy(logits, targets), [logits], [mx.ones(targets.shape)]
    )
    return cross_entropy, logits_grad


def _cross_entropy(logits: mx.array, targets: mx.array, softcap: float | None) -> tuple[mx.array, mx.array]:
    """Each position's cross entropy, and its gradient by the logits as they were before the soft cap."""
    max_logit = logits.max(-1, keepdims=True)
    target_logit = mx.take_along_axis(logits, targets[:, None], -1)
    # With the target's logit read first, nothing else needs the logits, and MLX can reuse their buffer.
    exps = mx.exp(mx.depends(logits, [target_logit]) - max_logit)
    sum_of_exps = exps.sum(-1, keepdims=True)
    cross_entropy = mx.log(sum_of_exps) + max_logit - target_logit

    # The gradient by the logits is their softmax, less 1 at the target.
    logits_grad = (exps / sum_of_exps).at[mx.arange(len(targets)), targets].add(-1)
    return cross_entropy.squeeze(-1), times_slope(logits_grad, logits, softcap)


def chunked_scores(output: ModelOutput, batch: MicroBatch, chunk: int) -> Scores:
    """This evaluates them, a chunk at a time."""
    scores = []
    for rows in chunk_slices(len(output.hidden), chunk):
        soft_ids = None if batch["soft_ids"] is None else batch["soft_ids"][rows]
        logits = logits_of(output.hidden[rows], output.head, output.softcap)
        scores.append(_scores(logits, batch["targets"][rows], soft_ids))
        del logits  # or they would outlive the evaluation
        mx.eval(scores[-1])
    return Scores._make(mx.concatenate(list(pieces)) for pieces in zip(*scores, strict=True))


def _scores(logits: mx.array, targets: mx.array, soft_ids: mx.array | None) -> Scores:
    log_normalizer = mx.logsumexp(logits, -1, keepdims=True)
    target_logit = mx.take_along_axis(logits, targets[:, None], -1)
    # A tie is no hit, or a model that gives every token the same logit would be always right.
    hits = (logits >= target_logit).sum(-1) == 1
    if soft_ids is None:
        return Scores((log_normalizer - target_logit)[:, 0], hits)
    return Scores(log_normalizer - mx.take_along_axis(logits, soft_ids, -1), hits)
