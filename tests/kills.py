"""Kill `train` and `export` at seeded random moments, and require the results of an unbroken run.

    python tests/kills.py --kills 100

Each run starts from an empty cache and saves at every step, so kills land in tokenizing, saving and pruning too.
"""

import argparse
import filecmp
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from support import TINY, assert_same_run, flags, start, write_corpus


def attempt(command, seconds=None):
    """How long it ran after its first word, or None if it was killed. Until that word it has written nothing."""
    process = start(*command, env=os.environ | {"HOMESPUN_CACHE": "cache", "OMP_NUM_THREADS": "1"})
    if command[0] == "train":
        process.stderr.readline()
    while command[0] == "export" and process.poll() is None and not any(Path().glob(f".partial-*-{command[-1]}/*")):
        time.sleep(0.001)
    started = time.monotonic()
    try:
        errors = process.communicate(timeout=seconds)[1]
    except subprocess.TimeoutExpired:
        process.kill(), process.communicate()
        return None
    assert process.returncode == 0, errors
    return time.monotonic() - started


def moment():
    marks = {"cache/bpe/*/.partial-*": "training the tokenizer", "cache/text/*/.partial-*": "tokenizing"}
    marks |= {"runs/run/checkpoints/.partial-*": "saving or pruning", ".partial-*": "exporting"}
    return next((name for pattern, name in marks.items() if any(Path().glob(pattern))), "elsewhere")


def survive(kills, seed, device, steps=60):
    """In the current folder. Returns where the kills landed."""
    rng, moments = random.Random(seed), Counter()
    write_corpus("corpus.jsonl", documents=4000)
    settings = TINY | {"device": device, "steps": steps, "save_every": 1, "eval_every": 9, "val_tokens": 200}

    def commands(name):
        export = ["export", "--run", name, "--device", device, "--out-path", f"{name}-model"]
        return ["train", *flags(**settings, name=name)], export

    lengths = [attempt(command) for command in commands("unbroken")]
    while moments.total() < kills:
        for folder in ("cache/bpe", "cache/text", "runs/run", "run-model"):
            shutil.rmtree(folder, ignore_errors=True)
        for command, length, most in zip(commands("run"), lengths, (8, 2), strict=True):
            for _ in range(most):
                if (
                    moments.total() == kills
                    or Path("run-model").exists()
                    or attempt(command, rng.uniform(0, length / 2))
                ):
                    break
                moments[moment()] += 1
            if not Path("run-model").exists():
                attempt(command)
        assert_same_run("unbroken", "run")
        assert filecmp.cmp("unbroken-model/model.safetensors", "run-model/model.safetensors", shallow=False)
        assert not list(Path().rglob(".partial-*"))
    return moments


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        print(f"Every run ended as the unbroken one. Killed: {dict(survive(args.kills, args.seed, args.device))}")  # noqa: T201
