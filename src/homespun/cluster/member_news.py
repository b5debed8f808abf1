"""Telling the user, once each, of machines that join, leave or stand in."""

import logging

from homespun.cluster.connection import LinkError, Rejected
from homespun.cluster.membership import ABSENT_SECONDS, FIRST, Member, Membership

log = logging.getLogger(__name__)


def count_of(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


class MemberNews:
    def __init__(self) -> None:
        self._here: set[str] = set()  # The nonces of the machines whose arrival has been told, and not their leaving.
        self._seen: set[str] = set()
        self._gone: set[str] = set()
        self._leader: str | None = None
        self._about_first_address = ""

    def report(self, membership: Membership) -> None:
        me = membership.me
        if me.finished:
            return
        self._report_leader(membership)
        in_lineup = {member.nonce for member in membership.lineup.members} if membership.lineup else set()
        for member in membership.others():
            if member.left:
                self._report_leaving(member)
            elif member.age <= ABSENT_SECONDS:
                self._report_arrival(member, me)
            elif member.nonce not in in_lineup and member.has_trained:
                self._here.discard(member.nonce)

    def report_first_address(self, membership: Membership, error: LinkError | None) -> None:
        """Say why a command that was started again on the first machine is not joined."""
        news = ""
        if isinstance(error, Rejected):
            news = f"Something answers at the first machine's address again, but it cannot be joined. {error}"
        if news and news != self._about_first_address:
            log.warning("%s", news)
            self._about_first_address = news

    def _report_leader(self, membership: Membership) -> None:
        me, leader = membership.me, membership.leader
        if leader is None or leader.nonce == self._leader:
            return
        if leader.number != FIRST and me.leads:
            log.warning(
                f"This machine stands in for the first until that is back. To add a machine meanwhile, run "
                f"`homespun join {me.gateway}` there, with the same code."
            )
        elif leader.number != FIRST:
            log.info("%s stands in for the first machine.", leader.name.capitalize())
        elif self._leader:
            log.info("The first machine is back.")
        self._leader = leader.nonce

    def _report_arrival(self, member: Member, me: Member) -> None:
        if member.nonce in self._here or member.number is None or me.number is None:
            return
        if member.nonce in self._seen and member.nonce != me.leader:
            log.info("%s is back.", member.name.capitalize())
        elif member.nonce not in self._seen and member.seniority > me.seniority:
            log.info("%s has joined, with %s.", member.name.capitalize(), ", ".join(member.devices))
        self._here.add(member.nonce)
        self._seen.add(member.nonce)

    def _report_leaving(self, member: Member) -> None:
        if member.nonce in self._gone:
            return
        self._gone.add(member.nonce)
        if member.error:
            log.warning("%s has left: %s", member.name.capitalize(), member.error)
        elif member.number != FIRST and not member.finished:
            log.info("%s has left.", member.name.capitalize())
