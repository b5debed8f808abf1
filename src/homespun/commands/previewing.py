"""`homespun preview`: exactly what a run would train on."""

import logging
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from homespun.data.dataset import Dataset, PreviewRow
from homespun.data.preference_datasets import LabelledDataset
from homespun.data.readers.hub import is_remote
from homespun.data.tokenizer import Tokenizer
from homespun.results import readable
from homespun.settings.schema import Settings
from homespun.training.datasets import open_data
from homespun.training.inputs import find_data_files
from homespun.training.job_tokenizer import choose_tokenizer
from homespun.training.resolve import resolve

log = logging.getLogger(__name__)

HUB_TOKENS = 10**6
PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class PreviewExample:
    text: str
    trained_text: str
    tokens: int
    pieces: list[tuple[str, bool]] = field(repr=False)  # the text again, each part with whether it is trained on
    label: str | None = None  # "chosen" and then "rejected" for the two examples of a pair, or "good" or "bad"


@readable
@dataclass(frozen=True)
class Preview:
    read: int
    kept: int
    dropped: int
    cut: int
    tokens: int
    trained_tokens: int
    lengths: dict[str, int]  # percentiles of the chats' or documents' lengths, in tokens
    reasons: dict[str, int]
    problems: list[dict[str, Any]]  # the file, line and reason of the first 100 rows for each reason
    examples: list[PreviewExample]
    images: int
    image_tokens: int  # a part of `tokens`
    unused_columns: dict[str, str]  # each with the flag that would use it, or "" if none would
    objective: str = "sft"
    labels: dict[str, int] = field(default_factory=dict)  # how many labelled answers are "good", and how many "bad"


def preview_job(settings: Settings, count: int) -> Preview:
    spec = resolve(settings, demo=not settings.data)
    if any(is_remote(entry) for entry in spec.config.data) and not settings.hub_tokens:
        spec = replace(spec, config=spec.config.replace(hub_tokens=HUB_TOKENS))
        log.info("Previewing the first million tokens or so of each hub dataset. --hub-tokens changes that.")
    if spec.config.objective != "sft":
        log.info(str(spec.choice))
    image_grid = spec.model_spec.config.image_grid
    files = find_data_files(spec).train
    tokenizer = choose_tokenizer(spec, files, download_weights=True)
    data = open_data(spec, files, tokenizer)

    row_lengths = data.row_lengths()
    lengths = {}
    if len(row_lengths):
        lengths = {name: int(np.percentile(row_lengths, share)) for name, share in PERCENTILES.items()}
    images = [image for of_example in data.image_refs_by_example() for image in of_example]
    image_tokens = sum(image_grid.units(image) for image in images) * image_grid.unit_tokens if image_grid else 0

    row_stats = data.row_stats
    return Preview(
        read=row_stats.read,
        kept=row_stats.read - row_stats.dropped,
        dropped=row_stats.dropped,
        cut=row_stats.cut,
        tokens=data.tokens,
        trained_tokens=data.trained_tokens,
        lengths=lengths,
        reasons=row_stats.reasons,
        problems=row_stats.places,
        examples=[decode_example(row, tokenizer) for row in data.preview(count)],
        images=len(images),
        image_tokens=image_tokens,
        unused_columns=row_stats.unused_columns,
        objective=spec.config.objective,
        labels=_count_labels(data),
    )


def _count_labels(data: Dataset) -> dict[str, int]:
    if not isinstance(data, LabelledDataset):
        return {}
    good = int(data.labels.sum())
    return {"good": good, "bad": len(data) - good}


def decode_example(row: PreviewRow, tokenizer: Tokenizer) -> PreviewExample:
    pieces = []
    text = ""
    end = 0
    for is_trained, tokens in groupby(row.trained):
        end += len(list(tokens))
        # Each piece is decoded from the start of the row, because a token's text can depend on the one before it.
        longer = tokenizer.decode(row.ids[:end], special=True)
        pieces.append((longer[len(text) :], is_trained))
        text = longer
    trained_text = "".join(piece for piece, is_trained in pieces if is_trained)
    return PreviewExample(text, trained_text, len(row.ids), pieces, row.label)
