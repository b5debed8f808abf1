"""Multiple-choice questions, with the prompt and the scoring of lm-eval's ARC tasks."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from homespun.data.readers.rows import ReadOptions, RowStats, read_rows
from homespun.data.stored_rows import source_name
from homespun.errors import InputError
from homespun.results import readable
from homespun.scoring.loglikelihood import LoglikelihoodScorer
from homespun.scoring.perplexity import Scores

log = logging.getLogger(__name__)

ANSWER_COLUMNS = ("answerkey", "answer", "label", "gold")  # in lower case, as the readers give them
ANSWER_LETTERS = "ABCDEFGHIJ"
MAX_EXPONENT = 700  # math.exp overflows a little above 709


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int  # the index of the right choice


@readable
@dataclass(frozen=True)
class ChoiceScores(Scores):
    """The inherited scores are those of the right answers' tokens."""

    acc: float  # the share of questions whose right answer was the likeliest
    acc_norm: float  # the same, with each log-likelihood divided by the answer's length in characters
    questions: int


def holds_questions(files: Sequence[Path], read_options: ReadOptions) -> bool:
    rows = read_rows(files, read_options, RowStats(read_options.skip_bad_rows))
    first = next(rows, None)
    return first is not None and first.fields is not None and "choices" in first.fields


def read_questions(files: Sequence[Path], read_options: ReadOptions) -> list[Question]:
    row_stats = RowStats(read_options.skip_bad_rows)
    questions = []
    for row in read_rows(files, read_options, row_stats):
        try:
            questions.append(_parse_question(row.fields or {}))
        except ValueError as error:
            row_stats.reject(row.path, row.line, str(error))
    if not questions:
        raise InputError(f"There is no usable question in {source_name(files[0])}: {row_stats}.")
    row_stats.unused_columns.clear()  # they were judged as columns of training data
    log.info("Data: %s.", row_stats)
    return questions


def score_questions(scorer: LoglikelihoodScorer, questions: Sequence[Question]) -> ChoiceScores:
    examples = [
        scorer.encode(f"Question: {question.text}\nAnswer:", f" {choice}")
        for question in questions
        for choice in question.choices
    ]
    all_scores = iter(scorer.score(examples))

    correct = 0
    correct_normalized = 0
    # These four are sums over the right answers.
    total_loss = 0.0
    hits = 0
    tokens = 0
    text_bytes = 0
    for question in questions:
        scores = [next(all_scores) for _ in question.choices]
        losses = np.array([score.loss for score in scores])
        lengths = np.array([len(choice) for choice in question.choices])
        correct += int(losses.argmin() == question.answer)
        correct_normalized += int((losses / lengths).argmin() == question.answer)

        right = scores[question.answer]
        total_loss += right.loss
        hits += right.hits
        tokens += right.tokens
        text_bytes += len(f" {question.choices[question.answer]}".encode())

    loss = total_loss / tokens
    return ChoiceScores(
        loss=loss,
        perplexity=math.exp(min(loss, MAX_EXPONENT)),
        bits_per_byte=total_loss / math.log(2) / text_bytes,
        accuracy=hits / tokens,
        tokens=tokens,
        acc=correct / len(questions),
        acc_norm=correct_normalized / len(questions),
        questions=len(questions),
    )


def _parse_question(fields: dict[str, Any]) -> Question:
    text = fields.get("question", fields.get("prompt"))
    choices = fields.get("choices")
    labels = None
    if isinstance(choices, dict):  # as in ARC: {"text": [...], "label": [...]}
        labels = choices.get("label")
        choices = choices.get("text")

    if not isinstance(text, str):
        raise ValueError("a multiple-choice row needs its text in `question`")
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError("a question needs two or more `choices`")
    if not all(isinstance(choice, str) and choice for choice in choices):
        raise ValueError("each of a question's `choices` must be a text that is not empty")
    answer = next((fields[column] for column in ANSWER_COLUMNS if column in fields), None)
    return Question(text=text, choices=choices, answer=_answer_index(answer, choices, labels))


def _answer_index(answer: object, choices: list[str], labels: object) -> int:
    """Datasets name the right choice in four ways. The row's own labels come first, as they may be numbers from 1."""
    count = len(choices)
    namings: list[list[Any]] = [
        labels[:count] if isinstance(labels, list) else [],
        list(range(count)),
        choices,
        list(ANSWER_LETTERS[:count]),
    ]
    for names in namings:
        if answer in names:
            return names.index(answer)
    raise ValueError(f"the `answerKey` or `answer` is {answer!r:.40}, not a choice's label, index, text or letter")
