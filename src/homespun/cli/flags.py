"""The flags that several commands share, among them one for each setting in the schema."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from cyclopts import Group, Parameter

from homespun.cli.long_lists import split_list
from homespun.compat.mlx_lm import ALIASES
from homespun.settings.requests import Request
from homespun.settings.schema import sections

Command = TypeVar("Command", bound=Callable[..., None])

# `--data a b` gives a list. A value in brackets is a glob, so it must not be parsed as a JSON list.
ONE_OR_MORE = Parameter(consume_multiple=(1, None), negative=(), json_list=False, converter=split_list)

Json = Annotated[bool, Parameter(help="Print the result as one JSON object.", negative=(), show_default=False)]
Run = Annotated[str, Parameter(help="The model: a run's name or folder, a model folder or a Hugging Face id.")]
Data = Annotated[list[str] | None, ONE_OR_MORE, Parameter(help="Files, folders or globs.")]
Checkpoint = Annotated[str, Parameter(help="Which checkpoint of the run to use: last, best or a step number.")]
Device = Annotated[str, Parameter(help="Where to run the model: auto, cpu, cuda:N, mps, mlx or mlx:cpu.")]
Precision = Annotated[str, Parameter(help="The dtype to compute in: auto, float32, bfloat16 or float16.")]
MemoryLimit = Annotated[
    str | None,
    Parameter(help="The most memory to use, such as 8GB. For a run that offloaded, the default is the run's limit."),
]
Offload = Annotated[
    Literal["auto", "on", "off"],
    Parameter(help="Stream the model's layers from disk or RAM. auto streams as few as it must for the rest to fit."),
]
TrustRemoteCode = Annotated[
    bool, Parameter(help="Allow the Python code that comes with the model to run.", negative=())
]
SkipBadRows = Annotated[
    bool, Parameter(help="Skip and count the rows that cannot be parsed, instead of stopping.", negative=())
]


def with_settings(common: Sequence[str]) -> Callable[[Command], Command]:
    """Replace a command's `**settings` with one flag for each setting.

    `--help` first shows the `common` settings, --config and the command's own flags, and then the rest by section.
    """

    def decorate(command: Command) -> Command:
        first_panel = Group("Common settings", sort_key=0)
        flags = [_setting_flag(name, first_panel) for name in (*common, "config")]
        flags += _own_flags(command, first_panel)
        for position, (title, names) in enumerate(sections().items(), start=1):
            panel = Group(title, sort_key=position)
            flags += [_setting_flag(name, panel) for name in names if name not in common]
        flags += [_mlx_lm_flag(name) for name in ALIASES]
        return _with_parameters(command, flags)

    return decorate


def with_only_settings(names: Sequence[str]) -> Callable[[Command], Command]:
    """Replace a command's `**settings` with a flag for each of these settings."""

    def decorate(command: Command) -> Command:
        panel = Group("This machine's settings", sort_key=0)
        parameters = inspect.signature(command, eval_str=True).parameters.values()
        arguments = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY]
        flags = [_setting_flag(name, panel) for name in names]
        return _with_parameters(command, [*arguments, *flags, *_own_flags(command, panel)])

    return decorate


def _with_parameters(command: Command, parameters: Sequence[inspect.Parameter]) -> Command:
    """Cyclopts makes the flags from the function's signature and annotations."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _own_flags(command: Callable[..., None], group: Group) -> list[inspect.Parameter]:
    """The flags that the command declares itself, such as --json."""
    flags = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY:
            annotation = Annotated[parameter.annotation, Parameter(group=group, metavar="")]  # type: ignore[name-defined]
            flags.append(parameter.replace(annotation=annotation))
    return flags


def _setting_flag(name: str, group: Group) -> inspect.Parameter:
    """Values stay text, so that the schema converts and checks flags exactly as it does YAML keys."""
    field = Request.model_fields[name]
    description = str(field.description)
    if field.default not in (None, [], False):
        description += f" Default: {field.default}."
    options = Parameter(
        help=description,
        group=group,
        allow_repeating=True,  # the last one counts, so that a suggested flag can be added to the end of a command
        metavar="",
    )
    if field.annotation in (bool, bool | None):
        return _optional_flag(name, Annotated[bool | None, options])
    if field.annotation == list[str]:
        return _optional_flag(name, Annotated[list[str] | None, ONE_OR_MORE, options])
    return _optional_flag(name, Annotated[str | None, options])


def _mlx_lm_flag(name: str) -> inspect.Parameter:
    """The flags of mlx_lm.lora are accepted too. The manual lists them, and `--help` leaves them out."""
    _, meaning = ALIASES[name]
    is_switch = isinstance(meaning, dict)
    if is_switch:
        return _optional_flag(name, Annotated[bool | None, Parameter(show=False)])
    return _optional_flag(name, Annotated[str | None, Parameter(show=False)])


def _optional_flag(name: str, annotation: Any) -> inspect.Parameter:
    """The default is None, so that a flag which was not typed cannot override the config file."""
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
