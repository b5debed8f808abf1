"""Each live run says how much memory it planned and has not yet taken, so that a server can leave that much free.

A claim is a small file beside the leases of its process, so it is seen from any folder, and ends with the process.
Without a writable cache, a run is merely unprotected.
"""

import contextlib
import json
import logging
import platform
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from homespun.hardware import memory
from homespun.hardware.devices import Device
from homespun.planning.offloading import ram_bytes
from homespun.planning.planner import DevicePlan
from homespun.storage.files import cache_folder, fingerprint
from homespun.storage.leases import Lease, is_leased, live_files, own_file

log = logging.getLogger(__name__)

MACHINE = platform.node()  # several machines may share a cache
RAM = ""  # as the `serial` of a device that has no memory of its own
READING_SECONDS = 0.25
READINGS = 20  # memory counts as taken only if it was held in so many readings, since each step frees some
ROUNDING = 2**24  # bytes, so that a claim is seldom written again
SERVER_WAIT_SECONDS = 5


@dataclass(frozen=True)
class Claim:
    """What one process of a run needs. Memories go by the `serial` of their devices."""

    run: str  # its folder
    untaken: dict[str, int] = field(default_factory=dict)  # the bytes that it planned and does not hold now
    spare: dict[str, int] = field(default_factory=dict)  # the bytes of its budget that it did not plan
    threads: int = 0  # that it keeps busy
    unplanned: int = 0  # of a run that is starting: how many processes have yet to make their claims

    @property
    def name(self) -> str:
        return Path(self.run).name


def live_claims() -> list[Claim]:
    """Of the runs on this machine. One with `unplanned` processes may yet plan for all the memory that is free."""
    claims = []
    for file in live_files(_prefix("claim")):
        with contextlib.suppress(OSError, ValueError, TypeError):  # it has just ended, or is another release's
            claims.append(Claim(**json.loads(file.read_bytes())))
    planned = Counter(claim.run for claim in claims if not claim.unplanned)
    return [claim for claim in claims if not claim.unplanned or claim.unplanned > planned[claim.run]]


@contextlib.contextmanager
def starting_run(folder: Path, processes: int) -> Iterator[None]:
    """Enter this before measuring the free memory, and stay for the whole run. Servers unload their idle models."""
    with _claim_file(Claim(str(folder.resolve()), unplanned=processes)):
        deadline = time.monotonic() + SERVER_WAIT_SECONDS
        while is_leased(_served_models()):
            if time.monotonic() > deadline:
                log.info("`homespun serve` is answering with its models, so this run plans for the rest of the memory.")
                break
            time.sleep(0.05)
        yield


@contextlib.contextmanager
def claiming_memory(folder: Path, plan: DevicePlan, peak: int = 0) -> Iterator[None]:
    """Enter this before loading a weight. A thread keeps the claim up to date. `peak` replaces the plan's."""
    device = plan.device
    peak = peak or plan.summary.peak_bytes
    planned = {RAM: ram_bytes(plan.workload, device, plan.execution)} | {device.serial: peak}
    claim = Claim(
        run=str(folder.resolve()),
        untaken=planned,
        spare={device.serial: device.budget - peak},
        threads=device.threads if device.kind == "cpu" else 1,
    )
    done = threading.Event()

    def keep_up(write: Callable[[Claim], bool]) -> None:
        written = claim
        readings: deque[dict[str, int]] = deque(maxlen=READINGS)
        while not done.wait(READING_SECONDS):
            readings.append(_memory_held(device))
            taken = {serial: min(reading[serial] for reading in readings) // ROUNDING * ROUNDING for serial in planned}
            latest = replace(claim, untaken={serial: max(planned[serial] - taken[serial], 0) for serial in planned})
            if latest != written and write(latest):
                written = latest

    with _claim_file(claim) as write:
        thread = threading.Thread(target=keep_up, args=[write], daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def serving_models() -> Lease:
    """A server holds this while it has models loaded. A run that starts waits a moment for it to end."""
    return Lease(_served_models())


def _served_models() -> Path:
    return cache_folder() / _prefix("served")  # only a name to lease: no such file is made


def _prefix(kind: str) -> str:
    return f"{kind}{fingerprint(MACHINE)}"


def _memory_held(device: Device) -> dict[str, int]:
    held = {RAM: memory.footprint()}
    if device.kind == "cuda":
        import torch

        held[device.serial] = torch.cuda.memory_reserved(device.name)
    return held


@contextlib.contextmanager
def _claim_file(first: Claim) -> Iterator[Callable[[Claim], bool]]:
    """Gives a function that replaces the claim, and says whether it could. Windows cannot while it is being read."""
    path = None
    with contextlib.suppress(OSError):
        path = own_file(_prefix("claim"))

    def write(claim: Claim) -> bool:
        if path is None:
            return False
        try:
            partial = path.with_name(f".{path.name}")
            partial.write_text(json.dumps(asdict(claim)), encoding="utf-8")
            partial.replace(path)  # with no fsync, as a claim is void after a crash
        except OSError:
            return False
        return True

    write(first)
    try:
        yield write
    finally:
        if path:
            with contextlib.suppress(OSError):
                path.write_bytes(b"")  # this ends it even where a reader keeps it from being removed
                path.unlink()
