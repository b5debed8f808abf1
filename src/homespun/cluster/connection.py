"""An authenticated, encrypted connection that carries messages of bounded size, and the ways in which one fails."""

import contextlib
import socket
import ssl
import struct
import sys
import threading
from collections.abc import Iterator
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from homespun.errors import HomespunError, InputError
from homespun.units import duration

Model = TypeVar("Model", bound=BaseModel)

SILENCE_SECONDS = 30.0
MAX_JSON_BYTES = 2**16
LENGTH = struct.Struct("!Q")  # Comes before each message.
PIECE_BYTES = 2**14  # The most that one TLS record holds.

# The system probes an idle connection, and gives it up after two minutes without an answer. That frees whatever waits
# on a machine that has gone, and keeps a router from forgetting the connection during a long step.
KEEPALIVE_SECONDS = 15
KEEPALIVE_PROBES = 7


class LinkError(HomespunError):
    """A connection could not be made, or cannot be used any more."""


class Unreachable(LinkError):
    """No connection was made, but another try may succeed."""


class Refused(Unreachable):
    """The machine is there, and nothing listens on the port."""


class TimedOut(Unreachable):
    """Nothing answered."""


class NoRoute(Unreachable):
    """This machine cannot, or may not, send to that address."""


class NotServed(Unreachable):
    """The other machine has the code, but does not offer the service at present."""


class Rejected(LinkError, InputError):
    """Something answered, and another try would end in the same way."""


class WrongCode(Rejected):
    """The two machines have different codes."""


class NotHomespun(Rejected):
    """What answered is not a gateway."""


class OtherVersion(Rejected):
    """The other machine has the code, and another version of Homespun."""


class Disconnected(LinkError):
    """The connection was closed, broke or fell silent."""


class BadMessage(LinkError):
    """A message was too long, or not of the form that was expected."""


class Connection:
    """One thread at a time may send or receive, as OpenSSL requires. Any thread may close it.

    After an error, part of a message may have been sent or read, so the connection closes itself.
    """

    def __init__(self, tls: ssl.SSLSocket, peer_ip: str) -> None:
        self.peer_ip = peer_ip
        self.timeout: float | None = SILENCE_SECONDS  # For each piece of a message, so a slow link does no harm.
        self._tls = tls
        self._lock = threading.Lock()  # Guards the two flags.
        self._in_use = False
        self._closed = False

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def send_json(self, message: BaseModel) -> None:
        self.send_bytes(message.model_dump_json().encode())

    def receive_json(self, model: type[Model], limit: int = MAX_JSON_BYTES) -> Model:
        try:
            return model.model_validate_json(self.receive_bytes(limit))
        except ValidationError as error:
            self.close()
            # Pydantic's own text would quote the peer's.
            problem = error.errors()[0]["type"]
            raise BadMessage(f"{self.peer_ip} sent a message that is no {model.__name__} ({problem}).") from None

    def send_bytes(self, data: bytes | bytearray | memoryview) -> None:
        """Send one message."""
        unsent = memoryview(LENGTH.pack(memoryview(data).nbytes) + data)
        with self._using():
            while unsent:
                unsent = unsent[self._tls.send(unsent[:PIECE_BYTES]) :]

    def receive_bytes(self, limit: int) -> bytes:
        """The next message. One of more than `limit` bytes is refused before any of it is read."""
        with self._using():
            (length,) = LENGTH.unpack(self._read(LENGTH.size))
            if length > limit:
                raise BadMessage(f"{self.peer_ip} sent a message of {length:,} bytes, where {limit:,} are allowed.")
            return self._read(length)

    def detach(self) -> socket.socket:
        """End TLS and hand over the bare socket, which the caller must protect anew. Both sides must call this."""
        with self._using():
            self._tls.unwrap()
            with self._lock:
                self._closed = True
                return socket.socket(fileno=self._tls.detach())

    def close(self) -> None:
        """A thread that is waiting on the connection gets `Disconnected`."""
        with self._lock:
            self._closed = True
            if not self._in_use:
                self._tls.close()
                return
            # That thread is woken, and closes the socket itself. Otherwise OpenSSL might go on to use a descriptor
            # that had been given to another file. `SSLSocket.shutdown` would switch the encryption off under it.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._tls, socket.SHUT_RDWR)

    def _read(self, count: int) -> bytes:
        pieces = []
        while count:
            piece = self._tls.recv(min(count, PIECE_BYTES))
            if not piece:
                raise Disconnected(f"{self.peer_ip} closed the connection.")
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise Disconnected(f"The connection to {self.peer_ip} is closed.")
            if self._in_use:
                raise RuntimeError("Two threads are using one connection.")
            self._in_use = True
        finished = False
        try:
            self._tls.settimeout(self.timeout)
            yield
            finished = True
        except OSError as error:
            if isinstance(error, TimeoutError) and self.timeout:
                raise Disconnected(f"{self.peer_ip} did not answer for {duration(self.timeout)}.") from None
            raise Disconnected(f"The connection to {self.peer_ip} broke: {describe(error)}.") from None
        finally:
            with self._lock:
                self._in_use = False
                if self._closed or not finished:
                    self._closed = True
                    self._tls.close()


def describe(error: OSError) -> str:
    """The system's or OpenSSL's reason, without its number and its line of C."""
    if isinstance(error, ssl.SSLError):
        return (getattr(error, "reason", None) or "closed by the other side").replace("_", " ").lower()
    return error.strerror or str(error)


def set_tcp_options(tcp: socket.socket) -> None:
    """Small messages go out at once, and a peer that has vanished is noticed."""
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "darwin":
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPALIVE, KEEPALIVE_SECONDS)
    else:
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES)
