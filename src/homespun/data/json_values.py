"""The cells of rows in memory, as the JSON values that a file of the same rows would hold."""

import hashlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from homespun.data.cells import cell_text, is_null
from homespun.data.images import upright_rgb
from homespun.data.stored_rows import IMAGE_PREFIX

DIGEST_LENGTH = 24


@dataclass(frozen=True)
class JsonValues:
    """An image becomes the name of a file that is written to `image_folder`."""

    image_folder: Path

    def convert(self, value: Any) -> Any:
        """Raises ValueError, with a description of the value, if no file could hold it."""
        if isinstance(value, Enum):
            return self.convert(value.value)
        if isinstance(value, str | int):
            return value
        if isinstance(value, np.generic):
            return self.convert(_from_numpy(value))
        if is_null(value) or _is_pandas_null(value):
            return None
        if isinstance(value, float):
            return value
        if isinstance(value, Mapping):
            if value.keys() <= {"bytes", "path"} and isinstance(value.get("bytes"), bytes):  # an image of `datasets`
                return self._store_encoded(value["bytes"])
            return {str(key): self.convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return [self.convert(item) for item in value]
        if isinstance(value, Image.Image):
            return self._store_pixels(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):  # a tensor, a Series or an array of no dimensions
            return self.convert(value.tolist())
        if not _has_own_text(value):
            raise ValueError(f"a value of type {type(value).__name__}")
        return cell_text(value, "cell")

    def _store_encoded(self, content: bytes) -> str:
        name = IMAGE_PREFIX + hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]
        (self.image_folder / name).write_bytes(content)
        return name

    def _store_pixels(self, image: Image.Image) -> str:
        """PNG loses nothing. The name comes from the pixels, so that it does not depend on Pillow's version."""
        try:
            image = upright_rgb(image)
        except (OSError, ValueError) as error:
            raise ValueError(f"an image that cannot be read ({error})") from None
        digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
        path = self.image_folder / f"{IMAGE_PREFIX}{digest[:DIGEST_LENGTH]}.png"
        if not path.exists():
            image.info = {}  # such as a transparent color, which has been applied already
            image.save(path, compress_level=1)
        return path.name


def _from_numpy(value: np.generic) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # widened to a Python float, a float32 of 0.1 has digits that nobody typed
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()  # with nanoseconds, it would give an integer
    return value.item()


def _has_own_text(value: Any) -> bool:
    """As a date or a decimal has. Otherwise `str` gives the repr, which may hold the object's address."""
    return any("__str__" in vars(base) for base in type(value).__mro__ if base is not object)


def _is_pandas_null(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
