"""`homespun list`: each run under runs/, with its state, base, best loss and size."""

import contextlib
import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from homespun.compat.legacy_runs import LegacyRun
from homespun.results import readable
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import latest_step
from homespun.runs.status import UNREADABLE, State, folders_in, newest_checkpoint, state_of
from homespun.storage.disk_usage import bytes_in, walk


@dataclass(frozen=True)
class ListedRun:
    name: str
    path: Path
    state: State
    bytes: int  # a file that it shares with another run counts in both
    modified: str  # in ISO 8601
    model: str | None = None  # the `model` setting
    base: str | None = None  # the model that it was fine-tuned from. A pretrained run has none
    parent: str | None = None  # the run that it continues
    method: str | None = None
    step: int | None = None  # the latest of a running run, and otherwise the one that a resume starts from
    val_loss: float | None = None  # of the best checkpoint. Under grpo it is minus the reward
    objective: str | None = None


@readable
@dataclass(frozen=True)
class RunList:
    runs: list[ListedRun]
    bytes: int  # of all of them, with each shared file counted once


def list_folders() -> RunList:
    runs = [run for folder in folders_in() if (run := _describe(folder))]
    return RunList(runs, bytes_in(run.path.resolve() for run in runs))


def _describe(folder: RunFolder) -> ListedRun | None:
    """None for a folder that is no tool's run, or that cannot be read at all."""
    try:
        is_ours = folder.exists() or bool(folder.checkpoints.paths())
        legacy_run = None if is_ours else LegacyRun.find(folder.path.absolute())
    except OSError:
        return None
    contents = folder.path.resolve()
    times = [status.st_mtime for _, status in walk(contents)] if is_ours or legacy_run else []
    if not times:
        return None
    run = ListedRun(
        name=folder.path.name,
        path=folder.path,
        state="other tool" if legacy_run else state_of(folder),
        bytes=bytes_in([contents]),
        modified=datetime.fromtimestamp(max(times), UTC).astimezone().isoformat(timespec="seconds"),
    )
    if legacy_run:
        return _with_legacy_progress(run, legacy_run)
    with contextlib.suppress(*UNREADABLE):
        run = _with_model(run, folder)
    with contextlib.suppress(*UNREADABLE):
        run = _with_progress(run, folder)
    return run


def _with_model(run: ListedRun, folder: RunFolder) -> ListedRun:
    manifest = folder.manifest()
    return replace(
        run,
        model=str(manifest.settings["model"]),
        base=str(manifest.base["name"]) if manifest.base else None,
        parent=str(manifest.parent.name) if manifest.parent else None,
        method=str(manifest.settings["method"]),
        objective=manifest.objective,
    )


def _with_progress(run: ListedRun, folder: RunFolder) -> ListedRun:
    newest = newest_checkpoint(folder)
    if newest is None and run.state == "damaged":
        return run
    step = newest.state.step if newest else 0
    if run.state == "running":
        step = max(step, latest_step(folder.metrics))
    best = folder.checkpoints.best()
    return replace(run, step=step, val_loss=_finite(best.val_loss) if best else None)


def _with_legacy_progress(run: ListedRun, legacy_run: LegacyRun) -> ListedRun:
    try:
        records = list(legacy_run.metrics())
    except (*UNREADABLE, ValueError):
        return run
    return replace(
        run,
        step=max((record["step"] for record in records), default=None),
        val_loss=min((record["val_loss"] for record in records if "val_loss" in record), default=None),
    )


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None
