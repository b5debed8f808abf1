"""The process groups that carry collectives: MLX's ring, and torch.distributed."""

import json
import os
import selectors
import socket
import sys
import tempfile
import time
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from homespun.cluster.addresses import Address
from homespun.cluster.collectives import ProcessGroup
from homespun.cluster.topology import Transport
from homespun.errors import HomespunError
from homespun.hardware.devices import import_mlx
from homespun.storage.safetensors_io import Array

# Values in the all-reduce that measures NCCL. Between GPUs, a smaller one would show little but the latency.
NCCL_TEST_SIZE = 2**23


class NeighbourGroup(ProcessGroup):
    """A group whose transport can send to the next rank alone."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.next_rank = (rank + 1) % size
        self.previous_rank = (rank - 1) % size
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="sender")

    def _pass_on(self, data: Array) -> Array:
        # A send may wait for its receiver, so if each process sent before it received, none would ever do either.
        sending = self._sender.submit(self._send, data)
        received = self._receive_like(data)
        sending.result()
        return received

    def _relay(self, data: Array, root: int, hops: int) -> Array:
        distance = (self.rank - root) % self.size
        if 0 < distance <= hops:
            data = self._receive_like(data)
        if distance < hops:
            self._send(data)
        return data

    @abstractmethod
    def _send(self, data: Array) -> None:
        """To the next rank."""

    @abstractmethod
    def _receive_like(self, data: Array) -> Array:
        """As many bytes as `data` has, from the rank before."""


class RingGroup(NeighbourGroup):
    """MLX's ring. A PyTorch process can join it too, and then uses MLX for nothing but the transport.

    The ring polls its sockets in a loop, so a process that waits in it takes a core or two from whatever else computes.
    Here a receiver sleeps until its first byte has come, and a gather is made of such passes. Only a sum still spins.
    """

    def __init__(self, rank: int, addresses: Sequence[Address]) -> None:
        super().__init__(rank, len(addresses))
        self._mx = import_mlx(to_compute=False)
        with tempfile.TemporaryDirectory() as folder, self.waiting():
            hostfile = Path(folder, "hosts.json")
            hostfile.write_text(json.dumps([[str(address)] for address in addresses]), encoding="utf-8")
            os.environ.update(MLX_RANK=str(rank), MLX_HOSTFILE=str(hostfile))
            self._group = self._mx.distributed.init(backend="ring", strict=True)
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

    def _send(self, data: Array) -> None:
        self._run(self._mx.distributed.send, data, self.next_rank)

    def _receive_like(self, data: Array) -> Array:
        if self._incoming.get_map():  # A sandbox may not list the process's sockets.
            self._incoming.select()
        return self._run(self._mx.distributed.recv_like, data, self.previous_rank)

    def _run(self, collective: Any, values: Array, *arguments: int) -> Array:
        # This runs on the CPU stream, from and to host memory, as Metal kills a GPU stream that waits for five seconds.
        # Each thread has a stream of its own, so it does not queue behind a model that MLX computes on the CPU either.
        result = collective(self._mx.array(values), *arguments, group=self._group, stream=self._mx.cpu)
        self._mx.eval(result)  # This, unlike the conversion below, lets other threads run meanwhile.
        return np.asarray(result)


class TorchGroup(NeighbourGroup):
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

    def _send(self, data: Array) -> None:
        self._dist.send(self._torch.from_numpy(data), self.next_rank)

    def _receive_like(self, data: Array) -> Array:
        received = np.empty_like(data)
        self._dist.recv(self._torch.from_numpy(received), self.previous_rank)
        return received


def _interface_with_address(ip: str) -> str:
    wanted = "127.0.0.1" if ip.startswith("127.") else ip  # The loopback interface lists only this one of its range.
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == wanted for address in addresses):
            return name
    raise HomespunError(f"No network interface of this machine has the address {ip}. Check hosts and host_index.")
