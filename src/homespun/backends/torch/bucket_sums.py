"""Handing buckets of the gradient to the thread that sums them, while the backward pass goes on."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from homespun.backends.gradient_buckets import MAX_VALUES, AllReduce, SumBucket, pieces, sum_in_place
from homespun.backends.torch.arrays import to_numpy
from homespun.backends.torch.offload.copies import AsyncCopies, Event


def sum_on_cpu(gradients: Sequence[Tensor]) -> SumBucket:
    """NumPy sees the gradient's own memory."""
    return partial(sum_in_place, [to_numpy(gradient) for gradient in gradients])


class SumsFromCard:
    """A bucket goes to pinned memory and back on a second stream, so the computing stream never waits for it.

    All the waiting is done by the thread that sums. Nothing is allocated on the card.
    """

    def __init__(self, device: torch.device) -> None:
        copies = AsyncCopies(device)
        self.device = device
        self.stream = copies.stream
        self.staging = copies.host_bytes(4 * MAX_VALUES).view(torch.float32)

    def __call__(self, gradients: Sequence[Tensor]) -> SumBucket:
        """The kernels that complete these gradients have been queued."""
        computed = torch.cuda.Event(blocking=True)  # its waiter sleeps, where by default it would spin
        computed.record(torch.cuda.current_stream(self.device))
        return partial(self._sum, gradients, computed)

    def _sum(self, gradients: Sequence[Tensor], computed: Event, all_reduce: AllReduce) -> None:
        computed.synchronize()
        for on_card in pieces([gradient.view(-1) for gradient in gradients]):
            sizes = [len(gradient) for gradient in on_card]
            places = self.staging[: sum(sizes)].split(sizes)
            # Each keeps its type, as a copy that converts would need memory on the card.
            on_host = [
                place.view(gradient.dtype)[: len(gradient)] for place, gradient in zip(places, on_card, strict=True)
            ]
            self._copy(on_host, on_card)
            sum_in_place([to_numpy(tensor) for tensor in on_host], all_reduce)
            self._copy(on_card, on_host)

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        with torch.cuda.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self.stream.synchronize()
