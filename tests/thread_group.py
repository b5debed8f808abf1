"""Processes that are threads, and that count what they would send."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from supervisor_support import in_threads

from homespun.cluster.collectives import ProcessGroup

TIMEOUT = 60


class ThreadRing(ProcessGroup):
    """Like MLX's ring, it can send only to the next rank."""

    def __init__(self, rank, inboxes):
        super().__init__(rank, len(inboxes))
        self.inboxes = inboxes
        self.sent = []  # the bytes of each message

    def _pass_on(self, data):
        self.sent.append(data.nbytes)
        self.inboxes[(self.rank + 1) % self.size].put(data.copy())
        received = self.inboxes[self.rank].get(timeout=TIMEOUT)
        if received is None:
            raise RuntimeError("another thread has failed")
        assert received.shape == data.shape  # a real ring would give garbage
        return received

    def _all_gather(self, data):
        gathered = np.empty((self.size, len(data)), data.dtype)
        gathered[self.rank] = data
        for distance in range(1, self.size):
            gathered[self.rank - distance] = self._pass_on(gathered[self.rank - distance + 1])
        return gathered

    def _all_reduce(self, values):
        values[:] = self._all_gather(values).sum(axis=0)


def on_a_ring(function, size):
    """What `function(group)` returns in each of `size` threads."""
    inboxes = [queue.SimpleQueue() for _ in range(size)]
    errors = []

    def run(rank):
        try:
            return function(ThreadRing(rank, inboxes))
        except BaseException as error:
            errors.append(error)
            for inbox in inboxes:
                inbox.put(None)

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(run, range(size)))
    if errors:
        raise errors[0]
    return results


def in_a_group(function, size):
    """Call `function(group)` on `size` threads, which exchange their buckets through a list."""
    barrier = threading.Barrier(size, timeout=TIMEOUT)
    buckets = [None] * size

    class ThreadGroup(ProcessGroup):
        def _all_gather(self, data):
            buckets[self.rank] = data
            barrier.wait()
            gathered = np.stack(buckets)
            barrier.wait()
            return gathered

        def _all_reduce(self, values):
            values[:] = self._all_gather(values).sum(axis=0)

    return in_threads(lambda rank: function(ThreadGroup(rank, size)), size)
