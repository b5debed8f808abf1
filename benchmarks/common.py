"""What the benchmarks share: running a trainer in a process of its own, and reporting ratios."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

# The kinds of entry in Homespun's cache that are made once on a machine, and those that are made once for a corpus.
OF_THE_MACHINE = ("kernels", "selftest", "rooflines", "bandwidths")
OF_THE_CORPUS = ("bpe", "text", "digests")


@dataclass
class Measured:
    """One trainer's run."""

    tokens: list[int]
    seconds: list[float]
    peak_bytes: int
    val_loss: float | None = None
    untimed_steps: int = 1  # the speed leaves these out, since they include compiling

    @property
    def speed(self):
        return sum(self.tokens[self.untimed_steps :]) / sum(self.seconds[self.untimed_steps :])

    def with_every_step(self):
        return replace(self, untimed_steps=0)

    def __str__(self):
        loss = f", validation loss {self.val_loss:.4f}" if self.val_loss else ""
        return f"{self.speed:,.0f} tokens/s, {self.peak_bytes / 1e9:.2f} GB, first step {self.seconds[0]:.1f} s{loss}"


def run(command, cwd=None, env=None):
    """The command's standard output, and its peak resident memory as the system counted it."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        command = [sys.executable, *map(str, command)]
        child = subprocess.Popen(command, cwd=cwd, env=os.environ | (env or {}), stdout=out, stderr=err)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0), err.seek(0)
        if child.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{err.read()[-3000:]}")
        return out.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def flags(**settings):
    parts = []
    for key, value in settings.items():
        flag = f"--{key.replace('_', '-')}"
        parts += [flag] if value is True else [flag, value]
    return parts


def homespun(command, cwd=None, env=None, **settings):
    out, peak = run(["-m", "homespun", command, "--json", *flags(**settings)], cwd, env)
    return json.loads(out), peak


def train(env=None, **settings):
    """`homespun train` as a user runs it. Returns the measurement and the rows of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as folder:
        result, peak = homespun("train", folder, env, **settings)
        rows = read_rows(Path(folder, result["path"], "metrics.jsonl"))
    steps = [row for row in rows if "loss" in row]
    if str(settings.get("device")).startswith(("cuda", "mps")) or settings.get("device") == "mlx":
        peak = max(row["memory_bytes"] for row in steps)
    return Measured([row["tokens"] for row in steps], [row["seconds"] for row in steps], peak, result["val_loss"]), rows


def timed_train(folder, keep, **settings):
    """`homespun train` in `folder`, with a cache from which all but the kinds in `keep` are removed first.

    Returns the run's path, the seconds of the whole command, and those of its steps.
    """
    cache = folder / "cache"
    for kind in cache.glob("*/"):
        if kind.name not in keep:
            shutil.rmtree(kind)
    shutil.rmtree(folder / "runs", ignore_errors=True)
    start = time.perf_counter()
    result, _ = homespun("train", folder, {"HOMESPUN_CACHE": str(cache)}, **settings)
    seconds = time.perf_counter() - start
    path = folder / result["path"]
    return path, seconds, sum(row["seconds"] for row in read_rows(path / "metrics.jsonl") if "loss" in row)


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def peer(script, env=None, **settings):
    """A script in peers/, which prints the fields of `Measured` as its last line."""
    out, peak = run([Path(__file__).parent / "peers" / script, json.dumps(settings, default=str)], env=env)
    return Measured(**{"peak_bytes": peak} | json.loads(out.splitlines()[-1]))


def fastest(trials):
    """The name of the peer's trial that runs fastest. One whose settings the peer refuses is reported and left out."""
    if len(trials) == 1:
        return next(iter(trials))
    speeds = {}
    for name, trial in trials.items():
        try:
            measured = trial()
        except RuntimeError as error:
            print(f"  tuning, {name}: fails with {str(error).strip().splitlines()[-1]}", flush=True)
        else:
            speeds[name] = measured.speed
            print(f"  tuning, {name}: {measured}", flush=True)
    return max(speeds, key=speeds.get)


def interleave(trainers, rounds):
    """Run each trainer in turn, round after round, so that a noisy machine treats them alike."""
    results = {name: [] for name in trainers}
    for number in range(1, rounds + 1):
        for name, trainer in trainers.items():
            results[name].append(trainer())
            print(f"  round {number}, {name}: {results[name][-1]}", flush=True)
    return results


def compare(results, ours):
    for name, theirs in results.items():
        if name != ours:
            speed = [a.speed / b.speed for a, b in zip(results[ours], theirs, strict=True)]
            memory = [a.peak_bytes / b.peak_bytes for a, b in zip(results[ours], theirs, strict=True)]
            print(f"  {ours} against {name}: speed {spread(speed)}, peak memory {spread(memory)}", flush=True)


def print_tokens(results):
    """So that a reader can see that the trainers did the same work."""
    print("  tokens in a round: " + ", ".join(f"{name} {sum(runs[0].tokens):,}" for name, runs in results.items()))


def spread(ratios):
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
