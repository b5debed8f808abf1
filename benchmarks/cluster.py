"""What a cluster costs.

pairs   two one-thread processes in one run, against the sum of the same two training side by side, unconnected.
        Each member of the unconnected pair takes the rows that it gets in the run.
bytes   --sync-every against summing every step, between two network namespaces, counted at the interface.
        Needs Linux, root and iproute2.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import flags, homespun, spread, train

SETTLING = 3  # steps before the shares follow the speeds


def speed(measured):
    return sum(measured.tokens[SETTLING:]) / sum(measured.seconds[SETTLING:])


def pairs(args):
    settings = {"data": args.data.resolve(), "seq_len": 128, "steps": 10, "val_tokens": 256}
    for devices in (["cpu", "cpu"], ["cpu", "mlx:cpu"]):
        ratios = []
        for _ in range(args.rounds):
            joined, rows = train(**settings, device=",".join(devices), batch_size=args.rows)
            shares = np.median([row["device_tokens"] for row in rows if "loss" in row], axis=0) // 128
            env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            with ThreadPoolExecutor() as pool:
                runs = [
                    pool.submit(train, env, **settings, device=device, batch_size=int(share))
                    for device, share in zip(devices, shares, strict=True)
                ]
            apart = [speed(run.result()[0]) for run in runs]
            ratios.append(speed(joined) / sum(apart))
            print(
                f"  {devices}: {speed(joined):,.0f} tokens/s together; {apart[0]:,.0f} + {apart[1]:,.0f} apart",
                flush=True,
            )
        print(f"{' + '.join(devices)}: {spread(ratios)} of the summed speed", flush=True)


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def traffic(args):
    spaces = [f"homespun-{os.getpid()}-{side}" for side in range(2)]
    settings = {
        "data": args.data.resolve(),
        "steps": args.steps,
        "hosts": "10.213.0.1:29500,10.213.0.2:29500",
        "eval_every": 0,
    }
    settings |= {"device": "cpu", "precision": args.precision}
    homespun("preview", data=args.data.resolve())  # tokenize once
    try:
        for space in spaces:
            ip("netns", "add", space)
        ip("link", "add", "wire", "netns", spaces[0], "type", "veth", "peer", "name", "wire", "netns", spaces[1])
        for side, space in enumerate(spaces):
            ip("-n", space, "address", "add", f"10.213.0.{side + 1}/24", "dev", "wire")
            for link in ("wire", "lo"):
                ip("-n", space, "link", "set", link, "up")

        def sent():
            return sum(
                int(ip("netns", "exec", space, "cat", "/sys/class/net/wire/statistics/tx_bytes")) for space in spaces
            )

        def machine(side, every):
            command = [
                sys.executable,
                "-m",
                "homespun",
                "train",
                "--json",
                *flags(**settings, host_index=side, sync_every=every),
            ]
            with tempfile.TemporaryDirectory() as folder:
                env = os.environ | {"OMP_NUM_THREADS": "1"}
                done = subprocess.run(
                    ["ip", "netns", "exec", spaces[side], *map(str, command)],
                    cwd=folder,
                    env=env,
                    capture_output=True,
                    text=True,
                )
            assert not done.returncode, done.stderr
            return json.loads(done.stdout)["val_loss"]

        results = []
        for every in (1, *args.sync_every):
            before = sent()
            with ThreadPoolExecutor() as pool:
                loss, _ = pool.map(machine, (0, 1), (every, every))
            results.append((sent() - before, loss))
            (most, best), (count, _) = results[0], results[-1]
            print(
                f"sync_every {every}: {count / 1e6:,.1f} MB, {most / count:.0f}x fewer; "
                f"loss {loss:.4f}, {loss / best - 1:+.1%}",
                flush=True,
            )
    finally:
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)


if __name__ == "__main__":
    parts = {"pairs": pairs, "bytes": traffic}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=96, help="rows of 128 tokens in a step of a pair")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--sync-every", nargs="+", type=int, default=[10])
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)
