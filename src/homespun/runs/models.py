"""Opening a finished model: a run's checkpoint, a model folder or a hub id."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from homespun import hub
from homespun.data.vocabulary import Vocabulary
from homespun.errors import InputError
from homespun.files import read_json
from homespun.model.network import Network
from homespun.model.shape import read_shape
from homespun.runs.checkpoints import WEIGHTS, Checkpoint
from homespun.runs.folder import RunFolder
from homespun.tensors import Array, TensorFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    path: Path
    config: dict[str, Any]
    network: Network
    vocabulary: Vocabulary
    weights: Mapping[str, Array]
    seq_len: int

    def tensors(self) -> Iterator[tuple[str, Array]]:
        return ((name, self.weights[name]) for name in self.network.tensors)

    @property
    def stops(self) -> set[int]:
        named = self.config.get("eos_token_id")
        return {self.vocabulary.end, *(named if isinstance(named, list) else [] if named is None else [named])}


def open_model(run: str | Path, checkpoint: str | int = "last") -> Model:
    if RunFolder.find(run) or not (Path(run).expanduser().is_dir() or hub.is_hub_id(str(run))):
        return _from_run(RunFolder.named(run), str(checkpoint))
    if checkpoint != "last":
        raise InputError(f"{run} is a model, not a run, so it has no checkpoint {checkpoint}.")
    folder = hub.fetch(str(run), (*hub.DESCRIPTION_FILES, *hub.WEIGHT_FILES), "config.json")
    config = read_json(folder / "config.json")
    network = Network(read_shape(config, str(run)))
    return Model(
        folder,
        config,
        network,
        Vocabulary.open(folder),
        open_weights(folder, network),
        min(network.shape.context, 1024),
    )


def open_weights(folder: Path, network: Network) -> TensorFiles:
    """Only the files that the index names are read: a reused folder may hold older ones beside them."""
    index = folder / "model.safetensors.index.json"
    names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Homespun loads safetensors only, never pickles.")
    weights = TensorFiles([folder / name for name in sorted(names)])
    for name, spec in network.tensors.items():
        if weights.shapes.get(name) != spec.dims:
            found = weights.shapes.get(name, "missing")
            raise InputError(f"{folder}: by its config.json {name} should be {spec.dims}, but it is {found}.")
    return weights


def _from_run(folder: RunFolder, which: str) -> Model:
    identity = folder.identity()
    checkpoint = pick_checkpoint(folder, which)
    network = Network(read_shape(identity.config))
    weights = checkpoint.tensors(WEIGHTS)
    return Model(folder.path, identity.config, network, folder.vocabulary(), weights, identity.settings["seq_len"])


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
