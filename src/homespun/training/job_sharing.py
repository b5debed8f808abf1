"""A job as one machine offers it to the others: a description, and files. joined_run.py is the other side."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, ValidationError

from homespun.cluster.model_transfer import share_model
from homespun.cluster.transfer import Offer
from homespun.errors import InputError
from homespun.loading import adapters
from homespun.loading.shared_models import SharedModel
from homespun.model.config import PATTERN
from homespun.model.hf_info import CODE
from homespun.rewards.functions import split_file_and_name
from homespun.rewards.imports import with_neighbours
from homespun.runs.cache_needs import record_needs
from homespun.runs.checkpoints import FILES, PARENT, STATE
from homespun.runs.dependents import PATH_SETTINGS
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import RunManifest
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import PER_COMMAND_SETTINGS, PLACEMENT_SETTINGS, Settings
from homespun.storage.files import fingerprint
from homespun.storage.shared_files import SharedFiles
from homespun.training.data_sharing import SharedDataset, share_datasets
from homespun.training.job import Job
from homespun.training.run import manifest_fields

MAX_SHARED_JOB_BYTES = 2**26  # of the description. Most of it is the model's config, and what was held out

# Each machine has its own. They are not sent, and are not taken from a machine that sends them anyway.
OWN_SETTINGS = ("profile", "track", "wandb_project", *PLACEMENT_SETTINGS, *PER_COMMAND_SETTINGS)


class SharedJob(BaseModel):
    """All of it is another machine's word. The paths in it are only names here, and are never opened."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # a Mamba's config has an infinity

    manifest: RunManifest  # with the settings of the command that is running, which a resume may have changed
    reason: str  # why the run has its objective
    train: SharedDataset
    val: SharedDataset
    folder: SharedFiles  # what a run folder starts with, laid out as there: tokenizer/ and parent/
    base: SharedModel | None
    teacher: SharedModel | None
    adapter: SharedFiles | None  # the one to start from
    model_code: SharedFiles | None  # the Python files that define the model, if transformers does not
    rewards: SharedFiles | None  # a folder for each file in the setting `reward`, named by the entry's position

    def settings_for(self, own: Settings) -> RunConfig:
        """The run's config on a machine whose command gave `own`."""
        sent = {key: value for key, value in self.manifest.settings.items() if key not in OWN_SETTINGS}
        given = {key: value for key, value in own.given.items() if key in OWN_SETTINGS}
        try:
            return RunConfig.model_validate(sent | given | ({"name": own.name} if own.name else {}))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise InputError(f"The other machine sent a bad setting, {key}: {first['msg']}.") from None

    @property
    def must_match(self) -> dict[str, Any]:
        """What is the same on all machines that hold this job. Files count by their content, and not by their place."""
        contents = self.manifest.contents
        values = self.settings_for(Settings()).model_dump(exclude={"name", *OWN_SETTINGS, *PATH_SETTINGS, *contents})
        values |= {f"the content of {key}": digest[:12] for key, digest in contents.items()}
        return {"the run": self.manifest.run_id} | values

    @property
    def key(self) -> str:
        return fingerprint(self.must_match)

    @property
    def attention_code(self) -> str:
        return str(self.manifest.config.get(PATTERN, {}).get("code") or "")

    @property
    def code(self) -> list[str]:
        """In words, the Python that a machine must run in order to take part."""
        settings = self.settings_for(Settings())
        names = [f"the reward {entry}" for entry in settings.reward if split_file_and_name(entry)]
        if self.attention_code:
            names.append(f"the attention code {settings.attention_code or f'of {settings.model}'}")
        if CODE in self.manifest.config:
            names.append(f"the code that defines {settings.model}")
        return names + [name for model in (self.base, self.teacher) if model for name in model.code]


class HeldRun(Protocol):
    """A `Run`, or a `JoinedRun` that passes its job on. This process holds the folder's lock."""

    folder: RunFolder


def share_job(run: HeldRun, job: Job, offer: Offer) -> SharedJob:
    """Adds the job's files to `offer`. The first time, it reads all of them for their digests."""
    assert job.choice
    manifest = replace(
        _with_run_id(run.folder),
        settings=job.config.model_dump(exclude=set(OWN_SETTINGS)),
        **manifest_fields(job),
    )
    train, val = share_datasets(job, offer)
    adapter, model_code, rewards = _adapter_files(job), _model_code_files(job), _reward_files(job)
    return SharedJob(
        manifest=manifest,
        reason=job.choice.reason,
        train=train,
        val=val,
        folder=offer.add(_folder_files(run.folder, job)),
        base=share_model(job.base, offer) if job.base else None,
        teacher=share_model(job.teacher, offer) if job.teacher else None,
        adapter=offer.add(adapter) if adapter else None,
        model_code=offer.add(model_code) if model_code else None,
        rewards=offer.add(rewards) if rewards else None,
    )


def _with_run_id(folder: RunFolder) -> RunManifest:
    """A run that was started over has the same settings and inputs, so only an id can tell the two apart."""
    manifest = folder.manifest()
    if manifest.run_id is None:
        manifest = replace(manifest, run_id=secrets.token_hex(8))
        folder.write_manifest(manifest)
        record_needs(folder)  # the record goes by the content of run.json
    return manifest


def _folder_files(folder: RunFolder, job: Job) -> dict[str, Path]:
    paths = _tokenizer_files(folder)
    for ancestor in folder.ancestors():
        paths += [ancestor.path / "run.json", ancestor.metrics, *_tokenizer_files(ancestor)]
    # Once the run has a checkpoint of its own, which is sent as the workers start, few runs look at their parent's.
    if job.lineage and (job.config.uses_reference or not folder.checkpoints.paths()):
        checkpoint = RunFolder(folder.path / PARENT).checkpoints.path(job.lineage.step)
        paths += [checkpoint / name for name in (STATE, *FILES) if (checkpoint / name).exists()]
    return {path.relative_to(folder.path).as_posix(): path for path in paths}


def _tokenizer_files(folder: RunFolder) -> list[Path]:
    return [folder.path / "tokenizer" / name for name in ("tokenizer.json", "tokenizer_config.json")]


def _adapter_files(job: Job) -> dict[str, Path]:
    if not job.config.adapter or job.parent:  # a continued run starts from its parent's checkpoint
        return {}
    weights = adapters.Adapter.open(job.config.adapter, job.workload.model_spec).path
    return {adapters.CONFIG: weights.with_name(adapters.CONFIG), weights.name: weights}


def _model_code_files(job: Job) -> dict[str, Path]:
    """transformers finds the classes through the config beside them."""
    if CODE not in job.hf_config:
        return {}
    folder = Path(job.hf_config[CODE])
    return {path.name: path for path in (folder / "config.json", *folder.glob("*.py"))}


def _reward_files(job: Job) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for position, entry in enumerate(job.config.reward):
        if located := split_file_and_name(entry):
            files |= {f"{position}/{name}": path for name, path in with_neighbours(located[0]).items()}
    return files
