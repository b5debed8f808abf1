"""How a model that only scores or generates is placed: whole on its device, or with as little streamed as must be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from homespun.backends import layer_values, memory_terms, offload_terms
from homespun.backends.costs import costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import LayerShape, largest
from homespun.backends.workload import FLOAT32, Workload, itemsize_of
from homespun.hardware.devices import Device, Precision
from homespun.model.spec import ModelSpec
from homespun.offload.config import Offload
from homespun.optim.rules import Optimizer
from homespun.planning.execution import HEADROOM
from homespun.planning.kv_cache import MAX_SLOTS, CachePlanner
from homespun.planning.memory import SCORING_TOKENS, inference_bytes, requires_blockwise
from homespun.planning.offload_search import fewest
from homespun.planning.offloading import fits_in_ram, streamed_bytes

PASS_TOKENS = 4 * SCORING_TOKENS  # a streamed model is read once to score this many
CHAT_TOKENS = 4096  # the KV cache for which a streamed model leaves room, if it can
RESIDUAL_COPIES = 4  # of (tokens, width) in a layer's forward pass: its input, two sums and a norm's output
NO_UPDATES = Optimizer("sgd", 0.0, 0.0, 0.0)  # a Workload needs an optimizer


@dataclass(frozen=True)
class InferencePlanner:
    model_spec: ModelSpec
    device: Device
    seq_len: int  # the longest sequence that goes through the model at once
    cached_tokens: int = SCORING_TOKENS  # the least for which there must be room in the KV cache
    stored_dtype: str | None = None  # of the matrices on disk, where the config may be wrong about it

    def choose(self, precisions: Sequence[Precision], offload: str) -> ExecutionConfig:
        """The fastest way that fits, or else the leanest. `precisions` has the preferred one first."""
        tried = []
        for execution in self._candidates(precisions, offload):
            if self.fits(execution):
                return execution
            tried.append(execution)
        return min(tried, key=self.peak)

    def fits(self, execution: ExecutionConfig) -> bool:
        return self.peak(execution) <= self.device.budget

    def peak(self, execution: ExecutionConfig) -> int:
        if execution.offload:
            return self._streamed_peak(execution)
        loading = inference_bytes(self.model_spec, self.device, execution.precision)
        if self.model_spec.config.library:  # whose layers are not known well enough for more
            return loading
        return max(loading, self._held(execution) + self._forward_pass(execution))

    def cache_budget(self, execution: ExecutionConfig) -> int:
        """Bytes for the slots of generation: the one that `peak` counts, and whatever it leaves of the budget."""
        first_slot = CachePlanner(self.model_spec, execution.precision).slot_bytes(self.cached_tokens)
        return first_slot + self.device.budget - self.peak(execution)

    def peak_with_slots(self, execution: ExecutionConfig) -> int:
        """With as many chats as can be generated at once."""
        chat = CachePlanner(self.model_spec, execution.precision).slot_bytes(self._chat_tokens)
        return min(self.peak(execution) + MAX_SLOTS * chat, self.device.budget)

    def bytes_read(self, execution: ExecutionConfig) -> int:
        """In one pass through the model. Of the embedding, only the rows of its tokens are read."""
        offload = execution.offload
        itemsize = self._workload.stored_itemsize if offload.weights_in == "disk" else itemsize_of(execution.precision)
        layers = streamed_bytes(self._workload, replace(offload, tables=False), itemsize)
        return layers + self._workload.head_bytes[itemsize]

    def _candidates(self, precisions: Sequence[Precision], offload: str) -> Iterator[ExecutionConfig]:
        if offload != "on":
            for precision in precisions:
                yield self._plain(precision)
                yield replace(self._plain(precision), mlp_tile=self._mlp_tile)
        if offload != "off" and not self.model_spec.config.library:
            for precision in precisions:
                yield self._streamed(precision, everything=offload == "on")

    def _plain(self, precision: Precision) -> ExecutionConfig:
        blockwise = requires_blockwise(self.model_spec.config, self.device, self.seq_len)
        return ExecutionConfig(
            precision=precision,
            micro_batch=max(1, SCORING_TOKENS // self.seq_len),
            attention="blockwise" if blockwise else "fused",
        )

    def _streamed(self, precision: Precision, everything: bool) -> ExecutionConfig:
        """The tables go first, since only the head is read whole, and loading either takes a copy of it."""
        plain = replace(self._plain(precision), mlp_tile=self._mlp_tile)
        total = self.model_spec.config.num_layers
        for_chat = max(self._kv_cache(plain, self._chat_tokens) - self._kv_cache(plain, self.cached_tokens), 0)

        def streaming(layers: int) -> ExecutionConfig:
            in_ram = replace(plain, offload=Offload(layers, tables=True, weights_in="ram"))
            if self.device.kind == "cuda" and fits_in_ram(self._workload, self.device, in_ram):
                return in_ram
            return replace(plain, offload=Offload(layers, tables=True, weights_in="disk"))

        def is_enough(layers: int) -> bool:
            return self.peak(streaming(layers)) + for_chat <= self.device.budget / HEADROOM

        layers = None if everything else fewest(list(range(total + 1)), is_enough)
        return streaming(total if layers is None else layers)

    @property
    def _chat_tokens(self) -> int:
        return min(CHAT_TOKENS, self.model_spec.config.context)

    @property
    def _mlp_tile(self) -> int:
        is_long = self.seq_len > SCORING_TOKENS and not self.model_spec.config.library
        return SCORING_TOKENS if is_long else 0

    # Memory, in bytes.

    @cached_property
    def _workload(self) -> Workload:
        """Its step is one pass of scoring."""
        seq_len = max(self.seq_len, SCORING_TOKENS)
        config = self.model_spec.config
        if self.stored_dtype:
            config = replace(config, hf_config=config.hf_config | {"dtype": self.stored_dtype})
        model_spec = replace(self.model_spec, config=config, frozen=True)
        return Workload(model_spec, NO_UPDATES, seq_len, batch_size=max(PASS_TOKENS // seq_len, 1))

    def _streamed_peak(self, execution: ExecutionConfig) -> int:
        one_row = replace(execution, micro_batch=1)
        buffers = costs_for(self.device).offload_memory(self._workload, one_row).buffers
        waiting = offload_terms.waiting_streams(self._workload, one_row)
        return self._held(execution) + buffers + waiting + self._forward_pass(execution)

    def _held(self, execution: ExecutionConfig) -> int:
        """The resident weights, and the runtime."""
        workload = self._workload
        itemsize = itemsize_of(execution.precision)
        weights = workload.trained_bytes + workload.frozen_bytes[itemsize]
        weights -= streamed_bytes(workload, execution.offload, itemsize)
        return weights + costs_for(self.device).runtime(self.model_spec)

    def _forward_pass(self, execution: ExecutionConfig) -> int:
        """One layer's temporaries or else the logits, beside the KV cache."""
        workload = self._workload
        one_row = replace(execution, micro_batch=1, recompute=self.model_spec.config.num_layers)
        itemsize = itemsize_of(execution.precision)

        def in_layer(layer: LayerShape) -> int:
            mlp = 3 * itemsize * layer.config.active_mlp_width
            per_token = layer_values.kept_per_token(layer, itemsize) - 2 * itemsize * layer.config.active_mlp_width
            per_token += RESIDUAL_COPIES * FLOAT32 * layer.width
            dequantized = itemsize * layer.largest_matrix if layer.bits else 0
            return workload.seq_len * per_token + memory_terms.tile_tokens(workload, one_row) * mlp + dequantized

        attention = costs_for(self.device).micro_batch_memory(workload, one_row).attention
        logits = memory_terms.logits_in_chunk(workload, one_row) * (itemsize + FLOAT32)
        if execution.offload.tables:
            logits = offload_terms.streamed_loss(workload, one_row, training=False)
        temporaries = max(int(largest(workload.layers, in_layer)) + attention, logits)
        return (
            temporaries + memory_terms.across_layers(workload, one_row) + self._kv_cache(execution, self.cached_tokens)
        )

    def _kv_cache(self, execution: ExecutionConfig, tokens: int) -> int:
        return CachePlanner(self.model_spec, execution.precision).cache_bytes(tokens)
