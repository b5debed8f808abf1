"""Errors in the shape that OpenAI's clients read."""

import logging
from collections.abc import Mapping

from starlette.responses import Response

from homespun.errors import HomespunError, InputError
from homespun.serving.openai_api.wire import Json, json_response
from homespun.serving.refusals import ModelUnavailable, NoMemory, PromptTooLong, QueueFull, UnknownModel

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 1


class ApiError(Exception):
    """A request that is refused or has failed. `param` names the parameter at fault, and `code` is for programs."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> Json:
        return {"error": {"message": str(self), "type": self._type, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)

    @property
    def _type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return "rate_limit_error" if self.status == 429 else "invalid_request_error"


def error_response(
    status: int, message: str, *, code: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return ApiError(status, message, code=code, headers=headers).response()


def invalid(param: str, reason: str) -> ApiError:
    return ApiError(400, f"`{param}` is not valid: {reason}", param=param, code="invalid_value")


def unsupported(param: str, reason: str) -> ApiError:
    """For what OpenAI would accept, and this server or this model cannot honour."""
    return ApiError(400, f"`{param}` cannot be honoured: {reason}", param=param, code="unsupported_parameter")


def as_api_error(error: Exception, prompt_param: str | None = None) -> ApiError:
    """`prompt_param` is the route's name for its prompt. An error that nobody expected is logged, and not shown."""
    message = str(error)
    match error:
        case ApiError():
            return error
        case UnknownModel():
            return ApiError(404, message, param="model", code="model_not_found")
        case PromptTooLong():
            return ApiError(400, message, param=prompt_param, code="context_length_exceeded")
        case QueueFull():
            headers = {"Retry-After": str(RETRY_AFTER_SECONDS)}
            return ApiError(429, message, code="rate_limit_exceeded", headers=headers)
        case NoMemory():
            return ApiError(503, message, code="insufficient_memory")
        case ModelUnavailable():
            return ApiError(503, message, code="model_unavailable")
        case InputError():
            return ApiError(400, message, param=prompt_param, code="invalid_prompt")
        case HomespunError():
            return ApiError(500, message, code="generation_failed")
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed, and has logged why.", code="internal_error")
