"""How listed hosts find each other: each keeps posting its status to host 0, and gets everyone's in return.

The same exchange is the heartbeat. It is not torch.distributed's store, as it must work without PyTorch.

The statuses steer the run. They decide the transport, the ranks, the workers' addresses, whether the model is sharded
and which host writes to a shared disk, and one that reports an error or a fault stops or restarts every host. With a
code they go through host 0's gateway. Without one they go over plain HTTP, and nothing proves who sent them: whoever
can reach host 0's port can read all the statuses and disturb the run.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from homespun.cluster.addresses import Address
from homespun.cluster.connection import LinkError, Rejected
from homespun.cluster.gateway import Gateway
from homespun.cluster.plain_http import HttpLine, HttpServer
from homespun.cluster.status import FRESH_SECONDS, MAX_STATUS_BYTES, POST_SECONDS, MachineStatus, Stage
from homespun.cluster.status_line import StatusLine, serve_statuses

MAX_HOSTS = 4096
SERVICE = "hosts"


class HostStatus(MachineStatus):
    index: int = Field(ge=0, lt=MAX_HOSTS)
    # For each stage so far, the values that all hosts must share.
    must_match: dict[Stage, dict[str, Any]] = Field(default_factory=dict)
    needs_sharding: bool = False
    seen_at: str | None = None  # The IP address that a post over HTTP came from. Host 0 fills it in.


class _Statuses(BaseModel):
    hosts: list[HostStatus] | None  # None if another host that is still alive has the poster's index.


class _Received(NamedTuple):
    status: HostStatus
    time: float

    def aged(self, now: float) -> HostStatus:
        return self.status.older(now - self.time)


class Rendezvous:
    """One host's end of the exchange. With fewer than two hosts there is nobody to meet, and no socket is opened."""

    def __init__(
        self,
        hosts: list[Address],
        status: HostStatus,
        gateway: Gateway | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.hosts = hosts
        self.host_count = max(len(hosts), 1)
        self.status = status
        self._clock = clock
        self._posted: dict[int, _Received] = {}  # On host 0, the latest post of each host, by index.
        self._heard: dict[int, _Received] = {}  # Host 0's last reply, by index.
        self._error: LinkError | None = None  # Of the latest post.
        self._rejections = 0  # Posts in a row that ended in `Rejected`.
        self._closed = threading.Event()
        self._server: HttpServer | None = None
        self._line: StatusLine | HttpLine | None = None  # Host 0 needs none to reach itself.
        self._poster = threading.Thread(target=self._keep_posting, daemon=True)
        if self.host_count == 1:
            return
        if status.index > 0:
            self._line = StatusLine(gateway, hosts[0], SERVICE) if gateway else HttpLine(hosts[0])
        elif gateway:
            serve_statuses(gateway, SERVICE, HostStatus, lambda posted: _Statuses(hosts=self._record(posted)))
        else:
            self._server = HttpServer(hosts[0], self._record_json)
        self._poster.start()

    def update(self, **changes: Any) -> None:
        """Change fields of this host's status. The others see them after its next post."""
        self.status = self.status.revised(**changes)

    def statuses(self) -> list[HostStatus | None]:
        """Every host's latest status, by index, with None for a host that has not been heard from."""
        self._raise_if_rejected()
        heard = self._heard
        now = self._clock()
        statuses = [heard[index].aged(now) if index in heard else None for index in range(self.host_count)]
        # Host 0's copy of this host's status may be out of date, but only it knows the address that others see.
        echo = statuses[self.status.index]
        statuses[self.status.index] = self.status.replace(seen_at=echo.seen_at if echo else None)
        return statuses

    def host_name(self, index: int) -> str:
        if self.host_count == 1:
            return "this machine"
        return f"host {index} ({self.hosts[index]})"

    def why_unreachable(self) -> str:
        """Why the posts do not get through, as a sentence that follows another. Empty if nothing is known."""
        reason = self._error or (self._server.complaint if self._server else None)
        return f" {reason}" if reason else ""

    def close(self) -> None:
        self.update(left=True)
        self._closed.set()
        if self.host_count == 1:
            return
        self._poster.join(FRESH_SECONDS)
        # Host 0 keeps serving for a moment, so that the others can read why it left.
        deadline = time.monotonic() + 2 * FRESH_SECONDS
        while time.monotonic() < deadline and any(not host.left and host.age <= FRESH_SECONDS for host in self._all()):
            time.sleep(POST_SECONDS)
        if self._server:
            self._server.close()

    def _raise_if_rejected(self) -> None:
        # A host that was just restarted is refused until its former status is no longer fresh, so allow for that.
        # One that has trained is in the right, and waits for a host 0 that takes it.
        error = self._error
        if error and self._rejections * POST_SECONDS > 2 * FRESH_SECONDS and not self.status.has_trained:
            raise error

    def _record(self, status: HostStatus) -> list[HostStatus] | None:
        """Keep a host's status and return everyone's, unless another host that is still alive has its index."""
        now = self._clock()
        previous = self._posted.get(status.index)
        if previous and previous.status.nonce != status.nonce and now - previous.time < FRESH_SECONDS:
            return None
        if not (previous and status.is_outdated_by(previous.status)):
            self._posted[status.index] = _Received(status.replace(age=0.0), now)
        return self._all()

    def _record_json(self, body: bytes, ip: str) -> list[HostStatus] | None:
        return self._record(HostStatus.model_validate_json(body).replace(seen_at=ip))

    def _all(self) -> list[HostStatus]:
        posted = list(self._posted.values())  # A copy, since other threads add to it.
        now = self._clock()
        return [received.aged(now) for received in posted]

    def _keep_posting(self) -> None:
        while not self._closed.is_set():
            self._post()
            self._closed.wait(self.status.post_seconds)
        self._post()  # That this host has left.
        if isinstance(self._line, StatusLine):
            self._line.close()

    def _post(self) -> None:
        """A post that fails is not an error: the statuses just grow older, and the supervisor judges their age."""
        try:
            statuses = self._exchange()
            if statuses is None:
                raise Rejected(
                    f"Another machine already has host_index {self.status.index}. Give each a different --host-index."
                )
        except LinkError as error:
            self._error = error
            self._rejections = self._rejections + 1 if isinstance(error, Rejected) else 0
            return
        self._error = None
        self._rejections = 0
        now = self._clock()
        self._heard = {status.index: _Received(status, now) for status in statuses}

    def _exchange(self) -> list[HostStatus] | None:
        limit = MAX_STATUS_BYTES * MAX_HOSTS
        if isinstance(self._line, StatusLine):
            return self._line.exchange(self.status, _Statuses, limit).hosts
        if isinstance(self._line, HttpLine):
            return self._line.exchange(self.status, limit)
        return self._record(self.status)
