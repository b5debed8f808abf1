"""What training costs on an NVIDIA GPU, for the planner. This file must not import PyTorch.

The terms for our own decoder follow from counting its operators. The layers of a model that transformers defines are
estimated as on other devices.
"""

import importlib.metadata
import sys
from dataclasses import dataclass, replace
from functools import cache

from homespun.backends import memory_terms, offload_terms, time_terms
from homespun.backends.costs import Cost, ExecutionOptions, MicroBatchMemory, OffloadMemory, StepCost
from homespun.backends.engine import ExecutionConfig
from homespun.backends.fast_paths import FAST_PATHS
from homespun.backends.memory_terms import GPU_SLACK, MB
from homespun.backends.torch import cuda_offload_terms, cuda_step_terms
from homespun.backends.torch.costs import UPDATE_COPIES, TorchCosts
from homespun.backends.torch.cuda_operations import Kernels
from homespun.backends.torch.cuda_step_terms import Launches
from homespun.backends.workload import FLOAT32, Workload
from homespun.hardware.devices import Device, installed
from homespun.model.spec import ModelSpec

# These four are estimates, as no count can give them.
WORKSPACES = 100 * MB  # what libraries such as cuBLAS take through PyTorch's allocator
GAPS = 1.03  # the factor by which the allocator's gaps enlarge short-lived tensors
OPERATOR_SECONDS = 1e-5  # of Python and dispatch
COMPILED_LAUNCH_SHARE = 0.5  # compiled code launches its kernels without autograd or the dispatcher between them

NEED_TRITON = (
    "compile",
    "flex_attention",
    "fla_gated_delta",
    *(name for name in FAST_PATHS if name.startswith("triton_")),
)


@dataclass(frozen=True)
class CudaCosts(TorchCosts):
    """See `BackendCosts`."""

    def options(self, workload: Workload) -> ExecutionOptions:
        options = super().options(workload)
        return replace(options, can_compile=options.can_compile and "compile" not in _paths_off(self.device))

    def micro_batch_memory(self, workload: Workload, execution: ExecutionConfig) -> MicroBatchMemory:
        workload = workload.under(execution)
        kernels = self.kernels(workload, execution)
        loss = cuda_step_terms.loss_bytes(workload, execution, kernels)
        if workload.model_spec.config.library:
            activations = GPU_SLACK * memory_terms.activations(workload, execution, int(loss))
            if workload.model_spec.lora is None:  # its embedding's gradient is made whole before it is accumulated
                loss += FLOAT32 * workload.head_weights
        else:
            # The loss is over before the layers' backward pass begins, so the two use the same memory in turn.
            terms = cuda_offload_terms if execution.offload.by_layer else cuda_step_terms
            kept = terms.kept_activations(workload, execution, kernels)
            activations = max(kept, terms.backward_peak(workload, execution, kernels) - loss)
        # Validation keeps no activations, but makes float32 copies of the logits.
        loss = max(loss, cuda_step_terms.validation_bytes(workload, execution, kernels) - activations)
        attention = self._attention_memory(workload, execution) + memory_terms.repeated_prefixes(workload, execution)
        return MicroBatchMemory(
            activations=int(GAPS * activations),
            attention=int(GPU_SLACK * attention),
            loss=int(GAPS * loss),
            vision=int(GPU_SLACK * memory_terms.vision_tower(workload, execution)),
        )

    def offload_memory(self, workload: Workload, execution: ExecutionConfig) -> OffloadMemory:
        offload = execution.offload
        if not offload:
            return OffloadMemory()
        ram = workload.offloaded_optimizer[execution.precision].ram if offload.optimizer else 0
        workload = workload.under(execution)
        kernels = self.kernels(workload, execution)
        slots = offload_terms.weight_slots(workload, execution)
        if offload.weights_in == "disk":  # each slot has a pinned buffer, which PyTorch rounds up to a power of two
            ram += sum(2 ** slot.bit_length() for slot in slots if slot)
        else:  # they are read into RAM one at a time
            ram += max(slots)
        if offload.activations == "disk":  # one layer's are being copied while another's are written or read
            ram += 2 * int(cuda_offload_terms.largest_saved(workload, execution, kernels))
        saved = int(cuda_offload_terms.stashed_bytes(workload, execution, kernels))
        return OffloadMemory(buffers=sum(slots), saved=saved, ram=ram)

    def update_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        """A tensor that is being loaded is in the host's memory, and does not count."""
        fused_adamw = "fused_adamw" not in self.device.disabled
        scratch = cuda_step_terms.update_scratch(
            workload.optimizer, workload.trained_shapes, execution.precision, fused_adamw
        )
        if workload.optimizer.name == "shampoo":
            scratch = max(scratch, UPDATE_COPIES["shampoo"] * FLOAT32 * workload.largest_matrix)
        # The planner adds the pieces of an offloaded optimizer, which are short-lived too.
        staging = workload.offloaded_optimizer[execution.precision].staging if execution.offload.optimizer else 0
        return int(GAPS * (scratch + staging)) - staging

    def inference_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        return int(GAPS * cuda_step_terms.inference_bytes(workload, execution, self.kernels(workload, execution)))

    def exchange_buffers(self, workload: Workload) -> int:
        return 0  # neither the host's buffers nor NCCL's go through PyTorch's allocator

    def runtime(self, model_spec: ModelSpec) -> int:
        return max(WORKSPACES, self.device.held)

    def training_runtime(self, execution: ExecutionConfig, tensor_bytes: int) -> int:
        return 0  # the compiler is in the host's memory

    def step_cost(self, workload: Workload, execution: ExecutionConfig) -> StepCost:
        if workload.model_spec.config.library:
            return super().step_cost(workload, execution)
        passes, update = self.step_launches(workload, execution)
        # The exponentials are in kernels that wait on memory, so their time is that of their traffic.
        forward_backward = Cost(
            flops=time_terms.forward_backward_flops(workload, execution.recompute)
            + time_terms.tile_flops(workload, execution),
            traffic=passes.traffic + passes.matmul_traffic,
            launching=passes.operators * OPERATOR_SECONDS * (COMPILED_LAUNCH_SHARE if execution.compile else 1),
        )
        micro_batches = time_terms.count_micro_batches(workload, execution, packs_sequences=True)
        forward_backward = forward_backward.plus(self._row_sharing_cost(workload, execution, micro_batches))
        if self._loops_over_blocks(execution):
            forward_backward = forward_backward.plus(time_terms.blockwise_attention(workload, execution, micro_batches))
        launching = update.operators * OPERATOR_SECONDS
        return StepCost(forward_backward, Cost(workload.update_flops, update.traffic, launching=launching))

    def step_launches(self, workload: Workload, execution: ExecutionConfig) -> tuple[Launches, Launches]:
        """Of all the micro-batches, and of the update."""
        workload = workload.under(execution)
        micro_batches = time_terms.count_micro_batches(workload, execution, packs_sequences=True)
        passes = cuda_step_terms.forward_backward(workload, execution, self.kernels(workload, execution), micro_batches)
        fused_adamw = "fused_adamw" not in self.device.disabled
        update = cuda_step_terms.update(
            workload.optimizer, workload.trained_shapes, execution.precision, execution.compile, fused_adamw
        )
        return passes, update

    def _loops_over_blocks(self, execution: ExecutionConfig) -> bool:
        """flex_attention is one fused kernel, and costs the same as the other path."""
        if execution.attention != "blockwise":
            return False
        return not {"compile", "flex_attention"}.isdisjoint(_paths_off(self.device))

    def kernels(self, workload: Workload, execution: ExecutionConfig) -> Kernels:
        off = _paths_off(self.device)
        has_flash = (
            execution.precision != "float32"
            and self.device.half == "bfloat16"  # Ampere or newer
            and "flash_attention" not in off
        )
        is_varlen = bool(workload.lengths) or workload.model_spec.config.min_window is not None
        repeats_kv = not has_flash or (is_varlen and not _varlen_takes_grouped_heads(self.device))
        if execution.precision != "bfloat16":
            off += ("fla_gated_delta",)
        return Kernels(execution.precision, execution.compile, repeats_kv, off)


def _is_here(device: Device) -> bool:
    """A card from the table of known devices has no serial. It is taken to have Linux, a new PyTorch and fla-core."""
    return bool(device.serial)


@cache
def _paths_off(device: Device) -> tuple[str, ...]:
    """Those that failed their self-test, and those that this machine lacks."""
    off = device.disabled
    if _is_here(device) and not installed("triton"):  # as on Windows, without triton-windows
        off += NEED_TRITON
    if _is_here(device) and not installed("fla"):
        off += ("fla_gated_delta",)
    if _is_here(device) and sys.platform == "win32":  # PyTorch is built without it there
        off += ("flash_attention",)
    return off


@cache
def _varlen_takes_grouped_heads(device: Device) -> bool:
    if not _is_here(device):
        return True
    major, minor = importlib.metadata.version("torch").split(".")[:2]
    return (int(major), int(minor)) >= (2, 13)
