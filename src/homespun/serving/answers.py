"""An answer on its way from the worker's thread, token by token, to whoever reads it on an event loop."""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from homespun.backends.sampling import Sampled
from homespun.errors import HomespunError
from homespun.inference.answer_text import AnswerText
from homespun.inference.completion import FinishReason
from homespun.inference.scheduler import NewToken, Request


class Piece(NamedTuple):
    """One new token of one answer."""

    index: int  # type: ignore[assignment]  # of the sampler
    text: str  # what the answer's text gains, which may be empty
    sampled: Sampled  # the token. It has log-probabilities unless `top_logprobs` was None
    finish_reason: FinishReason | None  # None unless this is the answer's last token
    is_stop_token: bool = False  # whether the token itself ended the answer, and not a stop string


class AnswerStream:
    """The pieces of all the answers to one prompt. It must be closed, also if it is never read.

    Pieces wait here for their reader, so a slow one holds nobody up.
    """

    def __init__(self, answers: int) -> None:
        self.prompt_ids: list[int] = []
        self.places = answers  # that it takes in the server's queue, until the worker has let go of each
        self._wanted = set(range(answers))  # only the reader changes it
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[Piece | HomespunError | None] = asyncio.Queue()

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids)

    def __aiter__(self) -> "AnswerStream":
        return self

    async def __anext__(self) -> Piece:
        """Raises HomespunError if the model fails, or if the server closes."""
        while self._wanted:
            piece = await self._pieces.get()
            if isinstance(piece, HomespunError):
                self.close()
                raise piece
            if piece and self.wants(piece.index):
                if piece.finish_reason:
                    self._wanted.remove(piece.index)
                return piece
        raise StopAsyncIteration

    def __enter__(self) -> "AnswerStream":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def cancel(self, index: int) -> None:
        """End one answer. No more of its pieces come, and its slot is free at the next step."""
        self._wanted.discard(index)
        self.put(None)  # another task may be waiting for a piece

    def close(self) -> None:
        for index in list(self._wanted):
            self.cancel(index)

    def wants(self, index: int) -> bool:
        return index in self._wanted and not self._loop.is_closed()

    def put(self, piece: Piece | HomespunError | None) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)


@dataclass(eq=False)
class Answer:
    """The worker's side of one answer. It knows enough to go on after losing its slot."""

    stream: AnswerStream
    index: int
    request: Request
    text: AnswerText
    tokens: list[int] = field(default_factory=list)  # those generated so far
    has_ended: bool = False

    @property
    def length(self) -> int:
        """The tokens that its slot holds after the next step."""
        return len(self.request.prompt) + len(self.tokens)

    @property
    def is_wanted(self) -> bool:
        return not self.has_ended and self.stream.wants(self.index)

    def remainder(self) -> Request:
        """What a scheduler needs in order to go on from here."""
        return replace(self.request, answered=tuple(self.tokens))

    def add(self, new: NewToken) -> None:
        token = new.sampled.token
        text = self.text.add(new)
        self.tokens.append(token)
        if self.text.finish_reason:
            self.end()  # first, so that its client finds the place free
        self.stream.put(Piece(self.index, text, new.sampled, self.text.finish_reason, token in self.request.stops))

    def end(self, error: HomespunError | None = None) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self.stream.places -= 1
        if error:
            self.stream.put(error)
