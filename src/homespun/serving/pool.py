"""The models that a server has loaded, behind an asyncio interface. One worker thread owns all their engines."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from homespun.backends.sampling import Sampled
from homespun.data.formats import Chat
from homespun.errors import InputError
from homespun.inference.completion import FinishReason
from homespun.inference.generator import EncodedPrompt, Generator, open_generator
from homespun.inference.sampler import Sampler
from homespun.inference.scheduler import Request, Scheduler
from homespun.loading.sources import open_base
from homespun.serving.catalog import Catalog
from homespun.serving.refusals import BadPrompt, ModelUnavailable, PromptTooLong, QueueFull

UNTIL_CONTEXT_ENDS = 2**31 - 1  # a Sampler's `max_tokens`, for a request that sets none
MAX_REQUESTS = 256  # answers that are being generated or are waiting


@dataclass(frozen=True)
class Placement:
    """As the flags of `homespun generate`."""

    device: str = "auto"
    precision: str = "auto"
    memory_limit: str | int | None = None
    offload: str = "auto"
    trusted: bool = False


class Piece(NamedTuple):
    """One new token of one answer."""

    index: int  # type: ignore[assignment]  # of the sampler
    text: str  # what the answer's text gains, which may be empty
    sampled: Sampled  # the token. It has log-probabilities unless `top_logprobs` was None
    finish_reason: FinishReason | None  # None unless this is the answer's last token


class AnswerStream:
    """The pieces of all the answers to one prompt. It must be closed, also if it is never read."""

    def __init__(self, prompt_ids: list[int], answers: int) -> None:
        self.prompt_ids = prompt_ids
        self.prompt_tokens = len(prompt_ids)
        self.closed = False
        self._unfinished = answers
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[Piece | Exception] = asyncio.Queue()

    def __aiter__(self) -> AsyncIterator[Piece]:
        return self

    async def __anext__(self) -> Piece:
        """Raises HomespunError if the model fails."""
        if not self._unfinished:
            raise StopAsyncIteration
        piece = await self._pieces.get()
        if isinstance(piece, Exception):
            raise piece
        self._unfinished -= piece.finish_reason is not None
        return piece

    def __enter__(self) -> "AnswerStream":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.closed = True

    def put(self, piece: Piece | Exception) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)


class ModelPool:
    def __init__(self, catalog: Catalog, placement: Placement = Placement(), max_requests: int = MAX_REQUESTS) -> None:
        self.catalog = catalog
        self._placement = placement
        self._max_requests = max_requests
        self._models: dict[str, tuple[Generator, Scheduler]] = {}
        self._answers: dict[Request, tuple[Scheduler, AnswerStream, Any, int]] = {}
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def requests(self) -> int:
        """How many answers are being generated or are waiting."""
        return len(self._answers)

    def load(self, name: str) -> None:
        """Load a model now. This blocks, and raises InputError."""
        self._call(lambda: self._open(name)).result()

    async def prompter(self, name: str) -> Generator:
        """For its `tokenizer`, `template` and `chat`."""
        return (await asyncio.wrap_future(self._call(lambda: self._open(name))))[0]

    async def generate(
        self,
        name: str,
        prompt: Chat | str | Sequence[int],
        samplers: Sequence[Sampler],
        thinking: bool | None = None,
        top_logprobs: int | None = None,
        answer_start: str = "",
    ) -> AnswerStream:
        """One answer for each sampler. A text or token ids are continued. It raises the errors of refusals.py.

        `answer_start` is appended to a chat's prompt, special tokens and all. It is not part of the pieces.
        """
        generator = await self.prompter(name)
        scheduler = self._models[name][1]
        if len(self._answers) + len(samplers) > self._max_requests:
            raise QueueFull("The server has too many requests. Try again in a moment.")
        try:
            generator.thinking = thinking
            if isinstance(prompt, Chat):
                encoded = generator._encode_chat(prompt)
                encoded.ids.extend(generator.template.backend.encode(answer_start).ids)
            else:
                encoded = generator._encode_text(prompt) if isinstance(prompt, str) else EncodedPrompt([*prompt], False)
        except Exception as error:
            raise BadPrompt(str(error)) from None
        try:
            generator.context.require_room(len(encoded.ids), "The prompt")
        except InputError as error:
            raise PromptTooLong(str(error)) from None
        stream = AnswerStream(encoded.ids, len(samplers))

        def add() -> None:
            for index, sampler in enumerate(samplers):
                if sampler.max_tokens == UNTIL_CONTEXT_ENDS:
                    sampler = replace(sampler, max_tokens=generator.engine.model_spec.config.context)
                stops = generator._stop_ids(encoded, sampler)
                request = Request(encoded.ids, sampler, stops, encoded.image_refs, top_logprobs)
                scheduler.add(request)
                text = generator.answer_text(index, request, encoded.is_chat)
                self._answers[request] = (scheduler, stream, text, index)

        await asyncio.wrap_future(self._call(add))
        return stream

    def close(self) -> None:
        """End the open streams with an error, and unload the models. This blocks."""
        self._inbox.put(None)
        self._thread.join()

    def _call(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._inbox.put((work, future))
        return future

    def _open(self, name: str) -> tuple[Generator, Scheduler]:
        listed = self.catalog.model(name)
        if name not in self._models:
            place = self._placement
            source = listed.run.path if listed.run else listed.source
            try:
                if listed.run and listed.is_base:
                    source = open_base(listed.run.manifest(), place.trusted, listed.run).path
                generator = open_generator(
                    source, "last", place.device, place.precision, None, None, place.trusted, None, listed.reads_images
                )
            except InputError as error:
                raise ModelUnavailable(str(error)) from None
            scheduler = Scheduler(generator.engine, 8, generator.context.limit(4096), generator.tokenizer.size)
            self._models[name] = generator, scheduler
        return self._models[name]

    def _work(self) -> None:
        while True:
            while not (self._answers and self._inbox.empty()):
                if (call := self._inbox.get()) is None:
                    return
                work, future = call
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(work())
                    except Exception as error:
                        future.set_exception(error)
            for _, scheduler in self._models.values():
                for new in scheduler.step():
                    _, stream, text, index = self._answers[new.request]
                    stream.put(Piece(index, text.add(new), new.sampled, text.finish_reason))
                    if text.finish_reason or stream.closed:
                        scheduler.cancel(new.request)
                        del self._answers[new.request]
