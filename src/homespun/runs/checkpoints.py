"""Checkpoints. Each is written under a temporary name, renamed when it is complete, and checksummed when read."""

import contextlib
import logging
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from homespun.errors import InputError
from homespun.runs.format import NewerFormat, read_record, write_record
from homespun.runs.state import TrainState
from homespun.storage.files import clear_partial, fingerprint, new_folder, read_json, remove_folder, rename
from homespun.storage.leases import Lease, is_leased
from homespun.storage.safetensors_io import Array, TensorFiles, write_tensors

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
OUTER = "outer.safetensors"  # DiLoCo's outer momentum, only with sync_every
STATE = "state.json"
BASE = "base"  # in a run folder: its copy of the run that it was fine-tuned from
PARENT = "parent"  # in a run folder: its copy of the run that it continues
FILES = (WEIGHTS, OPTIMIZER, OUTER)
KEEP_LAST = 2  # so that one is left if the newest turns out damaged


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainState
    checksums: dict[str, int]  # by file name
    lease: Lease | None = field(default=None, compare=False)  # keeps it from being pruned while this object lives

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        record = read_record(path / STATE)
        seal = record.pop("seal", None)  # state.json's own checksum
        if seal != fingerprint(record):
            raise InputError(f"{path / STATE} is damaged.")
        return cls(path, TrainState.from_json(record["progress"]), record["checksums"])

    @property
    def val_loss(self) -> float | None:
        """The validation loss of these very weights, if they were validated."""
        return self.state.val_loss if self.state.validated == self.state.step else None

    def leased(self) -> "Checkpoint":
        return replace(self, lease=Lease(self.path))

    def tensors(self, *files: str) -> TensorFiles:
        return TensorFiles([self.path / file for file in files if file in self.checksums])

    def verify(self, *files: str) -> None:
        for file in self.checksums.keys() & files:
            path = self.path / file
            if not path.is_file() or _checksum(path) != self.checksums[file]:
                raise InputError(f"{path} is damaged or missing.")


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:07}"

    def paths(self) -> dict[int, Path]:
        """By step, the newest first."""
        by_step = {}
        for path in self.folder.glob("step-*"):
            if re.fullmatch(r"step-\d+", path.name):
                by_step[int(path.name.removeprefix("step-"))] = path
        return dict(sorted(by_step.items(), reverse=True))

    def last(self, *files: str) -> Checkpoint | None:
        """The newest checkpoint in which `files` are undamaged."""
        for path in self.paths().values():
            try:
                checkpoint = Checkpoint.open(path)
                checkpoint.verify(*files)
                return checkpoint
            except NewerFormat:
                raise
            except InputError as error:
                log.warning("%s Falling back to the checkpoint before it.", error)
        if self.paths():
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. "
                "Restore one from a backup, or start the run over with --overwrite."
            )
        return None

    def best(self) -> Checkpoint | None:
        """The checkpoint with the lowest validation loss, and of equal ones the earliest."""
        validated = []
        for step, path in self.paths().items():
            try:
                checkpoint = Checkpoint.open(path)
            except InputError:
                continue
            if checkpoint.val_loss is not None:
                validated.append((checkpoint.val_loss, step, checkpoint))
        if not validated:
            return None
        _, _, best = min(validated)
        return best

    def save(self, state: TrainState, files: Mapping[str, Sequence[str]], fetch: Callable[[str], Array]) -> None:
        """`files` maps each file's name to the names of its tensors, which `fetch` gives one at a time."""
        path = self.path(state.step)
        if path.exists():  # the same weights, which have been validated since they were saved
            _write_state(path, state, Checkpoint.open(path).checksums)
        else:
            with new_folder(path) as partial:
                for file, names in files.items():
                    write_tensors(partial / file, names, fetch)
                _write_state(partial, state, {file: _checksum(partial / file) for file in files})
        self._prune()

    def rewind(self, step: int) -> None:
        """Prepare to train on from `step`: clear what a kill left, and move later, damaged checkpoints aside."""
        clear_partial(self.folder)
        for later_step, path in self.paths().items():
            if later_step > step:
                self.set_aside(path, "damaged")

    def set_aside(self, path: Path, reason: Literal["damaged", "superseded"]) -> None:
        """It is no longer a checkpoint of this run, and stays until `homespun clean`."""
        aside = path.with_name(f"{reason}-{path.name}")
        if aside.exists():
            remove_folder(aside)
        rename(path, aside)

    def _prune(self) -> None:
        """Whatever is spared here is looked at again after the next save."""
        older = list(self.paths().items())[KEEP_LAST:]
        if not older:
            return
        best = self.best()
        needed = self._steps_that_other_runs_need()
        for step, path in older:
            if step in needed or (best and path == best.path):
                continue
            if not is_leased(self.folder, path):
                remove_folder(path)

    def _steps_that_other_runs_need(self) -> set[int]:
        """A LoRA run beside this one may build on it. An older release's runs keep no copy of their base."""
        run = self.folder.parent.resolve()
        steps = set()
        for path in run.parent.glob("*/run.json"):
            with contextlib.suppress(InputError):  # a damaged neighbour must not stop this run
                manifest = read_json(path)
                base = manifest.get("base") or {}
                builds_on_this = base.get("name") == str(run) and manifest.get("lora")
                if builds_on_this and not (path.parent / BASE).exists():
                    steps.add(int(base["version"]))
        return steps


def _write_state(folder: Path, state: TrainState, checksums: dict[str, int]) -> None:
    record = {"progress": state.to_json(), "checksums": checksums}
    write_record(folder / STATE, record | {"seal": fingerprint(record)})


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc
