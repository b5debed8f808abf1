"""One model on its device: its engine, the memory that this takes, and the answers that have a slot in it."""

import functools
import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from homespun.backends.batch_generation import CacheShape
from homespun.backends.costs import costs_for
from homespun.backends.engine import Engine, ExecutionConfig, open_engine, switch_to
from homespun.backends.workload import bytes_when_frozen, itemsize_of
from homespun.errors import HomespunError
from homespun.inference.loading import base_files, tested_device
from homespun.inference.scheduler import LogitsNotFinite, Request, Scheduler
from homespun.loading.pretrained import Pretrained
from homespun.planning.inference import InferencePlanner
from homespun.planning.kv_cache import MAX_SLOTS, CachePlanner
from homespun.selftest.verdicts import without_failed_copies
from homespun.serving.answers import Answer
from homespun.serving.opened_models import OpenedModel
from homespun.serving.prompts import UNTIL_CONTEXT_ENDS, served_context
from homespun.serving.refusals import first_line
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Allocation:
    """Memory that is counted once, however many models use it."""

    bytes: int


class ServedModel:
    """It begins as a plan, and takes memory only in `load`. It keeps no checkpoint leased, unless it is streamed."""

    engine: Engine

    def __init__(self, opened: OpenedModel, planner: InferencePlanner, execution: ExecutionConfig) -> None:
        self.id = opened.id
        self.device = planner.device
        self.model_spec = planner.model_spec
        self.last_used = time.monotonic()
        self.reserved = CacheShape()  # of the KV cache now
        self.max_slots = MAX_SLOTS
        self.is_streamed = bool(execution.offload)
        self.made_way = False  # whether it is slower than it would be if no run were live
        self.shareable: set[str] = set()  # the names of the tensors that other models can use
        self._planner = planner
        self._execution = execution
        self._base_key = opened.base_key
        self._capacity = served_context(opened.prompter).limit(UNTIL_CONTEXT_ENDS)
        self._vocab_size = opened.prompter.tokenizer.size
        self._slot_bytes = functools.cache(CachePlanner(self.model_spec, execution.precision).slot_bytes)
        self._scheduler: Scheduler | None = None
        self._running: dict[Request, Answer] = {}

        planned = planner.peak(execution) - costs_for(self.device).runtime(self.model_spec)
        planned -= self._slot_bytes(planner.cached_tokens)
        if execution.offload:  # its buffers stay between steps, and it shares nothing
            self.allocations = {"everything": Allocation(planned)}
        else:
            itemsize = itemsize_of(execution.precision)
            specs = self.model_spec.tensors
            self.allocations = {name: Allocation(bytes_when_frozen([specs[name]], itemsize)) for name in specs}
        # What a forward pass takes for a moment. Models take turns, so they can use the same memory for this.
        self.scratch_bytes = planned - sum(allocation.bytes for allocation in self.allocations.values())

    def cache_bytes(self, shape: CacheShape) -> int:
        return shape.slots * self._slot_bytes(min(shape.tokens, self._capacity))

    def bytes_for(self, tokens: int) -> int:
        """The KV cache of one sequence alone."""
        return self.cache_bytes(CacheShape().grown(1, tokens))

    # Loading.

    def shared_with(self, owner: "ServedModel") -> set[str]:
        """The tensors of a loaded model that this one can compute with."""
        is_same_base = self._base_key is not None and self._base_form == owner._base_form
        return owner.shareable & self.model_spec.base_names if is_same_base and not self.is_streamed else set()

    def count_as_shared(self, owner: "ServedModel") -> None:
        self.allocations |= {name: owner.allocations[name] for name in self.shared_with(owner)}

    @property
    def _base_form(self) -> tuple[object, ...]:
        """QLoRA's base is another than the 16-bit one, and a library names its tensors in its own way."""
        model_spec = self.model_spec
        is_library = model_spec.config.library is not None
        return self._base_key, model_spec.quantized, is_library, self.device.name, self._execution.precision

    def load(self, model: Pretrained, owner: "ServedModel | None", other_bytes: int, pause: Callable[[], None]) -> None:
        """`other_bytes` are the weights of the other models. `pause` is called between tensors, and may raise."""
        execution = self._execution
        device = tested_device(model, self._planner, execution)
        self.device = without_failed_copies(device, execution.offload, execution.precision)
        files = base_files(model) if execution.offload else None
        model_spec = files.model_spec if files else self.model_spec
        engine = self.engine = open_engine(self.device, model_spec, execution, base_files=files)
        if self.device.backend == "mlx":  # its cache of freed buffers would otherwise grow to fill the machine
            engine.set_memory_limit(self.device.budget, other_bytes + self._planner.peak_with_slots(execution))

        shared = self.shared_with(owner) if owner else set()
        if owner:
            engine.share_tensors(owner.engine, shared)

        def tensors() -> Iterator[tuple[str, Array]]:
            for tensor in model.tensors(leave_out={*shared, *execution.offload.streamed_names(model_spec)}):
                yield tensor
                del tensor  # before the next one is read
                pause()
                switch_to(self.device)

        engine.load_tensors(tensors())
        self._scheduler = self._new_scheduler()  # this builds a library's model, which may yet fail
        self.shareable = engine.shareable_names()

    def unload(self) -> None:
        self._forget_slots()
        if hasattr(self, "engine"):
            self.engine.close_files()
            del self.engine

    # Generating.

    def keep_only(self, answers: Collection[Answer]) -> None:
        """Take away the slots of all other answers. With the last slot, the engine frees its KV cache."""
        leaving = [request for request, answer in self._running.items() if answer not in answers]
        if leaving and len(leaving) == len(self._running):
            self._forget_slots()
            return
        for request in leaving:
            assert self._scheduler
            self._scheduler.cancel(request)
            del self._running[request]

    def step(self, answers: Collection[Answer], threads: int, has_room: Callable[[int], bool]) -> None:
        """One forward pass for these. An answer ends at a number of tokens for which `has_room` is false."""
        self.last_used = time.monotonic()
        switch_to(replace(self.device, threads=threads))
        try:
            self._step(answers, has_room)
            return
        except LogitsNotFinite as error:
            self._running[error.request].end(HomespunError(str(error)))
        except Exception as error:
            self._after_failure(answers, error)
        # The cache may be half written. The answers that are left compute theirs again, and go on where they were.
        self._forget_slots()

    def _step(self, answers: Collection[Answer], has_room: Callable[[int], bool]) -> None:
        scheduler = self._scheduler = self._scheduler or self._new_scheduler()
        with_slots = set(self._running.values())
        for answer in answers:
            if answer not in with_slots:
                request = answer.remainder()
                self._running[request] = answer
                scheduler.add(request)
        self.reserved = self.reserved.grown(len(answers), max(answer.length for answer in answers))

        for new in scheduler.step():
            answer = self._running[new.request]
            if not (new.finish_reason or has_room(answer.length + 1)):
                new = new._replace(finish_reason="length")
            answer.add(new)
            if answer.has_ended:
                scheduler.cancel(new.request)  # it cannot see stop strings
                del self._running[new.request]
        if not self._running:
            self.reserved = CacheShape()

    def _after_failure(self, answers: Collection[Answer], error: Exception) -> None:
        """The batch is halved until it fits in memory, or until the answer that is at fault fails alone."""
        left = [answer for answer in answers if answer.is_wanted]
        reason = first_line(error)
        if len(left) < len(answers):  # as when a client has gone, and its image with it
            return
        if len(left) > 1:
            self.max_slots = len(left) // 2
            log.warning("%s failed (%s). Going on with %d answers at a time.", self.id.name, reason, self.max_slots)
            return
        self.max_slots = MAX_SLOTS
        log.warning("%s could not answer a request: %s", self.id.name, reason)
        left[0].end(HomespunError(f"{self.id.name} failed while answering: {reason}"))

    def _new_scheduler(self) -> Scheduler:
        """It has slots for all that it is given. `serving.batching` keeps that within the memory."""
        return Scheduler(self.engine, MAX_SLOTS, self._capacity, self._vocab_size)

    def _forget_slots(self) -> None:
        self._scheduler = None
        self._running = {}
        self.reserved = CacheShape()
