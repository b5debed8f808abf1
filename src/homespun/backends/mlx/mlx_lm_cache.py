"""mlx-lm's caches for many sequences: one for each that is alone, and a batch cache for those that decode together."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from homespun.backends.mlx.batched_states import BatchedStates


class LayerCaches(NamedTuple):
    layers: list[Any]
    is_batch: bool  # mlx-lm has other classes for a batch, which pad its rows on the left


class MlxLmCache(BatchedStates[LayerCaches]):
    """Implements the Cache protocol."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(lambda: LayerCaches(make_prompt_cache(model), is_batch=False), _join, _take)

    def holds(self, slot: int) -> bool:
        return any(slot in slots for slots in self.by_slots)

    def copy(self, source: int, target: int) -> None:
        if self.holds(source):
            super().copy(source, target)

    def arrays(self) -> list[mx.array]:
        states = [layer.state for caches in self.by_slots.values() for layer in caches.layers]
        return [leaf for _, leaf in tree_flatten(states) if isinstance(leaf, mx.array)]


def _join(parts: Sequence[LayerCaches]) -> LayerCaches:
    first, *others = (part.layers if part.is_batch else [own.merge([own]) for own in part.layers] for part in parts)
    for other in others:
        for layer, addition in zip(first, other, strict=True):
            layer.extend(addition)
    return LayerCaches(first, is_batch=True)


def _take(batch: LayerCaches, rows: list[int]) -> LayerCaches:
    if len(rows) == 1:
        return LayerCaches([layer.extract(rows[0]) for layer in batch.layers], is_batch=False)
    layers = deepcopy(batch.layers)
    for layer in layers:
        layer.filter(rows)
    return LayerCaches(layers, is_batch=True)
