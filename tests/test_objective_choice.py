"""Which objective a run gets, and with which defaults."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from support import interrupt, metrics, tensors, write_rows

import homespun
from homespun.comparing.overlap import row_numbers
from homespun.data.kinds import CHAT
from homespun.errors import InputError
from homespun.runs.folder import RunFolder
from homespun.settings.schema import Settings
from homespun.training.datasets import stored_datasets
from homespun.training.objective_choice import choose
from homespun.training.resolve import resolve


@pytest.mark.parametrize(
    ("given", "unused"),
    [
        ({"beta": 0.2}, "beta"),
        ({"group_size": 4}, "group_size"),
        ({"max_new_tokens": 4}, "max_new_tokens"),
        ({"temperature": 0.5}, "temperature"),
        ({"objective": "sft", "reward": "exact"}, "reward"),
        ({"reward": "exact", "teacher": "base"}, "teacher"),
    ],
)
def test_an_objective_refuses_the_others_settings(given, unused):
    with pytest.raises(InputError, match=f"{unused} would have no effect: objective is"):
        choose(Settings(**given), CHAT)


@pytest.fixture
def files():
    write_model()
    write_chats()
    rows = [{"prompt": f"Who is {number}?", "chosen": "The weaver.", "rejected": "Nobody."} for number in range(30)]
    write_rows("pairs.jsonl", rows)
    write_rows("votes.jsonl", [{"prompt": "Who?", "completion": "Me.", "label": True}])


def resolved(**settings):
    return resolve(Settings(**settings))


@pytest.mark.parametrize(
    ("settings", "objective", "reason"),
    [
        ({"data": "chats.jsonl"}, "sft", "because the data holds chats"),
        ({"data": "pairs.jsonl"}, "dpo", "because the data holds pairs"),
        ({"data": "votes.jsonl"}, "kto", "because the data holds answers that are labelled"),
        ({"data": "pairs.jsonl", "objective": "KTO"}, "kto", "Each pair gives a good and a bad answer"),
        ({"data": "chats.jsonl", "reward": "exact"}, "grpo", "because reward is set"),
        ({"data": "chats.jsonl", "teacher": "base"}, "distill", "because teacher is set"),
        ({"objective": "orpo"}, "orpo", "as given"),
    ],
)
def test_the_default_follows_from_the_data_and_the_settings(files, settings, objective, reason):
    spec = resolved(model="base", **settings)
    assert spec.config.objective == objective
    assert reason in str(spec.choice)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "chats.jsonl", "objective": "dpo"}, "dpo needs pairs .* holds chats.* --objective sft"),
        ({"data": "votes.jsonl", "objective": "simpo"}, "simpo needs pairs .* --objective kto"),
        ({"data": "chats.jsonl", "objective": "kto"}, "kto needs answers that are labelled"),
        ({"data": "chats.jsonl", "objective": "grpo"}, "grpo needs --reward"),
        ({"data": "pairs.jsonl", "model": "2m"}, "2m is untrained. Give --model"),
        ({"data": "pairs.jsonl", "train_on": "all"}, "train_on would have no effect"),
    ],
)
def test_an_objective_that_does_not_fit_is_refused(files, settings, message):
    with pytest.raises(InputError, match=message):
        resolved(**{"model": "base"} | settings)


def test_a_continued_run_keeps_its_objective_only_on_the_same_kind_of_data(files):
    tune("first", data="pairs.jsonl", objective="orpo", beta=0.3, lr=0.01, batch_size=3, steps=1, eval_every=0)
    shutil.copy("pairs.jsonl", "more.jsonl")
    for same in (resolved(continue_from="first"), resolved(continue_from="first", data="more.jsonl")):
        assert (same.config.objective, same.config.beta, same.config.lr, same.config.batch_size) == (
            "orpo",
            0.3,
            0.01,
            3,
        )

    for change in ({"data": "chats.jsonl"}, {"data": "votes.jsonl"}, {"objective": "dpo"}):
        continued = resolved(continue_from="first", **change).config
        fresh = resolved(model="base", **{"data": "pairs.jsonl"} | change).config
        for key in ("objective", "beta", "lr", "batch_size", "steps", "epochs"):
            assert getattr(continued, key) == getattr(fresh, key)


@pytest.mark.slow
def test_another_objective_keeps_the_weights_and_the_held_out_rows_but_not_the_optimizer_state(files):
    tune("first", data="pairs.jsonl", columns="completion=chosen", lr=0.01, steps=2, eval_every=0)
    pace = {
        "objective": "dpo",
        "device": "cpu",
        "steps": 1,
        "lr": 1e-3,
        "batch_size": 4,
        "schedule": "constant",
        "warmup": 0,
    }
    homespun.train(continue_from="first", name="second", **pace)

    # Adam's first step moves each weight by the rate, and only a first one does.
    before, after = tensors("first"), tensors("second")
    moves = np.concatenate([np.abs(after[name] - before[name]).ravel() for name in before if ":" not in name])
    assert np.quantile(moves, [0.1, 1]) == pytest.approx(1e-3, rel=0.02)
    first, second = (row_numbers(stored_datasets(RunFolder.named(name)).val) for name in ("first", "second"))
    assert first == second and len(first) == 3

    comparison = homespun.compare("second", max_tokens=2, device="cpu")
    assert [model.name for model in comparison.models][-1] == "second"
    assert comparison.rows == 3


@pytest.mark.slow
def test_a_run_from_before_objectives_resumes_with_its_label_column_unused(files, monkeypatch):
    rows = [{"prompt": "Who?", "completion": "Me.", "label": label} for label in ("good", "bad")]
    with monkeypatch.context() as patch:
        patch.setattr("homespun.data.preferences._has_bad_labels", lambda *_: False)
        interrupt(1, tune, data=write_rows("old.jsonl", rows), steps=2)
    path = Path("runs/run/run.json")
    record = json.loads(path.read_text())
    del record["data_kind"], record["found_kind"], record["settings"]["objective"]
    path.write_text(json.dumps(record))
    assert tune(data="old.jsonl", steps=2).steps == 2
    assert all("kl" not in row for row in metrics())
