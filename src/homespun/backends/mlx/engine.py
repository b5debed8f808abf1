"""The Engine protocol on MLX.

The engine holds the weights, gradients and optimizer state. The model (model.py) and the update rules are pure
functions of those. MLX is lazy: its operations only build a graph, which runs when `mx.eval` or `mx.async_eval` is
called on a result, so where those calls stand decides how much memory is held at once.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from homespun.backends import fast_paths
from homespun.backends.engine import Engine, ExecutionConfig, Tower, frozen_dtype
from homespun.backends.gradient_buckets import Bucket, SumBucket
from homespun.backends.mlx import fused
from homespun.backends.mlx.arrays import packed_lengths, to_numpy
from homespun.backends.mlx.block_attention import block_masks
from homespun.backends.mlx.bucket_sums import evaluate_in_buckets
from homespun.backends.mlx.costs import MlxCosts
from homespun.backends.mlx.decoder import Decoder, DecoderPass
from homespun.backends.mlx.experts import Routing, routing_totals
from homespun.backends.mlx.generation import MlxBatchGeneration, MlxGeneration
from homespun.backends.mlx.gradients import accumulate, with_router_grads
from homespun.backends.mlx.images import BatchImages
from homespun.backends.mlx.linear import stored_levels
from homespun.backends.mlx.loss import Scores, chunked_scores
from homespun.backends.mlx.micro_batch import MicroBatch, balanced_counts, to_device, token_ids, weigher
from homespun.backends.mlx.model import ForwardOptions, Model, ModelOutput, Weights
from homespun.backends.mlx.offloading import OffloadedDecoder
from homespun.backends.mlx.optimizer import Parameters
from homespun.backends.mlx.profiling import profile_into
from homespun.backends.mlx.rotary import longrope_context
from homespun.backends.mlx.streaming import StreamedWeights
from homespun.backends.mlx.top_tokens import TopTokens
from homespun.backends.mlx.wanted_tokens import WantedTokens
from homespun.backends.shared_prefixes import can_share_prefixes
from homespun.backends.workload import bytes_when_frozen
from homespun.data.batching import IGNORE_INDEX, Batch, ImageRef
from homespun.hardware import memory
from homespun.hardware.devices import Device
from homespun.model.spec import ModelSpec
from homespun.offload.base_files import BaseFiles
from homespun.offload.weight_reader import read_whole
from homespun.optim.rules import Optimizer, Rates
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)


class MlxEngine:
    loss: mx.array  # summed over the micro-batches so far, as are the gradients

    def __init__(
        self,
        device: Device,
        model_spec: ModelSpec,
        execution: ExecutionConfig,
        optimizer: Optimizer | None,
        tower: Tower | None = None,
        base_files: BaseFiles | None = None,
    ) -> None:
        self.base_files = base_files
        on_cpu = device.kind == "cpu"
        mx.set_default_device(mx.cpu if on_cpu else mx.gpu)
        self.model_spec = model_spec
        self.execution = execution
        self.tower = tower  # it holds its own tensors
        self.costs = MlxCosts(device)
        self.packs_sequences = self.costs.packs_sequences(model_spec.config)
        self.dtype = getattr(mx, execution.precision)
        # Queued work holds its memory. A GPU must be kept fed, and MLX bounds its queue; a CPU gains nothing by one.
        self._submit = mx.eval if on_cpu else mx.async_eval
        self._compiled_functions: dict[Hashable, Callable[..., Any]] = {}
        self._graph_file: Path | None = None  # where a micro-batch's graph is written while profiling

        self.frozen: Weights = {}  # without an optimizer, all the weights
        self.weights_version = 0  # it grows whenever `weights` change
        self.streamed = StreamedWeights(model_spec, execution.offload, base_files, self.dtype)
        self._offloaded: OffloadedDecoder | None = None
        self.trained = Parameters(model_spec, optimizer, self.dtype) if optimizer else None
        self.zero_grad()

    @cached_property
    def model(self) -> Model:
        """Built at first use, because mlx-lm's model needs the loaded weights."""
        if self.model_spec.config.library:
            from homespun.backends.mlx.mlx_lm_model import MlxLmModel  # mlx-lm is optional, and slow to import

            return MlxLmModel(self.model_spec, self.dtype, self.frozen if self.model_spec.lora else self.weights)
        return Decoder(self.model_spec, self.dtype)

    @property
    def offloaded(self) -> OffloadedDecoder:
        if self._offloaded is None:
            assert isinstance(self.model, Decoder), "only our own decoder can be offloaded"
            self._offloaded = OffloadedDecoder(self.model, self.streamed, self._submit)
        return self._offloaded

    @property
    def weights(self) -> Weights:
        """The weights as they are now, as the model takes them."""
        if self.trained:
            return self.frozen | self.trained.for_model()
        return {
            name: array.astype(self.dtype) if self.model_spec.tensors[name].role == "adapter" else array
            for name, array in self.frozen.items()
        }

    def load_tensors(self, tensors: Iterable[tuple[str, Array]]) -> None:
        self.weights_version += 1
        for key, values in tensors:
            name, _, slot = key.partition(":")
            if name in self.streamed.names:
                continue
            if self.tower and self.model_spec.in_tower(name):
                self.tower.load_tensor(name, values)
                continue
            array = mx.array(values)
            del values  # before the next one is read
            if self.trained and name in self.trained.specs:
                array = self.trained.write(name, slot, array)
            else:
                array = self.frozen[name] = self._in_frozen_dtype(name, array)
            if slot != "grad":
                mx.eval(array)  # which frees the copy that came in

    def shareable_names(self) -> set[str]:
        return set() if self.trained or self.streamed.names else self.model_spec.base_names & self._as_loaded().keys()

    def share_tensors(self, owner: Engine, names: Collection[str]) -> None:
        assert isinstance(owner, MlxEngine)
        arrays = owner._as_loaded()
        self.frozen |= {name: arrays[name] for name in names}

    def _as_loaded(self) -> Weights:
        """mlx-lm's model takes a base out of `frozen`, and converts some of its tensors."""
        unconverted: Weights = getattr(self.model, "unconverted", {})
        return self.frozen | unconverted

    def get_tensor(self, name: str) -> Array:
        name, _, slot = name.partition(":")
        if self.trained and name in self.trained.specs:
            return to_numpy(self.trained.read(name, slot))
        if self.tower and self.model_spec.in_tower(name):
            return self.tower.get_tensor(name)
        if name in self.streamed.names:
            return to_numpy(self._in_frozen_dtype(name, mx.array(read_whole(self.streamed.extent(name)))))
        return to_numpy(self.frozen[name])

    @property
    def shares_prefixes(self) -> bool:
        return can_share_prefixes(self.model_spec.config) and fast_paths.enabled("shared_prefixes")

    def forward_backward(self, batch: Batch, scale: float) -> None:
        assert self.trained
        if self.execution.offload.by_layer:
            self.forward_backward_by_layer([batch], scale, check=lambda: None)
            return
        if not _has_targets(batch):
            _weigh_nothing(batch)
            return
        grads = self._build_passes(batch, scale)
        self.trained.take_gradients(grads)
        # MLX orders the work by the order of these. Asked only for the stacks, it would leave every adapter's gradient
        # to the end of the backward pass, and hold all the activations until then.
        mx.async_eval(self.loss, [grads[name] for name in self.model_spec.trained])
        mx.async_eval(self.trained.grads)

    def forward_backward_in_buckets(
        self, batch: Batch, scale: float, buckets: Sequence[Bucket], on_complete: Callable[[SumBucket], None]
    ) -> None:
        assert self.trained
        # Buckets may not follow the layers of a library's model, and stages out of order would hold its activations.
        is_possible = _has_targets(batch) and not (self.execution.offload.by_layer or self.model_spec.config.library)
        if is_possible and fast_paths.enabled("overlap"):
            grads = self._build_passes(batch, scale)
            evaluate_in_buckets(self.trained, self.loss, grads, buckets, on_complete)
        else:
            self.forward_backward(batch, scale)

    def _build_passes(self, batch: Batch, scale: float) -> Weights:
        """Adds to the loss, and returns what `Parameters.take_gradients` takes. Neither is evaluated."""
        assert self.trained
        self._submit(self.loss)  # on a CPU, this waits for the micro-batch before
        options = self._options(batch)._replace(recompute=self.execution.recompute, training=True)
        micro_batch = self._micro_batch(batch, options, scale)
        weigh = weigher(batch, micro_batch, scale)
        # MLX keeps a graph for each shape that it compiles, and hardly two packed micro-batches have the same.
        compiles = self._compiles_passes() and not (options.packed_lengths or options.images or weigh)
        bind = self._compiled if compiles else partial
        run = bind(accumulate, self.model, self.model_spec.head, options, self.execution.loss_chunk, weigh)
        grads: Weights
        self.loss, grads = run(self.weights, self.trained.unstacked_grads(), self.loss, micro_batch)
        if self._graph_file:
            mx.export_to_dot(str(self._graph_file), self.loss, *grads.values())
        return grads

    def forward_backward_by_layer(self, batches: Sequence[Batch], scale: float, check: Callable[[], None]) -> None:
        assert self.trained
        trained_on = list(filter(_has_targets, batches))
        for batch in filterfalse(_has_targets, batches):
            _weigh_nothing(batch)
        together = self.execution.offload.streams_weights and trained_on
        for group in [trained_on] if together else [[batch] for batch in trained_on]:
            passes, micro_batches = self._passes(group, scale)
            weighs = [weigher(*own, scale) for own in zip(group, micro_batches, strict=True)]
            grads = self.trained.pop_unstacked_grads()
            with self.offloaded.by_layer(passes, self.weights, self.execution, check) as run:
                run.graph_file = self._graph_file
                self.loss = self.loss + run.accumulate(micro_batches, weighs, grads)
            self.trained.take_gradients(grads)
            self._submit(self.loss, self.trained.grads)

    def count_routing(self, batch: Batch) -> Array:
        counted = balanced_counts(batch)
        totals = []

        def count(routing: Routing) -> Routing:
            totals.append(routing_totals(routing, counted))
            return routing

        options = self._options(batch)._replace(on_routing=count)
        tokens = token_ids(batch, options)
        if self.execution.offload.streams_weights:
            passes = [DecoderPass(self.offloaded.decoder, tokens, None, options)]
            with self.offloaded.by_layer(passes, self.weights, self.execution) as run:
                run.forward()
        else:
            self.model.forward(self.weights, tokens, mx.array([0]), None, options)
        return to_numpy(mx.stack(totals).sum(0))

    def synchronize(self) -> None:
        mx.eval(self.loss, [self.trained.grads, self.trained.weights] if self.trained else [])
        mx.synchronize()  # an array can be ready before its command buffer has ended, and reported its error

    def loss_and_grad_norm(self) -> tuple[float, float]:
        assert self.trained
        loss, grad_norm = mx.stack([self.loss, self.trained.grad_norm()]).tolist()
        return loss, grad_norm

    def optimizer_step(self, rates: Rates) -> None:
        if self.trained is None:
            return
        # The update's shapes never change, so a GPU always gains by compiling it. A CPU needs g++ for each kernel.
        compiles = fused.gpu_uses("mlx_compile") or self._compiles_passes()
        if self.trained.optimizer.refreshes(rates.count):  # Shampoo's roots are computed in NumPy
            compiles = False
        self.weights_version += 1
        self.trained.step(rates, self._compiled if compiles else partial, self._submit)

    def zero_grad(self) -> None:
        self.loss = mx.zeros(())
        if self.trained:
            self.trained.zero_grad()

    def score(self, batch: Batch) -> tuple[Array, Array]:
        [scores] = self.score_by_layer([batch], check=lambda: None)
        return scores

    def score_by_layer(self, batches: Sequence[Batch], check: Callable[[], None]) -> list[tuple[Array, Array]]:
        scored = iter(self._scores(list(filter(_has_targets, batches)), check))
        results = []
        for batch in batches:
            if _has_targets(batch):
                results.append(_unpadded(batch, next(scored)))
            else:
                results.append((_no_losses(batch), np.zeros(0, bool)))
        return results

    def top_logprobs(self, batch: Batch, k: int) -> tuple[Array, Array]:
        k = min(k, self.model_spec.config.vocab_size)
        if not _has_targets(batch):
            return np.zeros((0, k), np.int32), np.zeros((0, k), np.float32)
        if self.execution.offload.streams_weights:
            passes, [micro_batch] = self._passes([batch], scale=None)
            with self.offloaded.by_layer(passes, self.weights, self.execution) as run:
                top = run.top_tokens(micro_batch["positions"], k)
        else:
            output, _ = self._forward(batch)
            top = TopTokens(output.hidden, output.softcap, self.execution.loss_chunk, k)
            top.add_slab(0, output.head)
        return _unpadded(batch, top.logprobs())

    def start_generation(self) -> MlxGeneration:
        return MlxGeneration(self)

    def start_batch_generation(self, slots: int, capacity: int) -> MlxBatchGeneration:
        return MlxBatchGeneration(self, slots, capacity)

    def prefetch_images(self, image_refs: Iterable[ImageRef]) -> None:
        if self.tower:
            self.tower.prefetch(image_refs)

    def apply_offload(self) -> None:
        self.close_files()
        self.streamed = StreamedWeights(self.model_spec, self.execution.offload, self.base_files, self.dtype)
        self._offloaded = None
        self.weights_version += 1
        self.frozen = {name: array for name, array in self.frozen.items() if name not in self.streamed.names}
        mx.clear_cache()
        if missing := [name for name in self._resident_frozen_names() if name not in self.frozen]:
            assert self.base_files
            self.load_tensors((name, read_whole(extent)) for name, extent in self.base_files.extents(missing).items())

    def offload_wait(self) -> float:
        return self._offloaded.take_wait() if self._offloaded else 0.0

    def close_files(self) -> None:
        if self._offloaded:
            self._offloaded.close()

    def set_memory_limit(self, budget: int | None, need: int) -> None:
        mx.clear_cache()
        memory.release_heap()
        if not fused.on_gpu():
            if self.execution.offload.by_layer and memory.reuse_heap(any_size=True):
                mx.set_cache_limit(0)  # every layer needs the same buffers, and the heap now keeps them
            return
        working_set = mx.device_info()["max_recommended_working_set_size"]
        # Above this limit MLX gives back its cache and waits for queued work, whose buffers it holds until that ends.
        # It raises no error, so the memory guard watches the footprint, of which the buffers are only a part.
        buffers = max(min(need, budget or working_set) - self.costs.runtime(self.model_spec), 0)
        mx.set_memory_limit(buffers)
        # Within the limit, one micro-batch's buffers stay for the next.
        mx.set_cache_limit(buffers)
        # Only what is never freed is wired. Wired buffers that come and go have been tied to kernel panics.
        frozen = [self.model_spec.tensors[name] for name in self._resident_frozen_names()]
        # That includes the buffers that layers are streamed through, which are made now so that they get their share.
        buffer_bytes = self.offloaded.streamed.allocate() if self.streamed.names else 0
        mx.set_wired_limit(min(bytes_when_frozen(frozen, self.dtype.size) + buffer_bytes, working_set))

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with profile_into(folder) as graph_file:
            self._graph_file = graph_file
            try:
                yield
            finally:
                self._graph_file = None

    def memory_used(self) -> int:
        return memory.footprint()

    def _resident_frozen_names(self) -> list[str]:
        """The tensors that belong in `frozen`."""
        elsewhere = self.streamed.names | (self.trained.specs if self.trained else {})
        names = (name for name in self.model_spec.tensors if name not in elsewhere)
        return [name for name in names if not self.model_spec.in_tower(name)]

    def _in_frozen_dtype(self, name: str, weight: mx.array) -> mx.array:
        spec = self.model_spec.tensors[name]
        if spec.role == "levels":
            return stored_levels(weight, self.dtype)
        dtype = frozen_dtype(spec, self.execution.precision)
        return weight.astype(getattr(mx, dtype)) if dtype else weight

    def _scores(self, batches: Sequence[Batch], check: Callable[[], None]) -> list[Scores]:
        if batches and self.execution.offload.streams_weights:
            passes, micro_batches = self._passes(batches, scale=None)
            with self.offloaded.by_layer(passes, self.weights, self.execution, check) as run:
                return run.scores(micro_batches)
        scores = []
        for batch in batches:
            scores.append(chunked_scores(*self._forward(batch), self.execution.loss_chunk))
            check()
        return scores

    def _forward(self, batch: Batch) -> tuple[ModelOutput, MicroBatch]:
        """For scoring, with the weights in memory."""
        options = self._options(batch)
        micro_batch = self._micro_batch(batch, options, scale=None)
        output = self.model.forward(self.weights, micro_batch["tokens"], micro_batch["positions"], None, options)
        return output, micro_batch

    def _passes(self, batches: Sequence[Batch], scale: float | None) -> tuple[list[DecoderPass], list[MicroBatch]]:
        """For going a layer at a time. `scale` is None for scoring."""
        passes = []
        micro_batches = []
        for batch in batches:
            options = self._options(batch)._replace(training=scale is not None)
            micro_batch = self._micro_batch(batch, options, scale)
            options = with_router_grads(options, micro_batch)
            passes.append(DecoderPass(self.offloaded.decoder, micro_batch["tokens"], micro_batch["noise"], options))
            micro_batches.append(micro_batch)
        return passes, micro_batches

    def _micro_batch(self, batch: Batch, options: ForwardOptions, scale: float | None) -> MicroBatch:
        """`scale` is None for scoring, which has no dropout."""
        lora = self.model_spec.lora
        return to_device(batch, options, scale or 0.0, dropout=scale is not None and bool(lora and lora.dropout))

    def _options(self, batch: Batch) -> ForwardOptions:
        masks = block_masks(self.model_spec.config, self.execution, batch)
        context = longrope_context(self.model_spec.config)
        long_sequences = tuple(length > context for length in batch.unpadded_lengths) if context else ()
        images = None
        if batch.image_refs:
            assert self.tower
            images = BatchImages(self.model_spec.config, batch, self.tower.features(batch.image_refs, self.execution))
        return ForwardOptions(
            block_masks=masks,
            mlp_tile=self.execution.mlp_tile,
            packed_lengths=packed_lengths(batch),
            distinct=batch.distinct_tokens(),
            wanted=None if self.execution.compile else WantedTokens(batch),
            long_sequences=long_sequences,
            images=images,
        )

    def _compiles_passes(self) -> bool:
        if not (self.execution.compile and fast_paths.enabled("mlx_compile")):
            return False
        if mx.default_device() == mx.cpu and not shutil.which("g++"):
            log.warning("Running without compiling, which is slower: MLX needs g++ to compile for a CPU.")
            self.execution = replace(self.execution, compile=False)
        return self.execution.compile

    def _compiled(self, function: Callable[..., Any], *constants: object) -> Callable[..., Any]:
        """The function with these hashable first arguments bound, and compiled."""
        key = (function, constants)
        if key not in self._compiled_functions:
            self._compiled_functions[key] = mx.compile(partial(function, *constants))
        return self._compiled_functions[key]


def _has_targets(batch: Batch) -> bool:
    return bool((batch.targets != IGNORE_INDEX).any())


def _no_losses(batch: Batch) -> Array:
    """The cross entropies of a batch without targets."""
    return np.zeros(batch.soft_targets.ids.shape if batch.soft_targets else 0, np.float32)


def _weigh_nothing(batch: Batch) -> None:
    """A term gets its value even if its examples have no target."""
    if batch.weigh:
        batch.weigh(_no_losses(batch))


def _unpadded(batch: Batch, results: tuple[mx.array, mx.array]) -> tuple[Array, Array]:
    mx.eval(results)
    first, second = (to_numpy(array)[: batch.loss_targets().real] for array in results)
    return first, second
