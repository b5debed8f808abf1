"""The run that `continue_from` names, and the settings that a new run takes over from it."""

import contextlib
import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from glob import glob
from pathlib import Path
from typing import Any

from homespun.data.kinds import DataKind, kind_named
from homespun.data.readers.hub import ALL_TOKENS, PEEK_TOKENS, is_remote
from homespun.data.readers.rows import ReadOptions
from homespun.data.selection import choose_kind
from homespun.data.stored_rows import identity
from homespun.errors import InputError
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import find_moved, open_base, read_model_spec, require_trust
from homespun.model.spec import ModelSpec
from homespun.runs.checkpoints import FILES, PARENT, Checkpoint
from homespun.runs.folder import RUNS, RunFolder
from homespun.runs.manifest import RunManifest
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import (
    ARCHITECTURE_SETTINGS,
    LENGTH_SETTINGS,
    PER_COMMAND_SETTINGS,
    PLACEMENT_SETTINGS,
    REPORTING_SETTINGS,
    Settings,
    flag,
)
from homespun.storage.files import fingerprint
from homespun.storage.leases import Lease

# These decide what the parent's tensors, its optimizer state and its tokens mean.
FIXED = (
    "model",
    "from_scratch",
    "init",
    *ARCHITECTURE_SETTINGS,
    "attention_mask",
    "attention_score",
    "attention_code",
    "method",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "lora_layers",
    "adapter",
    "quant_bits",
    "image_max_pixels",
    "train_vision",
    "tokenizer",
    "vocab_size",
    "special_tokens",
    "optimizer",
    "shampoo_block",
    "average",
    "weight_storage",
    "optimizer_bits",
)
# The rest of the parent's settings are its recipe. As at a resume, these come from the command alone.
NOT_INHERITED = (
    "name",
    "continue_from",
    "lr_sweep",
    "start_step",
    *PLACEMENT_SETTINGS,
    *(key for key in REPORTING_SETTINGS if key not in ("eval_every", "save_every", "sample_prompts")),
    *PER_COMMAND_SETTINGS,
)
# These describe the parent's own data, and are left behind with it.
OF_THE_DATA = ("data", "val_data", "columns", "mix", "max_rows", "hub_tokens")

REWARM = 0.05  # the share of a continued run over which the rate rises again


@dataclass(frozen=True)
class Parent:
    name: str  # its absolute path
    folder: RunFolder  # the run itself, until the new run has its own copy
    manifest: RunManifest
    child: RunFolder | None = None  # the new run, if `folder` is its copy

    @classmethod
    def find(cls, settings: Settings) -> "Parent":
        assert settings.continue_from
        folder = RunFolder.find(settings.continue_from)
        if folder is None and (settings.continue_from.count("/") == 1 or Path(settings.continue_from).is_dir()):
            raise InputError(
                f"continue_from needs one of your runs, and there is none at {settings.continue_from}. "
                "To fine-tune a model, name it in --model."
            )
        folder = folder or RunFolder.named(settings.continue_from)
        return cls._open(str(folder.path.resolve()), folder, settings)

    @classmethod
    def kept_by(cls, child: RunFolder, settings: Settings) -> "Parent | None":
        """The child's copy of the run that `continue_from` names, whatever has become of that one."""
        lineage = child.manifest().parent
        if not (lineage and settings.continue_from):
            return None
        named = RunFolder.find(settings.continue_from)
        path = (named.path if named else Path(settings.continue_from).expanduser()).resolve()
        has_moved = named is None or not Path(lineage.name).exists()
        same_name = path.name == lineage.name.replace("\\", "/").rpartition("/")[2]
        if str(path) == lineage.name or (has_moved and same_name):
            return cls._open(lineage.name, RunFolder(child.path / PARENT), settings, child)
        return None

    @classmethod
    def _open(cls, name: str, folder: RunFolder, settings: Settings, child: RunFolder | None = None) -> "Parent":
        manifest = folder.manifest()
        require_trust(folder, manifest, settings.trust_remote_code)
        return cls(name, folder, manifest, child)

    @cached_property
    def config(self) -> RunConfig:
        return _config_of(self.manifest)

    @cached_property
    def model_spec(self) -> ModelSpec:
        return read_model_spec(self.manifest)

    @property
    def data_kind(self) -> DataKind:
        return kind_named(self.manifest.data_kind)

    @property
    def found_kind(self) -> DataKind:
        return kind_named(self.manifest.found_kind)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Its last whole one, which it will not prune even if it is training."""
        all_checkpoints = Lease(self.folder.checkpoints.folder)
        try:
            checkpoint = self.folder.checkpoints.last(*FILES)
            if checkpoint is None:
                raise InputError(f"{self.folder.path} has no checkpoint to continue from.")
            return checkpoint.leased()
        finally:
            all_checkpoints.release()

    @property
    def key(self) -> str:
        """Changes when the tensors to start from do."""
        if self.child:  # once it has checkpoints of its own, it may have let go of this one
            return self.child.manifest().contents["continue_from"]
        return fingerprint(self.checkpoint.checksums)

    def in_child(self, child: RunFolder) -> "Parent":
        """The copy that this child keeps."""
        return Parent(self.name, RunFolder(child.path / PARENT), self.manifest, child)

    def open_base(self, trusted: bool) -> Pretrained | None:
        """The frozen model under its adapters. Any other run's checkpoint holds the whole model."""
        return open_base(self.manifest, trusted, self.child or self.folder) if self.manifest.lora else None

    def base_copy(self) -> RunFolder | None:
        return (self.child or self.folder).base_copy()

    def recipe(self, settings: Settings) -> dict[str, Any]:
        """The values that a run with these settings takes from this one, under those that it gives itself."""
        self._refuse_changes(settings)
        left_out = {*NOT_INHERITED, *(OF_THE_DATA if settings.data else ())}
        if settings.data or settings.given.keys() & LENGTH_SETTINGS:
            left_out.update(LENGTH_SETTINGS)
        values = self.config.model_dump(exclude=left_out)
        if self.config.warmup >= 1:  # a number of steps, chosen for a cold start and another length
            values["warmup"] = REWARM
        if not settings.data:
            values |= self._own_data(settings)
        return values | {key: value for key, value in settings.given.items() if key not in self._fixed}

    def columns_for(self, data: list[str]) -> list[str]:
        """Its own `columns`, if the new data has them."""
        if stored := self._stored("columns"):
            return stored["columns"]
        if self.config.columns:
            with contextlib.suppress(InputError):
                choose_kind(data, ReadOptions.of(self.config), PEEK_TOKENS)
                return self.config.columns
        return []

    def val_data_for(self, data: list[str], columns: list[str], data_kind: DataKind) -> list[str]:
        """Its own `val_data`, if that is still there, is read like the new data, and is no part of it."""
        if stored := self._stored("val_data"):
            return stored["val_data"]
        val_data = self.config.val_data
        is_read_alike = columns == self.config.columns and data_kind is self.data_kind
        is_apart = set(map(identity, val_data)).isdisjoint(map(identity, data))
        return val_data if is_read_alike and is_apart and not _missing(val_data) else []

    def _own_data(self, settings: Settings) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key in ("data", "val_data"):
            values |= self._stored(key) or {key: getattr(self.config, key)}
            if key not in settings.given and (missing := _missing(values[key])):
                raise InputError(
                    f"{self.name} read {missing[0]}, which is gone. If it has moved, name it in {flag(key)}."
                )
        if any(map(is_remote, self.config.data)):  # the same part of it, whatever the new length
            values["hub_tokens"] = self.config.hub_tokens_needed() or ALL_TOKENS
        return values

    @property
    def _fixed(self) -> tuple[str, ...]:
        return (*FIXED, "chat_template") if self.manifest.chat else FIXED

    def _stored(self, key: str) -> dict[str, Any]:
        """What the new run took for this setting when it began, if it has begun and the user did not choose it."""
        if not (self.child and self.child.has_trained()):
            return {}
        manifest = self.child.manifest()
        return {} if key in manifest.given else {key: getattr(_config_of(manifest), key)}

    def _refuse_changes(self, settings: Settings) -> None:
        if settings.start_step:
            raise InputError("start_step would have no effect: continue_from knows where its run stopped.")
        changes = []
        for key, value in settings.given.items():
            before = getattr(self.config, key)
            if key in self._fixed and before not in _spellings(value):
                changes.append(f"{key} is {'not set' if before is None else before} there and {value} here")
        if changes:
            name = shlex.quote(settings.continue_from or "")
            raise InputError(
                f"A run that continues {name} takes over its model, tokenizer and optimizer state, but "
                f"{'; '.join(changes)}. Leave that out, or start afresh from its weights with --model {name}."
            )


def continue_command(folder: RunFolder, **settings: Any) -> str:
    """The command that trains this run further."""
    run = folder.path.name if folder.path.resolve().parent == RUNS.resolve() else str(folder.path)
    words = ["homespun", "train", "--continue-from", run]
    for key, value in settings.items():
        values = value if isinstance(value, list) else [f"{value:g}" if isinstance(value, float) else str(value)]
        words += [flag(key), *values]
    return shlex.join(words)


def _config_of(manifest: RunManifest) -> RunConfig:
    """With the data where it is now, if the project has moved."""
    config = RunConfig.model_validate(manifest.settings)
    data, val_data = (
        [entry if is_remote(entry) else find_moved(entry) for entry in entries]
        for entries in (config.data, config.val_data)
    )
    return config.replace(data=data, val_data=val_data)


def _missing(entries: list[str]) -> list[str]:
    return [
        entry for entry in entries if not (is_remote(entry) or os.path.exists(entry) or glob(entry, recursive=True))
    ]


def _spellings(value: Any) -> list[Any]:
    """How a run may have stored this value: a preset in lower case, and a path or a run as an absolute path."""
    if not isinstance(value, str):
        return [value]
    path = Path(value).expanduser()
    return [value, value.lower(), os.path.abspath(path), str(path.resolve()), str((RUNS / value).resolve())]
