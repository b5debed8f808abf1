"""Offering a job on this machine's gateway, and asking another machine for its job."""

import logging
import time

from homespun.cluster.addresses import Address
from homespun.cluster.code import Code
from homespun.cluster.connection import Connection, NotServed, Refused, Unreachable
from homespun.cluster.gateway import Gateway, connect
from homespun.cluster.transfer import FILES_SERVICE, Offer, Source
from homespun.errors import HomespunError, InputError
from homespun.training.job import Job
from homespun.training.job_sharing import MAX_SHARED_JOB_BYTES, HeldRun, SharedJob, share_job

log = logging.getLogger(__name__)

JOB_SERVICE = "job"
RETRY_SECONDS = 0.5
# How long a machine that does not answer is called again: long enough for it to reboot, or for a lid to be opened.
PATIENCE_SECONDS = 30 * 60.0


def offer_job(gateway: Gateway, run: HeldRun, job: Job) -> SharedJob:
    """From now on, whoever has the code can fetch the job and its files."""
    offer = Offer()
    shared = share_job(run, job, offer)
    gateway.serve(FILES_SERVICE, offer.serve)
    gateway.serve(JOB_SERVICE, lambda connection: connection.send_json(shared))
    return shared


class OfferedJob:
    """The job at the address that `join` was given."""

    def __init__(self, address: Address, code: Code) -> None:
        self.address = address
        self.code = code
        self.files = Source(lambda: self._connect(FILES_SERVICE))
        self._last_notice = ""

    def reach(self, wait: bool) -> None:
        """Raise unless the machine answers and has the code. With `wait`, its command may be started later."""
        deadline = time.monotonic() + (PATIENCE_SECONDS if wait else 0)
        while True:
            try:
                connect(self.address, self.code, FILES_SERVICE).close()
                return
            except NotServed:
                return
            except Unreachable as error:
                if time.monotonic() >= deadline:
                    raise InputError(str(error)) from None
                self._pause(f"Waiting for the first machine. {error}")

    def description(self) -> SharedJob:
        """It waits for as long as the other machine prepares."""
        with self._connect(JOB_SERVICE) as connection:
            return connection.receive_json(SharedJob, MAX_SHARED_JOB_BYTES)

    def _connect(self, service: str) -> Connection:
        """The machine has answered before, so a silence is waited out. A closed port means that its command ended."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return connect(self.address, self.code, service)
            except NotServed:
                deadline = time.monotonic() + PATIENCE_SECONDS
                self._pause(f"Connected to {self.address}, which is still preparing the run. Waiting for it.")
            except Refused:
                raise HomespunError(
                    f"The command at {self.address} ended before this machine had joined. Its own output says why."
                ) from None
            except Unreachable as error:
                if time.monotonic() >= deadline:
                    raise
                self._pause(f"Waiting for the other machine to answer again. {error}")

    def _pause(self, notice: str) -> None:
        if notice != self._last_notice:
            log.info("%s", notice)
        self._last_notice = notice
        time.sleep(RETRY_SECONDS)
