"""The steps of `homespun compare`. Everything that can be refused is, before the first model is loaded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from homespun.comparing.answers_file import answers_path, write_answers
from homespun.comparing.contenders import Contender, with_bases
from homespun.comparing.differences import Scored, difference, pairs
from homespun.comparing.general_text import general_text_files, open_general_text
from homespun.comparing.held_out import HeldOut, read_given, read_held_out
from homespun.comparing.measuring import Measured, measure
from homespun.comparing.overlap import find_seen_rows, warn_of_seen_text
from homespun.comparing.questions import askable_rows, default_max_tokens, default_metric
from homespun.comparing.results import Comparison, ModelResult
from homespun.comparing.statistics import interval, score_bounds
from homespun.data.dataset import Dataset
from homespun.errors import HomespunError, InputError
from homespun.rewards.base import Progress, Reward, Rewards
from homespun.settings.schema import Settings
from homespun.units import counted

log = logging.getLogger(__name__)


def compare_runs(
    runs: Sequence[Contender],
    settings: Settings,
    metric: Reward | None,
    max_tokens: int | None,
    general_text: Sequence[str],
    out_path: str | Path | None,
) -> Comparison:
    """The first of `runs` gives the defaults: the held-out rows, the columns, and how the loss is computed."""
    contenders = with_bases(runs)
    first = next((run for run in runs if run.folder), runs[0])
    for contender in contenders:
        contender.answers_freely = bool(first.max_new_tokens)
    needs_references = metric is None or metric.needs_references
    if settings.data:
        data = read_given(settings, first, needs_references)
    else:
        data = read_held_out(settings, first, contenders, needs_references)

    seq_len = int(min(first.model.seq_len, *(contender.context.tokens for contender in contenders)))
    settings = settings.replace(seq_len=seq_len, train_on=first.trained_with.get("train_on", settings.train_on))
    general_files = general_text_files(general_text)
    general = {contender: open_general_text(general_files, contender, seq_len) for contender in contenders}
    if data.rows:
        data = replace(data, rows=askable_rows(data.rows, contenders))
        metric = metric or default_metric(data.rows, first)
        metric.check(data.rows)
        max_tokens = max_tokens or first.max_new_tokens or default_max_tokens(data.rows, contenders, metric)
        path = answers_path(out_path, first, [*data.files, *general_files])
        return _compare_answers(runs, general, data, settings, metric, max_tokens, path)

    if metric or max_tokens or out_path:
        raise InputError(
            f"There are no answers to generate or score, as {data.description} is plain text. "
            "Leave out --metric, --max-tokens and --out-path to compare the loss, or name prompts in --data."
        )
    return _compare_losses(general, data, settings)


def _compare_losses(general: Mapping[Contender, Dataset], data: HeldOut, settings: Settings) -> Comparison:
    """`general` has each model, with the general text in its tokens."""
    log.info("The data is plain text, which has no answers to score, so only the loss is compared.")
    if settings.data:
        for contender in general:
            warn_of_seen_text(contender, data.files)
    measured = {contender: measure(contender, data, text, settings) for contender, text in general.items()}
    return Comparison(data=data.description, models=[_losses(contender, measured) for contender in measured])


def _compare_answers(
    runs: Sequence[Contender],
    general: Mapping[Contender, Dataset],
    data: HeldOut,
    settings: Settings,
    metric: Reward,
    max_tokens: int,
    path: Path,
) -> Comparison:
    seen = {contender: find_seen_rows(contender, data.rows) for contender in general}
    measured: dict[Contender, Measured] = {}
    rewards: dict[Contender, Rewards] = {}
    max_steps = max(contender.step or 1 for contender in general)
    for contender, text in general.items():
        measured[contender] = measure(contender, data, text, settings, max_tokens)
        rewards[contender] = metric(data.rows, measured[contender].answers, Progress(contender.step or 0, max_steps))
    write_answers(path, data.rows, measured, rewards, seen)

    kept = _scored_for_all(data, list(rewards.values()), metric)
    scored = {
        contender: Scored(
            name=contender.name,
            answers=[measured[contender].answers[index] for index in kept],
            scores=[rewards[contender].values[index] or 0.0 for index in kept],
        )
        for contender in measured
    }
    levels = {score for each in scored.values() for score in each.scores}
    is_pass_or_fail = levels <= {0.0, 1.0}
    bounds = score_bounds(levels)

    def result(contender: Contender) -> ModelResult:
        scores = scored[contender].scores
        low, high = interval(scores, bounds)
        return replace(
            _losses(contender, measured),
            score=fmean(scores),
            low=low,
            high=high,
            right=int(sum(scores)) if is_pass_or_fail else None,
            cut_off=sum(measured[contender].cut_off[index] for index in kept),
            in_training_data=len(seen[contender].intersection(kept)),
            logged=rewards[contender].logged,
        )

    rows = [data.rows[index] for index in kept]
    return Comparison(
        data=data.description,
        metric=metric.name,
        rows=len(rows),
        max_tokens=max_tokens,
        models=[result(contender) for contender in measured],
        differences=[difference(rows, scored[model], scored[baseline]) for model, baseline in pairs(runs)],
        answers_path=path,
    )


def _scored_for_all(data: HeldOut, rewards: Sequence[Rewards], metric: Reward) -> list[int]:
    """The indices of the rows for which a user's function never returned None."""
    indices = range(len(data.rows))
    kept = [index for index in indices if all(each.values[index] is not None for each in rewards)]
    if not kept:
        raise HomespunError(f"{metric.name} returned None for every row, for one model or another. Nothing was scored.")
    if skipped := sorted(set(indices).difference(kept)):
        log.warning(
            f"{metric.name} returned None for {counted(len(skipped), 'row')} (first at {data.rows[skipped[0]].place}). "
            "Such a row counts for none of the models."
        )
    return kept


def _losses(contender: Contender, measured: Mapping[Contender, Measured]) -> ModelResult:
    own = measured[contender]
    base = contender.base
    return ModelResult(
        name=contender.name,
        base=base.name if base else None,
        step=contender.step,
        loss=own.loss,
        bits_per_byte=own.bits_per_byte,
        general_loss=own.general_loss,
        forgetting=own.general_loss - measured[base].general_loss if base else None,
    )
