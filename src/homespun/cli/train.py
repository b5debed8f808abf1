"""`homespun train`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

import homespun
from homespun.cli.flags import Json, with_settings
from homespun.display.terminal import print_json, print_result
from homespun.units import counted, duration, number

if TYPE_CHECKING:
    from homespun.runs.manifest import RunManifest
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
)


@with_settings(COMMON_SETTINGS)
def train(*, json: Json = False, **settings: Any) -> None:
    """Pretrain or fine-tune a model. Running the same command again resumes the run."""
    result = homespun.train(progress=True, **settings)
    if json:
        print_json(result)
    else:
        _print_summary(result, settings.get("device"))


def _print_summary(result: Trained, device: str | None) -> None:
    from homespun.runs.folder import RunFolder  # importing NumPy would slow down `train --help`

    folder = RunFolder(result.path)
    manifest = folder.manifest()
    is_demo = not manifest.settings["data"]

    length = f"{counted(result.steps, 'step')}, {number(result.tokens)} tokens, {duration(result.seconds)}"
    print_result(f"Trained {result.path}: {length}.")
    _print_validation(result, manifest)
    print_result(f"Loss plot: {folder.loss_plot}")
    if is_demo:
        _print_demo_sample(result, device or manifest.settings["device"])

    name = shlex.quote(result.name)
    print_result("\nWhat to try next:")
    if manifest.base:
        data = " --data YOUR_TEST_ROWS" if manifest.val_examples == 0 else ""
        print_result(f"  homespun compare {name}{data}")
    if manifest.chat:
        print_result(f"  homespun generate --run {name}")
    else:
        prompt = "class" if is_demo else "The"  # the demo trains on Python code
        print_result(f"  homespun generate --run {name} --prompt {prompt}")
    print_result(f"  homespun export --run {name} --out-path my-model")
    if is_demo:
        print_result("  homespun train --model 2m --data YOUR_TEXT --minutes 10")


def _print_validation(result: Trained, manifest: RunManifest) -> None:
    loss, accuracy = f"{result.val_loss:.3f}", f"{result.token_accuracy:.1%}"
    if result.val_loss_before is not None:
        loss = f"{result.val_loss_before:.3f} before, {loss} after"
        accuracy = f"{result.token_accuracy_before:.1%} before, {accuracy} after"
    print_result(f"Validation loss {loss}, {result.bits_per_byte:.3f} bits per byte.")
    print_result(f"Token accuracy {accuracy}.")
    if manifest.val_examples == 0:
        print_result("Nothing could be held out, so these scores are on the training data, and flatter the model.")
    elif manifest.chat and manifest.val_examples:
        print_result(
            f"These scores are on {counted(manifest.val_examples, 'held-out example')}, token by token. "
            "Far fewer whole answers may be right."
        )


def _print_demo_sample(result: Trained, devices: str) -> None:
    from homespun.data.demo import PROMPT

    first_device = devices.split(",")[0]
    sample = homespun.generate(result.path, PROMPT, max_tokens=120, min_p=0.05, seed=0, device=first_device)
    print_result(f"\nA sample:\n\n{PROMPT}{sample}")
