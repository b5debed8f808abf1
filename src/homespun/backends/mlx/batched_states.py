"""States that are stored as the batches in which they were last computed.

The same sequences usually decode together for many steps. Their states are then copied only when one joins or leaves.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Generic, TypeVar

State = TypeVar("State")  # of a batch of sequences, which a forward pass updates in place


class BatchedStates(Generic[State]):
    def __init__(
        self,
        empty: Callable[[], State],
        join: Callable[[Sequence[State]], State],
        take: Callable[[State, list[int]], State],
    ) -> None:
        """`empty` gives the state of one new sequence, `join` makes one batch of several, and `take` copies rows."""
        self.empty = empty
        self.join = join
        self.take = take
        self.by_slots: dict[tuple[int, ...], State] = {}

    def of(self, slots: tuple[int, ...]) -> State:
        """With a row for each of the slots, in their order. An empty slot must come alone."""
        if slots not in self.by_slots:
            self._regroup(slots)
        return self.by_slots[slots]

    def copy(self, source: int, target: int) -> None:
        self.by_slots[target,] = deepcopy(self.of((source,)))  # MLX's arrays share their memory until one is written

    def release(self, slot: int) -> None:
        self.of((slot,))
        del self.by_slots[slot,]

    def _regroup(self, slots: tuple[int, ...]) -> None:
        batches = [batch for batch in self.by_slots if not set(batch).isdisjoint(slots)]
        if not batches:
            self.by_slots[slots] = self.empty()
            return
        joined = self.join([self.by_slots.pop(batch) for batch in batches])
        order = sum(batches, ())
        others = tuple(slot for slot in order if slot not in slots)
        for batch in filter(None, (slots, others)):
            self.by_slots[batch] = joined if batch == order else self.take(joined, list(map(order.index, batch)))
