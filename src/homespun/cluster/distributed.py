"""What all strategies for several processes have in common: dividing a step by speed, and comparing results."""

import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from homespun.backends.engine import Engine
from homespun.cluster.collectives import ProcessGroup
from homespun.cluster.load_balancing import LoadBalancer
from homespun.cluster.parallel import DeviceTimes, LocalWork, Reduced, SingleDevice
from homespun.cluster.row_assignment import RowCosts, share_work
from homespun.data.batching import Example, by_row
from homespun.errors import HomespunError
from homespun.optim.rules import Rates
from homespun.storage.safetensors_io import Array


class Report(NamedTuple):
    """What a process tells the others at the end of a step. It is their one exchange beside the gradient's."""

    loss_sum: float
    grad_norm: float
    is_void: bool
    tokens: int
    work: int
    compute_seconds: float
    exchange_seconds: float
    update_seconds: float  # of the step before, by which it began this one late
    division: int  # a checksum of its latest division of rows. It may have repeated an earlier one by itself
    message: Any


class Gathered(NamedTuple):
    loss_sum: float  # over all processes
    grad_norms: Array  # (processes,)
    exchange_seconds: float
    devices: DeviceTimes
    messages: list[Any]
    is_void: bool

    def reduced(self, grad_norm: float) -> Reduced:
        return Reduced(
            self.loss_sum, grad_norm, self.exchange_seconds, self.devices, messages=self.messages, is_void=self.is_void
        )


class Distributed(SingleDevice):
    def __init__(self, engine: Engine, group: ProcessGroup, balancer: LoadBalancer) -> None:
        super().__init__(engine)
        self.group = group
        self.size = group.size
        self.balancer = balancer
        self.trained_names = list(engine.model_spec.trained)
        self.row_costs = RowCosts(engine.model_spec)
        self.division = 0
        self.update_seconds = 0.0

    def share(self, examples: Sequence[Example]) -> Sequence[Example]:
        rows = by_row(examples)
        owners = self.balancer.assign([self.row_costs(row) for row in rows])
        self.division = zlib.crc32(str(owners).encode())
        own_rows = [row for row, owner in zip(rows, owners, strict=True) if owner == self.group.rank]
        return [example for row in own_rows for example in row]

    def optimizer_step(self, rates: Rates | None) -> None:
        """A GPU only queues the update, whose time then shows in the next step's computing."""
        started = time.monotonic()
        super().optimizer_step(rates)
        self.update_seconds = time.monotonic() - started

    def all_gather(self, *values: float) -> Array:
        return self.group.all_gather(np.array(values, float))

    def all_gather_json(self, value: Any) -> list[Any]:
        return self.group.all_gather_json(value)

    def gather_step(self, work: LocalWork, compute_seconds: float, is_void: bool = False) -> Gathered:
        """Read this process's loss and gradient norm, and exchange them along with the timings and the messages."""
        with self.group.waiting(slow=True):  # the norm of a sharded gradient is a collective
            loss_sum, grad_norm = self.engine.loss_and_grad_norm()
        own = Report(
            loss_sum=loss_sum,
            grad_norm=grad_norm,
            is_void=is_void,
            tokens=int(work.tokens),
            work=share_work([self.row_costs(row) for row in by_row(work.rows)]),
            compute_seconds=round(compute_seconds, 6),
            exchange_seconds=round(work.elapsed() - compute_seconds, 6),
            update_seconds=round(self.update_seconds, 6),
            division=self.division,
            message=work.message(),
        )
        reports = [Report(*fields) for fields in self.all_gather_json(own)]
        if any(report.division != own.division for report in reports):
            raise HomespunError("The processes divided a step's rows differently, so its gradient would be wrong.")

        devices = DeviceTimes(
            tokens=np.array([report.tokens for report in reports], float),
            compute_seconds=np.array([report.compute_seconds for report in reports]),
            exchange_seconds=np.array([report.exchange_seconds for report in reports]),
        )
        is_void = any(report.is_void for report in reports)
        if not is_void:
            busy_seconds = [report.update_seconds + report.compute_seconds for report in reports]
            self.balancer.record(devices, [report.work for report in reports], busy_seconds)
        return Gathered(
            loss_sum=float(np.sum([report.loss_sum for report in reports])),
            grad_norms=np.array([report.grad_norm for report in reports]),
            exchange_seconds=work.elapsed() - compute_seconds,
            devices=devices,
            messages=[report.message for report in reports],
            is_void=is_void,
        )
