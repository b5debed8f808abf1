"""`homespun list`."""

from datetime import datetime
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

import homespun
from homespun.cli.flags import Json
from homespun.display.columns import print_columns
from homespun.display.terminal import print_json, print_result
from homespun.units import counted, size

if TYPE_CHECKING:
    from homespun.commands.listing import ListedRun

TITLES = ("Run", "State", "Base", "Method", "Step", "Best loss", "Size", "Modified")
UNKNOWN = "-"


def list(*, json: Json = False) -> None:
    """List the runs under runs/, with their state, base, best validation loss and size."""
    listing = homespun.list_runs()
    if json:
        print_json(listing)
    elif listing.runs:
        print_columns([TITLES, *map(_cells, listing.runs)], right_aligned=(4, 5, 6))
        print_result(f"\n{counted(len(listing.runs), 'run')}, {size(listing.bytes)} on disk")
    else:
        print_result("There are no runs under runs/ in this folder. `homespun train` makes one.")


def _cells(run: "ListedRun") -> tuple[str, ...]:
    return (
        run.name,
        run.state,
        _base(run),
        _method(run),
        UNKNOWN if run.step is None else f"{run.step:,}",
        _best(run),
        size(run.bytes),
        f"{datetime.fromisoformat(run.modified):%Y-%m-%d %H:%M}",
    )


def _method(run: "ListedRun") -> str:
    """Losses compare only within one objective, so any but the usual one is named."""
    method = run.method or UNKNOWN
    return method if run.objective in (None, "sft") else f"{method}, {run.objective}"


def _best(run: "ListedRun") -> str:
    if run.val_loss is None:
        return UNKNOWN
    return f"reward {0.0 - run.val_loss:.4f}" if run.objective == "grpo" else f"{run.val_loss:.4f}"


def _base(run: "ListedRun") -> str:
    if run.model is None:
        return UNKNOWN
    model = _without_folders(run.base or run.model)
    if run.parent:
        return f"{model}, continuing {_without_folders(run.parent)}"
    return model if run.base else f"{model}, from scratch"


def _without_folders(model: str) -> str:
    """A hub id stays whole. A Windows path also reads POSIX ones."""
    path = PureWindowsPath(model)
    return path.name if path.root else model
