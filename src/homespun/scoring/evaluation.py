"""`homespun eval`: choosing the way to score from what was given."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from homespun.backends.engine import Engine
from homespun.cluster.parallel import SingleDevice
from homespun.data.dataset import DatasetOptions, require_rows
from homespun.data.kinds import PREFERRED, detect_kind
from homespun.data.media import has_images
from homespun.data.readers.hub import local_files
from homespun.data.readers.rows import ReadOptions, RowStats, read_rows
from homespun.data.selection import usable_files
from homespun.errors import InputError
from homespun.hardware.devices import installed
from homespun.inference.generator import Generator
from homespun.inference.loading import load_engine
from homespun.loading.pretrained import Pretrained
from homespun.loading.towers import has_unloaded_tower, with_tower
from homespun.loading.vocabulary import require_data_embedded
from homespun.results import readable
from homespun.scoring.choices import holds_questions, read_questions, score_questions
from homespun.scoring.loglikelihood import LoglikelihoodScorer, require_finite
from homespun.scoring.perplexity import Scores, score_data
from homespun.settings.schema import Settings

log = logging.getLogger(__name__)

SAMPLE_ROWS = 20  # of each file, in which the run's columns are looked for


@readable
@dataclass(frozen=True)
class TaskScores:
    tasks: dict[str, dict[str, float]]  # lm-eval's metrics for each task
    acc: float | None  # the mean over those of the tasks asked for that have this metric
    acc_norm: float | None


def evaluate_data(model: Pretrained, settings: Settings, run_columns: Sequence[str] = ()) -> Scores:
    """Score the files in `settings.data`: multiple-choice questions, or any kind of data that can be trained on.

    `run_columns` is the `columns` setting that the model was trained with. It is used if the files have those columns.
    """
    files = local_files(settings.data, tokens=settings.val_tokens)
    read_options = ReadOptions.of(settings)
    if run_columns:
        as_in_training = ReadOptions.of(settings.replace(columns=list(run_columns)))
        if _columns_fit(files, as_in_training):
            log.info("Reading the data with the run's --columns %s", ",".join(run_columns))
            read_options = as_in_training
    # The data is read before the model is loaded, so that a bad file is reported at once.
    if holds_questions(files, read_options):
        questions = read_questions(files, read_options)
        return score_questions(_load_scorer(model, settings), questions)

    files = usable_files(settings.data, read_options, tokens=settings.val_tokens)
    data_kind = detect_kind(files, read_options)
    if PREFERRED.reads(data_kind.name):
        log.info("This is preference data, so its chosen or good answers are scored.")
        data_kind = PREFERRED
    if has_unloaded_tower(model) and data_kind.uses_chat_template and has_images(files, read_options):
        model = with_tower(model)
    seq_len = _seq_len(model, settings)
    options = DatasetOptions(
        seq_len=seq_len,
        read_options=read_options,
        train_on=settings.train_on,
        stop_ids=model.stops,
        prefix=model.model_spec.prefix,
        image_grid=model.model_spec.config.image_grid,
    )
    dataset = data_kind.open(files, model.tokenizer, options)
    require_rows(dataset, "data")
    require_data_embedded(dataset, model.tokenizer, model.model_spec.config.vocab_size, "The data")
    log.info("Data: %s.", dataset.row_stats)
    engine = _load_engine(model, settings)
    if not (engine.execution.mlp_tile or engine.execution.offload):  # so there is room to gather whole sequences
        engine.execution = replace(engine.execution, row_sharing=1)
    scores = score_data(SingleDevice(engine), dataset, seq_len)
    require_finite(scores.loss)
    return scores


def evaluate_tasks(model: Pretrained, settings: Settings, tasks: Sequence[str], shots: int | None) -> TaskScores:
    if not installed("lm_eval"):
        raise InputError("--tasks needs Homespun's `lm-eval` extra: pip install '.[lm-eval]'")
    from homespun.scoring.tasks import run_tasks

    scorer = _load_scorer(model, settings)
    generator = Generator(scorer.engine, model.tokenizer, model.stops, chat=False, trained_seq_len=scorer.seq_len)
    results = run_tasks(scorer, generator, tasks, limit=settings.max_rows, shots=shots)

    # A group's results list its subtasks too, which must not count twice. A file's results go by its task's name.
    asked_for = [results[task] for task in tasks if task in results]
    if not asked_for:
        asked_for = list(results.values())
    return TaskScores(tasks=results, acc=_mean(asked_for, "acc"), acc_norm=_mean(asked_for, "acc_norm"))


def _columns_fit(files: Sequence[Path], read_options: ReadOptions) -> bool:
    """Multiple-choice questions keep their own columns, even if those have the same names."""
    sample = read_options._replace(skip_bad_rows=True, max_rows=SAMPLE_ROWS)
    try:
        rows = read_rows(files, sample, RowStats(skip_bad_rows=True))  # it skips the rows that lack a column
        return any(row.fields is not None and "choices" not in row.fields for row in rows)
    except InputError:  # if the files are at fault, reading them without the columns says so
        return False


def _load_scorer(model: Pretrained, settings: Settings) -> LoglikelihoodScorer:
    engine = _load_engine(model, settings)
    return LoglikelihoodScorer(engine=engine, tokenizer=model.tokenizer, seq_len=_seq_len(model, settings))


def _load_engine(model: Pretrained, settings: Settings) -> Engine:
    seq_len = _seq_len(model, settings)
    return load_engine(model, settings.device, settings.precision, seq_len, settings.memory_limit, settings.offload)


def _seq_len(model: Pretrained, settings: Settings) -> int:
    return settings.seq_len or model.seq_len


def _mean(results: Sequence[dict[str, float]], metric: str) -> float | None:
    values = [metrics[metric] for metrics in results if metric in metrics]
    return sum(values) / len(values) if values else None
