"""Giving every machine the newest checkpoint that any of them has, with the history that belongs to it.

Machines may have been away, or have trained on apart from each other. One folder wins: a finished run, or else the
latest step, or else the lowest rank. The others take its newest checkpoint, its metrics and its best checkpoint.
Nothing of theirs is replaced until what replaces it has arrived and been verified.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from homespun.cluster.collectives import BUCKET_SIZE, ProcessGroup
from homespun.cluster.transfer import require_space
from homespun.cluster.transfer_progress import TransferProgress
from homespun.errors import HomespunError, InputError
from homespun.runs.checkpoints import FILES, STATE, WEIGHTS, Checkpoint
from homespun.runs.folder import RunFolder
from homespun.runs.format import NewerFormat
from homespun.runs.metrics import read_metrics
from homespun.storage.files import clear_partial, fingerprint, new_folder, remove_folder, write_blocks
from homespun.storage.shared_files import Size
from homespun.units import size

log = logging.getLogger(__name__)

BLOCK_BYTES = 4 * BUCKET_SIZE  # A broadcast sends 32-bit words, so this fills one bucket.
# These two are parsed in memory. The files of tensors are bounded by the room on the disk.
MAX_STATE_BYTES = 2**20
MAX_METRICS_BYTES = 2**31


class _Summary(BaseModel):
    """What the other processes are told of one checkpoint."""

    step: int = Field(ge=0, lt=10**12)
    finished: bool
    validated: int
    val_loss: float | None
    digest: str  # Of its tensors. The rest of state.json, such as the time taken, differs between machines.
    state_bytes: int = Field(ge=0, le=MAX_STATE_BYTES)
    # One for each of FILES, or 0 if it has none. So no name comes from a peer, and nothing else can be written.
    tensor_bytes: Annotated[list[Size], Field(min_length=len(FILES), max_length=len(FILES))]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_Summary":
        path, state = checkpoint.path, checkpoint.state
        return cls(
            step=state.step,
            finished=state.finished,
            validated=state.validated,
            val_loss=checkpoint.val_loss,
            digest=fingerprint(checkpoint.checksums),
            state_bytes=(path / STATE).stat().st_size,
            tensor_bytes=[(path / name).stat().st_size if name in checkpoint.checksums else 0 for name in FILES],
        )

    @property
    def progress(self) -> tuple[bool, int, int]:
        """Of two checkpoints of one step, the one saved after its validation is the later."""
        return self.finished, self.step, self.validated

    def is_same(self, other: "_Summary") -> bool:
        return (self.progress, self.digest) == (other.progress, other.digest)

    @property
    def sizes(self) -> dict[str, int]:
        tensors = {name: count for name, count in zip(FILES, self.tensor_bytes, strict=True) if count}
        return tensors | {STATE: self.state_bytes}


class _Holdings(BaseModel):
    """What one process's run folder holds. Only the process that writes to a folder speaks for it."""

    writes: bool = True
    newest: _Summary | None = None  # It has been verified.
    best: _Summary | None = None  # If it is an earlier one than the newest.
    metrics_bytes: int = Field(default=0, ge=0, le=MAX_METRICS_BYTES)
    all_damaged: bool = False


@dataclass(frozen=True)
class _Route:
    """How one checkpoint goes from the rank `source` to those that want it, as one process sees that."""

    group: ProcessGroup
    source: int
    hops: int | None  # How many ranks after the source pass it along, or None if it is broadcast.
    receives: bool
    speaks: bool  # One process on each machine shows the progress.

    def blocks(self, path: Path, file_bytes: int, progress: TransferProgress) -> Iterator[bytes]:
        """The content that the file has on the source. Every process must take all the blocks."""
        for start in range(0, file_bytes, BLOCK_BYTES):
            block = np.zeros(min(BLOCK_BYTES, file_bytes - start), np.uint8)
            if self.group.rank == self.source:
                with path.open("rb") as file:
                    file.seek(start)
                    file.readinto(block.data)
            if self.hops is None:
                yield self.group.broadcast(block, self.source).tobytes()
            else:
                yield self.group.relay(block, self.source, self.hops).tobytes()
            progress.advance(len(block))


class _Damaged(HomespunError):
    """A checkpoint arrived, and is not what was announced."""


def sync_checkpoint(group: ProcessGroup, folder: RunFolder, writes: bool) -> Checkpoint | None:
    """Every process calls this. `writes` is true for the one process that writes to each copy of the run folder."""
    own = _look_at(folder) if writes else _Holdings(writes=False)
    try:
        by_rank = [_Holdings.model_validate(fields) for fields in group.all_gather_json(own.model_dump())]
    except ValidationError:
        raise HomespunError("Another machine described a checkpoint that no run can have.") from None

    progress = {rank: holdings.newest.progress for rank, holdings in enumerate(by_rank) if holdings.newest}
    if not progress:
        if any(holdings.all_damaged for holdings in by_rank):
            raise InputError(f"Every checkpoint of {folder.path} is damaged. Restore one, or train with --overwrite.")
        return None
    winner = by_rank[max(progress, key=lambda rank: progress[rank])]
    newest, best = winner.newest, winner.best
    assert newest

    # Any machine that has the same checkpoint as the winner may send it.
    holders = {rank: each.newest for rank, each in enumerate(by_rank) if each.newest and newest.is_same(each.newest)}
    if route := _find_route(group, by_rank, holders, wants=writes and group.rank not in holders):
        what = f"the checkpoint of step {newest.step}"
        _transfer(route, folder, holders[route.source], what, by_rank[route.source].metrics_bytes)
    if best:
        holders = {rank: each.best for rank, each in enumerate(by_rank) if each.best and best.is_same(each.best)}
        if route := _find_route(group, by_rank, holders, wants=writes and not _has_validated(folder, best)):
            try:
                _transfer(route, folder, holders[route.source], f"the best checkpoint (step {best.step})")
            except _Damaged as error:  # Training does not need it.
                log.warning("%s This machine goes on without it.", error)
    if writes:
        _set_aside_other_histories(folder, newest, best, own.all_damaged)
    group.barrier()  # Before this, a process that shares the folder could find the checkpoint half written.
    return Checkpoint.open(folder.checkpoints.path(newest.step))


def _look_at(folder: RunFolder) -> _Holdings:
    try:
        newest = folder.checkpoints.last(*FILES)
    except NewerFormat:
        raise
    except InputError:  # Another machine may have a whole one.
        return _Holdings(all_damaged=True)
    if newest is None:
        return _Holdings()

    folder.checkpoints.rewind(newest.state.step)  # Any later one is damaged, and must not pass for the best.
    holdings = _Holdings(newest=_Summary.of(newest))
    if folder.metrics.exists():
        holdings.metrics_bytes = folder.metrics.stat().st_size
    best = folder.checkpoints.best()
    if best and best.state.step < newest.state.step:
        with contextlib.suppress(OSError):  # The user has deleted some of its files.
            holdings.best = _Summary.of(best)
    return holdings


def _has_validated(folder: RunFolder, summary: _Summary) -> bool:
    """Machines that took a step together have the same validation loss, even if they round the weights differently."""
    try:
        val_loss = Checkpoint.open(folder.checkpoints.path(summary.step)).val_loss
    except InputError:
        return False
    if val_loss is None or summary.val_loss is None:
        return False
    return np.array_equal(val_loss, summary.val_loss, equal_nan=True)


def _set_aside_other_histories(folder: RunFolder, newest: _Summary, best: _Summary | None, all_damaged: bool) -> None:
    """What this machine trained while it was apart must not be taken for the run's last checkpoint, or its best."""
    clear_partial(folder.checkpoints.folder)
    for step, path in folder.checkpoints.paths().items():
        if step > newest.step:
            folder.checkpoints.set_aside(path, "damaged" if all_damaged else "superseded")
    winners_steps = {newest.step, best.step if best else newest.step}
    while (own_best := folder.checkpoints.best()) and own_best.state.step not in winners_steps:
        validation = (own_best.state.step, own_best.val_loss)
        if any((row["step"], row.get("val_loss")) == validation for row in read_metrics(folder.metrics)):
            return  # It is the run's, and the winner has lost its own copy.
        folder.checkpoints.set_aside(own_best.path, "superseded")


def _find_route(
    group: ProcessGroup, by_rank: Sequence[_Holdings], holders: Collection[int], wants: bool
) -> _Route | None:
    """The shortest way around the ring from one of the `holders` to all that want the checkpoint, if any does."""
    receivers = np.flatnonzero(group.all_gather(np.array([wants]))).tolist()
    if not receivers:
        return None
    hops, source = min((max((rank - holder) % group.size for rank in receivers), holder) for holder in holders)
    # A relayed block crosses one link after another. A broadcast takes as long as up to two, and loads every link.
    machines_on_the_way = sum(by_rank[(source + hop) % group.size].writes for hop in range(1, hops + 1))
    return _Route(group, source, hops if machines_on_the_way <= 2 else None, wants, by_rank[group.rank].writes)


def _transfer(route: _Route, folder: RunFolder, summary: _Summary, what: str, metrics_bytes: int = 0) -> None:
    """With `metrics_bytes`, the metrics go with the checkpoint."""
    total_bytes = sum(summary.sizes.values()) + metrics_bytes
    if route.receives:
        require_space(total_bytes, folder.checkpoints.folder, what, "Free some space there.")
    action = f"Fetching {what} from another machine" if route.receives else f"Another machine is fetching {what}"
    if route.speaks:
        log.info("%s: %s", action, size(total_bytes))
    progress = TransferProgress(action, total_bytes, quiet=not route.speaks)

    # These generators share the link, so every process runs them in this order.
    path = folder.checkpoints.path(summary.step)
    files = {name: route.blocks(path / name, count, progress) for name, count in summary.sizes.items()}
    metrics = route.blocks(folder.metrics, metrics_bytes, progress)
    if not route.receives:
        for _ in chain(*files.values(), metrics):
            pass
        return

    with new_folder(path) as partial:
        for name, blocks in files.items():
            write_blocks(partial / name, blocks)
        _verify(partial, summary)
        # A kill from here on leaves metrics that reach beyond the checkpoint, as after any kill.
        if metrics_bytes:
            write_blocks(folder.metrics, metrics)
        if path.exists():  # Another history's copy of this step, or a damaged one.
            remove_folder(path)


def _verify(path: Path, announced: _Summary) -> None:
    try:
        checkpoint = Checkpoint.open(path)
        checkpoint.verify(*FILES)
        is_whole = WEIGHTS in checkpoint.checksums and announced.is_same(_Summary.of(checkpoint))
    except (ValueError, LookupError, TypeError, AttributeError):  # Its state.json may hold any JSON.
        is_whole = False
    if not is_whole:
        raise _Damaged(f"The checkpoint of step {announced.step} that another machine sent is damaged.")
