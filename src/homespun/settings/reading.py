"""From a config file and flags to checked settings: defaults, then the file, then the flags."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from homespun.errors import InputError
from homespun.settings import llama_factory, mlx_lm, mlx_pretrain
from homespun.settings.schema import LENGTHS, Settings
from homespun.settings.translation import Translation
from homespun.settings.yaml_files import read_yaml

TOOLS = {"mlx-pretrain": mlx_pretrain, "LLaMA-Factory": llama_factory, "mlx-lm": mlx_lm}


def read_settings(values: Mapping[str, Any], planning: bool = False) -> Settings:
    """`values` are flags or keyword arguments, among them `config`. None means unset."""
    flags = mlx_lm.from_flags({key: value for key, value in values.items() if value is not None})
    config = flags.pop("config", None)
    from_file = read_config(Path(config), flags, planning) if config is not None else {}
    if flags.keys() & {"lr", "lr_sweep"}:  # either replaces the file's way of choosing the rate
        from_file = {key: value for key, value in from_file.items() if key not in ("lr", "lr_sweep")}
    for key in (*from_file, *flags):
        if key not in Settings.model_fields:
            where = f"{config}: " if key in from_file else ""
            raise InputError(f"{where}{key} is not a setting.{suggestion(key, Settings.model_fields)}")
    if flags.keys() & LENGTHS:  # a flag's length replaces the file's, whichever unit each has
        from_file = {key: value for key, value in from_file.items() if key not in LENGTHS}
    merged = {key: value for key, value in (from_file | flags).items() if value is not None}
    if len(lengths := [key for key in LENGTHS if key in merged]) > 1:
        raise InputError(f"{' and '.join(lengths)} each set the length of the run. Keep one.")
    try:
        return Settings(**merged)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        where = "" if key in flags else f"{config}: "
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise InputError(f"{where}{key} cannot be {merged[key]!r:.80}: {reason}.") from None


def read_config(path: Path, overridden: Collection[str] = (), planning: bool = False) -> dict[str, Any]:
    """The settings in a file of ours or of another tool."""
    values = read_yaml(path)
    for tool, module in TOOLS.items():
        if module.recognises(values):
            file = Translation(path, values, overridden, planning)
            module.translate(file)
            return file.report(tool)
    return values


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
