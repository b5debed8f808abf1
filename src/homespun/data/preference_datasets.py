"""Datasets of pairs and of labelled answers. They are cached, shuffled, mixed and held out as chats are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from homespun.data.batching import Example, ImageRef
from homespun.data.chat import ChatDataset, Chats, example_of, open_encoded
from homespun.data.chat_encoding import EncodedChat, encode_chat
from homespun.data.chat_template import ChatTemplate
from homespun.data.dataset import DatasetOptions, PreviewRow
from homespun.data.formats import Chat, read_chat
from homespun.data.labels import RATING_KEYS, read_label, read_labelled
from homespun.data.pairs import read_pair
from homespun.data.preferences import is_pair_row, preferred_fields
from homespun.data.readers.rows import Row
from homespun.data.tokenizer import Tokenizer
from homespun.data.unusable import UnusableRow
from homespun.storage.safetensors_io import Array

SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class PairDataset(ChatDataset):
    """A row gives two examples: branch 0 with the chosen answer, and branch 1 with the rejected one.

    Its entry of the index covers both chats, end to end.
    """

    EXTRA_FIELDS = ("chosen_length", "prompt_length")

    def examples(self, indices: Sequence[int]) -> list[Example]:
        examples = []
        for source in indices:
            entry = self.index[source]
            image_refs = self.image_refs.get(entry["start"], ())
            for branch, (ids, trained) in enumerate(self._read_both(entry)):
                examples.append(example_of(ids, trained, image_refs)._replace(branch=branch, source=int(source)))
        return examples

    def row_lengths(self) -> Array:
        chosen = self.index["chosen_length"]
        return np.stack([chosen, self.index["length"] - chosen], axis=1).ravel()

    def example_lengths(self) -> Array:
        return self.row_lengths() - 1

    def prompt_lengths(self) -> Array:
        """For each row, the tokens before its answers."""
        return self.index["prompt_length"]

    def image_refs_by_example(self) -> list[tuple[ImageRef, ...]]:
        return [images for images in super().image_refs_by_example() for _ in SIDES]

    def preview(self, count: int) -> list[PreviewRow]:
        return [
            PreviewRow(ids.tolist(), trained.tolist(), label=side)
            for entry in self.index[:count]
            for side, (ids, trained) in zip(SIDES, self._read_both(entry), strict=True)
        ]

    def describe_batch(self, batch_size: int) -> str:
        return f"{batch_size} pairs"

    def _read_both(self, entry: Array) -> list[tuple[Array, Array]]:
        ids, trained = self._read(entry)
        middle = entry["chosen_length"]
        return [(ids[:middle], trained[:middle]), (ids[middle:], trained[middle:])]


@dataclass(frozen=True)
class LabelledDataset(ChatDataset):
    """A row is one answer. The two that come from a pair are held out together."""

    EXTRA_FIELDS = ("label",)

    @property
    def labels(self) -> Array:
        """By an example's `source`: whether its answer is good."""
        return self.index["label"].astype(bool)

    def examples(self, indices: Sequence[int]) -> list[Example]:
        examples = super().examples(indices)
        return [example._replace(source=int(source)) for source, example in zip(indices, examples, strict=True)]

    def preview(self, count: int) -> list[PreviewRow]:
        rows = zip(super().preview(count), self.labels, strict=False)
        return [row._replace(label="good" if is_good else "bad") for row, is_good in rows]

    def describe_batch(self, batch_size: int) -> str:
        return f"{batch_size} labelled answers"


def open_pairs(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> PairDataset:
    return open_encoded(PairDataset, _encode_pair_row, files, tokenizer, options, variant="pairs")


def open_labelled(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> LabelledDataset:
    dataset = open_encoded(LabelledDataset, _encode_labelled_row, files, tokenizer, options, variant="labelled")
    return _with_labels_used(dataset, options)


def open_preferred(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> ChatDataset:
    """The chosen answers of pairs and the good ones of labelled answers, as chats."""
    dataset = open_encoded(ChatDataset, _encode_preferred_row, files, tokenizer, options, variant="preferred")
    return _with_labels_used(dataset, options)


def _with_labels_used(dataset: Chats, options: DatasetOptions) -> Chats:
    for key in RATING_KEYS:
        dataset.row_stats.unused_columns.pop(options.read_options.columns.get(key, key), None)
    return dataset


def _encode_pair_row(row: Row, template: ChatTemplate, options: DatasetOptions) -> list[EncodedChat]:
    chosen, rejected = _encode_both(row, template, options)
    # Where a token of one answer takes in the end of the prompt, both answers start there, as in TRL.
    prompt_length = min(int(chosen.trained.argmax()), int(rejected.trained.argmax()))
    for chat in (chosen, rejected):
        chat.trained[prompt_length : chat.trained.argmax()] = True
    both = EncodedChat(
        ids=np.concatenate([chosen.ids, rejected.ids]),
        trained=np.concatenate([chosen.trained, rejected.trained]),
        image_refs=chosen.image_refs,
        cut_reason=chosen.cut_reason or rejected.cut_reason,
        notes=chosen.notes + rejected.notes,
        extra=(len(chosen.ids), prompt_length),
    )
    return [both]


def _encode_labelled_row(row: Row, template: ChatTemplate, options: DatasetOptions) -> list[EncodedChat]:
    if is_pair_row(row, options.read_options):
        chosen, rejected = _encode_both(row, template, options)
        return [chosen._replace(extra=(True,)), rejected._replace(extra=(False,))]
    fields = row.fields or {}
    is_good = read_label(fields)
    return [_encode_answer(read_labelled(fields), row, template, options)._replace(extra=(is_good,))]


def _encode_preferred_row(row: Row, template: ChatTemplate, options: DatasetOptions) -> list[EncodedChat]:
    fields = row.fields or {}
    if fields.keys() & RATING_KEYS and not is_pair_row(row, options.read_options) and not read_label(fields):
        raise UnusableRow("labelled bad")
    return encode_chat(read_chat(preferred_fields(row, options.read_options)), row.path.parent, template, options)


def _encode_both(row: Row, template: ChatTemplate, options: DatasetOptions) -> tuple[EncodedChat, EncodedChat]:
    pair = read_pair(row.fields or {})
    encoded = [_encode_answer(chat, row, template, options) for chat in pair]
    # Images shrink until a chat fits, in the same steps for both, and both answers must be about the same images.
    while encoded[0].image_refs != encoded[1].image_refs:
        image_sizes = [sum(image.rows * image.columns for image in chat.image_refs) for chat in encoded]
        larger = int(np.argmax(image_sizes))
        shorter = replace(options, seq_len=len(encoded[larger].ids) - 1)
        encoded[larger] = _encode_answer(pair[larger], row, template, shorter)
        encoded[larger] = encoded[larger]._replace(cut_reason=encoded[1 - larger].cut_reason)

    chosen, rejected = encoded
    if np.array_equal(chosen.ids, rejected.ids):
        is_cut = chosen.cut_reason or rejected.cut_reason
        raise UnusableRow("the two answers are equal" + (f" within seq_len {options.seq_len}" if is_cut else ""))
    return chosen, rejected


def _encode_answer(chat: Chat, row: Row, template: ChatTemplate, options: DatasetOptions) -> EncodedChat:
    """As in TRL, an answer includes what the template writes after its stop token."""
    encoded, *later = encode_chat(chat, row.path.parent, template, options, to_end=True)
    if later:
        raise UnusableRow("an answer of several messages, of which the chat template rewrites the earlier ones")
    return encoded
