"""Whole runs that offload: they give the results of those that do not, and lose nothing when memory or disk fails."""

import errno
import itertools
import json
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from chat_support import tune, write_chats, write_model
from support import CPUS, DEVICES, built_once, checkpoint, column, flags, interrupt, posix, tensors

import homespun
from homespun.backends.torch.engine import TorchEngine
from homespun.hardware.known_devices import known_device
from homespun.offload import activation_file, weight_reader
from homespun.offload.base_files import BaseFiles
from homespun.offload.config import NO_OFFLOAD
from homespun.planning.planner import execution_from_json, plan_run
from homespun.runs.metrics import read_metrics
from homespun.settings.validation import validate_settings
from homespun.storage.files import cache_folder
from homespun.training import validation
from homespun.training.fallback import Fallback
from homespun.training.job import workload_of
from homespun.training.memory_guard import HeapTrimmer, MemoryGuard
from homespun.training.resolve import resolve

LAYERS = 4
USUAL = {"micro_batch": 1, "lr": 0.01, "eval_every": 2, "precision": "float32"}  # a step has several micro-batches
LORA = USUAL | {"method": "lora", "lora_rank": 2}
COMMAND = {"model": "base", "data": "chats.jsonl", "steps": 4, "batch_size": 4, "name": "run"} | LORA


@pytest.fixture(autouse=True)
def inputs():
    write_model(num_hidden_layers=LAYERS)
    write_chats(count=24)


def engine_class(device):
    if device == "cpu":
        return TorchEngine
    from homespun.backends.mlx.engine import MlxEngine

    return MlxEngine


def stored_offload(name="run"):
    return execution_from_json(checkpoint(name).state.execution).offload


def assert_same_losses(name, other):
    for key in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(column(name, key), column(other, key), rtol=2e-4)


def assert_losses_of_resident_run(settings=LORA):
    inputs = {"model": str(Path(settings.get("model", "base")).resolve()), "data": str(Path("chats.jsonl").resolve())}

    def build():
        tune("resident", **settings | inputs, offload="off")

    built_once(("resident", settings), build, {"runs/resident": "runs/resident"})
    assert_same_losses("run", "resident")


def held_by_offloading():
    """The threads and the open files that offloading may have left."""
    threads = [thread.name for thread in threading.enumerate() if "reader" in thread.name or "file" in thread.name]
    files = [file.path for file in psutil.Process().open_files() if str(Path.cwd() / "base") in file.path]
    descriptors = Path("/proc/self/fd")  # psutil leaves out a file that has no name
    targets = [str(link.resolve()) for link in descriptors.glob("*")]
    return {*threads, *files, *(target for target in targets if str(cache_folder()) in target)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", pytest.param("qlora", marks=pytest.mark.slow), "full"])
def test_offloading_changes_no_result(method, device, monkeypatch):
    monkeypatch.setattr(validation, "GREEDY", replace(validation.GREEDY, max_tokens=8))  # each reads every layer
    settings = USUAL | {"method": method, "device": device, "average": 0.5, "sample_prompts": "The weaver", "steps": 2}
    if method == "lora":
        settings["lora_dropout"] = 0.1
    tune("resident", **settings, offload="off")
    before = held_by_offloading()
    tune(**settings, offload="on")
    assert held_by_offloading() <= before

    assert stored_offload().activations
    assert stored_offload().layers == (0 if method == "full" else LAYERS)
    assert not stored_offload("resident")
    assert_same_losses("run", "resident")
    assert column("run", "samples") == column("resident", "samples")
    assert tensors().keys() == tensors("resident").keys()


@pytest.mark.parametrize("device", CPUS)
def test_a_step_reads_the_model_twice_however_many_micro_batches_it_has(device, monkeypatch):
    read_blocks = weight_reader.read_blocks
    total = SimpleNamespace(bytes=0)
    totals = []

    def counted(file, extent, buffer):
        total.bytes += extent.nbytes
        read_blocks(file, extent, buffer)

    monkeypatch.setattr(weight_reader, "read_blocks", counted)
    settings = LORA | {"device": device, "batch_size": 12, "eval_every": 0, "steps": 3, "offload": "on"}
    tune(**settings, on_record=lambda record: totals.append(total.bytes))

    model_bytes = sum(path.stat().st_size for path in Path("base").glob("*.safetensors"))
    *steps, validation = np.diff(totals)
    assert all(model_bytes < step <= 2 * model_bytes for step in steps)
    assert 0 < validation <= model_bytes
    assert totals[0] <= 5 * model_bytes  # the dry run is one step and one forward pass


@pytest.mark.parametrize("device", CPUS)
def test_a_resume_may_switch_offloading_either_way(device):
    interrupt(1, tune, **LORA, device=device, offload="on")
    assert stored_offload()
    interrupt(3, tune, **LORA, device=device, offload="off")
    assert not stored_offload()
    tune(**LORA, device=device, offload="on")
    assert stored_offload()
    assert_losses_of_resident_run()


def test_the_other_ways_to_run_work_on_a_streamed_model(monkeypatch):
    monkeypatch.setattr("homespun.training.lr_finder.draw_sweep", lambda *arguments: None)
    inputs = {"model": "base", "data": "chats.jsonl", "device": "cpu", "batch_size": 2, "lr_sweep": "1e-4,1e-2,10"}
    sweeps = [homespun.find_lr(**inputs, offload=offload).losses for offload in ("off", "on")]
    np.testing.assert_allclose(*sweeps, rtol=2e-4)

    settings = LORA | {"offload": "on", "batch_size": 2}
    assert tune("early", **settings | {"steps": 20, "eval_every": 1}, patience=1, min_delta=10).steps == 2
    assert tune("timed", **settings | {"steps": None}, minutes=0.002).val_loss > 0
    tune("profiled", **settings | {"steps": 1}, profile=True)
    assert "Linear" in Path("runs/profiled/profile/table.txt").read_text()


def test_waiting_for_the_disk_is_a_phase_of_its_own(cli, monkeypatch):
    monkeypatch.setattr(TorchEngine, "offload_wait", lambda engine: 0.001)
    tune(**LORA, offload="on")
    steps = [event for event in read_metrics(Path("runs/run/health.jsonl")) if event["kind"] == "step"]
    for event in steps:
        assert event["disk"] == 0.001
        assert event["disk"] + event["passes"] < event["seconds"]
        assert event["weight_traffic"] > 0 and event["activation_traffic"] > 0
    [run] = json.loads(cli("doctor", "run", "--json")[1])["runs"]
    assert run["seconds"]["disk"] == pytest.approx(0.003)  # the doctor leaves out the first step


# The guard.


@pytest.fixture
def wide():
    """Settings with a model whose weights outweigh a step's activations, so that streaming it saves memory."""
    write_model("wide", hidden_size=256, intermediate_size=256, num_hidden_layers=6)
    return LORA | {"model": "wide", "batch_size": 1, "steps": 3, "lr": 0.001}


def overflow_until_streamed(patch, device, from_step):
    """The process is over any budget from that step on, unless it streams layers."""

    def memory_used(engine):
        done = len(column()) if Path("runs/run/metrics.jsonl").exists() else 0
        return 10**15 if done + 1 >= from_step and not engine.execution.offload.layers else 10**8

    patch.setattr(engine_class(device), "memory_used", memory_used)


@pytest.mark.parametrize("device", CPUS)
def test_the_guard_turns_to_streaming_and_a_resume_keeps_that(device, wide, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        overflow_until_streamed(patch, device, from_step=2)
        interrupt(2, tune, **wide, device=device)
    assert "layers" in caplog.text and "streamed from disk" in caplog.text
    changed = checkpoint().state.execution
    assert stored_offload().layers

    tune(**wide, device=device)
    assert checkpoint().state.execution == changed
    assert_losses_of_resident_run(wide)


@pytest.mark.parametrize("device", CPUS)
def test_a_model_that_overflows_while_loading_is_streamed(device, wide, monkeypatch, caplog):
    overflow_until_streamed(monkeypatch, device, from_step=0)
    tune(**wide, device=device)
    assert "Loading again" in caplog.text
    assert stored_offload().layers
    assert_losses_of_resident_run(wide)


@pytest.mark.parametrize(
    ("obstacle", "advice"),
    [("offload off", "--offload auto"), ("full disk", "Offloading would need"), ("bad disk", "Cannot pack")],
)
def test_a_guard_that_may_not_offload_saves_and_says_why(obstacle, advice, wide, monkeypatch, cli):
    overflow_until_streamed(monkeypatch, "cpu", from_step=3)
    if obstacle == "full disk":
        monkeypatch.setattr("homespun.training.fallback.free_space", lambda folder: 1000)
        monkeypatch.setattr(BaseFiles, "bytes_to_pack", lambda files, names: 2000 * len(names))
    if obstacle == "bad disk":
        monkeypatch.setattr(BaseFiles, "extents", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    settings = COMMAND | wide | {"offload": "off" if obstacle == "offload off" else "auto"}
    status, _, err = cli("train", *flags(**settings, device="cpu"))
    assert status == 1
    assert advice in err
    assert checkpoint().state.step == 2


def test_a_card_moves_to_disk_what_makes_the_ram_swap(monkeypatch, caplog):
    monkeypatch.setattr("homespun.training.fallback.without_failed_copies", lambda device, *_: device)
    spec = resolve(validate_settings({"model": "base", "offload": "on", "seq_len": 512, "steps": 1}))
    [plan] = plan_run(workload_of(spec), spec.config, [known_device("rtx3060")]).devices
    assert (plan.execution.offload.weights_in, plan.execution.offload.activations) == ("ram", "ram")

    engine = Mock(execution=plan.execution, memory_used=lambda: 0)
    guard = MemoryGuard(engine, Fallback(plan, spec.config, None), pack=lambda execution: None)
    guard.swap = Mock(sustained=lambda: engine.execution.offload.activations == "ram")
    guard.retry(guard.check)
    on_disk = replace(plan.execution.offload, weights_in="disk", activations="disk")
    assert engine.execution == replace(plan.execution, offload=on_disk)
    engine.apply_offload.assert_called_once()
    assert "keeps swapping" in caplog.text and "activations saved to disk" in caplog.text

    guard.swap = Mock(sustained=lambda: True)
    with pytest.raises(homespun.HomespunError, match=r"of RAM\. Close other programs"):
        guard.retry(guard.check)
    engine.execution = replace(plan.execution, offload=NO_OFFLOAD)
    guard.check()  # a card that offloads nothing does not depend on the RAM


def test_the_heap_is_trimmed_near_the_budget_and_not_at_every_layer(monkeypatch):
    trims = []
    monkeypatch.setattr("homespun.training.memory_guard.release_heap", lambda: trims.append(True))
    trimmer = HeapTrimmer(500, uniform_batches=False, steady_readings=True, ceiling=1000)
    for used in [800] * 100:  # the plan was too low
        trimmer.trim_if_grown(used)
    assert len(trims) == 1
    for used in [1001] * 5:
        trimmer.trim_if_grown(used)
    assert len(trims) == 6


# A disk that fails.


def fail_at(patch, function, step, call):
    """Make that call of `read_blocks` or `write_blocks` in that step fail, and all that follow."""
    module, name = function
    original = getattr(module, name)
    calls = itertools.count(1)

    def failing(*arguments):
        is_due = Path("runs/run/metrics.jsonl").exists() and len(column()) >= step - 1
        if is_due and next(calls) >= call:
            raise OSError(errno.EIO, "Input/output error")
        original(*arguments)

    patch.setattr(module, name, failing)


READ_WEIGHTS = (weight_reader, "read_blocks")
WRITE_ACTIVATIONS = (activation_file, "write_blocks")
READ_ACTIVATIONS = (activation_file, "read_blocks")


@pytest.mark.parametrize("device", ["cpu", pytest.param("mlx:cpu", marks=pytest.mark.slow)])
def test_a_disk_that_fails_anywhere_in_a_step_loses_nothing(device, monkeypatch, cli):
    # A layer has seven matrices, so the second fault is in a backward pass. The last is in the validation after step 2.
    faults = [
        (READ_WEIGHTS, 2, 1),
        (READ_WEIGHTS, 2, 7 * LAYERS + 3),
        (WRITE_ACTIVATIONS, 2, 5),
        (READ_ACTIVATIONS, 2, 5),
        (READ_WEIGHTS, 3, 1),
    ]
    before = held_by_offloading()
    command = ["train", *flags(**COMMAND, device=device, offload="on")]
    for function, step, call in faults:
        with monkeypatch.context() as patch:
            fail_at(patch, function, step, call)
            status, _, err = cli(*command)
        assert status == 1
        assert err.count("Input/output error") == 1 and "Traceback" not in err
        assert f"The checkpoint of step {step - 1} is intact." in err
        assert checkpoint().state.step == step - 1
        assert held_by_offloading() <= before
    assert cli(*command)[0] == 0
    assert_losses_of_resident_run()


@posix
@pytest.mark.parametrize(("device", "limit", "saved"), [("mlx:cpu", 2**17, 3), ("cpu", 2**14, 2)])
def test_a_disk_that_fills_saves_what_it_has_room_for(device, limit, saved):
    import resource

    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_after_step_3(record):
        if record["step"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))

    try:
        with pytest.raises(homespun.HomespunError, match=f"HOMESPUN_CACHE.* checkpoint of step {saved} is intact"):
            tune(**LORA, device=device, offload="on", save_every=2, on_record=fill_after_step_3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert [path.name for path in Path("runs/run/checkpoints").iterdir() if "step" not in path.name[:4]] == []
    assert checkpoint().state.step == saved

    tune(**LORA, device=device, offload="on", save_every=2)
    assert_losses_of_resident_run()
