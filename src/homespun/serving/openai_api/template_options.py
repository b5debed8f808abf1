"""What `reasoning_effort` and `chat_template_kwargs` ask of a chat template, if it can do that."""

from typing import NamedTuple

from homespun.data.chat_renderer import Renderer
from homespun.serving.openai_api.errors import invalid, unsupported
from homespun.serving.openai_api.wire import Json

COMMON_EFFORTS = ("low", "medium", "high")  # a template that reads the effort may paste in any word, as gpt-oss's does
SERVERS_VARIABLES = ("messages", "tools", "add_generation_prompt")
SWITCH_PARAM = "chat_template_kwargs.enable_thinking"


class TemplateOptions(NamedTuple):
    thinking: bool | None  # None leaves it to the template
    variables: Json


def template_options(effort: str | None, kwargs: Json, renderer: Renderer, has_reasoning: bool) -> TemplateOptions:
    """`enable_thinking` stands for the template's own switch, whatever that is called."""
    variables = {name: value for name, value in kwargs.items() if value is not None}
    thinking = variables.pop("enable_thinking", None)
    if not isinstance(thinking, bool | None):
        raise invalid(SWITCH_PARAM, "it should be true or false.")
    for name in variables:
        _require_variable(name, renderer)

    if effort is not None:
        if thinking == (effort == "none") or variables.get("reasoning_effort", effort) != effort:
            raise invalid("reasoning_effort", "`chat_template_kwargs` says otherwise.")
        thinking = effort != "none"
        if thinking and renderer.reads("reasoning_effort"):
            _require_effort(effort, renderer)
            variables["reasoning_effort"] = effort
        elif thinking and renderer.thinking_switch is None:
            raise unsupported("reasoning_effort", "this model's chat template has no setting for it.")

    switch = renderer.thinking_switch
    if switch is None:
        if thinking not in (None, has_reasoning):
            reason = "always reasons" if has_reasoning else "has no reasoning"
            raise unsupported("reasoning_effort" if effort else SWITCH_PARAM, f"this model's chat template {reason}.")
        return TemplateOptions(None, variables)
    if thinking is not None and switch.variable in variables:
        # The variable may say more than on or off, such as a level or a budget, and then it must stay.
        if thinking == (variables[switch.variable] == switch.off):
            raise invalid(f"chat_template_kwargs.{switch.variable}", "the request also says the opposite.")
        return TemplateOptions(None, variables)
    return TemplateOptions(thinking, variables)


def _require_variable(name: str, renderer: Renderer) -> None:
    param = f"chat_template_kwargs.{name:.100}"
    if name in SERVERS_VARIABLES:
        raise invalid(param, "the server sets this variable.")
    if not (name.isidentifier() and renderer.reads(name)):
        raise unsupported(param, "this model's chat template does not read it.")


def _require_effort(effort: str, renderer: Renderer) -> None:
    if effort not in COMMON_EFFORTS and f"'{effort}'" not in renderer.source and f'"{effort}"' not in renderer.source:
        raise unsupported("reasoning_effort", f"this model's chat template does not know the level `{effort}`.")
