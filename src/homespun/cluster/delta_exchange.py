"""Averaging the processes' changes to the weights in few bytes, so that every process ends with the same bits.

Up to three processes each send their whole change to the others, in 4 bits. That traffic grows with their number. So
more of them do a ring all-reduce in 8 bits, in which each sends less than twice its change, however many they are.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from homespun.cluster.collectives import BUCKET_SIZE, ProcessGroup
from homespun.model.quantization import PARTS, QuantConfig, dequantize, quantize
from homespun.storage.safetensors_io import Array
from homespun.units import round_up

GROUP = 64  # values that share a scale. In both formats, a group has 4 bytes beside its codes
FOUR_BITS = QuantConfig(bits=4, group=GROUP)
MOST_THAT_GATHER = 3  # up to this many processes, the gather sends fewer bytes than the all-reduce
MIN_CHUNK = 2**18  # values in a message of the all-reduce. A shorter one would spend its time on the link's latency


class Traffic(NamedTuple):
    """Of one process, in one exchange."""

    sent_bytes: float
    hops: int  # messages, of which each must wait for the one before


def exchange_traffic(parameters: int, processes: int) -> Traffic:
    """For the planner. It leaves out the padding of each tensor to whole groups."""
    peers = processes - 1
    buckets = math.ceil(parameters / _bucket_size(processes))
    if processes <= MOST_THAT_GATHER:
        return Traffic(peers * parameters * (FOUR_BITS.bits / 8 + 4 / GROUP), buckets * peers)
    return Traffic(2 * peers / processes * parameters * (1 + 4 / GROUP), buckets * 2 * peers)


def mean_deltas(group: ProcessGroup, deltas: Iterable[Array], shares: Array) -> Iterator[Array]:
    """For each float32 tensor, the sum over the processes of their share times their delta.

    `deltas` is read a bucket at a time, so a model's worth of them is never held.
    """
    if group.size == 1:
        yield from deltas
        return
    exchange = _gather if group.size <= MOST_THAT_GATHER else _all_reduce
    for bucket in _buckets(deltas, _bucket_size(group.size)):
        yield from exchange(group, bucket, shares)


def _bucket_size(processes: int) -> int:
    return max(BUCKET_SIZE, processes * MIN_CHUNK)


def _buckets(deltas: Iterable[Array], size: int) -> Iterator[list[Array]]:
    bucket = []
    filled = 0
    for delta in deltas:
        bucket.append(delta)
        filled += delta.size
        if filled >= size:
            yield bucket
            bucket = []
            filled = 0
    if bucket:
        yield bucket


# The gather, in 4 bits.


def _gather(group: ProcessGroup, bucket: Sequence[Array], shares: Array) -> Iterator[Array]:
    """A process uses its own delta as the others do, after the rounding."""
    encoded = [_to_4_bits(delta) for delta in bucket]
    message = np.concatenate([part.reshape(-1).view(np.uint8) for parts in encoded for part in parts.values()])
    messages = group.all_gather(message)  # (processes, bytes)

    start = 0
    for delta, parts in zip(bucket, encoded, strict=True):
        mean = np.zeros(delta.size, np.float32)
        for share, received in zip(shares, messages, strict=True):
            mean += share * _from_4_bits(_split_like(received[start:], parts))[: delta.size]
        yield mean.reshape(delta.shape)
        start += sum(part.nbytes for part in parts.values())


def _to_4_bits(delta: Array) -> dict[str, Array]:
    # The largest value is factored out, because small changes would underflow the 16-bit scales.
    largest = np.float32(np.abs(delta).max() or 1)
    groups = np.pad(delta.reshape(-1) / largest, (0, -delta.size % GROUP)).reshape(-1, GROUP)
    return {"largest": np.array([largest])} | quantize(groups, FOUR_BITS)


def _from_4_bits(parts: Mapping[str, Array]) -> Array:
    values = dequantize({part: parts[part] for part in PARTS}, FOUR_BITS).reshape(-1)
    values *= parts["largest"][0]
    return values


def _split_like(message: Array, parts: Mapping[str, Array]) -> dict[str, Array]:
    """Read the first bytes back as arrays with the types and shapes of `parts`."""
    arrays = {}
    start = 0
    for name, part in parts.items():
        arrays[name] = message[start : start + part.nbytes].view(part.dtype).reshape(part.shape)
        start += part.nbytes
    return arrays


# The all-reduce, in 8 bits.


def _all_reduce(group: ProcessGroup, bucket: Sequence[Array], shares: Array) -> Iterator[Array]:
    """A sum is rounded at every hop, so its error grows with the square root of the number of processes.

    That is why it has 8 bits: 64 processes then lose less than two do with 4.
    """
    rank, size = group.rank, group.size
    # Each tensor begins a new group, since the changes of two tensors may be of very different sizes.
    *starts, end = np.cumsum([0, *(round_up(delta.size, GROUP) for delta in bucket)]).tolist()
    values = np.zeros(round_up(end, size * GROUP), np.float32)
    views = [values[start : start + delta.size] for start, delta in zip(starts, bucket, strict=True)]
    for view, delta in zip(views, bucket, strict=True):
        np.multiply(delta.reshape(-1), shares[rank], out=view)
    chunks = values.reshape(size, -1, GROUP)

    # The reduce-scatter. Chunk c starts at rank c + 1, each rank adds its own part, and it is complete at rank c.
    for hop in range(1, size):
        chunks[rank - hop - 1] += _from_8_bits(group.pass_on(_to_8_bits(chunks[rank - hop])))

    # The all-gather. A complete chunk is rounded once, and every process, its owner too, decodes those same bytes.
    message = _to_8_bits(chunks[rank])
    chunks[rank] = _from_8_bits(message)
    for hop in range(1, size):
        message = group.pass_on(message)
        chunks[rank - hop] = _from_8_bits(message)

    for view, delta in zip(views, bucket, strict=True):
        yield view.reshape(delta.shape)


def _to_8_bits(groups: Array) -> Array:
    """From (groups, GROUP) values to bytes: all the float32 scales, and then all the signed codes."""
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.rint(groups / np.maximum(scales, np.finfo(np.float32).tiny)).astype(np.int8)
    return np.concatenate([scales.reshape(-1).view(np.uint8), codes.reshape(-1).view(np.uint8)])


def _from_8_bits(message: Array) -> Array:
    count = len(message) // (4 + GROUP)
    scales = message[: 4 * count].view(np.float32).reshape(count, 1)
    codes = message[4 * count :].view(np.int8).reshape(count, GROUP)
    return scales * codes
