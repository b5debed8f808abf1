"""The second stage of a run: loading the data. A Job is everything that a run needs, short of the weights."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from homespun.backends.workload import Workload
from homespun.data.batching import Example, numbered
from homespun.data.dataset import Dataset
from homespun.data.kinds import DataKind
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.loading.adapters import Adapter
from homespun.loading.pretrained import Pretrained
from homespun.model.config import read_model_config
from homespun.model.spec import ModelSpec
from homespun.objectives.base import Objective
from homespun.optim.rules import Optimizer
from homespun.runs.manifest import Lineage
from homespun.settings.finetuning_defaults import Length, finetuning_batch_size, finetuning_epochs
from homespun.settings.presets import LENGTH_DEPENDENT, pretraining_defaults
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import LENGTH_SETTINGS
from homespun.storage.safetensors_io import Array
from homespun.teaching.suitability import refuse_images, require_readable, require_same_tokens
from homespun.training.bigram_start import bigram_tensors
from homespun.training.datasets import Datasets, load_datasets
from homespun.training.ema import ema_name
from homespun.training.inputs import DataFiles, find_data_files
from homespun.training.job_tokenizer import choose_tokenizer
from homespun.training.lineage import has_default_lr, new_lineage, rewarmed_lr
from homespun.training.objective_choice import (
    OBJECTIVES,
    Choice,
    ObjectiveInputs,
    choose_objective,
    finetuning_pace,
    objective_work,
)
from homespun.training.parent import Parent
from homespun.training.resolve import JobSpec

log = logging.getLogger(__name__)

FEW_STEPS = 10  # a run with fewer hardly changes a model
SUGGESTED_STEPS = 30
MANY_EPOCHS = 10**9


@dataclass(frozen=True)
class Job:
    config: RunConfig
    base: Pretrained | None
    hf_config: dict[str, Any]  # the config.json of the model that is trained
    tokenizer: Tokenizer
    data_kind: DataKind
    train: Dataset
    val: Dataset
    objective: Objective
    workload: Workload
    holds_out: bool  # False if validation scores the training data
    split_version: int  # of the rule by which validation data was held out
    parent: Parent | None = None  # the run whose checkpoint this one starts from
    lineage: Lineage | None = None  # with a parent
    choice: Choice | None = None  # how the command came to its objective
    teacher: Pretrained | None = None

    @property
    def earlier_updates(self) -> int:
        """The updates that the optimizer's state had seen before this run's first."""
        return self.lineage.updates if self.lineage else 0

    def rows(self, step: int) -> list[Example]:
        """The rows of a step. They depend only on the seed and the step, so a resume needs no data loader state."""
        data_seed, earlier_steps = (self.lineage.seed, self.lineage.steps) if self.lineage else (self.config.seed, 0)
        examples = numbered(self.train.step(step, self.config.batch_size, data_seed))
        random = np.random.default_rng([self.config.seed, earlier_steps + step])
        seeds = random.integers(2**31, size=len(examples)).tolist()
        return [example._replace(dropout_seed=seeds[example.row]) for example in examples]

    def initial_tensors(
        self, saved: Mapping[str, Array], leave_out: Collection[str] = ()
    ) -> Iterator[tuple[str, Array]]:
        """Every tensor to start from, one at a time. `saved` has a checkpoint's tensors, or none.

        `leave_out` names the base's tensors that are streamed, which are not read.
        """
        model_spec = self.workload.model_spec
        loaded = set(leave_out)
        for name, array in self._stored_tensors(saved, leave_out):
            loaded.add(name)
            yield name, array
            del array  # before the next one is read
        if self.config.init == "bigram" and not saved:
            for name, array in bigram_tensors(model_spec, self.train, self.config.seed):
                loaded.add(name)
                yield name, array
                del array
        for name in model_spec.tensors:
            if name not in loaded:
                yield name, model_spec.initial(name, self.config.seed)

    def _stored_tensors(self, saved: Mapping[str, Array], leave_out: Collection[str]) -> Iterator[tuple[str, Array]]:
        model_spec = self.workload.model_spec
        for name in saved:
            weight, _, slot = name.partition(":")
            if slot == "outer":  # DiLoCo's state is not the engine's
                continue
            # Older checkpoints store a scalar with shape (1,).
            is_scalar = model_spec.tensors[weight].dims == ()
            yield ema_name(name, self.workload), saved[name].reshape(()) if is_scalar else saved[name]
        if self.config.adapter and not (saved or self.parent):
            yield from Adapter.open(self.config.adapter, model_spec).tensors(model_spec)
        # The checkpoint of a LoRA run holds only the adapters.
        if self.base and (model_spec.lora or not saved):
            yield from self.base.converted(model_spec, leave_out)


def load_new_job(spec: JobSpec, download_weights: bool = False) -> Job:
    """For a job that has no run folder."""
    workload_of(spec)  # an impossible architecture is refused before a tokenizer is trained for it
    files = find_data_files(spec)
    return load_job(spec, files, choose_tokenizer(spec, files.train, download_weights))


def load_job(spec: JobSpec, files: DataFiles, tokenizer: Tokenizer, resuming: bool = False) -> Job:
    """Tokenize the data, unless the cache has it, and settle what depends on it: the vocabulary and the length."""
    config = spec.config
    if spec.base or spec.parent:
        hf_config = spec.hf_config | {"eos_token_id": sorted({tokenizer.eos_id, *spec.learned_stop_ids})}
        model_spec = spec.model_spec
    else:
        hf_config = spec.pretraining_hf_config(tokenizer.size, tokenizer.eos_id)
        model_spec = ModelSpec(read_model_config(hf_config))
        if config.tokenizer:
            config = config.replace(vocab_size=tokenizer.size)

    if spec.teacher and not spec.base:
        require_same_tokens(spec.teacher, tokenizer, is_pretraining=not spec.parent)

    lineage = spec.lineage
    if spec.parent and not resuming:
        lineage = new_lineage(spec, files, tokenizer)
        if lineage.drawn:
            spec = replace(spec, split_version=spec.parent.manifest.split_version)
    datasets = load_datasets(spec, files, tokenizer, lineage)
    train, val, _ = datasets

    # A resumed run has these defaults stored, and the demo has a batch size of its own.
    if config.epochs and config.data and not (spec.base or spec.parent or resuming):
        config = config.replace(**_defaults_for_length(spec, config.epochs * train.tokens))
    # A run that goes on through its parent's data has its parent's length.
    fine_tunes = bool(spec.parent.manifest.base and spec.settings.data if spec.parent else spec.base)
    has_own_length = bool(OBJECTIVES[config.objective].length)
    if (
        (fine_tunes or spec.changes_objective)
        and not (resuming or has_own_length)
        and spec.settings.given.keys().isdisjoint(LENGTH_SETTINGS)
    ):
        config = _with_finetuning_length(spec, config, train)

    workload = _workload_with_data(config, model_spec, spec.teacher, datasets)
    if not (resuming or spec.settings.lr or spec.settings.lr_sweep):
        config = config.replace(lr=_lr_for_length(spec, config, train, workload, lineage))
    if config.epochs and not resuming:
        _warn_of_few_steps(config, config.epochs, train)
    if spec.teacher:
        refuse_images(train, val)
        require_readable(spec.teacher, model_spec, tokenizer, workload.seq_len)
    if workload.steps and config.start_step >= workload.steps:
        raise InputError(f"start_step is {config.start_step}, and the whole run has {workload.steps} steps.")
    return _job(replace(spec, config=config, lineage=lineage), hf_config, tokenizer, datasets, workload)


def settled_job(spec: JobSpec, tokenizer: Tokenizer, datasets: Datasets) -> Job:
    """For a spec that leaves nothing open, because another machine has loaded the job already."""
    return _job(spec, spec.hf_config, tokenizer, datasets, workload_of(spec, datasets))


def _job(spec: JobSpec, hf_config: dict[str, Any], tokenizer: Tokenizer, datasets: Datasets, workload: Workload) -> Job:
    train, val, holds_out = datasets
    inputs = ObjectiveInputs(spec.config, workload.model_spec, tokenizer, train, val, workload.steps)
    return Job(
        config=spec.config,
        base=spec.base,
        hf_config=hf_config,
        tokenizer=tokenizer,
        data_kind=spec.data_kind,
        train=train,
        val=val,
        objective=choose_objective(inputs),
        workload=workload,
        holds_out=holds_out,
        split_version=spec.split_version,
        parent=spec.parent,
        lineage=spec.lineage,
        choice=spec.choice,
        teacher=spec.teacher,
    )


def workload_of(spec: JobSpec, datasets: Datasets | None = None) -> Workload:
    """Without the data, every row is taken to be full."""
    if datasets:
        return _workload_with_data(spec.config, spec.model_spec, spec.teacher, datasets)
    return _workload(spec.config, spec.model_spec, spec.teacher)


def _workload(config: RunConfig, model_spec: ModelSpec, teacher: Pretrained | None) -> Workload:
    steps = config.steps
    if config.tokens:
        steps = -(-config.tokens // (config.batch_size * config.seq_len))
    optimizer, work = Optimizer.of(config), objective_work(config)
    if teacher:
        k = min(work.soft_targets, teacher.model_spec.config.vocab_size)
        work = replace(work, teacher=teacher.model_spec, soft_targets=k)
    return Workload(model_spec, optimizer, config.seq_len, config.batch_size, steps, config.minutes, objective=work)


def _workload_with_data(
    config: RunConfig, model_spec: ModelSpec, teacher: Pretrained | None, datasets: Datasets
) -> Workload:
    train, val, _ = datasets
    workload = _workload(config, model_spec, teacher).with_data(train, val)
    if config.epochs:
        return replace(workload, steps=train.steps_for_epochs(config.epochs, config.batch_size))
    if config.tokens:
        return replace(workload, steps=train.steps_for_tokens(config.tokens, config.batch_size))
    return workload


def _warn_of_few_steps(config: RunConfig, epochs: float, train: Dataset) -> None:
    steps = train.steps_for_epochs(epochs, config.batch_size)
    if steps >= FEW_STEPS:
        return
    # A step of text may take in several epochs, so the rate is measured over many.
    steps_per_epoch = train.steps_for_epochs(MANY_EPOCHS, config.batch_size) / MANY_EPOCHS
    log.warning(
        f"With {train.tokens:,} tokens of data, this run has only {steps} step{'s' if steps > 1 else ''}, so the model "
        f"will learn little. It needs more epochs: --epochs {math.ceil(SUGGESTED_STEPS / steps_per_epoch)} gives about "
        f"{SUGGESTED_STEPS} steps. A smaller --batch-size gives more steps too."
    )


def _with_finetuning_length(spec: JobSpec, config: RunConfig, train: Dataset) -> RunConfig:
    """For a fine-tune with no length given. A continued run keeps its parent's batch size, with its objective."""
    batch_size = config.batch_size
    if not spec.settings.batch_size and (spec.changes_objective or not spec.parent):
        batch_size = finetuning_batch_size(train.steps_for_epochs(1, batch_size), batch_size)
    return config.replace(batch_size=batch_size, epochs=finetuning_epochs(train.steps_for_epochs(1, batch_size)))


def _lr_for_length(
    spec: JobSpec, config: RunConfig, train: Dataset, workload: Workload, lineage: Lineage | None
) -> float:
    """The default learning rate of a fine-tune, and of a continued run, depends on its length."""
    if not (spec.base or spec.parent):
        return config.lr
    steps = workload.steps
    length = Length(steps, steps / train.steps_for_epochs(1, config.batch_size)) if steps else None
    width = workload.model_spec.config.width
    lr = float(finetuning_pace(config.objective, config.method, config.optimizer, width, length)["lr"])
    if not spec.parent or spec.changes_objective:
        return lr
    if spec.parent.manifest.base:
        # Many epochs of a little new data would overfit at the rate of the parent's one epoch.
        return min(lr, config.lr) if spec.settings.data and has_default_lr(spec.parent) else config.lr
    assert lineage
    return rewarmed_lr(spec.parent, config, steps, lineage.steps)


def _defaults_for_length(spec: JobSpec, tokens: float) -> dict[str, Any]:
    """Some of pretraining's defaults follow from the run's length, which in epochs is known only with the data."""
    settings = spec.settings.replace(seq_len=spec.config.seq_len)
    if spec.architecture:
        defaults = spec.architecture.defaults(settings, tokens)
    else:
        defaults = pretraining_defaults(settings, tokens)
    return {key: defaults[key] for key in LENGTH_DEPENDENT if key in defaults and key not in spec.settings.given}
