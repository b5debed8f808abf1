"""`homespun compare`."""

import contextlib
import sys
from typing import Annotated

from cyclopts import Parameter

import homespun
from homespun.cli.flags import (
    ONE_OR_MORE,
    Checkpoint,
    Device,
    Json,
    MemoryLimit,
    Offload,
    Precision,
    SkipBadRows,
    TrustRemoteCode,
)
from homespun.display.comparison import describe_comparison
from homespun.display.terminal import print_json, print_result


def compare(
    *runs: str,
    data: Annotated[list[str] | None, ONE_OR_MORE] = None,
    metric: str | None = None,
    columns: str | None = None,
    max_rows: int | None = None,
    max_tokens: Annotated[int | None, Parameter(alias="--max-new-tokens")] = None,
    general_text: Annotated[list[str] | None, ONE_OR_MORE] = None,
    out_path: str | None = None,
    skip_bad_rows: SkipBadRows = False,
    checkpoint: Checkpoint = "last",
    device: Device = "auto",
    precision: Precision = "auto",
    memory_limit: MemoryLimit = None,
    offload: Offload = "auto",
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Score each run's answers to held-out rows, beside those of its base.

    Args:
        runs: The names of runs under runs/, or their folders. Model folders and Hugging Face ids will do too.
        data: Rows that the runs were not trained on. The default is those that the first run held out.
        metric: exact, contains, number, json, or FILE.py:NAME for a function with TRL's reward signature.
            The default is chosen from the reference answers.
        columns: The names of your data's columns, as in prompt=ask,completion=reply.
            The default is the first run's, if the data has those columns.
        max_rows: Use only the first N rows.
        max_tokens: The most tokens of an answer. The default leaves room for the longest reference.
        general_text: Text on which to measure forgetting. The default is a short built-in one, in English.
        out_path: The JSONL file for all the answers. The default is answers.jsonl in the first run's folder.
    """
    with contextlib.redirect_stdout(sys.stderr):  # what a user's function prints is not the result
        comparison = homespun.compare(
            *runs,
            data=data or [],
            metric=metric,
            columns=columns,
            max_rows=max_rows,
            max_tokens=max_tokens,
            general_text=general_text or [],
            out_path=out_path,
            skip_bad_rows=skip_bad_rows,
            checkpoint=checkpoint,
            device=device,
            precision=precision,
            memory_limit=memory_limit,
            offload=offload,
            trust_remote_code=trust_remote_code,
        )
    if json:
        print_json(comparison)
    else:
        print_result(describe_comparison(comparison))
