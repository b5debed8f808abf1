"""Noticing that a run has stopped making progress, and naming the process or machine at fault.

What a restart may cure is returned as a `Fault`. An error that a restart would only repeat is raised instead.
"""

import time
from collections.abc import Callable, Sequence

from homespun.cluster.attempt import Attempt
from homespun.cluster.collectives import SLOW_TIMEOUTS
from homespun.cluster.status import FRESH_SECONDS, Fault, MachineStatus
from homespun.cluster.worker_ipc import EXIT_PEER_LOST, EXITS_AFTER_SIGNAL, WorkerProcess
from homespun.errors import HomespunError, InputError
from homespun.units import duration

# A worker that lost its peer does not know which peer. Within this time, the peer's supervisor has either reported
# the cause, or been silent for long enough to be named itself.
BLAME_SECONDS = FRESH_SECONDS + 2


def error_for_exit_status(exit_status: int, message: str) -> HomespunError:
    """An error from another process, as one that makes this process exit with the same status."""
    if exit_status == InputError.status:
        return InputError(message)
    return HomespunError(message)


class Watchdog:
    """Watches one attempt, given the workers of this machine."""

    def __init__(
        self,
        workers: Sequence[WorkerProcess],
        attempt: Attempt,
        timeout: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._workers = workers
        self._attempt = attempt
        self._everyone = tuple(range(len(attempt.machines)))
        self._machine_of = {label: index for index in self._everyone for label in attempt.labels(index)}
        self._timeout = timeout
        self._clock = clock
        self._last_check = clock()
        self._last_hopeful = clock()  # When no worker was waiting for something that has gone.
        self._excused: dict[str, float] = {}  # By worker, how much of its present wait another spent making progress.

    def check_workers(self, exit_statuses: Sequence[int | None]) -> Fault | None:
        """Look for a worker of this machine that has died or frozen."""
        now = self._clock()
        machine_slept = now - self._last_check > FRESH_SECONDS
        self._last_check = now

        for worker, exit_status in zip(self._workers, exit_statuses, strict=True):
            if exit_status is None:
                if machine_slept or worker.is_connecting:  # Then the worker's silence proves nothing.
                    worker.last_heard = max(worker.last_heard, now)
                if now - worker.last_heard > self._timeout:
                    reason = f"{worker.label} is frozen: no sign of life for {duration(self._timeout)}"
                    return Fault(reason, (self._attempt.index,))
            elif exit_status in (HomespunError.status, InputError.status) and worker.error:
                raise error_for_exit_status(exit_status, worker.error)
            elif exit_status not in (0, EXIT_PEER_LOST) and exit_status not in EXITS_AFTER_SIGNAL:
                death = f"{worker.label} died (status {exit_status})"
                cause = worker.crash_reason()
                return Fault(f"{death}: {cause}" if cause else death, (self._attempt.index,))
        return None

    def check_machines(self, machines: Sequence[MachineStatus | None], tunnel_fault: str | None = None) -> Fault | None:
        """Look for a machine that has restarted, reported a fault or gone silent, and then for a hang."""
        connection_broke = self._connection_broke(
            peer_is_gone=bool(tunnel_fault) or any(machine and machine.left for machine in machines)
        )
        silence_limit = FRESH_SECONDS if connection_broke else self._timeout

        wait_seconds: dict[str, float | None] = {}
        for machine, at_start, name in zip(machines, self._attempt.machines, self._attempt.names, strict=True):
            if machine is None or machine.ready_id != at_start.ready_id:
                return Fault(f"{name} started again")
            if machine.fault:
                return machine.fault
            # Without a broken connection, one that has left has just ended a little sooner than this one will.
            if machine.left and connection_broke:
                return Fault(f"{name} has stopped")
            if machine.age > silence_limit and not machine.left:
                return self._silence(machines[0], machine, name)
            wait_seconds |= machine.wait_seconds
        if connection_broke:
            return Fault((tunnel_fault or "The connection between the processes broke").rstrip("."), self._everyone)
        return self._check_waits(self._unexcused(wait_seconds))

    def _silence(self, hub: MachineStatus | None, silent: MachineStatus, name: str) -> Fault:
        """All statuses come through the machine at index 0, so when that is gone, they all grow old together."""
        if hub and hub.age > FRESH_SECONDS:
            silent, name = hub, self._attempt.names[0]
        return Fault(f"{name} has not answered for {duration(silent.age)}")

    def _connection_broke(self, peer_is_gone: bool) -> bool:
        """Whether it broke so long ago that the cause would be known by now."""
        now = self._clock()
        # A worker that is still waiting for the ring to connect does not notice. One that is saving needs no peer.
        if not (peer_is_gone and any(worker.wait_seconds for worker in self._workers)):
            self._last_hopeful = now
        broke_at = [worker.last_heard for worker in self._workers if worker.exit_status == EXIT_PEER_LOST]
        return now - min([self._last_hopeful, *broke_at]) > BLAME_SECONDS

    def _unexcused(self, reported: dict[str, float | None]) -> dict[str, float]:
        """Packing a model, or a step that streams one, may take any time. So a wait counts from the latest progress."""
        waits = {label: seconds or 0.0 for label, seconds in reported.items()}
        if None in reported.values():
            self._excused = waits
        # A shorter wait than before is another one.
        self._excused = {label: seconds for label, seconds in self._excused.items() if waits.get(label, 0) >= seconds}
        return {label: seconds - self._excused.get(label, 0.0) for label, seconds in waits.items()}

    def _check_waits(self, wait_seconds: dict[str, float]) -> Fault | None:
        if len(wait_seconds) == len(self._machine_of) and min(wait_seconds.values()) > self._timeout:
            return Fault(f"The processes have all waited on each other for {duration(self._timeout)}", self._everyone)

        # A process that is alive and not waiting may rightly be busy, so it is given longer.
        longest = max(wait_seconds.values())
        if longest > SLOW_TIMEOUTS * self._timeout:
            straggler = min(wait_seconds, key=lambda label: wait_seconds[label])
            suspects = (self._machine_of[straggler],) if straggler in self._machine_of else self._everyone
            return Fault(f"{straggler} has kept the others waiting for {duration(longest)}", suspects)
        return None
