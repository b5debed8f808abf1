"""The objectives that a run can have, and which of them follows from its settings and its data.

To add an objective, write it in `objectives/`, add its name and settings to the schema, and list it in `OBJECTIVES`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from homespun.backends.objective_work import NEXT_TOKEN_WORK, ObjectiveWork
from homespun.data.dataset import Dataset
from homespun.data.kinds import LABELLED, PAIRS, PREFERRED, DataKind, kind_named
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.model.spec import ModelSpec
from homespun.objectives.base import Objective
from homespun.objectives.distill import Distill
from homespun.objectives.kto import Kto
from homespun.objectives.next_token import NextToken
from homespun.objectives.pairs import Dpo, Orpo, Simpo
from homespun.settings.finetuning_defaults import BATCH_SIZE, Length, finetuning_lr
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import Settings, flag, sections
from homespun.training.checks import refuse_unused
from homespun.training.grpo_setup import build_grpo

# Each objective uses some of these, and refuses the others.
OBJECTIVE_SETTINGS = tuple(name for name in sections()["Objective"] if name != "objective")
PREFERENCE_LR_SCALE = 1 / 30  # For full training of 8B, this is near TRL's 1e-6.


class ObjectiveInputs(NamedTuple):
    """What an objective is built from. It is built for `plan` too, so heavy work belongs in its `start`."""

    config: RunConfig
    model_spec: ModelSpec
    tokenizer: Tokenizer
    train: Dataset
    val: Dataset
    steps: int | None  # None if the run's length is in minutes


@dataclass(frozen=True)
class ObjectiveEntry:
    title: str
    data_kinds: tuple[str, ...]  # by name. The data is opened as the first of them that can read it
    build: Callable[[ObjectiveInputs], Objective]
    settings: Mapping[str, Any] = field(default_factory=dict)  # those that it uses, each with its default
    requires: str | None = None  # a setting without which it cannot run. Giving that setting chooses the objective
    lr_scale: float = 1.0  # its default rate, as a multiple of that of supervised fine-tuning
    batch_size: int = BATCH_SIZE
    length: Mapping[str, float] = field(default_factory=dict)  # the default, such as {"steps": 100}
    needs_trained_model: bool = True
    work: Callable[[RunConfig], ObjectiveWork] = lambda config: NEXT_TOKEN_WORK  # what the planner is told


def _pair_work(reference_passes: int) -> ObjectiveWork:
    return ObjectiveWork(branches=2, has_terms=True, joint_branches=True, reference_passes=reference_passes)


def _grpo_work(config: RunConfig) -> ObjectiveWork:
    assert config.group_size and config.max_new_tokens
    return ObjectiveWork(
        branches=config.group_size,
        has_terms=True,
        scoring_passes=1 if config.beta else 0,
        max_new_tokens=config.max_new_tokens,
        swaps_weights=bool(config.beta),
    )


def _distill_work(config: RunConfig) -> ObjectiveWork:
    assert config.teacher_top_k
    return ObjectiveWork(has_terms=True, soft_targets=config.teacher_top_k, max_new_tokens=config.max_new_tokens or 0)


def _distill(inputs: ObjectiveInputs) -> Objective:
    config = inputs.config
    assert config.beta is not None
    return Distill(config.beta, bool(config.on_policy), inputs.val)


# Where no setting decides, the default is the first that takes the data as it is.
OBJECTIVES = {
    "sft": ObjectiveEntry(
        title="next-token prediction",
        data_kinds=("chat", "text", "preferred"),
        build=lambda inputs: NextToken(),
        needs_trained_model=False,
    ),
    "dpo": ObjectiveEntry(
        work=lambda config: _pair_work(reference_passes=1),
        title="direct preference optimization",
        data_kinds=("pairs",),
        build=lambda inputs: Dpo(inputs.config, inputs.val),
        settings={"beta": 0.1, "nll_weight": 0.0},
        lr_scale=PREFERENCE_LR_SCALE,
    ),
    "orpo": ObjectiveEntry(
        work=lambda config: _pair_work(reference_passes=0),
        title="odds ratio preference optimization",
        data_kinds=("pairs",),
        build=lambda inputs: Orpo(inputs.config, inputs.val),
        settings={"beta": 0.1},
        lr_scale=0.25,  # It is mostly supervised fine-tuning. For full training of 8B, this is near its paper's 8e-6.
    ),
    "simpo": ObjectiveEntry(
        work=lambda config: _pair_work(reference_passes=0),
        title="simple preference optimization",
        data_kinds=("pairs",),
        build=lambda inputs: Simpo(inputs.config, inputs.val),
        # Its paper's beta. TRL's 0.1 is meant for a sum over tokens, and SimPO takes their mean.
        settings={"beta": 2.0, "nll_weight": 0.0, "simpo_gamma": 0.5},
        lr_scale=PREFERENCE_LR_SCALE,
    ),
    "kto": ObjectiveEntry(
        work=lambda config: ObjectiveWork(has_terms=True, scoring_passes=1, reference_passes=2),
        title="Kahneman-Tversky optimization",
        data_kinds=("labelled",),
        build=lambda inputs: Kto(inputs.config, inputs.train, inputs.val),
        settings={"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
        lr_scale=PREFERENCE_LR_SCALE,
        batch_size=16,  # as many answers as in 8 pairs
    ),
    "grpo": ObjectiveEntry(
        work=_grpo_work,
        title="group relative policy optimization",
        data_kinds=("prompts",),
        build=lambda inputs: build_grpo(inputs.config, inputs.tokenizer, inputs.train, inputs.val, inputs.steps),
        settings={
            "reward": [],
            "reward_weights": [],
            "reward_timeout": 300.0,
            "beta": 0.0,
            "group_size": 8,
            "max_new_tokens": 256,
            "temperature": 1.0,
        },
        requires="reward",
        lr_scale=0.1,
        length={"steps": 200},
    ),
    "distill": ObjectiveEntry(
        work=_distill_work,
        title="distillation on given data",
        data_kinds=("chat", "text", "preferred"),
        build=_distill,
        settings={"teacher": None, "teacher_top_k": 32, "on_policy": False, "beta": 0.0},
        requires="teacher",
        needs_trained_model=False,
    ),
}
ON_POLICY_DISTILL = replace(
    OBJECTIVES["distill"],
    title="distillation on the student's own answers",
    data_kinds=("prompts",),
    settings={
        **OBJECTIVES["distill"].settings,
        "on_policy": True,
        "beta": 1.0,
        "max_new_tokens": 256,
        "temperature": 1.0,
    },
    needs_trained_model=True,
)


class Choice(NamedTuple):
    objective: str
    found: DataKind  # what the files hold
    data_kind: DataKind  # as which the objective opens them
    reason: str

    @property
    def entry(self) -> ObjectiveEntry:
        return _entry(self.objective, on_policy=self.data_kind.name == "prompts")

    def __str__(self) -> str:
        text = f"Objective: {self.objective} ({self.entry.title}), {self.reason}."
        if self.data_kind is PREFERRED:
            return f"{text} Only the chosen or good answers are used."
        if (self.found, self.data_kind) == (PAIRS, LABELLED):
            return f"{text} Each pair gives a good and a bad answer."
        return text


def choose(settings: Settings, found: DataKind, inherited: str | None = None) -> Choice:
    """`found` is the kind of the data, and `inherited` the objective of the run to continue, if it is to be kept."""
    objective, reason = _asked_for(settings) or _implied(found, inherited)
    entry = _entry(objective, found.name == "prompts" if settings.on_policy is None else settings.on_policy)
    if objective == "distill" and not entry.settings["on_policy"]:
        refuse_unused(settings, ["max_new_tokens", "temperature"], "on_policy is off, so no answers are sampled")
    refuse_unused(
        settings,
        [name for name in OBJECTIVE_SETTINGS if name not in entry.settings],
        f"objective is {objective}, {reason}",
    )
    if entry.requires and not getattr(settings, entry.requires) and objective != inherited:
        raise InputError(f"objective {objective} needs {flag(entry.requires)}.")

    data_kind = _kind_that_reads(entry, found)
    if data_kind is None and settings.on_policy is not None:
        raise InputError(
            f"on_policy cannot be {'on' if settings.on_policy else 'off'}: the data holds {found.description}. "
            "Leave that setting out."
        )
    if data_kind is None:
        kinds = [kind_named(name) for name in entry.data_kinds]
        needed = " or ".join(kind.description for kind in kinds if kind is not PREFERRED)
        default, _ = _implied(found)
        raise InputError(
            f"objective {objective} needs {needed}, and the data holds {found.description}. "
            f"If its columns have other names, give them in --columns. Or train on it with --objective {default}."
        )
    return Choice(objective, found, data_kind, reason)


def inherited_objective(objective: str, found_before: DataKind, found: DataKind) -> str | None:
    """A continued run keeps its parent's objective on the same kind of data, and on any that is made for it."""
    entry = _entry(objective, on_policy=found.name == "prompts")
    return objective if found is found_before or found.name in entry.data_kinds else None


def assumed_data_kind(settings: Settings) -> DataKind | None:
    """For a plan without data. None if the objective takes text as well as chats."""
    objective, _ = _asked_for(settings) or ("sft", "")
    names = _entry(objective, bool(settings.on_policy)).data_kinds
    return None if "text" in names else kind_named(names[0])


def require_trained_model(choice: Choice, model: str) -> None:
    if choice.entry.needs_trained_model:
        raise InputError(
            f"objective is {choice.objective}, {choice.reason}. That improves a trained model, and {model} is "
            "untrained. Give --model a hub id, a model folder or a run."
        )


def own_defaults(choice: Choice) -> dict[str, Any]:
    """The objective and its settings."""
    return {"objective": choice.objective, **choice.entry.settings}


def finetuning_pace(
    objective: str, method: str, optimizer: str | None, width: int, length: Length | None = None
) -> dict[str, Any]:
    """The rate and the batch size with which the objective fine-tunes."""
    entry = OBJECTIVES[objective]
    return {"lr": finetuning_lr(method, optimizer, width, length, entry.lr_scale), "batch_size": entry.batch_size}


def default_length(objective: str) -> dict[str, float]:
    return dict(OBJECTIVES[objective].length) or {"epochs": 1.0}


def choose_objective(inputs: ObjectiveInputs) -> Objective:
    return OBJECTIVES[inputs.config.objective].build(inputs)


def objective_work(config: RunConfig) -> ObjectiveWork:
    return OBJECTIVES[config.objective].work(config)


def _entry(objective: str, on_policy: bool) -> ObjectiveEntry:
    return ON_POLICY_DISTILL if objective == "distill" and on_policy else OBJECTIVES[objective]


def _asked_for(settings: Settings) -> tuple[str, str] | None:
    if settings.objective:
        return settings.objective, "as given"
    for objective, entry in OBJECTIVES.items():
        if entry.requires and getattr(settings, entry.requires):
            return objective, f"because {entry.requires} is set"
    return None


def _implied(found: DataKind, inherited: str | None = None) -> tuple[str, str]:
    if inherited:
        return inherited, "as in the run that it continues"
    objective = next(name for name, entry in OBJECTIVES.items() if found.name in entry.data_kinds)
    return objective, f"because the data holds {found.description}"


def _kind_that_reads(entry: ObjectiveEntry, found: DataKind) -> DataKind | None:
    if found.name in entry.data_kinds:
        return found
    return next((kind for kind in map(kind_named, entry.data_kinds) if kind.reads(found.name)), None)
