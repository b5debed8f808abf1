"""Models whose templates expect tools in a place of their own, or leave it to the client to spell out calls."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from homespun.data.formats import Chat, Message
from homespun.data.tokenizer import Tokenizer
from homespun.data.unusable import UnusableRow

Convention = Callable[[Sequence[dict[str, Any]]], str]  # from calls, each with `name` and `arguments`, to their text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _hermes(calls: Sequence[dict[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)


def _lfm(calls: Sequence[dict[str, Any]]) -> str:
    written = []
    for call in calls:
        if not isinstance(call["arguments"], dict):
            raise UnusableRow("a tool call whose arguments are not an object")
        pairs = [
            f"{key}={value if isinstance(value, bool | None) else _json(value)}"
            for key, value in call["arguments"].items()
        ]
        written.append(f"{call['name']}({', '.join(pairs)})")
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


# By the token that gives each away.
CONVENTIONS: dict[str, Convention] = {
    "<|tool_call_start|>": _lfm,
    "<|/tool_call|>": lambda calls: f"<|tool_call|>{_json(calls)}<|/tool_call|>",  # Phi-4-mini
    "<|tool_call|>": lambda calls: f"<|tool_call|>{_json(calls)}",  # Granite 3
    "<tool_call>": _hermes,  # SmolLM3
}


def find_convention(prompt: str, tokenizer: Tokenizer) -> Convention | None:
    """The one that a prompt with tools asks for, or else one that the model has tokens for."""
    asked_for = [token for token in CONVENTIONS if token in prompt]
    known = [token for token in CONVENTIONS if tokenizer.backend.token_to_id(token) is not None]
    return next((CONVENTIONS[token] for token in asked_for + known), None)


def with_calls_in_content(message: Message, convention: Convention) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [call["function"] for call in message["tool_calls"]]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": (message["content"] or "") + convention(calls)}


def _with_tools_in_system_message(chat: Chat) -> Chat:
    """Phi-4-mini's template reads the tools from there, as JSON text."""
    messages = list(chat.messages)
    system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in chat.tools or ()]
    return chat._replace(messages=[system | {"tools": _json(functions)}, *messages], tools=None)


def _with_xml_tools(chat: Chat) -> Chat:
    """SmolLM3's template reads the tools from this variable."""
    return chat._replace(template_kwargs={"xml_tools": chat.tools} | (chat.template_kwargs or {}), tools=None)


TOOL_PLACEMENTS = (_with_tools_in_system_message, _with_xml_tools)
