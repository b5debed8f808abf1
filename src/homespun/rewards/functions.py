"""A user's function with TRL's reward signature: loading it, calling it, and checking what it returns."""

import asyncio
import contextlib
import copy
import inspect
import math
import statistics
import sys
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from homespun.data.formats import Message
from homespun.data.prompts import PromptRow
from homespun.errors import HomespunError, InputError, did_you_mean
from homespun.rewards.answers import Answer, reference_answer
from homespun.rewards.base import Reward, Rewards
from homespun.rewards.metrics import METRICS
from homespun.storage.files import fingerprint, native


@dataclass(frozen=True)
class RewardFunction:
    name: str
    function: Callable[..., Any]
    needs_references = False

    def check(self, rows: Sequence[PromptRow]) -> None:
        keywords = _keywords(rows, [Answer("")] * len(rows), step=0, log=_Log())
        try:
            inspect.signature(self.function).bind(**self._accepted(keywords))
        except TypeError as error:
            raise InputError(
                f"{self.name} cannot be called: {error}. Its arguments are passed by name, and can be: "
                f"{', '.join(keywords)}."
            ) from None

    def __call__(self, rows: Sequence[PromptRow], answers: Sequence[Answer], step: int = 0) -> Rewards:
        log = _Log()
        keywords = _keywords(rows, answers, step, log)
        try:
            result = self._call(keywords)
        except Exception as error:  # the function is a program, and can fail in any way
            raise self._failure(error, rows, keywords) from error

        values = self._one_for_each(rows, result, "returned")
        return Rewards(
            values=[self._checked(value, row) for value, row in zip(values, rows, strict=True)],
            extras={
                column: self._one_for_each(rows, extra, f"passed to log_extra, as `{column}`,")
                for column, extra in log.extras.items()
            },
            logged={name: statistics.fmean(logged) for name, logged in log.metrics.items()},
        )

    def _accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """A function without `**kwargs` gets only what it names."""
        parameters = inspect.signature(self.function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return keywords
        return {name: value for name, value in keywords.items() if name in parameters}

    def _call(self, keywords: dict[str, Any]) -> Any:
        result = self.function(**copy.deepcopy(self._accepted(keywords)))  # it must not change the next call's rows
        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
        return list(result) if inspect.isgenerator(result) else result

    def _failure(self, error: Exception, rows: Sequence[PromptRow], keywords: dict[str, Any]) -> HomespunError:
        """The function is given one row at a time, to find the one that it fails on."""
        for index, row in enumerate(rows):
            alone = {name: [value[index]] if isinstance(value, list) else value for name, value in keywords.items()}
            try:
                self._call(alone)
            except Exception as row_error:
                if type(row_error) is type(error):
                    return HomespunError(f"{row.place}: {self.name} raised {_describe(row_error)}")
        return HomespunError(f"{self.name} raised {_describe(error)}, on {_span(rows)} together but on none alone.")

    def _one_for_each(self, rows: Sequence[PromptRow], values: Any, verb: str) -> list[Any]:
        values = values.tolist() if hasattr(values, "tolist") else values  # an array or a tensor
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        listed = list(values) if is_list else []
        if len(listed) != len(rows):
            given = f"a list of {len(listed):,}" if is_list else f"{values!r:.60}"
            raise HomespunError(
                f"{self.name} {verb} {given} for {_span(rows)}. It must give a list with one value for each completion."
            )
        return listed

    def _checked(self, value: Any, row: PromptRow) -> float | None:
        if value is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, str) and math.isfinite(float(value)):
                return float(value)
        raise HomespunError(
            f"{row.place}: {self.name} returned {value!r:.60}. It must give a finite number, or None to skip a row."
        )


class _Log:
    """What a function passes to TRL's two callbacks."""

    def __init__(self) -> None:
        self.extras: dict[str, list[Any]] = defaultdict(list)
        self.metrics: dict[str, list[float]] = defaultdict(list)


def _keywords(rows: Sequence[PromptRow], answers: Sequence[Answer], step: int, log: _Log) -> dict[str, Any]:
    """TRL's, and `references` and `final_answers`, which give way to columns of those names."""
    names = dict.fromkeys(name for row in rows for name in row.columns if name != "prompt")
    return {
        "references": [str(reference_answer(row.reference)) if row.reference else None for row in rows],
        "final_answers": [str(answer) for answer in answers],
        **{name: [row.columns.get(name) for row in rows] for name in names},
        "prompts": [row.prompt_as_given for row in rows],
        "completions": [_completion(row, answer) for row, answer in zip(rows, answers, strict=True)],
        "completion_ids": [list(answer.token_ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=step),
        "log_extra": lambda column, values: log.extras[column].extend(values),
        "log_metric": lambda name, value: log.metrics[name].append(float(value)),
    }


def _completion(row: PromptRow, answer: Answer) -> str | list[Message]:
    """It keeps its reasoning, as in TRL, where functions reward the form of that."""
    if not row.is_conversational:
        return answer.raw
    message: Message = {"role": "assistant", "content": answer.raw}
    if answer.calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in answer.calls]
    return [message]


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """It has its own thread, as a notebook's already runs a loop. It stays, as a function's client is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _span(rows: Sequence[PromptRow]) -> str:
    return f"the row at {rows[0].place}" if len(rows) == 1 else f"the {len(rows):,} rows from {rows[0].place}"


def open_reward(reward: str | Callable[..., Any], setting: str) -> Reward:
    """`reward` is a built-in metric's name, FILE.py:NAME or a function. `setting` is the one that gave it."""
    if callable(reward):
        return RewardFunction(getattr(reward, "__name__", type(reward).__name__), reward)
    if isinstance(reward, str) and reward in METRICS:
        return METRICS[reward]
    file, _, name = str(reward).rpartition(":")
    if not file.lower().endswith(".py"):
        raise InputError(
            f"{setting} cannot be {reward!r}: it should be {', '.join(METRICS)} or FILE.py:NAME."
            + did_you_mean(str(reward), METRICS)
        )
    module = _run_file(Path(native(file)).expanduser(), setting)
    functions = [key for key, value in vars(module).items() if callable(value)]
    if name not in functions:
        raise InputError(f"{setting}: {file} has no function {name!r}.{did_you_mean(name, functions)}")
    return RewardFunction(reward, getattr(module, name))


def _run_file(path: Path, setting: str) -> ModuleType:
    """Unlike an import, this leaves no bytecode beside the file, and sees a change to it at the next call."""
    if not path.is_file():
        raise InputError(f"{setting}: there is no file {path}.")
    module = ModuleType(f"reward_{fingerprint(str(path.resolve()))}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    folder = str(path.resolve().parent)
    if folder not in sys.path:  # so that it can import its neighbours, as a script can
        sys.path.append(folder)
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except Exception as error:  # the file is a program, and can fail in any way
        raise InputError(f"{setting}: running {path} raised {_describe(error)}") from error
    return module
