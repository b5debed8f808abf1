"""Charts of runs and of learning-rate sweeps. Matplotlib is imported late, as it would slow every command's start."""

import io
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from homespun.compat.legacy_runs import LegacyRun
from homespun.diagnosis.reports import open_trace
from homespun.diagnosis.rules import findings
from homespun.diagnosis.summary import seconds_by_phase
from homespun.errors import InputError
from homespun.runs.buckets import Buckets
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import Record, read_metrics
from homespun.runs.traces import Finding, Trace, trace_of
from homespun.storage.files import write_bytes
from homespun.storage.safetensors_io import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

IMAGE_FORMATS = ("png", "svg", "pdf", "jpg")
PHASE_LABELS = {"passes": "forward, backward", "exchange": "all-reduce", "update": "optimizer"}


class _Point(NamedTuple):
    """A step or a validation, or in a long run several in a row."""

    step: int
    tokens: int  # Trained on so far.
    loss: float
    highest_loss: float  # So that a spike of one step still shows.
    tokens_per_second: float = 0.0
    memory_gb: float = 0.0
    weight: int = 1  # How many it stands for.


@dataclass(frozen=True)
class _Run:
    """What is drawn of one run. Everything is plotted against tokens, so that runs of different batch sizes compare."""

    name: str
    identity: tuple[str, str]  # The name and the first record, whose timing tells apart runs of one name.
    # One value for each point of training.
    steps: Array
    tokens: Array  # Trained on so far.
    losses: Array
    highest_losses: Array
    tokens_per_second: Array
    memory_gb: Array
    # One value for each point of validation.
    val_tokens: list[int]
    val_losses: list[float]

    findings: list[Finding]
    seconds_by_phase: dict[str, float]
    color: str = "C0"


def require_image_path(path: Path) -> Path:
    if path.suffix[1:].lower() not in IMAGE_FORMATS:
        raise InputError(f"out_path {path} should end in one of: {', '.join(IMAGE_FORMATS)}.")
    return path


def draw_runs(folders: Sequence[RunFolder | LegacyRun], path: Path) -> None:
    """One image: the loss on top, and the speed, the memory and the split of time below it."""
    from matplotlib.figure import Figure

    runs = [replace(run, color=f"C{index}") for index, run in enumerate(_read_with_ancestors(folders))]
    figure = Figure(figsize=(10, 7), dpi=110, layout="constrained")
    panels = figure.subplot_mosaic("LLL;SMT", height_ratios=[2, 1])
    _draw_losses(panels["L"], runs)
    _draw_speeds(panels["S"], runs)
    _draw_memory(panels["M"], runs)
    _draw_time_split(panels["T"], runs)
    _save(figure, path)


def draw_sweep(rates: Sequence[float], losses: Sequence[float], smooth: Array, suggestion: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.semilogx(rates, losses, color="C0", alpha=0.25)
    axes.semilogx(rates, smooth, color="C0")
    axes.axvline(suggestion, color="C1", linestyle="--", label=f"suggested: {suggestion:g}")
    axes.set(xlabel="learning rate", ylabel="training loss")
    axes.grid(alpha=0.25)
    axes.legend()
    _save(figure, path)


def _read_with_ancestors(folders: Sequence[RunFolder | LegacyRun]) -> list[_Run]:
    """A continued run begins where its parent left off. A run that several go back to is drawn once."""
    runs: dict[object, _Run] = {}
    for folder in folders:
        start = 0
        ancestors = folder.ancestors() if isinstance(folder, RunFolder) else []
        for copy in reversed(ancestors):
            ancestor = _read_run(copy, copy.manifest().settings["name"], start, trace_of("", []))
            if ancestor:
                drawn = runs.setdefault(ancestor.identity, ancestor)
                runs[ancestor.identity] = max(drawn, ancestor, key=lambda run: run.steps[-1])
            start += sum(record.get("tokens", 0) for record in read_metrics(copy.metrics))

        trace = open_trace(folder.path) if isinstance(folder, RunFolder) else trace_of("", [])
        run = _read_run(folder, folder.path.resolve().name, start, trace)
        if run is None:
            raise InputError(f"{folder.path} has no steps to plot yet.")
        runs[run.identity] = run
    return list(runs.values())


def _read_run(folder: RunFolder | LegacyRun, name: str, start: int, trace: Trace) -> _Run | None:
    """`start` is the tokens that were trained on before it."""
    records = partial(read_metrics, folder.metrics) if isinstance(folder, RunFolder) else folder.metrics
    points, validations = _read_points(records(), start)
    if not points:
        return None

    return _Run(
        name=name,
        identity=(name, repr(next(iter(records())))),
        steps=np.array([point.step for point in points]),
        tokens=np.array([point.tokens for point in points]),
        losses=np.array([point.loss for point in points]),
        highest_losses=np.array([point.highest_loss for point in points]),
        tokens_per_second=np.array([point.tokens_per_second for point in points]),
        memory_gb=np.array([point.memory_gb for point in points]),
        val_tokens=[point.tokens for point in validations],
        val_losses=[point.loss for point in validations],
        findings=findings(trace),
        seconds_by_phase=seconds_by_phase(trace),
    )


def _read_points(records: Iterable[Record], start: int) -> tuple[list[_Point], list[_Point]]:
    """Those of training, and those of validation."""
    steps = Buckets(_merge_points)
    validations = Buckets(_merge_points)
    tokens = start
    for record in records:
        tokens += record.get("tokens", 0)
        loss = record.get("loss")
        val_loss = record.get("val_loss")
        if loss is not None:
            speed = record["tokens"] / max(record["seconds"], 1e-9)
            steps.add(_Point(record["step"], tokens, loss, loss, speed, record["memory_bytes"] / 1e9))
        if val_loss is not None:
            validations.add(_Point(record["step"], tokens, val_loss, val_loss))
    return steps.items(), validations.items()


def _merge_points(points: Sequence[_Point]) -> _Point:
    weight = sum(point.weight for point in points)
    return _Point(
        step=points[-1].step,
        tokens=points[-1].tokens,
        loss=sum(point.loss * point.weight for point in points) / weight,
        highest_loss=max(point.highest_loss for point in points),
        tokens_per_second=sum(point.tokens_per_second * point.weight for point in points) / weight,
        memory_gb=max(point.memory_gb for point in points),
        weight=weight,
    )


def _draw_losses(axes: "Axes", runs: list[_Run]) -> None:
    lines = []
    for run in runs:
        lines.append(_draw_curve(axes, run, run.losses, faint=run.highest_losses))
        axes.plot(
            run.val_tokens, run.val_losses, "o--", color=run.color, markerfacecolor="white", markersize=4, linewidth=0.8
        )
        _mark_findings(axes, run)
        for finding in run.findings:
            label = finding.cause if finding.step is None else f"{finding.cause} at step {finding.step} (dotted)"
            height = 0.03 + 0.05 * len(axes.texts)  # Each label goes above the one before.
            axes.text(0.01, height, label, color=run.color, transform=axes.transAxes)

    _label_token_axis(axes, "Training loss (line) and validation loss (circles)")
    # The first thirtieth of each run may go off the top, because its plunge would flatten the rest.
    highest = max(loss for run in runs for loss in [*run.highest_losses[len(run.losses) // 30 :], *run.val_losses])
    axes.set_ylim(top=highest + 0.03 * abs(highest))

    # The names are set afterwards, as a legend would drop one that begins with _ and read one with $ as TeX.
    legend = axes.legend(lines, ["run"] * len(runs), loc="upper right")
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set(text=run.name, parse_math=False)


def _draw_speeds(axes: "Axes", runs: list[_Run]) -> None:
    for run in runs:
        _draw_curve(axes, run, run.tokens_per_second)
        _mark_findings(axes, run)
    _label_token_axis(axes, "Tokens a second")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _draw_memory(axes: "Axes", runs: list[_Run]) -> None:
    for run in runs:
        _draw_curve(axes, run, run.memory_gb)
    _label_token_axis(axes, "Memory, GB")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _draw_time_split(axes: "Axes", runs: list[_Run]) -> None:
    """A stacked bar for each run."""
    from matplotlib import colormaps

    runs = [run for run in runs if any(run.seconds_by_phase.values())] or runs  # An ancestor's copy has no such record.
    bars = {}
    for row, run in enumerate(runs):
        total = sum(run.seconds_by_phase.values()) or 1
        left = 0.0
        for phase_index, (phase, seconds) in enumerate(run.seconds_by_phase.items()):
            share = seconds / total
            if share <= 0.01:
                continue
            fill = colormaps["Set2"](phase_index)
            label = PHASE_LABELS.get(phase, phase)
            bars[label] = axes.barh(-row, width=share, height=0.6, left=left, color=fill, edgecolor=run.color)
            left += share
    # The lower half of the panel is left empty for the legend.
    axes.set(title="Share of time", yticks=[], xlim=(0, 1), ylim=(-2 * len(runs), 0.5))
    if bars:
        axes.legend(bars.values(), bars.keys(), loc="lower center", ncols=2, fontsize=7, handlelength=1, frameon=False)


def _draw_curve(axes: "Axes", run: _Run, values: Array, faint: Array | None = None) -> "Line2D":
    """Draw `faint`, or else the values, faintly. Draw the values' moving average on top, and return its line."""
    half_window = len(values) // 120  # The window is about a sixtieth of the run.
    window = 2 * half_window + 1
    average = np.convolve(np.pad(values, half_window, mode="edge"), np.ones(window) / window, "valid")
    axes.plot(run.tokens, values if faint is None else faint, color=run.color, alpha=0.2, linewidth=0.7)
    marker = "." if len(values) == 1 else ""  # A line through one point would be invisible.
    [line] = axes.plot(run.tokens, average, color=run.color, marker=marker)
    return line


def _mark_findings(axes: "Axes", run: _Run) -> None:
    for finding in run.findings:
        if finding.step is not None:
            axes.axvline(float(np.interp(finding.step, run.steps, run.tokens)), color=run.color, linestyle=":")


def _label_token_axis(axes: "Axes", title: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set(xlabel="tokens", title=title)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _save(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A run's name may be in a script that the font lacks.
        figure.savefig(image, format=path.suffix[1:].lower())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, image.getvalue())
