"""The speed of several devices together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from homespun.backends.engine import Tactics
from homespun.cluster.outer import DELTAS
from homespun.cluster.shares import deal
from homespun.machine.devices import Device
from homespun.machine.table import Ceiling
from homespun.planning.speed import step_seconds
from homespun.planning.work import Work

LATENCY = 3e-4  # seconds for one hop on a local network
Member = tuple[Device, Tactics, Ceiling]


@dataclass(frozen=True)
class ClusterPlan:
    devices: list[str]
    rows: list[int]  # each one's share of a step
    sharded: bool
    link_bytes_per_second: float
    exchange_share: float  # of a step's time
    tokens_per_second: float
    best_alone: float  # tokens a second on the fastest device by itself
    beats_best_alone: bool


def plan_cluster(work: Work, members: Sequence[Member], link: float, sync_every: int, best_alone: float) -> ClusterPlan:
    """Exchange is counted in full, although PyTorch hides some of it behind the backward pass."""
    count = len(members)
    owners = deal([1] * work.batch_size, [1 / step_seconds(work, *member) for member in members])
    rows = [owners.count(place) for place in range(count)]
    computing = max(
        step_seconds(replace(work, batch_size=share), *member)
        for share, member in zip(rows, members, strict=True)
        if share
    )
    if work.shards > 1:  # each pass gathers the weights twice and scatters the gradients
        passes = max(-(-share // tactics.micro_batch) for share, (_, tactics, _) in zip(rows, members, strict=True))
        sent = passes * (2 * work.frozen_bytes[2] + 3 * work.trained_bytes) * (count - 1) / count
    elif sync_every > 1:  # everyone's delta goes to everyone
        sent = (count - 1) * work.trained * (DELTAS.bits + 32 / DELTAS.group) / 8 / sync_every
    else:  # a ring sum sends everything almost twice
        sent = 2 * 4 * work.trained * (count - 1) / count
    exchanging = sent / link + 4 * (count - 1) * LATENCY
    speed = work.step_tokens / (computing + exchanging)
    labels = [f"{device.name} ({device.label})" for device, _, _ in members]
    return ClusterPlan(
        labels,
        rows,
        work.shards > 1,
        link,
        exchanging / (computing + exchanging),
        speed,
        best_alone,
        speed > best_alone,
    )
