"""Every speed benchmark, on the device that this machine has. They take hours on two cores."""

import argparse
import subprocess
import sys
from pathlib import Path

import network

from homespun.hardware.devices import find_device_in_subprocess, installed


def commands(args, device):
    """Each is a script's name and its arguments."""
    torch, mlx = ("mps", "mlx") if device.kind == "metal" else (device.name, "mlx:cpu")
    texts = (args.text, args.val, args.heldout)
    yield "startup", args.text, "--device", device.name
    yield "generate", "--device", device.name
    yield "serve", "--device", device.name
    yield "attention", "--device", torch
    if torch == "cpu":
        yield "step", args.text
    yield "pretrain", args.text, "--device", torch
    yield "finetune", args.chats, "--peers", "trl", "--device", torch
    yield "objectives", args.chats, "--device", torch
    yield "families", args.chats, "--peers", "trl", "--device", torch
    if installed("mlx_lm"):
        precisions = ["--precisions", "float32"] if mlx == "mlx:cpu" else []  # only float32 reaches the BLAS
        yield "pretrain", args.text, "--device", mlx, "--models", "2m", *precisions
        yield "finetune", args.chats, "--peers", "mlx-lm", "--mlx-device", mlx
    if installed("mlx") and network.is_available():
        yield ("tunnel",)
    yield "defaults", *texts, "--device", device.name, "--models", "2m", "10m", "--tokens", str(2**20), str(2**23)
    if args.questions:
        yield "defaults", *texts, "--device", device.name, "--minutes", "15", "--questions", args.questions
    yield "finetune_to_loss", args.chats, args.val_chats, "--device", torch
    yield "time_to_loss", *texts, "--device", torch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("text", "val", "heldout", "chats", "val_chats"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--questions", type=Path, help="such as ARC-Easy's, to score after 15 minutes of pretraining")
    parser.add_argument("--skip", nargs="+", default=[], help="such as time_to_loss, which takes about two hours")
    args = parser.parse_args()
    device = find_device_in_subprocess("auto")
    print(f"{device.label}, {device.threads} threads")
    failed = []
    for name, *options in (command for command in commands(args, device) if command[0] not in args.skip):
        print(f"\n== {name} {' '.join(map(str, options))}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *options]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
