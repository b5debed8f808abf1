"""macOS fails a command buffer. The errors are injected, with the texts that MLX gives them."""

import signal
from pathlib import Path

import pytest
from support import TINY, assert_same_run, checkpoint, column, flags, train

import homespun
from homespun.errors import Stopped

pytestmark = pytest.mark.mlx

FAILED = "[METAL] Command buffer execution failed: "
WATCHDOG = FAILED + "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"
NO_MEMORY = FAILED + "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
TIMEOUT = FAILED + "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)"
SETTINGS = {"device": "mlx:cpu", "save_every": 2, "micro_batch": 4, "recompute": "off"}


@pytest.fixture
def fail(monkeypatch):
    """The given updates, counted over all restarts, damage the weights. The next call of `noticed` raises."""
    from homespun.backends.mlx.engine import MlxEngine

    def install(text, updates, noticed=("forward_backward", "synchronize"), then=lambda: None):
        count, pending = [0], []
        update = MlxEngine.optimizer_step

        def damaging_update(engine, rates):
            update(engine, rates)
            count[0] += 1
            if count[0] in updates:
                name = "model.norm.weight"
                engine.load_tensors([(name, 0 * engine.get_tensor(name))])
                pending.append(RuntimeError(text))
                then()

        def noticing(method):
            def call(*arguments):
                if pending:
                    raise pending.pop()
                return method(*arguments)

            return call

        monkeypatch.setattr(MlxEngine, "optimizer_step", damaging_update)
        for name in noticed:
            monkeypatch.setattr(MlxEngine, name, noticing(getattr(MlxEngine, name)))

    return install


@pytest.mark.parametrize(
    ("update", "noticed", "origin"),
    [
        (1, "forward_backward", "the first step"),
        (3, "forward_backward", "step 2"),
        (3, "loss_and_grad_norm", "step 2"),
        (4, "synchronize", "step 2"),  # just before a save
        (6, "score", "step 4"),
    ],
)
def test_the_watchdog_costs_only_the_steps_since_the_checkpoint(fail, caplog, update, noticed, origin):
    train("unbroken", **SETTINGS)
    fail(WATCHDOG, [update], [noticed])
    train(**SETTINGS)
    assert_same_run("run", "unbroken")
    assert "Let the display sleep" in caplog.text and f"{origin} (1 of 5)" in caplog.text


def test_out_of_memory_is_not_redone_on_the_damaged_weights(fail):
    train("unbroken", **SETTINGS)
    fail(NO_MEMORY, [3])
    train(**SETTINGS)
    assert column() == pytest.approx(column("unbroken"), rel=1e-4)
    assert checkpoint().state.execution != checkpoint("unbroken").state.execution


def test_faults_are_not_counted_while_the_run_gets_on(fail):
    settings = SETTINGS | {"save_every": None, "restarts": 1}
    train("unbroken", **settings)
    fail(TIMEOUT, [2, 4, 6, 8])
    train(**settings)
    assert_same_run("run", "unbroken")


def test_a_run_that_cannot_get_on_stops_and_resumes(fail, cli):
    train("unbroken", **SETTINGS)
    fail(NO_MEMORY.replace("Insufficient Memory", "Ignored (for causing prior/excessive GPU errors)"), [3, 4, 5])
    status, _, errors = cli("train", *flags(**TINY | SETTINGS, name="run", restarts=2))
    assert status == 1 and "excessive GPU errors" in errors and "same command resumes" in errors
    assert "unexpected" not in errors and checkpoint().state.step == 2
    train(**SETTINGS)
    assert_same_run("run", "unbroken")


def test_a_signal_neither_saves_damaged_weights_nor_restarts(fail):
    fail(WATCHDOG, [3], ["synchronize"], then=lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped):
        train(**SETTINGS)
    assert checkpoint().state.step == 2


def test_other_commands_name_the_cause(cli, monkeypatch):
    def generate(*arguments, **options):
        raise RuntimeError(WATCHDOG)

    train(**SETTINGS)
    monkeypatch.setattr("homespun.inference.scheduler.Scheduler.step", generate)
    status, _, errors = cli("generate", "--run", "run", "--prompt", "The", "--device", "mlx:cpu")
    assert status == 1 and "Let the display sleep" in errors and "unexpected" not in errors


FAIL_ONCE = """
import os, sys
if any(argument.endswith("training.worker") for argument in sys.orig_argv):
    from homespun.training.trainer import Trainer

    def train_step(self, profiled, step=Trainer.train_step):
        if self.state.step == 3 and not os.path.exists("failed"):
            open("failed", "w").close()
            raise RuntimeError({text!r})
        return step(self, profiled)

    Trainer.train_step = train_step
"""


@pytest.mark.slow
def test_a_cluster_restarts_its_workers(monkeypatch, tmp_path, caplog):
    Path("sitecustomize.py").write_text(FAIL_ONCE.format(text=WATCHDOG))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    train("unbroken", **SETTINGS)
    homespun.train(**TINY | SETTINGS | {"name": "run", "device": "mlx:cpu,mlx:cpu"})
    assert "Let the display sleep" in caplog.text
    assert column() == pytest.approx(column("unbroken"), rel=1e-4)
