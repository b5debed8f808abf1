"""Finding the held-out rows that are also in a run's training data."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from homespun.comparing.contenders import Contender
from homespun.data.chat import ChatDataset
from homespun.data.dataset import Dataset
from homespun.data.formats import Message
from homespun.data.prompts import PromptRow, read_prompts
from homespun.data.readers.files import content_key
from homespun.data.readers.rows import ReadOptions, RowStats
from homespun.errors import InputError
from homespun.runs.folder import RunFolder
from homespun.storage.files import fingerprint
from homespun.training.datasets import stored_datasets, stored_files
from homespun.units import counted

log = logging.getLogger(__name__)


def row_numbers(dataset: Dataset) -> set[int]:
    assert isinstance(dataset, ChatDataset)
    return set(dataset.index["row"].tolist())


def find_seen_rows(contender: Contender, rows: Sequence[PromptRow]) -> set[int]:
    """The indices of those whose prompt the model, or a run that it descends from, was trained to answer."""
    keys = [_keys(row, len(row.prompt.messages)) for row in rows]
    wanted = set().union(*keys)
    found: set[str] = set()
    for folder in _lineage(contender.folder):
        manifest = folder.manifest()
        if not manifest.chat:
            continue
        try:
            for row in _trained_rows(folder):
                found |= wanted & _keys(row, len(row.prompt.messages))  # it may have no answer but the model's own
                for turn, message in enumerate(row.chat.messages):
                    if message["role"] == "assistant":
                        found |= wanted & _keys(row, turn)
        except InputError as error:
            log.warning("%s So it is not known whether %s trained on these rows.", error, manifest.settings["name"])

    seen = {index for index, row_keys in enumerate(keys) if row_keys & found}
    if seen:
        log.warning(
            f"The training data of {contender.name} also has {len(seen):,} of these {counted(len(rows), 'row')} (first "
            f"at {rows[min(seen)].place}), so its score may be higher than it would be on new rows."
        )
    return seen


def warn_of_seen_text(contender: Contender, files: Sequence[Path]) -> None:
    """Text is recognized only as whole files."""
    keys = {content_key(files), *(content_key([path]) for path in files)}
    if any(folder.manifest().contents["data"] in keys for folder in _lineage(contender.folder)):
        log.warning(f"{contender.name} was trained on this text, so its loss is lower than it would be on new text.")


def _trained_rows(folder: RunFolder) -> Iterator[PromptRow]:
    numbers = row_numbers(stored_datasets(folder).train)
    spec, files = stored_files(folder)
    rows = read_prompts(files.train, ReadOptions.of(spec.config), RowStats(skip_bad_rows=True))
    return (row for row in rows if row.number in numbers)


def _lineage(folder: RunFolder | None) -> Iterator[RunFolder]:
    """The run, those that it continues, and the same for a base that is a run."""
    while folder:
        yield folder
        yield from folder.ancestors()
        folder = folder.base_copy()


def _keys(row: PromptRow, turn: int) -> set[str]:
    """Two answers, at this turn of their rows, are to one question if their prompts are the same, or if only their
    system prompts differ and the answers are the same. Case and spacing do not count."""
    messages = row.chat.messages
    system = [_folded(message) for message in messages[:turn] if message["role"] == "system"]
    dialogue = [_folded(message) for message in messages[:turn] if message["role"] != "system"]
    images = [content_key([path]) if path.is_file() else "" for path in map(Path, row.prompt.images)]
    keys = {fingerprint("prompt", system, dialogue, images)}
    if turn < len(messages):
        keys.add(fingerprint("answer", dialogue, _folded(messages[turn]), images))
    return keys


def _folded(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return " ".join(f"{message['content']} {calls}".casefold().split())
