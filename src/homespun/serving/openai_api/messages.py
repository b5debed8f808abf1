"""A request's messages, and the same in the form that training gives to a chat template."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from homespun.data.messages import IMAGE_MARK, Message, read_message
from homespun.serving.openai_api.errors import invalid
from homespun.serving.openai_api.images import ImageUrl
from homespun.serving.openai_api.validation import Array, Parameters, only

ROLES = ("system", "developer", "user", "assistant", "tool")
OLD_FUNCTIONS = "it is deprecated. Use `tool_calls`, and the role `tool`."


def _without_image_mark(text: str) -> str:
    if IMAGE_MARK in text:
        raise ValueError(f"it has the noncharacter U+{ord(IMAGE_MARK):X}, which is reserved")
    return text


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Text = Annotated[str, AfterValidator(_without_image_mark)]


class Part(Parameters):
    type: Annotated[str, only("text", "image_url", "refusal", because="the models read only `text` and `image_url`.")]
    text: Text | None = None
    refusal: Text | None = None
    image_url: ImageUrl | None = None
    prompt_cache_breakpoint: Annotated[Any, only(because="no prompt is kept after its request.")] = None

    @model_validator(mode="after")
    def _has_what_its_type_says(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type should have `{self.type}`, and nothing else")
        return self


class CalledFunction(Parameters):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the official client adds this copy to the messages that it returns


class EarlierCall(Parameters):
    id: str | None = None
    type: Annotated[str, only("function", because="only functions can be called.")] = "function"
    function: CalledFunction
    index: int | None = None  # left over from putting a stream's chunks together


class ChatMessage(Parameters):
    role: Annotated[str, only(*ROLES, because=f"the roles are {', '.join(ROLES)}.")]
    content: Annotated[Array[Part], BeforeValidator(_as_parts)] = Field(default_factory=list)
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Array[EarlierCall] = Field(default_factory=list)
    reasoning_content: Text | None = None
    reasoning: Text | None = None
    refusal: Text | None = None
    annotations: Annotated[Any, only([], because="a chat template has no place for them.")] = None
    audio: Annotated[Any, only(because="the models read only text and images.")] = None
    function_call: Annotated[Any, only(because=OLD_FUNCTIONS)] = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant":
            if self.tool_calls or self.reasoning_content or self.reasoning or self.refusal:
                raise ValueError("only the assistant's messages can have calls, reasoning or a refusal")
            if "content" not in self.model_fields_set:
                raise ValueError("it has no `content`")
        if self.role != "tool" and self.tool_call_id is not None:
            raise ValueError("only a tool's message can have a `tool_call_id`")
        if self.role != "user" and any(part.image_url for part in self.content):
            raise ValueError("only the user's messages can have images")
        return self


def read_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    """Each image becomes an IMAGE_MARK here, so no URL reaches the code that opens the images of training data."""
    converted = []
    for index, message in enumerate(messages):
        texts = [IMAGE_MARK if part.image_url else part.text or part.refusal or "" for part in message.content]
        fields = message.model_dump(exclude_none=True, exclude={"content", "refusal", "annotations"})
        try:
            converted.append(read_message(fields | {"content": "".join(texts) + (message.refusal or "")}))
        except ValueError as error:
            raise invalid(f"messages[{index}]", f"{error}.") from None
    return _with_results_in_order(converted)


def image_urls(messages: Sequence[ChatMessage]) -> Iterator[tuple[str, ImageUrl]]:
    """Each with the name of its parameter."""
    for index, message in enumerate(messages):
        for position, part in enumerate(message.content):
            if part.image_url:
                yield f"messages[{index}].content[{position}].image_url", part.image_url


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Clients may send results as they finish. Most templates write no ids, so only the order tells whose each is."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", []) if ordered else []
        positions = {call["id"]: position for position, call in enumerate(calls) if "id" in call}
        if are_results and all(result.get("tool_call_id") in positions for result in run):
            run.sort(key=lambda result: positions[result["tool_call_id"]])
        ordered += run
    return ordered
