"""From a prompt or a chat to a stream of text."""

import contextlib
import gc
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from homespun.backends.engine import Engine
from homespun.data.batching import ImageRef
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat, Message, read_chat
from homespun.data.image_tokens import expand_image_tokens, locate_image, require_image_grid
from homespun.data.tokenizer import Tokenizer
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.inference.completion import Completion, FinishReason
from homespun.inference.detokenizer import stream_text
from homespun.inference.loading import load_engine
from homespun.inference.markers import answer_markers, opened_reasoning, reasoning_markers
from homespun.inference.sampler import Sampler
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import open_model
from homespun.loading.towers import has_unloaded_tower, with_tower
from homespun.loading.vocabulary import require_embedded
from homespun.runs.folder import RunFolder

IMAGE_PLACEHOLDER = "<image>"

Prompt = str | Sequence[Message] | Chat


class EncodedPrompt(NamedTuple):
    ids: list[int]
    is_chat: bool
    image_refs: Sequence[ImageRef] = ()


@dataclass
class Generator:
    """A model that continues texts, or with `chat` answers messages through the template that it was trained with."""

    engine: Engine
    tokenizer: Tokenizer
    stops: Collection[int]  # the ids that end a generation
    chat: bool
    system: str | None = None
    thinking: bool | None = None  # None leaves it to the template
    parse_special_tokens: bool = False  # in a text to continue, as in the text that the model was trained on
    # If `engine` lacks a vision tower that the model has, this loads the model again, with the tower or without.
    reload: Callable[[bool], Engine] | None = None

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.stops)

    @cached_property
    def _answer_markers(self) -> set[int]:
        return answer_markers(self.template)

    @cached_property
    def _text_tokenizer(self) -> Tokenizer:
        if not self.parse_special_tokens:
            return self.tokenizer
        tokenizer = self.tokenizer.replace()  # a copy, as others share the original
        tokenizer.backend.encode_special_tokens = False
        return tokenizer

    def stream(
        self, prompt: str | Sequence[Message], sampler: Sampler, images: Sequence[str | Path] = ()
    ) -> Iterator[str]:
        """The new text, piece by piece. `images` go where the messages say <image>, or else before the first message.

        A prompt that cannot be used is refused by this call, and not when the first piece is asked for.
        """
        encoded = self._encode(prompt, images)
        return self._text(encoded, self._tokens(encoded, sampler))

    def complete(self, prompts: Sequence[Prompt], sampler: Sampler) -> Iterator[Completion]:
        """Each prompt's completion, in the order in which they finish."""
        for index, encoded in enumerate([self._encode(prompt, ()) for prompt in prompts]):
            tokens = list(self._tokens(encoded, sampler))
            reason: FinishReason = "length" if len(tokens) == sampler.max_tokens else "stop"
            yield Completion(index, "".join(self._text(encoded, tokens)), tokens, [], len(encoded.ids), reason)

    def _tokens(self, prompt: EncodedPrompt, sampler: Sampler) -> Iterator[int]:
        stops = {self.template.stop_id, *self.stops} if prompt.is_chat else self.stops
        return sampler.tokens(self.engine, prompt.ids, stops, self.tokenizer.size, prompt.image_refs)

    def _text(self, prompt: EncodedPrompt, tokens: Iterable[int]) -> Iterator[str]:
        if not prompt.is_chat:
            tokenizer = self._text_tokenizer
            shown = tokenizer.specials.values() if self.parse_special_tokens else reasoning_markers(tokenizer)
            return stream_text(tokenizer, tokens, prompt=prompt.ids, shown=shown)
        pieces = stream_text(self.tokenizer, tokens, shown=self._answer_markers)
        opening = opened_reasoning(self.tokenizer, prompt.ids)
        return chain([opening], pieces) if opening else _without_leading_space(pieces)

    def _encode(self, prompt: Prompt, images: Sequence[str | Path]) -> EncodedPrompt:
        _require_unicode(prompt, "The prompt")
        if isinstance(prompt, str) and not (self.chat or images):
            encoded = self._encode_text(prompt)
        else:
            try:
                encoded = self._encode_chat(self._as_chat(prompt, images))
            except InputError:  # it is a ValueError too, and already has a full message
                raise
            except (UnusableRow, ValueError) as error:
                raise InputError(f"The prompt cannot be used: {error}.") from None
        require_embedded(encoded.ids, self.tokenizer, self.engine.model_spec.config.vocab_size, "The prompt")
        return encoded

    def _encode_text(self, prompt: str) -> EncodedPrompt:
        tokenizer = self._text_tokenizer
        bos_text = tokenizer.decode(tokenizer.bos_ids, special=True)
        ids = tokenizer.bos_ids + tokenizer.encode(prompt.removeprefix(bos_text))
        # With no prompt, the model continues from the end of a document.
        return EncodedPrompt(ids or [tokenizer.eos_id], is_chat=False)

    def _as_chat(self, prompt: Prompt, images: Sequence[str | Path]) -> Chat:
        if isinstance(prompt, Chat):
            if self.system and prompt.messages[0]["role"] != "system":
                return prompt._replace(messages=[{"role": "system", "content": self.system}, *prompt.messages])
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if images:
            messages = _with_image_placeholders(messages, len(images))
        return read_chat({"messages": messages, "system": self.system, "images": [str(image) for image in images]})

    def _encode_chat(self, chat: Chat) -> EncodedPrompt:
        if not chat.images:
            return EncodedPrompt(self.template.encode_prompt(chat, thinking=self.thinking), is_chat=True)
        paths = [locate_image(name, Path()) for name in chat.images]
        self._require_tower()
        image_grid = require_image_grid(self.engine.model_spec.config.image_grid)
        text = self.template.render_prompt(self.template.escape(chat), self.thinking)
        ids = self.template.backend.encode(image_grid.with_placeholders(text, self.template.spell)).ids
        expanded = expand_image_tokens(np.array(ids), paths, self.template, image_grid)
        return EncodedPrompt(expanded.ids.tolist(), is_chat=True, image_refs=expanded.image_refs)

    def _require_tower(self) -> None:
        if self.reload is None:
            return
        self.engine.close_files()
        del self.engine  # there may be no room for two
        gc.collect()
        try:
            self.engine = self.reload(True)
        except InputError:  # the model must still answer text
            self.engine = self.reload(False)
            raise
        self.reload = None


def open_generator(
    run: str | Path,
    checkpoint: str | int,
    device: str,
    precision: str,
    chat: bool | None,
    system: str | None,
    trusted: bool = False,
    thinking: bool | None = None,
    images: bool = False,
    memory_limit: str | int | None = None,
    offload: str = "auto",
) -> Generator:
    """Load a run or a model. If `chat` is None, the model says whether it is a chat model.

    With `images`, a multimodal model's vision tower is loaded now. Otherwise the first image loads the model again.
    """
    _require_unicode(system, "The system prompt")
    model = open_model(run, checkpoint, trusted)
    if images:
        model = with_tower(model)
    if chat is None:
        chat = model.chat
    if system and not chat:
        raise InputError("--system is for chats, and this prompt would be continued as plain text. Add --chat.")
    if thinking is not None:
        _require_thinking_switch(model, chat, thinking)
    folder = RunFolder.find(run)
    trained_with = folder.manifest().settings if folder else {}

    def load(adds_tower: bool) -> Engine:
        # This engine scores no long sequences, so a sliding window is no reason for the slower blockwise attention.
        to_load = with_tower(model) if adds_tower else model
        return load_engine(to_load, device, precision, seq_len=1, memory_limit=memory_limit, offload=offload)

    return Generator(
        engine=load(adds_tower=False),
        tokenizer=model.tokenizer,
        stops=model.stops,
        chat=chat,
        system=system,
        thinking=thinking,
        parse_special_tokens=trained_with.get("parse_special_tokens", False),
        reload=load if has_unloaded_tower(model) else None,
    )


def _require_thinking_switch(model: Pretrained, chat: bool, thinking: bool) -> None:
    """Refuse now what the first prompt would refuse only after the weights had been loaded."""
    if not chat:
        flag = "--thinking" if thinking else "--no-thinking"
        raise InputError(f"{flag} is for chats, and this prompt would be continued as plain text. Add --chat.")
    template = ChatTemplate(model.tokenizer, model.stops)
    with contextlib.suppress(UnusableRow):  # the template may still take the user's own chat
        template.encode_prompt(Chat([{"role": "user", "content": "?"}]), thinking=thinking)


def _require_unicode(prompt: object, name: str) -> None:
    """Python turns each byte of an argument that is not UTF-8 into a lone surrogate, which no tokenizer takes."""
    try:
        json.dumps(prompt, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        before = error.object[max(error.start - 20, 0) : error.start].rpartition('"')[2]
        place = f", after {before!r}" if before else ""
        raise InputError(
            f"{name} has a byte that is not UTF-8{place}. Set the terminal to UTF-8, or convert the text to it."
        ) from None


def _with_image_placeholders(messages: list[Message], count: int) -> list[Message]:
    """Put the images before the first message, unless the messages say where they go."""
    content = messages[0].get("content")
    if not isinstance(content, str) or IMAGE_PLACEHOLDER in str(messages):
        return messages
    first = messages[0] | {"content": IMAGE_PLACEHOLDER * count + content}
    return [first, *messages[1:]]


def _without_leading_space(pieces: Iterable[str]) -> Iterator[str]:
    """Some chat templates put a space before the answer, which the model learns to write."""
    for index, piece in enumerate(pieces):
        yield piece.removeprefix(" ") if index == 0 else piece
