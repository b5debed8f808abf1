"""From a prompt or a chat to a stream of text, and from many to their completions."""

import contextlib
import gc
import json
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from homespun.backends.engine import Engine
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat, Message, read_chat
from homespun.data.tokenizer import Tokenizer
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.inference.answer_text import AnswerText
from homespun.inference.cache_size import cache_size, require_cache_room
from homespun.inference.completion import Completion
from homespun.inference.context import Context
from homespun.inference.loading import load_engine
from homespun.inference.prompter import EncodedPrompt, Prompter
from homespun.inference.sampler import Sampler
from homespun.inference.scheduler import Request, Scheduler
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import open_model
from homespun.loading.towers import has_unloaded_tower, with_tower
from homespun.loading.vocabulary import require_embedded
from homespun.runs.folder import RunFolder

log = logging.getLogger(__name__)

IMAGE_PLACEHOLDER = "<image>"

Prompt = str | Sequence[Message] | Chat


@dataclass
class Generator:
    """A model that continues texts, or with `chat` answers messages through the template that it was trained with."""

    engine: Engine
    tokenizer: Tokenizer
    stops: Collection[int]  # the ids that end a generation
    chat: bool
    system: str | None = None
    thinking: bool | None = None  # None leaves it to the template
    parse_special_tokens: bool = False  # in a prompt, as in the data that the model was trained on
    trained_seq_len: int = 0  # of a run
    # If `engine` lacks a vision tower that the model has, this loads the model again, with the tower or without.
    reload: Callable[[bool], Engine] | None = None

    @cached_property
    def prompter(self) -> Prompter:
        config = self.engine.model_spec.config
        return Prompter(config, self.tokenizer, self.stops, self.chat, self.parse_special_tokens, self.trained_seq_len)

    @property
    def context(self) -> Context:
        return self.prompter.context

    @property
    def template(self) -> ChatTemplate:
        return self.prompter.template

    def stream(self, prompt: Prompt, sampler: Sampler, images: Sequence[str | Path] = ()) -> Iterator[str]:
        """The new text, piece by piece. `images` go where the messages say <image>, or else before the first message.

        A prompt that cannot be used is refused by this call, and not when the first piece is asked for.
        """
        steps = self._generate([self.encode(prompt, images)], [sampler], top_logprobs=None)
        return (piece for _, piece in steps if piece)

    def complete(
        self,
        prompts: Sequence[Prompt],
        sampler: Sampler | Sequence[Sampler],
        images: Sequence[str | Path] = (),
        truncate: bool = False,
    ) -> Iterator[Completion]:
        """Answer the prompts as a batch, with one sampler for all or one each. They come in the order of finishing.

        A prompt that cannot be used is refused by this call. With `truncate`, one that leaves too little of the context
        for its answer loses its beginning instead.
        """
        samplers = [sampler] * len(prompts) if isinstance(sampler, Sampler) else sampler
        encoded = []
        for index, (prompt, own) in enumerate(zip(prompts, samplers, strict=True)):
            name = f"Prompt {index + 1} of {len(prompts)}" if len(prompts) > 1 else "The prompt"
            encoded.append(self.encode(prompt, images, name, truncate_for=own.max_tokens if truncate else 0))
        steps = self._generate(encoded, samplers, top_logprobs=0)
        return (answer.completion() for answer, _ in steps if answer.finish_reason)

    def encode(
        self, prompt: Prompt, images: Sequence[str | Path] = (), name: str = "The prompt", truncate_for: int = 0
    ) -> EncodedPrompt:
        """Raises InputError, which begins with `name`, if the model cannot answer the prompt."""
        _require_unicode(prompt, name)
        if isinstance(prompt, str) and not (self.chat or images):
            encoded = self.prompter.encode_text(prompt)
        else:
            try:
                encoded = self._encode_chat(self._as_chat(prompt, images))
            except InputError:  # it is a ValueError too, and already has a full message
                raise
            except (UnusableRow, ValueError) as error:
                raise InputError(f"{name} cannot be used: {error}.") from None
        require_embedded(encoded.ids, self.tokenizer, self.engine.model_spec.config.vocab_size, name)
        if truncate_for:
            encoded = encoded._replace(ids=self.context.truncate(encoded.ids, truncate_for))
        self.context.require_room(len(encoded.ids), name)
        require_cache_room(self.engine, len(encoded.ids), name)
        return encoded

    def _generate(
        self, prompts: Sequence[EncodedPrompt], samplers: Sequence[Sampler], top_logprobs: int | None
    ) -> Iterator[tuple[AnswerText, str]]:
        """For each new token, its answer and the text that this gains."""
        if not prompts:
            return
        requests = [
            self.prompter.request(prompt, sampler, top_logprobs)
            for prompt, sampler in zip(prompts, samplers, strict=True)
        ]
        indices = {request: index for index, request in enumerate(requests)}
        lengths = [self.context.limit(len(request.prompt) + request.sampler.max_tokens) for request in requests]
        slots, capacity = cache_size(self.engine, lengths)
        scheduler = Scheduler(self.engine, slots, capacity, self.tokenizer.size)
        for request in requests:
            scheduler.add(request)

        answers: dict[Request, AnswerText] = {}
        cut_short = 0
        while scheduler.busy:
            for new in scheduler.step():
                request = new.request
                if request not in answers:
                    answers[request] = self.answer_text(indices[request], request, prompts[indices[request]].is_chat)
                answer = answers[request]
                piece = answer.add(new)
                if answer.finish_reason:
                    scheduler.cancel(request)  # it cannot see stop strings
                    del answers[request]
                    cut_short += answer.is_cut_short
                yield answer, piece
        if cut_short:
            self._warn_of_short_answers(cut_short, capacity)

    def _warn_of_short_answers(self, count: int, capacity: int) -> None:
        limit = "the model's context" if capacity == self.context.tokens else "all the KV cache that fits in memory"
        answers = "The answer" if count == 1 else f"{count:,} answers"
        log.warning(f"{answers} ended early, at {capacity:,} tokens with the prompt, which is {limit}.")

    def answer_text(self, index: int, request: Request, is_chat: bool) -> AnswerText:
        return self.prompter.answer_text(index, request, is_chat)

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
        text = self.prompter.render(chat, self.thinking)
        if chat.images:
            self._require_tower()
        return self.prompter.encode_rendered(text, chat.images)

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
        del self.prompter  # its config lacks the tower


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
        trained_seq_len=trained_with.get("seq_len", 0),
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
