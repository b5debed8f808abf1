"""The space that files take, and that removing them frees, where some are hard links of each other."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

Inode = tuple[int, int] | Path  # a path, on a disk that does not number its files


def is_link(path: Path) -> bool:
    try:
        return _is_link(path.lstat())
    except OSError:
        return False


def walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """`path` and all that is in it. Links are not followed, and what vanishes or cannot be read is left out."""
    try:
        status = path.lstat()  # on Windows, `os.scandir` would give no inode and no count of links
        yield path, status
        children = list(path.iterdir()) if stat.S_ISDIR(status.st_mode) and not _is_link(status) else []
    except OSError:
        return
    for child in children:
        yield from walk(child)


def bytes_in(paths: Iterable[Path]) -> int:
    """A file with several names counts once."""
    return sum({inode: status.st_size for path in paths for inode, status in _files(path)}.values())


def bytes_freed(paths: Iterable[Path]) -> list[int]:
    """What removing each would free, in this order. A file counts with its last name, and not at all if one stays."""
    names_removed: Counter[Inode] = Counter()
    sizes = []
    for path in paths:
        freed = 0
        for inode, status in _files(path):
            names_removed[inode] += 1
            if names_removed[inode] >= status.st_nlink:
                freed += status.st_size
        sizes.append(freed)
    return sizes


def _files(path: Path) -> Iterator[tuple[Inode, os.stat_result]]:
    for file, status in walk(path):
        if stat.S_ISREG(status.st_mode):
            yield ((status.st_dev, status.st_ino) if status.st_ino else file), status


def _is_link(status: os.stat_result) -> bool:
    """A junction is Windows' other kind of link to a folder."""
    is_junction = os.name == "nt" and status.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT  # type: ignore[attr-defined]
    return stat.S_ISLNK(status.st_mode) or is_junction
