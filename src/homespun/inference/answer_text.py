"""From a request's tokens, one at a time, to the text that is shown and to its `Completion`."""

from homespun.inference.completion import Completion, FinishReason
from homespun.inference.detokenizer import Detokenizer
from homespun.inference.scheduler import NewToken, Request
from homespun.inference.stop_strings import StopStrings


class AnswerText:
    """`opening` is shown before the generated text. `strips_space` leaves out a space at the start of that."""

    def __init__(
        self, index: int, request: Request, detokenizer: Detokenizer, opening: str = "", strips_space: bool = False
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._request = request
        self._detokenizer = detokenizer
        self._stop_strings = StopStrings(request.sampler.stop_strings)
        self._opening = opening
        self._strips_space = strips_space
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []

    def add(self, new: NewToken) -> str:
        """The text that can now be shown, which may be empty."""
        token, logprob = new.sampled.token, new.sampled.logprob
        self._token_ids.append(token)
        if logprob is not None:
            self._logprobs.append(logprob)

        piece = "" if token in self._request.stops else self._detokenizer.add(token)
        if new.finish_reason:
            piece += self._detokenizer.finish()
        if piece and self._strips_space:
            piece = piece.removeprefix(" ")
            self._strips_space = False
        piece = self._stop_strings.add(piece, is_last=new.finish_reason is not None)
        self.finish_reason = "stop" if self._stop_strings.found else new.finish_reason

        if not self._pieces:
            piece = self._opening + piece
        self._pieces.append(piece)
        return piece

    @property
    def is_cut_short(self) -> bool:
        return self.finish_reason == "length" and len(self._token_ids) < self._request.sampler.max_tokens

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(
            index=self._index,
            text="".join(self._pieces),
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            prompt_tokens=len(self._request.prompt),
            finish_reason=self.finish_reason,
        )
