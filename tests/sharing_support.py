"""Two machines in one process: each has a folder and a cache, and files pass through a gateway on loopback."""

import contextlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from link_support import LOOPBACK
from support import QUICK

from homespun.cluster.code import Code
from homespun.cluster.gateway import Gateway, connect
from homespun.cluster.transfer import Offer, Source
from homespun.config_files import read_settings
from homespun.hardware.devices import find_device
from homespun.runs.checkpoints import FILES
from homespun.storage.cache_use import using_cache
from homespun.storage.files import cache_folder
from homespun.training.job import Job
from homespun.training.job_sharing import SharedJob, share_job
from homespun.training.joined_run import receive_job
from homespun.training.preflight import load_and_plan
from homespun.training.recovery import train_with_recovery
from homespun.training.run import Run

SLOW_TO_MAKE = ("kernels", "rooflines", "hf-models")  # kinds of cache entry that have nothing to do with a job's files


class Offered(NamedTuple):
    job: Job
    shared: SharedJob
    source: Source

    def with_manifest(self, **changes):
        return self.with_fields(manifest=replace(self.shared.manifest, **changes))

    def with_settings(self, **changes):
        return self.with_manifest(settings=self.shared.manifest.settings | changes)

    def with_fields(self, **changes):
        return self._replace(shared=self.shared.model_copy(update=changes))


@contextlib.contextmanager
def offering(run, job):
    offer, code = Offer(), Code.new()
    description = share_job(run, job, offer).model_dump_json()
    with Gateway(LOOPBACK, code) as gateway:
        gateway.serve("files", offer.serve)
        source = Source(partial(connect, gateway.address, code, "files"))
        yield Offered(job, SharedJob.model_validate_json(description), source)


@contextlib.contextmanager
def first_machine(**settings):
    """Creates or resumes the run in the current folder, and holds its lock."""
    with using_cache(), Run(read_settings(settings)) as run:
        run.claim()
        job = run.load_job()
        with offering(run, job if run.resuming else run.create(job)) as offered:
            yield offered


@contextlib.contextmanager
def another_machine(home):
    home = Path(home).resolve()
    if not home.exists():
        (home / "cache").mkdir(parents=True)
        for kind in SLOW_TO_MAKE:
            (cache_folder() / kind).mkdir(exist_ok=True)
            with contextlib.suppress(OSError):  # Windows may allow no links
                (home / "cache" / kind).symlink_to(cache_folder() / kind, target_is_directory=True)
    with contextlib.chdir(home), pytest.MonkeyPatch.context() as patch, using_cache():
        patch.setitem(os.environ, "HOMESPUN_CACHE", str(home / "cache"))
        yield


def joining(offered, **own):
    return receive_job(offered.shared, offered.source, read_settings(own))


def join(offered, **own):
    """Returns the name of this machine's copy."""
    with joining(offered, **own) as run:
        return run.folder.path.name


def train_alone(run):
    """As a machine does that the others have left."""
    job, run_plan = load_and_plan(run, [find_device(QUICK)])
    list(train_with_recovery(job, run_plan.devices[0], run.folder, run.folder.checkpoints.last(*FILES), lambda: 0))
