"""The passes of an offloaded decoder: all the micro-batches go through a layer before any goes on to the next.

The unit of work is one layer for one micro-batch. While the device computes it, threads read the next streamed layer,
write what the unit before left for later, and read what the unit after needs.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import mlx.core as mx

from homespun.backends.engine import ExecutionConfig
from homespun.backends.mlx.checkpointing import Tree, leaves, recording, replaying, vjp
from homespun.backends.mlx.decoder import LOOKED_UP, Decoder, DecoderPass
from homespun.backends.mlx.linear import Module, for_many_products, matmul
from homespun.backends.mlx.loss import HeadLoss, Scores, chunked_loss, chunked_scores, loss_before_weights
from homespun.backends.mlx.micro_batch import MicroBatch, Weigh
from homespun.backends.mlx.model import ModelOutput, Weights, add_by_name
from homespun.backends.mlx.slab_loss import OnlineSoftmax, SoftGradient
from homespun.backends.mlx.stash import Stash, Stashed
from homespun.backends.mlx.streaming import StreamedWeights
from homespun.backends.mlx.top_tokens import TopTokens
from homespun.model.spec import by_module
from homespun.model.tensors import decoder_layer_index
from homespun.offload.config import HEAD_POSITIONS
from homespun.offload.grouping import groups_within


class Keys(NamedTuple):
    """Where in the stash one layer's arrays are, for one micro-batch."""

    x: Hashable  # the residual stream before the layer
    shared: Hashable  # the keys and values that it borrows
    per_layer_input: Hashable
    kept: Hashable  # the outputs that its backward pass replays
    output: Hashable  # the residual stream after it
    own_kv: Hashable  # the keys and values that it lends

    @property
    def inputs(self) -> list[Hashable]:
        return [self.x, self.shared, self.per_layer_input]

    @property
    def backward_inputs(self) -> list[Hashable]:
        return [*self.inputs, self.kept, *map(_grad_of, (self.output, self.own_kv, self.shared))]


class SlabReader(Protocol):
    def add_slab(self, first_id: int, slab: Module) -> Tree: ...


class ByLayer:
    """One pass of some micro-batches. `weights` are those in memory, and `check` is called after each unit."""

    def __init__(
        self,
        decoder: Decoder,
        passes: Sequence[DecoderPass],
        weights: Weights,
        streamed: StreamedWeights,
        stash: Stash,
        execution: ExecutionConfig,
        submit: Callable[[Tree], None],
        check: Callable[[], None],
    ) -> None:
        self.decoder = decoder
        self.model_spec = decoder.model_spec
        self.passes = passes
        self.streamed = streamed
        self.stash = stash
        self.execution = execution
        self.submit = submit
        self.check = check
        self.end = len(decoder.layers)  # as a layer's index, it stands for the final norm and the head
        self.weights: dict[int | None, Weights] = {}  # by layer, and under None those outside the layers
        for name, array in weights.items():
            self.weights.setdefault(decoder_layer_index(name), {})[name] = array
        self.loss = mx.zeros(())
        self.graph_file: Path | None = None  # where the graphs are written while profiling
        self.running: Tree = []  # the results of the unit that the device may still be computing

    def forward(self, training: bool = False) -> None:
        """Leaves the last layer's outputs in the stash, and in training what the backward pass needs."""
        for batch in range(len(self.passes)):
            self._run(self._embed(batch))
        for index, batch, streamed, upcoming in self._units(range(self.end)):
            prefetched = upcoming.inputs if upcoming else []
            self._run(*self._layer_forward(index, batch, streamed, training), prefetched=prefetched)

    def accumulate(self, batches: Sequence[MicroBatch], weighs: Sequence[Weigh | None], grads: Weights) -> mx.array:
        """Adds the micro-batches' gradients to `grads`, where a missing sum counts as 0. Returns their loss."""
        self.forward(training=True)
        for batch, streamed_loss in self._streamed_losses(batches, weighs):
            next_x = self._keys(self.end, batch + 1).x
            self._run(*self._head_backward(batch, batches[batch], weighs[batch], streamed_loss, grads), [next_x])
            del streamed_loss

        for index, batch, streamed, upcoming in self._units(range(self.model_spec.first_trained, self.end)[::-1]):
            prefetched = upcoming.backward_inputs if upcoming else []
            self._run(*self._layer_backward(index, batch, streamed, grads), prefetched=prefetched)

        if self.model_spec.lora is None:
            for batch in range(len(batches)):
                self._run({}, self._embed_backward(batch, grads))
        self.wait()
        return self.loss

    def scores(self, batches: Sequence[MicroBatch]) -> list[Scores]:
        self.forward()
        scores = []
        if self.streamed.slabs:
            for group in _head_groups(batches):
                softmaxes = [self._empty_softmax(batch, batches[batch], training=False) for batch in group]
                self._read_head(softmaxes)
                scores += [softmax.scores() for softmax in softmaxes]
            return scores
        for batch, micro_batch in enumerate(batches):
            output = self.passes[batch].output(self.weights[None], self._pop_last(batch), micro_batch["positions"])
            scores.append(chunked_scores(output, micro_batch, self.execution.loss_chunk))
        return scores

    def top_tokens(self, positions: mx.array, k: int) -> TopTokens:
        """For a pass of one micro-batch."""
        self.forward()
        hidden = self.passes[0].hidden(self.weights[None], self._pop_last(0), positions)
        top = TopTokens(hidden, self.model_spec.config.logit_soft_cap, self.execution.loss_chunk, k)
        if self.streamed.slabs:
            self._read_head([top])
        else:
            top.add_slab(0, self.decoder.head_for_loss(self.weights[None]))
        return top

    def last_outputs(self) -> list[mx.array]:
        """After `forward`, the last layer's residual stream for each micro-batch."""
        return [self._pop_last(batch) for batch in range(len(self.passes))]

    def logits(self, x: mx.array) -> mx.array:
        """From some tokens of that, (tokens, width), to their logits before the soft cap."""
        hidden = self.decoder.final_norm(self.weights[None], x)
        pieces = []
        for _, slab in self.streamed.by_slab(self.wait):
            pieces.append(matmul(hidden, slab, is_frozen=True))
            self._run({}, pieces[-1])
        self.wait()
        return mx.concatenate(pieces or [matmul(hidden, self.decoder.head(self.weights[None]))], 1)

    def wait(self) -> None:
        running, self.running = self.running, []
        mx.eval(running)

    # The order of the work.

    def _units(self, indices: range) -> Iterator[tuple[int, int, Weights, Keys | None]]:
        """The layer, the micro-batch, the layer's streamed tensors, and the keys of the unit after this one."""
        count = len(self.passes)
        for index, streamed in self.streamed.by_layer(indices, self.wait):
            for batch in range(count):
                next_index = index if batch + 1 < count else index + indices.step
                upcoming = self._keys(next_index, (batch + 1) % count) if next_index in indices else None
                yield index, batch, streamed, upcoming

    def _run(self, stashed: Stashed, others: Tree = (), prefetched: Iterable[Hashable] = ()) -> None:
        """Evaluate a unit. Its graph was built while a GPU computed the unit before."""
        self.wait()
        self.check()
        self.stash.write()
        self.stash.prefetch(prefetched)
        self.running = [self.stash.put(stashed), others]
        if self.graph_file:
            with self.graph_file.open("a", encoding="utf-8") as file:
                mx.export_to_dot(file, *leaves(self.running))
        self.submit(self.running)

    def _keys(self, index: int, batch: int) -> Keys:
        attention = self.model_spec.config.layers[index].attention if index < self.end else None
        return Keys(
            x=("x", index, batch),
            shared=("kv", attention.kv_source if attention else None, batch),
            per_layer_input=("per-layer input", index, batch),
            kept=("kept", index, batch),
            output=("x", index + 1, batch),
            own_kv=("kv", index, batch),
        )

    # The units. Each builds a graph, and returns what is to be stashed and what else is to be evaluated.

    def _embed(self, batch: int) -> Stashed:
        decoder_pass = self.passes[batch]
        tables = filter(self.streamed.has, self.decoder.table_widths)
        looked_up = {f"{table}.{LOOKED_UP}": self.streamed.rows(table, decoder_pass.tokens) for table in tables}
        x, per_layer_inputs = decoder_pass.embed(self.weights[None] | looked_up)
        stashed = {self._keys(index, batch).per_layer_input: [array] for index, array in enumerate(per_layer_inputs)}
        return stashed | {self._keys(0, batch).x: [x]}

    def _embed_backward(self, batch: int, grads: Weights) -> Tree:
        decoder_pass = self.passes[batch]
        weights = self.weights[None]
        keys = [self._keys(0, batch).x, *(self._keys(index, batch).per_layer_input for index in range(self.end))]
        output_grads = [self.stash.pop(_grad_of(key)) for key in keys]
        inputs = self.decoder.differentiable_inputs(weights, decoder_pass.tokens)
        [input_grads] = vjp(lambda inputs: decoder_pass.embed(weights | inputs), [inputs], output_grads)
        grads.update(self.decoder.add_gradients(grads, input_grads, decoder_pass.tokens))
        return list(grads.values())

    def _layer_forward(self, index: int, batch: int, streamed: Weights, training: bool) -> tuple[Stashed, Tree]:
        keys = self._keys(index, batch)
        depth = index - self.model_spec.first_trained
        read = self.stash.get if training and depth >= 0 else self.stash.pop
        inputs = read(keys.x), self.stash.get(keys.shared), read(keys.per_layer_input)
        kept: list[mx.array] = []
        with recording(kept if training and depth >= self.execution.recompute else None):
            x, own_kv = self._layer(index, batch, streamed, *inputs)
        return {keys.output: [x], keys.own_kv: own_kv, keys.kept: kept}, self.passes[batch].cache_arrays(index)

    def _layer_backward(self, index: int, batch: int, streamed: Weights, grads: Weights) -> tuple[Stashed, Tree]:
        keys = self._keys(index, batch)
        kept = self.stash.pop(keys.kept)

        def layer(trained: Weights, *inputs: list[mx.array]) -> Tree:
            with replaying(kept):
                return self._layer(index, batch, streamed | trained, *inputs)

        inputs = self.stash.pop(keys.x), self.stash.get(keys.shared), self.stash.pop(keys.per_layer_input)
        output_grads = [self.stash.pop(_grad_of(key)) for key in (keys.output, keys.own_kv)]
        weight_grads, x_grad, shared_grad, per_layer_grad = vjp(layer, [self._trained(index), *inputs], output_grads)

        if so_far := self.stash.pop(_grad_of(keys.shared)):  # from the later layers that borrow the same
            shared_grad = list(map(mx.add, so_far, shared_grad))
        stashed = {_grad_of(keys.shared): shared_grad}
        if self.model_spec.lora is None:
            stashed[_grad_of(keys.per_layer_input)] = per_layer_grad
        if self.model_spec.lora is None or index > self.model_spec.first_trained:
            stashed[_grad_of(keys.x)] = x_grad
        return stashed, _add_in_place(grads, weight_grads)

    def _layer(
        self,
        index: int,
        batch: int,
        weights: Weights,
        x: list[mx.array],
        shared: list[mx.array],
        per_layer_input: list[mx.array],
    ) -> tuple[mx.array, list[mx.array]]:
        """On arrays as the stash holds them. `weights` are added to the layer's own in memory."""
        _, layers = by_module(self.weights[index] | weights, self.model_spec.config)
        return self.passes[batch].layer(index, layers[index], x[0], shared, *per_layer_input)

    # The head.

    def _pop_last(self, batch: int) -> mx.array:
        [x] = self.stash.pop(self._keys(self.end, batch).x)
        return x

    def _read_head(self, readers: Sequence[SlabReader], backward_follows: bool = False) -> None:
        for ids, stored in self.streamed.by_slab(self.wait, backward_follows):
            slab = for_many_products(stored, self.model_spec.config.width, self.decoder.dtype)
            for reader in readers:
                self._run({}, reader.add_slab(ids.start, slab))
            del slab  # or its dequantized copy would outlive the last slab

    def _empty_softmax(self, batch: int, micro_batch: MicroBatch, training: bool) -> OnlineSoftmax:
        read = self.stash.get if training else self.stash.pop
        [x] = read(self._keys(self.end, batch).x)
        hidden = self.passes[batch].hidden(self.weights[None], x, micro_batch["positions"])
        self._run({}, hidden)
        softcap = self.model_spec.config.logit_soft_cap
        return OnlineSoftmax(hidden, micro_batch, softcap, self.execution.loss_chunk, training)

    def _streamed_losses(
        self, batches: Sequence[MicroBatch], weighs: Sequence[Weigh | None]
    ) -> Iterator[tuple[int, HeadLoss | None]]:
        """Each micro-batch with its loss under a streamed head, or with None if the head is in memory."""
        if not self.streamed.slabs:
            yield from dict.fromkeys(range(len(batches))).items()
            return
        for group in _head_groups(batches):
            is_last = group[-1] == len(batches) - 1
            soft = [batch for batch in group if batches[batch]["soft_ids"] is not None]
            softmaxes = {batch: self._empty_softmax(batch, batches[batch], training=True) for batch in group}
            self._read_head(list(softmaxes.values()), backward_follows=is_last and not soft)
            for batch in group:
                if weigh := weighs[batch]:
                    weigh(softmaxes[batch].scores().cross_entropies)
            gradients = {batch: SoftGradient(softmaxes[batch], batches[batch]["grad_weights"]) for batch in soft}
            if gradients:
                self._read_head(list(gradients.values()), backward_follows=is_last)
            for batch in group:
                yield batch, self._streamed_loss(batches[batch], softmaxes.pop(batch), gradients.pop(batch, None))

    def _streamed_loss(self, batch: MicroBatch, softmax: OnlineSoftmax, soft: SoftGradient | None) -> HeadLoss:
        loss = (softmax.scores().cross_entropies * batch["loss_weights"]).sum()
        if soft:
            return HeadLoss(loss, soft.hidden_grad(), None)
        target_rows = self.streamed.rows(self.model_spec.head, batch["targets"])
        return HeadLoss(loss, softmax.hidden_grad(target_rows, batch["grad_weights"]), None)

    def _resident_loss(
        self, output: ModelOutput, batch: MicroBatch, weigh: Weigh | None, head_grad: mx.array | None
    ) -> HeadLoss:
        if weigh is None:
            return chunked_loss(output, batch, head_grad, self.execution.loss_chunk)
        result, evaluate_cross_entropies = loss_before_weights(output, batch, head_grad, self.execution.loss_chunk)
        weigh(evaluate_cross_entropies())
        return result

    def _head_backward(
        self, batch: int, micro_batch: MicroBatch, weigh: Weigh | None, streamed_loss: HeadLoss | None, grads: Weights
    ) -> tuple[Stashed, Tree]:
        """The loss, and its gradient as far back as the last layer's output."""
        x = self._pop_last(batch)
        decoder_pass = self.passes[batch]
        weights = self.weights[None]
        head_name = f"{self.model_spec.head}.weight"
        positions = micro_batch["positions"]
        loss, hidden_grad, head_grad = streamed_loss or self._resident_loss(
            decoder_pass.output(weights, x, positions), micro_batch, weigh, grads.get(head_name)
        )
        self.loss = self.loss + loss
        if head_grad is not None:
            grads[head_name] = head_grad

        def hidden(norm: Weights, x: mx.array) -> mx.array:
            return decoder_pass.hidden(weights | norm, x, positions)

        norm_name = f"{self.model_spec.config.final_norm}.weight"
        norm = {norm_name: weights[norm_name]} if norm_name in self.model_spec.trained else {}
        norm_grad, x_grad = vjp(hidden, [norm, x], hidden_grad)
        key = self._keys(self.end, batch).x
        return {_grad_of(key): [x_grad]}, [self.loss, grads.get(head_name, []), _add_in_place(grads, norm_grad)]

    def _trained(self, index: int) -> Weights:
        return {name: array for name, array in self.weights[index].items() if name in self.model_spec.trained}


def _head_groups(batches: Sequence[MicroBatch]) -> Iterator[list[int]]:
    """The micro-batches that share a read of the head."""
    return groups_within(range(len(batches)), lambda batch: len(batches[batch]["positions"]), HEAD_POSITIONS)


def _grad_of(key: Hashable) -> Hashable:
    return "grad", key


def _add_in_place(sums: Weights, terms: Weights) -> list[mx.array]:
    """Returns the sums that have changed."""
    sums.update(add_by_name({name: sums[name] for name in terms if name in sums}, terms))
    return [sums[name] for name in terms]
