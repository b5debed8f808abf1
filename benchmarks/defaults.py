"""What a preset's defaults reach after some tokens or minutes: the validation and held-out loss, and ARC's scores.

The seconds are those of the whole command, as in time_to_loss.py. Each result is kept in the --results file.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from common import OF_THE_CORPUS, OF_THE_MACHINE, homespun, read_rows, timed_train
from search import Results, describe


def measure(args, folder, model, **length):
    settings = {"model": model, "data": args.data.resolve(), "val_data": args.val.resolve(), "device": args.device}
    train = partial(timed_train, folder, OF_THE_MACHINE + OF_THE_CORPUS, **settings)
    train(tokens=1, val_tokens=1024)  # this fills the cache
    run, seconds, step_seconds = train(**length)

    def scores(data):
        return homespun("eval", run=run, data=data.resolve(), device=args.device)[0]

    rows = read_rows(run / "metrics.jsonl")
    result = {"tokens": sum(row.get("tokens", 0) for row in rows), "seconds": seconds, "seconds in steps": step_seconds}
    result |= {"validation loss": rows[-1]["val_loss"], "held-out loss": scores(args.heldout)["loss"]}
    if args.questions:
        answers = scores(args.questions)
        result |= {key: answers[key] for key in ("questions", "acc", "acc_norm")}
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "val", "heldout"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="+", default=["2m"])
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--tokens", nargs="+", type=int, default=[2**20])
    length.add_argument("--minutes", nargs="+", type=float)
    parser.add_argument("--questions", type=Path, help="multiple-choice questions to score, such as ARC-Easy's")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--results", type=Path, default=Path("defaults.json"), help="of this machine and code")
    args = parser.parse_args()
    files = {name: path.name for name in ("data", "val", "heldout", "questions") if (path := getattr(args, name))}
    results = Results(args.results, **files, device=args.device)
    unit = "minutes" if args.minutes else "tokens"
    with tempfile.TemporaryDirectory() as scratch:
        for model in args.models:
            for amount in getattr(args, unit):
                settings = {"model": model, unit: amount}
                results.get(describe(settings), partial(measure, args, Path(scratch), **settings))
