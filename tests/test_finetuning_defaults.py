"""The default learning rate follows the width and the length, and not the rank."""

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from support import column

import homespun
from homespun.settings.finetuning_defaults import Length, finetuning_lr


@pytest.mark.parametrize(
    ("method", "width", "length", "expected"),
    [
        ("lora", 576, Length(steps=10, epochs=0.1), 2e-3),
        ("qlora", 64, None, 1e-3),
        ("lora", 576, Length(steps=800, epochs=1), 1e-3),
        ("lora", 576, Length(steps=100, epochs=3), 6.7e-4),
        ("lora", 4096, Length(steps=100, epochs=1), 7.1e-4),
        ("lora", 4096, Length(steps=10**6, epochs=10), 1.8e-4),
        ("full", 4096, Length(steps=800, epochs=1), 1.8e-5),
    ],
)
def test_the_rule(method, width, length, expected):
    assert finetuning_lr(method, "adamw", width, length, scale=1) == expected


def test_a_run_takes_the_rate_for_its_length_unless_it_is_given_one():
    write_model()
    write_chats()
    write_chats("more.jsonl", 6)
    whole_epochs = {"batch_size": 9, "val_data": "chats.jsonl"}
    tune("one", steps=1, **whole_epochs)
    tune("two", steps=2, **whole_epochs)
    tune("given", steps=1, lr=3e-3, **whole_epochs)
    for parent in ("one", "given"):
        homespun.train(continue_from=parent, data="more.jsonl", epochs=8, name=f"after-{parent}", device="cpu")
    rates = [max(column(name, "lr")) for name in ("one", "two", "given", "after-one", "after-given")]
    assert rates == pytest.approx([2e-3, 1e-3, 3e-3, 5e-4, 3e-3])


def test_one_rate_suits_every_rank():
    """With an alpha of twice the rank, the first step of rank 32 gains about 16 times what that of rank 2 does."""
    write_model()
    write_chats()
    gains = []
    for rank in (2, 32):
        tune(f"rank-{rank}", lora_rank=rank, steps=1, lr=1e-4, val_data="chats.jsonl", batch_size=9)
        gains.append(-np.diff(column(f"rank-{rank}", "val_loss"))[0])
    assert gains[1] == pytest.approx(gains[0], rel=0.3) and gains[0] > 1e-4
