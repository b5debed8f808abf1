"""From the settings that a user gave to everything that a run needs, short of the weights."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from homespun import hub
from homespun.data.bpe import byte_vocabulary, train_bpe
from homespun.data.cache import cached
from homespun.data.demo import demo_corpus
from homespun.data.sources import content_key, find_files
from homespun.data.text import Text, open_text
from homespun.data.vocabulary import Vocabulary
from homespun.errors import InputError
from homespun.model.network import Network
from homespun.model.shape import preset_config, read_shape
from homespun.optim.rules import Optimizer
from homespun.planning.work import Work
from homespun.settings.presets import PRESETS, pretraining_defaults
from homespun.settings.reading import suggestion
from homespun.settings.schema import LENGTHS, Settings

log = logging.getLogger(__name__)

HELD_OUT, MOST_HELD_OUT = 0.02, 2**15  # a share of the tokens, and a count
DEMO = {"minutes": 2.0, "vocab_size": 2048, "seq_len": 128, "batch_size": 16}


@dataclass(frozen=True)
class Job:
    settings: Settings  # with every default filled in
    config: dict[str, Any]
    work: Work
    vocabulary: Vocabulary
    train: Text
    val: Text


def run_name(given: Settings) -> str:
    if given.name:
        return given.name
    if not given.data:
        return "demo" if given.model == "2m" else f"demo-{_word(given.model)}"
    first = Path(os.path.abspath(re.split(r"[*?]", given.data[0])[0]))
    return f"{_word(given.model)}-{_word(first.name.partition('.')[0]) or 'data'}"


def with_defaults(given: Settings, demo: bool) -> Settings:
    if given.model.lower() not in PRESETS:
        raise InputError(
            f"model {given.model!r} is not a preset.{suggestion(given.model, PRESETS)} They are {', '.join(PRESETS)}."
        )
    chosen = given.given
    length = {} if chosen.keys() & LENGTHS else {"minutes": DEMO["minutes"]} if demo else {"epochs": 1.0}
    if demo and given.model == "2m":
        chosen = {key: value for key, value in DEMO.items() if key not in LENGTHS} | chosen
    places = {
        key: [os.path.abspath(Path(path).expanduser()) for path in getattr(given, key)] for key in ("data", "val_data")
    }
    if given.tokenizer not in (None, "bytes") and not hub.is_hub_id(str(given.tokenizer)):
        chosen["tokenizer"] = os.path.abspath(Path(str(given.tokenizer)).expanduser())
    defaults = pretraining_defaults(given.but(**chosen))
    return Settings.model_validate(
        defaults | length | chosen | places | {"name": run_name(given), "model": given.model.lower()}
    )


def data_files(settings: Settings) -> dict[str, list[Path]]:
    return {"data": find_files(settings.data) or [demo_corpus()], "val_data": find_files(settings.val_data, "val_data")}


def contents(settings: Settings) -> dict[str, str]:
    """A digest of each input, by the setting that names it."""
    digests = {key: content_key(files) for key, files in data_files(settings).items()}
    return digests | {"tokenizer": named_vocabulary(settings).key if settings.tokenizer else ""}


def named_vocabulary(settings: Settings) -> Vocabulary:
    return byte_vocabulary() if settings.tokenizer == "bytes" else Vocabulary.open(str(settings.tokenizer))


def describe(settings: Settings, config: dict[str, Any], train: Text | None = None) -> Work:
    steps = settings.steps
    if settings.tokens:
        steps = -(-settings.tokens // (settings.batch_size * settings.seq_len))
    elif settings.epochs and train:
        steps = train.steps_for(settings.epochs, settings.batch_size)
    optimizer = Optimizer(settings.optimizer, settings.weight_decay, settings.beta1, settings.beta2)
    return Work(Network(read_shape(config)), optimizer, settings.seq_len, settings.batch_size, steps, settings.minutes)


def outline(settings: Settings, like: Work | None = None) -> Work:
    """The work, without looking at the data."""
    size = named_vocabulary(settings).size if settings.tokenizer else settings.vocab_size
    return describe(settings, preset_config(settings, size, 0))


def prepare(given: Settings, settings: Settings, vocabulary: Vocabulary | None = None) -> Job:
    """Tokenize the data, unless that was done before. A resumed run brings its own `vocabulary`."""
    preset_config(settings, settings.vocab_size, 0)  # an impossible shape is refused before any work
    files = data_files(settings)
    vocabulary = vocabulary or _vocabulary(settings, files["data"])
    if settings.tokenizer:
        if given.vocab_size not in (None, vocabulary.size):
            raise InputError(
                f"vocab_size is {given.vocab_size}, but tokenizer {given.tokenizer} has {vocabulary.size}."
            )
        settings = settings.but(vocab_size=vocabulary.size)
    train = open_text(files["data"], vocabulary, settings.seq_len, settings.skip_bad_rows)
    if files["val_data"]:
        val = open_text(files["val_data"], vocabulary, settings.seq_len, settings.skip_bad_rows)
        if val.tokens > settings.val_tokens:
            _, val = val.split(settings.val_tokens, vocabulary)
    else:
        train, val = train.split(
            max(1, min(int(train.tokens * HELD_OUT), MOST_HELD_OUT, settings.val_tokens)), vocabulary
        )
    config = preset_config(settings, vocabulary.size, vocabulary.end)
    return Job(settings, config, describe(settings, config, train), vocabulary, train, val)


def _vocabulary(settings: Settings, files: list[Path]) -> Vocabulary:
    if settings.tokenizer:
        return named_vocabulary(settings)
    size, skip = settings.vocab_size, settings.skip_bad_rows
    folder = cached("bpe", (content_key(files), size, skip), lambda folder: train_bpe(files, size, skip).save(folder))
    vocabulary = Vocabulary.open(folder)
    if vocabulary.size < size:
        log.info("The data has enough variety for only %d of the %d tokens asked for.", vocabulary.size, size)
    return vocabulary


def _word(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(text).name).strip("-.")[:48]
