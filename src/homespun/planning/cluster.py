"""The speed of several devices that train together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from homespun.backends.costs import costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.time_terms import count_micro_batches
from homespun.backends.workload import FLOAT32, Workload, bytes_when_frozen, itemsize_of
from homespun.cluster.delta_exchange import exchange_traffic
from homespun.cluster.load_balancing import assign_by_speed
from homespun.hardware.bandwidths import Bandwidths
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import Roofline
from homespun.model.tensors import LAYERS
from homespun.planning.speed import step_seconds

HOP_SECONDS = 3e-4  # a typical latency on a local network
Member = tuple[Device, ExecutionConfig, Roofline]


@dataclass(frozen=True)
class ClusterPlan:
    """`Plan.cluster`. Its field names are public, and are keys of `homespun plan --json`."""

    devices: list[str]
    rows: list[int]  # each device's share of a step
    sharded: bool
    link_bytes_per_second: float
    exchange_share: float  # of a step's time
    tokens_per_second: float
    best_alone: float  # tokens a second on the fastest device by itself
    beats_best_alone: bool


def plan_cluster(
    workload: Workload,
    members: Sequence[Member],
    link: float,
    sync_every: int,
    best_alone: float,
    bandwidths: Mapping[Device, Bandwidths] | None = None,
) -> ClusterPlan:
    """`link` is in bytes a second. The whole exchange counts, though PyTorch hides some in the backward pass.

    `bandwidths` are those of the devices that offload, where they are not the rated ones.
    """
    bandwidths = bandwidths or {}
    rows = _rows_by_member(workload, members, bandwidths)
    computing = 0.0  # everyone waits for the slowest
    micro_batches = 0
    for member_rows, (device, execution, roofline) in zip(rows, members, strict=True):
        if member_rows:
            share = replace(workload, batch_size=member_rows)
            computing = max(computing, step_seconds(share, device, execution, roofline, bandwidths.get(device)))
            packs = costs_for(device).packs_sequences(workload.model_spec.config)
            micro_batches = max(micro_batches, count_micro_batches(share, execution, packs))

    # A ring all-reduce takes 2 (n - 1) hops. A step is taken to have two: the gradients, and a few scalars.
    hops = 4 * (len(members) - 1)
    sent = _bytes_sent(workload, len(members), micro_batches, sync_every, precision=members[0][1].precision)
    exchanging = sent / link + hops * HOP_SECONDS
    seconds = computing + exchanging
    tokens_per_second = workload.whole_step_tokens / seconds
    return ClusterPlan(
        devices=[f"{device.name} ({device.label})" for device, _, _ in members],
        rows=rows,
        sharded=workload.shards > 1,
        link_bytes_per_second=link,
        exchange_share=exchanging / seconds,
        tokens_per_second=tokens_per_second,
        best_alone=best_alone,
        beats_best_alone=tokens_per_second > best_alone,
    )


def _rows_by_member(
    workload: Workload, members: Sequence[Member], bandwidths: Mapping[Device, Bandwidths]
) -> list[int]:
    """A step's rows, divided by speed as training divides them."""
    speeds = [
        1 / step_seconds(workload, device, execution, roofline, bandwidths.get(device))
        for device, execution, roofline in members
    ]
    owners = assign_by_speed([1] * workload.batch_size, speeds)
    return [owners.count(rank) for rank in range(len(members))]


def _bytes_sent(workload: Workload, world_size: int, micro_batches: int, sync_every: int, precision: str) -> float:
    """By each process, in an average step."""
    peers = world_size - 1
    if workload.shards > 1:
        return _sharded_bytes(workload, micro_batches, precision) * peers / world_size
    if sync_every > 1:
        return exchange_traffic(workload.trained_parameters, world_size).sent_bytes / sync_every
    # A ring all-reduce sends the whole gradient almost twice.
    return 2 * FLOAT32 * workload.trained_parameters * peers / world_size


def _sharded_bytes(workload: Workload, micro_batches: int, precision: str) -> int:
    """For each micro-batch, FSDP gathers the layers twice and scatters their gradients once."""
    in_layers = [spec for name, spec in workload.model_spec.tensors.items() if name.startswith(LAYERS)]
    weights = bytes_when_frozen(in_layers, itemsize_of(precision))  # trained matrices too are gathered in that type
    trained = [spec for spec in in_layers if spec.trained]
    gradients = sum(spec.size * itemsize_of(workload.optimizer.storage(spec)) for spec in trained)
    # The embedding and the head stay whole, and their gradients take one all-reduce for each step.
    outside_layers = workload.trained_bytes - gradients
    return micro_batches * (2 * weights + gradients) + 2 * outside_layers
