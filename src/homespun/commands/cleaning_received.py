"""What a run that this machine joined needs of the cache for good: unlike its other entries, it cannot make these."""

import contextlib
from pathlib import Path

from homespun.loading.shared_models import note_entry, read_note
from homespun.model.hf_info import CODE
from homespun.runs.folder import RunFolder
from homespun.runs.status import UNREADABLE
from homespun.storage.cache import entry_path
from homespun.storage.files import cache_folder
from homespun.storage.shared_files import RECEIVED


def received_entries(folder: RunFolder) -> list[Path]:
    """The entries that hold the run's base, the bases of that, and its model's code, if they came from elsewhere."""
    entries = []
    with contextlib.suppress(*UNREADABLE):
        manifest = folder.manifest()
        if manifest.base and (shared := read_note(manifest.base)):
            for model in shared.lineage:
                entries += [note_entry(model.as_base), entry_path(RECEIVED, model.files.digest)]
        received = cache_folder() / RECEIVED
        code_folder = Path(manifest.config.get(CODE, "")).resolve()
        entries += [received / path.name for path in code_folder.parents if path.parent == received.resolve()]
    base_copy = folder.base_copy()
    return entries + (received_entries(base_copy) if base_copy else [])
