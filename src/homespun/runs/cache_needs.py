"""Which entries of the cache a run has used, so that they are kept until it has finished.

The record is in the cache, because runs in many folders share that. It is named after the run's run.json and not its
path, so it is still found after the run has moved. Several processes append to it, a JSON object to a line.
"""

import contextlib
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

from homespun.errors import InputError
from homespun.runs.folder import RunFolder
from homespun.storage.cache_use import report_use
from homespun.storage.files import cache_folder, fingerprint, read_json

NEEDS = "needs"  # the kind of cache entry


class Need(NamedTuple):
    run: Path  # where the run was then
    entry: Path


def record_needs(folder: RunFolder) -> None:
    """Note the entries that this command has used, and those that it goes on to use."""
    if record := record_of(folder):
        report_use(partial(_append, record, folder.path.resolve(), set(read_needs(record))))


def record_of(folder: RunFolder) -> Path | None:
    """The file, which may not exist. A folder without a readable run.json has none."""
    try:
        return cache_folder() / NEEDS / fingerprint(read_json(folder.path / "run.json"))
    except InputError:
        return None


def read_needs(record: Path) -> list[Need]:
    try:
        lines = record.read_bytes().splitlines()
    except OSError:
        return []
    needs = []
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill cut it short
            fields = json.loads(line)
            needs.append(Need(Path(fields["run"]), cache_folder() / fields["kind"] / fields["name"]))
    return needs


def _append(record: Path, run: Path, known: set[Need], entry: Path) -> None:
    if Need(run, entry) in known:
        return
    line = json.dumps({"run": str(run), "kind": entry.parent.name, "name": entry.name})
    with contextlib.suppress(OSError):  # a full or read-only cache is no reason to stop a run
        record.parent.mkdir(parents=True, exist_ok=True)
        with record.open("ab") as file:
            file.write(f"\n{line}".encode())  # the line before may be unfinished
