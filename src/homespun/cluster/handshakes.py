"""The part of a gateway that strangers can reach: it accepts connections, and passes on those that have the code.

Until its handshake ends, a caller costs one socket and no thread, for a limited time, among a limited number.
"""

import contextlib
import logging
import selectors
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from homespun.cluster.code import CODE_VARIABLE
from homespun.cluster.connection import Connection, set_tcp_options

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 64  # At once. By default, macOS allows a process only 256 open files.
MAX_REPORTS = 5  # Lines about callers that were turned away, in a gateway's whole life.
POLL_SECONDS = 0.5

# What OpenSSL's reason for a failed handshake says about the caller. Other reasons are scanners and lost connections.
MISTAKES = {
    "TLSV1_ALERT_UNKNOWN_CA": "it has another code",
    "TLSV1_ALERT_DECRYPT_ERROR": "it has another code",
    "CERTIFICATE_VERIFY_FAILED": "it has another code",
    "HTTP_REQUEST": f"it has no code. If it is one of the hosts, set {CODE_VARIABLE} there too",
}


class _Caller(NamedTuple):
    ip: str
    deadline: float


class Acceptor:
    """It owns `listener`, and calls `answer` in a new thread with each connection that is authenticated."""

    def __init__(self, listener: socket.socket, context: ssl.SSLContext, answer: Callable[[Connection], None]) -> None:
        self._listener = listener
        self._context = context
        self._answer = answer
        self._callers: dict[ssl.SSLSocket, _Caller] = {}  # The handshakes under way, oldest first.
        self._reported: set[tuple[str, str]] = set()
        self._wake_reader, self._wake_writer = socket.socketpair()  # For ending the thread at once.
        listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="gateway", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._wake_writer, contextlib.suppress(OSError):  # It may be closed already.
            self._wake_writer.send(b".")
        self._thread.join()

    def report(self, ip: str, reason: str) -> None:
        """Say why a caller was turned away: once, and only for the first few, so that nobody can fill the terminal."""
        if (ip, reason) in self._reported or len(self._reported) >= MAX_REPORTS:
            return
        self._reported.add((ip, reason))
        last = " Further callers are turned away in silence." if len(self._reported) == MAX_REPORTS else ""
        log.warning("Turned away a connection from %s: %s.%s", ip, reason, last)

    def _run(self) -> None:
        with self._listener, self._wake_reader, self._selector:
            while True:
                ready = {key.fileobj for key, _ in self._selector.select(POLL_SECONDS)}
                if self._wake_reader in ready:
                    break
                now = time.monotonic()
                for tls, caller in list(self._callers.items()):
                    if now > caller.deadline:
                        self._drop(tls)
                    elif tls in ready:
                        self._continue_handshake(tls)
                if self._listener in ready:
                    self._accept()
            for tls in list(self._callers):
                self._drop(tls)

    def _accept(self) -> None:
        try:
            tcp, (ip, _) = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # The caller has hung up already.
            return
        except OSError:  # The process is out of descriptors, and trying again at once would only spin.
            time.sleep(POLL_SECONDS)
            return
        with tcp, contextlib.suppress(OSError):
            tcp.setblocking(False)
            set_tcp_options(tcp)
            tls = self._context.wrap_socket(tcp, server_side=True, do_handshake_on_connect=False)
            self._callers[tls] = _Caller(ip, time.monotonic() + HANDSHAKE_SECONDS)
            self._selector.register(tls, selectors.EVENT_READ)
        if len(self._callers) > MAX_HANDSHAKES:
            self._make_room()

    def _make_room(self) -> None:
        """Drop the oldest handshake of the address that has most. So a crowd pushes out its own, not a real peer."""
        [(busiest, _)] = Counter(caller.ip for caller in self._callers.values()).most_common(1)
        self._drop(next(tls for tls, caller in self._callers.items() if caller.ip == busiest))

    def _continue_handshake(self, tls: ssl.SSLSocket) -> None:
        ip = self._callers[tls].ip
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            self._selector.modify(tls, selectors.EVENT_READ)
        except ssl.SSLWantWriteError:
            self._selector.modify(tls, selectors.EVENT_WRITE)
        except OSError as error:
            if mistake := MISTAKES.get(getattr(error, "reason", "")):
                self.report(ip, mistake)
            self._drop(tls)
        else:
            self._forget(tls)
            threading.Thread(target=self._answer, args=(Connection(tls, ip),), daemon=True).start()

    def _forget(self, tls: ssl.SSLSocket) -> None:
        self._selector.unregister(tls)
        del self._callers[tls]

    def _drop(self, tls: ssl.SSLSocket) -> None:
        self._forget(tls)
        tls.close()
