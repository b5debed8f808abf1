"""`train --machines`, `join` and `--hosts` with a code, as a user runs them. Each test follows one run to its end."""

import base64
import itertools
import json
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
from chat_support import QUESTION, tune, write_chats, write_model
from join_support import NETWORK, Cluster, Machine, assert_same_result
from support import TINY, built_once, checkpoint, column, interrupt, metrics, posix, train

import homespun
from homespun.cluster.code import Code
from homespun.runs.checkpoints import WEIGHTS

pytestmark = [pytest.mark.slow, pytest.mark.mlx, posix]

# Long enough to outlast all that happens to it. A machine that leaves takes some unsaved steps with it.
LONG_RUN = TINY | {"steps": 60, "batch_size": 6, "optimizer": "adamw", "eval_every": 25, "save_every": 2}
PEER_TIMEOUT = 8

# It has no code, and tries a web request, TLS without a certificate, and each recording that it is given. It prints
# the answers in hex.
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
    return answer.hex()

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


def first_values(run):
    """A few values of a matrix of the run's last checkpoint, as they lie in memory."""
    matrix = next(tensor for tensor in checkpoint(run).tensors(WEIGHTS).values() if tensor.ndim == 2)
    return matrix.tobytes()[:32]


def is_all_tls(stream):
    """Whether it is TLS records from end to end, of which those in the clear are hellos and none holds numbers."""
    handshake, change_cipher_spec, encrypted = 22, 20, 23
    ciphertext = bytearray()
    while len(stream) > 5:
        kind, length, body = stream[0], int.from_bytes(stream[3:5]), stream[5:]
        if kind == encrypted:
            ciphertext += body[:length]
        elif kind != change_cipher_spec and not (kind == handshake and body[0] in (1, 2)):
            return False
        stream = memoryview(body)[length:]
    return len(zlib.compress(ciphertext)) >= len(ciphertext)  # Floats shrink, by their signs and exponents.


def call_as_a_stranger(stranger, address, recordings):
    answers = subprocess.run(
        stranger.python("-c", STRANGER, address, homespun.__version__),
        input="".join(f"{recording.hex()}\n" for recording in recordings),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(answers.stdout)


def test_an_empty_machine_joins_by_the_line_and_nobody_else_learns_anything(cluster, monkeypatch):
    first = Machine(cluster, "first", "cpu")
    second = Machine(cluster, "second", "mlx:cpu", brand_new=True)
    stranger = Machine(cluster, "stranger")
    write_model()
    write_chats()
    settings = {"method": "lora", "steps": 40, "batch_size": 4, "eval_every": 20, "sample_prompts": QUESTION}
    tune("alone", **settings)
    answer = homespun.generate("alone", QUESTION, temperature=0, max_tokens=8)
    inputs = {"model": shutil.move("base", first.folder), "data": shutil.move("chats.jsonl", first.folder)}

    with cluster.capture("link.pcap"):
        leader = first.train(**inputs | settings, machines=2, save_every=2)
        line = leader.join_line()
        _, _, address, code = line.split()
        assert address == first.address
        joiner = second.join(line)
        joiner.expect_training(machines=2)

        # While they train, someone else tries to get in.
        assert "The code is wrong" in stranger.join(f"homespun join {address} {Code.new().reveal()}").finish(2)
        streams = NETWORK["tcp_streams"]("link.pcap") if cluster.can_capture else {}
        recordings = [stream for (source, _), stream in streams.items() if source[0] == second.host.ip]
        answers = call_as_a_stranger(stranger, address, recordings)
        assert leader.process.poll() is None
        cluster.hurry()
        logs = [leader.finish(), joiner.finish()]

    # The result is that of one device, both took part in it, and nothing made them start again.
    assert_same_result([first, second], "alone")
    assert all(map(sum, zip(*column(second.run, "device_tokens"), strict=True)))
    assert [log.count("Cluster: ") for log in logs] == [1, 1]
    assert logs[0].count("has joined") == 1
    assert "it has another code" in logs[0]

    assert answers["web"] == answers["no certificate"] == ""
    assert all(len(bytes.fromhex(answer)) < HANDSHAKE_BYTES for answer in answers["replays"])
    assert not any(stranger.files().values())

    # The code was printed once, and is nowhere else.
    spellings = {"as printed": code.encode(), "lower case": code.lower().encode(), "bytes": base64.b32decode(code)}
    assert not found_in([*first.files().values(), *second.files().values()], spellings)
    assert [log.count(code) for log in logs] == [1, 0]

    [tokens] = first.home.glob("cache/chats/*/ready/tokens.bin")
    secrets = {
        "a setting's name": b"lora_rank",
        "a setting's value": QUESTION.encode(),
        "the tokenizer": b"<|im_start|>",
        "tokens": tokens.read_bytes()[:32],
        "the base's weights": next(first.folder.glob("base/*.safetensors")).read_bytes()[-32:],
    }
    assert found_in(second.files().values(), secrets) == set(secrets)  # So they crossed the link, in this form.
    if cluster.can_capture:
        assert len(answers["replays"]) >= 4  # The job, its files, the heartbeats and the ring.
        streams = NETWORK["tcp_streams"]("link.pcap")
        link = {ends: stream for ends, stream in streams.items() if stranger.host.ip not in (ends[0][0], ends[1][0])}
        assert not found_in([Path("link.pcap").read_bytes(), *streams.values()], secrets | spellings)
        assert all(map(is_all_tls, link.values()))
        gradient_bytes = sum(tensor.nbytes for tensor in checkpoint("alone").tensors(WEIGHTS).values())
        assert sum(map(len, link.values())) > 2 * settings["steps"] * gradient_bytes
        assert all((first.host.ip, 29500) in ends for ends in link)  # No other port needs to be open.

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

    leader.kill()
    joiner.expect_training(machines=1)
    refusal = first.train(code, **settings | {"eval_every": 7}).finish(2)
    assert "eval_every is 25 on machine 2" in refusal

    cluster.hurry()
    joiner.expect("The run is finished")
    first.train(code, **settings).finish()
    joiner.finish()
    assert_same_result([first, second], unbroken)
    assert cluster_sizes(first) == [2, 1, 2, 1]


@pytest.mark.parametrize("has_code", [True, False], ids=["with a code", "without"])
def test_hosts_are_protected_by_a_code(has_code, cluster, unbroken):
    """Without the code, the same search of the link finds what it looks for."""
    machines = [Machine(cluster, "first", "cpu" if has_code else "mlx:cpu"), Machine(cluster, "second")]
    for machine in machines:
        shutil.copy("corpus.jsonl", machine.folder)
    interrupt(LONG_RUN["steps"] - 5, **LONG_RUN)
    shutil.copytree("runs/run", machines[0].run)
    secrets = {"a setting": b"batch_size", "weights": first_values("run")}

    code = Code.new().reveal() if has_code else None
    hosts = ",".join(machine.address for machine in machines)
    cluster.hurry()
    with cluster.capture("link.pcap"):
        commands = [m.train(code, **LONG_RUN, hosts=hosts, host_index=index) for index, m in enumerate(machines)]
        logs = [command.finish() for command in commands]
    assert_same_result(machines, unbroken)
    assert [log.count("neither authenticated nor encrypted") for log in logs] == [0 if has_code else 1] * 2
    if cluster.can_capture:
        streams = NETWORK["tcp_streams"]("link.pcap").values()
        assert found_in(streams, secrets) == (set() if has_code else set(secrets))
        assert all(map(is_all_tls, streams)) == has_code
