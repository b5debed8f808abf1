"""How long the page's requests take on a long run: the first of each, and one after the run has taken ten more steps.

The run is a real tiny one, whose last step is repeated with varied numbers until the logs have --steps of them.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from common import homespun

TINY = {"layers": 1, "width": 32, "heads": 2, "seq_len": 32, "batch_size": 2, "tokenizer": "bytes", "device": "cpu"}
VALIDATIONS = 50
POLLS = 10


class LongRun:
    def __init__(self, home, steps):
        Path(home, "corpus.txt").write_text("The weaver cards the wool. " * 500, encoding="utf-8")
        homespun("train", home, data="corpus.txt", name="long", steps=3, **TINY)
        self.metrics, self.health = (Path(home, "runs/long", name) for name in ("metrics.jsonl", "health.jsonl"))
        *_, self.row, self.validation = map(json.loads, self.metrics.read_text().splitlines())
        events = map(json.loads, self.health.read_text().splitlines())
        *_, self.event = (event for event in events if event["kind"] == "step")
        self.step = 3
        self.eval_every = max(steps // VALIDATIONS, 1)
        self.add_steps(steps - self.step)

    def add_steps(self, count):
        with self.metrics.open("a") as metrics, self.health.open("a") as health:
            for step in range(self.step + 1, self.step + count + 1):
                numbers = {"step": step, "seconds": random.uniform(0.1, 0.11)}
                loss = 2 + 8 / step**0.3 + random.gauss(0, 0.05)
                print(json.dumps(self.row | numbers | {"loss": loss, "grad_norm": random.random()}), file=metrics)
                print(json.dumps(self.event | numbers), file=health)
                if step % self.eval_every == 0:
                    print(json.dumps(self.validation | {"step": step, "val_loss": loss}), file=metrics)
        self.step += count


def timed_get(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    started = time.perf_counter()
    with opener.open(url) as response:
        size = len(response.read())
    return time.perf_counter() - started, size


def measure(url, run):
    middle = run.step // 2
    requests = {
        "list of runs": "runs",
        "all curves": "series?run=long",
        "figures": "run?run=long",
        "zoom to 5%": f"series?run=long&first={middle}&last={middle + run.step // 20}",
        "zoom to 500 steps": f"series?run=long&first={middle}&last={middle + 499}",
        "findings": "findings?run=long",
    }
    print("| Request | First, ms | Later, ms | Answer, kB |\n|---|--:|--:|--:|")
    for name, path in requests.items():
        first, size = timed_get(f"{url}/api/{path}")
        later = []
        for _ in range(POLLS):
            run.add_steps(10)
            later.append(timed_get(f"{url}/api/{path}")[0])
        print(f"| {name} | {1000 * first:,.0f} | {1000 * statistics.median(later):,.0f} | {size / 1000:,.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        run = LongRun(home, args.steps)
        sizes = " and ".join(
            f"{path.stat().st_size / 1e6:,.0f} MB of {path.name}" for path in (run.metrics, run.health)
        )
        print(f"{run.step:,} steps, in {sizes}")
        command = [sys.executable, "-m", "homespun", "serve", "--port", "0", "--json"]
        with subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = json.loads(server.stdout.readline())["url"].rstrip("/")
                before = psutil.Process(server.pid).memory_info().rss
                measure(url, run)
                after = psutil.Process(server.pid).memory_info().rss
            finally:
                server.terminate()
        print(f"The server's memory went from {before / 1e6:,.0f} to {after / 1e6:,.0f} MB.")
