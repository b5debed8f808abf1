"""One machine's supervisor: it starts a worker for each device, watches them, and starts them again after a fault.

Which machines take part in each attempt is up to the two subclasses, in host_supervisor.py and member_supervisor.py.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

from homespun.cluster.addresses import Address, loopback_addresses
from homespun.cluster.attempt import Attempt, Ending
from homespun.cluster.gateway import Gateway
from homespun.cluster.status import Fault, MachineStatus
from homespun.cluster.topology import Transport, choose_transport
from homespun.cluster.tunnel import Machine, Tunnel
from homespun.cluster.watchdog import Watchdog
from homespun.cluster.worker_ipc import EXITS_AFTER_SIGNAL, Assignment, Inbox, Message, WorkerProcess
from homespun.errors import HomespunError
from homespun.hardware.devices import Device

log = logging.getLogger(__name__)

REJOIN_TIMEOUTS = 30  # How many time-outs a lost machine is waited for: long enough for it to reboot.
POLL_SECONDS = 0.1


class Supervisor(ABC):
    """Use it as a context manager, so that the other machines learn why this one left."""

    def __init__(self, devices: Sequence[Device], timeout: float, restarts: int, gateway: Gateway | None) -> None:
        self.devices = devices
        self.timeout = timeout
        self.restarts = restarts
        self.signal: Callable[[], int] = lambda: 0  # Gives the number of a signal that has come, or 0.
        self._gateway = gateway
        self._tunnel: Tunnel | None = None
        self._restarts_used = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._leave(error)
        finally:
            self._close_tunnel()

    def transport(self, machines: Sequence[MachineStatus]) -> Transport:
        return choose_transport(machines, tunnelled=self._gateway is not None and len(machines) > 1)

    def results(self, module: str, payload: Message) -> Iterator[Any]:
        """Run `module` on each device, again after each fault, and yield what this machine's first worker yields."""
        while attempt := self._next_attempt():
            ending = yield from self._run(attempt, module, payload)
            if ending.fault:  # Otherwise it stays open for now, as it may be relaying between slower machines.
                self._close_tunnel()
            self._conclude(attempt, ending)

    @abstractmethod
    def _next_attempt(self) -> Attempt | None:
        """Wait until the workers can start. None means that the work is done."""

    @abstractmethod
    def _exchange_statuses(self, wait_seconds: dict[str, float | None]) -> Sequence[MachineStatus | None]:
        """Report on this machine's workers, and return the latest status of each machine of the attempt."""

    @abstractmethod
    def _stop_request(self) -> int:
        """The signal with which the workers should now save and stop, or 0."""

    @abstractmethod
    def _conclude(self, attempt: Attempt, ending: Ending) -> None:
        """Tell the others how the attempt ended, and raise if this machine is not to go on."""

    @abstractmethod
    def _leave(self, error: BaseException | None) -> None:
        """Tell the others that this machine is leaving, and why."""

    def _use_a_restart(self, fault: Fault) -> None:
        if self._restarts_used == self.restarts:
            raise HomespunError(
                f"{fault.reason}. Giving up after {self.restarts} restarts. The same command resumes the run."
            )
        self._restarts_used += 1
        log.warning(f"{fault.reason}. Restarting from the last checkpoint ({self._restarts_used} of {self.restarts}).")

    def _run(self, attempt: Attempt, module: str, payload: Message) -> Generator[Any, None, Ending]:
        inbox = Inbox()
        workers: list[WorkerProcess] = []
        try:
            for assignment in self._assignments(attempt):
                workers.append(WorkerProcess(module, assignment, payload, inbox))
            return (yield from self._watch(workers, inbox, Watchdog(workers, attempt, self.timeout)))
        finally:
            for worker in workers:
                worker.end()

    def _watch(self, workers: list[WorkerProcess], inbox: Inbox, watchdog: Watchdog) -> Generator[Any, None, Ending]:
        asked_to_stop = False
        while True:
            # The exit statuses are read before the inbox, so that no worker's last message is missed.
            exit_statuses = [worker.exit_status for worker in workers]
            for _ in range(inbox.qsize()):
                worker, message = inbox.get()
                if "log" in message:
                    log.log(message["level"], "%s", message["log"])
                elif worker is workers[0]:
                    yield message["result"]

            if all(exit_status == 0 for exit_status in exit_statuses):
                return Ending()
            if all(exit_status in EXITS_AFTER_SIGNAL for exit_status in exit_statuses):
                assert exit_statuses[0] is not None
                return Ending(signal=exit_statuses[0] - 128)
            stop_signal = self._stop_request()
            if stop_signal and not asked_to_stop:
                asked_to_stop = True
                for worker in workers:
                    worker.request_stop(stop_signal)

            fault = watchdog.check_workers(exit_statuses)
            if not fault:
                statuses = self._exchange_statuses({worker.label: worker.wait_seconds for worker in workers})
                fault = watchdog.check_machines(statuses, self._tunnel.fault if self._tunnel else None)
            if fault:
                return Ending(fault)
            time.sleep(POLL_SECONDS)

    def _assignments(self, attempt: Attempt) -> list[Assignment]:
        labels = [label for index in range(len(attempt.machines)) for label in attempt.labels(index)]
        transport = self.transport(attempt.machines)
        addresses = attempt.addresses or self._local_addresses(attempt)
        return [
            Assignment(
                rank=attempt.first_rank(attempt.index) + local_rank,
                local_rank=local_rank,
                transport=transport,
                addresses=addresses,
                labels=labels,
                device=device,
            )
            for local_rank, device in enumerate(self.devices)
        ]

    def _local_addresses(self, attempt: Attempt) -> list[Address]:
        """Addresses on loopback, of which those of other machines' workers lead into a tunnel."""
        self._close_tunnel()
        if len(attempt.machines) == 1:
            return loopback_addresses(len(self.devices))
        machines = []
        for machine in attempt.machines:
            assert machine.gateway
            machines.append(Machine(machine.gateway, len(machine.devices)))
        assert self._gateway
        self._tunnel = Tunnel(self._gateway, attempt.id, machines, attempt.index)
        return self._tunnel.addresses

    def _close_tunnel(self) -> None:
        if self._tunnel:
            self._tunnel.close()
        self._tunnel = None
