"""The ASGI application: OpenAI's API under /v1, the page's JSON under /api, and the page itself at /."""

import logging
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from homespun.serving import openai_api, run_api
from homespun.serving.catalog import Catalog
from homespun.serving.guard import Guard
from homespun.serving.limits import BoundedBodies
from homespun.serving.openai_api import error_response
from homespun.serving.page_files import page_routes
from homespun.serving.pool import ModelPool

log = logging.getLogger(__name__)


def create_app(catalog: Catalog, pool: ModelPool, api_key: str | None = None) -> ASGIApp:
    page = page_routes()
    app = Starlette(
        routes=[
            Mount("/v1", routes=openai_api.routes(pool)),
            Mount("/api", Router(run_api.routes(catalog), redirect_slashes=False)),
            *page,
        ],
        middleware=[Middleware(ReportFailures)],
        exception_handlers={HTTPException: _http_error},
    )
    app.router.redirect_slashes = False  # a redirect would be built from the request's own Host header
    # The guard is outermost, so a request that it refuses is never read, and every response gets its headers.
    return Guard(BoundedBodies(app), {route.path for route in page}, api_key)


async def _http_error(request: Request, error: Exception) -> Response:
    """An unknown path or method, in the same shape as every other error."""
    assert isinstance(error, HTTPException)
    message = error.detail
    if error.status_code == 404:
        message += ". The page is at /, and the OpenAI API's routes are under /v1, as in /v1/chat/completions."
    return error_response(error.status_code, message, headers=error.headers)


@dataclass
class ReportFailures:
    """ASGI middleware that turns a route's unexpected exception into one warning and a response of status 500."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        except Exception as error:
            log.warning("%s %r failed: %r", scope["method"], scope["path"], error, exc_info=True)
            if not has_begun:  # otherwise uvicorn cuts the connection, which tells the client
                message = "The server failed unexpectedly. Its log has the cause."
                await error_response(500, message)(scope, receive, send)
