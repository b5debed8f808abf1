"""`export --push`, with huggingface_hub's real client and a server on loopback that stands in for the hub."""

import base64
import json
import os
import shlex
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from chat_support import write_chats, write_model
from support import write_corpus

import homespun

TOKEN = "hf_onlyForTheStandIn"
COMMIT = "a" * 40


@dataclass
class Repo:
    private: bool = True
    files: dict = field(default_factory=lambda: {".gitattributes": b""})
    commits: int = 0

    def tags(self):
        card = self.files.get("README.md", b"").decode()
        return yaml.safe_load(card.split("---")[1]).get("tags", []) if card.startswith("---") else []


class Hub(ThreadingHTTPServer):
    """The user `weaver` belongs to the organization `guild`. Weights go through Git LFS, as on the real hub."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.blobs = {}
        self.role = "write"
        self.is_full = False


class HubHandler(BaseHTTPRequestHandler):
    def answer(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/whoami-v2":
            auth = {"accessToken": {"role": hub.role}}
            return self.reply({"name": "weaver", "orgs": [{"name": "guild"}], "auth": auth})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            links = [each | {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}} for each in objects]
            return self.reply({"objects": links})
        owner, name, *action = path.removeprefix("/api/models/").split("/")
        if f"{owner}/{name}" not in hub.repos:
            return self.reply({"error": "Repository not found"}, 404, "RepoNotFound")
        return self.on_repo(f"{owner}/{name}", action[0] if action else "revision", body)

    do_GET = do_POST = do_PUT = answer

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(private=request.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def on_repo(self, name, action, body):
        repo = self.server.repos[name]
        if action == "revision":
            files = [{"rfilename": file} for file in repo.files]
            self.reply({"id": name, "sha": COMMIT, "private": repo.private, "tags": repo.tags(), "siblings": files})
        elif action == "tree":
            self.reply([{"type": "file", "path": file, "size": 0, "oid": COMMIT} for file in repo.files])
        elif action == "auth-check":
            self.reply({}, 200 if name.startswith(("weaver/", "guild/")) else 403)
        elif action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths]
            pairs = zip(paths, modes, strict=True)
            self.reply({"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in pairs]})
        elif self.server.is_full:
            self.reply({"error": "Private repository storage limit reached"}, 403)
        else:
            self.commit(repo, [json.loads(line) for line in body.splitlines()])
            url = f"{self.server.url}/{name}/commit/{COMMIT}"
            self.reply({"commitUrl": url, "commitOid": COMMIT})

    def commit(self, repo, operations):
        repo.commits += 1
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del repo.files[value["path"]]

    def reply(self, value, status=200, error=None):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        constants = {
            "ENDPOINT": server.url,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("upload"))
        patch.setattr("homespun.selftest.verdicts._run_once", lambda device, trial: [])
        patch.setattr("homespun.training.launch.draw_runs", lambda folders, path: None)
        write_corpus(Path("corpus.jsonl"))
        write_model()
        write_chats()
        data = Path("chats.jsonl").absolute()
        return homespun.train(model=str(Path("base").absolute()), data=data, steps=1, device="cpu").path.absolute()


@pytest.fixture
def push(cli, run):
    def export(name, *flags, out="out"):
        return cli("export", "--run", run, "--out-path", out, "--push", name, "--device", "cpu", *flags)

    return export


def contents(folder):
    return {".gitattributes": b""} | {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(("name", "flags"), [("weaver/loom", []), ("guild/loom", ["--public"])])
def test_an_export_arrives_whole_in_one_commit_and_is_private_unless_asked(hub, push, run, name, flags):
    status, out, err = push(name, "--json", *flags)
    assert status == 0
    repo = hub.repos[name]
    assert (repo.files, repo.commits, repo.private) == (contents("out"), 1, not flags)
    assert json.loads(out)["url"] == f"{hub.url}/{name}"
    assert TOKEN not in out + err
    for data in repo.files.values():
        assert str(run.parent.parent).encode() not in data


def test_a_later_export_removes_only_what_would_be_loaded_in_its_place(hub, push):
    assert push("weaver/loom", "--format", "adapter", out="adapter")[0] == 0
    repo = hub.repos["weaver/loom"]
    repo.files["notes.txt"] = b"Mine"
    status, _, err = push("weaver/loom")
    assert status == 0
    assert repo.files == contents("out") | {"notes.txt": b"Mine"}
    assert "adapter_config.json, adapter_model.safetensors would be loaded by mistake" in err
    assert "did not replace: notes.txt" in err


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("loom", [], "names no owner"),
        ("weaver/a loom", [], "Write it as OWNER/NAME"),
        ("stranger/new", [], "may write as weaver or guild"),
        ("stranger/theirs", ["--public"], "does not let your token write"),
        ("weaver/open", [], "exists and is public"),
        ("weaver/closed", ["--public"], "exists and is private"),
        ("weaver/other", [], "files that Homespun did not export"),
    ],
)
def test_a_wrong_destination_is_refused_before_any_work(hub, push, name, flags, message):
    hub.repos = {
        "stranger/theirs": Repo(private=False),
        "weaver/open": Repo(private=False),
        "weaver/closed": Repo(),
        "weaver/other": Repo(files={"model.safetensors": b"precious"}),
    }
    before = repr(hub.repos)
    status, _, err = push(name, *flags)
    assert (status, repr(hub.repos), Path("out").exists()) == (2, before, False)
    assert message in err


def test_a_login_that_cannot_write_is_refused_before_any_work(hub, push, cli, run, monkeypatch):
    def refusal():
        status, _, err = push("weaver/loom")
        assert (status, hub.repos, Path("out").exists()) == (2, {}, False)
        return err

    hub.role = "read"
    assert "may only read" in refusal()
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "hf auth login" in refusal()
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a Hugging Face login" in refusal()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.shutdown()
    hub.server_close()
    assert "cannot reach the hub" in refusal()
    status, _, err = cli("export", "--run", run, "--out-path", "out", "--public")
    assert status == 2
    assert "--push" in err


def test_a_failed_upload_keeps_the_export_and_gives_a_command_that_finishes_it(hub, push):
    assert push("weaver/loom", "--format", "adapter", out="adapter")[0] == 0
    hub.is_full = True
    status, _, err = push("weaver/loom")
    assert status == 1
    assert "storage limit reached" in err

    hub.is_full = False
    _, *arguments = shlex.split(err.rpartition("run: ")[2])
    quiet = dict.fromkeys(["HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"], "1")
    env = os.environ | quiet | {"HF_ENDPOINT": hub.url, "HF_HOME": "hf"}
    subprocess.run([Path(sys.executable).with_name("hf"), *arguments], env=env, check=True, timeout=60)
    assert hub.repos["weaver/loom"].files == contents("out")
