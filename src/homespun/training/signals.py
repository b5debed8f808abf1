"""Turning Ctrl-C and SIGTERM into a stop at a point where the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the number of a signal that has come, or 0."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 2:  # a launcher may pass on the Ctrl-C that we also got directly
            raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in numbers if main}
    try:
        yield lambda: received[0] if received else 0
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
