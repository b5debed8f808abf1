"""The ring's tunnel, between gateways on loopback. Plain sockets play the workers, except in the last test."""

import contextlib
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from link_support import LOOPBACK, Wiretap, closed_port, is_closed, wait_until

from homespun.cluster import forwarder
from homespun.cluster.code import Code
from homespun.cluster.connection import Disconnected, NotServed
from homespun.cluster.forwarder import Forwarder, Session
from homespun.cluster.gateway import Gateway, connect
from homespun.cluster.tls import tls_contexts
from homespun.cluster.tunnel import Edge, Machine, Tunnel, _Answer, _Call, ring_edges

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="MLX's ring does not run on Windows")

CODE = Code.new()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
    assert forwarders() == []


def forwarders():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if forwarder.__name__ in child.cmdline():
                found.append(child)
    return found


def open_gateways(stack, count):
    return [stack.enter_context(Gateway(closed_port(), CODE)) for _ in range(count)]


def open_tunnels(stack, gateways, machines):
    return [stack.enter_context(Tunnel(gateway, "a", machines, index)) for index, gateway in enumerate(gateways)]


def join_ring(rank, addresses):
    """As MLX does it. Returns the sockets to the previous rank and to the next."""

    def accept():
        with socket.create_server(addresses[rank]) as listener:
            listener.settimeout(30)
            return listener.accept()[0]

    def dial():
        return socket.create_connection(addresses[(rank + 1) % len(addresses)])

    if rank + 1 < len(addresses):
        previous, following = accept(), dial()
    else:
        following, previous = dial(), accept()
    previous.settimeout(30)
    following.settimeout(30)
    return previous, following


def form_ring(stack, tunnels, machines):
    by_rank = [tunnel for tunnel, machine in zip(tunnels, machines, strict=True) for _ in range(machine.processes)]
    with ThreadPoolExecutor(len(by_rank)) as pool:
        ring = list(pool.map(join_ring, range(len(by_rank)), [tunnel.addresses for tunnel in by_rank]))
    return [tuple(stack.enter_context(end) for end in ends) for ends in ring]


def receive(tcp, count):
    with tcp.makefile("rb") as stream:
        return stream.read(count)


def check_ring(ring, size=1_000_003):
    """Every rank sends to both neighbours at once. Returns what was sent."""
    pairs = []
    for rank, (_, following) in enumerate(ring):
        previous_of_next = ring[(rank + 1) % len(ring)][0]
        pairs += [(following, previous_of_next), (previous_of_next, following)]
    sent = [random.Random(seed).randbytes(size) for seed in range(len(pairs))]
    with ThreadPoolExecutor(2 * len(pairs)) as pool:
        for (sender, _), data in zip(pairs, sent, strict=True):
            pool.submit(sender.sendall, data)
        received = list(pool.map(lambda pair: receive(pair[1], size), pairs))
    assert received == sent
    return sent


def test_edges_cross_between_the_machines_that_have_processes():
    def edges(*processes):
        return ring_edges([Machine(LOOPBACK, count) for count in processes])

    assert edges(2, 1) == [(0, 1), (1, 0)]
    assert edges(0, 1, 0, 3, 1) == [(1, 3), (3, 4), (4, 1)]
    assert edges(3) == edges(0, 2) == []


def test_a_pair_needs_only_the_hubs_port_and_sends_nothing_in_the_clear(stack):
    gateways = open_gateways(stack, 2)
    tap = stack.enter_context(Wiretap(gateways[0].address))
    machines = [Machine(tap.address, 2), Machine(closed_port(), 1)]
    # The hub is late, and the other keeps calling.
    joiner = stack.enter_context(Tunnel(gateways[1], "a", machines, 1))
    wait_until(lambda: len(tap.sent) > 2)
    hub = stack.enter_context(Tunnel(gateways[0], "a", machines, 0))
    assert {address.ip for address in hub.addresses + joiner.addresses} == {"127.0.0.1"}

    ring = form_ring(stack, [hub, joiner], machines)
    sent = check_ring(ring)
    capture = tap.capture()
    assert len(capture) > 4 * len(sent[0])
    assert not any(data[start : start + 16] in capture for data in sent for start in (0, 500_000))

    # A scheduler's signal does not break the ring, since the workers need it in order to save.
    for process in forwarders():
        process.send_signal(signal.SIGTERM)
    check_ring(ring, size=1)

    # A worker ends right after its last send, and its supervisor closes the tunnel. The bytes still arrive.
    previous, following = ring[2]
    with ThreadPoolExecutor() as pool:
        last_bytes = pool.submit(receive, ring[0][0], -1)
        following.sendall(sent[0])
        following.close()
        previous.close()
        joiner.close()
        assert last_bytes.result() == sent[0]
    assert is_closed(ring[1][1])
    wait_until(lambda: not forwarders())
    assert hub.fault is joiner.fault is None


def test_neighbours_connect_directly_or_backwards_or_through_a_hub_that_does_not_train(stack, caplog):
    caplog.set_level(logging.INFO, "homespun")
    gateways = open_gateways(stack, 4)
    tap = stack.enter_context(Wiretap(gateways[0].address))
    # Only machine 1 can be dialled, and the hub. Machine 3's address leads to a member that it is not.
    addresses = [tap.address, gateways[1].address, closed_port(), tap.address]
    machines = [Machine(address, processes) for address, processes in zip(addresses, [0, 1, 1, 1], strict=True)]
    tunnels = open_tunnels(stack, gateways, machines)
    ring = form_ring(stack, tunnels, machines)
    size = len(check_ring(ring)[0])

    # One edge of the three passes the hub: in both directions, in and out.
    assert 4 * size < len(tap.capture()) < 5 * size
    assert caplog.text.count("relays between them") == 1
    assert f"{addresses[2]} and {addresses[3]} cannot reach each other" in caplog.text

    tap.close()
    assert is_closed(ring[1][1])
    assert is_closed(ring[2][0])


@pytest.mark.slow
def test_neighbours_that_both_get_through_use_the_same_socket(stack):
    gateways = open_gateways(stack, 3)
    machines = [Machine(gateway.address, count) for gateway, count in zip(gateways, [0, 1, 1], strict=True)]
    tunnels = open_tunnels(stack, gateways, machines)
    ring = form_ring(stack, tunnels, machines)
    tunnels[0].close()  # The hub has no further part in it.
    check_ring(ring, size=100)

    forwarders()[0].kill()
    wait_until(lambda: tunnels[1].fault or tunnels[2].fault)
    assert "its process ended with status -9" in (tunnels[1].fault or tunnels[2].fault)


def test_altered_bytes_never_reach_a_worker(stack):
    gateways = open_gateways(stack, 2)
    tap = stack.enter_context(Wiretap(gateways[0].address))
    machines = [Machine(tap.address, 1), Machine(gateways[1].address, 1)]
    tunnels = open_tunnels(stack, gateways, machines)
    ring = form_ring(stack, tunnels, machines)
    check_ring(ring, size=10)

    tap.alter = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    ring[1][1].sendall(b"gradient")
    assert is_closed(ring[0][0])
    assert is_closed(ring[1][1])
    wait_until(lambda: tunnels[0].fault)
    assert "damaged or altered" in tunnels[0].fault


def test_calls_of_another_attempt_or_for_another_edge_are_refused(stack):
    [gateway] = open_gateways(stack, 1)
    machines = [Machine(gateway.address, 1), Machine(closed_port(), 1), Machine(closed_port(), 1)]
    Tunnel(gateway, "earlier", machines, 0).close()
    tunnel = stack.enter_context(Tunnel(gateway, "now", machines, 0))
    with pytest.raises(NotServed):
        connect(gateway.address, CODE, "ring earlier")

    for edge, caller, callee in [((1, 0), 1, 0), ((0, 1), 2, 0), ((0, 1), 1, 2), ((0, 1), 0, 0), ((7, 0), 7, 0)]:
        with connect(gateway.address, CODE, "ring now") as connection:
            connection.send_json(_Call(edge=Edge(*edge), caller=caller, callee=callee))
            with pytest.raises(Disconnected, match="closed the connection"):
                connection.receive_json(_Answer)
    assert tunnel.fault is None


@pytest.mark.slow
def test_a_neighbour_that_gives_up_before_the_ring_has_formed_is_a_fault(stack):
    gateways = open_gateways(stack, 2)
    hub, joiner = open_tunnels(stack, gateways, [Machine(gateway.address, 1) for gateway in gateways])
    wait_until(lambda: len(forwarders()) == 4)
    joiner.close()
    wait_until(lambda: hub.fault)
    assert hub.fault.startswith(f"The tunnel from {gateways[1].address} to {gateways[0].address} failed")
    assert joiner.fault is None


def test_a_socket_that_was_meant_for_another_edge_does_not_reach_the_worker(stack):
    link, other_link = (stack.enter_context(end) for end in socket.socketpair())
    worker = stack.enter_context(socket.create_server(LOOPBACK))
    process = Forwarder.to_worker(worker.getsockname(), link, CODE, "edge 1")
    stack.callback(process.close)
    assert CODE.reveal() not in str([(child.cmdline(), child.environ()) for child in forwarders()])
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        Session(tls_contexts(CODE, "edge 2").client).handshake(other_link)
    other_link.close()
    assert "could not be opened" in process.wait()
    worker.setblocking(False)
    with pytest.raises(BlockingIOError):
        worker.accept()


@pytest.mark.parametrize("piece", [7, 16_000, forwarder.BUFFER_BYTES])
def test_a_session_decrypts_however_the_records_are_cut(piece):
    contexts = tls_contexts(CODE)
    client, server = Session(contexts.client), Session(contexts.server)
    left, right = socket.socketpair()
    with left, right:
        thread = threading.Thread(target=client.handshake, args=(left,))
        thread.start()
        server.handshake(right)
        thread.join()
    plaintext = os.urandom(min(3000 * piece, 1_000_000))
    ciphertext = memoryview(client.encrypt(memoryview(plaintext)))
    pieces = [bytes(server.decrypt(ciphertext[start : start + piece])) for start in range(0, len(ciphertext), piece)]
    assert b"".join(pieces) == plaintext


RING_WORKER = """
import sys
import numpy as np
from homespun.cluster.addresses import parse_address
from homespun.cluster.collectives import init_process_group

rank = int(sys.argv[1])
group = init_process_group("ring", rank, [parse_address(text, "ring") for text in sys.argv[2:]], "cpu")
values = np.arange(3_000_000, dtype=np.int32)
assert np.array_equal(group.all_reduce(values * (rank + 1)), values * 6)
print(group.all_gather_json(rank))
"""


@pytest.mark.slow
@pytest.mark.mlx
def test_mlx_sums_through_the_tunnel(stack):
    gateways = open_gateways(stack, 2)
    machines = [Machine(gateways[0].address, 1), Machine(closed_port(), 2)]
    tunnels = open_tunnels(stack, gateways, machines)
    workers = []
    for rank, tunnel in enumerate([tunnels[0], tunnels[1], tunnels[1]]):
        command = [sys.executable, "-c", RING_WORKER, str(rank), *map(str, tunnel.addresses)]
        workers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
        stack.callback(workers[-1].kill)
    assert [worker.communicate(timeout=120)[0].strip() for worker in workers] == ["[0, 1, 2]"] * 3
    assert [tunnel.fault for tunnel in tunnels] == [None, None]
