"""From the rows of a file to tokenized chats that fit `seq_len`, with a count of every row that is dropped or cut."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from homespun.data.batching import ImageRef
from homespun.data.chat_examples import ExampleText, example_texts
from homespun.data.chat_template import ChatTemplate
from homespun.data.dataset import DatasetOptions
from homespun.data.formats import IMAGE_MARK, Chat, is_answer, read_chat
from homespun.data.image_grid import ImageGrid
from homespun.data.image_tokens import expand_image_tokens, locate_image, require_image_grid
from homespun.data.preferences import preference_problem
from homespun.data.readers.rows import UNDECODED, Row, RowStats, read_rows
from homespun.data.stored_rows import place
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.storage.safetensors_io import Array

# Of a long text only the start is tokenized, since tokenizing takes hundreds of bytes for each character.
CHARACTERS_PER_TOKEN = 8  # a first guess, which is doubled until it gives enough tokens
SPARE_TOKENS = 256  # the last tokens before a cut may differ from those of the whole text


class EncodedChat(NamedTuple):
    ids: Array  # (tokens,)
    trained: Array  # (tokens,): whether each token is a target
    image_refs: tuple[ImageRef, ...] = ()
    cut_reason: str | None = None  # what was lost to make it fit, if anything
    notes: tuple[str, ...] = ()  # what else the user should hear about its row
    extra: tuple[int, ...] = ()  # see `ChatDataset.EXTRA_FIELDS`
    record: bytes = b""  # stored beside the tokens. Its offset follows `extra` in the index


RowEncoder = Callable[[Row, ChatTemplate, DatasetOptions], list[EncodedChat]]


def encode_chat_row(row: Row, template: ChatTemplate, options: DatasetOptions) -> list[EncodedChat]:
    if problem := preference_problem(row, options.read_options):
        raise InputError(problem)
    return encode_chat(read_chat(row.fields or {}), row.path.parent, template, options)


def encode_file(
    path: Path,
    template: ChatTemplate,
    options: DatasetOptions,
    row_stats: RowStats,
    encode_row: RowEncoder = encode_chat_row,
) -> Iterator[EncodedChat]:
    """A malformed row is an error unless bad rows are skipped. One that is well formed but of no use is dropped."""
    template = template.with_stops(options.stop_ids)
    for row in read_rows([path], options.read_options, row_stats):
        if row.fields is None:
            raise InputError(f"{path} is plain text, and the data before it is chats. Train on one kind at a time.")
        try:
            examples = encode_row(row, template, options)
        except InputError as error:  # skipping the row would not help, as when the model or its template is at fault
            raise InputError(f"{place(path, row.line)}: {error}") from None
        except (ValueError, TypeError) as error:
            row_stats.reject(path, row.line, str(error))
        except UnusableRow as error:
            row_stats.drop(path, row.line, str(error))
        else:
            cut_reasons = [example.cut_reason for example in examples if example.cut_reason]
            if cut_reasons:
                row_stats.shorten(path, row.line, cut_reasons[-1])
            for note in dict.fromkeys(note for example in examples for note in example.notes):
                row_stats.note(path, row.line, note)
            yield from examples


def encode_chat(
    chat: Chat, folder: Path, template: ChatTemplate, options: DatasetOptions, to_end: bool = False
) -> list[EncodedChat]:
    """One example, or several if the template rewrites earlier turns. The paths of images start from `folder`.

    With `to_end`, the last answer goes on past its stop token, to the end of the template's text.
    """
    if UNDECODED.search(json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str)):
        raise ValueError("the text is not valid UTF-8")
    if not any(is_answer(message) for message in chat.messages[1:]):
        raise UnusableRow("no answer")
    replies = template.replies_for(chat)

    notes = []
    for variable in chat.template_kwargs or {}:
        if not replies.renderer.reads(variable):
            notes.append(f"`{variable:.40}` in chat_template_kwargs, which the chat template does not read")
    if not options.read_options.parse_special_tokens:
        escaped = template.escape(chat)
        if escaped != chat:
            notes.append("special tokens kept as text (--parse-special-tokens reads them as tokens)")
        chat = escaped

    examples: list[EncodedChat] = []
    for example in example_texts(chat, replies, options.train_on, to_end):
        image_count = sum(message["content"].count(IMAGE_MARK) for message in chat.messages[: example.messages])
        if image_count:
            paths = [locate_image(name, folder) for name in chat.images[:image_count]]
            encoded = _tokenize_with_images(example, paths, template, options)
        else:
            encoded = _tokenize(example, template, options.seq_len)
        if examples and not encoded.trained[: options.seq_len].any():  # later answers start later still
            examples[-1] = examples[-1]._replace(cut_reason=f"cut to seq_len {options.seq_len}")
            break
        examples.append(_truncate(encoded, options)._replace(notes=(*notes, *example.notes)))
    return examples


def _tokenize(example: ExampleText, template: ChatTemplate, max_tokens: int | None) -> EncodedChat:
    """At least `max_tokens` of the example's tokens, or all of them.

    The text is tokenized as a whole, and replies are found by character offset: tokenizing each message on its own
    would give other tokens where messages meet.
    """
    length = len(example.text) if max_tokens is None else (max_tokens + SPARE_TOKENS) * CHARACTERS_PER_TOKEN
    while True:
        ids, token_ends = _encode_start(example, length, template)
        if length >= len(example.text) or len(ids) > (max_tokens or 0) + SPARE_TOKENS:
            break
        length *= 2

    trained = np.zeros(len(ids), bool)
    for start, end in example.spans:
        first, last = np.searchsorted(token_ends, [start, end], side="right")
        # A stop token may take in the white space after it, and so end later than its reply does.
        if last < len(ids) and (last == 0 or token_ends[last - 1] < end):
            last += 1
        trained[first:last] = True
    trained[:1] = False  # nothing comes before the first token, so it cannot be predicted
    is_cut = example.spans[-1][1] > length
    return EncodedChat(ids=ids, trained=trained, cut_reason=f"cut to seq_len {max_tokens}" if is_cut else None)


def _encode_start(example: ExampleText, length: int, template: ChatTemplate) -> tuple[Array, Array]:
    """The ids of the first `length` characters, and the character at which each token ends. Both are (tokens,)."""
    seams = [seam for seam in example.seams if seam < length]
    if seams and template.tokenizer.adds_space:  # it would put a space after each seam
        seams = []
    ids = []
    token_ends = []
    for start, end in pairwise([0, *seams, length]):
        encoding = template.backend.encode(example.text[start:end])
        ids += encoding.ids
        token_ends += [start + token_end for _, token_end in encoding.offsets]
    return np.array(ids, np.int32), np.array(token_ends)


def _tokenize_with_images(
    example: ExampleText, paths: list[str], template: ChatTemplate, options: DatasetOptions
) -> EncodedChat:
    """An image cannot be cut short as text can, so the images are made smaller until the whole chat fits."""
    image_grid = require_image_grid(options.image_grid)
    chat = _tokenize(_with_placeholders(example, image_grid, template), template, max_tokens=None)
    expanded = expand_image_tokens(chat.ids, paths, template, image_grid, options.seq_len)
    if len(expanded.ids) > options.seq_len:
        raise UnusableRow(f"too long for seq_len {options.seq_len} even with its images at their smallest")

    # No token of an image is a target, even under `train_on: all`. The second mask is for an image of a single token.
    trained = np.repeat(chat.trained & (expanded.repeats == 1), expanded.repeats)
    trained &= expanded.ids != image_grid.token_id

    cut_reason = f"images made smaller to fit seq_len {options.seq_len}" if expanded.shrunk else None
    return EncodedChat(ids=expanded.ids, trained=trained, image_refs=expanded.image_refs, cut_reason=cut_reason)


def _with_placeholders(example: ExampleText, image_grid: ImageGrid, template: ChatTemplate) -> ExampleText:
    def moved(offset: int) -> int:
        return len(image_grid.with_placeholders(example.text[:offset], template.spell))

    return replace(
        example,
        text=image_grid.with_placeholders(example.text, template.spell),
        spans=[(moved(start), moved(end)) for start, end in example.spans],
        seams=[moved(seam) for seam in example.seams],
    )


def _truncate(chat: EncodedChat, options: DatasetOptions) -> EncodedChat:
    """End the chat at its last trained token within `seq_len`. What follows that token teaches nothing."""
    seq_len = options.seq_len
    trained_positions = np.flatnonzero(chat.trained[:seq_len])
    if len(trained_positions) == 0:
        raise UnusableRow(f"answer cut off by seq_len {seq_len}")
    end = trained_positions[-1] + 1

    # Each of `image_refs` must keep its tokens, even if it comes after the last answer.
    if options.image_grid and (chat.ids[end:] == options.image_grid.token_id).any():
        end = len(chat.ids)

    cut_reason = f"cut to seq_len {seq_len}" if chat.trained[seq_len:].any() else chat.cut_reason
    return chat._replace(ids=chat.ids[:end], trained=chat.trained[:end], cut_reason=cut_reason)
