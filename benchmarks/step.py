"""Where the time of a step goes on a CPU, on PyTorch. The first step is left out.

A run records its phases itself, and `--profile` lists PyTorch's operators. Neither can tell Homespun's C++ kernels from
the rest of a pass, so this puts timers around attention and around the head with its loss.
"""

import argparse
import contextlib
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import read_rows

import homespun
from homespun.backends.torch import engine
from homespun.backends.torch.kernels import cpu

HEAD = "Output head and loss"
ATTENTION = "Attention"


def timed(function, totals, part):
    def call(*arguments, **keywords):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        totals[part] += time.perf_counter() - start
        return result

    return call


def seconds_by_part(settings):
    """The seconds of each part, and the tokens, over all steps but the first."""
    totals = Counter()
    engine.batch_loss = timed(engine.batch_loss, totals, HEAD)
    cpu.Attention.forward = staticmethod(timed(cpu.Attention.forward, totals, ATTENTION))
    cpu.Attention.backward = staticmethod(timed(cpu.Attention.backward, totals, ATTENTION))
    after_step = []

    def note_totals(record):
        if "loss" in record:
            after_step.append(totals.copy())

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run = homespun.train(**settings, device="cpu", compile="off", eval_every=0, on_record=note_totals)
        steps = [event for event in read_rows(run.path / "health.jsonl") if event["kind"] == "step"][1:]
    timers = after_step[-1] - after_step[0]
    assert timers.keys() == {HEAD, ATTENTION}, "the step did not go through the functions that are timed"
    whole, passes, update, tokens = (
        sum(step[key] for step in steps) for key in ("seconds", "passes", "update", "tokens")
    )
    parts = {"The layers but for attention": passes - timers.total(), **timers}
    return parts | {"Optimizer": update, "Data and the rest": whole - passes - update}, tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="text, or chats for a model to fine-tune")
    parser.add_argument("--model", default="2m")
    parser.add_argument("--steps", type=int, default=25)
    for name, kind in {"batch-size": int, "seq-len": int, "optimizer": str, "precision": str}.items():
        parser.add_argument(f"--{name}", type=kind)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, because the first is not timed")
    given = {key: value for key, value in vars(args).items() if value is not None}
    parts, tokens = seconds_by_part(given | {"data": args.data.resolve(), "val_tokens": 1024})
    whole = sum(parts.values())
    for part, seconds in parts.items():
        print(f"{seconds / whole:6.1%}  {part}")
    print(f"{1000 * whole / (args.steps - 1):,.0f} ms a step, and {tokens / whole:,.0f} tokens/s")
