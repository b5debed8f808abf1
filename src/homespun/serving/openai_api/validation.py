"""From a request's body to a pydantic model, or to one error that names the parameter at fault."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, FailFast, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from homespun.errors import did_you_mean
from homespun.input_limits import TOO_DEEP, too_deep
from homespun.serving.openai_api.errors import ApiError, invalid, unsupported
from homespun.serving.openai_api.wire import Json

MAX_SHOWN_KEY = 100  # characters

Item = TypeVar("Item")
Array = Annotated[list[Item], FailFast()]  # pydantic would otherwise keep an error for each of a million items


class Parameters(BaseModel):
    """A JSON object in a request. It converts no types and takes no unknown keys, and null means the default."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it should be an object")
        fields = cls.model_fields
        return {
            key: value
            for key, value in given.items()
            if value is not None or (key in fields and fields[key].is_required())
        }


Model = TypeVar("Model", bound=Parameters)


def only(*neutral: object, because: str) -> AfterValidator:
    """For a parameter of OpenAI's that is refused, except with the values that ask for nothing."""

    def check(value: object) -> object:
        if value not in neutral:
            raise PydanticCustomError("unsupported", "{reason}", {"reason": because})
        return value

    return AfterValidator(check)


def parse_body(body: bytes) -> Json:
    """Unlike Python's own parser, pydantic's refuses lone surrogates, and its recursion is bounded."""
    try:
        value = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body should be a JSON object.", code="invalid_json")
    if too_deep(value):
        raise ApiError(400, f"The body is {TOO_DEEP}.", code="invalid_json")
    return value


def validate(model: type[Model], given: Json) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise _as_refusal(first, model) from None


def _as_refusal(error: ErrorDetails, model: type[Parameters]) -> ApiError:
    param = _param_name(error["loc"])
    match error["type"]:
        case "missing":
            return ApiError(400, f"`{param}` is missing.", param=param, code="missing_required_parameter")
        case "extra_forbidden":
            hint = did_you_mean(param, model.model_fields) if len(error["loc"]) == 1 else ""
            return ApiError(400, f"`{param}` is not a known parameter.{hint}", param=param, code="unknown_parameter")
        case "unsupported":
            return unsupported(param, error["msg"])
    reason = error["msg"].removeprefix("Value error, ")
    return invalid(param, f"{reason[0].lower()}{reason[1:]}.")


def _param_name(location: Sequence[int | str]) -> str:
    """As in `messages[2].content`."""
    steps = [f"[{step}]" if isinstance(step, int) else f".{step[:MAX_SHOWN_KEY]}" for step in location]
    return "".join(steps).removeprefix(".")
