"""What the engine asks of a model. Our decoder and mlx-lm's models both answer to this."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from homespun.backends.engine import ExecutionConfig
from homespun.backends.mlx.experts import RoutingHook
from homespun.backends.mlx.images import BatchImages
from homespun.backends.mlx.linear import Module
from homespun.backends.mlx.wanted_tokens import WantedTokens
from homespun.data.batching import DistinctTokens
from homespun.model.block_mask import BlockMask

Weights = dict[str, mx.array]  # by Hugging Face name; gradients take the same form


class ForwardOptions(NamedTuple):
    """What shapes the graph of a forward pass. Each distinct value is compiled separately."""

    block_masks: tuple[BlockMask | None, ...] = ()  # for each layer under blockwise attention, and empty under fused
    recompute: int = 0  # how many layers, from the first trained one, use gradient checkpointing
    mlp_tile: int = 0  # see ExecutionConfig
    packed_lengths: tuple[int, ...] = ()  # of the sequences that share the one row; empty if each row is one sequence
    distinct: DistinctTokens | None = None  # with shared prefixes, the tokens that are in that row. It is not compiled
    wanted: WantedTokens | None = None  # if the last layers may skip all other tokens. It is not compiled either
    long_sequences: tuple[bool, ...] = ()  # under LongRoPE, whether each is longer than the original context
    training: bool = False  # whether a backward pass follows
    images: BatchImages | None = None  # a pass that has any is not compiled
    on_routing: RoutingHook | None = None  # set inside a compiled function, since it holds that function's arrays


class ModelOutput(NamedTuple):
    """The logits are `hidden @ head.T` under the soft cap. The loss computes them itself, a chunk at a time.

    A head's bias is its last column, and `hidden` then ends in a column of ones.
    """

    hidden: mx.array  # (positions, features)
    head: Module  # its matrix is (vocab_size, features), and may be quantized
    softcap: float | None = None


class Chunk(NamedTuple):
    """The tokens that one sequence gains in generation."""

    slot: int
    tokens: list[int]
    images: BatchImages | None = None


class Cache(Protocol):
    """All that a model remembers of the sequences that it generates. The first two are as in BatchGeneration."""

    def copy(self, source: int, target: int) -> None: ...

    def release(self, slot: int) -> None: ...

    def arrays(self) -> list[mx.array]:
        """What must be evaluated after a forward pass."""


class Model(Protocol):
    """A model is a function of weights that the engine holds, so that MLX can differentiate and compile it."""

    def forward(
        self, weights: Weights, tokens: mx.array, positions: mx.array, noise: mx.array | None, options: ForwardOptions
    ) -> ModelOutput:
        """`tokens` is (rows, length), and `positions` are indices into the whole sequences, laid end to end.

        `noise`, also (rows, length), seeds the dropout of LoRA's inputs. Without it nothing is dropped.
        """

    def differentiable_inputs(self, weights: Weights, tokens: mx.array) -> Weights:
        """The arrays to differentiate by. `forward` must be given these along with the weights."""

    def add_gradients(self, grads: Weights, input_grads: Weights, tokens: mx.array) -> Weights:
        """`grads` plus what follows from the gradients of `differentiable_inputs`. A missing sum counts as 0."""

    def new_cache(self, execution: ExecutionConfig, slots: int, capacity: int) -> Cache:
        """With all its slots empty."""

    def next_logits(
        self, weights: Weights, chunks: Sequence[Chunk], wanted: Sequence[int], cache: Any
    ) -> mx.array | None:
        """Add the chunks to the model's own cache, and return the float32 logits of the `wanted` slots' next tokens.

        They are (wanted, vocab_size), or None if none is wanted.
        """


def add_by_name(sums: Weights, terms: Weights) -> Weights:
    return sums | {name: sums[name] + term if name in sums else term for name, term in terms.items()}
