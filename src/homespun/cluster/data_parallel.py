"""Strategies that sum the gradient over all processes in every step, and so compute what one device would."""

import logging
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from homespun.backends.engine import DistributedEngine, Engine
from homespun.cluster.collectives import BUCKET_SIZE, LinkSpeed, ProcessGroup
from homespun.cluster.distributed import Distributed
from homespun.cluster.gradient_exchange import GradientExchange
from homespun.cluster.load_balancing import LoadBalancer
from homespun.cluster.parallel import LocalWork, Reduced
from homespun.cluster.transports import TorchGroup
from homespun.data.batching import Batch, Example
from homespun.errors import HomespunError
from homespun.optim.rules import Rates
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

# Different kernels turn equal gradients into slightly different weights, and nothing else pulls the replicas back
# together. So their weights are compared this often, in steps.
COMPARE_EVERY = 50


class DataParallel(Distributed):
    """Each process holds the whole model."""

    sync_every: int | None = COMPARE_EVERY

    def __init__(self, engine: Engine, group: ProcessGroup, balancer: LoadBalancer) -> None:
        """On torch.distributed the engine sums its gradient itself. On MLX's ring it goes through host memory."""
        super().__init__(engine, group, balancer)
        self.update_is_collective = False
        self.exchange = GradientExchange(engine, group)
        self.torch_engine: DistributedEngine | None = None
        if isinstance(group, TorchGroup):
            assert isinstance(engine, DistributedEngine)
            self.torch_engine = engine

    def divide_optimizer(self, link: LinkSpeed, flops: float) -> None:
        """Give each process a share of Muon's work, if the link is fast enough. `flops` is this device's rating."""
        if self.torch_engine:
            slowest = float(self.all_gather(flops).min())
            with self.group.waiting():
                self.update_is_collective = self.torch_engine.divide_optimizer(slowest / link.bytes_per_second)
            if self.update_is_collective:
                log.info("Each process orthogonalizes a share of Muon's matrices.")

    def forward_backward(self, batch: Batch, scale: float, last: bool) -> None:
        if not last:
            self.engine.forward_backward(batch, scale)
            return
        if not self.torch_engine:
            self.exchange.forward_backward(batch, scale)
            return
        try:
            self.torch_engine.forward_backward_and_all_reduce(batch, scale)
        except (MemoryError, RuntimeError) as error:
            if "memory" not in repr(error).lower():
                raise
            # Part of the gradient has been summed already, so this process cannot repeat the step by itself.
            label = self.balancer.labels[self.group.rank]
            raise HomespunError(f"{label} ran out of memory. Resume with a lower --micro-batch there.") from error

    def reduce_gradients(self, work: LocalWork) -> Reduced:
        self.engine.synchronize()
        compute_seconds = work.elapsed()
        has_whole_sum = True
        if self.torch_engine:
            with self.group.waiting(slow=True):
                self.torch_engine.finish_all_reduce()
        else:
            has_whole_sum = self.exchange.finish()
        gathered = self.gather_step(work, compute_seconds, is_void=not has_whole_sum)
        # The norms differ by rounding. All processes take the first, because they must clip alike.
        return gathered.reduced(grad_norm=float(gathered.grad_norms[0]))

    def optimizer_step(self, rates: Rates | None) -> None:
        if not self.update_is_collective:
            super().optimizer_step(rates)
            return
        with self.group.waiting(slow=True):
            super().optimizer_step(rates)

    def sync_weights(self) -> None:
        names = self.torch_engine.replicated_names() if self.torch_engine else self.trained_names
        if not names:
            return
        checksum = self._checksum(names)
        if (self.all_gather(checksum) != checksum).any():
            self.engine.load_tensors(self._from_first_process(names))

    def _checksum(self, names: Sequence[str]) -> int:
        if self.torch_engine:
            return self.torch_engine.checksum(names)
        checksum = 0
        for name in names:
            checksum = zlib.crc32(self.engine.get_tensor(name).reshape(-1).view(np.uint8).data, checksum)
        return checksum

    def _from_first_process(self, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
        for bucket in self._buckets(names):
            own = np.concatenate([array.reshape(-1) for array in bucket.values()], dtype=np.float32)
            flat = self.group.broadcast(own)
            start = 0
            for name, array in bucket.items():
                yield name, flat[start : start + array.size].reshape(array.shape)
                start += array.size

    def _buckets(self, names: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Small tensors are joined, to save round trips."""
        bucket: dict[str, Array] = {}
        size = 0
        for name in names:
            bucket[name] = self.engine.get_tensor(name)
            size += bucket[name].size
            if size >= BUCKET_SIZE:
                yield bucket
                bucket = {}
                size = 0
        if bucket:
            yield bucket


class Fsdp(DataParallel):
    """Each process holds a shard of every layer, and FSDP2 gathers a layer whenever it is computed."""

    lockstep = True

    def __init__(self, engine: Engine, group: ProcessGroup, balancer: LoadBalancer) -> None:
        super().__init__(engine, group, balancer)
        self.update_is_collective = True

    def micro_batches(self, examples: Sequence[Example], row_length: int) -> list[Batch]:
        """Every process must join every gather, so one that has fewer micro-batches adds empty ones."""
        batches = super().micro_batches(examples, row_length)
        most = int(self.all_gather(len(batches)).max())
        return batches + [Batch.empty()] * (most - len(batches))

    def count_routing(self, batch: Batch) -> Array:
        with self.group.waiting(slow=True):
            return self.engine.count_routing(batch)

    def forward_backward(self, batch: Batch, scale: float, last: bool) -> None:
        with self.group.waiting(slow=True):
            self.engine.forward_backward(batch, scale)
