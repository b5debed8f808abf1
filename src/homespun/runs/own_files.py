"""Telling what Homespun writes in a run folder from what a user has put there."""

import re
from pathlib import Path

from homespun.storage.disk_usage import is_link, walk
from homespun.storage.files import partial_target

# These are paths within the run folder, or within its copy of another run.
OWN_PATHS = (
    r"run\.json|config\.yaml|metrics\.jsonl|health\.jsonl|answers\.jsonl|loss\.png|\.lock",
    r"base|parent|reference\.bin|datasets\.json|joined\.json|\.stop",
    r"tokenizer(/[^/]+)?",
    r"checkpoints(/(damaged-|superseded-)?step-\d+(/(state\.json|(model|optimizer|outer)\.safetensors))?)?",
    r"data(/(rows-[^/]+\.jsonl|image-[^/]+))?",
)
OWN_PATH = re.compile(rf"((base|parent)/)*({'|'.join(OWN_PATHS)})")
LIBRARIES_FOLDERS = ("profile", "tensorboard", "wandb")  # whose contents a library chooses, links included
FILE_BROWSERS_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")


def first_foreign_file(run: Path, within: Path) -> Path | None:
    """A file, folder or link that Homespun did not make. `within` is the folder `run`, or something in it."""
    return next((path for path, _ in walk(within) if path != run and not _is_own(run, path)), None)


def _is_own(run: Path, path: Path) -> bool:
    relative = path.relative_to(run)
    if relative.parts[0] in LIBRARIES_FOLDERS or path.name in FILE_BROWSERS_FILES:
        return True
    if any(partial_target(Path(part)) for part in relative.parts):
        return True
    return bool(OWN_PATH.fullmatch(relative.as_posix())) and not is_link(path)
