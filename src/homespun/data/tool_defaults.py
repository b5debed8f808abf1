"""The parts of a tool's definition that OpenAI's API lets a client leave out, and some chat templates insist on."""

from collections.abc import Callable, Sequence
from typing import Any

from homespun.data.call_probing import NAME, SCHEMA

Function = dict[str, Any]
AddDefault = Callable[[Function], Function]


def _add_description(function: Function) -> Function:
    return _or_else(function, {"description": ""})


def _add_parameters(function: Function) -> Function:
    parameters = _or_else(function.get("parameters", {}), {"type": "object", "properties": {}})
    return function | {"parameters": parameters}


def _add_parameter_descriptions(function: Function) -> Function:
    properties = function.get("parameters", {}).get("properties")
    if not isinstance(properties, dict):
        return function
    described = {
        key: _add_description(value) if isinstance(value, dict) else value for key, value in properties.items()
    }
    return function | {"parameters": function["parameters"] | {"properties": described}}


def _or_else(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The given keys keep their order, in which templates write them out."""
    return given | {key: value for key, value in defaults.items() if key not in given}


_UNDESCRIBED = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
# Each with a function that lacks only what it adds.
_PROBES: dict[AddDefault, Function] = {
    _add_description: {"name": NAME, "parameters": SCHEMA},
    _add_parameters: {"name": NAME, "description": "A tool."},
    _add_parameter_descriptions: {"name": NAME, "description": "A tool.", "parameters": _UNDESCRIBED},
}


def needed_defaults(can_render: Callable[[list[dict[str, Any]]], bool]) -> tuple[AddDefault, ...]:
    """Only those that the template fails without. Any other would make the prompt differ from training's."""
    return tuple(
        add for add, function in _PROBES.items() if not can_render([{"type": "function", "function": function}])
    )


def with_defaults(tool: dict[str, Any], defaults: Sequence[AddDefault]) -> dict[str, Any]:
    for add in defaults:
        tool = tool | {"function": add(tool["function"])}
    return tool
