"""Fast paths are broken from outside, by sabotage/sitecustomize.py, and runs must go on without them."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from chat_support import tune, write_chats, write_model
from family_support import tiny_config
from support import TINY, column, flags, interrupt, start, train

import homespun
from homespun.backends import fast_paths
from homespun.backends.fast_paths import FAST_PATHS
from homespun.hardware.devices import find_device, installed
from homespun.hardware.known_devices import known_device
from homespun.model.config import read_model_config
from homespun.model.quantization import QuantConfig
from homespun.model.spec import ModelSpec
from homespun.offload.config import NO_OFFLOAD, Offload
from homespun.selftest import process, verdicts
from homespun.selftest.process import OFFLOADING, PLAIN, Check, Request
from homespun.selftest.trial import Trial, TrialRun

pytestmark = pytest.mark.selftest

KERNELS = "homespun.backends.torch.kernels"
FUNCTIONS = {
    "shared_prefixes": "homespun.backends.torch.shared_prefixes:SharedPrefixes.sum_repeats",
    "overlap": "homespun.backends.torch.bucket_sums:to_numpy",
    "compile": "torch:compile()",
    "fused_adamw": "torch:_fused_adamw_",
    "stacked_muon": "homespun.backends.torch.optimizer:newton_schulz",
    "cpu_kernels": f"{KERNELS}.cpu:Attention.apply",
    "onednn": f"{KERNELS}.onednn:_linear",
    "fused_linear": "homespun.backends.torch.linear:_one_product",
    "grouped_mm": "torch.nn.functional:grouped_mm",
    "async_copies": "homespun.backends.torch.offload.copies:AsyncCopies.start",
    "flash_attention": "torch.nn.functional:scaled_dot_product_attention",
    "varlen_attention": f"{KERNELS}.sdpa:varlen_attention",
    "efficient_varlen_attention": f"{KERNELS}.sdpa:EfficientVarlenAttention.apply",
    "flex_attention": "homespun.backends.torch.flex:_compiled_attention()",
    "triton_dequantize": f"{KERNELS}.gpu:dequantize",
    "triton_quantized_matmul": f"{KERNELS}.gpu:quantized_matmul",
    "triton_cross_entropy": f"{KERNELS}.gpu:cross_entropy",
    "triton_rms_norm": f"{KERNELS}.gpu:rms_norm",
    "triton_swiglu": f"{KERNELS}.gpu:glu",
    "triton_rope": f"{KERNELS}.gpu:rope",
    "triton_decode_attention": f"{KERNELS}.gpu:decode_attention",
    "triton_experts": f"{KERNELS}.gpu:expert_matmul",
    "fla_gated_delta": f"{KERNELS}.fla_delta:gated_delta",
    "mlx_compile": "mlx.core:compile()",
    "mlx_attention": "mlx.core:fast.scaled_dot_product_attention",
    "mlx_rms_norm": "mlx.core:fast.rms_norm",
    "mlx_rope": "mlx.core:fast.rope",
    "mlx_cross_entropy": "mlx.core:fast.cross_entropy",
    "mlx_quantized_matmul": "mlx.core:quantized_matmul",
    "mlx_sorted_experts": "homespun.backends.mlx.experts:_on_sorted_indices",
    "mlx_gated_delta": "mlx.core:fast.gated_delta_update",
    "mlx_conv": "mlx.core:conv1d",
}
ON_MLX = [name for name in FAST_PATHS if name.startswith("mlx_")]
ON_MLX_CPU = ["mlx_attention", "mlx_rms_norm", "mlx_rope", "mlx_compile"]
ON_CUDA = [name for name in FAST_PATHS if name not in (*ON_MLX, "cpu_kernels", "onednn")]
SYMPTOMS = {"raises": "it (raised|gave up)", "is wrong": "is off by", "kills": "its process ended"}
GENERATION = Trial("float32")


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    """A cache with no verdicts. It shares the compiled CPU kernels."""
    shared_kernels = Path(os.environ["HOMESPUN_CACHE"], "kernels")
    (tmp_path / "cache").mkdir()
    if shared_kernels.is_symlink():
        (tmp_path / "cache/kernels").symlink_to(shared_kernels)
    monkeypatch.setenv("HOMESPUN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def sabotage(monkeypatch, new_machine):
    """Break these functions in every process that is started from now on."""

    def break_functions(fault, *functions):
        folder = str(Path(__file__).with_name("sabotage"))
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        monkeypatch.setenv("BREAK", " ".join(functions))
        monkeypatch.setenv("FAULT", fault)

    return break_functions


@pytest.fixture
def trials(monkeypatch, new_machine):
    """Stands in for the child process. The paths in `trials.failing` fail, and `trials` lists what was run."""

    class Trials(list):
        failing = ()

    def run_trial(device, trial, timed):
        ran.append(trial)
        return [Check(name, ok=False, problem="it raised") for name in ran.failing]

    ran = Trials()
    monkeypatch.setattr(verdicts, "run_trial", run_trial)
    return ran


def finish(*arguments):
    child = start(*arguments)
    _, err = child.communicate()
    assert child.returncode == 0, err
    return err


def assert_told(err, name, fault):
    [line] = [line for line in err.splitlines() if f"Running without {FAST_PATHS[name]}, as" in line]
    assert re.search(SYMPTOMS[fault], line), line


def assert_survives(sabotage, device, names, fault, tolerance, **settings):
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    if {"fla_gated_delta", "mlx_gated_delta", "mlx_conv"} & set(names):
        shape |= {"family": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
    if {"grouped_mm", "triton_experts", "mlx_sorted_experts"} & set(names):
        shape |= {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    write_model(**shape)
    write_chats()
    settings |= {"model": "base", "data": "chats.jsonl", "method": "qlora", "steps": 3, "batch_size": 4, "lr": 0.01}
    if "grouped_mm" in names:  # it takes no quantized experts
        settings["method"] = "lora"
    if "stacked_muon" in names:  # adapters are never updated by Muon
        settings |= {"method": "full", "optimizer": "muon", "lr": 0.001}
    if "shared_prefixes" in names:
        pairs = [{"prompt": f"Count on from {n}.", "chosen": f" {n + 1}", "rejected": f" {n - 1}"} for n in range(40)]
        Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        settings["data"] = "pairs.jsonl"
    if "overlap" in names:  # MLX's ring carries the gradient only if one process uses MLX
        device += ",mlx:cpu"
    if "async_copies" in names:
        settings["offload"] = "on"
    if "mlx_compile" in names:  # MLX does not compile the passes over chats
        settings |= {"data": "corpus.jsonl", "seq_len": 32}
    with pytest.MonkeyPatch.context() as patch:  # the right losses are those of a CPU with nothing broken
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setattr(verdicts, "_run_once", lambda device, trial: [])
        tune("sound", **settings | {"precision": "float32", "compile": "off"})

    sabotage(fault, *(FUNCTIONS[name] for name in names))
    err = finish("train", *flags(**settings, device=device, name="run"))
    for name in names:
        assert_told(err, name, fault)
    assert err.count("Running without") == len(names), err
    if {"compile", "mlx_compile"} & set(names):
        assert ", compiled" not in err
    assert column("run") == pytest.approx(column("sound"), rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "fault"), [("cpu", "is wrong"), *(("mlx:cpu", fault) for fault in SYMPTOMS)])
def test_a_run_survives_each_broken_path_of_a_cpu(sabotage, monkeypatch, device, fault):
    """All are broken in one run, which is quicker. The self-test still meets them one at a time.

    PyTorch takes over a minute for each kind of fault, and the code that handles them is the same on both back ends.
    """
    from homespun.backends.torch import kernels

    names = ON_MLX_CPU
    if device == "cpu":
        names = ["compile", "fused_adamw"]
        names += ["cpu_kernels"] if kernels.library() else []
        names += ["onednn"] if kernels.onednn.PREFER_ONEDNN else []
        if installed("triton"):
            names += [name for name in FAST_PATHS if name.startswith("triton_") and name != "triton_experts"]
            monkeypatch.setenv("TRITON_INTERPRET", "1")
    # A compiler's output is distorted anyway, so its minute of work is saved.
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    assert_survives(sabotage, device, names, fault, 1e-4, precision="float32", compile="on")


@pytest.mark.slow
@pytest.mark.parametrize("fault", SYMPTOMS)
@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(pytest.param("cuda:0", name, marks=pytest.mark.cuda) for name in ON_CUDA),
        *(pytest.param("mlx", name, marks=pytest.mark.metal) for name in ON_MLX),
    ],
)
def test_a_run_survives_each_broken_path_of_a_gpu(sabotage, device, name, fault):
    lacks_flash = sys.platform == "win32" or find_device(device).half == "float16"
    if name in ("flash_attention", "varlen_attention") and lacks_flash:
        pytest.skip("this machine has no flash attention")
    if name.startswith(("triton_", "compile", "flex_")) and not installed("triton"):
        pytest.skip("needs Triton")
    if name == "fla_gated_delta" and not (installed("fla") and find_device(device).half == "bfloat16"):
        pytest.skip("needs fla-core and bfloat16")
    if name == "grouped_mm":
        import torch

        from homespun.backends.torch.expert_products import has_grouped_mm

        if not has_grouped_mm(torch.empty(0, dtype=torch.bfloat16, device=device)):
            pytest.skip("needs an H100 or a B200")
    settings = {"compile": "on" if name.endswith("compile") else "off"}
    if name == "flex_attention":
        settings["attention_score"] = "alibi"
    assert_survives(sabotage, device, [name], fault, 0.03, **settings)


@pytest.mark.slow
def test_pairs_survive_a_wrong_gradient_of_their_shared_prompt(sabotage):
    assert_survives(sabotage, "cpu", ["shared_prefixes"], "is wrong", 1e-4, precision="float32", compile="off")


@pytest.mark.slow
@pytest.mark.mlx
@pytest.mark.parametrize("device", ["mlx:cpu", pytest.param("mlx", marks=pytest.mark.metal)])
def test_pairs_survive_a_wrong_gradient_of_their_shared_prompt_on_mlx(sabotage, monkeypatch, device):
    monkeypatch.setitem(FUNCTIONS, "shared_prefixes", "homespun.backends.mlx.gather:Gather.sum_repeats")
    assert_survives(sabotage, device, ["shared_prefixes"], "is wrong", 1e-3, precision="float32", compile="off")


@pytest.mark.slow
@pytest.mark.mlx
def test_a_mixture_survives_wrong_products_of_sorted_tokens(sabotage):
    assert_survives(sabotage, "mlx:cpu", ["mlx_sorted_experts"], "is wrong", 1e-4, precision="float32", compile="off")


@pytest.mark.mlx
def test_a_kernel_that_kills_its_process_is_switched_off_and_the_others_are_checked(sabotage):
    sabotage("kills", FUNCTIONS["mlx_attention"])
    err = finish("train", *flags(**TINY | {"device": "mlx:cpu", "name": "run"}))
    assert_told(err, "mlx_attention", "kills")
    [verdict] = Path("cache/selftest").glob("*/*.json")
    outcomes = {check["name"]: check["ok"] for check in json.loads(verdict.read_text())["checks"]}
    assert outcomes == {"mlx_attention": False, "mlx_rms_norm": True, "mlx_rope": True}

    train("sound", device="mlx:cpu")  # nothing is broken in this process
    assert column("run") == pytest.approx(column("sound"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.mlx
def test_every_command_and_a_clusters_workers_go_without_a_broken_path(sabotage):
    sabotage("kills", FUNCTIONS["mlx_rope"])
    device = ["--device", "mlx:cpu"]
    commands = [
        ["train", *flags(**TINY | {"device": "mlx:cpu,mlx:cpu", "name": "run"})],
        ["find-lr", *flags(**TINY | {"device": "mlx:cpu", "lr_sweep": "1e-4,1e-2,10"})],
        ["eval", "--run", "run", "--data", "corpus.jsonl", *device],
        ["generate", "--run", "run", "--prompt", "The", "--max-tokens", 2, *device],
        ["export", "--run", "run", "--out-path", "exported", *device],
    ]
    for command in commands:
        assert f"Running without {FAST_PATHS['mlx_rope']}" in finish(*command)


@pytest.mark.slow
@pytest.mark.mlx
def test_a_path_that_hangs_is_switched_off_and_its_process_ended(sabotage, monkeypatch):
    sabotage("hangs", FUNCTIONS["mlx_rope"])
    monkeypatch.setattr(process, "_timeout", lambda name: 1 if name == "mlx_rope" else 600)
    before = psutil.Process().children()
    assert verdicts.without_failed_paths(find_device("mlx:cpu"), GENERATION).disabled == ("mlx_rope",)
    assert psutil.Process().children() == before


@pytest.mark.slow
@pytest.mark.mlx
@pytest.mark.parametrize(
    ("fault", "function", "disabled", "said"),
    [
        ("lacks memory", FUNCTIONS["mlx_rope"], ("mlx_rope",), "The next start checks it again"),
        ("raises", "mlx.core:sigmoid", (), "go unchecked"),  # which the twins need too
    ],
)
def test_no_verdict_is_kept_from_a_shortage_or_a_failed_twin(sabotage, caplog, fault, function, disabled, said):
    sabotage(fault, function)
    assert verdicts.without_failed_paths(find_device("mlx:cpu"), GENERATION).disabled == disabled
    assert said in caplog.text
    assert not list(Path("cache/selftest").glob("*/*.json"))


@pytest.fixture
def cpu_as_card(monkeypatch):
    """Its copies are checked as a card's are."""
    monkeypatch.setattr(verdicts, "ASYNC_DEVICES", ("cpu",))
    monkeypatch.setenv("FAKE_STREAMS", "1")
    return find_device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "disabled"), [("is wrong", ("async_copies",)), ("is sound", ())])
def test_a_broken_copy_is_caught(sabotage, cpu_as_card, caplog, fault, disabled):
    sabotage(fault, FUNCTIONS["async_copies"])
    assert verdicts.without_failed_copies(cpu_as_card, Offload(layers=1), "bfloat16").disabled == disabled
    [verdict] = Path("cache/selftest").glob("*/*.json")
    outcomes = {check["name"]: check["ok"] for check in json.loads(verdict.read_text())["checks"]}
    assert outcomes == {OFFLOADING: True, "async_copies": not disabled}
    if disabled:
        assert_told(caplog.text, "async_copies", fault)


@pytest.mark.parametrize("failed", [PLAIN, OFFLOADING])
def test_copies_that_could_not_be_checked_are_not_used(trials, cpu_as_card, caplog, failed):
    trials.failing = [failed]
    assert verdicts.without_failed_copies(cpu_as_card, NO_OFFLOAD, "float32") == cpu_as_card
    assert trials == []
    assert verdicts.without_failed_copies(cpu_as_card, Offload(optimizer=True), "float32").disabled == ("async_copies",)
    assert "The self-test of offloading failed" in caplog.text


@pytest.fixture
def broken_copies(trials, cpu_as_card, monkeypatch):
    def run_trial(device, trial, timed):
        trials.append(trial)
        return [Check("async_copies", ok=False, problem="it raised")] if trial.offload else []

    monkeypatch.setattr(verdicts, "run_trial", run_trial)


@pytest.mark.parametrize("offload", ["on", "auto"])
def test_only_a_run_that_offloads_checks_its_copies(trials, broken_copies, offload):
    homespun.plan(**TINY, offload=offload)
    assert trials == []
    train(offload=offload, steps=1)
    assert [bool(trial.offload) for trial in trials] == ([False, True] if offload == "on" else [False])
    assert fast_paths.enabled("async_copies") == (offload == "auto")


def test_the_guard_checks_the_copies_before_it_offloads(broken_copies, monkeypatch):
    from homespun.backends.torch.engine import TorchEngine

    def never_fits(engine, batch, scale):
        raise MemoryError

    apply_offload = TorchEngine.apply_offload
    were_enabled = []

    def noting_the_switch(engine):
        were_enabled.append(fast_paths.enabled("async_copies"))
        apply_offload(engine)

    monkeypatch.setattr(TorchEngine, "forward_backward", never_fits)
    monkeypatch.setattr(TorchEngine, "apply_offload", noting_the_switch)
    monkeypatch.setattr(
        "homespun.training.fallback.smaller_execution",
        lambda workload, device, config, execution: replace(execution, offload=Offload(activations="disk")),
    )
    train(steps=1)
    assert were_enabled == [False]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "mlx:cpu"])
def test_doctor_catches_offloaded_passes_that_differ_from_resident_ones(sabotage, monkeypatch, cli, device):
    monkeypatch.setattr("homespun.selftest.report.typical_trials", lambda device: {})
    status, out, _ = cli("doctor", "--selftest", "--device", device)
    assert status == 0
    assert re.search(r"offloading +ok +[\d,]+ ms", out)

    sabotage("is wrong", "homespun.offload.weight_reader:read_rows")
    status, out, err = cli("doctor", "--selftest", "--device", device)
    assert status == 1
    assert re.search("offloading +FAILED +in streamed QLoRA, .* is off by", out)
    assert "--offload off" in err


def test_a_verdict_is_kept_until_it_is_damaged_or_a_version_changes(trials, monkeypatch):
    trials.failing = ["cpu_kernels"]
    device = find_device("cpu")

    def runs_so_far():
        assert verdicts.without_failed_paths(device, GENERATION).disabled == ("cpu_kernels",)
        return len(trials)

    assert (runs_so_far(), runs_so_far()) == (1, 1)
    [verdict] = Path("cache/selftest").glob("*/*.json")
    for count, damaged in enumerate(['{"checks": [{"na', '{"checks": [{"name": "x", "ok": false}]}', "{}"], start=2):
        verdict.write_text(damaged)
        assert runs_so_far() == count
    monkeypatch.setattr(verdicts, "_version_of", lambda distribution: "99")
    assert runs_so_far() == 5


def test_a_budget_with_no_room_for_the_child_starts_none(trials):
    verdicts.without_failed_paths(replace(find_device("cpu"), budget=200 * 10**6), GENERATION)
    assert trials == []


def test_plan_follows_stored_verdicts_and_a_failed_compiler_is_never_announced(trials, cli):
    trials.failing = ["compile"]
    compiled = TINY | {"compile": "on"}
    assert homespun.plan(**compiled).compile
    assert homespun.plan(model="124m", hardware="h100", compile="on").compile
    assert trials == []

    status, _, err = cli("train", *flags(**compiled))
    assert status == 0
    assert err.count("Running without torch.compile") == 1
    assert "compiled" not in err
    assert not homespun.plan(**compiled).compile
    assert len(trials) == 1


def test_plan_runs_the_selftest_where_a_run_fits_only_with_fast_paths(trials, monkeypatch):
    def runtime(costs, model_spec):
        return 2**50 if "cpu_kernels" in costs.device.disabled else 0

    monkeypatch.setattr("homespun.backends.torch.costs.TorchCosts.runtime", runtime)
    trials.failing = ["cpu_kernels"]
    assert not homespun.plan(**TINY).fits
    with pytest.raises(homespun.InputError, match="does not fit"):
        train()


def test_a_run_that_was_compiled_resumes_without_a_compiler_that_has_failed_since(trials, monkeypatch, cli):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("homespun.backends.torch.layers.compiled", lambda function: function)
        patch.setattr("homespun.backends.torch.engine.can_compile", lambda device: True)
        interrupt(2, compile="on")
    trials.failing = ["compile"]
    monkeypatch.setattr(verdicts, "_version_of", lambda distribution: "99")
    status, _, err = cli("train", *flags(**TINY, compile="on", name="run"))
    assert status == 0
    assert "Resuming from step 2" in err
    assert "compiled" not in err


def test_windows_is_told_which_triton_to_install(monkeypatch):
    device = replace(find_device("cpu"), kind="cuda")
    monkeypatch.setattr(verdicts, "installed", lambda package: False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        advice = verdicts.how_to_install("compile", device)
    assert advice.endswith("pip install triton-windows")


@pytest.mark.slow
@pytest.mark.mlx
def test_doctor_reports_a_failure_without_a_path_and_renews_the_verdicts(sabotage, monkeypatch, cli):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    monkeypatch.setattr("homespun.selftest.report.typical_trials", lambda device: {"generation": GENERATION})
    sabotage("raises", FUNCTIONS["mlx_rope"])
    status, out, _ = cli("doctor", "--selftest", "--device", "mlx:cpu", "--json")
    checks = {check["name"]: check for check in json.loads(out)["checks"]}
    assert status == 1
    assert checks["mlx_rope"]["problem"] == "in generation, it raised RuntimeError: no kernel image in kernels.so"
    assert checks["mlx_attention"]["ok"]
    assert verdicts.without_failed_paths(find_device("mlx:cpu"), GENERATION).disabled == ("mlx_rope",)

    monkeypatch.delenv("FAULT")
    status, out, _ = cli("doctor", "--selftest", "--device", "mlx:cpu")
    assert status == 0
    assert re.search(r"mlx_rope +ok +[\d,]+ ms", out)
    assert verdicts.without_failed_paths(find_device("mlx:cpu"), GENERATION).disabled == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "names"),
    [
        pytest.param("cuda:0", ON_CUDA, marks=pytest.mark.cuda),
        pytest.param("mlx", [*ON_MLX, "shared_prefixes", "overlap"], marks=pytest.mark.metal),
        pytest.param("mps", ["fused_adamw"], marks=pytest.mark.metal),
    ],
)
def test_every_path_of_a_gpu_passes(new_machine, device, names):
    checks = homespun.doctor(selftest=True, device=device).checks
    assert [check for check in checks if not check.ok] == []
    lacks_flash = sys.platform == "win32" or find_device(device).half == "float16"
    absent = {"flash_attention", "varlen_attention"} if lacks_flash else set()
    assert {check.name for check in checks} >= {OFFLOADING, *names} - absent


@pytest.mark.slow
@pytest.mark.mlx
@pytest.mark.parametrize(("fault", "disabled"), [("is wrong", ("overlap",)), ("is sound", ())])
def test_a_bucket_whose_sum_does_not_come_back_is_caught(sabotage, fault, disabled):
    sabotage(fault, "homespun.backends.mlx.bucket_sums:_own_buffer")
    trial = Trial("float32", "adamw", lora=True, cluster=True)
    assert verdicts.without_failed_paths(find_device("mlx:cpu"), trial).disabled == disabled


def test_selftest_takes_one_device_and_no_run(cli):
    assert cli("doctor", "--selftest", "--device", "cpu,cpu")[0] == 2
    assert cli("doctor", "some-run", "--selftest")[0] == 2


def test_every_fast_path_is_asked_for_and_is_broken_by_a_test():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(homespun.__file__).parent.rglob("*.py"))
    asked = set(re.findall(r'(?:fast_paths\.enabled|uses_triton|_row_kernels|gpu_uses)\(\s*"(\w+)"', source))
    assert asked == FAST_PATHS.keys() == FUNCTIONS.keys()
    assert PLAIN not in FAST_PATHS


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small", "lfm3", "phi4-longrope"])
def test_a_gpus_trial_has_each_kind_of_layer_and_reaches_the_child_whole(name):
    config = read_model_config(tiny_config(name).to_dict())
    trial = Trial.like(known_device("rtx4090"), ModelSpec(config), "float32", "adamw")
    trial = replace(trial, vocab_size=501, lora=True, quantizations=(QuantConfig(4, 32),))
    Request(find_device("cpu"), trial, timed=False).write(Path())
    assert Request.read(Path()).trial == trial

    def kinds(layers):
        return {(type(layer.mixer), bool(layer.experts), getattr(layer.mixer, "head_dim", 0)) for layer in layers}

    assert kinds(trial.model_spec().config.layers) == kinds(config.layers)
    results = TrialRun(trial, find_device("cpu")).compute()
    assert all(np.isfinite(result).all() and result.any() for result in results.values())


def test_waiting_for_another_self_test_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(verdicts, "QUIET_WAIT_SECONDS", 0.01)
    caplog.set_level("INFO", "homespun")
    device = find_device("cpu")

    def take_lock():
        with verdicts._lock(device):
            pass

    with ThreadPoolExecutor(1) as thread:
        with verdicts._lock(device):
            waiting = thread.submit(take_lock)
            deadline = time.monotonic() + 30
            while "Waiting for another" not in caplog.text and time.monotonic() < deadline:
                time.sleep(0.01)
            assert not waiting.done()
        waiting.result()
    assert "Waiting for another Homespun process" in caplog.text
