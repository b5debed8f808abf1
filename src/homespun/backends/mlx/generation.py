"""The BatchGeneration and Generation protocols on MLX."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from homespun.backends.batch_generation import Feed
from homespun.backends.mlx.arrays import to_numpy
from homespun.backends.mlx.images import BatchImages
from homespun.backends.mlx.model import Chunk, Weights
from homespun.backends.sampling import Sampled, SamplingOps, choose_tokens
from homespun.data.batching import Batch, Example, ImageRef
from homespun.storage.safetensors_io import Array

if TYPE_CHECKING:
    from homespun.backends.mlx.engine import MlxEngine

OPS = SamplingOps(xp=mx, sort=mx.sort, to_device=mx.array)


class MlxBatchGeneration:
    """It owns its cache, so any number can be open on one engine."""

    def __init__(self, engine: "MlxEngine", slots: int, capacity: int) -> None:
        self.engine = engine
        self.capacity = capacity
        self.cache = engine.model.new_cache(engine.execution, slots, capacity)
        self.lengths = [0] * slots
        self._weights: dict[int, Weights] = {}  # under the engine's `weights_version`

    def step(self, feeds: Sequence[Feed]) -> list[list[Sampled]]:
        drawing = sorted((feed for feed in feeds if feed.draws), key=lambda feed: feed.slot)
        logits = self.next_logits(feeds, [feed.slot for feed in drawing])
        sampled = {}
        if logits is not None:
            chosen = choose_tokens(OPS, logits, [feed.draws for feed in drawing])
            sampled = {feed.slot: own for feed, own in zip(drawing, chosen, strict=True)}
        return [sampled.get(feed.slot, []) for feed in feeds]

    def next_logits(self, feeds: Sequence[Feed], wanted: Sequence[int]) -> mx.array | None:
        """Append the feeds, and start computing the float32 logits of the `wanted` slots, if there are any."""
        if not feeds:
            return None
        chunks = list(map(self._chunk, feeds))
        for feed in feeds:
            self.lengths[feed.slot] += len(feed.tokens)
        engine = self.engine
        model = engine.offloaded if engine.execution.offload.streams_weights else engine.model
        logits = model.next_logits(self._current_weights(), chunks, wanted, self.cache)
        # The logits do not need all of the cache, which would stay unevaluated and hold the prompts' activations.
        if logits is None:
            mx.eval(self.cache.arrays())
        else:
            mx.async_eval(logits, self.cache.arrays())
        return logits

    def copy(self, source: int, target: int) -> None:
        self.cache.copy(source, target)
        self.lengths[target] = self.lengths[source]

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self.lengths[slot] = 0
        if not any(self.lengths):
            self._weights = {}  # or an optimizer's step could not overwrite them

    def _current_weights(self) -> Weights:
        """Adapters are cast and unstacked once for each step of training, and not for each token."""
        version = self.engine.weights_version
        if version not in self._weights:
            self._weights = {version: self.engine.weights}
        return self._weights[version]

    def _chunk(self, feed: Feed) -> Chunk:
        earlier_tokens = self.lengths[feed.slot]
        if earlier_tokens + len(feed.tokens) > self.capacity:  # MLX does not check the bounds of a write
            raise ValueError(f"Slot {feed.slot} has room for only {self.capacity} tokens.")
        if not feed.image_refs:
            return Chunk(feed.slot, feed.tokens)
        engine = self.engine
        assert engine.tower
        token_ids = np.array(feed.tokens)
        batch = Batch.of([Example(inputs=token_ids, targets=token_ids, image_refs=tuple(feed.image_refs))])
        features = engine.tower.features(feed.image_refs, engine.execution)
        return Chunk(feed.slot, feed.tokens, BatchImages(engine.model_spec.config, batch, features, earlier_tokens))


class MlxGeneration:
    """One sequence of any length."""

    def __init__(self, engine: "MlxEngine") -> None:
        self.batch = MlxBatchGeneration(engine, slots=1, capacity=sys.maxsize)

    def extend(self, tokens: list[int], image_refs: Sequence[ImageRef] = ()) -> Array:
        logits = self.batch.next_logits([Feed(0, tokens, image_refs=image_refs)], wanted=[0])
        assert logits is not None
        return to_numpy(logits[0])
