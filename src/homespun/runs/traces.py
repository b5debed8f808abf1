"""A run's timings and readings in the form that the doctor reads, whichever trainer made the run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from homespun.runs.buckets import Buckets

Event = dict[str, Any]  # One line of health.jsonl. Its `kind` says which other keys it has.

# The timed phases of a step, by their keys in health.jsonl: waiting for a batch, the forward and backward passes of
# all micro-batches, the all-reduce of the gradients, and the optimizer's update.
PHASES = ("data", "passes", "exchange", "update")
# A step that offloads also has the time in which those passes waited for the disk, and the bytes that its plan moves
# to and from there.
OFFLOADING = ("disk", "weight_traffic", "activation_traffic")
# Some objectives also sample answers, score them with the rewards, or ask a teacher. None of that is in the passes.
OBJECTIVE_PHASES = ("sampling", "rewards", "teacher")

# The facts of a step that are kept. Over a span of several steps, the peaks are the highest and the rest are sums.
PEAKS = ("memory_bytes", "shapes")
AMOUNTS = (*PHASES, *OBJECTIVE_PHASES, *OFFLOADING, "outer", "own_tokens", "padding")

COUNTERS = ("time", "cpu_seconds", "cpu_wait_seconds", "machine_cpu_seconds", "swap_in_bytes")  # In the readings.

Pause = tuple[int, float]


class Span(NamedTuple):
    """One step, several in a long run, or all the steps between two lines of another trainer's log."""

    step: int  # The last of the steps.
    seconds: float
    steps: int = 1
    tokens: float | None = None
    facts: Event = {}  # noqa: RUF012 (never changed)


@dataclass
class Trace:
    name: str
    trainer: str
    settings: dict[str, Any] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)

    # Each pause is a step and a number of seconds, which is 0 if it is not known. The spans do not include them.
    validations: list[Pause] = field(default_factory=list)
    saves: list[Pause] = field(default_factory=list)
    sleeps: list[Pause] = field(default_factory=list)
    # In a long run, one pause in a list stands for several. These count the ones that are not listed by themselves.
    merged_validations: int = 0
    merged_saves: int = 0

    readings: list[Event] = field(default_factory=list)  # Of the machine. A long run keeps an even sample of them.
    increases: dict[str, float] = field(default_factory=dict)  # Of each counter, over all the readings.
    start: Event = field(default_factory=dict)  # What Homespun knew of the device and the workload at start-up.
    steps: int | None = None  # Of the whole run, including those still to come.
    examples_per_step: float | None = None
    unknown: list[str] = field(default_factory=list)  # What this log cannot show, in words for the user.

    @property
    def is_homespun(self) -> bool:
        return self.trainer == "homespun"

    @property
    def timed_steps(self) -> int:
        return sum(span.steps for span in self.spans)

    @property
    def timed_validations(self) -> int:
        """Some logs do not time every validation."""
        return sum(1 for _, seconds in self.validations if seconds) + self.merged_validations

    @property
    def timed_saves(self) -> int:
        return len(self.saves) + self.merged_saves

    @property
    def training_seconds(self) -> float:
        return sum(span.seconds for span in self.spans)

    @property
    def validation_seconds(self) -> float:
        return sum(seconds for _, seconds in self.validations)

    @property
    def save_seconds(self) -> float:
        return sum(seconds for _, seconds in self.saves)

    @property
    def sleep_seconds(self) -> float:
        return sum(seconds for _, seconds in self.sleeps)

    @property
    def awake_seconds(self) -> float:
        return self.training_seconds + self.validation_seconds + self.save_seconds

    @property
    def seconds_per_step(self) -> float | None:
        if not self.spans:
            return None
        return self.training_seconds / self.timed_steps

    @property
    def tokens_per_step(self) -> float | None:
        counted = [span for span in self.spans if span.tokens]
        if not counted:
            return None
        return sum(span.tokens or 0 for span in counted) / sum(span.steps for span in counted)

    @property
    def tokens_per_example(self) -> float | None:
        if not self.tokens_per_step or not self.examples_per_step:
            return None
        return self.tokens_per_step / self.examples_per_step

    @property
    def tokens_per_second(self) -> float | None:
        """While training and awake."""
        if not self.tokens_per_step or not self.seconds_per_step:
            return None
        return self.tokens_per_step / self.seconds_per_step

    def step_values(self, key: str) -> NDArray[np.float64]:
        """The value in each span that has the key: shape (spans,), or (spans, processes) for a `device_` key."""
        return np.array([span.facts[key] for span in self.spans if key in span.facts], float)

    def step_total(self, key: str) -> float:
        return float(self.step_values(key).sum())

    def reading_values(self, key: str) -> NDArray[np.float64]:
        """The value in each reading that has the key. It is empty where the machine has no such probe."""
        return np.array([reading[key] for reading in self.readings if key in reading], float)

    def counter_increase(self, key: str) -> float:
        """How far a counter in the readings rose. Its drops, as when a thread ends, are ignored."""
        return self.increases.get(key, 0.0)


@dataclass(frozen=True)
class Finding:
    """One thing that the doctor found wrong."""

    cause: str  # A fixed name that scripts can match, such as "data-starved".
    evidence: str
    fix: str
    basis: Literal["measured", "inferred"] = "measured"
    seconds_lost: float = 0.0
    step: int | None = None  # Where it happened, if that was at one step.


def trace_of(name: str, events: Iterable[Event]) -> Trace:
    """The trace of a run's health events since its latest start, as a resume may change the device or the settings."""
    builder = TraceBuilder(name)
    for event in events:
        if event.get("kind") == "start":
            builder = TraceBuilder(name, event)
        else:
            builder.add(event)
    return builder.finish()


class TraceBuilder:
    """Takes the events that follow one start. However many there are, it holds a few thousand of each kind."""

    def __init__(self, name: str, start: Event | None = None) -> None:
        self.trace = Trace(name=name, trainer="homespun")
        if start:
            self.trace.start = start
            self.trace.settings = start["settings"]
            self.trace.steps = start["steps"]
            self.trace.examples_per_step = start["settings"]["batch_size"]
        self.spans = Buckets(_merge_spans)
        self.validations = Buckets(_merge_pauses)
        self.saves = Buckets(_merge_pauses)
        self.readings = Buckets[Event](lambda readings: readings[0])
        self.counters: dict[str, float] = {}  # The latest value of each.

    def add(self, event: Event) -> None:
        kind = event.get("kind")
        step = event["step"]
        if kind == "step" and event.get("first"):
            # The first step compiles and fills caches, so it says little about the rest.
            self.trace.start = self.trace.start | {"first_step_seconds": event["seconds"]}
        elif kind == "step" and not event.get("profiled"):
            self.spans.add(Span(step=step, seconds=event["seconds"], tokens=event["tokens"], facts=_step_facts(event)))
        elif kind == "reference":
            self.trace.start = self.trace.start | {"reference_seconds": event["seconds"]}
        elif kind == "readings":
            self._add_reading(event)
        elif kind == "sleep":
            self.trace.sleeps.append((step, event["seconds"]))
        # Every run ends with a validation and a save, and a fine-tune begins with a validation. These are no overhead.
        elif kind == "validation" and not (event.get("first") or event.get("last")):
            self.validations.add((step, event["seconds"]))
        elif kind == "save" and not event.get("last"):
            self.saves.add((step, event["seconds"]))

    def finish(self) -> Trace:
        """More events may be added afterwards."""
        trace = self.trace
        trace.spans = self.spans.items()
        trace.readings = self.readings.items()
        trace.validations = self.validations.items()
        trace.saves = self.saves.items()
        trace.merged_validations = self.validations.count - len(trace.validations)
        trace.merged_saves = self.saves.count - len(trace.saves)
        return trace

    def _add_reading(self, reading: Event) -> None:
        self.readings.add(reading)
        for key in reading.keys() & COUNTERS:
            rise = max(reading[key] - self.counters.get(key, reading[key]), 0)
            self.trace.increases[key] = self.trace.counter_increase(key) + rise
            self.counters[key] = reading[key]


def _step_facts(event: Event) -> Event:
    """Who waited for whom is worked out here, step by step, because sums over several steps would hide it."""
    facts = {key: event[key] for key in (*PEAKS, *AMOUNTS) if key in event}
    compute_seconds = event.get("device_seconds")
    if not compute_seconds:
        return facts
    slowest = max(compute_seconds)
    last_rank = compute_seconds.index(slowest)
    ranks = range(len(compute_seconds))
    average_wait = slowest - sum(compute_seconds) / len(ranks)
    return facts | {
        "slowest_compute": slowest,
        # The slowest process waits for nobody, so the shortest all-reduce time of a step is the network's own.
        "network": min(event["device_exchange"]),
        "device_last": [int(rank == last_rank) for rank in ranks],
        "device_wait_caused": [average_wait if rank == last_rank else 0.0 for rank in ranks],
        "device_idle": [int(tokens == 0) for tokens in event["device_tokens"]],
    }


def _merge_spans(spans: Sequence[Span]) -> Span:
    facts = {}
    for key in set().union(*(span.facts for span in spans)):
        values = np.array([span.facts[key] for span in spans if key in span.facts], float)
        facts[key] = values.max() if key in PEAKS else values.sum(axis=0)
    return Span(
        step=spans[-1].step,
        seconds=sum(span.seconds for span in spans),
        steps=sum(span.steps for span in spans),
        tokens=sum(span.tokens or 0 for span in spans),
        facts=facts,
    )


def _merge_pauses(pauses: Sequence[Pause]) -> Pause:
    last_step, _ = pauses[-1]
    return last_step, sum(seconds for _, seconds in pauses)
