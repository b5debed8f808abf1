"""Who may call the server. Every request passes here before any route sees it.

Loopback alone does not keep others out, because any page that the user has open can make the browser call it.
"""

import ipaddress
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from homespun.serving.openai_api import error_response

CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "connect-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
SECURITY_HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[^:]+))(?::\d+)?")


@dataclass(repr=False)  # which would show the key
class Guard:
    """ASGI middleware. `page_paths` hold nothing of the user's, so they load without the key. The page asks for it."""

    app: ASGIApp
    page_paths: Collection[str]
    api_key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-store")  # training data and answers stay off the browser's disk
            await send(message)

        respond = self._refusal(scope) or self.app
        await respond(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        is_page = scope["path"] in self.page_paths

        # Another site can point its own name at 127.0.0.1 (DNS rebinding), and its pages then count as ours. Such a
        # page has no key, so a server with one can answer to any name.
        if self.api_key is None and not names_loopback(headers.get("host", "")):
            message = "Without a key, this server answers only to localhost. Start it with one to use another name."
            return error_response(403, message, code="host_not_allowed")

        follows_link = is_page and scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        if _is_from_another_origin(headers) and not follows_link:
            return error_response(403, "Other web pages may not call this server.", code="origin_not_allowed")

        if self.api_key is not None and not is_page and not _has_key(headers, self.api_key):
            message = "The key is missing or wrong. Send the server's key in the header Authorization: Bearer KEY."
            return error_response(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

        # A browser sends JSON to another origin only after asking for leave, which this server never gives.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and media_type != "application/json":
            message = "Send the body as JSON, with the header Content-Type: application/json."
            return error_response(415, message, code="unsupported_media_type")
        return None


def names_loopback(host: str) -> bool:
    """Whether a Host header can only mean this machine. Any port will do, since an SSH tunnel may have its own."""
    match = HOST_HEADER.fullmatch(host.lower())
    if match is None:
        return False
    name = match["ipv6"] or match["name"]
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _is_from_another_origin(headers: Headers) -> bool:
    """Only browsers send these headers, and a page can change neither."""
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    host = headers.get("host", "").lower()
    own_origins = (f"http://{host}", f"https://{host}")  # a proxy in front may speak TLS
    return "origin" in headers and headers["origin"].lower() not in own_origins


def _has_key(headers: Headers, api_key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), api_key.encode())
