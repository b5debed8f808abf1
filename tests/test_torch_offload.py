"""An offloaded PyTorch engine against one that holds everything."""

import contextlib
import errno
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from delayed_streams import DelayedStreams
from family_support import MODELS, tensors_of, tiny_model
from test_torch_families import ADAMW, SEQ_LEN, VARIED, adapted, assert_close, chats, spec_of
from test_vision_families import examples_of
from vision_support import write_vision_model

from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch import compiling, linear
from homespun.backends.torch.kernels import allocator
from homespun.backends.torch.offload import by_layer, copies, slots, weight_stream
from homespun.data.batching import Batch
from homespun.data.packing import split_micro_batches
from homespun.hardware import memory
from homespun.hardware.devices import find_device
from homespun.loading.sources import open_model
from homespun.loading.towers import with_tower
from homespun.model.lora import LoraConfig
from homespun.model.spec import layer_of
from homespun.offload import activation_file, weight_reader
from homespun.offload import config as offload_config
from homespun.offload.config import NO_OFFLOAD, Offload
from homespun.planning.memory import requires_blockwise
from homespun.storage.direct_io import DiskError, Extent
from homespun.storage.safetensors_io import BFLOAT16

BATCHES = split_micro_batches(chats((70, 65, 64, 21, 9)), 1, 96, pack=True)
ROUNDING = 2e-5


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(offload_config, "SLAB_WEIGHTS", 64 * 77)
    monkeypatch.setattr(weight_reader, "STAGING_BYTES", 2**13)
    monkeypatch.setattr(copies, "SMALLEST_PIECE", 2**12)


class Files:
    """What an engine needs of BaseFiles."""

    def __init__(self, tensors):
        self.tensors = tensors

    def extents(self, names):
        extents = {}
        with tempfile.NamedTemporaryFile(dir=Path.cwd(), delete=False) as file:
            for name in names:
                array = self.tensors[name]
                extents[name] = Extent(Path(file.name), file.tell(), array.dtype, array.shape)
                file.write(array.tobytes())
        return extents


def everything(spec, tier="disk"):
    if spec.lora is None:
        return Offload(activations=tier)
    return Offload(layers=spec.config.num_layers, tables=True, weights_in=tier, activations=tier)


def engine_for(spec, tensors, offload=NO_OFFLOAD, device="cpu", optimizer=ADAMW, **execution):
    device = find_device(device)
    if requires_blockwise(spec.config, device, SEQ_LEN):
        execution["attention"] = "blockwise"
    execution = ExecutionConfig(offload=offload, loss_chunk=24, **execution)
    engine = open_engine(device, spec, execution, optimizer, base_files=Files(tensors))
    engine.load_tensors((name, tensors[name]) for name in spec.tensors)
    return engine


def step(engine, batches=BATCHES, check=lambda: None):
    engine.zero_grad()
    if engine.execution.offload:
        engine.forward_backward_by_layer(batches, 0.5, check)
    else:
        for batch in batches:
            engine.forward_backward(batch, 0.5)
    gradients = {name: engine.get_tensor(f"{name}:grad").copy() for name in engine.model_spec.trained}
    return gradients | {"loss": np.array(engine.loss_and_grad_norm()[0])}


def assert_same_step(spec, tensors, offload, batches=BATCHES, tolerance=ROUNDING, **execution):
    expected = step(engine_for(spec, tensors, **execution), batches)
    assert_close(step(engine_for(spec, tensors, offload, **execution), batches), expected, tolerance)


def cases(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", cases(MODELS, VARIED))
def test_every_family_trains_scores_and_generates_the_same(name):
    spec, tensors, _ = adapted(name, quantized=name.startswith("gemma"), dropout=0.2)
    resident = engine_for(spec, tensors, recompute=1)
    streamed = engine_for(spec, tensors, everything(spec), recompute=1)
    assert not streamed.weights.tensors.keys() & set(everything(spec).streamed_names(spec))

    generations = [engine.start_generation() for engine in (streamed, resident)]
    for tokens in ([5, 6, 7, 8], [9], [10]):
        np.testing.assert_allclose(*(generation.extend(tokens) for generation in generations), atol=1e-5)
    assert_close(step(streamed), step(resident), ROUNDING)
    for batch, (losses, hits) in zip(BATCHES, streamed.score_by_layer(BATCHES, lambda: None), strict=True):
        np.testing.assert_allclose(losses, resident.score(batch)[0], atol=1e-5)
        np.testing.assert_array_equal(hits, resident.score(batch)[1])


@pytest.mark.parametrize("name", ["gemma4-small", "qwen3-moe"])
@pytest.mark.parametrize("recompute", [0, 5])
def test_a_full_fine_tune_offloads_its_activations(name, recompute):
    spec = spec_of(name)
    batches = [replace(batch, router_grads=np.linspace(0, 1, 6, dtype=np.float32)) for batch in BATCHES]
    assert_same_step(spec, tensors_of(tiny_model(name)), everything(spec), batches, recompute=recompute)


@pytest.mark.parametrize(
    "offload",
    [Offload(layers=2), Offload(tables=True), Offload(layers=3, tables=True, weights_in="ram", activations="ram")],
)
def test_any_part_can_be_offloaded_while_only_the_last_layers_are_trained(offload):
    spec, tensors, _ = adapted("gemma4-small")
    modules = tuple(module for module in spec.lora.modules if layer_of(module) >= 1)
    spec = replace(spec, lora=replace(spec.lora, modules=modules))
    assert_same_step(spec, tensors, offload, [*BATCHES[:2], Batch.empty()], mlp_tile=32)


@pytest.mark.parametrize(("stored", "precision"), [(BFLOAT16, "float32"), (np.float32, "bfloat16"), (BFLOAT16,) * 2])
def test_layers_are_cast_as_when_they_are_held(stored, precision, monkeypatch):
    monkeypatch.setattr(linear, "FUSING_DEVICES", ())  # a CPU joins only the matrices that it holds
    spec, tensors, _ = adapted("lfm3")
    tensors |= {name: tensors[name].astype(stored) for name in spec.plain}
    precision = np.dtype(precision).name
    expected = step(engine_for(spec, tensors, precision=precision))
    np.testing.assert_equal(step(engine_for(spec, tensors, Offload(layers=3), precision=precision)), expected)
    assert_close(step(engine_for(spec, tensors, everything(spec), precision=precision)), expected, 0.05)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_cpu_holds_no_copy_of_what_it_has_read(quantized, monkeypatch):
    spec, tensors, _ = adapted("smollm3", quantized=quantized)
    opened = []
    monkeypatch.setattr(weight_stream, "open_slots", lambda *args: opened.append(slots.open_slots(*args)) or opened[0])
    step(engine_for(spec, tensors, everything(spec)))
    [both_slots] = opened
    for number, group in enumerate(both_slots.tensors):
        read = {name: array.ctypes.data for name, array in both_slots.reader.views(number).items()}
        assert {name: tensor.data_ptr() for name, tensor in group.items()} == read


def test_a_nearly_certain_target_keeps_its_small_gradient():
    spec, tensors, _ = adapted("qwen3.5")  # whose head is its embedding, so that it repeats its input
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] * 4
    batches = [replace(batch, targets=batch.inputs) for batch in BATCHES[:1]]
    assert engine_for(spec, tensors, Offload(tables=True)).score(batches[0])[1].mean() > 0.5
    assert_same_step(spec, tensors, Offload(tables=True), batches, tolerance=1e-3)


@pytest.mark.parametrize("kind", cases(["qwen3_vl", "gemma4"], quick=["qwen3_vl"]))
def test_images_and_a_tower_that_learns(kind):
    write_vision_model(kind)
    model = with_tower(open_model("base"))
    batches = [Batch.of([example]) for example in examples_of(model)[:2]]
    lora = LoraConfig(rank=2, alpha=3, dropout=0, modules=tuple(model.model_spec.linears))
    spec = replace(model.model_spec, lora=lora)
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.1, each.dims).astype(np.float32) for name, each in spec.trained.items()}
    tensors |= dict(model.tensors())
    expected = step(engine_for(spec, tensors), batches)
    for name, grad in step(engine_for(spec, tensors, everything(spec)), batches).items():
        np.testing.assert_allclose(grad, expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("head_positions", "head_reads"), [(8192, 1), (64, 3)])
def test_a_step_reads_each_layer_at_most_twice(head_positions, head_reads, monkeypatch):
    monkeypatch.setattr(by_layer, "HEAD_POSITIONS", head_positions)
    spec, tensors, _ = adapted("gemma4-small")
    engine = engine_for(spec, tensors, everything(spec))
    expected = step(engine_for(spec, tensors))
    read = weight_reader.WeightReader._read
    groups = []
    monkeypatch.setattr(weight_reader.WeightReader, "_read", lambda *args: groups.append(args[1]) or read(*args))
    assert_close(step(engine), expected, ROUNDING)
    assert groups == [0, 1, 2, 3, 4, *head_reads * [5, 6, 7, 8], 4, 3, 2, 1, 0]
    assert engine.offload_wait() > 0
    assert engine.offload_wait() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("fused", [False, True])
def test_offloading_changes_between_steps(fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(linear, "FUSING_DEVICES", ())
    spec, tensors, _ = adapted("qwen3.5-moe", quantized=True)
    engine = engine_for(spec, tensors)
    expected = step(engine)
    held = {name: engine.get_tensor(name).copy() for name in spec.tensors}
    joined = [set(layer) for layer in engine.weights.joined]
    threads = threading.active_count()
    for offload in (Offload(layers=1), everything(spec), Offload(layers=2, weights_in="ram"), NO_OFFLOAD):
        engine.execution = replace(engine.execution, offload=offload)
        engine.apply_offload()
        assert engine.weights.tensors.keys() == spec.tensors.keys() - offload.streamed_names(spec)
        assert_close(step(engine), expected, ROUNDING)
        np.testing.assert_equal({name: engine.get_tensor(name) for name in spec.tensors}, held)
        engine.close_files()
        assert threading.active_count() <= threads
    assert [set(layer) for layer in engine.weights.joined] == joined


@pytest.mark.skipif(not memory.has_glibc(), reason="the allocator is for glibc")
def test_tensors_from_before_and_after_the_allocator_changes_work_alike():
    earlier = torch.arange(10**5)
    allocator.keep_heap_compact()
    earlier.resize_(2 * 10**5)
    assert torch.equal(earlier[: 10**5], torch.arange(10**5))
    assert all(torch.empty(size, dtype=torch.uint8).data_ptr() % 64 == 0 for size in (0, 1, 77, 10**6, 10**8))
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.slow
@pytest.mark.skipif(not memory.has_glibc(), reason="the allocator is for glibc")
@pytest.mark.parametrize("compiler", ["g++", "no-such-compiler"])
def test_the_process_does_not_grow_with_the_layers_whose_activations_are_on_disk(compiler):
    script = """
import numpy as np
from homespun.backends.engine import ExecutionConfig, Offload, Optimizer, open_engine
from homespun.data.batching import Batch, Example
from homespun.hardware import devices, memory
from homespun.model.config import read_model_config
from homespun.model.spec import ModelSpec

sizes = dict(num_hidden_layers=24, hidden_size=128, intermediate_size=512, num_attention_heads=2, vocab_size=64)
spec = ModelSpec(read_model_config({"model_type": "llama", **sizes}))
execution = ExecutionConfig(offload=Offload(activations="disk"))
engine = open_engine(devices.find_device("cpu"), spec, execution, Optimizer("adamw", 0, 0.9, 0.9))
engine.load_tensors((name, spec.initial(name, 0)) for name in spec.tensors)
batch = Batch.of(16 * [Example(np.zeros(64, np.int32), np.zeros(64, np.int32))])
readings = []
engine.forward_backward_by_layer([batch], 1, lambda: readings.append(memory.footprint()))
print(readings[22] - readings[4])
"""
    environment = os.environ | {"CXX": compiler}
    growth = int(subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True).stdout)
    assert growth < 20e6  # each of these 18 layers saves 10 MB


def fail_at(count, error):
    calls = iter(range(1, 10**6))

    def fail():
        if next(calls) == count:
            raise error

    return fail


@pytest.mark.parametrize("count", [2, 11])
@pytest.mark.parametrize(
    ("module", "function"),
    [(activation_file, "write_blocks"), (activation_file, "read_blocks"), (weight_reader, "read_blocks")],
)
def test_a_step_that_the_disk_failed_can_be_repeated(module, function, count, monkeypatch):
    spec, tensors, _ = adapted("phi3")
    engine = engine_for(spec, tensors, everything(spec))
    expected = step(engine)
    fail, works = fail_at(count, OSError(errno.ENOSPC, "No space left on device")), getattr(module, function)
    monkeypatch.setattr(module, function, lambda *args: fail() or works(*args))
    with pytest.raises(DiskError, match="No space left"):
        step(engine)
    np.testing.assert_equal(step(engine), expected)


@pytest.mark.slow
def test_compiled_layers_are_offloaded(monkeypatch):
    without_inductor = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, options: without_inductor(function))
    compiling.compiled.cache_clear()
    torch._dynamo.reset()
    spec, tensors, _ = adapted("phi3")
    engine = engine_for(spec, tensors, everything(spec), compile=True, recompute=1)
    try:
        step(engine, BATCHES[:1])
        with torch._dynamo.config.patch(error_on_recompile=True):
            gradients = step(engine)
    finally:
        compiling.compiled.cache_clear()
        torch._dynamo.reset()
    assert_close(gradients, step(engine_for(spec, tensors)))


def steps_with_delayed_copies(ignored=None):
    """Weights from the disk and activations in RAM, through a step that is cut short and a whole one."""
    spec, tensors, _ = adapted("smollm3")
    with DelayedStreams(ignored).installed() as streams:
        engine = engine_for(spec, tensors, replace(everything(spec), activations="ram"))
        with pytest.raises(MemoryError):
            step(engine, BATCHES[:2], check=fail_at(13, MemoryError))
        gradients = step(engine, BATCHES[:2])
        engine.score(BATCHES[0])
        engine.start_generation().extend([1])
        engine.close_files()
    assert not streams.freed_early
    assert_close(gradients, step(engine_for(spec, tensors), BATCHES[:2]), ROUNDING)
    return streams.waits


def test_asynchronous_copies_need_each_of_their_waits():
    waits = steps_with_delayed_copies()
    paths = Path(copies.__file__).parent.glob("*.py")
    source = "".join(path.read_text() for path in paths if path.name != "optimizer.py")  # which has its own test
    assert len(waits) == sum(map(source.count, (".device_waits(", ".host_waits(", ".wait_stream(")))
    needless = []
    for wait in waits:
        with contextlib.suppress(AssertionError):
            steps_with_delayed_copies(ignored=wait)
            needless.append(wait)
    assert not needless


@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize("name", ["gemma4-small", "qwen3.5-moe"])
@pytest.mark.parametrize(
    "device", [pytest.param("cuda:0", marks=pytest.mark.cuda), pytest.param("mps", marks=pytest.mark.metal)]
)
def test_on_a_gpu(device, name, tier):
    spec, tensors, _ = adapted(name, quantized=tier == "ram")
    batches = split_micro_batches(chats((70, 65, 64)), 1, 96, pack=False)
    assert_same_step(spec, tensors, everything(spec, tier), batches, tolerance=1e-3, device=device, recompute=1)
    engines = [engine_for(spec, tensors, offload, device) for offload in (everything(spec, tier), NO_OFFLOAD)]
    np.testing.assert_allclose(*(engine.start_generation().extend([5, 6, 7]) for engine in engines), atol=1e-3)
