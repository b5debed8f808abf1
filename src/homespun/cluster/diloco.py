"""Local steps with an outer update (DiLoCo, arXiv 2311.08105), for links too slow to sum gradients every step."""

from collections.abc import Iterator, Mapping

import numpy as np

from homespun.backends.engine import Engine
from homespun.cluster.collectives import LoneGroup, ProcessGroup
from homespun.cluster.delta_exchange import mean_deltas
from homespun.cluster.distributed import Distributed
from homespun.cluster.load_balancing import LoadBalancer
from homespun.cluster.parallel import LocalWork, Reduced
from homespun.optim.rules import Rates
from homespun.storage.safetensors_io import Array

# The outer optimizer is SGD with Nesterov momentum, as in the paper. The two values are tuned.
OUTER_LR = 0.8
OUTER_MOMENTUM = 0.5


class DiLoCo(Distributed):
    """Each process trains on its share as if that were the batch. Every `local_steps`, their changes are averaged."""

    def __init__(
        self, engine: Engine, group: ProcessGroup, balancer: LoadBalancer, local_steps: int, saved: Mapping[str, Array]
    ) -> None:
        """The engine's weights are loaded already. `saved` has a checkpoint's tensors, or none."""
        super().__init__(engine, group, balancer)
        self.local_steps = local_steps
        self.sync_every = local_steps
        self.global_weights = {name: np.array(engine.get_tensor(name)) for name in self.trained_names}
        self.momentum = {name: np.zeros_like(weight) for name, weight in self.global_weights.items()}
        for name, momentum in self.momentum.items():
            if f"{name}:outer" in saved:
                momentum[...] = saved[f"{name}:outer"].reshape(momentum.shape)  # a scalar may be stored as (1,)
        self.steps_since_sync = 0
        self.count_since_sync = 0.0  # the sum of this process's denominators, which weights its change
        self.count_this_step = 0.0

    def reduce_gradients(self, work: LocalWork) -> Reduced:
        """Only the loss is summed. Each gradient stays in its process."""
        self.engine.synchronize()
        self.count_this_step = work.denominator
        gathered = self.gather_step(work, compute_seconds=work.elapsed())
        # Each process clips by its own norm, but a step that is not finite in one is skipped in all.
        all_finite = np.isfinite(gathered.grad_norms).all()
        grad_norm = float(gathered.grad_norms[self.group.rank]) if all_finite else np.inf
        return gathered.reduced(grad_norm)

    def optimizer_step(self, rates: Rates | None) -> None:
        had_rows = self.count_this_step > 0
        super().optimizer_step(rates if had_rows else None)
        self.steps_since_sync += 1
        self.count_since_sync += self.count_this_step

    def sync_weights(self) -> None:
        if not self.steps_since_sync:
            return
        counts = self.all_gather(self.count_since_sync)[:, 0]
        if counts.any():  # or else no process has changed its weights
            shares = (counts / counts.sum()).astype(np.float32)
            self.engine.load_tensors(self._outer_update(shares))
        self.steps_since_sync = 0
        self.count_since_sync = 0.0

    def extra_state(self) -> dict[str, Array]:
        return {f"{name}:outer": momentum for name, momentum in self.momentum.items()}

    def _outer_update(self, shares: Array) -> Iterator[tuple[str, Array]]:
        """This runs in NumPy on the same bytes in every process, so that all end with the same weights."""
        deltas = (weight - self.engine.get_tensor(name) for name, weight in self.global_weights.items())
        means = mean_deltas(self.group, deltas, shares)
        for (name, weight), mean_delta in zip(self.global_weights.items(), means, strict=True):
            self.momentum[name] = OUTER_MOMENTUM * self.momentum[name] + mean_delta
            weight -= OUTER_LR * (mean_delta + OUTER_MOMENTUM * self.momentum[name])
            yield name, weight.copy()


def diloco_alone(engine: Engine, local_steps: int, saved: Mapping[str, Array]) -> DiLoCo:
    """For the one process that is left of a cluster. Its outer updates go on, so the others can return to them."""
    balancer = LoadBalancer(["the only process"], [1.0], sharded=False, local_steps=local_steps)
    return DiLoCo(engine, LoneGroup(), balancer, local_steps, saved)
