"""A gradient in buckets, which are summed across processes in host memory, one after the other.

The buckets follow from the model alone. So all processes send the same values in the same order, whatever their back
end, and whether they send them during the backward pass or after it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from homespun.model.spec import EMBEDDING, ModelSpec
from homespun.model.tensors import decoder_layer_index
from homespun.storage.safetensors_io import Array

# A bucket that is sent early leaves less to wait for at the end, but each costs the link's latency. So a small gradient
# is cut in about four, within these bounds on a bucket's values: 2 and 8 MB of float32.
FEWEST_BUCKETS = 4
MIN_VALUES = 2**19
MAX_VALUES = 2**21

NO_LAYER = -1  # of a gradient that is complete only at the end of the backward pass

AllReduce = Callable[[Array], object]  # sums a flat float32 array across the processes, in place
SumBucket = Callable[
    [AllReduce], None
]  # replaces one bucket of an engine's gradient by its sum. Any thread may call it


class Bucket(NamedTuple):
    names: tuple[str, ...]  # of trained tensors. One that is too large for a bucket is alone in its own
    layer: int  # their gradients are complete once the backward pass has left this layer


def gradient_buckets(model_spec: ModelSpec, min_values: int = MIN_VALUES) -> list[Bucket]:
    """In the order in which a backward pass completes them."""
    trained = model_spec.trained
    total = sum(spec.size for spec in trained.values())
    capacity = min(max(total // FEWEST_BUCKETS, min_values), MAX_VALUES)
    layers = {name: _completing_layer(name, model_spec) for name in reversed(trained)}

    groups: list[list[str]] = []
    filled = 0
    for name in sorted(layers, key=lambda name: -layers[name]):
        if not groups or filled + trained[name].size > capacity:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += trained[name].size
    return [Bucket(tuple(names), layers[names[-1]]) for names in groups]


def _completing_layer(name: str, model_spec: ModelSpec) -> int:
    config = model_spec.config
    is_own_head = name == f"{model_spec.head}.weight" and model_spec.head != EMBEDDING
    if is_own_head or name == f"{config.final_norm}.weight":
        return config.num_layers - 1
    layer = decoder_layer_index(name)
    return NO_LAYER if layer is None else layer


def pieces(gradients: Sequence[Any]) -> list[Sequence[Any]]:
    """What goes in each all-reduce, of a bucket's flat arrays or tensors: all of them, or a slice of a large one."""
    if len(gradients) > 1:
        return [gradients]
    [gradient] = gradients
    return [[gradient[start : start + MAX_VALUES]] for start in range(0, len(gradient), MAX_VALUES)]


def sum_in_place(gradients: Sequence[Array], all_reduce: AllReduce) -> None:
    """Sum a bucket's contiguous arrays across the processes. They travel as float32, whatever their type."""
    for piece in pieces([gradient.reshape(-1) for gradient in gradients]):
        joined = np.concatenate(piece, dtype=np.float32)
        all_reduce(joined)
        start = 0
        for gradient in piece:
            gradient[:] = joined[start : start + len(gradient)]
            start += len(gradient)
