"""Keeping a run inside its memory budget. When memory runs short, work is repeated in a way that needs less."""

import gc
import logging
import math
from collections.abc import Callable
from typing import TypeVar

from homespun.backends.engine import Engine, ExecutionConfig
from homespun.hardware.memory import release_heap
from homespun.hardware.swap import SwapWatch
from homespun.planning.execution import fewer_slots, peak_bytes
from homespun.training.fallback import Fallback, OverBudget, Shortage, Swapping
from homespun.units import counted, size

log = logging.getLogger(__name__)
T = TypeVar("T")


class MemoryGuard:
    def __init__(self, engine: Engine, fallback: Fallback, pack: Callable[[ExecutionConfig], None]) -> None:
        """`pack` puts on disk the weights that a config streams."""
        self.engine = engine
        self.fallback = fallback
        self.pack = pack
        self.device = fallback.device
        self.workload = fallback.workload
        self.enabled = not fallback.config.force
        self.swap = SwapWatch()
        self._set_limits()

    def check(self, trim: bool = True) -> None:
        """Call between micro-batches or layers. A CPU or a Mac raises no error when memory runs short: it swaps."""
        if not self.enabled:
            return
        used = self.engine.memory_used()
        if used > self.device.budget and self.device.kind == "cpu":
            # Free pages in the heap count until they are given back. FSDP's buffers in particular leave many.
            release_heap()
            used = self.engine.memory_used()
        if used > self.device.budget:
            raise OverBudget(f"The process holds {size(used)}, over its budget of {size(self.device.budget)}")
        if trim and self.device.kind == "cpu":
            self.heap.trim_if_grown(used)
        depends_on_ram = self.device.kind != "cuda" or self.engine.execution.offload
        if depends_on_ram and self.swap.sustained():
            raise Swapping("The machine keeps swapping")

    def trim_before_update(self) -> None:
        """FSDP's backward pass leaves many gaps in the heap, which near the budget the update must not add to."""
        is_sharded_cpu = self.device.kind == "cpu" and self.workload.shards > 1
        if is_sharded_cpu and self.engine.memory_used() > 0.9 * self.device.budget:
            release_heap()

    def retry(self, work: Callable[[], T], sampling: bool = False) -> T:
        """Do `work`, which must change no weight, with ever smaller execution configs until it fits.

        `sampling` says that its memory goes by the slots of generation, and not by the micro-batch.
        """
        moves_weights = False
        while True:
            try:
                if moves_weights:  # this may run out of memory too
                    self.engine.apply_offload()
                    self._set_limits()
                    moves_weights = False
                return work()
            except (MemoryError, RuntimeError) as error:
                shortage = self.fallback.shortage(error)
                if shortage is None:
                    raise
            # This is outside the handler, whose traceback keeps the failed micro-batch's tensors alive.
            before = self.engine.execution.offload
            self._shrink(shortage, sampling)
            moves_weights |= self.engine.execution.offload != before

    def _shrink(self, shortage: Shortage, sampling: bool) -> None:
        self.engine.zero_grad()
        self.engine.close_files()
        gc.collect()
        self._set_limits()  # which empties the allocator's cache
        if sampling and (execution := fewer_slots(self.workload, self.engine.execution)):
            choices = f"{counted(execution.generation_slots, 'answer')} sampled at a time"
        else:
            execution = self.fallback.after(shortage, self.engine.execution)
            choices = self.fallback.describe(execution)
        log.warning(f"{shortage.reason}. Redoing the work with {choices}. The result is the same.")
        self.pack(execution)
        self.engine.execution = execution
        self._set_limits()

    def _set_limits(self) -> None:
        execution = self.engine.execution
        planned = peak_bytes(self.workload, self.device, execution)
        threshold = planned * 1.03  # the plan's usual error
        if self.workload.processes > 1:
            # A process's share changes from step to step, so pages that it gave back would be needed again at once.
            threshold = max(threshold, min(planned * 1.15, self.device.budget * 0.9))
        by_layer = execution.offload.by_layer
        self.heap = HeapTrimmer(
            threshold,
            # Readings between layers differ, and come so often that the threshold could creep past the budget.
            uniform_batches=not self.workload.lengths and self.workload.processes == 1 and not by_layer,
            steady_readings=self.device.backend == "torch",
            ceiling=self.device.budget * 0.98 if by_layer else math.inf,
        )
        self.engine.set_memory_limit(self.device.budget if self.enabled else None, planned)


class HeapTrimmer:
    """On a CPU, tensors that move about the heap leave touched pages behind. This gives them back when they add up.

    A trim costs page faults in the next micro-batch, so it happens only above a threshold. The threshold's margins are
    tuned, to keep the footprint flat with few trims.
    """

    WARM_UP = 20  # micro-batches after which every cache is full

    def __init__(self, threshold: float, uniform_batches: bool, steady_readings: bool, ceiling: float) -> None:
        """`steady_readings` is false for MLX, whose own cache changes size from one micro-batch to the next."""
        self.threshold = threshold
        self.ceiling = ceiling  # above this it trims, however far the threshold has moved
        self.uniform_batches = uniform_batches
        self.steady_readings = steady_readings
        self.micro_batches = 0
        self.just_trimmed = False

    def trim_if_grown(self, used: int) -> None:
        self.micro_batches += 1
        if self.micro_batches == self.WARM_UP and self.uniform_batches:
            # No later micro-batch needs more than these did, so growth beyond 0.3% is fragmentation.
            self.threshold = min(self.threshold, used * 1.003)
        if self.just_trimmed and self.steady_readings:
            # What one micro-batch touches after a trim is really needed, so the threshold moves 0.2% above that.
            self.threshold = max(self.threshold, used) * 1.002
        elif self.just_trimmed:
            # One reading proves less here, so the threshold only creeps up, by 0.1% for each trim.
            self.threshold *= 1.001
        self.just_trimmed = used > min(self.threshold, self.ceiling)
        if self.just_trimmed:
            release_heap()
