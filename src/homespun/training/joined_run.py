"""A run that another machine has prepared: fetching its job, giving it a folder here, and loading it from that.

No setting is resolved and nothing is tokenized here, so the job cannot come out differently from the other machine's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from homespun.backends.workload import Workload
from homespun.cluster.model_transfer import fetch_model, open_shared
from homespun.cluster.transfer import Source
from homespun.data.kinds import kind_named
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.model.attention_code import trust
from homespun.model.hf_info import CODE
from homespun.rewards.entries import is_python_function
from homespun.rewards.functions import split_file_and_name
from homespun.runs.cache_needs import record_needs
from homespun.runs.checkpoints import PARENT
from homespun.runs.copies import choosing_lock, find_copy, vacant_folder
from homespun.runs.folder import RunFolder
from homespun.runs.format import read_record, write_record
from homespun.runs.manifest import RunManifest
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import Settings
from homespun.storage.files import new_folder
from homespun.storage.shared_files import SharedFiles, received_folder
from homespun.training.datasets import Datasets
from homespun.training.job import Job, settled_job, workload_of
from homespun.training.job_sharing import SharedJob
from homespun.training.objective_choice import Choice
from homespun.training.parent import Parent
from homespun.training.resolve import JobSpec


class JoinedRun:
    """It takes the place of a `Run`, in a folder that `receive_job` has prepared. It needs no network."""

    resuming = True  # the folder exists, and all that depends on the data is settled

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        """`settings` are this machine's own, as everywhere in this file."""
        self.folder = folder
        self.shared = shared = SharedJob.model_validate(read_record(folder.joined))
        _require_trust(shared, settings)
        record_needs(folder)

        spec = _spec(shared, settings.replace(name=folder.path.name))
        if spec.lineage:
            copy = RunFolder(folder.path / PARENT)
            spec = replace(spec, parent=Parent(spec.lineage.name, copy, copy.manifest(), child=folder))
        self.spec = replace(
            spec,
            base=open_shared(shared.base, settings.trust_remote_code) if shared.base else None,
            teacher=open_shared(shared.teacher, settings.trust_remote_code) if shared.teacher else None,
        )

    def load_job(self) -> Job:
        return settled_job(self.spec, self.folder.tokenizer(), _datasets(self.shared, self.spec))


@contextmanager
def receive_job(shared: SharedJob, source: Source, settings: Settings) -> Iterator[JoinedRun]:
    """Fetch what this machine lacks, and hold the lock of its copy of the run."""
    _fetch_all_but_models(shared, source, settings)
    for model in (shared.base, shared.teacher):
        if model:
            fetch_model(model, source, settings.trust_remote_code)

    with ExitStack() as stack:
        with choosing_lock():
            folder = find_copy(shared.manifest, settings.name) or _create_copy(shared, settings)
            stack.enter_context(folder.locked())
        _follow_mended_reward(folder, shared)
        write_record(folder.joined, shared.model_dump(mode="json"))
        yield JoinedRun(folder, settings)


def outline_job(shared: SharedJob, source: Source, settings: Settings) -> tuple[JobSpec, Workload]:
    """As much as is known before a model is fetched. A teacher's needs come on top of this workload's."""
    _fetch_all_but_models(shared, source, settings)
    spec = _spec(shared, settings)
    return spec, workload_of(spec, _datasets(shared, spec))


def _fetch_all_but_models(shared: SharedJob, source: Source, settings: Settings) -> None:
    _require_trust(shared, settings)
    source.fetch(shared.folder, "the run that this one continues" if shared.manifest.parent else "the tokenizer")
    extras = {"the adapter": shared.adapter, "the model's code": shared.model_code, "the rewards": shared.rewards}
    for what, files in extras.items():
        if files:
            source.fetch(files, what)
    shared.train.fetch(source, "the data")
    if shared.val.files != shared.train.files:
        shared.val.fetch(source, "the validation data")


def _require_trust(shared: SharedJob, settings: Settings) -> None:
    """That the same code has run here before does not count: the user has not chosen it for this run."""
    if shared.code and not settings.trust_remote_code:
        raise InputError(
            f"This run needs Python from the other machine to run here: {'; '.join(shared.code)}. "
            "If you trust it, join again with --trust-remote-code."
        )
    if shared.attention_code:  # it runs only if it is marked as trusted, now and when `generate` opens the run
        trust(shared.attention_code)


def _spec(shared: SharedJob, settings: Settings) -> JobSpec:
    """Without the base, the teacher and the parent."""
    manifest = _local_manifest(shared, settings)
    data_kind = kind_named(manifest.data_kind)
    return JobSpec(
        settings=settings,
        config=RunConfig.model_validate(manifest.settings),
        data_kind=data_kind,
        base=None,
        architecture=None,
        split_version=manifest.split_version,
        lineage=manifest.parent,
        choice=Choice(manifest.objective, kind_named(manifest.found_kind), data_kind, shared.reason),
        received=manifest,
    )


def _datasets(shared: SharedJob, spec: JobSpec) -> Datasets:
    vocab_size = spec.model_spec.config.vocab_size
    return Datasets(shared.train.open(vocab_size), shared.val.open(vocab_size), bool(shared.manifest.val_examples))


def _local_manifest(shared: SharedJob, settings: Settings) -> RunManifest:
    """With this machine's own settings, and with its copy in the place of each file that training opens."""
    config = shared.settings_for(settings).replace(reward=_local_rewards(shared))
    if config.adapter and not shared.manifest.parent:
        config = config.replace(adapter=str(_copy_of(shared.adapter, f"the adapter {config.adapter}")))
    hf_config = shared.manifest.config
    if CODE in hf_config:
        hf_config = hf_config | {CODE: str(_copy_of(shared.model_code, "a model's code"))}
    return replace(shared.manifest, settings=config.model_dump(), config=hf_config)


def _local_rewards(shared: SharedJob) -> list[str]:
    entries = []
    for position, entry in enumerate(shared.settings_for(Settings()).reward):
        if is_python_function(entry):
            raise InputError(f"The other machine names the reward {entry}, which only its own process can call.")
        if located := split_file_and_name(entry):
            file, function = located
            folder = _copy_of(shared.rewards, f"the reward {entry}") / str(position)
            entry = f"{folder / PureWindowsPath(file).name}:{function}"  # which reads the paths of either system
        entries.append(entry)
    return entries


def _copy_of(files: SharedFiles | None, what: str) -> Path:
    if files is None:
        raise InputError(f"The other machine names {what}, and has not sent it.")
    return received_folder(files).resolve()


def _create_copy(shared: SharedJob, settings: Settings) -> RunFolder:
    folder = vacant_folder(shared.settings_for(settings).name)
    manifest = _local_manifest(shared, settings.replace(name=folder.path.name))
    received = received_folder(shared.folder)
    tokenizer = Tokenizer.open(received / "tokenizer" / "tokenizer.json")
    parent = RunFolder(received / PARENT)
    with new_folder(folder.path) as partial:
        RunFolder(partial).fill(manifest, tokenizer, _base_run(shared, settings), parent)
        if manifest.parent and parent.checkpoints.paths():
            parent.copy_checkpoint(manifest.parent.step, partial / PARENT)
    return folder


def _base_run(shared: SharedJob, settings: Settings) -> RunFolder | None:
    """The run that this one was fine-tuned from, if that is what the base is."""
    origin = shared.manifest.base
    if not (shared.base and origin):
        return None
    base = open_shared(shared.base, settings.trust_remote_code)
    # A full fine-tune may be resumed with its base at a later step.
    return RunFolder.find(base.path) if base.version == origin["version"] else None


def _follow_mended_reward(folder: RunFolder, shared: SharedJob) -> None:
    own = folder.manifest()
    if own.contents != shared.manifest.contents:  # a copy differs in nothing else
        settings = own.settings | {"reward": _local_rewards(shared)}
        folder.write_manifest(replace(own, settings=settings, contents=shared.manifest.contents))
