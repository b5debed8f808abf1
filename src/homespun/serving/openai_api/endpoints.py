"""The routes under /v1, and the life of a request that generates: it ends when its client hangs up."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from homespun.serving.catalog import ListedModel
from homespun.serving.openai_api.chat import start_chat
from homespun.serving.openai_api.completions import start_completion
from homespun.serving.openai_api.errors import as_api_error, error_response
from homespun.serving.openai_api.responses import Generation
from homespun.serving.openai_api.validation import parse_body
from homespun.serving.openai_api.wire import Json, json_response
from homespun.serving.pool import ModelPool
from homespun.serving.refusals import UnknownModel

METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
STREAM_HEADERS = {"X-Accel-Buffering": "no"}  # nginx, as a proxy, would otherwise hold the chunks back


def routes(pool: ModelPool) -> list[BaseRoute]:
    """To be mounted under /v1."""

    # Starlette calls plain functions on other threads, so these two may read the disk.
    def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [_describe(model) for model in pool.catalog.models().values()]})

    def retrieve_model(request: Request) -> Response:
        try:
            return json_response(_describe(pool.catalog.model(request.path_params["name"])))
        except UnknownModel as error:
            return as_api_error(error).response()

    known = [
        Route("/models", list_models),
        Route("/models/", list_models),
        Route("/models/{name:path}", retrieve_model),
        Route("/chat/completions", GeneratingEndpoint(pool, start_chat, "messages"), methods=["POST"]),
        Route("/completions", GeneratingEndpoint(pool, start_completion, "prompt"), methods=["POST"]),
    ]

    async def refuse(request: Request) -> Response:
        path = "/" + request.path_params["path"]
        for route in known:
            if route.path_regex.match(path):
                allowed = ", ".join(sorted(route.methods or ()))
                message = f"/v1{path:.200} takes {allowed}, and not {request.method}."
                return error_response(405, message, code="method_not_allowed", headers={"Allow": allowed})
        message = f"There is no /v1{path:.200}. This server has /v1/models, /v1/chat/completions and /v1/completions."
        return error_response(404, message, code="unknown_url")

    return [*known, Route("/{path:path}", refuse, methods=METHODS)]


def _describe(model: ListedModel) -> Json:
    """OpenAI's fields, and three of our own."""
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.created),
        "owned_by": "homespun",
        "base": model.base,
        "chat": model.chat,
        "reads_images": model.reads_images,
    }


@dataclass(frozen=True, eq=False)
class GeneratingEndpoint:
    """An ASGI app. Starlette notices a hang-up only in a streaming response, and a client may leave before that."""

    pool: ModelPool
    start: Callable[[ModelPool, Json, ExitStack], Awaitable[Generation]]
    prompt_param: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(body, scope, receive, send))
            watching = tasks.create_task(_wait_for_hang_up(receive))
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
            answering.cancel()
            watching.cancel()

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """However this ends, `resources` frees the request's places in the pool and removes its images."""
        with ExitStack() as resources:
            response = await self._response(body, resources)
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)
                return
        await response(scope, receive, send)

    async def _response(self, body: bytes, resources: ExitStack) -> Response:
        try:
            generation = await self.start(self.pool, await asyncio.to_thread(parse_body, body), resources)
            if generation.request.stream:
                return StreamingResponse(generation.events(), headers=STREAM_HEADERS, media_type="text/event-stream")
            return json_response(await generation.whole())
        except Exception as error:
            return as_api_error(error, self.prompt_param).response()


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
