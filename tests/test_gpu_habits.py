"""What makes a step slow on a GPU, counted here: graph breaks, recompilations, reads by the host, and allocations."""

from collections import Counter

import numpy as np
import pytest
import torch
from support import engine_for, reference_model
from torch.utils._python_dispatch import TorchDispatchMode

from homespun.backends.torch import kernels, layers
from homespun.backends.torch.kernels import onednn
from homespun.data.batching import IGNORE_INDEX, Batch, Example
from homespun.data.packing import split_micro_batches
from homespun.optim.rules import Optimizer, Rates

ATEN = torch.ops.aten
# Each of these makes the host wait for the device.
READS = (ATEN._local_scalar_dense, ATEN.nonzero, ATEN.masked_select, ATEN.is_nonzero, ATEN.equal, ATEN._unique2)


def random_chats(seed, count=6):
    """Examples of 8 to 118 tokens, whose first four are not trained on."""
    rng = np.random.default_rng(seed)
    examples = []
    for length in rng.integers(9, 120, count):
        row = rng.integers(0, 300, length, dtype=np.int32)
        targets = row[1:].copy()
        targets[:4] = IGNORE_INDEX
        examples.append(Example(row[:-1], targets))
    return examples


def train_step(engine, batches, count):
    for batch in batches:
        engine.forward_backward(batch, 1e-3)
    engine.loss_and_grad_norm()
    engine.optimizer_step(Rates(1e-3 * count, 0.5, count))
    engine.zero_grad()


@pytest.fixture(autouse=True)
def without_cpu_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "library", lambda source=None: None)
    monkeypatch.setattr(onednn, "PREFER_ONEDNN", False)


def test_a_few_whole_graphs_serve_every_layer_and_batch(monkeypatch):
    graphs = []

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return graph

    def compiled(function):
        return torch.compile(function, backend=counting_backend, fullgraph=True)  # a graph break is an error

    torch._dynamo.reset()
    monkeypatch.setattr(layers, "compiled", compiled)
    monkeypatch.setattr(kernels, "compiled", compiled)
    monkeypatch.setattr("homespun.backends.torch.engine.can_compile", lambda device: True)
    optimizer = Optimizer("muon", 0.1, 0.9, 0.95)
    engine = engine_for(reference_model(num_hidden_layers=3), "cpu", optimizer, compile=True, recompute=1)
    for seed in range(8):
        train_step(engine, split_micro_batches(random_chats(seed), 2, 128, pack=True), seed + 1)
    assert len(graphs) == 3  # the two halves of a layer, and the cross entropy

    # On a GPU the update is compiled too, and a new rate or step count must not compile it again.
    update = compiled(optimizer.update)
    name = "model.layers.0.mlp.up_proj.weight"
    weight = engine.weights.tensors[name].detach()
    updater = engine.updater
    for count in (1.0, 2.0, 3.0):
        rates = Rates(*torch.tensor([count / 100, 0.5, count]))
        update(updater.ops, engine.model_spec.tensors[name], weight, updater.grads[name], updater.state[name], rates)
    assert len(graphs) == 4


class OperatorLog(TorchDispatchMode):
    """Counts the operators that run, and lists the size of each new tensor."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.allocations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func.overloadpacket] += 1
        is_view = any(returned.alias_info for returned in func._schema.returns)
        if isinstance(result, torch.Tensor) and not is_view:
            self.allocations.append(result.numel())
        return result


@pytest.mark.parametrize(("optimizer", "max_allocations"), [("adamw", 550), ("muon", 720)])
def test_a_step_reads_the_device_once_and_allocates_alike_each_time(optimizer, max_allocations, monkeypatch):
    model = reference_model(vocab_size=4000, tie_word_embeddings=True)
    engine = engine_for(model, "cpu", Optimizer(optimizer, 0.1, 0.9, 0.95), loss_chunk=16)
    row = np.arange(65, dtype=np.int32)
    batch = Batch.of([Example(row[:-1], row[1:])] * 2)
    copies_to_host = []

    def counted(method):
        def call(tensor):
            copies_to_host.append(method)
            return method(tensor)

        return call

    for name in ("tolist", "numpy", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    logs = [OperatorLog(), OperatorLog()]
    for count, log in enumerate(logs, 1):
        with log:
            train_step(engine, [batch, batch], count)

    assert len(copies_to_host) == 2
    assert not any(log.calls[read] for log in logs for read in READS)
    assert logs[0].allocations == logs[1].allocations
    # Nothing as large as the embedding is made, nor the logits of more than a chunk.
    assert max(logs[0].allocations) == 16 * 4000
    assert len(logs[0].allocations) <= max_allocations


@pytest.mark.mlx
def test_mlx_keeps_a_graph_for_few_shapes(monkeypatch):
    import mlx.core as mx

    import homespun.backends.mlx.fused  # noqa: F401  (it compiles as it is imported, and that is not counted)

    real_compile = mx.compile
    traces = []

    def counting_compile(function):
        def traced(*args):
            traces.append(function)  # MLX runs the Python function only to build a graph for new shapes
            return function(*args)

        return real_compile(traced)

    monkeypatch.setattr(mx, "compile", counting_compile)
    # The graphs are built but never run, which on a CPU would have g++ compile their kernels.
    monkeypatch.setattr(mx, "eval", lambda *arrays: None)
    monkeypatch.setattr(mx, "async_eval", lambda *arrays: None)
    monkeypatch.setattr("shutil.which", lambda program: program)
    model = reference_model(num_hidden_layers=1)
    engine = engine_for(model, "mlx:cpu", Optimizer("adamw", 0.1, 0.9, 0.95), compile=True)
    micro_batches = 0
    layouts = set()
    for seed in range(200):
        for batch in split_micro_batches(random_chats(seed, 8), 8, 128, pack=False):
            engine.forward_backward(batch, 1e-3)
            engine.zero_grad()
            micro_batches += 1
            layouts.add(batch.lengths)
    assert micro_batches > 800
    # There is a graph for each count of rows, length bucket and padded count of trained positions.
    assert len(layouts) <= 16
    assert len(layouts) <= len(traces) <= 32  # measured: 29

    # Packed micro-batches all differ, so none leaves a graph behind.
    traces.clear()
    for seed in range(5):
        [batch] = split_micro_batches(random_chats(seed, 8), 8, 128, pack=True)
        engine.forward_backward(batch, 1e-3)
    assert not traces
