"""A run's figures, its devices' shares, its sample answers and its settings."""

import bisect
import math
from collections.abc import Mapping

from homespun.runs.folder import RunFolder
from homespun.runs.history import DeviceTotals, History
from homespun.runs.measures import measures_in, scores_of
from homespun.runs.metrics import latest_records
from homespun.runs.status import newest_checkpoint
from homespun.serving.run_api.shapes import (
    DeviceShare,
    Figure,
    RunDetail,
    RunRow,
    Sample,
    Samples,
    SettingRow,
    SettingsTable,
    Stretch,
)
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import PER_COMMAND_SETTINGS
from homespun.settings.yaml_files import read_yaml

MAX_SAMPLE_STEPS = 500  # that are offered


def detail_of(row: RunRow, folder: RunFolder, history: History) -> RunDetail:
    newest, best = newest_checkpoint(folder), folder.checkpoints.best()
    memory = [record["memory_bytes"] for record in latest_records(folder.metrics) if "memory_bytes" in record]
    return RunDetail(
        run=row,
        tokens=int(history.tokens),
        seconds=float(history.seconds),
        saved_step=newest.state.step if newest else None,
        best_step=best.state.step if best else None,
        memory_bytes=memory[-1] if memory else None,
        planned_bytes=history.starts.latest.get("planned_bytes"),
        validation=_validation_figures(history),
        stretches=[_stretch(totals) for totals in history.stretches],
    )


def _validation_figures(history: History) -> list[Figure]:
    if history.validation_steps is None:
        return []
    first, latest = history.validation_steps
    scores = scores_of(history.validation(latest))
    before = scores_of(history.validation(0)) if first == 0 < latest else {}
    return [
        Figure(measure.label, measure.text(scores[name]), measure.text(before[name]) if name in before else None)
        for name, measure in measures_in(scores).items()
    ]


def _stretch(totals: DeviceTotals) -> Stretch:
    all_tokens = max(float(totals.tokens.sum()), 1.0)
    is_cluster = len(totals.labels) > 1  # a lone device's computing is not timed apart from its step
    devices = [
        DeviceShare(
            name=label,
            share=tokens / all_tokens,
            tokens_per_second=tokens / seconds if tokens and seconds else None,
            busy=min(seconds / totals.step_seconds, 1.0) if is_cluster and totals.step_seconds else None,
        )
        for label, tokens, seconds in zip(
            totals.labels, totals.tokens.tolist(), totals.compute_seconds.tolist(), strict=True
        )
    ]
    return Stretch(totals.first_step, totals.last_step, devices)


def samples_of(history: History, step: int) -> Samples:
    """Those of the last validation up to `step`, or else of the first."""
    steps = history.sample_steps
    if not steps:
        return Samples([], None, [])
    step = steps[max(bisect.bisect_right(steps, step) - 1, 0)]
    offered = {*steps[:: math.ceil(len(steps) / MAX_SAMPLE_STEPS)], step, steps[-1]}
    samples = history.validation(step).get("samples", {})
    return Samples(sorted(offered), step, [Sample(prompt, str(answer)) for prompt, answer in samples.items()])


def settings_table(folders: Mapping[str, RunFolder]) -> SettingsTable:
    """config.yaml has what a run's latest start chose, such as its device, and run.json what it began with."""
    # A setting that is newer than a run has, for that run, its default.
    defaults = {
        key: field.get_default(call_default_factory=True)
        for key, field in RunConfig.model_fields.items()
        if not field.is_required()
    }
    settings, given = [], []
    for folder in folders.values():
        manifest = folder.manifest()
        config = folder.path / "config.yaml"
        as_run = read_yaml(config) if config.exists() else {}
        settings.append(defaults | {"objective": manifest.objective} | manifest.settings | as_run)
        given.append(manifest.given)

    rows = []
    for key in RunConfig.model_fields:
        if key != "name" and key not in PER_COMMAND_SETTINGS:
            values = [of_run.get(key) for of_run in settings]
            differs = any(value != values[0] for value in values)
            rows.append(SettingRow(key, values, differs, [key in names for names in given]))
    return SettingsTable(list(folders), rows)
