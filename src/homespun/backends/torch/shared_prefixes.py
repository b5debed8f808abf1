"""A micro-batch whose sequences begin alike, as a pair's answers do with their prompt, or chats with a system prompt.

The activations have a row for each distinct token. Only a mixer needs whole sequences, so its inputs are gathered into
those, and the rows of the distinct tokens are taken from its output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.checkpointing import checkpoint_if_trained, is_recomputing
from homespun.data.batching import DistinctTokens


class SharedPrefixes:
    def __init__(self, distinct: DistinctTokens, lengths: tuple[int, ...], device: torch.device) -> None:
        """`lengths` are those of the shared prefixes, as `Batch.shared` has them."""
        self.lengths = np.array(lengths, np.int32)
        self.indices = to_device(distinct.indices, device)
        self.inverse = to_device(distinct.inverse, device)
        # The tokens in the order of the distinct ones that stand for them, and where those of each begin.
        order = np.argsort(distinct.inverse, kind="stable")
        self.order = to_device(order, device)
        self.offsets = to_device(np.searchsorted(distinct.inverse[order], np.arange(len(distinct.indices))), device)

    def sum_repeats(self, by_token: Tensor) -> Tensor:
        """This gathers, where `index_add` would scatter, so that a GPU adds in the same order every time."""
        sums = F.embedding_bag(self.order, by_token.flatten(1), self.offsets, mode="sum")
        return sums.unflatten(1, by_token.shape[1:])


def mix(
    shared: SharedPrefixes | None,
    mixer: Callable[..., Tensor],
    by_token: Sequence[Tensor],
    weights: Sequence[Tensor | None] = (),
) -> Tensor:
    """`mixer(*by_token, *weights)`, for a mixer that takes and gives a row for every token of every sequence.

    With shared prefixes it is checkpointed, so that what the backward pass keeps does not grow with the repeats.
    """
    if shared is None:
        return mixer(*by_token, *weights)
    count = len(by_token)

    def run(*tensors: Tensor | None) -> tuple[Tensor]:
        whole = [_Repeat.apply(x, shared) for x in tensors[:count]]
        return (mixer(*whole, *tensors[count:]).index_select(0, shared.indices),)

    if is_recomputing():  # the whole layer's backward pass is next
        return run(*by_token, *weights)[0]
    return checkpoint_if_trained(run, *by_token, *weights)[0]


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shared: SharedPrefixes) -> Tensor:
        ctx.shared = shared
        return x.index_select(0, shared.inverse)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.shared.sum_repeats(grad), None
