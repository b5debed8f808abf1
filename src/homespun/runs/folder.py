"""The folder of a run: where its files are, creating it, and locking it."""

import hashlib
import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from homespun.data.stored_rows import FOLDER_IN_RUN, copy_rows, with_copies_in
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError, did_you_mean
from homespun.runs.checkpoints import BASE, PARENT, STATE, WEIGHTS, Checkpoints
from homespun.runs.format import read_record, write_record
from homespun.runs.manifest import RunManifest
from homespun.runs.metrics import read_metrics, write_metrics
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import PER_COMMAND_SETTINGS
from homespun.storage.files import link_or_copy, native, new_folder, rename, write_text
from homespun.storage.locks import is_locked

RUNS = Path("runs")
REFERENCE = "reference.bin"  # in a run folder: the log-probabilities of DPO's and KTO's reference
LOCK_WAIT_SECONDS = 1  # so that a process which only looks at the lock never gets a run refused


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.health = path / "health.jsonl"
        self.loss_plot = path / "loss.png"
        self.datasets = path / "datasets.json"
        self.joined = path / "joined.json"  # the job, as the machine that this one joined has described it
        self.lock = path / ".lock"
        self.stop_request = path / ".stop"  # an empty file, which asks the process that holds the lock to stop
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def find(cls, run: str | Path) -> "RunFolder | None":
        """`run` is a name under runs/, or a folder."""
        for path in (RUNS / run, Path(native(str(run))).expanduser()):
            if cls(path).exists():
                return cls(path)
        return None

    @classmethod
    def named(cls, run: str | Path) -> "RunFolder":
        folder = cls.find(run)
        if folder is None:
            hint = did_you_mean(str(run), cls.names())
            raise InputError(f"There is no run {str(run)!r}, under {RUNS}/ or as a folder.{hint}")
        return folder

    @staticmethod
    def names() -> list[str]:
        return [path.parent.name for path in RUNS.glob("[!.]*/run.json")]

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def has_trained(self) -> bool:
        """Whether the run has ever taken a step."""
        return bool(self.checkpoints.paths()) or any("loss" in record for record in read_metrics(self.metrics))

    def manifest(self) -> RunManifest:
        """Rows that were given in memory are named by the run's own copy, wherever the folder is by now."""
        manifest = RunManifest.from_json(read_record(self.path / "run.json"))
        return replace(manifest, settings=with_copies_in(self.path, manifest.settings))

    def write_manifest(self, manifest: RunManifest) -> None:
        write_record(self.path / "run.json", manifest.to_json())

    def tokenizer(self) -> Tokenizer:
        """Without its config a tokenizer still opens, but with another template, so the files are checked."""
        folder = self.path / "tokenizer"
        digests = self.manifest().tokenizer_files
        for name in ("tokenizer.json", "tokenizer_config.json", *digests):
            file = folder / name
            if not file.is_file() or (name in digests and _digest(file) != digests[name]):
                raise InputError(
                    f"{file} is missing or has changed since the run began. "
                    "Restore it from a backup, or start the run over with --overwrite."
                )
        return Tokenizer.open(folder / "tokenizer.json")

    def base_copy(self) -> "RunFolder | None":
        """The run that this one was fine-tuned from, as it was then."""
        copy = RunFolder(self.path / BASE)
        return copy if copy.exists() else None

    def ancestors(self) -> list["RunFolder"]:
        """This run's copies of the run that it continues, of that one's parent, and so on."""
        copy = RunFolder(self.path / PARENT)
        return [copy, *copy.ancestors()] if copy.exists() else []

    def create(
        self,
        manifest: RunManifest,
        tokenizer: Tokenizer,
        base_run: "RunFolder | None" = None,
        parent: "RunFolder | None" = None,
    ) -> None:
        """Other runs may be resumed, overwritten or deleted later, so what this one needs of them is kept here."""
        with new_folder(self.path) as partial:
            manifest = replace(manifest, settings=copy_rows(manifest.settings, partial, self.path))
            RunFolder(partial).fill(manifest, tokenizer, base_run, parent)
            if parent and manifest.parent:
                parent.copy_checkpoint(manifest.parent.step, partial / PARENT)

    def fill(
        self, manifest: RunManifest, tokenizer: Tokenizer, base_run: "RunFolder | None", parent: "RunFolder | None"
    ) -> None:
        """Write into an empty folder what every copy of a run has. No path that the manifest names is opened."""
        (self.path / "tokenizer").mkdir()
        self.checkpoints.folder.mkdir()
        tokenizer.save(self.path / "tokenizer")
        digests = {file.name: _digest(file) for file in (self.path / "tokenizer").iterdir()}
        self.write_manifest(replace(manifest, tokenizer_files=digests))
        if base_run and manifest.base:
            base_run.copy_model(int(manifest.base["version"]), self.path / BASE)
        if parent and manifest.parent:
            parent._copy_history(manifest.parent.step, self.path / PARENT)

    def copy_checkpoint(self, step: int, target: Path) -> None:
        """Give the run folder `target` this run's checkpoint of `step`, with the optimizer's state."""
        copy = RunFolder(target).checkpoints.path(step)
        shutil.copytree(self.checkpoints.path(step), copy, copy_function=link_or_copy)

    def copy_model(self, step: int, target: Path) -> None:
        """Make `target` a run folder with just what it takes to open this run's model at `step`."""
        checkpoint = RunFolder(target).checkpoints.path(step)
        checkpoint.mkdir(parents=True)
        shutil.copy(self.path / "run.json", target)
        shutil.copytree(self.path / "tokenizer", target / "tokenizer")
        shutil.copy(self.checkpoints.path(step) / STATE, checkpoint)
        link_or_copy(str(self.checkpoints.path(step) / WEIGHTS), str(checkpoint / WEIGHTS))
        if self.base_copy():
            shutil.copytree(self.path / BASE, target / BASE, copy_function=link_or_copy)

    def _copy_history(self, step: int, target: Path) -> None:
        """Make `target` a run folder that says what this run and its ancestors did up to `step`, without weights."""
        target.mkdir()
        shutil.copy(self.path / "run.json", target)
        shutil.copytree(self.path / "tokenizer", target / "tokenizer", copy_function=shutil.copy)
        write_metrics(RunFolder(target).metrics, (row for row in read_metrics(self.metrics) if row["step"] <= step))
        if (self.path / FOLDER_IN_RUN).is_dir():
            shutil.copytree(self.path / FOLDER_IN_RUN, target / FOLDER_IN_RUN, copy_function=link_or_copy)
        lineage = self.manifest().parent
        if lineage and self.ancestors():
            RunFolder(self.path / PARENT)._copy_history(lineage.step, target / PARENT)

    def write_config(self, config: RunConfig) -> None:
        """config.yaml repeats the run, so it leaves out one-off actions, and the sweep whose result is in `lr`."""
        values = with_copies_in(self.path, config.model_dump(exclude={*PER_COMMAND_SETTINGS, "lr_sweep"}))
        write_text(self.path / "config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def set_aside(self) -> Path:
        """Rename the folder to the first free `<name>.old-N`."""
        candidates = (self.path.with_name(f"{self.path.name}.old-{number}") for number in itertools.count(1))
        aside = next(path for path in candidates if not path.exists())
        rename(self.path, aside)
        return aside

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however that happens."""
        lock = FileLock(self.lock, timeout=LOCK_WAIT_SECONDS)
        try:
            lock.acquire()
        except Timeout:
            raise self.in_use_error() from None
        try:
            self.stop_request.unlink(missing_ok=True)  # it was meant for a process that has ended
            yield
        finally:
            with suppress(OSError):
                self.stop_request.unlink()
            lock.release()

    def is_being_trained(self) -> bool:
        return is_locked(self.lock)

    def in_use_error(self) -> InputError:
        return InputError(f"{self.path} is being trained by another process. Stop it, or use another --name.")


def _digest(file: Path) -> str:
    """Line ends do not count, because git may change them when a run is checked out on another system."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:24]
