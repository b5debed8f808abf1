"""Who takes part in each attempt, in a cluster whose machines come and go.

The leader begins an attempt with all the machines that are ready, and has the workers save and stop when another
becomes ready. A machine that has finished stays for as long as it is the one that must hand the result to another.
"""

from collections.abc import Callable

from homespun.cluster.addresses import Address
from homespun.cluster.leadership import Leadership
from homespun.cluster.member_status import FIRST, Lineup, Member
from homespun.cluster.status import FRESH_SECONDS


class Membership(Leadership):
    """The run's first attempt waits until this many `machines` are ready."""

    def __init__(
        self, me: Member, entry: Address | None, machines: int, timeout: float, clock: Callable[[], float]
    ) -> None:
        super().__init__(me, entry, timeout, clock)
        self.machines = machines
        self._finished_places: set[str] = set()

    def rival(self) -> Member | None:
        """A machine that trains something else and, unlike this one, is established. Then this one has to leave."""
        if self.me.has_trained or not self.me.must_match:
            return None
        if self.me.leads:  # The first machine's command was started again, and the others went on meanwhile.
            established = [other for other in self.callers() if other.stage == "running" or other.finished]
        else:
            established = [self.leader] if self.leader else []
        return next((other for other in established if not self._may_take_part(other)), None)

    def begin_attempt(self) -> Lineup | None:
        """The attempt for which to start the workers now, if there is one."""
        lineup = self._new_lineup() if self.me.leads else self._leaders_lineup()
        if lineup:
            self.lineup = lineup
            self.update(stage="running", attempt_id=lineup.id, fault=None)
        return lineup

    def lineup_statuses(self) -> list[Member | None]:
        """How the machines of the present attempt are doing, in the terms of that attempt alone."""
        assert self.lineup
        latest = {member.nonce: member for member in (*self.others(), self.me)}
        statuses = []
        for at_start in self.lineup.members:
            member = latest.get(at_start.nonce)
            if member and member.attempt_id != self.lineup.id:  # Its fault is one of another attempt.
                member = member.replace(fault=None)
            elif member and member.stage != "running":  # Its workers have ended, and ours may still be saving.
                member = member.replace(ready_id=at_start.ready_id, left=True)
            statuses.append(member)
        return statuses

    def should_regroup(self) -> bool:
        """Whether the workers should save and stop, so that more machines can train together."""
        assert self.lineup
        leader = self.lineup.members[0]
        if any(answer.reply.sender.seniority < leader.seniority for answer in self._leaders()):
            return True
        return self.me.leads and not all(map(self.in_lineup, self.ready_followers()))

    def ready_followers(self) -> list[Member]:
        return [
            member
            for member in self.present()
            if member.stage == "ready" and member.leader == self.me.nonce and not member.stop_signal
        ]

    def finish(self) -> None:
        """The present attempt has reached the end of the run."""
        assert self.lineup
        self._finished_places |= {member.place for member in self.lineup.members}
        self.update(finished=True)

    def lacking_the_result(self) -> list[str]:
        """Once this machine has finished, the names of the machines that it should stay for."""
        leader = self.leader
        if leader and not self.me.leads:
            return [] if leader.finished or leader.place in self._finished_places else [leader.name]
        names = [member.name for member in self.present() if not member.finished] if self.me.leads else []
        if self.first_address and self._first_place not in self._finished_places:
            names.append(f"machine {FIRST} ({self.first_address})")
        return names

    def _new_lineup(self) -> Lineup | None:
        if self.was_away or self.seconds_since_away < FRESH_SECONDS:  # The others need a moment to find it.
            return None
        if any(map(self._is_due, self.present())):
            return None
        members = [self.me, *sorted(self.ready_followers(), key=lambda member: member.seniority)]
        if self.me.finished:  # All that is left is to hand the result to those that lack it.
            members = [self.me, *(member for member in members if not member.finished)]
            needed = 2
        else:
            needed = 1 if any(member.has_trained for member in members) else self.machines
        if len(members) < needed:
            return None
        return Lineup(
            id=f"{self.me.nonce}-{self.me.ready_id}", members=[member.replace(must_match={}) for member in members]
        )

    def _is_due(self, member: Member) -> bool:
        """Whether this member is about to be either ready or absent, so that the next attempt should wait for it."""
        if member.stage != "ready":
            return member.stage == "running"
        has_yet_to_start = self.lineup is not None and self.lineup.includes(member)
        return has_yet_to_start or member.leader != self.me.nonce or member.age > FRESH_SECONDS

    def _leaders_lineup(self) -> Lineup | None:
        if self._board is None or self.me.leader is None:
            return None
        lineup = self._board.reply.lineup
        if lineup is None or not lineup.includes(self.me):
            return None
        # The leader may be behind a forwarded port, and then it does not know the address at which it is reached.
        leader = lineup.members[0].replace(gateway=self._board.address)
        return Lineup(id=lineup.id, members=[leader, *lineup.members[1:]])
