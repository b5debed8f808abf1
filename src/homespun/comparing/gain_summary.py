"""From the scores of a base, a run and its export to the share of the gain that is kept, and a few plain sentences."""

from dataclasses import replace
from typing import Literal

import numpy as np

from homespun.exporters.report import Gain
from homespun.storage.safetensors_io import Array
from homespun.units import counted

# Student's t for a 95% interval, by degrees of freedom. A small fine-tune holds out only a few rows.
T_QUANTILES = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04, 120: 1.98}
SUBJECTS = {"loss": "the loss", "margin": "the margin of the preferred answers over the others"}


def summarize(
    measure: Literal["loss", "margin"], base: Array | None, run: Array, export: Array, held_out: bool, without_base: str
) -> Gain:
    """Each array has a term for each row, and their sum is that model's measure. `without_base` says why it is None."""
    gain = Gain(
        summary="",
        measure=measure,
        base=None if base is None else float(base.sum()),
        run=float(run.sum()),
        export=float(export.sum()),
        rows=len(run),
        held_out=held_out,
    )
    if base is None:
        return replace(gain, summary=f"{_figures(gain)} {without_base}")
    if len(run) < 2:
        return replace(gain, summary=f"{_figures(gain)} One row is too few to say how much of a gain is kept.")

    better = -1 if measure == "loss" else 1
    run_gains = better * (run - base)
    export_gains = better * (export - base)
    if not run_gains.sum() > _error_of_sum(run_gains):
        verdict = "The run is not better than its base beyond noise here, so no share of a gain can be given."
        return replace(gain, summary=f"{_figures(gain)} {verdict}")

    kept = float(export_gains.sum() / run_gains.sum())
    kept_error = _error_of_sum(export_gains - kept * run_gains) / float(run_gains.sum())  # by the delta method
    gain = replace(gain, kept=kept, kept_error=kept_error)
    return replace(gain, summary=f"{_verdict(kept, kept_error)} {_figures(gain)}{_advice(gain)}")


def _error_of_sum(terms: Array) -> float:
    """Half the width of the 95% interval, had other rows been drawn."""
    t = np.interp(len(terms) - 1, list(T_QUANTILES), list(T_QUANTILES.values()))
    return float(t * terms.std(ddof=1) * np.sqrt(len(terms)))


def _verdict(kept: float, error: float) -> str:
    if kept <= 0:
        return "The export keeps none of the fine-tune's gain."
    if kept >= 1:  # rounding happened to help
        return f"The export keeps all of the fine-tune's gain ({kept:.1%}, give or take {error:.1%})."
    return f"The export keeps {kept:.1%} of the fine-tune's gain, give or take {error:.1%}."


def _figures(gain: Gain) -> str:
    assert gain.measure
    if gain.held_out:
        rows = counted(gain.rows, "held-out row")
    else:
        rows = f"{counted(gain.rows, 'training row')} (the run held none out)"
    for_base = "" if gain.base is None else f"{gain.base:.4f} for the base, "
    return (
        f"On {rows}, {SUBJECTS[gain.measure]} is {for_base}{gain.run:.4f} for the run "
        f"and {gain.export:.4f} for the export."
    )


def _advice(gain: Gain) -> str:
    return " An export with more bits would keep more." if gain.is_poor else ""
