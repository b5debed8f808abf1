"""The JSON of the routes under /api, which the page reads. A number that is NaN or infinite is sent as null."""

from dataclasses import dataclass, field
from typing import Any

from homespun.runs.status import State
from homespun.runs.traces import Finding


@dataclass(frozen=True)
class RunRow:
    """What is cheap enough to tell of every run, at every poll."""

    name: str
    state: State
    modified: float | None = None  # when it last wrote a metric, in seconds since 1970
    stopping: bool = False  # whether it has been asked to stop, and has not yet
    model: str | None = None
    base: str | None = None  # for display. The names that the API serves are in /v1/models
    parent: str | None = None
    method: str | None = None
    objective: str | None = None
    step: int | None = None  # the latest that it has logged
    steps: int | None = None  # of the whole run, unless it ends by the clock
    progress: float | None = None  # from 0 to 1, by the steps or by the clock
    seconds_left: float | None = None  # only while it is running
    tokens_per_second: float | None = None  # of its last few steps
    loss: float | None = None  # of its latest step
    val_loss: float | None = None  # of its best checkpoint. Under grpo it is minus the reward


@dataclass(frozen=True)
class Figure:
    label: str
    text: str
    before: str | None = None  # the same measure before the first step


@dataclass(frozen=True)
class DeviceShare:
    name: str
    share: float  # of the tokens, from 0 to 1
    tokens_per_second: float | None  # while it computes
    busy: float | None  # in a cluster, the share of the steps' time in which it computed


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps on one set of devices."""

    first_step: int
    last_step: int
    devices: list[DeviceShare]


@dataclass(frozen=True)
class RunDetail:
    run: RunRow
    tokens: int = 0
    seconds: float = 0.0  # spent in steps and validations
    saved_step: int | None = None  # of the newest checkpoint
    best_step: int | None = None
    memory_bytes: int | None = None  # at the latest step
    planned_bytes: int | None = None
    validation: list[Figure] = field(default_factory=list)  # the latest
    stretches: list[Stretch] = field(default_factory=list)  # the latest is last


@dataclass(frozen=True)
class Findings:
    findings: list[Finding]
    seconds: dict[str, float]  # by phase
    first_step: int | None  # of those that were timed: since the run's latest start, or of a long run its recent part


@dataclass(frozen=True)
class Line:
    """The lists have one length. In a long range, a point stands for several steps in a row, and is at their last."""

    key: str  # such as "loss" or "val_loss"
    label: str
    is_validation: bool
    steps: list[int]
    tokens: list[int]  # trained on so far
    seconds: list[float]  # spent in steps and validations so far
    values: list[float]  # the mean
    low: list[float] | None  # None if each point is one step
    high: list[float] | None


@dataclass(frozen=True)
class Chart:
    key: str  # runs may share a chart's axes if they have this in common
    title: str
    unit: str  # "", "share" (from 0 to 1), "bytes" or "tokens/s"
    leading: bool  # whether it says how the run is going. The others help to explain why
    lines: list[Line]
    planned: float | None = None  # of the memory


@dataclass(frozen=True)
class Series:
    version: str  # changes whenever the numbers may have
    title: str  # the objective, with whatever else decides what its numbers mean
    charts: list[Chart]


@dataclass(frozen=True)
class SettingRow:
    key: str
    values: list[Any]  # one for each run
    differs: bool
    given: list[bool]  # whether the user set it


@dataclass(frozen=True)
class SettingsTable:
    runs: list[str]
    settings: list[SettingRow]


@dataclass(frozen=True)
class Sample:
    prompt: str
    answer: str


@dataclass(frozen=True)
class Samples:
    steps: list[int]  # of the validations that have samples
    step: int | None  # the one that these are from
    samples: list[Sample]


@dataclass(frozen=True)
class DataExample:
    pieces: list[tuple[str, bool]]  # its text, each part with whether it is trained on
    tokens: int
    trained_tokens: int
    label: str | None  # "chosen", "rejected", "good" or "bad"
    hidden_tokens: int  # left off the end of a very long one


@dataclass(frozen=True)
class DataRow:
    number: int  # from 1
    examples: list[DataExample]  # two for a pair


@dataclass(frozen=True)
class DroppedRow:
    file: str
    line: int | None
    reason: str


@dataclass(frozen=True)
class DataPage:
    message: str | None = None  # why no rows can be shown
    kind: str | None = None
    total: int = 0  # the rows that can be paged through
    offset: int = 0
    rows: list[DataRow] = field(default_factory=list)
    read: int = 0
    dropped: int = 0
    cut: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    reasons: dict[str, int] = field(default_factory=dict)  # how many rows were dropped, cut or noted for each
    dropped_rows: list[DroppedRow] = field(default_factory=list)  # the first 100 for each of `reasons`


@dataclass(frozen=True)
class ComparedModel:
    name: str
    score: float | None  # the mean over the rows that every model has a score for
    low: float | None  # its 95% interval
    high: float | None


@dataclass(frozen=True)
class ComparedAnswer:
    model: str
    answer: str
    score: float | None
    cut_off: bool
    in_training_data: bool
    reasoning: str | None
    tool_calls: list[Any]


@dataclass(frozen=True)
class Message:
    role: str
    text: str


@dataclass(frozen=True)
class ComparedRow:
    number: int  # from 1
    place: str  # the file and the line
    prompt: list[Message]
    reference: str | None
    answers: list[ComparedAnswer]  # in the order of the models


@dataclass(frozen=True)
class ComparisonPage:
    message: str | None = None  # why no rows can be shown
    modified: float | None = None  # when `compare` wrote them, in seconds since 1970
    models: list[ComparedModel] = field(default_factory=list)  # the bases first
    changed: list[str] = field(default_factory=list)  # the two that "better" and "worse" compare: before, after
    counts: dict[str, int] = field(default_factory=dict)  # of the rows in "all", "better" and "worse"
    total: int = 0  # of the rows that were asked for
    offset: int = 0
    rows: list[ComparedRow] = field(default_factory=list)
