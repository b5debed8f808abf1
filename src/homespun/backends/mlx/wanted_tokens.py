"""The tokens of a micro-batch whose outputs the head reads. backends/wanted_tokens.py says which work needs no more."""

from functools import cached_property

import mlx.core as mx
import numpy as np

from homespun.backends.mlx.gather import Gather
from homespun.data.batching import Batch


class WantedTokens:
    """They make one row, in the order of the batch's LossTargets, and with their padding."""

    def __init__(self, batch: Batch) -> None:
        targets = batch.loss_targets()
        distinct = batch.distinct_tokens()
        self.indices = distinct.inverse[targets.positions] if distinct else targets.positions
        self.real = targets.real
        self.tokens = batch.computed_tokens

    def is_selected(self, x: mx.array) -> bool:
        """Whether this (rows, length, ...) has only the wanted tokens already. There are always others."""
        return x.shape[0] * x.shape[1] < self.tokens

    def select(self, x: mx.array) -> mx.array:
        """From (rows, length, ...) to (1, wanted, ...)."""
        return self._to_wanted(x.flatten(0, 1))[None]

    def select_noise(self, noise: mx.array | None) -> mx.array | None:
        return None if noise is None else mx.stop_gradient(noise).flatten()[self._to_wanted.indices][None]

    def spread(self, x: mx.array, rows: int) -> mx.array:
        """The reverse of `select`. The other tokens get values on which nothing may depend."""
        return mx.unflatten(self._to_all(x.squeeze(0)), 0, (rows, -1))

    @cached_property
    def _to_wanted(self) -> Gather:
        return Gather(self.indices, self.tokens, has_grad=np.arange(len(self.indices)) < self.real)

    @cached_property
    def _to_all(self) -> Gather:
        places = np.full(self.tokens, -1)
        places[self.indices[: self.real]] = np.arange(self.real)
        return Gather(places.clip(0), len(self.indices), has_grad=places >= 0)
