"""Opening a model: a run's checkpoint, a model folder or a hub id. Weights are fetched only when asked for."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from homespun import hub
from homespun.data.sources import content_key
from homespun.data.vocabulary import Vocabulary
from homespun.errors import InputError
from homespun.files import fingerprint, read_json
from homespun.model.adapters import Lora
from homespun.model.code import trust
from homespun.model.network import Network
from homespun.model.outlines import CODE
from homespun.model.packing import PARTS, Packing, pack, unpack
from homespun.model.shape import read_shape
from homespun.runs.checkpoints import WEIGHTS, Checkpoint
from homespun.runs.folder import Identity, RunFolder
from homespun.runs.legacy import LegacyRun
from homespun.runs.published import open_weights, packed_modules, read_description, stop_ids, weight_files
from homespun.settings.presets import PRESETS
from homespun.settings.reading import suggestion
from homespun.tensors import Array, TensorFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    name: str  # a hub id or an absolute path
    version: str | None  # a hub revision or a checkpoint's step
    path: Path
    config: dict[str, Any]
    network: Network
    seq_len: int
    read: Callable[[], TensorFiles]  # this model's own tensors
    read_vocabulary: Callable[[], Vocabulary]
    base: "Model | None" = None  # holds the frozen ones, if this is a run that trained adapters
    chat: bool = False  # whether a prompt is a message to answer, or a text to continue

    @cached_property
    def own(self) -> TensorFiles:
        return self.read()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = self.read_vocabulary()
        if vocabulary.size > self.network.shape.vocab_size:
            raise InputError(
                f"{self.name}: its tokenizer has {vocabulary.size} tokens, "
                f"and the model only {self.network.shape.vocab_size}."
            )
        return vocabulary

    @property
    def stops(self) -> set[int]:
        return {self.vocabulary.end, *stop_ids(self.config)}

    @property
    def key(self) -> str:
        """Changes when the weights do."""
        if hub.is_hub_id(self.name):
            return str(self.version)
        return fingerprint(content_key(sorted(set(self.own.homes.values()))), self.base and self.base.key)

    def tensors(self) -> Iterator[tuple[str, Array]]:
        """As they were trained."""
        if self.base:
            yield from self.base.converted(self.network)
        yield from ((name, self.own[name]) for name in self.network.tensors if name in self.own)

    def converted(self, network: Network) -> Iterator[tuple[str, Array]]:
        """This model as the base of `network`: its adapters merged, and each matrix packed as `network` has it."""
        for name in network.plain:
            module = name.removesuffix(".weight")
            if packing := network.packed.get(module):
                yield from ((f"{module}.{part}", array) for part, array in self.packed(module, packing).items())
            else:
                yield name, self.merged(name)

    def packed(self, module: str, packing: Packing) -> dict[str, Array]:
        if self.base is None and self.network.packed.get(module) == packing:
            return {part: self.own[f"{module}.{part}"] for part in PARTS}
        return pack(self.merged(f"{module}.weight"), packing)

    def frozen(self, name: str) -> Array:
        """A tensor as the adapters met it, unpacked."""
        module, source = name.removesuffix(".weight"), self.base or self
        if packing := self.network.packed.get(module):
            return unpack(source.packed(module, packing), packing)
        return self.base.merged(name) if self.base else self.own[name]

    def rows(self, module: str, ids: Array) -> Array:
        """Some rows of the embedding or the head, in float32."""
        if packing := self.network.packed.get(module):
            return unpack(
                {part: array[ids] for part, array in (self.base or self).packed(module, packing).items()}, packing
            )
        return self.frozen(f"{module}.weight")[ids].astype(np.float32)

    def merged(self, name: str) -> Array:
        """Merged in float32 onto the base as it was trained. Packing it again would round the adapters away."""
        module, lora = name.removesuffix(".weight"), self.network.lora
        if lora is None or module not in lora.modules:
            return self.frozen(name)
        merged = (lora.scale * self.own[f"{module}.lora_B.weight"]) @ self.own[f"{module}.lora_A.weight"]
        merged = merged.T if self.network.linears[module].flipped else merged
        return np.add(merged, self.frozen(name), out=merged, dtype=np.float32)


def open_model(name: str | Path, checkpoint: str | int = "last", trusted: bool = False) -> Model:
    """With `trusted`, code that comes with the model may run."""
    model = _find_model(name, checkpoint, trusted)
    if trusted and (pattern := model.network.shape.pattern) and pattern.code:
        trust(pattern.code)
    return model


def _find_model(name: str | Path, checkpoint: str | int, trusted: bool) -> Model:
    if folder := RunFolder.find(name):
        return _from_run(folder, str(checkpoint), trusted)
    if legacy := LegacyRun.find(name):
        return _from_legacy(legacy, str(checkpoint))
    if not Path(name).expanduser().is_dir() and not hub.is_hub_id(str(name)):
        close = suggestion(str(name), [*PRESETS, *RunFolder.names()])
        raise InputError(f"There is no run, folder, preset or hub id {str(name)!r}.{close}")
    if checkpoint != "last":
        raise InputError(f"{name} is a model, not a run, so it has no checkpoint {checkpoint}.")
    return _from_folder(str(name), None, trusted)


def open_base(identity: Identity, trusted: bool = False) -> Model:
    """The model that a fine-tuning run began from, as it was then."""
    assert identity.base
    name, version = identity.base["name"], identity.base["version"]
    try:
        if (old := PureWindowsPath(name)).root:  # absolute, on whichever system wrote it
            # A project that has moved has it under the current folder, by the end of its old path.
            places = (Path(name), *(Path(*old.parts[start:]).absolute() for start in range(1, len(old.parts))))
            model = _find_model(str(next(filter(Path.exists, places), name)), version or "last", trusted)
        else:
            model = _from_folder(name, version, trusted)
        if model.key != identity.base["key"]:
            raise InputError("its weights have changed.")
    except InputError as error:
        raise InputError(f"This run holds adapters for {name}, and needs that model as it was: {error}") from None
    return model


def read_network(identity: Identity) -> Network:
    lora = replace(Lora(**identity.lora), modules=tuple(identity.lora["modules"])) if identity.lora else None
    packed = {module: Packing(*each) for module, each in identity.packed.items()}
    return Network(read_shape(identity.config), lora, packed, identity.settings.get("train_vision", False))


def _from_folder(name: str, revision: str | None, trusted: bool) -> Model:
    folder, config = read_description(name, revision, trusted)
    name, revision = (name, folder.name) if hub.is_hub_id(name) else (str(folder.resolve()), None)
    shape = read_shape(config, name)
    network = Network(shape, None, packed_modules(config, shape, folder))

    def read() -> TensorFiles:
        if revision and not all((folder / file).is_file() for file in weight_files(folder)):
            log.info("Downloading the weights of %s", name)
            hub.fetch(name, hub.WEIGHT_FILES, "config.json", revision)
        return open_weights(folder, network)

    tokenizer_config = folder / "tokenizer_config.json"
    chat = any(folder.glob("chat_template.j*")) or (
        tokenizer_config.exists() and bool(read_json(tokenizer_config).get("chat_template"))
    )
    return Model(
        name,
        revision,
        folder,
        config,
        network,
        min(shape.context, 2048),
        read,
        partial(Vocabulary.open, folder),
        None,
        chat,
    )


def _from_run(folder: RunFolder, which: str, trusted: bool) -> Model:
    identity = folder.identity()
    if CODE in identity.config and not trusted:
        raise InputError(
            f"{folder.path} needs the code in {identity.config[CODE]}. To run that, pass --trust-remote-code."
        )
    checkpoint = pick_checkpoint(folder, which)
    network = read_network(identity)
    path, step = folder.path.resolve(), str(checkpoint.progress.step)
    model = Model(
        str(path),
        step,
        path,
        identity.config,
        network,
        identity.settings["seq_len"],
        lambda: checkpoint.tensors(WEIGHTS),
        folder.vocabulary,
    )
    base = open_base(identity, trusted) if network.lora else None
    return replace(model, base=base, chat=identity.chat)


def _from_legacy(run: LegacyRun, which: str) -> Model:
    config, path = run.config(), run.checkpoint(which).resolve()
    network, weights = Network(read_shape(config)), TensorFiles([path])
    if any(".self_attn.attn." in name for name in weights):
        raise InputError(f"{path} is of the fork's own architecture, which is not a Llama.")
    weights.require({name: spec.dims for name, spec in network.tensors.items()}, path)
    return Model(
        str(path),
        None,
        run.path.resolve(),
        config,
        network,
        network.shape.context,
        lambda: weights,
        lambda: run.vocabulary,
    )


def pick_checkpoint(folder: RunFolder, which: str) -> Checkpoint:
    paths = folder.checkpoints.paths()
    if not paths:
        raise InputError(f"{folder.path} has no checkpoint yet.")
    if which == "last":
        checkpoint = folder.checkpoints.last(WEIGHTS)
    elif which == "best":
        checkpoint = folder.checkpoints.best()
    else:
        checkpoint = Checkpoint.open(paths[int(which)]) if which.isdecimal() and int(which) in paths else None
    if checkpoint is None:
        raise InputError(f"{folder.path} has no checkpoint {which!r}. It has steps {sorted(paths)}.")
    if which != "last":
        checkpoint.verify(WEIGHTS)
    kind = which if which in ("last", "best") else "chosen"
    log.info("Using the %s checkpoint of %s, step %d", kind, folder.path, checkpoint.progress.step)
    return checkpoint
