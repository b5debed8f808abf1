"""Does the plan tell the truth, and does memory stay put?

accuracy  predicted against measured peak process memory and speed. The planner's constants were fitted on the
          settings marked `fit`; those marked `test` had no part in it.
limit     30m at 8 x 512 under --memory-limit 1.2GB, against the same run without it.
full      a full fine-tune of SmolLM2-135M on --chats, under --memory-limit 4GB.
growth    memory over 1,000 steps with validations and saves.
corpus    preparing a corpus ten times as large.
"""

import argparse
import gzip
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from common import homespun, train

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# model, device, seq_len, batch_size, further settings
PRETRAINING = {
    "fit": [
        ("2m", "cpu", 128, 16, {}),
        ("2m", "cpu", 4096, 2, {"recompute": "on"}),
        ("30m", "cpu", 512, 4, {"optimizer": "adamw"}),
        ("30m", "cpu", 2048, 1, {"precision": "float32", "optimizer": "adamw", "recompute": "on"}),
        ("10m", "cpu", 1024, 4, {"micro_batch": 4}),
        ("2m", "mlx:cpu", 128, 8, {}),
        ("2m", "mlx:cpu", 2048, 1, {"recompute": "on"}),
        ("2m", "mlx:cpu", 1024, 1, {}),
        ("2m", "mlx:cpu", 512, 2, {"optimizer": "adamw"}),
        ("10m", "mlx:cpu", 1024, 1, {}),
        ("30m", "mlx:cpu", 512, 1, {"optimizer": "adamw"}),
        ("30m", "mlx:cpu", 256, 2, {"optimizer": "adamw", "micro_batch": 1}),
        (SMOL, "cpu", 1024, 1, {"method": "full"}),
        (SMOL, "mlx:cpu", 128, 1, {"method": "full"}),
    ],
    "test": [
        ("2m", "cpu", 1024, 8, {"optimizer": "adamw", "micro_batch": 8}),
        ("10m", "cpu", 4096, 1, {}),
        ("10m", "cpu", 256, 8, {"precision": "float32", "recompute": "on"}),
        ("30m", "cpu", 128, 8, {}),
        ("30m", "cpu", 4096, 1, {"optimizer": "adamw", "recompute": "on"}),
        ("124m", "cpu", 512, 1, {"optimizer": "adamw", "vocab_size": 8192}),
        ("2m", "mlx:cpu", 4096, 1, {"layers": 2, "recompute": "on"}),
        ("2m", "mlx:cpu", 256, 6, {"optimizer": "adamw"}),
        ("10m", "mlx:cpu", 768, 1, {}),
        ("10m", "mlx:cpu", 256, 2, {"recompute": "on", "optimizer": "adamw"}),
        (SMOL, "cpu", 512, 1, {"method": "full", "precision": "float32", "recompute": "on"}),
    ],
}
FINE_TUNING = {
    "fit": [
        (SMOL, "cpu", 1024, 4, {"method": "lora"}),
        (SMOL, "cpu", 512, 2, {"method": "qlora", "recompute": "on"}),
        (SMOL, "cpu", 512, 2, {"method": "full", "optimizer_bits": 8, "weight_storage": "bfloat16"}),
        (SMOL, "mlx:cpu", 256, 1, {"method": "lora"}),
        (SMOL, "mlx:cpu", 128, 1, {"method": "qlora"}),
    ],
    "test": [
        (SMOL, "cpu", 512, 2, {"method": "lora", "precision": "float32", "lora_rank": 32}),
        (SMOL, "cpu", 2048, 2, {"method": "lora", "lora_layers": 8, "lora_targets": "attention"}),
        (SMOL, "cpu", 1024, 2, {"method": "qlora", "quant_bits": 8}),
        (SMOL, "cpu", 256, 2, {"method": "full"}),
        (SMOL, "mlx:cpu", 256, 1, {"method": "qlora", "recompute": "on"}),
        (SMOL, "mlx:cpu", 384, 1, {"method": "lora", "lora_layers": 10}),
    ],
}


def accuracy(args):
    groups = {"pretraining and full fine-tuning": (PRETRAINING, args.text)}
    groups |= {"fine-tuning on chats": (FINE_TUNING, args.chats)} if args.chats else {}
    for title, (cases, data) in groups.items():
        print(f"{title}: predicted / measured", flush=True)
        errors, speed_errors = {}, []
        for use in args.uses:
            for model, device, seq_len, batch_size, more in cases[use]:
                settings = {"model": model, "device": device, "seq_len": seq_len, "batch_size": batch_size} | more
                settings |= {"data": data.resolve(), "steps": args.steps, "val_tokens": 128}
                plan, _ = homespun("plan", **settings)
                measured, _ = train(**settings)
                error, speed = (
                    plan["peak_bytes"] / measured.peak_bytes - 1,
                    plan["tokens_per_second"] / measured.speed - 1,
                )
                errors.setdefault(use, []).append(error)
                speed_errors.append(abs(speed))
                print(
                    f"  {use:<5}{model[-21:]:<22}{device:<8}{batch_size:>3} x {seq_len:<5}"
                    f"{plan['peak_bytes'] / 1e6:>6.0f} / {measured.peak_bytes / 1e6:>5.0f} MB {error:>+6.1%}  "
                    f"{plan['tokens_per_second']:>6.0f} / {measured.speed:>6.0f} tokens/s {speed:>+5.0%}  {more}",
                    flush=True,
                )
        for use, found in (errors | {"all": [error for each in errors.values() for error in each]}).items():
            sizes = list(map(abs, found))
            print(f"  {use}: median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}, lowest {min(found):+.1%}")
        print(f"  speed: median error {statistics.median(speed_errors):.0%}", flush=True)


def limit(args):
    settings = {
        "model": "30m",
        "data": args.text.resolve(),
        "batch_size": 8,
        "seq_len": 512,
        "steps": 5,
        "val_tokens": 4096,
    }
    losses = []
    for more in ({}, {"memory_limit": "1.2GB"}, {"memory_limit": "0.9GB"}):
        measured, rows = train(**settings | more)
        losses.append([row["loss"] for row in rows if "loss" in row])
        gap = max(abs(a - b) for a, b in zip(losses[0], losses[-1], strict=True))
        print(f"{more or 'no limit'}: {measured}; losses within {gap:.1g} of those without a limit", flush=True)


def full(args):
    settings = {"model": SMOL, "data": args.chats.resolve(), "method": "full", "seq_len": 1024, "steps": 30}
    measured, rows = train(**settings, memory_limit="4GB", val_tokens=2000, eval_every=10)
    held = [row["memory_bytes"] for row in rows if "loss" in row]
    print(
        f"full fine-tune under 4GB: {measured}; after steps 5 and 30: {held[4] / 1e9:.3f} and {held[-1] / 1e9:.3f} GB"
    )


def growth(args):
    for device in ("cpu", "mlx:cpu"):
        settings = {"model": "2m", "data": args.text.resolve(), "device": device, "batch_size": 2, "seq_len": 64}
        _, rows = train(**settings, optimizer="adamw", steps=1000, eval_every=100, save_every=70, val_tokens=1024)
        held = [row["memory_bytes"] for row in rows if "loss" in row]
        print(
            f"{device}: {held[49] / 1e6:.1f} MB at step 50, at most {max(held[50:]) / held[49] - 1:+.1%} after",
            flush=True,
        )


def corpus(args):
    with (gzip.open if args.text.suffix == ".gz" else open)(args.text, "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    results = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            path, rng = Path(folder, "corpus.jsonl"), random.Random(0)
            with path.open("w", encoding="utf-8") as file:
                for _ in range(copies):
                    file.writelines(json.dumps({"text": text}) + "\n" for text in rng.sample(texts, len(texts)))
            # Each command starts with an empty cache, so it trains the tokenizer and tokenizes.
            settings, start = {"data": path, "steps": 3}, time.perf_counter()
            _, preparing = homespun("preview", env={"HOMESPUN_CACHE": f"{folder}/a"}, **settings)
            seconds = time.perf_counter() - start
            results.append((seconds, preparing, train({"HOMESPUN_CACHE": f"{folder}/b"}, **settings)[0].peak_bytes))
            print(
                f"{copies}x: {seconds:.1f} s and {preparing / 1e6:.0f} MB to prepare, "
                f"{results[-1][2] / 1e6:.0f} MB with training"
            )
    print(
        "ratios: time {:.1f}, memory to prepare {:.3f}, memory with training {:.3f}".format(
            *(b / a for a, b in zip(*results, strict=True))
        )
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, limit, full, growth, corpus)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="JSONL with `text`")
    parser.add_argument("--chats", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, help="by default, all for which there is data")
    parser.add_argument("--uses", nargs="+", choices=["fit", "test"], default=["fit", "test"])
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    chosen = args.parts or [name for name in parts if name != "full" or args.chats]
    if "full" in chosen and not args.chats:
        parser.error("full needs --chats")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HOMESPUN_CACHE"] = cache  # so that the ceilings are timed in this run
        for name in chosen:
            parts[name](args)
