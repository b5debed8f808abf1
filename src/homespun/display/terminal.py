"""Printing safely: text from data or a model cannot control the terminal, and a failed write cannot end a run."""

import contextlib
import dataclasses
import io
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def escape_controls(text: object) -> str:
    """Write control characters as \\xNN, so that the terminal shows an escape sequence instead of obeying it."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def print_result(text: object = "", end: str = "\n") -> None:
    """Print a command's result, on standard output."""
    _write(sys.stdout, escape_controls(text) + end)


def print_notice(text: object = "", end: str = "\n") -> None:
    """Print progress, a warning or an error, on standard error."""
    _write(sys.stderr, escape_controls(text) + end)


def print_json(result: Any) -> None:
    """Print a dataclass or a dict as one JSON object."""
    fields = result if isinstance(result, dict) else dataclasses.asdict(result)
    print_result(json.dumps(_with_nulls(fields), default=str))


def _with_nulls(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_path(path: Path, as_json: bool) -> None:
    """Print the result of a command that writes a file or a folder."""
    if as_json:
        print_json({"path": path})
    else:
        print_result(path)


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # The terminal or the pipe was closed. Sending the stream to the null device keeps later writes from failing,
        # including the flush when Python exits.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print_notice(prefix + record.getMessage())


# There is only one, so that calling `set_up` twice does not print each notice twice.
_HANDLER = _NoticeHandler()


def set_up() -> None:
    """Prepare the standard streams for a command, and print the `homespun` logger's notices on standard error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a legacy Windows code page cannot encode emoji
    logger = logging.getLogger("homespun")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)


@contextlib.contextmanager
def printing_notices() -> Iterator[None]:
    """Print the notices for a while, except those that the calling program's own logging prints already."""
    logger = logging.getLogger("homespun")
    handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else [])]
    levels = [handler.level for handler in handlers if _prints(handler)]
    handler = _NoticeHandler()
    handler.addFilter(lambda record: all(record.levelno < level for level in levels))

    previous_level = logger.level
    if previous_level == logging.NOTSET:  # a level that was set is the user's choice
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _prints(handler: logging.Handler) -> bool:
    return isinstance(handler, _NoticeHandler) or getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
