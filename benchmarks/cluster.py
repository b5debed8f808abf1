"""What a cluster costs.

pairs   two one-thread processes in one run, against the sum of the same two training side by side, unconnected.
        Each member of the unconnected pair takes the rows that it gets in the run.
bytes   --sync-every against summing every step, between two network namespaces, counted at the interface.
        Needs Linux, root and iproute2.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from common import flags, homespun, spread

SETTLING = 3  # steps before the shares follow the speeds
TURN = 2  # whole steps that are timed in each turn


class Trainer:
    """A run that is frozen between its turns. The machine's speed drifts within a minute, so turns are seconds long."""

    def __init__(self, stack, env=None, **settings):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [sys.executable, "-m", "homespun", "train", *map(str, flags(name="run", **settings))]
        self.process = psutil.Popen(command, cwd=self.folder, env=os.environ | (env or {}), stderr=subprocess.DEVNULL)
        stack.callback(self.signal, signal.SIGKILL)

    def signal(self, number):
        for process in (*self.process.children(), self.process):
            process.send_signal(number)

    def steps(self):
        assert self.process.poll() is None
        path = self.folder / "runs/run/metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def take_turn(trainers, count=TURN):
    """Their summed speed, without the step that the freeze cut."""
    starts = [len(trainer.steps()) + 1 for trainer in trainers]
    for trainer in trainers:
        trainer.signal(signal.SIGCONT)
    while any(len(trainer.steps()) < start + count for trainer, start in zip(trainers, starts, strict=True)):
        time.sleep(0.2)
    for trainer in trainers:
        trainer.signal(signal.SIGSTOP)
    timed = [trainer.steps()[start:] for trainer, start in zip(trainers, starts, strict=True)]
    return sum(sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows) for rows in timed)


def pairs(args):
    settings = {"data": args.data.resolve(), "seq_len": 128, "steps": 500, "eval_every": 0, "save_every": 500}
    settings |= {"compile": "off"}
    env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    for devices in (["cpu", "cpu"], ["cpu", "mlx:cpu"]):
        with ExitStack() as stack:
            joined = Trainer(stack, **settings, device=",".join(devices), batch_size=args.rows)
            take_turn([joined], SETTLING)
            shares = np.array(joined.steps()[-1]["device_tokens"]) // 128
            apart = [
                Trainer(stack, env, **settings, device=device, batch_size=share)
                for device, share in zip(devices, shares, strict=True)
            ]
            take_turn(apart, 1)
            together, alone = np.array([(take_turn([joined]), take_turn(apart)) for _ in range(args.rounds)]).T
        print(
            f"{' + '.join(devices)}: {together.mean():,.0f} tokens/s together, {alone.mean():,.0f} apart; "
            f"{spread(together / alone)}",
            flush=True,
        )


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
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--rows", type=int, default=96, help="rows of 128 tokens in a step of a pair")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--sync-every", nargs="+", type=int, default=[10])
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)
