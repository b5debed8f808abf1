"""The kinds of training data, and how to tell which kind some files hold.

To add a kind, write a module like text.py or chat.py, with a `Dataset`, a function that recognizes its rows and one
that opens its files, and list it in `KINDS` and under the objectives that take it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from homespun.data.chat import is_chat_row, open_chats
from homespun.data.columns import unknown_columns_advice
from homespun.data.dataset import Dataset, DatasetOptions
from homespun.data.formats import describe_formats
from homespun.data.preference_datasets import open_labelled, open_pairs, open_preferred
from homespun.data.preferences import is_labelled_row, is_pair_row
from homespun.data.prompt_dataset import is_prompt_row, open_prompts
from homespun.data.prompts import is_bare_prompt
from homespun.data.readers.files import is_document
from homespun.data.readers.rows import ReadOptions, Row, RowStats, read_rows
from homespun.data.stored_rows import source_name
from homespun.data.text import is_text_row, open_text
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError


@dataclass(frozen=True)
class DataKind:
    name: str
    uses_chat_template: bool
    recognizes: Callable[[Row, ReadOptions], bool]
    open: Callable[[Sequence[Path], Tokenizer, DatasetOptions], Dataset]  # tokenizes the files, unless that is cached
    description: str = "rows"  # completes "the data holds"
    also_reads: tuple[str, ...] = ()  # the names of the other kinds whose files `open` can make use of

    def reads(self, name: str) -> bool:
        return name == self.name or name in self.also_reads


TEXT = DataKind(name="text", uses_chat_template=False, recognizes=is_text_row, open=open_text, description="plain text")
CHAT = DataKind(name="chat", uses_chat_template=True, recognizes=is_chat_row, open=open_chats, description="chats")
PROMPTS = DataKind(
    name="prompts",
    uses_chat_template=True,
    recognizes=is_prompt_row,
    open=open_prompts,
    description="prompts without answers",
    also_reads=("chat", "pairs", "labelled"),
)
PAIRS = DataKind(
    name="pairs",
    uses_chat_template=True,
    recognizes=is_pair_row,
    open=open_pairs,
    description="pairs of a chosen and a rejected answer",
)
LABELLED = DataKind(
    name="labelled",
    uses_chat_template=True,
    recognizes=is_labelled_row,
    open=open_labelled,
    description="answers that are labelled good or bad",
    also_reads=("pairs",),
)
# No file is of this kind. It is what is left of preference data where the answers are to be imitated or scored.
PREFERRED = DataKind(
    name="preferred",
    uses_chat_template=True,
    recognizes=lambda row, read_options: False,
    open=open_preferred,
    description="preference data, of which the chosen or good answers are used",
    also_reads=("pairs", "labelled"),
)

# The first kind that recognizes a row takes it, so the more specific comes first: chat rows often have a `text` too.
KINDS = [
    PAIRS,
    LABELLED,
    PREFERRED,
    CHAT,
    PROMPTS,
    TEXT,
]


def kind_named(name: str) -> DataKind:
    return {kind.name: kind for kind in KINDS}[name]


def kind_of(row: Row, read_options: ReadOptions) -> DataKind | None:
    return next((kind for kind in KINDS if kind.recognizes(row, read_options)), None)


def detect_kind(files: Sequence[Path], read_options: ReadOptions) -> DataKind:
    """The first row that any kind recognizes decides. A later row of another kind is then a bad row."""
    row_stats = RowStats(read_options.skip_bad_rows)
    advice = "Check the file"
    for row in read_rows(files, read_options, row_stats):
        if kind := kind_of(row, read_options):
            if row.fields is None:
                _refuse_other_kind_after(row.path, files, read_options)
            return kind
        problem = f"a row needs `text`, {describe_formats()}, and this one has {list(row.fields or ())!s:.120}"
        advice = unknown_columns_advice(row.fields or {}, read_options.columns)
        if is_bare_prompt(row.fields or {}):
            advice = f"Prompts without answers need a --reward or a --teacher. {advice}"
        row_stats.reject(row.path, row.line, problem, advice)
    raise InputError(f"There is nothing to train on in {source_name(files[0])}: {row_stats}. {advice}.")


def _refuse_other_kind_after(document: Path, files: Sequence[Path], read_options: ReadOptions) -> None:
    """A README.md before a file of chats would otherwise make every chat a bad row."""
    tables = [path for path in files if not is_document(path)]
    for row in islice(read_rows(tables, read_options, RowStats(skip_bad_rows=True)), 1):
        kind = kind_of(row, read_options)
        if kind and kind is not TEXT:
            raise InputError(
                f"{document} is plain text, and {source_name(row.path)} holds {kind.name} data. "
                "Train on one kind at a time."
            )
