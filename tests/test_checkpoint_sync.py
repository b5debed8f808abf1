"""Machines that were apart end up with one history. Threads stand in for their processes."""

import json
import logging
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from supervisor_support import in_threads
from thread_group import in_a_group

from homespun.cluster import checkpoint_sync
from homespun.cluster.checkpoint_sync import sync_checkpoint
from homespun.errors import HomespunError
from homespun.runs.checkpoints import OPTIMIZER, OUTER, STATE, WEIGHTS
from homespun.runs.folder import RunFolder
from homespun.runs.format import NewerFormat
from homespun.runs.metrics import write_metrics
from homespun.runs.state import TrainState


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(checkpoint_sync, "BLOCK_BYTES", 333)


def machine(name, val_losses=(), rounding=0.0, finished=False, files=(WEIGHTS, OPTIMIZER), values=99):
    """A run folder that has taken a step and saved for each of `val_losses`. At a None, it did not validate."""
    folder = RunFolder(Path(name))
    folder.checkpoints.folder.mkdir(parents=True)
    rows, state = [], TrainState()
    for state.step, val_loss in enumerate(val_losses, 1):
        rows.append({"step": state.step, "loss": 1.0})
        if val_loss is not None:
            state.validated, state.val_loss = state.step, val_loss
            rows.append({"step": state.step, "val_loss": val_loss})
        state.finished = finished and state.step == len(val_losses)
        write_metrics(folder.metrics, rows)
        folder.checkpoints.save(state, dict.fromkeys(files, "w"), lambda name: np.full(values, state.step + rounding))
    return folder


def sync(*folders):
    return in_a_group(lambda group: sync_checkpoint(group, folders[group.rank], writes=True), len(folders))


def contents(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def history(folder):
    last, best = folder.checkpoints.last(WEIGHTS, OPTIMIZER, OUTER), folder.checkpoints.best()
    return contents(last.path), best and contents(best.path), folder.metrics.read_bytes()


def damage(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\7")


def test_a_machine_that_was_away_gets_the_newest_the_best_and_the_metrics(caplog):
    stayed = machine("stayed", [5, 4, 1, 2, 3, 3], files=(WEIGHTS, OPTIMIZER, OUTER))
    away, new = machine("away", [5, 4]), machine("new")
    before = contents(stayed.path)
    with caplog.at_level(logging.INFO, "homespun"):
        assert [checkpoint.state.step for checkpoint in sync(away, stayed, new)] == [6] * 3
    assert history(away) == history(new) == history(stayed)
    assert new.checkpoints.best().state.step == 3
    assert contents(stayed.path) == before
    assert "Fetching the checkpoint of step 6 from another machine" in caplog.text
    assert "Another machine is fetching the best checkpoint (step 3)" in caplog.text


def test_machines_that_are_level_exchange_no_file(monkeypatch):
    folders = [machine(name, [1, 2, 3]) for name in "ab"]
    monkeypatch.setattr(checkpoint_sync, "_transfer", None)
    assert [checkpoint.path.parts[0] for checkpoint in sync(*folders)] == ["a", "b"]
    assert sync(machine("c"), machine("d")) == [None, None]


@pytest.mark.parametrize(
    ("ranks", "route"),
    [
        ("has has new", (1, 1)),
        ("new has has", (2, 1)),
        ("has idle new idle has", (0, 2)),  # An idle one is a machine's second process.
        ("has new new", (0, 2)),
        ("has new new new", (0, None)),
    ],
)
def test_a_checkpoint_takes_the_shortest_way(ranks, route, monkeypatch):
    routes = set()
    transfer = checkpoint_sync._transfer
    monkeypatch.setattr(checkpoint_sync, "_transfer", lambda way, *rest: (routes.add(way), transfer(way, *rest)))
    kinds, folders = ranks.split(), []
    for rank, kind in enumerate(kinds):
        folders.append(folders[-1] if kind == "idle" else machine(str(rank), [1, 2] if kind == "has" else []))
    in_a_group(lambda group: sync_checkpoint(group, folders[group.rank], kinds[group.rank] != "idle"), len(kinds))
    assert {(way.source, way.hops) for way in routes} == {route}
    assert all(history(folder) == history(folders[0]) for folder in folders)


def test_of_two_copies_of_one_step_the_lower_ranks_wins():
    first, second = machine("first", [1, 2, 3]), machine("second", [1, 2, 3], rounding=1e-6)
    expected, own_best = history(first), history(second)[1]
    sync(first, second)
    assert history(second) == (expected[0], own_best, expected[2])  # They validated step 1 together.
    assert history(first) == expected
    assert list(second.checkpoints.folder.glob("*-step-*")) == []  # Each change of members would leave one.


def test_a_validated_copy_wins():
    stopped, validated = machine("stopped", [2, None]), machine("validated", [2, 1])
    assert [checkpoint.val_loss for checkpoint in sync(stopped, validated)] == [1, 1]


def test_a_best_checkpoint_of_another_history_is_set_aside():
    winner, apart = machine("winner", [5, 3, 4, 4, 4]), machine("apart", [5, 2, 1], rounding=0.5)
    sync(apart, winner)
    assert history(apart) == history(winner)
    assert (apart.checkpoints.folder / "superseded-step-0000003" / WEIGHTS).exists()


def test_a_finished_run_stays_finished():
    finished, further = machine("finished", [3, 2], finished=True), machine("further", [3, 2.5, 1, 1], rounding=0.5)
    assert all(checkpoint.state.complete for checkpoint in sync(further, finished))
    assert history(further) == history(finished)
    assert (further.checkpoints.folder / "superseded-step-0000004" / WEIGHTS).exists()


def test_a_damaged_checkpoint_is_replaced_and_does_not_win():
    whole, damaged = machine("whole", [3, 2]), machine("damaged", [3, 2, 1])
    damage(damaged.checkpoints.path(3) / OPTIMIZER)
    damage(damaged.checkpoints.path(2) / WEIGHTS)
    sync(damaged, whole)
    assert history(damaged) == history(whole)

    for step in (1, 2):
        damage(whole.checkpoints.path(step) / WEIGHTS)
    assert all("is damaged" in str(error) for error in sync(whole, machine("new")))


def test_a_damaged_best_checkpoint_does_not_stop_the_run(caplog):
    winner, away = machine("winner", [3, 1, 2, 2, 2]), machine("away", [3])
    damage(winner.checkpoints.path(2) / WEIGHTS)
    assert [checkpoint.state.step for checkpoint in sync(winner, away)] == [5, 5]
    assert list(away.checkpoints.paths()) == [5, 1]
    assert "goes on without it" in caplog.text


def test_a_newer_format_is_not_taken_for_damage():
    folder = machine("newer", [1])
    (folder.checkpoints.path(1) / STATE).write_text('{"format_version": 99}')
    assert isinstance(sync(folder)[0], NewerFormat)


IN_A_PROCESS = """
import os, sys
from pathlib import Path
from homespun.cluster.addresses import Address
from homespun.cluster.checkpoint_sync import sync_checkpoint
from homespun.cluster.collectives import init_process_group
from homespun.runs.folder import RunFolder

transport, rank, *ports = sys.argv[1:]
group = init_process_group(transport, int(rank), [Address("127.0.0.1", int(port)) for port in ports], "cpu")
sync_checkpoint(group, RunFolder(Path(rank)), writes=True)
group.barrier()
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("transport", [pytest.param("ring", marks=pytest.mark.mlx), "gloo"])
def test_a_checkpoint_of_several_blocks_is_relayed_between_real_processes(transport):
    folders = [machine("0"), machine("1", [2]), machine("2", [2, 1, 3], values=1_500_000)]
    with ExitStack() as stack:
        ports = [str(stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]) for _ in folders]
    commands = [[sys.executable, "-c", IN_A_PROCESS, transport, str(rank), *ports] for rank in range(3)]
    finished = in_threads(lambda rank: subprocess.run(commands[rank], capture_output=True, timeout=120), 3)
    assert [process.returncode for process in finished] == [0] * 3, finished
    assert history(folders[0]) == history(folders[1]) == history(folders[2])


class Peer:
    """A group of two, in which the other process says `holdings` and sends the files of one folder."""

    rank, size = 1, 2

    def __init__(self, holdings, files=()):
        self.holdings = holdings
        self.unsent = b"".join(files)

    def all_gather_json(self, value):
        return json.loads(json.dumps([self.holdings, value]))

    def all_gather(self, values):
        return np.stack([np.zeros_like(values), values])

    def relay(self, values, root, hops):
        if not self.unsent:
            raise HomespunError("The peer is lost.")
        block, self.unsent = self.unsent[: len(values)], self.unsent[len(values) :]
        return np.frombuffer(block, np.uint8)

    def barrier(self):
        pass


@pytest.mark.parametrize("fault", ["none", "weights", "state", "another step", "cut"])
def test_nothing_is_replaced_until_what_arrived_has_been_verified(fault):
    theirs, ours = machine("theirs", [3, 2, 1]), machine("ours", [3, 2, 1.5], rounding=0.5)
    holdings = checkpoint_sync._look_at(theirs).model_dump()
    path = theirs.checkpoints.path(2 if fault == "another step" else 3)
    files = [(path / name).read_bytes() for name in (WEIGHTS, OPTIMIZER, STATE)] + [theirs.metrics.read_bytes()]
    if fault == "weights":
        files[0] = files[0][::-1]
    elif fault == "state":
        files[2] = b"[]".ljust(len(files[2]))
    elif fault == "cut":
        files.pop()

    before = contents(ours.path)
    if fault == "none":
        sync_checkpoint(Peer(holdings, files), ours, writes=True)
        assert history(ours) == history(theirs)
        return
    with pytest.raises(
        HomespunError, match="lost" if fault == "cut" else "step 3 that another machine sent is damaged"
    ):
        sync_checkpoint(Peer(holdings, files), ours, writes=True)
    assert contents(ours.path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": "../x"}, "no run can have"),
        ({"step": -1}, "no run can have"),
        ({"state_bytes": 2**40}, "no run can have"),
        ({"tensor_bytes": [1] * 4}, "no run can have"),
        ({"tensor_bytes": [2**55, 0, 0]}, "Receiving the checkpoint of step 1 needs"),
    ],
)
def test_what_a_peer_announces_is_bounded(changes, message):
    holdings = checkpoint_sync._look_at(machine("theirs", [1])).model_dump()
    holdings["newest"] |= changes
    with pytest.raises(HomespunError, match=message):
        sync_checkpoint(Peer(holdings), machine("ours"), writes=True)
    assert contents(Path("ours")) == {}
