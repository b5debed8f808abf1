"""Lines of metrics.jsonl as NumPy columns."""

import io
from typing import Any

import numpy as np

from homespun.runs.metrics import parse_records
from homespun.storage.safetensors_io import Array

Columns = dict[str, Array]  # of floats, with NaN where a row has no such number

DEVICE_KEYS = ("device_tokens", "device_seconds")  # whose columns are (rows, processes), for the most that a row has
HAS_SAMPLES = "samples"  # this column is 1 in the rows that have some
NUMBER_TYPES = {"int32": np.int32, "int64": np.int64, "double": np.float64}  # by Arrow's names
MIN_BYTES_FOR_ARROW = 2**18  # less is parsed in milliseconds, without the memory that importing pyarrow takes


def parse_columns(block: bytes) -> Columns:
    """Damaged lines are skipped, as `read_metrics` skips them."""
    columns = _parse_with_arrow(block) if len(block) >= MIN_BYTES_FOR_ARROW else None
    return columns or _parse_each_line(block)


def _parse_with_arrow(block: bytes) -> Columns | None:
    """None if any line is out of the ordinary."""
    import pyarrow as pa
    from pyarrow import json as arrow_json

    # One thread leaves the cores to the run. The system's allocator gives memory back, which Arrow's own does not.
    options = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    try:
        table = arrow_json.read_json(io.BytesIO(block), options, memory_pool=pa.system_memory_pool())
        columns = {}
        for name, chunks in zip(table.column_names, table.columns, strict=True):
            column = chunks.combine_chunks()
            if name == HAS_SAMPLES:
                columns[name] = np.where(_is_valid(column), 1.0, np.nan)
            elif name in DEVICE_KEYS:
                columns[name] = _padded(np.diff(_floats(column.offsets)), _floats(column.values))
            elif str(column.type) in NUMBER_TYPES:
                columns[name] = _floats(column)
    except (pa.ArrowException, ValueError, KeyError, AttributeError):
        return None
    return columns if "step" in columns and np.isfinite(columns["step"]).all() else None


def _floats(column: Any) -> Array:
    """From an Arrow array's buffers. Its `to_numpy` would import pandas, where that is installed."""
    values = np.frombuffer(column.buffers()[1], NUMBER_TYPES[str(column.type)], column.offset + len(column))
    return np.where(_is_valid(column), values[column.offset :], np.nan)


def _is_valid(column: Any) -> Array:
    """Arrow has a bit for each value, unless none is null, or all are."""
    if column.null_count in (0, len(column)):
        return np.full(len(column), column.null_count == 0)
    bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return bits[column.offset : column.offset + len(column)].astype(bool)


def _parse_each_line(block: bytes) -> Columns:
    records = list(parse_records(block.splitlines()))
    columns = {"step": np.empty(0)}
    for name in {name: None for record in records for name in record}:
        cells = [record.get(name) for record in records]
        if name == HAS_SAMPLES:
            columns[name] = np.array([1.0 if cell else np.nan for cell in cells])
        elif name in DEVICE_KEYS:
            lists = [cell if isinstance(cell, list) else [] for cell in cells]
            values = np.array([_number(value) for cell in lists for value in cell])
            columns[name] = _padded(np.array([len(cell) for cell in lists]), values)
        else:
            columns[name] = np.array([_number(cell) for cell in cells])
    return columns


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) else np.nan


def _padded(lengths: Array, values: Array) -> Array:
    """Lists of these lengths, whose values lie end to end, as the rows of one array."""
    padded = np.full((len(lengths), int(lengths.max())), np.nan)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded
