"""A micro-batch on the device, and how it gets its weights in the middle of a pass."""

from collections.abc import Callable
from functools import partial
from typing import TypedDict

import mlx.core as mx

from homespun.backends.mlx.arrays import as_rows, overwrite, to_numpy
from homespun.backends.mlx.model import ForwardOptions
from homespun.data.batching import Batch, LossTargets
from homespun.storage.safetensors_io import Array

# Takes the padded cross entropies, and writes the weights that follow from them into a MicroBatch's own arrays.
Weigh = Callable[[mx.array], None]


class MicroBatch(TypedDict):
    """It is a dictionary because `mx.compile` takes only plain containers."""

    tokens: mx.array  # (rows, length)
    noise: mx.array | None  # (rows, length), with LoRA dropout only
    positions: mx.array  # (positions,), as are the targets: see LossTargets
    targets: mx.array
    soft_ids: mx.array | None  # (positions, k)
    loss_weights: mx.array  # one for each target, or for each soft target
    grad_weights: mx.array  # the loss weights times the step's scale
    balanced: mx.array | None  # (rows, length). It and the next are for the load-balancing loss only: see Batch
    router_grads: mx.array | None


def to_device(batch: Batch, options: ForwardOptions, scale: float, dropout: bool) -> MicroBatch:
    loss_targets = batch.loss_targets()
    return MicroBatch(
        tokens=token_ids(batch, options),
        noise=as_rows(batch, batch.noise()) if dropout else None,
        positions=mx.array(loss_targets.positions),
        targets=mx.array(loss_targets.targets),
        soft_ids=mx.array(loss_targets.soft.ids) if loss_targets.soft else None,
        loss_weights=mx.array(_loss_weights(loss_targets)),
        grad_weights=mx.array(loss_targets.scaled_weights(scale)),
        balanced=None if batch.router_grads is None else balanced_counts(batch),
        router_grads=None if batch.router_grads is None else mx.array(batch.router_grads),
    )


def token_ids(batch: Batch, options: ForwardOptions) -> mx.array:
    return options.images.token_ids if options.images else as_rows(batch, batch.inputs)


def balanced_counts(batch: Batch) -> mx.array:
    """(rows, length): how many of `batch.balanced_tokens` each computed token stands for."""
    if distinct := batch.distinct_tokens():
        return mx.array(distinct.total(batch.balanced_tokens())[None])
    return as_rows(batch, batch.balanced_tokens())


def weigher(batch: Batch, micro_batch: MicroBatch, scale: float) -> Weigh | None:
    """None for a batch that has its weights already."""
    return partial(_weigh, batch, micro_batch, scale) if batch.weigh else None


def _weigh(batch: Batch, micro_batch: MicroBatch, scale: float, cross_entropies: mx.array) -> None:
    assert batch.weigh
    weights = batch.weigh(to_numpy(cross_entropies)[: batch.loss_targets().real])
    loss_targets = batch.with_weights(weights).loss_targets()
    overwrite(micro_batch["loss_weights"], _loss_weights(loss_targets))
    overwrite(micro_batch["grad_weights"], loss_targets.scaled_weights(scale))


def _loss_weights(loss_targets: LossTargets) -> Array:
    return loss_targets.soft.weights if loss_targets.soft else loss_targets.weights
