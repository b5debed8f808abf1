"""How much of a fine-tune's gain a quantized export keeps: the base, the run and the export score the same rows."""

import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from homespun.backends.release import frees_memory
from homespun.comparing.gain_summary import summarize
from homespun.data.batching import IGNORE_INDEX, Example
from homespun.data.dataset import Dataset
from homespun.data.preference_datasets import LabelledDataset, PairDataset
from homespun.data.readers.hub import is_remote
from homespun.errors import InputError
from homespun.exporters.report import Gain
from homespun.hardware.devices import Device
from homespun.inference.loading import base_files, disk_shortage, load_planned
from homespun.loading.pretrained import Pretrained
from homespun.offload.grouping import groups_within
from homespun.planning.inference import PASS_TOKENS, InferencePlanner
from homespun.planning.memory import SCORING_TOKENS
from homespun.runs.folder import RunFolder
from homespun.scoring.loglikelihood import LoglikelihoodScorer
from homespun.selftest.trial import Trial
from homespun.selftest.verdicts import without_failed_paths
from homespun.storage.cache import NotCached, only_cached
from homespun.storage.direct_io import DiskError
from homespun.storage.safetensors_io import Array
from homespun.training.datasets import Datasets, stored_datasets, stored_files
from homespun.units import size

log = logging.getLogger(__name__)

MAX_TOKENS = 2**15
MAX_SECONDS = 30  # for the export's scores. The two other models then score as many rows as it did
MAX_BYTES_TO_TOKENIZE = 10**8  # of a run's data, if its tokens have left the cache


class Answer(NamedTuple):
    example: Example
    is_preferred: bool  # False for a rejected or a bad answer

    @property
    def targets(self) -> int:
        return int((self.example.targets != IGNORE_INDEX).sum())


Row = list[Answer]  # a pair has two answers, and any other row has one


def measure_gain(model: Pretrained, export: Pretrained, folder: Path, device: Device, offload: str) -> Gain | None:
    """None unless `model` is a run. `export` is read from its own files, and `folder` takes temporary ones."""
    run = RunFolder.find(model.path)
    if run is None:
        return None
    try:
        gain = _measure(run, model, export, _Scorer(folder, device, offload))
    except (InputError, DiskError) as error:  # the export is whole, and is worth more than this report
        gain = Gain(f"What quantizing cost was not measured. {error}")
    log.log(logging.WARNING if gain.is_poor else logging.INFO, "%s", gain.summary)
    return gain


def _measure(run: RunFolder, model: Pretrained, export: Pretrained, scorer: "_Scorer") -> Gain:
    data = _open_data(run)
    rows = _sample_rows(data.val)
    log.info("Measuring what quantizing cost")
    export_losses = scorer.losses(export, rows, MAX_SECONDS)
    rows = rows[: len(export_losses)]
    sides = {answer.is_preferred for row in rows for answer in row}
    if True not in sides:
        raise InputError("The rows to score have only bad answers.")
    to_terms = _margin_terms if False in sides else _loss_terms

    run_terms = to_terms(rows, scorer.losses(model, rows))
    base_terms = None
    without_base = "The run was not fine-tuned from another model, so there is no gain to keep."
    if model.open_origin:
        try:
            base_terms = to_terms(rows, scorer.losses(_open_base(model), rows))
        except InputError as error:
            log.warning("The run's base could not be scored. %s", error)
            without_base = "The base could not be scored, so the gain is not known."
    return summarize(
        measure="margin" if False in sides else "loss",
        base=base_terms,
        run=run_terms,
        export=to_terms(rows, export_losses),
        held_out=data.holds_out,
        without_base=without_base,
    )


def _open_data(run: RunFolder) -> Datasets:
    if run.manifest().data_kind == "prompts":
        raise InputError("The run's rows are prompts, which have no answer to score.")
    with suppress(NotCached), only_cached():
        return stored_datasets(run)
    # Held-out rows are found only by tokenizing all of the data.
    is_local = not any(is_remote(entry) for entry in run.manifest().settings["data"])
    if is_local:
        _, files = stored_files(run)
        if sum(path.stat().st_size for path in files.train) <= MAX_BYTES_TO_TOKENIZE:
            return stored_datasets(run)
    raise InputError("The run's tokens have left the cache, and reading all its data again would take long.")


def _open_base(model: Pretrained) -> Pretrained:
    assert model.open_origin
    base = model.base or model.open_origin()
    if not base.has_local_weights:
        raise InputError(f"The weights of {base.name} are no longer on this machine.")
    return base


def _sample_rows(data: Dataset) -> list[Row]:
    """In a shuffled order, so that those which there is time for are a fair sample."""

    def is_preferred(example: Example) -> bool:
        if isinstance(data, LabelledDataset):
            return bool(data.index["label"][example.source])
        return not (isinstance(data, PairDataset) and example.branch == 1)

    rows = [[Answer(example, is_preferred(example)) for example in examples] for examples in data.in_order(1)]
    rows = [row for row in rows if row and all(answer.targets for answer in row)]
    shuffled = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    return list(next(groups_within(shuffled, _tokens, MAX_TOKENS)))


def _tokens(row: Row) -> int:
    return sum(len(answer.example.inputs) for answer in row)


def _loss_terms(rows: Sequence[Row], losses: Sequence[list[float]]) -> Array:
    """(rows,): they add up to the loss per token, as validation computes it."""
    targets = sum(answer.targets for row in rows for answer in row)
    return np.array([sum(row_losses) for row_losses in losses]) / targets


def _margin_terms(rows: Sequence[Row], losses: Sequence[list[float]]) -> Array:
    """(rows,): they add up to the preferred answers' mean log-probability per token, less that of the others.

    Preference training often raises the loss of both kinds, so the loss alone would not show its gain.
    """
    sides = [answer.is_preferred for row in rows for answer in row]
    weights = {True: -1 / sides.count(True), False: 1 / sides.count(False)}
    terms = np.zeros(len(rows))
    for index, row in enumerate(rows):
        for answer, loss in zip(row, losses[index], strict=True):
            terms[index] += weights[answer.is_preferred] * loss / answer.targets
    return terms


@dataclass(frozen=True)
class _Scorer:
    folder: Path  # for temporary files
    device: Device
    offload: str

    @frees_memory
    def losses(self, model: Pretrained, rows: Sequence[Row], seconds: float = np.inf) -> list[list[float]]:
        """The summed loss of each answer of each row that there is time for. The model is gone afterwards."""
        seq_len = max(len(answer.example.inputs) for row in rows for answer in row)
        planner = InferencePlanner(model.model_spec, self.device, seq_len, stored_dtype=model.stored_dtype)
        execution = planner.choose(["float32"], self.offload)  # the rounding of 16 bits would blur q8_0's
        peak = planner.peak(execution)
        if peak > self.device.budget:
            raise InputError(f"That needs {size(peak)} of memory, and the budget is {size(self.device.budget)}.")

        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            files = base_files(model, None if model.base else Path(scratch))
            if shortage := disk_shortage(files, execution):
                raise InputError(f"{shortage}.")
            device = without_failed_paths(self.device, Trial.like(self.device, model.model_spec, "float32"))
            engine = load_planned(model, device, execution, peak, files)
            try:
                return list(_score_rows(LoglikelihoodScorer(engine, model.tokenizer, seq_len), rows, seconds))
            finally:
                engine.close_files()


def _score_rows(scorer: LoglikelihoodScorer, rows: Sequence[Row], seconds: float) -> Iterator[list[float]]:
    deadline = time.monotonic() + seconds
    tokens_at_once = PASS_TOKENS if scorer.engine.execution.offload.streams_weights else SCORING_TOKENS
    for group in groups_within(rows, _tokens, tokens_at_once):
        scores = iter(scorer.score([answer.example._replace(branch=0) for row in group for answer in row]))
        for row in group:
            yield [next(scores).loss for _ in row]
        if time.monotonic() > deadline:
            return
