"""A request's tools, which of them the model may or must call, and whether a call keeps to that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from pydantic import AfterValidator, Field
from referencing import Registry
from referencing.exceptions import Unresolvable

from homespun.data.reply_parser import ToolCall
from homespun.serving.openai_api.errors import ApiError, invalid
from homespun.serving.openai_api.validation import Parameters, only
from homespun.serving.openai_api.wire import Json

FUNCTION_NAME = r"^[\w.-]{1,128}$"  # OpenAI's rule, widened to the names of MCP tools


class FunctionDefinition(Parameters):
    name: Annotated[str, Field(pattern=FUNCTION_NAME)]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class ToolDefinition(Parameters):
    type: Annotated[str, only("function", because="only functions can be called.")]
    function: FunctionDefinition


def _check_tool(tool: Json) -> Json:
    """The tool stays as it came, because templates write out its keys in their order."""
    ToolDefinition.model_validate(tool)
    return tool | {"function": {key: value for key, value in tool["function"].items() if value is not None}}


Tool = Annotated[Json, AfterValidator(_check_tool)]


@dataclass(frozen=True)
class ToolRules:
    """What `tools`, `tool_choice` and `parallel_tool_calls` come to."""

    offered: list[Json]  # the tools that the prompt shows
    single_call: bool = False
    requires_call: bool = False
    allowed: set[str] | None = None  # None passes on even a made-up name, to which apps answer with an error message
    named: str | None = None  # the one function that must be called

    def check_call(self, call: ToolCall) -> None:
        """Sampling is not constrained, so a promise about a call is kept by failing where the model breaks it."""
        if self.allowed is not None and call.name not in self.allowed:
            raise failed_call(f"The model called {call.name!r:.130}, which `tool_choice` does not allow.")
        for function in (tool["function"] for tool in self.offered):
            is_strict = function["name"] == call.name and function.get("strict")
            if is_strict and (mismatch := _schema_mismatch(function, call.arguments)):
                raise failed_call(f"The model's call does not fit the strict schema of {call.name}: {mismatch:.300}.")


def failed_call(message: str) -> ApiError:
    """Clients repeat a request that has this status, and another sample may do better."""
    return ApiError(500, message, code="tool_use_failed")


def tool_rules(tools: list[Json], tool_choice: Any, parallel_calls: bool) -> ToolRules:
    _check_definitions(tools)
    single_call = not parallel_calls
    match tool_choice:
        case "none":
            rules = ToolRules([])
        case "auto" | "required":
            rules = ToolRules(tools, single_call, requires_call=tool_choice == "required")
        case {"type": "function"}:
            name = _chosen_name(tool_choice, tools)
            rules = ToolRules(tools, single_call=True, requires_call=True, allowed={name}, named=name)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*entries], **unknown_inside},
            **unknown,
        } if not (unknown or unknown_inside):
            names = {_chosen_name(entry, tools) for entry in entries}
            offered = [tool for tool in tools if tool["function"]["name"] in names]
            rules = ToolRules(offered, single_call, requires_call=mode == "required", allowed=names)
        case _:
            raise invalid("tool_choice", "it should be `none`, `auto`, `required`, a function or `allowed_tools`.")
    if rules.requires_call and not rules.offered:
        raise invalid("tool_choice", "it requires a call, and there is no tool to call.")
    return rules


def _chosen_name(choice: Any, tools: Sequence[Json]) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}, **unknown} if not unknown:
            if any(tool["function"]["name"] == name for tool in tools):
                return name
            raise invalid("tool_choice", f"`tools` has no function {name!r:.130}.")
    raise invalid("tool_choice", 'a function is chosen with {"type": "function", "function": {"name": ...}}.')


def _check_definitions(tools: Sequence[Json]) -> None:
    names = set()
    for index, tool in enumerate(tools):
        function = tool["function"]
        if function["name"] in names:
            raise invalid(f"tools[{index}].function.name", "an earlier tool has the same name.")
        names.add(function["name"])
        if function.get("strict"):
            try:
                Draft202012Validator.check_schema(function.get("parameters", {}))
            except SchemaError as error:
                raise invalid(f"tools[{index}].function.parameters", f"{error.message:.300}.") from None


def _schema_mismatch(function: Json, arguments: Json) -> str | None:
    # Without a registry of its own, jsonschema would fetch any URL that a `$ref` names.
    validator = Draft202012Validator(function.get("parameters", {}), registry=Registry())
    try:
        error = best_match(validator.iter_errors(arguments))
    except (Unresolvable, RecursionError):
        raise invalid("tools", f"the schema of {function['name']} has a `$ref` that leads nowhere.") from None
    return error.message if error else None
