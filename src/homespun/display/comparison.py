"""The result of `compare`, as a table and sentences."""

import math
from collections.abc import Iterator, Sequence

from homespun.comparing.results import ChangedRow, Comparison, Difference, ModelResult
from homespun.units import counted

SHOWN_CHARACTERS = 160  # of a prompt or an answer
SLIGHT_FORGETTING = 0.05  # nats per token, or 5% in perplexity
FEWEST_SIGNIFICANT = 6  # changed rows: five that all go one way have a p-value of 0.06


def describe_comparison(comparison: Comparison) -> str:
    models = {model.name: model for model in comparison.models}
    if comparison.metric:
        title = f"{counted(comparison.rows, 'row')} of {comparison.data}, scored by {comparison.metric}"
    else:
        title = f"The loss on {comparison.data}"

    paragraphs = [title, _table([_cells(model, comparison.rows) for model in comparison.models])]
    for difference in comparison.differences:
        paragraphs.append(_verdict(difference, is_share=models[difference.model].right is not None))
        for heading, rows in (("Better", difference.better_rows), ("Worse", difference.worse_rows)):
            paragraphs += [_changed_row(heading, row, difference) for row in rows]
    paragraphs.append("\n".join(_remarks(comparison)))
    return "\n\n".join(filter(None, paragraphs))


def _cells(model: ModelResult, rows: int) -> dict[str, str]:
    cells = {"model": model.name}
    if model.right is not None:
        cells["right"] = f"{model.right:,} of {rows:,}"
    if model.score is not None:
        style = ".4g" if model.right is None else ".1%"
        cells["score"] = f"{model.score:{style}}"
        cells["95% interval"] = f"{model.low:{style}} to {model.high:{style}}"
    losses = {"loss": model.loss, "bits per byte": model.bits_per_byte, "loss on general text": model.general_loss}
    cells |= {title: f"{value:.3f}" for title, value in losses.items() if value is not None}
    return cells | {name: f"{value:.4g}" for name, value in model.logged.items() if name not in cells}


def _table(rows: Sequence[dict[str, str]]) -> str:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, *([row.get(title, "") for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "   ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]) for name, *figures in lines
    )


def _verdict(difference: Difference, is_share: bool) -> str:
    model, baseline = difference.model, difference.baseline
    if difference.better + difference.worse == 0:
        return f"{model} and {baseline} have the same score on every row."

    size = f"{abs(difference.change) * 100:.1f} points" if is_share else f"{abs(difference.change):.4g}"
    if difference.change == 0:
        outcome = f"{model} scores the same as {baseline}"
    else:
        outcome = f"{model} scores {size} {'higher' if difference.change > 0 else 'lower'} than {baseline}"
    counts = f"{counted(difference.better, 'row')} got better, and {difference.worse:,} worse"
    p_value = "p < 0.001" if difference.p_value < 0.001 else f"p = {difference.p_value:.3f}"
    if difference.significant:
        judgement = f"That is more than noise ({p_value})."
    elif difference.better + difference.worse < FEWEST_SIGNIFICANT:
        judgement = f"That could be noise ({p_value}): too few rows changed to tell."
    else:
        judgement = f"That could be noise ({p_value}). More rows would tell."
    return f"{outcome}: {counts}.\n{judgement}"


def _changed_row(heading: str, row: ChangedRow, difference: Difference) -> str:
    texts = [
        ("prompt", row.prompt),
        ("reference", row.reference),
        (_label(difference.baseline), row.before),
        (_label(difference.model), row.after),
    ]
    width = max(len(label) for label, _ in texts)
    lines = [f"    {label:<{width}}  {_one_line(text)}" for label, text in texts if text is not None]
    return "\n".join([f"  {heading}, from {row.score_before:.4g} to {row.score_after:.4g}: {row.place}", *lines])


def _label(name: str) -> str:
    return name.rpartition("/")[2]


def _one_line(text: str) -> str:
    line = text.replace("\n", "\\n") or "(no answer)"
    return line if len(line) <= SHOWN_CHARACTERS else line[: SHOWN_CHARACTERS - 3] + "..."


def _remarks(comparison: Comparison) -> Iterator[str]:
    for model in comparison.models:
        if model.forgetting is not None:
            yield _forgetting(model, model.forgetting)
    for model in comparison.models:
        if model.in_training_data:
            seen = f"{model.in_training_data:,} of these rows"
            yield f"The training data of {model.name} has {seen}, which may flatter its score."
        if model.cut_off:
            yield (
                f"{model.name} had not finished {counted(model.cut_off, 'answer')} at --max-tokens "
                f"{comparison.max_tokens}. What it had written was scored."
            )
    if comparison.answers_path:
        yield f"All the answers are in {comparison.answers_path}"


def _forgetting(model: ModelResult, change: float) -> str:
    figure = f"Forgetting: the loss of {model.name} on general text changed by {change:+.3f} from its base's"
    if change < SLIGHT_FORGETTING:
        return f"{figure}, so it predicts such text about as well, or better."
    return f"{figure}, which is {math.expm1(min(change, 20)):,.0%} more perplexity."
