"""The progress of a run: a live bar on a terminal or in a notebook, and plain lines in a file or a pipe."""

import contextlib
import statistics
import sys
import time
from collections import deque
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from homespun.display.notebook import NotebookBar, in_notebook
from homespun.display.terminal import print_notice
from homespun.runs.measures import measures_in, scores_of
from homespun.runs.metrics import Record
from homespun.training.events import StepEvent
from homespun.units import duration, size

SECONDS_BETWEEN_LINES = 10.0  # for plain lines, so that a long run does not flood its log file
SPEED_WINDOW = 20  # the speed shown is the median of this many steps, so that one slow step does not move it
MAX_SAMPLE_LENGTH = 400  # characters of a prompt or its answer. metrics.jsonl has the whole


class ProgressDisplay:
    """Shows each step and each validation. Leaving the `with` block removes a terminal's bar."""

    def __init__(self) -> None:
        self.notebook = NotebookBar() if in_notebook() else None
        self.on_terminal = sys.stderr.isatty()
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        self.bar = Progress(BarColumn(None), status, console=Console(stderr=True), transient=True, refresh_per_second=4)
        self.task = self.bar.add_task("", total=1.0)
        self.recent_steps: deque[Record] = deque(maxlen=SPEED_WINDOW)
        self.first_step_time: float | None = None
        self.next_line_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.notebook:
            self.notebook.close()
        if self.bar.live.is_started:
            with contextlib.suppress(OSError):  # the terminal may have been closed
                self.bar.stop()

    def update(self, event: StepEvent) -> None:
        if "val_loss" in event.record:
            show = self.notebook.show_validation if self.notebook else print_notice
            show(_validation_lines(event.record))
            return

        self.recent_steps.append(event.record)
        now = time.monotonic()
        if self.notebook:
            self.notebook.show_step("\n".join(self._status(event)), self._fraction_done(event, now))
        elif self.on_terminal:
            description = "\n".join(self._status(event))
            self.bar.update(self.task, description=description, completed=self._fraction_done(event, now))
            self.bar.start()
        elif now >= self.next_line_time or event.record["step"] == event.steps:
            print_notice("  ".join(self._status(event)))
            self.next_line_time = now + SECONDS_BETWEEN_LINES

    def _fraction_done(self, event: StepEvent, now: float) -> float:
        if event.steps:
            return event.record["step"] / event.steps
        # A run whose length is given in minutes has no known number of steps.
        if self.first_step_time is None:
            self.first_step_time = now
        elapsed = now - self.first_step_time
        total = elapsed + event.seconds_left
        return elapsed / total if total else 0.0

    def _status(self, event: StepEvent) -> list[str]:
        """One line, or three if the objective has more to say than fits on one."""
        record = event.record
        leading, details = _describe(record)
        tokens_per_second = statistics.median(step["tokens"] / step["seconds"] for step in self.recent_steps)
        line = f"step {record['step']}"
        if event.steps:
            line += f"/{event.steps}"
        line += f"  {leading}"
        costs = f"{tokens_per_second:,.0f} tokens/s  {size(record['memory_bytes'])}"
        # The first step includes compiling, so an estimate made that early would be far too long.
        if len(self.recent_steps) > 2:
            costs += f"  {duration(event.seconds_left)} left"
        return [line, details, costs] if details else [f"{line}  {costs}"]


def _validation_lines(record: Record) -> str:
    leading, details = _describe(record)
    if "val_bits_per_byte" in record:
        details = f"{record['val_bits_per_byte']:.3f} bits/byte  token accuracy {record['val_accuracy']:.1%}"
    text = f"step {record['step']}  validation {leading}  {details}".rstrip()
    for prompt, sample in record.get("samples", {}).items():
        text += f"\n  {_shortened(prompt)!r} -> {_shortened(sample)!r}"
    return text


def _describe(record: Record) -> tuple[str, str]:
    """The leading numbers, and the others."""
    scores = scores_of(record)
    leading: list[str] = []
    details: list[str] = []
    for name, measure in measures_in(scores).items():
        (leading if measure.leads else details).append(f"{measure.label} {measure.text(scores[name])}")
    return "  ".join(leading) or "loss nan", "  ".join(details)


def _shortened(text: str) -> str:
    """An answer's end matters as much as its start."""
    half = MAX_SAMPLE_LENGTH // 2
    return text if len(text) <= MAX_SAMPLE_LENGTH else f"{text[:half]} ... {text[-half:]}"
