"""What the planner predicts for hardware that is not at hand: the tables in the manual. Nothing is measured."""

import json
import tempfile
from pathlib import Path

import homespun

KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "Llama-3.2-1B": (16, 2048, 8192, 32, 8, 128256, True),
    "Llama-3.2-3B": (28, 3072, 8192, 24, 8, 128256, True),
    "Llama-3.1-8B": (32, 4096, 14336, 32, 8, 128256, False),
    "Llama-2-7B": (32, 4096, 11008, 32, 32, 32000, False),
    "TinyLlama": (22, 2048, 5632, 32, 4, 32000, False),
}
GIB = 2**30 / 1e9
LEAN = {"method": "full", "weight_storage": "bfloat16"}
# source, model, rows, length, what was run, Homespun's nearest settings, published GB
PUBLISHED = [
    ("torchtune", "Llama-3.2-3B", 2, 4096, "Full, chunked loss", LEAN | {"recompute": "off"}, 42.9 * GIB),
    ("torchtune", "Llama-3.2-3B", 2, 4096, "Full, recomputed", LEAN, 24.9 * GIB),
    ("torchtune", "Llama-3.2-3B", 2, 4096, "Full, 8-bit AdamW, offloading", LEAN | {"optimizer_bits": 8}, 17.6 * GIB),
    ("torchtune", "Llama-3.2-3B", 2, 4096, "LoRA, offloading", {"method": "lora"}, 8.5 * GIB),
    ("torchtune", "Llama-3.2-3B", 2, 4096, "QLoRA, offloading", {"method": "qlora"}, 4.6 * GIB),
    ("torchtune", "Llama-3.1-8B", 2, 2048, "LoRA", {"method": "lora"}, 16.2 * GIB),
    ("torchtune", "Llama-3.1-8B", 2, 2048, "QLoRA", {"method": "qlora"}, 7.4 * GIB),
    ("litgpt", "TinyLlama", 4, 512, "Full", LEAN | {"recompute": "off"}, 14.1),
    ("litgpt", "TinyLlama", 8, 512, "LoRA rank 32", {"lora_rank": 32, "recompute": "off"}, 13.5),
    (
        "litgpt",
        "Llama-3.2-1B",
        1,
        512,
        "LoRA rank 32 on q and v",
        {"lora_rank": 32, "lora_targets": "q,v", "recompute": "off"},
        4.49,
    ),
    ("LLaMA-Factory", "Llama-2-7B", 1, 2048, "QLoRA", {"method": "qlora"}, 7),
    ("LLaMA-Factory", "Llama-2-7B", 1, 16384, "QLoRA", {"method": "qlora"}, 19),
]


def write_config(folder, model):
    config = dict(zip(KEYS, SHAPES[model], strict=True)) | {"model_type": "llama", "max_position_embeddings": 2**17}
    (folder / "config.json").write_text(json.dumps(config))


def memory(folder):
    print("| Source | Model | Batch | Their run | Published, GB | Planned, GB |\n|---|---|---|---|--:|--:|")
    for source, model, rows, length, title, settings, published in PUBLISHED:
        write_config(folder, model)
        batch = {"seq_len": length, "batch_size": rows, "micro_batch": rows, "recompute": "on"}
        plan = homespun.plan(model=folder, hardware="a100", **batch | settings)
        print(f"| {source} | {model} | {rows} x {length:,} | {title} | {published:.1f} | {plan.peak_bytes / 1e9:.1f} |")


def speedups(job, hardwares, columns):
    """A table of each cluster's speed, as a multiple of its best device's with the same settings."""
    print(f"| Devices | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for hardware in hardwares:
        plans = [homespun.plan(**job | settings, hardware=hardware, steps=10**4) for settings in columns.values()]
        assert all(plan.fits for plan in plans)
        print(f"| `{hardware}` | {' | '.join(f'{plan.cluster.speedup:.2f}' for plan in plans)} |")


def clusters(folder):
    write_config(folder, "Llama-3.1-8B")
    print("QLoRA on Llama-3.1-8B, with rows of 1,024 tokens, on machines that join\n")
    speedups(
        {"model": folder, "method": "qlora", "seq_len": 1024, "machines": 2},
        ["m3-max-64gb,rtx3060", "m3-max-64gb,rtx4090", "2xm3-max-64gb", "2xrtx4090", "4xrtx4090"],
        {
            "1 Gbit": {"link": "1Gbit"},
            "1 Gbit, `batch_size` 32": {"link": "1Gbit", "batch_size": 32},
            "100 Mbit, `batch_size` 32": {"link": "100Mbit", "batch_size": 32},
        },
    )
    print("\nPretraining 124m. The last column is with --hosts and no code\n")
    speedups(
        {"model": "124m"},
        ["m3-max-64gb,rtx3060", "m3-max-64gb,rtx4090", *(f"{2**power}xrtx4090" for power in range(1, 7))],
        {
            "1 Gbit": {"link": "1Gbit", "machines": 2},
            "1 Gbit, `sync_every` 50": {"link": "1Gbit", "machines": 2, "sync_every": 50},
            "100 Gbit, `--hosts`": {"link": "100Gbit", "hosts": "127.0.0.1:29500,127.0.0.1:29600"},
        },
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        memory(Path(scratch))
        print()
        clusters(Path(scratch))
