"""Turning tokens into text while they are generated.

Tokens cannot be decoded one by one: a character may span several, and whether a token begins with a space depends on
the token before it. `DecodeStream` deals with both. This module adds the ends of the stream and invalid UTF-8.
"""

from collections.abc import Collection, Sequence

from tokenizers.decoders import DecodeStream

from homespun.data.tokenizer import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"  # what bytes decode to if they are not, or not yet, a whole character


class Detokenizer:
    """The text that tokens add to a prompt. Special tokens are left out, except for those in `shown`."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), shown: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = set(tokenizer.specials.values()).difference(shown)
        self._stream = _stream_after(tokenizer, [token for token in prompt if token not in self._hidden])
        self._held_back: list[int] = []

    def add(self, token: int) -> str:
        """The piece of text that this token makes whole, which may be empty."""
        if token in self._hidden:
            return ""
        self._held_back.append(token)
        try:
            piece = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # the library raises nothing narrower
            # With SentencePiece's byte fallback, one invalid byte spoils the whole run of byte tokens that it is in.
            # That changes text that is already out, which the stream refuses, so a new one starts here.
            piece = self._tokenizer.decode(self._held_back, special=True)
            self._stream = _stream_after(self._tokenizer, self._held_back)
        if piece:
            self._held_back.clear()
        return piece or ""

    def finish(self) -> str:
        """The rest. The stream has no flush, and the tokens may end in the middle of a character."""
        return self._tokenizer.decode(self._held_back, special=True)


def _stream_after(tokenizer: Tokenizer, context: Sequence[int]) -> DecodeStream:
    ids = list(context)
    if tokenizer.decode(ids, special=True).endswith(REPLACEMENT_CHARACTER):
        # The stream would take this context for unfinished, and repeat it. Any whole word can stand in for it.
        ids = tokenizer.encode("a")
    return DecodeStream(ids=ids, skip_special_tokens=False)
