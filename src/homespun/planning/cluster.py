"""The speed of several devices that train together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from homespun.backends.costs import costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.time_terms import count_micro_batches
from homespun.backends.workload import Workload
from homespun.cluster.row_assignment import Pace, assign_greedily
from homespun.hardware.bandwidths import Bandwidths
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import Roofline
from homespun.planning.exchange import Link, gather_seconds, outer_update_seconds, sharded_seconds, summed_at
from homespun.planning.speed import backward_seconds, step_seconds, update_seconds


@dataclass(frozen=True)
class Remedy:
    """An entry of `ClusterPlan.remedies`: how fast the cluster would be with this one change."""

    change: str  # flags to add, or else a few words
    tokens_per_second: float
    speedup: float  # over its best device alone, which gets the same flags

    @property
    def is_flag(self) -> bool:
        return self.change.startswith("--")


@dataclass(frozen=True)
class ClusterPlan:
    """`Plan.cluster`. Its field names are public, and are keys of `homespun plan --json`."""

    devices: list[str]
    rows: list[int]  # each device's share of a step
    sharded: bool
    link_bytes_per_second: float
    exchange_share: float  # of a step's time: the communication that computing does not hide
    tokens_per_second: float
    tunnelled: bool = False  # whether the traffic is encrypted, which limits the link's speed
    best_alone: float = 0.0  # tokens a second on the fastest device by itself, or 0 if the run fits none
    beats_best_alone: bool = True
    best_device: str | None = None
    speedup: float | None = None  # `tokens_per_second` as a multiple of `best_alone`
    remedies: list[Remedy] = field(default_factory=list)


class Member(NamedTuple):
    """One of a cluster's processes."""

    device: Device
    execution: ExecutionConfig
    roofline: Roofline
    bandwidths: Bandwidths | None = None  # if it offloads, and they are not the rated ones


class _Share(NamedTuple):
    """One member's part of a step."""

    seconds: float  # with the update of the step before
    micro_batches: int = 0
    overlap_seconds: float = 0.0  # the last of those seconds, in which finished layers' gradients can be sent


def plan_cluster(
    workload: Workload, members: Sequence[Member], link: Link, uses_ring: bool, sync_every: int
) -> ClusterPlan:
    """`workload` is as one of the members sees it. The comparison with a single device is left to forecast.py."""

    @cache  # a cluster may have hundreds of equal devices
    def share(member: Member, rows: int) -> _Share:
        return _share(workload, member, rows)

    # The rows are divided as training divides them, by a line through each device's times for a few and for many.
    few = max(workload.batch_size // (4 * len(members)), 1)
    many = max(workload.batch_size, 2)
    paces = []
    for member in members:
        per_row = (share(member, many).seconds - share(member, few).seconds) / (many - few)
        paces.append(Pace(fixed=share(member, few).seconds - few * per_row, per_token=per_row))
    if workload.shards > 1:
        paces = [Pace(fixed=0.0, per_token=1.0)] * len(members)
    owners = assign_greedily([1] * workload.batch_size, paces)
    rows = [owners.count(rank) for rank in range(len(members))]

    shares = {share(member, count) for member, count in zip(members, rows, strict=True) if count or sync_every == 1}
    computing = max(share.seconds for share in shares)  # everyone waits for the slowest

    def layer_done_at(layer: int) -> float:
        layers_left = max(layer - workload.model_spec.first_trained, 0) / max(workload.active_layers, 1)
        return max(share.seconds - layers_left * share.overlap_seconds for share in shares)

    if workload.shards > 1:
        micro_batches = max(share.micro_batches for share in shares)
        exchanging = sharded_seconds(workload, link, micro_batches, members[0].execution.precision)
    elif sync_every > 1:
        exchanging = outer_update_seconds(workload, link) / sync_every
    else:
        exchanging = max(summed_at(workload, link, uses_ring, layer_done_at) - computing, 0.0)
    exchanging += gather_seconds(workload, link)

    seconds = computing + exchanging
    return ClusterPlan(
        devices=[device_title(member.device) for member in members],
        rows=rows,
        sharded=workload.shards > 1,
        link_bytes_per_second=link.bytes_per_second,
        exchange_share=exchanging / seconds,
        tokens_per_second=workload.whole_step_tokens / seconds,
        tunnelled=link.tunnelled,
    )


def device_title(device: Device) -> str:
    return f"{device.name} ({device.label})"


def member_seconds(workload: Workload, member: Member) -> float:
    """Of a whole step on one member."""
    return _share(workload, member, workload.batch_size).seconds


def _share(workload: Workload, member: Member, rows: int) -> _Share:
    device, execution, roofline, bandwidths = member
    if not rows:
        return _Share(update_seconds(workload, device, execution, roofline))
    costs, config = costs_for(device), workload.model_spec.config
    shares_prefixes = costs.shares_prefixes(config)
    part = replace(workload, batch_size=rows, shares_prefixes=shares_prefixes, row_sharing=execution.row_sharing)
    seconds = step_seconds(part, device, execution, roofline, bandwidths)
    micro_batches = count_micro_batches(part, execution, costs.packs_sequences(config))
    if execution.offload.by_layer or config.library or device.name == "mps" or "overlap" in device.disabled:
        return _Share(seconds, micro_batches)
    return _Share(seconds, micro_batches, backward_seconds(part, device, execution, roofline) / micro_batches)
