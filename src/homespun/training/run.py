"""The run that a command means: its spec, its inputs and its folder, which is either resumed or created."""

import logging
import os
import signal
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from homespun.data.kinds import DataKind, kind_named
from homespun.data.readers.hub import is_remote
from homespun.data.stored_rows import with_copies_in
from homespun.errors import InputError, Stopped
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import open_base
from homespun.model.config import LIBRARY
from homespun.runs.cache_needs import record_needs
from homespun.runs.folder import REFERENCE, RUNS, RunFolder
from homespun.runs.manifest import RunManifest
from homespun.settings.schema import Settings
from homespun.storage.files import is_vacant
from homespun.training.inputs import find_data_files, input_digests
from homespun.training.job import Job, load_job
from homespun.training.job_tokenizer import choose_tokenizer
from homespun.training.parent import Parent
from homespun.training.resolve import resolve, run_name
from homespun.training.resume import resumed_spec
from homespun.training.signals import is_asked_to_stop

log = logging.getLogger(__name__)


class Run(ExitStack):
    """As a context manager, it holds the folder's lock from `claim` or `create` until its exit."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.folder = RunFolder(RUNS / run_name(settings))
        stored = self.folder.manifest() if self.folder.exists() and not settings.overwrite else None
        self.spec = resolve(
            settings,
            demo=not settings.data,
            base=None if settings.continue_from else self._stored_base(settings, stored),
            data_kind=self._stored_data_kind(settings, stored),
            parent=Parent.kept_by(self.folder, settings) if stored else None,
        )
        self.resuming = False
        self.has_claimed = False  # whether there was a run in the folder, which this one has locked
        self.was_vacant = is_vacant(self.folder.path)
        if self.spec.base and self.spec.base.path.resolve() == self.folder.path.resolve():
            raise InputError(
                f"{self.folder.path} is the model to start from, so it cannot be this run too. Use another --name."
            )
        if self.spec.parent and self.spec.parent.folder.path.resolve() == self.folder.path.resolve():
            raise InputError(
                f"{self.folder.path} is the run to continue, so it cannot be the new run too. Use another --name, or "
                "to resume it, repeat its own command."
            )

        self.files = find_data_files(self.spec, stored.contents if stored else None)
        self.digests = input_digests(self.spec, self.files)

    def claim(self) -> None:
        """Lock the folder if there is one, and resume its run unless that is to be replaced."""
        overwrite = self.spec.settings.overwrite
        if self.folder.exists():
            self.enter_context(self.folder.locked())
            self.has_claimed = True
            if self.folder.has_trained() and not overwrite:  # a run that never took a step has nothing to protect
                self.resume()
            elif not overwrite and ((self.folder.path / REFERENCE).exists() or self.folder.manifest().run_id):
                # Only the same run has a use for the reference, and for the steps that other machines may have taken.
                with suppress(InputError):
                    self.resume()
        elif not is_vacant(self.folder.path) and not overwrite:
            raise InputError(
                f"{self.folder.path} exists and is not a run. Use another --name, or --overwrite to move it aside."
            )

    def resume(self) -> None:
        """Take over the config of the run in the folder, if the command agrees with it."""
        self.spec = resumed_spec(self.spec, self.digests, self.folder)
        self.resuming = True
        record_needs(self.folder)

    def load_job(self, download_weights: bool = False) -> Job:
        if self.resuming:
            tokenizer = self.folder.tokenizer()
        else:
            tokenizer = choose_tokenizer(self.spec, self.files.train, download_weights)
        return load_job(self.spec, self.files, tokenizer, self.resuming)

    def create(self, job: Job) -> Job:
        """Write a new run's folder, moving aside whatever was there. The job returned reads only from that folder."""
        manifest = self._manifest(job)
        parent = job.parent
        if self.has_claimed and is_asked_to_stop(self.folder):  # the request would be moved aside with the old run
            raise Stopped(signal.SIGTERM)
        self.close()  # Windows cannot move a folder in which a lock is open
        if not is_vacant(self.folder.path):
            if self.was_vacant:  # another process made it while this one was tokenizing
                raise self.folder.in_use_error()
            aside = RunFolder(self.folder.set_aside())
            log.info("The old run is now %s", aside.path)
            # The old run's config.yaml names its copy of rows that were given in memory, which has moved with it.
            manifest = replace(manifest, settings=with_copies_in(aside.path, manifest.settings))
            if parent and parent.child:  # a run that never took a step is made anew from its own copies
                parent = parent.in_child(aside)
                manifest = replace(manifest, settings=with_copies_in(parent.folder.path, manifest.settings))
        base_run = parent.base_copy() if parent else None
        if job.base and not base_run:
            base_run = RunFolder.find(job.base.path)
        self.folder.create(manifest, job.tokenizer, base_run, parent.folder if parent else None)
        self.enter_context(self.folder.locked())
        record_needs(self.folder)
        if not parent:
            return job
        parent = parent.in_child(self.folder)
        return replace(job, parent=parent, base=parent.open_base(job.config.trust_remote_code))

    def _stored_base(self, settings: Settings, stored: RunManifest | None) -> Pretrained | None:
        """A run that was fine-tuned from another goes on from its own copy, whatever has become of that one."""
        if not (stored and stored.base and self.folder.base_copy() and self.folder.has_trained()):
            return None
        spellings = (RUNS / settings.model, Path(settings.model).expanduser())
        if stored.base["name"] not in [str(path.resolve()) for path in spellings]:
            return None
        return open_base(stored, settings.trust_remote_code, self.folder)

    def _stored_data_kind(self, settings: Settings, stored: RunManifest | None) -> DataKind | None:
        """A resume must not look at a hub dataset's current revision, which may have changed or be out of reach.

        Nor must the files of a folder that the run began without outweigh those that it began with.
        """
        if stored is None or not self.folder.has_trained():
            return None
        folders = [entry for entry in settings.data if Path(entry).expanduser().is_dir()]
        entries = {*filter(is_remote, settings.data), *(os.path.abspath(Path(entry).expanduser()) for entry in folders)}
        # A run from before there were objectives took a file's `label` column for an ordinary one.
        if stored.data_kind_name is None and stored.chat and settings.objective in (None, "sft"):
            entries.update(os.path.abspath(Path(entry).expanduser()) for entry in settings.data)
        if entries.isdisjoint(stored.settings["data"]):
            return None
        return kind_named(stored.found_kind)

    def _manifest(self, job: Job) -> RunManifest:
        base = job.base
        origin = {"name": base.name, "version": base.version, "key": base.key} if base else None
        return RunManifest(
            settings=job.config.model_dump(),
            given=sorted(self.spec.settings.given),
            contents=self.digests,
            base=job.parent.manifest.base if job.parent else origin,
            held_out_digests=job.val.digests() if job.holds_out and not self.files.val else [],
            found_kind_name=self.spec.found_kind.name,
            **manifest_fields(job),
        )


def manifest_fields(job: Job) -> dict[str, Any]:
    """The fields of a RunManifest that say which model the job trains, and on what."""
    model_spec = job.workload.model_spec
    return {
        "config": job.hf_config | {LIBRARY: model_spec.config.library is not None},
        "lora": model_spec.lora.to_json() if model_spec.lora else None,
        "quantized": {module: quant_config.to_json() for module, quant_config in model_spec.quantized.items()},
        "chat": job.data_kind.uses_chat_template,
        "data_kind_name": job.data_kind.name,
        "split_version": job.split_version,
        "val_examples": len(job.val) if job.holds_out else 0,
        "parent": job.lineage,
    }
