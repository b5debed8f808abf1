"""`continue_from`: a new run that goes on from another."""

import json
import logging
import os
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from chat_support import chat, tune, write_model
from support import assert_same_run, column, interrupt, tensors, train, write_corpus, write_rows

import homespun
from homespun import InputError, charts
from homespun.runs.folder import RunFolder
from homespun.training.datasets import stored_datasets
from homespun.training.job import Job

FLAT = {"schedule": "constant", "warmup": 0}  # under which the length of a run does not change its steps


def go_on(parent="run", name="child", **settings):
    return homespun.train(**{"continue_from": parent, "name": name, "device": "cpu", "steps": 3} | settings)


def write_orders(path="chats.jsonl", numbers=range(30)):
    return write_rows(path, [chat(f"The weaver {number}?", "spins wool.") for number in numbers])


def tune_on_orders(name="run", **settings):
    if not Path("base").exists():
        write_model()
        write_orders()
    return tune(name, **settings)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows_of(dataset):
    return [row.inputs.tobytes() for rows in dataset.in_order(64) for row in rows]


@pytest.fixture
def drawn(monkeypatch):
    """The rows that were drawn, by the run's name and the step."""
    by_step = {}
    rows = Job.rows

    def note_rows(job, step):
        by_step[job.config.name, step] = [row.inputs.tobytes() for row in rows(job, step)]
        return rows(job, step)

    monkeypatch.setattr(Job, "rows", note_rows)
    return by_step


@pytest.mark.parametrize(
    ("start", "device", "settings"),
    [
        (train, "cpu", {"average": 0.9, "momentum": 0.9, "beta1": 0.9, "beta2": 0.95}),
        (train, "mlx:cpu", {"optimizer": "adamw", "optimizer_bits": 8, "weight_storage": "bfloat16"}),
        (tune_on_orders, "cpu", {"lora_dropout": 0.3, "lora_rank": 4, "batch_size": 8}),
        pytest.param(tune_on_orders, "mlx:cpu", {"method": "qlora"}, marks=pytest.mark.slow),
        pytest.param(tune_on_orders, "cpu", {"method": "full"}, marks=pytest.mark.slow),
    ],
)
def test_a_chain_of_three_equals_one_long_run(start, device, settings):
    if start is tune_on_orders:  # the default would follow each run's length
        settings = settings | {"lr": 5e-4}
    start("long", steps=7, device=device, **FLAT, **settings)
    first = start("run", steps=2, device=device, **FLAT, **settings)
    second = go_on(first, "second", device=device)
    go_on(second, "third", device=device, steps=2)
    assert column("run") + column("second") + column("third") == column("long")
    np.testing.assert_equal(tensors("third"), tensors("long"))
    assert column("third", "val_loss") == [column("second", "val_loss")[-1], column("long", "val_loss")[-1]]
    assert RunFolder.named("third").manifest().base == RunFolder.named("long").manifest().base


@pytest.mark.parametrize("start", [train, tune_on_orders])
def test_no_row_comes_again_within_the_epoch_when_the_batch_size_changes(start, drawn):
    interrupt(2, start, steps=50, batch_size=4)
    examples = len(stored_datasets(RunFolder.named("run")).train)
    steps = (examples - 8) // 7
    go_on(batch_size=7, steps=steps)
    rows = drawn["run", 1] + drawn["run", 2] + [row for step in range(1, steps + 1) for row in drawn["child", step]]
    assert len(rows) == 8 + 7 * steps
    assert Counter(rows) <= Counter(rows_of(stored_datasets(RunFolder.named("run")).train))


@pytest.mark.parametrize(
    "killed",
    [
        pytest.param("before its first step", marks=pytest.mark.slow),
        "before its first checkpoint",
        pytest.param("later", marks=pytest.mark.slow),
    ],
)
def test_the_same_command_resumes_whatever_became_of_the_parent(killed):
    train("pretrained", steps=2)
    tune(model="pretrained", steps=2, seq_len=32, data="corpus.jsonl")
    before = files_of("runs/run")
    go_on(name="unbroken")
    interrupt(2, go_on, name=None)
    assert files_of("runs/run") == before

    child = Path("runs/run-continued")
    shutil.rmtree(child / ("parent/checkpoints" if killed == "later" else "checkpoints/step-0000002"))
    if killed == "before its first step":
        (child / "metrics.jsonl").unlink()
    shutil.rmtree("runs/pretrained")
    shutil.rmtree("runs/run")
    if killed == "later":
        train(seed=1, steps=1)
    go_on(name=None)
    assert_same_run("run-continued", "unbroken")
    assert homespun.generate("run-continued", "The", max_tokens=2, device="cpu") is not None


def test_its_config_repeats_it_and_the_other_commands_take_the_setting():
    tune_on_orders(lora_rank=4, warmup=2)
    go_on(lr=0.002)
    homespun.train(config="runs/child/config.yaml", name="again")
    assert_same_run("child", "again")
    assert homespun.train(config="runs/child/config.yaml").steps == 3

    assert homespun.plan(continue_from="run", steps=9, device="cpu").steps == 9
    assert homespun.preview(continue_from="run").read == 30
    sweep = homespun.find_lr(continue_from="run", lr_sweep="1e-5,1e-3,10", device="cpu")
    assert sweep.losses[0] == column("child")[0]


def test_a_short_run_warms_up_less_and_a_long_one_lowers_the_loss():
    parent = train(steps=20)
    short = go_on(name="short", steps=2)
    long = go_on(short, "long", steps=20)
    assert max(column("short", "lr")) == pytest.approx(0.2 * max(column("run", "lr")))
    assert max(column("long", "lr")) == max(column("run", "lr"))
    assert column("long", "lr")[-1] == column("run", "lr")[-1]
    assert long.val_loss < short.val_loss < parent.val_loss

    go_on(train("chosen", lr=0.003), steps=1)
    assert column("child", "lr") == [0.003]


def test_what_cannot_change_is_refused_by_name():
    tune_on_orders(steps=1)
    changes = {"lora_rank": 2, "model": "2m", "optimizer": "lion", "method": "full", "chat_template": "plain"}
    for key, value in (changes | {"start_step": 1}).items():
        with pytest.raises(InputError, match=key):
            go_on(**{key: value})
    with pytest.raises(InputError, match="another --name"):
        go_on(name="run", overwrite=True)
    with pytest.raises(InputError, match="--model"):
        go_on("base")
    assert os.listdir("runs") == ["run"]

    go_on(model="base", lora_rank=8, lora_dropout=0.1)
    assert RunFolder.named("child").manifest().lora["dropout"] == 0.1
    write_orders(numbers=range(31))
    with pytest.raises(InputError, match="has changed since"):
        go_on(name="other")


def test_chats_that_an_ancestor_held_out_stay_so_and_those_it_trained_on_never_validate():
    tune_on_orders(steps=1)
    go_on(name="second", data=write_orders("more.jsonl", range(30, 60)), steps=1)
    go_on("second", "third", data=[write_orders("new.jsonl", range(60, 90)), "more.jsonl", "chats.jsonl"], steps=1)
    first, second, third = (stored_datasets(RunFolder.named(name)) for name in ("run", "second", "third"))
    assert {*rows_of(first.val), *rows_of(second.val)} < set(rows_of(third.val))
    assert {*rows_of(first.train), *rows_of(second.train)} < set(rows_of(third.train))
    assert len({*rows_of(third.train), *rows_of(third.val)}) == len(third.train) + len(third.val) == 90


def test_held_out_chats_are_found_in_a_file_that_has_been_edited():
    tune_on_orders(steps=1)
    held_out = rows_of(stored_datasets(RunFolder.named("run")).val)
    go_on(data=write_orders(numbers=range(45, -1, -1)), steps=1)
    child = stored_datasets(RunFolder.named("child"))
    assert sorted(rows_of(child.val)) == sorted(held_out)
    assert len(child.train) == 46 - len(held_out) and set(rows_of(child.train)).isdisjoint(held_out)


@pytest.mark.slow
def test_rows_given_in_memory_outlive_the_parent():
    write_model()
    tune(data=[chat(f"The weaver {number}?", "spins wool.") for number in range(9)], steps=1)
    go_on(name="unbroken")
    interrupt(1, go_on)
    shutil.rmtree("runs/run")
    shutil.rmtree("runs/child/checkpoints")
    Path("runs/child/metrics.jsonl").unlink()
    go_on()
    assert_same_run("child", "unbroken")
    assert go_on("child", "grandchild", steps=1).steps == 1


def test_text_that_the_parent_held_out_stays_so():
    train(steps=1)
    go_on(data=[write_corpus("more.jsonl", seed=1), "corpus.jsonl"], mix=[1, 1], steps=1)
    parent, child = (stored_datasets(RunFolder.named(name)) for name in ("run", "child"))
    offset = child.train.file_ends[0]
    [of_more, of_corpus] = child.val.spans
    assert [(of_corpus.start - offset, of_corpus.length)] == list(parent.val.spans)
    assert of_more.start < offset
    assert child.train.without(child.val.spans).tokens == child.train.tokens
    assert child.train.tokens + child.val.tokens == child.train.file_ends[-1]


def test_columns_are_taken_over_only_where_the_new_data_has_them():
    write_model()
    for name in ("first", "second"):
        write_rows(f"{name}.jsonl", [{"ask": f"The {name} {n}?", "reply": "wool."} for n in range(4)])
    tune(data="first.jsonl", columns="prompt=ask,completion=reply", steps=1)
    go_on(name=None, data="second.jsonl", steps=1)
    go_on(name=None, data=write_orders(), steps=1)
    go_on(name=None, data="corpus.jsonl", steps=1)
    columns = [RunFolder.named(f"run-{name}").manifest().settings["columns"] for name in ("second", "chats", "corpus")]
    assert columns == [["prompt=ask", "completion=reply"], [], []]


@pytest.mark.parametrize("device", ["cpu", pytest.param("mlx:cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["pretrained", "tuned"])
def test_a_released_run_goes_on_with_the_batch_that_it_would_have_had(name, device):
    shutil.copytree(Path(__file__).with_name("fixtures") / "format-1", "stored")
    os.chdir("stored")
    expected = json.loads(Path("expected.json").read_text())[name]
    stopped_at = RunFolder.named(name).checkpoints.last().state.step
    go_on(name, steps=1, device=device)
    assert column("child") == pytest.approx([expected["losses"][stopped_at]], abs=1e-4)


def test_the_commands_that_point_to_it_work(cli, caplog):
    train()
    with pytest.raises(InputError, match=r"homespun train --continue-from run --minutes 2$"):
        train(steps=None, minutes=2)
    with pytest.raises(InputError, match=r"--continue-from run --steps 2$") as refusal:
        train(steps=8)
    with caplog.at_level(logging.INFO, "homespun"):
        train()
        homespun.train(model="run", data="corpus.jsonl", steps=1, device="cpu")
    assert caplog.text.count("homespun train --continue-from run") == 2

    status, out, _ = cli(*shlex.split(str(refusal.value).rpartition("homespun ")[2]), "--device", "cpu", "--json")
    assert status == 0 and json.loads(out)["name"] == "run-continued" and json.loads(out)["steps"] == 2


def test_a_plot_draws_each_run_once_and_after_its_parent(monkeypatch):
    interrupt(2)
    go_on()
    go_on("child", "grandchild")
    train()
    shutil.rmtree("runs/child")
    curves = {}

    def read_curves(figure, path):
        axes = figure.axes[0]
        for text, line in zip(
            axes.get_legend().get_texts(), [line for line in axes.lines if line.get_alpha()], strict=True
        ):
            curves[text.get_text()] = (line.get_xdata() // 128).tolist()  # in steps

    monkeypatch.setattr(charts, "_save", read_curves)
    monkeypatch.setattr(charts, "findings", lambda trace: [])
    homespun.plot("grandchild")
    assert curves == {"run": [1, 2], "child": [3, 4, 5], "grandchild": [6, 7, 8]}
    homespun.plot("run", "grandchild")
    assert curves == {"run": [1, 2, 3, 4, 5, 6], "child": [3, 4, 5], "grandchild": [6, 7, 8]}


@pytest.mark.slow
def test_a_cluster_continues_as_one_device_does():
    train()
    go_on()
    go_on(name="cluster", device="cpu,cpu")
    assert column("cluster") == pytest.approx(column("child"), abs=1e-4)
