"""Chats, tokenized once into a file on disk, and read back with one chat as one example."""

import hashlib
import logging
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from homespun.data.batching import IGNORE_INDEX, Example, ImageRef
from homespun.data.chat_encoding import RowEncoder, encode_chat_row, encode_file
from homespun.data.chat_template import ChatTemplate
from homespun.data.dataset import FIRST_SPLIT, DatasetOptions, PreviewRow, Span, held_out_by_source
from homespun.data.formats import find_format
from homespun.data.image_tokens import image_files
from homespun.data.readers.files import content_key, file_versions, require_unchanged
from homespun.data.readers.rows import ReadOptions, Row, RowStats
from homespun.data.shuffle import ends_of_sources, mixed, shuffled
from homespun.data.stored_rows import source_name
from homespun.data.tokenizer import Tokenizer
from homespun.storage.cache import cached
from homespun.storage.files import read_json, write_json
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

CACHE_FORMAT = 4  # raise it when the cache folder's files change, so that an older folder is never misread
RECORDS_FILE = "records.jsonl"  # see `EncodedChat.record`
MIN_CHATS_TO_HOLD_OUT = 20  # with fewer, each chat is too large a part of the data to give up for validation

# The token file holds a trained token as its id, and any other as the id's bitwise complement, which is negative.
TOKEN_DTYPE = np.dtype("<i4")
# The index has an entry for each chat. Its `start` and `length` count tokens of the token file. One `row` of the data
# may give several chats, as when each of its turns is trained by itself. Equal chats have the same `digest`.
INDEX_FIELDS = ("start", "length", "trained_tokens", "trained_bytes", "row", "digest")
INDEX_DTYPE = np.dtype([(name, "<i8") for name in INDEX_FIELDS])


@dataclass(frozen=True)
class ChatDataset:
    """The chats of a token file that `index` lists. A training set and its validation set share one file."""

    EXTRA_FIELDS: ClassVar[tuple[str, ...]] = ()  # of a subclass's index, which `EncodedChat.extra` fills

    path: Path
    index: Array  # (chats,) of INDEX_DTYPE
    row_stats: RowStats
    source_ends: tuple[int, ...]  # where in the token file each data file ends; with `mix`, each source
    image_refs: dict[int, tuple[ImageRef, ...]]  # of each chat that has images, by the chat's `start`
    mix: tuple[float, ...] = ()  # the weight of each source
    by_source: bool = False  # whether validation data is held out of each source of the mixture
    drawn: int = 0  # the chats before those of the first step

    @classmethod
    def index_dtype(cls) -> np.dtype[Any]:
        return np.dtype([(name, "<i8") for name in (*INDEX_FIELDS, *cls.EXTRA_FIELDS)])

    def __len__(self) -> int:
        return len(self.index)

    @property
    def tokens(self) -> int:
        return int(self.example_lengths().sum())

    @property
    def trained_tokens(self) -> int:
        return int(self.index["trained_tokens"].sum())

    @property
    def trained_bytes(self) -> int:
        return int(self.index["trained_bytes"].sum())

    @property
    def spans(self) -> list[Span]:
        return [Span(start, length) for start, length in self.index[["start", "length"]].tolist()]

    def step(self, step: int, batch_size: int, seed: int) -> list[Example]:
        """An epoch's last step takes what is left, so that each chat is seen once an epoch."""
        start = self.skip(step - 1, batch_size).drawn
        if self.mix:
            ends = np.searchsorted(self.index["start"], self.source_ends).tolist()
            positions = range(start, start + batch_size)
            return self.examples([mixed(position, ends, self.mix, seed) for position in positions])
        epoch, start = divmod(start, len(self))
        positions = range(start, min(start + batch_size, len(self)))
        return self.examples([shuffled(position, len(self), seed, epoch) for position in positions])

    def skip(self, steps: int, batch_size: int) -> Self:
        left_in_epoch = -self.drawn % len(self)
        steps_in_epoch = math.ceil(left_in_epoch / batch_size)
        if self.mix or steps < steps_in_epoch:
            return replace(self, drawn=self.drawn + steps * batch_size)
        epochs, last_steps = divmod(steps - steps_in_epoch, self.steps_for_epochs(1, batch_size))
        return replace(self, drawn=self.drawn + left_in_epoch + epochs * len(self) + last_steps * batch_size)

    def steps_for_epochs(self, epochs: float, batch_size: int) -> int:
        steps_per_epoch = math.ceil(len(self) / batch_size)
        return max(1, math.ceil(epochs * steps_per_epoch))

    def steps_for_tokens(self, tokens: int, batch_size: int) -> int:
        return self.steps_for_epochs(tokens / self.tokens, batch_size)

    def in_order(self, count: int) -> Iterator[list[Example]]:
        for start in range(0, len(self), count):
            yield self.examples(range(start, min(start + count, len(self))))

    def can_spare_validation(self) -> bool:
        return len(np.unique(self.index["row"])) >= MIN_CHATS_TO_HOLD_OUT

    def split(self, count: int, tokenizer: Tokenizer) -> tuple[Self, Self]:
        return self._split_off_rows(self._spaced_rows(count))

    def hold_out(self, count: int, tokenizer: Tokenizer, version: int) -> tuple[Self, Self]:
        sources, counts = [self], [count]
        if self.by_source:
            ends = np.searchsorted(self.index["start"], self.source_ends)
            sources = [replace(self, index=index) for index in np.split(self.index, ends[:-1])]
            counts = held_out_by_source(count, [source.tokens for source in sources], self.mix, version)

        repeated = self._repeated_rows()
        rows = []
        for source, source_count in zip(sources, counts, strict=True):
            if source.index["row"][0] == source.index["row"][-1]:  # a source of one row keeps it
                continue
            if version == FIRST_SPLIT:
                rows += source._spaced_rows(source_count)
            else:
                rows += source._sampled_rows(source_count, leave_out=repeated)
        return self._split_off_rows(rows)

    def locate(self, other: Self) -> list[Span]:
        """Chats are compared as far as both datasets keep them, and whichever of their tokens are trained."""
        length = min(int(data.index["length"].max(initial=0)) for data in (self, other))
        theirs = set(other._prefix_digests(length))
        return [span for span, digest in zip(self.spans, self._prefix_digests(length), strict=True) if digest in theirs]

    def locate_rows(self, other: "ChatDataset") -> list[Span]:
        """As `locate`, for a dataset of another kind that was read from the same files."""
        return replace(self, index=self.index[np.isin(self.index["row"], other.index["row"])]).spans

    def digests(self) -> list[int]:
        return self.index["digest"].tolist()

    def locate_digests(self, digests: Sequence[int]) -> list[Span]:
        return replace(self, index=self.index[np.isin(self.index["digest"], digests)]).spans

    def without(self, spans: Sequence[Span]) -> Self:
        return self._split_off_rows(self._rows_in(spans))[0]

    def only(self, spans: Sequence[Span], tokenizer: Tokenizer) -> Self:
        return self._split_off_rows(self._rows_in(spans))[1]

    def with_mix(
        self, file_counts: Sequence[int], sources: Sequence[str], weights: Sequence[float], by_source: bool = True
    ) -> Self:
        source_ends = ends_of_sources(self.source_ends, file_counts, sources)
        return replace(self, source_ends=source_ends, mix=tuple(weights), by_source=by_source and len(sources) > 1)

    def example_lengths(self) -> Array:
        """A chat's last token is only ever a target, so an example is one token shorter than its chat."""
        return self.index["length"] - 1

    def image_refs_by_example(self) -> list[tuple[ImageRef, ...]]:
        return [self.image_refs.get(start, ()) for start in self.index["start"].tolist()]

    def dry_run_examples(self) -> list[Example]:
        """The chat whose images are the largest in total, which needs the most memory in the vision tower."""
        if not self.image_refs:
            return []
        image_refs = [self.image_refs.get(start, ()) for start in self.index["start"].tolist()]
        sizes = [sum(image.rows * image.columns for image in images) for images in image_refs]
        return self.examples([int(np.argmax(sizes))])

    def row_lengths(self) -> Array:
        return self.index["length"]

    def preview(self, count: int) -> list[PreviewRow]:
        rows = []
        for entry in self.index[:count]:
            ids, trained = self._read(entry)
            rows.append(PreviewRow(ids=ids.tolist(), trained=trained.tolist()))
        return rows

    def describe_batch(self, batch_size: int) -> str:
        return f"{batch_size} chats"

    def examples(self, indices: Sequence[int]) -> list[Example]:
        entries = self.index[list(indices)]
        return [example_of(*self._read(entry), self.image_refs.get(entry["start"], ())) for entry in entries]

    def _rows_for(self, tokens: int) -> int:
        """How many rows have about this many tokens in all. At least one."""
        return max(1, round(tokens / self.tokens * len(np.unique(self.index["row"]))))

    def _rows_in(self, spans: Sequence[Span]) -> list[int]:
        return self.index["row"][np.isin(self.index["start"], [span.start for span in spans])].tolist()

    def _prefix_digests(self, length: int) -> Iterator[int]:
        for entry in self.index:
            ids, _ = self._read(entry)
            yield _digest(ids[:length].tobytes(), self.image_refs.get(entry["start"], ()))

    def _spaced_rows(self, tokens: int) -> list[int]:
        """The last row of each of some equal sections."""
        rows = np.unique(self.index["row"])
        count = self._rows_for(tokens)
        return rows[np.arange(1, count + 1) * len(rows) // count - 1].tolist()

    def _sampled_rows(self, tokens: int, leave_out: Array) -> list[int]:
        """A random row of each of some equal sections. Every tenth row of a file whose labels take turns has one label.

        The run's seed plays no part, so that runs on one file are validated alike.
        """
        rows = np.setdiff1d(self.index["row"], leave_out)
        # A file that repeats most of its rows must not lose the few others to validation.
        count = min(self._rows_for(tokens), len(rows) // 2)
        sections = np.array_split(rows, count) if count else []
        return [int(section[shuffled(0, len(section), seed=0, epoch=n)]) for n, section in enumerate(sections)]

    def _repeated_rows(self) -> Array:
        """The rows whose last chat occurs more than once. Held out, they would still be trained on."""
        _, groups, sizes = np.unique(self.index["digest"], return_inverse=True, return_counts=True)
        rows = self.index["row"]
        ends_its_row = np.append(rows[1:] != rows[:-1], True)
        return rows[ends_its_row & (sizes[groups] > 1)]

    def _split_off_rows(self, rows: Sequence[int]) -> tuple[Self, Self]:
        """The chats of one row stay together, because a later turn's prompt holds the earlier answers."""
        held_out = np.isin(self.index["row"], rows)
        return replace(self, index=self.index[~held_out]), replace(self, index=self.index[held_out])

    def _read(self, entry: Array) -> tuple[Array, Array]:
        """The token ids of the chat with this entry of the index, and which of them are trained on."""
        stored = np.fromfile(
            self.path, TOKEN_DTYPE, count=entry["length"], offset=entry["start"] * TOKEN_DTYPE.itemsize
        )
        trained = stored >= 0
        return np.where(trained, stored, ~stored), trained


Chats = TypeVar("Chats", bound=ChatDataset)


def example_of(ids: Array, trained: Array, image_refs: tuple[ImageRef, ...]) -> Example:
    targets = np.where(trained, ids, IGNORE_INDEX)
    return Example(inputs=ids[:-1], targets=targets[1:], image_refs=image_refs)


def is_chat_row(row: Row, read_options: ReadOptions) -> bool:
    """Mapping a column to `text` asks for plain text, whatever else the row holds."""
    if row.fields is None or "text" in read_options.columns:
        return False
    return find_format(row.fields) is not None


def open_chats(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> ChatDataset:
    return open_encoded(ChatDataset, encode_chat_row, files, tokenizer, options)


def open_encoded(
    dataset_type: type[Chats],
    encode_row: RowEncoder,
    files: Sequence[Path],
    tokenizer: Tokenizer,
    options: DatasetOptions,
    variant: str | None = None,
) -> Chats:
    """`variant` stands for `encode_row` in the cache's key."""
    versions = file_versions(files)

    def build(folder: Path) -> None:
        _write_cache(files, encode_row, tokenizer, options, folder)
        require_unchanged(versions)

    key = _cache_key(files, tokenizer, options)
    folder = cached("chats", (key, variant) if variant else key, build)
    metadata = read_json(folder / "metadata.json")
    return dataset_type(
        path=folder / "tokens.bin",
        index=np.fromfile(folder / "index.bin", dataset_type.index_dtype()),
        row_stats=RowStats(**metadata["row_stats"]),
        source_ends=tuple(metadata["file_ends"]),
        image_refs=read_image_refs(metadata),
    )


def read_image_refs(metadata: dict[str, Any]) -> dict[int, tuple[ImageRef, ...]]:
    """From a cache folder's metadata.json."""
    return {start: tuple(ImageRef._make(image) for image in images) for start, images in metadata["image_refs"]}


def _cache_key(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> object:
    """Everything that the cache folder's content depends on."""
    images = image_files(files, options.read_options) if options.image_grid else []
    image_versions = [(str(path), path.stat().st_mtime_ns if path.is_file() else None) for path in images]
    return (
        CACHE_FORMAT,
        content_key(files),
        [str(path) for path in files],  # the notes on dropped rows name their files
        image_versions,
        tokenizer.key,
        tokenizer.chat_key,
        options.seq_len,
        options.read_options,
        options.train_on,
        sorted(options.stop_ids),
        repr(options.image_grid),
    )


def _digest(tokens: bytes, image_refs: Sequence[ImageRef]) -> int:
    digest = hashlib.blake2b(tokens + repr(image_refs).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _write_cache(
    files: Sequence[Path], encode_row: RowEncoder, tokenizer: Tokenizer, options: DatasetOptions, folder: Path
) -> None:
    log.info("Tokenizing %s", source_name(files[0]) if len(files) == 1 else f"{len(files):,} files")
    template = ChatTemplate(tokenizer)
    row_stats = RowStats(options.read_options.skip_bad_rows)
    index = array("q")  # the entries' numbers end to end, which takes far less memory than a list of tuples
    file_ends = []
    image_refs = []
    start = 0
    with (folder / "tokens.bin").open("wb") as file, (folder / RECORDS_FILE).open("wb") as records:
        for path in files:
            for chat in encode_file(path, template, options, row_stats, encode_row):
                trained_ids = chat.ids[chat.trained].tolist()
                trained_bytes = len(tokenizer.decode(trained_ids).encode())
                stored = np.where(chat.trained, chat.ids, ~chat.ids).astype(TOKEN_DTYPE).tobytes()
                digest = _digest(stored, chat.image_refs)
                index.extend((start, len(chat.ids), len(trained_ids), trained_bytes, row_stats.read, digest))
                index.extend(chat.extra)
                if chat.record:
                    index.append(records.tell())
                    records.write(chat.record)
                if chat.image_refs:
                    image_refs.append((start, chat.image_refs))
                file.write(stored)
                start += len(chat.ids)
            file_ends.append(start)
        file.flush()
        os.fsync(file.fileno())
    (folder / "index.bin").write_bytes(np.array(index, "<i8").tobytes())
    metadata = {"row_stats": asdict(row_stats), "file_ends": file_ends, "image_refs": image_refs}
    write_json(folder / "metadata.json", metadata)
