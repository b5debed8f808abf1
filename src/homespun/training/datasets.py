"""A job's training and validation sets, and those of a stored run."""

from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from homespun.data.dataset import Dataset, DatasetOptions, Span, require_rows, split_off_validation
from homespun.data.readers.files import require_unchanged
from homespun.data.readers.rows import ReadOptions
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.loading.vocabulary import require_data_embedded
from homespun.runs.datasets import read_datasets
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import Lineage
from homespun.storage.cache_use import use
from homespun.training.inputs import DataFiles, data_digests, find_data_files
from homespun.training.parent import Parent
from homespun.training.resolve import JobSpec


class Datasets(NamedTuple):
    train: Dataset
    val: Dataset
    holds_out: bool  # False if validation scores the training data


def open_data(spec: JobSpec, files: list[Path], tokenizer: Tokenizer) -> Dataset:
    options = DatasetOptions(
        seq_len=spec.config.seq_len,
        read_options=ReadOptions.of(spec.config),
        train_on=spec.config.train_on,
        stop_ids={tokenizer.eos_id, *spec.learned_stop_ids},
        prefix=spec.model_spec.prefix,
        image_grid=spec.model_spec.config.image_grid,
        max_new_tokens=spec.config.max_new_tokens or 0,
    )
    dataset = spec.data_kind.open(files, tokenizer, options)
    if spec.base or spec.parent:
        require_data_embedded(dataset, tokenizer, spec.model_spec.config.vocab_size, "The data")
    return dataset


def load_datasets(spec: JobSpec, files: DataFiles, tokenizer: Tokenizer, lineage: Lineage | None) -> Datasets:
    config = spec.config
    train = open_data(spec, files.train, tokenizer)
    val = open_data(spec, files.val, tokenizer) if files.val else None
    require_unchanged(files.versions)  # the run stores the digests of the files as they were found
    all_tokens = require_rows(train, "data").tokens
    if lineage and lineage.held_out:
        held_out = [Span(*span) for span in lineage.held_out]
        val = train.only(held_out, tokenizer) if val is None else val
        train = train.without(held_out)
    if config.mix:
        file_counts = list(accumulate(len(paths) for paths in files.by_entry))
        train = train.with_mix(file_counts, config.data, config.mix, files.mix_by_source)
    train, val = split_off_validation(train, val, tokenizer, config.val_tokens, spec.split_version)
    for steps, batch_size in lineage.drawn if lineage else ():
        train = train.skip(steps, batch_size)
    return Datasets(train, val, holds_out=bool(files.val) or train.tokens < all_tokens)


def stored_datasets(folder: RunFolder, moved_to: list[str] | None = None) -> Datasets:
    """What a run trained and validated on, from its files, which must be as they were. No model is opened."""
    if not moved_to and (received := _received_datasets(folder)):
        return received
    spec, files = stored_files(folder, moved_to)
    return load_datasets(spec, files, folder.tokenizer(), folder.manifest().parent)


def _received_datasets(folder: RunFolder) -> Datasets | None:
    """A machine that joined the run has its tokens, for as long as the cache keeps them, and not its files."""
    if not (folder.joined.exists() and folder.datasets.exists()):
        return None
    splits = read_datasets(folder)
    if not all(split.is_cached() for split in splits.values()):
        return None
    for split in splits.values():
        use(split.folder.parent)
    return Datasets(splits["train"].open(), splits["validation"].open(), folder.manifest().val_examples != 0)


def stored_files(folder: RunFolder, moved_to: list[str] | None = None) -> tuple[JobSpec, DataFiles]:
    """How a run read its data, and from which files. Raises InputError if they are not as they were."""
    run = Parent(str(folder.path), folder, folder.manifest())
    config = run.config.replace(data=moved_to) if moved_to else run.config
    spec = JobSpec(config, config, run.data_kind, None, None, run.manifest.split_version, parent=run)
    files = find_data_files(spec, run.manifest.contents)
    for key, digest in data_digests(spec, files).items():
        if digest != run.manifest.contents.get(key):
            raise InputError(f"The content of {', '.join(getattr(config, key))} has changed since the run read it.")
    return spec, files
