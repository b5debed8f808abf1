"""The validation loss of `homespun train` over a grid of settings. The defaults were chosen with this.

    python benchmarks/sweep.py --set model=2m data=train.jsonl val_data=val.jsonl tokens=1048576 \\
        --grid lr=0.004,0.016 embedding_lr_ratio=0.5,1 --grid batch_size=4,16 --grid

Each --grid is the product of its values, and an empty one is a run with nothing more than --set. Nothing is timed, so
on a CPU several of these can run side by side, each with OMP_NUM_THREADS=1.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from common import homespun
from search import describe


def parse(assignments):
    return dict(assignment.split("=", 1) for assignment in assignments)


def points(grid):
    choices = {key: values.split(",") for key, values in parse(grid).items()}
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def trial(settings):
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "settings.yaml")
        config.write_text(json.dumps({"eval_every": 0} | settings))
        result, _ = homespun("train", folder, config=config)
    return f"validation loss {result['val_loss']:.4f} after {result['steps']} steps"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", nargs="+", required=True, metavar="SETTING=VALUE", help="for every run")
    parser.add_argument("--grid", nargs="*", required=True, action="append", metavar="SETTING=VALUE,VALUE")
    args = parser.parse_args()
    fixed = parse(args.set)
    fixed |= {key: str(Path(fixed[key]).resolve()) for key in ("data", "val_data") if key in fixed}
    for grid in args.grid:
        for point in points(grid):
            print(f"{describe(point) or 'defaults'}: {trial(fixed | point)}", flush=True)
