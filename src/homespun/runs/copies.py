"""Which folder holds this machine's copy of a run that it joins. Machines that share runs/ each have their own."""

import itertools
import logging
import re
from pathlib import Path

from filelock import FileLock

from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.manifest import RunManifest
from homespun.runs.status import UNREADABLE, folders_in, original_name
from homespun.storage.files import is_vacant

log = logging.getLogger(__name__)

CHOOSING_LOCK = ".joining"  # in runs/
MAX_STEM_BYTES = 190  # so that with a number after it, it is still a valid name


def choosing_lock() -> FileLock:
    """Hold it from choosing a folder until that is locked, so that two joiners never choose the same."""
    RUNS.mkdir(exist_ok=True)
    return FileLock(RUNS / CHOOSING_LOCK)


def find_copy(manifest: RunManifest, name: str | None) -> RunFolder | None:
    """A folder of this very run that no process is training. It may have any name, unless the user has given one."""
    pattern = rf"{re.escape(name)}(-\d+)?" if name else ".+"
    named = [folder for folder in folders_in() if re.fullmatch(pattern, folder.path.name)]
    copies = [folder for folder in named if _is_copy(folder, manifest) and not folder.is_being_trained()]
    # The folder that `train` made comes last, since that command may come back to it.
    return min(copies, key=lambda folder: not folder.joined.exists(), default=None)


def vacant_folder(name: str) -> RunFolder:
    """runs/NAME, or else the first of NAME-2, NAME-3 and so on that is free."""
    wanted = RunFolder(RUNS / name)
    if _is_free(wanted.path):
        return wanted
    stem = name.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
    path = next(filter(_is_free, (RUNS / f"{stem}-{number}" for number in itertools.count(2))))
    if wanted.is_being_trained():
        why = "is being trained by another process"
    else:
        why = "holds a different run" if wanted.exists() else "is taken"
    log.info(f"{wanted.path} {why}, so this machine's copy of the run is {path}.")
    return RunFolder(path)


def _is_copy(folder: RunFolder, manifest: RunManifest) -> bool:
    try:
        own = folder.manifest()
        if own.run_id is None or own.run_id != manifest.run_id or original_name(folder):
            return False
    except UNREADABLE:
        return False
    # A reward that failed is the one input that may be replaced within a run.
    return own.contents | {"reward": ""} == manifest.contents | {"reward": ""}


def _is_free(path: Path) -> bool:
    return is_vacant(path) and not path.is_symlink()
