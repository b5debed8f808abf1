"""`train --machines`, `join` and `--hosts` with a code, as a user runs them. Each test follows one run to its end."""

import base64
import itertools
import json
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from chat_support import QUESTION, tune, write_chats, write_model
from join_support import NETWORK, Cluster, Machine, assert_same_result
from support import TINY, built_once, checkpoint, column, interrupt, metrics, posix, train

import homespun
from homespun.cluster.addresses import DEFAULT_PORT
from homespun.cluster.code import Code
from homespun.runs.checkpoints import WEIGHTS

pytestmark = [pytest.mark.slow, pytest.mark.mlx, posix]

# Long enough to outlast all that happens to it. A machine that leaves takes some unsaved steps with it.
LONG_RUN = TINY | {"steps": 44, "batch_size": 6, "optimizer": "adamw", "eval_every": 20, "save_every": 2}
PEER_TIMEOUT = 8
CAPTURE = Path("link.pcap")
tcp_streams = NETWORK["tcp_streams"]

# It has no code, and tries a web request, TLS without a certificate, and each recording that it is given. It prints
# the length of each answer.
STRANGER = """
import contextlib, json, socket, ssl, sys

def answer_to(request, wrap=lambda tcp: tcp):
    ip, port = sys.argv[1].split(":")
    answer = b""
    with socket.create_connection((ip, int(port)), 60) as tcp, contextlib.suppress(ConnectionError, ssl.SSLError):
        connection = wrap(tcp)
        connection.sendall(request)
        while data := connection.recv(2**16):
            answer += data
    return len(answer)

tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
request = json.dumps({"version": sys.argv[2], "service": "job"}).encode()
print(json.dumps({
    "web": answer_to(b"GET / HTTP/1.0\\r\\n\\r\\n"),
    "no certificate": answer_to(len(request).to_bytes(8, "big") + request, tls.wrap_socket),
    "replays": [answer_to(bytes.fromhex(line)) for line in sys.stdin],
}))
"""
HANDSHAKE_BYTES = 2000  # A gateway's half of a handshake is less, and the description of a job is more.


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def unbroken():
    """The name of a finished `LONG_RUN` on one device."""
    built_once("an unbroken run", lambda: train("unbroken", **LONG_RUN), {"runs/unbroken": "runs/unbroken"})
    return "unbroken"


def found_in(contents, secrets):
    return {name for name, secret in secrets.items() if any(secret in content for content in contents)}


def cluster_sizes(machine):
    """The number of processes in each stretch of the run's history."""
    sizes = [len(row.get("device_tokens", [row["tokens"]])) for row in metrics(machine.run)]
    return [size for size, _ in itertools.groupby(sizes)]


def is_encrypted(stream):
    """Whether it is TLS records from end to end, with only the hellos in the clear, and the rest looks random."""
    change_cipher_spec, handshake, application_data = 20, 22, 23
    hellos = (1, 2)  # The client's and the server's.
    ciphertext = bytearray()
    rest = memoryview(stream)
    while len(rest) > 5:
        kind, end = rest[0], 5 + int.from_bytes(rest[3:5])
        if kind == application_data:
            ciphertext += rest[5:end]
        elif not (kind == change_cipher_spec or (kind == handshake and rest[5] in hellos)):
            return False
        rest = rest[end:]
    return len(zlib.compress(ciphertext)) >= len(ciphertext)  # Floats would shrink, by their exponents.


def assert_a_stranger_gets_nothing(stranger, first, second):
    """It tries a wrong code, no code, and all that the second machine has sent so far."""
    assert "The code is wrong" in stranger.join(f"homespun join {first.address} {Code.new().reveal()}").finish(2)
    assert not any(stranger.files().values())

    recordings = []
    if stranger.cluster.can_capture:
        recordings = [stream for (source, _), stream in tcp_streams(CAPTURE).items() if source[0] == second.host.ip]
        assert len(recordings) >= 5  # The job, its files, the heartbeats, and the ring's two edges.
    command = stranger.python("-c", STRANGER, first.address, homespun.__version__)
    lines = "".join(f"{recording.hex()}\n" for recording in recordings)
    answers = json.loads(subprocess.check_output(command, input=lines, text=True))
    assert answers["web"] == answers["no certificate"] == 0
    assert len(answers["replays"]) == len(recordings)
    assert max(answers["replays"], default=0) < HANDSHAKE_BYTES


def assert_the_link_hid(secrets, first, second, gradient_bytes):
    streams = tcp_streams(CAPTURE)
    assert not found_in([CAPTURE.read_bytes(), *streams.values()], secrets)
    pair = {first.host.ip, second.host.ip}
    between = {ends: stream for ends, stream in streams.items() if {ip for ip, _ in ends} == pair}
    assert sum(map(len, between.values())) > 2 * gradient_bytes  # So the gradients are in there, both ways.
    assert all(map(is_encrypted, between.values()))
    assert all((first.host.ip, DEFAULT_PORT) in ends for ends in between)  # No other port needs to be open.


def test_an_empty_machine_joins_by_the_line_and_nobody_else_learns_anything(cluster, monkeypatch):
    first = Machine(cluster, "first", "cpu")
    second = Machine(cluster, "second", "mlx:cpu", brand_new=True)
    stranger = Machine(cluster, "stranger")
    write_model()
    write_chats()
    settings = {"method": "lora", "steps": 30, "batch_size": 4, "eval_every": 15, "sample_prompts": QUESTION}
    tune("alone", **settings)
    answer = homespun.generate("alone", QUESTION, temperature=0, max_tokens=8)
    inputs = {"model": shutil.move("base", first.folder), "data": shutil.move("chats.jsonl", first.folder)}

    with cluster.capture(CAPTURE):
        leader = first.train(**inputs | settings, machines=2, save_every=2)
        line = leader.join_line()
        joiner = second.join(line)
        joiner.expect_training(machines=2)
        assert_a_stranger_gets_nothing(stranger, first, second)
        leader.expect("Turned away a connection .* it has another code")
        cluster.hurry()
        logs = [leader.finish(), joiner.finish()]

    # The result is that of one device, both took part in it, and nothing made them start again.
    assert_same_result([first, second], "alone")
    assert np.sum(column(second.run, "device_tokens"), axis=0).all()
    assert [log.count("Cluster: ") for log in logs] == [1, 1]

    # The code was printed once, and is nowhere else.
    code = line.split()[-1]
    codes = {"the code": code.encode(), "in lower case": code.lower().encode(), "its bits": base64.b32decode(code)}
    assert [log.count(code) for log in logs] == [1, 0]
    assert not found_in([*first.files().values(), *second.files().values()], codes)

    [tokens] = first.home.glob("cache/chats/*/ready/tokens.bin")
    secrets = {
        "a setting's name": b"lora_rank",
        "a setting's value": QUESTION.encode(),
        "the tokenizer": b"<|im_start|>",
        "tokens": tokens.read_bytes()[:32],
        "the base's weights": next(first.folder.glob("base/*.safetensors")).read_bytes()[-32:],
    }
    assert found_in(second.files().values(), secrets) == set(secrets)  # So all of them did cross the link.
    if cluster.can_capture:
        adapter_bytes = sum(tensor.nbytes for tensor in checkpoint("alone").tensors(WEIGHTS).values())
        assert_the_link_hid(secrets | codes, first, second, settings["steps"] * adapter_bytes)

    # The second machine's folder is a run of its own, which needs nothing of the first's.
    shutil.rmtree(first.home)
    monkeypatch.setenv("HOMESPUN_CACHE", second.environment["HOMESPUN_CACHE"])
    assert homespun.generate(second.run, QUESTION, temperature=0, max_tokens=8, device=second.device) == answer


def test_one_of_three_machines_leaves_and_returns_twice(cluster, unbroken):
    first, second, third = Machine(cluster, "first"), Machine(cluster, "second"), Machine(cluster, "third", "cpu")
    shutil.copy("corpus.jsonl", first.folder)
    leader = first.train(**LONG_RUN, machines=3, peer_timeout=PEER_TIMEOUT, restarts=0)
    line = leader.join_line()
    steady, unsteady = second.join(line), third.join(line)
    leader.expect_training(machines=3)

    unsteady.kill()
    leader.expect_training(machines=2)

    # It comes back with too little memory for the run, and then as it was.
    assert "does not fit in memory" in third.join(line, memory_limit="50MB").finish(2)
    unsteady = third.join(line)
    leader.expect_training(machines=3)

    unsteady.cut()
    leader.expect_training(machines=2)
    unsteady.come_back()
    leader.expect_training(machines=3)

    cluster.hurry()
    for command in (leader, steady, unsteady):
        command.finish()
    assert_same_result([first, second, third], unbroken)
    assert leader.log.count("Cluster: ") == 5  # The machine that was turned away interrupted nobody.
    assert leader.log.count("has left: This run does not fit in memory") == 1
    # The machine that was cut off trained on by itself, and its steps count if it got further than the others.
    assert cluster_sizes(first) in ([3, 2, 3, 2, 3], [3, 2, 3, 1, 3])


def test_the_first_machine_sleeps_and_is_killed_and_the_other_goes_on(cluster, unbroken):
    first, second = Machine(cluster, "first"), Machine(cluster, "second")
    shutil.copy("corpus.jsonl", first.folder)
    code = Code.new().reveal()
    settings = LONG_RUN | {"machines": 2, "peer_timeout": PEER_TIMEOUT, "restarts": 0}
    leader = first.train(code, **settings)
    joiner = second.join(leader.join_line(), code)
    joiner.expect_training(machines=2)

    leader.sleep()
    joiner.expect("stands in")
    joiner.expect_training(machines=1)
    leader.come_back()
    joiner.expect("The first machine is back")
    joiner.expect_training(machines=2)

    # Its command is started again: first with another setting, and then when the run is over.
    leader.kill()
    joiner.expect_training(machines=1)
    refusal = first.train(code, **settings | {"eval_every": 7}).finish(2)
    assert "eval_every is 20 on machine 2" in refusal

    cluster.hurry()
    joiner.expect("The run is finished")
    first.train(code, **settings).finish()
    joiner.finish()
    assert_same_result([first, second], unbroken)
    assert cluster_sizes(first) == [2, 1, 2, 1]


@pytest.mark.parametrize("has_code", [True, False], ids=["with a code", "without"])
def test_hosts_start_in_any_order_and_a_code_protects_them(has_code, cluster, unbroken):
    """The run without a code shows that the search of a capture can find things."""
    first, second = Machine(cluster, "first", "cpu" if has_code else "mlx:cpu"), Machine(cluster, "second")
    for machine in (first, second):
        shutil.copy("corpus.jsonl", machine.folder)
    # Only the first has a checkpoint, so known weights cross the ring.
    interrupt(LONG_RUN["steps"] - 5, **LONG_RUN)
    shutil.copytree("runs/run", first.run)
    matrix = next(tensor for tensor in checkpoint().tensors(WEIGHTS).values() if tensor.ndim == 2)
    secrets = {"a setting": b"batch_size", "weights": matrix.tobytes()[:32]}

    code = Code.new().reveal() if has_code else None
    settings = LONG_RUN | {"hosts": f"{first.address},{second.address}"}
    cluster.hurry()
    with cluster.capture(CAPTURE):
        early = second.train(code, **settings, host_index=1)
        early.expect("Waiting for host 0")
        logs = [first.train(code, **settings, host_index=0).finish(), early.finish()]

    assert_same_result([first, second], unbroken)
    assert [log.count("neither authenticated nor encrypted") for log in logs] == ([0, 0] if has_code else [1, 1])
    if cluster.can_capture:
        streams = tcp_streams(CAPTURE).values()
        assert found_in(streams, secrets) == (set() if has_code else set(secrets))
        assert is_encrypted(max(streams, key=len)) == all(map(is_encrypted, streams)) == has_code
