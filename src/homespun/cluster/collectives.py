"""Collective operations on NumPy arrays, over torch.distributed or MLX's ring.

Only numbers and JSON travel, and nothing is unpickled. A collective has no time-out of its own: the worker reports how
long it has been waiting, and the watchdog of its supervisor decides when a peer is lost.
"""

import json
import math
import os
import selectors
import socket
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from homespun.cluster.addresses import Address
from homespun.cluster.topology import Transport
from homespun.errors import HomespunError
from homespun.hardware.devices import import_mlx
from homespun.storage.safetensors_io import Array
from homespun.units import size

# Values in one collective. At 8 MB of float32, each ends well within the time-out, even on a slow link.
BUCKET_SIZE = 2**21

# Values in the all-reduce that measures NCCL. Between GPUs, a smaller one would show little but the latency.
NCCL_TEST_SIZE = 2**23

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
        received = data.copy()
        for start in range(0, len(data) if self.size > 1 else 0, 4 * BUCKET_SIZE):
            bucket = slice(start, start + 4 * BUCKET_SIZE)
            with self.waiting():
                received[bucket] = self._pass_on(data[bucket])
        return received.view(values.dtype)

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

    def _pass_on(self, data: Array) -> Array:
        """One bucket of bytes. A transport that can send to a neighbour alone does so instead."""
        return self._all_gather(data).reshape(self.size, -1)[self.rank - 1]

    @abstractmethod
    def _all_reduce(self, values: Array) -> None:
        """Sum one bucket in place."""

    @abstractmethod
    def _all_gather(self, data: Array) -> Array:
        """Every process's bucket of bytes, in rank order."""


class RingGroup(ProcessGroup):
    """MLX's ring. A PyTorch process can join it too, and then uses MLX for nothing but the transport.

    The ring polls its sockets in a loop, so a process that waits in it takes a core or two from whatever else computes.
    Here a receiver sleeps until its first byte has come, and a gather is made of such passes. Only a sum still spins.
    """

    def __init__(self, rank: int, addresses: Sequence[Address]) -> None:
        super().__init__(rank, len(addresses))
        self._mx = import_mlx()
        with tempfile.TemporaryDirectory() as folder, self.waiting():
            hostfile = Path(folder, "hosts.json")
            hostfile.write_text(json.dumps([[str(address)] for address in addresses]), encoding="utf-8")
            os.environ.update(MLX_RANK=str(rank), MLX_HOSTFILE=str(hostfile))
            self._group = self._mx.distributed.init(backend="ring", strict=True)
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="ring sender")
        # The rank before has connected to this one's port. Its socket stays the ring's, and is only watched.
        self._incoming = selectors.DefaultSelector()
        for connection in psutil.Process().net_connections("tcp4"):
            if connection.raddr and connection.laddr == tuple(addresses[rank]):
                self._incoming.register(connection.fd, selectors.EVENT_READ)

    def _all_reduce(self, values: Array) -> None:
        values[:] = self._run(self._mx.distributed.all_sum, values)

    def _all_gather(self, data: Array) -> Array:
        gathered = np.empty((self.size, len(data)), np.uint8)
        gathered[self.rank] = data
        for distance in range(1, self.size):
            gathered[self.rank - distance] = self._pass_on(gathered[self.rank - distance + 1])
        return gathered

    def _pass_on(self, data: Array) -> Array:
        # A send may wait for its receiver, so if each process sent before it received, none would ever do either.
        distributed = self._mx.distributed
        sending = self._sender.submit(self._run, distributed.send, data, (self.rank + 1) % self.size)
        if self._incoming.get_map():  # A sandbox may not list the process's sockets.
            self._incoming.select()
        received = self._run(distributed.recv_like, data, (self.rank - 1) % self.size)
        sending.result()
        return received

    def _run(self, collective: Any, values: Array, *arguments: int) -> Array:
        # This runs on the CPU stream, from and to host memory, as Metal kills a GPU stream that waits for five seconds.
        # Each thread has a stream of its own, so it does not queue behind a model that MLX computes on the CPU either.
        result = collective(self._mx.array(values), *arguments, group=self._group, stream=self._mx.cpu)
        self._mx.eval(result)  # This, unlike the conversion below, lets other threads run meanwhile.
        return np.asarray(result)


class TorchGroup(ProcessGroup):
    """The default group of torch.distributed. Arrays in host memory go over Gloo, even when GPU tensors use NCCL."""

    def __init__(self, rank: int, addresses: Sequence[Address], transport: Transport, device: str) -> None:
        import torch
        import torch.distributed as dist

        super().__init__(rank, len(addresses))
        self._torch: Any = torch
        self._dist: Any = dist
        interface = _interface_with_address(addresses[rank].ip)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        if device.startswith("cuda"):
            torch.cuda.set_device(device)

        no_timeout = timedelta(days=1)  # The watchdog decides when a peer is lost.
        with self.waiting():
            # The store is handed a socket, because left to itself it would listen on every interface.
            listener = socket.create_server(addresses[0]).detach() if rank == 0 else None
            store = self._dist.TCPStore(
                host_name=addresses[0].ip,
                port=addresses[0].port,
                world_size=self.size,
                is_master=rank == 0,
                timeout=no_timeout,
                master_listen_fd=listener,
                use_libuv=sys.platform != "win32",  # PyTorch for Windows is built without it.
            )
            backend = "cpu:gloo,cuda:nccl" if transport == "nccl" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=self.size, timeout=no_timeout)

        self._gradient_device = device if transport == "nccl" else "cpu"
        if transport == "nccl":
            # NCCL connects and allocates at its first use, which would otherwise come at a backward pass's peak.
            self.link_test_size = NCCL_TEST_SIZE
            self._time_all_reduce(NCCL_TEST_SIZE)
            torch.cuda.empty_cache()

    def all_reduce_as_gradients(self, values: Array) -> Array:
        with self.waiting(slow=True):
            tensor = self._torch.tensor(values, device=self._gradient_device)
            self._dist.all_reduce(tensor)
            return tensor.cpu().numpy()

    def _time_all_reduce(self, count: int) -> float:
        with self.waiting(slow=True):
            zeros = self._torch.zeros(count, device=self._gradient_device)
            start = time.perf_counter()
            self._dist.all_reduce(zeros)
            zeros[0].item()  # This waits for a GPU.
            return time.perf_counter() - start

    def _all_reduce(self, values: Array) -> None:
        self._dist.all_reduce(self._torch.from_numpy(values))

    def _all_gather(self, data: Array) -> Array:
        gathered = self._torch.empty(self.size, len(data), dtype=self._torch.uint8)
        self._dist.all_gather(list(gathered), self._torch.from_numpy(data))
        return gathered.numpy()

    def _pass_on(self, data: Array) -> Array:
        received = np.empty_like(data)
        sending = self._dist.isend(self._torch.from_numpy(data), (self.rank + 1) % self.size)
        self._dist.recv(self._torch.from_numpy(received), (self.rank - 1) % self.size)
        sending.wait()
        return received


def _interface_with_address(ip: str) -> str:
    wanted = "127.0.0.1" if ip.startswith("127.") else ip  # The loopback interface lists only this one of its range.
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == wanted for address in addresses):
            return name
    raise HomespunError(f"No network interface of this machine has the address {ip}. Check hosts and host_index.")


def init_process_group(transport: Transport, rank: int, addresses: Sequence[Address], device: str) -> ProcessGroup:
    """Connect to the other processes. This returns once all of them have called it."""
    if transport == "ring":
        return RingGroup(rank, addresses)
    return TorchGroup(rank, addresses, transport, device)
