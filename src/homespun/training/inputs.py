"""The files that a job reads, and the digests by which a resume or another machine can tell that they are the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from homespun.data.demo import demo_corpus
from homespun.data.image_tokens import image_files
from homespun.data.readers.files import (
    FileVersions,
    content_key,
    file_versions,
    is_file_name,
    list_folder,
    newly_found_files,
)
from homespun.data.readers.hub import files_by_entry, is_remote
from homespun.data.readers.rows import ReadOptions
from homespun.data.selection import Selection, require_files, select_files
from homespun.data.selection_report import report_files
from homespun.loading.adapters import Adapter
from homespun.rewards.entries import entries_digest
from homespun.storage.files import fingerprint
from homespun.training.resolve import JobSpec, split_folder


@dataclass(frozen=True)
class DataFiles:
    by_entry: list[list[Path]]  # the training files, for each entry of the `data` setting
    val: list[Path]
    versions: FileVersions  # of all the files, as they were when they were found
    mix_by_source: bool  # see `Dataset.with_mix`

    @property
    def train(self) -> list[Path]:
        return [path for files in self.by_entry for path in files]


def find_data_files(spec: JobSpec, stored_digests: Mapping[str, str] | None = None) -> DataFiles:
    """Hub datasets are fetched here. With a run's `stored_digests`, they stay at the run's own revision."""
    config = spec.config
    parent = spec.parent
    if not stored_digests and parent and (config.data, config.mix) == (parent.config.data, parent.config.mix):
        stored_digests = parent.manifest.contents
    stored = stored_digests or {}
    by_entry = _find(spec, "data", config.hub_tokens_needed(), stored.get("data")) or [[demo_corpus()]]
    val = [path for files in _find(spec, "val_data", config.val_tokens, stored.get("val_data")) for path in files]
    return DataFiles(
        by_entry=by_entry,
        val=val,
        versions=file_versions([path for files in (*by_entry, val) for path in files]),
        mix_by_source=not stored or "mix" in stored,
    )


def _find(spec: JobSpec, setting: str, hub_tokens: int | None, stored_digest: str | None) -> list[list[Path]]:
    """The files for each entry of `setting`. What became of a folder's files is said, unless the run has said it."""
    entries = getattr(spec.config, setting)
    current = select_files(
        entries, setting, spec.data_kind, ReadOptions.of(spec.config), for_training=setting == "data"
    )
    selections = [current, _first_release_selection(entries)] if stored_digest else [current]

    def stored_selection(files: list[Path]) -> Selection | None:
        for selection in selections:
            if stored_digest and _data_digest(spec, selection.keep(files)) == stored_digest:
                return selection
        return None

    def digest_of(files: list[Path]) -> str:
        return _data_digest(spec, (stored_selection(files) or current).keep(files))

    by_entry = files_by_entry(entries, setting, hub_tokens, stored_digest, digest_of)
    selection = stored_selection([path for files in by_entry for path in files])
    if selection is None:
        selection = current
        require_files(entries, setting, current)
        unused_splits = _unused_splits(spec) if setting == "data" else {}
        report_files(setting, current.used, current.left_out | unused_splits)
    elif selection is not current:
        report_files(
            setting, [], {path: selection.left_out[path] for path in current.used if path in selection.left_out}
        )
    return [selection.keep(files) for files in by_entry]


def _first_release_selection(entries: Sequence[str]) -> Selection:
    """A run goes on with the files that it began with, although more kinds of file are read now."""
    folders = [entry for entry in entries if not is_remote(entry) and not is_file_name(entry)]
    reason = "the run began without it. To use it, start again with --overwrite or another --name."
    return Selection(
        used=[], left_out={path: reason for folder in folders for path in sorted(newly_found_files(folder))}
    )


def _unused_splits(spec: JobSpec) -> dict[Path, str]:
    """The rest of a folder of which only train.jsonl is trained on."""
    if not split_folder(spec.settings.data):
        return {}
    train = Path(spec.config.data[0])
    listing = list_folder(str(train.parent))
    used = {train, *map(Path, spec.config.val_data)}
    reason = "in a folder of splits, only train.jsonl is trained on. To train on more, name each file in --data."
    return {path: reason for path in listing.files if path not in used} | listing.left_out


def input_digests(spec: JobSpec, files: DataFiles) -> dict[str, str]:
    """A digest of each input, by the setting that names it. They are stored in run.json, so they must never change."""
    config = spec.config
    digests = {}
    if spec.architecture:
        digests["model"] = fingerprint(spec.architecture.hf_config)
    digests |= data_digests(spec, files)
    if config.reward:
        digests["reward"] = entries_digest(config.reward)
    if spec.teacher:
        digests["teacher"] = spec.teacher.key
    if spec.parent:  # its folder holds all that came of the other inputs, so they may be gone
        return digests | {"continue_from": spec.parent.key}
    digests["tokenizer"] = spec.named_tokenizer.key if spec.named_tokenizer else ""
    if config.chat_template and config.chat_template != "plain":
        digests["chat_template"] = content_key([Path(config.chat_template)])
    else:
        digests["chat_template"] = fingerprint(config.chat_template)
    if config.attention_code:
        digests["attention_code"] = content_key([Path(config.attention_code)])
    if config.adapter and spec.base:
        digests["adapter"] = content_key([Adapter.open(config.adapter, spec.base.model_spec).path])
    return digests


def data_digests(spec: JobSpec, files: DataFiles) -> dict[str, str]:
    digests = {"data": _data_digest(spec, files.train), "val_data": _data_digest(spec, files.val)}
    if len(spec.config.mix) > 1 and files.mix_by_source:  # a run without this entry mixes as the first release did
        digests["mix"] = fingerprint(spec.config.mix)
    return digests


def _data_digest(spec: JobSpec, files: list[Path]) -> str:
    trained = spec.base or spec.parent
    if trained and trained.model_spec.config.tower:
        # Images count by their sizes, because reading them all would take too long.
        images = image_files(files, ReadOptions.of(spec.config))
        sizes = [path.stat().st_size if path.is_file() else False for path in images]
        if sizes:
            return fingerprint(content_key(files), sizes)
    return content_key(files)
