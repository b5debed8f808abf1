"""What the engine asks of a model. decoder.py and hf_causal_lm.py each provide it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from homespun.backends.batch_generation import Feed
from homespun.backends.engine import ExecutionConfig
from homespun.backends.torch.loss import Head
from homespun.data.batching import Batch, ImageRef

# Called during the backward pass with a layer's index, once its gradients and those of all later layers are complete.
LayerCallback = Callable[[int], None]


class ModelOutput(NamedTuple):
    hidden: Tensor  # (positions, width): what the head reads
    backward: Callable[[Tensor], None]  # given the gradient by `hidden`, accumulates those of the trained weights


class Sequences(Protocol):
    """The slots of a BatchGeneration, up to their logits. decoder_sequences.py and hf_sequences.py each provide it."""

    def extend(self, feeds: Sequence[Feed], scored: Sequence[int]) -> Tensor | None:
        """Append the feeds. Returns the next token's float32 logits in each of the `scored` slots, or None for none."""

    def copy(self, source: int, target: int) -> None: ...

    def release(self, slot: int) -> None: ...

    def weights_changed(self) -> None:
        """Forget any copy of the weights."""


class Model(Protocol):
    """A model stops at its hidden states, so that the loss can make the logits a chunk at a time."""

    def forward(
        self, batch: Batch, positions: Tensor, execution: ExecutionConfig, on_layer_done: LayerCallback | None = None
    ) -> ModelOutput:
        """The hidden states at these indices into the batch's tokens. It is training if gradients are enabled.

        A model need not call `on_layer_done` for every layer, or at all.
        """

    def head(self) -> Head:
        """Call it after `forward`, and drop the result soon: it may hold a copy of the matrix in another type."""

    def prefetch_images(self, image_refs: Iterable[ImageRef]) -> None: ...
