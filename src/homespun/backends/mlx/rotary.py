"""Rotary position embeddings on MLX: the fused operator wherever positions simply count along a row."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from homespun.backends.mlx import fused
from homespun.backends.mlx.images import BatchImages
from homespun.backends.mlx.sequences import Sequences
from homespun.model.architecture import ModelConfig
from homespun.model.layers import AttentionConfig
from homespun.model.rope import rope_frequencies
from homespun.storage.safetensors_io import Array

STILL_PERIOD = 1e30  # stands for a frequency of 0, since MLX takes the inverse and Metal's fast maths has no infinity


@dataclass(frozen=True)
class Positions:
    """Where the tokens of one forward pass stand in their sequences."""

    lengths: tuple[int, ...]  # of the sequences, with their padding
    rows: int
    firsts: tuple[int, ...] = ()  # in generation, the position of each sequence's first token
    long: tuple[bool, ...] = ()  # for each sequence, whether it takes LongRoPE's long factors; empty if none does
    images: BatchImages | None = None
    computed: Array | None = None  # with shared prefixes, the indices of the tokens that the pass holds

    @property
    def mrope(self) -> Array | None:
        """(tokens, frequencies), where there are images whose tokens count rows and columns."""
        if self.images is None or self.images.mrope_positions is None:
            return None
        [first] = self.firsts or [0]  # in generation, a sequence with images has the pass to itself
        return first + self.images.mrope_positions

    @property
    def of_tokens(self) -> Array:
        """(rows, length)."""
        spans = zip(self.firsts or [0] * len(self.lengths), self.lengths, strict=True)
        whole = np.concatenate([np.arange(first, first + length) for first, length in spans])
        return (whole if self.computed is None else whole[self.computed]).reshape(self.rows, -1)

    @cached_property
    def offsets(self) -> mx.array:
        """The same as (tokens,), on the device."""
        return mx.array(self.of_tokens.ravel().astype(np.int32))


def longrope_context(config: ModelConfig) -> int | None:
    """The length beyond which a sequence takes LongRoPE's long factors, in a model that has them."""
    scalings = (attention.rope.scaling for attention in config.attentions if attention.rope)
    return next((scaling.original_context for scaling in scalings if scaling and scaling.kind == "longrope"), None)


class Rotary:
    """One layer's rotation of queries and keys. In a layer without RoPE it changes nothing."""

    def __init__(self, config: AttentionConfig) -> None:
        self.config = config
        self.score_gain = 1.0
        self.feature_gains: mx.array | None = None
        if config.rope is None:
            return
        short, gain = rope_frequencies(config)
        long, _ = rope_frequencies(config, long=True)
        self.frequencies = np.stack([short, long])  # (2, rotated features / 2)
        # MLX's `freqs` are positions per radian.
        self.periods = [mx.array(1 / np.maximum(frequencies, 1 / STILL_PERIOD)) for frequencies in (short, long)]
        # The gain applies to the rotated features of both the queries and the keys.
        if 2 * len(short) == config.head_dim:
            self.score_gain = gain**2
        elif gain != 1:
            self.feature_gains = mx.array(np.where(np.arange(config.head_dim) < 2 * len(short), gain, 1), mx.float32)

    def counts_along_rows(self, positions: Positions) -> bool:
        """Whether `rotate_rows` can be used, which has one set of frequencies for all the sequences."""
        return len(set(positions.long)) <= 1 and positions.mrope is None

    def rotate_rows(self, x: mx.array, positions: Positions, offsets: mx.array | int = 0) -> mx.array:
        """Of (rows, heads, length, head_dim), where the positions count along each row from its offset."""
        if self.config.rope is None:
            return x
        return self._with_gain(fused.rope(x, self.periods[any(positions.long)], offsets))

    def rotate_tokens(self, x: mx.array, sequences: Sequences, positions: Positions) -> mx.array:
        """Of (rows, length, heads, head_dim), where a row may hold several sequences."""
        if self.config.rope is None:
            return x
        if self.counts_along_rows(positions) and positions.firsts:  # as a row for each token, any feeds take one kernel
            by_token = x.reshape(-1, x.shape[2], 1, x.shape[3])
            return self.rotate_rows(by_token, positions, positions.offsets).reshape(x.shape)
        if self.counts_along_rows(positions):
            return sequences.apply(lambda rows: self.rotate_rows(rows.swapaxes(1, 2), positions).swapaxes(1, 2), x)
        if (mrope := positions.mrope) is not None:
            angles = mx.array(mrope, mx.float32) * mx.array(self.frequencies[0])
            return self._with_gain(fused.rotate(x, angles.reshape(*x.shape[:2], 1, -1)))
        is_long = np.repeat(np.array(positions.long, np.int32), positions.lengths).reshape(positions.rows, -1)
        angles = mx.array(positions.of_tokens, mx.float32)[..., None] * mx.array(self.frequencies)[mx.array(is_long)]
        return self._with_gain(fused.rotate(x, angles[:, :, None]))

    def _with_gain(self, x: mx.array) -> mx.array:
        return x if self.feature_gains is None else (x * self.feature_gains).astype(x.dtype)
