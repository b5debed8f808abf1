"""The kernels of a step on a Mac's GPU at SmolLM2-135M's shapes, counted in MLX's graphs. It needs no Mac.

python benchmarks/mlx_counts.py [--top 10]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # the tests hold these counts, and have the counter

from mlx_counting import SEQUENCES, count_step, smollm2

ROWS = (512,) * 8
JOBS = {
    "LoRA, 8 chats": ("lora", {}),
    "LoRA, 8 chats, mx.compile switched off": ("lora", {"disabled": ("mlx_compile",)}),
    "QLoRA, 8 chats": ("qlora", {}),
    "AdamW, 8 x 512, compiled": ("full", {"lengths": ROWS, "compile": True}),
    "Muon, 8 x 512, compiled": ("full", {"lengths": ROWS, "compile": True, "optimizer": "muon"}),
}
COLUMNS = ("Micro-batches", "Passes", "Gradient norm", "Update", "A token", f"{SEQUENCES} tokens")


def print_row(label, cells):
    print(f"{label:<40}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--top", type=int, default=0, help="also list this many of each phase's commonest kernels")
    args = parser.parse_args()
    print_row("", COLUMNS)
    for label, (method, options) in JOBS.items():
        micro_batches, *phases = count_step(smollm2(method), **options)
        print_row(label, [micro_batches, *(f"{phase.total():,}" for phase in phases)])
        for column, phase in zip(COLUMNS[1:], phases, strict=True):
            for name, count in phase.most_common(args.top):
                print(f"    {column:<15}{count:>6}  {name[:80]}")
