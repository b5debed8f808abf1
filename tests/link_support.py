"""For tests of gateways and tunnels on loopback."""

import contextlib
import socket
import threading
import time

from homespun.cluster.addresses import Address, loopback_addresses

LOOPBACK = Address("127.0.0.1", 0)


def closed_port():
    return loopback_addresses(1)[0]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)


def is_closed(tcp):
    """Whether the other side closes the socket without sending anything more."""
    tcp.settimeout(30)
    try:
        return tcp.recv(1) == b""
    except ConnectionResetError:
        return True


class Wiretap:
    """A proxy for `target` that records what passes, and can alter what callers send."""

    def __init__(self, target):
        self.sent = []  # By callers, for each connection.
        self.answered = []
        self.alter = lambda data: data
        self._target = target
        self._listener = socket.create_server(LOOPBACK)
        self._listener.settimeout(0.05)
        self._sockets = []
        self._closed = threading.Event()
        self.address = Address(*self._listener.getsockname())
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def capture(self):
        return b"".join(self.sent + self.answered)

    def close(self):
        self._closed.set()
        self._thread.join()
        self._listener.close()
        for tcp in self._sockets:
            with tcp, contextlib.suppress(OSError):
                tcp.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while not self._closed.is_set():
            with contextlib.suppress(TimeoutError):
                caller, _ = self._listener.accept()
                callee = socket.create_connection(self._target)
                self._sockets += [caller, callee]
                self._start_copying(caller, callee, self.sent, lambda data: self.alter(data))
                self._start_copying(callee, caller, self.answered, lambda data: data)

    def _start_copying(self, source, sink, records, alter):
        record = bytearray()
        records.append(record)

        def copy():
            with contextlib.suppress(OSError):
                while data := source.recv(2**16):
                    record.extend(data)
                    sink.sendall(alter(data))
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

        threading.Thread(target=copy, daemon=True).start()
