"""JSON and server-sent events, as they go over the wire."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

LAST_EVENT = "data: [DONE]\n\n"


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_to_json(value), status, headers, media_type="application/json")


def event(value: Json) -> str:
    return f"data: {_to_json(value)}\n\n"


def _to_json(value: Json) -> str:
    """In ASCII, since some clients split a stream into lines at characters such as U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
