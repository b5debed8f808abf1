"""What training costs on MLX, for the planner. This file must not import MLX."""

from dataclasses import dataclass, replace
from functools import partial

from homespun.backends import memory_terms, time_terms
from homespun.backends.costs import Cost, ExecutionOptions, MicroBatchMemory, OffloadMemory, StepCost
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import LayerShape, largest, plain_delta_bytes
from homespun.backends.memory_terms import GPU_SLACK, MB
from homespun.backends.mlx import delta_kernel, offload_costs
from homespun.backends.shared_prefixes import can_share_prefixes
from homespun.backends.workload import FLOAT32, Workload, itemsize_of
from homespun.hardware.devices import Device, Precision
from homespun.hardware.known_devices import Roofline
from homespun.model.architecture import ModelConfig
from homespun.model.spec import ModelSpec

CPU_RUNTIME = 150 * MB  # tuned against measured processes
METAL_RUNTIME = 250 * MB  # an estimate
TOWER_RUNTIME = 300 * MB  # PyTorch, which runs a vision tower in the same process
COMPILE_SECONDS = 3.0  # an estimate: tracing 30 layers takes under a second, and Metal then builds a few dozen kernels

# On Metal, MLX's attention has a fused backward pass for these head sizes, which takes this many keys at a time.
FUSED_HEAD_DIMS = (64, 72, 80, 96, 128, 192, 256)
FUSED_KEY_BLOCK = 1024
# Without the fused cross entropy, Metal holds the logits and three float32 tensors of their size until their work ends.
UNFUSED_LOGIT_COPIES = 3
UNFUSED_LOGIT_TRAFFIC = 34  # bytes that the plain operations move for each logit, beyond the shared estimate
DEQUANTIZING_BYTES = 9  # for each weight, while a matrix is dequantized to float32 (measured on a CPU)
MUON_STACK_COPIES = 6  # of a stack in float32: its gradient, momentum, direction and weights, and Newton-Schulz's terms
# The buffers of queued work live until it ends. The plan allows this share of its tensors for them, up to a limit.
QUEUE_SHARE = 1 / 9
MAX_QUEUE_BYTES = 2**30
# A CPU allocates the buffers of dozens of operations before it runs the first. These are tuned for passes by layer.
BLOCKWISE_REUSE = 0.5  # the share of blockwise attention's memory that the MLP's backward pass can have before it
CPU_RECOMPUTE_SLACK = 1.1
CPU_DEQUANTIZED_MATRICES = 5  # as large as the largest. With few tokens, they are nearly all that a layer holds
# Since a CPU allocates ahead, the loss holds the buffers of two chunks at once, and reuses few of them (measured).
CPU_CHUNKS_IN_FLIGHT = 2
CPU_BYTES_PER_LOGIT = 10
# On Metal, packed sequences share a call of attention as long as its rows are at most this many times their tokens.
MAX_ROW_PADDING = 1.5
STACKED_ROLES = ("adapter", "norm", "bias")  # small tensors, of which those of one shape share an array
STACK_SIZE = 2**23  # the most values in such an array, which is 32 MB in float32
# About this many parameters are updated in one evaluation. Their old and new copies exist together, so a larger group
# costs memory, and a smaller one costs launches. In float32 it is 16 MB a copy.
UPDATE_GROUP_SIZE = 2**22


@dataclass(frozen=True)
class MlxCosts:
    """See `BackendCosts`. The device's kind is "metal" or "cpu"."""

    device: Device

    def auto_precision(self, width: int) -> Precision:
        return self.device.half or "float32"

    def packs_sequences(self, config: ModelConfig) -> bool:
        return not config.library  # mlx-lm's layers cannot be told where a sequence ends

    def shares_prefixes(self, config: ModelConfig) -> bool:
        is_enabled = "shared_prefixes" not in self.device.disabled
        return is_enabled and self.packs_sequences(config) and can_share_prefixes(config)

    def requires_blockwise(self, config: ModelConfig, seq_len: int) -> bool:
        # MLX's own attention neither computes a pattern nor skips what lies outside a sliding window.
        if config.pattern:
            return True
        return config.min_window is not None and config.min_window < seq_len

    def options(self, workload: Workload) -> ExecutionOptions:
        config = workload.model_spec.config
        return ExecutionOptions(
            max_micro_batch_tokens=time_terms.max_micro_batch_tokens(self.device),
            max_loss_chunk=time_terms.max_loss_chunk(config, self.device),
            # A compiled graph would hold on to the block mask of the first micro-batch. And MLX keeps a graph for each
            # shape, of which packed micro-batches have too many. Metal compiles the update whatever this says.
            can_compile=not (config.library or config.pattern or workload.lengths) and self._enabled("mlx_compile"),
            compile_may_pay=self.device.kind == "metal",  # on a CPU no gain could be measured
            compile_seconds=COMPILE_SECONDS,
            fused_attention_keeps_scores=not self._has_fused_backward(config),
        )

    def micro_batch_memory(self, workload: Workload, execution: ExecutionConfig) -> MicroBatchMemory:
        slack = GPU_SLACK if self.device.kind == "metal" else 1.0
        vision = int(memory_terms.vision_tower(workload, execution) * slack)
        if execution.offload.by_layer:
            return MicroBatchMemory(*self._by_layer_memory(workload, execution, slack), vision)

        loss = self._loss_memory(workload, execution)
        activations = self._activations(workload, execution, loss) + _adapter_copies(workload, execution)
        activations = int(activations * slack)
        one_micro_batch = execution.micro_batch >= workload.step_rows and not workload.lengths
        if one_micro_batch and workload.model_spec.lora is None:
            # With nothing to accumulate into, a layer's gradient appears only as its activations go.
            gradients = FLOAT32 * memory_terms.held_at_peak(workload, execution, lambda layer: layer.weights)
            activations = max(activations - gradients, 0)
        return MicroBatchMemory(
            activations=activations,
            attention=int(self._attention_memory(workload, execution) * self._row_padding(workload) * slack),
            loss=int(loss * slack),
            vision=vision,
        )

    def offload_memory(self, workload: Workload, execution: ExecutionConfig) -> OffloadMemory:
        return offload_costs.offload_memory(workload, execution, on_cpu=self.device.kind == "cpu")

    def update_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        # Loading the embedding takes one copy of it, and updating a tensor about four.
        copies = 1 if workload.model_spec.lora else 4
        scratch = copies * max(memory_terms.largest_tensor(workload, execution), FLOAT32 * workload.largest_trained)
        if self.device.kind == "metal" and workload.optimizer.name == "muon" and not workload.model_spec.lora:
            at_once = min(workload.layer_weights, UPDATE_GROUP_SIZE + max(STACK_SIZE, workload.largest_matrix))
            scratch = max(scratch, MUON_STACK_COPIES * FLOAT32 * at_once)
        return scratch

    def inference_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        return memory_terms.largest_tensor(workload, execution)

    def exchange_buffers(self, workload: Workload) -> int:
        return memory_terms.host_exchange_buffers(workload)

    def runtime(self, model_spec: ModelSpec) -> int:
        framework = METAL_RUNTIME if self.device.kind == "metal" else CPU_RUNTIME
        if model_spec.config.tower:
            framework += TOWER_RUNTIME
        return memory_terms.host_runtime(framework, model_spec, self.device)

    def training_runtime(self, execution: ExecutionConfig, tensor_bytes: int) -> int:
        if self.device.kind == "cpu":
            return 0
        return min(int(tensor_bytes * QUEUE_SHARE), MAX_QUEUE_BYTES)

    def step_cost(self, workload: Workload, execution: ExecutionConfig) -> StepCost:
        packs = self.packs_sequences(workload.model_spec.config)
        micro_batches = time_terms.count_micro_batches(workload, execution, packs)
        if execution.offload.by_layer:  # whose passes are never compiled
            forward_backward = time_terms.forward_backward(workload, replace(execution, compile=False), micro_batches)
            replay = offload_costs.replay_cost(workload, execution, micro_batches, on_cpu=self.device.kind == "cpu")
            forward_backward = forward_backward.plus(replay)
        else:
            forward_backward = time_terms.forward_backward(workload, execution, micro_batches)
        if execution.attention == "blockwise":
            forward_backward = forward_backward.plus(time_terms.blockwise_attention(workload, execution, micro_batches))
        forward_backward = forward_backward.plus(time_terms.repeated_prefix(workload, execution, micro_batches))
        update = time_terms.optimizer_update(workload, fused=self._metal_uses("mlx_compile"))
        if self.device.kind == "metal":
            forward_backward = forward_backward.plus(self._unfused_on_metal(workload, execution))
        if self.device.kind == "cpu":
            forward_backward = forward_backward.plus(_slow_cpu_kernels(workload, execution))
            # The update also goes a value at a time, and takes about as long as one and a half exponentials for each.
            update = update.plus(Cost(exponentials=1.5 * workload.trained_parameters))
        return StepCost(forward_backward=forward_backward, update=update)

    def step_seconds(self, workload: Workload, execution: ExecutionConfig, roofline: Roofline) -> float:
        cost = self.step_cost(workload, execution)
        total = cost.forward_backward.plus(cost.update)
        if self.device.kind == "metal":  # an attention kernel gets about half the matmul rate, so it counts twice
            total = total.plus(Cost(flops=time_terms.attention_flops(workload, execution.recompute)))
        return time_terms.seconds(total, self.device, roofline)

    def _enabled(self, fast_path: str) -> bool:
        return fast_path not in self.device.disabled

    def _metal_uses(self, fast_path: str) -> bool:
        return self.device.kind == "metal" and self._enabled(fast_path)

    def _has_fused_backward(self, config: ModelConfig) -> bool:
        has_soft_cap = any(attention.soft_cap for attention in config.attentions)
        return self._metal_uses("mlx_attention") and config.max_sizes.head_dim in FUSED_HEAD_DIMS and not has_soft_cap

    def _has_fused_loss(self, config: ModelConfig) -> bool:
        """The kernel has no soft cap. Only running a library's model shows whether it needs one."""
        return self._metal_uses("mlx_cross_entropy") and not (config.library or config.logit_soft_cap)

    def _row_padding(self, workload: Workload) -> float:
        """At most how many times a micro-batch's tokens the rows are that attention is given."""
        is_packed = workload.lengths and self.packs_sequences(workload.model_spec.config)
        padding = MAX_ROW_PADDING if is_packed and self.device.kind == "metal" else 1.0
        return padding * workload.most_sharing  # each sequence has its own copy of a shared prefix

    def _activations(self, workload: Workload, execution: ExecutionConfig, in_turn: int) -> int:
        """The shared estimate and what MLX keeps beyond it. The backward pass reuses `in_turn` bytes of other parts."""
        own_scratch = partial(self._own_scratch, workload, execution)
        activations = memory_terms.activations(workload, execution, in_turn, own_scratch)
        tokens = memory_terms.micro_batch_tokens(workload, execution)
        extra = memory_terms.held_at_peak(workload, execution, partial(self._extra_layer_values, workload, execution))
        return activations + tokens * itemsize_of(execution.precision) * extra

    def _by_layer_memory(self, workload: Workload, execution: ExecutionConfig, slack: float) -> tuple[int, int, int]:
        """The activations, and what attention and the loss add to them. A layer and the loss never work together."""
        model_spec = workload.model_spec
        unit = offload_costs.one_layer_at_a_time(workload, execution)
        stream = memory_terms.residual_stream(workload, execution)
        attention = self._attention_memory(workload, unit) * self._row_padding(workload)
        in_turn = 0
        if self.device.kind == "cpu":
            in_turn = int(attention * BLOCKWISE_REUSE) if execution.attention == "blockwise" else 0
            slack = CPU_RECOMPUTE_SLACK if execution.recompute else slack
        layer = self._activations(workload, unit, in_turn) - unit.recompute * stream
        if self.device.kind == "cpu" and model_spec.quantized:
            layer = max(layer, CPU_DEQUANTIZED_MATRICES * FLOAT32 * workload.largest_matrix)
        if execution.offload.tables and workload.head_bytes[FLOAT32]:
            dequantizing = 0 if self._metal_uses("mlx_quantized_matmul") else DEQUANTIZING_BYTES
            loss = offload_costs.streamed_loss(workload, execution, dequantizing)
        else:
            loss = self._loss_memory(workload, execution)
        loss += 3 * stream  # the final norm's input, its output and the gradient

        # Gradients are stacked after the last layer. Until then the new ones are held, beside any earlier sums.
        layer = max(layer, _adapter_copies(workload, execution) - int(attention))
        if model_spec.lora and not execution.offload.streams_weights:
            layer += FLOAT32 * workload.trained_parameters
        waiting = offload_costs.waiting(workload, execution, on_cpu=self.device.kind == "cpu")
        return int(waiting + layer * slack), int(attention * slack), int(max(loss - layer - attention, 0) * slack)

    def _extra_layer_values(self, workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> int:
        """What a layer keeps of one token beyond the shared estimate, in the type that matmuls use."""
        config = workload.model_spec.config
        values = 0.0
        dense = layer.config.mlp
        glu_width = dense.width if dense and dense.activation == "silu" else 0
        if execution.mlp_tile:  # the tiles keep only the residual stream before them
            glu_width = 0
            values += config.width * FLOAT32 / itemsize_of(execution.precision)
        if layer.delta:  # whose output is gated by the same function, after a norm
            glu_width += layer.delta.value_width
            values += 2 * layer.delta.value_width
        if config.library or not self._metal_uses("mlx_compile"):
            # MLX differentiates SwiGLU as three operations, and keeps the sigmoid and the SiLU.
            values += 2 * glu_width
        padding = self._row_padding(workload)
        if padding > 1:  # attention's inputs and output in padded rows, and the output once more without the padding
            values += (padding - 1) * 2 * (layer.query_width + layer.kv_width) + layer.query_width
        for path in ("mlx_rms_norm", "mlx_rope"):
            if self.device.kind == "metal" and not self._enabled(path):
                values += 4 * config.width  # an allowance for what their plain operations keep
        return int(values)

    def _own_scratch(self, workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> float:
        """What the gated delta rule and the experts hold while their backward passes compute them again."""
        tokens = memory_terms.micro_batch_tokens(workload, execution)
        itemsize = itemsize_of(execution.precision)
        moments = [0.0]
        if layer.delta:
            padded = self._row_padding(workload) * tokens
            states = delta_kernel.backward_scratch(layer.delta) if self._metal_uses("mlx_gated_delta") else 0
            per_token = 8 * itemsize * layer.delta.qkv_width if states else plain_delta_bytes(layer.delta)
            moments.append(padded * per_token + states)
        tile = memory_terms.tile_tokens(workload, execution)
        if execution.mlp_tile:
            # SwiGLU's two more values, the tiles' gradients before they are joined, and the sums of the weights'.
            sums = 2 * FLOAT32 * layer.second_half.weights if layer.trains_weights else 0
            joined = memory_terms.residual_stream(workload, execution)
            moments.append(2 * itemsize * tile * layer.config.active_mlp_width + joined + sums)
        if experts := layer.config.experts:
            copies = tile * experts.top_k * layer.width * itemsize * (6 if layer.trains_weights else 3)
            stack = 2 * experts.count * experts.width * layer.width  # the larger of the two
            if layer.trains_weights:
                per_weight = FLOAT32 + 2 * itemsize  # its cast and its gradient, and that one's sum
            elif layer.bits:
                per_weight = 0 if self._metal_uses("mlx_quantized_matmul") else DEQUANTIZING_BYTES
            else:
                per_weight = FLOAT32 if self.device.kind == "cpu" and itemsize < FLOAT32 else 0
            moments.append(copies + per_weight * stack)
        return max(moments)

    def _loss_memory(self, workload: Workload, execution: ExecutionConfig) -> int:
        """One chunk's logits and their gradient, and the copies of the head that go with them."""
        model_spec = workload.model_spec
        itemsize = itemsize_of(execution.precision)
        if self._has_fused_loss(model_spec.config):
            per_logit = 2 * itemsize
        elif self.device.kind == "metal":
            per_logit = 2 * itemsize + UNFUSED_LOGIT_COPIES * FLOAT32
        elif execution.offload.by_layer:
            per_logit = itemsize + FLOAT32
        else:
            chunks = max(memory_terms.micro_batch_tokens(workload, execution) / execution.loss_chunk, 1)
            per_logit = int(CPU_BYTES_PER_LOGIT * min(chunks, CPU_CHUNKS_IN_FLIGHT))

        if workload.objective.soft_targets:
            per_logit += itemsize

        per_weight = 0
        if model_spec.head in model_spec.quantized and self._metal_uses("mlx_quantized_matmul"):
            if execution.precision == "bfloat16":
                per_logit += FLOAT32  # with float16 scales, the products are computed in float32
        elif model_spec.head in model_spec.quantized:
            per_weight += DEQUANTIZING_BYTES + (itemsize if itemsize < FLOAT32 else 0)  # and then it is cast
        if model_spec.lora is None:
            per_weight += itemsize + FLOAT32  # MLX does not add in place, so each chunk makes a product and a new sum
            if itemsize < FLOAT32:
                per_weight += itemsize  # the head's cast
            if model_spec.config.library:
                per_weight += FLOAT32  # its embedding's gradient is made whole before it is accumulated
        return per_logit * memory_terms.logits_in_chunk(workload, execution) + per_weight * workload.head_weights

    def _unfused_on_metal(self, workload: Workload, execution: ExecutionConfig) -> Cost:
        """What attention and the loss move through memory where they have no fused kernel."""
        config = workload.model_spec.config
        traffic = 0.0
        if execution.attention == "fused" and not self._has_fused_backward(config):
            scores = partial(time_terms.attention_scores, workload)
            all_scores = time_terms.over_passes(workload, execution.recompute, scores)
            traffic += 6 * itemsize_of(execution.precision) * all_scores  # as on a CPU
        if not self._has_fused_loss(config):
            traffic += UNFUSED_LOGIT_TRAFFIC * workload.step_targets * config.vocab_size
        return Cost(traffic=traffic)

    def _attention_memory(self, workload: Workload, execution: ExecutionConfig) -> int:
        config = workload.model_spec.config
        if execution.attention == "blockwise":  # but on Metal, a layer whose window hides nothing is still fused
            fused = _fused_attention_scratch(workload, execution) if self._metal_uses("mlx_attention") else 0
            return max(memory_terms.blockwise_attention(workload, execution), fused)
        if config.library and config.library.eager_attention:
            return memory_terms.eager_library_attention(workload, execution)
        if not self._has_fused_backward(config):
            return memory_terms.unfused_attention(workload, execution) + _own_masks(workload, execution)
        return _fused_attention_scratch(workload, execution)


def _adapter_copies(workload: Workload, execution: ExecutionConfig) -> int:
    """The adapters' gradients before and after they are stacked, and their cast."""
    itemsize = itemsize_of(execution.precision)
    copies = 2 if itemsize == FLOAT32 else 3
    return copies * itemsize * workload.trained_parameters if workload.model_spec.lora else 0


def _own_masks(workload: Workload, execution: ExecutionConfig) -> int:
    """Each layer makes its own boolean causal mask, and the backward pass casts one of them."""
    masks = memory_terms.held_at_peak(workload, execution, lambda layer: 1 if layer.heads else 0)
    return (masks - 1 + itemsize_of(execution.precision)) * workload.seq_len**2 if masks else 0


def _fused_attention_scratch(workload: Workload, execution: ExecutionConfig) -> int:
    """Nothing is kept. The backward pass has the scores and two gradients of their size, for one block of keys."""
    keys = min(workload.seq_len, FUSED_KEY_BLOCK)
    scores = largest(workload.layers, partial(memory_terms.score_matrix, workload, execution))
    return int(3 * scores * keys // workload.seq_len)


def _slow_cpu_kernels(workload: Workload, execution: ExecutionConfig) -> Cost:
    """What MLX costs on a CPU beyond the shared estimate, since it has no fused or vectorized kernels there."""
    config = workload.model_spec.config
    over_passes = partial(time_terms.over_passes, workload, execution.recompute)
    scores = partial(time_terms.attention_scores, workload)
    # Its norms and rotations go a value at a time, about as slowly as ten exponentials for each of a token's features.
    slow_values = 10 * workload.step_tokens * config.width
    return Cost(
        flops=time_terms.attention_flops(workload, execution.recompute),  # it computes the masked half too
        traffic=6 * FLOAT32 * over_passes(scores),  # all the scores are written and read three times
        exponentials=over_passes(lambda layer: scores(layer) + slow_values, backward=1),
    )
