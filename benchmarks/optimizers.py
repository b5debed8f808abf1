"""The optimizers at their best learning rates, on `2m`: loss against tokens and against wall time.

Each rate is doubled or halved until the best has a worse one on both sides. The winners then run again, one at a
time, for the clock and the plot.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import train
from matplotlib.figure import Figure

from homespun.settings.presets import BIGRAM_LEARNING_RATES


def best_rate(optimizer, settings):
    losses = {}

    def loss(rate):
        if rate not in losses:
            try:
                losses[rate] = train({"OMP_NUM_THREADS": "1"}, **settings, optimizer=optimizer, lr=rate)[0].val_loss
            except RuntimeError:  # it diverged
                losses[rate] = np.inf
            print(f"  {optimizer} at {rate:g}: {losses[rate]:.4f}", flush=True)
        return losses[rate]

    rate = BIGRAM_LEARNING_RATES[optimizer]
    for factor in (2, 0.5):
        while loss(rate * factor) < loss(rate):
            rate *= factor
    return rate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--optimizers", nargs="+", default=list(BIGRAM_LEARNING_RATES))
    parser.add_argument("--rates", nargs="+", type=float, help="one for each optimizer, in place of the sweep")
    parser.add_argument("--jobs", type=int, default=2, help="one-thread runs side by side, in the sweep")
    parser.add_argument("--plot", type=Path, help="without it, only the sweep runs")
    args = parser.parse_args()
    settings = {"data": args.data.resolve(), "steps": args.steps, "batch_size": args.batch_size, "compile": "off"}
    with ThreadPoolExecutor(args.jobs) as pool:
        rates = args.rates or list(
            pool.map(lambda name: best_rate(name, settings | {"eval_every": 0}), args.optimizers)
        )
    print(dict(zip(args.optimizers, rates, strict=True)), flush=True)
    if args.plot:
        figure = Figure(figsize=(10, 4), dpi=100, layout="constrained")
        by_tokens, by_time = figure.subplots(1, 2, sharey=True)
        for optimizer, rate in zip(args.optimizers, rates, strict=True):
            measured, rows = train(**settings, optimizer=optimizer, lr=rate, eval_every=args.steps // 4)
            print(
                f"{optimizer} at {rate:g}: validation loss {measured.val_loss:.3f} in {sum(measured.seconds):.0f} s",
                flush=True,
            )
            losses = np.convolve([row["loss"] for row in rows if "loss" in row], np.ones(15) / 15, "valid")
            for axes, amounts in ((by_tokens, measured.tokens), (by_time, measured.seconds)):
                axes.plot(np.cumsum(amounts)[14:], losses, label=f"{optimizer}, {rate:g}")
                axes.grid(alpha=0.25)
        by_tokens.set(xlabel="tokens", ylabel="training loss, mean of 15 steps")
        by_tokens.xaxis.set_major_formatter(lambda count, _: f"{count / 1000:g}k")
        by_time.set(xlabel="seconds")
        by_time.legend()
        figure.savefig(args.plot)
