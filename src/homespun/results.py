"""How the objects that the Python functions return are shown in a notebook or at a prompt."""

import dataclasses
import textwrap
from pathlib import PurePath
from typing import Any, TypeVar

Result = TypeVar("Result")

WIDTH = 100
INDENT = "    "
MAX_ITEMS = 12  # of a list or a dict
MAX_TEXT = 400


def readable(result_type: type[Result]) -> type[Result]:
    """Give a dataclass a repr that is broken into lines, with its numbers rounded and its long values cut short."""
    result_type.__repr__ = _describe  # type: ignore[method-assign]
    return result_type


def _describe(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr]
        parts = [f"{key}={_describe(item)}" for key, item in fields]
        return _enclose(f"{type(value).__name__}(", parts, ")")
    if isinstance(value, dict):
        parts = [f"{key!r}: {_describe(item)}" for key, item in list(value.items())[:MAX_ITEMS]]
        return _enclose("{", parts + _omitted(len(value)), "}")
    if isinstance(value, list):
        return _enclose("[", [_describe(item) for item in value[:MAX_ITEMS]] + _omitted(len(value)), "]")
    if isinstance(value, PurePath):
        return repr(str(value))
    if isinstance(value, str) and len(value) > MAX_TEXT:
        return f"{value[:MAX_TEXT]!r}..."
    if isinstance(value, float):
        return f"{value:_.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, int) and value >= 10_000:
        return f"{value:_}"
    return repr(value)


def _omitted(count: int) -> list[str]:
    return [f"... {count - MAX_ITEMS} more"] if count > MAX_ITEMS else []


def _enclose(opening: str, parts: list[str], closing: str) -> str:
    line = opening + ", ".join(parts) + closing
    if len(line) <= WIDTH and "\n" not in line:
        return line
    return opening + "\n" + textwrap.indent(",\n".join(parts), INDENT) + ",\n" + closing
