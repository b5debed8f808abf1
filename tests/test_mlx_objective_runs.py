"""Each objective from its rows to its losses, on MLX as on PyTorch."""

import numpy as np
import pytest
from chat_support import tune, write_model
from support import column, write_rows
from test_mlx_fast_paths import DEVICES

pytestmark = [pytest.mark.mlx, pytest.mark.slow]


def write_objective_rows(objective):
    def row(n):
        prompt = [{"role": "user", "content": f"Who cards the wool in mill {n}?"}]
        good, bad = (
            [{"role": "assistant", "content": text}] for text in (f"The weaver of {n}.", "Our dyer folds flax.")
        )
        if objective == "kto":
            return {"prompt": prompt, "completion": good if n % 2 else bad, "label": bool(n % 2)}
        if objective in ("grpo", "distill"):
            return {"messages": prompt + good}
        return {"prompt": prompt, "chosen": good, "rejected": bad}

    return write_rows("rows.jsonl", map(row, range(12)))


def length_reward(completions, **columns):
    return [len(completion[0]["content"]) / 10 for completion in completions]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        ("dpo", {"method": "qlora", "offload": "on"}),
        ("orpo", {"method": "full"}),
        ("simpo", {"method": "lora", "lora_dropout": 0.1}),
        ("kto", {"method": "lora"}),
        ("grpo", {"method": "lora", "reward": length_reward, "group_size": 3, "max_new_tokens": 5, "beta": 0.1}),
        ("distill", {"method": "full", "teacher": "teacher"}),
        ("distill", {"method": "lora", "teacher": "teacher", "on_policy": True, "max_new_tokens": 5, "offload": "on"}),
    ],
)
def test_a_run_has_the_losses_that_it_has_on_pytorch(objective, settings, device):
    write_model()
    if objective == "distill":
        write_model("teacher", num_hidden_layers=1)
    settings = settings | {"objective": objective, "data": write_objective_rows(objective), "steps": 3, "lr": 1e-3}
    settings |= {"precision": "float32", "compile": "off"}
    tune("torch", **settings)
    tune("mlx", device=device, **settings)
    assert min(column("mlx", "grad_norm")) > 0
    for key in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(column("mlx", key), column("torch", key), rtol=1e-3, atol=1e-4)
