"""A stand-in for CUDA's streams on a CPU. A copy happens as late as the waits allow, and a race fails an assertion."""

import contextlib
import ctypes
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from homespun.backends.torch.offload import copies, slots, weight_stream
from homespun.offload.weight_reader import WeightReader


@dataclass
class Copy:
    target: int  # addresses, since a real copy keeps no tensor alive
    source: int
    nbytes: int
    is_done: bool = False
    host_knows: bool = False  # that it is done


class Stream:
    def __init__(self, gpu):
        self.gpu = gpu
        self.copies = []
        self.clock = 0  # how much of the computing it has waited for

    def wait_stream(self, computing):
        if self.gpu.obeys_wait(depth=2):
            self.clock = self.gpu.clock

    def record_event(self):
        return Event(self.gpu, list(self.copies))


@dataclass
class Event:
    gpu: "DelayedStreams"
    copies: list

    def synchronize(self):
        if self.gpu.obeys_wait(depth=3):
            self.complete()
            for copy in self.copies:
                copy.host_knows = True

    def complete(self):
        for copy in self.copies:
            if not copy.is_done:
                ctypes.memmove(copy.target, copy.source, copy.nbytes)
                copy.is_done = True


class DelayedStreams(TorchDispatchMode):
    """`waits` has each line of the source that has waited. The wait on the line `ignored` does nothing."""

    def __init__(self, ignored=None):
        super().__init__()
        self.ignored = ignored
        self.waits = set()
        self.freed_early = 0  # tensors, while they were being copied
        self.copies = []
        self.stream = None
        self.clock = 0  # counts the operators that compute
        self.last_use = weakref.WeakKeyDictionary()  # by storage
        self.last_copy = weakref.WeakKeyDictionary()  # by the storage of its target

    @contextlib.contextmanager
    def installed(self):
        computing = SimpleNamespace(wait_event=self._device_waits)
        prefetch = WeightReader.prefetch

        def checked_prefetch(reader, number):
            self._before_reading(reader, number)
            return prefetch(reader, number)

        with (
            mock.patch.object(copies, "open_copies", copies.AsyncCopies),
            mock.patch.object(slots, "computes_from_reader", lambda tier, device: False),
            mock.patch.object(weight_stream, "computes_from_reader", lambda tier, device: False),
            mock.patch.object(torch.cuda, "Stream", lambda device: Stream(self)),
            mock.patch.object(torch.cuda, "current_stream", lambda device: computing),
            mock.patch.object(torch.cuda, "stream", lambda stream: mock.patch.object(self, "stream", stream)),
            mock.patch.object(WeightReader, "prefetch", checked_prefetch),
            self,
        ):
            yield self

    def obeys_wait(self, depth):
        frame = sys._getframe(depth)
        line = frame.f_code.co_qualname, frame.f_lineno
        self.waits.add(line)
        return line != self.ignored

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.stream and func is torch.ops.aten.copy_.default:
            self._queue_copy(*args[:2])
            return args[0]
        if func.is_view or "empty" in func.name() or "set_" in func.name():
            return func(*args, **kwargs or {})
        assert not self.freed_early
        self.clock += 1
        self._use(args)
        return self._use(func(*args, **kwargs or {}))

    def _use(self, value):
        for tensor in tree_leaves(value):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                assert storage not in self.last_copy or self.last_copy[storage].is_done, "it is being copied to"
                self.last_use[storage] = self.clock
        return value

    def _queue_copy(self, target, source):
        assert target.is_contiguous() and source.is_contiguous() and target.nbytes == source.nbytes
        copy = Copy(target.data_ptr(), source.data_ptr(), target.nbytes)
        self.stream.copies.append(copy)
        self.copies.append(copy)
        self.last_copy[target.untyped_storage()] = copy
        for storage in (target.untyped_storage(), source.untyped_storage()):
            assert self.last_use.get(storage, 0) <= self.stream.clock, "the computing may still be using it"
            if storage.resizable():  # or else NumPy owns the memory
                weakref.finalize(storage, self._freed, copy)

    def _device_waits(self, event):
        if self.obeys_wait(depth=3):
            event.complete()

    def _freed(self, copy):
        if not copy.is_done:
            copy.is_done = True
            self.freed_early += 1

    def _before_reading(self, reader, number):
        held, _ = reader._contents.get(number % 2, (None, None))
        buffer = reader._buffers[number % 2]
        addresses = range(buffer.ctypes.data, buffer.ctypes.data + len(buffer))
        is_being_copied = any(copy.source in addresses and not copy.host_knows for copy in self.copies)
        assert held == number or not is_being_copied, "the disk is read into the source of a copy"
