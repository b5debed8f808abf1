"""Where a continued run begins: its place in the data, what stays held out, and its learning rate."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from homespun.data.chat import ChatDataset
from homespun.data.dataset import Dataset, Span, split_off_validation
from homespun.data.readers.files import content_key, find_files
from homespun.data.readers.hub import is_remote
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.loading.sources import find_moved
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import Lineage, RunManifest
from homespun.settings.presets import two_digits
from homespun.settings.run_config import RunConfig
from homespun.training.datasets import Datasets, open_data, stored_datasets
from homespun.training.inputs import DataFiles, data_digests
from homespun.training.parent import Parent
from homespun.training.resolve import JobSpec

log = logging.getLogger(__name__)

# With the files' content, these decide which examples there are, which are held out, and in what order they come.
ORDER_SETTINGS = (
    "mix",
    "max_rows",
    "val_tokens",
    "skip_bad_rows",
    "columns",
    "parse_special_tokens",
    "train_on",
    "seq_len",
    "seed",
)

# Pretraining goes back to its full rate if the new run is at least this share of those before it, and otherwise to
# less, in proportion. Both figures were tuned on a small model.
FULL_REWARM_SHARE = 0.5
MIN_REWARM_SCALE = 0.05


class _Ancestor(NamedTuple):
    folder: RunFolder
    moved_to: list[str] | None  # the entries of the new data that hold all of its own, if any do
    shares_files: bool


def new_lineage(spec: JobSpec, files: DataFiles, tokenizer: Tokenizer) -> Lineage:
    """Where a continued run begins. It is stored, so that a resume needs neither the ancestors nor their files."""
    parent = spec.parent
    assert parent
    state, earlier = parent.checkpoint.state, parent.manifest.parent
    if not state.finished:
        log.info(f"{parent.name} has not finished. It is left as it is, and its own command would resume it.")
    steps = state.step + (earlier.steps if earlier else 0)
    updates = state.updates + (earlier.updates if earlier else 0)
    lineage = Lineage(
        name=parent.name,
        step=state.step,
        steps=steps,
        updates=0 if spec.changes_objective else updates,  # another loss's gradient has another scale
        seed=earlier.seed if earlier else parent.config.seed,
        drawn=[*(earlier.drawn if earlier else []), (state.step, parent.config.batch_size)],
        held_out=earlier.held_out if earlier else [],
    )
    if _has_same_order(spec, files):
        return lineage
    # Under the parent's seed, data that has hardly changed would come in the order in which it came before.
    return replace(lineage, seed=spec.config.seed + steps, drawn=[], held_out=_held_out_spans(spec, files, tokenizer))


def has_default_lr(parent: Parent) -> bool:
    """Whether the user has chosen a rate neither for it nor for a run before it."""
    return all({"lr", "lr_sweep"}.isdisjoint(manifest.given) for manifest in _manifests(parent))


def _manifests(parent: Parent) -> list[RunManifest]:
    """Its own, and then those of its ancestors, back to the first."""
    return [folder.manifest() for folder in (parent.folder, *parent.folder.ancestors())]


def rewarmed_lr(parent: Parent, config: RunConfig, steps: int | None, earlier_steps: int) -> float:
    """The peak rate for a run of `steps`, or of the config's minutes, that goes on pretraining.

    Warming up again undoes what the parent's decay gained, and a short run has no time to win that back.
    """
    state = parent.checkpoint.state
    if not state.finished or parent.config.schedule == "constant":
        return config.lr
    if steps is None:
        assert config.minutes
        share = 60 * config.minutes / state.seconds * state.step / earlier_steps
    else:
        share = steps * config.batch_size / (earlier_steps * parent.config.batch_size)
    scale = min(max(share / FULL_REWARM_SHARE, MIN_REWARM_SCALE), 1.0)

    if has_default_lr(parent):
        peak = _manifests(parent)[-1].settings["lr"]  # the parent's own may have been lowered already
        if scale < 1:
            log.info(f"This run is short beside those before it, so its rate rises to only {scale:.0%} of {peak:g}.")
        return two_digits(scale * peak)
    if scale < 1:
        log.info(f"At its parent's rate, so short a run may end worse than it began. Try --lr {scale * config.lr:.2g}.")
    return config.lr


def _has_same_order(spec: JobSpec, files: DataFiles) -> bool:
    assert spec.parent
    parent = spec.parent
    digests = data_digests(spec, files)
    if digests["data"] != parent.manifest.contents["data"]:
        if not spec.settings.data and not spec.settings.hub_tokens:
            raise InputError(
                f"The content of {', '.join(spec.config.data) or 'the demo text'} has changed since {parent.name} "
                "trained on it, so its place there is lost. To train on the data as it is now, name it in --data."
            )
        return False
    if spec.data_kind is not parent.data_kind:
        return False
    changed = [key for key in ORDER_SETTINGS if getattr(spec.config, key) != getattr(parent.config, key)]
    changed += [key for key, digest in digests.items() if digest != parent.manifest.contents.get(key)]
    if changed:
        log.info(f"With another {changed[0]}, the parent's place in the data does not apply. It is shuffled anew.")
    return not changed


def _held_out_spans(spec: JobSpec, files: DataFiles, tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """What an ancestor held out stays held out, and more is taken only from what none of them trained on.

    It is empty if they have nothing in common with this data, which is then split like any other.
    """
    data = open_data(spec, files.train, tokenizer)
    ancestors = []
    remembered = []  # what was held out by ancestors whose files have changed or are gone
    for folder, moved_to, shares_files in _related_ancestors(spec, files):
        manifest = folder.manifest()
        has_same_rows = moved_to == spec.config.data and manifest.settings.get("max_rows") == spec.config.max_rows
        try:
            ancestors.append(_locate(data, stored_datasets(folder, moved_to), has_same_rows))
        except InputError as error:
            found = data.locate_digests(manifest.held_out_digests)
            remembered += found
            if shares_files and not found:
                log.warning(
                    f"{error} So it is not known what {manifest.settings['name']} held out and what it trained on, "
                    "and validation may look better than it is. Keep new data in a file of its own."
                )

    unseen = data
    for trained, _ in ancestors:
        unseen = unseen.without(trained)
    new = unseen.without(remembered)
    for _, validated in ancestors:
        new = new.without(validated)
    if new.tokens == data.tokens:
        return []

    held_out = list(unseen.without(new.spans).spans)
    if held_out and len(data.without(held_out)) == 0:
        raise InputError(
            "All of this data was held out by the run to continue, so there is nothing to train on. "
            "To train on it anyway, name that run in --model."
        )
    if held_out:
        log.info("What the earlier runs held out of this data is not trained on.")
    # Beside rows that are only remembered, there is no telling the new ones from those that were trained on.
    if not files.val and not remembered and len(new) > 0 and new.can_spare_validation():
        kept, _ = split_off_validation(new, None, tokenizer, spec.config.val_tokens, spec.split_version)
        held_out += new.without(kept.spans).spans
    if not held_out and not files.val:
        log.warning("The earlier runs trained on nearly all of this data, so validation may look better than it is.")
    return sorted((span.start, span.length) for span in held_out)


def _locate(data: Dataset, ancestor: Datasets, has_same_rows: bool) -> tuple[list[Span], list[Span]]:
    """Where `data` has what an ancestor trained on, and what it validated on."""
    train, val, _ = ancestor
    # Another objective makes other tokens of the same rows, as when DPO follows sft on the chosen answers.
    if has_same_rows and type(data) is not type(train) and isinstance(data, ChatDataset):
        assert isinstance(train, ChatDataset) and isinstance(val, ChatDataset)
        return data.locate_rows(train), data.locate_rows(val) if val.path == train.path else []
    return data.locate(train), data.locate(val)


def _related_ancestors(spec: JobSpec, files: DataFiles) -> Iterator[_Ancestor]:
    """Those that may share examples with this data."""
    assert spec.parent
    entries_by_digest = {
        content_key(paths): [entry] for entry, paths in zip(spec.config.data, files.by_entry, strict=False)
    }
    entries_by_digest[data_digests(spec, files)["data"]] = spec.config.data
    for folder in [spec.parent.folder, *spec.parent.folder.ancestors()]:
        manifest = folder.manifest()
        entries = [*manifest.settings["data"], *manifest.settings["val_data"]]
        moved_to = entries_by_digest.get(manifest.contents["data"])
        shares_files = moved_to is not None or any(_is_among(entry, spec, files) for entry in entries)
        # Chats are matched by their tokens, in whatever file. A corpus is not tokenized again on such a chance.
        may_share_chats = manifest.chat and not any(map(is_remote, entries))
        if manifest.chat == spec.data_kind.uses_chat_template and (shares_files or may_share_chats):
            yield _Ancestor(folder, moved_to, shares_files)


def _is_among(entry: str, spec: JobSpec, files: DataFiles) -> bool:
    """Whether a file of an ancestor's is in this data, by its path or by its content."""
    if is_remote(entry):
        return entry in spec.config.data
    try:
        theirs = find_files([find_moved(entry)])
    except InputError:
        return False
    if {path.resolve() for path in theirs} & {path.resolve() for path in files.train}:
        return True
    return bool({content_key([path]) for path in theirs} & {content_key([path]) for path in files.train})
