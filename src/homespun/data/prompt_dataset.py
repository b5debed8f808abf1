"""Prompts for the model to answer while it trains. They are stored, held out and shuffled as chats are."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from homespun.data.batching import IGNORE_INDEX, Example, ImageRef
from homespun.data.chat import RECORDS_FILE, ChatDataset, open_encoded
from homespun.data.chat_encoding import EncodedChat
from homespun.data.chat_template import ChatTemplate
from homespun.data.dataset import DatasetOptions
from homespun.data.formats import Chat
from homespun.data.image_tokens import expand_image_tokens, require_image_grid
from homespun.data.prompts import PromptRow, lacks_answer, prompt_row_of
from homespun.data.readers.rows import UNDECODED, ReadOptions, Row
from homespun.data.tokenizer import Tokenizer
from homespun.data.unusable import UnusableRow
from homespun.storage.safetensors_io import Array


@dataclass(frozen=True)
class PromptDataset(ChatDataset):
    """An example is a whole prompt, without a target. The rest of its row stays on disk until it is asked for."""

    EXTRA_FIELDS = ("record",)

    def examples(self, indices: Sequence[int]) -> list[Example]:
        examples = []
        for source in indices:
            entry = self.index[source]
            ids, _ = self._read(entry)
            image_refs = self.image_refs.get(entry["start"], ())
            examples.append(Example(ids, np.full_like(ids, IGNORE_INDEX), image_refs=image_refs, source=source))
        return examples

    def prompt_row(self, source: int) -> PromptRow:
        """As in a table, it has None in a column that only other rows have."""
        path = self.path.with_name(RECORDS_FILE)
        with path.open("rb") as file:
            file.seek(self.index["record"][source])
            row = _row_from_json(file.readline())
        columns = dict.fromkeys(_column_names(path)) | row.columns
        return replace(row, number=int(self.index["row"][source]), columns=columns)

    def example_lengths(self) -> Array:
        return self.index["length"]

    def describe_batch(self, batch_size: int) -> str:
        return f"{batch_size} prompts"


def is_prompt_row(row: Row, read_options: ReadOptions) -> bool:
    if not read_options.bare_prompts or row.fields is None or "text" in read_options.columns:
        return False
    return lacks_answer(row.fields)


def open_prompts(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> PromptDataset:
    variant = f"prompts that leave room for {options.max_new_tokens} tokens"
    prompts = open_encoded(PromptDataset, _encode_row, files, tokenizer, options, variant)
    prompts.row_stats.unused_columns.clear()  # a reward function is given them all
    return prompts


def _encode_row(row: Row, template: ChatTemplate, options: DatasetOptions) -> list[EncodedChat]:
    """A prompt is never cut, since it would then ask something else."""
    prompt_row = prompt_row_of(row, options.read_options)
    prompt = prompt_row.prompt
    if UNDECODED.search(json.dumps([prompt.messages, prompt.tools], ensure_ascii=False, default=str)):
        raise ValueError("the text is not valid UTF-8")
    text = template.render_prompt(prompt if options.read_options.parse_special_tokens else template.escape(prompt))

    room = options.seq_len - options.max_new_tokens
    image_refs: tuple[ImageRef, ...] = ()
    if prompt.images:
        image_grid = require_image_grid(options.image_grid)
        ids = np.array(template.backend.encode(image_grid.with_placeholders(text, template.spell)).ids)
        ids, _, image_refs, _ = expand_image_tokens(ids, prompt.images, template, image_grid, room)
    else:
        ids = np.array(template.backend.encode(text).ids)
    if len(ids) > room:
        raise UnusableRow(f"too long for seq_len {options.seq_len} with max_new_tokens {options.max_new_tokens}")
    record = json.dumps(vars(prompt_row), default=_as_text).encode() + b"\n"
    return [EncodedChat(ids, np.zeros(len(ids), bool), image_refs, record=record)]


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _row_from_json(line: bytes) -> PromptRow:
    fields = json.loads(line)
    messages, tools, images, template_kwargs = fields["prompt"]
    prompt = Chat(messages, tools, tuple(images), template_kwargs)
    return PromptRow(**fields | {"path": Path(fields["path"]), "prompt": prompt})


@cache
def _column_names(records: Path) -> list[str]:
    """A cache folder's content never changes."""
    with records.open("rb") as file:
        return list({name: None for line in file for name in json.loads(line)["columns"]})
