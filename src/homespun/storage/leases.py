"""Keeping a checkpoint or a cache entry from being removed while a process uses it.

A lease is an empty file in the cache, so a reader writes nothing into a run folder. Each process keeps its leases in a
folder that it holds a lock on. Unlike a process id, a lock means the same in another container and after a restart.
"""

import atexit
import contextlib
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from homespun.storage.files import cache_folder, fingerprint
from homespun.storage.locks import is_locked

LOCK = "lock"
PROCESS_FOLDER = re.compile(r"process-[0-9a-f]{16}")
MAX_WAIT_SECONDS = 30  # for another process to take a lease or to rename a folder

_own_locks: dict[Path, FileLock] = {}  # by the folder of leases, which changes if HOMESPUN_CACHE does


class Lease:
    """A claim on a path. It ends with `release`, with this object, or with its process."""

    def __init__(self, path: Path) -> None:
        files = []
        # Without a writable cache, reading is merely unprotected.
        with contextlib.suppress(OSError), no_new_leases():
            files.append(_own_folder() / f"{_key(path)}-{secrets.token_hex(4)}")
            files[0].touch()
        self.release = weakref.finalize(self, _remove, files, os.getpid())


def is_leased(*paths: Path) -> bool:
    """Whether a live process has a lease on any of them."""
    keys = {_key(path) for path in paths}
    for folder in _process_folders():
        leased = {file.name.partition("-")[0] for file in _children(folder)}
        if keys & leased and _is_alive(folder):
            return True
    return False


@contextlib.contextmanager
def no_new_leases() -> Iterator[None]:
    """Whoever removes a path does so in this block, so that none is leased between the check and the removal."""
    _leases_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(_leases_folder() / LOCK, timeout=MAX_WAIT_SECONDS):
        yield


def own_file(prefix: str) -> Path:
    """A new name for a file that `live_files` finds for as long as this process lives."""
    with no_new_leases():
        return _own_folder() / f"{prefix}-{secrets.token_hex(4)}"


def live_files(prefix: str) -> list[Path]:
    """Those of all the processes that are alive."""
    files = (file for folder in _process_folders() for file in _children(folder))
    return [file for file in files if file.name.startswith(f"{prefix}-") and _is_alive(file.parent)]


def _own_folder() -> Path:
    lock = _own_locks.get(_leases_folder())
    if lock is None or not Path(lock.lock_file).exists():  # the user may have deleted the cache
        for abandoned in _process_folders():
            if not _is_alive(abandoned):
                shutil.rmtree(abandoned, ignore_errors=True)
        folder = _leases_folder() / f"process-{secrets.token_hex(8)}"
        folder.mkdir()
        lock = FileLock(folder / LOCK, blocking=False, thread_local=False)
        lock.acquire()
        atexit.register(_leave, lock, os.getpid())
        _own_locks[_leases_folder()] = lock
    return Path(lock.lock_file).parent


def _is_alive(folder: Path) -> bool:
    # On some network disks, a process that tested its own lock would lose it.
    own_lock = _own_locks.get(folder.parent)
    is_own = own_lock is not None and Path(own_lock.lock_file).parent == folder
    return is_own or is_locked(folder / LOCK)


def _process_folders() -> list[Path]:
    return [path for path in _children(_leases_folder()) if PROCESS_FOLDER.fullmatch(path.name)]


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # it was never made, or its process has just ended
        return []


def _leases_folder() -> Path:
    return cache_folder().absolute() / "leases"


def _key(path: Path) -> str:
    return fingerprint(str(path.resolve()))


def _remove(files: list[Path], owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's leases
        for file in files:
            with contextlib.suppress(OSError):
                file.unlink()


def _leave(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:
        lock.release()
        shutil.rmtree(Path(lock.lock_file).parent, ignore_errors=True)
