"""Ending a user's function that does not return, or that a signal should not have to wait for."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

TICK = 0.25  # seconds between looks at the clock


class TimedOut(BaseException):
    """It is no Exception, so that the function's own `except Exception` lets it through."""


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    check_in: Callable[[], None]  # called while the work goes on. What it raises ends the work too

    def run(self, work: Callable[[], T]) -> T:
        deadline = time.monotonic() + self.seconds

        def check() -> None:
            self.check_in()
            if time.monotonic() > deadline:
                raise TimedOut

        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            return _run_with_interrupts(work, check)
        return _run_in_thread(work, check)


def _run_with_interrupts(work: Callable[[], T], check: Callable[[], None]) -> T:
    """The work stays in the main thread, with SIGALRM to itself, since many rewards set time limits of their own.

    A timer of CPU time interrupts work that holds the GIL, such as a regular expression. A thread interrupts work that
    waits, but only to end it.
    """
    assert sys.platform != "win32"
    is_working = True
    done = threading.Event()
    main_thread = threading.get_ident()

    def on_signal(number: int, frame: object) -> None:
        if is_working:
            check()

    def watch() -> None:
        while not done.wait(TICK):
            try:
                check()
            except (TimedOut, KeyboardInterrupt):
                signal.pthread_kill(main_thread, signal.SIGVTALRM)

    watcher = threading.Thread(target=watch, daemon=True)
    handler = signal.signal(signal.SIGVTALRM, on_signal)
    watcher.start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, TICK, TICK)
        return work()
    finally:
        is_working = False  # before any call, at which a signal could be handled
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        # By default this signal kills, and one may still be on its way.
        signal.signal(signal.SIGVTALRM, handler if callable(handler) else signal.SIG_IGN)


def _run_in_thread(work: Callable[[], T], check: Callable[[], None]) -> T:
    """A thread cannot be ended, so one that hangs is left behind. An executor would wait for it at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # `result` raises it again
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], TICK).done:
        check()
    return future.result()
