"""Machines that come and go, in simulated time. The membership and the watchdog are real, and the rest is a model."""

import random
from types import SimpleNamespace

import pytest
from supervisor_support import CPU, Clock

from homespun.cluster.addresses import Address
from homespun.cluster.attempt import Attempt
from homespun.cluster.leadership import ABSENT_SECONDS
from homespun.cluster.member_status import Member
from homespun.cluster.membership import Membership
from homespun.cluster.watchdog import Watchdog
from homespun.cluster.worker_ipc import EXIT_PEER_LOST

TICK = 1.0  # Seconds. Each machine posts once and may take one step.
TIMEOUT = 20
SETTLE = TIMEOUT + 4 * ABSENT_SECONDS  # Long enough to notice any change, and to act on it.
SAVE_EVERY = 25


class Machine:
    """One command on one machine. It does with its membership what `MemberSupervisor` does."""

    def __init__(self, network, name, entry, machines, seed):
        self.network, self.name = network, name
        me = Member.of_this_machine([CPU], gateway=Address(name, 1)).replace(nonce=f"{name} at {network.clock()}")
        self.membership = Membership(me, entry and Address(entry, 1), machines, TIMEOUT, network.clock)
        self.membership.update(must_match={"seed": str(seed)}, place=name)
        self.membership.get_ready()
        self.asleep = False
        self.has_network = True
        self.faults = []
        self.worker = self.watchdog = None

    @property
    def me(self):
        return self.membership.me

    @property
    def company(self):
        """The names of the machines with which it is training, in rank order."""
        return "".join(member.place for member in self.membership.lineup.members) if self.worker else ""

    def tick(self):
        membership = self.membership
        membership.tick(self.has_network)
        for address in sorted(membership.addresses_to_call()):
            self.network.call(self, address)
        if self.worker:
            self.watch()
        elif membership.rival() or (self.me.finished and not membership.lacking_the_result()):
            self.network.leave(self.name)
        elif lineup := membership.begin_attempt():
            index = [member.nonce for member in lineup.members].index(self.me.nonce)
            attempt = Attempt(lineup.id, lineup.members, [member.place for member in lineup.members], index)
            self.worker = SimpleNamespace(exit_status=None, last_heard=0.0, wait_seconds=0.0, step=None)
            self.label = attempt.labels(index)[0]
            self.watchdog = Watchdog([self.worker], attempt, TIMEOUT, self.network.clock)

    def watch(self):
        self.membership.update(wait_seconds={self.label: self.worker.wait_seconds})
        fault = self.watchdog.check_machines(self.membership.lineup_statuses())
        if fault:
            self.faults.append(fault)
            self.end_attempt(fault=fault)

    def end_attempt(self, **outcome):
        self.worker = None
        self.membership.update(**outcome)
        self.membership.get_ready()


class Network:
    """Machines are named by letters, and "a" is the first."""

    def __init__(self, names="abc", steps=10**6, order=sorted):
        self.clock = Clock()
        self.steps = steps
        self.order = order
        self.machines = {}
        self.cuts = set()  # Pairs that cannot reach each other.
        self.saved = {}  # The step of each machine's last checkpoint.
        self.steps_taken = 0
        self.wanted = len(names)
        for name in names:
            self.start(name)
            self.run(2)
        self.run(3)

    def __getitem__(self, name):
        return self.machines[name]

    def start(self, name, entry="a", seed=0):
        self.machines[name] = Machine(self, name, None if name == "a" else entry, self.wanted, seed)
        self.saved.setdefault(name, 0)

    def kill(self, name):
        del self.machines[name]

    def leave(self, name):
        self[name].membership.update(left=True)
        for machine in self.awake():
            for address in machine.membership.addresses_to_call():
                self.call(machine, address)
        self.kill(name)

    def cut(self, names, others):
        self.cuts |= {frozenset(name + other) for name in names for other in others}

    def awake(self):
        return [self[name] for name in self.order(self.machines) if not self[name].asleep]

    def connected(self, name, other):
        ends = [self.machines.get(end) for end in (name, other)]
        return frozenset(name + other) not in self.cuts and all(
            end.has_network and not end.asleep for end in ends if end
        )

    def call(self, caller, address):
        if not self.connected(caller.name, address.ip):
            return
        if address.ip not in self.machines:
            caller.membership.forget(address)
            return
        callee = self[address.ip].membership
        callee.tick()
        caller.membership.hear(address, callee.answer(caller.me))

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.clock.now += TICK
            for machine in self.awake():
                machine.tick()
            rings = {machine.me.attempt_id: machine.membership.lineup for machine in self.awake() if machine.worker}
            for lineup in rings.values():
                self.step(lineup)
        return self.groups()

    def groups(self):
        return sorted({machine.company for machine in self.awake()} - {""})

    def step(self, lineup):
        ring = [m for m in self.machines.values() if m.worker and m.me.attempt_id == lineup.id]
        hub = lineup.members[0].place
        if len(ring) < len(lineup.members) or not all(self.connected(hub, m.name) for m in ring if m.name != hub):
            for machine in ring:
                self.wait_for_peers(machine, lineup)
            return
        if ring[0].worker.step is None:  # The newest checkpoint wins.
            start = max(self.saved[machine.name] for machine in ring)
            self.saved |= {machine.name: start for machine in ring}
        else:
            start = ring[0].worker.step
        step = min(start + 1, self.steps)
        self.steps_taken += step - start
        regroups = any(machine.membership.should_regroup() for machine in ring)
        for machine in ring:
            machine.worker.step, machine.worker.wait_seconds = step, 0.0
            if regroups or step % SAVE_EVERY == 0 or step == self.steps:
                self.saved[machine.name] = step
            if step == self.steps:
                machine.membership.finish()
            if regroups or step == self.steps:
                machine.end_attempt()

    def wait_for_peers(self, machine, lineup):
        """A worker learns that its peer has gone only if the ring had connected, and the network still works."""
        worker = machine.worker
        if machine.asleep or worker.exit_status:
            return
        worker.wait_seconds += TICK
        for peer in (member.place for member in lineup.members):
            is_gone = peer not in self.machines or not self[peer].worker or self[peer].me.attempt_id != lineup.id
            if is_gone and worker.step is not None and self.connected(machine.name, peer):
                worker.exit_status, worker.last_heard = EXIT_PEER_LOST, self.clock()
                worker.wait_seconds = 0.0


def test_the_run_starts_when_enough_machines_are_ready_and_admits_more_without_losing_a_step():
    network = Network("a")
    network.kill("a")
    network.wanted, network.steps_taken = 3, 0
    network.start("a")
    network.start("b")
    assert network.run(SETTLE) == []
    network.start("c")
    assert network.run(3) == ["abc"]
    network.start("d")
    assert network.run(8) == ["abcd"]
    assert [network[name].me.number for name in "abcd"] == [1, 2, 3, 4]
    assert network["d"].worker.step == network.steps_taken
    assert not any(machine.faults for machine in network.awake())


def test_a_machine_that_prepares_holds_nobody_up():
    network = Network("ab")
    network.start("c")
    network["c"].membership.update(stage=None, must_match={})
    assert network.run(SETTLE) == ["ab"]
    network.kill("b")
    assert network.run(SETTLE) == ["a"]


@pytest.mark.parametrize(("killed", "rest"), [("c", "ab"), ("b", "ac"), ("a", "bc"), ("ab", "c"), ("bc", "a")])
def test_the_others_soon_go_on_without_a_killed_machine(killed, rest):
    network = Network()
    for name in killed:
        network.kill(name)
    assert network.run(2 * ABSENT_SECONDS) == [rest]
    assert all(fault.suspects == () for name in rest for fault in network[name].faults)


@pytest.mark.parametrize(("sleeper", "rest"), [("c", "ab"), ("a", "bc")])
def test_a_machine_that_wakes_waits_until_it_finds_the_others(sleeper, rest):
    network = Network()
    network[sleeper].asleep = True
    assert network.run(3 * SETTLE) == [rest]
    network[sleeper].asleep = False
    network.cut(sleeper, rest)  # The laptop is opened somewhere else.
    assert network.run(SETTLE) == [rest]
    assert network[sleeper].membership.was_away

    reached = network[rest[0]].worker.step
    network.cuts.clear()
    assert network.run(8) == ["abc"]
    assert network.saved[sleeper] >= reached


def test_a_short_sleep_changes_nothing():
    network = Network()
    attempt = network["a"].me.attempt_id
    network["a"].asleep = True
    network.run(TIMEOUT / 2)
    network["a"].asleep = False
    assert network.run(SETTLE) == ["abc"]
    assert network["a"].me.attempt_id == attempt


@pytest.mark.parametrize("name", "ac")
def test_a_machine_without_a_network_waits(name):
    network = Network()
    network[name].has_network = False
    assert network.run(SETTLE) == ["abc".replace(name, "")]
    network[name].has_network = True
    assert network.run(ABSENT_SECONDS + 2) == ["abc"]


def test_a_machine_that_was_alone_needs_no_network_to_restart():
    network = Network("ab")
    network.kill("b")
    network.run(SETTLE)
    network["a"].has_network = False
    network["a"].end_attempt()
    assert network.run(1) == ["a"]


def test_a_machine_that_has_lost_only_the_leader_waits():
    network = Network()
    network.cut("a", "b")
    assert network.run(2 * SETTLE) == ["ac"]


def test_the_halves_of_a_cut_cluster_both_train_and_then_merge():
    network = Network("abcd")
    network.cut("ac", "bd")
    assert network.run(SETTLE) == ["ac", "bd"]
    furthest = max(machine.worker.step for machine in network.awake())
    network.cuts.clear()
    assert network.run(8) == ["abcd"]
    assert min(network.saved.values()) >= furthest


def test_a_post_that_was_held_up_by_a_cut_does_not_end_the_next_attempt():
    network = Network()
    held_up = network["c"].me
    network.cut("c", "ab")
    network.run(SETTLE)
    network.cuts.clear()
    assert network.run(8) == ["abc"]
    attempt = network["a"].me.attempt_id
    network["a"].membership.answer(held_up)
    network.run(8)
    assert network["a"].me.attempt_id == attempt


def test_a_machine_that_joins_a_stand_in_finds_the_first_when_its_command_is_started_again():
    network = Network()
    network.kill("a")
    network.run(SETTLE)
    network.start("d", entry="b")
    assert network.run(8) == ["bcd"]
    network.kill("b")
    network.kill("c")
    assert network.run(SETTLE) == ["d"]
    network.start("a")  # It does not wait for three machines again.
    assert network.run(8) == ["ad"]


@pytest.mark.parametrize("wrong", "ac")
def test_a_machine_that_comes_back_with_another_setting_is_turned_away(wrong):
    network = Network()
    network.kill(wrong)
    healthy = network.run(SETTLE)
    attempt = network["b"].me.attempt_id
    network.start(wrong, seed=1)
    assert network.run(SETTLE) == healthy
    assert wrong not in network.machines
    assert network["b"].me.attempt_id == attempt


def test_all_leave_once_they_have_finished():
    network = Network(steps=30)
    network.run(35)
    assert not network.machines
    assert network.saved == {"a": 30, "b": 30, "c": 30}


def test_a_stand_in_stays_to_hand_over_the_result():
    network = Network(steps=30)
    network["a"].asleep = True
    network.run(2 * SETTLE)
    assert set(network.machines) == {"a", "b"}
    assert network["b"].membership.lacking_the_result() == ["machine 1 (a:1)"]
    network["a"].asleep = False
    network.run(SETTLE)
    assert not network.machines
    assert network.saved["a"] == 30


def test_a_hand_over_that_fails_is_tried_again():
    network = Network(steps=30)
    network.kill("a")
    network.run(2 * SETTLE)
    network.start("a")
    network.step = lambda lineup: None  # The checkpoint is on its way.
    assert network.run(5) == ["ab"]
    network.kill("a")
    del network.step
    network.run(SETTLE)
    assert network["b"].membership.lacking_the_result() == ["machine 1 (a:1)"]


def test_a_machine_that_was_preparing_gets_the_result():
    network = Network("ab", steps=30)
    network.start("c")
    network["c"].membership.update(stage=None)
    network.run(SETTLE)
    assert set(network.machines) == {"a", "c"}
    network["c"].membership.get_ready()
    network.run(8)
    assert not network.machines
    assert network.saved["c"] == 30


@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_the_machines_end_up_training_together(seed):
    check_random_history(seed)


def check_random_history(seed):
    rng = random.Random(seed)
    names = "abcd"
    network = Network(names, order=lambda machines: rng.sample(sorted(machines), len(machines)))
    for _ in range(12):
        name, other = rng.sample(names, 2)
        machine = network.machines.get(name)
        event = rng.choice(["kill", "leave", "sleep", "unplug", "cut", "isolate", "mend"])
        if machine is None:
            network.start(name)
        elif machine.asleep or not machine.has_network:
            machine.asleep, machine.has_network = False, True
        elif event in ("kill", "leave"):
            getattr(network, event)(name)
        elif event in ("sleep", "unplug"):
            machine.asleep, machine.has_network = event == "sleep", event != "unplug"
        elif event in ("cut", "isolate"):
            network.cut(name, other if event == "cut" else names.replace(name, ""))
        else:
            network.cuts.clear()
        network.run(rng.choice([1, 2, 4, 7, TIMEOUT, SETTLE]))

    newest = max(network.saved.values())
    network.cuts.clear()
    for name in names:
        if name not in network.machines:
            network.start(name)
        network[name].asleep, network[name].has_network = False, True
    [group] = network.run(SETTLE)
    assert not any(fault.suspects for machine in network.awake() for fault in machine.faults)  # No restart was used.
    assert group[0] == "a" and sorted(group) == list(names)
    assert min(network.saved.values()) >= newest

    attempt, step = network["a"].me.attempt_id, network["a"].worker.step
    network.run(10)
    assert (network["a"].me.attempt_id, network["a"].worker.step) == (attempt, step + 10)
