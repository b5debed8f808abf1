"""What a fine-tune holds out, how long it runs by default, and what it says of its result."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_support import chat, tune, write_chats, write_model
from support import assert_same_run, column, interrupt, metrics, train, write_rows

import homespun
from homespun.config_files import read_settings
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import read_metrics
from homespun.runs.traces import trace_of
from homespun.training.job import load_new_job
from homespun.training.resolve import resolve


@pytest.fixture(autouse=True)
def base():
    write_model()
    write_chats()


def validated_steps(name="run"):
    return [row["step"] for row in metrics(name, "val_loss")]


def job_of(rows, **settings):
    given = {"model": "base", "data": write_rows("rows.jsonl", rows)} | settings
    return load_new_job(resolve(read_settings(given)))


def numbered(count):
    return [chat(f"Who spins {number:04}?", "wool") for number in range(count)]


def rows_of(data):
    """Their places in the file, from 0."""
    return {row - 1 for row in data.index["row"].tolist()}


def test_the_first_validation_scores_the_base(cli, caplog):
    write_chats("val.jsonl", count=5)
    command = ["train", "--model", "base", "--data", "chats.jsonl", "--val-data", "val.jsonl", "--name", "run"]
    command += ["--steps", 4, "--lr", 0.01, "--device", "cpu"]
    _, out, err = cli(*command)
    before, after = (homespun.eval(model, "val.jsonl", device="cpu") for model in ("base", "run"))
    assert f"Validation loss {before.loss:.3f} before, {after.loss:.3f} after" in out
    assert f"Token accuracy {before.accuracy:.1%} before, {after.accuracy:.1%} after" in out
    assert "5 held-out examples" in out and "homespun compare run\n" in out
    assert "step 0  validation loss" in err and err.count("accuracy") == err.count("token accuracy") == 2
    assert "got worse" not in err + caplog.text

    result = json.loads(cli(*command, "--json")[1])
    assert validated_steps() == [0, 4]
    assert result["val_loss_before"] == pytest.approx(before.loss, abs=1e-5)
    assert result["token_accuracy"] == pytest.approx(after.accuracy)
    assert (result["best_step"], result["best_val_loss"]) == (4, result["val_loss"])
    assert not trace_of("run", read_metrics(RunFolder.named("run").health)).validations  # neither is overhead


def test_scores_on_the_training_data_are_called_so(cli):
    _, out, _ = cli("train", "--model", "base", "--data", "chats.jsonl", "--steps", 1, "--device", "cpu")
    assert "on the training data" in out and "compare base-chats --data" in out


def test_pretraining_and_eval_every_0_validate_only_later():
    assert train("pretrained", steps=1).val_loss_before is None
    assert tune(steps=1, eval_every=0).val_loss_before is None
    assert validated_steps("pretrained") == validated_steps() == [1]


def test_the_first_validation_is_written_once():
    def fail(record):
        raise ZeroDivisionError

    tune("whole")
    with pytest.raises(ZeroDivisionError):
        tune(lr=0.5, on_record=fail)
    assert validated_steps() == [0]
    interrupt(2, tune)  # the run has not trained yet, so it may still change its rate
    steps = []
    tune(on_record=lambda record: steps.append(record["step"]))
    assert steps == [3, 4, 4]
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_cluster_validates_first_too():
    alone, together = tune("alone", steps=2), tune(steps=2, device="cpu,cpu")
    assert validated_steps() == [0, 2]
    assert together.val_loss_before == pytest.approx(alone.val_loss_before, abs=1e-5)


@pytest.mark.parametrize(("seconds", "steps"), [(4, 8), (100, 6)])
def test_the_first_validation_takes_minutes_but_none_of_the_schedule(seconds, steps, monkeypatch):
    """Each step takes one of 12 seconds, and training gets at least half of them."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("homespun.training.monitor.Monitor.clock", lambda monitor: clock.now)

    def slow_samples(engine, job):
        clock.now += seconds

    def pass_a_second(record):
        clock.now += "loss" in record

    monkeypatch.setattr("homespun.training.trainer.sample_answers", slow_samples)
    run = tune(steps=None, minutes=0.2, eval_every=100, warmup=0, on_record=pass_a_second)
    assert run.steps == pytest.approx(steps, abs=2)
    assert column(key="lr")[0] == pytest.approx(1e-3)


def test_a_run_that_only_harms_names_its_base(caplog):
    run = tune(steps=9, lr=1, method="full", eval_every=1, patience=2, min_delta=1000)
    assert run.val_loss_before < min(column(key="val_loss")[1:])
    assert f"Keep to the base (--run {Path('base').resolve()})" in caplog.text
    assert run.steps == 3  # step 0 is not what the patience counts from
    assert run.best_step > 0 and homespun.eval("run", "chats.jsonl", checkpoint="best", device="cpu").loss > 0


def test_a_run_that_overfits_names_its_best_checkpoint(caplog):
    write_rows("train.jsonl", [chat("Who?", "The weaver spins wool.")])
    write_rows("val.jsonl", [chat("Who?", "The weaver spins flax. Our dyer folds")])
    run = tune(data="train.jsonl", val_data="val.jsonl", method="full", steps=24, lr=0.003, eval_every=4)
    assert run.best_val_loss == min(column(key="val_loss")) < run.val_loss
    assert f"{run.best_val_loss:.3f} at step {run.best_step} and is now {run.val_loss:.3f}" in caplog.text
    assert "--checkpoint best" in caplog.text


@pytest.mark.parametrize(("count", "held_out"), [(19, 0), (20, 2), (150, 15)])
def test_a_tenth_of_a_small_file_is_held_out(count, held_out):
    job = job_of(numbered(count))
    assert len(job.train) == count - held_out
    assert job.holds_out == bool(held_out)
    assert rows_of(job.train) | rows_of(job.val) == set(range(count))


def test_the_held_out_rows_are_fixed_and_follow_no_period():
    """Stored runs resume by this choice, so it must never change."""
    assert sorted(rows_of(job_of(numbered(60), seed=7).val)) == [4, 10, 21, 35, 43, 55]


def test_a_row_that_occurs_twice_is_not_held_out():
    job = job_of(numbered(30) + numbered(20))
    assert len(job.val) == 5 and rows_of(job.val) < set(range(20, 30))
    assert len(job.train) == 45
    assert not job_of(numbered(4) * 10).holds_out


def test_each_source_of_a_mixture_gives_a_tenth():
    rows = numbered(80)
    files = [write_rows("first.jsonl", rows[:40]), write_rows("second.jsonl", rows[40:])]
    held_out = rows_of(job_of([], data=files, mix="1,1").val)
    assert len(held_out) == 8 and sum(row < 40 for row in held_out) == 4


@pytest.mark.parametrize(
    ("count", "settings", "batch_size", "epochs"),
    [(40, {}, 4, 5), (150, {}, 4, 3), (150, {"batch_size": 8}, 8, 5), (150, {"epochs": 1}, 8, 1), (1000, {}, 8, 1)],
)
def test_little_data_gets_more_steps(count, settings, batch_size, epochs):
    config = job_of(numbered(count), **settings).config
    assert (config.batch_size, config.epochs) == (batch_size, epochs)


def test_a_default_run_is_validated_after_each_epoch_and_resumes():
    settings = {"model": "base", "data": write_rows("rows.jsonl", numbered(44)), "name": "run", "device": "cpu"}
    interrupt(3, homespun.train, **settings)
    homespun.train(**settings)
    assert validated_steps() == [0, 10, 20, 30, 40, 50]


def test_a_continued_run_that_only_harms_names_its_parent(caplog):
    parent = tune("parent", steps=8, lr=0.01, method="full")
    run = homespun.train(continue_from="parent", steps=2, lr=1, device="cpu")
    assert run.val_loss_before == pytest.approx(parent.val_loss)
    assert f"Keep to the parent (--run {parent.path.resolve()})" in caplog.text


def test_an_older_run_resumes_with_its_own_split_and_length(monkeypatch):
    write_rows("chats.jsonl", numbered(50))
    settings = {"steps": None, "batch_size": 25}
    with monkeypatch.context() as first_release:
        first_release.setattr("homespun.training.resolve.FINETUNING_SPLIT", 1)
        first_release.setattr("homespun.training.job.finetuning_epochs", lambda steps_per_epoch: 1)
        tune("whole", **settings)
        interrupt(1, tune, **settings)
    path = Path("runs/run/run.json")
    stored = json.loads(path.read_text())
    assert stored.pop("val_examples") == stored.pop("split_version") == 1
    path.write_text(json.dumps(stored))
    assert tune(**settings).steps == 2
    assert_same_run("run", "whole")


def test_the_walkthrough_has_the_split_and_the_length_that_it_shows():
    runpy.run_path(str(Path(__file__).parents[1] / "examples/bookings.py"), run_name="__main__")
    job = job_of([], data="bookings.csv", columns="prompt=message,completion=booking")
    assert (len(job.val), job.workload.steps) == (6, 70)
