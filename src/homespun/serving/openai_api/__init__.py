"""OpenAI's API for models, chat completions and completions."""

from typing import Any

from starlette.routing import BaseRoute

from homespun.serving.openai_api.errors import error_response

__all__ = ["error_response", "routes"]


def routes(pool: Any) -> list[BaseRoute]:
    """To be mounted under /v1."""
    return []
