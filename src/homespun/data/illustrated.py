"""Giving a chat's images their tokens."""

import contextlib
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from homespun.data.batches import Picture
from homespun.data.cache import cached
from homespun.data.formats import image_paths
from homespun.data.images import Sizing, measure
from homespun.data.rows import Reading, Tally, read_rows
from homespun.data.sources import content_key
from homespun.data.template import ChatTemplate
from homespun.errors import InputError
from homespun.files import read_json, write_json
from homespun.tensors import Array

SHRINK = 0.85  # of the pixels, for each try at fitting seq_len


def locate(name: str, folder: Path) -> str:
    """Beside the data file, or else from the current folder."""
    spellings = (Path(name).expanduser(), Path(*PureWindowsPath(name).parts))
    places = [home / path for home in (folder, Path()) for path in spellings]
    return str(next((place for place in places if place.is_file()), places[0]).absolute())


def image_files(files: Sequence[Path], reading: Reading) -> list[Path]:
    """Every image that the rows name. What is wrong with a row is reported when it is tokenized."""

    def build(folder: Path) -> None:
        named = []
        for path, _, fields in read_rows(files, reading, Tally(skip_bad_rows=True)):
            with contextlib.suppress(ValueError):
                named += [(name, files.index(path)) for name in image_paths(fields or {})]
        write_json(folder / "names.json", {"names": named})

    names = read_json(cached("image-names", (content_key(files), reading), build) / "names.json")["names"]
    return [Path(locate(name, files[place].parent)) for name, place in names]


def illustrate(
    ids: Array, paths: Sequence[str], template: ChatTemplate, sizing: Sizing | None, room: int | None = None
) -> tuple[Array, Array, tuple[Picture, ...], bool]:
    """The tokens with each placeholder replaced by its image's, how many each old token became, the pictures, and
    whether they were made smaller so that all fits in `room`."""
    if sizing is None:
        raise InputError("There are images, and this model reads only text.")
    slots, placeholder = np.flatnonzero(ids == sizing.token), template.vocabulary.decode([sizing.token], special=True)
    if len(slots) != len(paths):
        raise InputError("The chat template has no place for images, so the model would not see them.")
    sizes, most = list(map(measure, paths)), float(sizing.most)
    while True:
        pictures = tuple(sizing.fit(path, *size, most) for path, size in zip(paths, sizes, strict=True))
        pixels = [sizing.units(picture) * sizing.side**2 for picture in pictures]
        tokens = [template.tokenizer.encode(sizing.text(picture, placeholder)).ids for picture in pictures]
        if not room or len(ids) + sum(map(len, tokens)) - len(slots) <= room or most <= sizing.least:
            break
        most = max(min(most, max(pixels)) * SHRINK, sizing.least)
    counts = np.ones(len(ids), int)
    counts[slots] = list(map(len, tokens))
    expanded = np.repeat(ids, counts)
    expanded[expanded == sizing.token] = np.concatenate(tokens)
    return expanded, counts, pictures, most < sizing.most
