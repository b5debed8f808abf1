"""An answer in its parts: reasoning, text and tool calls."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Message
from homespun.data.prompts import PromptRow
from homespun.data.reasoning import KNOWN_MARKS, THINK_TAGS, split_reasoning
from homespun.data.reply_parser import Content, Part, Reasoning, ToolCall, parse_reply
from homespun.data.reply_syntax import ReplySyntax, reply_syntax
from homespun.data.tool_calls import json_calls_in
from homespun.data.unusable import UnusableRow


@dataclass(frozen=True)
class Answer:
    text: str  # without the reasoning
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()  # each with `name` and `arguments`
    raw: str = ""  # all that the model wrote
    token_ids: Sequence[int] = ()

    def __str__(self) -> str:
        return "\n".join(json.dumps(call, ensure_ascii=False) for call in self.calls) or self.text


def reference_answer(message: Message) -> Answer:
    reasoning, text = split_reasoning(message, THINK_TAGS)
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return Answer(text=text.strip(), reasoning=reasoning, calls=calls)


def generated_answer(raw: str, token_ids: Sequence[int], row: PromptRow, template: ChatTemplate) -> Answer:
    syntax = reply_syntax(template)
    reasoning, text = _split_off_reasoning(raw, syntax)
    expected_calls = reference_answer(row.reference).calls if row.reference else ()
    # Where the reference is a text, even one that spells out a call, the answer is taken as text too.
    tools = _tools_for(expected_calls) if row.reference else row.prompt.tools
    calls = list(_calls_in(raw, syntax, tools)) if tools else []
    if expected_calls and not calls and _writes_calls_of(text, row, template):
        calls = list(expected_calls)
    return Answer(text=text.strip(), reasoning=reasoning.strip(), calls=calls, raw=raw, token_ids=token_ids)


def _parse(raw: str, syntax: ReplySyntax, tools: Sequence[Any] | None = None) -> list[Part]:
    """A whole answer can be given more leeway than a stream: any model's marks count, and so does an end alone."""
    for marks in () if syntax.channels else KNOWN_MARKS:
        is_opened = raw.lstrip().startswith(marks.start.strip())
        if is_opened or marks.end.strip() in raw:
            return parse_reply(raw if is_opened else marks.start + raw, replace(syntax, marks=marks), tools)
    return parse_reply(raw, syntax, tools)


def _split_off_reasoning(raw: str, syntax: ReplySyntax) -> tuple[str, str]:
    """A model that was cut off while it reasoned has given no answer. Calls stay in the text."""
    parts = _parse(raw, syntax)
    reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
    return reasoning, "".join(part.text for part in parts if isinstance(part, Content))


def _tools_for(calls: Sequence[dict[str, Any]]) -> list[Any]:
    """Where a template writes 7 and "7" alike, the reference says which is meant. A row need not list its tools."""
    properties: dict[str, dict[str, Any]] = {}
    for call in calls:
        arguments = call["arguments"] if isinstance(call["arguments"], dict) else {}
        schemas = {key: {"type": "string"} if isinstance(value, str) else {} for key, value in arguments.items()}
        properties.setdefault(call["name"], {}).update(schemas)
    return [{"name": name, "parameters": {"properties": schemas}} for name, schemas in properties.items()]


def _calls_in(raw: str, syntax: ReplySyntax, tools: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """A base model has not learned the template's tags, so a call as JSON counts without them."""
    for part in _parse(raw, syntax, tools):
        if isinstance(part, ToolCall):
            yield asdict(part)
        elif isinstance(part, Content):
            yield from json_calls_in(part.text)


def _writes_calls_of(text: str, row: PromptRow, template: ChatTemplate) -> bool:
    """Where a template's syntax cannot be parsed, the text is compared with what it writes for the reference."""
    assert row.reference
    ignored = re.compile("|".join([*map(re.escape, template.tokenizer.specials), r"\s"]))
    for message in (row.reference, row.reference | {"content": ""}):
        chat = row.prompt._replace(messages=[*row.prompt.messages, message])
        with contextlib.suppress(UnusableRow):
            reply = template.replies_for(chat).exchange(chat).reply
            _, reply = _split_off_reasoning(reply, reply_syntax(template))
            if ignored.sub("", text) == ignored.sub("", reply):
                return True
    return False
