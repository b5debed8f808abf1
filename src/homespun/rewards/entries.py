"""The entries of the setting `reward`: how a run stores each, tells that it has changed, and knows that it may run it.

An entry is a built-in metric's name, FILE.py:NAME, or python:NAME@DIGEST for a function that was passed in Python. A
run stores no code. It can only name a file, which runs only if the user has named it too, on this machine.
"""

import contextlib
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from homespun.data.readers.files import content_key
from homespun.errors import InputError
from homespun.model.attention_code import is_trusted, trust
from homespun.rewards.base import Reward
from homespun.rewards.functions import RewardFunction, function_name, open_reward, split_file_and_name
from homespun.storage.files import fingerprint

IN_PYTHON = "python:"

_passed: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()  # by entry


def as_entries(reward: Any) -> Any:
    """The argument `reward`, with an entry in place of each function. The caller must keep the functions alive."""
    if callable(reward):
        reward = [reward]
    if not isinstance(reward, list | tuple):
        return reward
    entries: list[Any] = []
    for each in reward:
        if callable(each):
            entry = f"{IN_PYTHON}{function_name(each)}@{fingerprint(_code_of(each), len(entries))[:8]}"
            _passed[entry] = each
        entries.append(entry if callable(each) else each)
    return entries


def is_python_function(entry: str) -> bool:
    return entry.startswith(IN_PYTHON)


def trust_files(entries: Sequence[str]) -> list[str]:
    """To name a file is to ask to run it. The entries are returned with absolute paths."""
    absolute = []
    for entry in entries:
        if located := split_file_and_name(entry):
            path, name = located
            trust(_identity(path))
            entry = f"{os.path.abspath(path)}:{name}"
        absolute.append(entry)
    return absolute


def entries_digest(entries: Sequence[str]) -> str:
    """A file counts by its content, so it may move. What it imports is not seen."""
    parts = []
    for entry in entries:
        located = split_file_and_name(entry)
        parts.append([_content(located[0]), located[1]] if located else [entry])
    return fingerprint(parts)


def open_entry(entry: str, trusted: bool) -> Reward:
    """`trusted` allows a file that only a run's folder names."""
    if is_python_function(entry):
        name = entry.removeprefix(IN_PYTHON).rpartition("@")[0]
        if entry not in _passed:
            raise InputError(
                f"reward: {name} was a function in a Python session. Pass it again as `reward`, or put it in a file "
                "and give --reward FILE.py:NAME."
            )
        return RewardFunction(name, _passed[entry])

    located = split_file_and_name(entry)
    if located and not (trusted or is_trusted(_identity(located[0]))):
        raise InputError(
            f"The run's reward is code in {located[0]}, which you have not run on this machine as it is now. Read it, "
            "and then name it in --reward, or pass --trust-remote-code."
        )
    reward = open_reward(entry, "reward")
    return replace(reward, name=located[1]) if located and isinstance(reward, RewardFunction) else reward


def _content(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"reward: there is no file {path}.")
    return content_key([path])


def _identity(path: Path) -> str:
    """The place counts too, since the file can import its neighbours."""
    return f"{path.resolve()} {_content(path)}"


def _code_of(function: Any) -> object:
    """Only the code counts. The values that it refers to may change while it runs, as a counter or a cache does."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    if function.__name__ != "<lambda>":  # whose source is the whole line that it is in
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(function)
    return _bytecode(function.__code__) if hasattr(function, "__code__") else function.__name__


def _bytecode(code: CodeType) -> object:
    constants = [_constant(value) for value in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return _bytecode(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
