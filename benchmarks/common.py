"""What the benchmarks share: running a trainer in a process of its own, and reporting ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Measured:
    """One trainer's run. Speed leaves out the first step, which includes compiling."""

    tokens: list[int]
    seconds: list[float]
    peak_bytes: int
    val_loss: float | None = None

    @property
    def speed(self):
        return sum(self.tokens[1:]) / sum(self.seconds[1:])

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
    return [part for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", value)]


def homespun(command, cwd=None, env=None, **settings):
    out, peak = run(["-m", "homespun", command, "--json", *flags(**settings)], cwd, env)
    return json.loads(out), peak


def train(env=None, **settings):
    """`homespun train` as a user runs it. Returns the measurement and the rows of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as folder:
        result, peak = homespun("train", folder, env, **settings)
        rows = [json.loads(line) for line in Path(folder, result["path"], "metrics.jsonl").read_text().splitlines()]
    steps = [row for row in rows if "loss" in row]
    if str(settings.get("device")).startswith(("cuda", "mps")) or settings.get("device") == "mlx":
        peak = max(row["memory_bytes"] for row in steps)
    return Measured([row["tokens"] for row in steps], [row["seconds"] for row in steps], peak, result["val_loss"]), rows


def peer(script, env=None, **settings):
    """A script in peers/, which prints the fields of `Measured` as its last line."""
    out, peak = run([Path(__file__).parent / "peers" / script, json.dumps(settings, default=str)], env=env)
    return Measured(**{"peak_bytes": peak} | json.loads(out.splitlines()[-1]))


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


def spread(ratios):
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
