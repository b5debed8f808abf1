"""The commands that take a run's settings."""

import shlex
from typing import Any

from homespun.cli.flags import with_settings
from homespun.cli.terminal import say, say_json
from homespun.settings.reading import read_settings
from homespun.units import duration, number


@with_settings
def train(*, json: bool = False, **settings: Any) -> None:
    """Train a model, or continue the run of the same name. With no flags, a two-minute demo.

    Args:
        json: Print the result as one JSON object.
    """
    given = read_settings(settings)

    from homespun.cli.progress import show_progress
    from homespun.runs.folder import RUNS, RunFolder
    from homespun.training.job import run_name
    from homespun.training.run import run_training, summary

    show_progress(run_training(given))
    folder = RunFolder(RUNS / run_name(given))
    result = summary(folder)
    if json:
        return say_json(result)
    say(f"Trained {result.path}: {result.steps:,} steps, {number(result.tokens)} tokens, {duration(result.seconds)}.")
    say(f"Validation loss {result.val_loss:.3f}, {result.bits_per_byte:.3f} bits per byte. Loss plot: {folder.picture}")
    if not given.data:
        from homespun.api import generate
        from homespun.data.demo import PROMPT

        say(
            f"\nA sample:\n\n{PROMPT}{generate(result.path, PROMPT, max_tokens=120, min_p=0.05, seed=0, device=given.device)}"
        )
    name = shlex.quote(result.name)
    say(f'\nNext:\n  homespun generate --run {name} --prompt "{"The" if given.data else "class"}"')
    say(f"  homespun export --run {name} --out-path my-model")
    if not given.data:
        say("  homespun train --model 2m --data YOUR_TEXT --minutes 10")
