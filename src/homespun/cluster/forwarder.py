"""A small process that carries one edge of the ring: between a worker and the network, or between two other machines.

It is a process because OpenSSL gives up the GIL for every 16 kB, and beside a busy Python thread each of those would
cost 5 ms. It inherits its sockets, reads its orders from standard input, and ends when that is closed.
"""

import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, cast

from homespun.cluster.code import Code
from homespun.cluster.tls import tls_contexts

BUFFER_BYTES = 2**18
RECORD_BYTES = 2**14  # The most that one TLS record holds.
RETRY_SECONDS = 0.05  # Between tries to connect to a worker that is still starting.
DRAIN_SECONDS = 2.0  # For a worker's last bytes to leave, once the forwarder has been told to end.

Address = tuple[str, int]  # Importing `addresses` would bring in pydantic, and slow the start of each attempt.
Transform = Callable[[memoryview], bytes | memoryview]


class Forwarder:
    """The supervisor's end. The process has copies of the sockets, and the caller closes its own."""

    def __init__(self, orders: dict[str, Any], **sockets: socket.socket) -> None:
        descriptors = {name: tcp.fileno() for name, tcp in sockets.items()}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],  # -P keeps the user's folder off the import path.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=list(descriptors.values()),
            bufsize=0,
            start_new_session=True,  # Ctrl-C must reach the supervisor alone.
        )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # If it has died, `wait` says so.
            self._process.stdin.write(json.dumps(orders | descriptors).encode() + b"\n")

    @classmethod
    def from_worker(cls, listener: socket.socket, link: socket.socket, code: Code, purpose: str) -> "Forwarder":
        """For the edge on which a worker connects to the next rank, which it believes to be at `listener`."""
        return cls({"role": "from_worker", "code": code.reveal(), "purpose": purpose}, listener=listener, link=link)

    @classmethod
    def to_worker(cls, worker: Address, link: socket.socket, code: Code, purpose: str) -> "Forwarder":
        """For the edge on which a worker accepts the previous rank."""
        return cls({"role": "to_worker", "code": code.reveal(), "purpose": purpose, "worker": worker}, link=link)

    @classmethod
    def relay(cls, link: socket.socket, other_link: socket.socket) -> "Forwarder":
        """Between two other machines. Their TLS passes through untouched."""
        return cls({"role": "relay"}, link=link, other_link=other_link)

    def wait(self) -> str | None:
        """Wait for the process to end, and return what went wrong, if anything."""
        assert self._process.stderr is not None
        with self._process.stderr as stderr:
            lines = stderr.read().decode(errors="replace").splitlines()
        status = self._process.wait()
        if status == 0:
            return None
        return lines[-1] if lines else f"its process ended with status {status}"

    def request_end(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def close(self) -> None:
        self.request_end()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(DRAIN_SECONDS + 1)
        self._process.kill()
        self._process.wait()


class Session:
    """TLS on buffers in memory, so that one thread can encrypt while another waits for something to decrypt.

    It also lets a system call move many records, where an `SSLSocket` makes one or two calls for each.
    """

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        server_side = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server_side)
        self._lock = threading.Lock()  # OpenSSL allows one thread at a time in a session.
        # A record that was begun in one buffer may be completed by the next.
        self._plaintext = memoryview(bytearray(BUFFER_BYTES + 2 * RECORD_BYTES))

    def handshake(self, link: socket.socket) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                link.sendall(self._outgoing.read())
                received = link.recv(RECORD_BYTES)
                if not received:
                    raise ConnectionError("the other side hung up") from None
                self._incoming.write(received)
            else:
                link.sendall(self._outgoing.read())
                return

    def encrypt(self, plaintext: memoryview) -> bytes:
        with self._lock:
            while plaintext:
                plaintext = plaintext[self._tls.write(plaintext) :]
            return self._outgoing.read()

    def decrypt(self, ciphertext: memoryview) -> memoryview:
        """The plaintext of all the records that are now complete. It is overwritten by the next call."""
        length = 0
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):
            self._incoming.write(ciphertext)
            while self._incoming.pending:
                count = cast(int, self._tls.read(RECORD_BYTES, self._plaintext[length:]))
                if not count:
                    raise ConnectionError("the other side ended the session")
                length += count
        return self._plaintext[:length]


def copy(source: socket.socket, sink: socket.socket, transform: Transform) -> None:
    """Until either socket is closed or broken. That is no failure here: the ring knows whether it had finished."""
    buffer = memoryview(bytearray(BUFFER_BYTES))
    try:
        sink.sendall(transform(buffer[:0]))  # The first records may have come together with the handshake's last.
        while length := source.recv_into(buffer):
            sink.sendall(transform(buffer[:length]))
    except ssl.SSLError as error:
        fail(f"what arrived had been damaged or altered ({error.reason})")
    except OSError:
        pass
    os._exit(0)  # This closes both sockets, so both neighbours learn of it at once.


def accept_worker(listener: socket.socket) -> socket.socket:
    with listener:
        worker, _ = listener.accept()
    return worker


def connect_to_worker(address: Address) -> socket.socket:
    """The worker takes the first connection for its neighbour, so the try that succeeds is the one that is kept."""
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            worker = socket.create_connection(address)
            # While nothing listens on a port, the system may pick it as our own, and TCP then connects it to itself.
            if worker.getsockname() != address:
                return worker
            worker.close()
        time.sleep(RETRY_SECONDS)


def open_edge(orders: dict[str, Any]) -> list[tuple[socket.socket, socket.socket, Transform]]:
    """Wait until both ends are there, however long they take to start. Return what to `copy` in each direction."""
    link = inherited(orders["link"])
    if orders["role"] == "relay":
        other_link = inherited(orders["other_link"])
        return [(link, other_link, memoryview), (other_link, link, memoryview)]

    # The handshake follows one worker's call and precedes the other's answer, so neither spins on a ring that is open.
    contexts = tls_contexts(Code.parse(orders["code"]), orders["purpose"])
    if orders["role"] == "from_worker":
        worker = accept_worker(inherited(orders["listener"]))
        session = Session(contexts.client)
        session.handshake(link)
    else:
        session = Session(contexts.server)
        session.handshake(link)
        worker = connect_to_worker(tuple(orders["worker"]))
    worker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return [(worker, link, session.encrypt), (link, worker, session.decrypt)]


def inherited(descriptor: int) -> socket.socket:
    tcp = socket.socket(fileno=descriptor)
    tcp.setblocking(True)
    return tcp


def fail(reason: str) -> NoReturn:
    sys.stderr.write(f"{reason}\n")
    os._exit(1)


def main() -> None:
    # A scheduler signals every process of a job, and the workers need the ring in order to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    orders = json.loads(sys.stdin.readline())
    is_open = threading.Event()

    def end_with_the_supervisor() -> None:
        sys.stdin.read()
        if is_open.is_set():
            time.sleep(DRAIN_SECONDS)  # Normally `copy` ends the process sooner, after the worker's last byte.
        os._exit(0)

    threading.Thread(target=end_with_the_supervisor, daemon=True).start()
    try:
        one_way, other_way = open_edge(orders)
    except OSError as error:
        fail(f"it could not be opened ({getattr(error, 'reason', None) or error.strerror or error})")
    is_open.set()
    threading.Thread(target=copy, args=one_way, daemon=True).start()
    copy(*other_way)


if __name__ == "__main__":
    main()
