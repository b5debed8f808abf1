"""What the machines of a cluster that can be joined tell each other. They post a `Member`, and get a `Reply`."""

import math

from pydantic import BaseModel, Field

from homespun.cluster.addresses import Address
from homespun.cluster.status import MachineStatus

FIRST = 1  # The first machine's number.
MAX_MEMBERS = 256


class Member(MachineStatus):
    gateway: Address
    number: int | None = None  # In the order of joining. The first leader that hears from a machine gives it one.
    leader: str | None = None  # The nonce of the machine that it follows, which is its own while it leads.
    # What it trains. Empty while it prepares, and in the copies that a leader passes on.
    must_match: dict[str, str] = Field(default_factory=dict)
    place: str = ""  # Stands for its run folder, and stays the same when its command is started again.
    finished: bool = False  # Whether that folder holds the finished run.
    stop_signal: int = Field(default=0, ge=0, lt=32)  # A signal that is making it leave.

    @property
    def name(self) -> str:
        return f"machine {self.number} ({self.gateway})" if self.number else f"the machine at {self.gateway}"

    @property
    def leads(self) -> bool:
        return self.leader == self.nonce and not self.left

    @property
    def seniority(self) -> tuple[float, str]:
        """The lowest is the most senior. Leaders that were cut off from each other may have given out one number."""
        return self.number or math.inf, self.nonce

    def differences(self, other: "Member") -> str:
        """How what `other` trains differs from what this machine does."""
        return "; ".join(
            f"{key} is {other.must_match.get(key)} on {other.name} and {self.must_match.get(key)} here"
            for key in other.must_match | self.must_match
            if other.must_match.get(key) != self.must_match.get(key)
        )


class Lineup(BaseModel):
    """The machines of one attempt in rank order, which begins with the leader, as they were when it began."""

    id: str
    members: list[Member] = Field(min_length=1, max_length=MAX_MEMBERS + 1)

    def includes(self, member: Member) -> bool:
        return any((other.nonce, other.ready_id) == (member.nonce, member.ready_id) for other in self.members)


class Reply(BaseModel):
    sender: Member
    members: list[Member] = Field(max_length=MAX_MEMBERS)  # Those that have been posting to the sender.
    lineup: Lineup | None
    # For a machine that joins a stand-in, and so has never met the first machine.
    first_address: Address | None
    first_place: str
