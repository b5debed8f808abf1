"""The SHA-256 of a file, which is computed again only if the file may have changed."""

import hashlib
import os
import re
import time
from functools import cache
from pathlib import Path

from homespun.errors import InputError
from homespun.storage.cache import explain_full_cache
from homespun.storage.cache_use import use
from homespun.storage.files import cache_folder, fingerprint, write_text

LARGE_FILE_BYTES = 2**28  # Hashing a large corpus takes minutes, so the digest of a file beyond this is kept on disk.
# A file that is written twice within one tick of its file system's clock keeps its timestamps. FAT has the coarsest
# tick, of 2 seconds, so the timestamps of a file that is older than this are sure to show the next change.
SETTLED_SECONDS = 3


def file_digest(path: Path) -> str:
    """Other threads run while it hashes."""
    try:
        stat = path.stat()
        is_settled = time.time() - max(stat.st_mtime, stat.st_ctime) >= SETTLED_SECONDS
        if stat.st_size <= LARGE_FILE_BYTES:
            # On Windows ctime is the time of creation, so a rewrite that restores mtime would go unnoticed.
            may_memoize = is_settled and os.name != "nt"
            return _memoized_sha256(path, os.getcwd(), _state(stat)) if may_memoize else _sha256(path)
        saved = _saved_digest(path, stat)
        if saved.exists() and re.fullmatch(b"[0-9a-f]{64}", saved.read_bytes()):
            return saved.read_text(encoding="utf-8")
        digest = _sha256(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if is_settled:
        _save(saved, digest)
    return digest


def remember_digest(path: Path, digest: str) -> None:
    """For a file that this process has hashed while writing it, and that nobody writes to again."""
    stat = path.stat()
    if stat.st_size > LARGE_FILE_BYTES:
        _save(_saved_digest(path, stat), digest)


def _state(stat: os.stat_result) -> tuple[int, ...]:
    return (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def _saved_digest(path: Path, stat: os.stat_result) -> Path:
    return use(cache_folder() / "digests" / fingerprint(str(path.resolve()), *_state(stat)))


def _save(saved: Path, digest: str) -> None:
    with explain_full_cache():
        saved.parent.mkdir(parents=True, exist_ok=True)
        write_text(saved, digest)


@cache
def _memoized_sha256(path: Path, current_folder: str, file_state: tuple[int, ...]) -> str:
    """`current_folder` and `file_state` are there to be a part of the memo's key."""
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
