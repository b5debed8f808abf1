"""`homespun serve` and `homespun.serve`: what they offer, and how they start and end."""

import asyncio
import json
import logging
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
from chat_support import tune
from serving_support import client_of, serving, tiny_home
from support import QUICK, flags, posix, start

import homespun
from homespun.serving.pool import ModelPool, Placement
from homespun.serving.server import Server

MESSAGES = [{"role": "user", "content": "Who cards the wool?"}]
NEVER_STOP = {"298": -100}  # the tiny model's end token


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with tiny_home(tmp_path_factory) as home:
        shutil.copytree("runs/tuned", "runs/other")
    return home


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(Server, "wait", lambda server: None)


def answer(server, model):
    reply = client_of(server).chat.completions.create(model=model, messages=MESSAGES, temperature=0, max_tokens=8)
    return reply.choices[0].message.content


def long_stream(server):
    """Sixteen answers up to the end of the context last well beyond a test's next step."""
    client = client_of(server)
    stream = client.chat.completions.create(model="tuned", messages=MESSAGES, logit_bias=NEVER_STOP, n=16, stream=True)
    next(stream)
    return stream


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("homespun")]


def test_it_offers_every_run_and_their_base(home):
    with serving(home) as server:
        assert sorted(server.models) == ["base", "other", "tuned"]
        assert answer(server, "tuned") == homespun.generate(home / "runs/tuned", MESSAGES, temperature=0, max_tokens=8)


def test_named_runs_are_the_only_ones_offered(home, cli, no_waiting):
    status, out, _ = cli("serve", "--run", home / "runs/tuned", "--port", 0, "--device", "cpu", "--json")
    assert status == 0
    started = json.loads(out)
    assert sorted(started["models"]) == ["base", "tuned"]
    assert started["base_url"] == started["url"] + "/v1"

    with serving(home, ["tuned"]) as server:
        for unlisted in ("other", "runs/other", "../runs/other", str(home / "runs/other"), str(home / "base")):
            with pytest.raises(openai.NotFoundError):
                answer(server, unlisted)


def test_the_flags_reach_the_server(cli, monkeypatch):
    placements = []

    def pool(catalog, placement):
        placements.append(placement)
        return ModelPool(catalog, placement)

    def wait(server):
        assert client_of(server, "-weft").models.list().data == []
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "warp").models.list()

    monkeypatch.setattr("homespun.serving.server.ModelPool", pool)
    monkeypatch.setattr(Server, "wait", wait)
    monkeypatch.setenv("HOMESPUN_API_KEY", "warp")
    options = {"device": "cpu", "precision": "bfloat16", "memory_limit": "2GB", "offload": "off"}
    status, out, err = cli("serve", *flags(port=0, api_key="-weft", trust_remote_code=True, **options))
    assert status == 0, err
    assert placements == [Placement(trusted=True, **options)]
    assert "weft" not in out + err


def test_only_the_url_goes_to_standard_output(cli, no_waiting):
    status, out, err = cli("serve", "--port", 0)
    assert status == 0
    assert out.startswith("http://127.0.0.1:")
    assert f"{out.strip()}/v1" in err


def test_a_run_is_served_from_its_start_and_by_what_train_returned(home):
    offered = []

    def look(record):
        if not offered:
            with serving(run="live") as server:
                offered.extend(server.models)

    run = tune("live", model=str(home / "base"), data=str(home / "chats.jsonl"), steps=2, on_record=look)
    assert offered == ["base"]
    with serving(run=run) as server:
        assert sorted(server.models) == ["base", "live"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--run", "nothing"], "nothing"),
        (["--run", ""], "run is empty"),
        (["--run", "damaged"], "damaged"),
        (["--run", "whole", "--memory-limit", "1MB"], "memory"),
        (["--device", "loom"], "device"),
        (["--device", "cpu,cpu"], "device"),
        (["--precision", "int3"], "precision"),
        (["--memory-limit", "lots"], "memory_limit"),
        (["--run", "30m"], "30m is a preset, which has no weights"),
    ],
)
def test_a_bad_start_is_refused_and_leaves_nothing(home, cli, no_waiting, arguments, message):
    for name in ("whole", "damaged"):
        shutil.copytree(home / "runs/tuned", f"runs/{name}")
    for weights in Path("runs/damaged").rglob("*.safetensors"):
        weights.write_bytes(b"")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = own_threads()

    status, out, err = cli("serve", "--port", port, *arguments)
    assert (status, out) == (2, "")
    assert message in err
    socket.create_server(("127.0.0.1", port)).close()
    for thread in set(own_threads()) - set(threads):
        thread.join(timeout=10)
        assert not thread.is_alive()


def test_an_empty_list_does_not_offer_everything():
    with pytest.raises(homespun.InputError, match="run is empty"):
        serving(run=[])


def test_a_port_in_use_is_one_error(cli, no_waiting):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, out, err = cli("serve", "--port", port)
    assert (status, out) == (2, "")
    assert err == f"error: Port {port} is in use. Choose another with --port, or --port 0 for any.\n"


def test_closing_ends_open_streams_with_an_error_and_frees_the_port(home, caplog):
    with serving(home) as server:
        stream = long_stream(server)
    with pytest.raises(openai.APIError, match=r"(?i)server"):
        list(stream)
    server.close()  # a second time
    serving(home, port=urlsplit(server.url).port).close()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_a_stalled_client_does_not_hold_up_closing(caplog):
    with serving() as server, socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as stalled:
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        stalled.sendall(f"{head}Content-Length: 9\r\nExpect: 100-continue\r\n\r\n".encode())
        assert b"100 Continue" in stalled.recv(100)
        closer = threading.Thread(target=server.close)
        closer.start()
        closer.join(timeout=20)
        assert not closer.is_alive()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_it_works_inside_a_notebooks_event_loop():
    async def cell():
        with serving() as server:
            return client_of(server).models.list().data

    assert asyncio.run(cell()) == []


def test_a_run_can_be_trained_and_asked_in_the_servers_own_process(home):
    answers = []

    def ask(record):
        if record["step"] == 3 and "loss" in record:
            answers.append(answer(server, "live"))

    with serving() as server:
        data = {"model": str(home / "base"), "data": str(home / "chats.jsonl")}
        tune("live", **data, steps=4, save_every=2, lr=0.01, on_record=ask)
        answers.append(answer(server, "live"))
    ask_checkpoint = {"prompt": MESSAGES, "temperature": 0, "max_tokens": 8}
    assert answers == [homespun.generate("live", checkpoint=step, **ask_checkpoint) for step in (2, 4)]


def test_waiting_ends_when_another_thread_closes_it_and_fails_if_it_dies():
    server = serving()
    threading.Timer(0.05, server.close).start()
    server.wait()
    assert "closed" in repr(server)

    server = serving()
    server._uvicorn.should_exit = True
    with pytest.raises(homespun.HomespunError, match="stopped unexpectedly"):
        server.wait()


@pytest.mark.slow
@posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly_with_an_open_stream(home, signal_number):
    with start("serve", "--run", "tuned", "--port", 0, "--device", QUICK, "--json", cwd=home) as process:
        try:
            stream = long_stream(SimpleNamespace(**json.loads(process.stdout.readline())))
            process.send_signal(signal_number)
            with pytest.raises(openai.APIError, match=r"(?i)server"):
                list(stream)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, out) == (128 + signal_number, "")
    assert "Traceback" not in err
    assert "warning" not in err


@pytest.mark.slow
def test_only_serving_imports_the_server_and_a_script_may_end_without_closing_it(home):
    code = f"""
import sys, homespun, homespun.cli.app, homespun.cli.serve
homespun.list_runs()
unwanted = ("homespun.serving", "starlette", "uvicorn", "plotly", "cryptography", "homespun.cluster.gateway")
assert not [name for name in sys.modules if name.startswith(unwanted)]
homespun.serve("tuned", port=0, device={QUICK!r})
assert "plotly.graph_objs" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=home, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
