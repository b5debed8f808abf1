"""The seam between the one training loop and the frameworks."""

import platform
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from homespun.data.batches import Batch, Picture
from homespun.errors import InputError
from homespun.machine.devices import Device, Precision, import_mlx, installed
from homespun.model.network import Network
from homespun.model.shape import Shape
from homespun.model.specs import Spec
from homespun.optim.rules import Optimizer, Rates
from homespun.tensors import Array

METAL_CACHE = 2**30  # the most freed memory that MLX keeps for reuse on a Mac


@dataclass(frozen=True)
class Tactics:
    """How a step is computed. These change speed and memory, and the result by rounding at most."""

    precision: Precision = "float32"
    micro_batch: int = 1
    loss_chunk: int = 256  # positions whose logits exist at one time
    recompute: int = 0  # how many layers, from the first trained one, keep only their input for the backward pass
    compile: bool = False
    blockwise: bool = False  # plain attention too goes by blocks, where the framework would hold every score
    attention_block: int = 128
    image_patches: int = 0  # the most that a vision tower takes at once, if that is more than one image or tile
    image_cache: int = 0  # bytes of disk for a frozen tower's outputs


class Engine(Protocol):
    """A model on a device. Weights go by their Hugging Face names, a weight's gradient by `<weight>:grad`,
    and its optimizer state by `<weight>:<slot>`."""

    tactics: Tactics  # all but the precision may change between steps
    network: Network
    packs: bool  # whether a batch's sequences may differ in length

    def load(self, tensors: Iterable[tuple[str, Array]]) -> None:
        """Take over these arrays. Optimizer state that is not loaded starts at zero."""

    def dump(self, name: str) -> Array:
        """One tensor, perhaps as a view that the next step changes."""

    def accumulate(self, batch: Batch, scale: float, send: bool = False) -> None:
        """Add the batch's summed loss, and the gradient of `scale` times it. A GPU is not waited for.

        With `send`, on torch.distributed only, each layer's gradient starts being summed across processes as soon as
        it is complete.
        """

    def finish_sending(self) -> None:
        """Sum what is left of the gradient across processes, on torch.distributed."""

    def wait(self) -> None:
        """Return when the device has done all that it was given."""

    def gradients(self) -> tuple[float, float]:
        """The loss and the norm of the gradient accumulated so far: a step's one read from the device."""

    def step(self, rates: Rates | None) -> None:
        """Update the weights, or with None leave them alone; then forget what was accumulated."""

    def score(self, batch: Batch) -> tuple[Array, Array]:
        """For each trained position, its loss and whether its target was the likeliest token."""

    def logits(self, tokens: list[int], start: int, pictures: Sequence[Picture] = ()) -> Array:
        """Logits after `tokens`, which follow the first `start` tokens of earlier calls."""

    def expect(self, pictures: Iterable[Picture]) -> None:
        """Start reading images that the next passes will need."""

    def limit(self, budget: int | None, need: int) -> None:
        """Empty the allocator's cache, and cap it so that going over `budget` is an error where it can be."""

    def profile(self, folder: Path) -> AbstractContextManager[object]:
        """Trace what is computed meanwhile into `folder`, with a summary in table.txt."""

    def memory(self) -> int:
        """Bytes held now, caches included, in the memory that the device's budget is about."""


def open_engine(
    device: Device, network: Network, tactics: Tactics, optimizer: Optimizer | None = None, sharded: bool = False
) -> Engine:
    """Without an optimizer the engine only scores and generates."""
    foreign = network.shape.foreign
    if sharded and not network.shape.plain_decoder:
        raise InputError("Only the Llama family can be sharded, so this model must fit each device.")
    if device.backend == "mlx" and foreign:
        import_mlx()
        from homespun.backends.mlx.foreign import ForeignMlxEngine

        return ForeignMlxEngine(device, network, tactics, optimizer)
    if foreign:
        from homespun.backends.torch.foreign import ForeignEngine

        return ForeignEngine(device, network, tactics, optimizer)
    if device.backend == "mlx":
        import_mlx()
        from homespun.backends.mlx.engine import MlxEngine

        return MlxEngine(device, network, tactics, optimizer)
    if sharded and optimizer:
        from homespun.backends.torch.sharded import ShardedEngine

        return ShardedEngine(device, network, tactics, optimizer)
    from homespun.backends.torch.engine import TorchEngine

    return TorchEngine(device, network, tactics, optimizer)


def usable_device(name: str, shape: Shape) -> str:
    """The device of this name, or the one beside it that can compute this model."""
    if shape.tower and name.startswith("mlx"):
        raise InputError(f"Vision-language models run on PyTorch, and device is {name}. Use mps on a Mac, or cpu.")
    mlx_is_usual = name in ("auto", "gpu") and sys.platform == "darwin" and platform.machine() == "arm64"
    if shape.foreign and (mlx_is_usual or name.startswith("mlx")) and not _in_mlx_lm(shape.config["model_type"]):
        if not mlx_is_usual:
            raise InputError(f"mlx-lm is not installed, or has no {shape.config['model_type']} model. Use mps or cpu.")
        return "mps"
    return "mps" if shape.tower and mlx_is_usual else name


def _in_mlx_lm(kind: str) -> bool:
    if not installed("mlx_lm"):
        return False
    import_mlx()
    from mlx_lm.utils import MODEL_REMAPPING

    return installed(f"mlx_lm.models.{MODEL_REMAPPING.get(kind, kind)}")


def packs(device: Device, shape: Shape) -> bool:
    """Whether sequences may share a row. Nothing shows that another library's model would keep them apart."""
    return device.packs and not shape.foreign


def frozen_type(spec: Spec, precision: str) -> str | None:
    """The type in which an engine keeps a tensor that it does not train. None keeps it as it comes."""
    if spec.role in ("codes", "levels", "noise"):
        return None
    return precision if spec.role in ("embedding", "head", "matrix", "table") else "float32"


def state_names(network: Network, optimizer: Optimizer) -> list[str]:
    return [f"{name}:{slot}" for name, spec in network.trained.items() for slot in optimizer.state(spec)]
