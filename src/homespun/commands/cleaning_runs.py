"""What can go from run folders: moved-aside runs, spare checkpoints, and what interrupted writes have left."""

import re
import time
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from homespun.commands.cleaning_plan import LEFTOVER, CleaningPlan, Spare
from homespun.errors import InputError
from homespun.runs.checkpoints import FILES, PARENT, WEIGHTS, Checkpoint
from homespun.runs.dependents import Dependent
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.format import NewerFormat
from homespun.runs.own_files import first_foreign_file
from homespun.runs.status import UNREADABLE, folders_in, original_name, state_of
from homespun.settings.run_config import RunConfig
from homespun.storage.disk_usage import is_link, walk
from homespun.storage.files import is_being_removed, partial_target

SET_ASIDE_NAME = re.compile(r"(damaged|superseded)-step-\d+")
ABANDONED_SECONDS = 24 * 3600  # No lock covers runs/ itself, so a write there is given this long to go on.
LINK = "it is a link"
LEFT_ALONE = {
    "running": "it is being trained",
    "damaged": "it is damaged, so what it needs is unknown",
    "newer format": "a newer Homespun wrote it",
}


def plan_runs(plan: CleaningPlan, named: Sequence[RunFolder]) -> None:
    """The `named` runs and those that were moved aside for them, or else all under runs/."""
    parents = {path.resolve(): path for path in (*(folder.path.parent for folder in named), RUNS)}
    neighbours = [folder for parent in parents.values() for folder in folders_in(parent) if _is_run(folder)]
    chosen = [folder for folder in neighbours if not named or _is_meant(folder, named)]

    moved_aside = []
    staying = []
    for folder in chosen:
        state = state_of(folder)
        if is_link(folder.path):
            plan.keep(folder.path, LINK)
        elif state in LEFT_ALONE:
            plan.keep(folder.path, LEFT_ALONE[state])
        elif state == "moved aside":
            moved_aside.append(folder)
        else:
            staying.append(folder)

    dependents = _plan_moved_aside(plan, moved_aside, [Dependent.read(folder) for folder in neighbours])
    for folder in staying:
        _plan_leftovers(plan, folder)
        _plan_checkpoints(plan, folder, dependents)
    if not named and RUNS.is_dir():
        for path in filter(is_abandoned, sorted(RUNS.iterdir())):
            plan.remove(Spare(path, LEFTOVER))


def is_abandoned(path: Path) -> bool:
    """Whether it is a partial file or folder that no process will come back to."""
    if partial_target(path) is None or is_link(path):
        return False
    written = max((status.st_mtime for _, status in walk(path)), default=time.time())
    return is_being_removed(path) or time.time() - written > ABANDONED_SECONDS


def _is_run(folder: RunFolder) -> bool:
    try:
        return folder.exists()
    except OSError:  # another user's folder
        return False


def _is_meant(folder: RunFolder, named: Sequence[RunFolder]) -> bool:
    names = {each.path.name for each in named if each.path.parent.resolve() == folder.path.parent.resolve()}
    return folder.path.name in names or (state_of(folder) == "moved aside" and original_name(folder) in names)


def _plan_moved_aside(plan: CleaningPlan, folders: list[RunFolder], dependents: list[Dependent]) -> list[Dependent]:
    """Returns the dependents that stay. One moved-aside run that stays may keep another."""
    going = {folder.path: folder for folder in folders}
    while True:
        staying = [dependent for dependent in dependents if dependent.folder.path not in going]
        reasons = {path: reason for path, folder in going.items() if (reason := _why_keep_run(folder, staying))}
        if not reasons:
            break
        for path, reason in reasons.items():
            plan.keep(path, reason)
            del going[path]
    for folder in going.values():
        plan.remove(_whole_run(folder))
    return staying


def _whole_run(folder: RunFolder) -> Spare:
    return Spare(folder.path, "moved aside by --overwrite", _checkpoint_folders(folder), folder.lock)


def _why_keep_run(folder: RunFolder, dependents: list[Dependent]) -> str | None:
    if _whole_run(folder).is_in_use():
        return "a running command is reading it"
    name = original_name(folder) or folder.path.name
    steps = folder.checkpoints.paths()
    for dependent in dependents:
        needs_model = any(dependent.needs_checkpoint(each, step) for each in (name, folder.path.name) for step in steps)
        if needs_model or dependent.needs_anything_in(folder.path):
            return f"{dependent.folder.path.name} needs it"
    foreign = first_foreign_file(folder.path, within=folder.path)
    return f"Homespun did not make {foreign}" if foreign else None


def _plan_leftovers(plan: CleaningPlan, folder: RunFolder) -> None:
    """A command that reads the run may be writing into its folder, so its lease keeps these too."""
    for parent in (folder.path, folder.checkpoints.folder, folder.path / PARENT):
        if parent.is_dir() and not is_link(parent):
            for path in sorted(parent.iterdir()):
                if partial_target(path) and not is_link(path):
                    plan.remove(Spare(path, LEFTOVER, _checkpoint_folders(folder), folder.lock))


def _plan_checkpoints(plan: CleaningPlan, folder: RunFolder, dependents: list[Dependent]) -> None:
    checkpoints = folder.checkpoints
    if is_link(checkpoints.folder):
        plan.keep(checkpoints.folder, LINK)
        return
    paths = checkpoints.paths()
    set_aside = _checkpoints_set_aside(folder)
    parents_copy = RunFolder(folder.path / PARENT).checkpoints
    inherited = [] if is_link(folder.path / PARENT) or is_link(parents_copy.folder) else parents_copy.paths().values()
    if not paths or (len(paths) == 1 and not set_aside and not inherited):  # nothing could go, so nothing is read
        return

    try:
        needed, last_step = _needed_checkpoints(folder)
    except UNREADABLE as error:
        plan.keep(checkpoints.folder, str(error).rstrip("."))
        return

    reasons = dict(set_aside)
    for path in inherited:
        if _needs_first_weights(folder):
            plan.keep(path, "it is the reference of a run that has not finished")
        else:
            reasons[path] = "the checkpoint that it continued from"
    for step, path in paths.items():
        if path in needed:
            continue
        users = [
            each for each in dependents if each.needs_checkpoint(folder.path.name, step) or each.needs_anything_in(path)
        ]
        if users:
            plan.keep(path, f"{users[0].folder.path.name} needs it")
        else:
            reasons[path] = "a damaged checkpoint" if step > last_step else "a spare checkpoint"

    for path, reason in reasons.items():
        if is_link(path):
            plan.keep(path, LINK)
        elif foreign := first_foreign_file(folder.path, within=path):
            plan.keep(path, f"Homespun did not make {foreign}")
        else:
            plan.remove(Spare(path, reason, (checkpoints.folder, path), folder.lock))


def _needs_first_weights(folder: RunFolder) -> bool:
    if state_of(folder) == "finished":
        return False
    try:
        return RunConfig.model_validate(folder.manifest().settings).uses_reference
    except ValueError:  # with settings that this release cannot read, it may
        return True


def _needed_checkpoints(folder: RunFolder) -> tuple[set[Path], int]:
    """Those that `train` resumes from and that `--checkpoint last` and `best` load, and the step of the first."""
    opened = []
    for path in folder.checkpoints.paths().values():
        try:
            opened.append(Checkpoint.open(path))
        except NewerFormat:
            raise
        except InputError:
            continue
    by_path = {checkpoint.path: checkpoint for checkpoint in opened}

    @cache
    def is_intact(path: Path, file: str) -> bool:
        try:
            by_path[path].verify(file)
        except InputError:
            return False
        return True

    def first_intact(checkpoints: Iterable[Checkpoint], *files: str) -> Checkpoint | None:
        return next((each for each in checkpoints if all(is_intact(each.path, file) for file in files)), None)

    resumable = first_intact(opened, *FILES)
    if resumable is None:
        raise InputError("no checkpoint is whole, so all are kept")
    validated = [checkpoint for checkpoint in opened if checkpoint.val_loss is not None]
    validated.sort(key=lambda checkpoint: (checkpoint.val_loss, checkpoint.state.step))
    needed = (resumable, first_intact(opened, WEIGHTS), folder.checkpoints.best(), first_intact(validated, WEIGHTS))
    return {checkpoint.path for checkpoint in needed if checkpoint}, resumable.state.step


def _checkpoints_set_aside(folder: RunFolder) -> dict[Path, str]:
    """Those that a resume has renamed, each with the reason."""
    paths = sorted(folder.checkpoints.folder.glob("*-step-*"))
    return {path: f"a {match[1]} checkpoint" for path in paths if (match := SET_ASIDE_NAME.fullmatch(path.name))}


def _checkpoint_folders(folder: RunFolder) -> tuple[Path, ...]:
    """All that a reader of this run may have leased."""
    return tuple(path for path, _ in walk(folder.path) if "checkpoints" in (path.name, path.parent.name))
