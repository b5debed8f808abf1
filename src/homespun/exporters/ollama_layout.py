"""A chat template as a table, from which a Go template can be written.

A prompt is a row of fields, such as a question, a thought or a call's name, with fixed text between them. That text
follows from the two fields' kinds and a few flags. Rendering small chats fills the table, and shows any chat that the
table cannot hold.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat, Message
from homespun.data.reasoning import REASONING
from homespun.data.unusable import UnusableRow
from homespun.exporters.ollama_json import JSON, Style
from homespun.exporters.ollama_probes import CHATS, LATER_SYSTEM_CHATS, MARKER, TOOL_CHATS, probe_chat
from homespun.exporters.ollama_tools import ToolForm, find_tool_form, in_order

# "current" is set from the last user message on, and "calls" in a message that calls tools.
FLAGS = ("tools", "system", "think", "current", "calls")
Flags = frozenset[str]
WHITESPACE = " \t\r\n"


class Field(NamedTuple):
    kind: str
    text: str
    flags: Flags


class Layout:
    """`added_bos` is left out, since Ollama adds it. `with_tools` is whether tools are wanted at all."""

    def __init__(self, template: ChatTemplate, added_bos: str, with_tools: bool) -> None:
        self._template = template
        self._added_bos = added_bos
        renderer = template.replies_for(Chat([])).renderer
        self._has_switch = renderer.thinking_switch is not None
        self.thinks_by_default = not renderer.thinks_only_if_asked
        self.tools: ToolForm | None = find_tool_form(self._render) if with_tools else None

        # The system prompt and the tools come first, but for Mistral's older templates, which put them before the
        # last question.
        chat = probe_chat("system user answer user", tools=self.tools is not None)
        texts = {"system": chat.messages[0]["content"], "user": chat.messages[1]["content"]}
        if chat.tools:
            texts["tool"] = chat.tools[0]["function"]["name"]
        order = in_order(self._render(chat), texts)
        first_question = order.index("user") if "user" in order else 0
        self.opening = order[:first_question]
        self.before_question = order[first_question + 1 :]

        self.keeps_later_system = self._keeps_in_place("user answer system user", 2, "content")
        self.keeps_earlier_thinking = self._keeps_in_place("user thinking+answer user", 1, REASONING)
        self.keeps_current_thinking = self._keeps_in_place("user thinking+call result", 1, REASONING)
        self.keeps_only_last_thinking = self._drops_thinking_at_next_answer()
        self.keeps_words_before_calls = self._keeps_in_place("user answer+call result", 1, "content")

        # The text before each kind of field, by the kind of the field before it and by the flags.
        self.between: dict[str, dict[str, dict[Flags, str]]] = {}
        self.differences: list[str] = []  # the chats whose prompts the table gets wrong
        situations = dict(CHATS)
        if self.keeps_later_system:
            situations |= LATER_SYSTEM_CHATS
        if self.tools:
            situations |= TOOL_CHATS
        for situation, shapes in situations.items():
            fits = [self._learn(chat, think) for chat, think in self._variants(shapes, situation in TOOL_CHATS)]
            if not all(fits):
                self.differences.append(situation)

    @property
    def has_prompts(self) -> bool:
        """Whether any prompt at all has the form of a table."""
        return "end" in self.between

    @property
    def has_system(self) -> bool:
        return "system" in self.opening + self.before_question

    def stripped(self, kind: str) -> tuple[str, str]:
        """The characters that the template strips from the start and from the end of this kind of field."""
        shape, index = {
            "system": ("system user", 0),
            "user": ("user", 0),
            "answer": ("user answer user", 1),
            "thinking": ("user thinking+call result" if self.tools else "user thinking+answer user", 1),
            "result": ("user call result", 2),
        }[kind]
        key = REASONING if kind == "thinking" else "content"

        def prompt_with(pattern: str) -> str:
            chat = probe_chat(shape, tools="call" in shape)
            chat.messages[index][key] = pattern.format(chat.messages[index][key])
            return self._render(chat)

        bare = prompt_with("{}")
        start = "".join(space for space in WHITESPACE if prompt_with(space + "{}") == bare)
        end = "".join(space for space in WHITESPACE if prompt_with("{}" + space) == bare)
        return start, end

    def _render(self, chat: Chat, think: bool = True) -> str:
        """As in training, the switch for thinking is left alone unless it has to change."""
        has_switch = self._template.replies_for(chat).renderer.thinking_switch is not None
        thinking = think if has_switch and think != self.thinks_by_default else None
        try:
            return self._template.render_prompt(chat, thinking).removeprefix(self._added_bos)
        except UnusableRow:
            return ""

    def _keeps_in_place(self, shape: str, index: int, key: str) -> bool:
        """Whether that text of that message is written, and after the message before it."""
        chat = probe_chat(shape, tools="call" in shape)
        texts = {"previous": chat.messages[index - 1]["content"], "own": chat.messages[index][key]}
        return in_order(self._render(chat), texts) == ["previous", "own"]

    def _drops_thinking_at_next_answer(self) -> bool:
        """LFM2.5 keeps the reasoning of the last answer alone."""
        turn = "call result" if self.tools else "answer user"
        keeps_last = self._keeps_in_place(f"user thinking+{turn}", 1, REASONING)
        return keeps_last and not self._keeps_in_place(f"user thinking+{turn} {turn}", 1, REASONING)

    def _variants(self, shapes: list[str], needs_tools: bool) -> Iterator[tuple[Chat, bool]]:
        starts = ["", "system "] if self.has_system else [""]
        tools = [False, True] if self.tools else [False]
        thinks = [True, False] if self._has_switch else [True]
        for shape, start, has_tools, think in product(shapes, starts, [True] if needs_tools else tools, thinks):
            yield probe_chat(start + shape, has_tools), think

    def _learn(self, chat: Chat, think: bool) -> bool:
        """Adds the text between the chat's fields to the table. Returns whether the table then gives its prompt."""
        prompt = self._render(chat, think)
        if not prompt:
            return True  # training refuses such a chat, so there is nothing to differ from
        found = []
        previous = "start"
        for field in self._fields(chat, think):
            if field.kind == "end":
                text = prompt
            elif field.text in prompt:
                text, _, prompt = prompt.partition(field.text)
            else:
                return False
            if MARKER.search(text):  # a field that is written twice, or in another place
                return False
            found.append((previous, field, text))
            previous = field.kind

        fits = True
        for previous, field, text in found:
            by_flags = self.between.setdefault(field.kind, {}).setdefault(previous, {})
            fits &= by_flags.setdefault(field.flags, text) == text
        return fits

    def _fields(self, chat: Chat, think: bool) -> Iterator[Field]:
        """The fields in the order in which the Go template writes them."""
        roles = [message["role"] for message in chat.messages]
        question = max(index for index, role in enumerate(roles) if role == "user")
        has_system = roles[0] == "system"
        chat_flags = _flags(tools=bool(chat.tools), system=has_system, think=think)

        def preamble(kinds: list[str], flags: Flags) -> Iterator[Field]:
            for kind in kinds:
                if kind == "system" and has_system:
                    yield Field(kind, chat.messages[0]["content"], flags)
                elif kind == "tool" and self.tools:
                    yield from (Field(kind, self.tools.write_definition(tool), flags) for tool in chat.tools or [])

        yield from preamble(self.opening, chat_flags)
        for index in range(1 if has_system else 0, len(roles)):
            message = chat.messages[index]
            flags = chat_flags | _flags(current=index >= question, calls="tool_calls" in message)
            if index == question:
                yield from preamble(self.before_question, flags)
            keeps_thinking = self.keeps_current_thinking if index >= question else self.keeps_earlier_thinking
            if self.keeps_only_last_thinking and "assistant" in roles[index + 1 :]:
                keeps_thinking = False
            yield from (Field(kind, text, flags) for kind, text in self._parts(message, keeps_thinking))
        yield Field("end", "", chat_flags | {"current"})

    def _parts(self, message: Message, keeps_thinking: bool) -> Iterator[tuple[str, str]]:
        content = message["content"]
        if message["role"] in ("system", "user"):
            yield "later system" if message["role"] == "system" else "user", content
        elif message["role"] == "tool":
            assert self.tools
            result = JSON.write(content) if self.tools.quotes_result else content
            texts = {"result": result, "result name": message["name"], "result id": message["tool_call_id"]}
            yield from ((kind, texts[kind]) for kind in self.tools.result)
        else:
            if REASONING in message and keeps_thinking:
                yield "thinking", message[REASONING]
            if "tool_calls" not in message or (content and self.keeps_words_before_calls):
                yield "answer", content
            for call in message.get("tool_calls", []):
                yield from self._call_parts(call)

    def _call_parts(self, call: Message) -> Iterator[tuple[str, str]]:
        assert self.tools
        form = self.tools.arguments
        arguments = call["function"]["arguments"]
        for kind in self.tools.call:
            if kind != "arguments":
                yield kind, call["id"] if kind == "id" else call["function"]["name"]
            elif isinstance(form, Style):
                yield kind, form.write(arguments)
            else:
                for key, value in arguments.items():
                    yield "key", key
                    yield "value", form.write(value)


def _flags(**values: bool) -> Flags:
    return frozenset(name for name, is_set in values.items() if is_set)
