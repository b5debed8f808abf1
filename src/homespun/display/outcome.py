"""What a finished run's validations say of it, in the terms of its objective."""

import math
from collections.abc import Iterator

from homespun.runs.manifest import RunManifest
from homespun.runs.measures import Measure, measures_in
from homespun.training.launch import Trained
from homespun.training.outcome import MIN_GAIN
from homespun.units import counted

STANDARD_ERRORS = 1.96  # a change of more than this many is beyond chance, at the 5% level
ROW_NAMES = {"pairs": "pair", "labelled": "answer", "prompts": "prompt"}  # by the kind of data
NOTHING_HELD_OUT = "Nothing could be held out, so these scores are on the training data, and flatter the model."


def validation_lines(result: Trained, manifest: RunManifest) -> Iterator[str]:
    if result.objective == "sft":
        yield from _next_token_lines(result, manifest)
        return

    rows = ""
    if result.val_examples and manifest.data_kind != "text":
        rows = f" on {counted(result.val_examples, 'held-out ' + ROW_NAMES.get(manifest.data_kind, 'example'))}"
    yield f"Validation{rows}{', answered greedily' if result.objective == 'grpo' else ''}:"
    measures = measures_in(result.val_scores)
    if result.objective == "distill":
        measures["loss"] = Measure("divergence from the teacher")
    width = max((len(measure.label) for measure in measures.values()), default=0)
    for name, measure in measures.items():
        yield f"  {measure.label:<{width}}  {_change(result, name, measure)}"

    if result.val_examples == 0:
        yield NOTHING_HELD_OUT
    if verdict := _verdict(result):
        yield verdict


def _next_token_lines(result: Trained, manifest: RunManifest) -> Iterator[str]:
    measures = measures_in(result.val_scores)
    yield f"Validation loss {_change(result, 'loss', measures['loss'])}, {result.bits_per_byte:.3f} bits per byte."
    if "token_accuracy" in measures:  # the oldest runs lack it
        yield f"Token accuracy {_change(result, 'token_accuracy', measures['token_accuracy'])}."
    if result.val_examples == 0:
        yield NOTHING_HELD_OUT
    elif manifest.chat and result.val_examples:
        yield (
            f"These scores are on {counted(result.val_examples, 'held-out example')}, token by token. "
            "Far fewer whole answers may be right."
        )


def _change(result: Trained, name: str, measure: Measure) -> str:
    after = measure.text(result.val_scores[name])
    if name not in result.val_scores_before:
        return after
    return f"{measure.text(result.val_scores_before[name])} before, {after} after"


def _verdict(result: Trained) -> str | None:
    before, after = result.val_scores_before, result.val_scores
    if not before:
        return None
    if "reward" in after:
        if after["reward"] <= before["reward"]:
            return "Nothing was gained: the reward did not rise. `homespun doctor` on this run may say why."
        return "`homespun compare` tells whether this gain is beyond chance."
    if after["loss"] > (1 - MIN_GAIN) * before["loss"] and not _accuracy_rose(result):
        return (
            f"Nothing was gained: the validation loss fell by less than {MIN_GAIN:.0%}, if at all. "
            "If the training loss stayed flat too, train longer or raise --lr."
        )
    if "preference_accuracy" in after and result.val_examples and not _accuracy_rose(result):
        return f"On {counted(result.val_examples, 'pair')}, the accuracy shows no gain beyond chance."
    return None


def _accuracy_rose(result: Trained) -> bool:
    """Beyond chance. The pairs that changed sides are not known, so this takes the two accuracies for independent."""
    if "preference_accuracy" not in result.val_scores or not result.val_examples:
        return False
    before, after = (scores["preference_accuracy"] for scores in (result.val_scores_before, result.val_scores))
    # Under DPO every pair begins as a tie, so the first accuracy is exactly a half, and the test is against that.
    variance = before * (1 - before) + (0 if result.objective == "dpo" else after * (1 - after))
    return after - before > STANDARD_ERRORS * math.sqrt(variance / result.val_examples)
