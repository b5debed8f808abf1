"""Reading the files of a run that may be changing, or damaged."""

from pathlib import Path

from homespun.runs.status import UNREADABLE

DAMAGE = (*UNREADABLE, ValueError, ArithmeticError)  # what computing with a damaged record can raise


def stamp(*paths: Path) -> tuple[tuple[int, int, int] | None, ...]:
    """Changes when any of these files does, or the list of a folder's files."""
    return tuple(_stamp(path) for path in paths)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
