"""One start of a cluster's workers, and how it ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from homespun.cluster.addresses import Address
from homespun.cluster.status import Fault, MachineStatus


@dataclass(frozen=True)
class Attempt:
    """Ranks count up through the machines, and through each machine's devices."""

    id: str
    machines: Sequence[MachineStatus]  # As they were when it began.
    names: Sequence[str]  # What messages call them.
    index: int  # Of this machine.
    addresses: list[Address] | None = None  # Of every worker, if they connect to each other without a tunnel.

    def labels(self, index: int) -> list[str]:
        """What messages call the workers of one machine."""
        ranked = enumerate(self.machines[index].devices, self.first_rank(index))
        return [f"process {rank} ({device} on {self.names[index]})" for rank, device in ranked]

    def first_rank(self, index: int) -> int:
        return sum(len(machine.devices) for machine in self.machines[:index])


class Ending(NamedTuple):
    """How an attempt ended on this machine. With neither of these, the workers finished."""

    fault: Fault | None = None
    signal: int = 0  # They saved and stopped, because a process on some machine was given this signal.
