"""The Engine protocol on MLX."""

import logging
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from homespun.backends.engine import METAL_CACHE, Tactics
from homespun.backends.mlx import loss
from homespun.backends.mlx.decoder import Decoder, KeyValueCache, Module
from homespun.data.batches import UNTRAINED, Batch
from homespun.machine import process
from homespun.machine.devices import Device
from homespun.model.network import EMBEDDING, Network
from homespun.optim.rules import Ops, Optimizer, Rates
from homespun.tensors import BFLOAT16, Array

log = logging.getLogger(__name__)

TABLE = f"{EMBEDDING}.weight"
UPDATE_GROUP = 2**22  # weights updated at once: old and new copies of these exist together


class MlxEngine:
    loss: mx.array
    grads: Module

    def __init__(self, device: Device, network: Network, tactics: Tactics, optimizer: Optimizer | None) -> None:
        mx.set_default_device(mx.cpu if device.kind == "cpu" else mx.gpu)
        self.network, self.tactics, self.optimizer = network, tactics, optimizer
        self.dtype = getattr(mx, tactics.precision)
        self.decoder = Decoder(network, self.dtype)
        self.head = f"{network.head}.weight"
        # Newton-Schulz tolerates bfloat16's rounding, but would underflow float16's range.
        self.ops = Ops(mx, mx.array.astype, mx.matmul, self.dtype if self.dtype == mx.bfloat16 else mx.float32)
        self.trained = network.trained if optimizer else {}
        self.weights: Module = {}
        self.state = {
            name: {slot: mx.zeros(dims, getattr(mx, kind)) for slot, (dims, kind) in optimizer.state(spec).items()}
            for name, spec in self.trained.items()
            if optimizer
        }
        self.caches = [KeyValueCache() for _ in range(network.shape.layers)]
        self.functions: dict[Any, Any] = {}
        self._forget()

    def load(self, tensors: Iterable[tuple[str, Array]]) -> None:
        for key, values in tensors:
            name, _, slot = key.partition(":")
            array = mx.array(values)
            if slot:
                self.state[name][slot] = array
            else:
                array = self.weights[name] = array.astype(
                    mx.float32 if name in self.trained or array.ndim < 2 else self.dtype
                )
            mx.eval(array)

    def dump(self, name: str) -> Array:
        name, _, slot = name.partition(":")
        return to_numpy(self.state[name][slot] if slot else self.weights[name])

    def accumulate(self, batch: Batch, scale: float) -> None:
        mx.eval(self.loss)  # lets one pass be queued behind another, but no more: each holds its activations
        picks = np.flatnonzero(batch.targets != UNTRAINED)
        arrays = (
            self._rows(batch),
            mx.array(picks),
            mx.array(batch.targets[picks]),
            mx.full(len(picks), scale, mx.float32),
        )
        run = self._compiled(self._pass, self.tactics.recompute, self.tactics.loss_chunk)
        self.loss, self.grads = run(self.weights, self.grads, self.loss, *arrays)
        mx.async_eval(self.loss, self.grads)

    def gradients(self) -> tuple[float, float]:
        squares = sum(mx.inner(grad.reshape(-1), grad.reshape(-1)) for grad in self.grads.values())
        total, norm = mx.stack([self.loss, mx.sqrt(squares)]).tolist()
        return total, norm

    def step(self, rates: Rates | None) -> None:
        if rates is not None and self.optimizer:
            as_arrays = Rates(*(mx.array(float(rate)) for rate in rates))
            group: list[Any] = []
            size = 0
            for name, spec in self.trained.items():
                update = self._compiled(self._update, spec)
                self.weights[name], self.state[name] = update(
                    self.weights[name], self.grads.pop(name), self.state[name], *as_arrays
                )
                group += [self.weights[name], self.state[name]]
                if (size := size + spec.size) >= UPDATE_GROUP:
                    mx.eval(group)
                    group, size = [], 0
            mx.async_eval(group)
        self._forget()

    def score(self, batch: Batch) -> tuple[Array, Array]:
        picks = np.flatnonzero(batch.targets != UNTRAINED)
        hidden = self.decoder.hidden(self.weights, self.weights[TABLE][self._rows(batch)].astype(mx.float32))
        head, targets = self.weights[self.head].astype(self.dtype), mx.array(batch.targets[picks])
        losses, hits = to_numpy(
            loss.chunked_scores(hidden.flatten(0, 1)[mx.array(picks)], head, targets, self.tactics.loss_chunk)
        )
        return losses, hits.astype(bool)

    def logits(self, tokens: list[int], start: int) -> Array:
        x = self.weights[TABLE][mx.array([tokens])].astype(mx.float32)
        hidden = self.decoder.hidden(self.weights, x, caches=self.caches, start=start)[0, -1]
        return to_numpy((hidden @ self.weights[self.head].astype(self.dtype).T).astype(mx.float32))

    def limit(self, budget: int | None, need: int) -> None:
        mx.clear_cache()
        process.release_heap()
        if mx.default_device() == mx.gpu:
            # MLX's own default lets freed buffers fill the machine. Its memory limit only makes it wait, so the
            # guard watches the footprint too. Wiring more than is needed has been tied to kernel panics.
            working_set = mx.device_info()["max_recommended_working_set_size"]
            mx.set_memory_limit(budget or working_set)
            mx.set_cache_limit(min(need // 10, METAL_CACHE))
            mx.set_wired_limit(min(need, working_set))

    def memory(self) -> int:
        return process.footprint()

    def _pass(
        self, recompute: int, chunk: int, weights: Module, grads: Module, total: mx.array, *batch: mx.array
    ) -> tuple[mx.array, Module]:
        """One pass, as a pure function from the loss and gradients so far to the new ones."""
        inputs, picks, targets, scales = batch
        ends = (TABLE, self.head)

        def surrogate(body: Module, embedded: mx.array) -> tuple[mx.array, mx.array, mx.array | None]:
            """The chunked loss yields its own gradient; this product passes that gradient on to the layers."""
            hidden = self.decoder.hidden(weights | body, embedded, recompute).flatten(0, 1)[picks]
            head = weights[self.head].astype(self.dtype)
            summed, grad, head_grad = loss.chunked_loss(
                mx.stop_gradient(hidden), head, grads.get(self.head), targets, scales, chunk
            )
            return (hidden * mx.stop_gradient(grad)).sum(), summed, head_grad

        body = {name: weights[name] for name in grads if name not in ends}
        embedded = weights[TABLE][inputs].astype(mx.float32)
        (_, summed, head_grad), (body_grads, embedded_grad) = mx.value_and_grad(surrogate, (0, 1))(body, embedded)
        grads = grads | {name: grads[name] + grad for name, grad in body_grads.items()}
        if head_grad is not None:
            grads[self.head] = head_grad
        if TABLE in grads:
            grads[TABLE] = grads[TABLE].at[inputs].add(embedded_grad)
        return total + summed, grads

    def _update(
        self, spec: Any, weight: mx.array, grad: mx.array, state: Module, *rates: mx.array
    ) -> tuple[mx.array, Module]:
        assert self.optimizer
        return self.optimizer.update(self.ops, spec, weight, grad, state, Rates(*rates))

    def _forget(self) -> None:
        self.loss = mx.zeros(())
        self.grads = {name: mx.zeros(spec.dims) for name, spec in self.trained.items()}

    def _rows(self, batch: Batch) -> mx.array:
        return mx.array(batch.inputs.reshape(len(batch.lengths), -1))

    def _compiled(self, function: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
        if self.tactics.compile and mx.default_device() == mx.cpu and not shutil.which("g++"):
            log.warning("Running without compiling, which is slower: MLX needs g++ to compile for a CPU.")
            self.tactics = replace(self.tactics, compile=False)
        bound = partial(function, *constants)
        if not self.tactics.compile:
            return bound
        if (function, constants) not in self.functions:
            self.functions[function, constants] = mx.compile(bound)
        return self.functions[function, constants]


def to_numpy(array: mx.array) -> Array:
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(BFLOAT16)
    return np.asarray(array)
