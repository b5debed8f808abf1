"""Collective operations on NumPy arrays, over torch.distributed or MLX's ring.

Only numbers and JSON travel, and nothing is unpickled. A collective has no time-out of its own: the worker reports how
long it has been waiting, and the watchdog of its supervisor decides when a peer is lost.
"""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from homespun.cluster.addresses import Address
from homespun.cluster.topology import Transport
from homespun.errors import HomespunError
from homespun.storage.safetensors_io import Array
from homespun.units import size

# Values in one collective. At 8 MB of float32, each ends well within the time-out, even on a slow link.
BUCKET_SIZE = 2**21

# Bytes of each process's JSON that travel with its length, in one round trip. This grows to fit the values of a run.
FIRST_JSON_FRAME = 256
LARGEST_JSON_FRAME = 4096
MAX_JSON_BYTES = 2**30  # Of all processes together. The largest is the reference's scores, at 21 bytes for an answer.

# How many time-outs are allowed for what may rightly be slow, such as compiling, saving or a sharded micro-batch.
SLOW_TIMEOUTS = 10


class PeerLost(HomespunError):
    """A collective failed. The group cannot be used again, so the process must end."""


class LinkSpeed(NamedTuple):
    latency_seconds: float
    bytes_per_second: float


class _Wait(NamedTuple):
    start: float
    slow: bool


class ProcessGroup(ABC):
    """Every process must call the same collectives in the same order, or they all hang."""

    link_test_size = 2**18  # Values in the all-reduce that measures the link.

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._wait: _Wait | None = None
        self._json_frame = FIRST_JSON_FRAME

    @property
    def wait_seconds(self) -> float:
        """How long the current collective has taken, for the watchdog. The clock of a slow one runs slowly."""
        wait = self._wait  # Read once, since the heartbeat's thread calls this.
        if wait is None:
            return 0.0
        seconds = time.monotonic() - wait.start
        return seconds / SLOW_TIMEOUTS if wait.slow else seconds

    @contextmanager
    def waiting(self, slow: bool = False) -> Iterator[None]:
        """Wrap code that waits on other processes, so that it is timed and a broken connection raises `PeerLost`."""
        self._wait = _Wait(start=time.monotonic(), slow=slow)
        try:
            yield
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise
            first_line = str(error).strip().partition("\n")[0]
            raise PeerLost(first_line) from None
        finally:
            self._wait = None

    def all_reduce(self, values: Array) -> Array:
        """Sum a flat float32 or int32 array over the processes, in place. Every process gets the same bits."""
        for start in range(0, len(values), BUCKET_SIZE):
            with self.waiting():
                self._all_reduce(values[start : start + BUCKET_SIZE])
        return values

    def all_reduce_as_gradients(self, values: Array) -> Array:
        """The sum, by the route that gradients take, which under NCCL is from GPU to GPU."""
        return self.all_reduce(values)

    def all_gather(self, values: Array) -> Array:
        """From each process's array of shape (n,), an array of shape (size, n). Any dtype arrives bit for bit."""
        data = values.view(np.uint8)
        gathered = np.empty((self.size, len(data)), np.uint8)
        for start in range(0, len(data), BUCKET_SIZE):
            bucket = slice(start, start + BUCKET_SIZE)
            with self.waiting():
                gathered[:, bucket] = self._all_gather(data[bucket]).reshape(self.size, -1)
        return gathered.view(values.dtype)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Each process's value, by rank."""
        text = json.dumps(value, separators=(",", ":")).encode()
        frame = self._json_frame
        first = self._all_gather_bytes(len(text).to_bytes(8, "little") + text[:frame].ljust(frame))
        longest = max(int.from_bytes(message[:8], "little") for message in first)
        texts = [message[8:] for message in first]
        if longest * self.size > MAX_JSON_BYTES:
            raise HomespunError(f"A process has a message of {size(longest)} for the others, which is too long.")
        if longest > frame:
            rests = self._all_gather_bytes(text[frame:].ljust(longest - frame))
            texts = [start + rest for start, rest in zip(texts, rests, strict=True)]
            if longest <= LARGEST_JSON_FRAME:
                self._json_frame = min(2 * longest, LARGEST_JSON_FRAME)
        return [json.loads(text) for text in texts]  # JSON ignores the trailing spaces.

    def _all_gather_bytes(self, data: bytes) -> list[bytes]:
        return [row.tobytes() for row in self.all_gather(np.frombuffer(bytearray(data), np.uint8))]

    def all_agree(self, condition: bool) -> bool:
        """Whether it holds in every process."""
        return bool(self.all_gather(np.array([condition], np.uint8)).all())

    def pass_on(self, values: Array) -> Array:
        """Send a flat array to the next rank, and return that of the rank before. The last sends to the first.

        Every process passes the same length and dtype, which arrives bit for bit.
        """
        data = values.view(np.uint8)
        received = np.empty_like(data)
        for start in range(0, len(data), 4 * BUCKET_SIZE):
            bucket = slice(start, start + 4 * BUCKET_SIZE)
            with self.waiting():
                received[bucket] = self._pass_on(data[bucket])
        return received.view(values.dtype)

    def relay(self, data: Array, root: int, hops: int) -> Array:
        """The root's bucket of bytes, for the `hops` ranks after it. All call this, but no other rank need carry it."""
        with self.waiting():
            data = self._relay(data, root, hops)
        self.barrier()  # So that the other ranks wait for one bucket at a time, which the watchdog allows.
        return data

    def broadcast(self, values: Array, root: int = 0) -> Array:
        """The root's values. Every process passes an array of the same shape and dtype.

        MLX's ring has no broadcast, so the root's bytes are summed, as integers, with zeros from the others.
        That is exact for any dtype.
        """
        words = np.zeros(math.ceil(values.nbytes / 4), np.int32)
        data = words.view(np.uint8)[: values.nbytes]
        if self.rank == root:
            data[:] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self.all_reduce(words)
        return data.view(values.dtype).reshape(values.shape)

    def barrier(self) -> None:
        """Return once every process has called this."""
        self.all_gather(np.zeros(1, np.int32))

    def measure_link(self, values: int = 0) -> LinkSpeed:
        """Time the gradients' route with one float32, and with at least `values`. All get the slowest's figures."""
        values = max(values, self.link_test_size)
        small_seconds = min(self._time_all_reduce(1) for _ in range(3))
        large_seconds = min(self._time_all_reduce(values) for _ in range(2))
        by_rank = self.all_gather(np.array([small_seconds, large_seconds]))
        small_seconds, large_seconds = by_rank.max(axis=0).tolist()
        return LinkSpeed(latency_seconds=small_seconds, bytes_per_second=4 * values / large_seconds)

    def _time_all_reduce(self, count: int) -> float:
        start = time.perf_counter()
        self.all_reduce(np.zeros(count, np.float32))
        return time.perf_counter() - start

    # The next two carry one bucket of bytes. The groups in transports.py have ways that spare the other ranks.

    def _pass_on(self, data: Array) -> Array:
        return self._all_gather(data).reshape(self.size, -1)[self.rank - 1]

    def _relay(self, data: Array, root: int, hops: int) -> Array:
        return self._all_gather(data).reshape(self.size, -1)[root]

    @abstractmethod
    def _all_reduce(self, values: Array) -> None:
        """Sum one bucket in place."""

    @abstractmethod
    def _all_gather(self, data: Array) -> Array:
        """Every process's bucket of bytes, in rank order."""


class LoneGroup(ProcessGroup):
    """One process, such as the last that is left of a cluster. MLX's ring would wait for a connection to itself."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def _all_reduce(self, values: Array) -> None:
        """They are their own sum."""

    def _all_gather(self, data: Array) -> Array:
        return data


def init_process_group(transport: Transport, rank: int, addresses: Sequence[Address], device: str) -> ProcessGroup:
    """Connect to the other processes. This returns once all of them have called it."""
    from homespun.cluster.transports import RingGroup, TorchGroup  # They extend ProcessGroup.

    if len(addresses) == 1:
        return LoneGroup()
    if transport == "ring":
        return RingGroup(rank, addresses)
    return TorchGroup(rank, addresses, transport, device)
