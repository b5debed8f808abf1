"""An answer in its parts: reasoning, text and tool calls."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Message
from homespun.data.prompts import PromptRow
from homespun.data.reasoning import KNOWN_MARKS, THINK_TAGS, ThoughtMarks, split_reasoning
from homespun.data.tool_calls import ARGUMENTS_KEYS, read_tool_call
from homespun.data.unusable import UnusableRow

CHANNELS = ThoughtMarks("<|channel|>analysis<|message|>", "<|channel|>final<|message|>")  # gpt-oss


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
    reasoning, text = _split_off_reasoning(raw)
    expected_calls = reference_answer(row.reference).calls if row.reference else ()
    # Where the reference is a text, even one that spells out a call, the answer is taken as text too.
    may_call = expected_calls if row.reference else row.prompt.tools
    calls = list(_calls_in(text)) if may_call else []
    if expected_calls and not calls and _writes_calls_of(text, row, template):
        calls = list(expected_calls)
    return Answer(text=text.strip(), reasoning=reasoning.strip(), calls=calls, raw=raw, token_ids=token_ids)


def _split_off_reasoning(raw: str) -> tuple[str, str]:
    """A model that was cut off while it reasoned has given no answer."""
    for marks in (*KNOWN_MARKS, CHANNELS):
        start = marks.start.strip()
        reasoning, end, text = raw.partition(marks.end.strip())
        if end or raw.lstrip().startswith(start):
            return reasoning.lstrip().removeprefix(start), text
    return "", raw


def _calls_in(text: str) -> Iterator[dict[str, Any]]:
    """Most templates write a call as a JSON object with a name and arguments, whatever tags they put around it."""
    decoder = json.JSONDecoder()
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
            if value.keys() & {"function", *ARGUMENTS_KEYS}:
                yield read_tool_call(value)["function"]
        except (ValueError, RecursionError):
            end = max(end, start + 1)


def _writes_calls_of(text: str, row: PromptRow, template: ChatTemplate) -> bool:
    """Other templates have a syntax of their own, so the text is compared with what they write for the reference."""
    assert row.reference
    ignored = re.compile("|".join([*map(re.escape, template.tokenizer.specials), r"\s"]))
    for message in (row.reference, row.reference | {"content": ""}):
        chat = row.prompt._replace(messages=[*row.prompt.messages, message])
        with contextlib.suppress(UnusableRow):
            _, reply = _split_off_reasoning(template.replies_for(chat).exchange(chat).reply)
            if ignored.sub("", text) == ignored.sub("", reply):
                return True
    return False
