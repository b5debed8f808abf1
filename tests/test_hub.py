"""Models from a hub, played by a server on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from chat_support import write_chats, write_model
from support import QUICK, start

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        headers, status = {"X-Repo-Commit": COMMIT}, 200
        if "/owner/tiny" not in self.path:
            headers["X-Error-Code"], status, body = "GatedRepo" if "gated" in self.path else "RepoNotFound", 401, b"{}"
        elif "/tree/" in self.path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(listing).encode()
        elif "/api/" in self.path:
            body = json.dumps(
                {"id": "owner/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        else:
            body = files[self.path.rpartition("/")[2]]
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:99] if self.path.endswith(self.server.cut) else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    write_model(), write_chats()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked, server.cut = Path("base").resolve(), [], ()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}

        def run(*arguments):
            process = start(*arguments, "--device", QUICK, env=env | {"HF_HUB_DISABLE_TELEMETRY": "1"})
            err = process.communicate()[1]
            return process.returncode, err

        server.run = run
        yield server
        server.shutdown()


def test_plan_fetches_no_weights_and_a_cached_model_works_offline(hub):
    options = ["--model", "owner/tiny", "--data", "chats.jsonl", "--steps", 1]
    assert hub.run("plan", *options)[0] == 0
    assert hub.run("train", *options, "--memory-limit", "10MB")[0] == 2
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    assert hub.run("train", *options)[0] == 0
    hub.shutdown(), hub.server_close()
    assert hub.run("train", *options, "--name", "offline")[0] == 0
    assert hub.run("generate", "--run", "offline", "--prompt", "Who?", "--max-tokens", 2)[0] == 0
    status, err = hub.run("plan", "--model", "owner/other")
    assert status == 2 and "connection" in err


def test_an_interrupted_download_goes_on(hub):
    options = ["train", "--model", "owner/tiny", "--data", "chats.jsonl", "--steps", 1]
    first, *_, hub.cut = sorted(path.name for path in hub.folder.glob("*.safetensors"))
    status, err = hub.run(*options)
    assert status == 2 and "the same command continues" in err and "Traceback" not in err
    hub.cut, hub.asked = (), []
    assert hub.run(*options)[0] == 0
    assert not any(path.endswith(first) for path in hub.asked)


@pytest.mark.parametrize(
    ("name", "advice"), [("owner/gated", "Accept its licence"), ("owner/absent", "nor a model on the hub")]
)
def test_a_gated_or_missing_model(hub, name, advice):
    status, err = hub.run("train", "--model", name, "--data", "chats.jsonl")
    assert (status, len(err.splitlines())) == (2, 1)
    assert name in err and advice in err
