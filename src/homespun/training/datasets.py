"""A job's training and validation sets. A continued run keeps its ancestors' split, and their place in the data."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from homespun.data.dataset import Dataset, DatasetOptions, Span, require_rows, split_off_validation
from homespun.data.readers.files import content_key, find_files, require_unchanged
from homespun.data.readers.hub import is_remote
from homespun.data.readers.rows import ReadOptions
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.loading.sources import find_moved
from homespun.loading.vocabulary import require_data_embedded
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import Lineage
from homespun.training.inputs import DataFiles, data_digests, find_data_files
from homespun.training.parent import Parent
from homespun.training.resolve import JobSpec

log = logging.getLogger(__name__)

# With the files' content, these decide which examples there are, which are held out, and in what order they come.
ORDER_SETTINGS = (
    "mix",
    "max_rows",
    "val_tokens",
    "skip_bad_rows",
    "columns",
    "parse_special_tokens",
    "train_on",
    "seq_len",
    "seed",
)


class Datasets(NamedTuple):
    train: Dataset
    val: Dataset
    holds_out: bool  # False if validation scores the training data


class _Ancestor(NamedTuple):
    folder: RunFolder
    moved_to: list[str] | None  # the entries of the new data that hold all of its own, if any do
    shares_files: bool


def open_data(spec: JobSpec, files: list[Path], tokenizer: Tokenizer) -> Dataset:
    options = DatasetOptions(
        seq_len=spec.config.seq_len,
        read_options=ReadOptions.of(spec.config),
        train_on=spec.config.train_on,
        stop_ids={tokenizer.eos_id, *spec.learned_stop_ids},
        prefix=spec.model_spec.prefix,
        image_grid=spec.model_spec.config.image_grid,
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
    run = Parent(str(folder.path), folder, folder.manifest())
    config = run.config.replace(data=moved_to) if moved_to else run.config
    spec = JobSpec(config, config, run.data_kind, None, None, run.manifest.split_version, parent=run)
    files = find_data_files(spec, run.manifest.contents)
    for key, digest in data_digests(spec, files).items():
        if digest != run.manifest.contents.get(key):
            raise InputError(f"The content of {', '.join(getattr(config, key))} has changed since the run read it.")
    return load_datasets(spec, files, folder.tokenizer(), run.manifest.parent)


def new_lineage(spec: JobSpec, files: DataFiles, tokenizer: Tokenizer) -> Lineage:
    """Where a continued run begins. It is stored, so that a resume needs neither the ancestors nor their files."""
    parent = spec.parent
    assert parent
    state, earlier = parent.checkpoint.state, parent.manifest.parent
    if not state.finished:
        log.info(f"{parent.name} has not finished. It is left as it is, and its own command would resume it.")
    steps = state.step + (earlier.steps if earlier else 0)
    lineage = Lineage(
        name=parent.name,
        step=state.step,
        steps=steps,
        updates=state.updates + (earlier.updates if earlier else 0),
        seed=earlier.seed if earlier else parent.config.seed,
        drawn=[*(earlier.drawn if earlier else []), (state.step, parent.config.batch_size)],
        held_out=earlier.held_out if earlier else [],
    )
    if _has_same_order(spec, files):
        return lineage
    # Under the parent's seed, data that has hardly changed would come in the order in which it came before.
    return replace(lineage, seed=spec.config.seed + steps, drawn=[], held_out=_held_out_spans(spec, files, tokenizer))


def _has_same_order(spec: JobSpec, files: DataFiles) -> bool:
    assert spec.parent
    parent = spec.parent
    digests = data_digests(spec, files)
    if digests["data"] != parent.manifest.contents["data"]:
        if not spec.settings.data and not spec.settings.hub_tokens:
            raise InputError(
                f"The content of {', '.join(spec.config.data) or 'the demo text'} has changed since {parent.name} "
                "trained on it, so its place there is lost. To train on the data as it is now, name it in --data."
            )
        return False
    changed = [key for key in ORDER_SETTINGS if getattr(spec.config, key) != getattr(parent.config, key)]
    changed += [key for key, digest in digests.items() if digest != parent.manifest.contents.get(key)]
    if changed:
        log.info(f"With another {changed[0]}, the parent's place in the data does not apply. It is shuffled anew.")
    return not changed


def _held_out_spans(spec: JobSpec, files: DataFiles, tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """What an ancestor held out stays held out, and more is taken only from what none of them trained on.

    It is empty if they have nothing in common with this data, which is then split like any other.
    """
    data = open_data(spec, files.train, tokenizer)
    ancestors = []
    remembered = []  # what was held out by ancestors whose files have changed or are gone
    for folder, moved_to, shares_files in _related_ancestors(spec, files):
        try:
            ancestors.append(stored_datasets(folder, moved_to))
        except InputError as error:
            manifest = folder.manifest()
            found = data.locate_digests(manifest.held_out_digests)
            remembered += found
            if shares_files and not found:
                log.warning(
                    f"{error} So it is not known what {manifest.settings['name']} held out and what it trained on, "
                    "and validation may look better than it is. Keep new data in a file of its own."
                )

    unseen = data
    for ancestor in ancestors:
        unseen = unseen.without(data.locate(ancestor.train))
    new = unseen.without(remembered)
    for ancestor in ancestors:
        new = new.without(data.locate(ancestor.val))
    if new.tokens == data.tokens:
        return []

    held_out = list(unseen.without(new.spans).spans)
    if held_out and len(data.without(held_out)) == 0:
        raise InputError(
            "All of this data was held out by the run to continue, so there is nothing to train on. "
            "To train on it anyway, name that run in --model."
        )
    if held_out:
        log.info("What the earlier runs held out of this data is not trained on.")
    # Beside rows that are only remembered, there is no telling the new ones from those that were trained on.
    if not files.val and not remembered and len(new) > 0 and new.can_spare_validation():
        kept, _ = split_off_validation(new, None, tokenizer, spec.config.val_tokens, spec.split_version)
        held_out += new.without(kept.spans).spans
    if not held_out and not files.val:
        log.warning("The earlier runs trained on nearly all of this data, so validation may look better than it is.")
    return sorted((span.start, span.length) for span in held_out)


def _related_ancestors(spec: JobSpec, files: DataFiles) -> Iterator[_Ancestor]:
    """Those that may share examples with this data."""
    assert spec.parent
    entries_by_digest = {
        content_key(paths): [entry] for entry, paths in zip(spec.config.data, files.by_entry, strict=False)
    }
    entries_by_digest[data_digests(spec, files)["data"]] = spec.config.data
    for folder in [spec.parent.folder, *spec.parent.folder.ancestors()]:
        manifest = folder.manifest()
        entries = [*manifest.settings["data"], *manifest.settings["val_data"]]
        moved_to = entries_by_digest.get(manifest.contents["data"])
        shares_files = moved_to is not None or any(_is_among(entry, spec, files) for entry in entries)
        # Chats are matched by their tokens, in whatever file. A corpus is not tokenized again on such a chance.
        may_share_chats = manifest.chat and not any(map(is_remote, entries))
        if manifest.chat == spec.data_kind.uses_chat_template and (shares_files or may_share_chats):
            yield _Ancestor(folder, moved_to, shares_files)


def _is_among(entry: str, spec: JobSpec, files: DataFiles) -> bool:
    """Whether a file of an ancestor's is in this data, by its path or by its content."""
    if is_remote(entry):
        return entry in spec.config.data
    try:
        theirs = find_files([find_moved(entry)])
    except InputError:
        return False
    if {path.resolve() for path in theirs} & {path.resolve() for path in files.train}:
        return True
    return bool({content_key([path]) for path in theirs} & {content_key([path]) for path in files.train})
