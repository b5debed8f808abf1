"""Chats, tokenized once into a store on disk."""

import logging
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from homespun.data.batches import UNTRAINED, Example, Picture
from homespun.data.cache import cached
from homespun.data.formats import Chat, read_chat
from homespun.data.illustrated import illustrate, image_files, locate
from homespun.data.images import Sizing
from homespun.data.order import mixed, shuffled
from homespun.data.rows import UNDECODED, Reading, Tally, read_rows
from homespun.data.sources import content_key
from homespun.data.template import ChatTemplate, Unfit, is_answer
from homespun.data.vocabulary import Vocabulary
from homespun.errors import InputError
from homespun.files import read_json, write_json
from homespun.tensors import Array

log = logging.getLogger(__name__)

INDEX = np.dtype([("start", "<i8"), ("length", "<i8"), ("trained", "<i8"), ("bytes", "<i8")])


@dataclass(frozen=True)
class Chats:
    """The store holds a trained token as its id, and any other as the id's bitwise complement."""

    path: Path
    index: Array
    tally: Tally
    ends: tuple[int, ...]  # in the store, of each file; with `mix`, of each source
    pictures: dict[int, tuple[Picture, ...]]  # by an example's start
    mix: tuple[float, ...] = ()

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def lengths(self) -> Array:
        """Of each example's inputs. Its last token is only ever a target."""
        return self.index["length"] - 1

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def trained(self) -> int:
        return int(self.index["trained"].sum())

    @property
    def bytes(self) -> int:
        return int(self.index["bytes"].sum())

    def step(self, step: int, batch_size: int, seed: int) -> list[Example]:
        """The examples of a step, counted from 1. An epoch's last step takes what is left, so each is seen once."""
        if self.mix:
            ends, places = (
                np.searchsorted(self.index["start"], self.ends).tolist(),
                range((step - 1) * batch_size, step * batch_size),
            )
            return self.examples([mixed(place, ends, self.mix, seed) for place in places])
        epoch, place = divmod(step - 1, self.steps_for(1, batch_size))
        places = range(place * batch_size, min((place + 1) * batch_size, len(self)))
        return self.examples([shuffled(place, len(self), seed, epoch) for place in places])

    def steps_for(self, epochs: float, batch_size: int) -> int:
        return max(1, int(np.ceil(epochs * -(-len(self) // batch_size))))

    def in_order(self, count: int) -> Iterator[list[Example]]:
        return (self.examples(range(start, min(start + count, len(self)))) for start in range(0, len(self), count))

    def split(self, count: int, vocabulary: Vocabulary) -> tuple["Chats", "Chats"]:
        """The rest, and evenly spaced examples that hold about `count` tokens."""
        examples = max(1, round(count / self.tokens * len(self)))
        taken = np.arange(1, examples + 1) * len(self) // examples - 1
        return replace(self, index=np.delete(self.index, taken)), replace(self, index=self.index[taken])

    def shown(self) -> list[tuple[Picture, ...]]:
        """Each example's pictures."""
        return [self.pictures.get(start, ()) for start in self.index["start"].tolist()]

    def most_illustrated(self) -> Example:
        sizes = [sum(each.rows * each.columns for each in pictures) for pictures in self.shown()]
        return self.examples([int(np.argmax(sizes))])[0]

    def examples(self, places: Sequence[int]) -> list[Example]:
        found = []
        for entry in self.index[list(places)]:
            stored = np.fromfile(self.path, "<i4", entry["length"], offset=4 * entry["start"])
            inputs, targets = np.maximum(stored, ~stored)[:-1], np.maximum(stored, UNTRAINED)[1:]
            found.append(Example(inputs, targets, pictures=self.pictures.get(entry["start"], ())))
        return found


class Encoding(NamedTuple):
    """All that decides what a chat's tokens are, beside the vocabulary."""

    seq_len: int
    reading: Reading
    train_on: str
    stops: list[int]
    sizing: Sizing | None


def open_chats(files: Sequence[Path], vocabulary: Vocabulary, how: Encoding) -> Chats:
    def build(folder: Path) -> None:
        log.info("Tokenizing %s", files[0] if len(files) == 1 else f"{len(files):,} files")
        tally, template = Tally(how.reading.skip_bad_rows), ChatTemplate(vocabulary)
        index, ends, shown = array("q"), [], []
        with (folder / "tokens.bin").open("wb") as file:
            for path in files:
                for ids, trained, pictures in _encoded(path, template, how, tally):
                    size = len(vocabulary.decode(ids[trained].tolist()).encode())
                    index.extend((file.tell() // 4, len(ids), trained.sum(), size))
                    shown += [(file.tell() // 4, pictures)] if pictures else []
                    file.write(np.where(trained, ids, ~ids).astype("<i4").tobytes())
                ends.append(file.tell() // 4)
            file.flush()
            os.fsync(file.fileno())
        (folder / "index.bin").write_bytes(np.array(index, "<i8").tobytes())
        write_json(folder / "facts.json", {"tally": asdict(tally), "ends": ends, "pictures": shown})

    # The paths are part of the key because the notes on dropped rows name them.
    images = image_files(files, how.reading) if how.sizing else []
    inputs = (
        content_key(files),
        list(map(str, files)),
        [(str(path), path.is_file() and path.stat().st_mtime_ns) for path in images],
    )
    folder = cached("chats", (inputs, vocabulary.key, vocabulary.chat_key, repr(how)), build)
    facts, index = read_json(folder / "facts.json"), np.fromfile(folder / "index.bin", INDEX)
    pictures = {start: tuple(Picture(*each) for each in shown) for start, shown in facts["pictures"]}
    return Chats(folder / "tokens.bin", index, Tally(**facts["tally"]), tuple(facts["ends"]), pictures)


def _encoded(
    source: Path, template: ChatTemplate, how: Encoding, tally: Tally
) -> Iterator[tuple[Array, Array, tuple[Picture, ...]]]:
    seq_len = how.seq_len
    for path, line, fields in read_rows([source], how.reading, tally):
        if fields is None:
            raise InputError(f"{path} is plain text, and the data before it is chats. Train on one kind at a time.")
        try:
            ids, trained, pictures, shrunk = _tokens(read_chat(fields), path.parent, template, how)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        except (ValueError, TypeError) as error:
            tally.reject(path, line, str(error))
            continue
        except Unfit as error:
            tally.drop(path, line, str(error))
            continue
        if not trained[:seq_len].any():
            tally.drop(path, line, f"answer cut off by seq_len {seq_len}")
            continue
        if shrunk:
            tally.shorten(path, line, f"images made smaller to fit seq_len {seq_len}")
        elif trained[seq_len:].any():
            tally.shorten(path, line, f"cut to seq_len {seq_len}")
        end = np.flatnonzero(trained[:seq_len])[-1] + 1  # what follows the last trained token teaches nothing
        if how.sizing and (ids[end:] == how.sizing.token).any():
            end = len(ids)  # an image is kept whole or the row is not kept
        yield ids[:end], trained[:end], pictures


def _tokens(
    chat: Chat, folder: Path, template: ChatTemplate, how: Encoding
) -> tuple[Array, Array, tuple[Picture, ...], bool]:
    if any(UNDECODED.search(message["content"]) for message in chat.messages):
        raise ValueError("the text is not valid UTF-8")
    if not any(map(is_answer, chat.messages[1:])):
        raise Unfit("no answer")
    ids, trained = template.encode(chat, how.train_on, how.stops)
    if not chat.images:
        return ids, trained, (), False
    paths = [locate(name, folder) for name in chat.images]
    ids, counts, pictures, shrunk = illustrate(ids, paths, template, how.sizing, how.seq_len)
    if len(ids) > how.seq_len:
        raise Unfit(f"too long for seq_len {how.seq_len} even with its images at their smallest")
    assert how.sizing
    return ids, np.repeat(trained & (counts == 1), counts) & (ids != how.sizing.token), pictures, shrunk
