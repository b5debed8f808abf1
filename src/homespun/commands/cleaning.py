"""`homespun clean`: finding what nothing needs any more, and removing it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from homespun.commands.cleaning_cache import plan_cache
from homespun.commands.cleaning_plan import IN_USE, CleaningPlan, Spare, version
from homespun.commands.cleaning_runs import plan_runs
from homespun.results import readable
from homespun.runs.folder import RunFolder
from homespun.storage.disk_usage import bytes_freed, bytes_in
from homespun.storage.files import delete, is_being_removed, mark_for_removal
from homespun.storage.leases import no_new_leases


@dataclass(frozen=True)
class Item:
    path: Path
    reason: str
    bytes: int


@readable
@dataclass(frozen=True)
class Cleaning:
    freed: bool  # whether the items were removed, or only found
    bytes: int  # of the items. A file that has a hard link elsewhere frees nothing
    items: list[Item]
    kept: list[Item]  # what would otherwise be among the items
    failed: list[Item]  # what the system would not remove, with its error


def clean_up(runs: Sequence[str | Path], yes: bool) -> Cleaning:
    named = [_named(run) for run in runs]
    plan = CleaningPlan()
    plan_runs(plan, named)
    if not named:
        plan_cache(plan)

    failed: list[Item] = []
    if yes:
        items = _remove_all(plan, failed)
    else:
        sizes = bytes_freed(spare.path for spare in plan.spare)
        items = [Item(spare.path, spare.reason, size) for spare, size in zip(plan.spare, sizes, strict=True)]
    kept = [Item(path, reason, bytes_in([path])) for path, reason in plan.kept.items()]
    return Cleaning(freed=yes, bytes=sum(item.bytes for item in items), items=items, kept=kept, failed=failed)


def _named(run: str | Path) -> RunFolder:
    folder = RunFolder.named(run)
    return RunFolder(folder.path.resolve()) if folder.path.name in ("", "..") else folder


def _remove_all(plan: CleaningPlan, failed: list[Item]) -> list[Item]:
    removed = []
    for spare in sorted(plan.spare, key=lambda spare: not is_being_removed(spare.path)):  # those names are needed again
        [size] = bytes_freed([spare.path])
        remains = spare.path
        try:
            if marked := _take(plan, spare):
                remains = marked
                delete(marked)
                removed.append(Item(spare.path, spare.reason, size))
        except OSError as error:
            [left] = bytes_freed([remains])
            failed.append(Item(remains, error.strerror or str(error), left))
            if left < size:
                removed.append(Item(spare.path, spare.reason, size - left))
    return removed


def _take(plan: CleaningPlan, spare: Spare) -> Path | None:
    """Rename it, so that a kill leaves nothing that looks whole, unless it has come into use since the plan."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a full disk is when this command is needed most
            stack.enter_context(no_new_leases())
        current = version(spare.path)
        if current is None:  # another process has removed it
            return None
        if current != plan.spare[spare] or spare.is_in_use():
            plan.keep(spare.path, IN_USE)
            return None
        return mark_for_removal(spare.path)
