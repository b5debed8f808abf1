"""What one layer remembers of the sequences that are being generated. Its tensors have a row for each slot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.packed_feeds import PackedFeeds


class KVCache:
    """An attention layer's keys and values, each (slots, kv_heads, tokens, head_dim).

    With a `window` a row is a ring, in which each token takes the place of the one that has just left the window.
    """

    def __init__(self, kv_heads: int, head_dim: int, window: int | None, like: Tensor) -> None:
        self.window = window
        self.keys = like.new_zeros(0, kv_heads, 0, head_dim)
        self.values = torch.zeros_like(self.keys)

    def reserve(self, slots: int, tokens: int) -> None:
        _, kv_heads, _, head_dim = self.keys.shape
        shape = (slots, kv_heads, self.held(tokens), head_dim)
        self.keys = _grown(self.keys, shape)
        self.values = _grown(self.values, shape)

    def held(self, tokens: int) -> int:
        """How many of a sequence's tokens are in its row."""
        return min(tokens, self.window or tokens)

    def contents(self, slot: int, tokens: int) -> list[Tensor]:
        """Views of all that is stored for a sequence of this length."""
        return [x[slot, :, : self.held(tokens)] for x in (self.keys, self.values)]

    def extend(self, packed: PackedFeeds, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Stores these, (tokens, kv_heads, head_dim), and returns those that the chunks of prompts attend to.

        They are laid out as `CacheReads` says. Decoding reads the cache itself.
        """
        for_chunks = self._with_earlier(packed, self.keys, k), self._with_earlier(packed, self.values, v)
        tokens, slots, places = packed.cache_writes(self.window)
        if tokens is not None:
            k, v = k[tokens], v[tokens]
        kernels.write_cache(self.keys, self.values, slots, places, k, v)
        return for_chunks

    def _with_earlier(self, packed: PackedFeeds, cached: Tensor, new: Tensor) -> Tensor:
        if not packed.has_earlier:
            return new[: packed.chunk_tokens]
        reads = packed.cache_reads(self.window)
        return cached[reads.slots, :, reads.places].index_copy_(0, reads.new, new[: packed.chunk_tokens])


# From some inputs by token and a state, to the output by token followed by the next state.
Recurrence = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class RecurrentState:
    """The state of a gated delta layer or a short convolution. An empty sequence's is zeros."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], like: Tensor) -> None:
        self.tensors = [like.new_zeros(0, *shape) for shape in shapes]

    def reserve(self, slots: int, tokens: int) -> None:
        self.tensors = [_grown(x, (slots, *x.shape[1:])) for x in self.tensors]

    def contents(self, slot: int, tokens: int) -> list[Tensor]:
        return [x[slot] for x in self.tensors]

    def advance(self, packed: PackedFeeds, inputs: Sequence[Tensor], scan: Recurrence, step: Recurrence) -> Tensor:
        """`scan` takes one sequence through many tokens, and `step` takes many sequences through one token each."""
        parts: list[tuple[Recurrence, slice, int | slice | Tensor]]
        parts = [(scan, span.tokens, span.slot) for span in packed.chunks]
        if packed.decoding:
            parts.append((step, slice(packed.chunk_tokens, None), packed.decoding_slots))
        outputs = []
        for recurrence, tokens, slots in parts:
            output, *state = recurrence([x[tokens] for x in inputs], [x[slots] for x in self.tensors])
            for stored, new in zip(self.tensors, state, strict=True):
                stored[slots] = new
            outputs.append(output)
        return joined(outputs)


def joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def _grown(old: Tensor, shape: tuple[int, ...]) -> Tensor:
    if old.shape == shape:
        return old
    new = old.new_zeros(shape)
    new[tuple(map(slice, old.shape))] = old
    return new
