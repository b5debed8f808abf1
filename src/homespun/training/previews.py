"""What exactly a run would train on."""

import logging
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from homespun.data.batches import UNTRAINED, Example
from homespun.data.chats import Chats
from homespun.data.datasets import open_dataset
from homespun.data.remote import is_remote
from homespun.data.vocabulary import Vocabulary
from homespun.runs.published import stop_ids
from homespun.training.job import Recipe, data_files, job_vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shown:
    text: str
    trained_text: str
    tokens: int
    pieces: list[tuple[str, bool]]  # the text again, each part with whether it is trained


@dataclass(frozen=True)
class Preview:
    read: int
    kept: int
    dropped: int
    cut: int
    tokens: int
    trained_tokens: int
    lengths: dict[str, int]  # of chats or documents, in tokens
    reasons: dict[str, int]
    problems: list[dict[str, Any]]  # file, line and reason of the first 100 rows for each reason
    examples: list[Shown]
    images: int
    image_tokens: int  # a part of `tokens`


def preview_job(recipe: Recipe, count: int) -> Preview:
    settings = recipe.settings
    if any(map(is_remote, settings.data)) and not settings.hub_tokens:
        recipe = replace(recipe, settings=(settings := settings.but(hub_tokens=10**6)))
        log.info("Previewing the first million tokens or so of each hub dataset. --hub-tokens changes that.")
    vocabulary = job_vocabulary(recipe)
    stops = sorted({vocabulary.end, *stop_ids(recipe.base.config if recipe.base else {})})
    data = open_dataset(
        data_files(settings)["data"], vocabulary, settings, recipe.chat, stops, sizing=(sizing := recipe.shape.sizing)
    )
    lengths = data.index["length"] if isinstance(data, Chats) else data.document_lengths()
    examples = (
        data.examples(range(min(count, len(data)))) if isinstance(data, Chats) else data.documents(lengths[:count])
    )
    shares = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100} if len(lengths) else {}
    tally = data.tally
    pictures = [picture for each in data.shown() for picture in each] if isinstance(data, Chats) else []
    return Preview(
        read=tally.read,
        kept=tally.read - tally.dropped,
        dropped=tally.dropped,
        cut=tally.cut,
        tokens=data.tokens,
        trained_tokens=data.trained,
        lengths={name: int(np.percentile(lengths, share)) for name, share in shares.items()},
        reasons=tally.reasons,
        problems=tally.places,
        examples=[_shown(example, vocabulary, isinstance(data, Chats)) for example in examples],
        images=len(pictures),
        image_tokens=sum(map(sizing.units, pictures)) * sizing.unit_tokens if sizing else 0,
    )


def _shown(example: Example, vocabulary: Vocabulary, with_first: bool) -> Shown:
    """A document's first input is the end of the document before it."""
    ids = [*example.inputs.tolist(), int(example.targets[-1])][0 if with_first else 1 :]
    trained = [False, *(example.targets != UNTRAINED).tolist()][0 if with_first else 1 :]
    pieces, done, end = [], "", 0
    for flag, run in groupby(trained):
        end += len(list(run))
        text = vocabulary.decode(
            ids[:end], special=True
        )  # from the start, as a token's text can depend on the one before
        pieces.append((text[len(done) :], flag))
        done = text
    return Shown(done, "".join(text for text, flag in pieces if flag), len(ids), pieces)
