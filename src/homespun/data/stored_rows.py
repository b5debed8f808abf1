"""The files in which rows that were given in memory are stored, and what messages call them.

Such a file is known by its name, wherever it lies: in the cache, or in the `data` folder of a run.
"""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from homespun.storage.files import link_or_copy

DATA_SETTINGS = ("data", "val_data")
FOLDER_IN_RUN = "data"
IMAGE_PREFIX = "image-"  # of the rows' images, which lie beside their file
FILE_NAME = re.compile(r"rows-[0-9a-f]{8}\.(?P<setting>data|val_data|general_text)(-(?P<index>\d+))?\.jsonl")


def file_name(source: str, digest: str) -> str:
    """`source` is `data`, or for one of several, `data[1]`. The first part gives a run its default name."""
    return f"rows-{digest[:8]}.{source.replace('[', '-').rstrip(']')}.jsonl"


def source_of(path: str | Path) -> str | None:
    """The argument that the rows in this file were given as, or None for any other file."""
    match = FILE_NAME.fullmatch(_name_of(path))
    if match is None:
        return None
    return f"{match['setting']}[{match['index']}]" if match["index"] else match["setting"]


def identity(entry: str) -> str:
    """Equal for two entries of the same stored rows, whichever argument they were given as and wherever they lie."""
    return _name_of(entry).partition(".")[0] if source_of(entry) else entry


def source_name(path: str | Path) -> str:
    """A data file, as a message calls it."""
    return source_of(path) or str(path)


def place(path: str | Path, line: int) -> str:
    """A row, as a message calls it."""
    source = source_of(path)
    return f"row {line} of {source}" if source else f"{path}, line {line}"


def copy_rows(settings: Mapping[str, Any], partial: Path, run: Path) -> dict[str, Any]:
    """Copy the stored rows into `partial`, which becomes the folder `run`. The settings returned name the copies."""
    folder = partial / FOLDER_IN_RUN

    def copy(path: Path) -> str:
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder)
        for image in path.parent.glob(f"{IMAGE_PREFIX}*"):
            if not (folder / image.name).exists():  # an image's name is a digest of its content
                link_or_copy(str(image), str(folder / image.name))
        return os.path.abspath(run / FOLDER_IN_RUN / path.name)

    return _replace_stored(settings, copy)


def with_copies_in(run: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each file of stored rows named by its copy in the run's folder, if there is one."""

    def locate(path: Path) -> str:
        copy = run / FOLDER_IN_RUN / _name_of(path)
        return os.path.abspath(copy) if copy.is_file() else str(path)

    return _replace_stored(settings, locate)


def _replace_stored(settings: Mapping[str, Any], new_path: Callable[[Path], str]) -> dict[str, Any]:
    replaced = dict(settings)
    for key in DATA_SETTINGS:
        if isinstance(settings.get(key), list):  # in a config file, it may be anything
            replaced[key] = [new_path(Path(entry)) if source_of(str(entry)) else entry for entry in settings[key]]
    return replaced


def _name_of(path: str | Path) -> str:
    """A run may come from Windows, whose kind of path takes both separators."""
    return PureWindowsPath(path).name
