"""The self-test that precedes a run: its results are kept in the cache, and what failed is switched off."""

import contextlib
import hashlib
import importlib.metadata
import logging
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from homespun.backends.costs import costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.fast_paths import FAST_PATHS
from homespun.backends.mlx.delta_kernel import backward_scratch
from homespun.errors import InputError
from homespun.hardware.devices import Device, Precision, installed
from homespun.hardware.memory import footprint
from homespun.model.layers import GatedDeltaConfig
from homespun.offload.config import Offload
from homespun.selftest.process import ASYNC_COPIES, OFFLOADING, PLAIN, Check, run_trial
from homespun.selftest.trial import Trial
from homespun.storage.cache import cache_entry
from homespun.storage.files import fingerprint, read_json, write_json
from homespun.version import __version__

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]
# The distributions that hold each back end's kernels. Triton is published under several names.
DISTRIBUTIONS = {
    "torch": ("torch", "triton", "triton-windows", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm", "fla-core"),
    "mlx": ("mlx",),
}
TRIAL_BYTES = {"cpu": 40 * 10**6, "metal": 300 * 10**6}  # a round bound on a trial's tensors and results
QUIET_WAIT_SECONDS = 3.0
ASYNC_DEVICES = ("cuda",)  # the kinds of device that copy on a second stream


def without_failed_paths(device: Device, trial: Trial, run_if_new: bool = True) -> Device:
    """The device with the paths that fail this trial switched off. The user is told of each."""
    return _without_failures(device, _checks(device, trial, run_if_new))


def without_failed_copies(device: Device, offload: Offload, precision: Precision, run_if_new: bool = True) -> Device:
    """The device on which to offload in this way. Unlike a kernel, asynchronous copies are not used unchecked."""
    if not offload or device.kind not in ASYNC_DEVICES or ASYNC_COPIES in device.disabled:
        return device
    checks = _checks(device, Trial.of_copies(precision, offload.weights_in), run_if_new)
    for check in checks:
        if not check.ok and check.name in (PLAIN, OFFLOADING):
            log.warning(
                f"The self-test of offloading failed on {device.name}: {check.problem}. Going on without "
                f"{FAST_PATHS[ASYNC_COPIES]}. If `homespun doctor --selftest` fails too, do not trust this run."
            )
            return replace(device, disabled=(*device.disabled, ASYNC_COPIES))
    return _without_failures(device, checks)


def _without_failures(device: Device, checks: list[Check]) -> Device:
    for check in checks:
        if check.name == PLAIN:
            log.warning(
                f"The fast paths on {device.name} go unchecked, as the self-test failed without them: {check.problem}."
            )
        elif not check.ok and check.name not in device.disabled:
            again = "The next start" if check.temporary else "`homespun doctor --selftest`"
            advice = how_to_install(check.name, device) or f"{again} checks it again."
            log.warning(
                f"Running without {FAST_PATHS[check.name]}, as the self-test on {device.name} failed: "
                f"{check.problem}. {advice}"
            )
            device = replace(device, disabled=(*device.disabled, check.name))
    return device


def how_to_install(name: str, device: Device) -> str | None:
    if name == "compile" and device.kind == "cuda" and not installed("triton"):
        return f"torch.compile needs Triton: pip install {'triton-windows' if sys.platform == 'win32' else 'triton'}"
    return None


def run_afresh(device: Device, trials: list[Trial]) -> list[list[Check]]:
    """Timed checks for each trial. Every verdict on the device is forgotten, so other trials are run again too."""
    with _lock(device):
        for path in _folder(device).glob("*.json"):
            with contextlib.suppress(OSError):
                path.unlink()
        return [_run_and_store(device, trial, timed=True) for trial in trials]


def versions(device: Device) -> dict[str, str]:
    """The software that computes on this device."""
    found = {"homespun": __version__, "python": platform.python_version()}
    for name in DISTRIBUTIONS[device.backend]:
        if version := _version_of(name):
            found[name] = version
    if device.kind == "cuda":
        found["driver"] = _nvidia_driver()
    if sys.platform == "darwin":  # Metal comes with the system
        found["macos"] = platform.mac_ver()[0]
    return found


def _checks(device: Device, trial: Trial, run_if_new: bool) -> list[Check]:
    checks = _stored_checks(device, trial)
    if checks is None:
        return _run_once(device, trial) if run_if_new else []
    return checks


def _run_once(device: Device, trial: Trial) -> list[Check]:
    if not _has_room(device, trial):
        log.info("The memory budget has no room for the self-test. `homespun doctor --selftest` runs it by itself.")
        return []
    with _lock(device):
        checks = _stored_checks(device, trial)  # another process may have run it while this one waited
        if checks is not None:
            return checks
        if device.kind != "cpu" or trial.compile:  # otherwise it is over before anyone wonders
            wait = "up to a minute, as it compiles" if trial.compile else "some seconds"
            subject = "offloading" if trial.offload else "the fast paths"
            log.info(f"Checking {subject} on {device.name}. This is done once, and takes {wait}.")
        return _run_and_store(device, trial, timed=False)


def _run_and_store(device: Device, trial: Trial, timed: bool) -> list[Check]:
    checks = run_trial(device, trial, timed)
    if not any(check.temporary or check.name == PLAIN for check in checks):
        with contextlib.suppress(OSError):  # a full or read-only cache only means that it is run again
            write_json(_file(device, trial), {"checks": [asdict(check) for check in checks]})
    return checks


def _stored_checks(device: Device, trial: Trial) -> list[Check] | None:
    """None if they are missing or damaged."""
    try:
        checks = [Check(**check) for check in read_json(_file(device, trial))["checks"]]
        is_intact = all(check.name in (*FAST_PATHS, OFFLOADING) and isinstance(check.ok, bool) for check in checks)
    except (InputError, KeyError, TypeError):
        return None
    return checks if is_intact else None


def _has_room(device: Device, trial: Trial) -> bool:
    """Whether this process and the child together stay within a budget that is about the host's memory."""
    if device.kind == "cuda":
        return True
    costs = costs_for(replace(device, held=0))
    tensors = TRIAL_BYTES[device.kind]
    tensors += sum(backward_scratch(layer.mixer) for layer in trial.layers if isinstance(layer.mixer, GatedDeltaConfig))
    child = costs.runtime(trial.model_spec()) + costs.training_runtime(ExecutionConfig(compile=trial.compile), tensors)
    return footprint() + child + tensors <= device.budget


@contextlib.contextmanager
def _lock(device: Device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a read-only cache
            _folder(device).mkdir(parents=True, exist_ok=True)
            lock = FileLock(_folder(device) / "lock")
            try:
                stack.enter_context(lock.acquire(timeout=QUIET_WAIT_SECONDS))
            except Timeout:
                log.info(f"Waiting for another Homespun process to finish its self-test on {device.name}.")
                stack.enter_context(lock)
        yield


def _file(device: Device, trial: Trial) -> Path:
    return _folder(device) / f"{fingerprint(asdict(trial))}.json"


def _folder(device: Device) -> Path:
    """Cards of one model share their verdicts, until anything that builds or runs a kernel changes."""
    compilers = [os.environ.get("CXX", "g++"), os.environ.get("CC", "gcc"), "clang", "cl"]
    tools = {
        "compilers": [shutil.which(compiler) for compiler in compilers],
        "python headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "triton interprets": os.environ.get("TRITON_INTERPRET"),
    }
    return cache_entry(
        "selftest", (device.backend, device.kind, device.label, versions(device), tools, _source_digest())
    )


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for package in ("backends", "offload", "optim", "selftest"):
        for path in sorted((PACKAGE / package).rglob("*")):
            if path.suffix in (".py", ".cpp", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def _nvidia_driver() -> str:
    with contextlib.suppress(Exception):  # no library, or an AMD card under ROCm
        import pynvml

        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return "unknown"
