"""How soon Homespun's fine-tuning defaults reach the validation loss of one epoch of TRL at its best learning rate.

TRL trains LoRA as in finetune.py, with its fastest setting and its own linear schedule. Its rate is searched with TRL
itself, until it has a worse neighbour on both sides. Homespun gets the same chats and a length, and no other setting
of its training. The two take turns, and one function scores both adapters, in float32.

There are two clocks. One times the whole command: imports, loading, tokenizing, the steps and saving. The other times
only the steps. Neither includes downloading or scoring, nor what Homespun does once on a machine: building its kernels,
testing them, and timing the device.

Each result is kept in the --results file.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import search
from common import OF_THE_MACHINE, homespun, spread, timed_train
from finetune import SEQ_LEN, add_arguments, fastest_trl_setting, first, trl, without_validation
from search import Results

CLOCKS = ("seconds", "seconds in steps")
FIRST_SHARE = 1 / 2  # of an epoch, for Homespun's first run
EPOCH_LIMITS = (1 / 32, 3)  # of Homespun's runs


class Contest:
    def __init__(self, args, folder):
        self.args = args
        self.folder = folder
        self.data = first(args.chats, args.data, folder)
        self.val = first(args.val_chats, args.val, folder)
        setup = {"model": args.model, "data": self.data.name, "val": self.val.name, "device": args.device}
        self.results = Results(args.results, **setup)
        self.setting = self.results.get(
            f"the fastest of {'; '.join(args.trl_settings)}", partial(fastest_trl_setting, args, folder)
        )

    def loss(self, model):
        settings = {"run": model, "data": self.val, "seq_len": SEQ_LEN, "device": self.args.device}
        return homespun("eval", **settings, precision="float32")[0]["loss"]

    def as_run(self, adapter):
        """`eval` opens no bare adapter. One step at a vanishing rate makes a run of it, and changes no weight."""
        settings = without_validation(self.args.model, self.data, self.args.device)
        settings |= {"adapter": adapter, "optimizer": "adamw", "lr": 1e-30, "steps": 1, "batch_size": 1}
        folder = tempfile.mkdtemp(dir=self.folder)
        return Path(folder, homespun("train", folder, **settings)[0]["path"])

    def their_run(self, lr):
        adapter = self.folder / "trl"
        start = time.perf_counter()
        measured = trl(self.args, self.data, self.setting, adapter, learning_rate=lr)
        times = {"seconds": time.perf_counter() - start, "seconds in steps": sum(measured.seconds)}
        return {"tokens": sum(measured.tokens), "loss": self.loss(self.as_run(adapter))} | times

    def their_round(self, number, lr):
        return self.results.get(f"round {number}, TRL, {self.setting}, lr={lr:g}", partial(self.their_run, lr))

    def our_run(self, tokens):
        settings = without_validation(self.args.model, self.data, self.args.device)
        train = partial(timed_train, self.folder, OF_THE_MACHINE, **settings)
        if not (self.folder / "cache").exists():
            train(tokens=1)
        run, seconds, step_seconds = train(tokens=tokens)
        return {"tokens": tokens, "loss": self.loss(run), "seconds": seconds, "seconds in steps": step_seconds}

    def our_round(self, number, tokens):
        return self.results.get(f"round {number}, Homespun, {tokens} tokens", partial(self.our_run, tokens))

    def best_rate(self):
        """The search's runs are timed like any others, so the best of them serves as the first round's."""

        def losses(candidates):
            return [self.their_round(1, each["lr"])["loss"] for each in candidates]

        return search.climb({"lr": self.args.lr}, ["lr"], losses)["lr"]

    def rounds(self, lr):
        """For each round, TRL's run and Homespun's runs around its loss."""
        tokens = None
        for number in range(1, self.args.rounds + 1):
            theirs = self.their_round(number, lr)
            limits = [epochs * theirs["tokens"] for epochs in EPOCH_LIMITS]
            tokens = tokens or round(FIRST_SHARE * theirs["tokens"])
            runs = search.runs_around(theirs["loss"], partial(self.our_round, number), tokens, limits)
            tokens = search.length_to_start_from(runs, theirs["loss"])
            yield theirs, runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser, chats=256)
    parser.add_argument("val", type=Path)
    parser.add_argument("--val-chats", type=int, default=100)
    parser.add_argument("--lr", type=float, default=2e-3, help="where the search starts")
    parser.add_argument("--results", type=Path, default=Path("finetune-to-loss.json"), help="of this machine and code")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        contest.results.get("validation loss before training", partial(contest.loss, args.model))
        lr = contest.best_rate()
        print(f"TRL's best: {contest.setting}, at a learning rate of {lr:g}", flush=True)
        rounds = list(contest.rounds(lr))
    for clock in CLOCKS if rounds else ():
        times = [search.seconds_to_reach(theirs["loss"], runs, clock) for theirs, runs in rounds]
        ratios = [theirs[clock] / ours for (theirs, _), ours in zip(rounds, times, strict=True)]
        print(f"Homespun reaches TRL's loss in {', '.join(f'{each:.1f}' for each in times)} {clock},")
        print(f"which is {spread(ratios)} sooner.")
