"""A user's function with TRL's reward signature: loading it, calling it, and checking what it returns."""

import asyncio
import contextlib
import copy
import inspect
import logging
import math
import statistics
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from homespun.data.formats import Message
from homespun.data.prompts import PromptRow
from homespun.errors import InputError, RewardError, did_you_mean
from homespun.rewards.answers import Answer, reference_answer
from homespun.rewards.base import Progress, Reward, Rewards
from homespun.rewards.metrics import METRICS
from homespun.rewards.time_limit import TimedOut, TimeLimit
from homespun.storage.files import fingerprint, native
from homespun.units import duration

log = logging.getLogger(__name__)

FAILURES = (Exception, SystemExit, TimedOut)  # a function is a program, and can fail in any way


@dataclass(frozen=True)
class RewardFunction:
    name: str
    function: Callable[..., Any]
    needs_references = False

    def check(self, rows: Sequence[PromptRow]) -> None:
        keywords = _keywords(rows, [Answer("")] * len(rows), Progress(0, None), _Log())
        try:
            inspect.signature(self.function).bind(**self._accepted(keywords))
        except TypeError as error:
            raise InputError(
                f"{self.name} cannot be called: {error}. Its arguments are passed by name, and can be: "
                f"{', '.join(keywords)}."
            ) from None

    def __call__(self, rows: Sequence[PromptRow], answers: Sequence[Answer], progress: Progress) -> Rewards:
        reported = _Log()
        keywords = _keywords(rows, answers, progress, reported)
        try:
            result = self._call(keywords, progress.time_limit)
        except FAILURES as error:
            raise self._failure(error, rows, keywords, progress.time_limit) from error

        values = self._one_for_each(rows, result, "returned")
        return Rewards(
            values=[self._checked(value, row) for value, row in zip(values, rows, strict=True)],
            extras={
                column: self._one_for_each(rows, extra, f"passed to log_extra, as `{column}`,")
                for column, extra in reported.extras.items()
            },
            logged={name: statistics.fmean(logged) for name, logged in reported.metrics.items()},
        )

    def _accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """A function without `**kwargs` gets only what it names."""
        parameters = inspect.signature(self.function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return keywords
        return {name: value for name, value in keywords.items() if name in parameters}

    def _call(self, keywords: dict[str, Any], time_limit: TimeLimit | None) -> Any:
        if time_limit:
            return time_limit.run(lambda: self._call(keywords, None))
        result = self.function(**copy.deepcopy(self._accepted(keywords)))  # it must not change the next call's rows
        if inspect.isawaitable(result):
            future = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
            try:
                result = future.result()
            finally:
                future.cancel()  # if it was interrupted
        return list(result) if inspect.isgenerator(result) else result

    def _failure(
        self, error: BaseException, rows: Sequence[PromptRow], keywords: dict[str, Any], time_limit: TimeLimit | None
    ) -> RewardError:
        """The function is given one row's answers at a time, to find the row that it fails on."""
        if isinstance(error, TimedOut):
            log.info("%s takes too long. It is given one row at a time, to find the row at fault.", self.name)
        for place, indices in groupby(range(len(rows)), key=lambda index: rows[index].place):
            own = list(indices)
            part = slice(own[0], own[-1] + 1)
            alone = {name: value[part] if isinstance(value, list) else value for name, value in keywords.items()}
            try:
                self._call(alone, time_limit)
            except FAILURES as row_error:
                if type(row_error) is type(error):
                    return RewardError(f"{place}: {self.name} {self._what_it_did(row_error, time_limit)}.")
        problem = self._what_it_did(error, time_limit)
        return RewardError(f"{self.name} {problem}, on {_span(rows)} together but on none alone.")

    def _what_it_did(self, error: BaseException, time_limit: TimeLimit | None) -> str:
        file = getattr(getattr(self.function, "__code__", None), "co_filename", None)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        if isinstance(error, TimedOut) and time_limit:
            return f"did not return within the reward_timeout of {duration(time_limit.seconds)}{where}"
        return f"raised {_describe(error).rstrip('.')}{where}"

    def _one_for_each(self, rows: Sequence[PromptRow], values: Any, verb: str) -> list[Any]:
        values = values.tolist() if hasattr(values, "tolist") else values  # an array or a tensor
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        listed = list(values) if is_list else []
        if len(listed) != len(rows):
            given = f"a list of {len(listed):,}" if is_list else f"{values!r:.60}"
            raise RewardError(
                f"{self.name} {verb} {given} for {_span(rows)}. It must give a list with one value for each completion."
            )
        return listed

    def _checked(self, value: Any, row: PromptRow) -> float | None:
        if value is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, str) and math.isfinite(float(value)):
                return float(value)
        raise RewardError(
            f"{row.place}: {self.name} returned {value!r:.60}. It must give a finite number, or None to skip a row."
        )


class _Log:
    """What a function passes to TRL's two callbacks."""

    def __init__(self) -> None:
        self.extras: dict[str, list[Any]] = defaultdict(list)
        self.metrics: dict[str, list[float]] = defaultdict(list)


def _keywords(
    rows: Sequence[PromptRow], answers: Sequence[Answer], progress: Progress, reported: _Log
) -> dict[str, Any]:
    """TRL's, and `references` and `final_answers`, which give way to columns of those names."""
    names = dict.fromkeys(name for row in rows for name in row.columns if name != "prompt")
    return {
        "references": [str(reference_answer(row.reference)) if row.reference else None for row in rows],
        "final_answers": [str(answer) for answer in answers],
        **{name: [row.columns.get(name) for row in rows] for name in names},
        "prompts": [row.prompt_as_given for row in rows],
        "completions": [_completion(row, answer) for row, answer in zip(rows, answers, strict=True)],
        "completion_ids": [list(answer.token_ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=progress.step, max_steps=progress.max_steps),
        "log_extra": lambda column, values: reported.extras[column].extend(values),
        "log_metric": lambda name, value: reported.metrics[name].append(float(value)),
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


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _span(rows: Sequence[PromptRow]) -> str:
    count = len({row.place for row in rows})
    span = f"the row at {rows[0].place}" if count == 1 else f"the {count:,} rows from {rows[0].place}"
    return span if count == len(rows) else f"{len(rows):,} answers to {span}"


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def split_file_and_name(reward: str) -> tuple[Path, str] | None:
    """The parts of FILE.py:NAME, or None for anything else."""
    file, _, name = reward.rpartition(":")
    return (Path(native(file)).expanduser(), name) if file.lower().endswith(".py") else None


def open_reward(reward: str | Callable[..., Any], setting: str) -> Reward:
    """`reward` is a built-in metric's name, FILE.py:NAME or a function. `setting` is the one that gave it."""
    if callable(reward):
        return RewardFunction(function_name(reward), reward)
    if isinstance(reward, str) and reward in METRICS:
        return METRICS[reward]
    located = split_file_and_name(str(reward))
    if located is None:
        raise InputError(
            f"{setting} cannot be {reward!r}: it should be {', '.join(METRICS)} or FILE.py:NAME."
            + did_you_mean(str(reward), METRICS)
        )
    file, name = located
    module = _run_file(file, setting)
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
    except FAILURES as error:
        raise InputError(f"{setting}: running {path} raised {_describe(error)}") from error
    return module
