"""Finding out whether some process holds a `FileLock`."""

import os
import sys
from pathlib import Path

from filelock import FileLock


def is_locked(path: Path) -> bool:
    """It takes the lock for an instant, so whoever wants that lock must be willing to wait. In doubt, it is held."""
    try:
        if path.exists():
            _touch_lock(path)
    except FileNotFoundError:
        return False
    except OSError:  # filelock's Timeout is one
        return True
    return False


def _touch_lock(path: Path) -> None:
    if sys.platform == "win32":
        with FileLock(path, blocking=False):
            return
    import fcntl

    # A shared lock needs no right to write, and two processes that only look do not see each other.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)
