"""A run keeps what it depends on, and what it says about itself is true."""

import gc
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from support import CPUS, assert_same_run, column, engine_for, interrupt, reference_model, train

import homespun
from homespun.data.batching import Batch, Example
from homespun.loading.sources import open_model
from homespun.runs.folder import RunFolder


def child(name="child", **settings):
    return tune(name, **{"model": "parent", "data": "corpus.jsonl", "seq_len": 32} | settings)


def parent(**settings):
    return train("parent", **{"save_every": 1, "eval_every": 0} | settings)


def loss_of(name):
    return homespun.eval(name, "corpus.jsonl", max_rows=5).loss


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_outlives_the_run_that_it_was_tuned_from(method):
    interrupt(2, parent)
    child("unbroken", method=method)
    child("grandchild", model="unbroken", steps=1)
    interrupt(2, child, method=method)
    before = loss_of("child"), loss_of("grandchild")
    parent()
    assert 2 not in RunFolder.named("parent").checkpoints.paths()
    shutil.rmtree("runs/parent")
    assert loss_of("child") == before[0]
    child(method=method)
    assert_same_run("unbroken", "child")
    shutil.rmtree("runs/unbroken")
    assert loss_of("grandchild") == before[1]


def test_a_run_without_a_copy_of_its_base_survives_a_resume_and_an_overwrite_of_it():
    interrupt(2, parent)
    child(steps=1)
    shutil.rmtree("runs/child/base")  # as an earlier release left it
    before = loss_of("child")
    parent()
    assert loss_of("child") == before
    parent(overwrite=True, seed=1, steps=2)
    assert loss_of("child") == before


def test_a_checkpoint_is_not_pruned_while_it_is_read():
    interrupt(2, parent)
    model = open_model("parent")
    interrupt(5, parent)
    assert sorted(RunFolder.named("parent").checkpoints.paths()) == [2, 4, 5]
    assert len(dict(model.tensors())) == len(model.model_spec.tensors)
    del model
    gc.collect()
    parent()
    assert sorted(RunFolder.named("parent").checkpoints.paths()) == [5, 6]


def test_the_advice_after_stopping_an_overwrite_is_true(caplog):
    caplog.set_level("INFO", "homespun")
    train(steps=1)
    interrupt(2, overwrite=True)
    assert "The same command without --overwrite continues" in caplog.text
    steps = []
    train(on_record=lambda record: steps.append(record["step"]))
    assert steps[0] == 3


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text('{"eos_token": "<|im_end|>"}')])
def test_a_damaged_tokenizer_is_refused(damage):
    write_model()
    write_chats()
    interrupt(1, tune)
    damage(Path("runs/run/tokenizer/tokenizer_config.json"))
    for use in (tune, lambda: homespun.generate("run", "Who?")):
        with pytest.raises(homespun.InputError, match=r"tokenizer_config\.json is missing or has changed"):
            use()


def test_time_suspended_does_not_count_towards_minutes(monkeypatch):
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    fake = SimpleNamespace(time=lambda: clock.wall, process_time=lambda: clock.cpu, monotonic=time.monotonic)
    monkeypatch.setattr("homespun.training.monitor.time", fake)

    def pass_time(record):
        clock.wall += 3600 if record["step"] == 3 else 1

    run = train(steps=None, minutes=0.2, eval_every=0, on_record=pass_time)
    assert 12 <= run.steps <= 15
    assert column(key="lr")[-2] < max(column(key="lr")) / 3  # it decayed, and did not just drop at the last step


@pytest.mark.parametrize("device", CPUS)
def test_a_tie_is_not_a_hit(device):
    model = reference_model()
    model.lm_head.weight.data.zero_()
    row = np.arange(33, dtype=np.int32)
    _, hits = engine_for(model, device).score(Batch.of([Example(row[1:], row[:-1])]))
    assert len(hits) == 32 and not hits.any()


@pytest.mark.parametrize(("lr", "warns"), [(100, True), (1e-7, True), (0.002, False)])
def test_a_run_that_ends_no_better_says_so(lr, warns, caplog):
    train(lr=lr, steps=8, tie_embeddings=True)
    assert ("no better than it began" in caplog.text) == warns


def test_a_warm_up_longer_than_the_run_is_named(caplog):
    train(steps=1, warmup=50)
    assert "never reaches lr" in caplog.text


def test_a_chat_model_tuned_on_text_still_chats():
    write_model()
    for method in ("lora", "full"):
        tune(method, data="corpus.jsonl", seq_len=32, steps=1, method=method)
        assert open_model(method).chat
    train("parent", steps=1, tokenizer="base", vocab_size=None)  # its tokenizer has a template that it never used
    child(steps=1)
    assert not open_model("child").chat
