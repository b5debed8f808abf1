"""Kill `train` and `export` at seeded random moments, and require the results of an unbroken run.

    python tests/kills.py --kills 100

Each run starts from an empty cache and saves at every step, so kills land in tokenizing, saving and pruning too.

    python tests/kills.py --kills 20 --machines mlx:cpu cpu mlx:cpu

This disturbs one run of `train --machines` and `join` instead. Any machine may be killed, interrupted, cut off or put
to sleep, and several at once. So faults land in joining, in choosing a stand-in and in sending a checkpoint too.
"""

import argparse
import filecmp
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from join_support import Cluster, Machine, assert_same_result
from support import TINY, assert_same_run, flags, start, train, write_corpus

from homespun.cluster.code import Code


def attempt(command, seconds=None):
    """How long it ran after its first word, or None if it was killed. Until that word it has written nothing."""
    process = start(*command, env=os.environ | {"HOMESPUN_CACHE": "cache", "OMP_NUM_THREADS": "1"})
    if command[0] == "train":
        process.stderr.readline()
    while command[0] == "export" and process.poll() is None and not any(Path().glob(f".partial-*-{command[-1]}/*")):
        time.sleep(0.001)
    started = time.monotonic()
    try:
        errors = process.communicate(timeout=seconds)[1]
    except subprocess.TimeoutExpired:
        process.kill(), process.communicate()
        return None
    assert process.returncode == 0, errors
    return time.monotonic() - started


def moment():
    marks = {"cache/bpe/*/.partial-*": "training the tokenizer", "cache/text/*/.partial-*": "tokenizing"}
    marks |= {"runs/run/checkpoints/.partial-*": "saving or pruning", ".partial-*": "exporting"}
    return next((name for pattern, name in marks.items() if any(Path().glob(pattern))), "elsewhere")


def survive(kills, seed, device, steps=60):
    """In the current folder. Returns where the kills landed."""
    rng, moments = random.Random(seed), Counter()
    write_corpus("corpus.jsonl", documents=4000)
    settings = TINY | {"device": device, "steps": steps, "save_every": 1, "eval_every": 9, "val_tokens": 200}

    def commands(name):
        export = ["export", "--run", name, "--device", device, "--out-path", f"{name}-model"]
        return ["train", *flags(**settings, name=name)], export

    lengths = [attempt(command) for command in commands("unbroken")]
    while moments.total() < kills:
        for folder in ("cache/bpe", "cache/text", "runs/run", "run-model"):
            shutil.rmtree(folder, ignore_errors=True)
        for command, length, most in zip(commands("run"), lengths, (8, 2), strict=True):
            for _ in range(most):
                if (
                    moments.total() == kills
                    or Path("run-model").exists()
                    or attempt(command, rng.uniform(0, length / 2))
                ):
                    break
                moments[moment()] += 1
            if not Path("run-model").exists():
                attempt(command)
        assert_same_run("unbroken", "run")
        assert filecmp.cmp("unbroken-model/model.safetensors", "run-model/model.safetensors", shallow=False)
        assert not list(Path().rglob(".partial-*"))
    return moments


def survive_in_a_cluster(kills, seed, devices, peer_timeout=8):
    """In the current folder. Returns how often each fault happened."""
    rng, faults = random.Random(seed), Counter()
    write_corpus("corpus.jsonl")
    settings = TINY | {"steps": 40 + 3 * kills, "batch_size": 6, "optimizer": "adamw", "save_every": 1, "eval_every": 9}
    train("unbroken", **settings | {"device": "cpu"})
    code = Code.new().reveal()  # So that it outlives the first machine's command.

    with Cluster() as cluster:
        machines = [Machine(cluster, f"machine-{number}", device) for number, device in enumerate(devices, 1)]
        first = machines[0]
        shutil.copy("corpus.jsonl", first.folder)

        def launch(machine):
            if machine is first:
                return first.train(code, **settings, machines=len(machines), peer_timeout=peer_timeout)
            return machine.join(f"homespun join {first.address}", code)

        commands = {machine: launch(machine) for machine in machines}
        commands[first].expect_training(len(machines))
        away = set()

        def bring_back(machine):
            command = commands[machine]
            command.come_back()
            if command.process.poll() is not None:
                # The only reason to end unasked is that the first machine was killed while this one fetched the job.
                assert command.was_ended or "ended before this machine had joined" in command.log, cluster.transcript()
                commands[machine] = launch(machine)

        while faults.total() < kills:
            time.sleep(rng.uniform(0, 1.5 * peer_timeout))
            machine = rng.choice(machines)
            command = commands[machine]
            if machine in away or command.process.poll() is not None:
                away.discard(machine)
                bring_back(machine)
                continue
            choices = [command.kill, command.cut, command.sleep]
            if machine is not first:  # There, Ctrl-C would stop them all.
                choices.append(command.interrupt)
            fault = rng.choice(choices)
            print(f"{fault.__name__}: {command.log_path.name}", flush=True)  # noqa: T201
            fault()
            away.add(machine)
            faults[fault.__name__] += 1

        def are_together_again():
            for machine in machines:
                bring_back(machine)
            return any(len(event.get("device_tokens", [])) == processes for event in first.events()[earlier:])

        processes = len(",".join(devices).split(","))  # A machine may have several.
        earlier = len(first.events())
        bring_back(first)
        commands[first].wait_until(are_together_again, "train with all the others again")
        cluster.hurry()
        for command in commands.values():
            command.finish()
        assert_same_result(machines, "unbroken")
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", default="cpu")
    where.add_argument("--machines", nargs="+", metavar="DEVICE", help="the device of each machine of a cluster")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        if args.machines:
            os.environ["HOMESPUN_CACHE"] = str(Path(scratch, "cache"))
            outcome = f"Faults: {dict(survive_in_a_cluster(args.kills, args.seed, args.machines))}"
        else:
            outcome = f"Killed: {dict(survive(args.kills, args.seed, args.device))}"
        print(f"Every run ended as the unbroken one. {outcome}")  # noqa: T201
