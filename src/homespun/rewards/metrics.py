"""The built-in metrics, which find an answer right or wrong by its reference."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from homespun.data.prompts import PromptRow
from homespun.errors import InputError
from homespun.rewards.answers import Answer, reference_answer
from homespun.rewards.base import Progress, Rewards

# A minus sign right after a word or a bracket is a hyphen or a subtraction.
NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) [-\u2212] [$€£]? )?
    (?P<digits>
        \d{1,100} / [1-9]\d{0,100}
      | (?: \d{1,3} (?:,\d{3}){1,30} (?!\d) | \d{1,100} | (?<![\w.]) (?=\.\d) ) (?:\.\d{1,100})? (?:e[-+]?\d{1,3})?
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
FINAL_NUMBER_MARK = re.compile(r"####(?=\s*[-$€£]*[\d.,/]+[ \t]*$)|\\boxed\{", re.MULTILINE)  # of GSM8K and MATH
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
CODE_BLOCK = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Metric:
    name: str
    parse: Callable[[str], Any]  # raises ValueError if the text holds nothing to compare
    matches: Callable[[Any, Any], bool] = lambda answer, reference: answer == reference
    needs_references = True

    def check(self, rows: Sequence[PromptRow]) -> None:
        for row in rows:
            assert row.reference
            reference = reference_answer(row.reference)
            if not reference.calls and not self.can_parse(reference.text):
                raise InputError(
                    f"{row.place}: the metric `{self.name}` cannot read the reference answer {reference.text!r:.80}. "
                    "Fix the row, or use another --metric or --reward."
                )

    def can_parse(self, text: str) -> bool:
        try:
            self.parse(text)
        except ValueError:
            return False
        return True

    def __call__(self, rows: Sequence[PromptRow], answers: Sequence[Answer], progress: Progress) -> Rewards:
        return Rewards([float(self._is_right(answer, row)) for row, answer in zip(rows, answers, strict=True)])

    def _is_right(self, answer: Answer, row: PromptRow) -> bool:
        """Where the reference calls tools, only the calls count."""
        assert row.reference
        reference = reference_answer(row.reference)
        if reference.calls:
            return _same_json(list(answer.calls), list(reference.calls))
        return self.can_parse(answer.text) and self.matches(self.parse(answer.text), self.parse(reference.text))


def _folded(text: str) -> str:
    if not text:
        raise ValueError("no text")
    return " ".join(text.casefold().split())


def _contains(answer: str, reference: str) -> bool:
    """The reference must not be part of a longer word or number: "no" is not in "know", nor "4" in "4.5"."""
    before = r"(?<![a-z\d])(?<!\d[.,](?=\d))" if re.match(r"[a-z\d]", reference) else ""
    after = r"(?![a-z\d])(?!(?<=\d)[.,]\d)" if re.match(r"[a-z\d]", reference[-1]) else ""
    return re.search(before + re.escape(reference) + after, answer) is not None


def _final_number(text: str) -> Fraction:
    """The number that the text marks as its result, or else its last one."""
    *before_mark, rest = FINAL_NUMBER_MARK.split(LATEX_FRACTION.sub(r"\1/\2", text))
    numbers = list(NUMBER.finditer(rest))
    if not numbers:
        raise ValueError("no number")
    number = numbers[0] if before_mark else numbers[-1]
    value = Fraction(number["digits"].replace(",", ""))
    return -value if number["minus"] else value


def _json_value(text: str) -> Any:
    """The whole text, or the only code block in it."""
    for candidate in (text, *_only_code_block(text)):
        try:
            return json.loads(candidate)
        except (ValueError, RecursionError):
            continue
    raise ValueError("not JSON")


def _only_code_block(text: str) -> list[str]:
    blocks = CODE_BLOCK.findall(text)
    return blocks if len(blocks) == 1 else []


def _same_json(first: Any, second: Any) -> bool:
    """Python's `==` would take true for 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same_json(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same_json, first, second))
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("exact", str.strip),
        Metric("contains", _folded, _contains),
        Metric("number", _final_number),
        Metric("json", _json_value, _same_json),
    )
}


def choose_metric(references: Sequence[Answer]) -> tuple[Metric, str]:
    """The metric that suits these references, and the reason for it."""
    texts = [reference.text for reference in references if not reference.calls]
    if not texts:
        return METRICS["json"], "every reference is a tool call"
    if all(METRICS["json"].can_parse(text) and isinstance(_json_value(text), dict | list) for text in texts):
        return METRICS["json"], "every reference is JSON"
    if all(_is_numeric(text) for text in texts):
        return METRICS["number"], "every reference is a number, or marks one as its result"
    return METRICS["exact"], "the references are neither all JSON nor all numbers"


def _is_numeric(text: str) -> bool:
    is_marked = FINAL_NUMBER_MARK.search(text) is not None and METRICS["number"].can_parse(text)
    return is_marked or NUMBER.fullmatch(text) is not None
