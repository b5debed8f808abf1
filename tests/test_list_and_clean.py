"""`homespun list` and `homespun clean`."""

import errno
import gc
import json
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
from filelock import FileLock
from support import QUICK, TINY, assert_same_run, built_once, flags, interrupt, start, train, wait_for_step

import homespun
from homespun.commands import cleaning
from homespun.loading.sources import open_model
from homespun.runs.folder import RunFolder
from homespun.storage import cache_use, files
from homespun.storage.cache import cached
from homespun.storage.cache_contents import KINDS
from homespun.storage.cache_use import using_cache

SOURCE = Path(homespun.__file__).parent
STORED = Path(__file__).with_name("fixtures") / "format-1"
SLOW_KINDS = {"kernels", "selftest", "rooflines"}
needs_links = pytest.mark.skipif(os.name == "nt", reason="making a symbolic link needs a privilege on Windows")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Cleaning must not empty the cache that other tests share. What is slow to make is linked from there."""
    folder = tmp_path / "cache"
    folder.mkdir()
    for kind in SLOW_KINDS if os.name != "nt" else ():
        shared = Path(os.environ["HOMESPUN_CACHE"], kind)
        shared.mkdir(exist_ok=True)
        (folder / kind).symlink_to(shared)
    monkeypatch.setenv("HOMESPUN_CACHE", str(folder))
    monkeypatch.setattr(cache_use, "_whole_process", cache_use._Use())
    return folder


@pytest.fixture
def finished(request):
    """runs/run, with checkpoints at steps 5 and 6, of which the last is the best."""
    built_once("a run to clean", lambda: train(save_every=1).steps, {"runs": "runs"})
    request.getfixturevalue("own_cache")
    return RunFolder.named("run")


def copy_run(name, stored_name="run"):
    shutil.copytree("runs/run", f"runs/{name}")
    edit_manifest(name, lambda record: record["settings"].update(name=stored_name))
    Path("runs", name, "config.yaml").write_text(f"name: {stored_name}\n")
    return RunFolder.named(name)


def edit_manifest(name, edit):
    path = Path("runs", name, "run.json")
    record = json.loads(path.read_text())
    edit(record)
    path.write_text(json.dumps(record))


def damage(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 0xFF
    path.write_bytes(content)


def steps_of(name="run"):
    return sorted(RunFolder.named(name).checkpoints.paths())


def snapshot():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def disk_bytes(folder="."):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}.values())


def states():
    return {run.name: run.state for run in homespun.list_runs().runs}


def make_entry(kind, key):
    with using_cache():
        return cached(kind, key, lambda folder: (folder / "content").write_bytes(b"x" * 1000))


def test_list_tells_each_kind_of_folder_and_changes_nothing(finished, cli):
    copy_run("run.old-1")
    copy_run("mine.old-1", stored_name="mine.old-1")
    copy_run(".partial-0123abcd-next")
    shutil.rmtree(copy_run("early").checkpoints.folder)
    shutil.rmtree(copy_run("halted").checkpoints.path(6))
    (copy_run("garbled").path / "run.json").write_text("{")
    (copy_run("empty").path / "run.json").write_text('{"format_version": 1}')
    (copy_run("headless").path / "run.json").unlink()
    for path in copy_run("weightless").checkpoints.paths().values():
        (path / "model.safetensors").unlink()
    edit_manifest(copy_run("future").path.name, lambda record: record.update(format_version=99))
    Path("runs/theirs/checkpoints").mkdir(parents=True)
    Path("runs/theirs/log.txt").write_text("Step 4: loss=5.6e+00 | toks=64\nStep 4 validation: val_loss=5.1\n")
    Path("runs/pictures").mkdir()
    Path("runs/comparison.png").touch()

    before = snapshot()
    status, out, _ = cli("list", "--json")
    runs = {run["name"]: run for run in json.loads(out)["runs"]}
    assert status == 0
    assert {name: (run["state"], run["step"]) for name, run in runs.items()} == {
        "run": ("finished", 6),
        "run.old-1": ("moved aside", 6),
        "mine.old-1": ("finished", 6),
        "early": ("stopped", 0),
        "halted": ("stopped", 5),
        "garbled": ("damaged", 6),
        "empty": ("damaged", 6),
        "headless": ("damaged", 6),
        "weightless": ("damaged", None),
        "future": ("newer format", 6),
        "theirs": ("other tool", 5),  # its log counts from 0
    }
    rows = map(json.loads, finished.metrics.read_text().splitlines())
    assert runs["run"]["val_loss"] == min(row["val_loss"] for row in rows if "val_loss" in row)
    assert runs["run"]["bytes"] == disk_bytes("runs/run")
    assert runs["theirs"]["val_loss"] == 5.1
    assert re.search(r"^run\.old-1 +moved aside +2m, from scratch", cli("list")[1], re.MULTILINE)
    assert snapshot() == before


def test_without_runs_there_is_nothing_to_list_or_clean(own_cache, cli):
    assert "no runs" in cli("list")[1]
    assert "nothing to remove" in cli("clean", "--yes")[1]
    assert cli("clean", "absent", "--yes")[0] == 2
    with pytest.raises(homespun.InputError, match="True or False"):
        homespun.clean(yes="no")
    assert not Path("runs").exists()


def test_looking_at_the_lock_does_not_get_a_run_refused(finished):
    look = FileLock(finished.lock, thread_local=False)
    look.acquire()
    threading.Timer(0.05, look.release).start()
    with finished.locked():
        assert states() == {"run": "running"}
        assert homespun.clean(yes=True).items == []
    assert states() == {"run": "finished"}


def test_clean_frees_what_it_showed_and_counts_hard_links(finished, cli):
    old = copy_run("run.old-1")
    weights = old.checkpoints.path(6) / "model.safetensors"
    os.link(weights, "kept-elsewhere")
    os.link(finished.checkpoints.path(5) / "model.safetensors", old.path / "loss.png")  # both of its names go
    Path("runs/run/checkpoints/.partial-0123abcd-step-0000007").mkdir()
    Path("runs/run/.partial-0123abcd-config.yaml").write_text("name")
    shutil.copytree(finished.checkpoints.path(6), "runs/run/checkpoints/damaged-step-0000007")
    shutil.copytree(finished.checkpoints.path(6), "runs/run/checkpoints/superseded-step-0000008")
    entry = make_entry("packed", 1)
    assert homespun.list_runs().bytes == disk_bytes("runs")

    before, size = snapshot(), disk_bytes()
    shown = homespun.clean()
    assert "add --yes" in cli("clean")[1]
    assert snapshot() == before

    done = homespun.clean(yes=True)
    assert done.items == shown.items
    assert done.bytes == size - disk_bytes()
    assert os.listdir("runs") == ["run"]
    assert os.listdir("runs/run/checkpoints") == ["step-0000006"]
    assert not entry.exists()
    finished.checkpoints.last().verify("model.safetensors", "optimizer.safetensors")
    assert homespun.clean().items == []


def test_naming_a_run_cleans_only_it_and_its_moved_aside_copies(finished):
    copy_run("run.old-1")
    copy_run("other", "other")
    copy_run("other.old-1", "other")
    entry = make_entry("text", 1)
    homespun.clean("run", yes=True)
    assert sorted(os.listdir("runs")) == ["other", "other.old-1", "run"]
    assert (steps_of("run"), steps_of("other"), entry.exists()) == ([6], [5, 6], True)
    homespun.clean("runs/other.old-1", yes=True)
    assert sorted(os.listdir("runs")) == ["other", "run"]


@pytest.mark.parametrize(
    ("damaged", "left"),
    [
        ({6: "state.json"}, [5]),
        ({6: "model.safetensors"}, [5, 6]),  # it is the best
        ({6: "optimizer.safetensors"}, [5, 6]),
        ({5: "model.safetensors"}, [6]),
        ({5: "model.safetensors", 6: "model.safetensors"}, [5, 6]),
    ],
)
def test_the_fallback_goes_only_if_the_last_checkpoint_is_whole(finished, damaged, left):
    for step, file in damaged.items():
        damage(finished.checkpoints.path(step) / file)
    homespun.clean(yes=True)
    assert steps_of() == left


def test_the_best_checkpoint_stays_beside_the_last(finished):
    last = finished.checkpoints.last()
    tensors = last.tensors("model.safetensors")
    for step in (7, 8):
        last.state.step = last.state.validated = step
        last.state.val_loss += 1
        finished.checkpoints.save(last.state, {"model.safetensors": list(tensors)}, tensors.__getitem__)
    assert steps_of() == [6, 7, 8]
    homespun.clean(yes=True)
    assert steps_of() == [6, 8]


def test_what_a_user_named_or_made_stays(finished):
    copy_run("mine.old-1", stored_name="mine.old-1")
    copy_run("backup.old-1")
    Path(copy_run("run.old-1").path, "config.yaml").write_text("name: run.old-1\n")  # it was resumed by this name
    Path(copy_run("run.old-2").path, "notes.txt").touch()
    Path(copy_run("run.old-3").checkpoints.path(5), "notes.txt").touch()
    Path(copy_run("run.old-4").path, "data").mkdir()
    Path("runs/run.old-4/data/mine.csv").touch()
    Path("runs/run.old-5").mkdir()  # --overwrite also moves a folder that is no run
    Path("runs/.partial-0123abcd-being-written").mkdir()
    Path("runs/run/checkpoints/step-0000005/notes.txt").touch()
    folders = sorted(os.listdir("runs"))
    kept = {item.path.as_posix(): item.reason for item in homespun.clean(yes=True).kept}
    assert sorted(os.listdir("runs")) == folders
    assert steps_of() == [5, 6]
    assert "notes.txt" in kept["runs/run.old-2"]


def test_other_files_in_the_cache_folder_stay(own_cache):
    digest = "0123456789abcdef01234567"
    theirs = ["notes.txt", "text/novel.txt", f"text/{digest}/novel.txt", f"photos/{digest}/lock", f"trusted/{digest}"]
    theirs += [f"hub/{digest}", "hub/models--owner--name/blobs/weights", f"digests/{digest}/ready"]
    for name in theirs:
        (own_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (own_cache / name).write_text("mine")
    entry = make_entry("text", 1)
    assert [item.path for item in homespun.clean(yes=True).items] == [entry.parent]
    assert all((own_cache / name).exists() for name in theirs)


@needs_links
def test_nothing_is_removed_through_a_link(finished, own_cache):
    copy_run("run.old-1")
    copy_run("linked", "linked")
    entries = [make_entry("text", 1), make_entry("chats", 1)]
    Path("runs/favourite").symlink_to(copy_run("run.old-2").path.absolute())
    Path("elsewhere").mkdir()
    moved = ["runs/run.old-1", "runs/linked/checkpoints", finished.checkpoints.path(5), own_cache / "text", entries[1]]
    for number, path in enumerate(map(Path, moved)):
        path.symlink_to(path.rename(f"elsewhere/{number}").absolute())
    assert homespun.clean(yes=True).items == []


def test_a_base_without_a_copy_stays_for_the_run_that_needs_it(finished):
    def make_child(name, stored_name, base, step):
        copy_run(name, stored_name)
        edit_manifest(name, lambda record: record.update(base={"name": f"C:\\moved\\runs\\{base}", "version": step}))

    copy_run("first.old-1", "first")
    make_child("second.old-1", "second", "first", "6")
    make_child("third", "third", "second", "6")
    make_child("fourth", "fourth", "run", "5")
    copy_run("fifth.old-1", "fifth")
    adapter = str(Path("runs/fifth.old-1/checkpoints/step-0000006").absolute())
    edit_manifest("fourth", lambda record: record["settings"].update(adapter=adapter))
    homespun.clean(yes=True)
    assert {"first.old-1", "second.old-1", "fifth.old-1"} < set(states())
    assert steps_of() == [5, 6]

    shutil.rmtree("runs/third")
    shutil.rmtree("runs/fourth")
    homespun.clean(yes=True)
    assert (list(states()), steps_of()) == (["run"], [6])


@pytest.mark.slow
def test_a_run_with_a_copy_of_its_base_outlives_that_base(finished):
    homespun.train(model="run", name="child", data="corpus.jsonl", method="lora", steps=1, seq_len=32, device="cpu")
    before = homespun.eval("child", "corpus.jsonl", device="cpu").loss
    finished.set_aside()
    gc.collect()
    size = disk_bytes()
    assert homespun.clean(yes=True).bytes == size - disk_bytes()
    [child] = homespun.list_runs().runs
    assert (child.name, Path(child.base).name, child.method) == ("child", "run", "lora")
    assert homespun.eval("child", "corpus.jsonl", device="cpu").loss == before


def test_a_continued_run_keeps_what_it_needs_of_its_parent(finished):
    def go_on(name, **settings):
        return homespun.train(continue_from="run", name=name, steps=2, device="cpu", **settings)

    homespun.clean(yes=True)
    go_on("straight")
    shutil.copytree("runs/straight", "runs/child")
    for path in RunFolder.named("child").checkpoints.paths().values():  # as after a kill before the first save
        shutil.rmtree(path)
    finished.set_aside()
    gc.collect()

    homespun.clean(yes=True)
    assert states() == {"child": "stopped", "straight": "finished"}
    assert (steps_of("runs/child/parent"), steps_of("runs/straight/parent")) == ([6], [])
    go_on("child")
    assert_same_run("child", "straight")
    assert [Path(run.parent).name for run in homespun.list_runs().runs] == ["run", "run"]


def test_the_runs_of_the_first_release_are_listed_and_keep_their_models(own_cache):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    before = [(run.name, run.state, run.step, run.val_loss) for run in homespun.list_runs().runs]
    assert before
    assert {state for _, state, _, _ in before} <= {"stopped", "finished"}
    homespun.clean(yes=True)
    assert [(run.name, run.state, run.step, run.val_loss) for run in homespun.list_runs().runs] == before


def test_what_is_being_read_stays(finished):
    copy_run("run.old-1")
    models = [open_model("run", 5), open_model("run.old-1")]
    with using_cache():
        cached("packed", 1, lambda folder: None)
        assert homespun.clean(yes=True).items == []
    del models
    gc.collect()
    assert len(homespun.clean(yes=True).items) == 3


def test_what_comes_into_use_after_the_plan_stays(finished, monkeypatch):
    models = []
    monkeypatch.setattr(cleaning, "plan_cache", lambda plan: models.append(open_model("run", 5)))
    assert homespun.clean(yes=True).items == []
    assert steps_of() == [5, 6]


def test_an_unfinished_run_keeps_its_cache_from_any_folder(own_cache, monkeypatch):
    Path("project").mkdir()
    shutil.copy("corpus.jsonl", "project")
    with monkeypatch.context() as patch:
        patch.chdir("project")
        interrupt(2)
    needed = sorted(own_cache.glob("*/*/ready"))
    assert {"text", "bpe"} <= {path.parts[-3] for path in needed}
    unused = make_entry("text", "of no run")
    assert [item.path for item in homespun.clean(yes=True).items] == [unused.parent]

    monkeypatch.chdir(Path("project").rename("moved"))
    assert homespun.clean(yes=True).items == []
    assert sorted(own_cache.glob("*/*/ready")) == needed
    train()
    homespun.clean(yes=True)
    assert [path for kind in KINDS.keys() - SLOW_KINDS for path in own_cache.glob(f"{kind}/*")] == []


def test_an_interrupted_clean_leaves_nothing_that_looks_whole(finished, monkeypatch, cli):
    copy_run("run.old-1")
    entry = make_entry("hf-models", 1)

    def fail_midway(path):
        next(file for file in path.rglob("*") if file.is_file()).unlink()
        raise PermissionError(errno.EACCES, "Permission denied")

    size = disk_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(cleaning, "delete", fail_midway)
        status, out, err = cli("clean", "--yes", "--json")
    assert (status, json.loads(out)["bytes"]) == (1, size - disk_bytes())
    assert "Permission denied" in err
    assert (list(states()), RunFolder.names(), steps_of(), entry.exists()) == (["run"], ["run"], [6], False)

    size = disk_bytes()
    assert homespun.clean(yes=True).bytes == size - disk_bytes() > 0
    assert list(Path().rglob(f"{files.PARTIAL}*")) == []


def test_every_kind_of_cache_entry_is_known_to_clean():
    source = "".join(path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    kinds = set(re.findall(r'(?:\bcached\(|cache_entry\(|cache_folder\(\) / |CACHE_KIND = )\s*"([\w-]+)"', source))
    assert kinds - set(KINDS) == {"trusted", "hub-lists"}


@pytest.mark.slow
def test_a_live_run_is_listed_and_loses_nothing(own_cache):
    settings = TINY | {"device": QUICK, "steps": 100_000, "save_every": 1}
    process = start("train", *flags(**settings, name="run"))
    try:
        wait_for_step(process, 3)
        needed = sorted(own_cache.glob("*/*/ready"))
        shutil.rmtree(own_cache / "needs")  # the leases alone must do
        for step in (5, 10, 15):
            wait_for_step(process, step)
            [run] = homespun.list_runs().runs
            assert run.state == "running"
            assert run.step >= step
            assert homespun.clean(yes=True).items == []
    finally:
        process.kill()
        process.communicate()
    assert sorted(own_cache.glob("*/*/ready")) == needed
    assert states() == {"run": "stopped"}

    assert homespun.clean(yes=True).bytes > 0  # a killed process holds no lease
    assert list(own_cache.glob("text/*")) == []
    last = steps_of()[-1] + 2
    interrupt(last, **settings)
    interrupt(last, name="straight", **settings)
    assert_same_run("run", "straight")
