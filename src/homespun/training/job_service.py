"""Offering a job on this machine's gateway, and asking another machine for its job."""

import logging
import threading
import time

from pydantic import BaseModel

from homespun.cluster.addresses import Address
from homespun.cluster.code import Code
from homespun.cluster.connection import Connection, NotServed, Refused, Unreachable
from homespun.cluster.gateway import Gateway, connect
from homespun.cluster.status import error_fields
from homespun.cluster.transfer import FILES_SERVICE, Offer, Source
from homespun.cluster.watchdog import error_for_exit_status
from homespun.errors import HomespunError, InputError
from homespun.training.job import Job
from homespun.training.job_sharing import MAX_SHARED_JOB_BYTES, HeldRun, SharedJob, share_job

log = logging.getLogger(__name__)

JOB_SERVICE = "job"
RETRY_SECONDS = 0.5
ANSWER_SECONDS = 1.0  # ample for a handshake and one answer
# How long a machine that does not answer is called again: long enough for it to reboot, or for a lid to be opened.
PATIENCE_SECONDS = 30 * 60.0


class _Preparation(BaseModel):
    """The answer to a machine that asks for the job. If that is ready, its description follows."""

    is_ready: bool = False
    error: str | None = None
    exit_status: int = 1  # goes with `error`


class JobService:
    """A context manager, so that machines that are waiting for the job learn of an error that ends its preparation."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._preparation = _Preparation()
        self._shared: SharedJob | None = None
        self._was_asked = threading.Event()
        gateway.serve(JOB_SERVICE, self._answer)

    def __enter__(self) -> "JobService":
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not self._shared and self._was_asked.is_set():
            self._preparation = _Preparation(**error_fields(error))
            time.sleep(RETRY_SECONDS + ANSWER_SECONDS)  # until each has asked again

    def offer(self, run: HeldRun, job: Job) -> SharedJob:
        """From now on, whoever has the code can fetch the job and its files."""
        offer = Offer()
        self._shared = share_job(run, job, offer)
        self._gateway.serve(FILES_SERVICE, offer.serve)
        self._preparation = _Preparation(is_ready=True)
        return self._shared

    def _answer(self, connection: Connection) -> None:
        self._was_asked.set()
        preparation = self._preparation  # read once, since another thread sets it
        connection.send_json(preparation)
        if preparation.is_ready:
            assert self._shared
            connection.send_json(self._shared)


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
        while True:
            with self._connect(JOB_SERVICE) as connection:
                preparation = connection.receive_json(_Preparation)
                if preparation.is_ready:
                    return connection.receive_json(SharedJob, MAX_SHARED_JOB_BYTES)
            if preparation.error:
                raise error_for_exit_status(preparation.exit_status, f"On {self.address}: {preparation.error}")
            self._pause_while_it_prepares()

    def _connect(self, service: str) -> Connection:
        """The machine has answered before, so a silence is waited out. A closed port means that its command ended."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return connect(self.address, self.code, service)
            except NotServed:
                deadline = time.monotonic() + PATIENCE_SECONDS
                self._pause_while_it_prepares()
            except Refused:
                raise HomespunError(
                    f"The command at {self.address} ended before this machine had joined. Its own output says why."
                ) from None
            except Unreachable as error:
                if time.monotonic() >= deadline:
                    raise
                self._pause(f"Waiting for the other machine to answer again. {error}")

    def _pause_while_it_prepares(self) -> None:
        self._pause(f"Connected to {self.address}, which is still preparing the run. Waiting for it.")

    def _pause(self, notice: str) -> None:
        if notice != self._last_notice:
            log.info("%s", notice)
        self._last_notice = notice
        time.sleep(RETRY_SECONDS)
