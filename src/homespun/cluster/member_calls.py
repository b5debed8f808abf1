"""The threads and connections that carry a `Membership`'s posts and replies through the machines' gateways."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from homespun.cluster.addresses import Address, interfaces
from homespun.cluster.connection import LinkError, Refused, Rejected
from homespun.cluster.gateway import Gateway
from homespun.cluster.leadership import ABSENT_SECONDS
from homespun.cluster.member_status import FIRST, MAX_MEMBERS, Member, Reply
from homespun.cluster.membership import Membership
from homespun.cluster.status import FRESH_SECONDS, MAX_STATUS_BYTES, POST_SECONDS
from homespun.cluster.status_line import StatusLine, serve_statuses

SERVICE = "members"
MAX_REPLY_BYTES = MAX_STATUS_BYTES * MAX_MEMBERS


class ClockWithSleep:
    """Like `time.monotonic`, which stands still while a Mac or Linux sleeps, but this counts that time too."""

    def __init__(self) -> None:
        self._slept = 0.0
        self._wall_offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        wall_offset = time.time() - now
        if wall_offset - self._wall_offset > 1:  # Setting the clock forward looks the same, and does no harm.
            self._slept += wall_offset - self._wall_offset
        self._wall_offset = wall_offset
        return now + self._slept


class MemberCalls:
    """It answers other machines, and has a thread for each address that it calls, since any call may hang."""

    def __init__(self, gateway: Gateway, membership: Membership) -> None:
        self._gateway = gateway
        self._membership = membership
        self._lock = threading.Lock()  # Guards the membership and the errors.
        self._errors: dict[Address, LinkError] = {}  # Of the calls that are failing.
        self._callers: dict[Address, threading.Thread] = {}
        self._closed = threading.Event()
        # On loopback or a virtual bridge, the state of the interfaces says nothing about reaching the others.
        self._is_on_network = gateway.address.ip in _own_ips()
        self.has_lost_address = False
        serve_statuses(gateway, SERVICE, Member, self._answer)
        self._ticker = threading.Thread(target=self._keep_ticking, daemon=True)
        self._ticker.start()

    @contextmanager
    def membership(self) -> Iterator[Membership]:
        """The membership, up to date and locked."""
        with self._lock:
            self._membership.tick()
            yield self._membership

    def error(self, address: Address | None) -> LinkError | None:
        """Why the latest call to `address` failed, if it did."""
        return self._errors.get(address) if address else None

    def close(self) -> None:
        """Tell the others that this machine has left, as far as that can be done in a few seconds."""
        with self.membership() as membership:
            was_leading = membership.me.leads
            membership.update(left=True)
        left_at = time.monotonic()
        while was_leading and time.monotonic() - left_at < ABSENT_SECONDS and not self._followers_know(left_at):
            time.sleep(POST_SECONDS / 5)
        self._closed.set()
        self._ticker.join()
        deadline = time.monotonic() + FRESH_SECONDS
        for address, caller in self._callers.items():
            if address not in self._errors:
                caller.join(deadline - time.monotonic())
        self._gateway.stop_serving(SERVICE)

    def _followers_know(self, left_at: float) -> bool:
        with self.membership() as membership:
            callers = [member for member in membership.callers() if not member.left and member.age <= FRESH_SECONDS]
            attempt_id = membership.me.attempt_id
        # One whose workers are still running may need this machine to relay the end of the ring's last exchange.
        if any(member.stage == "running" and member.attempt_id == attempt_id for member in callers):
            return False
        return all(member.age < time.monotonic() - left_at for member in callers)

    def _answer(self, member: Member) -> Reply:
        with self.membership() as membership:
            return membership.answer(member)

    def _keep_ticking(self) -> None:
        while True:
            ips = _own_ips() if self._is_on_network else {self._gateway.address.ip}
            self.has_lost_address = self._gateway.address.ip not in ips
            with self.membership() as membership:
                # A joiner does the calling, so any address will do for it.
                membership.tick(has_network=not self.has_lost_address if membership.me.number == FIRST else bool(ips))
                addresses = membership.addresses_to_call()
            self._callers = {address: caller for address, caller in self._callers.items() if caller.is_alive()}
            for address in addresses - set(self._callers):
                self._callers[address] = threading.Thread(target=self._keep_calling, args=(address,), daemon=True)
                self._callers[address].start()
            if self._closed.wait(2 * POST_SECONDS):
                return

    def _keep_calling(self, address: Address) -> None:
        with closing(StatusLine(self._gateway, address, SERVICE)) as line:
            while True:
                is_last_call = self._closed.is_set()
                with self.membership() as membership:
                    me = membership.me
                    if address not in membership.addresses_to_call():
                        return
                pause = self._call(line, me)
                if is_last_call:
                    return
                self._closed.wait(pause)

    def _call(self, line: StatusLine, me: Member) -> float:
        """Post once, and return the seconds until the next post."""
        try:
            reply = line.exchange(me, Reply, MAX_REPLY_BYTES)
        except LinkError as error:
            with self.membership() as membership:
                self._errors[line.address] = error
                if isinstance(error, Refused):
                    membership.forget(line.address)
            return ABSENT_SECONDS if isinstance(error, Rejected) else 4 * POST_SECONDS
        with self.membership() as membership:
            self._errors.pop(line.address, None)
            membership.hear(line.address, reply)
        return me.post_seconds


def _own_ips() -> set[str]:
    return {interface.ip for interface in interfaces()}
