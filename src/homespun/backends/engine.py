"""The interface between the one training loop and the frameworks, and the choice of an engine for a device."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from homespun.backends import fast_paths
from homespun.backends.batch_generation import BatchGeneration
from homespun.backends.gradient_buckets import AllReduce, Bucket, SumBucket, sum_in_place
from homespun.backends.release import release_after_call
from homespun.data.batching import Batch, ImageRef
from homespun.errors import InputError
from homespun.hardware.devices import Device, Precision, import_mlx
from homespun.model.spec import ModelSpec
from homespun.model.tensors import TensorSpec
from homespun.offload.base_files import BaseFiles
from homespun.offload.config import NO_OFFLOAD, Offload
from homespun.optim.rules import Optimizer, Rates
from homespun.storage.safetensors_io import Array


@dataclass(frozen=True)
class ExecutionConfig:
    """How a step is computed. These change speed and memory, and the result by rounding at most."""

    precision: Precision = "float32"
    micro_batch: int = 1
    loss_chunk: int = 256  # positions whose logits exist at one time
    recompute: int = 0  # how many layers, from the first trained one, use gradient checkpointing
    compile: bool = False
    # The attention path, which the planner chooses and the engine follows. "fused" is the framework's own kernel, or
    # ours on a CPU. "blockwise" goes a block of queries at a time, skips masked blocks, and can compute any pattern.
    attention: Literal["fused", "blockwise"] = "fused"
    attention_block: int = 128
    image_patches: int = 0  # the most that a vision tower takes at once, if that is more than one image or tile
    image_cache: int = 0  # bytes of disk for a frozen tower's outputs
    kv_cache: int = 0  # bytes of memory for the slots of generation. 0 is a plan that did not count them
    mlp_tile: int = 0  # tokens that a layer's MLP takes at once, with gradient checkpointing. 0 is all of them
    offload: Offload = NO_OFFLOAD
    generation_slots: int = 0  # answers that a training step samples at once. 0 where the objective samples none
    # If this is set, a prefix that different rows have in common, such as a system prompt, is computed once. It then
    # counts once towards `micro_batch`, until the whole sequences have this many times the tokens that that allows.
    row_sharing: float = 0.0


class Generation(Protocol):
    """One sequence, for comparing a model's logits with another's. Text is generated with a `BatchGeneration`."""

    def extend(self, tokens: list[int], image_refs: Sequence[ImageRef] = ()) -> Array:
        """Append these tokens, and return the float32 logits of the next one: (vocab_size,).

        `image_refs` are the images whose placeholders are among `tokens`. Neither an image nor a prefix that attends
        both ways may be split between two calls.
        """


class Engine(Protocol):
    """A model on a device.

    A weight goes by its Hugging Face name, its gradient by `<weight>:grad`, and its optimizer state by
    `<weight>:<slot>`.
    """

    execution: ExecutionConfig  # all but the precision may change between steps
    model_spec: ModelSpec
    packs_sequences: bool  # whether a batch's sequences may differ in length

    @property
    def shares_prefixes(self) -> bool:
        """Whether it computes only once the tokens that `Batch.shared` says are repeated. This asks for a fast path."""

    def load_tensors(self, tensors: Iterable[tuple[str, Array]]) -> None:
        """Take over these arrays. Optimizer state that is not loaded starts at zero.

        The tensors that `execution.offload` streams need not be among them, and are dropped if they are.
        """

    def shareable_names(self) -> set[str]:
        """The tensors that another engine can compute with too: those of the base, if none is streamed or trained."""

    def share_tensors(self, owner: "Engine", names: Collection[str]) -> None:
        """Before loading the rest, use these shareable tensors of an engine with the same device and precision."""

    def get_tensor(self, name: str) -> Array:
        """One tensor, perhaps as a view that the next step changes."""

    def forward_backward(self, batch: Batch, scale: float) -> None:
        """Accumulate the batch's loss, and the gradient of `scale` times it. This does not wait for a GPU.

        The loss is the sum of each target's cross entropy times its weight in `batch.weights`. The load-balancing loss
        adds only to the gradient, through `batch.router_grads`. With `batch.soft_targets`, the sum is over those.
        With `batch.weigh`, it does wait for the cross entropies, from which that gives the weights.
        """

    def forward_backward_in_buckets(
        self, batch: Batch, scale: float, buckets: Sequence[Bucket], on_complete: Callable[[SumBucket], None]
    ) -> None:
        """`forward_backward` of a step's last micro-batch, which hands over each bucket once its gradient is complete.

        It goes through them in order, and may leave the last ones, or all, to `sum_after_backward`. The gradient must
        be neither read nor cleared while one of its buckets is being summed. This asks for a fast path.
        """

    def forward_backward_by_layer(self, batches: Sequence[Batch], scale: float, check: Callable[[], None]) -> None:
        """`forward_backward` of each batch, for an offloaded model: all of them go through a layer while it is there.

        `check` is called between layers, and may raise. After any error, `zero_grad` makes the engine usable again.
        """

    def count_routing(self, batch: Batch) -> Array:
        """From a forward pass, (2, experts): how often the routers chose each expert, and its summed probability.

        The sums are over all the mixture layers, and over `batch.balanced_tokens`.
        """

    def synchronize(self) -> None:
        """Return when the device has done all that it was given."""

    def loss_and_grad_norm(self) -> tuple[float, float]:
        """The loss and the norm of the gradient accumulated so far. This is a step's one read from the device."""

    def optimizer_step(self, rates: Rates) -> None:
        """Update the weights from the accumulated gradient, which this may overwrite."""

    def zero_grad(self) -> None:
        """Forget the accumulated gradient and loss."""

    def score(self, batch: Batch) -> tuple[Array, Array]:
        """For each trained position, its unweighted loss and whether its target was the likeliest token.

        With soft targets, the losses are the cross entropies of each of those: (trained positions, k).
        """

    def top_logprobs(self, batch: Batch, k: int) -> tuple[Array, Array]:
        """For each trained position, the ids and the log-probabilities of the k likeliest tokens, the best first."""

    def score_by_layer(self, batches: Sequence[Batch], check: Callable[[], None]) -> list[tuple[Array, Array]]:
        """`score` of each batch, for which a streamed model is read once."""

    def start_generation(self) -> Generation:
        """An empty sequence, with a KV cache of its own."""

    def start_batch_generation(self, slots: int, capacity: int) -> BatchGeneration:
        """Room for `slots` sequences of up to `capacity` tokens each. Memory is taken as they grow."""

    def prefetch_images(self, image_refs: Iterable[ImageRef]) -> None:
        """Start reading images that the next micro-batches will need."""

    def apply_offload(self) -> None:
        """After `execution.offload` has changed: let go of what it streams, and then load what it no longer does."""

    def offload_wait(self) -> float:
        """The seconds since the last call in which the computing had to wait for the disk."""

    def close_files(self) -> None:
        """End offloading's threads, and free the disk that activations take. The next pass opens what it needs."""

    def set_memory_limit(self, budget: int | None, need: int) -> None:
        """Empty the allocator's cache, and cap it so that going over `budget` is an error where it can be."""

    def profile(self, folder: Path) -> AbstractContextManager[object]:
        """Trace what is computed meanwhile into `folder`, with a summary in table.txt."""

    def memory_used(self) -> int:
        """Bytes held now, caches included, in the memory that the device's budget is about."""


@runtime_checkable
class DistributedEngine(Engine, Protocol):
    """An engine that can sum its gradient across processes itself, over torch.distributed."""

    def forward_backward_and_all_reduce(self, batch: Batch, scale: float) -> None:
        """For a step's last micro-batch. Each layer's all-reduce starts as soon as its gradient is complete."""

    def finish_all_reduce(self) -> None:
        """Sum whatever part of the gradient has not been summed yet, and wait for all of it."""

    def divide_optimizer(self, flops_per_byte: float) -> bool:
        """Divide the update's work among data-parallel processes where that pays, and say whether it does anywhere.

        `flops_per_byte` is what a device computes while the link carries a byte. All must pass the same value.
        """

    def replicated_names(self) -> list[str]:
        """The trained weights of which every process has a whole copy."""

    def checksum(self, names: Sequence[str]) -> int:
        """Of these weights' bits, computed on the device."""


class Tower(Protocol):
    """A frozen vision tower in another framework than the decoder's."""

    def load_tensor(self, name: str, values: Array) -> None: ...

    def get_tensor(self, name: str) -> Array: ...

    def prefetch(self, image_refs: Iterable[ImageRef]) -> None: ...

    def features(self, image_refs: Sequence[ImageRef], execution: ExecutionConfig) -> Array:
        """(image tokens, features), for these images in order: the embeddings, then DeepStack's for each layer."""


def open_engine(
    device: Device,
    model_spec: ModelSpec,
    execution: ExecutionConfig,
    optimizer: Optimizer | None = None,
    sharded: bool = False,
    base_files: BaseFiles | None = None,
) -> Engine:
    """Without an optimizer the engine only scores and generates. Without `base_files` it can stream no weights."""
    config = model_spec.config
    if sharded and not config.is_native_text_model:
        raise InputError("Only text models of Homespun's own decoder can be sharded, so this must fit each device.")
    fast_paths.set_disabled(device.disabled)
    # A framework is imported only when it is used: each takes seconds and hundreds of megabytes.
    if device.backend != "mlx":
        from homespun.backends.torch.engine import TorchEngine

        return release_after_call(TorchEngine(device, model_spec, execution, optimizer, sharded, base_files), device)

    tower = None
    if config.tower:
        if optimizer and model_spec.tower_learns:
            raise no_tower_training_on_mlx(device.name)
        from homespun.backends.torch.frozen_tower import FrozenTower

        tower = FrozenTower(model_spec, device, execution.precision)
    import_mlx()
    from homespun.backends.mlx.engine import MlxEngine

    return release_after_call(MlxEngine(device, model_spec, execution, optimizer, tower, base_files), device)


def switch_to(device: Device) -> None:
    """The fast paths and the number of threads hold for all engines. Call this when several take turns."""
    fast_paths.set_disabled(device.disabled)
    if device.backend == "torch" and device.kind == "cpu":
        import torch

        if torch.get_num_threads() != device.threads:
            torch.set_num_threads(device.threads)


def no_tower_training_on_mlx(device_name: str) -> InputError:
    return InputError(
        f"Only PyTorch can train a vision tower or its adapters, and the device is {device_name}. "
        "Use --device mps on a Mac, or --device cpu."
    )


def frozen_dtype(spec: TensorSpec, precision: str) -> str | None:
    """The type in which an engine keeps a tensor that it does not train. None keeps it as it comes."""
    if spec.role in ("codes", "levels", "noise"):
        return None
    if spec.role in ("embedding", "head", "matrix", "table"):
        return precision
    return "float32"


def sum_after_backward(engine: Engine, bucket: Bucket, all_reduce: AllReduce) -> None:
    """The plain twin of what `Engine.forward_backward_in_buckets` hands over. Only the engine's thread may call it."""
    gradients = {f"{name}:grad": engine.get_tensor(f"{name}:grad").copy() for name in bucket.names}
    sum_in_place(list(gradients.values()), all_reduce)
    engine.load_tensors(gradients.items())


def optimizer_state_names(model_spec: ModelSpec, optimizer: Optimizer) -> list[str]:
    return [f"{name}:{slot}" for name, spec in model_spec.trained.items() for slot in optimizer.state(spec)]
