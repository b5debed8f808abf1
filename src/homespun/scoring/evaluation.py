"""`homespun eval`: choosing the way to score from what was given."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from homespun.cluster.teams import Team
from homespun.data.datasets import holds_chats, open_dataset, require_rows
from homespun.data.remote import local_files
from homespun.data.rows import Reading
from homespun.errors import InputError
from homespun.machine.devices import installed
from homespun.planning.inference import load_engine
from homespun.runs.models import Model
from homespun.sampling import Speaker
from homespun.scoring.choices import Judge, holds_questions, read_questions, score_questions
from homespun.scoring.perplexity import Scores, score_data
from homespun.settings.schema import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskScores:
    tasks: dict[str, dict[str, float]]  # lm-eval's metrics for each
    acc: float | None  # the mean over the tasks asked for that have it
    acc_norm: float | None


def evaluate_data(model: Model, settings: Settings) -> Scores:
    files, reading = local_files(settings.data, tokens=settings.val_tokens), Reading.of(settings)
    if holds_questions(files, reading):
        questions = read_questions(files, reading)
        return score_questions(_judge(model, settings), questions)
    chat = holds_chats(files, reading)
    dataset = open_dataset(
        files, model.vocabulary, settings, chat, model.stops, model.network.prefix, model.network.shape.sizing
    )
    log.info("Data: %s.", require_rows(dataset, "data").tally)
    return score_data(Team(_judge(model, settings).engine), dataset, settings.seq_len)


def evaluate_tasks(model: Model, settings: Settings, tasks: Sequence[str], shots: int | None) -> TaskScores:
    if not installed("lm_eval"):
        raise InputError("tasks needs Homespun's `lm-eval` extra: pip install '.[lm-eval]'")
    from homespun.scoring.tasks import run_tasks

    judge = _judge(model, settings)
    results = run_tasks(
        judge, Speaker(judge.engine, model.vocabulary, model.stops, chat=False), tasks, settings.max_rows, shots
    )
    asked = [results[name] for name in tasks if name in results] or list(results.values())
    found = ([metrics[key] for metrics in asked if key in metrics] for key in ("acc", "acc_norm"))
    return TaskScores(results, *(sum(values) / len(values) if values else None for values in found))


def _judge(model: Model, settings: Settings) -> Judge:
    return Judge(
        load_engine(model, settings.device, settings.precision, settings.seq_len), model.vocabulary, settings.seq_len
    )
