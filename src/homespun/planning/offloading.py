"""What offloading keeps in RAM and on disk, and what it moves in a step."""

import math
from typing import NamedTuple

from homespun.backends.costs import costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.memory_terms import micro_batch_tokens
from homespun.backends.offload_terms import batches_in_pass, pass_tokens
from homespun.backends.workload import FLOAT32, Workload, itemsize_of
from homespun.hardware.bandwidths import Bandwidths
from homespun.hardware.devices import Device
from homespun.offload.config import HEAD_POSITIONS, Offload, Tier

CARD_PROCESS = 2 * 10**9  # an estimate of the RAM that PyTorch and CUDA's libraries take beside a card


class Traffic(NamedTuple):
    """Bytes that travel. What goes between a disk and a card crosses PCIe too."""

    disk_read: int = 0
    disk_written: int = 0
    to_card: int = 0
    from_card: int = 0

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def seconds(self, bandwidths: Bandwidths) -> float:
        """The disk and the two directions of PCIe work at the same time."""
        on_disk = self.disk_read / bandwidths.disk_read + self.disk_written / bandwidths.disk_write
        if bandwidths.pcie is None:
            return on_disk
        return max(on_disk, self.to_card / bandwidths.pcie, self.from_card / bandwidths.pcie)


class StepTraffic(NamedTuple):
    forward: Traffic  # with the loss
    backward: Traffic
    update: Traffic

    @property
    def total(self) -> Traffic:
        return self.forward.plus(self.backward).plus(self.update)


def streamed_bytes(workload: Workload, offload: Offload, itemsize: int) -> int:
    """The size of the weights that are streamed, with `itemsize` bytes for each that is not quantized."""
    tables = workload.table_bytes[itemsize] if offload.tables else 0
    return _layer_bytes(workload, offload, itemsize) + tables


def ram_bytes(workload: Workload, device: Device, execution: ExecutionConfig) -> int:
    """What a run that offloads from a card takes of the machine's RAM. On other devices all of that is in the peak."""
    offload = execution.offload
    if device.kind != "cuda" or not offload:
        return 0
    memory = costs_for(device).offload_memory(workload, execution)
    needed = CARD_PROCESS + memory.ram
    if offload.weights_in == "ram":
        needed += streamed_bytes(workload, offload, itemsize_of(execution.precision))
    if offload.activations == "ram":
        needed += memory.saved
    return needed


def fits_in_ram(workload: Workload, device: Device, execution: ExecutionConfig) -> bool:
    return device.ram is None or ram_bytes(workload, device, execution) <= device.ram


def activation_file_bytes(workload: Workload, device: Device, execution: ExecutionConfig) -> int:
    if execution.offload.activations != "disk":
        return 0
    return costs_for(device).offload_memory(workload, execution).saved


def step_traffic(workload: Workload, device: Device, execution: ExecutionConfig) -> StepTraffic:
    weights = _weight_traffic(workload, execution)
    others = traffic_beside_weights(workload, device, execution)
    return StepTraffic(*map(Traffic.plus, weights, others))


def traffic_beside_weights(workload: Workload, device: Device, execution: ExecutionConfig) -> StepTraffic:
    """Of the activations and the optimizer."""
    offload = execution.offload
    update = Traffic()
    if offload.optimizer:
        each_way = workload.offloaded_optimizer[execution.precision].traffic // 2
        update = Traffic(to_card=each_way, from_card=each_way)
    if offload.activations is None:
        return StepTraffic(Traffic(), Traffic(), update)

    # What one pass saves is replaced by the next pass of the step, if there are several.
    saved_at_once = costs_for(device).offload_memory(workload, execution).saved
    saved = saved_at_once * workload.step_tokens // pass_tokens(workload, execution)
    # While a layer computes other micro-batches, one's residual stream waits off the device, and so does its gradient.
    streams = 0
    if batches_in_pass(workload, execution) > 1:
        streams = FLOAT32 * workload.step_tokens * workload.model_spec.config.width
    inputs = streams * len(workload.layers)
    gradients = streams * workload.active_layers
    extra_copies = inputs if device.backend == "torch" else 0  # MLX reads the copy that the backward pass needs
    return StepTraffic(
        forward=_traffic(offload.activations, read=inputs, written=saved + extra_copies),
        backward=_traffic(offload.activations, read=saved + gradients, written=gradients),
        update=update,
    )


def forward_pass_traffic(workload: Workload, execution: ExecutionConfig) -> Traffic:
    """Of the streamed weights, in a pass of scoring or sampling."""
    offload = execution.offload
    itemsize = workload.stored_itemsize if offload.weights_in == "disk" else itemsize_of(execution.precision)
    head = workload.head_bytes[itemsize] if offload.tables else 0
    return _traffic(offload.weights_in, _layer_bytes(workload, offload, itemsize) + head)


def _weight_traffic(workload: Workload, execution: ExecutionConfig) -> StepTraffic:
    """Each pass reads the streamed layers that it reaches once, however many micro-batches there are."""
    offload = execution.offload
    itemsize = workload.stored_itemsize if offload.weights_in == "disk" else itemsize_of(execution.precision)
    forward = _layer_bytes(workload, offload, itemsize)
    if offload.tables:  # of the embedding, only the rows of the step's tokens are read
        forward += _head_readings(workload, execution) * workload.head_bytes[itemsize]
    backward = _layer_bytes(workload, offload, itemsize, first=workload.model_spec.first_trained)
    return StepTraffic(_traffic(offload.weights_in, forward), _traffic(offload.weights_in, backward), Traffic())


def _head_readings(workload: Workload, execution: ExecutionConfig) -> int:
    positions = max(HEAD_POSITIONS, micro_batch_tokens(workload, execution))  # that share a reading
    return math.ceil(workload.step_targets / positions)


def _traffic(tier: Tier, read: int, written: int = 0) -> Traffic:
    if tier == "ram":
        return Traffic(to_card=read, from_card=written)
    return Traffic(disk_read=read, disk_written=written, to_card=read, from_card=written)


def _layer_bytes(workload: Workload, offload: Offload, itemsize: int, first: int = 0) -> int:
    """Of the streamed layers, from the one numbered `first` on."""
    by_layer = workload.streamable_layer_bytes[itemsize]
    return sum(by_layer[index] for index in offload.streamed_layers(workload.model_spec) if index >= first)
