"""The settings with each command's own arguments. These give the Python functions their typed keyword arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from homespun.settings.schema import Settings, setting


class Request(Settings):
    config: str | Path | None = setting(
        None,
        "A YAML file of settings, or a config of LLaMA-Factory, mlx-lm or mlx-pretrain. Flags override the file.",
    )


def _widened(name: str, addition: str) -> Any:
    field = Settings.model_fields[name]
    return setting(field.default, f"{field.description} {addition}")


class PythonRequest(Request):
    """In Python, these settings take more than a flag can hold."""

    model: Any = _widened("model", "What train returned will do for a run.")
    continue_from: Any = _widened("continue_from", "What train returned will do.")
    teacher: Any = _widened("teacher", "What train returned will do.")
    data: Any = _widened(
        "data", "It may also be rows in memory: a list of dicts, a data frame, a Dataset, or a list of these."
    )
    val_data: Any = _widened("val_data", "It may also be rows in memory.")
    reward: Any = _widened("reward", "On one device, each may also be the function itself.")


class TrainRequest(PythonRequest):
    progress: bool = setting(False, "Show a progress bar, the validations, and notices and warnings.")
    on_record: Callable[[dict[str, Any]], None] | None = setting(None, "Called with each new row of metrics.jsonl.")
    on_join_line: Callable[[str], None] | None = setting(
        None, "With machines: called with the line for the other machines, which otherwise goes to standard error."
    )


class PlanRequest(PythonRequest):
    hardware: str | None = setting(None, "Plan for a machine that you do not have, such as m1-16gb or rtx4090.")
    link: str | None = setting(None, "The speed of the network between devices, such as 10Gbit.")
    ram: str | int | None = setting(None, "The RAM beside the NVIDIA GPU that hardware names, such as 64GB.")


class SweepRequest(PythonRequest):
    out_path: str | Path | None = setting(None, "Where to write the plot.")


class PreviewRequest(PythonRequest):
    examples: int = setting(20, "How many examples to show.")
