"""`train --machines` and `join`, up to where their workers would start. test_join.py has whole clusters."""

import inspect
import logging
import os
import re
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from link_support import closed_port, wait_until
from support import TINY, column, flags, train

import homespun
from homespun.cli.join import OWN_SETTINGS as FLAGS_OF_JOIN
from homespun.cluster.code import CODE_VARIABLE, Code
from homespun.cluster.gateway import Gateway
from homespun.cluster.supervisor import Supervisor
from homespun.hardware.devices import find_device, import_mlx
from homespun.runs.folder import RunFolder
from homespun.training.job_service import OfferedJob
from homespun.training.job_sharing import OWN_SETTINGS

pytestmark = pytest.mark.mlx

CODE = "ABCDEFGH" * 4


class Started(Exception):
    """It takes the place of a machine's workers."""

    def __init__(self, supervisor, payload):
        self.supervisor = supervisor
        self.payload = payload
        self.environment = dict(os.environ)


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.delenv(CODE_VARIABLE, raising=False)
    monkeypatch.setattr("homespun.planning.budget.find_device_in_subprocess", find_device)
    monkeypatch.setattr("homespun.training.job_service.RETRY_SECONDS", 0.02)
    caplog.set_level(logging.INFO, "homespun")


@pytest.fixture
def no_workers(monkeypatch):
    def results(supervisor, module, payload):
        raise Started(supervisor, payload)

    monkeypatch.setattr(Supervisor, "results", results)


def start_first_machine(**settings):
    """The line that it gives, and how its workers would have started."""
    lines = []
    with pytest.raises(Started) as started:
        train(machines=2, listen=str(closed_port()), on_join_line=lines.append, **settings)
    [line] = lines
    return line, started.value


def test_the_line_is_printed_before_tokenizing_and_is_in_no_log_or_file(no_workers, capsys, caplog):
    address = closed_port()
    with pytest.raises(Started) as started:
        train(machines=2, listen=str(address), progress=True, vocab_size=283)  # so that no other test has tokenized it
    out, err = capsys.readouterr()
    [code] = re.findall(rf"^homespun join {address} ([A-Z2-7]{{32}})$", err, re.MULTILINE)
    assert err.index(code) < err.index("Tokenizing")
    assert code not in out + caplog.text + str(started.value.payload)
    files = [path for folder in (".", os.environ["HOMESPUN_CACHE"]) for path in Path(folder).glob("*/*/*.json")]
    assert Path("runs/run/run.json") in files
    assert not any(code.encode() in path.read_bytes() for path in files)
    assert code not in start_first_machine(overwrite=True)[0]


def test_a_code_from_the_environment_is_not_printed_and_no_child_inherits_it(no_workers, monkeypatch):
    monkeypatch.setenv(CODE_VARIABLE, CODE)
    line, started = start_first_machine()
    assert re.fullmatch(r"homespun join 127\.0\.0\.1:\d+", line)
    assert CODE not in str(started.environment)
    assert os.environ[CODE_VARIABLE] == CODE


def test_a_joiner_waits_for_the_job_and_trains_it_with_its_own_settings(monkeypatch, caplog):
    joiners = []

    def join_while_it_prepares(line):
        _, _, address, code = line.split()
        joiners.append(pool.submit(homespun.join, address, code, device="cpu", micro_batch=1))
        wait_until(lambda: "still preparing the run" in caplog.text)

    def results(supervisor, module, payload):
        if threading.current_thread() is threading.main_thread():
            joiners[0].exception(timeout=60)
        raise Started(supervisor, payload)

    monkeypatch.setattr(Supervisor, "results", results)
    own = {"machines": 2, "listen": str(closed_port()), "micro_batch": 2, "memory_limit": "4GB"}
    with ThreadPoolExecutor() as pool, pytest.raises(Started) as first:
        train(**own, lr=0.003, peer_timeout=7, restarts=1, on_join_line=join_while_it_prepares)
    with pytest.raises(Started) as joiner:
        joiners[0].result()

    assert first.value.payload["joined"] is None
    assert (joiner.value.supervisor.timeout, joiner.value.supervisor.restarts) == (7, 1)
    stored = RunFolder(Path(joiner.value.payload["joined"])).manifest().settings
    expected = {"name": "run-2", "lr": 0.003, "micro_batch": 1, "memory_limit": None, "machines": None, "listen": None}
    assert {key: stored[key] for key in expected} == expected


def test_a_waiting_joiner_is_told_why_the_first_machine_failed(monkeypatch, caplog):
    joiners = []

    def join_while_it_prepares(line):
        _, _, address, code = line.split()
        joiners.append(pool.submit(homespun.join, address, code, device="cpu"))
        wait_until(lambda: "still preparing the run" in caplog.text)

    with ThreadPoolExecutor() as pool, pytest.raises(homespun.InputError) as first:
        train(machines=2, listen=str(closed_port()), memory_limit="1MB", on_join_line=join_while_it_prepares)
    with pytest.raises(homespun.InputError) as joiner:
        joiners[0].result()
    assert str(first.value) in str(joiner.value)


def test_a_machine_without_mlx_is_told_at_once_how_to_get_it(cli, monkeypatch):
    monkeypatch.setattr("homespun.cluster.topology.installed", lambda package: False)
    monkeypatch.setattr("homespun.cluster.topology.sys", SimpleNamespace(platform="linux", executable="/my env/python"))
    monkeypatch.setenv(CODE_VARIABLE, CODE)  # with which `join` would wait for the first machine
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    [requirement] = [entry.partition(";")[0] for entry in project["optional-dependencies"]["mlx"] if "linux" in entry]
    for command in (["join", closed_port()], ["train", *flags(**TINY, machines=2, listen=closed_port())]):
        status, _, err = cli(*command)
        assert status == 2
        assert f"'/my env/python' -m pip install '{requirement}'" in err


@pytest.mark.skipif(sys.platform != "linux", reason="only there does MLX need OpenBLAS")
def test_the_ring_alone_does_not_ask_for_openblas(monkeypatch, caplog):
    import_mlx()  # with OpenBLAS, for the other tests
    caplog.clear()
    monkeypatch.setattr("homespun.hardware.devices.has_openblas", lambda: False)
    import_mlx.__wrapped__(to_compute=False)
    assert "OpenBLAS" not in caplog.text
    import_mlx.__wrapped__()
    assert "OpenBLAS" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"machines": None}, "Add --machines N"),
        ({"machines": 0}, "machines cannot be '0'"),
        ({"hosts": "127.0.0.1:5000,127.0.0.1:5010", "host_index": 0}, "two ways to form a cluster"),
        ({"shard": True}, "each needs the whole model"),
        ({"lr_sweep": "1e-4,1e-1,10"}, "lr_sweep runs on one device"),
        ({"listen": "127.0.0.1"}, "listen cannot have '127.0.0.1'"),
        ({"data": "missing.jsonl"}, "missing.jsonl"),
    ],
)
def test_a_bad_command_prints_no_line(cli, settings, message):
    status, _, err = cli("train", *flags(**TINY | {"machines": 2, "listen": closed_port()} | settings))
    assert status == 2
    assert message in err
    assert "homespun join" not in err
    assert not list(Path().glob("runs/*"))


def test_machines_is_refused_under_a_launcher(monkeypatch):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "5000", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(homespun.InputError, match="Leave out --machines"):
        train(machines=2, listen=str(closed_port()))


def test_a_callback_for_a_line_that_would_never_come_is_refused():
    with pytest.raises(homespun.InputError, match="on_join_line goes with machines"):
        train(on_join_line=print)


def test_a_finished_run_waits_for_nobody(cli):
    train()
    status, _, err = cli("train", *flags(**TINY, name="run", machines=2, listen=closed_port()))
    assert status == 0
    assert "already finished" in err
    assert "homespun join" not in err


def test_join_says_why_it_cannot_connect(cli):
    address = closed_port()
    with Gateway(closed_port(), Code.new()) as gateway:
        attempts = {
            "refused the connection": [address, CODE],
            "The code is wrong": [gateway.address, CODE],
            "needs at least 32 letters": [gateway.address, CODE[:-1]],
            "join needs the code": [gateway.address],
            "Write an address as IP:PORT": ["127.0.0.1", CODE],
            "the address first": [CODE, address],
            "Unknown option: --lr": [address, CODE, "--lr", 1],
        }
        for message, arguments in attempts.items():
            status, out, err = cli("join", *arguments)
            assert (status, out) == (2, "")
            assert message in err
            assert CODE[:-1] not in err
    assert not Path("runs").exists()


def test_with_the_code_in_the_environment_a_joiner_may_start_first(monkeypatch, caplog):
    monkeypatch.setenv(CODE_VARIABLE, CODE)
    address = closed_port()
    with ThreadPoolExecutor() as pool:
        joiner = pool.submit(homespun.join, str(address), device="cpu")
        wait_until(lambda: "Waiting for the first machine" in caplog.text)
        with Gateway(address, Code.parse(CODE)):
            wait_until(lambda: "still preparing the run" in caplog.text)
        with pytest.raises(homespun.HomespunError, match="ended before this machine had joined"):
            joiner.result(timeout=20)


def test_a_joiner_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr("homespun.training.job_service.PATIENCE_SECONDS", 0.1)
    with pytest.raises(homespun.InputError, match="refused the connection"):
        OfferedJob(closed_port(), Code.new()).reach(wait=True)


def test_join_takes_every_setting_that_a_machine_has_for_itself():
    of_the_first = {"machines", "listen", "overwrite", "track", "wandb_project"}
    of_listed_hosts = {"hosts", "host_index", "shard"}
    assert set(FLAGS_OF_JOIN) == {"name", *OWN_SETTINGS} - of_the_first - of_listed_hosts
    arguments = set(inspect.signature(homespun.join).parameters)
    assert arguments == {*FLAGS_OF_JOIN, "address", "code", "progress", "on_record"}


def test_every_argument_of_join_reaches_its_settings(monkeypatch):
    given = {
        "device": "cpu",
        "name": "copy",
        "memory_limit": 10**9,
        "precision": "float32",
        "micro_batch": 3,
        "recompute": 1,
        "offload": "off",
        "compile": "on",
        "attention_block": 16,
        "image_cache": 0,
        "profile": True,
        "force": True,
        "trust_remote_code": True,
    }

    def join_training(settings, address, code):
        raise Started(None, settings.given)

    monkeypatch.setattr("homespun.api.join_training", join_training)
    with pytest.raises(Started) as started:
        homespun.join("127.0.0.1:5000", CODE, **given)
    assert started.value.payload == given
    assert set(given) == set(FLAGS_OF_JOIN)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "mlx:cpu"])
def test_one_machine_starts_at_once_and_its_config_opens_no_port(device):
    train("alone", device=device)
    train(device=device, machines=1, listen=str(closed_port()), on_join_line=lambda line: None)
    np.testing.assert_allclose(column("run"), column("alone"), atol=1e-5)
    assert not re.search("^(machines|listen):", Path("runs/run/config.yaml").read_text(), re.MULTILINE)
