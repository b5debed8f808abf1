"""From the pool's tokens to a response, whole or as a stream of chunks. The two routes differ only in their choices."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from homespun.serving.openai_api.errors import as_api_error
from homespun.serving.openai_api.parameters import GenerationRequest
from homespun.serving.openai_api.wire import LAST_EVENT, Json, event
from homespun.serving.pool import AnswerStream, Piece


class Choice(Protocol):
    """One answer. Its methods give entries of `choices`: for the chunks of a stream, or for a whole response."""

    finish_reason: str | None
    tokens: int
    reasoning_tokens: int

    def start(self) -> list[Json]: ...

    def add(self, piece: Piece) -> list[Json]: ...

    def whole(self) -> Json: ...


class Kind(NamedTuple):
    """What a route calls its responses."""

    id_prefix: str
    whole: str
    chunk: str


class PromptAnswers(NamedTuple):
    stream: AnswerStream
    choices: Sequence[Choice]  # in the order of the stream's samplers


@dataclass
class Generation:
    """A request that the pool has accepted."""

    request: GenerationRequest
    kind: Kind
    prompts: list[PromptAnswers]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    async def whole(self) -> Json:
        async for _ in self._chunk_choices():
            pass
        choices = [choice.whole() for choice in self._choices]
        return self._response(self.kind.whole, choices) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """The status has been sent by now, so a failure becomes the last event."""
        includes_usage = self.request.stream_options.include_usage
        no_usage_yet = {"usage": None} if includes_usage else {}
        try:
            async for choice in self._chunk_choices():
                yield event(self._response(self.kind.chunk, [choice]) | no_usage_yet)
        except Exception as error:
            yield event(as_api_error(error).body())
            return
        if includes_usage:
            yield event(self._response(self.kind.chunk, []) | {"usage": self._usage()})
        yield LAST_EVENT

    @property
    def _choices(self) -> list[Choice]:
        return [choice for prompt in self.prompts for choice in prompt.choices]

    async def _chunk_choices(self) -> AsyncIterator[Json]:
        for choice in self._choices:
            for entry in choice.start():
                yield entry
        # All the prompts are being answered. The pieces of the later ones wait in their streams.
        for stream, choices in self.prompts:
            async for piece in stream:
                choice = choices[piece.index]
                for entry in choice.add(piece):
                    yield entry
                if choice.finish_reason and not piece.finish_reason:  # it has made its one tool call
                    stream.cancel(piece.index)

    def _response(self, object_name: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.kind.id_prefix}-{self.id}",
            "object": object_name,
            "created": self.created,
            "model": self.request.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        prompt_tokens = sum(prompt.stream.prompt_tokens for prompt in self.prompts)
        completion_tokens = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in self._choices)},
        }
