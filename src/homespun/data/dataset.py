"""What training, planning and scoring may ask of a dataset, whichever kind it is. The kinds are listed in kinds.py."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from homespun.data.batching import Example, ImageRef
from homespun.data.image_grid import ImageGrid
from homespun.data.readers.rows import ReadOptions, RowStats
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

# Without `val_data`, this share of the training tokens is held out, up to a limit that keeps each validation short.
HELD_OUT_SHARE = 0.02
MAX_HELD_OUT_TOKENS = 2**15
# Of a small file that would be two or three rows. So a fine-tune holds out this many tokens, or this share at most.
ENOUGH_HELD_OUT_TOKENS = 2**13
MAX_HELD_OUT_SHARE = 0.1

# A run stores the version of the rule that split its data, and resumes by it. So a released rule must never change.
FIRST_SPLIT = 1  # HELD_OUT_SHARE, evenly spaced. Pretraining still uses it
FINETUNING_SPLIT = 2  # more of a small file, and of chats only those that occur once


@dataclass(frozen=True)
class DatasetOptions:
    """Everything besides the files and the tokenizer that decides what a dataset's examples are."""

    seq_len: int
    read_options: ReadOptions
    train_on: str  # which part of a chat is trained on; see the setting of that name
    stop_ids: Collection[int]  # the tokens that may end an answer
    prefix: int = 0  # under prefix-LM attention, how many tokens at the start of a row see each other
    image_grid: ImageGrid | None = None  # None for a model that reads only text
    max_new_tokens: int = 0  # the room that a prompt must leave in `seq_len`


class Span(NamedTuple):
    """Consecutive tokens of a dataset's token file."""

    start: int
    length: int


class PreviewRow(NamedTuple):
    """One document or chat as the model sees it. The two lists have the same length."""

    ids: list[int]
    trained: list[bool]  # whether each token is a target
    label: str | None = None  # of preference data: "chosen", "rejected", "good" or "bad"


class Dataset(Protocol):
    """Tokenized examples. A step's examples depend only on the seed and the step, so a resume needs no loader state."""

    @property
    def row_stats(self) -> RowStats:
        """How many of the files' rows were read, dropped and cut, and why."""

    @property
    def tokens(self) -> int:
        """The input tokens of one epoch."""

    @property
    def trained_tokens(self) -> int:
        """The targets of one epoch that count towards the loss."""

    @property
    def trained_bytes(self) -> int:
        """The UTF-8 size of the text that the trained tokens stand for, from which bits per byte follow."""

    @property
    def spans(self) -> Sequence[Span]:
        """Where in the token file the examples are."""

    @property
    def drawn(self) -> int:
        """How many examples `skip` has passed over."""

    def __len__(self) -> int:
        """The examples of one epoch."""

    def step(self, step: int, batch_size: int, seed: int) -> list[Example]:
        """The examples of a training step. Steps count from 1."""

    def skip(self, steps: int, batch_size: int) -> Self:
        """The same data, with its first step beginning where this many steps end."""

    def steps_for_epochs(self, epochs: float, batch_size: int) -> int:
        """How many steps go through the data this many times."""

    def steps_for_tokens(self, tokens: int, batch_size: int) -> int:
        """How many steps read this many tokens."""

    def in_order(self, count: int) -> Iterator[list[Example]]:
        """Every example once, unshuffled and `count` at a time, for scoring."""

    def can_spare_validation(self) -> bool:
        """Whether there is enough data to hold some of it out."""

    def split(self, count: int, tokenizer: Tokenizer) -> tuple[Self, Self]:
        """The rest, and about `count` tokens held out from evenly spaced positions."""

    def hold_out(self, count: int, tokenizer: Tokenizer, version: int) -> tuple[Self, Self]:
        """As `split`, but of a mixture it takes a part of each source, and never all of one. So it may take nothing."""

    def locate(self, other: Self) -> list[Span]:
        """Where this dataset has the examples of another, which may come from other files."""

    def digests(self) -> list[int]:
        """Of each example, by which `locate_digests` finds it in other files. Text, which is cut anywhere, has none."""

    def locate_digests(self, digests: Sequence[int]) -> list[Span]:
        """Where this dataset has the examples with these digests."""

    def without(self, spans: Sequence[Span]) -> Self:
        """The examples outside these spans, which may overlap and come in any order."""

    def only(self, spans: Sequence[Span], tokenizer: Tokenizer) -> Self:
        """The examples inside these spans, for scoring."""

    def with_mix(
        self, file_counts: Sequence[int], sources: Sequence[str], weights: Sequence[float], by_source: bool = True
    ) -> Self:
        """The same data, with each source drawn from in proportion to its weight.

        `sources` are the entries of the setting `data`. `file_counts` is a running total: `file_counts[i]` is the
        number of files in `sources[: i + 1]`. Without `by_source`, rows are cut and held out across the sources'
        boundaries, which the runs of the first release need in order to resume.
        """

    def example_lengths(self) -> Array | None:
        """The number of input tokens of each example, or None if every example is `seq_len` long."""

    def image_refs_by_example(self) -> list[tuple[ImageRef, ...]]:
        """The images of each example. A kind that cannot hold images gives an empty list."""

    def dry_run_examples(self) -> list[Example]:
        """Examples that may need more memory than a plain full-length row, to be tried before training starts."""

    def row_lengths(self) -> Array:
        """The number of tokens of each document or chat."""

    def preview(self, count: int) -> list[PreviewRow]:
        """The first `count` documents or chats."""

    def describe_batch(self, batch_size: int) -> str:
        """A step's examples in words, such as "8 chats" or "8 x 256 tokens"."""


def require_rows(data: Dataset, setting: str) -> Dataset:
    """Refuse a dataset of which every row was dropped. `setting` is the one that named its files."""
    if len(data) == 0:
        raise InputError(f"Nothing in {setting} can be used: {data.row_stats}.")
    return data


def spare_tokens(tokens: int, version: int) -> int:
    """How many of its tokens a dataset, or one source of a mixture, can give up for validation."""
    usual = int(tokens * HELD_OUT_SHARE)
    if version == FIRST_SPLIT:
        return usual
    return max(usual, min(int(tokens * MAX_HELD_OUT_SHARE), ENOUGH_HELD_OUT_TOKENS))


def held_out_by_source(count: int, source_tokens: Sequence[int], weights: Sequence[float], version: int) -> list[int]:
    """The tokens to hold out of each source: its weight's share of `count`, if it is large enough to spare that."""
    return [
        min(max(int(count * weight / sum(weights)), 1), spare_tokens(tokens, version))
        for tokens, weight in zip(source_tokens, weights, strict=True)
    ]


def split_off_validation(
    train: Dataset, val: Dataset | None, tokenizer: Tokenizer, most: int, version: int = FIRST_SPLIT
) -> tuple[Dataset, Dataset]:
    """The training and validation sets, the second of about `most` tokens at most.

    Without `val`, the validation set is held out of `train`, by this `version` of the rule.
    """
    if val is None and train.can_spare_validation():
        count = min(spare_tokens(train.tokens, version), MAX_HELD_OUT_TOKENS, most)
        kept, held_out = train.hold_out(max(count, 1), tokenizer, version)
        if len(held_out) > 0:
            return kept, held_out
    if val is None:
        log.info("With so few different examples none is held out, and validation scores the training data.")
        val = train
    require_rows(val, "val_data")
    if val.tokens > most:
        _, val = val.split(most, tokenizer)
    return train, val
