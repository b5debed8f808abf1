"""The default learning rate follows the width and the steps, and not the rank."""

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from support import column

from homespun.settings.finetuning_defaults import finetuning_lr


@pytest.mark.parametrize(
    ("method", "width", "steps", "expected"),
    [
        ("lora", 576, 100, 1.2e-3),
        ("lora", 64, None, 1.2e-3),
        ("qlora", 576, 1, 2.6e-3),
        ("lora", 4096, 100, 4.5e-4),
        ("lora", 4096, 10**6, 3.1e-4),
        ("full", 4096, 10**6, 1.6e-5),
    ],
)
def test_the_rule(method, width, steps, expected):
    assert finetuning_lr(method, "adamw", width, steps, scale=1) == expected


def test_a_run_takes_the_rate_for_its_steps_unless_it_is_given_one():
    write_model()
    write_chats()
    tune("short", steps=2)
    tune("long", steps=20, batch_size=1)
    tune("given", steps=2, lr=1e-4)
    assert [max(column(name, "lr")) for name in ("short", "long", "given")] == pytest.approx([2.6e-3, 2.1e-3, 1e-4])


def test_one_rate_suits_every_rank():
    """With an alpha of twice the rank, the first step of rank 32 gains about 16 times what that of rank 2 does."""
    write_model()
    write_chats()
    gains = []
    for rank in (2, 32):
        tune(f"rank-{rank}", lora_rank=rank, steps=1, lr=1e-4, val_data="chats.jsonl", batch_size=9)
        gains.append(-np.diff(column(f"rank-{rank}", "val_loss"))[0])
    assert gains[1] == pytest.approx(gains[0], rel=0.3) and gains[0] > 1e-4
