"""Who leads a cluster whose machines come and go.

Every machine keeps posting its status to a leader, which replies with everyone's. The first machine always leads.
While it does not answer, the member that joined earliest stands in, and everyone keeps calling those that are senior
to their leader. So a cluster that is cut in two trains twice, and merges when it can. That is harmless, since any set
of machines computes the same run, and an attempt begins with the newest checkpoint.

There is no socket, thread or clock in here. member_calls.py supplies those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from homespun.cluster.addresses import Address
from homespun.cluster.member_status import FIRST, MAX_MEMBERS, Lineup, Member, Reply
from homespun.cluster.status import FRESH_SECONDS

# Between attempts, a machine that has been silent for this long is not waited for. If it is alive, it just joins again.
ABSENT_SECONDS = 2 * FRESH_SECONDS


class _Post(NamedTuple):
    member: Member
    time: float


class _Answer(NamedTuple):
    reply: Reply
    time: float
    address: Address


class Leadership:
    """One machine's view. A joiner has the `entry` address that it was given, and the first machine has none."""

    def __init__(self, me: Member, entry: Address | None, timeout: float, clock: Callable[[], float]) -> None:
        self.me = me if entry else me.replace(number=FIRST, leader=me.nonce)
        self.lineup: Lineup | None = None  # Of this machine's latest attempt.
        self.first_address: Address | None = None
        self.first_left: Member | None = None  # The first machine's status, once it has said that it is leaving.
        self.misfit: Member | None = None  # The first machine's status, if it has come back with another run.
        self._first_place = ""
        self._entry = entry
        self._timeout = timeout
        self._clock = clock
        self._posts: dict[str, _Post] = {}  # The latest from each machine that calls this one, by nonce.
        self._answers: dict[Address, _Answer] = {}  # The latest from each machine that this one calls.
        self._board: _Answer | None = None  # The latest from the leader that it follows, or followed last.
        self._known: dict[Address, Member] = {}  # The machines that might stand in.
        self._highest_number = FIRST
        self._times_ready = 0
        self._last_tick = self._last_led = clock()
        self._last_contact = self._last_away = -math.inf

    def update(self, **changes: Any) -> None:
        self.me = self.me.revised(**changes)

    def get_ready(self) -> None:
        self._times_ready += 1
        self.update(stage="ready", ready_id=str(self._times_ready), wait_seconds={})

    # The calls.

    def addresses_to_call(self) -> set[Address]:
        if self._entry is None:
            return set()
        leader = self.leader
        if leader is None or leader.age > FRESH_SECONDS or not leader.leads:
            addresses = {self._entry, *self._known}
        else:
            addresses = {address for address, member in self._known.items() if member.seniority < leader.seniority}
        if self._board and not self.me.leads:
            addresses.add(self._board.address)
        if self.first_address:  # Its command may be started again.
            addresses.add(self.first_address)
        return addresses - {self.me.gateway}

    def answer(self, member: Member) -> Reply:
        """Take another machine's post."""
        now = self._clock()
        earlier = self._posts.get(member.nonce)
        if member.number is None and self.me.leads:
            member = member.replace(number=(earlier and earlier.member.number) or self._highest_number + 1)
        is_wanted = not member.is_outdated_by(earlier.member) if earlier else len(self._posts) < MAX_MEMBERS
        if is_wanted:
            self._posts[member.nonce] = _Post(member.replace(age=0.0), now)
            if self._may_take_part(member):
                self._last_contact = now
                self._remember(member.gateway, member)
        return Reply(
            sender=self.me,
            members=[other.replace(must_match={}) for other in self.callers() if self._may_take_part(other)],
            lineup=self.lineup,
            first_address=self.first_address,
            first_place=self._first_place,
        )

    def hear(self, address: Address, reply: Reply) -> None:
        """Take the reply of the machine at `address`."""
        sender = reply.sender
        answer = self._answers[address] = _Answer(reply, self._clock(), address)
        if sender.number == FIRST:
            self.misfit = sender if sender.must_match and not self._may_follow(sender) else None
        if not self._may_follow(sender):
            return
        self._last_contact = answer.time
        self._remember(address, sender)
        if sender.number == FIRST:
            self.first_address = address
            self._first_place = sender.place
            self.first_left = sender if sender.stop_signal or sender.left else None
        elif self.first_address is None:
            self.first_address = reply.first_address
            self._first_place = reply.first_place
        if sender.nonce == self.me.leader:
            self._read_board(answer)

    def forget(self, address: Address) -> None:
        """Nothing listens at this address any more."""
        self._known.pop(address, None)
        if address == self.first_address:
            self.misfit = None

    def tick(self, has_network: bool = True) -> None:
        """Call this often, and before asking anything. A long gap between calls means that the machine slept."""
        now = self._clock()
        has_company = self.lineup is not None and len(self.lineup.members) > 1
        if has_company and (now - self._last_tick > ABSENT_SECONDS or not has_network):
            self._last_away = self._last_led = now
        self._last_tick = now
        self._posts = {
            nonce: post
            for nonce, post in self._posts.items()
            if now - post.time < self._timeout + ABSENT_SECONDS or self.in_lineup(post.member)
        }
        # An attempt is watched through the leader that began it, so a machine changes leaders only between attempts.
        if self._entry and self.me.stage != "running" and not self.me.left:
            self._choose_leader()

    # What is known.

    @property
    def leader(self) -> Member | None:
        if self.me.leads:
            return self.me
        if self._board is None or self.me.leader is None:
            return None
        return self._board.reply.sender.older(self._clock() - self._board.time)

    @property
    def was_away(self) -> bool:
        """Whether this machine slept or lost its network while training with others, and has met none of them since."""
        return self._last_away > self._last_contact

    @property
    def is_cut_off(self) -> bool:
        return self.was_away or self.leader is None

    @property
    def seconds_since_away(self) -> float:
        return self._clock() - self._last_away

    def others(self) -> list[Member]:
        """The other machines as they were last heard of, including those that have lately left or fallen silent."""
        if self.me.leads or self._board is None:
            return [member for member in self.callers() if self._may_take_part(member) or member.error]
        reply, held = self._board.reply, self._clock() - self._board.time
        return [member.older(held) for member in (reply.sender, *reply.members) if member.nonce != self.me.nonce]

    def present(self) -> list[Member]:
        staying = [member for member in self.others() if not (member.left or member.error)]
        return [member for member in staying if member.age <= ABSENT_SECONDS]

    def in_lineup(self, member: Member) -> bool:
        return self.lineup is not None and any(other.nonce == member.nonce for other in self.lineup.members)

    # Choosing a leader.

    def _choose_leader(self) -> None:
        leaders = self._leaders()
        if self.me.leads:
            leaders = [answer for answer in leaders if answer.reply.sender.seniority < self.me.seniority]
        if leaders:
            best = min(leaders, key=lambda answer: answer.reply.sender.seniority)
            self._follow(best.reply.sender.nonce)
            self._read_board(best)
        elif not self.me.leads:
            self._follow(self.me.nonce if self._should_stand_in() else None)

    def _leaders(self) -> list[_Answer]:
        return [answer for answer in self._recent_answers() if answer.reply.sender.leads]

    def _should_stand_in(self) -> bool:
        if not self.me.has_trained or self.was_away or self._clock() - self._last_led <= ABSENT_SECONDS:
            return False
        for answer in self._recent_answers():
            other = answer.reply.sender
            # If it has a leader, then it is this machine that is cut off. If it is senior, it is about to stand in.
            if other.has_trained and not other.left and (other.leader or other.seniority < self.me.seniority):
                return False
        return True

    def _follow(self, nonce: str | None) -> None:
        if nonce == self.me.leader:
            return
        self.update(leader=nonce)
        if self.me.stage == "ready":  # The former leader may have counted on this machine, and must see that it cannot.
            self.get_ready()

    def _read_board(self, answer: _Answer) -> None:
        self._board = answer
        if answer.reply.sender.leads:
            self._last_led = max(self._last_led, answer.time)
        for member in answer.reply.members:
            if member.nonce == self.me.nonce:
                self.update(number=self.me.number or member.number)
            elif member.age <= FRESH_SECONDS:
                self._remember(member.gateway, member)

    def _remember(self, address: Address, member: Member) -> None:
        self._highest_number = max(self._highest_number, member.number or FIRST, self.me.number or FIRST)
        if member.left:
            self._known.pop(address, None)
        elif address in self._known or len(self._known) < MAX_MEMBERS:
            self._known[address] = member

    def _recent_answers(self) -> list[_Answer]:
        recent = [answer for answer in self._answers.values() if self._clock() - answer.time <= ABSENT_SECONDS]
        return [answer for answer in recent if self._may_follow(answer.reply.sender)]

    def callers(self) -> list[Member]:
        now = self._clock()
        return [post.member.older(now - post.time) for post in self._posts.values()]

    def _may_follow(self, other: Member) -> bool:
        """A newcomer follows any leader, and finds out later if they differ. A healthy machine is not led astray."""
        if other.must_match == self.me.must_match:
            return True
        leader = self._board.reply.sender if self._board else None
        has_stand_in = leader is not None and leader.number != FIRST and leader.must_match == self.me.must_match
        return not (self.me.has_trained or has_stand_in)

    def _may_take_part(self, other: Member) -> bool:
        is_preparing = not other.must_match or not self.me.must_match
        return is_preparing or other.must_match == self.me.must_match
