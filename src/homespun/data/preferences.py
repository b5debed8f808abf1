"""Telling preference data from other rows, so that its bad answers are never trained on as if they were good."""

from functools import lru_cache
from pathlib import Path

from homespun.data.cells import Fields
from homespun.data.labels import is_labelled_bad, is_surely_labelled, labels_rate_answers, may_be_labelled, rating_key
from homespun.data.pairs import chosen_fields, is_pair
from homespun.data.readers.rows import ReadOptions, Row, RowStats, read_rows


def is_pair_row(row: Row, options: ReadOptions) -> bool:
    return row.fields is not None and is_pair(row.fields, options.columns)


def is_labelled_row(row: Row, options: ReadOptions) -> bool:
    """A label such as 1 or "yes" shows nothing by itself, so the rest of the file decides."""
    if row.fields is None:
        return False
    if is_surely_labelled(row.fields, options.columns):
        return True
    if not may_be_labelled(row.fields, options.columns):
        return False
    status = row.path.stat()
    version = (status.st_mtime_ns, status.st_size)
    return _has_bad_labels(row.path.absolute(), version, tuple(options.columns.items()))


@lru_cache(maxsize=64)
def _has_bad_labels(path: Path, version: object, columns: tuple[tuple[str, str], ...]) -> bool:
    rows = read_rows([path], ReadOptions(skip_bad_rows=True, columns=dict(columns)), RowStats(skip_bad_rows=True))
    return labels_rate_answers(row.fields or {} for row in rows)


def preference_problem(row: Row, options: ReadOptions) -> str | None:
    """Why a row among chats or text is refused. It is not a bad row to be skipped, as nothing is wrong with it."""
    fields = row.fields or {}
    if is_pair_row(row, options):
        advice = "Keep pairs in a file of their own"
    elif is_surely_labelled(fields, options.columns):
        advice = f"Label every row, or rename `{rating_key(fields)}` if it does not rate the answers"
    else:
        return None
    return f"this row is preference data, and the data before it is not. {advice}."


def preferred_fields(row: Row, options: ReadOptions) -> Fields:
    """Any row as an ordinary one: a pair keeps its chosen answer."""
    fields = row.fields or {}
    return chosen_fields(fields) if is_pair_row(row, options) else fields


def has_bad_answer(row: Row, options: ReadOptions) -> bool:
    return not is_pair_row(row, options) and is_labelled_row(row, options) and is_labelled_bad(row.fields or {})
