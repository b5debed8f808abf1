"""Who may call the server, and how much of its memory and time a client can take."""

import contextlib
import errno
import http.client
import json
import logging
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

import openai
import pytest
from serving_support import client_of, serving, wait_until

import homespun
from homespun.serving import limits
from homespun.serving.address import KEY_VARIABLE, listen, url_of
from homespun.serving.guard import names_loopback

KEY = "warp-and-weft"
JSON = {"Content-Type": "application/json"}
CHAT = "/v1/chat/completions"
ASK_FOR_NOTHING = json.dumps({"model": "none", "messages": [{"role": "user", "content": "Who?"}]})


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def refusal(self):
        return self.status, json.loads(self.body)["error"]["code"]


def call(server, path, headers=None, body=None, method=None):
    """http.client sends a path and headers exactly as they are given."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def connect(server):
    url = urlsplit(server.url)
    return socket.create_connection((url.hostname, url.port), timeout=30)


def start_post(connection, length):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
    connection.sendall(f"{head}\r\n\r\n".encode())


def read_reply(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def open_connections(server):
    return len(server._uvicorn.server_state.connections)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("no-runs")) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("no-runs"), api_key=KEY) as server:
        yield server


@pytest.mark.parametrize("host", ["localhost", "LocalHost:9", "127.0.0.1:8000", "127.8.0.1", "[::1]", "[::1]:8000"])
def test_the_names_of_loopback(host):
    assert names_loopback(host)


@pytest.mark.parametrize(
    "host",
    [
        *("", "other.test", "localhost.other.test", "127.0.0.1.other.test:8000", "localhost:80@other.test"),
        *("other.test:80:localhost", "0.0.0.0:8000", "192.0.2.1", "[2001:db8::1]", "[localhost]", "::1"),
    ],
)
def test_other_names_are_not_loopback(host):
    assert not names_loopback(host)


@pytest.mark.parametrize("path", ["/", "/api/runs", "/v1/models"])
def test_a_site_that_points_its_name_at_loopback_is_refused(server, path):
    assert call(server, path).status == 200
    rebound = {"Host": "other.test:8000", "Origin": "http://other.test:8000", "Sec-Fetch-Site": "same-origin"}
    assert call(server, path, rebound).refusal == (403, "host_not_allowed")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},  # another program on this machine
        {"Sec-Fetch-Site": "cross-site"},  # a script or an image, which sends no Origin
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_other_pages_cannot_call_it(server, keyed, headers):
    with_key = headers | JSON | {"Authorization": f"Bearer {KEY}"}
    for each in (server, keyed):
        replies = [
            call(each, "/api/runs", with_key),
            call(each, "/api/stop", with_key, '{"run": "run"}'),
            call(each, CHAT, with_key | {"Access-Control-Request-Method": "POST"}, method="OPTIONS"),
        ]
        for reply in replies:
            assert reply.refusal == (403, "origin_not_allowed")
            assert not [name for name in reply.headers if name.lower().startswith("access-control")]


def test_its_own_page_can_call_it_also_through_a_tunnel(server):
    for host in (urlsplit(server.url).netloc, "localhost:9000"):
        own = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
        assert call(server, CHAT, own | JSON, ASK_FOR_NOTHING).refusal == (404, "model_not_found")


def test_a_link_opens_the_page_but_a_frame_does_not(server):
    assert call(server, "/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).status == 200
    assert call(server, "/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}).status == 403


@pytest.mark.parametrize(
    "media_type", ["text/plain", "application/x-www-form-urlencoded", "text/plain;application/json"]
)
def test_what_a_form_can_send_is_refused(server, media_type):
    for path in (CHAT, "/api/stop"):
        assert call(server, path, {"Content-Type": media_type}, "{}").refusal == (415, "unsupported_media_type")


def test_json_may_name_its_charset(server):
    reply = call(server, CHAT, {"Content-Type": "Application/JSON; charset=utf-8"}, ASK_FOR_NOTHING)
    assert reply.refusal == (404, "model_not_found")


def test_every_response_forbids_sniffing_framing_and_foreign_scripts(server):
    replies = [call(server, path) for path in ("/", "/api/runs", "/v1/models", "/nothing")]
    replies.append(call(server, "/", {"Host": "other.test"}))
    for reply in replies:
        policy = reply.headers["Content-Security-Policy"].split("; ")
        assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert replies[1].headers["Cache-Control"] == "no-store"


def test_all_but_the_pages_files_need_the_key(keyed):
    assert [call(keyed, path).status for path in ("/", "/plotly.min.js")] == [200, 200]
    for path in ("/api/runs", "/v1/models", f"/v1/models?api_key={KEY}", "//api/runs", "/./api/runs", "/nothing"):
        assert call(keyed, path).refusal == (401, "invalid_api_key")
    for wrong in ("Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", KEY, "Bearer café"):
        reply = call(keyed, "/api/runs", {"Authorization": wrong})
        assert reply.status == 401
        assert KEY[:-1].encode() not in reply.body

    assert client_of(keyed, KEY).models.list().data == []
    with pytest.raises(openai.AuthenticationError):
        client_of(keyed, "wrong").models.list()


def test_with_a_key_it_answers_to_any_name(keyed):
    headers = {"Host": "loom.test", "Origin": "https://loom.test", "Authorization": f"bearer {KEY}"}
    assert call(keyed, "/api/runs", headers).status == 200


@pytest.fixture
def asked_addresses(monkeypatch):
    """Where the server asks to listen. It gets loopback all the same, and no name is looked up."""
    asked = []
    create_server, getaddrinfo = socket.create_server, socket.getaddrinfo

    def on_loopback(address, family):
        asked.append(address[0])
        if address[0] == "192.0.2.9":
            raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        return create_server(("127.0.0.1", 0))

    def look_up(host, port, *arguments, **options):
        known = {"loom.test": ["192.0.2.1"], "localhost": ["::1", "127.0.0.1"]}
        return [entry for ip in known.get(host, [host]) for entry in getaddrinfo(ip, port, flags=socket.AI_NUMERICHOST)]

    monkeypatch.setattr(socket, "create_server", on_loopback)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    return asked


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "[::]", "192.0.2.1", "loom.test"])
def test_any_address_but_loopback_needs_a_key(cli, asked_addresses, monkeypatch, host):
    monkeypatch.setenv(KEY_VARIABLE, "")  # an empty one is none
    status, out, err = cli("serve", "--host", host, "--port", 0)
    assert (status, out, asked_addresses) == (2, "", [])
    assert KEY_VARIABLE in err


def test_the_environments_key_opens_other_addresses_with_a_warning(asked_addresses, monkeypatch, caplog):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with caplog.at_level(logging.DEBUG), serving(host="0.0.0.0") as server:
        assert call(server, "/api/runs").status == 401
        assert call(server, "/api/runs", {"Authorization": f"Bearer {KEY}"}).status == 200
    assert asked_addresses == ["0.0.0.0"]
    assert "not encrypted" in caplog.text
    assert KEY not in caplog.text + repr(server)


@pytest.mark.parametrize("options", [{}, {"host": "localhost"}])
def test_it_listens_on_loopback_by_default(asked_addresses, options):
    homespun.serve(**options).close()
    assert asked_addresses == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": ""}, "one or more ASCII characters"),
        ({"api_key": "secret words"}, "without spaces"),
        ({"host": "localhost:8000"}, "with no port"),
        ({"host": "192.0.2.9", "api_key": KEY}, "not an address of this machine"),
        ({"port": 65536}, "port cannot be 65536"),
    ],
)
def test_a_bad_address_or_key_is_refused(asked_addresses, options, message):
    with pytest.raises(homespun.InputError, match=message) as refusal:
        serving(**options)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("family", "ip", "url"),
    [(socket.AF_INET, "0.0.0.0", "http://127.0.0.1:80"), (socket.AF_INET6, "::", "http://[::1]:80")],
)
def test_the_url_is_one_that_a_browser_opens(family, ip, url):
    listener = type("Listener", (), {"family": family, "getsockname": lambda self: (ip, 80)})()
    assert url_of(listener) == url


def test_small_writes_are_not_held_back():
    with listen("127.0.0.1", 0, has_key=False) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_only_the_pages_own_files_are_served(server):
    script = call(server, "/plotly.min.js")
    assert script.headers["Content-Type"].startswith("text/javascript")
    assert b"plotly.js" in script.body[:100]
    assert call(server, "/plotly.min.js", {"If-None-Match": script.headers["ETag"]}).status == 304
    for path in ("/../guard.py", "/%2e%2e/guard.py", "/..\\guard.py", "/index.html/", "/api/runs/"):
        assert call(server, path).status == 404


def test_a_missing_v1_is_explained(server):
    reply = call(server, "/chat/completions", JSON, ASK_FOR_NOTHING)
    assert reply.status == 404
    assert b"/v1/chat/completions" in reply.body


def test_an_unexpected_failure_is_one_warning_and_a_500(server, monkeypatch, caplog):
    monkeypatch.setattr("starlette.staticfiles.StaticFiles.file_response", lambda *arguments: 1 / 0)
    reply = call(server, "/")
    assert (reply.status, json.loads(reply.body)["error"]["type"]) == (500, "server_error")
    assert [record.getMessage() for record in caplog.records] == [
        "GET '/' failed: ZeroDivisionError('division by zero')"
    ]


def test_a_client_that_speaks_another_protocol_fills_no_log(server, caplog):
    assert call(server, "/v1/models", {"Connection": "Upgrade", "Upgrade": "h2c"}).status == 200
    with connect(server) as connection:
        connection.sendall(b"\x16\x03\x01 is how TLS begins\r\n\r\n")
        assert read_reply(connection).status == 400
    assert caplog.records == []


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with connect(server) as connection:
        start_post(connection, limits.MAX_BODY_BYTES + 1)
        assert read_reply(connection).refusal == (413, "request_too_large")


def test_the_official_client_reads_the_refusal_of_an_oversized_body(server):
    messages = [{"role": "user", "content": "x" * limits.MAX_BODY_BYTES}]
    with pytest.raises(openai.APIStatusError) as refusal:
        client_of(server).chat.completions.create(model="none", messages=messages)
    assert (refusal.value.status_code, refusal.value.code) == (413, "request_too_large")


def test_a_chunked_body_is_bounded_too(server, monkeypatch):
    chunks = [ASK_FOR_NOTHING.encode(), *[b" " * 100] * 9]
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", len(b"".join(chunks)))
    assert call(server, CHAT, JSON, iter(chunks)).refusal == (404, "model_not_found")
    assert call(server, CHAT, JSON, iter([*chunks, b" "])).refusal == (413, "request_too_large")


def test_all_bodies_together_are_bounded_until_their_clients_leave(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1000)
    bodies = server._uvicorn.config.app.app
    with connect(server) as connection:
        start_post(connection, 1000)
        connection.sendall(b" " * 990)
        wait_until(lambda: bodies.held_bytes == 990)
        reply = call(server, CHAT, JSON, ASK_FOR_NOTHING)
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert call(server, "/api/runs").status == 200
    wait_until(lambda: bodies.held_bytes == 0)
    assert call(server, CHAT, JSON, ASK_FOR_NOTHING).status == 404


def test_a_body_that_never_arrives_times_out(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    with connect(server) as connection:
        start_post(connection, 10)
        assert read_reply(connection).refusal == (408, "request_timeout")
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET / HTTP/1.1\r\nHost: local",
        b"GET /api/runs HTTP/1.1\r\nHost: localhost\r\n\r\nGET / HT",
        b"GET /plotly.min.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 8,  # more than the sockets' buffers hold
    ],
    ids=["silent", "half a request", "half a second request", "never reads"],
)
def test_a_stalled_client_is_dropped(monkeypatch, sent):
    with serving() as server:
        monkeypatch.setattr(limits, "IDLE_SECONDS", 0.3)
        with connect(server) as stalled:
            stalled.sendall(sent)
            with connect(server) as later, contextlib.suppress(ConnectionResetError):
                assert later.recv(1) == b""  # so the first one has been accepted too
            wait_until(lambda: open_connections(server) == 0, seconds=20)


def test_a_request_may_take_longer_than_a_stalled_client(server, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.5)
    with connect(server) as patient:
        start_post(patient, len(ASK_FOR_NOTHING))
        with connect(server) as silent, contextlib.suppress(ConnectionResetError):
            assert silent.recv(1) == b""
        patient.sendall(ASK_FOR_NOTHING.encode())
        assert read_reply(patient).refusal == (404, "model_not_found")
