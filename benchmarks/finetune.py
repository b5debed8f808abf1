"""LoRA beside TRL and mlx-lm: rank 8 on all linear layers, 8 chats a step, the loss on answers only.

Every trainer takes one epoch over the same chats. TRL's best is the fastest of the settings in TUNING, and it gets
Homespun's learning rate and schedule. Both adapters are then scored by the same code, in float32.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from common import compare, homespun, interleave, peer, train

SEQ_LEN = 1024  # TRL's default
RECIPE = {"learning_rate": 5e-4, "lr_scheduler_type": "linear", "warmup_steps": 1, "adam_beta2": 0.99}


def passes(rows, **more):
    sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 8 // rows}
    return sizes | {"gradient_checkpointing": False} | more


TUNING = {
    "float32, 1 x 8": ("float32", passes(1, bf16=False)),
    "autocast, 1 x 8": ("float32", passes(1)),
    "bfloat16, 1 x 8": ("bfloat16", passes(1)),
    "bfloat16 without autocast, 1 x 8": ("bfloat16", passes(1, bf16=False)),
    "bfloat16, 1 x 8, whole logits": ("bfloat16", passes(1, loss_type="nll")),
    "bfloat16, 2 x 4, grouped by length": ("bfloat16", passes(2, train_sampling_strategy="group_by_length")),
}


def first(count, source, folder):
    path = folder / f"{source.stem}-{count}.jsonl"
    path.write_text("".join(source.read_text(encoding="utf-8").splitlines(keepends=True)[:count]), encoding="utf-8")
    return path


def against_trl(args, folder):
    data, few, val = (
        first(args.chats, args.data, folder),
        first(16, args.data, folder),
        first(args.val_chats, args.val, folder),
    )
    trl = partial(peer, "sft.py", model=args.model, device=args.device, seq_len=SEQ_LEN, out=None)
    trials = {}
    for name, (dtype, options) in ({} if args.trl_best else TUNING).items():
        trials[name] = trl(data=few, dtype=dtype, options=options | {"num_train_epochs": 1})
        print(f"  tuning TRL, {name}: {trials[name]}", flush=True)
    if not args.trl_best:
        defaults = trl(data=few, dtype="float32", options={"num_train_epochs": 1})
        print(f"  TRL at its defaults: {defaults}", flush=True)
    dtype, options = TUNING[args.trl_best or max(trials, key=lambda name: trials[name].speed)]
    ours = {"model": args.model, "device": args.device, "seq_len": SEQ_LEN, "val_data": val}
    peaks = []

    def theirs():
        measured = trl(data=data, dtype=dtype, options=options | RECIPE | {"num_train_epochs": 1}, out=folder / "trl")
        peaks.append(measured.peak_bytes)
        return measured

    trainers = {"TRL": theirs, "homespun": lambda: train(data=data, **ours, val_tokens=200)[0]}
    trainers["half its memory"] = lambda: train(data=data, **ours, val_tokens=200, memory_limit=peaks[0] // 2)[0]
    trainers["qlora"] = lambda: train(data=data, **ours, val_tokens=200, method="qlora")[0]
    results = interleave(trainers, args.rounds)
    for name, other in (("homespun", "TRL"), ("half its memory", "TRL"), ("qlora", "homespun")):
        compare({key: results[key] for key in (name, other)}, name)

    homespun("train", folder, data=data, name="ours", val_tokens=200, **ours)
    # One step at a vanishing rate makes a run of TRL's adapter, to be scored like ours.
    homespun("train", folder, data=few, name="trl", adapter=folder / "trl", steps=1, lr=1e-30, val_tokens=200, **ours)
    for name in (args.model, "ours", "trl"):
        scores, _ = homespun(
            "eval", folder, run=name, data=val, seq_len=SEQ_LEN, device=args.device, precision="float32"
        )
        print(f"  validation loss of {name}: {scores['loss']:.4f}", flush=True)


def against_mlx_lm(args, folder):
    data = first(args.mlx_chats, args.data, folder)
    ours = {"model": args.model, "device": args.mlx_device, "seq_len": SEQ_LEN, "val_data": data, "val_tokens": 50}

    def whole_epoch(**more):
        measured, _ = train(data=data, **ours, **more)
        measured.tokens.insert(0, 0), measured.seconds.insert(0, measured.seconds[0])  # count its first step too
        return measured

    def theirs():
        measured = peer("mlx_lora.py", model=args.model, data=data, seq_len=SEQ_LEN, micro_batch=1)
        peaks.append(measured.peak_bytes)
        return measured

    peaks = []
    halved = {"half its memory": lambda: whole_epoch(memory_limit=peaks[0] // 2)}
    results = interleave({"mlx-lm": theirs, "homespun": whole_epoch} | halved, args.rounds)
    for name in ("homespun", *halved):
        compare({key: results[key] for key in (name, "mlx-lm")}, name)


if __name__ == "__main__":
    parts = {"trl": against_trl, "mlx-lm": against_mlx_lm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with `messages`")
    parser.add_argument("val", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--trl-best", choices=TUNING, help="the winner of an earlier search, to skip it")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mlx-device", default="mlx:cpu")
    parser.add_argument("--chats", type=int, default=64)
    parser.add_argument("--val-chats", type=int, default=100)
    parser.add_argument("--mlx-chats", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.peers:
            parts[name](args, Path(scratch))
