"""Tools and calls to them, in the forms that datasets use, each turned into the form that chat templates expect."""

import json
import re
from collections.abc import Iterator
from typing import Any

from homespun.data.cells import as_list, as_object, first_filled, parse_json

ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")

LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
CALL_START_TAG = "<tool_call>"
CALL_END_TAG = "</tool_call>"
JSON_START = re.compile(r"(?:\[\s*)?\{")


def read_tools(value: Any, key: str) -> list[Any]:
    """Each function is wrapped in `type` and `function`, as it is when the model is served."""
    tools = []
    for entry in as_list(value, key):
        tool = parse_json(entry, key) if isinstance(entry, str) and entry.startswith("{") else entry
        if isinstance(tool, dict) and "name" in tool and "function" not in tool:
            if tool.get("type", "function") == "function":
                function = {name: item for name, item in tool.items() if name != "type"}
                tool = {"type": "function", "function": function}
        elif isinstance(tool, dict) and "function" in tool:
            tool = tool if "type" in tool else {"type": "function", **tool}
        tools.append(tool)
    return tools


def read_tool_call(value: Any) -> dict[str, Any]:
    """In OpenAI's form, but with the arguments as an object: left as a string, a template would escape them twice."""
    if isinstance(value, str):
        value = as_object(value, "tool_calls")
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no name")
    arguments_key = first_filled(function, ARGUMENTS_KEYS)
    arguments = function[arguments_key] if arguments_key else {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "arguments")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if "id" in value:
        call["id"] = value["id"]
    return call


def split_off_calls(text: str) -> tuple[str, list[Any]]:
    """ShareGPT keeps calls as JSON in a message's text, perhaps in tags, and perhaps after a thought and some words.

    Returns the text without the calls, and the calls.
    """
    thought = LEADING_THOUGHT.match(text)
    words = thought[0] if thought else ""
    rest = text[len(words) :]

    if CALL_START_TAG in rest and not JSON_START.match(rest.lstrip()):
        before, *sections = rest.split(CALL_START_TAG)
        words += before
        calls = []
        for section in sections:
            call_text, _, after = section.partition(CALL_END_TAG)
            calls += _parse_calls(call_text)
            if after.strip():
                words += after
        return words.strip(), calls

    json_start = JSON_START.search(rest)
    start = json_start.start() if json_start else 0
    return (words + rest[:start]).strip(), _parse_calls(rest[start:])


def json_calls_in(text: str) -> Iterator[dict[str, Any]]:
    """Each JSON object with a name and arguments, whatever is around it."""
    decoder = json.JSONDecoder()
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
            if value.keys() & {"function", *ARGUMENTS_KEYS}:
                yield read_tool_call(value)["function"]
        except (ValueError, RecursionError):
            end = max(end, start + 1)


def _parse_calls(text: str) -> list[Any]:
    is_list = text.lstrip().startswith("[")
    return as_list(text if is_list else f"[{text}]", "function_call")
