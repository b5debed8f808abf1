"""The supervisor of a machine in a cluster whose members come and go: that of `--machines` and `homespun join`."""

import json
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
from homespun.cluster.member_news import MemberNews
from homespun.cluster.member_status import FIRST, Lineup, Member
from homespun.cluster.membership import Membership
from homespun.cluster.status import FRESH_SECONDS, error_fields
from homespun.cluster.supervisor import POLL_SECONDS, REJOIN_TIMEOUTS, Supervisor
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
        self._entry = first
        self._folder = Path()
        self._news = MemberNews()
        self._calls = MemberCalls(gateway, Membership(me, first, machines, timeout, ClockWithSleep()))

    def prepared(self, must_match: Mapping[str, Any], folder: Path) -> None:
        """Say what this machine will train, and where. Only machines with the same `must_match` train together."""
        assert must_match  # An empty one stands for a machine that is still preparing.
        self._folder = folder
        with self._calls.membership() as membership:
            membership.update(
                must_match={key: _brief(value) for key, value in must_match.items()},
                place=fingerprint(socket.gethostname(), str(folder.resolve())),
            )

    def _next_attempt(self) -> Attempt | None:
        with self._calls.membership() as membership:
            membership.get_ready()
        limit = REJOIN_TIMEOUTS * self.timeout
        start = last_in_touch = time.monotonic()
        said: set[str] = set()
        while True:
            stop_signal = self._leaving_signal()
            now = time.monotonic()
            with self._calls.membership() as membership:
                self._report_news(membership)
                has_waited_enough = stop_signal or now - start > limit
                if membership.me.finished and (has_waited_enough or not membership.lacking_the_result()):
                    return None
                if stop_signal:
                    raise self._stopped(stop_signal)
                self._raise_if_turned_away(membership)
                if lineup := membership.begin_attempt():
                    return self._attempt(lineup, membership.me)

                if not membership.is_cut_off:
                    last_in_touch = now
                elif now - last_in_touch > limit:
                    raise HomespunError(
                        f"The other machines did not answer within {duration(limit)}."
                        f"{self._why_unreachable(membership)} The same command resumes the run."
                    )
                message = self._waiting_message(membership)
            if now - start > FRESH_SECONDS and message not in said:
                said.add(message)
                log.info("%s", message)
            time.sleep(POLL_SECONDS)

    def _exchange_statuses(self, wait_seconds: dict[str, float | None]) -> list[Member | None]:
        with self._calls.membership() as membership:
            membership.update(wait_seconds=wait_seconds)
            self._report_news(membership)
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
            membership.update(fault=fault)
            if ending == Ending():
                membership.finish()
            has_finished = membership.me.finished
            was_just_away = membership.seconds_since_away < self.timeout
        if stop_signal and not has_finished:
            raise self._stopped(stop_signal)
        if fault is None or stop_signal:
            return

        if fault.suspects == (attempt.index,):
            self._use_a_restart(fault)
        elif was_just_away:  # Then it only looks as if the others had gone.
            log.warning("This machine was asleep or off the network. It joins the others again when it can.")
        elif attempt.index in fault.suspects and attempt.index > 0:
            # It is not known whose fault it is. If it keeps happening, the others give up and the leader goes on alone.
            self._use_a_restart(fault)
        else:
            log.warning("%s%s. Going on from the last checkpoint.", fault.reason[:1].upper(), fault.reason[1:])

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
            differences = me.differences(rival)
            if me.leads:
                advice = "Repeat the command that began their run, or stop them, or use another code."
                raise InputError(f"Machines with this code have gone on with another run: {differences}. {advice}")
            raise InputError(f"This machine cannot join, since it would train another run: {differences}.")

        # Until a joiner has trained, there is none that could stand in for the first machine.
        if any(member.has_trained and member.number != FIRST for member in (me, *membership.others())):
            return
        first = membership.first_left
        if first and first.error:
            raise error_for_exit_status(first.exit_status, f"On {first.name}: {first.error}")
        error = self._calls.error(self._entry)
        if isinstance(error, Rejected):
            raise error

    def _attempt(self, lineup: Lineup, me: Member) -> Attempt:
        members = lineup.members
        processes = sum(len(member.devices) for member in members)
        if not me.finished:
            log.info(
                f"Cluster: {processes} {'process' if processes == 1 else 'processes'} "
                f"on {len(members)} {'machine' if len(members) == 1 else 'machines'}."
            )
        index = [member.nonce for member in members].index(me.nonce)
        return Attempt(lineup.id, members, [member.name for member in members], index)

    def _report_news(self, membership: Membership) -> None:
        self._news.report(membership, self._calls.error(membership.first_address))

    def _waiting_message(self, membership: Membership) -> str:
        me = membership.me
        if me.finished:
            names = ", ".join(membership.lacking_the_result())
            return (
                f"The run is finished, and the result is in {self._folder.resolve()}. Waiting up to "
                f"{duration(REJOIN_TIMEOUTS * self.timeout)} to hand it to {names}. Ctrl-C ends the wait."
            )
        if membership.is_cut_off:
            return f"Waiting for the other machines to answer.{self._why_unreachable(membership)}"
        if me.leads and not me.has_trained:
            ready = 1 + len(membership.ready_followers())
            return f"Waiting for machines to join: {ready} of {membership.machines} are ready."
        return "Waiting for the other machines to be ready."

    def _why_unreachable(self, membership: Membership) -> str:
        """A sentence that follows another, or nothing."""
        if membership.me.number == FIRST and self._calls.has_lost_address:
            return f" They call {membership.me.gateway.ip}, which is not this machine's address at present."
        error = self._calls.error(membership.first_address or self._entry)
        return f" {error}" if error else ""


def _brief(value: Any) -> str:
    """A value as short text, which is the same for a tuple and for the list that it has travelled as."""
    text = json.dumps(value, sort_keys=True, default=str)
    if len(text) <= MAX_VALUE_CHARACTERS:
        return text
    return f"{text[: MAX_VALUE_CHARACTERS - 20]}... ({fingerprint(text)[:12]})"
