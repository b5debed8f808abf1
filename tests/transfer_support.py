"""Two machines in one process: each has a folder and a cache of its own, and one serves files on loopback."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from homespun.cluster.addresses import Address
from homespun.cluster.code import Code
from homespun.cluster.connection import Disconnected
from homespun.cluster.gateway import Gateway, connect
from homespun.cluster.transfer import FILES_SERVICE, Offer, Source


class Sender:
    """A real gateway, whose connections count the bytes that they send, and can be cut."""

    def __init__(self, gateway):
        self.offer = Offer()
        self.sent = 0
        self.calls = 0
        self.cuts = []  # For each connection to come, how many blocks it sends before it breaks.
        self.connect = lambda: connect(gateway.address, gateway.code, FILES_SERVICE)
        self.source = Source(self.connect)
        gateway.serve(FILES_SERVICE, self._serve)

    def _serve(self, connection):
        self.calls += 1
        blocks_left = self.cuts.pop(0) if self.cuts else -1
        send = connection.send_bytes

        def count_and_send(block):
            nonlocal blocks_left
            if blocks_left == 0:
                raise Disconnected("cut")
            blocks_left -= 1
            self.sent += len(block)
            send(block)

        connection.send_bytes = count_and_send
        self.offer.serve(connection)


@contextmanager
def serving():
    with Gateway(Address("127.0.0.1", 0), Code.new()) as gateway:
        yield Sender(gateway)


@contextmanager
def on_joiner():
    """An empty folder, with an empty cache and an empty cache of the hub's beside it."""
    home = Path("joiner").absolute()
    (home / "work").mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home / "work")
        patch.setenv("HOMESPUN_CACHE", str(home / "cache"))
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hf"))
        yield home
