"""What a cluster costs.

pairs   two one-thread processes in one run, against the sum of the same two training side by side, unconnected.
        Each member of the unconnected pair takes the rows that it gets in the run.
lora    LoRA by a PyTorch and an MLX process with one thread each, joined by `train --machines 2` and `join` over an
        encrypted gigabit link with a delay, against the sum of their speeds when each trains alone, side by side.
bytes   --sync-every against summing every step, between two network namespaces, counted at the interface.

`pairs` and `bytes` take text, and `lora` takes --chats. The last two need Linux, root and iproute2.
"""

import argparse
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
from common import flags, homespun, spread
from network import GIGABIT, Network

SETTLING = 3  # steps before the shares follow the speeds
TURN = 2  # whole steps that are timed in each turn
TURN_SECONDS = 2  # long enough for a run to leave the pause out of its timings, and too short to lose a machine
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Command:
    """It is frozen between its turns. The machine's speed drifts within a minute, so turns are seconds long."""

    def __init__(self, stack, arguments, env=None, host=None):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [sys.executable, "-m", "homespun", *map(str, arguments)]
        with (self.folder / "stderr").open("w") as stderr:
            self.process = psutil.Popen(
                host.command(*command) if host else command,
                cwd=self.folder,
                env=os.environ | (env or {}),
                stderr=stderr,
            )
        stack.callback(self.signal, signal.SIGKILL)

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            for process in (*self.process.children(recursive=True), self.process):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def steps(self):
        assert self.process.poll() is None, (self.folder / "stderr").read_text()
        path = self.folder / "runs/run/metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Trainer(Command):
    def __init__(self, stack, env=None, host=None, **settings):
        super().__init__(stack, ["train", *flags(name="run", **settings)], env, host)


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
    for devices in (["cpu", "cpu"], ["cpu", "mlx:cpu"]):
        with ExitStack() as stack:
            joined = Trainer(stack, **settings, device=",".join(devices), batch_size=args.rows)
            take_turn([joined], SETTLING)
            shares = np.array(joined.steps()[-1]["device_tokens"]) // 128
            apart = [
                Trainer(stack, ONE_THREAD, **settings, device=device, batch_size=share)
                for device, share in zip(devices, shares, strict=True)
            ]
            take_turn(apart, 1)
            together, alone = np.array([(take_turn([joined]), take_turn(apart)) for _ in range(args.rounds)]).T
        print(
            f"{' + '.join(devices)}: {together.mean():,.0f} tokens/s together, {alone.mean():,.0f} apart; "
            f"{spread(together / alone)}",
            flush=True,
        )


class Side:
    """Commands that take their turns together, on a clock that runs only during those."""

    def __init__(self, *commands):
        self.commands = commands
        self.seconds = 0.0
        self.step_ends = [{} for _ in commands]  # for each command, the clock's reading by step

    def run_until(self, is_over):
        started = time.monotonic() - self.seconds
        for command in self.commands:
            command.signal(signal.SIGCONT)
        while not is_over():
            time.sleep(0.05)
            self.seconds = time.monotonic() - started
            for command, ends in zip(self.commands, self.step_ends, strict=True):
                for row in command.steps():
                    ends.setdefault(row["step"], self.seconds)
        for command in self.commands:
            command.signal(signal.SIGSTOP)
        self.seconds = time.monotonic() - started

    def settle(self):
        self.run_until(lambda: all(SETTLING in ends for ends in self.step_ends))

    def take_turn(self):
        end = self.seconds + TURN_SECONDS
        self.run_until(lambda: self.seconds >= end)


def lora(args):
    for batch_size in args.batch_sizes:
        with ExitStack() as stack:
            joined, apart = start_lora(stack, args, batch_size)
            end = joined.seconds + args.seconds
            # Chats differ in their cost for each token, so each device is compared with the pair on the same steps.
            while joined.seconds < end or min(map(max, apart.step_ends)) == SETTLING:
                joined.take_turn()
                apart.take_turn()
            rows = joined.commands[0].steps()[SETTLING:]
            assert all(len(row["device_tokens"]) == 2 for row in rows), "a machine left"

        together = joined.step_ends[0]
        speeds = []  # of each device alone, as a multiple of the pair's
        for alone in apart.step_ends:
            last = min(max(alone), max(together))
            speeds.append((together[last] - together[SETTLING]) / (alone[last] - alone[SETTLING]))
        last = max(together)
        tokens = sum(row["tokens"] for row in rows if row["step"] <= last)
        exchanging = sum(min(row["device_exchange"]) for row in rows) / sum(row["seconds"] for row in rows)
        print(
            f"batch of {batch_size}: {1 / sum(speeds):.2f} of the summed speed, over {last - SETTLING} steps. "
            f"{tokens / (together[last] - together[SETTLING]):,.0f} tokens/s together; alone, PyTorch has "
            f"{speeds[0]:.2f} of that and MLX {speeds[1]:.2f}. The exchange holds up {exchanging:.1%} of a step",
            flush=True,
        )


def start_lora(stack, args, batch_size):
    """The pair, and the two devices alone, all frozen after their step SETTLING."""
    settings = {"model": args.model, "data": args.chats.resolve(), "method": "lora", "batch_size": batch_size}
    settings |= {"seq_len": args.seq_len, "steps": 10_000, "eval_every": 0, "save_every": 10_000}
    devices = ("cpu", "mlx:cpu")
    # Alone there are no shares to settle. These two also download the model, which the hosts cannot.
    apart = Side(*(Trainer(stack, ONE_THREAD, **settings, device=name, start_step=SETTLING - 1) for name in devices))
    apart.settle()

    network = stack.enter_context(Network(delay=args.delay, bytes_per_second=GIGABIT))
    first, second = network.add_host(), network.add_host()
    address = f"{first.ip}:29500"
    env = ONE_THREAD | {"HOMESPUN_CODE": secrets.token_hex(20), "HF_HUB_OFFLINE": "1"}
    joined = Side(
        Trainer(stack, env, first, **settings, device=devices[0], machines=2, listen=address),
        Command(stack, ["join", address, "--device", devices[1]], env, second),
    )
    joined.settle()
    return joined, apart


def traffic(args):
    settings = {"data": args.data.resolve(), "steps": args.steps, "eval_every": 0}
    settings |= {"device": "cpu", "precision": args.precision}
    homespun("preview", data=args.data.resolve())  # tokenize once
    with Network() as network:
        hosts = [network.add_host(), network.add_host()]
        settings["hosts"] = ",".join(f"{host.ip}:29500" for host in hosts)

        def sent():
            return sum(host.bytes_sent() for host in hosts)

        def machine(side, every):
            arguments = flags(**settings, host_index=side, sync_every=every)
            command = hosts[side].command(sys.executable, "-m", "homespun", "train", "--json", *arguments)
            with tempfile.TemporaryDirectory() as folder:
                done = subprocess.run(command, cwd=folder, env=os.environ | ONE_THREAD, capture_output=True, text=True)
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


if __name__ == "__main__":
    parts = {"pairs": pairs, "lora": lora, "bytes": traffic}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", help="text")
    parser.add_argument("--chats", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, help="by default, all for which there is data")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--rows", type=int, default=96, help="rows of 128 tokens in a step of a pair")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--sync-every", nargs="+", type=int, default=[10])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[8, 16], help="in chats. 8 is Homespun's default")
    parser.add_argument("--delay", type=float, default=0.005, help="seconds from one host to the other")
    parser.add_argument("--seconds", type=float, default=50, help="for which the LoRA pair is timed at each batch size")
    args = parser.parse_args()
    inputs = {"pairs": args.data, "lora": args.chats, "bytes": args.data}
    chosen = args.parts or [name for name in parts if inputs[name]]
    if not chosen or not all(inputs[name] for name in chosen):
        parser.error("pairs and bytes need a file of text, and lora needs --chats")
    for name in chosen:
        parts[name](args)
