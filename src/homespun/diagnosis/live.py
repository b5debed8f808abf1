"""The doctor's findings about a run that may still be training, kept up to date by reading what it appends."""

from itertools import islice
from pathlib import Path

from homespun.diagnosis.learning import FEW_STEPS, RULES, LearningWatch
from homespun.diagnosis.rules import findings
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import parse_records, read_metrics
from homespun.runs.tail import Starts, Tail
from homespun.runs.traces import Finding, Trace, TraceBuilder

# Every line is parsed in Python, so the reading begins no further than this from the end of a file.
MAX_HEALTH_BYTES = 2**23  # tens of thousands of steps
MAX_METRICS_BYTES = 2**19  # the rules on learning look at the last few dozen steps


class LiveDoctor:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._starts = Starts(folder.health)
        self._builder = TraceBuilder(folder.path.name)
        self._health = Tail(folder.health)
        self._watch: LearningWatch | None = None
        self._metrics = Tail(folder.metrics)

    def examine(self) -> tuple[list[Finding], Trace]:
        """As `homespun doctor` would, but of a long run only the recent part."""
        trace = self._trace()
        return self._learning_findings() + findings(trace), trace

    def _trace(self) -> Trace:
        start_before = self._starts.latest
        self._starts.update()
        if not self._starts.latest:
            return TraceBuilder(self.folder.path.name).finish()
        recent = _recent_offset(self.folder.health, MAX_HEALTH_BYTES)
        if self._starts.latest is not start_before or self._health.offset < recent:
            self._builder = TraceBuilder(self.folder.path.name, self._starts.latest)
            self._health = Tail(self.folder.health)
            self._health.skip_to(max(self._starts.latest_offset + 1, recent))
        for _, block in self._health.blocks():
            for event in parse_records(block.splitlines()):
                if event.get("kind") == "start":  # it came just now, and the next look begins with it
                    return self._builder.finish()
                self._builder.add(event)
        return self._builder.finish()

    def _learning_findings(self) -> list[Finding]:
        manifest = self.folder.manifest()
        if manifest.objective not in RULES:
            return []
        recent = _recent_offset(self.folder.metrics, MAX_METRICS_BYTES)
        is_current = self._watch and self._watch.settings == manifest.settings and not self._metrics.was_rewritten()
        if self._watch is None or not is_current or self._metrics.offset < recent:
            self._watch = LearningWatch(manifest.settings)
            self._metrics = Tail(self.folder.metrics)
            self._metrics.skip_to(recent)
            # The rules compare with the first steps, each of which may have a validation beside it.
            for record in islice(read_metrics(self.folder.metrics), 2 * FEW_STEPS if recent else 0):
                self._watch.add(record)
        for _, block in self._metrics.blocks():
            for record in parse_records(block.splitlines()):
                self._watch.add(record)
        return self._watch.findings


def _recent_offset(path: Path, most: int) -> int:
    return max(path.stat().st_size - most, 0) if path.exists() else 0
