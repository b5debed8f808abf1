"""The models of a server, behind an asyncio interface.

A request passes through these in turn:

    catalog.py          says what its model's name stands for.
    opened_models.py    opens that model's files, and prompts.py tokenizes the prompt, in a thread of their own.
    worker.py           waits for room (memory.py), and loads the model if it must (loaded_models.py).
    batching.py         gives its answers slots, and served_model.py takes a step.
    answers.py          brings each token back to the event loop.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakSet

from homespun.data.formats import Chat
from homespun.errors import InputError
from homespun.inference.prompter import Prompter
from homespun.inference.sampler import Sampler
from homespun.serving.answers import Answer
from homespun.serving.answers import AnswerStream as AnswerStream
from homespun.serving.answers import Piece as Piece
from homespun.serving.catalog import Catalog
from homespun.serving.opened_models import OpenedModels
from homespun.serving.prompts import UNTIL_CONTEXT_ENDS as UNTIL_CONTEXT_ENDS
from homespun.serving.prompts import Prompt, encode, request_for
from homespun.serving.refusals import BadPrompt, Closing, MemoryClaimed, QueueFull
from homespun.serving.worker import Waiting, Worker
from homespun.settings.validation import validate_settings

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_REQUESTS = 256  # answers that are being generated or are waiting
CLOSING_SECONDS = 10  # for the worker to end its step


@dataclass(frozen=True)
class Placement:
    """As the flags of `homespun generate`."""

    device: str = "auto"
    precision: str = "auto"
    memory_limit: str | int | None = None
    offload: str = "auto"
    trusted: bool = False


class ModelPool:
    def __init__(self, catalog: Catalog, placement: Placement | None = None, max_requests: int = MAX_REQUESTS) -> None:
        placement = placement or Placement()
        names = ("device", "precision", "memory_limit", "offload")
        settings = validate_settings({name: getattr(placement, name) for name in names})
        self.catalog = catalog
        self._max_requests = max_requests
        self._opened = OpenedModels(catalog, placement.trusted)
        self._lock = threading.Lock()  # for the three below
        self._closed = False
        self._streams: WeakSet[AnswerStream] = WeakSet()
        self._futures: WeakSet[Future[Any]] = WeakSet()
        self._worker = Worker(self._opened, settings)

    @property
    def requests(self) -> int:
        """How many answers are being generated or are waiting."""
        with self._lock:
            return sum(stream.places for stream in self._streams)

    @property
    def loaded(self) -> list[str]:
        """The names of the models that are in memory."""
        return [model_id.name for model_id in self._worker.loaded.by_id.copy()]

    def load(self, name: str) -> None:
        """Load a model now, unless a live run needs the memory. This blocks, and raises InputError."""
        waiting = Waiting(self._opened.get(name))
        self._watch(waiting.started)
        self._worker.submit(waiting)
        try:
            waiting.started.result()
        except MemoryClaimed as error:
            log.warning("%s", error)

    async def prompter(self, name: str) -> Prompter:
        """A model's `tokenizer`, `template` and `chat`. This loads no weights."""
        return await self._in_thread(lambda: self._opened.get(name).prompter)

    async def generate(
        self,
        name: str,
        prompt: Prompt,
        samplers: Sequence[Sampler],
        thinking: bool | None = None,
        top_logprobs: int | None = None,
        answer_start: str = "",
    ) -> AnswerStream:
        """One answer for each sampler. A text or token ids are continued. It raises the errors of refusals.py.

        `answer_start` is appended to a chat's prompt, special tokens and all. It is not part of the pieces.
        """
        stream = self._open_stream(len(samplers))

        def prepare() -> Waiting:
            model = self._opened.get(name)
            try:
                model = model.for_prompt(has_images=isinstance(prompt, Chat) and bool(prompt.images))
            except InputError as error:
                raise BadPrompt(str(error)) from None
            encoded = encode(model.prompter, prompt, thinking, answer_start)
            stream.prompt_ids = encoded.ids
            answers = []
            for index, sampler in enumerate(samplers):
                request = request_for(model, encoded, sampler, top_logprobs)
                text = model.prompter.answer_text(index, request, encoded.is_chat, is_started=bool(answer_start))
                answers.append(Answer(stream, index, request, text))
            return Waiting(model, answers)

        try:
            waiting = await self._in_thread(prepare)
            self._watch(waiting.started)
        except BaseException:
            stream.places = 0
            raise
        self._worker.submit(waiting)
        try:
            await asyncio.wrap_future(waiting.started)
        except BaseException:
            stream.close()
            raise
        return stream

    def close(self) -> None:
        """End with an error all that is under way, and unload the models. This blocks for a moment."""
        with self._lock:
            self._closed = True
            futures, streams = list(self._futures), list(self._streams)
        for future in futures:
            with contextlib.suppress(InvalidStateError):  # it is done
                future.set_exception(Closing())
        for stream in streams:
            stream.put(Closing())
        self._worker.close(CLOSING_SECONDS)

    def _open_stream(self, answers: int) -> AnswerStream:
        with self._lock:
            if sum(stream.places for stream in self._streams) + answers > self._max_requests:
                raise QueueFull(f"The server takes {self._max_requests} answers at a time. Try again in a moment.")
            stream = AnswerStream(answers)
            self._streams.add(stream)
            return stream

    def _watch(self, future: Future[Any]) -> None:
        """`close` will end it."""
        with self._lock:
            if self._closed:
                raise Closing
            self._futures.add(future)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Not in an executor: a download would keep its threads from the page, and the process from ending."""
        future: Future[T] = Future()
        self._watch(future)

        def run() -> None:
            with contextlib.suppress(InvalidStateError):  # it has been cancelled or closed
                try:
                    result = work()
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

        threading.Thread(target=run, daemon=True).start()
        return await asyncio.wrap_future(future)
