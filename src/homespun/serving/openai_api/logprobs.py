"""The log-probabilities of generated tokens, in the shapes of the two routes. The stop token is not listed."""

import codecs
import re

from homespun.backends.sampling import Sampled
from homespun.data.tokenizer import Tokenizer
from homespun.inference.detokenizer import REPLACEMENT_CHARACTER
from homespun.serving.openai_api.wire import Json
from homespun.serving.pool import Piece

LOWEST_LOGPROB = -9999.0  # OpenAI's value for an impossible token. JSON has no infinity
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback

# Byte-level BPE spells each printable byte as its Latin-1 character, and the others, in their order, from U+0100 on.
PRINTABLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
OTHER_BYTES = [byte for byte in range(256) if byte not in PRINTABLE_BYTES]
BYTE_LEVEL_ALPHABET = {chr(byte): byte for byte in PRINTABLE_BYTES}
BYTE_LEVEL_ALPHABET |= {chr(256 + index): byte for index, byte in enumerate(OTHER_BYTES)}


class TokenBytes:
    """The bytes that each token adds to a text. They may be only a part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoded alone, a token might lose its leading space, so each is decoded after a word.
        self._word = tokenizer.encode("a")
        self._word_text = tokenizer.decode(self._word, special=True)
        self._special_ids = set(tokenizer.specials.values())

    def of(self, token: int) -> bytes:
        text = self._tokenizer.decode([*self._word, token], special=True).removeprefix(self._word_text)
        if REPLACEMENT_CHARACTER not in text:
            return text.encode()
        spelling = self._tokenizer.backend.id_to_token(token)
        if byte := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if all(character in BYTE_LEVEL_ALPHABET for character in spelling):
            return bytes(BYTE_LEVEL_ALPHABET[character] for character in spelling)
        return text.encode()  # the token does stand for that character

    def is_special(self, token: int) -> bool:
        return token in self._special_ids


def chat_logprobs(piece: Piece, token_bytes: TokenBytes) -> list[Json]:
    """What this piece adds to `logprobs.content`."""

    def entry(token: int, logprob: float | None) -> Json:
        content = token_bytes.of(token)
        return {"token": content.decode(errors="backslashreplace"), "logprob": _finite(logprob), "bytes": list(content)}

    if piece.is_stop_token:
        return []
    sampled = piece.sampled
    return [entry(sampled.token, sampled.logprob) | {"top_logprobs": [entry(*likely) for likely in sampled.top]}]


class CompletionLogprobs:
    """One choice's `logprobs` on /v1/completions, which has a list for each property of the tokens."""

    def __init__(self, token_bytes: TokenBytes, prompt_length: int) -> None:
        self.whole: dict[str, list[object]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        self._token_bytes = token_bytes
        self._offset = prompt_length  # in characters, from the start of the prompt
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, piece: Piece) -> Json | None:
        """The same lists for this piece alone."""
        if piece.is_stop_token:
            return None
        sampled = piece.sampled
        content = self._token_bytes.of(sampled.token)
        added = {
            "tokens": _spell(content),
            "token_logprobs": _finite(sampled.logprob),
            "top_logprobs": self._likeliest(sampled),
            "text_offset": self._offset,
        }
        is_hidden = self._token_bytes.is_special(sampled.token) and not piece.text
        if not is_hidden:
            self._offset += len(self._decoder.decode(content))
        for key, value in added.items():
            self.whole[key].append(value)
        return {key: [value] for key, value in added.items()}

    def _likeliest(self, sampled: Sampled) -> dict[str, float]:
        """The sampled token is always among them. Of two tokens that are spelt alike, the likelier is kept."""
        logprobs: dict[str, float] = {}
        for token, logprob in (*sampled.top, (sampled.token, sampled.logprob)):
            logprobs.setdefault(_spell(self._token_bytes.of(token)), _finite(logprob))
        return logprobs


def _spell(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def _finite(logprob: float | None) -> float:
    assert logprob is not None
    return max(logprob, LOWEST_LOGPROB)
