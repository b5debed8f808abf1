"""Showing the schema's settings as a Python function's own keywords: to type checkers, `help` and completion."""

import inspect
import textwrap
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast, get_type_hints

from pydantic import BaseModel

from homespun.settings.schema import Settings, sections

P = ParamSpec("P")
R = TypeVar("R")

WIDTH = 100
INDENT = "    "
INTRODUCTION = "Each setting is a keyword argument. None leaves it unset, to be chosen for the model and the data."


def takes(schema: Callable[P, BaseModel]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """For a function that has `**settings`, which are thus not declared a second time."""

    def decorate(function: Callable[..., R]) -> Callable[P, R]:
        show_settings(function, cast(type[BaseModel], schema))
        return function

    return decorate


def show_settings(function: Callable[..., object], schema: type[BaseModel]) -> None:
    """Add the schema's fields to the function's signature and to its docstring."""
    signature = inspect.signature(function)
    *own, other_settings = signature.parameters.values()  # the last one also takes mlx-lm's names
    types = get_type_hints(schema)
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=types[name])
        for name, field in schema.model_fields.items()
        if name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=[*own, *added, other_settings])  # type: ignore[attr-defined]
    function.__doc__ = "\n\n".join([inspect.getdoc(function) or "", _wrap(INTRODUCTION), *_describe_sections(schema)])


def _describe_sections(schema: type[BaseModel]) -> list[str]:
    own = [name for name in schema.model_fields if name not in Settings.model_fields]
    paragraphs = []
    for title, names in ({"General": own} | sections()).items():
        lines = [title, "-" * len(title)]
        for name in names:
            field = schema.model_fields[name]
            lines += [f"{name} = {field.default!r}", _wrap(str(field.description), INDENT)]
        paragraphs.append("\n".join(lines))
    return paragraphs


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
