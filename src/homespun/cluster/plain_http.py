"""Posting statuses over HTTP, as hosts without a code do. A status is checked for its form, and never executed."""

import contextlib
import errno
import http.client
import json
import socketserver
import sys
import threading
from collections.abc import Callable, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar

from homespun.cluster.addresses import Address
from homespun.cluster.code import CODE_VARIABLE
from homespun.cluster.connection import Rejected, Unreachable
from homespun.cluster.status import FRESH_SECONDS, MAX_STATUS_BYTES, MachineStatus
from homespun.errors import InputError

Status = TypeVar("Status", bound=MachineStatus)
# From a post and the IP address that it came from, everyone's status, or None if the poster's index is taken.
Record = Callable[[bytes, str], Sequence[MachineStatus] | None]

TLS_HANDSHAKE = b"\x16"  # The first byte that a TLS client sends.
ALL_OR_NONE = f"Set {CODE_VARIABLE} on every machine or on none."


class HttpServer(socketserver.ThreadingTCPServer):
    """It serves until it is closed."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, address: Address, record: Record) -> None:
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise InputError(f"Cannot listen on {address}: {error.strerror}. Check hosts and host_index.") from None
        self.record = record
        self.complaint: str | None = None  # About a caller that this server cannot understand.
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print no traceback when a client hangs up."""


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 10

    def handle(self) -> None:
        # A handshake need not contain a newline, and then both sides would wait instead of saying what is wrong.
        if self.rfile.peek(1).startswith(TLS_HANDSHAKE):  # type: ignore[attr-defined]
            self.server.complaint = f"{self.client_address[0]} has a code, and this machine has none. {ALL_OR_NONE}"
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            return
        super().handle()

    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 < length <= MAX_STATUS_BYTES:
                raise ValueError(length)
            statuses = self.server.record(self.rfile.read(length), self.client_address[0])
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        if statuses is None:
            self.send_error(HTTPStatus.CONFLICT)
            return
        body = json.dumps([status.model_dump() for status in statuses]).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Print no line for each request."""


class HttpLine:
    def __init__(self, address: Address) -> None:
        self.address = address

    def exchange(self, status: Status, limit: int) -> list[Status] | None:
        """Post the status and return what `Record` gives, or raise `LinkError`."""
        # Unlike urllib, http.client ignores the proxy variables, and a proxy has no part in this.
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=FRESH_SECONDS)) as connection:
            self._connect(connection)
            try:
                connection.request("POST", "/", status.model_dump_json().encode())
                response = connection.getresponse()
                body = response.read(limit)
            except TimeoutError:
                raise Unreachable(f"{self.address} took the connection, but did not answer.") from None
            except (OSError, http.client.HTTPException):
                raise Rejected(
                    f"{self.address} hung up. It may have a code, while this machine has none. {ALL_OR_NONE}"
                ) from None
        if response.status == HTTPStatus.CONFLICT:
            return None
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            if response.status == HTTPStatus.OK:
                return [status.model_validate_json(json.dumps(fields)) for fields in json.loads(body)]
        raise Rejected(
            f"{self.address} cannot read this machine's status. Install the same version of Homespun on both."
        )

    def _connect(self, connection: http.client.HTTPConnection) -> None:
        try:
            connection.connect()
        except OSError as error:
            reason = f"Connecting to {self.address} failed: {error.strerror or error}."
            # Since macOS 15, this is how a program learns that it may not use the local network (Apple's TN3179).
            if sys.platform == "darwin" and error.errno == errno.EHOSTUNREACH:
                reason += " If it is up, allow your terminal in System Settings > Privacy & Security > Local Network."
            raise Unreachable(reason) from None
