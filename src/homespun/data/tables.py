"""Parsers for each kind of file of rows. Each yields a line number with a row, or with what is wrong with it."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, BinaryIO, TextIO

MAX_ROW = 2**28  # characters
BLOCK = 2**20
Parsed = Iterator[tuple[int, Any]]


def json_rows(file: TextIO) -> Parsed:
    """One object on each line, or one array of objects: the content decides, whatever the file is called."""
    blank = ""
    while (first := file.read(1)).isspace():
        blank += first
    line = 1 + blank.count("\n")
    if first == "[":
        yield from _array_rows(file, line)
        return
    lines = iter(lambda: file.readline(MAX_ROW), "")
    for number, text in enumerate(chain([first + file.readline(MAX_ROW)], lines), line):
        if len(text) >= MAX_ROW:
            raise OSError(f"line {number} is longer than the limit of {MAX_ROW:,} characters")
        if text.strip():
            try:
                yield number, json.loads(text)
            except (ValueError, RecursionError) as error:
                yield number, _json_problem(error)


def _array_rows(file: TextIO, line: int) -> Parsed:
    """Streamed, as the array may be larger than memory. No row can be found after a fault, so none is skipped."""
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*")
    text, place = "", 0
    while True:
        start = gap.match(text, place).end()  # type: ignore[union-attr]
        line, place = line + text.count("\n", place, start), start
        if text.startswith("]", place):
            if (text[place + 1 :] + file.read(BLOCK)).strip():
                raise OSError(f"line {line}: more follows the end of the JSON array")
            return
        try:
            value, end = decode(text, place)
        except (ValueError, RecursionError) as error:
            more = file.read(max(BLOCK, len(text) - place)) if len(text) - place < MAX_ROW else ""
            if not more:
                raise OSError(f"line {line}: {_json_problem(error)}") from None
            text, place = text[place:] + more, 0
            continue
        yield line, value
        line, place = line + text.count("\n", place, end), end


def _json_problem(error: Exception) -> ValueError:
    if isinstance(error, json.JSONDecodeError):
        return ValueError(f"not valid JSON ({error.msg})")
    return ValueError("nested too deeply, or holds an absurd number")


def csv_rows(file: TextIO) -> Parsed:
    """The first line names the columns, and shows whether commas, tabs or semicolons part them."""
    csv.field_size_limit(MAX_ROW)
    first = file.readline(MAX_ROW)
    reader = csv.reader(chain([first], file), delimiter=max(",\t;", key=first.count), strict=True)
    try:
        header = [name.strip() for name in next(reader, [])]
        if len(set(filter(None, header))) < len(list(filter(None, header))):
            raise OSError("line 1 names a column twice")
        line = reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells):
                wrong = ValueError(f"it has {len(cells)} cells, and the header on line 1 has {len(header)}")
                yield line, dict(zip(header, cells, strict=True)) if len(cells) == len(header) else wrong
            line = reader.line_num + 1
    except csv.Error as error:
        raise OSError(f"line {reader.line_num}: {error}") from None


def parquet_rows(raw: BinaryIO, skip: int = 0) -> Parsed:
    """A row group at a time, so that those before `skip` and after the last row wanted are never read."""
    import pyarrow
    import pyarrow.parquet

    try:
        file, line = pyarrow.parquet.ParquetFile(raw), 1
        for group in range(file.num_row_groups):
            count = file.metadata.row_group(group).num_rows
            if line + count > skip + 1:
                rows = (
                    row for batch in file.iter_batches(256, [group], use_threads=False) for row in batch.to_pylist()
                )
                yield from islice(enumerate(map(_without_nulls, rows), line), max(skip + 1 - line, 0), None)
            line += count
    except pyarrow.ArrowException as error:
        raise OSError(error) from None


def _without_nulls(value: Any) -> Any:
    """Columnar storage gives each row the keys of all rows, which would put null arguments into tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
