"""The code, the gateway and its connections, on loopback: what members can do, and what nobody else can."""

import contextlib
import errno
import http.client
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography import x509
from link_support import LOOPBACK, Wiretap, closed_port, is_closed, wait_until
from pydantic import BaseModel

from homespun.cluster import gateway as gateway_module
from homespun.cluster import handshakes
from homespun.cluster.addresses import Address
from homespun.cluster.code import Code
from homespun.cluster.connection import (
    LENGTH,
    BadMessage,
    Disconnected,
    NoRoute,
    NotHomespun,
    NotServed,
    OtherVersion,
    Refused,
    TimedOut,
    Unreachable,
    WrongCode,
)
from homespun.cluster.gateway import Gateway, _Reply, _Request, _why_no_connection, connect
from homespun.cluster.tls import tls_contexts
from homespun.errors import InputError
from homespun.version import __version__

CODE = Code.new()


class Note(BaseModel):
    text: str


@pytest.fixture
def heard():
    """The messages that have reached the echo service."""
    return []


@pytest.fixture
def gateway(heard):
    def echo(connection):
        while True:
            heard.append(connection.receive_bytes(limit=2**20))
            connection.send_bytes(heard[-1])

    with Gateway(closed_port(), CODE) as gateway:
        gateway.serve("echo", echo)
        yield gateway


def check_echo(address, text="hello", code=CODE):
    with connect(address, code, "echo") as connection:
        connection.send_json(Note(text=text))
        assert connection.receive_json(Note, limit=2**20).text == text


def stranger_context():
    """A client that accepts any server."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def framed(message):
    data = message.model_dump_json().encode()
    return LENGTH.pack(len(data)) + data


def read_to_the_end(tcp):
    tcp.settimeout(30)
    received = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while data := tcp.recv(2**16):
            received += data
    return received


@contextlib.contextmanager
def other_program(answer):
    """A server that is no gateway. It calls `answer` with its one connection."""

    def serve():
        with listener.accept()[0] as tcp, contextlib.suppress(OSError):
            answer(tcp)

    with socket.create_server(LOOPBACK) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield Address(*listener.getsockname())
        thread.join()


def test_a_code_has_160_bits_and_does_not_show_itself():
    codes = [Code.new().reveal() for _ in range(100)]
    assert len(set(codes)) == 100
    assert {len(code) for code in codes} == {32}
    assert len(set("".join(codes))) == 32
    assert CODE.reveal() not in f"{CODE} {CODE!r} {[CODE]}"


def test_case_dashes_and_a_zero_for_an_o_do_not_matter():
    code = Code.parse("OI23" * 8)
    assert Code.parse(" " + "-".join(["oi23"] * 8) + "\n") == code
    with Gateway(closed_port(), code) as gateway, pytest.raises(NotServed):  # It is said only to one who has the code.
        connect(gateway.address, Code.parse("0123" * 8), "anything")


@pytest.mark.parametrize("text", ["", "SECRET" * 5, "SECRET" * 6 + "!", "SECRET" * 6 + "é", "SECRET" + "-" * 32])
def test_a_bad_code_is_refused_without_being_quoted(text):
    with pytest.raises(InputError, match=r"^HOMESPUN_CODE (needs at least 32|may have only)") as error:
        Code.from_environment({"HOMESPUN_CODE": text})
    assert "SECRET" not in str(error.value)


def test_the_environment_may_give_a_code():
    assert Code.from_environment({}) is None
    assert Code.from_environment({"HOMESPUN_CODE": CODE.reveal().lower()}) == CODE


def test_the_key_is_on_disk_only_encrypted_and_only_for_a_moment(monkeypatch):
    written = []
    write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: written.append((path, data)) or write_bytes(path, data))
    tls_contexts(Code.new())
    [(path, pem)] = written
    assert b"BEGIN ENCRYPTED PRIVATE KEY" in pem
    assert not path.exists()


def test_messages_arrive_whole_and_never_in_the_clear(gateway):
    with Wiretap(gateway.address) as tap:
        check_echo(tap.address, "learning_rate" * 50_000)
        capture = tap.capture()
    assert len(capture) > 2 * 650_000
    for secret in ["learning_rate", "version", "service", "homespun", CODE.reveal()]:
        assert secret.encode() not in capture


def test_a_session_is_tls_13_and_cannot_be_resumed(gateway):
    with tls_contexts(CODE).client.wrap_socket(socket.create_connection(gateway.address)) as tls:
        tls.sendall(framed(_Request(version=__version__, service="echo")))
        assert tls.recv(100)  # A ticket would have come before this.
        assert tls.version() == "TLSv1.3"
        assert not tls.session.has_ticket

    older = stranger_context()
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        older.wrap_socket(socket.create_connection(gateway.address))


@pytest.mark.parametrize("has_another_code", [False, True])
def test_a_stranger_gets_a_certificate_that_says_nothing_and_no_more(gateway, heard, has_another_code):
    context = stranger_context()
    if has_another_code:
        context = tls_contexts(Code.new()).client
        context.verify_mode = ssl.CERT_NONE
    with context.wrap_socket(socket.create_connection(gateway.address)) as tls:
        certificate = x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))
        with contextlib.suppress(OSError):
            tls.sendall(framed(_Request(version=__version__, service="echo")) + framed(Note(text="let me in")))
        assert read_to_the_end(tls) == b""
    assert heard == []
    assert certificate.subject.rfc4514_string() == "CN=-"
    assert len(certificate.extensions) == 0
    assert (certificate.not_valid_before_utc.year, certificate.not_valid_after_utc.year) == (1970, 9999)
    check_echo(gateway.address)


def test_a_replay_reaches_no_service(gateway, heard):
    with Wiretap(gateway.address) as tap:
        check_echo(tap.address, "stop the run")
    with socket.create_connection(gateway.address) as tcp:
        tcp.sendall(tap.sent[0])
        read_to_the_end(tcp)
    assert len(heard) == 1

    # Nor can the recorded answers pose as the gateway.
    def replay_answers(tcp):
        tcp.recv(2**16)
        tcp.sendall(tap.answered[0])
        read_to_the_end(tcp)

    with other_program(replay_answers) as address, pytest.raises(NotHomespun):
        connect(address, CODE, "echo")


def test_a_call_that_is_turned_back_to_its_own_gateway_is_not_served(gateway):
    with Wiretap(gateway.address) as mirror:
        with pytest.raises(NotServed):
            gateway.connect(mirror.address, "echo")
        with Gateway(closed_port(), CODE) as other:
            other.connect(mirror.address, "echo").close()


def test_a_wrong_code_is_named_on_both_sides_but_only_once(gateway, caplog):
    wrong = Code.new()
    for _ in range(3):
        with pytest.raises(WrongCode, match=f"The code is wrong for {gateway.address}") as error:
            connect(gateway.address, wrong, "echo")
    assert error.value.status == 2
    check_echo(gateway.address)
    assert caplog.messages == ["Turned away a connection from 127.0.0.1: it has another code."]


def test_a_host_without_a_code_is_named(gateway, caplog):
    with contextlib.closing(http.client.HTTPConnection(*gateway.address)) as plain, pytest.raises(OSError):
        plain.request("POST", "/", b"{}")
        plain.getresponse()
    assert "set HOMESPUN_CODE there too" in caplog.text


def test_many_strangers_get_only_a_few_lines(gateway, caplog):
    for number in range(100):
        gateway._acceptor.report(f"127.0.0.{number}", "it has another code")
    assert len(caplog.messages) == handshakes.MAX_REPORTS
    assert "in silence" in caplog.messages[-1]


def test_idle_strangers_are_limited_in_number_and_time_and_starve_nobody(gateway, monkeypatch, caplog):
    monkeypatch.setattr(handshakes, "MAX_HANDSHAKES", 8)
    threads = threading.active_count()
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(socket.create_connection(gateway.address)) for _ in range(40)]
        assert all(is_closed(tcp) for tcp in crowd[:32])
        assert threading.active_count() <= threads
        check_echo(gateway.address)

        monkeypatch.setattr(handshakes, "HANDSHAKE_SECONDS", 0.1)
        slow = stack.enter_context(socket.create_connection(gateway.address))
        slow.sendall(b"\x16\x03")  # The start of a handshake.
        assert is_closed(slow)
    assert caplog.messages == []


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has many loopback addresses")
def test_a_crowd_from_one_address_does_not_push_out_a_slow_peer_from_another(gateway, monkeypatch):
    monkeypatch.setattr(handshakes, "MAX_HANDSHAKES", 8)
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(socket.create_connection(gateway.address))
        crowd = [
            stack.enter_context(socket.create_connection(gateway.address, source_address=("127.0.0.2", 0)))
            for _ in range(40)
        ]
        assert is_closed(crowd[30])
        with tls_contexts(CODE).client.wrap_socket(peer) as tls:
            tls.sendall(framed(_Request(version=__version__, service="echo")))
            assert tls.recv(100) == framed(_Reply(version=__version__, served=True))


def test_another_version_is_named_on_both_sides_and_is_not_served(gateway, caplog):
    with tls_contexts(CODE).client.wrap_socket(socket.create_connection(gateway.address)) as tls:
        tls.sendall(framed(_Request(version="9.9", service="echo")))
        assert read_to_the_end(tls) == framed(_Reply(version=__version__, served=False))
    assert f"it has Homespun 9.9, and this is {__version__}" in caplog.text

    def newer_gateway(tcp):
        with tls_contexts(CODE).server.wrap_socket(tcp, server_side=True) as tls:
            tls.recv(1000)
            tls.sendall(framed(_Reply(version="9.9", served=True)))

    message = f"has Homespun 9.9, and this machine has {__version__}"
    with other_program(newer_gateway) as address, pytest.raises(OtherVersion, match=message):
        connect(address, CODE, "echo")


def test_a_failed_call_says_why(gateway):
    with pytest.raises(Refused, match="nothing listens there"):
        connect(closed_port(), CODE, "echo")

    with other_program(read_to_the_end) as address, pytest.raises(TimedOut, match="did not answer"):
        connect(address, CODE, "echo", timeout=0.1)

    with other_program(lambda tcp: tcp.recv(2**16)) as address, pytest.raises(Unreachable, match="hung up"):
        connect(address, CODE, "echo")

    def web_server(tcp):
        tcp.recv(2**16)
        tcp.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    with other_program(web_server) as address, pytest.raises(NotHomespun, match="started without a code"):
        connect(address, CODE, "echo")

    gateway.stop_serving("echo")
    with pytest.raises(NotServed):
        connect(gateway.address, CODE, "echo")


@pytest.mark.parametrize("system", ["darwin", "linux"])
def test_no_route_on_a_mac_points_to_the_local_network_permission(monkeypatch, system):
    monkeypatch.setattr(sys, "platform", system)
    address = Address("127.0.0.1", 29500)
    error = _why_no_connection(OSError(errno.EHOSTUNREACH, "No route to host"), address, 10)
    assert isinstance(error, NoRoute)
    assert ("Privacy & Security > Local Network" in str(error)) == (system == "darwin")
    assert "firewall lets in TCP port 29500" in str(_why_no_connection(TimeoutError(), address, 10))


def test_a_message_that_is_too_long_or_of_another_form_ends_the_connection(gateway):
    with connect(gateway.address, CODE, "echo") as connection:
        connection.send_bytes(b"x" * 101)
        with pytest.raises(BadMessage, match="101 bytes, where 100 are allowed"):
            connection.receive_bytes(limit=100)
        with pytest.raises(Disconnected):
            connection.send_bytes(b"")

    for data in [b"\x1b[2J", b'{"text": ["\\u001b[2J"]}', b"[" * 50_000]:
        with connect(gateway.address, CODE, "echo") as connection:
            connection.send_bytes(data)
            with pytest.raises(BadMessage, match=r"^127.0.0.1 sent a message that is no Note \(\w+\)\.$"):
                connection.receive_json(Note)

    with tls_contexts(CODE).client.wrap_socket(socket.create_connection(gateway.address)) as tls:
        tls.sendall(LENGTH.pack(2**60))
        assert read_to_the_end(tls) == b""


def test_silence_and_closing_both_free_a_waiting_thread(gateway):
    with connect(gateway.address, CODE, "echo") as connection:
        connection.timeout = 0.05
        with pytest.raises(Disconnected, match="did not answer"):
            connection.receive_bytes(limit=1)

    for close in [lambda connection: connection.close(), lambda connection: gateway.close()]:
        with connect(gateway.address, CODE, "echo") as connection, ThreadPoolExecutor() as pool:
            waiting = pool.submit(connection.receive_bytes, 1)
            wait_until(lambda: connection._in_use)
            close(connection)
            assert isinstance(waiting.exception(timeout=10), Disconnected)
    with pytest.raises(Refused):
        connect(gateway.address, CODE, "echo")


def test_the_default_port_gives_way_to_a_free_one_but_a_chosen_port_does_not(monkeypatch):
    default = closed_port()
    monkeypatch.setattr(gateway_module, "DEFAULT_PORT", default.port)
    with Gateway(LOOPBACK, CODE) as first, Gateway(LOOPBACK, CODE) as second:
        assert first.address == default != second.address
        with pytest.raises(InputError, match=f"Cannot listen on {default}: the port is in use"):
            Gateway(default, CODE)


def test_a_gateway_on_every_interface_names_one_that_others_can_use(monkeypatch):
    monkeypatch.setattr(gateway_module, "_listen", lambda address: socket.create_server(LOOPBACK))
    monkeypatch.setattr(gateway_module, "lan_ip", lambda: "192.168.1.5")
    with Gateway(Address("0.0.0.0", 0), CODE) as gateway:
        assert gateway.address.ip == "192.168.1.5"
