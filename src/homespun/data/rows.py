"""From files to rows, streamed, with a count of every row that is left out."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from homespun.data.sources import format_of
from homespun.errors import InputError

MAX_ROW = 2**28  # characters in one JSON row
BLOCK = 2**20
UNDECODED = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any] | None  # None stands for a whole text file, which `read_blocks` streams


@dataclass
class Tally:
    """What became of the rows."""

    skip_bad_rows: bool = False
    read: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    places: list[dict[str, Any]] = field(default_factory=list)  # the first few dropped for each reason

    @property
    def dropped(self) -> int:
        return sum(self.reasons.values())

    def drop(self, path: Path, line: int, reason: str) -> None:
        self.reasons[reason] = self.reasons.get(reason, 0) + 1
        if self.reasons[reason] <= 100:
            self.places.append({"file": str(path), "line": line, "reason": reason})

    def reject(self, path: Path, line: int, problem: str) -> None:
        """A row that cannot be understood is an error, unless the user asked to skip such rows."""
        if not self.skip_bad_rows:
            raise InputError(f"{path}, line {line}: {problem}. Mend the row, or pass --skip-bad-rows.")
        self.drop(path, line, "malformed")

    def __str__(self) -> str:
        text = f"{self.read:,} rows read, {self.read - self.dropped:,} kept, {self.dropped:,} dropped"
        for reason, count in self.reasons.items():
            first = next(place for place in self.places if place["reason"] == reason)
            text += f"; {count:,} {reason} (first at {first['file']}, line {first['line']})"
        return text


def read_rows(files: Sequence[Path], tally: Tally) -> Iterator[Row]:
    for path in files:
        if format_of(path) == "text":
            tally.read += 1
            yield Row(path, 1, None)
            continue
        with _open_text(path) as file:
            for line, value in _json_values(file):
                tally.read += 1
                if isinstance(value, dict):
                    yield Row(path, line, value)
                else:
                    tally.reject(path, line, str(value) if isinstance(value, Exception) else "not a JSON object")


def read_blocks(path: Path) -> Iterator[str]:
    line = 1
    with _open_text(path) as file:
        while block := file.read(BLOCK):
            if bad := UNDECODED.search(block):
                line += block.count("\n", 0, bad.start())
                raise InputError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.")
            line += block.count("\n")
            yield block


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Compression and encoding are told from the first bytes. Bad bytes become surrogates, to be found by line."""
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", "surrogateescape")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def _json_values(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each line's value, or the error that it gives."""
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW), ""), 1):
        if len(text) == MAX_ROW:
            raise OSError(f"line {line} is longer than the limit of {MAX_ROW:,} characters")
        if text.strip():
            yield line, _parse(text)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return ValueError(f"not valid JSON ({error.msg}, column {error.colno})")
    except (RecursionError, ValueError):
        return ValueError("nested too deeply, or holds an absurd number")
