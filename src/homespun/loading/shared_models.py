"""A model as another machine described it, and finding one that was received.

A joiner's run names its base as the first machine did, by a path that means nothing here. So the cache has a note for
each received model, under its name, version and key.
"""

import contextlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from homespun.loading.model_folder import has_weight_files
from homespun.storage import hub
from homespun.storage.cache import entry_path, explain_full_cache
from homespun.storage.cache_use import use
from homespun.storage.files import write_text
from homespun.storage.shared_files import SharedFiles

RECEIVED_MODELS = "received-models"  # the kind of cache entry
NOTE = "model.json"
CODE_FOLDER = "code"  # among a run's files: the folder whose Python files define its model
LEGACY_TOKENIZER = "tokenizer/tokenizer.json"  # among the files of a run of mlx-pretrain

Layout = Literal["folder", "run", "legacy run"]
Printable = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]+$", max_length=4096)]  # it is shown in a terminal


class SharedModel(BaseModel):
    name: Printable  # this and the next three are as in `Pretrained`
    version: str | None = Field(pattern=r"^[\w.-]{1,64}$")
    key: str
    chat: bool
    layout: Layout
    files: SharedFiles
    switches: list[str]  # which of TOWER, LIBRARY and CAUSAL_LM are set in its config
    own_code: list[Printable]  # the Python that it runs, as the user is told of it
    origin: "SharedModel | None"  # the model that a run was fine-tuned from, if the run needs tensors of it

    @property
    def lineage(self) -> list["SharedModel"]:
        return [self, *self.origin.lineage] if self.origin else [self]

    @property
    def code(self) -> list[str]:
        """All the Python that opening it would run."""
        return [name for model in self.lineage for name in model.own_code]

    def find(self) -> Path | None:
        """Its folder on this machine. If a hub model's files were received, the hub's would not do."""
        return self.files.find() or self.hub_snapshot()

    def hub_snapshot(self) -> Path | None:
        """Its folder in the hub's cache, if that has the weights."""
        folder = hub.cached_snapshot(self.name, self.version) if self.version and self.layout == "folder" else None
        return folder if folder and has_weight_files(folder) else None

    @property
    def as_base(self) -> dict[str, Any]:
        """How the manifest of a run that is fine-tuned from it names it."""
        return {"name": self.name, "version": self.version, "key": self.key}

    def remember(self) -> None:
        entry = use(note_entry(self.as_base))
        with explain_full_cache():
            entry.mkdir(parents=True, exist_ok=True)
            write_text(entry / NOTE, self.model_dump_json())


def note_entry(base: dict[str, Any]) -> Path:
    """`base` is as a manifest has it."""
    return entry_path(RECEIVED_MODELS, [base["name"], base["version"], base["key"]])


def find_received(base: dict[str, Any]) -> SharedModel | None:
    """The model that a run names as its `base`, if that came from another machine and is all still here."""
    shared = read_note(base)
    # Nothing but the other machine's word ties its files to a hub revision. So they never replace the hub's own.
    if shared is None or shared.hub_snapshot() or not all(model.find() for model in shared.lineage):
        return None
    use(note_entry(base))
    return shared


def read_note(base: dict[str, Any]) -> SharedModel | None:
    with contextlib.suppress(OSError, ValueError):
        return SharedModel.model_validate_json((note_entry(base) / NOTE).read_bytes())
    return None
