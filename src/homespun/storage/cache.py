"""Results that are computed once for given content, and kept on disk."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock

from homespun.hardware.memory import release_heap
from homespun.storage.cache_use import use
from homespun.storage.checksums import CHECKSUMS_FILE, is_intact, write_checksums
from homespun.storage.direct_io import DiskError
from homespun.storage.files import cache_folder, clear_partial, fingerprint, new_folder, remove_folder

log = logging.getLogger(__name__)

VERSION = 3  # Raise it when the same input would now be stored differently.

# Damage to these would change what a run learns, so they are checked each time that they are opened.
CHECKED_KINDS = ("text", "chats", "bpe", "demo", "image-names", "surveys", "packed", "rows")
QUICKLY_CHECKED_KINDS = ("packed",)  # A model has one such entry for each layer, and each is large.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


_may_build = ContextVar("may_build", default=True)


class NotCached(Exception):
    """Under `only_cached`, something would have to be computed."""


@contextmanager
def only_cached() -> Iterator[None]:
    """In this block and on this thread, `cached` raises NotCached instead of building anything."""
    token = _may_build.set(False)
    try:
        yield
    finally:
        _may_build.reset(token)


def cache_entry(kind: str, key: object) -> Path:
    """The folder that belongs to `key`, which may not exist yet. From now on it counts as in use."""
    return use(entry_path(kind, key))


def entry_path(kind: str, key: object) -> Path:
    """As `cache_entry`, for whoever only looks."""
    return cache_folder() / kind / fingerprint(VERSION, key)


def find_cached(kind: str, key: object) -> Path | None:
    """The folder that `cached` would return, if it has been built."""
    ready = cache_entry(kind, key) / "ready"
    return ready if _is_usable(kind, ready) else None


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `build` fills if nobody has yet. Of two runs that want it, one waits."""
    entry = cache_entry(kind, key)
    ready = entry / "ready"
    if _is_usable(kind, ready):
        return ready
    if not _may_build.get():
        raise NotCached(kind)
    with explain_full_cache():
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock"):
            if _is_usable(kind, ready):  # Another process built it while this one waited for the lock.
                return ready
            if (ready / CHECKSUMS_FILE).exists():  # Earlier releases wrote none.
                log.warning("The cache in %s is damaged, so it is being rebuilt.", ready)
            if ready.exists():
                remove_folder(ready)
            clear_partial(entry)
            with new_folder(ready) as folder:
                build(folder)
                if kind in CHECKED_KINDS:
                    write_checksums(folder)
    release_heap()
    return ready


@contextmanager
def explain_full_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise DiskError(
            f"Cannot write to the cache, {cache_folder()}: {error.strerror}. Free some space there, or set "
            "HOMESPUN_CACHE to a folder on another disk. Then the same command resumes."
        ) from error


def _is_usable(kind: str, ready: Path) -> bool:
    return is_intact(ready, kind in QUICKLY_CHECKED_KINDS) if kind in CHECKED_KINDS else ready.exists()
