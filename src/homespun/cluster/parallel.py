"""The seam between the trainer and the other processes of a run, and the case in which there are none."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from homespun.backends.engine import Engine
from homespun.data.batching import Batch, Example
from homespun.data.packing import split_micro_batches
from homespun.optim.rules import Rates
from homespun.storage.safetensors_io import Array


class LocalWork(NamedTuple):
    """What this process did in a step."""

    tokens: int
    denominator: float  # the objective's, for this process's rows alone
    elapsed: Callable[[], float]  # seconds since it began its micro-batches
    rows: Sequence[Example] = ()  # its share, as `Parallel.share` gave it
    # JSON for all processes, which travels with the loss to save a round trip. It is asked for as late as can be.
    message: Callable[[], Any] = lambda: None


class DeviceTimes(NamedTuple):
    """How a step was divided. Each array has one value for each process."""

    tokens: Array
    compute_seconds: Array
    exchange_seconds: Array  # waiting for slower processes included

    def to_json(self) -> dict[str, list[float]]:
        return {
            "device_tokens": self.tokens.astype(int).tolist(),
            "device_seconds": self.compute_seconds.round(6).tolist(),
            "device_exchange": self.exchange_seconds.round(6).tolist(),
        }


class Reduced(NamedTuple):
    """A step's result over all processes."""

    loss_sum: float
    grad_norm: float
    exchange_seconds: float = 0.0  # in this process
    devices: DeviceTimes | None = None
    load_balancing_loss: float | None = None  # of a mixture of experts, which the trainer fills in
    messages: Sequence[Any] = ()  # each process's `LocalWork.message`, by rank
    is_void: bool = False  # memory ran out in a process during the exchange, so all must compute the step again


class Parallel(Protocol):
    """A way to train one model in several processes. All of them call the same methods in the same order."""

    engine: Engine
    size: int  # the number of processes
    lockstep: bool  # whether every micro-batch is a collective, so that no process can repeat one by itself
    local_steps: int  # steps for which each process trains a model of its own. 1 means that gradients are summed
    sync_every: int | None  # steps between the calls of `sync_weights` that the strategy needs

    def share(self, examples: Sequence[Example]) -> Sequence[Example]:
        """This process's part of a step or of a validation. The examples of one row stay together."""

    def micro_batches(self, examples: Sequence[Example], row_length: int) -> list[Batch]:
        """This process's examples, divided as the engine's execution config says."""

    def count_routing(self, batch: Batch) -> Array:
        """The engine's, for one of this process's micro-batches."""

    def forward_backward(self, batch: Batch, scale: float, last: bool) -> None:
        """Accumulate a micro-batch's gradient. `last` says that no other follows in this step."""

    def reduce_gradients(self, work: LocalWork) -> Reduced:
        """Sum the loss and the gradient over the processes. This is the step's one read from the device."""

    def optimizer_step(self, rates: Rates | None) -> None:
        """Update the weights, or with None skip the update. Either way, clear the gradient."""

    def sync_weights(self) -> None:
        """Make all processes hold the same weights."""

    def all_gather(self, *values: float) -> Array:
        """Every process's values, as (processes, values)."""

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every process's value, by rank."""

    def extra_state(self) -> dict[str, Array]:
        """Tensors of the strategy's own that a checkpoint must hold."""


class SingleDevice:
    """One process, which has nothing to exchange. The strategies for several processes extend it."""

    size = 1
    lockstep = False
    local_steps = 1
    sync_every: int | None = None

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def share(self, examples: Sequence[Example]) -> Sequence[Example]:
        return examples

    def micro_batches(self, examples: Sequence[Example], row_length: int) -> list[Batch]:
        engine = self.engine
        rows, row_sharing = engine.execution.micro_batch, engine.execution.row_sharing
        share = (row_sharing > 0 or any(example.branch for example in examples)) and engine.shares_prefixes
        lora = engine.model_spec.lora
        if row_sharing and not (lora and lora.dropout):  # rows with different seeds would share nothing
            examples = [example._replace(dropout_seed=0) for example in examples]
        return split_micro_batches(examples, rows, row_length, engine.packs_sequences, share, row_sharing)

    def count_routing(self, batch: Batch) -> Array:
        return self.engine.count_routing(batch)

    def forward_backward(self, batch: Batch, scale: float, last: bool) -> None:
        self.engine.forward_backward(batch, scale)

    def reduce_gradients(self, work: LocalWork) -> Reduced:
        loss_sum, grad_norm = self.engine.loss_and_grad_norm()
        return Reduced(loss_sum, grad_norm, messages=[work.message()])

    def optimizer_step(self, rates: Rates | None) -> None:
        if rates is not None:
            self.engine.optimizer_step(rates)
        self.engine.zero_grad()

    def sync_weights(self) -> None:
        pass

    def all_gather(self, *values: float) -> Array:
        return np.array([values], float)

    def all_gather_json(self, value: Any) -> list[Any]:
        return [value]

    def extra_state(self) -> dict[str, Array]:
        return {}
