"""Master weights and optimizer state in RAM, against an engine that keeps them on its device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from counted_jobs import ADAMW, MUON, Job
from counting import Counter
from delayed_streams import DelayedStreams
from family_support import MODELS, SIZES
from support import assert_same_run, interrupt, train

from homespun.backends.engine import ExecutionConfig, open_engine, optimizer_state_names
from homespun.backends.torch import layers, linear
from homespun.backends.torch.offload import host_memory
from homespun.backends.torch.offload import optimizer as host_optimizer
from homespun.backends.workload import Workload
from homespun.data.batching import Batch, Example
from homespun.hardware.devices import find_device
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.spec import ModelSpec
from homespun.offload.config import NO_OFFLOAD, Offload
from homespun.optim import stacking
from homespun.optim.rules import Rates
from homespun.optim.shampoo import Shampoo
from homespun.training import engine_loader
from homespun.training.ema import ema_weights

IN_RAM = Offload(optimizer=True)
LLAMA = ModelSpec(read_model_config({"model_type": "llama", "tie_word_embeddings": False} | SIZES))
OPTIMIZERS = {
    "adamw": replace(ADAMW, embedding_lr_ratio=2.0),
    "muon": MUON,
    "shampoo": replace(ADAMW, name="shampoo", shampoo=Shampoo(block=32)),
    "lion with an average": replace(ADAMW, name="lion", average=0.9),
    "8-bit adamw": replace(ADAMW, eight_bit=True),
    "lean muon": replace(MUON, compensated=True, eight_bit=True),
}


@pytest.fixture(autouse=True)
def small_pieces(request, monkeypatch):
    """So that a tiny model has several stacks of a shape, and tensors that are cut into slabs."""
    if "counted" not in request.node.name:
        monkeypatch.setattr(host_optimizer, "FUSED_PIECE_WEIGHTS", 2**13)
        monkeypatch.setattr(stacking, "CPU_STACK_WEIGHTS", 2**13)
        monkeypatch.setattr(stacking, "GPU_STACK_BYTES", 2**19)


@pytest.fixture(autouse=True)
def separate_products(monkeypatch):
    """Only the resident engine would join its matrices, in the copy that narrows them, and so round differently."""
    monkeypatch.setattr(linear, "FUSING_DEVICES", ("cuda", "meta"))


def family(name):
    model_type, features = MODELS[name]
    return ModelSpec(read_model_config({"model_type": model_type} | SIZES | features))


def new_engine(offload, optimizer=ADAMW, model=LLAMA, device="cpu", precision="bfloat16", **execution):
    engine = open_engine(
        find_device(device), model, ExecutionConfig(precision, offload=offload, **execution), optimizer
    )
    rng = np.random.default_rng(0)
    engine.load_tensors(
        (name, rng.normal(0, 0.2, spec.dims).astype(np.float32)) for name, spec in model.tensors.items()
    )
    return engine


def batch(seed):
    row = np.random.default_rng(seed).integers(0, 300, 33, dtype=np.int32)
    return Batch.of([Example(row[:-1], row[1:])])


def take_steps(engine, counts=(1, 2)):
    """Each has two micro-batches, whose gradients must be summed in float32. Gives the losses and the norms."""
    results = []
    for count in counts:
        engine.forward_backward(batch(2 * count), 0.5)
        engine.forward_backward(batch(2 * count + 1), 0.5)
        results.append(engine.loss_and_grad_norm())
        engine.optimizer_step(Rates(lr=0.01, grad_scale=0.5, count=count))
        engine.zero_grad()
    return results


def checkpoint(engine):
    names = [*engine.model_spec.tensors, *optimizer_state_names(engine.model_spec, engine.updater.optimizer)]
    return {name: engine.get_tensor(name).copy() for name in names}


def assert_same_steps(engine, resident, counts=(1, 2)):
    assert take_steps(engine, counts) == take_steps(resident, counts)
    np.testing.assert_equal(checkpoint(engine), checkpoint(resident))


def switch(engine, offload):
    engine.execution = replace(engine.execution, offload=offload)
    engine.apply_offload()


@pytest.mark.parametrize("as_gpu", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_gives_the_same_bits(name, as_gpu):
    engines = [new_engine(offload, OPTIMIZERS[name]) for offload in (IN_RAM, NO_OFFLOAD)]
    for engine in engines:
        engine.updater.on_gpu = as_gpu
    assert_same_steps(*engines)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_every_precision_gives_the_same_bits(precision):
    assert_same_steps(*(new_engine(offload, precision=precision) for offload in (IN_RAM, NO_OFFLOAD)))


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small", "gemma4-moe", "lfm2", "phi3"])
def test_every_kind_of_layer_gives_the_same_bits(name):
    assert_same_steps(*(new_engine(offload, MUON, family(name), recompute=1) for offload in (IN_RAM, NO_OFFLOAD)))


def test_adapters_give_the_same_bits_through_a_gpus_products(monkeypatch):
    monkeypatch.setattr(linear, "fuses", lambda device: True)
    base = family("qwen3-moe")
    model = ModelSpec(base.config, LoraConfig(rank=8, alpha=24, dropout=0.0, modules=tuple(base.linears)))
    assert_same_steps(*(new_engine(offload, model=model) for offload in (IN_RAM, NO_OFFLOAD)))


@pytest.mark.slow
def test_the_compiler_takes_narrowed_weights(monkeypatch):
    monkeypatch.setattr(layers, "compiled", lambda part: torch.compile(part, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr("homespun.backends.torch.engine.can_compile", lambda device: True)
    compiled, plain = new_engine(IN_RAM, compile=True), new_engine(NO_OFFLOAD)
    np.testing.assert_allclose(take_steps(compiled), take_steps(plain), rtol=1e-2)


def test_the_device_keeps_matrices_narrow_and_embeddings_exact():
    engine = new_engine(IN_RAM)
    types = {spec.role: engine.weights.tensors[name].dtype for name, spec in LLAMA.tensors.items()}
    assert types == {
        "matrix": torch.bfloat16,
        "head": torch.bfloat16,
        "embedding": torch.float32,
        "norm": torch.float32,
    }
    assert engine.checksum(list(LLAMA.trained)) == new_engine(NO_OFFLOAD).checksum(list(LLAMA.trained))


@pytest.mark.parametrize(("first", "second"), [(IN_RAM, NO_OFFLOAD), (NO_OFFLOAD, IN_RAM)])
def test_a_checkpoint_resumes_with_offloading_switched(first, second):
    stopped = new_engine(first, MUON)
    take_steps(stopped, counts=(1,))
    resumed = open_engine(find_device("cpu"), LLAMA, replace(stopped.execution, offload=second), MUON)
    resumed.load_tensors(checkpoint(stopped).items())
    assert_same_steps(resumed, stopped, counts=(2,))


def test_offloading_is_switched_on_and_off_in_mid_run():
    engine, resident = new_engine(NO_OFFLOAD, MUON), new_engine(NO_OFFLOAD, MUON)
    for count, offload in enumerate([NO_OFFLOAD, IN_RAM, IN_RAM, NO_OFFLOAD, IN_RAM], start=1):
        switch(engine, offload)
        assert engine.weights.tensors["lm_head.weight"].dtype == (torch.bfloat16 if offload else torch.float32)
        assert_same_steps(engine, resident, counts=(count,))


def test_it_combines_with_offloaded_activations_and_tiles():
    engine, resident = (new_engine(NO_OFFLOAD, mlp_tile=16, recompute=1) for _ in range(2))
    switch(engine, Offload(activations="ram"))
    assert_same_steps(engine, resident, counts=(1,))
    switch(engine, Offload(activations="ram", optimizer=True))
    assert_same_steps(engine, resident, counts=(2, 3))


def test_running_out_of_memory_in_the_middle_of_the_switch_loses_no_bit(monkeypatch):
    engine, resident = new_engine(NO_OFFLOAD), new_engine(NO_OFFLOAD)
    assert_same_steps(engine, resident, counts=(1,))
    set_values = host_optimizer.set_values

    def until_the_head(weight, values, buffer):
        if weight is engine.weights.tensors["lm_head.weight"]:
            raise MemoryError
        set_values(weight, values, buffer)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(host_optimizer, "set_values", until_the_head)
        switch(engine, IN_RAM)
    np.testing.assert_equal(checkpoint(engine), checkpoint(resident))
    engine.apply_offload()
    assert engine.weights.tensors["lm_head.weight"].dtype == torch.bfloat16
    assert_same_steps(engine, resident, counts=(2,))


def update_with_delayed_copies(ignored=None):
    engine, resident = new_engine(NO_OFFLOAD, MUON), new_engine(NO_OFFLOAD, MUON)
    for each in (engine, resident):
        each.forward_backward(batch(0), 1.0)
    rates = Rates(lr=0.01, grad_scale=0.5, count=1)
    with DelayedStreams(ignored).installed() as streams:
        switch(engine, IN_RAM)
        engine.optimizer_step(rates)
    resident.optimizer_step(rates)
    assert not streams.freed_early
    np.testing.assert_equal(checkpoint(engine), checkpoint(resident))
    return streams.waits


def test_asynchronous_copies_need_each_of_their_waits():
    waits = update_with_delayed_copies()
    assert len(waits) == 4  # a copy for the computing, the computing for each stream, and the host at the end
    for wait in waits:
        with pytest.raises(AssertionError):
            update_with_delayed_copies(ignored=wait)


def test_validation_computes_with_the_average_and_then_gives_the_masters_back():
    optimizer = OPTIMIZERS["lion with an average"]
    engines = [new_engine(offload, optimizer) for offload in (IN_RAM, NO_OFFLOAD)]
    losses = []
    for engine in engines:
        take_steps(engine)
        with ema_weights(engine, Workload(LLAMA, optimizer, seq_len=32, batch_size=1)):
            losses.append(engine.score(batch(0))[0])
    np.testing.assert_equal(*losses)
    assert_same_steps(*engines, counts=(3,))


def test_a_float16_overflow_shows_in_the_norm_and_leaves_nothing_behind():
    engine = new_engine(IN_RAM, precision="float16")
    engine.forward_backward(batch(0), 2.0**30)
    assert not np.isfinite(engine.loss_and_grad_norm()[1])
    engine.zero_grad()
    assert_same_steps(engine, new_engine(NO_OFFLOAD, precision="float16"))


def test_a_run_that_stops_offloaded_and_resumes_resident_is_the_same_run(monkeypatch):
    """A CPU's planner never offloads the optimizer, so this run is made to."""
    settings = {"precision": "bfloat16", "average": 0.9}
    train("resident", **settings)
    engines = []

    def open_offloaded(*arguments):
        engines.append(open_engine(*arguments))
        switch(engines[-1], IN_RAM)
        engines[-1].execution = replace(engines[-1].execution, offload=NO_OFFLOAD)  # as the checkpoint must have it
        return engines[-1]

    with monkeypatch.context() as patch:
        patch.setattr(engine_loader, "open_engine", open_offloaded)
        interrupt(3, **settings)
    assert engines[0].updater.masters
    train(**settings)
    assert_same_run("run", "resident")


@pytest.mark.parametrize("name", ["adamw", "muon", "lean muon", "8-bit adamw"])
def test_the_counted_update_of_8b_is_as_planned(name):
    job = Job("8b", "full", optimizer=OPTIMIZERS[name], layers=2, config=(("vocab_size", 16384),))
    planned = job.workload.offloaded_optimizer[job.precision]
    peaks = {}
    for offload in (IN_RAM, NO_OFFLOAD):
        with Counter() as counter:
            device = replace(job.device, name="meta")
            engine = open_engine(device, job.model_spec, replace(job.execution, offload=offload), job.optimizer)
            engine.load_tensors(
                (name, np.empty(spec.dims, np.float32)) for name, spec in job.model_spec.tensors.items()
            )
            held = counter.live
            with counter.phase() as update:
                engine.optimizer_step(Rates(lr=1e-3, grad_scale=0.5, count=1))
        peaks[offload] = update.peak - held
        if offload:
            in_ram = [*engine.updater.masters.values()]
            in_ram += [tensor for state in engine.updater.state.values() for tensor in state.values()]
            assert held == pytest.approx(planned.weights + job.workload.trained_bytes, rel=1e-4)
            assert sum(tensor.nbytes for tensor in in_ram) == planned.ram
    assert planned.staging / 2 <= peaks[IN_RAM] <= peaks[NO_OFFLOAD] + planned.staging * 1.001


@pytest.mark.parametrize("model", ["124m", "1b", "8b"])
def test_pinned_blocks_are_powers_of_two_and_waste_little(model):
    trained = Job(model, "full").model_spec.trained
    sizes = {f"{name}:{slot}": 4 * spec.size for name, spec in trained.items() for slot in range(3)}
    blocks, places = host_memory.pack(sizes)
    assert all(size.bit_count() == 1 for size in blocks)
    assert sum(blocks) < 1.02 * sum(sizes.values())
    ends = [0] * len(blocks)
    for key, (block, start) in sorted(places.items(), key=lambda item: item[1]):
        assert ends[block] <= start <= blocks[block] - sizes[key]
        ends[block] = start + sizes[key]


@pytest.mark.cuda
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_card_takes_the_same_steps(name):
    """Its offloaded matrices are not joined into one product, so the passes round differently."""
    precision = find_device("cuda:0").half
    engine, resident = (
        new_engine(offload, OPTIMIZERS[name], device="cuda:0", precision=precision) for offload in (IN_RAM, NO_OFFLOAD)
    )
    assert all(tensor.is_pinned() for state in engine.updater.state.values() for tensor in state.values())
    rng = np.random.default_rng(1)
    for count in (1, 2, 3):
        grads = {f"{name}:grad": rng.normal(size=spec.dims).astype(np.float32) for name, spec in LLAMA.trained.items()}
        for each in (engine, resident):
            each.load_tensors(grads.items())
            each.optimizer_step(Rates(lr=0.01, grad_scale=0.5, count=count))
            each.zero_grad()
    np.testing.assert_equal(checkpoint(engine), checkpoint(resident))
    np.testing.assert_allclose(take_steps(engine, counts=(4,)), take_steps(resident, counts=(4,)), rtol=1e-2)


@pytest.mark.cuda
def test_switching_frees_a_cards_memory_as_planned():
    precision = find_device("cuda:0").half
    engine = new_engine(NO_OFFLOAD, device="cuda:0", precision=precision)
    workload = Workload(LLAMA, ADAMW, seq_len=32, batch_size=1)
    before = torch.cuda.memory_allocated()
    switch(engine, IN_RAM)
    freed = workload.trained_bytes + workload.state_bytes - workload.offloaded_optimizer[precision].weights
    assert before - torch.cuda.memory_allocated() == pytest.approx(freed, rel=0.02)
