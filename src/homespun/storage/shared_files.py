"""A set of named files that one machine gives to another: how it is described, and where the receiver keeps it.

The description holds the digest of a listing, and the listing holds the digest of each file. So a few bytes vouch for
any number of files.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from homespun.errors import InputError
from homespun.storage.cache import cache_entry
from homespun.storage.files import cache_folder

RECEIVED = "received"  # the kind of cache entry

MAX_LISTING_BYTES = 2**28  # It is held in memory. This is room for about two million files.
MAX_NAME_BYTES = 200  # of a whole name, with its folders
# These have a meaning in a path on some system, or cannot be in one.
FORBIDDEN_CHARACTERS = re.compile(r'[\\:*?"<>|]')
WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
WINDOWS_SHORT_NAME = re.compile(r"[^.]{1,6}~\d+(\.[^.]{1,3})?")  # It may be a second name of another file.

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # SHA-256
Size = Annotated[int, Field(ge=0, lt=2**60)]


class Content(NamedTuple):
    digest: Digest
    size: Size


Listing = dict[str, Content]  # by name, with `/` after each folder
LISTING = TypeAdapter(Listing)


def content_of(data: bytes) -> Content:
    return Content(hashlib.sha256(data).hexdigest(), len(data))


class SharedFiles(BaseModel):
    model_config = ConfigDict(frozen=True)

    digest: Digest  # of the listing
    listing_bytes: int = Field(gt=0, le=MAX_LISTING_BYTES)
    count: Size
    total_bytes: Size

    @property
    def entry(self) -> Path:
        """The receiver's entry in the cache, which may not exist yet. From now on it counts as in use."""
        return cache_entry(RECEIVED, self.digest)

    def find(self) -> Path | None:
        """The folder that holds the files, if all of them have been received."""
        ready = self.entry / "ready"
        return ready if ready.is_dir() else None

    def read_listing(self, data: bytes) -> Listing:
        """It must be as it was announced, and all its names must be safe to write."""
        try:
            listing = LISTING.validate_json(data)
        except ValidationError:
            raise InputError("The other machine sent a list of files that cannot be read.") from None
        if len(listing) != self.count or sum(content.size for content in listing.values()) != self.total_bytes:
            raise InputError("The other machine listed other files than it had announced.")
        require_portable(listing)
        return listing


def received_folder(shared: SharedFiles) -> Path:
    """For a process that relies on another to have fetched the files."""
    folder = shared.find()
    if folder is None:
        raise InputError(
            f"Files that came from another machine are no longer in the cache, {cache_folder()}. Join the run again."
        )
    return folder


def require_portable(names: Collection[str]) -> None:
    """On every system, each name must lead to a file of its own inside the folder. Errors quote names as ASCII."""
    spellings: dict[str, str] = {}  # of each file and folder, by the form in which a Mac or Windows compares them
    for name in names:
        parts = name.split("/")
        if not (name.isprintable() and len(name.encode()) <= MAX_NAME_BYTES and all(map(_is_portable, parts))):
            raise InputError(
                f"A file named {name[:MAX_NAME_BYTES]!a} cannot go from one machine to another, "
                "because that name is not safe on every system. Rename it."
            )
        folders = ["/".join(parts[:end]) + "/" for end in range(1, len(parts))]
        for spelling in (*folders, name):
            folded = unicodedata.normalize("NFKD", spelling.removesuffix("/")).upper().casefold()
            if spellings.setdefault(folded, spelling) != spelling:
                raise InputError(
                    f"{spellings[folded]!a} and {spelling!a} cannot both go from one machine to another, "
                    "because some systems take them for one name. Rename one."
                )


def _is_portable(part: str) -> bool:
    # Windows drops a dot or a space from the end of a name. The same rule refuses `.` and `..`.
    if not part or part.endswith((".", " ")):
        return False
    return not (
        FORBIDDEN_CHARACTERS.search(part) or WINDOWS_DEVICE.fullmatch(part) or WINDOWS_SHORT_NAME.fullmatch(part)
    )
