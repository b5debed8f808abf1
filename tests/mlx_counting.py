"""The kernels that the MLX engine gives a GPU, counted in its graphs, which are built and never evaluated.

Every node counts as a kernel but the views, and a concatenation as one for each input, since Metal copies each by
itself. MLX on a CPU spells its fused operators out, so a single node stands in for each, forward and backward.
"""

import contextlib
import io
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

from homespun.backends.batch_generation import Feed
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.data.batching import Example
from homespun.data.packing import split_micro_batches
from homespun.hardware.devices import find_device, import_mlx
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig
from homespun.model.spec import EMBEDDING, ModelSpec
from homespun.optim.rules import Optimizer, Rates

mx = import_mlx()

SMOLLM2 = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
SEQUENCES = 16
CHATS = (412, 263, 190, 151, 118, 87, 60, 33)
VIEWS = {"Broadcast", "ExpandDims", "Squeeze", "Reshape", "Flatten", "Unflatten", "Transpose", "Slice", "Split", "View"}
MARKERS = {"Copy", "CustomTransforms", "Depends", "StopGradient"}
NODE = re.compile(r'(\d+) \[label ?="([^"]+)", shape=rectangle')
INPUT = re.compile(r'" -> (\d+)')


class StepCounts(NamedTuple):
    micro_batches: int
    passes: Counter  # kernels by name, as are the rest
    norm: Counter
    update: Counter
    token: Counter  # of decoding one
    batched_token: Counter  # of decoding one for each of SEQUENCES


def kernels(arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    inputs = Counter(INPUT.findall(graph.getvalue()))
    counts = Counter()
    for node, name in NODE.findall(graph.getvalue()):
        if name not in VIEWS | MARKERS:
            counts[name] += inputs[node] if name == "Concatenate" else 1
    return counts


def one_node(array, others):
    """An operation that keeps the shape, and that the compiler does not fuse."""
    return mx.cumsum(mx.depends(array, list(others)), -1)


def stand_in(arity, forward=lambda first, *others: one_node(first, others)):
    """For a fused operator whose first `arity` arguments are arrays."""

    def backward(inputs, grad, output):
        first, *others = inputs if isinstance(inputs, tuple) else [inputs]
        first_grad = one_node(first, [grad])
        return (first_grad, *(mx.depends(other, [first_grad]) for other in others))

    def operator(*arguments, **options):
        arrays = [array for array in arguments[:arity] if array is not None]  # a norm may have no weight
        function = mx.custom_function(forward)
        function.vjp(backward)
        return function(*arrays)

    return operator


def gated_delta_stand_in(q, k, v, decay, beta, initial_state):
    """The state is a view of the output, as one kernel gives both."""
    others = [q, k, decay, beta] + ([] if initial_state is None else [initial_state])
    output = stand_in(1 + len(others))(v, *others)
    return output, output[:, 0]


@contextlib.contextmanager
def unevaluated_gpu():
    """Yields a function that gives the kernels of what has been submitted since its last call."""
    from mlx.utils import tree_flatten

    submitted = []
    counted = Counter()

    def submit(*trees):
        submitted.extend(mx.depends(array, []) for _, array in tree_flatten(trees))

    def new_kernels():
        new = kernels(submitted) - counted
        counted.update(new)
        return new

    fast = {
        "rms_norm": stand_in(2),
        "rope": stand_in(1),
        "scaled_dot_product_attention": stand_in(3),
        "gated_delta_update": gated_delta_stand_in,
        "cross_entropy": stand_in(1, lambda logits: mx.argmax(logits, -1).view(mx.float32)),
    }
    with (
        mock.patch("homespun.backends.mlx.fused.on_gpu", lambda: True),
        mock.patch("shutil.which", lambda program: program),  # no kernel is built, so g++ is not needed
        mock.patch.multiple(mx, eval=submit, async_eval=submit),
        mock.patch.multiple(mx.fast, **fast),
    ):
        yield new_kernels


def smollm2(method, layers=30):
    model_spec = ModelSpec(read_model_config(SMOLLM2 | {"num_hidden_layers": layers}))
    if method == "full":
        return model_spec
    modules = tuple(model_spec.linears)
    quantized = dict.fromkeys((*modules, EMBEDDING), QuantConfig(4, 64)) if method == "qlora" else {}
    return replace(model_spec, lora=LoraConfig(8, 16, 0.0, modules), quantized=quantized)


def count_step(model_spec, optimizer="adamw", lengths=CHATS, compile=False, disabled=()):
    """One step in bfloat16, on examples of these lengths, and then decoding after prompts."""
    device = replace(find_device("mlx:cpu"), disabled=disabled)
    execution = ExecutionConfig("bfloat16", micro_batch=len(lengths), loss_chunk=2048, compile=compile)
    examples = [Example(np.zeros(length, np.int32), np.zeros(length, np.int32)) for length in lengths]
    with unevaluated_gpu() as new_kernels:
        engine = open_engine(device, model_spec, execution, Optimizer(optimizer, 0.1, 0.9, 0.95))
        engine.load_tensors(
            (name, mx.zeros(spec.dims, mx.uint32 if spec.role == "codes" else mx.bfloat16))
            for name, spec in model_spec.tensors.items()
        )
        mx.eval(engine.trained.state)
        new_kernels()

        batches = split_micro_batches(examples, len(lengths), max(lengths), engine.packs_sequences)
        for batch in batches:
            engine.forward_backward(batch, 1.0)
        passes = new_kernels()
        mx.eval(engine.trained.grad_norm())
        norm = new_kernels()
        engine.optimizer_step(Rates(1e-3, 1.0, 1))
        update = new_kernels()

        def decode(sequences):
            generation = engine.start_batch_generation(sequences, capacity=64)
            slots = range(sequences)
            generation.next_logits([Feed(slot, [1] * (3 + slot)) for slot in slots], slots)
            new_kernels()
            generation.next_logits([Feed(slot, [4]) for slot in slots], slots)
            return new_kernels()

        return StepCounts(len(batches), passes, norm, update, decode(1), decode(SEQUENCES))
