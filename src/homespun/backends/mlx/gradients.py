"""The forward and backward pass of one micro-batch. This is the one place where a model meets the loss."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from homespun.backends.mlx.experts import add_probability_grads
from homespun.backends.mlx.loss import chunked_loss, loss_before_weights
from homespun.backends.mlx.micro_batch import MicroBatch, Weigh
from homespun.backends.mlx.model import ForwardOptions, Model, ModelOutput, Weights


def accumulate(
    model: Model,
    head: str,
    options: ForwardOptions,
    loss_chunk: int,
    weigh: Weigh | None,
    weights: Weights,
    grads: Weights,
    loss: mx.array,
    batch: MicroBatch,
) -> tuple[mx.array, Weights]:
    """The loss and the gradients so far, plus this micro-batch's. `head` names the head's module.

    A tensor that has no sum in `grads` gets this micro-batch's gradient alone.
    Without `weigh` this is a pure function of its last four arguments, so that it can be compiled.

    With `weigh`, the graph of both passes is built first, and then the forward pass is evaluated. An evaluation while
    MLX differentiates would keep every intermediate array, and not only those that the backward pass reads.
    """
    options = with_router_grads(options, batch)
    evaluate_cross_entropies: Callable[[], mx.array]

    def surrogate(inputs: Weights) -> tuple[mx.array, mx.array, mx.array | None]:
        """The chunked loss computes its own gradients, so MLX must differentiate only as far as the hidden states.

        The gradient of sum(hidden * hidden_grad) by `hidden` is `hidden_grad`, so differentiating that sum passes the
        loss's gradient on to the layers. The other two results are only carried along.
        """
        nonlocal evaluate_cross_entropies
        output = model.forward(weights | inputs, batch["tokens"], batch["positions"], batch["noise"], options)
        detached = output._replace(hidden=mx.stop_gradient(output.hidden))
        head_grad = _initial_head_grad(grads, head, output)
        if weigh:
            result, evaluate_cross_entropies = loss_before_weights(detached, batch, head_grad, loss_chunk)
        else:
            result = chunked_loss(detached, batch, head_grad, loss_chunk)
        return (output.hidden * mx.stop_gradient(result.hidden_grad)).sum(), result.loss, result.head_grad

    inputs = model.differentiable_inputs(weights, batch["tokens"])
    (_, batch_loss, head_grad), input_grads = mx.value_and_grad(surrogate)(inputs)
    if weigh:
        weigh(evaluate_cross_entropies())
    new_grads = _with_head_grad(grads, head, head_grad)
    new_grads = model.add_gradients(new_grads, input_grads, batch["tokens"])
    return loss + batch_loss, new_grads


def with_router_grads(options: ForwardOptions, batch: MicroBatch) -> ForwardOptions:
    """The options of a pass that adds the load-balancing loss's gradient, if the batch has one."""
    if batch["balanced"] is None or batch["router_grads"] is None:
        return options
    hook = partial(add_probability_grads, counted=batch["balanced"], grads=batch["router_grads"])
    return options._replace(on_routing=hook)


def _initial_head_grad(grads: Weights, head: str, output: ModelOutput) -> mx.array | None:
    """What the loss adds the head's gradient to. Where it can, that is the running sum, which saves a large array."""
    if f"{head}.weight" not in grads:
        return None
    if f"{head}.bias" in grads:  # the loss's head has one more column than the weight
        return mx.zeros(output.head["weight"].shape)
    return grads[f"{head}.weight"]


def _with_head_grad(grads: Weights, head: str, head_grad: mx.array | None) -> Weights:
    """The counterpart of `_initial_head_grad`."""
    if head_grad is None:
        return grads
    weight = f"{head}.weight"
    bias = f"{head}.bias"
    if bias in grads:
        return grads | {weight: grads[weight] + head_grad[:, :-1], bias: grads[bias] + head_grad[:, -1]}
    return grads | {weight: head_grad}
