"""Opening a model by its name: a run's checkpoint, a model folder, a hub id, or a run of mlx-pretrain."""

import contextlib
import glob
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from homespun.compat.legacy_runs import LegacyRun
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError, did_you_mean
from homespun.loading.model_folder import (
    has_chat_template,
    has_weight_files,
    open_weights,
    read_description,
    stored_names,
)
from homespun.loading.pretrained import Pretrained
from homespun.loading.shared_models import CODE_FOLDER, LEGACY_TOKENIZER, SharedModel, find_received
from homespun.loading.stored_quantization import quantization_of, quantized_modules
from homespun.loading.stored_tensors import StoredTensors
from homespun.loading.towers import with_tower
from homespun.model.attention_code import trust
from homespun.model.config import LIBRARY, read_model_config
from homespun.model.hf_info import CAUSAL_LM, CODE, TOWER, HfConfig
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig
from homespun.model.spec import ModelSpec
from homespun.runs.checkpoints import WEIGHTS, Checkpoint
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import RunManifest
from homespun.runs.state import TrainState
from homespun.settings.presets import PRESETS
from homespun.storage import hub
from homespun.storage.leases import Lease
from homespun.storage.safetensors_io import TensorFiles
from homespun.storage.shared_files import received_folder, require_portable

log = logging.getLogger(__name__)

# A published model may claim a context of 100,000 tokens or more, which would not fit in memory as a default.
MAX_DEFAULT_SEQ_LEN = 2048


def open_model(name: str | Path, checkpoint: str | int = "last", trusted: bool = False) -> Pretrained:
    """With `trusted`, code that comes with the model may run, and its attention code stays trusted on this machine."""
    model = _open_by_name(name, checkpoint, trusted)
    pattern = model.model_spec.config.pattern
    if trusted and pattern and pattern.code:
        trust(pattern.code)
    return model


def open_base(manifest: RunManifest, trusted: bool = False, folder: RunFolder | None = None) -> Pretrained:
    """The model that a fine-tuning run began from, as it was then. `folder` is the run's, which may hold a copy."""
    assert manifest.base
    name = manifest.base["name"]
    version = manifest.base["version"]
    copy = folder.base_copy() if folder else None
    # A Windows path also reads POSIX ones, so this holds for an absolute path from either system.
    is_path = bool(PureWindowsPath(name).root)
    try:
        if received := find_received(manifest.base):
            model = open_received(received, trusted)
        elif copy:
            model = replace(_open_run(copy, version, trusted, quiet=True), name=name)
        elif is_path and version:
            model = _open_base_run(Path(find_moved(name)), version, manifest.base["key"], trusted)
        elif is_path:
            model = _open_by_name(find_moved(name), "last", trusted)
        else:
            model = _open_folder(name, version, trusted)
        if model.key != manifest.base["key"]:
            raise InputError("its weights have changed.")
    except InputError as error:
        raise InputError(f"This run was fine-tuned from {name}, and needs that model as it was: {error}") from None
    return as_configured(model, manifest.config, trusted)


def as_configured(model: Pretrained, config: HfConfig, trusted: bool) -> Pretrained:
    """The model with its tower, or as a library computes it, if `config` says so."""
    if config.get(TOWER):
        return with_tower(model)
    return _left_to_library(model, config, trusted) if config.get(LIBRARY) else model


def open_received(shared: SharedModel, trusted: bool) -> Pretrained:
    """A model that came from another machine, under the name that it has there."""
    folder = shared.find() or received_folder(shared.files)
    if shared.layout == "folder":
        model = _open_folder(str(folder), None, trusted)
    elif shared.layout == "run":
        model = _open_received_run(RunFolder(folder), shared, trusted)
    elif (folder / LEGACY_TOKENIZER).is_file():
        model = _open_legacy_run(LegacyRun(folder), "last")
    else:
        raise InputError(f"{shared.name} came without its tokenizer.")
    return replace(model, name=shared.name, version=shared.version, chat=shared.chat)


def _open_received_run(folder: RunFolder, shared: SharedModel, trusted: bool) -> Pretrained:
    manifest = folder.manifest()
    require_portable(manifest.tokenizer_files)  # they are opened by these names
    if CODE in manifest.config:
        manifest = replace(manifest, config=manifest.config | {CODE: str(folder.path.resolve() / CODE_FOLDER)})
    if manifest.lora and not (shared.origin and shared.origin.as_base == manifest.base):
        raise InputError(f"{shared.name} came without the model that its adapters belong on.")

    def open_origin() -> Pretrained:
        if shared.origin is None:  # a full fine-tune needs none to train, but an export looks for it
            return open_base(manifest, trusted)
        return as_configured(open_received(shared.origin, trusted), manifest.config, trusted)

    return _open_run(folder, str(shared.version), trusted, quiet=True, manifest=manifest, open_origin=open_origin)


def library_keys_in(config: HfConfig) -> HfConfig:
    """What a model's config must add, for a library to compute it as it did for the run that has this config."""
    return {key: True for key in (LIBRARY, CAUSAL_LM) if config.get(key)}


def _left_to_library(model: Pretrained, config: HfConfig, trusted: bool) -> Pretrained:
    """A published model as a library computes it, even if Homespun's decoder could. A run stays as it is."""
    is_as_needed = model.model_spec.config.library and CAUSAL_LM not in config
    if is_as_needed or RunFolder.find(model.path):
        return model
    if not model.has_local_weights:
        return _open_folder(model.name, model.version, trusted, library_keys_in(config))
    # By its folder, since it may have come from another machine.
    reopened = _open_folder(str(model.path), None, trusted, library_keys_in(config))
    return replace(reopened, name=model.name, version=model.version)


def _open_base_run(path: Path, step: str, key: str, trusted: bool) -> Pretrained:
    """For a run without a copy of its base. If that base was overwritten since, it is now `<name>.old-N`."""
    for moved in sorted(path.parent.glob(f"{glob.escape(path.name)}.old-*")):
        with contextlib.suppress(InputError):
            model = _open_run(RunFolder(moved), step, trusted, quiet=True)
            if model.key == key:
                return replace(model, name=str(path))
    return _open_run(RunFolder.named(path), step, trusted, quiet=True)


def require_trust(folder: RunFolder, manifest: RunManifest, trusted: bool) -> None:
    if CODE in manifest.config and not trusted:
        raise InputError(
            f"{folder.path} needs the code in {manifest.config[CODE]}. To run that, pass --trust-remote-code."
        )


def read_model_spec(manifest: RunManifest) -> ModelSpec:
    return ModelSpec(
        config=read_model_config(manifest.config),
        lora=LoraConfig.from_json(manifest.lora) if manifest.lora else None,
        quantized={module: QuantConfig.from_json(stored) for module, stored in manifest.quantized.items()},
        train_tower=manifest.settings.get("train_vision", False),
    )


def pick_checkpoint(folder: RunFolder, which: str) -> Checkpoint:
    """`which` is `last`, `best` or a step. Its weights are verified, and a live run will not prune it."""
    all_checkpoints = Lease(folder.checkpoints.folder)
    try:
        return _find_checkpoint(folder, which).leased()
    finally:
        all_checkpoints.release()


def _find_checkpoint(folder: RunFolder, which: str) -> Checkpoint:
    paths = folder.checkpoints.paths()
    if not paths:
        raise InputError(f"{folder.path} has no checkpoint yet.")
    checkpoint = None
    if which == "last":
        checkpoint = folder.checkpoints.last(WEIGHTS)
    elif which == "best":
        checkpoint = folder.checkpoints.best()
    elif which.isdecimal() and int(which) in paths:
        checkpoint = Checkpoint.open(paths[int(which)])
    if checkpoint is None:
        raise InputError(f"{folder.path} has no checkpoint {which!r}. It has steps {sorted(paths)}.")
    if which != "last":  # `last` has verified it already, in order to skip damaged ones
        checkpoint.verify(WEIGHTS)
    return checkpoint


def _open_by_name(name: str | Path, checkpoint: str | int, trusted: bool) -> Pretrained:
    run_folder = RunFolder.find(name)
    if run_folder:
        return _open_run(run_folder, str(checkpoint), trusted)
    legacy_run = LegacyRun.find(name)
    if legacy_run:
        return _open_legacy_run(legacy_run, str(checkpoint))
    if not Path(name).expanduser().is_dir() and not hub.is_hub_id(str(name)):
        if str(name).lower() in PRESETS:
            raise InputError(
                f"{name} is a preset, which has no weights until it is trained. "
                "Name a run from `homespun list`, a model folder or a hub id."
            )
        suggestion = did_you_mean(str(name), [*PRESETS, *RunFolder.names()])
        raise InputError(f"There is no run, folder, preset or hub id {str(name)!r}.{suggestion}")
    if checkpoint != "last":
        raise InputError(f"{name} is a model, not a run, so it has no checkpoint {checkpoint}.")
    return _open_folder(str(name), None, trusted)


def find_moved(old_path: str) -> str:
    """In a project that has moved, a model or a file is under the current folder, at some tail of its old path."""
    if Path(old_path).exists():
        return old_path
    parts = PureWindowsPath(old_path).parts
    for start in range(1, len(parts)):
        candidate = Path(*parts[start:]).absolute()
        if candidate.exists():
            return str(candidate)
    return old_path


def _open_folder(name: str, revision: str | None, trusted: bool, added_keys: HfConfig | None = None) -> Pretrained:
    """For a hub id or a local folder."""
    folder, config = read_description(name, revision, trusted)
    config |= added_keys or {}
    if hub.is_hub_id(name):
        revision = folder.name  # the hub's cache names each snapshot after its commit
    else:
        name = str(folder.resolve())
        revision = None
    model_config = read_model_config(config, name)
    quantized = quantized_modules(config, model_config, stored_names(folder), name) if quantization_of(config) else {}
    model_spec = ModelSpec(config=model_config, quantized=quantized)

    def read_weights() -> StoredTensors:
        if revision and not has_weight_files(folder):
            log.info("Downloading the weights of %s", name)
            hub.fetch(name, hub.WEIGHT_FILES, "config.json", revision)
        return open_weights(folder, model_spec, config)

    return Pretrained(
        name=name,
        version=revision,
        path=folder,
        config=config,
        model_spec=model_spec,
        seq_len=min(model_config.context, MAX_DEFAULT_SEQ_LEN),
        read_weights=read_weights,
        read_tokenizer=partial(Tokenizer.open, folder),
        weights_exist=partial(has_weight_files, folder),
        chat=has_chat_template(folder),
    )


def _open_run(
    folder: RunFolder,
    which: str,
    trusted: bool,
    quiet: bool = False,
    manifest: RunManifest | None = None,
    open_origin: Callable[[], Pretrained] | None = None,
) -> Pretrained:
    """The last two replace the folder's own manifest, and the search for the base that it names."""
    manifest = manifest or folder.manifest()
    open_origin = open_origin or partial(open_base, manifest, trusted, folder)
    require_trust(folder, manifest, trusted)
    checkpoint = pick_checkpoint(folder, which)
    if not quiet:
        label = f"{which} checkpoint" if which in ("last", "best") else "checkpoint"
        log.info("Using the %s of %s, step %d", label, folder.path, checkpoint.state.step)
    model_spec = read_model_spec(manifest)
    path = folder.path.resolve()
    return Pretrained(
        name=str(path),
        version=str(checkpoint.state.step),
        path=path,
        config=manifest.config,
        model_spec=model_spec,
        seq_len=manifest.settings["seq_len"],
        read_weights=partial(checkpoint.tensors, WEIGHTS),
        read_tokenizer=folder.tokenizer,
        base=open_origin() if model_spec.lora else None,
        open_origin=open_origin if manifest.base else None,
        chat=answers_messages(folder),
        offload_limit=_offload_limit(checkpoint.state),
    )


def _offload_limit(state: TrainState) -> int:
    if not (state.placement and state.execution and state.execution.get("offload")):
        return 0
    return state.placement.get("memory_limit") or 0


def answers_messages(folder: RunFolder) -> bool:
    """A chat model that was fine-tuned on plain text is still a chat model."""
    manifest = folder.manifest()
    if manifest.chat or not manifest.base:
        return manifest.chat
    base_run = folder.base_copy()
    return answers_messages(base_run) if base_run else has_chat_template(folder.path / "tokenizer")


def _open_legacy_run(run: LegacyRun, which: str) -> Pretrained:
    config = run.config()
    path = run.checkpoint(which).resolve()
    model_spec = ModelSpec(read_model_config(config))
    weights = TensorFiles([path])
    if any(".self_attn.attn." in name for name in weights):
        raise InputError(f"{path} is of the fork's own architecture, which is not a Llama.")
    weights.require({name: spec.dims for name, spec in model_spec.tensors.items()}, path)
    return Pretrained(
        name=str(path),
        version=None,
        path=run.path.resolve(),
        config=config,
        model_spec=model_spec,
        seq_len=model_spec.config.context,
        read_weights=lambda: weights,
        read_tokenizer=lambda: run.tokenizer,
    )
