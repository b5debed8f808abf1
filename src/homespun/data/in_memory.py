"""Rows that are given in memory become a JSONL file in the cache, so that everything else reads only files.

pandas, polars and datasets are never imported here: whoever has one of their objects has imported them already.
"""

import glob
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from homespun.data.json_values import JsonValues
from homespun.data.readers.files import format_of
from homespun.data.readers.hub import is_remote
from homespun.data.readers.parquet import BATCH_ROWS, without_nulls
from homespun.data.stored_rows import file_name
from homespun.errors import InputError
from homespun.storage.cache import cached, explain_full_cache
from homespun.storage.files import PARTIAL, cache_folder, native, rename

# A path, a list of rows, a data frame or a Dataset, or a list of these. The libraries' own types cannot be named.
DataLike = str | os.PathLike[str] | Sized

CACHE_KIND = "rows"
TEXTS_AS_ROWS = 'give texts as rows: [{"text": text} for text in texts]'


def holds_rows(value: Any) -> bool:
    """Whether the value of a data setting is anything but a path or a list of paths."""
    return not all(map(_is_path, value if isinstance(value, list | tuple) else [value]))


def store_rows(value: Any, setting: str, max_rows: int | None = None, skip_bad_rows: bool = False) -> list[str]:
    """The entries of the setting, with a file's path in the place of each collection of rows."""
    is_list = isinstance(value, list | tuple)
    has_sources = is_list and all(_is_path(item) or _is_collection(item) for item in value)
    paths = []
    for index, entry in enumerate(value if has_sources else [value]):
        source = f"{setting}[{index}]" if has_sources else setting
        if not _is_path(entry):
            entry = _store(islice(_rows_of(entry, source), max_rows), source, skip_bad_rows)
        paths.append(entry)
    return paths


def refuse_texts(value: Any, setting: str) -> None:
    """Strings are paths. Whoever took them for texts needs more help than to hear that a file does not exist."""
    entries = value if isinstance(value, list | tuple) else [value]
    texts = [entry for entry in entries if isinstance(entry, str) and not _may_be_path(entry)]
    if len(texts) > 1 or any(" " in text or "\n" in text for text in texts):
        raise InputError(
            f"{setting}: {texts[0][:60]!r} does not exist. A string is taken for a path. In Python, {TEXTS_AS_ROWS}."
        )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _may_be_path(entry: str) -> bool:
    if is_remote(entry) or format_of(Path(entry)):
        return True
    path = os.path.expanduser(native(entry))
    return os.path.lexists(path) or ("\0" not in path and any(glob.iglob(path, recursive=True)))


def _is_collection(value: Any) -> bool:
    """As opposed to a row. A DatasetDict is a dict, and is meant as a collection."""
    if isinstance(value, Mapping):
        return _is_a(value, "datasets", "DatasetDict", "IterableDatasetDict")
    return isinstance(value, Iterable) or _is_a(value, "pyarrow", "Table") or _is_a(value, "polars", "LazyFrame")


def _is_a(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def _rows_of(value: Any, source: str) -> Iterable[Any]:
    if _is_a(value, "pandas", "DataFrame"):
        return _pandas_rows(value, source)
    if _is_a(value, "datasets", "Dataset"):
        return _dataset_rows(value)
    if _is_a(value, "polars", "DataFrame"):
        float32_columns = [name for name, dtype in value.schema.items() if str(dtype) == "Float32"]
        return _columnar_rows(value.iter_rows(named=True), float32_columns)
    if _is_a(value, "pyarrow", "Table"):
        rows = (row for batch in value.to_batches(BATCH_ROWS) for row in batch.to_pylist())
        return _columnar_rows(rows, [column.name for column in value.schema if column.type == "float32"])
    if isinstance(value, Iterable) and isinstance(value, Sized) and not isinstance(value, Mapping | set | bytes):
        _refuse_bare_chat(value, source)
        return value
    raise InputError(f"{source} {_why_not_rows(value, source)}.")


def _why_not_rows(value: Any, source: str) -> str:
    kind = type(value).__name__
    if _is_a(value, "datasets", "DatasetDict", "IterableDatasetDict"):
        example = str(next(iter(value), "train"))
        return f"is a dict of splits: {', '.join(map(str, value))}. Give one of them, as in dataset[{example!r}]"
    if _is_a(value, "polars", "LazyFrame"):
        return "is a LazyFrame. Give the result of its collect()"
    if isinstance(value, Mapping):
        return "is one dict. Give a list with a dict for each row, or make a data frame of its columns"
    if isinstance(value, Iterable) and not isinstance(value, Sized):
        return (
            f"is a stream ({kind}), which may never end or may not repeat. "
            "Give list(rows), or list(itertools.islice(rows, N)) for the first N"
        )
    return f"cannot be of type {kind}. Give a path, a list of dicts, a data frame or a Dataset"


def _refuse_bare_chat(rows: Iterable[Any], source: str) -> None:
    first = next(iter(rows), None)
    if isinstance(first, Mapping) and first.keys() == {"role", "content"}:
        raise InputError(f'{source} is a list of messages. Give each chat as a row: {{"messages": chat}}.')


def _pandas_rows(frame: Any, source: str) -> Iterator[dict[Any, Any]]:
    """An index with a name, as `set_index` makes, is a column too. Any other only labels the rows."""
    columns = list(frame.items())
    for name in frame.index.names:
        if name is not None and name not in frame.columns:
            columns.append((name, frame.index.get_level_values(name).to_series()))
    names = [name for name, _ in columns]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{source} has two columns named {name!r}. Drop or rename one.")
    for cells in zip(*(_pandas_cells(column) for _, column in columns), strict=True):
        yield dict(zip(names, cells, strict=True))


def _pandas_cells(column: Any) -> Iterable[Any]:
    """One empty cell makes pandas turn a column of integers into floats, and the answer 3 would become 3.0."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f" and column.hasnans:
        column = column.convert_dtypes()
    return column.array  # unlike the column itself, this gives a float32 as one


def _dataset_rows(dataset: Any) -> Iterable[Any]:
    if dataset.format["type"] == "custom":  # the rows are what the user's transform makes of them
        return dataset
    dataset = dataset.with_format(None, dataset.format["columns"], dataset.format["output_all_columns"])
    float32_columns = []
    for name, feature in dataset.features.items():
        if _is_a(feature, "datasets", "Image"):  # its bytes are stored as they are, which is faster and smaller
            dataset = dataset.cast_column(name, type(feature)(decode=False))
        elif getattr(feature, "dtype", None) == "float32":
            float32_columns.append(name)
    return _columnar_rows(dataset, float32_columns)


def _columnar_rows(rows: Iterable[dict[str, Any]], float32_columns: Collection[str]) -> Iterator[dict[str, Any]]:
    """These tables pad each nested object with the keys of all others, and widen a float32, as Parquet does."""
    for row in rows:
        cells = {name: without_nulls(value) for name, value in row.items()}
        for name in float32_columns:
            if cells.get(name) is not None:
                cells[name] = np.float32(cells[name])
        yield cells


def _store(rows: Iterable[Any], source: str, skip_bad_rows: bool) -> str:
    """The rows are read only once, so they are written before it is known whether the cache has them."""
    parent = cache_folder() / CACHE_KIND
    with explain_full_cache():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=parent) as temporary:
            scratch = Path(temporary)
            digest = _write_rows(rows, source, skip_bad_rows, scratch / "rows")
            name = file_name(source, digest)
            rename(scratch / "rows", scratch / name)

            def move_in(folder: Path) -> None:
                for path in list(scratch.iterdir()):
                    rename(path, folder / path.name)

            return str(cached(CACHE_KIND, (source, digest), move_in) / name)


def _write_rows(rows: Iterable[Any], source: str, skip_bad_rows: bool, path: Path) -> str:
    """Row N is line N. Returns the file's digest, which covers the images through their names."""
    values = JsonValues(image_folder=path.parent)
    digest = hashlib.sha256()
    number = 0
    with path.open("wb") as file:
        for number, row in enumerate(rows, start=1):
            try:
                fields = _fields_of(row, values)
            except ValueError as error:
                if not skip_bad_rows:
                    raise InputError(f"row {number} of {source}: {error}.") from None
                fields = None  # the reader counts it as malformed
            line = _encode(fields)
            file.write(line)
            digest.update(line)
    if number == 0:
        raise InputError(f"{source} has no rows.")
    return digest.hexdigest()


def _fields_of(row: Any, values: JsonValues) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        advice = f"To train on text, {TEXTS_AS_ROWS}" if isinstance(row, str) else "A row is a dict of its columns"
        raise ValueError(f"it is of type {type(row).__name__}, and not a dict. {advice}")
    fields = {}
    for name, value in row.items():
        try:
            fields[str(name)] = values.convert(value)
        except RecursionError:
            raise ValueError(f"`{name}` contains itself, or is nested too deeply") from None
        except ValueError as error:
            raise ValueError(f"`{name}` holds {error}. Convert it, or leave that column out") from None
    return fields


def _encode(fields: dict[str, Any] | None) -> bytes:
    """A lone surrogate has no UTF-8. It is written as JSON's escape, for the reader to report."""
    return (json.dumps(fields, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
