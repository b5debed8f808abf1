"""From a reply's text, as it is generated, to its reasoning, its content and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from homespun.data.call_syntax import CallSyntax
from homespun.data.call_syntax import ToolCall as ToolCall
from homespun.data.channels import HEADER_WORDS, MAX_HEADER_LENGTH, Channels
from homespun.data.reply_syntax import ReplySyntax
from homespun.data.text_stream import Malformed, Reading, TextStream


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


Part = Reasoning | Content | ToolCall


class ReplyParser:
    """Text is given out as soon as it cannot be part of a marker, and a call as soon as it is whole.

    Only markers and the white space around them are left out. A call that is malformed or cut off is content, and so
    is every call if there are no `tools`. `opening` is the start of the reply, if the prompt already had that.
    """

    def __init__(self, syntax: ReplySyntax, tools: Sequence[Any] | None = None, opening: str = "") -> None:
        self.is_reasoning = False
        self._syntax = syntax
        self._calls = syntax.calls if tools else ()
        functions = [tool.get("function", tool) for tool in tools or () if isinstance(tool, dict)]
        self._schemas = {str(one.get("name")): one.get("parameters") for one in functions if isinstance(one, dict)}

        self._parts: list[Part] = []
        self._held_space: list[str] = []  # dropped if the thought ends next, or if only calls follow
        self._has_called = False
        self._stream = TextStream()
        self._stream.add(opening)
        self._reader = self._read_reply()

    def add(self, piece: str) -> list[Part]:
        self._stream.add(piece)
        next(self._reader, None)
        parts = _joined(self._parts)
        self._parts = []
        return parts

    def finish(self) -> list[Part]:
        """What was held back."""
        self._stream.is_complete = True
        return self.add("")

    def _read_reply(self) -> Reading[None]:
        stream, syntax = self._stream, self._syntax
        if syntax.channels:
            while (yield from stream.peek()):
                yield from self._read_message(syntax.channels)
            return

        yield from stream.skip_exactly(syntax.answer_start)
        # The end comes alone if a prompt has opened the thought and `opening` closes it.
        is_empty_thought = yield from stream.skip(syntax.marks.end)
        if is_empty_thought or (yield from stream.skip(syntax.marks.start)):
            if not is_empty_thought:
                yield from self._read_reasoning((syntax.marks.end,))
            _, line_break, indentation = (yield from stream.skip_space()).rpartition("\n")
            if line_break:
                stream.position -= len(indentation)
            yield from stream.skip_exactly(syntax.answer_start)
        yield from self._read_content()
        if self._held_space and not self._has_called:
            self._parts.append(Content("".join(self._held_space)))

    def _read_reasoning(self, ends: tuple[str, ...]) -> Reading[None]:
        self.is_reasoning = True
        yield from self._stream.skip_space()
        yield from self._copy_through(ends, Reasoning)
        self._held_space.clear()
        self.is_reasoning = False

    def _read_content(self) -> Reading[None]:
        stream = self._stream
        after_text = [syntax for syntax in self._calls if syntax.follows_text]
        first_characters = "".join(syntax.first_characters for syntax in after_text) + self._syntax.answer_end[:1]
        yield from self._read_calls(self._calls)
        while (yield from self._copy_up_to(first_characters, Content)):
            start = stream.position
            if (yield from self._skip_answer_end()):
                return
            yield from self._read_calls(after_text)
            if stream.position == start:
                self._write(Content, (yield from stream.take()))

    def _skip_answer_end(self) -> Reading[bool]:
        """It is a marker only as the last thing in the reply."""
        stream, start = self._stream, self._stream.position
        if self._syntax.answer_end and (yield from stream.skip(self._syntax.answer_end)):
            yield from stream.skip_space()
            if not (yield from stream.peek()):
                return True
        stream.position = start
        return False

    def _read_calls(self, syntaxes: Sequence[CallSyntax]) -> Reading[None]:
        """All that come next. What a failed attempt has read is not read again, so a call in a string is no call."""
        stream = self._stream
        while True:
            start = stream.position
            for syntax in syntaxes:
                if (yield from self._try_calls(syntax)):
                    break
                if stream.position > start:
                    self._write(Content, stream.since(start))
                    return
            else:
                return
            yield from stream.skip_any(tuple(filter(None, syntax.trailers)))
            yield from stream.skip_space()
            syntaxes = self._calls

    def _try_calls(self, syntax: CallSyntax, recipient: str = "") -> Reading[bool]:
        try:
            calls = yield from syntax.read(self._stream, self._schemas, recipient)
        except Malformed:
            return False
        self._parts += calls
        self._has_called = True
        return True

    def _read_message(self, channels: Channels) -> Reading[None]:
        stream, start = self._stream, self._stream.position
        has_header = yield from self._skip_header(channels)
        header = stream.since(start)
        if not has_header:
            if (yield from stream.peek()) or HEADER_WORDS.sub("", header):  # otherwise it was cut off in a header
                stream.position = start
        elif recipient := channels.recipient.search(header):
            if self._calls and (yield from self._try_calls(self._calls[0], recipient[1])):
                yield from stream.skip_space()
            else:
                self._write(Content, stream.since(start))  # with the header, which names the tool
        elif channels.reasoning.search(header):
            yield from self._read_reasoning(channels.message_ends)
            return
        yield from self._copy_through(channels.message_ends, Content)

    def _skip_header(self, channels: Channels) -> Reading[bool]:
        stream, limit = self._stream, self._stream.position + MAX_HEADER_LENGTH
        while stream.position < limit and (yield from stream.peek()):
            for end in channels.header_ends:
                if (yield from stream.skip_exactly(end)):
                    return True
            if (yield from stream.peek()) == "<" and (yield from stream.is_at(*channels.message_ends)):
                break
            stream.position += 1
        return False

    def _copy_through(self, ends: tuple[str, ...], kind: type[Reasoning | Content]) -> Reading[None]:
        """Gives out the text before the next of `ends`, and moves past that."""
        first_characters = "".join(end.lstrip()[0] for end in ends)
        while (yield from self._copy_up_to(first_characters, kind)):
            if (yield from self._stream.skip_any(ends)):
                return
            self._write(kind, (yield from self._stream.take()))

    def _copy_up_to(self, characters: str, kind: type[Reasoning | Content]) -> Reading[bool]:
        """Gives out the text before the next of `characters`. False if the reply ends first."""
        while character := (yield from self._stream.peek()):
            if character in characters:
                return True
            self._write(kind, self._stream.take_arrived(up_to=characters))
        return False

    def _write(self, kind: type[Reasoning | Content], text: str) -> None:
        holds_space = kind is Reasoning or (self._calls and not self._syntax.channels)
        shown = text.rstrip() if holds_space else text
        if shown:
            self._parts.append(kind("".join(self._held_space) + shown))
            self._held_space.clear()
        if len(shown) < len(text):
            self._held_space.append(text[len(shown) :])


def parse_reply(text: str, syntax: ReplySyntax, tools: Sequence[Any] | None = None) -> list[Part]:
    """The parts of a whole reply."""
    return ReplyParser(syntax, tools, opening=text).finish()


def _joined(parts: list[Part]) -> list[Part]:
    """With neighboring texts of one kind as one."""
    joined: list[Part] = []
    for kind, group in groupby(parts, type):
        if kind is Reasoning or kind is Content:
            joined.append(kind("".join(part.text for part in group if not isinstance(part, ToolCall))))
        else:
            joined += group
    return joined
