"""Does the doctor name the cause? Each trial slows a real run in one way, and asks. For Linux with two cores or more.

Slow data is a delay put into the reading of each row, and a slow disk one put into each write of offloaded
activations; everything else is done to the run from outside, or by its settings.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import flags, homespun

SLOW_DISK = (
    "import time; from homespun.data.text import TextDataset; rows = TextDataset._rows; "
    "TextDataset._rows = lambda self, indices: time.sleep(0.01 * len(indices)) or rows(self, indices); "
)
SLOW_OFFLOADING = (
    "import time, homespun.offload.activation_file as file; write = file.write_blocks; "
    "file.write_blocks = lambda *a: time.sleep(a[2].nbytes / 5e7) or write(*a); "  # 50 MB a second
)
BUSY = "import time\nend = time.time() + 90\nwhile time.time() < end: pass"
MAIN = "from homespun.cli.app import main; main()"
HEALTHY = [
    {},
    {"optimizer": "adamw"},
    {"seq_len": 512, "batch_size": 8, "steps": 10},
    {"seq_len": 64, "batch_size": 32, "optimizer": "adamw"},
    {"model": "10m", "steps": 6, "batch_size": 32},
    {"model": "30m", "steps": 4, "optimizer": "adamw"},
    {"recompute": "on"},
    {"device": "mlx:cpu", "steps": 6},
    {"device": "cpu,cpu", "batch_size": 32, "steps": 12},
    {"steps": 60, "val_tokens": 512},
]


def suspend(process):
    process.suspend()
    time.sleep(3)
    process.resume()


def busy_neighbours(process):
    busy = [subprocess.Popen([sys.executable, "-c", BUSY]) for _ in range(os.cpu_count())]
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    finally:
        for each in busy:
            each.kill(), each.wait()


def stall_a_worker(process):
    worker = max(process.children(), key=lambda child: child.pid)
    with contextlib.suppress(psutil.NoSuchProcess):
        while True:
            worker.suspend(), time.sleep(0.9), worker.resume(), time.sleep(0.25)


def faults(folder):
    short = folder / "short.jsonl"
    short.write_text(
        (json.dumps({"prompt": "a", "completion": "b"}) + "\n") * 200
        + json.dumps({"prompt": "a", "completion": "b " * 40})
    )
    (folder / "bare.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    # A model that a library computes is not packed, so each of these short chats is padded.
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 4, "n_embd": 128, "n_head": 4}))
    chats = {
        "model": folder / "config.json",
        "from_scratch": True,
        "data": short,
        "tokenizer": "bytes",
        "chat_template": folder / "bare.jinja",
        "optimizer": "adamw",
    }
    return {
        "slept": ({}, suspend),
        "contention": ({"steps": 6, "optimizer": "adamw", "batch_size": 8}, busy_neighbours),
        "validation-overhead": ({"eval_every": 1, "val_tokens": 8192, "steps": 8}, None),
        "checkpoint-overhead": (
            {"model": "10m", "save_every": 1, "optimizer": "adamw", "batch_size": 2, "steps": 12},
            None,
        ),
        "data-starved": ({"steps": 12, "init": "random"}, SLOW_DISK),  # the bigram init would read every row
        "disk-bound": ({"steps": 6, "offload": "on"}, SLOW_OFFLOADING),
        "optimizer-overhead": ({"model": "10m", "batch_size": 1, "steps": 12}, None),
        "padding": (chats | {"steps": 20}, None),
        "slow-blas": (
            {
                "device": "mlx:cpu",
                "precision": "bfloat16",
                "batch_size": 1,
                "optimizer": "adamw",
                "steps": 3,
                "val_tokens": 64,
            },
            None,
        ),
        "straggler": ({"device": "cpu,cpu", "batch_size": 32, "steps": 6}, stall_a_worker),
        "network-bound": (
            {
                "device": "cpu,mlx:cpu",
                "model": "10m",
                "batch_size": 2,
                "seq_len": 8,
                "optimizer": "adamw",
                "steps": 8,
                "val_tokens": 32,
            },
            None,
        ),
    }


def trial(data, settings, trouble, seed):
    """The doctor's findings, as causes."""
    settings = {
        "data": data,
        "seq_len": 128,
        "batch_size": 16,
        "steps": 16,
        "val_tokens": 1024,
        "name": "trial",
        "seed": seed,
    } | settings
    with tempfile.TemporaryDirectory() as folder:
        code = (trouble if isinstance(trouble, str) else "") + MAIN
        command = [sys.executable, "-c", code, "train", *map(str, flags(**settings))]
        child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if callable(trouble):
            next(line for line in child.stderr if line.startswith("step 1/"))
            trouble(psutil.Process(child.pid))
        err = child.communicate()[1]
        assert child.returncode == 0, err
        out = subprocess.run(
            [sys.executable, "-m", "homespun", "doctor", "trial", "--json"], cwd=folder, capture_output=True, check=True
        )
        return [finding["cause"] for finding in json.loads(out.stdout)["findings"]]


def recording_cost():
    """Seconds that recording adds to a step, and the share of the time that its readings take."""
    from homespun.hardware.probes import take_readings
    from homespun.training.monitor import READING, Monitor

    with tempfile.TemporaryFile(buffering=0) as file:
        monitor = Monitor(lambda event: file.write(json.dumps(event).encode()), warn=False)
        monitor.note("start")
        start = time.perf_counter()
        for step in range(1000):
            for phase in (
                "data",
                "passes",
                "exchange",
                "update",
                "outer",
                "other",
            ):  # as many looks at the clock as a step has
                with monitor.timing(phase):
                    pass
            monitor.note_step(step, tokens=1, seconds=0.1, memory_bytes=1, own_tokens=1, padding=0)
    middle = time.perf_counter()
    for _ in range(100):
        take_readings()
    return (middle - start) / 1000, (time.perf_counter() - middle) / 100 / READING


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trials", type=int, default=2, help="of each slowdown")
    parser.add_argument("--only", nargs="+", help="causes, or `healthy`")
    args = parser.parse_args()
    data = args.data.resolve()
    homespun("preview", data=data)  # tokenize once
    per_step, share = recording_cost()
    print(f"recording: {1e6 * per_step:.0f} microseconds a step, and {share:.2%} of the time for readings")
    with tempfile.TemporaryDirectory() as scratch:
        right = []
        for cause, (settings, trouble) in faults(Path(scratch)).items():
            for seed in range(args.trials if not args.only or cause in args.only else 0):
                found = trial(data, settings, trouble, seed)
                right.append(found[:1] == [cause])
                print(f"  {cause}: {found}", flush=True)
    print(f"right cause first in {sum(right)} of {len(right)} trials", flush=True)
    if not args.only or "healthy" in args.only:
        alarms = [(settings, found) for settings in HEALTHY if (found := trial(data, settings, None, 0))]
        print(f"findings on {len(alarms)} of {len(HEALTHY)} healthy runs {alarms or ''}")
