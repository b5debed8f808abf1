"""What training costs on PyTorch, for the planner. This file must not import PyTorch.

The memory and the time here are those of a CPU and of MPS. cuda_costs.py replaces them for an NVIDIA GPU.
"""

import sys
from dataclasses import dataclass, replace
from functools import partial

from homespun.backends import memory_terms, offload_terms, time_terms
from homespun.backends.costs import Cost, ExecutionOptions, MicroBatchMemory, OffloadMemory, StepCost
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import DELTA_SLABS, LayerShape, plain_delta_bytes, total
from homespun.backends.memory_terms import GPU_SLACK, MB
from homespun.backends.shared_prefixes import can_share_prefixes
from homespun.backends.torch import by_layer_terms
from homespun.backends.workload import FLOAT32, Workload, itemsize_of
from homespun.hardware.devices import Device, Precision, processor
from homespun.hardware.known_devices import Roofline
from homespun.model.architecture import ModelConfig
from homespun.model.spec import ModelSpec

# The figures for a CPU were tuned against measured processes. That for MPS is an estimate.
CPU_RUNTIME = 310 * MB
MPS_RUNTIME = 600 * MB
COMPILER = 160 * MB  # torch.compile, once it is loaded into the process
FSDP = 300 * MB  # its imports, and the gaps that its buffers leave in the heap
ONEDNN_KERNELS = 90 * MB  # its cache of them, which a mixture fills: each expert's count of rows is a new shape
THREAD_SCRATCH = 7 * MB  # the most that kernels/cpu_matmul.cpp packs. CPU_RUNTIME has that of two threads
CPU_SLACK = 1.25  # CPU tensors come from glibc's allocator, which leaves the widest gaps
UNEVEN_SLACK = 0.15  # and more of them, when micro-batches differ in size
BY_LAYER_SLACK = 1.15  # in place of CPU_SLACK, under kernels/allocator.py
# The temporaries of an update that works on a whole matrix at once, in float32 copies of that matrix.
UPDATE_COPIES = {"muon": 7, "shampoo": 20}

GATHER_LAUNCH_SECONDS = 1.5e-4  # an estimate for the fifteen operators that `mix` adds to a layer
NARROW_WIDTH = 128
# On a CPU, a model up to this wide needs this many tokens in a micro-batch to outweigh Python's time. Both are tuned.
SMALL_WIDTH = 512
SMALL_MICRO_BATCH_TOKENS = 2048
FLEX_ATTENTION_TILE = 128
VARLEN_HEAD_DIM_MULTIPLE = 8
GPU_IMAGE_PATCHES = 8192  # a group of images that is large enough to keep a GPU busy


@dataclass(frozen=True)
class TorchCosts:
    """See `BackendCosts`. The device's kind is "metal" for MPS."""

    device: Device

    @property
    def _has_cpu_kernels(self) -> bool:
        """Whether our C++ kernels compute. They are built only on Linux."""
        return self.device.kind == "cpu" and sys.platform == "linux" and "cpu_kernels" not in self.device.disabled

    def auto_precision(self, width: int) -> Precision:
        # A narrow model on a CPU spends most of its time outside matmuls, so it keeps float32's accuracy.
        if self.device.kind == "cpu" and width < NARROW_WIDTH:
            return "float32"
        return self.device.half or "float32"

    def packs_sequences(self, config: ModelConfig) -> bool:
        # MPS keeps a graph for every shape, and nothing shows that a library's model would keep sequences apart.
        return self.device.kind != "metal" and not config.library

    def shares_prefixes(self, config: ModelConfig) -> bool:
        is_enabled = "shared_prefixes" not in self.device.disabled
        return is_enabled and self.packs_sequences(config) and can_share_prefixes(config)

    def requires_blockwise(self, config: ModelConfig, seq_len: int) -> bool:
        if config.pattern or any(attention.soft_cap for attention in config.attentions):  # beyond every fused kernel
            return True
        window_hides_keys = config.min_window is not None and config.min_window < seq_len
        if not window_hides_keys or self.device.kind == "cpu":
            return False
        # On CUDA the variable-length kernels skip what lies outside a window. Every card has the memory-efficient one.
        aligned = all(attention.head_dim % VARLEN_HEAD_DIM_MULTIPLE == 0 for attention in config.attentions)
        return self.device.kind != "cuda" or not aligned or "efficient_varlen_attention" in self.device.disabled

    def options(self, workload: Workload) -> ExecutionOptions:
        config = workload.model_spec.config
        kind = self.device.kind
        compile_may_pay = True
        # No gain could be measured for adapters, nor over our C++ kernels, which are built on Linux.
        if kind == "cpu" and (workload.model_spec.lora or sys.platform == "linux"):
            compile_may_pay = False
        if kind == "metal" and workload.lengths:  # MPS would keep a graph for every shape of micro-batch
            compile_may_pay = False
        groups_images = workload.patches is not None and kind != "cpu"  # one image already keeps a CPU busy
        micro_batch_tokens = time_terms.max_micro_batch_tokens(self.device)
        if kind == "cpu" and config.width <= SMALL_WIDTH:
            micro_batch_tokens = max(micro_batch_tokens, SMALL_MICRO_BATCH_TOKENS)
        return ExecutionOptions(
            max_micro_batch_tokens=micro_batch_tokens,
            max_loss_chunk=time_terms.max_loss_chunk(config, self.device),
            can_compile=not config.library and "compile" not in self.device.disabled,
            compile_may_pay=compile_may_pay,
            fused_attention_keeps_scores=kind == "metal",
            attention_block_multiple=FLEX_ATTENTION_TILE if kind == "cuda" else 1,
            image_patches=(GPU_IMAGE_PATCHES, 0) if groups_images else (0,),
        )

    def micro_batch_memory(self, workload: Workload, execution: ExecutionConfig) -> MicroBatchMemory:
        loss = self._loss_memory(workload, execution)
        if execution.offload.by_layer:
            own_scratch = partial(self._scratch_by_layer, workload, execution)
            activations = by_layer_terms.activations(workload, execution, loss, own_scratch)
        else:
            own_scratch = partial(self._delta_scratch, workload, execution)
            activations = memory_terms.activations(workload, execution, loss, own_scratch)
        # Each checkpointed layer's input pins a gap of its own size in glibc's heap, and tiles about half of that.
        if self.device.kind == "cpu" and not execution.offload.activations:
            width = workload.model_spec.config.width
            gaps = (execution.recompute + workload.active_layers) // 2 if execution.mlp_tile else execution.recompute
            activations += gaps * offload_terms.pass_tokens(workload, execution) * width * FLOAT32
        attention = self._attention_memory(workload, execution) + memory_terms.repeated_prefixes(workload, execution)
        slack = self._slack(workload, execution)
        return MicroBatchMemory(
            activations=int(activations * slack),
            attention=int(attention * slack),
            loss=int(loss * slack),
            vision=int(memory_terms.vision_tower(workload, execution) * slack),
        )

    def offload_memory(self, workload: Workload, execution: ExecutionConfig) -> OffloadMemory:
        return OffloadMemory(
            buffers=by_layer_terms.buffers(workload, execution, on_cpu=self.device.kind == "cpu"),
            saved=by_layer_terms.stashed_bytes(workload, execution),
        )

    def update_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        update = UPDATE_COPIES.get(workload.optimizer.name, 0) * FLOAT32 * workload.largest_matrix
        return max(update, memory_terms.largest_tensor(workload, execution))

    def inference_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        return memory_terms.largest_tensor(workload, execution)

    def exchange_buffers(self, workload: Workload) -> int:
        if workload.shards > 1:
            return FSDP
        return memory_terms.host_exchange_buffers(workload)

    def runtime(self, model_spec: ModelSpec) -> int:
        framework = CPU_RUNTIME if self.device.kind == "cpu" else MPS_RUNTIME
        if self.device.kind == "cpu" and self.device.half and any(layer.experts for layer in model_spec.config.layers):
            framework += ONEDNN_KERNELS
        if self.device.kind == "cpu" and self.device.half:
            framework += THREAD_SCRATCH * max(self.device.threads - 2, 0)
        return memory_terms.host_runtime(framework, model_spec, self.device)

    def training_runtime(self, execution: ExecutionConfig, tensor_bytes: int) -> int:
        return COMPILER if execution.compile else 0

    def step_cost(self, workload: Workload, execution: ExecutionConfig) -> StepCost:
        packs = self.packs_sequences(workload.model_spec.config)
        micro_batches = time_terms.count_micro_batches(workload, execution, packs)
        forward_backward = time_terms.forward_backward(workload, execution, micro_batches)
        if self._loops_over_blocks(execution):
            forward_backward = forward_backward.plus(time_terms.blockwise_attention(workload, execution, micro_batches))
        forward_backward = forward_backward.plus(self._row_sharing_cost(workload, execution, micro_batches))
        update = time_terms.optimizer_update(workload, fused=execution.compile and self.device.kind != "cpu")
        return StepCost(forward_backward=forward_backward, update=update)

    def step_seconds(self, workload: Workload, execution: ExecutionConfig, roofline: Roofline) -> float:
        cost = self.step_cost(workload, execution)
        slowdown = self._attention_slowdown(execution)
        slow_attention = Cost(flops=(slowdown - 1) * time_terms.attention_flops(workload, execution.recompute))
        whole_step = cost.forward_backward.plus(cost.update).plus(slow_attention)
        return time_terms.seconds(whole_step, self.device, roofline)

    def _attention_slowdown(self, execution: ExecutionConfig) -> int:
        """How many times as long as a matmul attention takes, for the same FLOPs.

        PyTorch's kernels get about half the matmul rate. On a CPU they compute in float32, which halves that again
        when the matmuls are in 16 bits. Our C++ kernel keeps up with the matmuls, unless those run on Intel's AMX.
        """
        if self.device.kind != "cpu":
            return 2
        in_16_bits = execution.precision != "float32"
        has_kernel = self._has_cpu_kernels and execution.attention == "fused"
        if has_kernel and not (in_16_bits and "amx_bf16" in processor().features):
            return 1
        return 4 if in_16_bits else 2

    def _row_sharing_cost(self, workload: Workload, execution: ExecutionConfig, micro_batches: int) -> Cost:
        """What it costs to share the rows' prefixes. `mix` gathers a mixer's inputs, and runs the mixer again."""
        if not workload.row_sharing:
            return Cost()
        reads_in_place = self._has_cpu_kernels and execution.attention == "fused"
        layers = [layer for layer in workload.layers if not (reads_in_place and layer.config.attention)]
        values = workload.whole_step_tokens * total(layers, lambda layer: layer.mixer_values)
        gathering = Cost(
            flops=time_terms.attention_flops(workload, recompute=0) / 3 * len(layers) / len(workload.layers),
            traffic=3 * 2 * values * itemsize_of(execution.precision),  # read and written in each of the three passes
            launching=micro_batches * len(layers) * GATHER_LAUNCH_SECONDS,
        )
        return gathering.plus(time_terms.repeated_prefix(workload, execution, micro_batches))

    def _loss_memory(self, workload: Workload, execution: ExecutionConfig) -> int:
        if execution.offload.tables:
            return offload_terms.streamed_loss(workload, execution)
        loss = memory_terms.chunked_loss(workload, execution)
        if not (self._has_cpu_kernels or execution.compile):
            # Our CPU kernel and the compiler write the logits' gradient without a tensor of its own.
            loss += memory_terms.logits_in_chunk(workload, execution) * itemsize_of(execution.precision)
        return loss

    def _scratch_by_layer(self, workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> float:
        """How this device differs from `backward_scratch`.

        Our C++ kernel dequantizes with no temporaries, but a joined matrix is up to twice the largest.
        """
        has_kernel = self._has_cpu_kernels and layer.bits in (4, 8)
        saved_per_weight = 2 + FLOAT32 - itemsize_of(execution.precision)
        unpacking = saved_per_weight * layer.largest_matrix if has_kernel and not layer.trains_weights else 0
        return self._delta_scratch(workload, execution, layer) - unpacking

    def _delta_scratch(self, workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> float:
        """Our C++ kernel needs none to speak of. The plain operators hold one slab of tokens in float32."""
        if layer.delta is None or self._has_cpu_kernels:
            return 0
        slab_tokens = DELTA_SLABS["cpu" if self.device.kind == "cpu" else "gpu"] // layer.delta.value_heads
        tokens = workload.most_sharing * memory_terms.micro_batch_tokens(workload, execution)
        return min(slab_tokens, tokens) * plain_delta_bytes(layer.delta)

    def _loops_over_blocks(self, execution: ExecutionConfig) -> bool:
        return execution.attention == "blockwise"

    def _attention_memory(self, workload: Workload, execution: ExecutionConfig) -> int:
        if self._loops_over_blocks(execution):
            return memory_terms.blockwise_attention(workload, execution)
        if execution.offload.activations:  # as if all were checkpointed, but for a second layer's that is on its way
            return 2 * self._kept_by_attention(workload, replace(execution, recompute=workload.active_layers))
        return self._kept_by_attention(workload, execution) * offload_terms.batches_in_pass(workload, execution)

    def _kept_by_attention(self, workload: Workload, execution: ExecutionConfig) -> int:
        config = workload.model_spec.config
        if config.library and config.library.eager_attention:
            return memory_terms.eager_library_attention(workload, execution)
        if self.device.kind == "metal":  # MPS has no fused backward pass
            return memory_terms.unfused_attention(workload, execution)
        # A fused kernel keeps only the log of the softmax's sum, for each query of each head.
        heads = memory_terms.held_at_peak(workload, execution, lambda layer: layer.heads)
        return memory_terms.micro_batch_tokens(workload, execution) * heads * FLOAT32

    def _slack(self, workload: Workload, execution: ExecutionConfig) -> float:
        """The factor by which the allocator's gaps enlarge short-lived tensors."""
        if self.device.kind != "cpu":
            return GPU_SLACK
        slack = BY_LAYER_SLACK if execution.offload.by_layer else CPU_SLACK
        return slack + UNEVEN_SLACK if workload.lengths else slack
