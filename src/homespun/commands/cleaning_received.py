"""What a run that this machine joined needs of the cache even when it has finished, since it cannot be made again."""

import contextlib
from pathlib import Path

from homespun.loading.shared_models import note_entry, read_note
from homespun.model.hf_info import CODE
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import RunManifest
from homespun.runs.status import UNREADABLE
from homespun.storage.cache import entry_path
from homespun.storage.files import cache_folder
from homespun.storage.shared_files import RECEIVED


def received_entries(folder: RunFolder) -> list[Path]:
    """Those of the run itself, and of the runs that it was fine-tuned from."""
    entries = []
    with contextlib.suppress(*UNREADABLE):
        manifest = folder.manifest()
        entries += _entries_of_base(manifest)
        entries += _entries_of_code(manifest)
    base_copy = folder.base_copy()
    return entries + (received_entries(base_copy) if base_copy else [])


def _entries_of_base(manifest: RunManifest) -> list[Path]:
    shared = read_note(manifest.base) if manifest.base else None
    lineage = shared.lineage if shared else []
    notes = [note_entry(model.as_base) for model in lineage]
    return notes + [entry_path(RECEIVED, model.files.digest) for model in lineage]


def _entries_of_code(manifest: RunManifest) -> list[Path]:
    """The run names its model's Python files and its rewards by their paths in the cache."""
    received = cache_folder() / RECEIVED
    paths = [Path(name) for name in (manifest.config.get(CODE), *manifest.settings.get("reward", ())) if name]
    return [received / folder.name for path in paths for folder in path.parents if folder.parent == received.resolve()]
