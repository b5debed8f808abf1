"""What state a run folder is in, as far as its small files tell. Nothing here writes, or reads a tensor."""

import contextlib
import re
from pathlib import Path
from typing import Literal

from homespun.errors import InputError
from homespun.runs.checkpoints import Checkpoint
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.format import NewerFormat
from homespun.settings.yaml_files import read_yaml

State = Literal["running", "stopped", "finished", "moved aside", "damaged", "newer format", "other tool"]

UNREADABLE = (InputError, OSError, LookupError, TypeError, AttributeError)  # what a damaged record can raise


def folders_in(parent: Path = RUNS) -> list[RunFolder]:
    """By name, whether or not they are runs. A hidden one is being written or removed."""
    if not parent.is_dir():
        return []
    return [RunFolder(path) for path in sorted(parent.iterdir()) if not path.name.startswith(".") and path.is_dir()]


def state_of(folder: RunFolder) -> State:
    if folder.is_being_trained():
        return "running"
    try:
        folder.manifest()  # raises unless this release can read it
        if original_name(folder):
            return "moved aside"
        checkpoint = newest_checkpoint(folder)
        if checkpoint is None:
            return "damaged" if folder.checkpoints.paths() else "stopped"
    except NewerFormat:
        return "newer format"
    except UNREADABLE:
        return "damaged"
    return "finished" if checkpoint.state.complete else "stopped"


def original_name(folder: RunFolder) -> str | None:
    """The name of a run that --overwrite moved aside. One that was last trained as `x.old-1` is the user's."""
    match = re.fullmatch(r"(.+)\.old-\d+", folder.path.name)
    if not match:
        return None
    name = folder.manifest().settings["name"]
    with contextlib.suppress(*UNREADABLE):  # it is written at each start, so a run that never started has none
        name = read_yaml(folder.path / "config.yaml")["name"]
    return match[1] if match[1] == name else None


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest that has all its files. Their contents are not verified."""
    for path in folder.checkpoints.paths().values():
        try:
            checkpoint = Checkpoint.open(path)
        except NewerFormat:
            raise
        except UNREADABLE:
            continue
        if all((path / file).is_file() for file in checkpoint.checksums):
            return checkpoint
    return None
