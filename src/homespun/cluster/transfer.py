"""Sending sets of files from one machine to another, through its gateway.

The receiver asks for contents by digest, each from an offset, and the sender answers with their blocks in that order.
An empty block means that it does not have what was asked for. No path travels towards the sender.

In the receiver's entry in the cache, each content grows as `incoming/DIGEST`. Once all are whole and checked, they get
their names in `ready/`. So a transfer that was cut, in whatever way, goes on from the last byte that reached the disk.
"""

import hashlib
import io
import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock
from pydantic import BaseModel, Field

from homespun.cluster.connection import Connection, Disconnected
from homespun.cluster.transfer_progress import TransferProgress
from homespun.errors import HomespunError, InputError
from homespun.storage.cache import explain_full_cache
from homespun.storage.digests import file_digest, remember_digest
from homespun.storage.disk_usage import is_link
from homespun.storage.disks import free_space
from homespun.storage.files import link_or_copy, new_folder, remove_folder, rename, write_bytes
from homespun.storage.locks import is_locked
from homespun.storage.shared_files import (
    LISTING,
    Content,
    Digest,
    Listing,
    SharedFiles,
    Size,
    content_of,
    require_portable,
)
from homespun.units import size

log = logging.getLogger(__name__)

FILES_SERVICE = "files"

BLOCK_BYTES = 2**20
FILES_PER_REQUEST = 500  # With a request for each, 100,000 images would take as many round trips.
DISK_BLOCK_BYTES = 2**12  # A file takes at least about this much of a disk.
SPARE_DISK_BYTES = 2**26  # A transfer leaves this much free.
QUIET_BYTES = 10**6  # A smaller transfer is not worth a line.
SLOW_TO_HASH_BYTES = 10**9
# The sender waits this long for the next request, while the receiver's disk catches up. A receiver that is later than
# that simply dials again.
IDLE_SECONDS = 600.0

CACHE_ADVICE = "Free some space there, or set HOMESPUN_CACHE to a folder on another disk."


class _Request(BaseModel):
    wanted: list[tuple[Digest, Size]] = Field(max_length=FILES_PER_REQUEST)  # Each with the offset to begin at.


class Offer:
    """What this machine is willing to send. Sets may be added while others are being served."""

    def __init__(self) -> None:
        self._offered: dict[str, tuple[Path | bytes, int]] = {}  # By digest, each with its size.

    def add(self, files: Mapping[str, Path | bytes]) -> SharedFiles:
        """`files` are by the names that the receiver will give them. They must not change while they are offered."""
        require_portable(files)
        total_bytes = sum(map(_size_of, files.values()))
        if total_bytes >= SLOW_TO_HASH_BYTES:
            log.info("Taking the checksums of %s for the other machines", size(total_bytes))
        listing = {name: self._add_content(files[name]) for name in sorted(files)}
        digest, listing_bytes = self._add_content(LISTING.dump_json(listing))
        return SharedFiles(digest=digest, listing_bytes=listing_bytes, count=len(listing), total_bytes=total_bytes)

    def serve(self, connection: Connection) -> None:
        """The handler of `FILES_SERVICE`. It ends when the receiver hangs up."""
        connection.timeout = IDLE_SECONDS
        while True:
            for digest, offset in connection.receive_json(_Request).wanted:
                for block in self._blocks(digest, offset):
                    connection.send_bytes(block)
                    if not block:
                        return

    def _add_content(self, file: Path | bytes) -> Content:
        if isinstance(file, bytes):
            content = content_of(file)
        else:
            file = file.absolute()
            content = Content(file_digest(file), _size_of(file))
        self._offered[content.digest] = (file, content.size)
        return content

    def _blocks(self, digest: str, offset: int) -> Iterator[bytes]:
        if digest not in self._offered:
            yield b""
            return
        file, file_bytes = self._offered[digest]
        try:
            stream: BinaryIO = io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")
            with stream:
                stream.seek(offset)
                for start in range(offset, file_bytes, BLOCK_BYTES):
                    yield stream.read(min(BLOCK_BYTES, file_bytes - start))
        except OSError as error:
            log.warning("Cannot send %s to another machine: %s.", file, error.strerror)
            yield b""


def _size_of(file: Path | bytes) -> int:
    try:
        return len(file) if isinstance(file, bytes) else file.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {file!s}, which the other machines need: {error.strerror}.") from None


class Source:
    """Another machine's `Offer`. `connect` gives a new connection to its `FILES_SERVICE`."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect

    def listing(self, shared: SharedFiles, what: str) -> Listing:
        """The names and digests of the files, without fetching those."""
        expected = Content(shared.digest, shared.listing_bytes)
        saved = shared.entry / "listing.json"
        if not (saved.is_file() and content_of(data := saved.read_bytes()) == expected):
            with self._connect() as connection:
                connection.send_json(_Request(wanted=[(shared.digest, 0)]))
                data = b"".join(_receive_blocks(connection, shared.listing_bytes, what))
            if content_of(data) != expected:
                raise _changed(what)
            with explain_full_cache():
                saved.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(saved, data)
        return shared.read_listing(data)

    def fetch(self, shared: SharedFiles, what: str) -> Path:
        """A folder in the cache that holds the files, checked. Only what this machine lacks is sent.

        `what` names them for the user, as in "the data". After an error, another call goes on where this one stopped.
        """
        listing = self.listing(shared, what)
        ready, incoming = shared.entry / "ready", shared.entry / "incoming"
        if not ready.exists() and is_locked(shared.entry / "lock"):
            log.info("Another process on this machine is receiving %s. Waiting for it.", what)
        with explain_full_cache(), FileLock(shared.entry / "lock"):
            if ready.exists():
                damaged = differing_files(ready, listing, what)
                if not damaged:
                    return ready
                log.warning("This machine's copy of %s is damaged, so some of it is fetched again.", what)
                _take_apart(ready, {name: listing[name] for name in listing.keys() - damaged}, incoming)
            incoming.mkdir(exist_ok=True)
            self._download(list(dict.fromkeys(listing.values())), incoming, what)
            _put_together(incoming, listing, ready)
        return ready

    def _download(self, contents: Collection[Content], incoming: Path, what: str) -> None:
        pending = deque(_Incoming(content, incoming / content.digest) for content in contents)
        pending = deque(file for file in pending if not file.is_whole())
        missing_bytes = sum(file.content.size - file.offset for file in pending)
        require_space(missing_bytes + DISK_BLOCK_BYTES * len(pending), incoming, what, CACHE_ADVICE)
        if missing_bytes >= QUIET_BYTES:
            is_resumed = missing_bytes < sum(content.size for content in contents)
            log.info("Receiving %s%s: %s", "the rest of " if is_resumed else "", what, size(missing_bytes))

        progress = TransferProgress(f"Receiving {what}", missing_bytes)
        while pending:
            done_before = progress.done_bytes
            try:
                with self._connect() as connection:
                    _receive_files(connection, pending, progress, what)
            except Disconnected as error:
                if progress.done_bytes == done_before:
                    raise Disconnected(f"{error} Joining again fetches only the rest of {what}.") from None


class _Incoming:
    """One content on its way to the disk. It is hashed as it is written, so that it need not be read again."""

    def __init__(self, content: Content, path: Path) -> None:
        self.content = content
        self.path = path
        self._start_over()
        if is_link(path) or (path.exists() and path.stat().st_size > content.size):
            path.unlink()
        if path.exists():
            with path.open("rb") as file:
                self._hash = hashlib.file_digest(file, "sha256")
                self.offset = file.tell()
        self._was_begun_earlier = self.offset > 0

    def is_whole(self) -> bool:
        """A file of the full size and another digest is removed."""
        if self.offset < self.content.size:
            return False
        if self._hash.hexdigest() == self.content.digest:
            return True
        self.path.unlink(missing_ok=True)
        self._start_over()
        return False

    def receive(self, connection: Connection, progress: TransferProgress, what: str) -> bool:
        """False if what an earlier command had left was damaged, as by a power cut, so that it must be sent again."""
        with self.path.open("ab") as file:
            for block in _receive_blocks(connection, self.content.size - self.offset, what):
                file.write(block)
                self._hash.update(block)
                self.offset += len(block)
                progress.advance(len(block))
            if self.content.size > BLOCK_BYTES:  # Small files may be many, and each fetch checks them anew.
                file.flush()
                os.fsync(file.fileno())
        may_try_again = self._was_begun_earlier
        if self.is_whole():
            return True
        if not may_try_again:
            raise _changed(what)
        progress.total_bytes += self.content.size
        return False

    def _start_over(self) -> None:
        self.offset = 0
        self._hash = hashlib.sha256()
        self._was_begun_earlier = False


def _receive_files(connection: Connection, pending: deque[_Incoming], progress: TransferProgress, what: str) -> None:
    """Each file leaves `pending` when it is whole."""
    while pending:
        batch = list(islice(pending, FILES_PER_REQUEST))
        connection.send_json(_Request(wanted=[(file.content.digest, file.offset) for file in batch]))
        for file in batch:
            is_whole = file.receive(connection, progress, what)
            pending.popleft()
            if not is_whole:
                pending.append(file)


def _receive_blocks(connection: Connection, count: int, what: str) -> Iterator[bytes]:
    while count:
        block = connection.receive_bytes(limit=min(count, BLOCK_BYTES))
        if not block:
            raise _changed(what)
        count -= len(block)
        yield block


def _changed(what: str) -> HomespunError:
    return HomespunError(
        f"The other machine's copy of {what} is not what it announced: a file there has changed or is gone. "
        "Run that machine's command again, and then this one."
    )


def _put_together(incoming: Path, listing: Listing, ready: Path) -> None:
    with new_folder(ready) as folder:
        for name, content in listing.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if content.size:
                link_or_copy(str(incoming / content.digest), str(folder / name))
            else:
                (folder / name).touch()
    remove_folder(incoming)
    for name, content in listing.items():  # Only now, since a file's ctime changes with its number of links.
        remember_digest(ready / name, content.digest)


def _take_apart(ready: Path, intact: Listing, incoming: Path) -> None:
    incoming.mkdir(exist_ok=True)
    for name, content in intact.items():
        rename(ready / name, incoming / content.digest)
    remove_folder(ready)


def differing_files(folder: Path, listing: Listing, what: str) -> list[str]:
    """The names of those that `folder` lacks, or has with other contents."""
    if sum(content.size for content in listing.values()) >= SLOW_TO_HASH_BYTES:
        log.info("Checking this machine's copy of %s", what)

    def is_intact(path: Path, content: Content) -> bool:
        return path.is_file() and path.stat().st_size == content.size and file_digest(path) == content.digest

    return [name for name, content in listing.items() if not is_intact(folder / name, content)]


def require_space(needed_bytes: int, folder: Path, what: str, advice: str) -> None:
    free_bytes = free_space(folder)
    if needed_bytes and needed_bytes + SPARE_DISK_BYTES > free_bytes:
        raise InputError(
            f"Receiving {what} needs {size(needed_bytes + SPARE_DISK_BYTES)} in {folder}, "
            f"which has {size(free_bytes)} free. {advice}"
        )
