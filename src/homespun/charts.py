"""Loss curves."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from homespun.errors import InputError
from homespun.files import write_bytes
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import read_metrics

KINDS = ("png", "svg", "pdf", "jpg")


def draw_runs(folders: Sequence[RunFolder], path: Path) -> None:
    """Against tokens, so that runs with different batch sizes compare."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    kind = path.suffix[1:].lower()
    if kind not in KINDS:
        raise InputError(f"out_path {path} should end in one of: {', '.join(KINDS)}.")
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    lines, settled = [], []
    for index, folder in enumerate(folders):
        seen, train, val = 0, [], []
        for record in read_metrics(folder.metrics):
            seen += record.get("tokens", 0)
            if record.get("loss") is not None:
                train.append((seen, record["loss"]))
            if record.get("val_loss") is not None:
                val.append((seen, record["val_loss"]))
        if not train:
            raise InputError(f"{folder.path} has no steps to plot yet.")
        tokens, losses = np.array(train).T
        span = max(1, len(losses) // 60) | 1
        smooth = np.convolve(np.pad(losses, span // 2, mode="edge"), np.ones(span) / span, "valid")
        axes.plot(tokens, losses, color=f"C{index}", alpha=0.2, linewidth=0.7)
        lines += axes.plot(tokens, smooth, color=f"C{index}", marker="." if len(train) == 1 else "")
        if val:
            axes.plot(*np.array(val).T, "o--", color=f"C{index}", markerfacecolor="white", markersize=4, linewidth=0.8)
        settled += [*losses[len(losses) // 30 :], *(loss for _, loss in val)]
    axes.set(xlabel="tokens", ylabel="loss", title="Training loss (line) and validation loss (circles)")
    axes.set_ylim(top=max(settled) * 1.03)  # the first steps' plunge would flatten the rest
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    for text, folder in zip(axes.legend(lines, ["run"] * len(lines)).get_texts(), folders, strict=True):
        text.set(text=folder.path.resolve().name, parse_math=False)  # a $ in a name is not TeX
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(picture, format=kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, picture.getvalue())
