"""Supervisors that meet over real connections on loopback. Threads stand in for machines, and stubs for workers."""

import logging
import signal
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from supervisor_support import CPU, poll_quickly

from homespun.cluster import member_calls, rendezvous
from homespun.cluster.addresses import LOOPBACK_IP, Address, Interface, loopback_addresses
from homespun.cluster.code import Code
from homespun.cluster.connection import NoRoute
from homespun.cluster.gateway import Gateway
from homespun.cluster.host_supervisor import HostSupervisor
from homespun.cluster.member_supervisor import MemberSupervisor
from homespun.cluster.topology import Topology
from homespun.errors import HomespunError, InputError, Stopped

TIMEOUT = 60
CODE = Code.new()


class Cluster:
    """Its workers run until the test ends them, or until one of an attempt is asked to stop."""

    def __init__(self):
        self.addresses = dict(zip("abcd", loopback_addresses(4), strict=True))
        self.workers = {}  # The latest of each machine.
        self.signals = {}
        self.outcomes = {}

    def start(self, name, command):
        """The future gets the error that the command ended with, or None."""
        self.signals[name] = 0
        outcome = self.outcomes[name] = Future()

        def run():
            try:
                outcome.set_result(command())
            except BaseException as error:
                outcome.set_result(error)

        threading.Thread(target=run, daemon=True).start()

    def supervise(self, name, supervisor):
        supervisor.signal = lambda: self.signals[name]
        list(supervisor.results("module", {"machine": name}))

    def member(self, name, machines=2, entry="a", seed=0, restarts=0, error=None):
        def command():
            role = {"machines": machines} if name == "a" else {"first": self.addresses[entry]}
            with (
                Gateway(self.addresses[name], CODE) as gateway,
                MemberSupervisor(gateway, [CPU], TIMEOUT, restarts, **role) as supervisor,
            ):
                if error:
                    raise error()
                supervisor.prepared({"seed": seed, "prompt": "x" * 10**5}, Path(name))
                self.supervise(name, supervisor)

        self.start(name, command)

    def host(self, name, code, seed=0, needs_sharding=False, limit=None):
        def command():
            topology = Topology(["cpu"], [self.addresses[host] for host in "ab"], "ab".index(name), listed=True)
            with HostSupervisor(topology, [CPU], TIMEOUT, restarts=1, code=code) as supervisor:
                supervisor.agree("met", {"seed": seed}, limit)
                supervisor.agree("prepared", {}, needs_sharding=needs_sharding)
                self.supervise(name, supervisor)

        self.start(name, command)

    def wait_until_training(self, names):
        """Until these machines, and no others, have workers in one attempt."""

        def is_training(name):
            worker = self.workers.get(name)
            labels = worker.assignment.labels if worker and worker.exit_status is None else []
            return len(labels) == len(names) and all(str(self.addresses[other]) in str(labels) for other in names)

        wait_for(lambda: all(map(is_training, names)))

    def end_workers(self, names, exit_status, error=None):
        for worker in [self.workers[name] for name in names]:
            worker.error, worker.exit_status = error, exit_status

    def outcome(self, name):
        return self.outcomes[name].result(TIMEOUT)


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def cluster(monkeypatch, caplog):
    cluster = Cluster()

    class StubWorker:
        def __init__(self, module, assignment, payload, inbox):
            self.assignment = assignment
            self.label = assignment.labels[assignment.rank]
            self.exit_status = self.error = None
            self.last_heard = float("inf")
            self.wait_seconds = 0.0
            self.is_connecting = False
            cluster.workers[payload["machine"]] = self

        def request_stop(self, signal_number):
            for worker in list(cluster.workers.values()):
                if worker.assignment.labels == self.assignment.labels and worker.exit_status is None:
                    worker.exit_status = 128 + signal_number

        def crash_reason(self):
            return ""

        def end(self):
            self.exit_status = -9 if self.exit_status is None else self.exit_status

    def stub_tunnel(gateway, attempt_id, machines, index):
        return SimpleNamespace(addresses=[Address(LOOPBACK_IP, 1)] * len(machines), fault=None, close=lambda: None)

    poll_quickly(monkeypatch)
    caplog.set_level(logging.INFO, "homespun")
    monkeypatch.setattr("homespun.cluster.supervisor.WorkerProcess", StubWorker)
    monkeypatch.setattr("homespun.cluster.member_supervisor.FRESH_SECONDS", 0)  # Before it says why it waits.
    monkeypatch.setattr("homespun.cluster.supervisor.Tunnel", stub_tunnel)
    monkeypatch.setattr("homespun.cluster.status.installed", lambda package: True)
    monkeypatch.setattr("homespun.cluster.topology.installed", lambda package: True)
    yield cluster
    cluster.signals = dict.fromkeys(cluster.signals, signal.SIGINT)
    for name in cluster.outcomes:
        cluster.outcome(name)


@pytest.fixture
def pair(cluster):
    cluster.member("a")
    cluster.member("b", restarts=1)
    cluster.wait_until_training("ab")
    return cluster


# Members.


def test_leaving_and_returning_save_first_and_use_no_restart(pair, caplog):
    assert [pair.workers[name].assignment.rank for name in "ab"] == [0, 1]
    assert pair.workers["b"].assignment.transport == "ring"
    for _ in range(2):
        together = pair.workers["a"]
        pair.signals["b"] = signal.SIGINT
        assert pair.outcome("b").status == together.exit_status == 130
        pair.wait_until_training("a")
        alone = pair.workers["a"]
        pair.member("b")
        pair.wait_until_training("ab")
        assert alone.exit_status == 128 + signal.SIGTERM
    pair.end_workers("ab", 0)
    assert [pair.outcome(name) for name in "ab"] == [None, None]
    assert f"Machine 4 ({pair.addresses['b']}) has joined, with cpu." in caplog.messages
    assert f"Machine 2 ({pair.addresses['b']}) has left." in caplog.messages
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_signal_to_the_first_machine_stops_all(pair):
    pair.signals["a"] = signal.SIGINT
    assert [(type(pair.outcome(name)), pair.outcome(name).status) for name in "ab"] == [(Stopped, 130)] * 2


def test_a_machine_that_keeps_crashing_leaves(pair, caplog):
    for _ in range(2):
        pair.wait_until_training("ab")
        pair.end_workers("b", -11)
    assert "Giving up after 1 restarts" in str(pair.outcome("b"))
    pair.wait_until_training("a")  # It has no restarts to use.
    assert "has left: process 1 (cpu on machine 2" in caplog.text


def test_wrong_machines_are_turned_away_and_the_others_are_not_interrupted(pair, caplog):
    worker = pair.workers["a"]
    pair.member("c", seed=4)
    assert isinstance(pair.outcome("c"), InputError)
    assert f"seed is 0 on machine 1 ({pair.addresses['a']}) and 4 here." in str(pair.outcome("c"))
    pair.member("d", error=lambda: InputError("This run does not fit in memory."))
    pair.outcome("d")
    wait_for(lambda: "has left: This run does not fit in memory." in caplog.text)
    assert "has left: This machine cannot join" in caplog.text
    assert worker.exit_status is None


def test_an_error_of_the_first_machine_before_the_start_ends_those_that_wait(cluster, caplog):
    def error():
        wait_for(lambda: "Waiting for the other machines to be ready" in caplog.text)
        return InputError("The data is empty.")

    cluster.member("a", error=error)
    cluster.member("b")
    assert type(cluster.outcome("b")) is InputError
    assert str(cluster.outcome("b")) == f"On machine 1 ({cluster.addresses['a']}): The data is empty."


@pytest.mark.slow
def test_a_stand_in_finishes_the_run_and_hands_it_over(pair, caplog):
    pair.end_workers("a", 1, error="The disk is full.")
    pair.workers["b"].wait_seconds = 1.0
    assert str(pair.outcome("a")) == "The disk is full."
    pair.wait_until_training("b")
    assert f"`homespun join {pair.addresses['b']}`" in caplog.text

    pair.member("c", entry="b")
    pair.wait_until_training("bc")
    pair.member("a", seed=4)
    assert "have gone on with another run: seed is 0" in str(pair.outcome("a"))
    assert "Turned away the first machine, which is back with another run: seed is 4" in caplog.text
    pair.end_workers("bc", 0)
    assert pair.outcome("c") is None
    wait_for(lambda: f"the result is in {Path('b').resolve()}" in caplog.text)

    pair.member("a", machines=3)
    pair.wait_until_training("ab")
    pair.end_workers("ab", 0)
    assert [pair.outcome(name) for name in "ab"] == [None, None]
    assert CODE.reveal() not in caplog.text


def test_a_first_machine_that_has_lost_its_address_waits_and_says_so(cluster, caplog, monkeypatch):
    def no_route(*arguments):
        failed_calls.append(arguments)
        raise NoRoute("Cannot reach it.")

    failed_calls = []
    interfaces = [Interface("wlan0", LOOPBACK_IP)]
    monkeypatch.setattr(member_calls, "interfaces", lambda: interfaces)
    cluster.member("a", restarts=1)
    cluster.member("b")
    cluster.wait_until_training("ab")
    interfaces[0] = Interface("wlan0", "127.0.0.2")
    monkeypatch.setattr(member_calls.StatusLine, "exchange", no_route)
    wait_for(lambda: len(failed_calls) > 5)
    cluster.end_workers("a", -9)
    wait_for(lambda: f"They call {LOOPBACK_IP}, which is not this machine's address at present." in caplog.text)
    assert "on 1 machine" not in caplog.text


def test_a_protected_host_without_mlx_says_so_at_once(cluster, monkeypatch):
    monkeypatch.setattr("homespun.cluster.topology.installed", lambda package: False)
    cluster.host("b", CODE)
    assert "this machine has no MLX" in str(cluster.outcome("b"))


def test_the_clock_counts_sleep_and_never_goes_back(monkeypatch):
    clocks = SimpleNamespace(time=lambda: wall, monotonic=lambda: awake)
    monkeypatch.setattr(member_calls, "time", clocks)
    wall, awake = 1000.0, 5.0
    clock = member_calls.ClockWithSleep()
    wall, awake = 4601.0, 6.0
    assert clock() == 3606.0
    wall, awake = 0.0, 7.0
    assert clock() == 3607.0


# Listed hosts.


@pytest.mark.parametrize(("code", "returning"), [(CODE, "a"), (None, "b")], ids=["protected", "plain"])
def test_hosts_keep_waiting_when_one_comes_back_wrong(code, returning, cluster, caplog, monkeypatch):
    monkeypatch.setattr(rendezvous, "FRESH_SECONDS", 0.5)  # For that long, a host that has left keeps its index.
    healthy = "ab".replace(returning, "")
    for name in "ab":
        cluster.host(name, code)
    cluster.wait_until_training("ab")
    assert cluster.workers["a"].assignment.transport == ("ring" if code else "gloo")
    assert caplog.text.count("neither authenticated nor encrypted") == (0 if code else 2)

    cluster.workers[returning].request_stop = lambda signal_number: cluster.end_workers(returning, -9)
    cluster.signals[returning] = signal.SIGTERM
    cluster.outcome(returning)
    cluster.host(returning, code, seed=4)
    assert "The machines differ: seed is" in str(cluster.outcome(returning))
    wait_for(lambda: "Turned away host" in caplog.text)
    cluster.host(returning, code, needs_sharding=True)
    assert "only if it is sharded" in str(cluster.outcome(returning))
    assert not cluster.outcomes[healthy].done()

    cluster.host(returning, code)
    cluster.wait_until_training("ab")
    cluster.end_workers("ab", 0)
    assert [cluster.outcome(name) for name in "ab"] == [None, None]


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ((CODE, None), "Set HOMESPUN_CODE on every machine or on none"),
        ((None, CODE), "set HOMESPUN_CODE on every machine or on none"),
        ((CODE, Code.new()), "The code is wrong"),
    ],
    ids=["only the first", "only the second", "two codes"],
)
def test_hosts_that_differ_in_their_codes_say_so(codes, message, cluster, monkeypatch):
    monkeypatch.setattr(rendezvous, "FRESH_SECONDS", 0.03)
    cluster.host("a", codes[0], limit=1)
    cluster.host("b", codes[1])
    assert isinstance(cluster.outcome("b"), InputError)
    assert message in str(cluster.outcome("b"))
    assert type(cluster.outcome("a")) is HomespunError
    assert ("has a code, and this machine has none" in str(cluster.outcome("a"))) == (codes[0] is None)
