"""The one thread that owns all the engines, since MLX's streams belong to a thread. Prompts start in their order."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from homespun.backends.release import frees_memory
from homespun.errors import HomespunError
from homespun.serving import loaded_models
from homespun.serving.answers import Answer
from homespun.serving.loaded_models import LoadedModels
from homespun.serving.memory import Memory
from homespun.serving.opened_models import OpenedModel, OpenedModels
from homespun.serving.refusals import Closing, MemoryClaimed, ModelUnavailable, NoMemory, PromptTooLong, first_line
from homespun.serving.served_model import ServedModel
from homespun.settings.schema import Settings

log = logging.getLogger(__name__)

REVIEW_SECONDS = 0.25
LOADING_TURN_SECONDS = 0.1  # while a model loads, the others take a step this often
STARTING_RUN_SECONDS = 60  # a prompt waits so long for a run to make its plan


@dataclass(eq=False)
class Waiting:
    """A prompt whose model may have to be loaded first. Without answers, it only loads that."""

    model: OpenedModel
    answers: Sequence[Answer] = ()
    started: Future[None] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)
    plan: ServedModel | None = None

    @property
    def is_wanted(self) -> bool:
        return not self.started.done() and (not self.answers or any(answer.is_wanted for answer in self.answers))

    def finish(self, refusal: HomespunError | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # its client has just gone
            if refusal:
                self.started.set_exception(refusal)
            else:
                self.started.set_result(None)

    def refuse(self, refusal: HomespunError | None) -> None:
        for answer in self.answers:
            answer.end()
        self.finish(refusal)


class _Interrupted(Exception):
    """While a model was loading, the server began to close, or a run started."""


class Worker:
    def __init__(self, opened: OpenedModels, settings: Settings) -> None:
        self._opened = opened
        self._memory = Memory(settings)
        self.loaded = LoadedModels(self._memory)
        self._line: deque[Waiting] = deque()  # other threads only append to it
        self._wake = threading.Event()
        self._closing = False
        self._last_review = 0.0
        self._last_step = 0.0
        # As a daemon, it does not keep the process alive while it is stuck in a long computation.
        self._thread = threading.Thread(target=self._run, name="homespun-models", daemon=True)
        self._thread.start()

    def submit(self, waiting: Waiting) -> None:
        self._line.append(waiting)
        self._wake.set()

    def close(self, timeout: float) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(timeout)

    @frees_memory
    def _run(self) -> None:
        while not self._closing:
            self._wake.clear()
            try:
                self._review_if_due()
                self._start_waiting()
                if self.loaded.answers:
                    self._step()
                    continue
            except Exception as error:  # such as a card that has failed. The next request starts afresh
                log.warning("Unloading all the models, after an error: %s", first_line(error))
                self._drop_everything(HomespunError(f"The server failed: {first_line(error)}"))
            self._wake.wait(REVIEW_SECONDS)
        self._drop_everything(Closing())
        self._opened.forget()

    def _drop_everything(self, error: HomespunError) -> None:
        while self._line:
            self._line.popleft().refuse(error)
        with contextlib.suppress(Exception):  # after a fault, every call to a GPU fails
            self.loaded.unload_all(error)

    def _step(self) -> None:
        self.loaded.step()
        self._last_step = time.monotonic()

    def _review_if_due(self) -> None:
        if time.monotonic() - self._last_review >= REVIEW_SECONDS:
            self.loaded.review()
            self._opened.forget(loaded_models.IDLE_SECONDS)
            self._last_review = time.monotonic()

    def _start_waiting(self) -> None:
        """A prompt that must wait for room holds up those behind it. Otherwise a busy model might never get idle."""
        self._drop_unwanted()
        while self._line and not self._closing:
            if not self._take_turn(self._line[0]):
                return

    def _take_turn(self, waiting: Waiting) -> bool:
        """Start it or refuse it. False if it must wait."""
        try:
            if not self._start(waiting):
                return False
            waiting.finish()
        except HomespunError as error:
            waiting.refuse(error.with_traceback(None))
        except Exception as error:  # what is wrong with one model is no reason to stop the others
            waiting.refuse(ModelUnavailable(f"{waiting.model.id.name} cannot be used: {first_line(error)}"))
        if waiting in self._line:  # its client may have gone while its model was loading
            self._line.remove(waiting)
        return True

    def _drop_unwanted(self) -> None:
        for waiting in self._line.copy():
            if not waiting.is_wanted:
                waiting.refuse(None)
                self._line.remove(waiting)

    def _start(self, waiting: Waiting) -> bool:
        name = waiting.model.id.name
        if run := self._memory.starting_run:
            if waiting.answers and time.monotonic() - waiting.since < STARTING_RUN_SECONDS:
                return False
            raise MemoryClaimed(f"The run {run} is starting, and {name} can be used once that has planned its memory.")

        model = self.loaded.by_id.get(waiting.model.id) or self._planned(waiting)
        tokens = waiting.answers[0].length if waiting.answers else 1
        self._require_room_alone(model, tokens)
        if not self.loaded.make_room(model, tokens):
            return False
        if model.id not in self.loaded.by_id and not self._load(model, waiting):
            return False
        model.last_used = time.monotonic()
        self.loaded.answers |= dict.fromkeys(waiting.answers, model)
        return True

    def _planned(self, waiting: Waiting) -> ServedModel:
        if waiting.plan is None:
            self._memory.refresh()
            waiting.plan = self._memory.plan(waiting.model)
        return waiting.plan

    def _require_room_alone(self, model: ServedModel, tokens: int) -> None:
        budget = self._memory.cache_budget([model])
        if model.bytes_for(tokens) <= budget:
            return
        if shortage := self._memory.shortage(model.id.name, model.device):
            raise shortage
        if model.bytes_for(1) > budget:
            raise NoMemory(f"Other programs have taken the memory that {model.id.name} needs. Close some of them.")
        raise PromptTooLong(
            f"The prompt has {tokens:,} tokens, and the memory has no room for their KV cache. "
            "Shorten it, or serve with a larger --memory-limit, a quantized model or --offload on."
        )

    def _load(self, model: ServedModel, waiting: Waiting) -> bool:
        """The models that are loaded go on answering meanwhile. False if it was interrupted."""

        def pause() -> None:
            if time.monotonic() - self._last_step >= LOADING_TURN_SECONDS:
                self._review_if_due()
                self._drop_unwanted()
                for other in self._line.copy():
                    if other.model.id != model.id and other.model.id in self.loaded.by_id:
                        self._take_turn(other)
                self._step()
            if self._closing or self._memory.starting_run:
                raise _Interrupted

        waiting.plan = None
        try:
            self.loaded.load(model, waiting.model.pretrained, pause)
            return True
        except _Interrupted:
            return False
        except Exception as error:
            reason = first_line(error)
            is_memory = isinstance(error, MemoryError) or "out of memory" in reason.lower()
        # This is outside the handler, whose traceback keeps the tensors alive.
        raise (NoMemory if is_memory else ModelUnavailable)(f"{model.id.name} could not be loaded: {reason}")
