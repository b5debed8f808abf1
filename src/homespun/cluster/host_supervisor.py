"""The supervisor of a machine in a fixed list: `hosts`, a launcher's processes, or this machine alone.

All the hosts take part in every attempt, so one that is lost is waited for. A scheduler that gave a run its machines,
or a model that is sharded over them, leaves no other choice.
"""

import logging
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from homespun.cluster.addresses import Address, local_ip_towards, transport_addresses
from homespun.cluster.attempt import Attempt, Ending
from homespun.cluster.code import CODE_VARIABLE, Code
from homespun.cluster.gateway import Gateway
from homespun.cluster.rendezvous import HostStatus, Rendezvous
from homespun.cluster.status import FRESH_SECONDS, POST_SECONDS, STAGES, Stage, error_fields
from homespun.cluster.supervisor import POLL_SECONDS, REJOIN_TIMEOUTS, Supervisor
from homespun.cluster.topology import Topology, require_mlx_here
from homespun.cluster.watchdog import error_for_exit_status
from homespun.errors import HomespunError, InputError, Stopped
from homespun.hardware.devices import Device
from homespun.storage.files import fingerprint
from homespun.units import duration
from homespun.version import __version__

log = logging.getLogger(__name__)

WAITING_LOG_SECONDS = 30  # Between the lines that say which hosts are still missing.


class HostSupervisor(Supervisor):
    """With a `code`, all that passes between the hosts is authenticated and encrypted."""

    def __init__(
        self, topology: Topology, devices: Sequence[Device], timeout: float, restarts: int, code: Code | None = None
    ) -> None:
        status = HostStatus.of_this_machine(devices, index=topology.index)
        gateway = None
        if code and len(topology.hosts) > 1:
            require_mlx_here()
            gateway = Gateway(_gateway_address(topology), code)
            status = status.replace(gateway=gateway.address)
        elif topology.listed and len(topology.hosts) > 1:
            log.warning(
                "Traffic between the hosts is neither authenticated nor encrypted. To protect it, set "
                f"{CODE_VARIABLE} to the same secret on each. `openssl rand -hex 20` makes one."
            )
        super().__init__(devices, timeout, restarts, gateway)
        self.topology = topology
        self.nonce = status.nonce
        self._rendezvous = Rendezvous(topology.hosts, status, gateway)
        self._has_finished = False
        self._error_is_from_peer = False
        self._turned_away: set[str] = set()  # Their nonces.

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(error_type, error, traceback)
        finally:
            if self._gateway:
                self._gateway.close()

    def agree(
        self, stage: Stage, same: Mapping[str, Any], limit: float | None = None, needs_sharding: bool = False
    ) -> list[HostStatus]:
        """Wait, for at most `limit` seconds, until every host has reached `stage`. Refuse if they differ in `same`."""
        values = {
            "the Homespun version": __version__,
            "hosts": [str(address) for address in self.topology.hosts],
            **same,
        }
        # What was said at an earlier stage stays in the status, since a slower host may not have read it yet.
        status = self._rendezvous.status
        self._rendezvous.update(
            stage=stage,
            must_match=status.must_match | {stage: values},
            needs_sharding=status.needs_sharding or needs_sharding,
        )
        hosts = self._wait_for_hosts(stage, limit)
        _raise_if_different(hosts, stage)
        veterans = [host for host in hosts if host.has_trained]
        if needs_sharding and veterans and not any(host.needs_sharding for host in veterans):
            raise InputError(
                "The run fits this machine only if it is sharded, and the others have begun without. "
                "Give it the memory that it had, or stop them and start all again."
            )
        # So a host that comes back learns that the model is sharded, even if it was the only one to need that.
        self._rendezvous.update(needs_sharding=any(host.needs_sharding for host in hosts))
        return hosts

    def _next_attempt(self) -> Attempt | None:
        if self._has_finished:
            return None
        self._rendezvous.update(stage="ready", ready_id=secrets.token_hex(8), fault=None, wait_seconds={})
        hosts = self._wait_for_hosts("ready", REJOIN_TIMEOUTS * self.timeout if self._restarts_used else None)
        self._rendezvous.update(stage="running", attempt_id=attempt_id(hosts))
        names = [self._rendezvous.host_name(host.index) for host in hosts]
        return Attempt(attempt_id(hosts), hosts, names, self.topology.index, self._worker_addresses(hosts))

    def _exchange_statuses(self, wait_seconds: dict[str, float | None]) -> list[HostStatus | None]:
        self._rendezvous.update(wait_seconds=wait_seconds)
        hosts = self._rendezvous.statuses()
        self._raise_peer_error(self._without_misfits(hosts))
        return hosts

    def _stop_request(self) -> int:
        return self.signal()

    def _conclude(self, attempt: Attempt, ending: Ending) -> None:
        if ending == Ending():
            self._has_finished = True
            return
        if ending.fault is None or self.signal():
            # If the signal came to another host, it is known here only from the workers' exit status.
            raise Stopped(self.signal() or ending.signal)
        self._rendezvous.update(fault=ending.fault)
        self._use_a_restart(ending.fault)
        if len(attempt.machines) > 1:
            time.sleep(6 * POST_SECONDS)  # The others must read the fault before the next attempt clears it.

    def _leave(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not self._error_is_from_peer:
            self._rendezvous.update(**error_fields(error))
        self._rendezvous.close()

    def _wait_for_hosts(self, stage: Stage, limit: float | None) -> list[HostStatus]:
        start = time.monotonic()
        next_log = 1.0
        while True:
            if self.signal():
                raise Stopped(self.signal())
            hosts = self._without_misfits(self._rendezvous.statuses())
            late = late_hosts(hosts, stage)
            if not late:
                return [host for host in hosts if host is not None]
            self._raise_peer_error(hosts)

            waited = time.monotonic() - start
            names = ", ".join(self._rendezvous.host_name(index) for index in late)
            reason = self._rendezvous.why_unreachable()
            if limit and waited > limit:
                raise HomespunError(
                    f"{names} did not answer within {duration(limit)}.{reason} "
                    "Run the same command again once it is up."
                )
            if waited > next_log:
                log.info("Waiting for %s.%s", names, reason)
                next_log += WAITING_LOG_SECONDS
            time.sleep(POLL_SECONDS)

    def _without_misfits(self, hosts: list[HostStatus | None]) -> list[HostStatus | None]:
        """Once a run is under way, a host that comes back with an error or a difference counts as still missing."""
        veterans = [host for host in hosts if host and host.has_trained and not host.left]
        if not veterans:
            return hosts
        kept: list[HostStatus | None] = []
        for host in hosts:
            if host is None or host.has_trained:
                kept.append(host)
                continue
            differs = any(_differences(veterans[0], host, stage) for stage in host.must_match)
            if host.nonce == self.nonce and differs:  # There is no need to wait for other hosts that are missing.
                for stage in host.must_match:
                    _raise_if_different(sorted([veterans[0], host], key=lambda status: status.index), stage)
            if host.error and host.nonce not in self._turned_away:
                self._turned_away.add(host.nonce)
                log.warning("Turned away %s: %s", self._rendezvous.host_name(host.index), host.error)
            kept.append(None if differs or host.error else host)
        return kept

    def _raise_peer_error(self, hosts: Sequence[HostStatus | None]) -> None:
        for host in hosts:
            # An old error is from an earlier start of that host's command, which the user may be about to repeat.
            if host is not None and host.error and host.age < 2 * FRESH_SECONDS:
                self._error_is_from_peer = True
                name = self._rendezvous.host_name(host.index)
                raise error_for_exit_status(host.exit_status, f"On {name}: {host.error}")

    def _worker_addresses(self, hosts: list[HostStatus]) -> list[Address] | None:
        host_addresses = self.topology.hosts
        if self._gateway or not host_addresses:
            return None
        if self.topology.only_first_address_known:
            first = host_addresses[0]
            host_addresses = [first] + [Address(host.seen_at or first.ip, first.port) for host in hosts[1:]]
        return transport_addresses(host_addresses, [len(host.devices) for host in hosts])


def _gateway_address(topology: Topology) -> Address:
    if topology.index == 0 or not topology.only_first_address_known:
        return topology.hosts[topology.index]
    # Any free port. The default one may be that of host 0, which may be on this machine and not be listening yet.
    with socket.create_server((local_ip_towards(topology.hosts[0]), 0)) as listener:
        return Address(*listener.getsockname())


def attempt_id(hosts: Sequence[HostStatus | None]) -> str:
    """The same on two hosts only if they saw all the hosts get ready for the same attempt."""
    return fingerprint([host.ready_id if host else None for host in hosts])


def late_hosts(hosts: Sequence[HostStatus | None], stage: Stage) -> list[int]:
    """The indices of the hosts that have not reached `stage`."""
    next_attempt = attempt_id(hosts)
    return [index for index, host in enumerate(hosts) if not _has_reached(host, stage, next_attempt)]


def _has_reached(host: HostStatus | None, stage: Stage, next_attempt: str) -> bool:
    if host is None or host.stage is None:
        return False
    if stage != "ready":
        # What a host said at start-up stands, even if it has just left because of a difference that it saw first.
        return STAGES.index(host.stage) >= STAGES.index(stage) and host.age < 2 * FRESH_SECONDS
    if host.left or host.age >= FRESH_SECONDS:
        return False
    # A host that saw everyone ready a moment before this one did is already running.
    already_running = host.stage == "running" and host.attempt_id == next_attempt and not host.fault
    return host.stage == "ready" or already_running


def _raise_if_different(hosts: Sequence[HostStatus], stage: Stage) -> None:
    differences = [difference for host in hosts[1:] for difference in _differences(hosts[0], host, stage)]
    if differences:
        raise InputError(
            f"The machines differ: {'; '.join(differences)}. Run the same command, on the same data, on each."
        )


def _differences(one: HostStatus, other: HostStatus, stage: Stage) -> list[str]:
    values, other_values = one.must_match.get(stage, {}), other.must_match.get(stage, {})
    return [
        f"{key} is {values.get(key)} on host {one.index} and {other_values.get(key)} on host {other.index}"
        for key in values | other_values
        # Fingerprints are compared, because this host's own tuples come back from the others as lists.
        if fingerprint(values.get(key)) != fingerprint(other_values.get(key))
    ]
