"""Checking settings against the schema, with errors that name the setting and the file that it came from."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from homespun.errors import InputError, did_you_mean
from homespun.settings.schema import LENGTH_SETTINGS, Settings


def validate_settings(
    values: Mapping[str, Any], file: str | Path | None = None, in_file: Collection[str] = ()
) -> Settings:
    """A value of None counts as unset. `in_file` lists the keys that were read from the config file `file`."""

    def source(key: str) -> str:
        return f"{file}: " if key in in_file else ""

    for key in values:
        if key not in Settings.model_fields:
            raise InputError(f"{source(key)}{key} is not a setting.{did_you_mean(key, Settings.model_fields)}")

    values = {key: value for key, value in values.items() if value is not None}
    lengths = [key for key in LENGTH_SETTINGS if key in values]
    if len(lengths) > 1:
        raise InputError(f"{' and '.join(lengths)} each set the length of the run. Keep one.")

    try:
        settings = Settings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise InputError(f"{source(key)}{key} cannot be {values[key]!r:.80}: {reason}.") from None
    _check_machines(settings)
    return settings


def _check_machines(settings: Settings) -> None:
    if not settings.machines:
        if settings.listen is not None:
            raise InputError("listen is where other machines join. Add --machines N, the number of machines in all.")
    elif settings.hosts or settings.host_index is not None:
        raise InputError("machines and hosts are two ways to form a cluster. Leave out hosts and host_index.")
    elif settings.shard:
        raise InputError(
            "shard cannot go with machines, any of which may leave, so that each needs the whole model. "
            "To shard over several machines, use --hosts."
        )
