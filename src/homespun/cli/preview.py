"""`homespun preview`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import homespun
from homespun.cli.flags import Json, with_settings
from homespun.data.stored_rows import place
from homespun.display.terminal import print_json, print_result

if TYPE_CHECKING:
    from homespun.commands.previewing import Preview

COMMON_SETTINGS = ("model", "data", "seq_len", "columns", "chat_template", "train_on", "skip_bad_rows")
LINES_PER_REASON = 10  # --json lists more of the rows that were cut or dropped
# A special token four or more times in a row, such as the hundreds of placeholders that stand for one image.
REPEATED_TOKEN = re.compile(r"(<[^<>]+>)\1{3,}")


@with_settings(COMMON_SETTINGS)
def preview(*, examples: int | None = None, json: Json = False, **settings: Any) -> None:
    """Show exactly which tokens would be trained on, and which rows are cut or dropped.

    Args:
        examples: How many examples to show. Default: 3, or 20 with --json.
    """
    if examples is None:
        examples = 20 if json else 3
    result = homespun.preview(examples=examples, **settings)
    if json:
        print_json(result)
        return
    _print_examples(result)
    _print_counts(result)
    _print_unused_columns(result)
    _print_problems(result)


def _print_examples(preview: Preview) -> None:
    index = 0
    for example in preview.examples:
        index += example.label != "rejected"  # which is the second half of a pair
        label = f", {example.label}" if example.label else ""
        print_result(f"--- example {index}{label}, {example.tokens} tokens; trained tokens are between [[ and ]]")
        marked = "".join(f"[[{text}]]" if trained else text for text, trained in example.pieces)
        print_result(REPEATED_TOKEN.sub(_token_times_count, marked) + "\n")


def _token_times_count(match: re.Match[str]) -> str:
    token = match[1]
    count = len(match[0]) // len(token)
    return f"{token} x {count} "


def _print_counts(preview: Preview) -> None:
    print_result(f"{preview.read:,} rows read, {preview.kept:,} kept, {preview.dropped:,} dropped, {preview.cut:,} cut")
    print_result(f"{preview.tokens:,} tokens, {preview.trained_tokens:,} of them trained")
    if preview.labels:
        print_result(f"{preview.labels['good']:,} good answers, {preview.labels['bad']:,} bad")
    if preview.images:
        print_result(f"{preview.images:,} images, which are {preview.image_tokens:,} of the tokens")
    percentiles = ", ".join(f"{name} {length:,}" for name, length in preview.lengths.items())
    print_result(f"Lengths in tokens: {percentiles}")


def _print_unused_columns(preview: Preview) -> None:
    if preview.unused_columns:
        print_result("\nUnused columns:")
    for name, flag in preview.unused_columns.items():
        print_result(f"  {name} (to use it: {flag})" if flag else f"  {name}")


def _print_problems(preview: Preview) -> None:
    for reason, count in preview.reasons.items():
        print_result(f"\n{reason}: {count:,}")
        rows = [problem for problem in preview.problems if problem["reason"] == reason]
        for row in rows[:LINES_PER_REASON]:
            print_result(f"  {place(row['file'], row['line'])}")
