"""The passes of an offloaded model: all the micro-batches go through a layer while it is on the device.

Each layer of each micro-batch has a graph of its own, so the backward pass can go by layers too. The final norm counts
as one more layer.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from homespun.backends.engine import ExecutionConfig
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.decoder import Decoder
from homespun.backends.torch.decoder_pass import DecoderPass
from homespun.backends.torch.kernels.allocator import keep_heap_compact
from homespun.backends.torch.layers import Layer
from homespun.backends.torch.loss import batch_loss, chunked_scores, chunked_top, weighed_targets
from homespun.backends.torch.model import LayerCallback
from homespun.backends.torch.offload.layer_graph import LayerGraph, SavedTensors
from homespun.backends.torch.offload.stash import Stash, Stashes, TensorQueue
from homespun.backends.torch.offload.streamed_head import OnlineSoftmax, OnlineTop, read_head
from homespun.data.batching import Batch, LossTargets
from homespun.hardware.memory import release_heap
from homespun.offload.config import HEAD_POSITIONS
from homespun.offload.grouping import groups_within

LONG_ROW = 2048  # tokens. The gaps that a shorter one leaves are not worth faulting in fresh pages for every layer


class _TrainedInputs(NamedTuple):
    """Where the backward pass goes on beyond the layers."""

    graph: LayerGraph
    add_gradients: Callable[[], None]


class ByLayer:
    """One pass of these micro-batches. Its methods are those of the Engine protocol."""

    def __init__(
        self,
        decoder: Decoder,
        resident: Sequence[Layer],
        stashes: Stashes | None,
        execution: ExecutionConfig,
        batches: Sequence[Batch],
        check: Callable[[], None],
    ) -> None:
        """`resident` has the tensors of each layer that the engine holds."""
        if decoder.device.type == "cpu":
            keep_heap_compact()
        self.decoder = decoder
        self.resident = resident
        self.stash: Stash | None = stashes.saved if stashes else None
        self.execution = execution
        self.batches = batches
        self.check = check
        # A long row's tensors leave gaps in glibc's heap that would grow from layer to layer, to as much as they hold.
        is_long = max(len(batch.inputs) for batch in batches) > LONG_ROW
        self.trims_heap = is_long and stashes is not None and decoder.device.type == "cpu"
        self.targets = [batch.loss_targets() for batch in batches]
        self.head_stream = decoder.stream if decoder.stream and decoder.stream.slabs else None
        self.final_norm = len(resident)  # its index as a layer
        # Each micro-batch's residual stream, and later its gradient. They take turns, in the order of `batches`.
        self.queue = TensorQueue(stashes.waiting if stashes and len(batches) > 1 else None)
        self.passes: list[DecoderPass] = []
        self.trained_inputs: list[_TrainedInputs] = []
        self.graphs: dict[int, deque[LayerGraph]] = {}  # by layer

    def forward_backward(self, scale: float, on_layer_done: LayerCallback | None = None) -> list[Tensor]:
        """Returns each micro-batch's loss."""
        trained = range(self.decoder.model_spec.first_trained, self.final_norm + 1)
        groups = self._head_groups()
        self._forward(trained, head_reads=len(groups) + sum(bool(self._unweighed(group)) for group in groups))
        losses = [loss for group in groups for loss in self._losses(group, scale)]
        for index in reversed(trained):
            self._backward(index)
            if on_layer_done and index < self.final_norm:
                on_layer_done(index)
        for graph, add_gradients in self.trained_inputs:
            graph.receive(self.queue.pop())
            graph.backward()
            add_gradients()
        return losses

    @torch.no_grad()
    def score(self) -> list[Tensor]:
        """For each micro-batch, what `chunked_scores` gives."""
        groups = self._head_groups()
        self._forward(trained=range(0), head_reads=len(groups))
        return [scores for group in groups for scores in self._scores(group)]

    @torch.no_grad()
    def top(self, k: int) -> tuple[Tensor, Tensor]:
        """What `chunked_top` gives for the only micro-batch."""
        self._forward(trained=range(0), head_reads=1)
        if not self.head_stream:
            return chunked_top(self.queue.pop(), self.decoder.head(), k, self.execution.loss_chunk)
        top = OnlineTop(self.queue.pop(), k, self.decoder.config.logit_soft_cap, self.execution.loss_chunk)
        read_head(self.head_stream, [top], self.check)
        return top.top()

    # The layers

    def _forward(self, trained: range, head_reads: int) -> None:
        layers = range(self.final_norm + 1)
        if stream := self.decoder.stream:
            stream.expect(layers, head_reads, backward=reversed(trained))
        for batch, targets in zip(self.batches, self.targets, strict=True):
            self.queue.push(self._embed(batch, targets))
        for index in layers:
            layer = self._fetch(index)
            run = self._run_with_graph if index in trained else self._run
            for decoder_pass in self.passes:
                self.queue.push(run(decoder_pass, index, self.queue.pop(), layer))
                self._after_layer()
        if self.stash:
            self.stash.flush()

    def _embed(self, batch: Batch, targets: LossTargets) -> Tensor:
        positions = to_device(targets.positions, self.decoder.device)
        x, decoder_pass, add_gradients = self.decoder.start(batch, positions, self.execution)
        self.passes.append(decoder_pass)
        if add_gradients:
            graph = LayerGraph()
            x = graph.leave(x, decoder_pass.own_inputs)
            decoder_pass.own_inputs = graph.side_outputs
            self.trained_inputs.append(_TrainedInputs(graph, add_gradients))
        return x

    def _fetch(self, index: int) -> Layer:
        if index == self.final_norm:
            return {"final_norm": self.decoder.modules[self.decoder.config.final_norm]}
        return self.decoder.whole_layer(index, self.resident[index])

    def _run(self, decoder_pass: DecoderPass, index: int, x: Tensor, layer: Layer) -> Tensor:
        if index == self.final_norm:
            return self.decoder.final_norm(decoder_pass.select_wanted(x))
        return decoder_pass.run_layer(index, x, layer)

    def _run_with_graph(self, decoder_pass: DecoderPass, index: int, x: Tensor, layer: Layer) -> Tensor:
        graph = LayerGraph()
        self.graphs.setdefault(index, deque()).append(graph)
        is_needed_next = len(self.batches) == 1 and index >= self.final_norm - 1
        if self.stash is None or is_needed_next:
            x = self._run(decoder_pass, index, graph.enter(x), layer)
        else:
            graph.saved = SavedTensors(self.stash, self.decoder.device)
            with graph.saved.recording():
                x = self._run(decoder_pass, index, graph.enter(x), layer)
            weights = [tensor for module in layer.values() for tensor in module.values()]
            graph.saved.offload(staying=[*weights, *decoder_pass.shared_tensors()])
        x = graph.leave(x, decoder_pass.lent_kv.get(index, ()))
        decoder_pass.lent_kv[index] = graph.side_outputs
        return x

    def _backward(self, index: int) -> None:
        self._fetch(index)  # the graphs have views of the place where it arrives
        graphs = self.graphs.pop(index)
        while graphs:
            graph = graphs.popleft()
            graph.receive(self.queue.pop())
            following = graphs or self.graphs.get(index - 1)
            if following and following[0].saved:
                following[0].saved.prefetch()
            graph.backward()
            if self.trained_inputs or index - 1 in self.graphs:
                self.queue.push(graph.input_grad.pop())
            self._after_layer()

    def _after_layer(self) -> None:
        if self.trims_heap:
            release_heap()
        self.check()

    # The head

    def _head_groups(self) -> list[list[int]]:
        """The indices of the micro-batches that share one reading of a streamed head."""
        indices = range(len(self.batches))
        if not self.head_stream:
            return [[index] for index in indices]
        return list(groups_within(indices, lambda index: len(self.targets[index].positions), HEAD_POSITIONS))

    def _unweighed(self, group: list[int]) -> list[int]:
        """Those for which a streamed head is read twice, because the gradient of soft targets needs their weights."""
        return [index for index in group if self.batches[index].weigh and self.batches[index].soft_targets]

    def _losses(self, group: list[int], scale: float) -> list[Tensor]:
        """The gradients by the hidden states take the places of those in the queue."""
        if not self.head_stream:
            [index] = group
            loss, grad = batch_loss(self.queue.pop(), self.decoder.head(), self.batches[index], scale, self.execution)
            self.queue.push(grad)
            return [loss]
        hidden = {index: self.queue.pop() for index in group}
        if unweighed := self._unweighed(group):
            scored = self._read_head({index: hidden[index] for index in unweighed}, training=False)
            for index in unweighed:
                self.targets[index] = weighed_targets(self.batches[index], scored.pop(index).losses())
        softmaxes = self._read_head(hidden, training=True)
        del hidden
        return [self._streamed_loss(index, softmaxes.pop(index), scale) for index in group]

    def _streamed_loss(self, index: int, softmax: OnlineSoftmax, scale: float) -> Tensor:
        batch, targets = self.batches[index], self.targets[index]
        if batch.weigh and not batch.soft_targets:
            targets = weighed_targets(batch, softmax.losses())
        loss, grad = softmax.loss_and_grad(targets, scale)
        self.queue.push(grad)
        return loss

    def _scores(self, group: list[int]) -> list[Tensor]:
        if not self.head_stream:
            [index] = group
            chunk = self.execution.loss_chunk
            return [chunked_scores(self.queue.pop(), self.decoder.head(), self.targets[index], chunk)]
        softmaxes = self._read_head({index: self.queue.pop() for index in group}, training=False)
        return [softmax.scores() for softmax in softmaxes.values()]

    def _read_head(self, hidden: dict[int, Tensor], training: bool) -> dict[int, OnlineSoftmax]:
        """Both are by micro-batch."""
        assert self.head_stream
        soft_cap = self.decoder.config.logit_soft_cap
        softmaxes = {
            index: OnlineSoftmax(states, self.targets[index], soft_cap, self.execution.loss_chunk, training)
            for index, states in hidden.items()
        }
        read_head(self.head_stream, list(softmaxes.values()), self.check)
        return softmaxes
