"""The models to compare: the runs that were named, and each of their bases once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from homespun.data.chat_template import ChatTemplate
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.inference.context import Context, model_context
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import open_model
from homespun.runs.folder import RunFolder


@dataclass(eq=False)
class Contender:
    name: str
    model: Pretrained
    folder: RunFolder | None  # if the model is a run
    text_tokenizer: Tokenizer  # a run has its base's, as training on chats may change which token ends a text
    base: "Contender | None" = None
    answers_freely: bool = False  # whether it is compared with a run that trained on its own answers
    tuned_seq_len: int = 0  # of a base: the longest at which one of the runs was tuned from it

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.model.tokenizer, self.model.stops)

    @cached_property
    def trained_with(self) -> dict[str, Any]:
        """A run's settings."""
        return self.folder.manifest().settings if self.folder else {}

    @cached_property
    def trained_on_chats(self) -> bool:
        return self.folder is not None and self.folder.manifest().chat

    @property
    def max_new_tokens(self) -> int | None:
        """Of a run that trained on its own answers."""
        return self.trained_with.get("max_new_tokens")

    @property
    def trained_seq_len(self) -> int:
        """A base is given as much context as its runs have."""
        return max(self.model.seq_len if self.folder else 0, self.tuned_seq_len)

    @property
    def context(self) -> Context:
        return model_context(self.model.model_spec.config, self.trained_seq_len)

    @property
    def step(self) -> int | None:
        return int(self.model.version) if self.folder and self.model.version else None


def open_runs(names: Sequence[str | Path], checkpoint: str | int, trusted: bool) -> list[Contender]:
    """`checkpoint` is for those that are runs. A model folder or a hub id may stand beside them."""
    if not names:
        raise InputError("compare needs at least one run.")
    has_runs = any(RunFolder.find(name) for name in names)
    runs: list[Contender] = []
    for name in names:
        folder = RunFolder.find(name)
        model = open_model(name, checkpoint if folder or not has_runs else "last", trusted)
        if any(run.model.path == model.path for run in runs):
            raise InputError(f"{name} is named twice. To compare two checkpoints of a run, run compare for each.")
        runs.append(Contender(_short_name(model), model, folder, model.tokenizer))
    return runs


def with_bases(runs: Sequence[Contender]) -> list[Contender]:
    """The bases, and then the other runs. A base that was itself named is not added again."""
    bases: list[Contender] = []
    for run in runs:
        if run.model.open_origin is None:
            continue
        origin = run.model.open_origin()
        base = next((known for known in (*bases, *runs) if known is not run and _is_same(known.model, origin)), None)
        run.base = base or _base_of(run, origin)
        run.base.tuned_seq_len = max(run.base.tuned_seq_len, run.model.seq_len)
        run.text_tokenizer = origin.tokenizer
        if run.base not in bases:
            bases.append(run.base)

    contenders = bases + [run for run in runs if run not in bases]
    if len(contenders) == 1:
        raise InputError(
            f"{runs[0].name} was not fine-tuned from another model, so it has no base to be compared with. "
            "Name a second run, or measure this one with `homespun eval`."
        )
    _make_names_unique(contenders)
    return contenders


def _base_of(run: Contender, origin: Pretrained) -> Contender:
    """The base is asked in its own chat template, unless training found that it had never learned that one."""
    model = origin
    if run.trained_on_chats and not run.trained_with["chat_template"]:
        model = replace(origin, read_tokenizer=lambda: run.model.tokenizer)
    folder = RunFolder(origin.path)
    return Contender(_short_name(origin), model, folder if folder.exists() else None, origin.tokenizer)


def _is_same(first: Pretrained, second: Pretrained) -> bool:
    return first.version == second.version and first.key == second.key


def _short_name(model: Pretrained) -> str:
    """A hub id, or a folder's own name."""
    return Path(model.name).name if Path(model.name).is_absolute() else model.name


def _make_names_unique(contenders: Sequence[Contender]) -> None:
    """Two may be checkpoints of one run, or lie in different folders."""
    for longer_name in (_name_with_version, lambda contender: f"{contender.model.name}@{contender.model.version}"):
        counts = Counter(contender.name for contender in contenders)
        for contender in contenders:
            if counts[contender.name] > 1:
                contender.name = longer_name(contender)


def _name_with_version(contender: Contender) -> str:
    version = contender.model.version
    return f"{contender.name}@{version[:8]}" if version else contender.model.name
