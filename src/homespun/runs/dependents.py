"""What a run needs of other runs' folders."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from homespun.runs.checkpoints import BASE
from homespun.runs.folder import RunFolder
from homespun.runs.status import UNREADABLE
from homespun.storage.files import read_json

PATH_SETTINGS = ("model", "adapter", "tokenizer", "chat_template", "attention_code", "data", "val_data")


@dataclass(frozen=True)
class Dependent:
    folder: RunFolder
    base: tuple[str, int] | None  # the name and step of a run that it was fine-tuned from, and has no copy of
    paths: list[
        Path
    ]  # the files and folders that its settings name, and its own folder, which may be a link to another

    @classmethod
    def read(cls, folder: RunFolder) -> "Dependent":
        """As much as can be read. A run of a newer format is likely to have these keys too."""
        base = None
        paths = []
        with contextlib.suppress(*UNREADABLE, ValueError):
            record = read_json(folder.path / "run.json")
            paths = _named_paths(record["settings"], has_own_base=folder.base_copy() is not None)
            base = _base_without_copy(folder.path)
        return cls(folder, base, [*paths, folder.path.resolve()])

    def needs_checkpoint(self, run_name: str, step: int) -> bool:
        """Only the name is compared, because a base is still found after it was moved aside, or its project moved."""
        return self.base == (run_name, step)

    def needs_anything_in(self, folder: Path) -> bool:
        folder = folder.resolve()
        return any(path.is_relative_to(folder) for path in self.paths)


def _base_without_copy(run: Path) -> tuple[str, int] | None:
    """The first release kept no copy. A later run's copy of such a run has that run's need."""
    while (run / BASE / "run.json").is_file():
        run = run / BASE
    base = read_json(run / "run.json")["base"]
    if not base or not str(base["version"]).isdecimal():
        return None
    return PureWindowsPath(base["name"]).name, int(base["version"])  # it reads POSIX paths too


def _named_paths(settings: dict[str, Any], has_own_base: bool) -> list[Path]:
    entries = []
    for key in PATH_SETTINGS:
        value = settings.get(key) or []
        if key != "model" or not has_own_base:
            entries += value if isinstance(value, list) else [value]
    return [Path(os.path.realpath(entry)) for entry in entries]
