"""Telling the user, once each, of machines that join, leave or stand in."""

import logging

from homespun.cluster.connection import LinkError, Rejected, WrongCode
from homespun.cluster.leadership import ABSENT_SECONDS
from homespun.cluster.member_status import FIRST, Member
from homespun.cluster.membership import Membership

log = logging.getLogger(__name__)


class MemberNews:
    def __init__(self) -> None:
        # Machines, by nonce.
        self._met: set[str] = set()
        self._lost: set[str] = set()
        self._leader: str | None = None
        self._warnings: set[str] = set()

    def report(self, membership: Membership, first_error: LinkError | None) -> None:
        """`first_error` is why the latest call to the first machine's address failed."""
        self._report_wrong_first(membership, first_error)
        if membership.me.finished:
            return
        self._report_leader(membership)
        for member in membership.others():
            if member.left:
                self._report_leaving(member, membership.me)
            elif member.age <= ABSENT_SECONDS:
                self._report_arrival(member, membership.me)
            elif member.has_trained and not membership.in_lineup(member):
                self._lost.add(member.nonce)

    def _report_wrong_first(self, membership: Membership, error: LinkError | None) -> None:
        me = membership.me
        if misfit := membership.misfit:
            self._warn_once(f"Turned away the first machine, which is back with another run: {me.differences(misfit)}.")
        elif isinstance(error, WrongCode) and me.has_trained:
            self._warn_once(
                "The first machine is back with a new code. To train together again, press Ctrl-C here and run the "
                "line that it printed. No step is lost."
            )
        elif isinstance(error, Rejected) and me.has_trained:
            self._warn_once(f"The first machine cannot be joined again. {error}")

    def _report_leader(self, membership: Membership) -> None:
        me, leader = membership.me, membership.leader
        if leader is None or leader.nonce == self._leader:
            return
        if leader.number != FIRST and me.leads:
            log.warning(
                "This machine stands in for the first until that is back. To add a machine meanwhile, run "
                f"`homespun join {me.gateway}` there, with the same code."
            )
        elif leader.number != FIRST:
            log.info("%s stands in for the first machine.", leader.name.capitalize())
        elif self._leader:
            log.info("The first machine is back.")
        self._leader = leader.nonce

    def _report_arrival(self, member: Member, me: Member) -> None:
        if member.number is None or me.number is None:
            return
        if member.nonce not in self._met and member.seniority > me.seniority:
            log.info("%s has joined, with %s.", member.name.capitalize(), ", ".join(member.devices))
        elif member.nonce in self._lost and member.number != FIRST:
            log.info("%s is back.", member.name.capitalize())
        self._met.add(member.nonce)
        self._lost.discard(member.nonce)

    def _report_leaving(self, member: Member, me: Member) -> None:
        # A leader also tells of one that came and went between two looks.
        if member.error and (member.nonce in self._met or me.leads):
            self._warn_once(f"{member.name.capitalize()} has left: {member.error}")
        elif member.nonce in self._met and member.number != FIRST and not member.finished:
            log.info("%s has left.", member.name.capitalize())
        self._met.discard(member.nonce)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)
