"""The names under which a server offers runs and their bases."""

import json
import os
import shutil
from pathlib import Path

import pytest
from chat_support import tune
from serving_support import tiny_home
from support import train

from homespun.errors import InputError
from homespun.serving.catalog import Catalog
from homespun.serving.refusals import UnknownModel


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with tiny_home(tmp_path_factory) as home:
        train("small", steps=1)
        tune("on-small", model="small", steps=1)
    return home


@pytest.fixture(autouse=True)
def runs(built, workplace):
    shutil.copytree(built / "runs", "runs")


def copy_with_base(name, /, **base):
    shutil.copytree("runs/tuned", f"runs/{name}")
    os.utime(f"runs/{name}/tokenizer")  # it is the newest run
    manifest = json.loads(Path("runs/tuned/run.json").read_text())
    Path(f"runs/{name}/run.json").write_text(json.dumps(manifest | {"base": manifest["base"] | base}))


def bases(catalog):
    return {name: model.base for name, model in catalog.models().items()}


def test_runs_and_their_bases_are_listed_without_a_path():
    catalog = Catalog()
    assert bases(catalog) == {"base": None, "tuned": "base", "small": None, "small@1": None, "on-small": "small@1"}
    assert [name for name, model in catalog.models().items() if not model.chat] == ["small"]
    assert not any(model.reads_images for model in catalog.models().values())


def test_a_new_run_is_found_and_changes_no_name():
    catalog = Catalog()
    before = bases(catalog)
    copy_with_base("a", name="C:\\models\\base", key="0123456789")
    copy_with_base("b", name="owner/model", version="abc", key="abc")
    copy_with_base("c", name="owner/model", version="def", key="def")
    added = {"a": "base@01234567", "b": "owner/model", "c": "owner/model@def"}
    assert bases(catalog) == before | added | dict.fromkeys(added.values())


def test_a_run_without_a_model_is_still_a_run():
    shutil.rmtree("runs/tuned/checkpoints")
    Path("runs/small/run.json").write_text("{")
    Path("runs/notes").mkdir()
    catalog = Catalog()
    assert sorted(catalog.runs()) == ["on-small", "small", "tuned"]
    assert sorted(catalog.models()) == ["base", "on-small", "small@1"]
    with pytest.raises(UnknownModel, match="no checkpoint yet"):
        catalog.model("tuned")


def test_a_named_folder_is_still_found_after_a_change_of_directory(built, monkeypatch):
    shutil.copytree(built / "base", "model")
    catalog = Catalog(["model"])
    monkeypatch.chdir("runs")
    assert catalog.model("model").published.tokenizer.size == 300


def test_only_the_models_that_were_named_are_listed(built):
    shutil.move("runs/tuned", "elsewhere")
    catalog = Catalog(["elsewhere", built / "base"])
    assert catalog.named == ["elsewhere", "base"]
    assert list(catalog.runs()) == ["elsewhere"]
    assert bases(catalog) == {"base": None, "elsewhere": "base"}
    for name in ("small", "runs/small", "../runs/small", str(built / "base"), "owner/model", "", "\0"):
        with pytest.raises(UnknownModel):
            catalog.model(name)
    with pytest.raises(InputError, match="Two of the models to serve are called small"):
        Catalog(["small", built / "runs/small"])
    with pytest.raises(InputError, match="There is no run"):
        Catalog(["smal"])
