"""`homespun eval`."""

from collections.abc import Mapping
from typing import Annotated

import homespun
from homespun.cli.flags import (
    ONE_OR_MORE,
    Checkpoint,
    Data,
    Device,
    Json,
    MemoryLimit,
    Offload,
    Precision,
    Run,
    SkipBadRows,
    TrustRemoteCode,
)
from homespun.display.terminal import print_json, print_result

LABELS = {"accuracy": "token accuracy"}  # the key alone would pass for the share of right answers


def eval(
    *,
    run: Run,
    data: Data = None,
    tasks: Annotated[list[str] | None, ONE_OR_MORE] = None,
    shots: int | None = None,
    max_rows: int | None = None,
    seq_len: int | None = None,
    columns: str | None = None,
    skip_bad_rows: SkipBadRows = False,
    parse_special_tokens: bool | None = None,
    checkpoint: Checkpoint = "last",
    device: Device = "auto",
    precision: Precision = "auto",
    memory_limit: MemoryLimit = None,
    offload: Offload = "auto",
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Measure a model on text, chats or multiple-choice questions, or on the benchmarks of lm-eval.

    Args:
        tasks: Names of lm-eval tasks, such as arc_easy, or task files.
        shots: The number of few-shot examples before each question. The default is the task's own.
        max_rows: Score only the first N rows of each file or task.
        seq_len: The sequence length, in tokens. The default is the one that the run trained with.
        columns: The names of your data's columns, as in prompt=ask,completion=reply or text=body.
            The default is the run's, if the data has those columns.
        parse_special_tokens: Read special tokens that the data spells out as tokens. The default is the run's.
    """
    from homespun.scoring.evaluation import TaskScores  # importing NumPy would slow down `eval --help`

    scores = homespun.eval(
        run,
        data or [],
        tasks=tasks or [],
        shots=shots,
        max_rows=max_rows,
        seq_len=seq_len,
        columns=columns,
        skip_bad_rows=skip_bad_rows,
        parse_special_tokens=parse_special_tokens,
        checkpoint=checkpoint,
        device=device,
        precision=precision,
        memory_limit=memory_limit,
        offload=offload,
        trust_remote_code=trust_remote_code,
    )
    if json:
        print_json(scores)
    elif isinstance(scores, TaskScores):
        for task, metrics in scores.tasks.items():
            _print_metrics(metrics, prefix=f"{task} ")
    else:
        _print_metrics({LABELS.get(key, key): value for key, value in vars(scores).items()})


def _print_metrics(metrics: Mapping[str, float], prefix: str = "") -> None:
    for name, value in metrics.items():
        text = f"{value:.4f}" if isinstance(value, float) else f"{value:,}"
        print_result(f"{prefix}{name:<15} {text}")
