"""How soon Homespun's defaults reach the validation loss that transformers' Trainer has after ten minutes.

The Trainer gets the preset's shape, tokenizer and rows, and the best of what a search with the Trainer itself finds.
For speed, that is its precision, eager or compiled, and its micro-batch size. For loss, it is a tied or an untied head,
and then a learning rate and a batch size that each have a worse neighbour on both sides. Of two rates that tie, it gets
the lower. A trial has as many tokens as the Trainer gets through in its time at that batch size. So a trial needs no
clock, and on a CPU two run side by side.

The two sides then take turns, and one function scores both. The Trainer's time is that of its steps, without starting
or compiling. Homespun's is that of the whole command, less tokenizing and what it does once on a machine: building its
kernels, testing them, and timing the device.

This takes over ten times the Trainer's minutes, so each result is kept in the --results file.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import search
from common import OF_THE_CORPUS, OF_THE_MACHINE, homespun, peer, spread, timed_train
from matplotlib.figure import Figure
from search import Results, describe

from homespun.hardware.devices import find_device_in_subprocess
from homespun.settings.schema import Settings
from homespun.training.job import load_new_job
from homespun.training.resolve import resolve

SHAPE = {"layers", "width", "mlp_width", "heads", "kv_heads", "vocab_size", "seq_len"}
FIRST_SHARE = 1 / 8  # of the Trainer's tokens, for Homespun's first run


class Contest:
    def __init__(self, args, folder):
        self.args = args
        self.folder = folder
        self.seconds = 60 * args.minutes
        self.device = find_device_in_subprocess(args.device)
        self.settings = {"model": args.model, "data": args.data.resolve(), "device": args.device}
        self.job = load_new_job(resolve(Settings(**self.settings)))
        np.save(folder / "rows.npy", [row.inputs for rows in self.job.train.in_order(256) for row in rows])
        setup = {"data": args.data.name, "val": args.val.name, "minutes": args.minutes, "device": args.device}
        self.results = Results(args.results, **setup, **self.job.config.model_dump(include=SHAPE))

    def loss(self, model, data, env=None):
        settings = {"run": model, "data": data.resolve(), "seq_len": self.job.config.seq_len}
        return homespun("eval", env=env, **settings, device=self.args.device, precision="float32")[0]["loss"]

    def losses(self, model):
        return {"loss": self.loss(model, self.args.val), "held-out loss": self.loss(model, self.args.heldout)}

    def trainer(self, tied, env=None, out=None, **settings):
        config = self.job.hf_config | {"tie_word_embeddings": tied}
        job = {"config": config, "rows": self.folder / "rows.npy", "device": self.args.device, "out": out}
        measured = peer("trainer.py", env, **job, **settings)
        if out:
            self.job.tokenizer.save(out)
        return measured

    def speed(self, **settings):
        def measure():
            return round(self.trainer(tied=True, lr=self.args.lr, seconds=self.seconds / 60, **settings).speed)

        return self.results.get(f"tokens/s, {describe(settings)}", measure)

    def fastest_way(self, batch_size):
        usual = self.args.batch_size
        compiles = [False] if self.args.eager else [False, True]
        mode = search.fastest_mode(partial(self.speed, batch_size=usual), usual, self.args.precisions, compiles)
        return search.fastest_micro_batch(partial(self.speed, batch_size=batch_size), mode, batch_size)

    def trials(self, recipes):
        """The validation loss of each. All speeds are measured first, while nothing else runs."""
        jobs = {}
        for recipe in recipes:
            batch_size = recipe["batch_size"]
            way = self.fastest_way(batch_size)
            tokens = self.seconds * self.speed(batch_size=batch_size, **way)
            steps = round(tokens / batch_size / self.job.config.seq_len)
            jobs[f"validation loss, {describe(recipe | {'steps': steps})}"] = recipe | way | {"steps": steps}

        new = len(jobs.keys() - self.results.known.keys())
        at_once = 2 if new > 1 and self.device.kind == "cpu" and self.device.threads > 1 else 1
        env = {"OMP_NUM_THREADS": str(self.device.threads // at_once)} if at_once > 1 else None

        def measure(job):
            out = Path(tempfile.mkdtemp(dir=self.folder))
            self.trainer(env=env, out=out, **job)
            return self.loss(out, self.args.val, env)

        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(lambda key: self.results.get(key, partial(measure, jobs[key])), jobs))

    def best_settings(self):
        start = {"lr": self.args.lr, "batch_size": self.args.batch_size}
        start = search.cheapest([start | {"tied": tied} for tied in (True, False)], self.trials)
        best = search.steadier(search.climb(start, ["lr", "batch_size"], self.trials), self.trials)
        return best | self.fastest_way(best["batch_size"])

    def their_run(self, settings):
        measured = self.trainer(seconds=self.seconds, out=self.folder / "peer", **settings)
        return {"tokens": sum(measured.tokens), "seconds": self.seconds} | self.losses(self.folder / "peer")

    def our_run(self, tokens):
        train = partial(timed_train, self.folder, OF_THE_MACHINE + OF_THE_CORPUS, **self.settings)
        if not (self.folder / "cache").exists():
            train(tokens=1)
        run, seconds, step_seconds = train(tokens=tokens)
        return {"tokens": tokens, "seconds": seconds, "seconds in steps": step_seconds} | self.losses(run)

    def rounds(self, settings):
        """For each round, the Trainer's run and Homespun's runs around its loss."""
        tokens = None
        for number in range(1, self.args.rounds + 1):
            theirs = self.results.get(f"round {number}, {describe(settings)}", partial(self.their_run, settings))

            def ours(tokens, number=number):
                return self.results.get(f"round {number}, Homespun, {tokens} tokens", partial(self.our_run, tokens))

            limits = (self.job.config.batch_size * self.job.config.seq_len, 4 * theirs["tokens"])
            runs = search.runs_around(theirs["loss"], ours, tokens or round(FIRST_SHARE * theirs["tokens"]), limits)
            tokens = search.length_to_start_from(runs, theirs["loss"])
            yield theirs, runs


def draw(rounds, path):
    axes = Figure(figsize=(7, 4), dpi=100, layout="constrained").subplots()
    for theirs, runs in rounds:
        axes.plot([run["seconds"] for run in runs], [run["loss"] for run in runs], "o-C0")
        axes.plot(theirs["seconds"], theirs["loss"], "sC1")
        axes.axhline(theirs["loss"], color="C1", linestyle=":")
    axes.set(xlabel="seconds", ylabel="validation loss at the end of a run", xlim=(0, None))
    axes.legend(["Homespun's defaults", "transformers' Trainer at its best"], loc="upper center")
    axes.figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "val", "heldout"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--results", type=Path, default=Path("time-to-loss.json"), help="of this machine and code")
    parser.add_argument("--model", default="2m")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--lr", type=float, default=3e-3, help="where the search starts")
    parser.add_argument("--batch-size", type=int, default=8, help="likewise")
    parser.add_argument("--precisions", nargs="+", default=search.PRECISIONS, help="tried for the Trainer")
    parser.add_argument("--eager", action="store_true", help="for a machine on which the Trainer cannot compile")
    parser.add_argument("--trainer-best", type=json.loads, help="as an earlier search printed it, to skip the search")
    parser.add_argument("--rounds", type=int, default=3, help="0 only searches for the Trainer's best")
    parser.add_argument("--plot", type=Path, default=Path("time-to-loss.png"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        best = args.trainer_best or contest.best_settings()
        print(f"The Trainer's best: {json.dumps(best)}", flush=True)
        rounds = list(contest.rounds(best))
    if rounds:
        draw(rounds, args.plot)
        times = [search.seconds_to_reach(theirs["loss"], runs) for theirs, runs in rounds]
        print(f"Homespun reaches the Trainer's loss in {', '.join(f'{time:.1f}' for time in times)} s,")
        print(f"which is {spread([contest.seconds / time for time in times])} sooner.")
