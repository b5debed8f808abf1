"""Working out how a template writes tool calls, from what it writes for calls whose every part is a unique word."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from homespun.data.call_syntax import (
    Arguments,
    CallSyntax,
    GemmaArguments,
    JsonArguments,
    JsonCall,
    NamedCall,
    PythonArguments,
    TaggedArguments,
    ToolCall,
)
from homespun.data.text_stream import ANY_ID, Malformed, TextStream, pieces_of

NAME, OTHER_NAME = "probe_tool", "other_tool"
STRING_KEY, NUMBER_KEY, LIST_KEY = "probe_a", "probe_b", "probe_c"  # in this order also where a template sorts them
STRING, NUMBER = "probe_value", "7654321"

SCHEMA = {
    "type": "object",
    "properties": {
        STRING_KEY: {"type": "string", "description": "A string."},
        NUMBER_KEY: {"type": "integer", "description": "A number."},
        LIST_KEY: {"type": "array", "items": {"type": "string"}, "description": "A list."},
    },
    "required": [STRING_KEY],
}
CALL = ToolCall(NAME, {STRING_KEY: STRING, NUMBER_KEY: int(NUMBER)})
OTHER_CALL = replace(CALL, name=OTHER_NAME)
AWKWARD_STRING = 'It\'s "é",\n(C:\\new) <b>'
AWKWARD_CALL = ToolCall(NAME, {STRING_KEY: AWKWARD_STRING, NUMBER_KEY: -1, LIST_KEY: ["a, b", "2"]})

# The text after the name, with the keys and values of CALL taken out.
ARGUMENT_PARTS = re.compile(f"(.*?){STRING_KEY}(.*?){STRING}(.*?){NUMBER_KEY}(.*?){NUMBER}", re.DOTALL)
END_TAG = re.compile(r"\s*<[^<>]+>")
ID_OR_COUNT = re.compile(r"call0000\d|\b\d\b")

# The text for these calls, without any reasoning or stop token. It is empty if the template will not write them.
Writer = Callable[[Sequence[ToolCall]], str]


class Found(NamedTuple):
    call: JsonCall | NamedCall
    start: int
    end: int


def in_openai_form(call: ToolCall) -> dict[str, Any]:
    """Each probe has an id of its own, of the only length that Mistral's templates take."""
    number = [CALL, OTHER_CALL, AWKWARD_CALL].index(call)
    return {"id": f"call0000{number}", "type": "function", "function": vars(call)}


def probe_calls(write: Writer, has_recipient: bool = False) -> CallSyntax:
    """Raises Malformed unless awkward arguments come back as they were. `has_recipient`: a header names the tool."""
    text = write([CALL])
    if has_recipient and NAME not in text:
        syntax = CallSyntax("", NamedCall(JsonArguments()))
    else:
        found = _find_json_call(text, NAME) or _find_named_call(text, write)
        syntax = CallSyntax(_marker(text[: found.start]), found.call, closing=_marker(text[found.end :]))
        if not syntax.opening and isinstance(found.call, NamedCall):
            raise Malformed("nothing marks where a call starts")
        if not has_recipient:  # otherwise each call is a message of its own
            syntax = _with_separator(syntax, found, write([CALL, OTHER_CALL]))

    if _read_whole(syntax, write([AWKWARD_CALL]), NAME if has_recipient else "") != [AWKWARD_CALL]:
        raise Malformed("arguments do not come back as they were")
    return syntax


def text_before_arguments(reply: str, syntax: CallSyntax) -> str:
    """The start of the reply for CALL, as far as it is the same whatever the arguments are."""
    head = reply.partition(STRING_KEY)[0]
    arguments = syntax.call.arguments if isinstance(syntax.call, NamedCall) else JsonArguments()
    if isinstance(arguments, TaggedArguments):
        return head.removesuffix(arguments.key_start)
    if isinstance(arguments, JsonArguments):
        return head.rpartition("{")[0].rstrip(" ")  # the space belongs to the next token
    return head


def _find_json_call(text: str, name: str) -> Found | None:
    """The outermost JSON value that holds the name and the arguments."""
    for bracket in re.finditer(r"[\[{]", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, bracket.start())
        except ValueError:
            continue
        if name in str(value) and STRING in str(value):
            return Found(_json_call(value[0] if isinstance(value, list) else value), bracket.start(), end)
    return None


def _json_call(value: Any) -> JsonCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise Malformed("a call is not an object")
    name_key = next((key for key, item in value.items() if item in (NAME, OTHER_NAME)), None)
    arguments_key = next((key for key, item in value.items() if STRING in str(item)), "")
    return JsonCall(name_key, arguments_key, other_keys=tuple(value))


def _find_named_call(text: str, write: Writer) -> Found:
    start = text.find(NAME)
    parts = ARGUMENT_PARTS.match(text, start + len(NAME)) if start >= 0 else None
    if parts is None:
        raise Malformed("no name that is followed by its arguments")
    before_key, before_string, between, before_number = parts.groups()

    arguments: Arguments
    if json_start := re.search(r'\{\s*"\Z', before_key):
        arguments = JsonArguments()
        after_name, last = before_key[: json_start.start()], "}"
    elif before_key.endswith("{") and before_string.startswith(":"):
        arguments = GemmaArguments(quote_token=before_string[1:].strip())
        after_name, last = before_key[:-1], "}"
    elif before_key.endswith("(") and before_string.startswith("="):
        is_verbatim = AWKWARD_STRING in write([AWKWARD_CALL])
        arguments = PythonArguments(verbatim_quote=before_string[1:] if is_verbatim else "")
        after_name, last = before_key[:-1], ")"
    elif end_tag := END_TAG.match(between):
        key_start = between[end_tag.end() :].lstrip()
        arguments = TaggedArguments(key_start, before_string, before_number, value_end=end_tag[0])
        after_name, last = before_key.removesuffix(key_start), end_tag[0]
    else:
        raise Malformed("arguments of an unknown form")

    end = text.find(last, parts.end()) + len(last)
    before_id, any_id, after_name = _marker(after_name).rpartition(ANY_ID)
    return Found(NamedCall(arguments, after_name, id_after_name=before_id + any_id), start, end)


def _with_separator(syntax: CallSyntax, first: Found, two_calls: str) -> CallSyntax:
    rest = two_calls[first.end :]
    if OTHER_NAME not in rest:
        return syntax
    if isinstance(first.call, NamedCall):
        separator = _marker(rest.partition(OTHER_NAME)[0])
    else:
        is_list = two_calls[first.start] == "["
        second = None if is_list else _find_json_call(rest, OTHER_NAME)
        if second is None:
            return syntax
        separator = _marker(rest[: second.start])
    stands_alone = pieces_of(separator) == pieces_of(syntax.closing) + pieces_of(syntax.opening)
    return syntax if stands_alone else replace(syntax, separator=separator)


def _marker(text: str) -> str:
    return ID_OR_COUNT.sub(ANY_ID, text.strip())


def _read_whole(syntax: CallSyntax, text: str, recipient: str) -> list[ToolCall]:
    stream = TextStream()
    stream.add(text)
    stream.is_complete = True
    try:
        next(syntax.read(stream, {NAME: SCHEMA}, recipient))
    except StopIteration as done:
        return list(done.value)
    raise AssertionError("a complete text is never waited for")
