"""A user's own attention functions.

A run stores their source, so opening a run could execute code. Only source that the user has trusted on this machine
is ever run: trust is an empty file in the cache folder, named after the source's hash.
"""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from homespun.errors import InputError
from homespun.storage.files import cache_folder, fingerprint


def read_and_trust(path: str) -> str:
    """To name a file in `attention_code` is to ask to run it, now and whenever its run is opened on this machine."""
    try:
        source = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"attention_code: cannot read {path} ({error}).") from None
    trust(source)
    return source


def trust(source: str) -> None:
    marker = _trust_marker(source)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def is_trusted(source: str) -> bool:
    return _trust_marker(source).exists()


@cache
def functions_in(source: str) -> dict[str, Callable[..., Any]]:
    """Runs the source if it is trusted, and returns the functions that it defines."""
    if not is_trusted(source):
        raise InputError(
            "This model's attention is Python code that you have not run on this machine before. Read `code` in its "
            "run.json, and then pass --trust-remote-code."
        )
    # The code runs in a registered module, because PyTorch's compiler imports the module of a function that it traces.
    module_name = f"attention_code_{fingerprint(source)}"
    module = sys.modules.setdefault(module_name, ModuleType(module_name))
    try:
        exec(compile(source, "attention_code", "exec"), vars(module))
    except Exception as error:  # a user's program can fail in any way
        raise InputError(f"attention_code does not run: {type(error).__name__}: {error}.") from None
    return {name: value for name, value in vars(module).items() if callable(value)}


def _trust_marker(source: str) -> Path:
    return cache_folder() / "trusted" / fingerprint(source)
