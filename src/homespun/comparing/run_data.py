"""The data that a stored run trained and validated on, and which held-out rows it has seen."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from homespun.comparing.contenders import Contender
from homespun.data.chat import ChatDataset
from homespun.data.dataset import Dataset
from homespun.data.formats import Message
from homespun.data.kinds import CHAT, TEXT
from homespun.data.prompts import PromptRow, read_prompts
from homespun.data.readers.files import content_key
from homespun.data.readers.rows import ReadOptions, RowStats
from homespun.errors import InputError
from homespun.loading.sources import open_base
from homespun.runs.folder import RunFolder
from homespun.settings.run_config import RunConfig
from homespun.storage.files import fingerprint
from homespun.training.inputs import find_data_files, input_digests
from homespun.training.job import load_job
from homespun.training.resolve import JobSpec
from homespun.units import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    train_files: list[Path]
    val_files: list[Path]
    read_options: ReadOptions
    train: Dataset
    val: Dataset

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        """Raises InputError if the run's files are gone or have changed."""
        manifest = folder.manifest()
        if not manifest.base:
            raise InputError("It was pretrained.")
        config = RunConfig.model_validate(manifest.settings)
        extra = {"split_version": manifest.split_version} if hasattr(manifest, "split_version") else {}
        spec = JobSpec(
            config, config, CHAT if manifest.chat else TEXT, open_base(manifest, False, folder), None, **extra
        )
        files = find_data_files(spec, manifest.contents)
        if input_digests(spec, files)["data"] != manifest.contents["data"]:
            raise InputError(f"The content of {', '.join(config.data)} has changed since the run read it.")
        job = load_job(spec, files, folder.tokenizer(), resuming=True)
        return cls(files.train, files.val, ReadOptions.of(config), job.train, job.val)

    @property
    def holds_out(self) -> bool:
        """With too little data, a run validates on what it trains on."""
        return bool(self.val_files) or not isinstance(self.val, ChatDataset) or self._splits_rows()

    def _splits_rows(self) -> bool:
        return row_numbers(self.val).isdisjoint(row_numbers(self.train))

    def trained_rows(self) -> Iterator[PromptRow]:
        numbers = row_numbers(self.train)
        rows = read_prompts(self.train_files, self.read_options, RowStats(skip_bad_rows=True))
        return (row for row in rows if row.number in numbers)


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
            for row in RunData.of(folder).trained_rows():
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


def _lineage(folder: RunFolder | None) -> Iterator[RunFolder]:
    while folder:
        yield folder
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
