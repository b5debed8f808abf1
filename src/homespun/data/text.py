"""Plain text, tokenized once into one stream on disk, and read back in rows of `seq_len` tokens."""

import bisect
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from homespun.data.batching import IGNORE_INDEX, Example, ImageRef
from homespun.data.dataset import DatasetOptions, PreviewRow, Span, held_out_by_source
from homespun.data.readers.documents import Document, locate_documents
from homespun.data.readers.files import content_key, file_versions, require_unchanged
from homespun.data.readers.rows import ReadOptions, Row, RowStats
from homespun.data.shuffle import ends_of_sources, mixed, shuffled
from homespun.data.stored_rows import source_name
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.storage.cache import cached
from homespun.storage.files import read_json, write_json
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

CACHE_FORMAT = 4  # raise it when the cache folder's files change, so that an older folder is never misread

# Validation data is held out in spans of at least this many tokens, and in at most this many spans. Stored runs
# depend on both.
HELD_OUT_SPAN_TOKENS = 2048
MAX_HELD_OUT_SPANS = 64
SAMPLE_TOKENS = 512  # two files hold the same text if this many of their first and last tokens agree

# Text is handed to the tokenizer in batches: large enough to keep its threads busy, and small enough to bound memory.
MAX_PENDING_BYTES = 2**19
MAX_PENDING_PARTS = 4096

LENGTH_DTYPE = "<i8"  # of the file that has each document's number of tokens
SPELT_OUT = "special tokens kept as text (--parse-special-tokens reads them as tokens)"


@dataclass(frozen=True)
class TextDataset:
    """Spans of a token file, joined into a ring and cut into rows of `seq_len`. Each token is a target once an epoch.

    Row `i` has the ring's tokens `i * seq_len` to `(i + 1) * seq_len - 1` as its targets, and the tokens one earlier
    as its inputs. So the first row's first input is the ring's last token, and the last row wraps round to the start.
    """

    path: Path
    dtype: str
    spans: tuple[Span, ...]  # the whole file, until validation data is held out of it
    seq_len: int
    lengths_path: Path  # a document may hold an EOS of its own, so the tokens do not show where it ends
    trained_bytes: int
    row_stats: RowStats
    source_ends: tuple[int, ...]  # where in the token file each data file ends; with `mix`, each source
    mix: tuple[float, ...] = ()  # the weight of each source
    by_source: bool = False  # whether each source of the mixture is a ring of its own
    prefix: int = 0  # the tokens at the start of each row that see each other, and so cannot be targets
    file_ends: tuple[int, ...] = ()  # as `source_ends` is without `mix`
    drawn: int = 0  # the rows before those of the first step

    @property
    def tokens(self) -> int:
        return sum(span.length for span in self.spans)

    @property
    def trained_tokens(self) -> int:
        return self.tokens

    def __len__(self) -> int:
        return math.ceil(self.tokens / self.seq_len)

    def step(self, step: int, batch_size: int, seed: int) -> list[Example]:
        """Epochs run into each other, so every step is full."""
        positions = range(self.drawn + (step - 1) * batch_size, self.drawn + step * batch_size)
        if self.by_source:
            return [self._mixed_row(position, seed) for position in positions]
        if self.mix:
            ends = [self._rows_before(end) for end in self.source_ends]
            return self._rows([mixed(position, ends, self.mix, seed) for position in positions])
        indices = []
        for position in positions:
            epoch, index = divmod(position, len(self))
            indices.append(shuffled(index, len(self), seed, epoch))
        return self._rows(indices)

    def skip(self, steps: int, batch_size: int) -> Self:
        return replace(self, drawn=self.drawn + steps * batch_size)

    def steps_for_epochs(self, epochs: float, batch_size: int) -> int:
        return max(1, math.ceil(epochs * len(self) / batch_size))

    def steps_for_tokens(self, tokens: int, batch_size: int) -> int:
        return math.ceil(tokens / (batch_size * self.seq_len))

    def in_order(self, count: int) -> Iterator[list[Example]]:
        for start in range(0, len(self), count):
            end = min(start + count, len(self))
            rows = self._rows(range(start, end))
            if end == len(self):
                # The rest of the last row wraps round to tokens that have been scored already.
                tokens_in_last_row = self.tokens - (len(self) - 1) * self.seq_len
                rows[-1].targets[tokens_in_last_row:] = IGNORE_INDEX
            yield [row for row in rows if (row.targets != IGNORE_INDEX).any()]

    def can_spare_validation(self) -> bool:
        return True

    def split(self, count: int, tokenizer: Tokenizer) -> tuple[Self, Self]:
        ends = [count * end // self.tokens for end in accumulate(span.length for span in self.spans)]
        return self._split_spans(self.spans, [end - start for start, end in pairwise((0, *ends))], tokenizer)

    def hold_out(self, count: int, tokenizer: Tokenizer, version: int) -> tuple[Self, Self]:
        if not self.by_source:
            return self.split(count, tokenizer)
        sources = [Span(start, end - start) for start, end in pairwise((0, *self.source_ends))]
        counts = held_out_by_source(count, [source.length for source in sources], self.mix, version)
        return self._split_spans(sources, counts, tokenizer)

    def locate(self, other: Self) -> list[Span]:
        """A file counts as one of the other's if the shorter of the two is the start of the longer."""
        files_by_start = defaultdict(list)
        for file in self._files():
            files_by_start[self._sample(file.start, file.length)].append(file)

        found = []
        for theirs in other._files():
            for file in files_by_start[other._sample(theirs.start, theirs.length)]:
                length = min(file.length, theirs.length)
                last = max(length - SAMPLE_TOKENS, 0)
                if self._sample(file.start + last, length - last) == other._sample(theirs.start + last, length - last):
                    inside = _inside(other.spans, Span(theirs.start, length))
                    found += [Span(span.start - theirs.start + file.start, span.length) for span in inside]
        return found

    def digests(self) -> list[int]:
        return []

    def locate_digests(self, digests: Sequence[int]) -> list[Span]:
        return []

    def without(self, spans: Sequence[Span]) -> Self:
        gaps = []
        start = 0
        for span in [*sorted(spans), Span(self.source_ends[-1], 0)]:
            if span.start > start:
                gaps.append(Span(start, span.start - start))
            start = max(start, span.start + span.length)
        kept = replace(self, spans=tuple(part for gap in gaps for part in _inside(self.spans, gap)))
        # This is an estimate, as what is left out may be too much to decode. `only` gives the exact count.
        return replace(kept, trained_bytes=self.trained_bytes * kept.tokens // max(self.tokens, 1))

    def only(self, spans: Sequence[Span], tokenizer: Tokenizer) -> Self:
        inside = self.without(self.without(spans).spans).spans
        return replace(self, spans=inside, trained_bytes=sum(self._text_bytes(span, tokenizer) for span in inside))

    def with_mix(
        self, file_counts: Sequence[int], sources: Sequence[str], weights: Sequence[float], by_source: bool = True
    ) -> Self:
        source_ends = ends_of_sources(self.source_ends, file_counts, sources)
        return replace(self, source_ends=source_ends, mix=tuple(weights), by_source=by_source and len(sources) > 1)

    def example_lengths(self) -> None:
        return None

    def image_refs_by_example(self) -> list[tuple[ImageRef, ...]]:
        return []

    def dry_run_examples(self) -> list[Example]:
        return []

    def row_lengths(self) -> Array:
        """Each document's length includes its EOS. This and `preview` are for a dataset that has not been split."""
        return self._document_lengths

    def preview(self, count: int) -> list[PreviewRow]:
        """Of a long document, only the first `seq_len` tokens are shown."""
        rows = []
        start = 0
        for length in self._document_lengths[:count]:
            ids = self._read(start + np.arange(min(length, self.seq_len))).tolist()
            rows.append(PreviewRow(ids=ids, trained=[True] * len(ids)))
            start += length
        return rows

    def describe_batch(self, batch_size: int) -> str:
        return f"{batch_size} x {self.seq_len} tokens"

    @cached_property
    def _document_lengths(self) -> Array:
        return np.fromfile(self.lengths_path, LENGTH_DTYPE)

    def _split_spans(self, spans: Sequence[Span], counts: Sequence[int], tokenizer: Tokenizer) -> tuple[Self, Self]:
        """Cuts each span into equal sections and holds out the end of each, whatever the seed and `seq_len`."""
        kept_spans = []
        held_out_spans = []
        held_out_bytes = 0
        for span, count in zip(spans, counts, strict=True):
            if count == 0:
                kept_spans.append(span)
                continue
            sections = min(max(count // HELD_OUT_SPAN_TOKENS, 1), MAX_HELD_OUT_SPANS)
            starts = [span.start + section * (span.length // sections) for section in range(sections)]
            length = count // sections
            for start, end in pairwise([*starts, span.start + span.length]):
                cut = end - length
                kept_spans.append(Span(start, cut - start))
                held_out_spans.append(Span(cut, length))
                held_out_bytes += self._text_bytes(Span(cut, length), tokenizer)

        kept = replace(self, spans=tuple(kept_spans), trained_bytes=self.trained_bytes - held_out_bytes)
        held_out = replace(self, spans=tuple(held_out_spans), trained_bytes=held_out_bytes)
        return kept, held_out

    @cached_property
    def _sources(self) -> list[Self]:
        """Each source as a ring of its own, so that one shorter than a row still fills the rows drawn from it."""
        return [
            replace(self, spans=tuple(_inside(self.spans, Span(start, end - start))), mix=(), by_source=False)
            for start, end in pairwise((0, *self.source_ends))
        ]

    def _files(self) -> list[Span]:
        return [Span(start, end - start) for start, end in pairwise((0, *self.file_ends))]

    def _read_span(self, span: Span) -> Array:
        return np.fromfile(self.path, self.dtype, count=span.length, offset=span.start * np.dtype(self.dtype).itemsize)

    def _sample(self, start: int, length: int) -> bytes:
        return self._read_span(Span(start, min(length, SAMPLE_TOKENS))).tobytes()

    def _text_bytes(self, span: Span, tokenizer: Tokenizer) -> int:
        return len(tokenizer.decode(self._read_span(span).tolist()).encode())

    def _mixed_row(self, position: int, seed: int) -> Example:
        ends = list(accumulate(len(source) for source in self._sources))
        index = mixed(position, ends, self.mix, seed)
        number = bisect.bisect_right(ends, index)
        start = ends[number - 1] if number > 0 else 0
        return self._sources[number]._rows([index - start])[0]

    def _rows_before(self, file_position: int) -> int:
        """How many rows start before this position in the token file."""
        tokens = sum(min(max(file_position - span.start, 0), span.length) for span in self.spans)
        return math.ceil(tokens / self.seq_len)

    def _rows(self, indices: Sequence[int]) -> list[Example]:
        positions = np.array(indices)[:, None] * self.seq_len + np.arange(-1, self.seq_len)  # (rows, seq_len + 1)
        target_in_prefix = np.arange(1, self.seq_len + 1) < self.prefix
        return [
            Example(inputs=row[:-1], targets=np.where(target_in_prefix, IGNORE_INDEX, row[1:]))
            for row in self._read(positions)
        ]

    def _read(self, ring_positions: Array) -> Array:
        """The tokens at these positions in the ring, which are (tokens,) or (rows, tokens)."""
        file_starts, lengths = np.array(self.spans).T
        ring_ends = np.cumsum(lengths)
        ring_starts = ring_ends - lengths
        wrapped = ring_positions % ring_ends[-1]
        span_index = np.searchsorted(ring_ends, wrapped, side="right")
        file_positions = (wrapped + (file_starts - ring_starts)[span_index]).ravel()

        # Each run of consecutive tokens is one read. A memory map would add its pages to the process's memory.
        run_starts = np.flatnonzero(np.diff(file_positions, prepend=-2) != 1)
        token_bytes = np.dtype(self.dtype).itemsize
        runs = []
        with self.path.open("rb") as file:
            for start, end in pairwise([*run_starts, len(file_positions)]):
                file.seek(file_positions[start] * token_bytes)
                runs.append(file.read((end - start) * token_bytes))
        return np.frombuffer(b"".join(runs), self.dtype).astype(np.int32).reshape(ring_positions.shape)


def _inside(spans: Sequence[Span], bounds: Span) -> list[Span]:
    """The parts of the spans that lie within `bounds`."""
    parts = []
    for span in spans:
        start = max(span.start, bounds.start)
        length = min(span.start + span.length, bounds.start + bounds.length) - start
        if length > 0:
            parts.append(Span(start, length))
    return parts


def is_text_row(row: Row, read_options: ReadOptions) -> bool:
    return row.fields is None or "text" in row.fields


def open_text(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> TextDataset:
    versions = file_versions(files)

    def build(folder: Path) -> None:
        _write_cache(files, tokenizer, options.read_options, folder)
        require_unchanged(versions)

    folder = cached("text", (CACHE_FORMAT, content_key(files), tokenizer.key, options.read_options), build)
    metadata = read_json(folder / "metadata.json")

    # The cache goes by content, so it may have been written for the same files under other names.
    row_stats = RowStats(**metadata["row_stats"])
    names = dict(zip(metadata["files"], map(str, files), strict=True))
    row_stats.places = [place | {"file": names[place["file"]]} for place in row_stats.places]

    return TextDataset(
        path=folder / "tokens.bin",
        dtype=metadata["dtype"],
        spans=(Span(0, metadata["tokens"]),),
        seq_len=options.seq_len,
        lengths_path=folder / "lengths.bin",
        trained_bytes=metadata["text_bytes"],
        row_stats=row_stats,
        source_ends=tuple(metadata["file_ends"]),
        prefix=options.prefix,
        file_ends=tuple(metadata["file_ends"]),
    )


def _write_cache(files: Sequence[Path], tokenizer: Tokenizer, read_options: ReadOptions, folder: Path) -> None:
    log.info("Tokenizing %s", source_name(files[0]) if len(files) == 1 else f"{len(files):,} files")
    row_stats = RowStats(read_options.skip_bad_rows)
    with (folder / "tokens.bin").open("wb") as file, (folder / "lengths.bin").open("wb") as lengths_file:
        writer = _TokenWriter(file, lengths_file, tokenizer, read_options.parse_special_tokens)
        for path in files:
            for document in locate_documents([path], read_options, row_stats):
                writer.add_document(document, row_stats)
            writer.end_file()
        writer.write_pending()
        file.flush()
        os.fsync(file.fileno())
    if writer.tokens == 0:
        raise InputError(f"There is no text in {source_name(files[0])}: {row_stats}.")
    metadata = {
        "dtype": writer.dtype,
        "tokens": writer.tokens,
        "text_bytes": writer.text_bytes,
        "row_stats": asdict(row_stats),
        "files": [str(path) for path in files],
        "file_ends": writer.file_ends,
    }
    write_json(folder / "metadata.json", metadata)


class _Piece(NamedTuple):
    text: str
    continues: bool  # whether it follows another piece of its document, and so must get no space in front


class _End(Enum):
    DOCUMENT = auto()
    FILE = auto()


class _TokenWriter:
    """Writes documents to a token file. Their text is tokenized in batches, which may span many small data files."""

    def __init__(self, file: BinaryIO, lengths_file: BinaryIO, tokenizer: Tokenizer, parse_specials: bool) -> None:
        self.file = file
        self.lengths_file = lengths_file
        self.parse_specials = parse_specials
        self.special_pattern = re.compile("|".join(map(re.escape, tokenizer.specials)))
        if parse_specials:
            tokenizer = tokenizer.replace()  # a copy, so that the caller's still takes them for text
            tokenizer.backend.encode_special_tokens = False
        self.tokenizer = tokenizer
        self.dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
        # Where BOS and EOS are one token, the EOS of the document before serves as both.
        self.bos_ids = [token for token in tokenizer.bos_ids if token != tokenizer.eos_id]
        self.bos_text = tokenizer.decode(self.bos_ids, special=True)

        self.tokens = 0
        self.text_bytes = 0
        self.file_ends: list[int] = []
        self.document_start = 0
        self.last_id: int | None = None

        # What is still to be written, in order: text, token ids, or the end of a document or of a data file.
        self.pending: list[_Piece | list[int] | _End] = []
        self.pending_bytes = 0

    def add_document(self, document: Document, row_stats: RowStats) -> None:
        self.pending.append(self.bos_ids)
        spells_specials = False
        for index, piece in enumerate(document.pieces):
            piece_bytes = len(piece.encode())
            self.text_bytes += piece_bytes
            self.pending_bytes += piece_bytes
            if index == 0:
                # A text that spells out its own BOS gets one, not two.
                piece = piece.removeprefix(self.bos_text)
            if not self.parse_specials and self.special_pattern.search(piece):
                spells_specials = True
            self.pending.append(_Piece(piece, continues=index > 0))
            if self.pending_bytes >= MAX_PENDING_BYTES or len(self.pending) > MAX_PENDING_PARTS:
                self.write_pending()
        self.pending.append(_End.DOCUMENT)
        if spells_specials:
            row_stats.note(document.path, document.line, SPELT_OUT)

    def end_file(self) -> None:
        self.pending.append(_End.FILE)

    def write_pending(self) -> None:
        pieces = [part for part in self.pending if isinstance(part, _Piece)]
        starts = iter(self.tokenizer.encode_all([piece.text for piece in pieces if not piece.continues]))
        continuations = iter(self.tokenizer.encode_continuations([piece.text for piece in pieces if piece.continues]))
        for part in self.pending:
            if part is _End.FILE:
                self.file_ends.append(self.tokens)
            elif part is _End.DOCUMENT:
                self._end_document()
            elif isinstance(part, _Piece):
                self._write(next(continuations if part.continues else starts))
            else:
                self._write(part)
        self.pending.clear()
        self.pending_bytes = 0

    def _end_document(self) -> None:
        # A text that spells out its own EOS gets one, not two.
        if not (self.parse_specials and self.last_id == self.tokenizer.eos_id):
            self._write([self.tokenizer.eos_id])
        self.lengths_file.write(np.array(self.tokens - self.document_start, LENGTH_DTYPE).tobytes())
        self.document_start = self.tokens
        self.last_id = None

    def _write(self, ids: list[int]) -> None:
        if ids:
            self.file.write(np.array(ids, self.dtype).tobytes())
            self.tokens += len(ids)
            self.last_id = ids[-1]
