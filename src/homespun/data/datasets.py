"""Telling text from chats, and setting some of either aside for validation."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from homespun.data.chats import Chats, Encoding, open_chats
from homespun.data.formats import is_chat
from homespun.data.images import Sizing
from homespun.data.rows import Reading, Tally, read_rows
from homespun.data.text import Text, open_text
from homespun.data.vocabulary import Vocabulary
from homespun.errors import InputError
from homespun.settings.schema import Settings

log = logging.getLogger(__name__)

Dataset = Text | Chats
HELD_OUT, MOST_HELD_OUT = 0.02, 2**15  # a share of the tokens, and a count
FEWEST_CHATS = 20  # below this, each is too precious to hold out


def holds_chats(files: Sequence[Path], reading: Reading) -> bool:
    """The first row of a known shape decides; a later row of the other kind is a bad row."""
    tally = Tally(reading.skip_bad_rows)
    for path, line, fields in read_rows(files, reading, tally):
        if fields is None or is_chat(fields) or "text" in fields:
            return fields is not None and is_chat(fields) and "text" not in reading.columns
        known = "`text`, `messages`, or a prompt and an answer"
        tally.reject(
            path, line, f"a row needs {known}, and this one has {list(fields)!s:.120}; --columns maps other names"
        )
    raise InputError(f"There is nothing to train on in {files[0]}: {tally}.")


def open_dataset(
    files: Sequence[Path],
    vocabulary: Vocabulary,
    settings: Settings,
    chat: bool,
    stops: Collection[int],
    prefix: int = 0,
    sizing: Sizing | None = None,
) -> Dataset:
    if chat:
        return open_chats(
            files,
            vocabulary,
            Encoding(settings.seq_len, Reading.of(settings), settings.train_on, sorted(stops), sizing),
        )
    return replace(open_text(files, vocabulary, settings.seq_len, Reading.of(settings)), prefix=prefix)


def as_mixture(data: Dataset, counts: Sequence[int], settings: Settings) -> Dataset:
    """`counts` has the number of files up to and with each entry of the setting `data`."""
    ends = [data.ends[count - 1] for count in counts]
    for entry, start, end in zip(settings.data, [0, *ends], ends, strict=False):
        if start == end:
            raise InputError(f"mix gives {entry} a weight, but it adds no rows.")
    return replace(data, ends=tuple(ends), mix=tuple(settings.mix))


def require_rows(data: Dataset, setting: str) -> Dataset:
    if not len(data):
        raise InputError(f"Nothing in {setting} can be used: {data.tally}.")
    return data


def split_off_validation(
    train: Dataset, val: Dataset | None, vocabulary: Vocabulary, most: int
) -> tuple[Dataset, Dataset]:
    if val is not None:
        return train, require_rows(val, "val_data") if val.tokens <= most else val.split(most, vocabulary)[1]
    if isinstance(train, Chats) and len(train) < FEWEST_CHATS:
        log.info("With so few chats none is held out, and validation scores the training data.")
        return split_off_validation(train, train, vocabulary, most)
    return train.split(max(1, min(int(train.tokens * HELD_OUT), MOST_HELD_OUT, most)), vocabulary)
