"""Posting statuses through a gateway, over one connection that is made again whenever it breaks."""

from collections.abc import Callable

from pydantic import BaseModel

from homespun.cluster.addresses import Address
from homespun.cluster.connection import Connection, LinkError, Model
from homespun.cluster.gateway import Gateway
from homespun.cluster.status import FRESH_SECONDS, MAX_STATUS_BYTES

# After a cut, TCP retries ever more rarely, so a new connection finds out sooner that the link is back.
REDIAL_SECONDS = 2 * FRESH_SECONDS


def serve_statuses(gateway: Gateway, service: str, model: type[Model], answer: Callable[[Model], BaseModel]) -> None:
    def keep_answering(connection: Connection) -> None:
        while True:  # A `LinkError` ends it.
            connection.send_json(answer(connection.receive_json(model, MAX_STATUS_BYTES)))

    gateway.serve(service, keep_answering)


class StatusLine:
    def __init__(self, gateway: Gateway, address: Address, service: str) -> None:
        self.address = address
        self._gateway = gateway
        self._service = service
        self._connection: Connection | None = None

    def exchange(self, status: BaseModel, reply_model: type[Model], limit: int) -> Model:
        """Post the status and return the reply, or raise `LinkError`."""
        try:
            if self._connection is None:
                self._connection = self._gateway.connect(self.address, self._service, REDIAL_SECONDS)
                self._connection.timeout = REDIAL_SECONDS
            self._connection.send_json(status)
            return self._connection.receive_json(reply_model, limit)
        except LinkError:
            self.close()
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
