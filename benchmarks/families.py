"""LoRA on a random Qwen3.5, Gemma 4 and mixture of experts, beside TRL or mlx-lm, by the method of finetune.py.

Both trainers adapt the same modules: those that Homespun chooses by default. The first step is not timed. For a short
run, name one model and TRL's best setting, and give `--steps 3 --rounds 1`.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from common import compare, fastest, homespun, interleave, peer, print_tokens, run, spread, train
from finetune import CHATS_A_STEP, SEARCHED, SEQ_LEN, TUNING, first, one_epoch
from random_models import MODELS

EXPERTS = ("grouped_mm", "eager")  # transformers' ways to train a mixture. The first is its default


def random_model(name, folder):
    """Written by another process, because a child's peak memory starts from its parent's."""
    path = folder.resolve() / name
    if not (path / "tokenizer.json").exists():
        print(run([Path(__file__).with_name("random_models.py"), name, path])[0], end="", flush=True)
    return path


def adapted_modules(settings):
    """From one step on one chat, which also runs the self-test and builds the kernels before anything is measured."""
    with tempfile.TemporaryDirectory() as folder:
        result, _ = homespun("train", folder, **settings | {"batch_size": 1, "max_rows": 1})
        return json.loads(Path(folder, result["path"], "run.json").read_text())["lora"]["modules"]


def against_trl(model, args, folder):
    data = first(args.steps * CHATS_A_STEP, args.data, folder)
    ours = one_epoch(model, data, args.device)
    modules = adapted_modules(ours)
    has_experts = "num_experts" in MODELS[model.name][1]

    def trl(chats, setting, experts):
        dtype, options = TUNING[setting]
        # With its router frozen, Homespun leaves out the load-balancing loss. So TRL is spared it too.
        options = options | {"router_aux_loss_coef": 0.0}
        job = {"model": model, "device": args.device, "seq_len": SEQ_LEN, "modules": modules}
        return peer("sft.py", **job, data=chats, dtype=dtype, options=options, experts=experts)

    kinds_of_experts = args.trl_experts if has_experts else [None]
    candidates = {", ".join(filter(None, pair)): pair for pair in product(args.trl_settings, kinds_of_experts)}
    few = first(2 * CHATS_A_STEP, args.data, folder)
    best = fastest({name: partial(trl, few, *pair) for name, pair in candidates.items()})
    print(f"TRL's best: {best}", flush=True)

    trainers = {"homespun": lambda: train(**ours)[0], "TRL": partial(trl, data, *candidates[best])}
    results = interleave(trainers, args.rounds)
    print_tokens(results)
    compare(results, "homespun")
    compare_with_plan(ours, results["homespun"])


def against_mlx_lm(model, args, folder):
    """mlx-lm is timed in its second epoch, by when it has compiled a graph for every length."""
    data = first(args.steps * CHATS_A_STEP, args.data, folder)
    job = {"model": model, "data": data, "seq_len": args.mlx_seq_len}
    ours = one_epoch(model, data, args.mlx_device) | job
    theirs = job | {"micro_batch": 1, "epochs": 2, "checkpointing": args.mlx_lm_checkpointing}
    trainers = {"homespun": lambda: train(**ours)[0], "mlx-lm": partial(peer, "mlx_lora.py", **theirs)}
    results = interleave(trainers, args.rounds)
    print_tokens(results)
    compare(results, "homespun")
    compare_with_plan(ours, results["homespun"])


def alone(model, args, folder):
    data = first(args.steps * CHATS_A_STEP, args.data, folder)
    ours = one_epoch(model, data, args.device)
    results = interleave({"homespun": lambda: train(**ours)[0]}, args.rounds)
    compare_with_plan(ours, results["homespun"])


def compare_with_plan(settings, runs):
    planned = homespun("plan", **settings)[0]["peak_bytes"]
    ratios = [planned / measured.peak_bytes for measured in runs]
    print(f"  planned peak of {planned / 1e9:.2f} GB against the measured: {spread(ratios)}", flush=True)


if __name__ == "__main__":
    parts = {"trl": against_trl, "mlx-lm": against_mlx_lm, "none": alone}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with `messages`")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--keep", type=Path, help="a folder for the random models, so that later runs reuse them")
    parser.add_argument("--peers", nargs="+", choices=parts, default=["trl"])
    parser.add_argument("--trl-settings", nargs="+", choices=TUNING, default=SEARCHED, help="those to search")
    parser.add_argument("--trl-experts", nargs="+", choices=EXPERTS, default=list(EXPERTS), help="those to search")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mlx-device", default="mlx:cpu")
    parser.add_argument("--mlx-seq-len", type=int, default=256, help="mlx-lm keeps a gated delta state for every token")
    parser.add_argument("--mlx-lm-checkpointing", action="store_true", help="slower, but it lets longer chats fit")
    parser.add_argument("--steps", type=int, default=8, help="of 8 chats each. The first is not timed")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, because the first is not timed")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            print(f"== {name}", flush=True)
            model = random_model(name, args.keep or Path(scratch))
            for part in args.peers:
                parts[part](model, args, Path(scratch))
