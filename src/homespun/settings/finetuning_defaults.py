"""Fine-tuning's defaults, which follow from the model's width and the run's length.

docs/fine-tuning.md has the sweeps behind them.
"""

import math
from typing import Any

from homespun.settings.presets import LEARNING_RATES, two_digits

LORA_RANK = 8
# An adapter's update is a sum over its rank, times alpha / rank. With one alpha, all ranks learn at about one rate.
LORA_ALPHA = 16.0
BATCH_SIZE = 8

# The learning rates of a model this wide, in a run of this many steps.
BASE_WIDTH = 576
BASE_STEPS = 100
LORA_LR = 1.2e-3
FULL_LR = 1e-4
# A wider model's rate falls with these powers of its width, and a longer run's with this power of its steps.
LORA_WIDTH_EXPONENT = 1 / 2
FULL_WIDTH_EXPONENT = 3 / 4
STEPS_EXPONENT = 1 / 3
STEPS_RANGE = (10, 300)  # beyond it, the length does not change the rate

# With little data, the number of steps decides what a fine-tune learns.
ENOUGH_STEPS = 100
SMALL_BATCH_SIZE = 4
MAX_EPOCHS = 5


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


def finetuning_lr(method: str, optimizer: str | None, width: int, steps: int | None, scale: float) -> float:
    """`steps` is None for a run in minutes, and until the data has been counted. `scale` is the objective's."""
    lr, exponent = (FULL_LR, FULL_WIDTH_EXPONENT) if method == "full" else (LORA_LR, LORA_WIDTH_EXPONENT)
    lr *= (BASE_WIDTH / max(width, BASE_WIDTH)) ** exponent
    fewest, most = STEPS_RANGE
    lr *= (BASE_STEPS / min(max(steps or BASE_STEPS, fewest), most)) ** STEPS_EXPONENT
    if optimizer in ("lion", "sgd"):  # the others take their rate on AdamW's scale
        lr *= LEARNING_RATES[optimizer] / LEARNING_RATES["adamw"]
    return two_digits(lr * scale)


def finetuning_epochs(steps_per_epoch: int) -> int:
    """The length of a fine-tune for which none is given."""
    return min(math.ceil(ENOUGH_STEPS / steps_per_epoch), MAX_EPOCHS)


def finetuning_batch_size(steps_per_epoch: int, batch_size: int) -> int:
    """For a fine-tune with no length given. Smaller batches give more steps for the same work."""
    return batch_size if steps_per_epoch >= ENOUGH_STEPS else min(batch_size, SMALL_BATCH_SIZE)
