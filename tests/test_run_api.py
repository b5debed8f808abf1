"""The JSON under /api, from real runs."""

import contextlib
import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pytest
from chat_support import chat, tune, write_chats, write_model
from serving_support import empty_home, wait_until
from starlette.applications import Starlette
from starlette.testclient import TestClient
from support import QUICK, TINY, assert_same_run, column, flags, metrics, start, train, wait_for_step, write_rows

import homespun
from homespun.diagnosis import live
from homespun.errors import Stopped
from homespun.runs.folder import RunFolder
from homespun.runs.own_files import first_foreign_file
from homespun.serving import run_api
from homespun.serving.catalog import Catalog
from homespun.serving.run_api import watching
from homespun.training import signals
from homespun.training.datasets import stored_datasets
from homespun.training.policy import TrainedPolicy

READING_ROUTES = ("run", "series", "findings", "samples", "settings", "data", "comparison")
PAIRS = [{"prompt": f"Who is {n}?", "chosen": f"The weaver {n}.", "rejected": "A dyer."} for n in range(5)]
FIXTURES = Path(__file__).with_name("fixtures")


def length(completions):
    return [len(text) % 3 for text in completions]


def vowels(completions):
    return [text.count("e") % 2 for text in completions]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with empty_home(tmp_path_factory) as home:
        train("text", eval_every=2, sample_prompts=["The <b>"], tokenizer="bytes", vocab_size=None)
        write_model()
        write_chats(count=24)
        with Path("chats.jsonl").open("a") as file:
            file.write('{"messages": 3}\n' + json.dumps(chat("Last?", "Yes.")) + "\n")
        tune("tuned", steps=2, lr=0.01, skip_bad_rows=True)
        tune("dpo", data=write_rows("pairs.jsonl", PAIRS), steps=1)
        tune("kto", data="pairs.jsonl", objective="kto", steps=1)
        tune("grpo", data="pairs.jsonl", reward=[length, vowels], steps=1, max_new_tokens=4, group_size=2)
    return home


@pytest.fixture
def trained(home):
    """A copy of the runs, which a test may change."""
    shutil.copytree(home / "runs", "runs")


class Api:
    def __init__(self, *names):
        self.client = TestClient(Starlette(routes=run_api.routes(Catalog(names))))

    def get(self, route, run=None, status=200, **params):
        response = self.client.get(f"/{route}", params=params | ({"run": run} if run else {}))
        assert response.status_code == status, response.text
        return json.loads(response.content.decode() or "null", parse_constant=pytest.fail)

    def rows(self):
        return {row["name"]: row for row in self.get("runs")["runs"]}

    def lines(self, run, **params):
        return {line["key"]: line for chart in self.get("series", run, **params)["charts"] for line in chart["lines"]}

    def data(self, run, **params):
        """Each example's text, trained text and label."""
        return [
            (
                "".join(text for text, _ in example["pieces"]),
                "".join(text for text, is_trained in example["pieces"] if is_trained),
                example["label"],
            )
            for row in self.get("data", run, **{"limit": 100} | params)["rows"]
            for example in row["examples"]
        ]

    def stop(self, run):
        return self.client.post("/stop", json={"run": run})


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(signals, "LOOK_SECONDS", 0)
    monkeypatch.setattr(watching, "FINDINGS_SECONDS", 0)
    return Api()


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(folder).rglob("*")}


def test_a_finished_run(trained, api):
    detail = api.get("run", "text")
    row = detail["run"]
    assert row == api.rows()["text"]
    assert (row["state"], row["step"], row["steps"], row["progress"]) == ("finished", 6, 6, 1)
    assert (row["loss"], row["val_loss"]) == (column("text")[-1], min(column("text", "val_loss")))
    assert (detail["tokens"], detail["saved_step"]) == (6 * 128, 6)
    assert detail["memory_bytes"] == column("text", "memory_bytes")[-1] and detail["planned_bytes"] > 1e7
    [stretch] = detail["stretches"]
    [device] = stretch["devices"]
    assert (stretch["first_step"], stretch["last_step"], device["share"]) == (1, 6, 1) and "cpu" in device["name"]

    lines = api.lines("text")
    for key in ("loss", "val_loss", "lr", "grad_norm", "memory_bytes"):
        assert lines[key]["values"] == pytest.approx(column("text", key), rel=1e-5)
        assert lines[key]["steps"] == [record["step"] for record in metrics("text", key)]
    speeds = [record["tokens"] / record["seconds"] for record in metrics("text")]
    assert lines["tokens_per_second"]["values"] == pytest.approx(speeds, rel=1e-5)
    assert lines["val_loss"]["tokens"] == [256, 512, 768] and lines["loss"]["low"] is None
    assert api.lines("text", first=3, last=4)["loss"]["steps"] == [3, 4]
    assert api.lines("text", points=3)["loss"]["high"][0] == pytest.approx(max(column("text")[:2]), rel=1e-5)
    assert api.get("series", "text")["charts"][-1]["planned"] == detail["planned_bytes"]

    loss = api.get("run", "tuned")["validation"][0]
    before, *_, after = column("tuned", "val_loss")
    assert loss == {"label": "loss", "text": f"{after:.3f}", "before": f"{before:.3f}"}


def test_each_objective_has_its_charts_and_shares_only_the_common_ones(trained, api):
    charts = {run: api.get("series", run)["charts"] for run in ("tuned", "dpo", "grpo")}
    assert [chart["title"] for chart in charts["dpo"] if chart["leading"]] == ["Preference accuracy", "Margin"]
    assert api.lines("dpo")["preference_accuracy"]["values"] == column("dpo", "accuracy")
    assert api.lines("dpo")["val_chosen_reward"]["steps"] == [0, 1]
    assert api.lines("tuned")["val_token_accuracy"]["values"] == pytest.approx(column("tuned", "val_accuracy"), 1e-5)
    assert api.lines("grpo")["reward/vowels"]["values"] == column("grpo", "reward/vowels")
    assert "loss" not in api.lines("grpo")
    keys = [{chart["key"] for chart in of_run} for of_run in charts.values()]
    assert keys[0] & keys[1] == keys[1] & keys[2] == {"lr", "grad_norm", "speed", "memory"}


def test_samples_and_settings(trained, api):
    written = {record["step"]: record["samples"]["The <b>"] for record in metrics("text", "samples")}
    for asked, step in [({}, 6), ({"step": 4}, 4), ({"step": 0}, 2)]:
        samples = [{"prompt": "The <b>", "answer": written[step]}]
        assert api.get("samples", "text", **asked) == {"steps": [2, 4, 6], "step": step, "samples": samples}
    assert api.get("samples", "tuned")["samples"] == []

    table = api.get("settings", ["dpo", "tuned"])
    rows = {row["key"]: row for row in table["settings"]}
    assert table["runs"] == ["dpo", "tuned"] and "name" not in rows
    assert rows["objective"]["values"] == ["dpo", "sft"] and rows["objective"]["differs"]
    assert rows["lr"]["given"] == [False, True] and not rows["model"]["differs"]


@pytest.mark.parametrize("run", ["dpo", "kto", "grpo"])
def test_data_is_shown_as_preview_shows_it(run, home, api):
    settings = {"objective": run, "reward": length if run == "grpo" else None, "max_new_tokens": 4}
    with contextlib.chdir(home):
        shown = homespun.preview(model="base", data="pairs.jsonl", **settings if run == "grpo" else {"objective": run})
    api = Api(home / "runs" / run)
    expected = [(example.text, example.trained_text, example.label) for example in shown.examples]
    assert api.data(run) == expected and len(expected) >= 5
    per_row = 2 if run == "dpo" else 1
    assert api.data(run, offset=3, limit=1) == expected[3 * per_row : 4 * per_row]
    assert api.data(run, offset=99) == []


def test_held_out_chats_are_apart_and_dropped_rows_are_named(trained, home, api):
    datasets = stored_datasets(RunFolder.named("tuned"))
    tokenizer = RunFolder.named("tuned").tokenizer()
    for split, dataset in [("train", datasets.train), ("validation", datasets.val)]:
        expected = [tokenizer.decode(row.ids, special=True) for row in dataset.preview(100)]
        assert [text for text, _, _ in api.data("tuned", split=split)] == expected
    assert len(datasets.train) + len(datasets.val) == 25 and datasets.holds_out

    page = api.get("data", "tuned")
    assert (page["read"], page["dropped"], page["total"]) == (26, 1, len(datasets.train))
    assert page["dropped_rows"] == [{"file": str(home / "chats.jsonl"), "line": 25, "reason": "malformed"}]


def test_text_is_shown_in_the_rows_that_are_trained_on(trained, api):
    dataset = stored_datasets(RunFolder.named("text")).train
    tokenizer = RunFolder.named("text").tokenizer()
    [rows] = dataset.in_order(len(dataset))
    expected = [tokenizer.decode(row.targets[row.targets >= 0].tolist(), special=True) for row in rows]
    assert api.get("data", "text")["total"] == len(rows) > 100
    assert [text for text, _, _ in api.data("text", offset=len(rows) - 100)] == expected[-100:]


def test_data_that_changes_or_leaves_the_cache_never_gives_wrong_rows(api, monkeypatch, tmp_path, cli):
    monkeypatch.setenv("HOMESPUN_CACHE", str(tmp_path / "cache"))
    train(steps=1, device=QUICK)
    rows = api.data("run")
    original = Path("corpus.jsonl").read_bytes()
    write_rows("corpus.jsonl", [{"text": "Something else entirely."}])
    assert Api().data("run") == rows

    record = Path("runs/run/datasets.json").rename("datasets.json")  # as in a run of an earlier release
    page = api.get("data", "run")
    assert page["rows"] == [] and "has changed" in page["message"]
    Path("corpus.jsonl").write_bytes(original)
    assert api.data("run") == rows

    shutil.rmtree("cache/text")
    assert "never tokenizes" in Api().get("data", "run")["message"]
    record.rename("runs/run/datasets.json")
    page = api.get("data", "run")
    assert page["rows"] == [] and not list(Path("cache").glob("text/*/ready"))
    assert cli(*page["message"].rpartition("homespun ")[2].split())[0] == 0
    assert api.data("run") == rows


def test_compares_rows_and_scores(trained, api):
    assert "not been compared" in api.get("comparison", "tuned")["message"]

    def metric(prompts, completions):
        return [
            None if "3" in str(prompt) else len(str(text)) % 3
            for prompt, text in zip(prompts, completions, strict=True)
        ]

    rows = [{"prompt": f"Who is {n}?", "completion": "The weaver."} for n in range(8)]
    result = homespun.compare("tuned", data=write_rows("ask.jsonl", rows), metric=metric, max_tokens=4, device="cpu")
    page = api.get("comparison", "tuned", offset=2, limit=3)
    assert page["models"] == [{key: asdict(model)[key] for key in page["models"][0]} for model in result.models]
    [difference] = result.differences
    assert page["counts"] == {"all": 8, "better": difference.better, "worse": difference.worse}
    assert page["changed"] == [difference.baseline, "tuned"] and difference.better + difference.worse
    assert [row["number"] for row in page["rows"]] == [3, 4, 5]
    assert page["rows"][0]["prompt"] == [{"role": "user", "text": "Who is 2?"}]
    for show, sign in [("better", 1), ("worse", -1)]:
        changed = [row["answers"] for row in api.get("comparison", "tuned", show=show)["rows"]]
        assert len(changed) == page["counts"][show]
        assert all(sign * (after["score"] - before["score"]) > 0 for before, after in changed)


def test_findings_are_the_doctors_and_follow_the_run(trained, api, monkeypatch):
    def slow_steps(first, last):
        with Path("runs/grpo/health.jsonl").open("a") as health, Path("runs/grpo/metrics.jsonl").open("a") as log:
            for step in range(first, last + 1):
                print(json.dumps({"kind": "step", "step": step, "seconds": 1, "tokens": 9, "data": 0.9}), file=health)
                print(json.dumps(metrics("grpo")[0] | {"step": step, "kl": 9}), file=log)

    assert api.get("findings", "grpo")["findings"] == []
    slow_steps(2, 30)
    expected = [asdict(finding) for finding in homespun.doctor("grpo").findings]
    assert {"data-starved", "runaway-kl"} <= {finding["cause"] for finding in expected}
    assert api.get("findings", "grpo")["findings"] == expected
    assert api.get("findings", "grpo")["seconds"]["data"] == pytest.approx(29 * 0.9)

    monkeypatch.setattr(live, "MAX_HEALTH_BYTES", 1000)
    monkeypatch.setattr(live, "MAX_METRICS_BYTES", 12_000)
    slow_steps(31, 90)
    recent = api.get("findings", "grpo")
    assert [finding["cause"] for finding in recent["findings"]] == [finding["cause"] for finding in expected]
    assert recent["first_step"] > 70 and recent["seconds"]["data"] == pytest.approx((91 - recent["first_step"]) * 0.9)


def test_odd_runs_break_nothing_and_looking_writes_nothing(trained, api):
    shutil.copytree(FIXTURES / "format-1/runs/pretrained", "runs/old")
    for name in ("damaged", "newer", "no logs", "garbled é#?", "text.old-1"):
        shutil.copytree("runs/text", f"runs/{name}")
    Path("runs/damaged/run.json").write_text("{")
    Path("runs/newer/run.json").write_text('{"format_version": 99}')
    for file in ("metrics.jsonl", "health.jsonl", "config.yaml", "datasets.json", "answers.jsonl"):
        Path("runs/no logs", file).unlink(missing_ok=True)
        Path("runs/garbled é#?", file).write_bytes(b'\xff{"a": [\n{"step": 7, "seconds": "x", "loss": NaN}\n')
    with Path("runs/text/metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 7, "loss": float("inf"), "seconds": 0, "tokens": 0}), file=file)
        print(json.dumps({"step": 7, "val_loss": float("nan"), "samples": {"NaN": "\ud800"}}), file=file)
    before = files_in("runs")

    states = {name: row["state"] for name, row in api.rows().items()}
    assert (states["damaged"], states["newer"], states["text.old-1"]) == ("damaged", "newer format", "moved aside")
    assert api.rows()["old"]["progress"] == 0.5 and api.rows()["text"]["loss"] is None
    assert api.get("samples", "text")["samples"] == [{"prompt": "NaN", "answer": "\ud800"}]
    for route in READING_ROUTES:
        assert "Upgrade" in api.get(route, "newer", status=409)["error"]["message"]
        api.get(route, "damaged", status=409)
        for name in ("old", "no logs", "text"):
            api.get(route, name)
        assert api.client.get(f"/{route}", params={"run": "garbled é#?"}).status_code in (200, 409)
    assert api.lines("old")["loss"]["values"] == pytest.approx(column("old"), rel=1e-5)
    assert files_in("runs") == before


def test_only_listed_runs_and_sound_parameters_are_taken(trained, home):
    api = Api("text")
    for name in ("tuned", "runs/text", "../runs/text", str(home / "runs/text"), "."):
        for route in READING_ROUTES:
            api.get(route, name, status=404)
        assert api.stop(name).status_code == 404
    api.get("run", status=400)
    bad = [("series", "points", 1), ("series", "first", "x"), ("data", "limit", 101), ("data", "offset", -1)]
    for route, key, value in [*bad, ("data", "split", "test"), ("comparison", "show", "best")]:
        assert key in api.get(route, "text", status=400, **{key: value})["error"]["message"]
    for body in (b"", b"[]", b'{"run": 3}', b"[" * 10**5):
        assert api.client.post("/stop", content=body).status_code == 400
    assert api.stop("text").status_code == 409 and not Path("runs/text/.stop").exists()


def test_a_run_in_a_thread_is_watched_stopped_resumed_and_overwritten(api, caplog):
    caplog.set_level("INFO", "homespun")
    reached, asked = threading.Event(), threading.Event()

    def pause(record):
        if record["step"] == 4:
            reached.set()
            asked.wait(60)

    with ThreadPoolExecutor() as pool:
        training = pool.submit(train, on_record=pause)
        wait_until(lambda: reached.is_set() or training.done())
        try:
            row = api.rows()["run"]
            version = api.get("series", "run")["version"]
            assert api.get("series", "run", status=204, since=version) is None
            response = api.stop("run")
            assert (response.status_code, api.rows()["run"]["stopping"]) == (202, True)
            assert first_foreign_file(Path("runs/run"), Path("runs/run")) is None
        finally:
            asked.set()
        stop = training.exception()
    assert (row["state"], row["step"], row["steps"]) == ("running", 4, 6)
    assert row["seconds_left"] == pytest.approx(2 * sorted(column(key="seconds")[1:])[1])
    assert isinstance(stop, Stopped) and stop.status == 128 + signal.SIGTERM
    assert "as asked on the page" in caplog.text and "continues runs" in caplog.text
    detail = api.get("run", "run")
    assert (detail["run"]["state"], detail["run"]["stopping"], detail["saved_step"]) == ("stopped", False, 4)

    Path("runs/run/.stop").touch()  # as if the run had been killed before it saw the request
    train(on_record=lambda record: [api.get(route, "run") for route in READING_ROUTES])
    train("unwatched")
    assert_same_run("run", "unwatched")
    assert api.lines("run", since=version)["loss"]["steps"] == [1, 2, 3, 4, 5, 6]

    train(overwrite=True, seed=5, steps=7)
    assert api.lines("run")["loss"]["values"] == pytest.approx(column(), rel=1e-5)
    assert api.rows()["run"]["steps"] == 7 and api.get("findings", "run")["first_step"] == 2


def test_a_run_by_the_clock_has_its_time_left(api):
    rows = []

    def look(record):
        if record["step"] == 3:
            rows.append(api.rows()["run"])
            api.stop("run")

    with pytest.raises(Stopped):
        train(steps=None, minutes=10, on_record=look)
    assert rows[0]["steps"] is None and 540 < rows[0]["seconds_left"] < 600
    assert rows[0]["progress"] == pytest.approx(1 - rows[0]["seconds_left"] / 600)


def test_a_stop_ends_a_validation_and_a_start_over(trained, home, api, monkeypatch):
    check = TrainedPolicy.check

    def ask_once_it_validates(policy):
        if policy.is_updated() and len(metrics()) == 6:
            api.stop("run")
        check(policy)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(TrainedPolicy, "check", ask_once_it_validates)
        train()
    assert (api.get("run", "run")["saved_step"], column(key="val_loss")) == (6, [])

    def ask_while_tokenizing(*arguments):
        assert api.stop("run").status_code == 202
        return load_job(*arguments)

    load_job = homespun.training.run.load_job
    monkeypatch.setattr("homespun.training.run.load_job", ask_while_tokenizing)
    for overwrite in (True, False):
        with pytest.raises(Stopped):
            train(overwrite=overwrite)
        assert len(metrics()) == 6 and column(key="val_loss") == [] and not Path("runs/run.old-1").exists()


@pytest.mark.slow
def test_a_cluster_is_stopped_and_shows_each_devices_share(api):
    process = start("train", *flags(**TINY | {"name": "run", "steps": 10**6, "device": f"{QUICK},{QUICK}"}))
    try:
        wait_for_step(process, 5)
        assert api.stop("run").status_code == 202
        _, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGTERM and "as asked on the page" in err

    detail = api.get("run", "run")
    assert (detail["run"]["state"], detail["saved_step"]) == ("stopped", column(key="step")[-1])
    [stretch] = detail["stretches"]
    tokens = [sum(of_device) for of_device in zip(*column(key="device_tokens"), strict=True)]
    assert [device["share"] for device in stretch["devices"]] == [count / sum(tokens) for count in tokens]
    assert stretch["devices"][1]["name"].startswith(f"process 1 ({QUICK} on ")
