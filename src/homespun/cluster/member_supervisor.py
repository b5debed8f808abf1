"""The supervisor of a machine in a cluster whose members come and go: that of `--machines` and `homespun join`."""

import logging
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from homespun.cluster.addresses import Address
from homespun.cluster.attempt import Attempt, Ending
from homespun.cluster.connection import Rejected
from homespun.cluster.gateway import Gateway
from homespun.cluster.member_calls import ClockWithSleep, MemberCalls
from homespun.cluster.member_news import MemberNews, count_of
from homespun.cluster.membership import Lineup, Member, Membership
from homespun.cluster.status import error_fields
from homespun.cluster.supervisor import POLL_SECONDS, REJOIN_TIMEOUTS, WAITING_LOG_SECONDS, Supervisor
from homespun.cluster.topology import require_mlx
from homespun.cluster.watchdog import error_for_exit_status
from homespun.errors import HomespunError, InputError, Stopped
from homespun.hardware.devices import Device
from homespun.storage.files import fingerprint
from homespun.units import duration

log = logging.getLogger(__name__)

MAX_VALUE_CHARACTERS = 80  # Of a value that machines compare. All of them must fit in a status.


class MemberSupervisor(Supervisor):
    """The first machine gives the number of `machines` to wait for, and a joiner the address that it was given.

    From now on the others hear from this machine, so that they know of it while it prepares.
    """

    def __init__(
        self,
        gateway: Gateway,
        devices: Sequence[Device],
        timeout: float,
        restarts: int,
        machines: int = 1,
        first: Address | None = None,
    ) -> None:
        super().__init__(devices, timeout, restarts, gateway)
        me = Member.of_this_machine(devices, gateway=gateway.address)
        require_mlx(me, "this machine")
        self._entry = first
        self._folder = Path()
        self._news = MemberNews()
        self._calls = MemberCalls(gateway, Membership(me, first, machines, timeout, ClockWithSleep()))

    def prepared(self, must_match: Mapping[str, Any], folder: Path) -> None:
        """Say what this machine will train, and where. Only machines that agree in `must_match` train together."""
        self._folder = folder
        with self._calls.membership() as membership:
            membership.update(
                must_match={"the command": "train"} | {key: _brief(value) for key, value in must_match.items()},
                place=fingerprint(socket.gethostname(), str(folder.resolve())),
            )

    def _next_attempt(self) -> Attempt | None:
        with self._calls.membership() as membership:
            membership.get_ready()
        start = time.monotonic()
        next_log = 2.0
        while True:
            stop_signal = self._leaving_signal()
            waited = time.monotonic() - start
            is_overdue = waited > REJOIN_TIMEOUTS * self.timeout
            with self._calls.membership() as membership:
                self._news.report(membership)
                if membership.me.finished and (stop_signal or is_overdue or not membership.lacking_the_result()):
                    return None
                if stop_signal:
                    raise self._stopped(stop_signal)
                self._raise_if_turned_away(membership)
                if lineup := membership.begin_attempt():
                    return self._attempt(lineup, membership.me)

                is_cut_off = membership.was_away or membership.leader is None
                if is_cut_off and is_overdue:
                    raise HomespunError(
                        f"No other machine has answered for {duration(waited)}.{self._why_unreachable(membership)} "
                        "The same command resumes the run."
                    )
                if waited > next_log:
                    next_log += WAITING_LOG_SECONDS
                    log.info("%s", self._waiting_message(membership, is_cut_off))
            time.sleep(POLL_SECONDS)

    def _exchange_statuses(self, wait_seconds: dict[str, float | None]) -> list[Member | None]:
        with self._calls.membership() as membership:
            membership.update(wait_seconds=wait_seconds)
            self._news.report(membership)
            self._news.report_first_address(membership, self._calls.error(membership.first_address))
            return membership.lineup_statuses()

    def _stop_request(self) -> int:
        if stop_signal := self._leaving_signal():
            return stop_signal
        with self._calls.membership() as membership:
            return signal.SIGTERM.value if membership.should_regroup() else 0

    def _conclude(self, attempt: Attempt, ending: Ending) -> None:
        fault = ending.fault
        stop_signal = self._leaving_signal()
        with self._calls.membership() as membership:
            membership.update(fault=fault, finished=membership.me.finished or ending == Ending())
            was_away = membership.was_away
            if membership.me.finished and stop_signal:
                return
        if stop_signal:
            raise self._stopped(stop_signal)
        if fault is None:
            return

        # When it is not known whose fault it is, it is the others that give up, and the leader goes on alone.
        is_mine = fault.suspects == (attempt.index,) or (attempt.index in fault.suspects and attempt.index > 0)
        if was_away:
            log.warning("This machine was asleep or off the network, and has lost the others.")
        elif is_mine:
            self._use_a_restart(fault)
        else:
            log.warning("%s. Going on from the last checkpoint.", fault.reason[0].upper() + fault.reason[1:])

    def _leave(self, error: BaseException | None) -> None:
        with self._calls.membership() as membership:
            if isinstance(error, Exception):
                membership.update(**error_fields(error))
            elif error is not None:  # Ctrl-C outside of training, or a Python caller that has stopped iterating.
                membership.update(stop_signal=membership.me.stop_signal or signal.SIGINT.value)
        self._calls.close()

    def _leaving_signal(self) -> int:
        """A signal to this machine or to the first one, which stops them all, or 0."""
        own_signal = self.signal()
        with self._calls.membership() as membership:
            first = membership.first_left
            stop_signal = membership.me.stop_signal or own_signal or (first.stop_signal if first else 0)
            membership.update(stop_signal=stop_signal)
        return stop_signal

    def _stopped(self, stop_signal: int) -> Stopped:
        if not self.signal():
            log.info("The run was stopped on the first machine.")
        return Stopped(stop_signal)

    def _raise_if_turned_away(self, membership: Membership) -> None:
        me = membership.me
        if rival := membership.rival():
            differences = "; ".join(
                f"{key} is {rival.must_match.get(key)} on {rival.name} and {me.must_match.get(key)} here"
                for key in rival.must_match | me.must_match
                if rival.must_match.get(key) != me.must_match.get(key)
            )
            if me.leads:
                advice = "Repeat the command that began their run, or stop them, or use another code."
                raise InputError(f"Machines with this code have gone on with another run: {differences}. {advice}")
            raise InputError(f"This machine cannot join, since it would train another run: {differences}.")

        # Until some machine has trained, none can stand in for the first.
        if any(member.has_trained for member in (me, *membership.others())):
            return
        first = membership.first_left
        if first and first.error:
            raise error_for_exit_status(first.exit_status, f"On {first.name}: {first.error}")
        error = self._calls.error(self._entry)
        if isinstance(error, Rejected):
            raise error

    def _attempt(self, lineup: Lineup, me: Member) -> Attempt:
        members = lineup.members
        processes = count_of(sum(len(member.devices) for member in members), "process", "processes")
        if not me.finished:
            log.info("Cluster: %s on %s.", processes, count_of(len(members), "machine", "machines"))
        index = [member.nonce for member in members].index(me.nonce)
        return Attempt(lineup.id, members, [member.name for member in members], index)

    def _waiting_message(self, membership: Membership, is_cut_off: bool) -> str:
        me = membership.me
        if me.finished:
            names = ", ".join(membership.lacking_the_result())
            return (
                f"The run is finished, and the result is in {self._folder.resolve()}. Waiting up to "
                f"{duration(REJOIN_TIMEOUTS * self.timeout)} to hand it to {names}. Ctrl-C ends the wait."
            )
        if is_cut_off:
            return f"Waiting for the other machines to answer.{self._why_unreachable(membership)}"
        if me.leads and not me.has_trained:
            ready = 1 + len(membership.ready_followers())
            return f"Waiting for machines to join: {ready} of {membership.machines} are ready."
        return "Waiting for the other machines to be ready."

    def _why_unreachable(self, membership: Membership) -> str:
        """A sentence that follows another, or nothing."""
        error = self._calls.error(membership.first_address or self._entry)
        return f" {error}" if error else ""


def _brief(value: Any) -> str:
    text = str(list(value) if isinstance(value, tuple) else value).encode(errors="replace").decode()
    if len(text) <= MAX_VALUE_CHARACTERS:
        return text
    return f"{text[: MAX_VALUE_CHARACTERS - 20]}... ({fingerprint(value)[:12]})"
