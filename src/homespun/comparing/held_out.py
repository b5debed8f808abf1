"""The data that the models are compared on: the user's files, or what the first run held out."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from homespun.comparing.contenders import Contender
from homespun.comparing.overlap import row_numbers
from homespun.data.dataset import Dataset, DatasetOptions
from homespun.data.images import measure
from homespun.data.kinds import detect_kind, kind_of
from homespun.data.prompts import PromptRow, is_bare_prompt, read_prompts
from homespun.data.readers.hub import local_files
from homespun.data.readers.rows import ReadOptions, Row, RowStats, read_rows
from homespun.data.selection import usable_files
from homespun.data.stored_rows import source_name
from homespun.data.text import open_text
from homespun.errors import InputError
from homespun.settings.schema import Settings
from homespun.training.datasets import stored_datasets, stored_files

log = logging.getLogger(__name__)

SAMPLE_ROWS = 20  # of each file, in which the run's columns are looked for
ANSWER_COLUMNS = ("completion", "reasoning")


@dataclass(frozen=True)
class HeldOut:
    """Either rows to answer, or plain text, on which there is only a loss."""

    description: str
    files: list[Path]
    read_options: ReadOptions
    rows: list[PromptRow] = field(default_factory=list)
    split: Dataset | None = None  # text that a run held out of its data, in that run's tokens

    def text_for(self, contender: Contender, seq_len: int) -> Dataset:
        return self.split or open_text_for(contender, self.files, self.read_options, seq_len)


def open_text_for(contender: Contender, files: Sequence[Path], read_options: ReadOptions, seq_len: int) -> Dataset:
    model = contender.model
    options = DatasetOptions(seq_len, read_options, "all", model.stops, prefix=model.model_spec.prefix)
    return open_text(files, contender.text_tokenizer, options)


def read_given(settings: Settings, run: Contender, needs_references: bool) -> HeldOut:
    """The files in `settings.data`. Unless `settings` has columns, they are read as `run` read its own."""
    parse_special_tokens = run.trained_with.get("parse_special_tokens", False)
    options = ReadOptions.of(settings)._replace(parse_special_tokens=parse_special_tokens)
    files = local_files(settings.data, tokens=settings.val_tokens)
    if not settings.columns:
        options = _with_columns_of(run, files, settings, options)

    description = ", ".join(map(source_name, settings.data))
    sample = _sample(files, options)
    if sample and not any(row.fields and is_bare_prompt(row.fields) for row in sample):
        files = usable_files(settings.data, options, tokens=settings.val_tokens)
        if not detect_kind(files, options).uses_chat_template:
            return HeldOut(description, files, options)
    rows = _read_rows(files, options, None, settings.max_rows, needs_references)
    return HeldOut(description, files, options, rows)


def read_held_out(settings: Settings, run: Contender, others: Sequence[Contender], needs_references: bool) -> HeldOut:
    """What `run` validated on."""
    if settings.columns or settings.skip_bad_rows:
        raise InputError("columns and skip_bad_rows go with --data. A run's held-out rows are read as it read them.")
    if run.folder is None:
        raise InputError(f"{run.name} is a model, not a run, so it has no held-out rows. Name some in --data.")
    try:
        data = stored_datasets(run.folder)
    except InputError as error:
        raise InputError(f"The rows that {run.name} held out cannot be found. {error} Name some in --data.") from None
    if not data.holds_out:
        raise InputError(f"{run.name} had too little data to hold any out. Name rows that it never saw in --data.")

    spec, run_files = stored_files(run.folder)
    files = run_files.val or run_files.train
    options = ReadOptions.of(spec.config)
    description = f"the held-out data of {run.name}"
    if run.trained_on_chats:
        numbers = None if run_files.val else row_numbers(data.val)
        rows = _read_rows(files, options, numbers, settings.max_rows, needs_references)
        return HeldOut(description, files, options, rows)

    if settings.max_rows:
        raise InputError(f"{run.name} held out text, and not rows. To use max_rows, name the text in --data.")
    if run_files.val:
        return HeldOut(description, files, options)
    for other in others:
        if other.model.tokenizer.definition != run.model.tokenizer.definition:
            raise InputError(f"{run.name} and {other.name} have different tokenizers. Name a text for both in --data.")
    return HeldOut(description, files, options, split=data.val)


def _with_columns_of(run: Contender, files: Sequence[Path], settings: Settings, options: ReadOptions) -> ReadOptions:
    """The run's columns, if the files have them all, or all but the answer's."""
    columns = ReadOptions.of(settings.replace(columns=run.trained_with.get("columns", []))).columns
    without_answer = {name: name_in_file for name, name_in_file in columns.items() if name not in ANSWER_COLUMNS}
    for candidate in filter(None, (columns, without_answer)):
        mapped = options._replace(columns=candidate)
        if any(row.fields and (kind_of(row, mapped) or is_bare_prompt(row.fields)) for row in _sample(files, mapped)):
            log.info("Reading the data with the run's --columns %s", ",".join(map("=".join, candidate.items())))
            return mapped
    return options


def _sample(files: Sequence[Path], options: ReadOptions) -> list[Row]:
    """The first rows that can be read. If a file is at fault, reading it in earnest says so."""
    rows: list[Row] = []
    for path in files:
        with contextlib.suppress(InputError):
            rows += read_rows([path], options._replace(max_rows=SAMPLE_ROWS), RowStats(skip_bad_rows=True))
    return rows


def _read_rows(
    files: Sequence[Path],
    options: ReadOptions,
    numbers: Collection[int] | None,
    max_rows: int | None,
    needs_references: bool,
) -> list[PromptRow]:
    """With `numbers`, only those rows."""
    row_stats = RowStats(options.skip_bad_rows)

    def usable_rows() -> Iterator[PromptRow]:
        for row in read_prompts(files, options, row_stats):
            if numbers is not None and row.number not in numbers:
                continue
            if needs_references and row.reference is None:
                row_stats.drop(row.path, row.line, "no answer")
                continue
            try:
                for image in row.prompt.images:
                    measure(image)
            except ValueError as error:
                row_stats.reject(row.path, row.line, str(error))
            else:
                yield row

    rows = list(islice(usable_rows(), max_rows))
    row_stats.unused_columns.clear()  # a user's function is given them all
    if not rows and "no answer" in row_stats.reasons:
        raise InputError(
            "The data has prompts but no answers to compare with. Name their column with --columns "
            "prompt=NAME,completion=NAME, or score them with a function of your own: --metric FILE.py:NAME."
        )
    if not rows:
        raise InputError(f"Nothing in the data can be used: {row_stats}.")
    if row_stats.dropped and numbers is None:
        log.warning("Some rows are left out: %s.", row_stats)
    return rows
