"""The Engine protocol on PyTorch.

The engine holds three things, and connects them through the loss:

    model     Homespun's decoder (decoder.py), or a model that transformers defines (hf_causal_lm.py).
    weights   The tensors and their gradients, whole (weights.py) or sharded across processes (fsdp.py).
    updater   The optimizer's state and step (optimizer.py).

An offloaded model's passes, and the tensors that are then off the device, are in offload/.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from weakref import WeakSet

import torch
from torch import Tensor

from homespun.backends import fast_paths
from homespun.backends.batch_generation import BatchGeneration
from homespun.backends.engine import Engine, ExecutionConfig, Generation, frozen_dtype
from homespun.backends.gradient_buckets import NO_LAYER, Bucket, SumBucket
from homespun.backends.shared_prefixes import can_share_prefixes
from homespun.backends.torch import kernels
from homespun.backends.torch.arrays import from_numpy, to_device, to_numpy
from homespun.backends.torch.bucket_sums import SumsFromCard, sum_on_cpu
from homespun.backends.torch.compiling import can_compile
from homespun.backends.torch.consensus import checksum
from homespun.backends.torch.costs import TorchCosts
from homespun.backends.torch.decoder import Decoder
from homespun.backends.torch.decoder_sequences import DecoderSequences
from homespun.backends.torch.generation import TorchBatchGeneration, TorchGeneration
from homespun.backends.torch.linear import fuses
from homespun.backends.torch.loss import batch_loss, chunked_scores, chunked_top, read_losses
from homespun.backends.torch.model import LayerCallback, Model, ModelOutput, Sequences
from homespun.backends.torch.offload.by_layer import ByLayer
from homespun.backends.torch.offload.optimizer import HostOptimizer
from homespun.backends.torch.offload.stash import Stashes, open_stash
from homespun.backends.torch.offload.weight_stream import WeightStream
from homespun.backends.torch.optimizer import Updater
from homespun.backends.torch.profiling import profiled
from homespun.backends.torch.weights import Weights, WholeWeights
from homespun.data.batching import Batch, ImageRef
from homespun.hardware import memory
from homespun.hardware.devices import Device
from homespun.model.spec import ModelSpec
from homespun.offload.base_files import BaseFiles
from homespun.optim.rules import Optimizer, Rates
from homespun.storage.safetensors_io import Array


class TorchEngine:
    def __init__(
        self,
        device: Device,
        model_spec: ModelSpec,
        execution: ExecutionConfig,
        optimizer: Optimizer | None,
        sharded: bool = False,
        base_files: BaseFiles | None = None,
    ) -> None:
        self.base_files = base_files
        if device.kind == "cpu":
            torch.set_num_threads(device.threads)
            memory.reuse_heap()
        self.device = torch.device(device.name)
        self.dtype: torch.dtype = getattr(torch, execution.precision)
        if device.kind == "cuda" and self.dtype == torch.float32:
            # cuDNN would compute convolutions, such as a vision tower's first, in TF32, which has three digits.
            torch.backends.cudnn.allow_tf32 = False
        self.model_spec = model_spec
        self.packs_sequences = TorchCosts(device).packs_sequences(model_spec.config)
        self.execution = execution
        if execution.compile and not can_compile(self.device):
            self.execution = replace(execution, compile=False)

        self.weights: Weights
        if sharded and optimizer:
            from homespun.backends.torch.fsdp import ShardedWeights  # importing FSDP2 is slow

            self.weights = ShardedWeights(model_spec, optimizer, self.device, execution.precision)
        else:
            self.weights = WholeWeights(model_spec, optimizer, self.device)
        self.updater = None
        if optimizer:
            self.updater = Updater(
                optimizer,
                model_spec.trained,
                self.weights,
                self.device,
                self.dtype,
                sharded,
                execution.offload.optimizer,
            )
        self.host_optimizer: HostOptimizer | None = None
        self._place_optimizer()
        self.loss = torch.zeros((), device=self.device)
        self.stream = self._open_stream()
        self.stashes: Stashes | None = None  # opened by the first pass that needs them
        self.open_sequences: WeakSet[Sequences] = WeakSet()
        self.waited = 0.0  # the seconds that `offload_wait` has yet to tell, less those that the open files count

    @cached_property
    def model(self) -> Model:
        """Built at its first use, because it binds to the tensors, which must all be loaded by then."""
        if self.model_spec.config.library:
            from homespun.backends.torch.hf_causal_lm import HfCausalLM  # transformers is optional

            return HfCausalLM(self.model_spec, self.weights.tensors, self.device, self.dtype)
        return Decoder(self.model_spec, self.weights, self.device, self.dtype, self.stream)

    # Training

    @property
    def shares_prefixes(self) -> bool:
        is_possible = self.packs_sequences and can_share_prefixes(self.model_spec.config)
        return is_possible and fast_paths.enabled("shared_prefixes")

    def forward_backward(self, batch: Batch, scale: float) -> None:
        self._forward_backward(batch, scale, on_layer_done=None)

    def forward_backward_and_all_reduce(self, batch: Batch, scale: float) -> None:
        self._forward_backward(batch, scale, on_layer_done=self.weights.start_all_reduce)

    def forward_backward_in_buckets(
        self, batch: Batch, scale: float, buckets: Sequence[Bucket], on_complete: Callable[[SumBucket], None]
    ) -> None:
        # MPS has one stream, which only one thread may use.
        if self.device.type == "mps" or not fast_paths.enabled("overlap"):
            self.forward_backward(batch, scale)
            return
        sum_of = self._sums_from_card if self.device.type == "cuda" else sum_on_cpu
        remaining = deque(buckets)

        def on_layer_done(index: int) -> None:
            while remaining and remaining[0].layer >= index:
                on_complete(sum_of([self.weights.grads.by_name[name] for name in remaining.popleft().names]))

        self._forward_backward(batch, scale, on_layer_done)
        on_layer_done(NO_LAYER)

    @cached_property
    def _sums_from_card(self) -> SumsFromCard:
        return SumsFromCard(self.device)

    def forward_backward_by_layer(self, batches: Sequence[Batch], scale: float, check: Callable[[], None]) -> None:
        self._forward_backward_by_layer(batches, scale, check, on_layer_done=None)

    def _forward_backward(self, batch: Batch, scale: float, on_layer_done: LayerCallback | None) -> None:
        if self.execution.offload.by_layer:
            self._forward_backward_by_layer([batch], scale, lambda: None, on_layer_done)
            return
        output = self._forward(batch, on_layer_done)
        loss, grad_hidden = batch_loss(output.hidden, self.model.head(), batch, scale, self.execution)
        output.backward(grad_hidden)
        self.loss += loss

    def _forward(self, batch: Batch, on_layer_done: LayerCallback | None = None) -> ModelOutput:
        positions = to_device(batch.loss_targets().positions, self.device)
        return self.model.forward(batch, positions, self.execution, on_layer_done)

    def _forward_backward_by_layer(
        self, batches: Sequence[Batch], scale: float, check: Callable[[], None], on_layer_done: LayerCallback | None
    ) -> None:
        for together in self._passes(batches):
            with self._by_layer(together, check) as by_layer:
                for loss in by_layer.forward_backward(scale, on_layer_done):
                    self.loss += loss

    @torch.no_grad()
    def count_routing(self, batch: Batch) -> Array:
        assert isinstance(self.model, Decoder)
        return to_numpy(self.model.count_routing(batch, self.execution))

    def finish_all_reduce(self) -> None:
        self.weights.finish_all_reduce()

    def divide_optimizer(self, flops_per_byte: float) -> bool:
        assert self.updater
        return self.updater.divide_among_replicas(flops_per_byte)

    def replicated_names(self) -> list[str]:
        return [name for name in self.model_spec.trained if name not in self.weights.sharded]

    def checksum(self, names: Sequence[str]) -> int:
        return checksum([self._local_tensor(name) for name in names])

    def loss_and_grad_norm(self) -> tuple[float, float]:
        loss, grad_norm = torch.stack([self.loss, self.weights.grad_norm()]).tolist()
        return loss, grad_norm

    def optimizer_step(self, rates: Rates) -> None:
        assert self.updater
        (self.host_optimizer or self.updater).step(rates, self.execution.compile)
        self._weights_changed()

    def zero_grad(self) -> None:
        self.weights.grads.zero()
        self.loss.zero_()

    def prefetch_images(self, image_refs: Iterable[ImageRef]) -> None:
        if self.model_spec.config.tower:
            self.model.prefetch_images(image_refs)

    # Inference

    @torch.no_grad()
    def score(self, batch: Batch) -> tuple[Array, Array]:
        if self.stream:
            return self.score_by_layer([batch], lambda: None)[0]
        hidden = self._forward(batch).hidden
        scores = chunked_scores(hidden, self.model.head(), batch.loss_targets(), self.execution.loss_chunk)
        return _read_scores(scores, batch)

    @torch.no_grad()
    def top_logprobs(self, batch: Batch, k: int) -> tuple[Array, Array]:
        if self.stream:
            with self._by_layer([batch], lambda: None) as by_layer:
                ids, logprobs = by_layer.top(k)
        else:
            ids, logprobs = chunked_top(self._forward(batch).hidden, self.model.head(), k, self.execution.loss_chunk)
        real = batch.loss_targets().real
        return to_numpy(ids)[:real], to_numpy(logprobs)[:real]

    def score_by_layer(self, batches: Sequence[Batch], check: Callable[[], None]) -> list[tuple[Array, Array]]:
        scores: list[tuple[Array, Array]] = []
        for together in self._passes(batches):
            with self._by_layer(together, check) as by_layer:
                scores += map(_read_scores, by_layer.score(), together)
        return scores

    def start_generation(self) -> Generation:
        return TorchGeneration(self._open_sequences(slots=1, capacity=sys.maxsize))

    def start_batch_generation(self, slots: int, capacity: int) -> BatchGeneration:
        return TorchBatchGeneration(self._open_sequences(slots, capacity), self.device)

    def _open_sequences(self, slots: int, capacity: int) -> Sequences:
        sequences: Sequences
        if isinstance(self.model, Decoder):
            sequences = DecoderSequences(self.model, self.execution, slots, capacity)
        else:
            from homespun.backends.torch.hf_causal_lm import HfCausalLM  # transformers is optional
            from homespun.backends.torch.hf_sequences import HfSequences

            assert isinstance(self.model, HfCausalLM)
            sequences = HfSequences(self.model, slots)
        self.open_sequences.add(sequences)
        return sequences

    def _weights_changed(self) -> None:
        for sequences in self.open_sequences:
            sequences.weights_changed()

    # Offloading

    def apply_offload(self) -> None:
        self.close_files()
        self._place_optimizer()
        before, self.stream = self.stream, self._open_stream()
        if not (before or self.stream):
            return
        assert isinstance(self.weights, WholeWeights)
        self.__dict__.pop("model", None)  # which holds the tensors too
        self.weights.drop(self._streamed_names)
        if before:
            for name in sorted(before.names.difference(self._streamed_names)):
                self._load_tensor(name, before.read(name))
        if self._is_loaded():
            self._lay_out_weights()

    def offload_wait(self) -> float:
        in_open_files = self._waited_in_open_files()
        seconds, self.waited = self.waited + in_open_files, -in_open_files
        return seconds

    def close_files(self) -> None:
        self.waited += self._waited_in_open_files()
        if self.stream:
            self.stream.close()
        for stash in self.stashes or ():
            stash.close()
        self.stashes = None

    def _place_optimizer(self) -> None:
        if self.updater and self.execution.offload.optimizer:
            self.host_optimizer = self.host_optimizer or HostOptimizer(self.updater, self.model_spec)
            self.host_optimizer.move_to_ram()
        elif self.host_optimizer:
            self.host_optimizer.move_to_device()
            self.host_optimizer = None

    def _open_stream(self) -> WeightStream | None:
        if not self.execution.offload.streams_weights:
            return None
        return WeightStream(self.model_spec, self.execution.offload, self.base_files, self.device, self._frozen_dtype)

    @property
    def _streamed_names(self) -> Collection[str]:
        return self.stream.names if self.stream else ()

    def _waited_in_open_files(self) -> float:
        return sum(files.waited for files in (self.stream, *(self.stashes or ())) if files)

    def _passes(self, batches: Sequence[Batch]) -> list[Sequence[Batch]]:
        """Micro-batches go through the layers together only where that saves reading them."""
        return [batches] if self.stream and batches else [[batch] for batch in batches]

    @contextmanager
    def _by_layer(self, batches: Sequence[Batch], check: Callable[[], None]) -> Iterator[ByLayer]:
        assert isinstance(self.model, Decoder) and isinstance(self.weights, WholeWeights)
        if (tier := self.execution.offload.activations) and self.stashes is None:
            self.stashes = Stashes(saved=open_stash(tier, self.device), waiting=open_stash(tier, self.device))
        try:
            yield ByLayer(self.model, self.weights.layers, self.stashes, self.execution, batches, check)
        finally:
            for stash in self.stashes or ():
                stash.clear()

    # Tensors

    def load_tensors(self, tensors: Iterable[tuple[str, Array]]) -> None:
        self._weights_changed()
        was_loaded = self._is_loaded()
        for key, array in tensors:
            if key not in self._streamed_names:
                self._load_tensor(key, from_numpy(array))
            del array  # before the next one is read
        if self._is_loaded() and not was_loaded:
            self._lay_out_weights()

    def shareable_names(self) -> set[str]:
        return set() if self.updater or self.stream else self.model_spec.base_names

    def share_tensors(self, owner: Engine, names: Collection[str]) -> None:
        assert isinstance(owner, TorchEngine)
        assert isinstance(owner.weights, WholeWeights) and isinstance(self.weights, WholeWeights)
        _ = owner.model  # building one of transformers' may replace tensors by views of a joined copy
        self.weights.tensors |= {name: owner.weights.tensors[name] for name in names}
        self.weights.joined = list(owner.weights.joined)

    def get_tensor(self, name: str) -> Array:
        """With sharded weights this is a collective: every process must ask for the same tensors in the same order."""
        if self.stream and name in self.stream.names:
            return to_numpy(self.stream.read(name))
        weight_name = name.partition(":")[0]
        return to_numpy(self.weights.gather(weight_name, self._local_tensor(name).detach()))

    def _is_loaded(self) -> bool:
        """No checkpoint has the seeds of LoRA's dropout, which only training needs."""
        needed = {name for name, spec in self.model_spec.tensors.items() if self.updater or spec.role != "noise"}
        return self.weights.tensors.keys() >= needed.difference(self._streamed_names)

    def _lay_out_weights(self) -> None:
        if isinstance(self.weights, WholeWeights) and not self.model_spec.config.library and fuses(self.device):
            self.weights.join_frozen_matrices()

    def _load_tensor(self, key: str, tensor: Tensor) -> None:
        name, _, slot = key.partition(":")
        tensor = self.weights.local_rows(name, tensor)
        if self.host_optimizer and key in self.host_optimizer.masters:
            self.host_optimizer.load_master(key, tensor)
        elif slot or name in self.weights.tensors:
            self._local_tensor(key).detach().copy_(tensor)
        elif name in self.weights.grads.by_name:
            grad = self.weights.grads.by_name[name]
            weight = tensor.to(self.device, grad.dtype, copy=True).requires_grad_()
            weight.grad = grad  # so autograd accumulates straight into the flat buffer
            self.weights.tensors[name] = weight
        else:
            self.weights.tensors[name] = tensor.to(self.device, self._frozen_dtype(name, tensor.dtype), copy=True)

    def _local_tensor(self, key: str) -> Tensor:
        """This process's part of a weight, of `<weight>:grad` or of `<weight>:<slot>`."""
        if self.host_optimizer and key in self.host_optimizer.masters:
            return self.host_optimizer.masters[key]
        name, _, slot = key.partition(":")
        if not (slot and self.updater):
            return self.weights.tensors[name]
        if slot == "grad":
            return self.weights.grads.by_name[name]
        return self.updater.state[name][slot]

    def _frozen_dtype(self, name: str, stored: torch.dtype) -> torch.dtype:
        spec = self.model_spec.tensors[name]
        # Generating on a CPU waits on memory, so matrices that come as bfloat16 are widened only as they are used.
        stays_bfloat16 = (
            stored == torch.bfloat16
            and spec.role in ("embedding", "head", "matrix")
            and self.updater is None
            and self.model_spec.config.is_native_text_model
            and kernels.has_cpu_kernels(self.device, self.dtype)
        )
        dtype_name = frozen_dtype(spec, self.execution.precision)
        if stays_bfloat16 or dtype_name is None:
            return stored
        return getattr(torch, dtype_name)

    # The device

    def synchronize(self) -> None:
        if self.device.type == "cuda":  # this stream alone, as NCCL's goes on sending
            torch.cuda.current_stream(self.device).synchronize()
        elif self.device.type == "mps":
            torch.mps.synchronize()

    def set_memory_limit(self, budget: int | None, need: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(self.device).total_memory
            fraction = min(budget / total, 1.0) if budget else 1.0
            torch.cuda.set_per_process_memory_fraction(fraction, self.device)
        elif self.device.type == "mps":
            torch.mps.empty_cache()
            if budget:  # the default limit is above the machine's RAM
                torch.mps.set_per_process_memory_fraction(min(budget / torch.mps.recommended_max_memory(), 1.0))
        memory.release_heap()

    def memory_used(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device)
        return memory.footprint()

    def profile(self, folder: Path) -> AbstractContextManager[object]:
        return profiled(folder, self.device)


def _read_scores(scores: Tensor, batch: Batch) -> tuple[Array, Array]:
    on_host = to_numpy(scores)
    losses = read_losses(on_host[:, :-1], batch)
    return losses, on_host[: len(losses), -1].astype(bool)
