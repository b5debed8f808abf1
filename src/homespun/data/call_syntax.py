"""The ways in which models write tool calls, each with its reader. `call_probing.py` finds a template's own.

Where an argument is written verbatim, it may hold the very marker that ends it. So a marker counts as the end only if
what follows it can go on with the call.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from homespun.data.argument_values import (
    as_json_value,
    has_next,
    parse_literal,
    properties_of,
    read_json,
    read_key,
    read_literal,
    typed_value,
)
from homespun.data.text_stream import Malformed, Reading, TextStream
from homespun.data.tool_calls import ARGUMENTS_KEYS

NAME_CHARACTER = re.compile(r"[\w./-]")
TAGGED_KEY_CHARACTER = re.compile(r'[^<>"\n]')

Schemas = Mapping[str, Any]  # each tool's `parameters`, by its name


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallContext(NamedTuple):
    """What a reader of arguments needs to know of the call around them."""

    name: str  # empty until it is known
    schemas: Schemas
    closing: str
    separator: str | None


@dataclass(frozen=True)
class JsonArguments:
    """{"city": "Oslo"}"""

    def read(self, stream: TextStream, call: CallContext) -> Reading[Any]:
        if not (yield from stream.is_at("{")):
            raise Malformed("no arguments")
        return (yield from read_json(stream))


@dataclass(frozen=True)
class GemmaArguments:
    """{city:<|"|>Oslo<|"|>}"""

    quote_token: str

    def read(self, stream: TextStream, call: CallContext) -> Reading[Any]:
        return (yield from read_literal(stream, self.quote_token))


@dataclass(frozen=True)
class PythonArguments:
    """(city="Oslo")"""

    verbatim_quote: str = ""  # if the template puts this around a string and escapes nothing in it

    def read(self, stream: TextStream, call: CallContext) -> Reading[Any]:
        arguments: dict[str, Any] = {}
        yield from stream.expect("(")
        while (yield from has_next(stream, ")", is_first=not arguments)):
            key = yield from read_key(stream)
            yield from stream.expect("=")
            if self.verbatim_quote and (yield from stream.skip(self.verbatim_quote)):
                start = stream.position
                yield from stream.take_through(self.verbatim_quote)
                while not (yield from self._is_after_argument(stream, call)):
                    yield from stream.take_through(self.verbatim_quote)
                arguments[key] = stream.since(start).removesuffix(self.verbatim_quote)
            else:
                arguments[key] = yield from read_literal(stream)
        return arguments

    def _is_after_argument(self, stream: TextStream, call: CallContext) -> Reading[bool]:
        start = stream.position
        if (yield from stream.skip(",")):
            yield from stream.skip_space()
            key = yield from stream.take_while(NAME_CHARACTER)
            known_keys = properties_of(call.schemas.get(call.name))
            found = (key in known_keys or not known_keys) and (yield from stream.skip("="))
        elif (yield from stream.skip(")" + call.closing)):
            found = True
        elif call.separator is not None and (yield from stream.skip(")" + call.separator)):
            yield from stream.skip_space()
            found = (yield from stream.take_while(NAME_CHARACTER)) in call.schemas
        else:
            found = False
        stream.position = start
        return found


@dataclass(frozen=True)
class TaggedArguments:
    """<parameter=city>Oslo</parameter>"""

    key_start: str
    before_string: str
    before_other: str  # the same, except in DeepSeek's, which says whether a value is a string
    value_end: str

    def read(self, stream: TextStream, call: CallContext) -> Reading[Any]:
        arguments = {}
        while (yield from stream.skip(self.key_start)):
            key = (yield from stream.take_while(TAGGED_KEY_CHARACTER)).strip()
            is_string = yield from stream.skip(self.before_string)
            if not is_string:
                yield from stream.expect(self.before_other)
            text = yield from self._read_value(stream, call)
            if self.before_string == self.before_other:
                arguments[key] = typed_value(text, key, call.schemas.get(call.name))
            else:
                arguments[key] = text if is_string else parse_literal(text)
        return arguments

    def _read_value(self, stream: TextStream, call: CallContext) -> Reading[str]:
        """Without the white space that the template puts around every value, and with any other."""
        end_tag = self.value_end.lstrip()
        followers = [marker for marker in (self.key_start, call.closing, call.separator) if marker is not None]
        start = stream.position
        yield from stream.take_through(end_tag)
        while not (yield from stream.is_at(*followers)):
            yield from stream.take_through(end_tag)
        space_before = self.before_string.removeprefix(self.before_string.rstrip())
        space_after = self.value_end.removesuffix(end_tag)
        return stream.since(start).removesuffix(end_tag).removeprefix(space_before).removesuffix(space_after)


Arguments = JsonArguments | GemmaArguments | PythonArguments | TaggedArguments


@dataclass(frozen=True)
class NamedCall:
    """A name, and then its arguments."""

    arguments: Arguments
    after_name: str = ""
    id_after_name: str = ""  # which a model may leave out

    def read(self, stream: TextStream, call: CallContext, is_marked: bool) -> Reading[list[ToolCall]]:
        name = call.name
        if not name:
            yield from stream.skip_space()
            name = yield from stream.take_while(NAME_CHARACTER)
        if not name or not (is_marked or name in call.schemas):
            raise Malformed("no tool's name")
        yield from stream.skip(self.id_after_name)
        yield from stream.expect(self.after_name)
        arguments = yield from self.arguments.read(stream, call._replace(name=name))
        return [_tool_call(name, arguments)]


@dataclass(frozen=True)
class JsonCall:
    """{"name": "weather", "arguments": {"city": "Oslo"}}, or a list of those."""

    name_key: str | None  # None if the name is the object's only key
    arguments_key: str = "arguments"
    other_keys: tuple[str, ...] = ()  # such as that of an id

    def read(self, stream: TextStream, call: CallContext, is_marked: bool) -> Reading[list[ToolCall]]:
        starts = ["{", "[{"]
        if not is_marked:  # an answer that is other JSON should not have to wait
            keys = self._keys if self.name_key else call.schemas
            starts = [f'{start}"{key}"' for start in starts for key in keys]
        if not (yield from stream.is_at(*starts)):
            raise Malformed("no call")
        value = yield from read_json(stream)
        calls = [self._as_call(item, is_marked) for item in (value if isinstance(value, list) else [value])]
        if not is_marked and any(one.name not in call.schemas for one in calls):
            raise Malformed("no tool's name")
        return calls

    @property
    def _keys(self) -> set[str | None]:
        return {self.name_key, self.arguments_key, *self.other_keys, *ARGUMENTS_KEYS, "id", "type", "function"}

    def _as_call(self, value: Any, is_marked: bool) -> ToolCall:
        if isinstance(value, dict) and self.name_key and self.name_key not in value:
            value = value.get("function")
        if not isinstance(value, dict):
            raise Malformed("not an object")
        if self.name_key is None:
            if len(value) != 1:
                raise Malformed("not one name")
            return _tool_call(*value.popitem())

        given = [value[key] for key in {self.arguments_key, *ARGUMENTS_KEYS} if key in value]
        if len(given) > 1 or not value.keys() <= self._keys or not (given or is_marked):
            raise Malformed("arguments out of place")
        arguments = given[0] if given and given[0] is not None else {}
        return _tool_call(
            value.get(self.name_key), parse_literal(arguments) if isinstance(arguments, str) else arguments
        )


@dataclass(frozen=True)
class CallSyntax:
    """The opening, one or more calls with the separator between them, and the closing."""

    opening: str
    call: JsonCall | NamedCall
    closing: str = ""
    separator: str | None = None  # None if each call has an opening and a closing of its own
    trailers: tuple[str, ...] = ()  # what may follow the closing, such as a token at which only some models stop
    follows_text: bool = True  # if not, calls come only at the start of an answer

    @property
    def is_marked(self) -> bool:
        """Whether the opening alone says that a call follows. Llama 3 has none."""
        return any(character.isalpha() for character in self.opening)

    @property
    def first_characters(self) -> str:
        return self.opening[:1] or "{["

    def read(self, stream: TextStream, schemas: Schemas, recipient: str = "") -> Reading[list[ToolCall]]:
        """`recipient` is the tool's name, if the header of the message has given it."""
        # After gpt-oss's header come only the arguments. Other models name the tool again after an opening.
        context = CallContext("" if self.opening else recipient, schemas, self.closing, self.separator)
        is_marked = self.is_marked or bool(recipient)

        yield from stream.expect(self.opening)
        calls = yield from self.call.read(stream, context, is_marked)
        while (yield from self._skip_separator(stream)):
            calls += yield from self.call.read(stream, context, is_marked)
        yield from stream.expect(self.closing)
        return calls

    def _skip_separator(self, stream: TextStream) -> Reading[bool]:
        if self.separator is None:
            return False
        if not self.separator:  # one call on each line
            return bool(self.closing) and not (yield from stream.is_at(self.closing))
        return (yield from stream.skip(self.separator))


def _tool_call(name: Any, arguments: Any) -> ToolCall:
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise Malformed("not a name and an object")
    return ToolCall(as_json_value(name), as_json_value(arguments))
