"""Pretraining speed and memory beside transformers' Llama: same shape, rows, threads and AdamW.

The plain peer takes the whole batch at once, eagerly, in its faster precision. The tuned peer has the fastest of both
precisions, eager and compiled, and then a micro-batch size that is faster than half of it and than twice it. On an MLX
device the peers are mlx-lm's model and trainer, which always compiles.

Homespun gets no setting but the shape of the batch and the optimizer. It also runs in the precision that it did not
choose, and each of its runs is set against a matmul in that run's precision.
"""

import argparse
import statistics
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import search
from common import compare, flags, homespun, interleave, peer, run, spread, train

from homespun.planning.speed import useful_flops
from homespun.settings.schema import Settings
from homespun.training.job import load_new_job
from homespun.training.resolve import resolve

CASES = {"2m": (16, 1024), "30m": (8, 512)}  # rows, and the tokens in each
TUNING_STEPS = 3


def tuned_peers(job, args, folder):
    batch_size = job.config.batch_size
    rows = [[row.inputs for row in job.train.step(step, batch_size, 0)] for step in range(1, args.steps + 1)]
    np.save(folder / "batches.npy", rows)
    np.save(folder / "few.npy", rows[:TUNING_STEPS])
    is_mlx = args.device.startswith("mlx")
    llama = partial(peer, "mlx_pretrain.py" if is_mlx else "llama.py", config=job.hf_config, device=args.device)

    @cache
    def trial(precision, compiled, micro_batch):
        measured = llama(batches=folder / "few.npy", precision=precision, compile=compiled, micro_batch=micro_batch)
        print(f"  tuning, {precision}, compile={compiled}, micro-batch {micro_batch}: {measured}", flush=True)
        return measured

    def speed(precision, compile, micro_batch):
        return trial(precision, compile, micro_batch).speed

    fastest_mode = partial(search.fastest_mode, speed, args.micro_batch, args.precisions)
    plain = fastest_mode(compiles=[is_mlx]) | {"micro_batch": batch_size}
    tuned = search.fastest_micro_batch(speed, fastest_mode(compiles=[True] if is_mlx else [False, True]), batch_size)
    print(f"  plain: {search.describe(plain)}. Tuned: {search.describe(tuned)}", flush=True)
    whole_run = partial(llama, batches=folder / "batches.npy")
    return {"plain": partial(whole_run, **plain), "tuned": partial(whole_run, **tuned)}


def benchmark(model, args, folder):
    batch_size, seq_len = args.batch or CASES[model]
    settings = {"model": model, "data": args.data.resolve(), "batch_size": batch_size, "seq_len": seq_len}
    settings |= {"steps": args.steps, "optimizer": "adamw", "device": args.device, "val_tokens": seq_len}
    job = load_new_job(resolve(Settings(**settings)))
    chosen = homespun("plan", **settings)[0]["precision"]
    print(f"{model}, {batch_size} x {seq_len}. Homespun chooses {chosen}", flush=True)

    precisions = {"homespun": chosen} | {f"homespun in {each}": each for each in args.precisions if each != chosen}
    matmul_rates = {name: [] for name in precisions}

    def ours(name):
        rate, _ = run([Path(__file__).with_name("matmul.py"), *flags(device=args.device, precision=precisions[name])])
        matmul_rates[name].append(float(rate))
        return train(**settings, precision="auto" if name == "homespun" else precisions[name])[0]

    peers = {} if args.alone else tuned_peers(job, args, folder)
    results = interleave(peers | {name: partial(ours, name) for name in precisions}, args.rounds)
    compare({name: results[name] for name in ("homespun", *peers)}, "homespun")
    flops_a_token = useful_flops(job.workload) / job.workload.step_tokens
    for name, rates in matmul_rates.items():
        shares = [flops_a_token * each.speed / rate for each, rate in zip(results[name], rates, strict=True)]
        matmul = f"a matmul of {statistics.median(rates) / 1e9:.0f} GFLOP/s"
        print(f"  useful arithmetic in {precisions[name]}, against {matmul}: {spread(shares)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=search.PRECISIONS, help="on mlx:cpu, give only float32")
    parser.add_argument("--micro-batch", type=int, default=2, help="where the search for the tuned peer's starts")
    parser.add_argument("--batch", nargs=2, type=int, metavar=("ROWS", "LENGTH"), help="in place of the usual")
    parser.add_argument("--alone", action="store_true", help="without the peers")
    parser.add_argument("--steps", type=int, default=5, help="The first is not timed")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            benchmark(name, args, Path(scratch))
