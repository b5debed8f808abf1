"""What a back end tells the planner: the ways in which it can compute a step, and the memory and time of each.

Each back end implements `BackendCosts` in a costs.py beside its engine, and a change to what the engine holds or
computes must be made there too. Those files import no framework, so a plan can be made for a device that is not here.
The terms that both back ends share are in memory_terms.py and time_terms.py.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from homespun.backends.engine import ExecutionConfig
from homespun.backends.workload import Workload
from homespun.hardware.devices import Device, Precision
from homespun.hardware.known_devices import Roofline
from homespun.model.architecture import ModelConfig
from homespun.model.spec import ModelSpec

AttentionPath = Literal["fused", "blockwise"]


@dataclass(frozen=True)
class ExecutionOptions:
    """What the planner may choose from, for one workload on one device."""

    max_micro_batch_tokens: int  # a larger micro-batch is no faster
    max_loss_chunk: int  # nor is a longer chunk
    can_compile: bool
    compile_may_pay: bool  # if not, the step is compiled only when the user asks for that
    # Whether the "fused" path keeps the whole score matrix for the backward pass, so that "blockwise" saves memory.
    fused_attention_keeps_scores: bool
    compile_seconds: float = 40.0  # how long compiling takes. This is a round figure for PyTorch
    attention_block_multiple: int = 1
    image_patches: tuple[int, ...] = (0,)  # values for the ExecutionConfig field, the preferred one first


class MicroBatchMemory(NamedTuple):
    """Bytes that exist only during a micro-batch, with the allocator's gaps between them."""

    activations: int
    attention: int
    loss: int
    vision: int = 0


class OffloadMemory(NamedTuple):
    """What offloading takes, in bytes. The weights that wait in RAM or on disk are not counted here."""

    buffers: int = 0  # on the device: the streamed weights that are in use or on their way, and the loss's sums
    saved: int = 0  # in the tier of `Offload.activations`: all that a step's forward passes leave there
    ram: int = 0  # beside a card: the buffers that copies go through, and the optimizer's tensors


class Cost(NamedTuple):
    """Work that takes time. These names are also keys in health.jsonl."""

    flops: float = 0.0
    traffic: float = 0.0  # bytes read or written
    exponentials: float = 0.0
    launching: float = 0.0  # seconds of Python and kernel dispatch

    def plus(self, other: "Cost") -> "Cost":
        return Cost(
            flops=self.flops + other.flops,
            traffic=self.traffic + other.traffic,
            exponentials=self.exponentials + other.exponentials,
            launching=self.launching + other.launching,
        )

    def times(self, factor: float) -> "Cost":
        return Cost(*(factor * amount for amount in self))


class StepCost(NamedTuple):
    forward_backward: Cost  # of all the step's micro-batches
    update: Cost


class BackendCosts(Protocol):
    """One back end on one device."""

    # What it can do.

    def auto_precision(self, width: int) -> Precision:
        """The precision in which to train a model of this width, if the user names none."""

    def packs_sequences(self, config: ModelConfig) -> bool:
        """Whether several sequences may share a row."""

    def shares_prefixes(self, config: ModelConfig) -> bool:
        """Whether it can compute the common prefix of several sequences once."""

    def requires_blockwise(self, config: ModelConfig, seq_len: int) -> bool:
        """Whether only the "blockwise" attention path can compute this model on rows of this length."""

    def options(self, workload: Workload) -> ExecutionOptions: ...

    # Memory, in bytes.

    def micro_batch_memory(self, workload: Workload, execution: ExecutionConfig) -> MicroBatchMemory: ...

    def offload_memory(self, workload: Workload, execution: ExecutionConfig) -> OffloadMemory:
        """`micro_batch_memory` has the activations that stay on the device, for all of a streamed step's batches."""

    def update_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        """The temporaries of the optimizer's step, or of loading one tensor. No activations exist at either time."""

    def inference_scratch(self, workload: Workload, execution: ExecutionConfig) -> int:
        """What loading, scoring and generating need beside the weights. A long generation's KV cache is extra."""

    def exchange_buffers(self, workload: Workload) -> int:
        """What it takes to exchange tensors with other processes, apart from the layers that FSDP gathers."""

    def runtime(self, model_spec: ModelSpec) -> int:
        """The interpreter, the libraries and their buffers, as far as they count against the device's budget."""

    def training_runtime(self, execution: ExecutionConfig, tensor_bytes: int) -> int:
        """What training adds to `runtime`, if its tensors take `tensor_bytes` at their peak."""

    # Time.

    def step_cost(self, workload: Workload, execution: ExecutionConfig) -> StepCost: ...

    def step_seconds(self, workload: Workload, execution: ExecutionConfig, roofline: Roofline) -> float: ...


def costs_for(device: Device) -> BackendCosts:
    # Imported here because these files import this one.
    if device.backend == "mlx":
        from homespun.backends.mlx.costs import MlxCosts

        return MlxCosts(device)
    if device.kind == "cuda":
        from homespun.backends.torch.cuda_costs import CudaCosts

        return CudaCosts(device)
    from homespun.backends.torch.costs import TorchCosts

    return TorchCosts(device)
