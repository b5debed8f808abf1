"""How long `homespun --help` takes, training a tokenizer, and a `2m` run from its command to its first step.

The run's data is tokenized already.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import flags, homespun, run


def seconds(*command):
    start = time.perf_counter()
    run(command)
    return time.perf_counter() - start


def importing(framework):
    """Without the interpreter's exit, which a run does not wait for either."""
    return seconds("-c", f"import os, {framework}; os._exit(0)")


def to_first_step(**settings):
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "runs/run/metrics.jsonl"), time.perf_counter()
        command = [sys.executable, "-m", "homespun", "train", *map(str, flags(name="run", **settings))]
        process = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
        while not (path.exists() and "\n" in path.read_text()):
            assert process.poll() is None
            time.sleep(0.01)
        elapsed = time.perf_counter() - start
        process.kill(), process.wait()
        return elapsed - json.loads(path.read_text().partition("\n")[0])["seconds"]


def summary(values):
    return f"{statistics.median(values):.2f} s ({min(values):.2f}-{max(values):.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print("--help:", summary([seconds("-m", "homespun", "--help") for _ in range(args.rounds)]))
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        _, peak = homespun("tokenizer", data=args.data, vocab_size=8192, out_path=Path(scratch, "tokenizer"))
        print(f"BPE of 8,192 tokens: {time.perf_counter() - start:.1f} s, {peak / 1e9:.2f} GB")
    settings = {"data": args.data.resolve(), "steps": 100, "device": args.device}
    framework = "mlx.core" if args.device.startswith("mlx") else "torch"
    times = [(to_first_step(**settings), importing(framework)) for _ in range(args.rounds + 1)][1:]
    print(f"Importing {framework}:", summary([imported for _, imported in times]))
    print("To the first step, beyond that:", summary([started - imported for started, imported in times]))
