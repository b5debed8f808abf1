"""The memory budget, the plan, and the guard that keeps a run within both."""

import contextlib
import itertools
import json
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import CPUS, TINY, checkpoint, column, flags, posix, train, write_corpus

import homespun
from homespun.backends.torch.engine import TorchEngine
from homespun.hardware import limits, swap

CONFIG_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
PUBLISHED_LLAMAS = {
    "70b": (80, 8192, 28672, 64, 8, 128256),
    "tinyllama": (22, 2048, 5632, 32, 4, 32000),
    "1b": (16, 2048, 8192, 32, 8, 128256),
}
TWO_MICRO_BATCHES = {"batch_size": 8, "micro_batch": 4, "steps": 4}
# Runs a command and prints its peak resident memory, as the kernel counted it. A child inherits its parent's peak, so
# the command is started from this small process and not from the test's.
MEASURE_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def write_config_only(name, bits=None):
    config = dict(zip(CONFIG_KEYS, PUBLISHED_LLAMAS[name], strict=True))
    config |= {"model_type": "llama", "tie_word_embeddings": name == "1b"}
    if bits:
        config["quantization"] = {"bits": bits, "group_size": 64}
    folder = Path(f"{name}-model")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def stored_execution(name="run"):
    state = json.loads((checkpoint(name).path / "state.json").read_text())
    return state["progress"]["placement"]["tactics"]


def engine_class(device):
    if device == "cpu":
        return TorchEngine
    from homespun.backends.mlx.engine import MlxEngine

    return MlxEngine


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """For a device, the losses and the execution config of a run that has all the memory it wants."""

    @cache
    def run_on(device):
        with contextlib.chdir(tmp_path_factory.mktemp("undisturbed")):
            write_corpus("corpus.jsonl")
            train(device=device, **TWO_MICRO_BATCHES)
            return SimpleNamespace(losses=column(), execution=stored_execution())

    return run_on


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Makes up a machine of 16 cores, of which this process may use 12, with these cgroup files."""

    def write(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(limits, "CGROUPS", tmp_path)
        monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
        monkeypatch.setattr("os.sched_getaffinity", lambda process: range(12), raising=False)
        monkeypatch.delenv("OMP_NUM_THREADS")

    return write


def test_the_tightest_cgroup_v2_ancestor_counts(cgroup):
    files = {
        "a/memory.max": "5000",
        "a/memory.current": "1500",
        "a/memory.stat": "anon 1000\ninactive_file 500",
        "a/cpu.max": "350000 100000",
        "a/b/memory.max": "max",
        "a/b/memory.current": "100",
        "a/b/cpu.max": "max 100000",
    }
    cgroup("0::/a/b", files)
    assert limits.available_memory() == 4000
    assert limits.thread_count() == 3


def test_cgroup_v1_beside_an_empty_v2(cgroup):
    files = {
        "memory/memory.limit_in_bytes": str(2**63 - 4096),
        "memory/job/memory.limit_in_bytes": "9000",
        "memory/job/memory.usage_in_bytes": "2000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
    }
    cgroup("4:memory:/job\n1:cpu,cpuacct:/\n0::/", files)
    assert limits.available_memory() == 7000
    assert limits.thread_count() == 12


def test_only_sustained_swapping_counts():
    def verdicts(megabytes_by_window):
        machine = SimpleNamespace(time=0.0, traffic=0)
        watch = swap.SwapWatch(read=lambda: machine.traffic, clock=lambda: machine.time)
        for megabytes in megabytes_by_window:
            machine.time += 6
            machine.traffic += megabytes * 10**6
            yield watch.sustained()

    assert not any(verdicts([900, 900, 0, 900, 5, 5, 5, 5]))
    assert list(verdicts([0, 200, 200, 200])) == [False, False, False, True]


def test_the_costs_of_a_back_end_import_no_framework():
    program = (
        "import sys, homespun.backends.torch.costs, homespun.backends.mlx.costs; "
        "assert not {'torch', 'mlx', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_plan_adds_up_and_is_what_train_uses(cli):
    status, out, _ = cli("plan", "--json", *flags(**TINY))
    plan = json.loads(out)
    assert (status, plan["fits"], plan["alternatives"], plan["steps"]) == (0, True, [], 6)
    assert sum(plan["parts"].values()) == plan["peak_bytes"] < plan["budget_bytes"]
    assert set(plan["parts"]) == {"weights", "gradients", "optimizer", "activations", "attention", "loss", "runtime"}
    assert plan["tokens_per_second"] > 0
    assert not Path("runs").exists()

    train()
    execution = stored_execution()
    assert "micro_batch" in execution
    assert execution == {key: plan[key] for key in execution}
    saved_bytes = sum(file.stat().st_size for file in checkpoint().path.glob("*.safetensors"))
    assert plan["parts"]["weights"] + plan["parts"]["optimizer"] == pytest.approx(saved_bytes, rel=0.05)


def test_less_memory_changes_the_micro_batch_and_not_the_batch():
    plans = [homespun.plan(model="1b", hardware="h100", memory_limit=limit) for limit in ("70GB", "30GB", "16GB")]
    roomy, _, tight = plans
    assert all(plan.fits and plan.batch_size == roomy.batch_size for plan in plans)
    assert tight.micro_batch < roomy.micro_batch
    assert tight.recompute > roomy.recompute
    assert tight.tokens_per_second < roomy.tokens_per_second


def test_attention_scores_count_only_where_they_are_held():
    def attention(**where):
        return homespun.plan(model="30m", seq_len=4096, micro_batch=1, recompute="off", **where).parts["attention"]

    scores = 8 * 8 * 4096**2 * 2  # layers x heads x seq_len^2, in 16 bits
    assert attention(hardware="rtx4090") < scores / 100 < attention(hardware="m3-max-64gb") < scores / 4
    assert attention(hardware="m3-max-64gb", device="mps") > scores
    assert attention(hardware="m3-max-64gb", heads=32) > 4 * scores  # heads too small for MLX's fused kernel


@pytest.mark.parametrize(
    "options", ["--model 1b --hardware m1-8gb", "--model 1b --hardware rtx4090 --micro-batch 200 --offload off"]
)
def test_every_alternative_fits(options, cli):
    def plan(*more):
        return json.loads(cli("plan", "--json", *options.split(), *more)[1])

    refused = plan()
    assert not refused["fits"]
    assert refused["alternatives"]
    for alternative in refused["alternatives"]:
        assert plan(*shlex.split(alternative))["fits"], alternative


def test_published_models_from_their_configs_alone():
    large = homespun.plan(model=write_config_only("70b", bits=8), hardware="m3-max-64gb", offload="off")
    assert not large.fits
    assert large.parameters == 70_553_706_496
    assert large.parts["weights"] / 2**30 == pytest.approx(69.8, abs=0.5)
    assert any("--quant-bits 4" in alternative for alternative in large.alternatives)

    assert homespun.plan(model=write_config_only("tinyllama", bits=4), hardware="m1-16gb").fits

    full = {"model": write_config_only("1b"), "method": "full", "hardware": "t4", "offload": "off"}
    assert not homespun.plan(**full).fits
    assert homespun.plan(**full, optimizer_bits=8, weight_storage="bfloat16").fits


def test_a_run_that_does_not_fit_is_refused_unless_forced(cli):
    status, _, err = cli("train", *flags(**TINY, memory_limit="50MB"))
    assert status == 2
    assert "50 MB" in err and "--force" in err
    assert not Path("runs").exists()
    assert train(memory_limit="50MB", force=True).steps == 6


def test_too_little_disk_is_refused(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(homespun.InputError, match="disk"):
        train()


@pytest.mark.parametrize("device", CPUS)
def test_out_of_memory_redoes_the_step_with_the_same_result(device, undisturbed, monkeypatch, caplog):
    expected = undisturbed(device)
    errors = {
        "cpu": torch.OutOfMemoryError("CUDA out of memory"),
        "mlx:cpu": RuntimeError("[metal::malloc] Resource limit"),
    }
    forward_backward = engine_class(device).forward_backward
    calls = itertools.count(1)

    def run_out_once(engine, *arguments):
        forward_backward(engine, *arguments)
        if next(calls) == 6:  # in the middle of the run, and after part of the step's gradient has been accumulated
            raise errors[device]

    monkeypatch.setattr(engine_class(device), "forward_backward", run_out_once)
    train(device=device, **TWO_MICRO_BATCHES)
    assert "Redoing" in caplog.text
    assert stored_execution() != expected.execution
    np.testing.assert_allclose(column(), expected.losses, atol=1e-5)


@pytest.mark.parametrize("cause", ["footprint", "swapping"])
def test_with_nothing_left_to_try_it_saves_and_stops(cause, undisturbed, monkeypatch, cli):
    def after_step_3():
        return Path("runs/run/metrics.jsonl").exists() and len(column()) >= 3

    with monkeypatch.context() as patch:
        if cause == "footprint":
            patch.setattr(TorchEngine, "memory_used", lambda engine: 10**15 if after_step_3() else 10**8)
        else:
            patch.setattr(swap.SwapWatch, "sustained", lambda watch: after_step_3())
        status, _, err = cli("train", *flags(**TINY | TWO_MICRO_BATCHES, name="run"))
    assert status == 1
    assert "Redoing" in err and "raise --memory-limit" in err
    assert checkpoint().state.step == 3

    train(**TWO_MICRO_BATCHES)
    np.testing.assert_allclose(column(), undisturbed("cpu").losses, atol=1e-5)


def test_a_validation_that_cannot_fit_fails_before_the_first_step(monkeypatch):
    def score(engine, batch):
        raise MemoryError

    monkeypatch.setattr(TorchEngine, "score", score)
    with pytest.raises(homespun.HomespunError, match="raise --memory-limit"):
        train(batch_size=1)  # which leaves few smaller configs to try first
    assert column() == []


@posix
@pytest.mark.slow
@pytest.mark.parametrize(("device", "limit"), [("cpu", 450_000_000), ("mlx:cpu", 270_000_000)])
def test_a_real_process_stays_under_its_limit(device, limit):
    settings = TINY | {"layers": 8, "width": 128, "mlp_width": 1024, "seq_len": 512, "batch_size": 2, "steps": 2}
    settings |= {"device": device, "optimizer": "adamw", "precision": "float32"}
    train("unlimited", **settings)  # this also compiles the CPU kernels, so that the compiler is not measured below

    command = [sys.executable, "-m", "homespun", "train", *flags(**settings, name="limited", memory_limit=limit)]
    result = subprocess.run([sys.executable, "-c", MEASURE_PEAK, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < limit
    assert max(column("limited", "memory_bytes")) < limit
    assert stored_execution("limited") != stored_execution("unlimited")
    np.testing.assert_allclose(column("limited"), column("unlimited"), atol=1e-5)


@pytest.mark.cuda
def test_the_cuda_allocator_is_capped():
    refusals = []

    def allocate_too_much(record):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 * 10**9, dtype=torch.uint8, device="cuda:0")
        refusals.append(record["step"])

    train(device="cuda:0", memory_limit="1GB", on_record=allocate_too_much)
    assert refusals


@pytest.mark.metal
def test_the_metal_cache_is_capped_and_the_footprint_counts_gpu_buffers():
    import mlx.core as mx

    from homespun.hardware.memory import footprint

    train(device="mlx")
    before = footprint()
    buffer = mx.ones(10**8)
    mx.eval(buffer)
    assert footprint() - before > 3e8
    assert mx.set_cache_limit(0) <= 2**30
