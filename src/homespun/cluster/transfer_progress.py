"""Saying how a transfer between machines is going, so that a long one does not look like a hang."""

import logging
import time

from homespun.units import duration, size

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5.0


class TransferProgress:
    def __init__(self, what: str, total_bytes: int, quiet: bool = False) -> None:
        """`what` begins each line, as in "Receiving the data"."""
        self.what = what
        self.total_bytes = total_bytes
        self.quiet = quiet
        self.done_bytes = 0
        self._started = self._reported = time.monotonic()

    def advance(self, count: int) -> None:
        self.done_bytes += count
        now = time.monotonic()
        is_due = not self.quiet and now - self._reported >= SECONDS_BETWEEN_LINES
        if is_due and 0 < self.done_bytes < self.total_bytes:
            self._reported = now
            speed = self.done_bytes / (now - self._started)
            left = duration((self.total_bytes - self.done_bytes) / speed)
            log.info(f"{self.what}: {size(self.done_bytes)} of {size(self.total_bytes)}, {size(speed)}/s, {left} left")
