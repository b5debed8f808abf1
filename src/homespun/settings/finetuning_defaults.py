"""Fine-tuning's defaults, which follow from the model's width and the run's length.

docs/fine-tuning.md has the sweeps behind them.
"""

import math
from typing import Any, NamedTuple

from homespun.settings.presets import LEARNING_RATES, two_digits

LORA_RANK = 8
# An adapter's update is a sum over its rank, times alpha / rank. With one alpha, all ranks learn at about one rate.
LORA_ALPHA = 16.0
BATCH_SIZE = 8

# The learning rates of a model up to this wide, for one epoch of up to this many steps.
BASE_WIDTH = 1024
BASE_STEPS = 100
LORA_LR = 2e-3
FULL_LR = 1e-4
WIDTH_EXPONENT = 3 / 4  # a wider model's rate falls with this power of its width, to the usual rates of 8B models
STEPS_EXPONENT = 1 / 3  # a longer run's rate falls with this power of its steps
MIN_LENGTH_FACTOR = 1 / 4  # the most by which steps and epochs together lower the rate
UNKNOWN_LENGTH_FACTOR = 1 / 2

# With little data, the number of steps decides what a fine-tune learns.
ENOUGH_STEPS = 100
SMALL_BATCH_SIZE = 4
MAX_EPOCHS = 5


class Length(NamedTuple):
    steps: int
    epochs: float


def finetuning_defaults(method: str, seq_len: int) -> dict[str, Any]:
    """The learning rate and the batch size come with the objective."""
    return {
        "method": method,
        "seq_len": seq_len,
        "optimizer": "adamw",
        "schedule": "linear",
        "warmup": 0.05,
        "weight_decay": 0.0,
        "beta2": 0.99,
    }


def finetuning_lr(method: str, optimizer: str | None, width: int, length: Length | None, scale: float) -> float:
    """`length` is None for a run in minutes, and until the data has been counted. `scale` is the objective's."""
    lr = FULL_LR if method == "full" else LORA_LR
    lr *= (BASE_WIDTH / max(width, BASE_WIDTH)) ** WIDTH_EXPONENT
    lr *= _length_factor(length) if length else UNKNOWN_LENGTH_FACTOR
    if optimizer in ("lion", "sgd"):  # the others take their rate on AdamW's scale
        lr *= LEARNING_RATES[optimizer] / LEARNING_RATES["adamw"]
    return two_digits(lr * scale)


def _length_factor(length: Length) -> float:
    """At the rate that is best for one epoch, a second and a third overfit open-ended chats."""
    factor: float = (BASE_STEPS / max(length.steps, BASE_STEPS)) ** STEPS_EXPONENT
    return max(factor / max(length.epochs, 1), MIN_LENGTH_FACTOR)


def finetuning_epochs(steps_per_epoch: int) -> int:
    """The length of a fine-tune for which none is given."""
    return min(math.ceil(ENOUGH_STEPS / steps_per_epoch), MAX_EPOCHS)


def finetuning_batch_size(steps_per_epoch: int, batch_size: int) -> int:
    """For a fine-tune with no length given. Smaller batches give more steps for the same work."""
    return batch_size if steps_per_epoch >= ENOUGH_STEPS else min(batch_size, SMALL_BATCH_SIZE)
