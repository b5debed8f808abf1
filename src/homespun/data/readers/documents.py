"""From rows to documents of plain text, in pieces small enough to tokenize in bounded memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from homespun.data.formats import find_format
from homespun.data.preferences import preference_problem
from homespun.data.readers.document_formats import document_blocks
from homespun.data.readers.rows import UNDECODED, ReadOptions, RowStats, read_rows
from homespun.data.stored_rows import place
from homespun.errors import InputError

PIECE_CHARACTERS = 2**15  # A long document is cut into pieces of between once and twice this length.
# No tokenizer's split rule joins across the space between two words, so a cut there changes no token.
WORD_GAP = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
LINE_START = re.compile(r"(?<=\S\n)(?=\S)")  # This is the next best cut, for text without spaces.


class Document(NamedTuple):
    path: Path
    line: int
    pieces: Iterator[str]


def read_documents(files: Sequence[Path], options: ReadOptions, row_stats: RowStats) -> Iterator[Iterator[str]]:
    """Each document as its pieces."""
    return (document.pieces for document in locate_documents(files, options, row_stats))


def locate_documents(files: Sequence[Path], options: ReadOptions, row_stats: RowStats) -> Iterator[Document]:
    """A file that is not a table is one document, and so is a row's `text`."""
    for row in read_rows(files, options, row_stats):
        path, line, fields, _ = row
        if problem := preference_problem(row, options):
            raise InputError(f"{place(path, line)}: {problem}")
        if fields is None:
            blocks = document_blocks(path, row_stats)
        elif "text" not in fields:
            lack = f"a row needs a `text` string, and it has only {list(fields)!s:.120}"
            advice = "Train on one kind of data at a time" if find_format(fields) else "Fix the row"
            row_stats.reject(path, line, lack, advice)
            continue
        elif problem := _text_problem(fields):
            row_stats.reject(path, line, problem)
            continue
        else:
            blocks = iter([fields["text"]])

        # A file may be larger than memory, so it is read only as far as it takes to see that it is not blank.
        first_blocks = []
        for block in blocks:
            first_blocks.append(block)
            if block.strip():
                yield Document(path, line, _pieces(chain(first_blocks, blocks)))
                break
        else:
            row_stats.drop(path, line, "empty")


def _text_problem(fields: dict[str, Any]) -> str | None:
    if not isinstance(fields["text"], str):
        return f"a row needs a `text` string, and its `text` is {fields['text']!r:.40}"
    if UNDECODED.search(fields["text"]):
        return "the text is not valid UTF-8"
    return None


def _pieces(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        text = rest + block
        start = 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            earliest = start + PIECE_CHARACTERS
            latest = start + 2 * PIECE_CHARACTERS
            gap = WORD_GAP.search(text, earliest, latest) or LINE_START.search(text, earliest, latest)
            end = gap.start() if gap else latest
            yield text[start:end]
            start = end
        rest = text[start:]
    yield rest
