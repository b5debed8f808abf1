"""Bounds on the memory and the time that clients can take from the server."""

import asyncio
import logging
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from homespun.serving.openai_api.errors import ApiError
from homespun.units import size

MAX_BODY_BYTES = 32_000_000  # several photographs in base64
MAX_HELD_BYTES = 256_000_000  # of all open requests' bodies together
BODY_SECONDS = 120.0  # for a whole body to arrive
IDLE_SECONDS = 30.0  # for a request's headers to arrive, and for a client to go on reading its response
SHUTDOWN_SECONDS = 1.0  # for open responses to end, once the server stops

# uvicorn would warn of each client that offers HTTP/2 or tries TLS, and advise installing WebSockets.
connection_log = logging.getLogger(__name__)
connection_log.setLevel(logging.ERROR)


class BoundedBodies:
    """ASGI middleware that reads a request's whole body before its route runs.

    Starlette's own limit answers in plain text, which OpenAI's clients cannot read, and has no deadline and no total.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()
        try:
            await self._read(Request(scope, receive), body)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass  # nobody is left to answer
        else:
            await self.app(scope, _replaying(body, receive), _taking_turns(send))
        finally:
            self.held_bytes -= len(body)

    async def _read(self, request: Request, body: bytearray) -> None:
        _require_small(int(request.headers.get("content-length", 0)))  # h11 has refused any that is not a number
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    _require_small(len(body) + len(chunk))  # a chunked body declares no length
                    if self.held_bytes + len(chunk) > MAX_HELD_BYTES:
                        message = "The server holds too many large requests. Try again shortly."
                        raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
                    body += chunk
                    self.held_bytes += len(chunk)
        except TimeoutError:
            message = f"The request's body did not arrive within {BODY_SECONDS:g} seconds."
            raise ApiError(408, message, code="request_timeout", headers={"Connection": "close"}) from None


def _require_small(length: int) -> None:
    if length > MAX_BODY_BYTES:
        message = f"The request is larger than {size(MAX_BODY_BYTES)}. Send fewer or smaller images, or less text."
        raise ApiError(413, message, code="request_too_large")


def _replaying(body: bytearray, receive: Receive) -> Receive:
    """Gives the body that was read. After that, `receive` tells a route when its client hangs up."""
    is_given = False

    async def replay() -> Message:
        nonlocal is_given
        if is_given:
            return await receive()
        is_given = True
        return {"type": "http.request", "body": bytes(body), "more_body": False}

    return replay


def _taking_turns(send: Send) -> Send:
    """uvicorn's `send` seldom waits. A stream with a backlog would keep the loop, and not see that its client left."""

    async def send_and_yield(message: Message) -> None:
        await send(message)
        if message.get("more_body"):
            await asyncio.sleep(0)

    return send_and_yield


class Connection(H11Protocol):
    """uvicorn's HTTP connection, which by itself waits for ever for a request's headers and for a stalled reader."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        self.logger = connection_log
        super().connection_made(transport)
        self._restart_timer()

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def shutdown(self) -> None:
        super().shutdown()
        # To a route this is a client that hangs up, so it ends in its usual way.
        self.loop.call_later(SHUTDOWN_SECONDS, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _restart_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        """A client that waits for the server may do so for as long as it likes."""
        has_request = self.cycle is not None and not self.cycle.response_complete
        if self.flow.write_paused or not has_request:
            self.transport.abort()
