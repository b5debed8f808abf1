"""How a chat template writes tools, calls and results, as far as a Go template can follow it."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from homespun.data.formats import Chat
from homespun.exporters.ollama_json import JSON, PYTHON, STYLES, Style
from homespun.exporters.ollama_probes import NUMBER, probe_chat

Render = Callable[[Chat], str]  # gives a chat's prompt, or nothing if the template refuses the chat

AWKWARD_TEXT = 'Say "it\'s"\non a\\b: é <&>'


class ValueForm(NamedTuple):
    """For a template that writes each argument apart, as Qwen3.5's XML and LFM's Python calls do."""

    string: Style | str  # a style, or the quote (perhaps none) around a string that is pasted in as it is
    scalar: Style
    array: Style
    object: Style

    def write(self, value: str | int) -> str:
        return _write_string(self.string, value) if isinstance(value, str) else str(value)


class ToolForm(NamedTuple):
    definition: Style | None  # None is Qwen3-Coder's XML
    is_wrapped: bool  # whether a definition is in {"type": "function", "function": ...}
    call: list[str]  # the parts of a call in their order, from "name", "id" and "arguments"
    arguments: Style | ValueForm
    result: list[str]  # likewise, from "result", "result name" and "result id"
    quotes_result: bool  # Llama 3 writes a result as a JSON string
    is_exact: bool  # false if the template escapes strings or writes values in a way of its own

    def write_definition(self, tool: dict[str, Any]) -> str:
        return _write_definition(tool, self.definition, self.is_wrapped)


def find_tool_form(render: Render) -> ToolForm | None:
    """None if the template leaves out definitions, calls or results, or writes definitions in a syntax of its own."""
    chat = probe_chat("user call result", tools=True)
    assert chat.tools
    tool = chat.tools[0]
    _, answer, result = chat.messages
    [call] = answer["tool_calls"]
    arguments = call["function"]["arguments"]
    first_key = next(iter(arguments))

    prompt = render(chat)
    candidates = product([*STYLES, None], (True, False))
    definition = next((form for form in candidates if _write_definition(tool, *form) in prompt), None)
    call_texts = {"name": call["function"]["name"], "id": call["id"], "arguments": first_key}
    call_parts = in_order(prompt, call_texts)
    # A result's name and id are those of its call, so they are looked for after that.
    after_call = prompt
    for part in call_parts:
        _, _, after_call = after_call.partition(call_texts[part])
    result_texts = {"result": result["content"], "result name": result["name"], "result id": result["tool_call_id"]}
    result_parts = in_order(after_call, result_texts)
    if definition is None or not {"name", "arguments", "result"} <= {*call_parts, *result_parts}:
        return None
    style = next((style for style in STYLES if style.write(arguments) in prompt), None)

    # The same chat with awkward texts shows how they are escaped.
    tool["function"]["description"] = arguments[first_key] = result["content"] = AWKWARD_TEXT
    prompt = render(chat)
    quotes_result = JSON.write(AWKWARD_TEXT) in prompt.partition(str(NUMBER))[2]  # the call ends with the number
    argument_form, is_exact = (style, style.write(arguments) in prompt) if style else _find_value_form(render)
    is_exact = is_exact and _write_definition(tool, *definition) in prompt
    return ToolForm(*definition, call_parts, argument_form, result_parts, quotes_result, is_exact)


def in_order(prompt: str, texts: dict[str, str]) -> list[str]:
    """The names of those texts that the prompt holds, in the order in which it holds them."""
    return sorted((name for name in texts if texts[name] in prompt), key=lambda name: prompt.index(texts[name]))


def _find_value_form(render: Render) -> tuple[ValueForm, bool]:
    """The form, and whether it is exact."""

    def prompt_with(value: Any) -> str:
        chat = probe_chat("user call result", tools=True)
        chat.messages[1]["tool_calls"][0]["function"]["arguments"] = {"key": value}
        return render(chat)

    # The value's place is where a number stands, since no template quotes or escapes that.
    before, _, after = prompt_with(NUMBER).partition(str(NUMBER))

    def written(value: Any) -> str:
        return prompt_with(value).removeprefix(before).removesuffix(after)

    string_forms: list[Style | str] = [JSON, PYTHON, "", '"', "'"]
    plain = [form for form in string_forms if _write_string(form, "word") == written("word")]
    awkward = [form for form in plain if _write_string(form, AWKWARD_TEXT) == written(AWKWARD_TEXT)]
    samples = (True, ["a", None], {"a": False})
    styles = [[style for style in STYLES if style.write(value) == written(value)] for value in samples]
    string = (awkward or plain or string_forms)[0]
    scalar, array, mapping = (found[0] if found else JSON for found in styles)
    return ValueForm(string, scalar, array, mapping), bool(awkward) and all(styles)


def _write_definition(tool: dict[str, Any], style: Style | None, is_wrapped: bool) -> str:
    function = tool["function"]
    if style:
        return style.write(tool if is_wrapped else function)
    lines = ["<function>", _element("name", function), _element("description", function), "<parameters>"]
    for name, schema in function["parameters"]["properties"].items():
        lines += ["<parameter>", f"<name>{name}</name>", _element("type", schema), _element("description", schema)]
        lines.append("</parameter>")
    required = JSON.write(function["parameters"]["required"])
    return "\n".join([*lines, f"<required>{required}</required>", "</parameters>", "</function>"])


def _element(tag: str, values: dict[str, Any]) -> str:
    return f"<{tag}>{values[tag]}</{tag}>"


def _write_string(form: Style | str, text: str) -> str:
    return form.write(text) if isinstance(form, Style) else form + text + form
