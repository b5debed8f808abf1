"""Reading a GGUF export back for its check, some rows at a time."""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from homespun.exporters.gguf_architectures import find_architecture
from homespun.exporters.gguf_file import GGUF_NAME, TENSOR_TYPES
from homespun.exporters.gguf_tensors import tensor_layouts
from homespun.loading.pretrained import Pretrained
from homespun.model.spec import ModelSpec
from homespun.storage.direct_io import Extent
from homespun.storage.row_blocks import ALL_ROWS, NO_ROWS
from homespun.storage.safetensors_io import BFLOAT16, Array

# The types that NumPy reads as they are.
DTYPES = {TENSOR_TYPES[dtype.name]: dtype for dtype in (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)}
ARRAY_HEADER = struct.Struct("<IQ")  # of an array in the metadata: the type of its items, and their count


class StoredTensor(NamedTuple):
    extent: Extent  # for a type that NumPy lacks, it is of bytes
    type: gguf.GGMLQuantizationType
    dims: tuple[int, ...]

    @property
    def weights(self) -> int:
        return math.prod(self.dims)


class GgufTensors(Mapping[str, Array]):
    """The tensors of a model's GGUF export, under their Hugging Face names."""

    def __init__(self, model: Pretrained, folder: Path) -> None:
        config = model.model_spec.config
        path = folder / GGUF_NAME
        self._specs = ModelSpec(config).plain
        self._layouts = tensor_layouts(config, find_architecture(model))
        self.paths = dict.fromkeys(self._layouts, path)
        self._stored = stored_tensors(path)

    def extent(self, name: str) -> Extent | None:
        layout = self._layouts[name]
        stored = self._stored[layout.names[0]]
        if layout.changes_values or stored.type not in DTYPES:
            return None
        return stored.extent._replace(dtype=DTYPES[stored.type], dims=self._specs[name].dims)

    def read(self, name: str, rows: slice) -> Array:
        dims = self._specs[name].dims
        if rows == ALL_ROWS:
            whole = np.empty(dims, self._dtype(name))
            for block in self.row_blocks(name):
                whole[block] = self.dequantized(name, block)
            return whole
        if rows == NO_ROWS:
            return np.empty((0, *dims[1:]), self._dtype(name))
        block = self._layouts[name].covering(rows)
        values = self.dequantized(name, block)
        return values[rows.start - block.start : rows.stop - block.start].astype(self._dtype(name))

    def row_blocks(self, name: str) -> list[slice]:
        return self._layouts[name].row_blocks(self._specs[name].dims)

    def dequantized(self, name: str, rows: slice) -> Array:
        """One of `row_blocks`, in float32."""
        layout = self._layouts[name].of_rows(rows)
        stored = [self._stored[part] for part in layout.names]
        parts = [gguf.dequantize(tensor.extent.read(rows), tensor.type) for tensor in stored]
        return layout.from_file(parts, (-1, *self._specs[name].dims[1:]))

    def __getitem__(self, name: str) -> Array:
        return self.read(name, ALL_ROWS)

    def __contains__(self, name: object) -> bool:
        return name in self._layouts

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def _dtype(self, name: str) -> np.dtype[Any]:
        """For a quantized type it is float16, which is far finer."""
        stored = self._stored[self._layouts[name].names[0]]
        return DTYPES.get(stored.type, np.dtype(np.float16))


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """The reader serves only to find them, since the pages that it maps would count as the process's memory."""
    return {
        tensor.name: StoredTensor(
            extent=Extent(path, tensor.data_offset, tensor.data.dtype, tensor.data.shape),
            type=tensor.tensor_type,
            dims=tuple(tensor.shape[::-1].tolist()),
        )
        for tensor in _ReaderWithoutArrays(path).tensors
    }


def bits_per_weight(folder: Path) -> float:
    tensors = stored_tensors(folder / GGUF_NAME).values()
    return 8 * sum(tensor.extent.nbytes for tensor in tensors) / sum(tensor.weights for tensor in tensors)


class _ReaderWithoutArrays(gguf.GGUFReader):  # type: ignore[misc]
    """gguf's own reader keeps 2 kB for each token of the vocabulary, and more for its merges."""

    def _get_field_parts(self, offset: int, value_type: int) -> Any:
        if value_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, value_type)
        item_type, count = ARRAY_HEADER.unpack_from(self.data, offset)
        size = ARRAY_HEADER.size
        for _ in range(count):
            item_size, *_ = self._get_field_parts(offset + size, item_type)
            size += item_size
        return size, [], [], [gguf.GGUFValueType.ARRAY]
