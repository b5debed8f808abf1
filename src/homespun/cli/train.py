"""`homespun train`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

import homespun
from homespun.cli.flags import Json, with_settings
from homespun.display.terminal import print_json, print_result
from homespun.units import counted, duration, number

if TYPE_CHECKING:
    from homespun.training.launch import Trained

COMMON_SETTINGS = (
    "model",
    "data",
    "name",
    "continue_from",
    "method",
    "epochs",
    "steps",
    "minutes",
    "seq_len",
    "batch_size",
    "lr",
    "device",
    "memory_limit",
    "machines",
)


@with_settings(COMMON_SETTINGS)
def train(*, json: Json = False, **settings: Any) -> None:
    """Pretrain or fine-tune a model. Running the same command again resumes the run."""
    result = homespun.train(progress=True, **settings)
    print_trained(result, json, settings.get("device"))


def print_trained(result: Trained, as_json: bool, device: str | None) -> None:
    if as_json:
        print_json(result)
    else:
        _print_summary(result, device)


def _print_summary(result: Trained, device: str | None) -> None:
    # Importing NumPy would slow down `train --help`.
    from homespun.display.outcome import validation_lines
    from homespun.runs.folder import RunFolder

    folder = RunFolder(result.path)
    manifest = folder.manifest()
    is_demo = not manifest.settings["data"]

    length = f"{counted(result.steps, 'step')}, {number(result.tokens)} tokens, {duration(result.seconds)}"
    print_result(f"Trained {result.path}: {length}.")
    for line in validation_lines(result, manifest):
        print_result(line)
    print_result(f"{'Loss plot' if result.objective == 'sft' else 'Plots'}: {folder.loss_plot}")
    if is_demo:
        _print_demo_sample(result, device or manifest.settings["device"])

    name = shlex.quote(result.name)
    print_result("\nWhat to try next:")
    if manifest.base:
        has_held_out_rows = manifest.val_examples != 0 and not folder.joined.exists()  # a joiner has only tokens
        data = "" if has_held_out_rows else " --data YOUR_TEST_ROWS"
        print_result(f"  homespun compare {name}{data}")
    if manifest.chat:
        print_result(f"  homespun generate --run {name}")
    else:
        prompt = "class" if is_demo else "The"  # the demo trains on Python code
        print_result(f"  homespun generate --run {name} --prompt {prompt}")
    print_result(f"  homespun export --run {name} --out-path my-model")
    if is_demo:
        print_result("  homespun train --model 2m --data YOUR_TEXT --minutes 10")


def _print_demo_sample(result: Trained, devices: str) -> None:
    from homespun.data.demo import PROMPT

    first_device = devices.split(",")[0]
    sample = homespun.generate(result.path, PROMPT, max_tokens=120, min_p=0.05, seed=0, device=first_device)
    print_result(f"\nA sample:\n\n{PROMPT}{sample}")
