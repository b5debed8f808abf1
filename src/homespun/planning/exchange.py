"""How long the processes of a cluster wait for the network in a step."""

import math
from collections.abc import Callable
from typing import NamedTuple

from homespun.backends.gradient_buckets import MAX_VALUES, gradient_buckets
from homespun.backends.workload import FLOAT32, Workload, bytes_when_frozen, itemsize_of
from homespun.cluster.collectives import LinkSpeed
from homespun.cluster.delta_exchange import exchange_traffic
from homespun.model.tensors import LAYERS

# Round figures.
NETWORK_HOP_SECONDS = 3e-4  # the latency of a local network
LOCAL_HOP_SECONDS = 3e-5  # and within one machine
TUNNEL_HOP_SECONDS = 1e-4  # what a forwarder at each end adds to it
TUNNEL_BYTES_PER_SECOND = 1e9  # what the core of one forwarder can encrypt and copy
OUTER_SECONDS_PER_WEIGHT = 1e-8  # for NumPy to quantize DiLoCo's changes and to apply their mean


class Link(NamedTuple):
    """From one process to the next in the ring."""

    bytes_per_second: float
    hop_seconds: float
    is_network: bool = True  # False within one machine
    tunnelled: bool = False

    @classmethod
    def rated(cls, bytes_per_second: float, is_network: bool = True, tunnelled: bool = False) -> "Link":
        hop_seconds = NETWORK_HOP_SECONDS if is_network else LOCAL_HOP_SECONDS
        if tunnelled:
            bytes_per_second = min(bytes_per_second, TUNNEL_BYTES_PER_SECOND)
            hop_seconds += TUNNEL_HOP_SECONDS
        return cls(bytes_per_second, hop_seconds, is_network, tunnelled)

    @classmethod
    def measured(cls, speed: LinkSpeed, values: int, processes: int, is_network: bool, tunnelled: bool) -> "Link":
        """`speed` has timed two whole all-reduces: of one float32, and of `values` of them."""
        hops = 2 * (processes - 1)
        large_seconds = FLOAT32 * values / speed.bytes_per_second
        # Where the two took about as long, their difference is mostly noise.
        sending_seconds = max(large_seconds - speed.latency_seconds, large_seconds / 10)
        sent_bytes = hops * FLOAT32 * values / processes
        return cls(sent_bytes / sending_seconds, speed.latency_seconds / hops, is_network, tunnelled)

    def seconds(self, sent_bytes: float, hops: int) -> float:
        return sent_bytes / self.bytes_per_second + hops * self.hop_seconds


def gather_seconds(workload: Workload, link: Link) -> float:
    """Of the few numbers that every step gathers."""
    gathers = 1  # the loss and the timings
    if workload.objective.samples:  # the rewards, and the size of the step
        gathers += 2
    return link.seconds(0, gathers * (workload.processes - 1))


def summed_at(workload: Workload, link: Link, uses_ring: bool, layer_done_at: Callable[[int], float]) -> float:
    """When the whole gradient has been summed, in seconds from the start of the step.

    A bucket leaves once the one before has arrived, and every process's last backward pass has left its layer.
    """
    processes = workload.processes
    peers = processes - 1
    trained = workload.model_spec.trained
    now = 0.0
    for bucket in gradient_buckets(workload.model_spec):
        values = sum(trained[name].size for name in bucket.names)
        # A ring all-reduce sends the values almost twice, in two rounds of hops. Before it, a third round finds out
        # whether all are ready. torch.distributed runs its all-reduces at once, so their latencies do not add up.
        hops = 2 * peers * math.ceil(values / MAX_VALUES) if uses_ring else 0
        now = max(now, layer_done_at(bucket.layer))
        if uses_ring and now <= layer_done_at(0):
            hops += peers
        now += link.seconds(2 * FLOAT32 * values * peers / processes, hops)
    return now if uses_ring else now + link.seconds(0, 2 * peers)


def outer_update_seconds(workload: Workload, link: Link) -> float:
    """Of one of DiLoCo's. Nothing computes meanwhile."""
    weights = workload.trained_parameters
    traffic = exchange_traffic(weights, workload.processes)
    gathering_counts = workload.processes - 1
    return link.seconds(traffic.sent_bytes, traffic.hops + gathering_counts) + weights * OUTER_SECONDS_PER_WEIGHT


def sharded_seconds(workload: Workload, link: Link, micro_batches: int, precision: str) -> float:
    """For each micro-batch, FSDP gathers the layers twice and scatters their gradients once. All of it counts."""
    in_layers = [spec for name, spec in workload.model_spec.tensors.items() if name.startswith(LAYERS)]
    weights = bytes_when_frozen(in_layers, itemsize_of(precision))  # trained matrices too are gathered in that type
    trained = [spec for spec in in_layers if spec.trained]
    gradients = sum(spec.size * itemsize_of(workload.optimizer.storage(spec)) for spec in trained)
    # The embedding and the head stay whole, and their gradients take one all-reduce for each step.
    outside_layers = workload.trained_bytes - gradients
    whole = micro_batches * (2 * weights + gradients) + 2 * outside_layers
    peers = workload.processes - 1
    return link.seconds(whole * peers / workload.processes, 2 * peers)
