"""Summing the gradient through host memory, which works between any two back ends."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from homespun.backends.engine import Engine, sum_after_backward
from homespun.backends.gradient_buckets import SumBucket, gradient_buckets
from homespun.cluster.collectives import ProcessGroup
from homespun.data.batching import Batch


class GradientExchange:
    """A second thread sums each bucket that the step's last backward pass completes. `finish` sums the rest.

    The other processes cannot tell which of the two it was, so one that offloads, or has no rows, needs only `finish`.
    No other collective may come between the two.
    """

    def __init__(self, engine: Engine, group: ProcessGroup) -> None:
        self.engine = engine
        self.group = group
        self.buckets = gradient_buckets(engine.model_spec)
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="gradient exchange")
        self._begin_step()

    def forward_backward(self, batch: Batch, scale: float) -> None:
        """Of the step's last micro-batch."""
        if self.sums:  # the memory guard is repeating the step, part of which has been sent
            self.lost_sums = True
            self.engine.forward_backward(batch, scale)
            return
        try:
            self.engine.forward_backward_in_buckets(batch, scale, self.buckets, self._send)
        except (MemoryError, RuntimeError):
            # The guard may now clear the gradient, and with it the sums so far. Until they end, they hold its memory.
            wait(self.sums)
            self.lost_sums = bool(self.sums)
            raise

    def finish(self) -> bool:
        """Returns whether this process holds the whole sum. If one does not, all must compute the step again."""
        self.has_computed = True
        for future in self.sums:
            future.result()
        for bucket in self.buckets[len(self.sums) :]:
            self._sum(partial(sum_after_backward, self.engine, bucket))
        is_whole = not self.lost_sums
        self._begin_step()
        return is_whole

    def _begin_step(self) -> None:
        self.sums: list[Future[None]] = []  # one for each of the first buckets
        self.lost_sums = False
        self.has_computed = False
        self.all_have_computed = False

    def _send(self, sum_bucket: SumBucket) -> None:
        before = self.sums[-1] if self.sums else None

        def send() -> None:
            if before:
                before.result()  # a group that has failed once would hang
            self._sum(sum_bucket)

        self.sums.append(self.thread.submit(send))

    def _sum(self, sum_bucket: SumBucket) -> None:
        # An all-reduce on MLX's ring spins on two cores until the slowest process has joined it, while a small gather
        # sleeps. So the processes meet in one first, until it shows that none of them can be late any more.
        if not self.all_have_computed:
            self.all_have_computed = self.group.all_agree(self.has_computed)
        sum_bucket(self.group.all_reduce)
