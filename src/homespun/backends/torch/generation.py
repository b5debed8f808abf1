"""The Generation protocol on PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from homespun.backends.batch_generation import Feed
from homespun.backends.sampling import Draw, Sampled, SamplingOps, choose_token, choose_tokens
from homespun.backends.torch.arrays import to_device, to_numpy
from homespun.backends.torch.model import OpenSequence
from homespun.data.batching import ImageRef
from homespun.storage.safetensors_io import Array


class TorchGeneration:
    def __init__(self, sequence: OpenSequence, device: torch.device) -> None:
        self.sequence = sequence
        self.ops = SamplingOps(xp=torch, sort=lambda x: x.sort().values, to_device=partial(to_device, device=device))

    def extend(self, tokens: list[int], image_refs: Sequence[ImageRef] = ()) -> Array:
        return to_numpy(self.sequence.next_logits(tokens, image_refs))

    def sample(self, tokens: list[int], draw: Draw, image_refs: Sequence[ImageRef] = ()) -> int:
        logits = self.sequence.next_logits(tokens, image_refs)
        return int(choose_token(self.ops, logits, draw))


class TorchBatchGeneration:
    def __init__(self, open_sequence: Callable[[], OpenSequence], device: torch.device) -> None:
        self.open_sequence = open_sequence
        self.sequences: dict[int, OpenSequence] = {}
        self.ops = TorchGeneration(open_sequence(), device).ops

    def step(self, feeds: Sequence[Feed]) -> list[list[Sampled]]:
        rows = []
        for feed in feeds:
            if feed.slot not in self.sequences:
                self.sequences[feed.slot] = self.open_sequence()
            rows.append(self.sequences[feed.slot].next_logits(feed.tokens, feed.image_refs))
        rows = [row for row, feed in zip(rows, feeds, strict=True) if feed.draws]
        draws = [feed.draws for feed in feeds if feed.draws]
        sampled = iter(choose_tokens(self.ops, torch.stack(rows), draws) if rows else ())
        return [next(sampled) if feed.draws else [] for feed in feeds]

    def copy(self, source: int, target: int) -> None:
        self.sequences[target] = self.sequences[source].copy()

    def release(self, slot: int) -> None:
        self.sequences.pop(slot, None)
