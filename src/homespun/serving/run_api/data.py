"""A page of a run's data, read from the tokens that it trains on. Nothing is tokenized or downloaded for it."""

import shlex
import threading

from homespun.commands.previewing import decode_example
from homespun.data.dataset import PreviewRow
from homespun.data.kinds import kind_named
from homespun.data.readers.hub import is_remote
from homespun.data.stored_rows import source_name
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.runs.datasets import StoredDataset, describe_datasets, read_datasets
from homespun.runs.folder import RunFolder
from homespun.serving.run_api.files import stamp
from homespun.serving.run_api.shapes import DataExample, DataPage, DataRow, DroppedRow
from homespun.storage.cache import NotCached, only_cached
from homespun.training.datasets import stored_datasets

MAX_SHOWN_TOKENS = 2**14  # of one example


class DataReader:
    """It serves one request at a time, and keeps the tokenizer of one run, which can take 100 MB."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._run: object = None
        self._opened: tuple[dict[str, StoredDataset], Tokenizer] | None = None

    def page(self, folder: RunFolder, split: str, offset: int, limit: int) -> DataPage:
        with self._lock:
            run = (folder.path, stamp(folder.path / "run.json", folder.datasets))
            if self._opened is None or run != self._run:
                self._opened = None  # so that two tokenizers are never held
                try:
                    self._opened = (_datasets_of(folder), folder.tokenizer())
                except InputError as error:
                    return DataPage(message=str(error))
                self._run = run
            splits, tokenizer = self._opened
            if split not in splits:
                return DataPage(message="This kind of data cannot be shown here.")
            return _page(folder, splits[split], tokenizer, offset, limit)


def _datasets_of(folder: RunFolder) -> dict[str, StoredDataset]:
    if folder.datasets.exists():
        return read_datasets(folder)
    if not folder.metrics.exists():
        raise InputError("The run has not begun to train yet.")

    # An earlier release did not record where the tokens are. They are found through the data files, unless that could
    # mean a download, or running code that the run names.
    manifest = folder.manifest()
    settings = manifest.settings
    has_code = settings.get("attention_code") or settings.get("trust_remote_code") or "auto_map" in manifest.config
    if has_code or any(map(is_remote, [*settings["data"], *settings["val_data"]])):
        raise InputError(f"An earlier release trained this run. To see its data, run: {_preview_command(folder)}")
    try:
        with only_cached():
            datasets = stored_datasets(folder)
    except NotCached:
        raise InputError(_not_cached(folder)) from None
    return describe_datasets(kind_named(manifest.data_kind), datasets.train, datasets.val)


def _page(folder: RunFolder, dataset: StoredDataset, tokenizer: Tokenizer, offset: int, limit: int) -> DataPage:
    """What became of the rows is told even if their tokens are gone."""
    is_cached = dataset.is_cached()
    rows = [
        DataRow(number, [_example(example, tokenizer) for example in examples])
        for number, examples in enumerate(dataset.read(offset, limit) if is_cached else [], start=offset + 1)
    ]
    stats = dataset.row_stats
    return DataPage(
        message=None if is_cached else _not_cached(folder),
        kind=dataset.kind,
        total=dataset.rows if is_cached else 0,
        offset=offset,
        rows=rows,
        read=stats["read"],
        dropped=stats["dropped"],
        cut=stats["cut"],
        tokens=dataset.tokens,
        trained_tokens=dataset.trained_tokens,
        reasons=stats["reasons"],
        dropped_rows=[
            DroppedRow(source_name(place["file"]), place["line"], place["reason"]) for place in stats["places"]
        ],
    )


def _example(row: PreviewRow, tokenizer: Tokenizer) -> DataExample:
    shown = PreviewRow(row.ids[:MAX_SHOWN_TOKENS], row.trained[:MAX_SHOWN_TOKENS])
    return DataExample(
        pieces=decode_example(shown, tokenizer).pieces,
        tokens=len(row.ids),
        trained_tokens=sum(row.trained),
        label=row.label,
        hidden_tokens=len(row.ids) - len(shown.ids),
    )


def _not_cached(folder: RunFolder) -> str:
    return (
        "The run's tokens are not in this machine's cache, and the page never tokenizes. "
        f"To tokenize its data again and see it, run: {_preview_command(folder)}"
    )


def _preview_command(folder: RunFolder) -> str:
    return f"homespun preview --config {shlex.quote(str(folder.path / 'config.yaml'))}"
