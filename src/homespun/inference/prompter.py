"""From a prompt to its tokens, and from an answer's tokens to its text, as in training. This needs no weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from homespun.data.batching import ImageRef
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.data.image_tokens import expand_image_tokens, locate_image, require_image_grid
from homespun.data.reply_syntax import reply_syntax
from homespun.data.tokenizer import Tokenizer
from homespun.inference.answer_text import AnswerText
from homespun.inference.context import Context, model_context
from homespun.inference.detokenizer import Detokenizer
from homespun.inference.markers import answer_markers, opened_reasoning, reasoning_markers
from homespun.inference.sampler import Sampler
from homespun.inference.scheduler import Request
from homespun.model.architecture import ModelConfig


class EncodedPrompt(NamedTuple):
    ids: list[int]
    is_chat: bool
    image_refs: Sequence[ImageRef] = ()


@dataclass
class Prompter:
    config: ModelConfig
    tokenizer: Tokenizer
    stops: Collection[int]  # the ids that end a generation
    chat: bool  # whether the model answers messages, or continues texts
    parse_special_tokens: bool = False  # in a prompt, as in the data that the model was trained on
    trained_seq_len: int = 0  # of a run

    @cached_property
    def context(self) -> Context:
        return model_context(self.config, self.trained_seq_len)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.stops)

    def encode_text(self, prompt: str, parse_special_tokens: bool = False) -> EncodedPrompt:
        tokenizer = self._parsing_tokenizer if parse_special_tokens or self.parse_special_tokens else self.tokenizer
        bos_text = tokenizer.decode(tokenizer.bos_ids, special=True)
        ids = tokenizer.bos_ids + tokenizer.encode(prompt.removeprefix(bos_text))
        # With no prompt, the model continues from the end of a document.
        return EncodedPrompt(ids or [tokenizer.eos_id], is_chat=False)

    def render(self, chat: Chat, thinking: bool | None, keep_tools: bool = False) -> str:
        """`thinking` of None leaves it to the template. `keep_tools` is for templates that drop tools or calls."""
        if not self.parse_special_tokens:
            chat = self.template.escape(chat)
        if keep_tools and (chat.tools or any(message.get("tool_calls") for message in chat.messages)):
            chat = reply_syntax(self.template).adapt(chat)
        return self.template.render_prompt(chat, thinking)

    def encode_rendered(self, text: str, images: Sequence[str]) -> EncodedPrompt:
        """`text` is what `render` made of a chat with these images."""
        if not images:
            return EncodedPrompt(self._template_ids(text), is_chat=True)
        paths = [locate_image(name, Path()) for name in images]
        image_grid = require_image_grid(self.config.image_grid)
        ids = self._template_ids(image_grid.with_placeholders(text, self.template.spell))
        expanded = expand_image_tokens(np.array(ids), paths, self.template, image_grid)
        return EncodedPrompt(expanded.ids.tolist(), is_chat=True, image_refs=expanded.image_refs)

    def count_tokens(self, text: str) -> int:
        """With special tokens parsed, so that no way of encoding the text gives fewer."""
        return len(self._parsing_tokenizer.encode(text))

    def request(self, prompt: EncodedPrompt, sampler: Sampler, top_logprobs: int | None) -> Request:
        """A special token may never appear in the text, so one that is a stop string stops by its id."""
        specials = self.tokenizer.specials
        stops = {*self.stops, *(specials[stop] for stop in sampler.stop_strings if stop in specials)}
        if prompt.is_chat:
            stops.add(self.template.stop_id)
        return Request(prompt.ids, sampler, stops, prompt.image_refs, top_logprobs)

    def answer_text(self, index: int, request: Request, is_chat: bool, is_started: bool = False) -> AnswerText:
        """With `is_started`, the prompt ends within the answer."""
        if not is_chat:
            if self.parse_special_tokens:
                detokenizer = Detokenizer(self._parsing_tokenizer, request.prompt, self.tokenizer.specials.values())
            else:
                detokenizer = Detokenizer(self.tokenizer, request.prompt, reasoning_markers(self.tokenizer))
            return AnswerText(index, request, detokenizer)
        detokenizer = Detokenizer(self.tokenizer, request.prompt if is_started else (), self._answer_markers)
        opening = opened_reasoning(self.tokenizer, request.prompt)
        # Some chat templates put a space before the answer, which the model learns to write.
        return AnswerText(index, request, detokenizer, opening, strips_space=not (opening or is_started))

    def _template_ids(self, text: str) -> list[int]:
        """Unlike `encode`, this call lets other threads run."""
        return list(self.template.backend.encode_batch_fast([text])[0].ids)

    @cached_property
    def _answer_markers(self) -> set[int]:
        return answer_markers(self.template)

    @cached_property
    def _parsing_tokenizer(self) -> Tokenizer:
        tokenizer = self.tokenizer.replace()  # a copy, as others share the original
        tokenizer.backend.encode_special_tokens = False
        return tokenizer
