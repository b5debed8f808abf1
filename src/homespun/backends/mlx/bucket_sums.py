"""Evaluating a backward pass in stages, so that another thread can sum each stage's gradients during the next.

That thread never touches an array of MLX's. It gets NumPy's views of buffers whose work has ended, and writes the sums
into those. So no stream of the model's depends on the network, and Metal has nothing to time out on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import mlx.core as mx
import numpy as np

from homespun.backends.gradient_buckets import Bucket, SumBucket, sum_in_place
from homespun.backends.mlx.arrays import to_numpy
from homespun.backends.mlx.model import Weights
from homespun.backends.mlx.optimizer import Parameters
from homespun.storage.safetensors_io import Array


def evaluate_in_buckets(
    trained: Parameters,
    loss: mx.array,
    grads: Weights,
    buckets: Sequence[Bucket],
    on_complete: Callable[[SumBucket], None],
) -> None:
    """In place of `trained.take_gradients(grads)` and their evaluation."""
    for name in trained.unstacked_grads():
        grads[name] = trained.grads[name] = mx.contiguous(grads[name])
    stacks = [array for stack, array in trained.grads.items() if not trained.grad_stacks.is_alone(stack)]
    mx.async_eval(stacks)  # the sums of the earlier micro-batches, or zeros

    def submit(stage: list[Bucket]) -> None:
        # Of the arrays that MLX is asked for together, it computes the last first.
        mx.async_eval(loss, [grads[name] for bucket in reversed(stage) for name in reversed(bucket.names)])

    stages = [list(stage) for _, stage in groupby(buckets, key=lambda bucket: bucket.layer)]
    submit(stages[0])
    for stage, following in zip(stages, [*stages[1:], []], strict=True):
        submit(following)  # so that a GPU has work while this one is handed over
        for bucket in stage:
            mx.eval(stacks, [grads[name] for name in bucket.names])
            views = [_whole_gradient(trained, name, grads.pop(name)) for name in bucket.names]
            on_complete(partial(sum_in_place, views))


def _whole_gradient(trained: Parameters, name: str, grad: mx.array) -> Array:
    """The step's gradient, in the buffer that the update will read."""
    if trained.grad_stacks.is_alone(name):
        return _own_buffer(grad)
    # MLX could add to the stack only once every layer's gradient is there.
    stack, index = trained.grad_stacks.places[name]
    total = _own_buffer(trained.grads[stack])[index, ...]
    with np.errstate(invalid="ignore", over="ignore"):  # a float16 overflow, which the gradient's norm will show
        total += to_numpy(grad).astype(total.dtype)
    return total


def _own_buffer(array: mx.array) -> Array:
    view = to_numpy(array)
    assert view.flags.c_contiguous and not view.flags.owndata, "NumPy was given a copy of MLX's buffer"
    return view
