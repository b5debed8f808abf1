"""The reference is the model as the run began. Its log-probabilities are computed once, and stored."""

import math
import signal
from pathlib import Path

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from preference_support import prefer
from support import CPUS, assert_same_run, column, interrupt

import homespun
from homespun.objectives import reference
from homespun.objectives.reference import StoredReference
from homespun.training.policy import TrainedPolicy

LOG_2 = pytest.approx(math.log(2), abs=1e-5)
STORED = Path("runs/run/reference.bin")
LONGER = {"rows": 18, "batch_size": 3, "steps": 5}


@pytest.fixture(autouse=True)
def base(workplace, monkeypatch):
    write_model()
    write_chats()
    monkeypatch.setattr(reference, "CHUNK_TOKENS", 300)


@pytest.fixture
def scored(monkeypatch):
    """The number of examples in each chunk that has been scored for a reference."""
    counts = []
    score = StoredReference._score

    def counting(self, examples):
        counts.extend([len(examples)] if examples else [])
        score(self, examples)

    monkeypatch.setattr(StoredReference, "_score", counting)
    return counts


def from_an_adapter():
    tune("first", lr=0.01, steps=2, eval_every=0)
    homespun.export(run="first", format="adapter", out_path="adapter")
    return {"adapter": "adapter"}


def from_a_run(**settings):
    tune("first", lr=0.01, steps=2, eval_every=0, **settings)
    return {"continue_from": "first"}


def on_top_of_a_run():
    tune("first", lr=0.01, steps=2, eval_every=0)
    return {"model": "first"}


def slow(start):
    return pytest.param(start, marks=pytest.mark.slow)


STARTS = {
    "qlora": lambda: {"method": "qlora"},
    "bfloat16": lambda: {"method": "full", "weight_storage": "bfloat16", "precision": "bfloat16"},
    "offloaded": lambda: {"method": "full", "offload": "on", "precision": "bfloat16"},
    "streamed": lambda: {"offload": "on"},
    "adapter": from_an_adapter,
    "model": on_top_of_a_run,
    "continued": from_a_run,
    "continued-ema": lambda: from_a_run(method="full", average=0.9),
}
QUICK_STARTS = ("adapter", "continued-ema")


@pytest.mark.parametrize("device", [CPUS[0], slow(CPUS[1])])
@pytest.mark.parametrize("start", [start if start in QUICK_STARTS else slow(start) for start in STARTS])
def test_a_lost_reference_is_computed_again_from_the_first_weights(start, device, caplog):
    settings = STARTS[start]() | LONGER | {"device": device, "steps": 3}
    prefer("whole", **settings)
    assert column("whole")[0] == (pytest.approx(math.log(2), abs=0.02) if "precision" in settings else LOG_2)

    interrupt(1, prefer, **settings)
    homespun.clean("run", yes=True)
    STORED.write_bytes(STORED.read_bytes()[:-1] + b"?")
    prefer(**settings)
    assert "reference.bin is damaged" in caplog.text
    assert STORED.read_bytes() == Path("runs/whole/reference.bin").read_bytes()
    assert_same_run("whole", "run")


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_resume_scores_nothing_again(objective, scored):
    prefer("whole", objective, **LONGER)
    interrupt(2, prefer, objective=objective, **LONGER)
    scored.clear()
    prefer(objective=objective, **LONGER)
    assert not scored
    assert_same_run("whole", "run")


def test_a_stop_during_the_pass_keeps_what_was_scored(scored, monkeypatch):
    prefer("whole", **LONGER | {"val_tokens": 100})
    chunks = scored.copy()
    scored.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop = TrainedPolicy.stop_if_asked
        patch.setattr(TrainedPolicy, "stop_if_asked", lambda policy: (signal.raise_signal(signal.SIGINT), stop(policy)))
        prefer(**LONGER | {"val_tokens": 100})
    assert 0 < len(scored) < len(chunks)
    prefer(**LONGER | {"val_tokens": 100})
    assert scored == chunks
    assert_same_run("whole", "run")


def test_other_settings_after_a_stop_in_the_pass_start_anew(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoredReference, "cover", lambda *_: signal.raise_signal(signal.SIGINT))
        prefer(eval_every=0)
    assert STORED.exists()
    prefer(method="qlora", steps=1)
    assert column() == [LOG_2]


def test_only_the_rows_that_the_run_uses_are_scored(scored):
    prefer(rows=200, batch_size=3, steps=2, val_tokens=1)
    assert sum(scored) == 2 * (2 * 3 + 1)


def test_a_run_by_the_clock_scores_a_little_ahead(scored, monkeypatch):
    settings = {"rows": 200, "batch_size": 2, "val_tokens": 1, "method": "full", "lr": 1e-4}
    monkeypatch.setattr("homespun.training.clock.RunClock.learning_rate", lambda _, step, __: (1e-4, step == 7))
    prefer("steps", steps=7, **settings)
    scored.clear()
    prefer("minutes", steps=None, minutes=5, **settings)
    assert sum(scored) == 2 * (10 * 2 + 1)
    np.testing.assert_allclose(column("minutes"), column("steps"), atol=1e-4)


def test_a_continued_dpo_run_has_a_new_reference():
    prefer("first", steps=2)
    assert column("first", "val_loss")[-1] < 0.6
    prefer(continue_from="first", steps=1)
    assert column() == [LOG_2]
    assert list(Path("runs/run/parent/checkpoints").iterdir())
    homespun.clean("run", yes=True)  # It has finished, so it will not need its first weights again.
    assert not list(Path("runs/run/parent/checkpoints").iterdir())
