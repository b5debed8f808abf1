"""A model that went to another machine is the same model there."""

import json
import logging
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from support import train
from test_architectures import REMOTE_CODE, write_base
from test_hub import COMMIT, hub  # noqa: F401 (a fixture)
from test_other_tools import write_legacy_run
from transfer_support import on_joiner, serving
from vision_support import write_vision_model

import homespun
from homespun.cluster.model_transfer import fetch_model, open_shared, share_model
from homespun.cluster.transfer import Offer
from homespun.errors import InputError
from homespun.loading.shared_models import SharedModel
from homespun.loading.sources import as_configured, open_base, open_model
from homespun.loading.towers import with_tower
from homespun.model.attention_code import is_trusted, trust
from homespun.model.config import LIBRARY
from homespun.model.hf_info import CODE
from homespun.runs.cache_needs import record_needs
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import RunManifest
from homespun.storage.cache_use import using_cache


@pytest.fixture
def sender():
    with serving() as sender:
        yield sender


def shared_by(sender, model):
    return SharedModel.model_validate_json(share_model(model, sender.offer).model_dump_json())


def describe(model):
    return {
        "names": [(each.name, each.version, each.key, each.chat, each.seq_len) for each in model.lineage],
        "config": model.config | {CODE: CODE in model.config},
        "tensors": dict(model.tensors()),
        "tokenizer": (model.tokenizer.key, model.tokenizer.chat_key, model.stops),
    }


def send(sender, model, trusted=False):
    """Send it, and check that the joiner has the same without the sender's files. Returns the names that went."""
    expected = describe(model)
    shared = shared_by(sender, model)
    with on_joiner():
        fetch_model(shared, sender.source, trusted)
    hidden = [path.rename(f"hidden-{path}") for path in map(Path, ("base", "runs")) if path.exists()]
    with on_joiner() as home:
        received = open_shared(shared, trusted)
        np.testing.assert_equal(describe(received), expected)
        assert all(each.path.is_relative_to(home.resolve()) for each in received.lineage)
        assert CODE in model.config or received.model_spec == model.model_spec
        assert share_model(received, Offer()) == shared  # so a machine that stands in for the first offers the same
        names = set(sender.source.listing(shared.files, "the model"))
    for path in hidden:
        path.rename(path.name.removeprefix("hidden-"))
    return names


def manifest_on(model, **config):
    base = {"name": model.name, "version": model.version, "key": model.key}
    return RunManifest({}, [], {}, config, False, base, None, {})


def test_of_a_folder_only_the_needed_files_go(sender):
    write_model()
    needed = {path.name for path in Path("base").iterdir()}
    for name in ("pytorch_model.bin", "modeling.py", "model-00009-of-00009.safetensors", "notes.txt", ".env"):
        Path("base", name).write_text("private")
    assert send(sender, open_model("base", trusted=True)) == needed
    sender.calls = 0
    send(sender, open_model("base"))
    assert sender.calls == 0


def test_a_run_goes_with_its_lineage_and_a_joiners_run_stays_usable(sender, monkeypatch):
    write_model()
    write_chats()
    tune("first", steps=1, eval_every=0)
    tune("second", model="first", steps=1, eval_every=0)
    tune("third", model="second", steps=1, eval_every=0)
    names = send(sender, open_model("second"))
    assert {name for name in names if "safetensors" in name} == {"checkpoints/step-0000001/model.safetensors"}

    expected = describe(open_model("third"))["tensors"]
    shutil.copytree("runs/third", "joiner/work/runs/third", ignore=shutil.ignore_patterns("base"))
    shutil.rmtree("runs")
    shutil.rmtree("base")
    with on_joiner() as home:
        with using_cache():
            record_needs(RunFolder.named("third"))
            open_model("third")
        monkeypatch.setattr("homespun.commands.cleaning_plan.is_leased", lambda *paths: False)  # as after an exit
        for folder in (home, home, home / "work"):  # It is finished, and is not under these folders' runs/.
            monkeypatch.chdir(folder)
            assert "it came from another machine" in homespun.clean(yes=True).kept[0].reason
        np.testing.assert_equal(describe(open_model("third"))["tensors"], expected)

        shutil.rmtree("runs/third")
        homespun.clean(yes=True)
        assert list(home.glob("cache/received*/*")) == []


def test_clean_keeps_the_code_that_a_finished_run_names(sender):
    train(steps=1, eval_every=0)
    shutil.copytree("runs", "joiner/work/runs")
    with on_joiner():
        with using_cache():
            sets = [sender.offer.add({name: b"pass"}) for name in ("loom.py", "0/mine.py", "unused.py")]
            code, rewards, unused = (sender.source.fetch(files, "code").resolve() for files in sets)
        run = RunFolder.named("run")
        manifest = run.manifest()
        manifest.config[CODE] = str(code)
        manifest.settings["reward"] = ["exact", f"{rewards}/0/mine.py:score"]
        run.write_manifest(manifest)
        homespun.clean(yes=True)
    assert (code.exists(), rewards.exists(), unused.exists()) == (True, True, False)


def test_a_full_fine_tune_goes_without_its_base(sender):
    write_model()
    write_chats()
    tune(method="full", steps=1, eval_every=0)
    send(sender, open_model("run"))
    assert len(list(Path("joiner/cache/received").iterdir())) == 1


@pytest.mark.parametrize("has_bpe", [True, False])
def test_a_run_of_mlx_pretrain_goes(sender, has_bpe):
    write_legacy_run(has_bpe)
    [name] = Path("runs").iterdir()
    assert "checkpoints/step_8_model.safetensors" in send(sender, open_model(name, checkpoint=8))


@pytest.mark.slow
def test_a_tower_goes_also_for_a_run_that_was_trained_without_it(sender):
    write_vision_model("gemma3")
    base = open_model("base")
    manifest = manifest_on(base)
    send(sender, with_tower(base))
    with on_joiner():  # A run on text has the same base, without the tower.
        assert open_base(manifest).model_spec == base.model_spec
    tune(data=write_chats(), method="full", steps=1, eval_every=0)
    model = with_tower(open_model("run"))
    assert model.model_spec.tower
    send(sender, model)
    tune("lora", steps=1, eval_every=0)
    send(sender, with_tower(open_model("lora")))


@pytest.mark.slow
def test_a_model_stays_with_the_library_that_computed_it(sender):
    write_model()
    manifest = manifest_on(open_model("base"), **{LIBRARY: True})
    model = as_configured(open_model("base"), manifest.config, trusted=False)
    assert model.model_spec.config.library
    send(sender, model)
    shutil.rmtree("base")
    with on_joiner():
        assert open_base(manifest).model_spec == model.model_spec


# Code.


def test_attention_code_needs_the_joiners_own_trust(sender):
    code = "def near(batch, head, query, key):\n    return query - key < 4\n"
    Path("mine.py").write_text(code)
    train(attention_code="mine.py", attention_mask="near", steps=1, eval_every=0)
    shared = shared_by(sender, open_model("run"))
    assert shared.code == [f"the attention code of {Path('runs/run').resolve()}"]
    with on_joiner():
        with pytest.raises(InputError, match=r"the attention code of .* --trust-remote-code"):
            fetch_model(shared, sender.source, trusted=False)
        assert sender.calls == 0
        fetch_model(shared, sender.source, trusted=True)
        assert is_trusted(code)

        # Neither a description that hides it, nor trust that was given earlier, lets it through.
        trust(code)
        with pytest.raises(InputError, match="--trust-remote-code"):
            open_shared(shared.model_copy(update={"own_code": []}), trusted=False)


@pytest.mark.slow
def test_a_models_python_runs_only_with_the_joiners_own_trust(sender, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    write_base("olmo2")
    Path("base/loom.py").write_text(REMOTE_CODE)
    config = json.loads(Path("base/config.json").read_text())
    config |= {"model_type": "loom", "auto_map": {"AutoConfig": "loom.Config", "AutoModelForCausalLM": "loom.Model"}}
    Path("base/config.json").write_text(json.dumps(config))
    tune(trust_remote_code=True, method="full", steps=1, eval_every=0)

    for name, file in (("base", "loom.py"), ("run", "code/loom.py")):
        model = open_model(name, trusted=True)
        shared = shared_by(sender, model)
        with on_joiner():
            for description in (shared, shared.model_copy(update={"own_code": []})):
                with pytest.raises(InputError, match=r"loom\.py of .* --trust-remote-code"):
                    fetch_model(description, sender.source, trusted=False)
            assert shared.find() is None
        assert file in send(sender, model, trusted=True)


def test_what_does_not_fit_its_description_is_refused(sender):
    write_model()
    write_chats()
    tune(steps=1, eval_every=0)
    shared = shared_by(sender, open_model("run"))
    with_pickle = sender.offer.add({"pytorch_model.bin": b"."})
    with on_joiner() as home:
        for changes, message in (
            ({"key": "0" * 24}, "not those of the run"),
            ({"origin": None}, "without the model that its adapters belong on"),  # The sender's path is not followed.
            ({"files": with_pickle}, "offers a pickle"),
            ({"layout": "legacy run"}, "no config.yaml|no checkpoint"),
        ):
            with pytest.raises(InputError, match=message):
                fetch_model(shared.model_copy(update=changes), sender.source, trusted=True)
        assert not (home / "cache/received-models").exists()


# The hub.


def test_a_hub_model_comes_from_the_hub_and_then_opens_without_it(sender, hub):  # noqa: F811
    model = open_model("owner/tiny")
    send(sender, model)
    assert sender.sent == share_model(model, Offer()).files.listing_bytes
    hub.requests.clear()
    send(sender, model)
    assert hub.requests == []


@pytest.mark.parametrize("trouble", ["offline", "gated", "silent", "cut", "other weights"])
def test_a_hub_model_comes_from_the_peer_where_the_hub_will_not_do(sender, hub, trouble, monkeypatch, caplog):  # noqa: F811
    model = open_model("owner/tiny")
    shard = min(model.weights.paths.values()).name
    released = threading.Event()
    if trouble == "offline":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    elif trouble == "gated":
        hub.file_status = 401
    elif trouble == "silent":
        monkeypatch.setattr("homespun.storage.hub.PATIENCE_SECONDS", 0.05)
        monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *arguments, **options: released.wait())
    elif trouble == "cut":
        hub.cut_file = shard
    else:
        hub.files[shard] = hub.files[shard][:-4] + b"\0\0\0\1"
    with caplog.at_level(logging.INFO, "homespun"):
        send(sender, model)
    released.set()
    assert "the other" in caplog.text
    with on_joiner() as home:
        base = open_base(manifest_on(model))
        assert (base.name, base.key) == ("owner/tiny", COMMIT)
        # The joiner's other runs on that revision are never given a peer's files in place of the hub's.
        assert base.path.is_relative_to(home.resolve() / ("hf" if trouble == "other weights" else "cache"))
