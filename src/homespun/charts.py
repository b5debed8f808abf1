"""Charts of runs and of learning-rate sweeps. Matplotlib is imported late, as it would slow every command's start."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from homespun.compat.legacy_runs import LegacyRun
from homespun.diagnosis.learning import learning_findings
from homespun.diagnosis.reports import open_trace
from homespun.diagnosis.rules import findings
from homespun.diagnosis.summary import seconds_by_phase
from homespun.errors import InputError
from homespun.runs.curves import Curve, read_curves
from homespun.runs.folder import RunFolder
from homespun.runs.measures import VAL
from homespun.runs.metrics import read_metrics
from homespun.runs.panels import NEXT_TOKEN, Panel, Section, section_for
from homespun.runs.traces import Finding
from homespun.storage.files import write_bytes
from homespun.storage.safetensors_io import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

IMAGE_FORMATS = ("png", "svg", "pdf", "jpg")
PHASE_LABELS = {"passes": "forward, backward", "exchange": "all-reduce", "update": "optimizer"}
KEY = "Lines are training steps, and markers are validations"
STYLES = (("-", "o"), ("-.", "v"))  # The line and the marker of a panel's first metric, and of its second.
LARGE_HEIGHT = 4.4  # Inches, of a row of panels.
SMALL_HEIGHT = 2.6
PANELS_IN_A_ROW = 4


@dataclass(frozen=True)
class _Run:
    """What is drawn of one run. Everything is plotted against tokens, so that runs of different batch sizes compare."""

    name: str
    identity: tuple[str, str]  # The name and the first record, whose timing tells apart runs of one name.
    section: Section
    curves: dict[str, Curve]
    findings: list[Finding] = field(default_factory=list)
    seconds_by_phase: dict[str, float] = field(default_factory=dict)
    color: str = "C0"

    @property
    def speed(self) -> Curve:
        """Every run that has taken a step has this curve."""
        return self.curves["tokens_per_second"]


def require_image_path(path: Path) -> Path:
    if path.suffix[1:].lower() not in IMAGE_FORMATS:
        raise InputError(f"out_path {path} should end in one of: {', '.join(IMAGE_FORMATS)}.")
    return path


def draw_runs(folders: Sequence[RunFolder | LegacyRun], path: Path) -> None:
    """One image: a section for each objective, and below them the speed, the memory and the split of time."""
    from matplotlib.figure import Figure

    runs = [replace(run, color=f"C{index}") for index, run in enumerate(_read_with_ancestors(folders))]
    sections: dict[Section, list[_Run]] = {}
    for run in runs:
        sections.setdefault(run.section, []).append(run)
    rows = {section: _rows_of_panels(section, own_runs) for section, own_runs in sections.items()}
    heights = [sum(_heights(own_rows)) for own_rows in rows.values()] + [SMALL_HEIGHT]

    figure = Figure(figsize=(10, sum(heights)), dpi=110, layout="constrained")
    *parts, costs = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for part, (section, own_runs) in zip(parts, sections.items(), strict=True):
        if list(sections) != [NEXT_TOKEN]:
            title = f"{section.title}\n{'' if section == NEXT_TOKEN else KEY}"
            part.suptitle(title.strip(), parse_math=False, fontsize=11)
        _draw_section(part, rows[section], own_runs)
    speed, memory, time_split = costs.subplots(1, 3)
    _draw_speeds(speed, runs)
    _draw_memory(memory, runs)
    _draw_time_split(time_split, runs)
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
    """A continued run begins where its parent left off, if the two measure the same thing. Each run is drawn once."""
    runs: dict[object, _Run] = {}
    for folder in folders:
        start = 0
        for copy in reversed(_comparable_ancestors(folder)):
            ancestor = _read_run(copy, copy.manifest().settings["name"], start)
            if ancestor:
                drawn = runs.setdefault(ancestor.identity, ancestor)
                runs[ancestor.identity] = max(drawn, ancestor, key=lambda run: run.speed.steps[-1])
            start += sum(record.get("tokens", 0) for record in read_metrics(copy.metrics))

        run = _read_run(folder, folder.path.resolve().name, start)
        if run is None:
            raise InputError(f"{folder.path} has no steps to plot yet.")
        if isinstance(folder, RunFolder):
            trace = open_trace(folder.path)
            found = learning_findings(folder) + findings(trace)
            run = replace(run, findings=found, seconds_by_phase=seconds_by_phase(trace))
        runs[run.identity] = run
    return list(runs.values())


def _comparable_ancestors(folder: RunFolder | LegacyRun) -> list[RunFolder]:
    ancestors = folder.ancestors() if isinstance(folder, RunFolder) else []
    return list(takewhile(lambda copy: _section_of(copy) == _section_of(folder), ancestors))


def _section_of(folder: RunFolder | LegacyRun) -> Section:
    return section_for(folder.manifest().settings) if isinstance(folder, RunFolder) else NEXT_TOKEN


def _read_run(folder: RunFolder | LegacyRun, name: str, start: int) -> _Run | None:
    """`start` is the tokens that were trained on before it."""
    records = partial(read_metrics, folder.metrics) if isinstance(folder, RunFolder) else folder.metrics
    section = _section_of(folder)
    curves = read_curves(records(), section.metrics, start)
    if "tokens_per_second" not in curves:
        return None
    return _Run(name, identity=(name, repr(next(iter(records())))), section=section, curves=curves)


def _rows_of_panels(section: Section, runs: list[_Run]) -> list[list[Panel]]:
    """The leading panels, and then rows of the smaller ones."""
    names = dict.fromkeys(name.removeprefix(VAL) for run in runs for name in run.curves)
    rewards = [Panel(name, (name,)) for name in names if name.startswith("reward/")]
    leading = [panel for panel in section.leading if panel.metrics[0] in names] or [section.leading[0]]
    details = [panel for panel in section.details if panel.metrics[0] in names] + (rewards if len(rewards) > 1 else [])
    row_count = math.ceil(len(details) / PANELS_IN_A_ROW)
    width = math.ceil(len(details) / row_count) if details else 1
    return [leading, *(details[start : start + width] for start in range(0, len(details), width))]


def _heights(rows: list[list[Panel]]) -> list[float]:
    return [LARGE_HEIGHT] + [SMALL_HEIGHT] * (len(rows) - 1)


def _draw_section(part: "SubFigure", rows: list[list[Panel]], runs: list[_Run]) -> None:
    strips = part.subfigures(len(rows), height_ratios=_heights(rows), squeeze=False)[:, 0]
    for strip, row in zip(strips, rows, strict=True):
        for axes, panel in zip(strip.subplots(1, len(row), squeeze=False)[0], row, strict=True):
            _draw_panel(axes, panel, runs)
            if panel is rows[0][0]:
                _name_runs_and_findings(axes, runs)
            elif row is not rows[0]:
                axes.title.set_fontsize(10)


def _draw_panel(axes: "Axes", panel: Panel, runs: list[_Run]) -> None:
    is_cross_entropy = panel in NEXT_TOKEN.leading
    for run in runs:
        for name, (line_style, marker) in zip(panel.metrics, STYLES, strict=False):
            if curve := run.curves.get(name):
                _draw_curve(axes, run, curve, line_style, spikes=name == "loss")
            if curve := run.curves.get(VAL + name):
                [line] = axes.plot(curve.tokens, curve.means, f"{marker}--", color=run.color, linewidth=0.8)
                line.set(markerfacecolor="white", markersize=4)
    _label_token_axis(axes, panel.title)
    if panel.is_share:
        axes.set(ylim=(-0.03, 1.03), yticks=[0, 0.5, 1], yticklabels=["0%", "50%", "100%"])
    if is_cross_entropy:
        # The first thirtieth of each run may go off the top, because its plunge would flatten the rest.
        losses = [run.curves["loss"].highest[len(run.speed.steps) // 30 :] for run in runs]
        losses += [run.curves["val_loss"].means for run in runs if "val_loss" in run.curves]
        axes.set_ylim(top=1.03 * np.concatenate(losses).max())


def _name_runs_and_findings(axes: "Axes", runs: list[_Run]) -> None:
    from matplotlib.lines import Line2D

    falls = runs[0].section.leading[0].metrics == ("loss",)  # The text goes in the corners that the curves leave free.
    across, alignment = (0.01, "left") if falls else (0.99, "right")
    for run in runs:
        _mark_findings(axes, run)
        for finding in run.findings:
            label = finding.cause if finding.step is None else f"{finding.cause} at step {finding.step} (dotted)"
            height = 0.03 + 0.05 * len(axes.texts)  # Each label goes above the one before.
            axes.text(across, height, label, color=run.color, horizontalalignment=alignment, transform=axes.transAxes)

    # The names are set afterwards, as a legend would drop one that begins with _ and read one with $ as TeX.
    lines = [Line2D([], [], color=run.color) for run in runs]
    legend = axes.legend(lines, ["run"] * len(runs), loc="upper right" if falls else "upper left")
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set(text=run.name, parse_math=False)


def _draw_speeds(axes: "Axes", runs: list[_Run]) -> None:
    for run in runs:
        _draw_curve(axes, run, run.speed)
        _mark_findings(axes, run)
    _label_token_axis(axes, "Tokens a second")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _draw_memory(axes: "Axes", runs: list[_Run]) -> None:
    for run in runs:
        memory = run.curves["memory_gb"]
        _draw_curve(axes, run, memory._replace(means=memory.highest))
    _label_token_axis(axes, "Memory, GB")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _draw_time_split(axes: "Axes", runs: list[_Run]) -> None:
    """A stacked bar for each run."""
    from matplotlib import colormaps

    runs = [run for run in runs if any(run.seconds_by_phase.values())] or runs  # An ancestor's copy has no such record.
    phases = list(dict.fromkeys(phase for run in runs for phase in run.seconds_by_phase))
    fills = [*colormaps["Set2"](range(8)), *colormaps["Dark2"](range(8))]
    bars = {}
    for row, run in enumerate(runs):
        total = sum(run.seconds_by_phase.values()) or 1
        left = 0.0
        for phase, seconds in run.seconds_by_phase.items():
            share = seconds / total
            if share <= 0.01:
                continue
            fill = fills[phases.index(phase) % len(fills)]
            label = PHASE_LABELS.get(phase, phase)
            bars[label] = axes.barh(-row, width=share, height=0.6, left=left, color=fill, edgecolor=run.color)
            left += share
    # The lower half of the panel is left empty for the legend.
    axes.set(title="Share of time", yticks=[], xlim=(0, 1), ylim=(-2 * len(runs), 0.5))
    if bars:
        axes.legend(bars.values(), bars.keys(), loc="lower center", ncols=2, fontsize=7, handlelength=1, frameon=False)


def _draw_curve(axes: "Axes", run: _Run, curve: Curve, line_style: str = "-", spikes: bool = False) -> None:
    """Draw the values faintly, or with `spikes` the highest of them, and their moving average on top."""
    values = curve.means
    # The window is about a sixtieth of the run. A step of the other objectives has few rows, and needs a wider one.
    half_window = len(values) // (120 if run.section == NEXT_TOKEN else 20)
    window = np.ones(2 * half_window + 1)
    average = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
    axes.plot(curve.tokens, curve.highest if spikes else values, color=run.color, alpha=0.2, linewidth=0.7)
    marker = "." if len(values) == 1 else ""  # A line through one point would be invisible.
    axes.plot(curve.tokens, average, color=run.color, marker=marker, linestyle=line_style)


def _mark_findings(axes: "Axes", run: _Run) -> None:
    for finding in run.findings:
        if finding.step is not None:
            tokens = float(np.interp(finding.step, run.speed.steps, run.speed.tokens))
            axes.axvline(tokens, color=run.color, linestyle=":")


def _label_token_axis(axes: "Axes", title: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set_xlabel("tokens")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _save(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A run's name may be in a script that the font lacks.
        figure.savefig(image, format=path.suffix[1:].lower())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, image.getvalue())
