"""Loss curves that no refactoring may move.

The stored curves come from kernels that round differently, so they must match closely. To compare two commits on your
own machine, record them with `RECORD_GOLDEN=1 pytest tests/test_golden_losses.py`. On the processor and library
versions that recorded them, PyTorch's must then match bit for bit, and MLX's to float32's rounding.
"""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import pytest
from chat_support import tune, write_chats, write_model
from support import CPUS, column, train
from vision_support import write_vision_model

GOLDEN = Path(__file__).with_name("fixtures") / "golden-losses.json"
MLX_ROUNDING = 2e-6  # relative; the largest difference measured is 3e-7

# Everything that a default decides is written out, so that a better default does not move the curves.
TIED = {"tie_embeddings": True}
RATES = {"lr": 0.01, "schedule": "linear", "warmup": 2, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.95}
EXECUTION = {"precision": "float32", "micro_batch": 2, "recompute": "off", "compile": "off", "eval_every": 0}
ADAMW = RATES | EXECUTION | {"optimizer": "adamw"}
MUON = RATES | EXECUTION | {"optimizer": "muon", "momentum": 0.9, "embedding_lr_ratio": 2}
LORA = ADAMW | {"method": "lora", "lora_rank": 4, "lora_alpha": 8, "lora_targets": "all"}

PRETRAINING = {
    "text": MUON,
    "text-bfloat16": ADAMW | {"precision": "bfloat16", "recompute": "on", "average": 0.5},
    "text-window": ADAMW | {"attention_mask": "window(8)"},
    "text-alibi": ADAMW | {"attention_mask": "documents", "attention_score": "alibi", "attention_block": 16},
}
FINE_TUNING = {
    "full": ("qwen3", ADAMW | {"method": "full"}),
    "lora": ("llama", LORA | {"lora_dropout": 0.1}),
    "qlora": ("qwen2", LORA | {"method": "qlora", "quant_bits": 4, "recompute": "on"}),
    "library-lora": ("gpt2", LORA),
    "library-full": ("phi", ADAMW | {"method": "full"}),
}
VISION = {
    "vision-qwen": ("qwen2_5_vl", LORA | {"train_vision": True}),
    "vision-smolvlm": ("idefics3", LORA),
}
# Two steps only: from the third, rows are divided by measured speeds, and sums would round by the timing.
CLUSTERS = {
    "ring": ADAMW | {"device": "mlx:cpu,mlx:cpu", "steps": 2},
    "diloco": ADAMW | {"device": "mlx:cpu,mlx:cpu", "steps": 2, "sync_every": 2},
    "gloo": ADAMW | {"device": "cpu,cpu", "steps": 2},
    "fsdp": MUON | {"device": "cpu,cpu", "steps": 4, "shard": True},
}


def environment():
    """What decides how kernels round."""
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    found = {"processor": names[0] if names else platform.processor(), "threads": os.environ["OMP_NUM_THREADS"]}
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    return found | {name: installed.get(name) for name in ("torch", "mlx", "numpy", "transformers", "mlx-lm")}


@pytest.fixture(scope="module")
def golden():
    here = environment()
    stored = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {"curves": {}}

    def compare(name, tolerance=1e-3, exact_keys=("loss", "grad_norm", "val_loss")):
        curves = {key: column(key=key) for key in ("loss", "grad_norm", "val_loss")}
        if os.environ.get("RECORD_GOLDEN"):
            stored["environment"] = here
            stored["curves"][name] = curves
            GOLDEN.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
        for key, values in curves.items():
            expected = stored["curves"][name][key]
            if stored["environment"] == here and key in exact_keys:
                on_mlx = "mlx" in CLUSTERS.get(name, {}).get("device", name)
                assert values == (pytest.approx(expected, rel=MLX_ROUNDING) if on_mlx else expected), key
            else:
                assert values == pytest.approx(expected, rel=tolerance), key

    return compare


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize("case", PRETRAINING)
def test_pretraining(case, device, golden):
    train(device=device, **TIED, **PRETRAINING[case])
    golden(f"{case} on {device}", tolerance=3e-2 if "bfloat16" in case else 1e-3)


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize("case", FINE_TUNING)
def test_fine_tuning(case, device, golden):
    family, settings = FINE_TUNING[case]
    write_model(family=family, **({"head_dim": 16} if family == "qwen3" else {"tie_word_embeddings": family != "phi"}))
    write_chats()
    tune(device=device, **settings)
    golden(f"{case} on {device}")


@pytest.mark.parametrize("case", VISION)
def test_vision(case, golden):
    kind, settings = VISION[case]
    write_vision_model(kind)
    tune(data="data/chats.jsonl", steps=3, **settings)
    golden(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", CLUSTERS)
def test_a_cluster(case, golden):
    train(**TIED, **CLUSTERS[case])
    golden(case, exact_keys=("loss", "grad_norm"))  # validation rows are divided by measured speeds
