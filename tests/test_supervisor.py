"""How hosts meet, agree and recover, all in one process: threads stand in for hosts, and stubs for workers."""

import errno
import http.client
import json
import signal
import threading
import time
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from supervisor_support import CPU, Clock, in_threads, poll_quickly
from support import checkpoint, interrupt, tensors
from thread_group import in_a_group

from homespun.cluster import collectives, rendezvous, topology
from homespun.cluster.addresses import Address, loopback_addresses, transport_addresses
from homespun.cluster.attempt import Attempt
from homespun.cluster.checkpoint_sync import sync_checkpoint
from homespun.cluster.host_supervisor import HostSupervisor, attempt_id, late_hosts
from homespun.cluster.rendezvous import HostStatus, Rendezvous
from homespun.cluster.status import FRESH_SECONDS, Fault
from homespun.cluster.topology import Topology, choose_transport, find_topology, first_node
from homespun.cluster.watchdog import BLAME_SECONDS, Watchdog
from homespun.cluster.worker_ipc import EXIT_PEER_LOST, Assignment, Inbox, WorkerProcess
from homespun.errors import HomespunError, InputError, Stopped
from homespun.runs.folder import RunFolder
from homespun.settings.schema import Settings

TIMEOUT = 60


def host(index=0, **changes):
    usual = {"nonce": f"nonce {index}", "devices": ["cpu"], "gpu_serials": [], "system": "linux", "has_mlx": True}
    return HostStatus(index=index, **usual | changes)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    poll_quickly(monkeypatch)


# Topology.


def test_the_transport_follows_from_the_hosts():
    def gpus(*serials, index=0, **changes):
        return host(index, devices=[f"cuda:{serial}" for serial in serials], gpu_serials=list(serials), **changes)

    assert choose_transport([gpus("0", "1")]) == "nccl"
    assert choose_transport([gpus("0", "0")]) == "gloo"
    assert choose_transport([host(devices=["mps"], system="darwin"), gpus("0", index=1)]) == "ring"
    assert choose_transport([gpus("0"), gpus("1", index=1)], tunnelled=True) == "ring"
    with pytest.raises(InputError, match=r"host 1 has no MLX.*WSL2"):
        choose_transport([host(devices=["mlx"], system="darwin"), gpus("0", index=1, system="win32", has_mlx=False)])


def test_hosts_on_one_address_get_different_ports():
    hosts = [Address("127.0.0.1", 5001), Address("127.0.0.1", 5000)]
    assert [address.port for address in transport_addresses(hosts, [2, 2])] == [5002, 5003, 5004, 5005]


@pytest.mark.parametrize(
    "settings",
    [
        {"hosts": "127.0.0.1:5000"},
        {"host_index": 1},
        {"hosts": "127.0.0.1", "host_index": 0},
        {"hosts": "0.0.0.0:5000", "host_index": 0},
        {"hosts": "127.0.0.1:5000,127.0.0.1:5000", "host_index": 0},
    ],
    ids=str,
)
def test_bad_hosts_are_refused(settings):
    with pytest.raises(InputError, match="host"):
        find_topology(Settings(**settings))


def test_launchers_are_read_from_the_environment(monkeypatch):
    monkeypatch.setattr(topology.cuda, "gpu_count", lambda: 2)
    expected = Topology(["cuda:1"], [Address("127.0.0.1", 5001)] * 4, 3, neighbours=2, only_first_address_known=True)

    torchrun = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "5000", "RANK": "3", "WORLD_SIZE": "4"}
    torchrun |= {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert find_topology(Settings(), torchrun) == expected
    assert find_topology(Settings(), torchrun | {"WORLD_SIZE": "1"}).alone

    srun = {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": "5001", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
    srun |= {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "2(x2)"}
    assert find_topology(Settings(), srun) == expected
    assert first_node("gpu[07-09,12],login") == "gpu07"

    Path("ring.json").write_text('[["127.0.0.1:5000"], ["127.0.0.1:5001"]]')
    ring = find_topology(Settings(device="cpu,mlx:cpu"), {"MLX_HOSTFILE": "ring.json", "MLX_RANK": "1"})
    assert ring == Topology(["mlx:cpu"], [Address("127.0.0.1", 5000), Address("127.0.0.1", 5001)], 1, neighbours=2)


# The rendezvous.


@pytest.fixture
def first_host():
    """Host 0 of two, listening on loopback, and its clock."""
    clock = Clock()
    meeting = Rendezvous(loopback_addresses(2), host(0), clock=clock)
    yield meeting, clock
    clock.now += 10 * FRESH_SECONDS  # So that it does not wait for the other host to leave.
    meeting.close()


def post(meeting, body):
    with closing(http.client.HTTPConnection(*meeting.hosts[0], timeout=30)) as connection:
        connection.request("POST", "/", body if isinstance(body, str) else json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read()


def test_a_malformed_status_is_refused(first_host):
    meeting, _ = first_host
    good = host(1).model_dump()
    changes = [{"index": -1}, {"index": "1"}, {"devices": "cpu"}, {"devices": []}, {"stage": "over"}, {"fault": 3}]
    for body in ["", "{", [], {"index": 1, "nonce": "a"}, *(good | change for change in changes)]:
        assert post(meeting, body)[0] == 400, body

    status, reply = post(meeting, good | {"a field of a later version": 1})
    assert status == 200
    assert [fields["seen_at"] for fields in json.loads(reply) if fields["index"] == 1] == ["127.0.0.1"]


def test_a_post_that_arrives_after_a_later_one_is_ignored(first_host):
    meeting, _ = first_host
    earlier = host(1, stage="ready")
    post(meeting, earlier.revised(stage="running").model_dump())
    _, reply = post(meeting, earlier.model_dump())
    assert [fields["stage"] for fields in json.loads(reply) if fields["index"] == 1] == ["running"]


def test_an_index_is_taken_until_its_host_falls_silent(first_host):
    meeting, clock = first_host
    newcomer = host(1, nonce="another").model_dump()
    assert post(meeting, host(1).model_dump())[0] == 200
    assert post(meeting, newcomer)[0] == 409
    clock.now += FRESH_SECONDS
    assert post(meeting, newcomer)[0] == 200


@pytest.mark.parametrize(
    ("change", "message"), [({"nonce": "another"}, "already has host_index 1"), ({"devices": []}, "same version")]
)
def test_a_host_that_is_refused_says_why(change, message, first_host, monkeypatch):
    meeting, _ = first_host
    post(meeting, host(1).model_dump())
    monkeypatch.setattr(rendezvous, "FRESH_SECONDS", 0.1)
    refused = Rendezvous(meeting.hosts, host(1).replace(**change))
    with closing(refused), pytest.raises(InputError, match=message):
        for _ in range(3000):
            refused.statuses()
            time.sleep(0.01)


def test_which_hosts_are_late():
    met = host(0, stage="met")
    assert late_hosts([met, None, host(2), host(3, stage="prepared")], "met") == [1, 2]
    assert late_hosts([met, host(1, stage="met", left=True)], "met") == []
    assert late_hosts([met, host(1, stage="met", age=100.0)], "met") == [1]

    ready = [host(0, stage="ready", ready_id="a"), host(1, stage="ready", ready_id="b")]
    running = ready[1].replace(stage="running", attempt_id=attempt_id(ready))
    assert late_hosts(ready, "ready") == []
    assert late_hosts([ready[0], running], "ready") == []
    for change in (
        {"attempt_id": "an earlier one"},
        {"fault": Fault("It died")},
        {"left": True},
        {"age": FRESH_SECONDS},
    ):
        assert late_hosts([ready[0], running.replace(**change)], "ready") == [1], change


# Agreeing.


def on_two_hosts(function, restarts=0):
    """Call `function(supervisor, index)` on each. The first host has two devices, and the second one."""
    addresses = loopback_addresses(2)

    def run(index):
        devices = [CPU] * (2 - index)
        with HostSupervisor(
            Topology(["cpu"] * len(devices), addresses, index), devices, TIMEOUT, restarts
        ) as supervisor:
            return function(supervisor, index)

    return in_threads(run, 2)


def test_hosts_that_agree_get_the_same_statuses():
    def agree(supervisor, index):
        supervisor.agree("met", {"mix": (1, 2)}, TIMEOUT, needs_sharding=index == 1)
        hosts = supervisor.agree("opened", {}, TIMEOUT)
        assert hosts[index].nonce == supervisor.nonce
        return [(status.devices, status.needs_sharding) for status in hosts]

    assert on_two_hosts(agree) == [[(["cpu", "cpu"], True), (["cpu"], True)]] * 2  # One needs it, so all do.


def test_a_difference_is_named_on_both_hosts():
    for error in on_two_hosts(lambda supervisor, index: supervisor.agree("met", {"seed": index, "lr": 1}, TIMEOUT)):
        assert isinstance(error, InputError)
        assert "differ: seed is 0 on host 0 and 1 on host 1." in str(error)


@pytest.mark.parametrize("error_type", [InputError, HomespunError])
def test_an_error_on_one_host_ends_the_other_with_the_same_status(error_type):
    def fail_on_the_second(supervisor, index):
        supervisor.agree("met", {}, TIMEOUT)
        if index == 1:
            raise error_type("The disk is full.")
        supervisor.agree("opened", {}, TIMEOUT)

    relayed, _ = on_two_hosts(fail_on_the_second)
    assert type(relayed) is error_type
    assert str(relayed).startswith("On host 1 (127.0.0.1:") and str(relayed).endswith("The disk is full.")


def test_waiting_for_a_host_ends_at_the_limit_or_on_a_signal():
    with HostSupervisor(Topology(["cpu"], loopback_addresses(2), 1), [CPU], TIMEOUT, restarts=0) as supervisor:
        with pytest.raises(HomespunError, match=r"host 0 .* did not answer"):
            supervisor.agree("met", {}, limit=0.01)
        supervisor.signal = lambda: signal.SIGINT
        with pytest.raises(Stopped):
            supervisor.agree("met", {})


@pytest.mark.parametrize("system", ["darwin", "linux"])
def test_a_host_that_cannot_connect_says_why(system, monkeypatch):
    def no_route(connection):
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    monkeypatch.setattr(http.client.HTTPConnection, "connect", no_route)
    monkeypatch.setattr("homespun.cluster.plain_http.sys", SimpleNamespace(platform=system))
    with HostSupervisor(Topology(["cpu"], loopback_addresses(2), 1), [CPU], TIMEOUT, restarts=0) as supervisor:
        supervisor._rendezvous._post()
        with pytest.raises(HomespunError, match="failed: No route to host") as raised:
            supervisor.agree("met", {}, limit=0.01)
    assert ("Local Network" in str(raised.value)) == (system == "darwin")


# Running workers.


@pytest.fixture
def stub_workers(monkeypatch):
    """Each worker that starts sends its rank as a result, and takes its exit status from `exit_statuses`."""
    stubs = SimpleNamespace(exit_statuses=[], started=[])

    class StubWorker:
        def __init__(self, module, assignment, payload, inbox):
            self.assignment = assignment
            self.label = assignment.labels[assignment.rank]
            self.exit_status = stubs.exit_statuses.pop(0)
            self.last_heard = float("inf")
            self.wait_seconds = 0.0
            self.is_connecting = False
            self.error = None
            self.ended = False
            inbox.put((self, {"result": assignment.rank}))
            stubs.started.append(self)

        def request_stop(self, signal_number):
            self.exit_status = 128 + signal_number

        def crash_reason(self):
            return ""

        def end(self):
            self.ended = True

    monkeypatch.setattr("homespun.cluster.supervisor.WorkerProcess", StubWorker)
    return stubs


def two_local_devices(restarts):
    return HostSupervisor(Topology(["cpu", "cpu"], []), [CPU, CPU], TIMEOUT, restarts)


def test_ranks_count_through_the_hosts(stub_workers):
    stub_workers.exit_statuses = [0, 0, 0]

    def run(supervisor, index):
        results = list(supervisor.results("module", {}))
        barrier.wait(TIMEOUT)  # Real workers cannot finish before the other host has started its own.
        return results

    barrier = threading.Barrier(2)
    assert on_two_hosts(run) == [[0], [2]]
    assignments = sorted((worker.assignment for worker in stub_workers.started), key=attrgetter("rank"))
    assert [assignment.local_rank for assignment in assignments] == [0, 1, 0]
    assert assignments[0].addresses == assignments[2].addresses
    assert len(set(assignments[0].addresses)) == 3
    assert assignments[0].labels[2].startswith("process 2 (cpu on host 1")


def test_workers_restart_after_a_fault(stub_workers, caplog):
    stub_workers.exit_statuses = [None, -9, 0, 0]
    with two_local_devices(restarts=1) as supervisor:
        assert list(supervisor.results("module", {})) == [0, 0]
    assert "process 1 (cpu on this machine) died (status -9). Restarting from the last checkpoint" in caplog.text
    assert [worker.ended for worker in stub_workers.started] == [True] * 4


def test_restarts_are_bounded(stub_workers):
    stub_workers.exit_statuses = [None, -9] * 3
    with pytest.raises(HomespunError, match="Giving up after 2 restarts"), two_local_devices(restarts=2) as supervisor:
        list(supervisor.results("module", {}))
    assert len(stub_workers.started) == 6


def test_a_signal_is_passed_to_the_workers(stub_workers):
    stub_workers.exit_statuses = [None, None]
    with pytest.raises(Stopped) as stopped, two_local_devices(restarts=1) as supervisor:
        supervisor.signal = lambda: signal.SIGINT if stub_workers.started else 0
        list(supervisor.results("module", {}))
    assert stopped.value.status == 130
    assert [worker.exit_status for worker in stub_workers.started] == [130, 130]


# The watchdog.

LABELS = ["process 0 (cpu on host 0)", "process 1 (cpu on host 1)"]
KEPT_WAITING = Fault(f"{LABELS[0]} has kept the others waiting for 11 min 00 s", (0,))


@pytest.fixture
def watched():
    """A watchdog on host 0 of two, whose one worker was last heard at time 0."""
    clock = Clock()
    worker = SimpleNamespace(label=LABELS[0], last_heard=0.0, error=None, exit_status=None, crash_reason=lambda: "Oh")
    worker.wait_seconds, worker.is_connecting = 0.0, False
    hosts = [host(index, ready_id=str(index), wait_seconds={LABELS[index]: 0.0}) for index in (0, 1)]
    watchdog = Watchdog([worker], Attempt("attempt", hosts, ["host 0", "host 1"], index=0), TIMEOUT, clock)
    return SimpleNamespace(watchdog=watchdog, clock=clock, worker=worker, hosts=hosts)


def test_a_silent_worker_is_frozen_unless_the_whole_machine_slept(watched):
    watched.clock.now += 3600
    assert watched.watchdog.check_workers([None]) is None
    for _ in range(TIMEOUT):
        watched.clock.now += 1
        assert watched.watchdog.check_workers([None]) is None
    watched.clock.now += 1
    assert watched.watchdog.check_workers([None]) == (f"{LABELS[0]} is frozen: no sign of life for 1 min 00 s", (0,))


@pytest.mark.slow
@pytest.mark.mlx
def test_a_worker_that_waits_for_the_ring_is_not_frozen_and_ends_with_its_supervisor():
    device = replace(CPU, name="mlx:cpu", threads=1)
    addresses = loopback_addresses(2)
    worker = WorkerProcess(
        "homespun.cluster.link_test", Assignment(0, 0, "ring", addresses, LABELS, device), {}, Inbox()
    )
    try:
        while not psutil.Process(worker.process.pid).net_connections():  # Until it listens for a peer that never comes.
            time.sleep(0.1)
        clock = Clock()
        clock.now = time.monotonic()
        watchdog = Watchdog([worker], Attempt("attempt", [host()], ["host 0"], index=0), TIMEOUT, clock)
        for _ in range(2 * TIMEOUT):
            clock.now += 1
            assert watchdog.check_workers([None]) is None
        assert worker.wait_seconds > 0
        worker.process.stdin.close()
        worker.process.wait(TIMEOUT)
    finally:
        worker.end()


def test_all_statuses_grow_old_when_the_first_host_is_gone_and_it_is_named():
    hosts = [host(0, age=TIMEOUT - 0.5), host(1, age=TIMEOUT + 0.5), host(2)]
    watchdog = Watchdog([], Attempt("attempt", hosts, ["host 0", "host 1", "host 2"], index=2), TIMEOUT)
    assert watchdog.check_machines(hosts).reason.startswith("host 0 has not answered")


def test_a_crash_is_a_fault_but_an_error_is_raised(watched):
    for exit_status in (0, 130, EXIT_PEER_LOST):
        assert watched.watchdog.check_workers([exit_status]) is None
    assert watched.watchdog.check_workers([1]) == (f"{LABELS[0]} died (status 1): Oh", (0,))
    watched.worker.error = "The data is empty."
    with pytest.raises(InputError, match="The data is empty"):
        watched.watchdog.check_workers([2])


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"age": TIMEOUT - 1}, None),
        ({"age": TIMEOUT + 1}, Fault("host 1 has not answered for 1 min 01 s")),
        ({"age": TIMEOUT + 1, "left": True}, None),
        ({"ready_id": "new"}, Fault("host 1 started again")),
        ({"fault": Fault("process 1 died", (1,))}, Fault("process 1 died", (1,))),
        ({"wait_seconds": {LABELS[1]: 9 * TIMEOUT}}, None),
        ({"wait_seconds": {LABELS[1]: 11 * TIMEOUT}}, KEPT_WAITING),
    ],
    ids=str,
)
def test_a_fault_on_another_host_is_named(change, fault, watched):
    assert watched.watchdog.check_machines([watched.hosts[0], watched.hosts[1].replace(**change)]) == fault


def test_the_others_wait_for_as_long_as_a_process_makes_progress(watched):
    def check(mine, theirs):
        waits = [{LABELS[0]: mine}, {LABELS[1]: theirs}]
        hosts = [status.replace(wait_seconds=wait) for status, wait in zip(watched.hosts, waits, strict=True)]
        return watched.watchdog.check_machines(hosts)

    assert check(None, 100 * TIMEOUT) is None
    assert check(0.0, 109 * TIMEOUT) is None
    assert check(0.0, 111 * TIMEOUT) == KEPT_WAITING
    assert check(0.0, 0.0) is None
    assert check(0.0, 100 * TIMEOUT)  # The next wait has no excuse.


def test_a_deadlock_is_named(watched):
    hosts = [status.replace(wait_seconds={LABELS[status.index]: TIMEOUT + 1}) for status in watched.hosts]
    assert "all waited on each other" in watched.watchdog.check_machines(hosts).reason


def test_a_broken_connection_is_blamed_on_the_host_that_went_silent(watched):
    watched.worker.exit_status = EXIT_PEER_LOST
    silent = [watched.hosts[0], watched.hosts[1].replace(age=FRESH_SECONDS + 1)]
    assert watched.watchdog.check_machines(silent) is None
    watched.clock.now = BLAME_SECONDS + 1
    assert watched.watchdog.check_machines(silent).reason.startswith("host 1 has not answered")
    assert watched.watchdog.check_machines(watched.hosts) == ("The connection between the processes broke", (0, 1))


@pytest.mark.parametrize(
    ("left", "tunnel_fault", "fault"),
    [(True, None, Fault("host 1 has stopped")), (False, "The tunnel failed.", Fault("The tunnel failed", (0, 1)))],
)
def test_a_worker_may_go_on_saving_without_its_peer_but_not_wait_for_it(left, tunnel_fault, fault, watched):
    hosts = [watched.hosts[0], watched.hosts[1].replace(left=left)]
    watched.clock.now += 10 * BLAME_SECONDS
    assert watched.watchdog.check_machines(hosts, tunnel_fault) is None
    watched.worker.wait_seconds = 1.0
    assert watched.watchdog.check_machines(hosts, tunnel_fault) is None
    watched.clock.now += BLAME_SECONDS + 1
    assert watched.watchdog.check_machines(hosts, tunnel_fault) == fault


# Collectives and checkpoints.


def test_collectives_over_several_buckets(monkeypatch):
    monkeypatch.setattr(collectives, "BUCKET_SIZE", 4)
    monkeypatch.setattr(collectives.ProcessGroup, "link_test_size", 16)
    ramp = np.arange(9, dtype=np.float32)
    odd_values = np.array([np.nan, -0.0, 1e-7], np.float16)

    def check(group):
        np.testing.assert_equal(group.all_reduce(ramp * group.rank), 3 * ramp)
        np.testing.assert_equal(group.all_gather(ramp + group.rank), [ramp, ramp + 1, ramp + 2])
        sent = odd_values if group.rank == 1 else np.ones(3, np.float16)
        assert group.broadcast(sent, root=1).tobytes() == odd_values.tobytes()
        assert group.all_gather_json("é" * group.rank) == ["", "é", "éé"]
        group.barrier()
        return group.measure_link(16)

    links = in_a_group(check, 3)
    assert links == [links[0]] * 3
    assert links[0].bytes_per_second > 0


def test_every_host_gets_the_newest_checkpoint():
    interrupt(2, name="behind")
    interrupt(4, name="ahead")
    Path("runs/empty/checkpoints").mkdir(parents=True)
    # The last process shares the folder of the one before it, and so does not write.
    names = ["behind", "ahead", "empty", "empty"]

    def sync(group):
        return sync_checkpoint(group, RunFolder(Path("runs", names[group.rank])), writes=group.rank < 3)

    synced = in_a_group(sync, 4)
    assert [newest.state.step for newest in synced] == [checkpoint("ahead").state.step] * 4
    np.testing.assert_equal(tensors("behind"), tensors("ahead"))
    assert synced[2].checksums == synced[1].checksums
    assert len({Path("runs", name, "metrics.jsonl").read_text() for name in names}) == 1
