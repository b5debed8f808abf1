"""The types of settings that can be written in several ways, such as "a,b", 200M and 8GB."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from homespun import units
from homespun.storage.files import native

# No memory or disk limit is under a megabyte, so a smaller number is a size whose unit was forgotten.
_MIN_BYTES = 10**6


def _as_list(value: Any) -> list[Any]:
    """Accept one value where a list belongs. Commas are left alone, as they can be part of a path or a prompt."""
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def split_commas(value: Any) -> list[str]:
    """Accept "a,b", ["a", "b"] or a mix of the two. A mapping becomes its KEY=VALUE entries."""
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return [word.strip() for entry in _as_list(value) for word in str(entry).split(",")]


def parse_count(value: Any) -> Any:
    if isinstance(value, str):
        return units.parse(value, units.COUNTS, "200M or 2e8")
    return value


def _parse_bytes(value: Any) -> Any:
    if isinstance(value, str):
        value = units.parse(value, units.BYTES, "8GB")
    if isinstance(value, int | float) and value < _MIN_BYTES:
        raise ValueError("it needs a unit, as in 8GB")
    return value


def _parse_bytes_or_zero(value: Any) -> Any:
    return 0 if value in (0, "0") else _parse_bytes(value)


def native_path(path: str) -> str:
    # Between double quotes, YAML reads the \t of "C:\train" as a tab.
    has_control_character = any(character < " " for character in path)
    if has_control_character and not os.path.lexists(path):
        raise ValueError("it has a control character. In YAML, put a Windows path in single quotes")
    return native(path) if path else path


TextList = Annotated[list[str], BeforeValidator(_as_list)]
CommaList = Annotated[list[str], BeforeValidator(split_commas)]
Numbers = Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], BeforeValidator(split_commas)]
PositiveNumbers = Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(split_commas)]
Trackers = Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(split_commas)]
Count = Annotated[int, BeforeValidator(parse_count)]
Bytes = Annotated[int, BeforeValidator(_parse_bytes)]
BytesOrZero = Annotated[int, BeforeValidator(_parse_bytes_or_zero)]
