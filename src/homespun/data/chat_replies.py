"""For one answer of a chat: the prompt that a served model would get, and the reply that it should write after it."""

import re
from functools import lru_cache
from typing import NamedTuple

from homespun.data.chat_checks import (
    MessageShape,
    check_apart,
    check_order,
    check_prompt,
    check_reply,
    holds,
    shape_of,
    stand_in_chat,
)
from homespun.data.chat_renderer import PROBE, Renderer
from homespun.data.chat_stops import Stops
from homespun.data.formats import Chat, Message
from homespun.data.reasoning import REASONING, THINK_TAGS, split_reasoning
from homespun.data.unusable import UnusableRow

# Texts are compared piece by piece, so that two tags that start alike are never taken to overlap.
PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S")
REMEMBERED_SHAPES = 1024


class Exchange(NamedTuple):
    prompt: str
    reply: str  # it ends with its stop token
    notes: tuple[str, ...] = ()  # what the user should hear about the row


class Replies:
    def __init__(self, renderer: Renderer, stops: Stops) -> None:
        self.renderer = renderer
        self.stops = stops
        self.marks = renderer.marks or THINK_TAGS
        self._check_shape = lru_cache(REMEMBERED_SHAPES)(self._check_stand_in)

    def exchange(self, chat: Chat) -> Exchange:
        """For the last message of `chat`. Raises UnusableRow unless every part of the chat is in its place."""
        exchange = self._checked_exchange(chat)
        shapes = tuple(shape_of(message, self.renderer.marks) for message in chat.messages)
        self._check_shape(shapes, bool(chat.tools))
        return exchange

    def history(self, chat: Chat) -> Chat:
        """All but the last message, with thinking on if that one has reasoning and the template must be asked."""
        history = chat._replace(messages=chat.messages[:-1])
        reasoning, _ = split_reasoning(chat.messages[-1], self.renderer.marks)
        switch = self.renderer.thinking_switch
        variables = chat.template_kwargs or {}
        if reasoning and switch and self.renderer.thinks_only_if_asked and switch.variable not in variables:
            return history._replace(template_kwargs=variables | {switch.variable: switch.on})
        return history

    def _check_stand_in(self, shapes: tuple[MessageShape, ...], has_tools: bool) -> None:
        chat = stand_in_chat(shapes, has_tools)
        reply = self._checked_exchange(chat).reply
        check_apart(reply, chat.messages[:-1])
        check_order(reply, chat.messages[-1])

    def _checked_exchange(self, chat: Chat) -> Exchange:
        answer = chat.messages[-1]
        history = self.history(chat)
        reasoning, _ = split_reasoning(answer, self.renderer.marks)
        notes = []

        switch = self.renderer.thinking_switch
        if switch and history.template_kwargs != chat.template_kwargs:
            notes.append(f"reasoning, trained with {switch.variable} on (generate with --thinking)")
        if answer.get(REASONING) and not self.renderer.marks and not self.renderer.reasoning_key:
            notes.append("reasoning put between <think> tags, as the chat template has no place for it")

        prompt = self.renderer.render(history, add_generation_prompt=True)
        check_prompt(prompt, history, self.renderer.marks)
        if reasoning:
            reply = self._reply_with_reasoning(prompt, history, answer)
        else:
            reply = self._reply_without_reasoning(prompt, history, answer)
        reply = self.stops.end_reply(reply, calls_tools=bool(answer.get("tool_calls")))
        check_reply(reply, answer, self.renderer.marks)

        stop = self.stops.token
        if stop in reply.removesuffix(stop) and stop not in str(answer):
            raise UnusableRow("an answer in the middle of which the chat template writes a stop token")
        if self.stops.is_added:
            notes.append(f"{stop} put after each answer, as the chat template has no stop token")
        if not self.stops.stops_at_end_of(reply):
            notes.append("a tool call whose last token is not among the model's stop tokens (eos_token_id)")
        return Exchange(prompt.rstrip(" "), reply, tuple(notes))

    def _reply_without_reasoning(self, prompt: str, history: Chat, answer: Message) -> str:
        if self.renderer.marks == THINK_TAGS:  # an empty thought is the template's to write
            answer = answer | {"content": split_reasoning(answer, THINK_TAGS)[1]}
        reply = self._reply(prompt, history, answer)
        if self.marks.is_open(prompt) and self.marks.end.strip() not in reply:
            return self.marks.end + reply  # or the answer would be taken for reasoning
        return reply

    def _reply_with_reasoning(self, prompt: str, history: Chat, answer: Message) -> str:
        marks = self.marks
        if marks.is_closed(prompt):
            raise UnusableRow("reasoning after a prompt that turns thinking off")
        reasoning, content = split_reasoning(answer, self.renderer.marks)
        bare = {key: value for key, value in answer.items() if key != REASONING} | {"content": content}
        bare_reply = self._reply(prompt, history, bare)

        if self.renderer.reasoning_key is None and (answer.get(REASONING) or marks != THINK_TAGS):
            answer = bare | {"content": marks.around(reasoning) + content}
        reply = self._reply(prompt, history, answer)
        own_text = reasoning + content
        starts = reply.count(marks.start.strip()) - own_text.count(marks.start.strip()) + marks.is_open(prompt)
        ends = reply.count(marks.end.strip()) - own_text.count(marks.end.strip())
        is_one_thought = starts == ends == 1 or self.renderer.marks is None or starts == ends == 0
        if len(reply) > len(bare_reply) and holds(reply, reasoning) and is_one_thought:
            return reply

        # The template removes the reasoning even from the last answer, so it is put back where the model writes it.
        if self.renderer.marks is None:
            raise UnusableRow("reasoning that the chat template has no place for")
        start = "" if marks.is_open(prompt) else marks.start
        return start + reasoning + marks.end + marks.without_empty_thought(bare_reply)

    def _reply(self, prompt: str, history: Chat, answer: Message) -> str:
        """The text that the template writes for `answer`, less the part that the prompt has already."""
        served = prompt.rstrip(" ")
        text = self.renderer.render(history._replace(messages=[*history.messages, answer]))
        if text.startswith(served):
            return text[len(served) :]

        # This template writes a prompt differently from a finished chat, so only what follows the message before the
        # answer is compared.
        *earlier, last = history.messages
        marked = [*earlier, last | {"content": last["content"] + PROBE}]
        marked_prompt = self.renderer.render(history._replace(messages=marked), add_generation_prompt=True)
        marked_text = self.renderer.render(history._replace(messages=[*marked, answer]))
        if PROBE not in marked_prompt or PROBE not in marked_text:
            raise UnusableRow("an answer that the chat template mixes with other messages")
        reply = _without_overlap(marked_prompt.rpartition(PROBE)[2], marked_text.rpartition(PROBE)[2])
        return prompt[len(served) :] + reply


def _without_overlap(prompt_end: str, text_end: str) -> str:
    """`text_end` without the start that both share, and then without a start that the prompt ends with."""
    prompt_pieces = PIECE.findall(prompt_end)
    matches = list(PIECE.finditer(text_end, 0, 2 * len(prompt_end) + 100))
    text_pieces = [match[0] for match in matches]

    shared = 0
    while shared < min(len(prompt_pieces), len(text_pieces)) and prompt_pieces[shared] == text_pieces[shared]:
        shared += 1
    for length in range(len(prompt_pieces) - shared, 0, -1):
        if prompt_pieces[-length:] == text_pieces[shared : shared + length]:
            shared += length
            break
    if shared == 0:
        return text_end

    # The white space after the last shared piece belongs to the prompt if the prompt has any there.
    reply = text_end[matches[shared - 1].end() :]
    if prompt_end[-1:].isspace() or prompt_pieces[-1] != text_pieces[shared - 1]:
        return reply.lstrip()
    return reply
