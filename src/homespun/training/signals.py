"""Turning Ctrl-C and SIGTERM into a stop at a point where the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from homespun.errors import Stopped


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yield a function that raises Stopped once a signal has come."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 2:  # a launcher may pass on the Ctrl-C that we also got directly
            raise KeyboardInterrupt

    def check() -> None:
        if received:
            raise Stopped(received[0])

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in numbers if main}
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
