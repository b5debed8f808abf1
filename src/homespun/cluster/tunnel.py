"""MLX's ring between machines, inside TLS.

In the ring, each rank opens one TCP connection to the next, and uses it in both directions. Here every worker sees
only loopback addresses. An edge, from one machine's last rank to the next machine's first, runs like this:

    worker --loopback--> forwarder ======= TLS =======> forwarder --loopback--> worker

This module finds a socket between the two machines for each edge, and hands it to a `Forwarder`. Only one machine, the
hub, must accept connections. Its neighbours dial it. Two other neighbours both dial the hub, then try each other, and
if neither gets through, the hub relays.

A TLS session cannot move to another process. So once the gateways have agreed on a socket, they end their session on
it, and the forwarders begin their own, with a key that fits only this edge of this attempt.
"""

import contextlib
import logging
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from pydantic import BaseModel

from homespun.cluster.addresses import LOOPBACK_IP, Address, loopback_addresses
from homespun.cluster.connection import BadMessage, Connection, Disconnected, LinkError, Unreachable
from homespun.cluster.forwarder import Forwarder
from homespun.cluster.gateway import Gateway

log = logging.getLogger(__name__)

HUB = 0  # The index of the one machine that all the others can dial.
RETRY_SECONDS = 0.1  # Between calls to a hub that has not begun this attempt yet.
DIRECT_SECONDS = 3.0  # For reaching a neighbour directly. A firewall that drops the call costs this much.


class Machine(NamedTuple):
    gateway: Address
    processes: int


class Edge(NamedTuple):
    """The indices of two machines. The last rank of `source` connects to the first of `target`."""

    source: int
    target: int

    def other_end(self, index: int) -> int:
        return self.target if index == self.source else self.source


class _Call(BaseModel):
    edge: Edge
    caller: int
    callee: int  # Whom the caller means to reach.


class _Answer(BaseModel):
    """The callee is the other end of the edge, or it is the hub and the other end has called too."""


class _Reached(BaseModel):
    """Whether an end got through to the other. The hub passes it on."""

    directly: bool


class _Closable(Protocol):
    def close(self) -> None: ...


Resource = TypeVar("Resource", bound=_Closable)


def ring_edges(machines: Sequence[Machine]) -> list[Edge]:
    """The edges that cross from one machine to another."""
    working = [index for index, machine in enumerate(machines) if machine.processes]
    if len(working) < 2:
        return []
    return [Edge(source, target) for source, target in zip(working, working[1:] + working[:1], strict=True)]


class Tunnel:
    """One machine's part in one attempt. Every machine makes one, in any order and however far apart in time.

    `machines` are in the order of their ranks, and this one is at `index`.
    """

    def __init__(self, gateway: Gateway, attempt_id: str, machines: Sequence[Machine], index: int) -> None:
        self.fault: str | None = None  # Why an edge failed, where the ring itself might wait for ever.
        self._gateway = gateway
        self._service = f"ring {attempt_id}"  # So nothing serves a call that belongs to another attempt.
        self._machines = machines
        self._index = index
        self._edges = ring_edges(machines)

        self._changed = threading.Condition()  # Guards the four below.
        self._closed = False
        self._resources: list[_Closable] = []
        self._dialled_in: dict[Edge, socket.socket] = {}  # From the other end of one of this machine's edges.
        self._introductions: dict[Edge, Connection] = {}  # On the hub: from the target of an edge between two others.

        # The ring gives up connecting after half a minute, so this listens from the start, whoever else is late.
        self._listener = self._keep(socket.create_server((LOOPBACK_IP, 0)))
        self._workers = loopback_addresses(machines[index].processes)
        # A worker looks only at its own address and the next, so all other machines' ranks can have the same one.
        elsewhere = Address(*self._listener.getsockname())
        self.addresses: list[Address] = []
        for position, machine in enumerate(machines):
            self.addresses += self._workers if position == index else [elsewhere] * machine.processes

        gateway.serve(self._service, self._answer)
        for edge in self._edges:
            if index in edge:
                threading.Thread(target=self._carry, args=(edge,), name="tunnel", daemon=True).start()

    def __enter__(self) -> "Tunnel":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Call it after the workers have ended. What they sent last is still delivered."""
        self._gateway.stop_serving(self._service)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for resource in self._resources:
            if isinstance(resource, Forwarder):
                resource.request_end()  # All drain at the same time.
        for resource in self._resources:
            resource.close()

    def _carry(self, edge: Edge) -> None:
        """Open one of this machine's edges, and watch it until it ends."""
        code = self._gateway.code
        purpose = f"{self._service} from {edge.source} to {edge.target}"
        try:
            with self._find_link(edge) as link, self._changed:
                self._raise_if_closed()  # While the lock is held, `close` cannot take the sockets away.
                if self._index == edge.source:
                    with self._listener:
                        forwarder = self._keep(Forwarder.from_worker(self._listener, link, code, purpose))
                else:
                    forwarder = self._keep(Forwarder.to_worker(self._workers[0], link, code, purpose))
            self._report(edge, forwarder.wait())
        except (LinkError, OSError) as error:
            self._report(edge, str(error))

    def _report(self, edge: Edge, problem: str | None) -> None:
        if problem and not self._closed and not self.fault:
            source, target = (self._machines[end].gateway for end in edge)
            self.fault = f"The tunnel from {source} to {target} failed: {problem.rstrip('.')}"

    def _find_link(self, edge: Edge) -> socket.socket:
        """A bare socket that leads to the other end of `edge`."""
        if self._index == HUB:
            return self._wait_for(self._dialled_in, edge)
        to_hub = self._call_hub(edge)
        other = edge.other_end(self._index)
        if other == HUB:
            return self._keep(to_hub.detach())

        direct = self._try_directly(edge, other)
        to_hub.send_json(_Reached(directly=direct is not None))
        other_reached = to_hub.receive_json(_Reached).directly
        if direct is None and not other_reached:
            return self._keep(to_hub.detach())
        to_hub.close()
        # If both got through, the source's socket is the one that is used.
        if direct is not None and (self._index == edge.source or not other_reached):
            return direct
        return self._wait_for(self._dialled_in, edge)

    def _call_hub(self, edge: Edge) -> Connection:
        """It keeps trying: whether the hub is lost is for the supervisor to say."""
        while True:
            try:
                connection = self._keep(self._gateway.connect(self._machines[HUB].gateway, self._service))
                break
            except Unreachable:
                with self._changed:
                    self._changed.wait(RETRY_SECONDS)
                    self._raise_if_closed()
        connection.send_json(_Call(edge=edge, caller=self._index, callee=HUB))
        connection.timeout = None  # The other end may be late.
        connection.receive_json(_Answer)
        return connection

    def _try_directly(self, edge: Edge, other: int) -> socket.socket | None:
        # Behind a NAT, the address that a machine has for itself may be anybody's, so any failure just means no.
        with (
            contextlib.suppress(LinkError),
            self._gateway.connect(self._machines[other].gateway, self._service, DIRECT_SECONDS) as connection,
        ):
            connection.timeout = DIRECT_SECONDS
            connection.send_json(_Call(edge=edge, caller=self._index, callee=other))
            connection.receive_json(_Answer)
            return self._keep(connection.detach())
        return None

    def _answer(self, connection: Connection) -> None:
        call = connection.receive_json(_Call)
        edge = call.edge
        is_for_this_machine = call.callee == self._index != call.caller
        if not is_for_this_machine or edge not in self._edges or call.caller not in edge:
            raise BadMessage(f"{connection.peer_ip} asked for an edge that is not this machine's.")
        if self._index == edge.other_end(call.caller):
            connection.send_json(_Answer())
            self._deliver(self._dialled_in, edge, self._keep(connection.detach()))
        elif self._index != HUB:
            raise BadMessage(f"{connection.peer_ip} took this machine for the hub.")
        elif call.caller == edge.target:
            # The thread that answers the source takes this connection over, but it stays open only while this waits.
            self._deliver(self._introductions, edge, self._keep(connection))
            with self._changed:
                self._changed.wait_for(lambda: self._closed)
        else:
            try:
                with self._wait_for(self._introductions, edge) as target:
                    self._introduce(edge, self._keep(connection), target)
            except (LinkError, OSError) as error:
                self._report(edge, str(error))

    def _introduce(self, edge: Edge, source: Connection, target: Connection) -> None:
        """On the hub: tell two machines to try each other, and relay between them if neither gets through."""
        source.send_json(_Answer())
        target.send_json(_Answer())
        from_source = source.receive_json(_Reached)
        from_target = target.receive_json(_Reached)
        source.send_json(from_target)
        target.send_json(from_source)
        if from_source.directly or from_target.directly:
            return
        log.info(
            "%s and %s cannot reach each other, so this machine relays between them. It is faster if the firewall of "
            "either lets in that port.",
            *(self._machines[end].gateway for end in edge),
        )
        with source.detach() as link, target.detach() as other_link, self._changed:
            self._raise_if_closed()
            forwarder = self._keep(Forwarder.relay(link, other_link))
        self._report(edge, forwarder.wait())

    def _keep(self, resource: Resource) -> Resource:
        """Have `resource` closed with the tunnel, which may be at once."""
        with self._changed:
            if self._closed:
                resource.close()
            self._raise_if_closed()
            self._resources.append(resource)
        return resource

    def _deliver(self, arrivals: dict[Edge, Resource], edge: Edge, arrival: Resource) -> None:
        with self._changed:
            arrivals.setdefault(edge, arrival)
            self._changed.notify_all()

    def _wait_for(self, arrivals: dict[Edge, Resource], edge: Edge) -> Resource:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or edge in arrivals)
            self._raise_if_closed()
            return arrivals[edge]

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise Disconnected("The tunnel is closed.")
