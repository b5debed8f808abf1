"""A real `homespun serve`, over a model and two LoRA runs of it.

Speed: eight streamed requests from one client in turn, and from eight clients at once. The time includes the prompts.
Memory: the server's resident memory over many short requests, among them hang-ups and bad ones.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import psutil
from common import flags, homespun, spread
from serve_traffic import CLIENTS, MixedTraffic, chat, stream_answer

from homespun.inference.context import model_context
from homespun.loading.sources import open_model
from homespun.serving.address import KEY_VARIABLE

QUESTIONS = [
    "Explain how a loom works.",
    "Write a story about an old spinner in a mountain village.",
    "How do I dye wool with indigo? Give the steps.",
    "Why does linen feel cooler than cotton? Explain in detail.",
    "Write a letter that apologizes for a late order of twelve skeins.",
    "Describe the history of the silk trade.",
    "Compare plain weave, twill and satin.",
    "Write a Python function that counts the threads of a warp, and explain it.",
]
ADAPTERS = {"formal": ("Dear customer, thank you for asking.", 8), "casual": ("Oh, good one! Here goes.", 16)}
READINGS = 10


def train_adapters(model, device, folder):
    """A few steps each, at different ranks. Their answers are the questions again, so they do not learn to be brief."""
    for name, (greeting, rank) in ADAPTERS.items():
        rows = [{"prompt": question, "completion": " ".join([greeting, *QUESTIONS])} for question in QUESTIONS]
        data = Path(folder, f"{name}.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        recipe = {"method": "lora", "lora_rank": rank, "steps": 3, "batch_size": 2, "lr": 1e-3, "eval_every": 0}
        homespun("train", folder, model=model, data=data, name=name, device=device, **recipe)


@contextlib.contextmanager
def running_server(folder, **settings):
    """Gives the process, and what `--json` printed."""
    command = [sys.executable, "-m", "homespun", "serve", "--json", *map(str, flags(port=0, **settings))]
    environment = os.environ | {KEY_VARIABLE: ""}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield psutil.Process(process.pid), json.loads(process.stdout.readline())
        finally:
            process.terminate()


def answer_all(url, requests, clients):
    """The answers, and the tokens per second of all the clients together."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        answers = list(threads.map(lambda request: stream_answer(url, request), requests))
    return answers, sum(tokens for _, tokens in answers) / (time.perf_counter() - start)


def measure_speed(url, models, max_tokens, rounds):
    """Every other request is greedy, and the rest sample with a seed, at the API's default temperature."""
    requests = [
        chat(model, question, max_tokens=max_tokens, temperature=number % 2, seed=number)
        for number, (question, model) in enumerate(zip(QUESTIONS, cycle(models)))
    ]
    answer_all(url, [request | {"max_tokens": 2} for request in requests], CLIENTS)  # loads models, compiles kernels
    ratios, equal = [], 0
    for number in range(1, rounds + 1):
        alone, speed_alone = answer_all(url, requests, 1)
        together, speed_together = answer_all(url, requests, CLIENTS)
        ratios.append(speed_together / speed_alone)
        equal += sum(first == second for first, second in zip(alone, together, strict=True))
        tokens = sum(count for _, count in together)
        print(f"  round {number}, {tokens} tokens: {speed_alone:.1f} and {speed_together:.1f} tokens/s", flush=True)
    print(f"  {CLIENTS} clients against one: {spread(ratios)}")
    print(f"  The same answer as alone: {equal} of {rounds * len(requests)}")


def measure_memory(process, traffic, count):
    readings = []
    for part in range(READINGS):
        end = count * (part + 1) // READINGS
        traffic.send(range(count * part // READINGS, end))
        time.sleep(1)  # for the last hang-ups to end, and for the server to give back what they freed
        readings.append(process.memory_info().rss / 1e6)
        print(f"  after {end} requests: {readings[-1]:.1f} MB", flush=True)
    print(f"  Growth since the first reading: {readings[-1] - readings[0]:+.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tokens", type=int, default=96, help="at most, in each timed answer")
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves out the speed")
    parser.add_argument("--requests", type=int, default=1000, help="0 leaves out the memory")
    args = parser.parse_args()
    model = os.path.abspath(args.model) if os.path.exists(args.model) else args.model

    with tempfile.TemporaryDirectory() as folder:
        train_adapters(model, args.device, folder)
        with running_server(folder, device=args.device, precision=args.precision) as (process, started):
            url, models = started["url"], started["models"]
            if args.rounds:
                [base] = set(models) - set(ADAPTERS)
                for title, names in (("The base", [base]), ("One adapter", ["formal"]), ("All three", models)):
                    print(f"{title}, with one client and with {CLIENTS}:")
                    measure_speed(url, names, args.tokens, args.rounds)
            if args.requests:
                print("The server's memory:")
                context = int(model_context(open_model(model).model_spec.config).tokens)
                measure_memory(process, MixedTraffic(url, models, context, max_tokens=8), args.requests)
