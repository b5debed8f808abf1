"""A machine's one open port. A caller proves by TLS that it has the code, and then names the service that it wants."""

import contextlib
import errno
import os
import secrets
import socket
import ssl
import sys
import threading
from collections.abc import Callable

from pydantic import BaseModel, Field

from homespun.cluster.addresses import ANY_IP, DEFAULT_PORT, Address, lan_ip
from homespun.cluster.code import CODE_VARIABLE, Code
from homespun.cluster.connection import (
    SILENCE_SECONDS,
    Connection,
    Disconnected,
    LinkError,
    NoRoute,
    NotHomespun,
    NotServed,
    OtherVersion,
    Refused,
    TimedOut,
    Unreachable,
    WrongCode,
    describe,
    set_tcp_options,
)
from homespun.cluster.handshakes import Acceptor
from homespun.cluster.tls import tls_contexts
from homespun.errors import InputError
from homespun.units import duration
from homespun.version import __version__

Handler = Callable[[Connection], None]

CONNECT_SECONDS = 10.0
HUNG_UP = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)  # Which one depends on Python and OpenSSL.
VERSION_PATTERN = r"^[\w.+!-]{1,64}$"


class _Request(BaseModel):
    """The first message. Later versions must keep `version`, here and in the reply, so that they can be named."""

    version: str = Field(pattern=VERSION_PATTERN)
    service: str = ""
    caller: str = ""  # The id of the caller's own gateway, if it has one.


class _Reply(BaseModel):
    version: str = Field(pattern=VERSION_PATTERN)
    served: bool = False


class Gateway:
    """It listens until it is closed. Port 0 stands for the default port, or a free one if that is taken."""

    def __init__(self, address: Address, code: Code) -> None:
        self.code = code
        self._id = secrets.token_hex(8)
        self._handlers: dict[str, Handler] = {}
        self._lock = threading.Lock()  # Guards the two below.
        self._connections: set[Connection] = set()
        self._closed = False

        context = tls_contexts(code).server
        listener = _listen(address)
        ip = lan_ip() if address.ip == ANY_IP else address.ip
        self.address = Address(ip, listener.getsockname()[1])  # Where other machines reach it.
        self._acceptor = Acceptor(listener, context, self._answer)

    def __enter__(self) -> "Gateway":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def serve(self, name: str, handler: Handler) -> None:
        """Call `handler` with each connection that asks for `name`, in a thread of its own.

        The connection is closed when the handler returns. A `LinkError` just ends the handler.
        """
        self._handlers[name] = handler

    def stop_serving(self, name: str) -> None:
        """Later callers get `NotServed`. Connections that are open stay open."""
        self._handlers.pop(name, None)

    def connect(self, address: Address, service: str, timeout: float = CONNECT_SECONDS) -> Connection:
        """As `connect`, but a call that the network turns back to this very gateway is not served."""
        return connect(address, self.code, service, timeout, caller=self._id)

    def close(self) -> None:
        """Stop listening, and close the connections of all handlers."""
        self._acceptor.close()
        with self._lock:
            self._closed = True
            for connection in self._connections:
                connection.close()

    def _answer(self, connection: Connection) -> None:
        with connection, contextlib.suppress(LinkError):
            with self._lock:
                if self._closed:
                    return
                self._connections.add(connection)
            try:
                self._hand_to_service(connection)
            finally:
                with self._lock:
                    self._connections.remove(connection)

    def _hand_to_service(self, connection: Connection) -> None:
        request = connection.receive_json(_Request)
        handler = self._handlers.get(request.service)
        if request.version != __version__:
            self._acceptor.report(connection.peer_ip, f"it has Homespun {request.version}, and this is {__version__}")
            handler = None
        if request.caller == self._id:
            handler = None
        connection.send_json(_Reply(version=__version__, served=handler is not None))
        if handler:
            handler(connection)


def _listen(address: Address) -> socket.socket:
    if address.port == 0:
        with contextlib.suppress(OSError):
            return socket.create_server((address.ip, DEFAULT_PORT))
    try:
        return socket.create_server(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = "the port is in use, perhaps by another run. Stop that, or choose another port"
        elif error.errno == errno.EADDRNOTAVAIL:
            problem = f"this machine does not have the address {address.ip}. Give one of its own"
        else:
            problem = f"{os.strerror(error.errno or 0)}. Choose another address or port"
        raise InputError(f"Cannot listen on {address}: {problem}.") from None


def connect(
    address: Address, code: Code, service: str, timeout: float = CONNECT_SECONDS, caller: str = ""
) -> Connection:
    """A connection to a service of the gateway at `address`. It raises `Unreachable` or `Rejected`, and says why."""
    context = tls_contexts(code).client
    with socket.socket() as tcp:  # `wrap_socket` takes the descriptor over, so this closes it only after a failure.
        tcp.settimeout(timeout)
        try:
            tcp.connect(address)
            if tcp.getsockname() == address:  # While nothing listens on a local port, TCP can connect it to itself.
                raise ConnectionRefusedError
            set_tcp_options(tcp)
        except OSError as error:
            raise _why_no_connection(error, address, timeout) from None
        try:
            connection = Connection(context.wrap_socket(tcp), address.ip)
        except OSError as error:
            raise _why_no_handshake(error, address, timeout) from None

    connection.timeout = timeout
    try:
        connection.send_json(_Request(version=__version__, service=service, caller=caller))
        reply = connection.receive_json(_Reply)
    except Disconnected as error:
        raise Unreachable(str(error)) from None
    if reply.version != __version__:
        connection.close()
        raise OtherVersion(
            f"{address} has Homespun {reply.version}, and this machine has {__version__}. Install the same on both."
        )
    if not reply.served:
        connection.close()
        raise NotServed(f"{address} has the same code, but is not ready for this machine.")
    connection.timeout = SILENCE_SECONDS
    return connection


def _why_no_connection(error: OSError, address: Address, timeout: float) -> LinkError:
    if isinstance(error, ConnectionRefusedError):
        return Refused(
            f"{address} refused the connection: nothing listens there. "
            "Check the address, and that the command is still running on that machine."
        )
    if isinstance(error, TimeoutError):
        return TimedOut(
            f"Connecting to {address} timed out after {duration(timeout)}. Check that the machine is awake and on "
            f"this network, and that its firewall lets in TCP port {address.port}."
        )
    if isinstance(error, ConnectionError):
        return Unreachable(f"Connecting to {address} failed: {describe(error)}.")
    message = f"Cannot reach {address}: {describe(error)}. Check that both machines are awake and on the same network."
    # Since macOS 15, this is how a program learns that it may not use the local network (Apple's TN3179).
    if sys.platform == "darwin" and error.errno == errno.EHOSTUNREACH:
        message += " If they are, allow your terminal in System Settings > Privacy & Security > Local Network."
    return NoRoute(message)


def _why_no_handshake(error: OSError, address: Address, timeout: float) -> LinkError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return WrongCode(
            f"The code is wrong for {address}. Copy the whole line that the first machine printed last: "
            f"each command makes a new code, unless {CODE_VARIABLE} gives one."
        )
    if isinstance(error, TimeoutError):
        return TimedOut(
            f"{address} took the connection, but did not answer within {duration(timeout)}. "
            "Its command may be suspended, or have no code, or another program may have that port."
        )
    if isinstance(error, ssl.SSLError) and not isinstance(error, HUNG_UP):
        return NotHomespun(
            f"What answers at {address} is not Homespun, or was started without a code. "
            f"Check the address. With --hosts, set {CODE_VARIABLE} on every machine or on none."
        )
    return Unreachable(f"{address} hung up before it had answered. Check the address and the port.")
