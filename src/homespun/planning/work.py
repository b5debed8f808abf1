"""What a run has to compute, as far as memory and speed depend on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from homespun.model.network import Network
from homespun.optim.rules import Optimizer


@dataclass(frozen=True)
class Work:
    network: Network
    optimizer: Optimizer
    seq_len: int
    batch_size: int
    steps: int | None = None
    minutes: float | None = None

    @property
    def step_tokens(self) -> int:
        return self.seq_len * self.batch_size

    @cached_property
    def trained(self) -> int:
        return sum(spec.size for spec in self.network.trained.values())

    @cached_property
    def weight_bytes(self) -> int:
        return 4 * self.network.parameters

    @cached_property
    def state_bytes(self) -> int:
        slots = (slot for spec in self.network.trained.values() for slot in self.optimizer.state(spec).values())
        return sum(int(np.prod(dims)) * np.dtype(kind).itemsize for dims, kind in slots)

    @cached_property
    def matrices(self) -> list[int]:
        """The size of each linear map in one layer."""
        return [outputs * inputs for outputs, inputs, _ in self.network.projections.values()]

    @property
    def checkpoint_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes
