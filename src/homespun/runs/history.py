"""All of a run's metrics in bounded memory, kept up to date by reading only what the run has appended."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from homespun.runs.columns import DEVICE_KEYS, HAS_SAMPLES, Columns, parse_columns
from homespun.runs.folder import RunFolder
from homespun.runs.measures import MEASURES, VAL
from homespun.runs.metrics import Record, parse_records
from homespun.runs.points import POINT, Points
from homespun.runs.tail import BLOCK_BYTES, Starts, Tail, read_lines
from homespun.runs.traces import Event
from homespun.storage.safetensors_io import Array

SPEED = "tokens_per_second"
# The metrics that are kept, beside each reward. A reward function may log any number of others.
KEPT = {*MEASURES, "chosen_reward", "rejected_reward", "load_balancing_loss", "lr", "grad_norm", "memory_bytes"}
RENAMED = {"accuracy": "preference_accuracy", "val_accuracy": "val_token_accuracy"}  # as in `scores_of`


class Mark(NamedTuple):
    """A line of the file from which it can be read again, with the totals before that line."""

    offset: int
    step: float
    tokens: float
    seconds: float


@dataclass
class DeviceTotals:
    """Over consecutive steps on one set of devices. Each array has a value for each of them."""

    labels: list[str]
    first_step: int
    last_step: int
    step_seconds: float
    tokens: Array
    compute_seconds: Array


@dataclass
class _Zoom:
    """The points of a range of steps, from the file's lines before `offset`."""

    first: float
    last: float
    lines: dict[str, Points]
    offset: int = 0


class History:
    """Once `is_outdated`, it takes nothing more, and a new one must be made."""

    def __init__(self, folder: RunFolder) -> None:
        self.starts = Starts(folder.health)
        self.lines: dict[str, Points] = defaultdict(Points)  # by metric. Those of validations begin with `val_`
        self.tokens = 0.0
        self.seconds = 0.0  # of the steps and the validations
        self.stretches: list[DeviceTotals] = []
        self.sample_steps: list[int] = []
        self.validation_steps: tuple[int, int] | None = None  # the first and the latest
        self._tail = Tail(folder.metrics)
        self._marks: list[Mark] = []
        self._zoom: _Zoom | None = None

    @property
    def bytes_read(self) -> int:
        return self._tail.offset

    def is_outdated(self) -> bool:
        return self._tail.was_rewritten()

    def update(self) -> None:
        for offset, block in self._tail.blocks():
            self.starts.update()  # after the block is read, so that the start of each of its steps is known
            columns = parse_columns(block)
            if len(columns["step"]):
                self._add(offset, columns)
        self.starts.update()

    def points(self, first: float, last: float, count: int) -> dict[str, Points]:
        """At most `count` for each metric. Where those in memory are too coarse for that, the file is read again."""
        lines = {name: line.between(first, last) for name, line in self.lines.items()}
        coarse = [name for name, line in lines.items() if line.width > 1 and len(line.array) <= count / 2]
        if coarse:
            detail = self._detail(first, last)
            lines |= {name: detail.get(name, Points()) for name in coarse}
        return {name: line.at_most(count) for name, line in lines.items()}

    def validation(self, step: int) -> Record:
        """Its row, or an empty one."""
        for _, block in self._read_again(step, step):
            for record in parse_records(line for line in block.splitlines() if b'"val_loss"' in line):
                if record["step"] == step and "val_loss" in record:
                    return record
        return {}

    def _detail(self, first: float, last: float) -> dict[str, Points]:
        """A page that is zoomed in asks for the same steps at every poll, so what was read for it is kept."""
        if self._zoom is None or (self._zoom.first, self._zoom.last) != (first, last):
            self._zoom = _Zoom(first, last, defaultdict(Points))
        zoom = self._zoom
        unfinished: dict[str, Array] = {}
        for mark, block in self._read_again(first, last, zoom.offset):
            points = _points_of(parse_columns(block), mark.tokens, mark.seconds)
            points = {name: Points(array).between(first, last).array for name, array in points.items()}
            if mark is self._marks[-1]:  # the run may still add to this block
                unfinished = points
                continue
            for name, array in points.items():
                zoom.lines[name] = zoom.lines[name].extended(array)
            zoom.offset = mark.offset + len(block)
        return zoom.lines | {name: zoom.lines[name].extended(array) for name, array in unfinished.items()}

    def _add(self, offset: int, columns: Columns) -> None:
        steps = columns["step"]
        if not self._marks or offset - self._marks[-1].offset >= BLOCK_BYTES / 2:
            self._marks.append(Mark(offset, steps[0], self.tokens, self.seconds))
        for name, points in _points_of(columns, self.tokens, self.seconds).items():
            self.lines[name] = self.lines[name].extended(points)
        self.tokens += _amounts(columns, "tokens").sum()
        self.seconds += _amounts(columns, "seconds").sum() + _amounts(columns, "val_seconds").sum()

        self.sample_steps += steps[_has(columns, HAS_SAMPLES)].astype(int).tolist()
        if len(validated := steps[_has(columns, "val_loss")]):
            first = self.validation_steps[0] if self.validation_steps else int(validated[0])
            self.validation_steps = (first, int(validated[-1]))
        for totals in _device_totals(columns, self.starts.events):
            self._add_stretch(totals)

    def _add_stretch(self, totals: DeviceTotals) -> None:
        if not self.stretches or self.stretches[-1].labels != totals.labels:
            self.stretches.append(totals)
            return
        stretch = self.stretches[-1]
        stretch.last_step = totals.last_step
        stretch.step_seconds += totals.step_seconds
        stretch.tokens += totals.tokens
        stretch.compute_seconds += totals.compute_seconds

    def _read_again(self, first: float, last: float, from_offset: int = 0) -> Iterator[tuple[Mark, bytes]]:
        """The blocks that hold the rows of these steps. A step's row and its validation's may lie in two."""
        steps = [mark.step for mark in self._marks]
        ends = [*(mark.offset for mark in self._marks[1:]), self._tail.offset]
        for index in range(max(bisect.bisect_left(steps, first) - 1, 0), bisect.bisect_right(steps, last)):
            mark = self._marks[index]
            if mark.offset >= from_offset:
                yield mark, read_lines(self._tail.path, mark.offset, ends[index] - mark.offset)


def _has(columns: Columns, name: str) -> Array:
    return np.isfinite(columns[name]) if name in columns else np.zeros(len(columns["step"]), bool)


def _amounts(columns: Columns, name: str) -> Array:
    return np.where(_has(columns, name), columns.get(name, 0.0), 0.0)


def _points_of(columns: Columns, tokens_before: float, seconds_before: float) -> dict[str, Array]:
    """A point for each finite number of each metric."""
    tokens, seconds = _amounts(columns, "tokens"), _amounts(columns, "seconds")
    rows = np.empty(len(tokens), POINT)
    rows["step"] = columns["step"]
    rows["tokens"] = tokens_before + tokens.cumsum()
    rows["seconds"] = seconds_before + (seconds + _amounts(columns, "val_seconds")).cumsum()

    def points(present: Array, totals: Array, weights: Array | float) -> Array:
        selected = rows[present]
        selected["total"] = totals
        selected["weight"] = weights
        selected["low"] = selected["high"] = totals / weights
        return selected

    # A mean speed is the tokens over the seconds, so that a slow step counts for as long as it took.
    by_name = {SPEED: points(seconds > 0, tokens[seconds > 0], seconds[seconds > 0])}
    for key, column in columns.items():
        name = RENAMED.get(key, key)
        if name.removeprefix(VAL).partition("/")[0] in KEPT:
            present = np.isfinite(column)
            by_name[name] = points(present, column[present], 1.0)
    return {name: points for name, points in by_name.items() if len(points)}


def _device_totals(columns: Columns, starts: list[Event]) -> Iterator[DeviceTotals]:
    """For each part of these steps that followed one start, on one number of devices."""
    is_step = _has(columns, "seconds")
    steps, seconds = columns["step"][is_step], _amounts(columns, "seconds")[is_step]
    if len(steps) == 0:
        return
    own_tokens = _amounts(columns, "tokens")[is_step]
    unshared = np.empty((len(is_step), 0))
    device_tokens, device_seconds = (columns.get(key, unshared)[is_step] for key in DEVICE_KEYS)
    counts = np.minimum(np.isfinite(device_tokens).sum(axis=1), np.isfinite(device_seconds).sum(axis=1))  # 0 if alone
    # Each step belongs to the last start before it. Number 0 stands for none.
    start_numbers = np.searchsorted([start["step"] for start in starts], steps)

    changes = np.flatnonzero((np.diff(counts) != 0) | (np.diff(start_numbers) != 0)) + 1
    for part in np.split(np.arange(len(steps)), changes):
        count, start = counts[part[0]], [{}, *starts][start_numbers[part[0]]]
        tokens = device_tokens[part, :count] if count else own_tokens[part, None]  # (steps, devices)
        computing = device_seconds[part, :count] if count else seconds[part, None]
        yield DeviceTotals(
            labels=_labels(start, tokens.shape[1]),
            first_step=int(steps[part[0]]),
            last_step=int(steps[part[-1]]),
            step_seconds=math.fsum(seconds[part]),
            tokens=tokens.sum(axis=0),
            compute_seconds=computing.sum(axis=0),
        )


def _labels(start: Event, count: int) -> list[str]:
    """The runs of earlier releases name only their first device."""
    labels = start.get("labels") or [start.get("device", "process 0")]
    return [str(label) for label in labels] if len(labels) == count else [f"process {rank}" for rank in range(count)]
