"""What the server remembers of the runs that the page looks at, so that it reads each line of their logs once."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from homespun.diagnosis.live import LiveDoctor
from homespun.diagnosis.summary import seconds_by_phase
from homespun.runs.folder import RunFolder
from homespun.runs.history import History
from homespun.serving.run_api.files import stamp
from homespun.serving.run_api.shapes import Findings

MAX_WATCHED = 24  # runs. A long one takes a few megabytes
FINDINGS_SECONDS = 5.0  # between examinations of a run that is training


class WatchedRun:
    """Any thread may use it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._history: History | None = None
        self._history_id = ""
        self._history_lock = threading.Lock()
        self._doctor: LiveDoctor | None = None
        self._findings: Findings | None = None
        self._examined_files: object = None
        self._examined_at = 0.0
        self._doctor_lock = threading.Lock()

    @contextmanager
    def history(self) -> Iterator[tuple[History, str]]:
        """Up to date, and with a version that changes when it does."""
        with self._history_lock:
            history, self._history = self._history, None  # one that failed halfway through a block is not kept
            if history is None or history.is_outdated():
                history = History(self.folder)
                self._history_id = secrets.token_hex(4)
            history.update()
            self._history = history
            yield history, f"{self._history_id}-{history.bytes_read}-{history.starts.latest_offset}"

    def findings(self, is_running: bool) -> Findings:
        with self._doctor_lock:
            files = stamp(self.folder.health, self.folder.metrics)
            is_recent = time.monotonic() - self._examined_at < FINDINGS_SECONDS
            if self._findings and (files == self._examined_files or (is_recent and is_running)):
                return self._findings
            doctor, self._doctor = self._doctor or LiveDoctor(self.folder), None
            found, trace = doctor.examine()
            first_step = trace.spans[0].step - trace.spans[0].steps + 1 if trace.spans else None
            self._findings = Findings(found, seconds_by_phase(trace), first_step)
            self._doctor, self._examined_files, self._examined_at = doctor, files, time.monotonic()
            return self._findings


class WatchedRuns:
    """The runs that were looked at most recently."""

    def __init__(self) -> None:
        self._by_path: OrderedDict[Path, WatchedRun] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, folder: RunFolder) -> WatchedRun:
        with self._lock:
            run = self._by_path.pop(folder.path, None) or WatchedRun(folder)
            self._by_path[folder.path] = run
            if len(self._by_path) > MAX_WATCHED:
                self._by_path.popitem(last=False)
            return run
