"""Each run's row in the list, from its small files and the last lines of its metrics."""

import contextlib
import os
import statistics
import threading
from dataclasses import replace

from homespun.runs.folder import RunFolder
from homespun.runs.metrics import Record, latest_records
from homespun.runs.state import TrainState
from homespun.runs.status import newest_checkpoint, state_of
from homespun.runs.tail import Starts
from homespun.serving.run_api.files import DAMAGE, stamp
from homespun.serving.run_api.shapes import RunRow

RECENT_STEPS = 20  # the speed and the time left go by this many, as in the terminal


class RowReader:
    """For one run. While that is not being trained, it is read again only if its files have changed."""

    def __init__(self, name: str, folder: RunFolder) -> None:
        self.name = name
        self.folder = folder
        self._starts = Starts(folder.health)
        self._lock = threading.Lock()
        self._cached: tuple[object, RunRow] | None = None

    def row(self) -> RunRow:
        folder = self.folder
        with self._lock:
            files = stamp(folder.path / "run.json", folder.metrics, folder.health, folder.checkpoints.folder)
            if self._cached and self._cached[0] == files and not folder.is_being_trained():
                return self._cached[1]
            row = self._read()
            self._cached = (files, row) if row.state in ("finished", "stopped", "moved aside") else None
            return row

    def _read(self) -> RunRow:
        row = RunRow(self.name, "damaged")
        with contextlib.suppress(*DAMAGE):  # the row then says as much as could be read
            row = replace(row, state=state_of(self.folder))
            row = replace(row, stopping=row.state == "running" and os.path.exists(self.folder.stop_request))
            manifest = self.folder.manifest()
            row = replace(
                row,
                modified=(self.folder.metrics if self.folder.metrics.exists() else self.folder.path).stat().st_mtime,
                model=str(manifest.settings["model"]),
                base=str(manifest.base["name"]) if manifest.base else None,
                parent=str(manifest.parent.name) if manifest.parent else None,
                method=str(manifest.settings["method"]),
                objective=str(manifest.objective),
            )
            row = self._with_progress(row, manifest.settings.get("minutes"))
        return row

    def _with_progress(self, row: RunRow, minutes: float | None) -> RunRow:
        newest, best = newest_checkpoint(self.folder), self.folder.checkpoints.best()
        saved = newest.state if newest else TrainState()
        records = [record for record in latest_records(self.folder.metrics) if "seconds" in record]
        step = max(records[-1]["step"] if records else 0, saved.step)
        row = replace(
            row,
            step=step,
            loss=records[-1].get("loss") if records else None,
            val_loss=best.val_loss if best else None,
        )
        if saved.complete:  # even if it stopped early, or by the clock
            return replace(row, steps=step, progress=1.0, tokens_per_second=_speed(records[1:]))

        self._starts.update()
        start = self._starts.latest
        # The first step after a start includes compiling, and those before it may have been on another device.
        timed = [record for record in records if record["step"] > start.get("step", 0) + 1][-RECENT_STEPS:]
        step_seconds = statistics.median(record["seconds"] for record in timed) if timed else None
        steps = start.get("steps")
        if steps:
            progress = step / steps
            seconds_left = None if step_seconds is None else max(steps - step, 0) * step_seconds
        elif minutes:
            elapsed = saved.seconds + (step - saved.step) * (step_seconds or 0.0)
            progress = elapsed / (60 * minutes)
            seconds_left = max(60 * minutes - elapsed, 0.0)
        else:
            return row
        return replace(
            row,
            steps=steps,
            progress=min(progress, 1.0),
            seconds_left=seconds_left if row.state == "running" else None,
            tokens_per_second=_speed(timed),
        )


def _speed(records: list[Record]) -> float | None:
    recent = records[-RECENT_STEPS:]
    seconds = sum(record["seconds"] for record in recent)
    return sum(record["tokens"] for record in recent) / seconds if seconds else None
