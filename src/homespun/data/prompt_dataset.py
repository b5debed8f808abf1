"""Prompts for the model to answer while it trains. They are stored, held out and shuffled as chats are."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from homespun.data.batching import IGNORE_INDEX, Example, ImageRef
from homespun.data.chat import INDEX_DTYPE, TOKEN_DTYPE, ChatDataset, _cache_key, _digest
from homespun.data.chat_template import ChatTemplate
from homespun.data.dataset import DatasetOptions
from homespun.data.formats import Chat
from homespun.data.image_tokens import expand_image_tokens, require_image_grid
from homespun.data.prompts import PromptRow, lacks_answer, read_prompts
from homespun.data.readers.files import file_versions, require_unchanged
from homespun.data.readers.rows import UNDECODED, ReadOptions, Row, RowStats
from homespun.data.stored_rows import source_name
from homespun.data.tokenizer import Tokenizer
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.storage.cache import cached
from homespun.storage.files import read_json, write_json
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

CACHE_FORMAT = 1
ROWS_FILE = "rows.jsonl"  # a PromptRow on each line, in the order of the token file
OFFSETS_FILE = "offsets.bin"
OFFSETS_DTYPE = np.dtype([("start", "<i8"), ("offset", "<i8")])  # in the token file, and in ROWS_FILE


@dataclass(frozen=True, kw_only=True)
class PromptDataset(ChatDataset):
    """An example is a whole prompt, without a target. Its row's other columns stay on disk until they are asked for."""

    offsets: Array  # (prompts in the files,) of OFFSETS_DTYPE
    column_names: list[str]  # of all rows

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
        position = np.searchsorted(self.offsets["start"], self.index["start"][source])
        with self.path.with_name(ROWS_FILE).open("rb") as file:
            file.seek(self.offsets["offset"][position])
            row = _row_from_json(file.readline())
        return replace(row, columns=dict.fromkeys(self.column_names) | row.columns)

    def example_lengths(self) -> Array:
        return self.index["length"]

    def describe_batch(self, batch_size: int) -> str:
        return f"{batch_size} prompts"


def is_prompt_row(row: Row, read_options: ReadOptions) -> bool:
    if not read_options.bare_prompts or row.fields is None or "text" in read_options.columns:
        return False
    return lacks_answer(row.fields)


def open_prompts(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions) -> PromptDataset:
    versions = file_versions(files)

    def build(folder: Path) -> None:
        _write_cache(files, tokenizer, options, folder)
        require_unchanged(versions)

    folder = cached("prompts", (CACHE_FORMAT, _cache_key(files, tokenizer, options), options.max_new_tokens), build)
    metadata = read_json(folder / "metadata.json")
    return PromptDataset(
        path=folder / "tokens.bin",
        index=np.fromfile(folder / "index.bin", INDEX_DTYPE),
        row_stats=RowStats(**metadata["row_stats"]),
        source_ends=tuple(metadata["file_ends"]),
        image_refs={start: tuple(map(ImageRef._make, images)) for start, images in metadata["image_refs"]},
        offsets=np.fromfile(folder / OFFSETS_FILE, OFFSETS_DTYPE),
        column_names=metadata["column_names"],
    )


def _write_cache(files: Sequence[Path], tokenizer: Tokenizer, options: DatasetOptions, folder: Path) -> None:
    log.info("Tokenizing %s", source_name(files[0]) if len(files) == 1 else f"{len(files):,} files")
    template = ChatTemplate(tokenizer, options.stop_ids)
    row_stats = RowStats(options.read_options.skip_bad_rows)
    index = []
    offsets = []
    file_ends = []
    image_refs = []
    column_names: set[str] = set()
    start = 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / ROWS_FILE).open("wb") as rows:
        for path in files:
            for row, ids, images in _encode_file(path, template, options, row_stats):
                stored = (~ids).astype(TOKEN_DTYPE).tobytes()  # no token of a prompt is trained
                index.append((start, len(ids), 0, 0, row.number, _digest(stored, images)))
                offsets.append((start, rows.tell()))
                if images:
                    image_refs.append((start, images))
                column_names.update(row.columns)
                tokens.write(stored)
                rows.write(_row_to_json(row))
                start += len(ids)
            file_ends.append(start)
        for file in (tokens, rows):
            file.flush()
            os.fsync(file.fileno())
    row_stats.unused_columns.clear()  # a reward function is given them all
    np.array(index, INDEX_DTYPE).tofile(folder / "index.bin")
    np.array(offsets, OFFSETS_DTYPE).tofile(folder / OFFSETS_FILE)
    metadata = {"row_stats": asdict(row_stats), "file_ends": file_ends, "image_refs": image_refs}
    write_json(folder / "metadata.json", metadata | {"column_names": sorted(column_names)})


def _encode_file(
    path: Path, template: ChatTemplate, options: DatasetOptions, row_stats: RowStats
) -> Iterator[tuple[PromptRow, Array, tuple[ImageRef, ...]]]:
    for row in read_prompts([path], options.read_options, row_stats):
        try:
            ids, image_refs = _encode(row.prompt, template, options)
        except InputError as error:  # the model or its template is at fault, so skipping the row would not help
            raise InputError(f"{row.place}: {error}") from None
        except (ValueError, TypeError) as error:
            row_stats.reject(path, row.line, str(error))
        except UnusableRow as error:
            row_stats.drop(path, row.line, str(error))
        else:
            yield row, ids, image_refs


def _encode(prompt: Chat, template: ChatTemplate, options: DatasetOptions) -> tuple[Array, tuple[ImageRef, ...]]:
    """A prompt is never cut, since it would then ask something else."""
    if UNDECODED.search(json.dumps([prompt.messages, prompt.tools], ensure_ascii=False, default=str)):
        raise ValueError("the text is not valid UTF-8")
    room = options.seq_len - options.max_new_tokens
    text = template.render_prompt(prompt if options.read_options.parse_special_tokens else template.escape(prompt))
    image_refs: tuple[ImageRef, ...] = ()
    if prompt.images:
        image_grid = require_image_grid(options.image_grid)
        ids = np.array(template.backend.encode(image_grid.with_placeholders(text, template.spell)).ids)
        ids, _, image_refs, _ = expand_image_tokens(ids, prompt.images, template, image_grid, room)
    else:
        ids = np.array(template.backend.encode(text).ids)
    if len(ids) > room:
        raise UnusableRow(f"too long for seq_len {options.seq_len} with max_new_tokens {options.max_new_tokens}")
    return ids, image_refs


def _row_to_json(row: PromptRow) -> bytes:
    return json.dumps(vars(row), default=_as_text).encode() + b"\n"


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _row_from_json(line: bytes) -> PromptRow:
    fields = json.loads(line)
    messages, tools, images, template_kwargs = fields["prompt"]
    prompt = Chat(messages, tools, tuple(images), template_kwargs)
    return PromptRow(**fields | {"path": Path(fields["path"]), "prompt": prompt})
