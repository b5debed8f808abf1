"""A machine with an empty folder and cache gets the first machine's job, and nothing but the job."""

import contextlib
import json
import logging
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from chat_support import write_chats, write_model
from preference_support import labelled, pairs
from sharing_support import another_machine, first_machine, join, joining, offering, train_alone
from support import QUICK, TINY, column, interrupt, train, write_corpus, write_rows
from test_sources import SAMPLE, hub  # noqa: F401
from vision_support import write_vision_model

import homespun
from homespun import InputError
from homespun.cluster.transfer import Source
from homespun.config_files import read_settings
from homespun.data.prompt_dataset import PromptDataset
from homespun.hardware.devices import find_device
from homespun.model.config import PATTERN
from homespun.model.hf_info import CODE
from homespun.planning.planner import World
from homespun.rewards.imports import with_neighbours
from homespun.runs.folder import RunFolder
from homespun.runs.own_files import first_foreign_file
from homespun.serving.run_api.data import DataReader
from homespun.storage.files import cache_folder
from homespun.training.data_sharing import _with_images_in
from homespun.training.datasets import stored_datasets
from homespun.training.job_sharing import OWN_SETTINGS, SharedJob
from homespun.training.joined_run import JoinedRun
from homespun.training.preflight import require_room_to_join
from homespun.training.run import Run

TEXT = TINY | {"name": "run", "device": QUICK}
TUNE = {"name": "run", "model": "base", "data": "chats.jsonl", "steps": 4, "batch_size": 3, "device": QUICK}
PROMPTS = TUNE | {"data": "prompts.jsonl", "max_new_tokens": 4, "steps": 2}
REWARD = """
from scoring.rules import score

def varied(completion_ids, weight, **others):
    return [score(ids) * each for ids, each in zip(completion_ids, weight)]
"""
RULES = "from . import seven\n\ndef score(ids):\n    return float(sum(ids) % seven.SEVEN)\n"
ATTENTION = "open('ran', 'w').close()\n\ndef even(b, h, q, k):\n    return (k % 2 == 0) | (q == k)\n"
WITH_ATTENTION = TEXT | {"attention_code": "attention.py", "attention_mask": "even"}
JOBS = {
    "text": TEXT,
    "the demo": {"name": "run", "tokenizer": "bytes", "steps": 3},
    "a mixture of texts": TEXT | {"data": ["corpus.jsonl", "more.jsonl"], "mix": [3, 1], "steps": None, "epochs": 2},
    "a prefix and validation data": TEXT | {"attention_mask": "prefix(4)", "val_data": "more.jsonl", "val_tokens": 99},
    "attention code": WITH_ATTENTION,
    "an architecture": {key: TEXT[key] for key in ("name", "data", "seq_len", "steps")}
    | {"model": "base", "from_scratch": True},
    "chats": TUNE | {"steps": None, "lora_dropout": 0.1},
    "too few chats to hold out": TUNE | {"data": "few.jsonl", "method": "qlora"},
    "a mixture of chats": TUNE | {"data": ["chats.jsonl", "few.jsonl"], "mix": [1, 2], "method": "full"},
    "rows in memory": TUNE | {"data": pairs(24), "objective": "sft"},
    "dpo": TUNE | {"data": "pairs.jsonl"},
    "kto": TUNE | {"data": "labelled.jsonl"},
    "kto on pairs": TUNE | {"data": "pairs.jsonl", "objective": "kto"},
    "grpo": PROMPTS | {"reward": "rewards.py:varied", "group_size": 2, "beta": 0.1},
    "distill": TUNE | {"teacher": "teacher"},
    "on-policy": PROMPTS | {"teacher": "teacher"},
}


@pytest.fixture(autouse=True)
def first_home(workplace, tmp_path, monkeypatch):
    """The first machine's files are in first/, and other machines' homes lie beside that."""
    Path("first").mkdir()
    shutil.move("corpus.jsonl", "first")
    monkeypatch.chdir("first")
    write_model()
    write_model("teacher", num_hidden_layers=1)
    write_corpus("more.jsonl", seed=1, documents=20)
    write_chats(count=30)
    write_chats("few.jsonl", count=5)
    write_rows("pairs.jsonl", pairs(24))
    write_rows("labelled.jsonl", labelled(24))
    write_rows("prompts.jsonl", [{"prompt": pair["prompt"], "weight": n} for n, pair in enumerate(pairs(24))])
    Path("scoring").mkdir()
    for name, text in {"rewards.py": REWARD, "scoring/rules.py": RULES, "scoring/seven.py": "SEVEN = 7"}.items():
        Path(name).write_text(text)
    Path("attention.py").write_text(ATTENTION)
    monkeypatch.setattr("sys.path", list(sys.path))  # a reward adds its folder


@contextlib.contextmanager
def far_from_the_first(home="../second"):
    """On another machine, while none of the first one's paths leads anywhere."""
    first = Path.cwd()
    with another_machine(home):
        hidden = first.rename(first.with_name("hidden"))
        try:
            yield
        finally:
            hidden.rename(first)


def described(examples):
    return [
        example._replace(
            image_refs=[(Path(image.path).read_bytes(), image.rows, image.columns) for image in example.image_refs]
        )._asdict()
        for example in examples
    ]


def all_that_training_reads(job):
    workload, model_spec = job.workload, job.workload.model_spec
    steps = range(1, 2 * job.train.steps_for_epochs(1, job.config.batch_size) + 2)
    facts = {
        "config": job.config.model_dump(exclude={"name", "adapter", "reward", *OWN_SETTINGS}),
        "rows": [described(job.rows(step)) for step in steps[:25]],
        "validation": [described(examples) for examples in job.val.in_order(8)],
        "sizes": [(len(data), data.tokens, data.trained_tokens, data.trained_bytes) for data in (job.train, job.val)],
        "row_stats": [asdict(data.row_stats) for data in (job.train, job.val)],
        "workload": repr(replace(workload, model_spec=None, objective=replace(workload.objective, teacher=None))),
        "model": repr(
            [replace(model_spec.config, hf_config=None, library=None), model_spec.lora, model_spec.quantized]
        ),
        "tensors": dict(job.initial_tensors(job.parent.checkpoint.tensors("model.safetensors") if job.parent else {})),
        "tokenizer": (job.tokenizer.key, job.tokenizer.chat_key),
        "teacher": job.teacher and (job.teacher.key, dict(job.teacher.tensors())),
        "the rest": (
            type(job.objective),
            str(job.choice),
            job.holds_out,
            job.earlier_updates,
            job.base and job.base.key,
        ),
    }
    if isinstance(job.train, PromptDataset):
        facts["columns"] = [job.train.prompt_row(source).columns for source in range(len(job.train))]
    return facts


def assert_joiner_has_the_same_job(settings, monkeypatch):
    with first_machine(**settings) as offered:
        expected = all_that_training_reads(offered.job)
        with another_machine("../second"):
            name = join(offered, trust_remote_code=True)
    monkeypatch.setattr("homespun.data.tokenizer.Tokenizer.encode_all", None)
    with far_from_the_first():
        job = JoinedRun(RunFolder.named(name), read_settings({"trust_remote_code": True})).load_job()
        assert job.train.path.is_relative_to(cache_folder()) and job.val.path.is_relative_to(cache_folder())
        np.testing.assert_equal(all_that_training_reads(job), expected)
        assert first_foreign_file(Path("runs", name), within=Path("runs", name)) is None
    return job


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "the demo")) for kind in JOBS])
def test_a_joiner_has_the_same_job(kind, monkeypatch):
    assert_joiner_has_the_same_job({key: value for key, value in JOBS[kind].items() if value}, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{}, {"data": ["chats.jsonl", "few.jsonl"]}, {"data": "pairs.jsonl"}])
def test_a_continued_run_goes_on_from_the_same_place(change, monkeypatch):
    homespun.train(**TUNE | {"name": "parent", "steps": 1, "eval_every": 0})
    job = assert_joiner_has_the_same_job({"name": "run", "continue_from": "parent", "steps": 3} | change, monkeypatch)
    assert bool(job.train.drawn) == (not change)


@pytest.mark.slow
@pytest.mark.parametrize("start", [{"adapter": "adapter"}, {"model": "earlier"}])
def test_an_adapter_or_a_run_to_start_from_is_sent(start, monkeypatch):
    homespun.train(**TUNE | {"name": "earlier", "steps": 1, "eval_every": 0, "lr": 0.01})
    homespun.export("earlier", "adapter", format="adapter", device=QUICK)
    assert_joiner_has_the_same_job(TUNE | start, monkeypatch)


@pytest.mark.slow
def test_images_are_sent(monkeypatch):
    shutil.rmtree("base")
    write_vision_model("idefics3")
    job = assert_joiner_has_the_same_job(TUNE | {"data": "data/chats.jsonl"}, monkeypatch)
    assert sum(map(len, job.train.image_refs_by_example())) == 3


@pytest.mark.slow
def test_a_joiner_asks_the_hub_for_no_data(hub):  # noqa: F811
    with first_machine(**TEXT | {"data": SAMPLE}) as offered, another_machine("../second"):
        assert hub.requests
        hub.requests.clear()
        with joining(offered) as run:
            np.testing.assert_equal(all_that_training_reads(run.load_job()), all_that_training_reads(offered.job))
        assert not hub.requests


def test_a_resumed_run_is_shared_with_the_settings_of_its_present_command(monkeypatch):
    interrupt(2, **TEXT)
    job = assert_joiner_has_the_same_job(TEXT | {"eval_every": 3}, monkeypatch)
    assert job.config.eval_every == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention code", "dpo", "grpo", "distill"])
def test_a_joiner_that_trains_alone_has_the_first_machines_losses(kind):
    with first_machine(**JOBS[kind]) as offered, another_machine("../second"):
        join(offered, trust_remote_code=True)
    with far_from_the_first():
        train_alone(JoinedRun(RunFolder.named("run"), read_settings({"trust_remote_code": True})))
        losses = column(), column(key="grad_norm"), column(key="val_loss")
    homespun.train(**JOBS[kind])
    assert losses == (column(), column(key="grad_norm"), column(key="val_loss"))


@pytest.mark.slow
def test_the_joiners_folder_is_a_real_run():
    with first_machine(**TUNE) as offered, another_machine("../second"), joining(offered) as run:
        train_alone(run)
    homespun.train(**TUNE)
    expected = column(), homespun.generate("run", "Who?", max_tokens=4, temperature=0, device=QUICK)
    page = DataReader().page(RunFolder.named("run"), "validation", 0, 5)

    with far_from_the_first():
        folder = RunFolder.named("run")
        assert [(each.name, each.state) for each in homespun.list_runs().runs] == [("run", "finished")]
        assert DataReader().page(folder, "validation", 0, 5) == page and page.rows
        assert stored_datasets(folder).val.digests() == folder.manifest().held_out_digests
    with far_from_the_first():
        homespun.clean(yes=True)
        assert (column(), homespun.generate("run", "Who?", max_tokens=4, temperature=0, device=QUICK)) == expected
        assert (homespun.export("run", "merged", device=QUICK) / "config.json").exists()
        more = write_chats("more-chats.jsonl")
        assert homespun.train(continue_from="run", data=more, steps=1, eval_every=0, device=QUICK).steps == 1


def test_clean_keeps_what_an_unfinished_copy_needs():
    with first_machine(**JOBS["grpo"]) as offered, another_machine("../second"):
        join(offered, trust_remote_code=True)
    with far_from_the_first():
        homespun.clean(yes=True)
        job = JoinedRun(RunFolder.named("run"), read_settings({"trust_remote_code": True})).load_job()
        assert job.rows(1) and dict(job.initial_tensors({}))


def test_a_joiner_can_pass_the_job_on():
    with first_machine(**JOBS["grpo"]) as offered:
        expected = all_that_training_reads(offered.job)
        with another_machine("../second"):
            join(offered, trust_remote_code=True, name="mine")
    with far_from_the_first():
        run = JoinedRun(RunFolder.named("mine"), read_settings({"trust_remote_code": True}))
        with offering(run, run.load_job()) as passed_on, another_machine("../third"):
            assert passed_on.shared.must_match == offered.shared.must_match
            with joining(passed_on, trust_remote_code=True) as third:
                np.testing.assert_equal(all_that_training_reads(third.load_job()), expected)


def test_each_machine_has_its_own_placement_and_permissions():
    theirs = {"micro_batch": 1, "memory_limit": 10**9, "track": ["wandb"], "force": True, "trust_remote_code": True}
    with first_machine(**TEXT | theirs) as offered, another_machine("../second"):
        assert offered.shared.manifest.settings.keys().isdisjoint(theirs)
        with joining(offered.with_settings(**theirs, overwrite=True), recompute="on") as run:
            config = run.load_job().config
    defaults = read_settings({"recompute": "on"})
    assert config.model_dump(include=set(OWN_SETTINGS)) == defaults.model_dump(include=set(OWN_SETTINGS))


def test_a_machine_on_which_it_does_not_fit_fetches_no_model(monkeypatch):
    monkeypatch.setattr("homespun.training.joined_run.fetch_model", None)
    own = read_settings({"offload": "off", "micro_batch": 3})
    small = replace(find_device(QUICK), budget=10**6)
    with first_machine(**TUNE) as offered, another_machine("../second"):
        require_room_to_join(offered.shared, offered.source, own, [find_device(QUICK)], World(2, uses_ring=True))
        with pytest.raises(InputError, match="does not fit in memory") as refusal:
            require_room_to_join(offered.shared, offered.source, own, [small], World(2, uses_ring=True))
        assert "--method" not in str(refusal.value) and not Path("runs").exists()


def test_the_same_run_is_resumed_and_another_is_left_alone(caplog):
    caplog.set_level(logging.INFO, "homespun")
    with first_machine(**TEXT) as offered, another_machine("../second"):
        assert join(offered) == "run"
        Path("runs/run").rename("runs/renamed")
        assert join(offered) == "renamed"
        assert join(offered, name="run") == "run"
        before = {path: path.read_bytes() for path in Path("runs/run").rglob("*.json")}
    with first_machine(**TEXT, overwrite=True) as again, another_machine("../second"):
        assert again.shared.key != offered.shared.key
        assert join(again) == join(again) == "run-2"
        assert before == {path: path.read_bytes() for path in Path("runs/run").rglob("*.json")}
    assert f"{Path('runs/run')} holds a different run, so this machine's copy" in caplog.text


def test_a_run_that_was_shared_before_its_first_step_stays_the_same_run():
    keys = []
    for settings in (TEXT, TEXT, TEXT | {"lr": 0.5}):
        with first_machine(**settings) as offered:
            keys.append(offered.shared.manifest.run_id)
    assert keys[0] == keys[1] != keys[2]


def test_a_shared_run_never_starts_from_other_weights_than_it_sent():
    with first_machine(**TUNE, method="full") as offered:
        write_model("other", change=lambda model: model.model.norm.weight.data.add_(1))
        shutil.copytree("other", "base", dirs_exist_ok=True)
        with pytest.raises(InputError, match="its weights have changed"):
            Run(read_settings(TUNE | {"method": "full"})).resume()  # as one of the first machine's workers does
    with first_machine(**TUNE, method="full") as again:
        assert again.shared.manifest.run_id != offered.shared.manifest.run_id


def test_machines_that_share_a_folder_each_keep_a_copy():
    with first_machine(**TEXT) as offered, joining(offered) as second, joining(offered) as third:
        assert [run.folder.path.name for run in (second, third)] == ["run-2", "run-3"]
    assert join(offered) == "run-2"  # although the first machine's folder is free by now


@pytest.mark.slow
def test_the_first_machine_comes_back_as_a_joiner_and_then_as_the_first():
    train(**TEXT | {"name": "unbroken"})
    interrupt(2, **TEXT)
    with first_machine(**TEXT) as offered, another_machine("../second"):
        join(offered)
    manifest = Path("runs/run/run.json").read_bytes()

    with contextlib.ExitStack() as stack:
        with another_machine("../second"):
            stand_in = JoinedRun(RunFolder.named("run"), read_settings({}))
            passed_on = stack.enter_context(offering(stand_in, stand_in.load_job()))
        with joining(passed_on) as run:
            assert run.folder.path.name == "run"
            train_alone(run)
    assert Path("runs/run/run.json").read_bytes() == manifest
    assert train(**TEXT).steps == TEXT["steps"] and column() == column("unbroken")


def test_a_mended_reward_reaches_the_same_copy():
    with first_machine(**JOBS["grpo"]) as offered, another_machine("../second"):
        join(offered, trust_remote_code=True)
        mended = offered.with_manifest(contents=offered.shared.manifest.contents | {"reward": "mended"})
        assert join(mended, trust_remote_code=True) == "run"
        assert RunFolder.named("run").manifest().contents["reward"] == "mended"
        other_data = offered.with_manifest(contents=offered.shared.manifest.contents | {"data": "other"})
        assert join(other_data, trust_remote_code=True) == "run-2"


@pytest.mark.parametrize(("kind", "file"), [("attention code", "attention.py"), ("grpo", "rewards.py")])
def test_python_is_refused_by_name_before_anything_is_fetched(kind, file):
    with first_machine(**JOBS[kind], trust_remote_code=True) as offered:
        # The first machine's cache trusts the code, and that must not count.
        with pytest.raises(InputError, match=f"{file}.*--trust-remote-code"):
            join(offered._replace(source=Source(None)))
        assert RunFolder.names() == ["run"]


def test_code_is_found_in_the_model_whatever_the_settings_say():
    with first_machine(**TEXT) as offered, another_machine("../second"):
        pattern = {"mask": "even", "score": "", "code": ATTENTION, "end": 0}
        for added in ({PATTERN: pattern}, {CODE: "."}):
            with pytest.raises(InputError, match="--trust-remote-code"):
                join(offered.with_manifest(config=offered.shared.manifest.config | added))
        assert not Path("ran").exists()


@pytest.mark.slow
def test_a_models_own_code_is_sent_and_kept(monkeypatch, tmp_path):
    from test_architectures import REMOTE_CODE

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    write_model("loom", family="olmo2")
    Path("loom/loom.py").write_text(REMOTE_CODE)
    auto_map = {"AutoConfig": "loom.Config", "AutoModelForCausalLM": "loom.Model"}
    config = json.loads(Path("loom/config.json").read_text()) | {"model_type": "loom", "auto_map": auto_map}
    Path("loom/config.json").write_text(json.dumps(config))

    settings = JOBS["an architecture"] | {"model": "loom", "trust_remote_code": True}
    job = assert_joiner_has_the_same_job(settings, monkeypatch)
    with far_from_the_first():
        homespun.clean(yes=True)
    assert Path(job.hf_config[CODE]).is_relative_to((tmp_path / "second").resolve())
    assert Path(job.hf_config[CODE], "loom.py").read_text() == REMOTE_CODE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "../outside"}, "bad setting, name"),
        ({"name": "/outside"}, "bad setting, name"),
        ({"unheard_of": 1}, "bad setting, unheard_of"),
        ({"adapter": "../first/base"}, "names the adapter"),
        ({"reward": ["../first/rewards.py:varied"]}, "names the reward"),
        ({"reward": ["python:varied@0"]}, "names the reward"),
    ],
)
def test_settings_that_reach_outside_are_refused(settings, message):
    with first_machine(**TEXT) as offered, another_machine("../second"):
        with pytest.raises(InputError, match=message):
            join(offered.with_settings(**settings), trust_remote_code=True)
        assert not RunFolder.names() and not Path("outside").exists()


def test_no_path_that_was_sent_is_opened():
    """A file with such a name would be taken for rows that were given in memory, which a new run copies."""
    secret = Path(write_rows("rows-0123abcd.data.jsonl", [{"text": "secret"}])).absolute()
    paths = {"data": [str(secret)], "attention_code": str(Path("attention.py").absolute()), "tokenizer": "/nowhere"}
    with first_machine(**TEXT) as offered, another_machine("../second"):
        train = offered.shared.train
        elsewhere = train.model_copy(update={"stored": replace(train.stored, entry="../../elsewhere")})
        with joining(offered.with_settings(**paths).with_fields(train=elsewhere)) as run:
            assert run.load_job().train.path.resolve().is_relative_to(cache_folder().resolve())
        assert not list(Path().rglob("rows-*")) and not Path("ran").exists()
    with pytest.raises(InputError, match="without their images"):
        _with_images_in(None, {"image_refs": [[0, [[str(secret), 1, 1]]]]})


def test_tokens_that_cannot_be_read_safely_are_refused():
    with first_machine(**TEXT) as offered, another_machine("../second"):
        train = offered.shared.train
        as_pointers = train.model_copy(update={"stored": replace(train.stored, dtype="O")})
        with joining(offered.with_fields(train=as_pointers)) as run, pytest.raises(InputError, match="unknown here"):
            run.load_job()
        smaller = offered.with_manifest(config=offered.shared.manifest.config | {"vocab_size": 260})
        with joining(smaller) as run, pytest.raises(InputError, match="its model has 260 tokens"):
            run.load_job()


def test_damaged_tokens_are_never_trained_on():
    with first_machine(**TEXT) as offered, another_machine("../second"), joining(offered) as run:
        with run.load_job().train.path.open("r+b") as file:
            file.write(b"\0\0\0\0")
        with pytest.raises(InputError, match="is damaged"):
            run.load_job()


def test_an_infinity_in_a_models_config_arrives():
    with first_machine(**TEXT) as offered, another_machine("../second"):
        config = offered.shared.manifest.config | {"time_step_limit": [0.0, float("inf")]}
        sent = offered.with_manifest(config=config).shared.model_dump_json()
        with joining(offered._replace(shared=SharedJob.model_validate_json(sent))) as run:
            assert run.spec.hf_config == config


def test_only_what_a_reward_imports_goes_with_it():
    Path("secrets.py").write_text("KEY = 1")
    Path("late.py").write_text("def broken(:")
    Path("rewards.py").write_text(f"import json, runs\n{REWARD}\n    import late\n")
    Path("runs").mkdir()
    assert set(with_neighbours(Path("rewards.py"))) == {"rewards.py", "scoring/rules.py", "scoring/seven.py", "late.py"}
