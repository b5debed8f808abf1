"""The runs and the models that a server offers. A request's name is only ever looked up here, and never opened."""

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from homespun.errors import InputError, did_you_mean
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import answers_messages, open_model
from homespun.model.families import OPTIONAL_TOWERS, VISION_FAMILIES
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.status import UNREADABLE, folders_in
from homespun.serving.refusals import UnknownModel
from homespun.storage import hub

MAX_REMEMBERED_RUNS = 4096


@dataclass(frozen=True)
class ListedModel:
    name: str
    base: str | None  # the name here of the model that it was fine-tuned from
    chat: bool  # whether it was trained to answer messages
    reads_images: bool
    created: float  # in Unix time
    run: RunFolder | None = None  # the run itself, or for a base, the first run that was fine-tuned from it
    is_base: bool = False  # whether it is listed as the base of `run`
    published: Pretrained | None = field(default=None, repr=False)  # a model folder or hub model that was named


class _Origin(NamedTuple):
    """A manifest's `base`."""

    name: str
    version: str
    key: str


class Catalog:
    """The runs under runs/, or else those in `names`, which may also be folders elsewhere, model folders and hub ids.

    Each call looks at the disk afresh. None loads a weight or uses the network, and any thread may make them.
    """

    def __init__(self, names: Sequence[str | Path] = (), trusted: bool = False) -> None:
        self.named: list[str] = []  # what each of `names` is called here
        self._parent = RUNS.absolute()  # a notebook may change its folder later
        self._named_runs: dict[str, RunFolder] = {}
        self._named_models: dict[str, ListedModel] = {}
        self._named_keys: dict[str, str] = {}  # the names of those models, by the key of their weights
        for name in names:
            self._add(name, trusted)

    def runs(self) -> dict[str, RunFolder]:
        """By name. Some may be damaged, or of a newer format."""
        folders = self._named_runs
        if not self.named:
            folders = {folder.path.name: folder for folder in folders_in(self._parent)}
        return {name: folder for name, folder in folders.items() if _exists(folder)}

    def models(self) -> dict[str, ListedModel]:
        """By name: the runs that have a checkpoint, the models that were named, and the bases of all the runs."""
        runs = self.runs()
        described = []
        for name, folder in runs.items():
            with contextlib.suppress(*UNREADABLE):
                stat = (folder.path / "run.json").stat()
                described.append(_describe_run(name, folder.path, (stat.st_ino, stat.st_mtime_ns, stat.st_size)))

        models = dict(self._named_models)
        base_names = dict(self._named_keys)
        # The oldest run goes first, so that a new one never changes what a name stands for.
        for model, origin in sorted(described, key=lambda pair: (pair[0].created, pair[0].name)):
            assert model.run
            if origin and origin.key not in base_names:
                base_name = base_names[origin.key] = _base_name(origin, taken={*runs, *models})
                models[base_name] = replace(model, name=base_name, is_base=True)
            if model.run.checkpoints.paths():
                models[model.name] = replace(model, base=base_names[origin.key] if origin else None)
        return models

    def model(self, name: str) -> ListedModel:
        models = self.models()
        if name in models:
            return models[name]
        if name in self.runs():
            raise UnknownModel(f"The run {name!r} has no checkpoint yet, or cannot be read. See `homespun list`.")
        raise UnknownModel(f"This server has no model {name[:200]!r}.{did_you_mean(name[:200], models)}")

    def _add(self, given: str | Path, trusted: bool) -> None:
        folder = RunFolder.find(given)
        is_hub_id = folder is None and hub.is_hub_id(str(given))
        path = Path(os.path.abspath(folder.path if folder else Path(given).expanduser()))
        name = str(given) if is_hub_id else path.name
        if name in self.named:
            raise InputError(f"Two of the models to serve are called {name}. Leave one out, or rename its folder.")
        self.named.append(name)
        if folder:
            self._named_runs[name] = RunFolder(path)
            return
        # This fetches a hub model's config, but not its weights.
        model = open_model(path if path.exists() else given, trusted=trusted)
        self._named_models[name] = ListedModel(
            name=name,
            base=None,
            chat=model.chat,
            reads_images=_reads_images(model.config),
            created=model.path.stat().st_mtime,
            published=model,
        )
        self._named_keys[model.key] = name


def _exists(folder: RunFolder) -> bool:
    try:
        return folder.exists()
    except OSError:  # it is another user's
        return False


@lru_cache(MAX_REMEMBERED_RUNS)
def _describe_run(name: str, path: Path, manifest_state: object) -> tuple[ListedModel, _Origin | None]:
    """Every request lists the models, so a manifest is read again only if `manifest_state` has changed."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    created = (path / "tokenizer").stat().st_mtime  # unlike run.json, it is never written again
    model = ListedModel(name, None, answers_messages(folder), _reads_images(manifest.config), created, folder)
    base = manifest.base
    return model, _Origin(str(base["name"]), str(base["version"] or ""), str(base["key"])) if base else None


def _reads_images(config: dict[str, Any]) -> bool:
    return config.get("model_type") in (*VISION_FAMILIES, *OPTIONAL_TOWERS) and bool(config.get("vision_config"))


def _base_name(origin: _Origin, taken: Collection[str]) -> str:
    """A hub id, a model folder's own name, or a run's with its step. Other weights of that name get a suffix."""
    path = PureWindowsPath(origin.name)  # this also reads POSIX paths
    name = path.name if path.root else origin.name
    if path.root and origin.version:
        name += f"@{origin.version}"
    return f"{name}@{origin.key[:8]}" if name in taken else name
