"""Giving another machine a job's data as it was tokenized and split, so that it needs none of the data files."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from homespun.cluster.transfer import Offer, Source
from homespun.data.chat import RECORDS_FILE, TOKEN_DTYPE
from homespun.data.dataset import Dataset
from homespun.errors import InputError
from homespun.runs.datasets import CHAT_TYPES, StoredDataset
from homespun.storage.cache import cached
from homespun.storage.checksums import CHECKSUMS_FILE, is_intact
from homespun.storage.files import link_or_copy, read_json, write_json
from homespun.storage.shared_files import SharedFiles, received_folder
from homespun.training.job import Job

METADATA = "metadata.json"
TOKENS = "tokens.bin"
# With METADATA, which names the images by their paths, these are all the files of tokenized data in the cache.
PORTABLE_FILES = {"text": (TOKENS, "lengths.bin"), "chats": (TOKENS, "index.bin", RECORDS_FILE)}
TEXT_DTYPES = ("<u2", "<u4")
TOKENS_AT_ONCE = 2**24


class SharedDataset(BaseModel):
    """A training or validation set. The two have the same files, unless the run has `val_data`."""

    stored: StoredDataset
    files: SharedFiles
    images: SharedFiles | None  # each is named by its number in `_image_paths`

    def fetch(self, source: Source, what: str) -> None:
        source.fetch(self.files, what)
        if self.images:
            source.fetch(self.images, f"the images of {what}")

    def open(self, vocab_size: int) -> Dataset:
        """Once it is fetched. It becomes an entry of the cache like one that was tokenized here."""
        stored = self.stored
        if not (stored.kind in CHAT_TYPES or (stored.kind == "text" and stored.dtype in TEXT_DTYPES)):
            raise InputError(f"The other machine sent a kind of data that is unknown here: {stored.kind!r:.40}.")
        images = received_folder(self.images) if self.images else None
        dtype = np.dtype(stored.dtype) if stored.kind == "text" else TOKEN_DTYPE

        def build(folder: Path) -> None:
            received = received_folder(self.files)
            _require_intact(received, PORTABLE_FILES[stored.cache_kind])
            _require_embedded(received / TOKENS, dtype, vocab_size)
            for name in PORTABLE_FILES[stored.cache_kind]:
                link_or_copy(str(received / name), str(folder / name))
            write_json(folder / METADATA, _with_images_in(images, read_json(received / METADATA)))

        key = ("received", self.files.digest, str(images), dtype.str, vocab_size)
        ready = cached(stored.cache_kind, key, build)
        return replace(stored, entry=ready.parent.name).open()


def share_datasets(job: Job, offer: Offer) -> tuple[SharedDataset, SharedDataset]:
    """The training set and the validation set."""
    train, val = _describe(job, job.train), _describe(job, job.val)
    shared = _share(train, offer)
    return shared, shared.model_copy(update={"stored": val}) if val.folder == train.folder else _share(val, offer)


def _describe(job: Job, dataset: Dataset) -> StoredDataset:
    stored = StoredDataset.of(dataset, job.data_kind)
    if stored is None:
        raise InputError(f"{job.data_kind.name} data cannot be sent to another machine. Copy it, and use --hosts.")
    # The notes on dropped rows name files, and a name that is not valid UTF-8 could not be sent.
    row_stats = json.dumps(stored.row_stats, ensure_ascii=False).encode(errors="replace")
    return replace(stored, row_stats=json.loads(row_stats))


def _share(stored: StoredDataset, offer: Offer) -> SharedDataset:
    names = (*PORTABLE_FILES[stored.cache_kind], METADATA, CHECKSUMS_FILE)
    paths = _image_paths(read_json(stored.folder / METADATA))
    return SharedDataset(
        stored=stored,
        files=offer.add({name: stored.folder / name for name in names}),
        images=offer.add({str(number): Path(path) for number, path in enumerate(paths)}) if paths else None,
    )


def _image_paths(metadata: dict[str, Any]) -> list[str]:
    """Each of them once, in the order of the chats."""
    return list(dict.fromkeys(path for _, images in metadata.get("image_refs", ()) for path, _, _ in images))


def _with_images_in(folder: Path | None, metadata: dict[str, Any]) -> dict[str, Any]:
    """The other machine's paths must never be opened here, whatever it has sent."""
    numbers = {path: number for number, path in enumerate(_image_paths(metadata))}
    if not numbers:
        return metadata
    if folder is None:
        raise InputError("The other machine sent chats without their images.")
    image_refs = [
        (start, [(str(folder.absolute() / str(numbers[path])), rows, columns) for path, rows, columns in images])
        for start, images in metadata["image_refs"]
    ]
    return metadata | {"image_refs": image_refs}


def _require_intact(received: Path, names: tuple[str, ...]) -> None:
    """The cache's entry is a link to these files. If it is rebuilt because it was damaged, then so are they."""
    checked = read_json(received / CHECKSUMS_FILE)
    if checked.keys() != {*names, METADATA} or not is_intact(received):
        raise InputError(f"The data in {received} is damaged. Delete that folder, and join again.")


def _require_embedded(path: Path, dtype: np.dtype[Any], vocab_size: int) -> None:
    """A kernel looks a token up without checking it, so one beyond the vocabulary would reach into other memory."""
    with path.open("rb") as file:
        while (tokens := np.fromfile(file, dtype, TOKENS_AT_ONCE)).size:
            largest = max(int(tokens.max()), ~int(tokens.min()))  # a chat's untrained tokens are stored as complements
            if largest >= vocab_size:
                raise InputError(f"The other machine sent the token {largest}, and its model has {vocab_size} tokens.")
