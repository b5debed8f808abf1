"""Two models' answers to the same rows, side by side."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from homespun.comparing.contenders import Contender
from homespun.comparing.results import ChangedRow, Difference
from homespun.comparing.statistics import ALPHA, paired_p_value
from homespun.data.formats import IMAGE_MARK
from homespun.data.prompts import PromptRow
from homespun.rewards.answers import Answer, reference_answer

SHOWN_ROWS = 3  # of those that got better, and of those that got worse


class Scored(NamedTuple):
    """A model's answer and score for each row."""

    name: str
    answers: list[Answer]
    scores: list[float]


def pairs(runs: Sequence[Contender]) -> list[tuple[Contender, Contender]]:
    """Each run with its base, and then each later run with the first."""
    with_base = [(run, run.base) for run in runs if run.base]
    first, *later = runs
    return with_base + [(run, first) for run in later if run.base is not first and first.base is not run]


def difference(rows: Sequence[PromptRow], model: Scored, baseline: Scored) -> Difference:
    changes = [after - before for after, before in zip(model.scores, baseline.scores, strict=True)]
    largest_first = sorted(range(len(rows)), key=lambda index: -abs(changes[index]))
    better = [index for index in largest_first if changes[index] > 0]
    worse = [index for index in largest_first if changes[index] < 0]

    def changed_row(index: int) -> ChangedRow:
        row = rows[index]
        return ChangedRow(
            place=row.place,
            prompt=row.prompt.messages[-1]["content"].replace(IMAGE_MARK, "<image>"),
            reference=str(reference_answer(row.reference)) if row.reference else None,
            before=str(baseline.answers[index]),
            after=str(model.answers[index]),
            score_before=baseline.scores[index],
            score_after=model.scores[index],
        )

    p_value = paired_p_value(changes)
    return Difference(
        model=model.name,
        baseline=baseline.name,
        change=fmean(changes),
        better=len(better),
        worse=len(worse),
        p_value=p_value,
        significant=p_value < ALPHA,
        better_rows=[changed_row(index) for index in better[:SHOWN_ROWS]],
        worse_rows=[changed_row(index) for index in worse[:SHOWN_ROWS]],
    )
