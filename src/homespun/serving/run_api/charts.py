"""A run's charts: those of its objective, and then its rate, gradient norm, speed and memory."""

from collections.abc import Mapping, Sequence

from homespun.runs.history import SPEED
from homespun.runs.measures import MEASURES, VAL
from homespun.runs.panels import NEXT_TOKEN, Panel, Section, panel_of
from homespun.runs.points import Points
from homespun.serving.run_api.shapes import Chart, Line
from homespun.storage.safetensors_io import Array

# These mean the same under every objective. Each has its chart's key, its title, its metric and its unit.
COMMON = (
    ("lr", "Learning rate", "lr", ""),
    ("grad_norm", "Gradient norm", "grad_norm", ""),
    ("speed", "Speed", SPEED, "tokens/s"),
    ("memory", "Memory", "memory_bytes", "bytes"),
)
NEXT_TOKEN_DETAILS = (panel_of("token_accuracy"), Panel("Load-balancing loss", ("load_balancing_loss",)))


def charts_of(section: Section, lines: Mapping[str, Points], planned_bytes: int | None) -> list[Chart]:
    """One that the run has no numbers for is left out. A range of steps that has none gives empty lines."""
    details = [*section.details, *(NEXT_TOKEN_DETAILS if section is NEXT_TOKEN else ())]
    names = dict.fromkeys(name.removeprefix(VAL) for name in lines)
    rewards = tuple(name for name in names if name.startswith("reward/"))
    if len(rewards) > 1:
        details.insert(0, Panel("Each reward", rewards))

    charts = [
        Chart(
            key=f"{section.title}:{panel.metrics[0]}",
            title=panel.plain_title,
            unit="share" if panel.is_share else "",
            leading=panel in section.leading,
            lines=_lines(panel.metrics, lines),
        )
        for panel in (*section.leading, *details)
    ]
    for key, title, metric, unit in COMMON:
        common = [_line(metric, title.lower(), lines[metric])] if metric in lines else []
        charts.append(Chart(key, title, unit, False, common, planned=planned_bytes if key == "memory" else None))
    return [chart for chart in charts if chart.lines]


def _lines(metrics: Sequence[str], lines: Mapping[str, Points]) -> list[Line]:
    found = []
    for metric in metrics:
        label = _label(metric)
        if metric in lines:
            found.append(_line(metric, label, lines[metric]))
        if VAL + metric in lines:
            found.append(_line(VAL + metric, f"validation {label}", lines[VAL + metric]))
    return found


def _label(metric: str) -> str:
    if metric.startswith("reward/"):
        return metric.removeprefix("reward/")
    return MEASURES[metric].label if metric in MEASURES else metric.replace("_", " ")


def _line(key: str, label: str, points: Points) -> Line:
    array = points.array
    is_merged = points.width > 1
    return Line(
        key=key,
        label=label,
        is_validation=key.startswith(VAL),
        steps=array["step"].astype(int).tolist(),
        tokens=array["tokens"].astype(int).tolist(),
        seconds=array["seconds"].round(4).tolist(),
        values=_rounded(array["total"] / array["weight"]),
        low=_rounded(array["low"]) if is_merged else None,
        high=_rounded(array["high"]) if is_merged else None,
    )


def _rounded(values: Array) -> list[float]:
    """More digits would only double the size of the answer."""
    return [float(f"{value:.6g}") for value in values.tolist()]
