"""The first stage of a run: from the settings that a user gave to a complete config, and the model that it names."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from homespun.data.dataset import FINETUNING_SPLIT, FIRST_SPLIT
from homespun.data.kinds import CHAT, LABELLED, PAIRS, PROMPTS, TEXT, DataKind
from homespun.data.media import has_images
from homespun.data.pairs import PAIR_KEYS
from homespun.data.readers.hub import PEEK_TOKENS, is_remote, local_files
from homespun.data.readers.rows import ReadOptions
from homespun.data.selection import choose_kind, select_files
from homespun.data.tokenizer import Tokenizer, read_special_tokens
from homespun.data.tokenizer_training import byte_tokenizer
from homespun.errors import InputError
from homespun.loading.model_folder import stop_ids
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import open_model, read_model_spec
from homespun.loading.towers import has_unloaded_tower, with_tower
from homespun.model.config import preset_config, read_model_config
from homespun.model.spec import ModelSpec
from homespun.runs.folder import RUNS
from homespun.runs.manifest import Lineage, RunManifest
from homespun.settings.presets import DEMO, PRESETS, pretraining_defaults
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import LENGTH_SETTINGS, LORA_SETTINGS, VISION_SETTINGS, Settings
from homespun.storage import hub
from homespun.teaching.suitability import require_same_tokens
from homespun.training.checks import check_config, check_pattern, refuse_unused
from homespun.training.finetuning import check_seq_len, finetuned_hf_config, finetuned_model_spec, method_defaults
from homespun.training.objective_choice import (
    OBJECTIVE_SETTINGS,
    Choice,
    assumed_data_kind,
    choose,
    default_length,
    finetuning_pace,
    inherited_objective,
    own_defaults,
    require_trained_model,
)
from homespun.training.parent import Parent
from homespun.training.scratch import Architecture

DEMO_MINUTES = 2.0
MAX_PARENT_NAME_BYTES = 140  # a continued run's default name begins with its parent's, and must still be a valid one
# Each is several times the largest in use. Beyond it, even finding out that the run cannot fit would take minutes.
MAX_SIZES = {
    "layers": 1000,
    "width": 2**18,
    "mlp_width": 2**20,
    "heads": 2**12,
    "head_dim": 2**14,
    "vocab_size": 2**22,
    "seq_len": 2**24,
    "batch_size": 2**17,
    "lora_rank": 2**16,
}


@dataclass(frozen=True)
class JobSpec:
    """What a job is, before its data has been tokenized."""

    settings: Settings  # as given
    config: RunConfig
    data_kind: DataKind
    base: Pretrained | None  # the model to fine-tune
    architecture: Architecture | None  # the model to pretrain with `from_scratch`. With neither, it is a preset
    split_version: int  # of the rule by which validation data is held out
    parent: Parent | None = None  # the run to continue, whose model this is. Then only adapters have a `base`
    lineage: Lineage | None = None  # what a continued run stored when it began, if it is being resumed
    choice: Choice | None = None  # how the command came to its objective
    teacher: Pretrained | None = None
    # Of a job that another machine has prepared. The model is then this one's, and no path in the config is opened.
    received: RunManifest | None = None

    @property
    def found_kind(self) -> DataKind:
        """What the files hold, which the objective may open as another kind."""
        return self.choice.found if self.choice else self.data_kind

    @property
    def changes_objective(self) -> bool:
        """Whether it continues a run that had another objective."""
        return self.parent is not None and self.parent.config.objective != self.config.objective

    @property
    def learned_stop_ids(self) -> set[int]:
        """The tokens with which the model to start from ends a text. An untrained one has none."""
        if self.parent:
            return set(stop_ids(self.parent.manifest.config))
        return set(stop_ids(self.base.config)) if self.base else set()

    @cached_property
    def named_tokenizer(self) -> Tokenizer | None:
        """The one that the `tokenizer` setting names."""
        if not self.config.tokenizer:
            return None
        special_tokens = read_special_tokens(self.config.special_tokens)
        if self.config.tokenizer == "bytes":
            return byte_tokenizer(special_tokens)
        return Tokenizer.open(self.config.tokenizer, special_tokens)

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        """The model's config.json. When pretraining, its vocabulary is provisional until there is a tokenizer."""
        if self.received:
            return self.received.config
        if self.parent:
            return self.parent.manifest.config
        if self.base:
            return finetuned_hf_config(self.config, self.base)
        vocab_size = self.named_tokenizer.size if self.named_tokenizer else self.config.vocab_size
        assert vocab_size
        return self.pretraining_hf_config(vocab_size, eos_id=0)

    @cached_property
    def model_spec(self) -> ModelSpec:
        if self.received:
            model_spec = read_model_spec(self.received)
        elif self.parent:
            model_spec = self.parent.model_spec
            if model_spec.lora:
                model_spec = replace(model_spec, lora=replace(model_spec.lora, dropout=self.config.lora_dropout or 0.0))
        elif self.base:
            model_spec = finetuned_model_spec(self.config, self.base, self.hf_config)
        else:
            model_spec = ModelSpec(read_model_config(self.hf_config))
        if model_spec.config.pattern:
            check_pattern(model_spec.config.pattern, self.data_kind, self.config.seq_len)
        return model_spec

    def pretraining_hf_config(self, vocab_size: int, eos_id: int) -> dict[str, Any]:
        if self.architecture:
            return self.architecture.for_tokenizer(self.config, vocab_size, eos_id)
        return preset_config(self.config, vocab_size, eos_id)


def resolve(
    settings: Settings,
    demo: bool = False,
    base: Pretrained | None = None,
    data_kind: DataKind | None = None,
    parent: Parent | None = None,
) -> JobSpec:
    """Fill in the defaults, which depend on the model and on the data's first rows. No weights are downloaded.

    With `demo`, the data is the built-in text. A caller that has any of the other arguments already can pass it.
    """
    _refuse_absurd_sizes(settings)
    settings = _with_label_column(settings)
    if settings.continue_from:
        return _resolve_continued(settings, parent or Parent.find(settings), base, data_kind)
    architecture = None
    if settings.model.lower() not in PRESETS:
        if settings.from_scratch:
            architecture = Architecture.open(settings)
        elif base is None:
            base = open_model(settings.model, trusted=settings.trust_remote_code)
    if not (base and (base.model_spec.config.tower or has_unloaded_tower(base))):
        refuse_unused(settings, VISION_SETTINGS, f"{settings.model} reads no images")
    if base and demo:
        raise InputError(f"Fine-tuning {settings.model} needs --data.")

    data, val_data = _training_and_validation_data(settings)
    choice = choose(settings, data_kind or _data_kind(data, settings, base))
    data_kind = choice.data_kind
    if not base:
        require_trained_model(choice, settings.model)
    if not data_kind.uses_chat_template:
        refuse_unused(settings, ["chat_template", "train_on"], "the data is plain text")
    _refuse_train_on(settings, data_kind)
    if base and has_unloaded_tower(base) and _needs_tower(settings, data, val_data, data_kind):
        base = with_tower(base)

    values = settings.given
    if demo and settings.model == "2m":
        values = DEMO | values
    if not values.keys() & LENGTH_SETTINGS:
        values |= {"minutes": DEMO_MINUTES} if demo else default_length(choice.objective)

    if base:
        defaults = method_defaults(settings, base, data_kind)
        defaults |= finetuning_pace(
            choice.objective, defaults["method"], settings.optimizer, base.model_spec.config.width
        )
        model = base.name
    elif architecture:
        _refuse_finetuning_settings(settings)
        defaults = architecture.defaults(settings)
        model = settings.model if hub.is_hub_id(settings.model) else _absolute(settings.model)
    else:
        _refuse_finetuning_settings(settings)
        defaults = pretraining_defaults(settings.replace(**values))
        model = settings.model.lower()

    names = {"name": run_name(settings), "model": model}
    paths = _absolute_data(data, val_data) | _absolute_paths(settings)
    config = RunConfig.model_validate(defaults | own_defaults(choice) | values | paths | names)
    check_config(settings, config)
    split_version = FINETUNING_SPLIT if base else FIRST_SPLIT
    return _with_teacher(JobSpec(settings, config, data_kind, base, architecture, split_version, choice=choice))


def _with_teacher(spec: JobSpec) -> JobSpec:
    if not spec.config.teacher:
        return spec
    try:
        teacher = open_model(spec.config.teacher, trusted=spec.settings.trust_remote_code)
    except InputError as error:
        raise InputError(f"Cannot open the teacher: {error}") from None
    if teacher.path.resolve() == (RUNS / spec.config.name).resolve():
        raise InputError(f"{RUNS / spec.config.name} is the teacher, so it cannot be this run too. Use another --name.")
    if spec.base:  # any other student's tokenizer is settled with its data
        require_same_tokens(teacher, spec.base.tokenizer, is_pretraining=False)
    name = teacher.name if hub.is_hub_id(teacher.name) else str(teacher.path)
    return replace(spec, config=spec.config.replace(teacher=name), teacher=teacher)


def _resolve_continued(
    settings: Settings, parent: Parent, base: Pretrained | None, data_kind: DataKind | None
) -> JobSpec:
    """The parent's settings take the place of the defaults."""
    values = parent.recipe(settings)
    if settings.data:
        data, val_data = _training_and_validation_data(settings)
        values |= _absolute_data(data, val_data)
        if "columns" not in settings.given:
            values["columns"] = _with_both_answers(parent.columns_for(data), settings)
        reading = settings.replace(columns=values["columns"], objective=values["objective"])
        found = data_kind or _data_kind(data, reading, base)
        choice = _continued_choice(settings, parent, found)
        if not val_data and "val_data" not in settings.given:
            values["val_data"] = parent.val_data_for(values["data"], values["columns"], choice.data_kind)
    else:
        values |= _absolute_data(values["data"], values["val_data"])
        if "columns" not in settings.given:
            values["columns"] = _with_both_answers(values["columns"], settings)
        choice = _continued_choice(settings, parent, _kind_of_parents_data(settings, parent, values))
    data_kind = choice.data_kind
    if choice.objective != parent.config.objective:
        values = _with_new_objective(values, settings, choice, parent)
    elif choice.entry.settings.get("on_policy") != parent.config.on_policy:
        same_teacher = {key: values[key] for key in ("teacher", "teacher_top_k")}
        values = _with_new_objective(values, settings, choice, parent) | same_teacher

    if not data_kind.uses_chat_template:
        refuse_unused(settings, ["chat_template", "train_on"], "the data is plain text")
        values |= {"chat_template": None, "train_on": "answers"}
    elif not parent.manifest.chat:
        values["chat_template"] = _absolute_paths(settings).get("chat_template", settings.chat_template)
    _refuse_train_on(settings, data_kind)
    if not parent.model_spec.lora:
        refuse_unused(settings, ["lora_dropout"], "method is full")
    if not parent.model_spec.config.tower:
        refuse_unused(settings, VISION_SETTINGS, f"{settings.continue_from} reads no images")
    if all(values.get(key) is None for key in LENGTH_SETTINGS):
        values |= default_length(choice.objective)
    if settings.seq_len != parent.config.seq_len:
        check_seq_len(settings.seq_len, parent.model_spec.config, parent.config.name)

    config = RunConfig.model_validate(values | {"name": run_name(settings), "continue_from": parent.name})
    check_config(settings, config)
    base = base or parent.open_base(settings.trust_remote_code)
    split_version = FINETUNING_SPLIT if parent.manifest.base else FIRST_SPLIT
    return _with_teacher(JobSpec(settings, config, data_kind, base, None, split_version, parent, choice=choice))


def _with_both_answers(columns: list[str], settings: Settings) -> list[str]:
    """A parent's `columns`, less the entry by which it took one side of the pairs, if this run is to compare them."""
    if assumed_data_kind(settings) not in (PAIRS, LABELLED):
        return columns
    one_side = {f"{name}={key}" for name in ("completion", "messages") for key in PAIR_KEYS}
    return [entry for entry in columns if entry.lower() not in one_side]


def _continued_choice(settings: Settings, parent: Parent, found: DataKind) -> Choice:
    keeps_objective = settings.objective in (None, parent.config.objective) and not settings.reward
    if keeps_objective and settings.on_policy is None and found is parent.found_kind:
        settings = settings.replace(on_policy=parent.config.on_policy)
    return choose(settings, found, inherited_objective(parent.config.objective, parent.found_kind, found))


def _kind_of_parents_data(settings: Settings, parent: Parent, values: dict[str, Any]) -> DataKind:
    """Other columns may make something else of the same files."""
    if values["columns"] == parent.config.columns or not values["data"]:
        return parent.found_kind
    return _data_kind(values["data"], settings.replace(columns=values["columns"]), base=None)


def _with_new_objective(values: dict[str, Any], settings: Settings, choice: Choice, parent: Parent) -> dict[str, Any]:
    """What the parent chose for its own objective gives way to the new one's defaults."""
    left_behind = {*OBJECTIVE_SETTINGS, *LENGTH_SETTINGS, "train_on"}
    width = parent.model_spec.config.width
    defaults = own_defaults(choice) | finetuning_pace(choice.objective, values["method"], values["optimizer"], width)
    kept = {key: value for key, value in values.items() if key not in left_behind or key in settings.given}
    return kept | {key: value for key, value in defaults.items() if key not in settings.given}


def run_name(settings: Settings) -> str:
    """The default comes from the model and the data, so that the same command finds the same run."""
    if settings.name:
        return settings.name
    if settings.continue_from:
        parent = Path(_absolute(settings.continue_from)).name.encode()[:MAX_PARENT_NAME_BYTES].decode(errors="ignore")
        return f"{_slug(parent, None) or 'run'}-{_data_name(settings.data[0]) if settings.data else 'continued'}"
    if not settings.data:
        return "demo" if settings.model == "2m" else f"demo-{_slug(settings.model)}"
    return f"{_slug(settings.model) or 'model'}-{_data_name(settings.data[0])}"


def _data_name(entry: str) -> str:
    if is_remote(entry):
        entry = entry.split(":")[1]  # of hf:owner/name:subset:split
    before_glob = re.split(r"[*?]", entry)[0]
    stem = Path(os.path.abspath(before_glob)).name.partition(".")[0]
    return _slug(stem) or "data"


def split_folder(data: list[str]) -> list[Path]:
    """If `data` is one folder with train.jsonl beside valid.jsonl or test.jsonl, as mlx-lm's are, those files."""
    if len(data) != 1:
        return []
    train = Path(data[0], "train.jsonl").expanduser()
    splits = [train.with_stem(stem) for stem in ("valid", "val", "validation", "test")]
    held_out = [path for path in splits if path.is_file()]
    return [train, *held_out] if train.is_file() and held_out else []


def _training_and_validation_data(settings: Settings) -> tuple[list[str], list[str]]:
    """Of a folder of splits, only the first is trained on."""
    splits = split_folder(settings.data)
    if not splits:
        return settings.data, settings.val_data
    train, held_out = splits[:2]
    if settings.val_data or held_out.stem == "test":
        return [str(train)], settings.val_data
    return [str(train)], [str(held_out)]


def _refuse_absurd_sizes(settings: Settings) -> None:
    for key, most in MAX_SIZES.items():
        value = getattr(settings, key)
        if value and value > most:
            raise InputError(f"{key} is {value:,}, and the most that Homespun takes is {most:,}.")


def _data_kind(data: list[str], settings: Settings, base: Pretrained | None) -> DataKind:
    if data:
        return choose_kind(data, ReadOptions.of(settings), PEEK_TOKENS, wanted=assumed_data_kind(settings))
    return assumed_data_kind(settings) or (CHAT if base else TEXT)  # for the demo, or a plan without data


def _with_label_column(settings: Settings) -> Settings:
    """Whoever asks for KTO has said that a `label` column rates the answers, even where that was in doubt."""
    if settings.objective == "kto" and settings.data:
        with contextlib.suppress(InputError):  # if the data is at fault, reading it in earnest says so
            labelled = settings.replace(columns=[*settings.columns, "label=label"])
            if (
                _data_kind(settings.data, settings, None) is CHAT
                and _data_kind(settings.data, labelled, None) is LABELLED
            ):
                return labelled
    return settings


def _refuse_train_on(settings: Settings, data_kind: DataKind) -> None:
    if data_kind in (PAIRS, LABELLED):
        refuse_unused(settings, ["train_on"], "a preference is about the last answer")
    if data_kind is PROMPTS:
        refuse_unused(settings, ["train_on"], "only the model's own answers are trained on")


def _needs_tower(settings: Settings, data: list[str], val_data: list[str], data_kind: DataKind) -> bool:
    """A plan without data takes any setting for images as the sign that there will be some."""
    if not data:
        return any(getattr(settings, key) != Settings.model_fields[key].default for key in VISION_SETTINGS)
    files = []
    read_options = ReadOptions.of(settings)
    if data_kind.uses_chat_template:
        for setting, entries in {"data": data, "val_data": val_data}.items():
            selection = select_files(entries, setting, data_kind, read_options, for_training=setting == "data")
            files += selection.keep(local_files(entries, setting, tokens=PEEK_TOKENS))
    if has_images(files, read_options) or settings.train_vision:
        return True
    refuse_unused(settings, VISION_SETTINGS, "the data has no images")
    return False


def _refuse_finetuning_settings(settings: Settings) -> None:
    if settings.method not in (None, "full"):
        raise InputError(
            f"method {settings.method} adapts a trained model, and {settings.model} is untrained. "
            "Give --model a hub id, a model folder or a run."
        )
    refuse_unused(settings, (*LORA_SETTINGS, "quant_bits"), f"{settings.model} is pretrained in full")


def _absolute_data(data: list[str], val_data: list[str]) -> dict[str, Any]:
    """Paths are stored as absolute ones, so that config.yaml repeats the run from any folder."""
    return {
        "data": [entry if is_remote(entry) else _absolute(entry) for entry in data],
        "val_data": [entry if is_remote(entry) else _absolute(entry) for entry in val_data],
    }


def _absolute_paths(settings: Settings) -> dict[str, Any]:
    paths = {}
    if settings.attention_code:
        paths["attention_code"] = _absolute(settings.attention_code)
    for key in ("tokenizer", "adapter", "chat_template"):
        value = getattr(settings, key)
        if value not in (None, "bytes", "plain") and not hub.is_hub_id(value):
            paths[key] = _absolute(value)
    return paths


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())


def _slug(text: str, length: int | None = 48) -> str:
    """The last part of a path or hub id, as a short folder name."""
    return re.sub(r"[^\w.-]+", "-", Path(text).name).strip("-.")[:length]
