"""The run folder, and stopping and resuming."""

import errno
import math
import signal
from pathlib import Path

import numpy as np
import pytest
from support import (
    CPUS,
    QUICK,
    TINY,
    assert_same_run,
    checkpoint,
    column,
    flags,
    interrupt,
    metrics,
    posix,
    start,
    train,
    wait_for_step,
)

import homespun
from homespun.backends.torch.engine import TorchEngine
from homespun.runs.folder import RunFolder


def saved_steps(name="run"):
    return sorted(RunFolder.named(name).checkpoints.paths())


@pytest.mark.pictures
def test_the_run_folder(capfd):
    result = train(eval_every=4, init="random")
    assert capfd.readouterr().out == ""
    assert {"config.yaml", "metrics.jsonl", "tokenizer", "checkpoints", "loss.png"} <= {
        p.name for p in result.path.iterdir()
    }
    assert [row["step"] for row in metrics()] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in metrics(key="val_loss")] == [4, 6]
    assert all(row["tokens"] == 128 and row["seconds"] > 0 and row["memory_bytes"] > 1e7 for row in metrics())
    assert column()[0] == pytest.approx(math.log(300), abs=0.3)
    assert (result.steps, result.tokens, result.val_loss) == (6, 768, column(key="val_loss")[-1])


def test_its_config_repeats_a_run():
    train()
    homespun.train(config="runs/run/config.yaml", name="again")
    assert_same_run("run", "again")


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize("stop", [3, 4, 9])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(device, stop):
    settings = {"device": device, "steps": 9, "warmup": 5, "eval_every": 4, "batch_size": 10, "micro_batch": 4}
    train("unbroken", **settings)
    interrupt(stop, **settings)
    assert checkpoint().state.step == stop
    train(**settings)
    assert_same_run("unbroken", "run")


@pytest.mark.parametrize(("first", "second"), [CPUS, CPUS[::-1]])
def test_resumes_on_the_other_back_end(first, second):
    train("unbroken")
    interrupt(3, device=first)
    train(device=second, micro_batch=1, eval_every=5)
    assert checkpoint().state.execution["micro_batch"] == 1
    assert [row["step"] for row in metrics(key="val_loss")] == [5, 6]
    np.testing.assert_allclose(column(), column("unbroken"), atol=1e-4)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_real_signals(name):
    number, settings = getattr(signal, name), {"steps": 70, "save_every": 7, "device": QUICK}
    process = start("train", *flags(**TINY | settings, name="run"))
    wait_for_step(process, 16)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(homespun.InputError, match="another process"):
        train(**settings)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == {signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGKILL: -9}[number]
    if number != signal.SIGKILL:
        assert checkpoint().state.step == metrics()[-1]["step"] < 70
    train(**settings), train("unbroken", **settings)
    assert_same_run("unbroken", "run")


@pytest.mark.parametrize(
    "change", [{"lr": 0.5}, {"seed": 3}, {"steps": 7}, {"width": 64}, {"batch_size": None}], ids=str
)
def test_a_changed_setting_is_refused_by_name(change):
    interrupt(3)
    with pytest.raises(homespun.InputError, match=f"{next(iter(change))} was"):
        train(**change)
    assert saved_steps() == [3]


def test_data_may_move_but_not_change():
    interrupt(3)
    Path("moved.jsonl").write_text(Path("corpus.jsonl").read_text())
    Path("corpus.jsonl").write_text(Path("corpus.jsonl").read_text().replace("wool", "wood", 1))
    with pytest.raises(homespun.InputError, match="content of data"):
        train()
    assert train(data="moved.jsonl").steps == 6


def test_a_resume_keeps_the_defaults_it_began_with(monkeypatch):
    from homespun.settings.presets import pretraining_defaults

    train("unbroken")
    interrupt(3)
    monkeypatch.setattr(
        "homespun.training.resolve.pretraining_defaults", lambda *s: pretraining_defaults(*s) | {"lr": 1.0}
    )
    train()
    assert_same_run("unbroken", "run")


def test_a_finished_run_is_left_alone_and_overwrite_moves_it_aside():
    train()
    before = Path("runs/run/metrics.jsonl").read_bytes()
    assert train().steps == 6
    train(steps=2, overwrite=True)
    assert Path("runs/run.old-1/metrics.jsonl").read_bytes() == before
    assert len(column()) == 2


def test_keeps_the_last_two_and_the_best(monkeypatch):
    losses = iter([9.0, 3.0, 1.0, 2.0, 2.5, 2.2, 2.1])  # the first is for the dry run
    monkeypatch.setattr(TorchEngine, "score", lambda self, batch: (np.array([next(losses)]), np.array([True])))
    train(eval_every=1, save_every=1, init="random")
    assert saved_steps() == [2, 5, 6]


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(file, caplog):
    train("unbroken")
    interrupt(4, save_every=2)
    path = checkpoint().path / file
    content = bytearray(path.read_bytes())
    content[content.index(b'"updates": 4') + 11 if file == "state.json" else -9] ^= 1
    path.write_bytes(content)
    train()
    assert "Falling back" in caplog.text
    assert_same_run("unbroken", "run")


@pytest.mark.parametrize("failing", [1, 30])
def test_a_full_disk_leaves_the_last_checkpoint_whole(failing, monkeypatch):
    train("unbroken")
    interrupt(2)
    dump, calls = TorchEngine.get_tensor, iter(range(1, 1000))

    def dump_until_full(self, name):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return dump(self, name)

    with monkeypatch.context() as patch, pytest.raises(homespun.HomespunError, match="No space"):
        patch.setattr(TorchEngine, "get_tensor", dump_until_full)
        train()
    assert [path.name for path in Path("runs/run/checkpoints").iterdir()] == ["step-0000002"]
    train()
    assert_same_run("unbroken", "run")


def poison(monkeypatch, steps):
    forward_backward, calls = TorchEngine.forward_backward, iter(range(1, 1000))
    monkeypatch.setattr(
        TorchEngine,
        "forward_backward",
        lambda e, b, scale: forward_backward(e, b, math.inf if next(calls) in steps else scale),
    )


def test_one_non_finite_step_is_skipped(monkeypatch):
    poison(monkeypatch, {3})
    train()
    assert [row["step"] for row in metrics(key="skipped")] == [3]
    assert checkpoint().state.updates == 5
    assert math.isfinite(column(key="val_loss")[-1])


def test_several_stop_the_run_and_keep_the_good_checkpoint(monkeypatch, cli):
    poison(monkeypatch, range(3, 100))
    status, _, err = cli("train", *flags(**TINY | {"steps": 20}, name="run", save_every=1))
    assert (status, saved_steps(), len(metrics())) == (1, [1, 2], 5)
    assert "step 2 is intact" in err


def test_minutes_end_on_time_with_the_decay_complete(monkeypatch):
    from types import SimpleNamespace

    clock = SimpleNamespace(now=0.0)
    forward_backward = TorchEngine.forward_backward

    def one_second(*arguments):
        clock.now += 1
        forward_backward(*arguments)

    monkeypatch.setattr(TorchEngine, "forward_backward", one_second)
    monkeypatch.setattr("homespun.training.monitor.Monitor.clock", lambda monitor: clock.now)
    settings = {"steps": None, "minutes": 0.5, "lr": 0.01, "warmup": 0.1}
    interrupt(12, **settings)
    clock.now += 3600  # time spent stopped does not count
    assert 28 <= train(**settings).seconds <= 30
    rates = column(key="lr")
    assert max(rates) == pytest.approx(0.01)
    assert rates[-1] == pytest.approx(0.0002)
    assert rates[-2] < 0.002


def test_lengths():
    assert train("tokens", steps=None, tokens="1k").steps == 8
    one = train("one", steps=None, batch_size=1, seq_len=256)
    three = train("three", steps=None, batch_size=1, seq_len=256, epochs=3)
    assert three.steps == 3 * one.steps > 9
