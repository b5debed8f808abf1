"""What all strategies for several processes have in common: dividing a step by speed, and comparing results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from homespun.backends.engine import Engine
from homespun.cluster.collectives import ProcessGroup
from homespun.cluster.load_balancing import LoadBalancer
from homespun.cluster.parallel import DeviceTimes, LocalWork, SingleDevice
from homespun.data.batching import Example, by_row, count_tokens, trained_tokens
from homespun.storage.safetensors_io import Array


class Gathered(NamedTuple):
    loss_sum: float  # over all processes
    grad_norms: Array  # (processes,)
    exchange_seconds: float
    devices: DeviceTimes


class Distributed(SingleDevice):
    def __init__(self, engine: Engine, group: ProcessGroup, balancer: LoadBalancer) -> None:
        super().__init__(engine)
        self.group = group
        self.size = group.size
        self.balancer = balancer
        self.trained_names = list(engine.model_spec.trained)

    def share(self, examples: Sequence[Example]) -> Sequence[Example]:
        rows = by_row(examples)
        # A row without a target is a prompt. Its cost lies in its answers, which do not exist yet.
        owners = self.balancer.assign([count_tokens(row) if trained_tokens(row) else 1 for row in rows])
        own_rows = [row for row, owner in zip(rows, owners, strict=True) if owner == self.group.rank]
        return [example for row in own_rows for example in row]

    def all_gather(self, *values: float) -> Array:
        return self.group.all_gather(np.array(values, float))

    def all_gather_json(self, value: Any) -> list[Any]:
        return self.group.all_gather_json(value)

    def gather_step(self, work: LocalWork, compute_seconds: float) -> Gathered:
        """Read this process's loss and gradient norm, and exchange them along with the timings."""
        with self.group.waiting(slow=True):  # the norm of a sharded gradient is a collective
            loss_sum, grad_norm = self.engine.loss_and_grad_norm()
        results = self.all_gather(loss_sum, grad_norm, work.tokens, compute_seconds, work.elapsed() - compute_seconds)
        loss_sums, grad_norms, tokens, computing, exchanging = results.T
        devices = DeviceTimes(tokens, computing, exchanging)
        self.balancer.record(devices)
        return Gathered(
            loss_sum=float(loss_sums.sum()),
            grad_norms=grad_norms,
            exchange_seconds=work.elapsed() - compute_seconds,
            devices=devices,
        )
