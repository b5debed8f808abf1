"""The small chats from which a chat template's layout is worked out. Each text in them is a marker of its own."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from homespun.data.formats import Chat, Message
from homespun.data.reasoning import REASONING

# Letters and digits pass through any escaping, and Mistral's templates want nine of them in a call's id.
MARKER = re.compile(r"Zq\d{5}qZ")
NUMBER = 987654321

# A chat is a string of messages, and an assistant's message is its parts joined by "+". A "bare" call has no arguments.
CHATS = {
    "a chat of one turn": ["user"],
    "a chat of several turns": ["user answer user", "user answer user answer user"],
    "a chat with earlier reasoning": ["user thinking+answer user", "user thinking+answer user thinking+answer user"],
    "a chat that the assistant opens": ["answer user"],
}
LATER_SYSTEM_CHATS = {"a system message after the first turn": ["user answer system user", "user answer user system"]}


def _chats_with(message: str) -> list[str]:
    """An assistant's message with calls, and its results, in the current turn and in an earlier one."""
    calls = message + " result" * (message.count("call") + message.count("bare"))
    return [
        f"user {calls}",
        f"user {calls} {calls}",
        f"user {calls} answer user",
        f"user {calls} thinking+answer user {calls}",
        f"user {calls} {calls} user",
    ]


TOOL_CHATS = {
    "a tool call and its result": _chats_with("call"),
    "a call without arguments": _chats_with("bare"),
    "words before a call": _chats_with("answer+call"),
    "reasoning before a call": _chats_with("thinking+call") + _chats_with("thinking+answer+call"),
    "several calls at once": _chats_with("call+call") + _chats_with("bare+bare"),
    "a call without a result": ["user call user"],
}


def probe_chat(shape: str, tools: bool = False) -> Chat:
    markers = (f"Zq{number:05}qZ" for number in count())
    definitions = [_tool(markers), _tool(markers)] if tools else None
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for word in shape.split():
        if word in ("system", "user"):
            messages.append({"role": word, "content": next(markers)})
        elif word == "result":
            call = unanswered.pop(0)
            name = call["function"]["name"]
            messages.append({"role": "tool", "content": next(markers), "name": name, "tool_call_id": call["id"]})
        else:
            messages.append(_answer(word.split("+"), markers))
            unanswered = list(messages[-1].get("tool_calls", []))
    return Chat(messages, definitions)


def _tool(markers: Iterator[str]) -> dict[str, Any]:
    key = next(markers)
    properties = {key: {"type": "string", "description": next(markers)}}
    parameters = {"type": "object", "properties": properties, "required": [key]}
    function = {"name": next(markers), "description": next(markers), "parameters": parameters}
    return {"type": "function", "function": function}


def _answer(parts: list[str], markers: Iterator[str]) -> Message:
    message: Message = {"role": "assistant", "content": next(markers) if "answer" in parts else ""}
    if "thinking" in parts:
        message[REASONING] = next(markers)
    for part in parts:
        if part in ("call", "bare"):
            arguments = {next(markers): next(markers), next(markers): NUMBER} if part == "call" else {}
            function = {"name": next(markers), "arguments": arguments}
            message.setdefault("tool_calls", []).append({"type": "function", "function": function, "id": next(markers)})
    return message
