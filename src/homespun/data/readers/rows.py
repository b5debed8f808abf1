"""From files to rows, streamed, with a count of every row that is left out or cut."""

import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from homespun.data.cells import Fields, cell_text, is_empty, is_null, lowercase_keys
from homespun.data.columns import COLUMNS, flag_that_uses, rename_columns, used_columns
from homespun.data.formats import KNOWN_KEYS
from homespun.data.pairs import PAIR_KEYS
from homespun.data.readers.files import format_of, is_document
from homespun.data.readers.parquet import typed_rows
from homespun.data.readers.spreadsheets import spreadsheet_rows
from homespun.data.readers.streams import ENCODING_ADVICE, READ_ERRORS, NotUtf8, as_text, has_undecoded_bytes
from homespun.data.readers.tables import BLOCK, Parsed, SkippedLine, csv_rows, json_rows
from homespun.data.stored_rows import place, source_name
from homespun.errors import InputError
from homespun.input_limits import TOO_DEEP, too_deep
from homespun.settings.schema import Settings

UNDECODED = re.compile("[\ud800-\udfff]")  # `as_text` turns the bytes that it cannot decode into these surrogates.
MAX_PLACES_PER_REASON = 100
MAX_UNUSED_COLUMNS = 1000  # Rows whose keys all differ would otherwise fill the memory with them.
FLAGS_IN_SUMMARY = 3  # `preview` shows the flag for every unused column.


class ReadOptions(NamedTuple):
    """The settings that say how rows are read."""

    skip_bad_rows: bool
    columns: dict[str, str]  # It maps Homespun's name for a column to the file's.
    max_rows: int | None = None
    parse_special_tokens: bool = False
    bare_prompts: bool = False  # Whether a prompt is data without its answer, and not a sign of a misnamed column.

    @classmethod
    def of(cls, settings: Settings) -> "ReadOptions":
        columns = {}
        for entry in settings.columns:
            name, _, name_in_file = entry.lower().partition("=")
            if name.strip() not in COLUMNS or not name_in_file.strip():
                raise InputError(
                    f"columns cannot have {entry!r}. Write NAME=YOUR_COLUMN, with a NAME from: {', '.join(COLUMNS)}."
                )
            columns[name.strip()] = name_in_file.strip()
        return cls(
            skip_bad_rows=settings.skip_bad_rows,
            columns=columns,
            max_rows=settings.max_rows,
            parse_special_tokens=settings.parse_special_tokens,
            bare_prompts=bool(settings.reward or settings.teacher or settings.objective in ("grpo", "distill")),
        )


class Row(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any] | None  # None stands for a whole document.
    original: dict[str, Any] | None = None  # The fields under the file's own names.


@dataclass
class RowStats:
    """What became of the rows."""

    skip_bad_rows: bool = False
    read: int = 0
    dropped: int = 0
    cut: int = 0
    reasons: dict[str, int] = field(default_factory=dict)  # It counts the rows for each reason.
    places: list[dict[str, Any]] = field(default_factory=list)  # The first of them, as `file`, `line` and `reason`.
    # Each column that held a value and was not used, with the flag that would use it, or "" if none would.
    unused_columns: dict[str, str] = field(default_factory=dict)

    def drop(self, path: Path, line: int, reason: str) -> None:
        self.dropped += 1
        self.note(path, line, reason)

    def shorten(self, path: Path, line: int, reason: str) -> None:
        self.cut += 1
        self.note(path, line, reason)

    def reject(self, path: Path, line: int, problem: str, advice: str = "Fix the row") -> None:
        """A row that cannot be understood is an error, unless the user asked to skip such rows."""
        if not self.skip_bad_rows:
            raise InputError(f"{place(path, line)}: {problem}. {advice}, or pass --skip-bad-rows.")
        self.drop(path, line, "malformed")

    def note(self, path: Path, line: int, reason: str) -> None:
        self.reasons[reason] = self.reasons.get(reason, 0) + 1
        if self.reasons[reason] <= MAX_PLACES_PER_REASON:
            self.places.append({"file": str(path), "line": line, "reason": reason})

    def __str__(self) -> str:
        text = f"{self.read:,} rows read, {self.read - self.dropped:,} kept, {self.dropped:,} dropped"
        for reason, count in self.reasons.items():
            first = next(noted for noted in self.places if noted["reason"] == reason)
            text += f"; {reason}: {count:,} (first at {place(Path(first['file']).name, first['line'])})"
        if self.unused_columns:
            names = [
                f"`{name}` (to use it: {flag})" if flag and index < FLAGS_IN_SUMMARY else f"`{name}`"
                for index, (name, flag) in enumerate(self.unused_columns.items())
            ]
            text += f"; unused columns: {', '.join(names)}"
        return text


def read_rows(files: Sequence[Path], options: ReadOptions, row_stats: RowStats) -> Iterator[Row]:
    """Keys come in lower case, and under Homespun's names where `columns` maps them."""
    known_columns = {*KNOWN_KEYS, *PAIR_KEYS, *options.columns.values()}
    for path in files:
        if is_document(path):
            row_stats.read += 1
            yield Row(path, line=1, fields=None)
            continue
        for line, value in islice(_parse_file(path, known_columns, row_stats), options.max_rows):
            row_stats.read += 1
            try:
                fields = _fields_of(value, options.columns, known_columns, row_stats.unused_columns)
            except NotUtf8 as error:
                row_stats.reject(path, line, str(error), ENCODING_ADVICE)
            except _MissingColumn as error:
                row_stats.reject(path, line, str(error), "Correct --columns")
            except ValueError as error:
                row_stats.reject(path, line, str(error))
            else:
                yield Row(path, line, fields, original=value)


class _MissingColumn(ValueError):
    """The setting `columns` names a column that a row lacks."""


def _fields_of(value: Any, columns: dict[str, str], known_columns: Collection[str], unused: dict[str, str]) -> Fields:
    """Adds the row's unused columns to `unused`, or raises a ValueError that says what is wrong with the row."""
    if isinstance(value, ValueError):
        raise value
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    if too_deep(value):
        raise ValueError(TOO_DEEP)
    file_fields = lowercase_keys(value, known_columns)
    for name_in_file in columns.values():
        if name_in_file not in file_fields:
            if has_undecoded_bytes(list(file_fields)):
                raise NotUtf8
            raise _MissingColumn(f"columns names `{name_in_file}`, and this row has {list(file_fields)!s:.120}")

    fields = rename_columns(file_fields, columns)
    if "text" in fields and (is_null(fields["text"]) or isinstance(fields["text"], bytes)):
        fields["text"] = cell_text(fields["text"], "text")

    used = used_columns(fields, columns)
    if used is None:
        if has_undecoded_bytes(list(file_fields)):
            raise NotUtf8
        return fields
    if any(has_undecoded_bytes(file_fields.get(key)) for key in used):
        raise NotUtf8
    _note_unused(file_fields, used, columns, unused)
    return fields


def _note_unused(file_fields: Fields, used: set[str], columns: dict[str, str], unused: dict[str, str]) -> None:
    for key, value in file_fields.items():
        if key in used or key in unused or is_empty(value) or len(unused) == MAX_UNUSED_COLUMNS:
            continue
        name = key.encode(errors="replace").decode() or "(no name)"  # It is printed, and stored as UTF-8.
        unused[name] = flag_that_uses(key, file_fields, columns) if name == key else ""


def read_blocks(path: Path) -> Iterator[str]:
    """The text of a file, a block at a time."""
    line = 1
    with _explain_read_errors(path), path.open("rb") as raw, as_text(raw) as file:
        while block := file.read(BLOCK):
            if undecoded := UNDECODED.search(block):
                line += block.count("\n", 0, undecoded.start())
                raise InputError(f"{path}, line {line}: not UTF-8. {ENCODING_ADVICE}.")
            line += block.count("\n")
            yield block


def _parse_file(path: Path, known_columns: Collection[str], row_stats: RowStats) -> Parsed:
    with _explain_read_errors(path), path.open("rb") as raw:
        for line, value in parse(raw, format_of(path), known_columns):
            if isinstance(value, SkippedLine):
                row_stats.note(path, line, value.reason)
            else:
                yield line, value


def parse(raw: io.BufferedReader, file_format: str | None, known_columns: Collection[str] = KNOWN_KEYS) -> Parsed:
    """A table's header is recognized by `known_columns`."""
    if file_format == "parquet":
        return typed_rows(raw)
    if file_format == "spreadsheet":
        return spreadsheet_rows(raw, known_columns)
    if file_format == "csv":
        return csv_rows(as_text(raw), known_columns)
    return json_rows(as_text(raw))


@contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        separator = "," if str(error).startswith("line") else ":"
        raise InputError(f"{source_name(path)}{separator} {error}.") from None
