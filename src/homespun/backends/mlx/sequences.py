"""Where the sequences of a micro-batch begin and end, for the parts of a layer that mix tokens.

Sequences of different lengths lie end to end in one row, so that the matmuls compute no padding. Attention cannot be
given that row with a mask, because Metal's fused backward pass takes only the causal one. So each sequence gets a row
of its own for just that operation. A prefix that sequences share is in the row once, and is gathered into each of them.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from homespun.backends.mlx import fused
from homespun.backends.mlx.costs import MAX_ROW_PADDING
from homespun.backends.mlx.gather import Gather
from homespun.data.batching import PAD_MULTIPLE, DistinctTokens
from homespun.units import round_up


class Sequences:
    """Each row is one sequence."""

    def apply(self, causal: Callable[..., mx.array], *arrays: mx.array) -> mx.array:
        """`causal(*arrays)`, computed so that no sequence sees another. All are (rows, length, ...).

        `causal` may be called several times, with rows that each hold one sequence from its start and then padding.
        So its result at a position must not depend on later ones.
        """
        return causal(*arrays)

    def whole(self, x: mx.array, rows: int = 1) -> mx.array:
        """As it would be if no prefix were shared. `rows` is how many it would then have."""
        return x

    def computed(self, x: mx.array) -> mx.array:
        """The reverse of `whole`."""
        return x


class PackedSequences(Sequences):
    """There is one row, which holds sequences of these lengths. A slot is a position in their padded rows."""

    def __init__(self, lengths: Sequence[int], distinct: DistinctTokens | None = None) -> None:
        starts = np.cumsum([0, *lengths])
        self.shapes: list[tuple[int, int]] = []  # the rows and the length of each group
        token_of_slot = []
        is_real = []
        for length, members in group_by_length(lengths, pad=fused.on_gpu()):
            self.shapes.append((len(members), length))
            for member in members:
                # Padding repeats the sequence's last token, so that not even a NaN can come from a neighbor.
                token_of_slot.append(starts[member] + np.minimum(np.arange(length), lengths[member] - 1))
                is_real.append(np.arange(length) < lengths[member])
        tokens = np.concatenate(token_of_slot)
        real = np.concatenate(is_real)
        slots = np.flatnonzero(real)[np.argsort(tokens[real])]  # of each token
        if distinct:
            tokens = distinct.inverse[tokens]
            slots = slots[distinct.indices]
        self.to_slots = Gather(tokens, len(slots), has_grad=real)  # nothing depends on the padding
        self.to_tokens = Gather(slots, len(tokens))

    def apply(self, causal: Callable[..., mx.array], *arrays: mx.array) -> mx.array:
        groups = zip(*(self._to_groups(array.squeeze(0)) for array in arrays), strict=True)
        slots = mx.concatenate([causal(*group).flatten(0, 1) for group in groups])
        return self.to_tokens(slots)[None]

    def _to_groups(self, tokens: mx.array) -> list[mx.array]:
        ends = np.cumsum([rows * length for rows, length in self.shapes]).tolist()
        slots = self.to_slots(tokens)
        groups = mx.split(slots, ends[:-1]) if len(ends) > 1 else [slots]
        return [mx.unflatten(group, 0, shape) for group, shape in zip(groups, self.shapes, strict=True)]


class SharedSequences(PackedSequences):
    """The one row holds only the distinct tokens of sequences of these lengths."""

    def __init__(self, lengths: Sequence[int], distinct: DistinctTokens) -> None:
        super().__init__(lengths, distinct)
        self.to_whole = Gather(distinct.inverse, len(distinct.indices))
        self.to_distinct = Gather(distinct.indices, len(distinct.inverse))

    def whole(self, x: mx.array, rows: int = 1) -> mx.array:
        return mx.unflatten(self.to_whole(x.squeeze(0)), 0, (rows, -1))

    def computed(self, x: mx.array) -> mx.array:
        return self.to_distinct(x.flatten(0, 1))[None]


def group_by_length(lengths: Sequence[int], pad: bool) -> list[tuple[int, list[int]]]:
    """For each group, the length of its rows and the indices of its sequences.

    A group costs kernel launches and padding costs arithmetic, so padding suits a GPU and not a CPU.
    """
    rounded = [round_up(length, PAD_MULTIPLE) if pad else length for length in lengths]
    max_padding = MAX_ROW_PADDING if pad else 1
    groups: list[tuple[int, list[int]]] = []
    filled = 0  # how many slots of the last group its sequences need
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups:
            length, members = groups[-1]
            if length * (len(members) + 1) <= max_padding * (filled + rounded[index]):
                members.append(index)
                filled += rounded[index]
                continue
        groups.append((rounded[index], [index]))
        filled = rounded[index]
    return groups
