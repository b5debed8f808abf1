"""The doctor's rules. Traces that stand for other hardware are synthetic; `benchmarks/doctor.py` has real slowdowns."""

import json
import random
import signal
import sys
import threading
import time
import tracemalloc
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from support import CPUS, QUICK, TINY, column, flags, posix, start, train, wait_for_step

import homespun
from homespun.backends import roofline
from homespun.data.text import TextDataset
from homespun.diagnosis import machines
from homespun.diagnosis.rules import findings
from homespun.hardware import probes
from homespun.hardware.devices import Device, find_device
from homespun.hardware.known_devices import Roofline
from homespun.runs import buckets
from homespun.runs.curves import read_curves
from homespun.runs.metrics import read_metrics
from homespun.runs.traces import PHASES, trace_of
from homespun.training import monitor

HEALTHY_GPU = {
    "gpu_busy": 0.99,
    "gpu_memory_busy": 0.5,
    "gpu_used_bytes": 23e9,
    "gpu_total_bytes": 24e9,
    "gpu_clock": 2400,
    "gpu_top_clock": 2500,
    "gpu_throttle": 0x4,  # The power cap, which is normal at full load.
}


def synthetic(step=lambda n: {}, reading=lambda n: {}, extra=(), seed=0):
    """A hundred healthy steps of about a second. `step` and `reading` give the changes to step n and its reading."""
    rng = random.Random(seed)
    settings = {"batch_size": 8, "optimizer": "muon", "sync_every": 1, "offload": "auto", "quant_bits": None}
    events = [
        {"kind": "start", "step": 0, "settings": settings, "steps": 100, "threads": 4, "processes": 1, "sharded": False}
    ]
    for n in range(1, 101):
        facts = {"data": 0.01, "passes": rng.uniform(0.8, 1.0), "exchange": 0, "update": 0.1}
        facts |= {"tokens": 1000, "own_tokens": 1000, "padding": 50, "memory_bytes": 20e9, "shapes": n}
        facts |= step(n)
        seconds = sum(facts.get(phase, 0) for phase in (*PHASES, "disk"))
        events.append({"kind": "step", "step": n, "seconds": seconds} | facts)
        cpu = {"time": n, "cpu_seconds": 4 * n, "cores": 8, "machine_cpu_seconds": 5 * n}
        events.append({"kind": "readings", "step": n} | cpu | HEALTHY_GPU | reading(n))
    return trace_of("synthetic", [*events, *extra])


def two_devices(seconds, exchange=(0.01, 0.01), tokens=(500, 500)):
    return {"device_seconds": seconds, "device_exchange": exchange, "device_tokens": tokens}


def offloading(wait, weights=8e9, activations=0):
    return {"passes": 1.0, "disk": wait, "weight_traffic": weights, "activation_traffic": activations}


def causes(report_findings):
    return [finding.cause for finding in report_findings]


FAULTS = [
    ("memory-spill", {"step": lambda n: {"memory_bytes": 27e9}}),
    ("memory-spill", {"reading": lambda n: {"gpu_memory_busy": 0.02}}),
    ("memory-spill", {"reading": lambda n: {"swap_in_bytes": n * 2e8}}),
    ("memory-growth", {"step": lambda n: {"memory_bytes": 3e9 + n * 1e8}}),
    ("throttled", {"reading": lambda n: {"gpu_throttle": 0x40, "gpu_clock": 1100}}),
    ("throttled", {"reading": lambda n: {"thermal_pressure": 2}}),
    ("throttled", {"reading": lambda n: {"power_mode": 1}}),
    ("contention", {"reading": lambda n: {"cpu_seconds": 2 * n, "cpu_wait_seconds": 2 * n}}),
    ("contention", {"reading": lambda n: {"cpu_seconds": 2 * n, "machine_cpu_seconds": 8 * n}}),
    ("data-starved", {"step": lambda n: {"data": 0.7}}),
    ("disk-bound", {"step": lambda n: offloading(wait=2.0)}),
    ("padding", {"step": lambda n: {"padding": 900}}),
    ("optimizer-overhead", {"step": lambda n: {"update": 1.5}}),
    ("straggler", {"step": lambda n: two_devices((0.3, 0.9))}),
    ("straggler", {"step": lambda n: two_devices((0.9, 0.0), tokens=(1000, 0))}),
    ("network-bound", {"step": lambda n: two_devices((0.9, 0.9), exchange=(2.0, 2.0)) | {"exchange": 2.0}}),
    ("slept", {"extra": [{"kind": "sleep", "step": 40, "seconds": 9000}]}),
    ("validation-overhead", {"extra": [{"kind": "validation", "step": n, "seconds": 5} for n in range(0, 100, 10)]}),
    ("checkpoint-overhead", {"extra": [{"kind": "save", "step": n, "seconds": 5} for n in range(0, 100, 10)]}),
]


@pytest.mark.parametrize(("cause", "fault"), FAULTS, ids=[cause for cause, _ in FAULTS])
def test_each_cause_on_a_synthetic_trace(cause, fault):
    [finding] = findings(synthetic(**fault))
    assert finding.cause == cause
    assert any(character.isdigit() for character in finding.evidence)
    assert finding.fix


@pytest.mark.parametrize(("cause", "fault"), FAULTS, ids=[cause for cause, _ in FAULTS])
def test_merging_the_steps_of_a_long_run_changes_no_finding(cause, fault, monkeypatch):
    [expected] = findings(synthetic(**fault))
    monkeypatch.setattr(buckets, "MAX_BUCKETS", 32 if cause == "memory-growth" else 8)
    trace = synthetic(**fault)
    assert max(map(len, (trace.spans, trace.readings, trace.validations, trace.saves))) <= buckets.MAX_BUCKETS
    [finding] = findings(trace)
    assert (finding.cause, finding.fix) == (cause, expected.fix)
    assert finding.seconds_lost == pytest.approx(expected.seconds_lost)
    if cause != "memory-growth":  # Its quarters end where the spans do.
        assert finding.evidence == expected.evidence


def test_a_larger_batch_is_advised_only_where_it_hides_the_disk():
    assert findings(synthetic(step=lambda n: offloading(wait=0.1))) == []

    [finding] = findings(synthetic(step=lambda n: offloading(wait=3.0)))
    assert finding.seconds_lost == pytest.approx(300)
    assert "8.00 GB in each step, at 2.00 GB a second" in finding.evidence
    # Reading takes four times as long as computing, and half of it must fit into the forward pass.
    assert "--batch-size 48," in finding.fix
    assert all(advice in finding.fix for advice in ("--quant-bits 4", "--memory-limit", "HOMESPUN_CACHE"))

    [finding] = findings(synthetic(step=lambda n: offloading(wait=3.0, activations=8e9)))
    assert "--batch-size" not in finding.fix
    [finding] = findings(synthetic(step=lambda n: offloading(wait=3.0, weights=0, activations=8e9)))
    assert "--batch-size" not in finding.fix and "--quant-bits" not in finding.fix


def test_cores_that_wait_for_the_disk_are_not_taken_for_contention():
    def busy_machine(n):
        return {"time": 4.11 * n, "cpu_seconds": 4.4 * n, "machine_cpu_seconds": 30 * n}

    assert causes(findings(synthetic(step=lambda n: offloading(wait=3.0), reading=busy_machine))) == ["disk-bound"]


def test_stragglers_that_take_turns_are_found_in_a_long_run(monkeypatch):
    monkeypatch.setattr(buckets, "MAX_BUCKETS", 8)
    [finding] = findings(synthetic(step=lambda n: two_devices((0.3, 0.9) if n % 4 else (0.9, 0.3))))
    assert "Process 1 finished last in 75% of steps" in finding.evidence
    assert finding.seconds_lost == pytest.approx(30)


def test_a_long_run_is_read_in_little_memory_and_keeps_its_spike(monkeypatch):
    monkeypatch.setattr(buckets, "MAX_BUCKETS", 16)
    steps = range(1, 5001)
    cost = {"tokens": 10, "seconds": 0.5, "memory_bytes": 1e9}
    records = ({"step": n, "loss": 9.0 if n == 777 else 1.0} | cost for n in steps)
    events = ({"kind": kind, "step": n} | cost for n in steps for kind in ("step", "readings", "validation", "save"))
    tracemalloc.start()
    try:
        losses = read_curves(records, ["loss"])["loss"]
        trace = trace_of("long", events)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 * len(steps)
    assert (losses.tokens[-1], losses.highest.max()) == (50_000, 9.0)
    assert (trace.timed_steps, trace.timed_saves, trace.tokens_per_second) == (5000, 5000, 20)


def test_fewer_threads_are_advised_only_where_there_are_several():
    trace = synthetic(reading=lambda n: {"cpu_seconds": 2 * n, "cpu_wait_seconds": 2 * n})
    assert "OMP_NUM_THREADS=2" in findings(trace)[0].fix
    trace.start["threads"] = 1
    assert findings(trace)[0].fix == "Stop the other programs."


def test_healthy_synthetic_traces_get_none():
    def memory_that_levels_off(n):
        return {"memory_bytes": min(n, 10) * 1e9} | two_devices((0.85, 0.9))

    for seed in range(10):
        assert findings(synthetic(step=memory_that_levels_off, seed=seed)) == []


def test_the_costliest_comes_first():
    trace = synthetic(step=lambda n: {"data": 0.5}, extra=[{"kind": "sleep", "step": 3, "seconds": 70}])
    assert causes(findings(trace)) == ["slept", "data-starved"]


def test_a_machine_with_an_idle_gpu_or_the_reference_blas(monkeypatch):
    def examine(name, flops=1e11):
        return list(machines.device_findings(Device(name, "", "torch", "cpu", 0), Roofline(flops, 1, 1), "float32"))

    monkeypatch.setattr(machines, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(machines.cuda, "nvidia_gpu_count", lambda: 0)
    assert examine("cpu") == examine("mlx:cpu") == []
    assert causes(examine("mlx:cpu", flops=2e9)) == ["slow-blas"]

    monkeypatch.setattr(machines.cuda, "nvidia_gpu_count", lambda: 1)
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    [finding] = examine("cpu")
    assert finding.cause == "wrong-device"
    assert "pip install" in finding.fix

    monkeypatch.setattr(machines, "under_rosetta", lambda: True)
    assert "Rosetta" in examine("cpu")[0].evidence


def test_probes_read_made_up_tools_and_survive_broken_ones(monkeypatch):
    outputs = {"notifyutil": "com.apple.system.thermalpressurelevel 1\n", "pmset": " lowpowermode         1\n"}
    monkeypatch.setattr(
        probes, "command_output", lambda command: outputs.get(command.split()[0].rpartition("/")[2], "")
    )
    assert probes.mac_readings() == {"thermal_pressure": 1, "power_mode": 1}
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "cpu_seconds" in probes.take_readings("some-gpu")


@pytest.mark.cuda
def test_a_real_gpu_gives_readings():
    from homespun.hardware.devices import find_device

    assert HEALTHY_GPU.keys() <= probes.take_readings(find_device("cuda:0").serial).keys()


@pytest.mark.metal
def test_a_real_mac_gives_readings():
    assert "thermal_pressure" in probes.take_readings()


class FakeTime:
    """Stands in for the `time` module. It moves only when told to, and by a millisecond whenever the trainer looks."""

    def __init__(self):
        self.awake = 0.0
        self.asleep = 0.0

    def time(self):
        if threading.current_thread() is threading.main_thread():
            self.awake += 0.001
        return self.awake + self.asleep

    def process_time(self):
        return self.awake

    monotonic = process_time


@pytest.fixture
def clock(monkeypatch):
    fake = FakeTime()
    monkeypatch.setattr(monitor, "time", fake)
    return fake


def on_each_batch(monkeypatch, action):
    """Call `action` whenever the trainer loads a step's rows."""
    load = TextDataset.step

    def act_then_load(*arguments):
        action()
        return load(*arguments)

    monkeypatch.setattr(TextDataset, "step", act_then_load)


@pytest.mark.parametrize("device", CPUS)
def test_a_run_accounts_for_its_time(device, cli, clock):
    train(device=device, eval_every=2)
    steps = [event for event in read_metrics(Path("runs/run/health.jsonl")) if event["kind"] == "step"]
    assert [event["step"] for event in steps] == [1, 2, 3, 4, 5, 6]
    for event in steps:
        assert min(event["data"], event["passes"], event["update"]) > 0
        assert sum(event[phase] for phase in PHASES) <= event["seconds"] + 1e-5

    # The doctor leaves out the first step, and the last validation.
    [run] = json.loads(cli("doctor", "run", "--json")[1])["runs"]
    assert run["tokens_per_second"] == pytest.approx(5 * 128 / sum(column(key="seconds")[1:]), rel=0.01)
    assert run["seconds"]["validation"] == pytest.approx(sum(column(key="val_seconds")[:-1]), abs=1e-4)
    assert run["ceiling"]["phases"]["passes"]["bound"] != "bandwidth"
    assert 0 < run["ceiling"]["utilisation"] < 1
    assert run["ceiling"]["beaten"] or run["ceiling"]["most_gain"] > 1  # The clock is made up, and the peak is real.
    assert "FLOP/s" in cli("doctor", "run")[1]


def test_a_roofline_that_a_run_beats_is_timed_again(cli, monkeypatch, tmp_path):
    busy = Roofline(1e3, 1e3, 1e3)
    idle = Roofline(1e15, 1e15, 1e15)
    timings = iter([busy, idle])
    monkeypatch.setenv("HOMESPUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(roofline, "measure", lambda device, precision: next(timings))
    train(device=QUICK, steps=3)
    assert roofline.measured_roofline(find_device(QUICK), "float32") == idle

    ceiling = homespun.doctor("run").runs[0].ceiling
    assert ceiling["beaten"] and ceiling["utilisation"] <= 1 and ceiling["most_gain"] is None
    for phase in ceiling["phases"].values():
        assert phase["flops_per_second"] <= ceiling["flops_per_second"]
        assert phase["bytes_per_second"] <= ceiling["bytes_per_second"]
    assert "The run beat the measured peak" in cli("doctor", "run")[1]

    train("later", device=QUICK, steps=3)  # There is no third timing for it to take.
    assert not homespun.doctor("later").runs[0].ceiling["beaten"]


def test_a_sleep_is_found_and_left_out_of_the_steps(clock, monkeypatch):
    sleeps = iter([0, 0, 0, 3600])

    def sleep_once():
        clock.asleep += next(sleeps, 0)

    on_each_batch(monkeypatch, sleep_once)
    train()
    [finding] = [finding for finding in homespun.doctor("run").findings if finding.cause == "slept"]
    assert finding.seconds_lost == pytest.approx(3600, abs=1)
    assert max(column(key="seconds")) < 1
    assert f"slept at step {finding.step}" in homespun.plot("run", out_path="run.svg").read_text()


@pytest.mark.slow
@pytest.mark.mlx
@posix
def test_a_suspended_live_run():
    process = start("train", *flags(**TINY | {"device": "mlx:cpu", "steps": 10**5}, name="run"))
    try:
        wait_for_step(process, 5)
        process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        wait_for_step(process, len(column()) + 3)
        [finding] = [finding for finding in homespun.doctor("run").findings if finding.cause == "slept"]
    finally:
        process.kill()
    assert finding.seconds_lost > 2.5


def test_train_warns_once(clock, monkeypatch, caplog):
    def load_slowly():
        clock.awake += 1

    on_each_batch(monkeypatch, load_slowly)
    train(steps=45, layers=1, eval_every=0)  # The trainer reviews its steps every 20 seconds, and so twice.
    assert caplog.text.count("data-starved") == 1


@pytest.mark.parametrize(
    ("device", "trace", "operator"), [("cpu", "trace.json", "aten::"), ("mlx:cpu", "graph.dot", "Matmul")]
)
def test_profile(device, trace, operator):
    train("plain", device=device, layers=1)
    train(device=device, layers=1, profile=True)
    assert operator in Path("runs/run/profile", trace).read_text()
    assert operator in Path("runs/run/profile/table.txt").read_text()
    assert column() == column("plain")


def test_two_of_our_runs(clock):
    train("short", steps=3)
    train("long", steps=3, seq_len=64)
    report = homespun.doctor("short", "long")
    assert report.comparison.changed["seq_len"] == [32, 64]
    assert report.comparison.tokens_per_step_ratio == 2
    [finding] = [finding for finding in report.findings if finding.cause == "more-tokens-per-example"]
    assert "--seq-len 32" in finding.fix


def llama_factory(name, seconds, tokens, **settings):
    """Write a log with a line every ten steps. `seconds` are the times between lines, and `tokens` an example's."""
    Path(name).mkdir()
    usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "output_dir": name}
    Path(name, "sft.yaml").write_text(yaml.safe_dump(usual | settings))
    with Path(name, "trainer_log.jsonl").open("w") as file:
        for line in range(1, len(seconds) + 1):
            row = {"current_steps": 10 * line, "total_steps": 900, "loss": 1.0, "total_tokens": line * 80 * tokens}
            file.write(json.dumps(row | {"elapsed_time": str(timedelta(seconds=sum(seconds[:line])))}) + "\n")
    return name


def test_a_sleep_in_another_trainers_log_but_not_a_lasting_slowdown():
    report = homespun.doctor(llama_factory("night", [50, 40, 41, 39, 100_040, 40, 42, 38], 500))
    [finding] = report.findings
    assert (finding.cause, finding.basis, finding.step) == ("slept", "inferred", 50)
    assert report.runs[0].tokens_per_second == pytest.approx(1000, rel=0.05)
    assert report.runs[0].unknown
    [finding] = homespun.doctor(llama_factory("collapse", [40] * 6 + [900] * 6, 500)).findings
    assert finding.cause == "memory-spill"


def test_a_pair_of_logs():
    first = llama_factory("first", [40, 42, 39, 41], 500, cutoff_len=512)
    report = homespun.doctor(first, llama_factory("second", [900, 1000, 950], 1000, cutoff_len=4096, eval_steps=200))
    assert causes(report.findings) == ["memory-spill", "more-tokens-per-example"]
    assert report.comparison.tokens_per_example_ratio == 2
    assert "cutoff_len: 512" in report.findings[0].fix
    assert "Evaluation is not the cause" in report.comparison.explanation[-1]
    no_spill = homespun.doctor(first, llama_factory("third", [90, 92, 91], 1000, cutoff_len=4096))
    assert causes(no_spill.findings) == ["more-tokens-per-example"]


@pytest.mark.slow
def test_a_log_that_the_transformers_trainer_wrote():
    import transformers
    from support import reference_model

    rows = [{"input_ids": list(range(16)), "labels": list(range(16))}] * 8
    options = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1, "include_num_input_tokens_seen": "all"}
    arguments = transformers.TrainingArguments("theirs", max_steps=6, use_cpu=True, report_to="none", **options)
    trainer = transformers.Trainer(reference_model(), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    [run] = homespun.doctor("theirs").runs
    assert (run.trainer, run.steps) == ("transformers", 6)
    assert run.tokens_per_second * run.seconds_per_step == pytest.approx(128)
    assert run.seconds["validation"] == pytest.approx(
        sum(row.get("eval_runtime", 0) for row in trainer.state.log_history)
    )


def test_a_transformers_log():
    history = []
    for step in range(1, 7):  # A step takes two seconds, and a validation after every third takes one.
        runtime = 2 * step + (step - 1) // 3
        history.append({"step": step, "loss": 1.0, "train_runtime": runtime, "num_input_tokens_seen": 128 * step})
        if step % 3 == 0:
            history.append({"step": step, "eval_loss": 1.0, "eval_runtime": 1.0})
    Path("trainer_state.json").write_text(json.dumps({"max_steps": 6, "log_history": history}))
    [run] = homespun.doctor("trainer_state.json").runs
    assert (run.trainer, run.steps, run.tokens_per_second, run.seconds["validation"]) == ("transformers", 6, 64, 2)


@pytest.mark.mlx
def test_mlx_lms_console_old_and_new(capsys):
    from mlx_lm.cli_ui import TrainUI

    with TrainUI(60) as console:
        for step in range(10, 61, 10):
            console.report_val(step, 2.0, 15.0)
            console.report_train(step, 2.0, 1200.0, step * 2400)
    Path("new.log").write_text(capsys.readouterr().out, encoding="utf-8")
    lines = []
    for step in range(10, 121, 10):
        rate = 0.5
        if step % 20 == 0:
            lines.append(f"Iter {step}: Val loss 2.100, Val took 30.000s")
            rate = 5.0  # Old versions timed the report after a validation over one step, not ten.
        lines.append(
            f"Iter {step}: Train loss 2.0, Learning Rate 1.000e-05, It/sec {rate}, "
            f"Tokens/sec {rate * 2400}, Peak mem 3.1 GB"
        )
    Path("old.log").write_text("\n".join(lines))
    for name in ("new.log", "old.log"):
        report = homespun.doctor(name)
        assert report.runs[0].tokens_per_second == pytest.approx(1200)
        assert causes(report.findings) == ["validation-overhead"]
        assert "--steps-per-eval" in report.findings[0].fix


def test_mlx_pretrains_log():
    lines = (f"Step {step}: loss=5.0e+00 | tok/s=2.50K | toks=500 | lr=1e-2\n" for step in range(40))
    Path("log.txt").write_text("Total steps: 100\n" + "".join(lines))
    report = homespun.doctor(".")
    assert report.findings == []
    assert report.runs[0].trainer == "mlx-pretrain"
    assert report.runs[0].tokens_per_second == pytest.approx(2500)


@pytest.mark.mlx
def test_the_machine(cli):
    status, out, _ = cli("doctor", "--json")
    devices = json.loads(out)["devices"]
    assert status == 0
    assert {"cpu", "mlx:cpu"} <= {device["device"] for device in devices}
    assert all(device["flops_per_second"] > 0 and device["budget_bytes"] > 0 for device in devices)


@pytest.mark.parametrize("name", ["corpus.jsonl", "absent"])
def test_what_is_no_run_and_no_log_is_refused(name, cli):
    assert cli("doctor", name)[0] == 2
