"""Every speed benchmark, on the device that this machine has. They take hours on two cores."""

import argparse
import subprocess
import sys
from pathlib import Path

import network

from homespun.hardware.devices import find_device_in_subprocess, installed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("text", "val", "heldout", "chats", "val_chats"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--skip", nargs="+", default=[], help="such as time_to_loss, which takes over three hours")
    args = parser.parse_args()
    device = find_device_in_subprocess("auto")
    torch, mlx = ("mps", "mlx") if device.kind == "metal" else (device.name, "mlx:cpu")
    runs = [
        ("startup", args.text, "--device", device.name),
        ("generate", "--device", device.name),
        ("serve", "--device", device.name),
        ("attention", "--device", torch),
        ("pretrain", args.text, "--device", torch),
        ("finetune", args.chats, args.val_chats, "--peers", "trl", "--device", torch),
        ("objectives", args.chats, "--device", torch),
        ("families", args.chats, "--peers", "trl", "--device", torch),
    ]
    if installed("mlx_lm"):
        runs.append(("pretrain", args.text, "--device", mlx, "--models", "2m"))
        runs.append(("finetune", args.chats, args.val_chats, "--peers", "mlx-lm", "--mlx-device", mlx))
    if installed("mlx") and network.is_available():
        runs.append(("tunnel",))
    runs.append(("time_to_loss", args.text, args.val, args.heldout, "--device", torch))
    print(f"{device.label}, {device.threads} threads")
    failed = []
    for name, *options in (run for run in runs if run[0] not in args.skip):
        print(f"\n== {name} {' '.join(map(str, options))}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *options]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
