"""Deciding whether a command continues a stored run, and with which config."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from homespun.data.kinds import kind_named
from homespun.errors import InputError
from homespun.loading.sources import as_configured, library_keys_in, open_base
from homespun.model.config import LIBRARY, read_model_config
from homespun.rewards.entries import is_python_function
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import RunManifest
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import LENGTH_SETTINGS, PER_COMMAND_SETTINGS, PLACEMENT_SETTINGS, REPORTING_SETTINGS
from homespun.training.parent import continue_command
from homespun.training.resolve import JobSpec

log = logging.getLogger(__name__)

# These say where and how fast a run goes, and not what it computes.
MAY_CHANGE = ("name", *PLACEMENT_SETTINGS, *REPORTING_SETTINGS, *PER_COMMAND_SETTINGS)


def resumed_spec(spec: JobSpec, digests: Mapping[str, str], folder: RunFolder) -> JobSpec:
    """The stored run's spec, with the command's values for what may change. Any other change is refused by name.

    So a default that the run once resolved stands, even if a later release changes it.
    """
    manifest = folder.manifest()
    stored = RunConfig.model_validate(manifest.settings)
    base = spec.base
    if manifest.settings["model"] == spec.config.model:
        stored = stored.replace(model=spec.config.model)
        # Adapters and a reference belong to the base as it was, and a hub model or a run may have moved on.
        # So do the first weights of a shared run, since each machine starts from those that it was sent.
        starts_shared = manifest.run_id and manifest.base and not folder.checkpoints.paths()
        if manifest.lora or ((stored.uses_reference or starts_shared) and not manifest.parent):
            base = open_base(manifest, spec.settings.trust_remote_code, folder)
    elif manifest.base and base and base.key == manifest.base["key"]:  # the same weights, in another folder
        stored = stored.replace(model=spec.config.model)

    # Inputs are compared by content, so they may move. Older runs have no digest of their adapter, only its path.
    by_content = [key for key in digests if key != "adapter" or key in manifest.contents]
    changes = _changed_settings(spec, stored, {*spec.settings.given, *manifest.given} - {*MAY_CHANGE, *by_content})
    changed_inputs = [key for key in by_content if digests[key] != manifest.contents.get(key)]
    is_mended = "reward" in changed_inputs and _stopped_at_failed_reward(manifest, folder)
    changes += [f"the content of {key} has changed" for key in changed_inputs if not (is_mended and key == "reward")]
    if changes:
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(changes)}. "
            "Undo that to resume it, give this run another --name, or pass --overwrite to move the old one aside."
            + _how_to_go_on(spec, stored, changed_inputs, folder)
        )
    if is_mended:
        log.info("The reward has changed since it failed. The run goes on with the new one.")
        settings = manifest.settings | {"reward": spec.config.reward}
        contents = manifest.contents | {"reward": digests["reward"]}
        folder.write_manifest(replace(manifest, settings=settings, contents=contents))

    config = stored.replace(**{key: getattr(spec.config, key) for key in (*MAY_CHANGE, *by_content)})
    architecture = spec.architecture
    if manifest.config.get(LIBRARY):
        if base:
            base = as_configured(base, manifest.config, spec.settings.trust_remote_code)
        if architecture:
            hf_config = architecture.hf_config | library_keys_in(manifest.config)
            architecture = replace(architecture, hf_config=hf_config, model_config=read_model_config(hf_config))
    parent = spec.parent.in_child(folder) if spec.parent else None
    return replace(
        spec,
        config=config,
        data_kind=kind_named(manifest.data_kind),
        base=base,
        architecture=architecture,
        parent=parent,
        lineage=manifest.parent,
        split_version=manifest.split_version,
    )


def _stopped_at_failed_reward(manifest: RunManifest, folder: RunFolder) -> bool:
    if manifest.reward_failed_at is None:
        return False
    last = folder.checkpoints.last()
    return last is None or (last.state.step <= manifest.reward_failed_at and not last.state.complete)


def _how_to_go_on(spec: JobSpec, stored: RunConfig, changed_inputs: list[str], folder: RunFolder) -> str:
    """A user who asks for another length, data or reward probably wants to train the run further."""
    flags: dict[str, Any] = {"data": spec.settings.data} if "data" in changed_inputs and spec.settings.data else {}
    if "reward" in changed_inputs and not any(map(is_python_function, spec.config.reward)):
        flags["reward"] = spec.config.reward
    checkpoints = folder.checkpoints.paths()
    for key in LENGTH_SETTINGS:
        before, now = getattr(stored, key), getattr(spec.settings, key)
        if now and key == "steps" and before != now and now > max(checkpoints, default=0):
            flags[key] = now - max(checkpoints, default=0)
        elif now and now > (before or 0):
            flags[key] = now - (before or 0)
    if not (flags and checkpoints):
        return ""
    return f" To train it further, as a new run: {continue_command(folder, **flags)}"


def _changed_settings(spec: JobSpec, stored: RunConfig, compared: set[str]) -> list[str]:
    if spec.settings.lr == stored.lr:  # this is the sweep's result, which is how the run's config.yaml has it
        compared = compared - {"lr_sweep"}
    changes = []
    for key in RunConfig.model_fields:
        before = getattr(stored, key)
        now = getattr(spec.config, key)
        if key in compared and before != now:
            changes.append(f"{key} was {before} and is now {now}")
    return changes
