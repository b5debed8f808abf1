"""What `homespun.compare` returns, and `--json` prints."""

from dataclasses import dataclass, field
from pathlib import Path

from homespun.results import readable


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    name: str
    base: str | None  # the name of the model that it was fine-tuned from
    step: int | None  # of a run's checkpoint
    score: float | None = None  # the mean over the rows. Plain text has none
    low: float | None = None  # the score's 95% interval
    high: float | None = None
    right: int | None = None  # how many rows scored 1, if every score is 0 or 1
    loss: float | None  # nats per token, on the references or the text
    bits_per_byte: float | None = None  # on plain text, comparable between tokenizers
    general_loss: float  # nats per token, on general text
    forgetting: float | None  # how far `general_loss` is above the base's
    cut_off: int = 0  # answers that reached `max_tokens`
    in_training_data: int = 0  # rows that its training data has too
    logged: dict[str, float] = field(default_factory=dict)  # what a user's function passed to `log_metric`


@dataclass(frozen=True)
class ChangedRow:
    place: str  # the file and the line
    prompt: str  # the last message of it
    reference: str | None
    before: str  # the baseline's answer
    after: str
    score_before: float
    score_after: float


@dataclass(frozen=True)
class Difference:
    """A model against its base, or against the first run, row by row."""

    model: str
    baseline: str
    change: float  # in the score
    better: int  # rows
    worse: int
    p_value: float
    significant: bool
    better_rows: list[ChangedRow]  # a few of them
    worse_rows: list[ChangedRow]


@readable
@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Each run beside its base."""

    data: str
    metric: str | None = None  # None for plain text
    rows: int = 0  # that were scored for every model
    max_tokens: int | None = None
    models: list[ModelResult]  # the bases first
    differences: list[Difference] = field(default_factory=list)
    answers_path: Path | None = None
