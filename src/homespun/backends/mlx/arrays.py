"""Moving arrays between NumPy and MLX."""

import math
from typing import cast

import mlx.core as mx
import numpy as np

from homespun.data.batching import Batch
from homespun.storage.direct_io import BLOCK
from homespun.storage.safetensors_io import BFLOAT16, Array


def to_numpy(array: mx.array) -> Array:
    """This evaluates the array. NumPy has no bfloat16, so that type travels as its bits."""
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(BFLOAT16)
    return np.asarray(array)


def overwrite(array: mx.array, values: Array) -> None:
    """In its own buffer, so that the values reach a graph that holds the array but has not been evaluated yet."""
    to_numpy(array)[...] = values
    assert np.array_equal(to_numpy(array), values, equal_nan=True), "NumPy was given a copy of MLX's buffer"


def shared_buffer(nbytes: int) -> Array:
    """Bytes of MLX's own memory that a file can be read into, at an address that is a multiple of BLOCK."""
    blocks = mx.zeros((nbytes // BLOCK + 2, BLOCK), mx.uint8)  # in rows, because an axis has at most 2**31 elements
    spare = np.asarray(blocks).reshape(-1)
    start = -spare.ctypes.data % BLOCK
    return spare[start : start + nbytes]


def from_shared(view: Array) -> mx.array:
    """A contiguous view of a `shared_buffer` as an array of MLX's, with no copy. It changes when the buffer does."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    assert isinstance(whole.base, memoryview)
    blocks = cast(mx.array, whole.base.obj)
    first_block, lead = divmod(view.ctypes.data - whole.ctypes.data, BLOCK)
    assert lead % view.itemsize == 0
    end_block = first_block + math.ceil((lead + view.nbytes) / BLOCK)
    values = blocks[first_block:end_block].view(getattr(mx, view.dtype.name)).flatten()
    return values[lead // view.itemsize :][: view.size].reshape(view.shape)


def packed_lengths(batch: Batch) -> tuple[int, ...]:
    """Sequences that differ in length or share prefixes lie in one row. Otherwise each is a row, and this is empty."""
    return batch.lengths if batch.shared or len(set(batch.lengths)) > 1 else ()


def as_rows(batch: Batch, per_token: Array) -> mx.array:
    """From (tokens,) to (rows, length), without the tokens that repeat a shared prefix."""
    if distinct := batch.distinct_tokens():
        return mx.array(per_token[None, distinct.indices])
    rows = 1 if packed_lengths(batch) else len(batch.lengths)
    return mx.array(per_token.reshape(rows, -1))
