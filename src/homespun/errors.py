"""The ways in which a command ends early."""

import difflib
import traceback
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path


class HomespunError(Exception):
    """A failure during the work. The message names what went wrong and what to do."""

    status = 1

    def _render_traceback_(self) -> list[str]:
        """What IPython shows. Twenty frames of Homespun's own would bury the message."""
        frames = traceback.extract_tb(self.__traceback__)[1:]  # the first is IPython's
        callers = takewhile(lambda frame: not Path(frame.filename).is_relative_to(Path(__file__).parent), frames)
        return [*map(str.rstrip, traceback.format_list(list(callers))), f"{type(self).__name__}: {self}"]


class InputError(HomespunError, ValueError):
    """Bad input or a refusal, found before any work."""

    status = 2


class RewardError(HomespunError):
    """A user's reward function failed. In a cluster, every process raises it."""


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, which was saved first."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.status = 128 + signal


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to add to an error about a misspelt word, or nothing if no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
