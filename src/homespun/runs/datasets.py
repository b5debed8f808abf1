"""datasets.json, which says where in the cache a run's tokens are, and opening them by it.

With it, a run's rows can be shown, or trained on by another machine, without the data files. Those may be huge, remote
or gone.
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from homespun.data import chat, text
from homespun.data.chat import ChatDataset, read_image_refs
from homespun.data.dataset import Dataset, PreviewRow, Span
from homespun.data.kinds import DataKind
from homespun.data.preference_datasets import LabelledDataset, PairDataset
from homespun.data.prompt_dataset import PromptDataset
from homespun.data.readers.rows import RowStats
from homespun.data.text import TextDataset
from homespun.runs.folder import RunFolder
from homespun.runs.format import read_record, write_record
from homespun.storage.checksums import is_intact
from homespun.storage.files import cache_folder, read_json
from homespun.storage.safetensors_io import Array

# By the kind of data. Text is the only other.
CHAT_TYPES: dict[str, type[ChatDataset]] = {
    "chat": ChatDataset,
    "preferred": ChatDataset,
    "pairs": PairDataset,
    "labelled": LabelledDataset,
    "prompts": PromptDataset,
}


@dataclass(frozen=True)
class StoredDataset:
    """A training or validation set, as parts of a token file. The fields' names are part of the stored format."""

    kind: str
    entry: str  # the name of the cache's entry
    cache_format: int
    spans: list[list[int]]  # the start and the end of each part
    rows: int
    tokens: int
    trained_tokens: int
    row_stats: dict[str, Any]
    # Only text has these.
    dtype: str = ""
    seq_len: int = 0
    prefix: int = 0
    # Only `open` needs these.
    trained_bytes: int = 0
    drawn: int = 0
    mix: list[float] = field(default_factory=list)
    source_ends: list[int] = field(default_factory=list)  # with `mix`. Otherwise each file is a source
    by_source: bool = False

    @classmethod
    def of(cls, dataset: Dataset, kind: DataKind) -> "StoredDataset | None":
        """None for a kind of data that is stored in a way of its own."""
        if isinstance(dataset, TextDataset):
            starts, lengths = np.array(dataset.spans).T
        elif isinstance(dataset, ChatDataset) and type(dataset) is CHAT_TYPES.get(kind.name):
            starts, lengths = dataset.index["start"], dataset.index["length"]
        else:
            return None
        stored = cls(
            kind="text" if isinstance(dataset, TextDataset) else kind.name,
            entry=dataset.path.parents[1].name,
            cache_format=text.CACHE_FORMAT if isinstance(dataset, TextDataset) else chat.CACHE_FORMAT,
            spans=_joined(starts, starts + lengths),
            rows=len(dataset),
            tokens=dataset.tokens,
            trained_tokens=dataset.trained_tokens,
            row_stats=asdict(dataset.row_stats),
            trained_bytes=dataset.trained_bytes,
            drawn=dataset.drawn,
            mix=list(dataset.mix),
            source_ends=list(dataset.source_ends) if dataset.mix else [],
            by_source=dataset.by_source,
        )
        if isinstance(dataset, TextDataset):
            return replace(stored, dtype=dataset.dtype, seq_len=dataset.seq_len, prefix=dataset.prefix)
        return stored

    @property
    def cache_kind(self) -> str:
        return "text" if self.kind == "text" else "chats"

    @property
    def folder(self) -> Path:
        return cache_folder() / self.cache_kind / self.entry / "ready"

    def is_cached(self) -> bool:
        current_format = text.CACHE_FORMAT if self.kind == "text" else chat.CACHE_FORMAT
        # A run folder may come from anywhere. It must not lead out of the cache, nor have bytes read as pointers.
        is_sound = self.entry.isalnum() and self.dtype in ("", "<u2", "<u4")
        return is_sound and self.cache_format == current_format and is_intact(self.folder, quick=True)

    def open(self) -> Dataset:
        """The dataset that this was made of. The caller has checked `is_cached`."""
        metadata = read_json(self.folder / "metadata.json")
        in_common: dict[str, Any] = {
            "path": self.folder / "tokens.bin",
            "row_stats": RowStats(**self.row_stats),
            "source_ends": tuple(self.source_ends or metadata["file_ends"]),
            "mix": tuple(self.mix),
            "by_source": self.by_source,
            "drawn": self.drawn,
        }
        if self.kind == "text":
            return TextDataset(
                dtype=self.dtype,
                spans=tuple(Span(start, end - start) for start, end in self.spans),
                seq_len=self.seq_len,
                lengths_path=self.folder / "lengths.bin",
                trained_bytes=self.trained_bytes,
                prefix=self.prefix,
                file_ends=tuple(metadata["file_ends"]),
                **in_common,
            )
        index, index_spans = self._index()
        chats = np.concatenate([index[start:end] for start, end in index_spans])
        return CHAT_TYPES[self.kind](index=chats, image_refs=read_image_refs(metadata), **in_common)

    def read(self, first: int, count: int) -> list[list[PreviewRow]]:
        """The examples of each of these rows. A pair has two."""
        numbers = range(first, min(first + count, self.rows))
        if not numbers:
            return []
        if self.kind == "text":
            return [[self._text_row(number)] for number in numbers]

        dataset_type = CHAT_TYPES[self.kind]
        index, index_spans = self._index()
        rows = []
        for position in _positions(index_spans, np.array(numbers)):
            entry = index[position : position + 1]
            rows.append(dataset_type(self.folder / "tokens.bin", entry, RowStats(), (), {}).preview(1))
        return rows

    def _index(self) -> tuple[Array, Array]:
        """The index of all the token file's chats, and the spans, (spans, 2), counted in chats and not in tokens."""
        index = np.memmap(self.folder / "index.bin", CHAT_TYPES[self.kind].index_dtype(), mode="r")
        return index, np.searchsorted(index["start"], self.spans)

    def _text_row(self, number: int) -> PreviewRow:
        """The targets of a row, which may span several documents. A prefix's tokens are not trained on."""
        start = number * self.seq_len
        positions = _positions(np.array(self.spans), np.arange(start, min(start + self.seq_len, self.tokens)))
        ids = np.memmap(self.folder / "tokens.bin", self.dtype, mode="r")[positions].tolist()
        return PreviewRow(ids, trained=[place >= self.prefix for place in range(1, len(ids) + 1)])


def describe_datasets(kind: DataKind, train: Dataset, val: Dataset) -> dict[str, StoredDataset]:
    """By the name of the split."""
    splits = {"train": StoredDataset.of(train, kind), "validation": StoredDataset.of(val, kind)}
    return {name: stored for name, stored in splits.items() if stored}


def write_datasets(folder: RunFolder, kind: DataKind, train: Dataset, val: Dataset) -> None:
    splits = describe_datasets(kind, train, val)
    write_record(folder.datasets, {name: asdict(stored) for name, stored in splits.items()})


def read_datasets(folder: RunFolder) -> dict[str, StoredDataset]:
    return {name: StoredDataset(**fields) for name, fields in read_record(folder.datasets).items()}


def _joined(starts: Array, ends: Array) -> list[list[int]]:
    """Spans that touch become one, so there are about as many as were held out."""
    is_apart = starts[1:] != ends[:-1]
    return np.stack([starts[np.append(True, is_apart)], ends[np.append(is_apart, True)]], axis=1).tolist()


def _positions(spans: Array, places: Array) -> Array:
    """Where the items at these places are, if `spans`, of shape (spans, 2), are laid end to end."""
    starts, ends = spans.T
    totals = np.cumsum(ends - starts)
    span = np.searchsorted(totals, places, side="right")
    return ends[span] - (totals[span] - places)
