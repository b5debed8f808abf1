"""What every objective promises: stops, other processes, offloading and shards do not change a run."""

from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from chat_support import chat, write_chats, write_model
from preference_support import labelled, pairs
from support import CPUS, QUICK, built_once, flags, interrupt, metrics, posix, start, tensors, wait_for_step, write_rows

import homespun
from homespun import InputError

pytestmark = pytest.mark.slow

USUAL = {
    "model": "base",
    "method": "lora",
    "steps": 4,
    "batch_size": 3,
    "lr": 3e-3,
    "eval_every": 2,
    "precision": "float32",
    "device": "cpu",
}
PAIRS = {"data": "pairs.jsonl", "val_data": "val-pairs.jsonl"}
PROMPTS = {"data": "prompts.jsonl", "val_data": "val-prompts.jsonl", "max_new_tokens": 5}
OBJECTIVES = {
    "dpo": PAIRS,
    "orpo": PAIRS | {"objective": "orpo"},
    "simpo": PAIRS | {"objective": "simpo"},
    "kto": {"data": "labelled.jsonl", "val_data": "val-labelled.jsonl"},
    "grpo": PROMPTS | {"reward": "rewards.py:varied", "group_size": 3, "beta": 0.1},
    "distill": {"data": "chats.jsonl", "val_data": "val-chats.jsonl", "teacher": "teacher"},
    "on-policy": PROMPTS | {"teacher": "teacher"},
}
SAMPLING = ("grpo", "on-policy")
REWARD = "def varied(completion_ids, **others):\n    return [float(sum(ids) % 7) for ids in completion_ids]\n"
COSTS = ("seconds", "val_seconds", "memory_bytes", "device_tokens", "device_seconds", "device_exchange")
TWO_MLX = "mlx:cpu,mlx:cpu"


def write_inputs():
    """With seven rows, the third step begins a second epoch. Validation has one, so a second process gets none."""
    write_model()
    write_model("teacher", num_hidden_layers=1)
    Path("rewards.py").write_text(REWARD)
    write_chats(count=7)
    write_rows("val-chats.jsonl", [chat("Who folds?", "Our dyer.")])
    prompts = [{"prompt": pair["prompt"]} for pair in pairs(8)]
    for name, rows in (("pairs", pairs(8)), ("labelled", labelled(8)), ("prompts", prompts)):
        write_rows(f"{name}.jsonl", rows[:7])
        write_rows(f"val-{name}.jsonl", rows[7:])


def run(kind, name="run", **settings):
    return homespun.train(**USUAL | OBJECTIVES[kind] | {"name": name} | settings)


def prepare(objective, **settings):
    """Write the inputs, and runs/plain: the run on one device, resident and unbroken."""

    def build():
        write_inputs()
        run(objective, "plain", **settings)

    built_once((objective, settings), build, {"runs/plain": "runs/plain"})
    write_inputs()


def results(name):
    return [{key: value for key, value in row.items() if key not in COSTS} for row in metrics(name, "step")]


def assert_identical():
    assert results("run") == results("plain")
    np.testing.assert_equal(tensors("run"), tensors("plain"))


def assert_equal_within_rounding():
    assert all(row["grad_norm"] > 0 for row in metrics("plain")[:2])
    for row, expected in zip(results("run"), results("plain"), strict=True):
        assert row.pop("samples", None) == expected.pop("samples", None)
        if "margin" in row and abs(row["margin"]) < 1e-4:  # where every pair is a tie, rounding picks the winners
            row.pop("accuracy", None), expected.pop("accuracy", None)
        assert row == pytest.approx(expected, rel=2e-3, abs=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_interrupted_run_resumes_bit_for_bit(objective):
    prepare(objective)
    interrupt(1, run, kind=objective)
    interrupt(2, run, kind=objective)  # just before a validation
    run(objective)
    assert_identical()


@posix
def test_a_killed_grpo_run_resumes_bit_for_bit():
    settings = {"device": QUICK, "steps": 12, "save_every": 2, "eval_every": 5}
    prepare("grpo", **settings)
    process = start("train", *flags(**USUAL | OBJECTIVES["grpo"] | settings, name="run"))
    wait_for_step(process, 3)
    process.kill()
    process.communicate()
    assert homespun.list_runs().runs[-1].step in range(2, 12)
    run("grpo", **settings)
    assert_identical()


@pytest.mark.parametrize(("objective", "device"), list(zip(OBJECTIVES, cycle(CPUS))))
def test_an_offloaded_run_equals_a_resident_one(objective, device):
    prepare(objective)
    run(objective, offload="on", device=device)
    assert_equal_within_rounding()


@pytest.mark.parametrize(
    ("objective", "devices", "rows"),
    [
        ("dpo", TWO_MLX, 3),
        ("orpo", TWO_MLX, 3),
        ("simpo", TWO_MLX, 1),
        ("kto", TWO_MLX, 3),
        ("grpo", "cpu,mlx:cpu", 3),
        ("grpo", TWO_MLX, 1),
        ("distill", TWO_MLX, 3),
        ("on-policy", TWO_MLX, 1),
    ],
)
def test_two_processes_equal_one(objective, devices, rows):
    """With one row in a step, a process has none."""
    settings = {} if rows == USUAL["batch_size"] else {"batch_size": rows}
    prepare(objective, **settings)
    run(objective, device=devices, **settings)
    assert all(metrics()[0]["device_tokens"]) == (rows > 1)
    assert_equal_within_rounding()


@pytest.mark.parametrize("objective", ["dpo", "on-policy"])
def test_a_sweep_starts_from_the_runs_first_loss(objective):
    prepare(objective)
    sweep = homespun.find_lr(**USUAL | OBJECTIVES[objective] | {"lr": None, "lr_sweep": [1e-5, 1e-2, 10]})
    assert sweep.losses[0] == pytest.approx(metrics("plain")[0]["loss"])
    assert 1e-5 / 4 <= sweep.lr <= 1e-2


def test_shards_equal_one_device():
    """KTO has the most collectives: the reference's passes, the mismatched rows' and the step's."""
    prepare("kto", method="full")
    run("kto", method="full", device="cpu,cpu", shard=True)
    assert_equal_within_rounding()


@pytest.mark.parametrize("objective", SAMPLING)
def test_shards_are_refused_where_steps_sample(objective):
    write_inputs()
    with pytest.raises(InputError, match="shard"):
        run(objective, method="full", device="cpu,cpu", shard=True)
