"""Turning Ctrl-C, SIGTERM and the page's request into a stop at a point where the run can be saved."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from homespun.runs.folder import RunFolder

log = logging.getLogger(__name__)

# The third Ctrl-C exits without saving. Not the second, since a launcher may pass on one that also arrived directly.
MAX_INTERRUPTS = 3
LOOK_SECONDS = 0.1  # between looks for a request to stop. A run asks at every layer, and its disk may be a network's


@contextmanager
def deferred_signals(folder: RunFolder) -> Iterator[Callable[[], int]]:
    """Yield a function that gives the number of the first signal that has arrived, or 0.

    A request in the run's folder counts as SIGTERM. Unlike a signal, it reaches any thread on any system.
    """
    received: list[int] = []
    next_look = 0.0

    def first_signal() -> int:
        nonlocal next_look
        if not received and time.monotonic() >= next_look:
            next_look = time.monotonic() + LOOK_SECONDS
            if is_asked_to_stop(folder):
                received.append(signal.SIGTERM.value)
        return received[0] if received else 0

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) >= MAX_INTERRUPTS:
            raise KeyboardInterrupt

    previous_handlers = {number: signal.signal(number, handle) for number in _stop_signals()}
    try:
        yield first_signal
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def is_asked_to_stop(folder: RunFolder) -> bool:
    """If it is, the log says so."""
    if not os.path.exists(folder.stop_request):  # unlike Path.exists, this never raises
        return False
    log.info("Stopping, as asked on the page of `homespun serve`.")
    return True


def _stop_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():  # Python lets only that one handle signals
        return []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGBREAK"):  # Windows
        numbers.append(signal.SIGBREAK)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    return numbers
