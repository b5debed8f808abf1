"""What the numbers in a row of metrics are called, how they are written, and which of them come first."""

from typing import NamedTuple

from homespun.runs.metrics import Record

VAL = "val_"


class Measure(NamedTuple):
    label: str
    format: str = ".3f"
    leads: bool = False  # whether it says how the run is going. The others help to explain why

    def text(self, value: float) -> str:
        return format(value, self.format)


# In the order in which they are shown.
MEASURES = {
    "reward": Measure("reward", leads=True),
    "preference_accuracy": Measure("preference accuracy", ".1%", leads=True),
    "margin": Measure("margin", leads=True),
    "loss": Measure("loss", leads=True),
    "cross_entropy": Measure("cross entropy", leads=True),
    "bits_per_byte": Measure("bits per byte"),
    "token_accuracy": Measure("token accuracy", ".1%"),
    "chosen_logprob": Measure("chosen log-probability", ".1f"),
    "rejected_logprob": Measure("rejected log-probability", ".1f"),
    "zero_variance": Measure("groups without variance", ".0%"),
    "completion_length": Measure("length", ".1f"),
    "truncated": Measure("truncated", ".0%"),
    "entropy": Measure("entropy"),
    "kl": Measure("KL"),
}


def scores_of(record: Record) -> dict[str, float]:
    """A step's or a validation's numbers, under names that are the same for both. A null is left out."""
    if "val_loss" in record:
        scores = {key.removeprefix(VAL): value for key, value in record.items() if key.startswith(VAL)}
        scores.pop("seconds", None)
        accuracy = "token_accuracy"
    else:
        scores = dict(record)
        accuracy = "preference_accuracy"
    scores[accuracy] = scores.pop("accuracy", None)
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def measures_in(scores: dict[str, float]) -> dict[str, Measure]:
    """Those that are worth showing, in order. Where there is a reward, the loss says nothing more."""
    measures = {name: measure for name, measure in MEASURES.items() if name in scores}
    if "reward" not in scores:
        return measures
    measures.pop("loss", None)
    parts = {name: Measure(name) for name in scores if name.startswith("reward/")}
    if len(parts) == 1:
        return measures
    return {"reward": measures.pop("reward"), **parts, **measures}
