"""Merging a config file with flags: defaults come first, then the file, then the flags."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from homespun.compat import llama_factory, mlx_lm, mlx_pretrain
from homespun.compat.translation import Translation
from homespun.data.in_memory import holds_rows, refuse_texts, store_rows
from homespun.data.stored_rows import DATA_SETTINGS, with_copies_in
from homespun.errors import InputError
from homespun.rewards.entries import as_entries, trust_files
from homespun.settings.schema import LENGTH_SETTINGS, Settings
from homespun.settings.validation import validate_settings
from homespun.settings.yaml_files import read_yaml

log = logging.getLogger(__name__)

TOOLS = {"mlx-pretrain": mlx_pretrain, "LLaMA-Factory": llama_factory, "mlx-lm": mlx_lm}

# Within each group, the settings are different ways to say one thing. A flag for any replaces the file's choice.
ALTERNATIVES = (LENGTH_SETTINGS, ("lr", "lr_sweep"))


def read_settings(values: Mapping[str, Any], planning: bool = False, hardware: str | None = None) -> Settings:
    """`values` are flags or keyword arguments, among them `config`. None means unset.

    Rows that are given in memory are stored, and the settings name their files.
    `hardware` is the machine that a plan is for, if it is not this one.
    """
    flags = mlx_lm.from_flags({key: value for key, value in values.items() if value is not None})
    in_memory = _set_rows_aside(flags)
    if "reward" in flags:
        flags["reward"] = as_entries(flags["reward"])
    config = flags.pop("config", None)
    from_file = {} if config is None else read_config(Path(config), flags, planning)
    if hardware and from_file.get("device") not in (None, "auto", "mps"):  # A plan for a Mac can be one for MPS.
        log.info("--hardware takes the place of the device %s, which %s names.", from_file.pop("device"), config)
    for group in ALTERNATIVES:
        if flags.keys() & group:
            from_file = {key: value for key, value in from_file.items() if key not in group}
    settings = validate_settings(from_file | flags, file=config, in_file=from_file.keys() - flags.keys())
    stored = {key: store_rows(rows, key, settings.max_rows, settings.skip_bad_rows) for key, rows in in_memory.items()}
    if settings.reward:
        settings = settings.replace(reward=trust_files(settings.reward))
    return settings.replace(**stored)


def _set_rows_aside(flags: dict[str, Any]) -> dict[str, Any]:
    """Storing rows may take a while, so it waits until the other settings have been checked."""
    in_memory = {}
    for key in DATA_SETTINGS:
        if holds_rows(flags.get(key, [])):
            in_memory[key] = flags[key]
            flags[key] = []
        else:
            refuse_texts(flags.get(key, []), key)
    return in_memory


def read_config(path: Path, overridden: Mapping[str, Any] | None = None, planning: bool = False) -> dict[str, Any]:
    """The settings in a config file of Homespun's or of another tool."""
    values = read_yaml(path)
    if all(value is None for value in values.values()):
        raise InputError(f"{path} has no settings. Write one `setting: value` on each line, or leave out --config.")
    for tool, module in TOOLS.items():
        if module.recognizes(values):
            file = Translation(path, values, overridden, planning)
            module.translate(file)
            return file.report(tool)
    return with_copies_in(path.parent, values)  # it may be the config.yaml of a run that was moved
