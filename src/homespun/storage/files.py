"""Writing files so that a kill or a full disk leaves the old version or the new one, never half of either."""

import glob
import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from homespun.errors import InputError

# A file or folder is written as .partial-TAG-NAME, with a random tag, and then renamed to NAME.
PARTIAL = ".partial-"
TAG_LENGTH = 8
REMOVING = "removing"  # This is the tag of one that is on its way out, and that no process will come back to.
PARTIAL_NAME = re.compile(rf"{re.escape(PARTIAL)}(?:[0-9a-f]{{{TAG_LENGTH}}}|{REMOVING})-(.+)")
WINDOWS_RENAME_WAITS = (0.05, 0.2, 1.0, 3.0)  # These are seconds, chosen to outlast a virus scan of one file.


def cache_folder() -> Path:
    """Where tokenized data and measurements are kept. Everything in it can be made again."""
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(os.environ.get("HOMESPUN_CACHE") or Path(base) / "homespun")


def native(path: str) -> str:
    """Make a path that was written for Windows work on any system. A file with a backslash in its name keeps it."""
    if os.name == "nt" or os.path.lexists(path):
        return path
    return path.replace("\\", "/")


def fingerprint(*parts: object) -> str:
    """A short digest of JSON values. Run folders store it, so it must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return value


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    write_blocks(path, [content])


def write_blocks(path: Path, blocks: Iterable[bytes]) -> None:
    partial = _partial_path(path)
    try:
        with partial.open("wb") as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` once the block has succeeded. `path` is absent or empty."""
    for abandoned in path.parent.glob(f"{PARTIAL}{'?' * TAG_LENGTH}-{glob.escape(path.name)}"):  # A writer was killed.
        remove_folder(abandoned)
    partial = _partial_path(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        _sync_folder(partial)
        if path.is_dir():
            path.rmdir()
        rename(partial, path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def require_vacant(path: Path) -> None:
    if not is_vacant(path):
        raise InputError(f"{path} already exists, and Homespun never overwrites your files. Name a new folder.")


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill cannot leave half a folder under a trusted name."""
    partial = _partial_path(path)
    rename(path, partial)
    shutil.rmtree(partial, ignore_errors=True)


def mark_for_removal(path: Path) -> Path:
    """Give a file or a folder a name that nothing trusts, and return that for `delete`."""
    if is_being_removed(path):
        return path
    marked = path.with_name(f"{PARTIAL}{REMOVING}-{partial_target(path) or path.name}")
    if marked.exists():  # An earlier removal was killed.
        delete(marked)
    rename(path, marked)
    return marked


def is_being_removed(path: Path) -> bool:
    return path.name.startswith(f"{PARTIAL}{REMOVING}-")


def delete(path: Path) -> None:
    """Links are removed and not followed. Unlike `remove_folder`, it raises if anything stays."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)  # One file that cannot go does not keep the others.
    if path.exists():
        shutil.rmtree(path)


def partial_target(path: Path) -> str | None:
    """The name that a partial file or folder was to have, or None for any other path."""
    match = PARTIAL_NAME.fullmatch(path.name)
    return match[1] if match else None


def clear_partial(folder: Path) -> None:
    """Remove what killed writers left. The caller holds the lock on `folder`."""
    for path in folder.glob(f"{PARTIAL}*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def rename(source: Path, target: Path) -> None:
    # On Windows a virus scanner or indexer may hold a new file open for a moment.
    waits = WINDOWS_RENAME_WAITS if os.name == "nt" else ()
    for seconds in waits:
        try:
            os.replace(source, target)
            return
        except PermissionError:
            time.sleep(seconds)
    os.replace(source, target)


def link_or_copy(source: str, target: str) -> None:
    """For a file that is never changed in place, a hard link is as good as a copy, and takes no space."""
    try:
        os.link(source, target)
    except OSError:  # another disk, or one without links
        shutil.copy(source, target)


def _partial_path(path: Path) -> Path:
    name = partial_target(path) or path.name  # With a new tag, it still matches what `new_folder` clears.
    tag = secrets.token_hex(TAG_LENGTH // 2)
    return path.with_name(f"{PARTIAL}{tag}-{name}")


def _sync_folder(folder: Path) -> None:
    """Make the folder's list of names survive a power cut."""
    if os.name == "nt":  # Windows cannot open a folder.
        return
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
