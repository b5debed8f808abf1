"""Finding a chat's image files, and replacing each image's placeholder by its tokens."""

import contextlib
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from homespun.data.batching import ImageRef
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import image_paths
from homespun.data.image_grid import ImageGrid
from homespun.data.images import measure
from homespun.data.preferences import preferred_fields
from homespun.data.readers.files import content_key
from homespun.data.readers.rows import ReadOptions, RowStats, read_rows
from homespun.errors import InputError
from homespun.storage.cache import cached
from homespun.storage.files import cache_folder, read_json, write_json
from homespun.storage.safetensors_io import Array

# Each attempt to fit a chat into `seq_len` keeps this share of the pixels. A larger share would take more attempts, and
# a smaller one would give up more detail than is needed.
SHRINK_FACTOR = 0.85


class ExpandedTokens(NamedTuple):
    ids: Array  # (tokens after,)
    repeats: Array  # (tokens before,): how many tokens each became, which is 1 for all but the placeholders
    image_refs: tuple[ImageRef, ...]
    shrunk: bool  # whether the images were made smaller than the model's own limit asks


def locate_image(name: str, folder: Path) -> str:
    """The absolute path of an image that a row names: from the data file's `folder`, or else the current folder."""
    spellings = [Path(name).expanduser(), Path(*PureWindowsPath(name).parts)]  # the row may come from Windows
    candidates = [parent / spelling for parent in (folder, Path()) for spelling in spellings]
    for candidate in candidates:
        if candidate.is_file():
            return str(candidate.absolute())
    # It is reported as missing when it is opened, and nobody would look for it in the cache.
    expected_in = Path() if folder.is_relative_to(cache_folder()) else folder
    return str((expected_in / spellings[0]).absolute())


def image_files(files: Sequence[Path], read_options: ReadOptions) -> list[Path]:
    """Every image that the rows name. Bad rows are passed over here, and reported when they are tokenized."""

    def write_names(folder: Path) -> None:
        names = []
        for file_index, path in enumerate(files):
            for row in read_rows([path], read_options, RowStats(skip_bad_rows=True)):
                with contextlib.suppress(ValueError):
                    names += [(name, file_index) for name in image_paths(preferred_fields(row, read_options))]
        write_json(folder / "names.json", {"names": names})

    # The cache holds names rather than paths, so that it stays right when the files move.
    folder = cached("image-names", (content_key(files), read_options), write_names)
    names = read_json(folder / "names.json")["names"]
    return [Path(locate_image(name, files[file_index].parent)) for name, file_index in names]


def require_image_grid(image_grid: ImageGrid | None) -> ImageGrid:
    if image_grid is None:
        raise InputError(
            "There are images, but Homespun reads only text with this model. It gives images to Qwen2-VL, Qwen2.5-VL, "
            "Qwen3-VL, Qwen3.5, SmolVLM, and those Gemma 3 and 4 models that have a vision tower."
        )
    return image_grid


def expand_image_tokens(
    ids: Array,
    paths: Sequence[str],
    template: ChatTemplate,
    image_grid: ImageGrid,
    max_tokens: int | None = None,
) -> ExpandedTokens:
    """Replace each image's single placeholder in `ids` by all of that image's tokens.

    The images are made smaller until the result has at most `max_tokens`. If they cannot be made small enough, the
    result is longer than that.
    """
    placeholder_positions = np.flatnonzero(ids == image_grid.token_id)
    if len(placeholder_positions) != len(paths):
        raise InputError(
            "The chat template does not write a placeholder for each image, so the model would not see them. "
            "Use a template that does, such as the model's own."
        )
    text_tokens = len(ids) - len(placeholder_positions)
    sizes = {path: measure(path) for path in paths}

    max_pixels = float(image_grid.max_pixels)
    while True:
        image_refs = []
        ids_by_image = []
        for path in paths:
            height, width = sizes[path]
            image = image_grid.fit(path, height, width, max_pixels)
            image_refs.append(image)
            ids_by_image.append(template.backend.encode(image_grid.expand_placeholder(image, template.spell)).ids)
        image_lengths = [len(image_ids) for image_ids in ids_by_image]

        fits = max_tokens is None or text_tokens + sum(image_lengths) <= max_tokens
        if fits or max_pixels <= image_grid.min_pixels:
            break
        # Shrink from the largest image's real size, which may be far below the limit.
        largest = max(image_grid.units(image) for image in image_refs) * image_grid.unit_side**2
        max_pixels = max(min(max_pixels, largest) * SHRINK_FACTOR, image_grid.min_pixels)

    repeats = np.ones(len(ids), int)
    repeats[placeholder_positions] = image_lengths
    expanded = np.repeat(ids, repeats)
    expanded[expanded == image_grid.token_id] = np.concatenate(ids_by_image)
    return ExpandedTokens(
        ids=expanded, repeats=repeats, image_refs=tuple(image_refs), shrunk=max_pixels < image_grid.max_pixels
    )
