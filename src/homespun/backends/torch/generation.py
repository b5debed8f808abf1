"""The BatchGeneration and Generation protocols on PyTorch."""

from collections.abc import Sequence
from functools import partial

import torch

from homespun.backends.batch_generation import Feed
from homespun.backends.sampling import Sampled, SamplingOps, choose_tokens
from homespun.backends.torch.arrays import to_device, to_numpy
from homespun.backends.torch.model import Sequences
from homespun.data.batching import ImageRef
from homespun.storage.safetensors_io import Array


class TorchBatchGeneration:
    def __init__(self, sequences: Sequences, device: torch.device) -> None:
        self.sequences = sequences
        self.ops = SamplingOps(xp=torch, sort=lambda x: x.sort().values, to_device=partial(to_device, device=device))

    def step(self, feeds: Sequence[Feed]) -> list[list[Sampled]]:
        drawing = [feed for feed in feeds if feed.draws]
        logits = self.sequences.extend(feeds, scored=[feed.slot for feed in drawing])
        sampled = iter(() if logits is None else choose_tokens(self.ops, logits, [feed.draws for feed in drawing]))
        return [next(sampled) if feed.draws else [] for feed in feeds]

    def copy(self, source: int, target: int) -> None:
        self.sequences.copy(source, target)

    def release(self, slot: int) -> None:
        self.sequences.release(slot)


class TorchGeneration:
    """One slot, whose logits can be read."""

    def __init__(self, sequences: Sequences) -> None:
        self.sequences = sequences

    def extend(self, tokens: list[int], image_refs: Sequence[ImageRef] = ()) -> Array:
        logits = self.sequences.extend([Feed(0, tokens, image_refs=image_refs)], scored=[0])
        assert logits is not None
        return to_numpy(logits[0])
