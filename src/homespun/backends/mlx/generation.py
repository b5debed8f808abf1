"""The Generation protocol on MLX."""

import copy
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from homespun.backends.batch_generation import Feed
from homespun.backends.engine import ExecutionConfig, Tower
from homespun.backends.mlx.arrays import to_numpy
from homespun.backends.mlx.decoder import Decoder
from homespun.backends.mlx.images import BatchImages
from homespun.backends.mlx.model import Model, Weights
from homespun.backends.mlx.offloading import OffloadedDecoder
from homespun.backends.sampling import Draw, Sampled, SamplingOps, choose_token, choose_tokens
from homespun.data.batching import Batch, Example, ImageRef
from homespun.storage.safetensors_io import Array

OPS = SamplingOps(xp=mx, sort=mx.sort, to_device=mx.array)


class MlxGeneration:
    """One sequence. Its cache holds its keys, values and position, so any number can be open on one engine."""

    def __init__(
        self, model: Model | OffloadedDecoder, weights: Weights, execution: ExecutionConfig, tower: Tower | None
    ) -> None:
        self.model = model
        self.weights = weights
        self.execution = execution
        self.tower = tower
        self.cache = model.new_cache(execution)

    def extend(self, tokens: list[int], image_refs: Sequence[ImageRef] = ()) -> Array:
        return to_numpy(self._next_logits(tokens, image_refs))

    def sample(self, tokens: list[int], draw: Draw, image_refs: Sequence[ImageRef] = ()) -> int:
        return choose_token(OPS, self._next_logits(tokens, image_refs), draw).item()

    def _next_logits(self, tokens: list[int], image_refs: Sequence[ImageRef]) -> mx.array:
        if not image_refs:
            return self.model.next_logits(self.weights, tokens, self.cache)
        assert self.tower and isinstance(self.model, Decoder | OffloadedDecoder)
        token_ids = np.array(tokens)
        batch = Batch.of([Example(inputs=token_ids, targets=token_ids, image_refs=tuple(image_refs))])
        features = self.tower.features(image_refs, self.execution)
        images = BatchImages(self.model.config, batch, features, earlier_tokens=len(self.cache.tokens))
        return self.model.next_logits(self.weights, tokens, self.cache, images)


class MlxBatchGeneration:
    """Implements the BatchGeneration protocol, a sequence at a time."""

    def __init__(self, start: Callable[[], MlxGeneration], slots: int) -> None:
        self.start = start
        self.sequences = [start() for _ in range(slots)]

    def step(self, feeds: Sequence[Feed]) -> list[list[Sampled]]:
        results = []
        for feed in feeds:
            logits = self.sequences[feed.slot]._next_logits(feed.tokens, feed.image_refs)
            mx.eval(logits)
            results += choose_tokens(OPS, logits[None], [feed.draws]) if feed.draws else [[]]
        return results

    def copy(self, source: int, target: int) -> None:
        self.sequences[target].cache = copy.deepcopy(self.sequences[source].cache)

    def release(self, slot: int) -> None:
        self.sequences[slot] = self.start()
