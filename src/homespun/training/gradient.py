"""From a step's rows to its loss, and to its gradient in the engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from homespun.cluster.parallel import LocalWork, Reduced
from homespun.data.batching import Example, count_tokens
from homespun.objectives.base import StepLoss, StepSize, sum_metrics
from homespun.objectives.expert_balance import ExpertBalance
from homespun.objectives.terms import TermValues
from homespun.planning.offloading import step_traffic
from homespun.storage.safetensors_io import Array
from homespun.training.monitor import Monitor
from homespun.training.policy import TrainedPolicy


class StepResult(NamedTuple):
    """Over all processes."""

    loss: float
    grad_norm: float
    loss_scale: float  # the engine holds the gradient of this times the loss
    tokens: int
    metrics: dict[str, float]  # the objective's own
    reduced: Reduced
    proposals: list[Any]  # by rank


@dataclass
class GradientStep:
    """One step in one process, up to the update."""

    policy: TrainedPolicy
    monitor: Monitor
    prefetch: Callable[[], None]  # work for the host while a GPU is still going through its queue
    propose: Callable[[], Any]  # JSON that all processes get with the step's loss

    def __post_init__(self) -> None:
        self.job = self.policy.job
        self.parallel = self.policy.parallel
        self.engine = self.parallel.engine

    def compute(self, step: int, rows: Sequence[Example], loss_scale: float) -> StepResult:
        started = self.monitor.clock()
        self.engine.offload_wait()  # whatever a validation waited is part of its own time
        phases = self.policy.seconds
        phases.clear()
        own_rows = self.parallel.share(rows)
        own = self.job.objective.step_loss(self.policy, step, rows, own_rows)
        preparing = self.monitor.clock() - started - phases.get("exchange", 0.0)
        self.monitor.add(**phases)
        started += sum(phases.values())  # the rest of the preparing counts towards the passes
        whole = own.whole_size or self._summed_size(own.size)

        reduced = self._backward(own_rows, own, whole, loss_scale, started, preparing)
        # After a float16 overflow the step is repeated. Skipping it would make the run differ from one in bfloat16.
        # A void step, of which a process lost a part of the sum, is repeated with the same scale.
        while reduced.is_void or (_overflowed(reduced) and loss_scale > 1):
            self.engine.zero_grad()
            if not reduced.is_void:
                loss_scale /= 2
            reduced = self._backward(own_rows, own, whole, loss_scale, self.monitor.clock(), preparing=0.0)

        proposals, term_losses, own_metrics = zip(*reduced.messages, strict=True)
        loss_sum = reduced.loss_sum
        metrics = {}
        if self.job.objective.has_terms:
            loss_sum = float(np.sum(term_losses))
            metrics = {name: total / over for name, (total, over) in sum_metrics(own_metrics).items() if over}
        if reduced.load_balancing_loss is not None:
            metrics["load_balancing_loss"] = reduced.load_balancing_loss
        return StepResult(
            loss=loss_sum / max(whole.denominator, 1),
            grad_norm=reduced.grad_norm / loss_scale,
            loss_scale=loss_scale,
            tokens=whole.tokens,
            metrics=metrics,
            reduced=reduced,
            proposals=list(proposals),
        )

    def _summed_size(self, own: StepSize) -> StepSize:
        denominator, tokens = self.parallel.all_gather(*own).sum(0).tolist()
        return StepSize(denominator, int(tokens))

    def _backward(
        self,
        own_rows: Sequence[Example],
        own: StepLoss,
        whole: StepSize,
        loss_scale: float,
        started: float,
        preparing: float,
    ) -> Reduced:
        """`preparing` is how long this process worked on `own`."""
        parallel, clock = self.parallel, self.monitor.clock
        # The loss is summed, and then divided by the count of the whole step. That is why the micro-batch size and the
        # number of devices do not change the result. With local steps, a process's own share is its whole step.
        denominator = max(whole.denominator if parallel.local_steps == 1 else own.size.denominator, 1)
        balance = self._expert_balance(own.examples)
        router_grads = None
        if balance:
            coefficient = self.engine.model_spec.config.load_balancing
            router_grads = loss_scale * coefficient * balance.probability_grads
        # An exchange ends in a wait for the slowest process, which must not be taken for this one's speed.
        working_since = clock() - preparing
        terms = self.policy.within_memory(lambda: self._accumulate(own, loss_scale / denominator, router_grads))

        queued = clock()
        self.prefetch()
        prefetched = clock()
        work = LocalWork(
            tokens=own.size.tokens,
            denominator=own.size.denominator,
            elapsed=lambda: clock() - working_since,
            rows=own_rows,
            message=lambda: (self.propose(), float(terms.loss), sum_metrics([own.metrics, terms.metrics])),
        )
        reduced = parallel.reduce_gradients(work)._replace(load_balancing_loss=balance.loss if balance else None)

        computed = clock() - reduced.exchange_seconds
        # Prefetching is charged only for the time that it took beyond the wait for the device that followed it.
        data_seconds = max(prefetched - queued - max(computed - prefetched, 0.0), 0.0)
        busy_seconds = computed - started - data_seconds
        disk_seconds = min(self.engine.offload_wait(), busy_seconds)  # the engine's clock may run through a sleep
        self.monitor.add(data=data_seconds, passes=busy_seconds - disk_seconds, exchange=reduced.exchange_seconds)
        if self.engine.execution.offload.by_layer:
            self._note_disk(disk_seconds)
        return reduced

    def _expert_balance(self, examples: Sequence[Example]) -> ExpertBalance | None:
        """Where training balances a mixture's experts, this takes a forward pass over the step."""
        parallel = self.parallel
        experts = self.engine.model_spec.balanced_experts
        if not experts:
            return None

        def count() -> Array:
            totals = np.zeros((2, experts))
            for batch in parallel.micro_batches(examples, self.job.workload.seq_len):
                self.policy.check()
                totals += parallel.count_routing(batch)
            return totals

        totals = self.policy.within_memory(count)  # the exchange stays outside, since one process alone may repeat this
        if parallel.local_steps == 1:
            totals = parallel.all_gather(*totals.flat).sum(0).reshape(totals.shape)
        return ExpertBalance.of(totals)

    def _accumulate(self, own: StepLoss, scale: float, router_grads: Array | None) -> TermValues:
        engine = self.engine
        batches = self.parallel.micro_batches(own.examples, self.job.workload.seq_len)
        engine.prefetch_images(image for batch in batches for image in batch.image_refs)
        batches = [replace(batch, router_grads=router_grads) for batch in batches]
        terms = TermValues(own.terms)
        if self.job.objective.has_terms:
            lora = engine.model_spec.lora
            batches = terms.weigh(batches, self.policy.unguarded_logprobs, has_dropout=bool(lora and lora.dropout))

        if not engine.execution.offload.by_layer:
            for number, batch in enumerate(batches, 1):
                self.policy.check()
                self.parallel.forward_backward(batch, scale, last=number == len(batches))
        elif batches:  # a process with no share of the step need not read the model
            # In a cluster the whole gradient is then summed afterwards, and none of it during the backward pass.
            engine.forward_backward_by_layer(batches, scale, self.policy.check)

        tokens = count_tokens(own.examples)
        self.monitor.add(own_tokens=tokens, padding=sum(len(batch.inputs) for batch in batches) - tokens)
        for batch in batches:
            self.monitor.shapes.add(batch.computed_tokens if engine.packs_sequences else batch.lengths)
        return terms

    def _note_disk(self, seconds: float) -> None:
        guard = self.policy.guard
        traffic = step_traffic(guard.workload, guard.device, self.engine.execution).total
        saved = traffic.disk_written  # which are all activations, and are read back once
        self.monitor.add(disk=seconds, weight_traffic=traffic.disk_read - saved, activation_traffic=2 * saved)


def _overflowed(reduced: Reduced) -> bool:
    return math.isfinite(reduced.loss_sum) and not math.isfinite(reduced.grad_norm)
