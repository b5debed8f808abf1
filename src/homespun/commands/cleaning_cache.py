"""What can go from the cache: each entry that no process has leased, and no run needs."""

from collections.abc import Sequence
from pathlib import Path

from homespun.commands.cleaning_plan import LEFTOVER, CleaningPlan, Spare
from homespun.commands.cleaning_received import received_entries
from homespun.commands.cleaning_runs import is_abandoned
from homespun.data.readers.hub import is_remote
from homespun.runs.cache_needs import NEEDS, read_needs, record_of
from homespun.runs.folder import RunFolder
from homespun.runs.status import UNREADABLE, folders_in, state_of
from homespun.storage.cache_contents import KINDS, entries
from homespun.storage.files import partial_target

DONE = ("finished", "moved aside")


def plan_cache(plan: CleaningPlan) -> None:
    # The entries are listed first, so that the record of a run which starts meanwhile is not among them.
    found = {kind: list(entries(kind)) for kind in KINDS}
    needed: dict[Path, str] = {}  # each with the reason
    for folder, record in _known_runs(found[NEEDS]):
        if state_of(folder) not in DONE:
            needed |= dict.fromkeys(_entries_needed(folder, record, found), f"{folder.path} has not finished")
        if received := received_entries(folder):  # with the record, a `clean` in another folder finds the run again
            needed |= dict.fromkeys([record, *received], f"{folder.path} needs it, and it came from another machine")

    for kind, paths in found.items():
        for path in paths:
            if partial_target(path):
                if is_abandoned(path):
                    plan.remove(Spare(path, LEFTOVER))
            elif path in needed:
                plan.keep(path, needed[path])
                for partial in filter(partial_target, path.glob(".*")):
                    plan.remove(Spare(partial, LEFTOVER, (path,), path / "lock"))
            else:
                plan.remove(Spare(path, KINDS[kind], (path,), path / "lock" if path.is_dir() else None))


def _known_runs(records: Sequence[Path]) -> list[tuple[RunFolder, Path]]:
    """Those under runs/, and those anywhere else that have used this cache. Each with the path of its record."""
    folders = {need.run: RunFolder(need.run) for record in records for need in read_needs(record)}
    folders |= {folder.path.resolve(): folder for folder in folders_in()}
    return [(folder, record) for folder in folders.values() if (record := record_of(folder))]


def _entries_needed(folder: RunFolder, record: Path, found: dict[str, list[Path]]) -> list[Path]:
    if record.exists():
        return [record, *(need.entry for need in read_needs(record))]
    # An earlier release kept no record. All else can be made again, but the hub may have moved on from the run's rows.
    try:
        settings = folder.manifest().settings
        reads_hub = any(map(is_remote, [*settings["data"], *settings["val_data"]]))
        return (found["hub"] if reads_hub else []) + ([] if settings["data"] else found["demo"])
    except UNREADABLE:
        return []
