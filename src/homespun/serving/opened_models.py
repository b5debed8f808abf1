"""From a name in the catalog to a model's files and its tokenizer. Any thread may do this, since it needs no device."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from homespun.comparing.measuring import PLAIN_USER_TURN
from homespun.data.chat_template import plain_template
from homespun.inference.prompter import Prompter
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import open_base, open_model
from homespun.loading.towers import has_unloaded_tower, with_tower
from homespun.runs.checkpoints import WEIGHTS
from homespun.runs.folder import RunFolder
from homespun.runs.status import UNREADABLE
from homespun.serving.catalog import Catalog, ListedModel
from homespun.serving.refusals import ModelUnavailable


class ModelId(NamedTuple):
    name: str
    version: Hashable  # changes with the weights that the name stands for
    adds_tower: bool = False  # a model whose vision tower is optional gets it only for prompts with images


@dataclass(eq=False)
class OpenedModel:
    """While it lives, a live run does not prune its checkpoint."""

    id: ModelId
    pretrained: Pretrained
    prompter: Prompter
    base_key: str | None  # of its weights without its adapters. None if no other model can have the same
    chat_stops: Sequence[str] = ()  # strings that end its answers to a chat
    last_used: float = field(default_factory=time.monotonic)

    @cached_property
    def for_images(self) -> "OpenedModel":
        pretrained = with_tower(self.pretrained)
        prompter = replace(self.prompter, config=pretrained.model_spec.config)
        return replace(self, id=self.id._replace(adds_tower=True), pretrained=pretrained, prompter=prompter)

    def for_prompt(self, has_images: bool) -> "OpenedModel":
        return self.for_images if has_images and has_unloaded_tower(self.pretrained) else self


class OpenedModels:
    """A run is opened again when it has a newer checkpoint."""

    def __init__(self, catalog: Catalog, trusted: bool) -> None:
        self._catalog = catalog
        self._trusted = trusted
        self._opened: dict[str, tuple[ListedModel, OpenedModel]] = {}
        self._opening: dict[str, threading.Lock] = defaultdict(threading.Lock)  # by name

    def get(self, name: str) -> OpenedModel:
        """Raises UnknownModel or ModelUnavailable. It may download a base, and verifies a checkpoint."""
        listed = self._catalog.model(name)
        with self._opening[name]:
            model_id = ModelId(name, _version(listed))
            _, model = self._opened.get(name, (None, None))
            if model is None or model.id != model_id:
                try:
                    model = _open(listed, model_id, self._trusted)
                except UNREADABLE as error:
                    raise ModelUnavailable(f"{name} cannot be opened. {error}") from None
            model.last_used = time.monotonic()
            self._opened[name] = listed, model
            return model

    def forget(self, idle_seconds: float = -math.inf) -> None:
        """Let go of those that have been idle for so long, and of checkpoints that are no longer the newest."""
        for name, (listed, model) in list(self._opened.items()):
            if time.monotonic() - model.last_used > idle_seconds or _version(listed) != model.id.version:
                self._opened.pop(name, None)


def _version(listed: ListedModel) -> Hashable:
    """A run that was overwritten can come to the same step again, so the step alone would not do."""
    if listed.run is None:
        return None
    try:
        if listed.is_base:
            return listed.run.path, listed.created
        for step, path in listed.run.checkpoints.paths().items():
            stat = (path / WEIGHTS).stat()
            return step, stat.st_ino, stat.st_mtime_ns
    except OSError:  # opening it will say what is wrong, or fall back to an earlier checkpoint
        pass
    return None


def _open(listed: ListedModel, model_id: ModelId, trusted: bool) -> OpenedModel:
    if listed.run is None:
        assert listed.published
        model = listed.published
        prompter = Prompter(model.model_spec.config, model.tokenizer, model.stops, listed.chat)
        opened = OpenedModel(model_id, model, prompter, model.key)
    elif listed.is_base:
        opened = _open_base(listed, listed.run, model_id, trusted)
    else:
        opened = _open_run(listed, listed.run, model_id, trusted)
    for model in opened.pretrained.lineage:
        _ = model.weights  # any download happens here, where it holds up no answer
    return opened


def _open_run(listed: ListedModel, run: RunFolder, model_id: ModelId, trusted: bool) -> OpenedModel:
    model = open_model(run.path, "last", trusted)
    prompter = _prompter(model, listed.chat, run, model.seq_len)
    if model.base:
        return OpenedModel(model_id, model, prompter, model.base.key)
    # A key takes a digest of all the weights, which is too slow for each checkpoint of a live run.
    return OpenedModel(model_id, model, prompter, None if run.is_being_trained() else model.key)


def _open_base(listed: ListedModel, run: RunFolder, model_id: ModelId, trusted: bool) -> OpenedModel:
    """It is asked as `compare` asks it: in the run's template, unless the user gave the run one of their own."""
    manifest = run.manifest()
    model = open_base(manifest, trusted, run)
    if manifest.chat and not manifest.settings["chat_template"]:
        model = replace(model, read_tokenizer=run.tokenizer)
    own_run = RunFolder(model.path)
    seq_len = max(manifest.settings["seq_len"], model.seq_len if own_run.exists() else 0)

    # A model that was never taught the plain template goes on to write the user's next turn.
    has_plain_template = model.tokenizer.template in (None, plain_template(model.tokenizer))
    is_untaught = has_plain_template and not (own_run.exists() and own_run.manifest().chat)
    chat_stops = [PLAIN_USER_TURN] if is_untaught else []
    return OpenedModel(
        model_id, model, _prompter(model, listed.chat, run, seq_len), (model.base or model).key, chat_stops
    )


def _prompter(model: Pretrained, chat: bool, run: RunFolder, trained_seq_len: int) -> Prompter:
    parse_special_tokens = run.manifest().settings.get("parse_special_tokens", False)
    return Prompter(model.model_spec.config, model.tokenizer, model.stops, chat, parse_special_tokens, trained_seq_len)
