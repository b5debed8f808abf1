"""DPO and GRPO beside TRL: LoRA of rank 8 on all linear layers, one epoch over the same rows, in equal steps.

Every step counts, and so does DPO's pass for the reference. Loading and validation count on neither side.
A pair is a chat's own answer and the next chat's. Its tokens are those of both whole sequences, as TRL counts them.
GRPO's tokens are the sampled ones, and its seconds are those of whole steps.
TRL's best is the fastest of the settings in DPO_TUNING or GRPO_TUNING, on one step. On a CPU that goes by CPU time.
TRL 1.20 ignores DPO's `padding_free`.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

from common import Measured, compare, fastest, homespun, interleave, peer, read_rows

SEQ_LEN = 1024  # TRL's default for DPO
PAIRS_IN_STEP = 8
PROMPTS_IN_STEP = 2
GROUP_SIZE = 8
ANSWERS_IN_STEP = PROMPTS_IN_STEP * GROUP_SIZE
LR = 1e-5
REWARD = f"{Path(__file__).resolve().parent / 'peers' / 'reward.py'}:variety"


def passes(in_step, rows, **more):
    sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": in_step // rows}
    return sizes | {"gradient_checkpointing": False, "learning_rate": LR} | more


pairs = partial(passes, PAIRS_IN_STEP)
answers = partial(passes, ANSWERS_IN_STEP)  # TRL then samples a whole step's in one batch
PAGED = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 64, "max_batch_tokens": 512},
}

DPO_TUNING = {
    "float32, 1 x 8": ("float32", pairs(1, bf16=False)),
    "autocast, 1 x 8": ("float32", pairs(1)),
    "bfloat16, 1 x 8": ("bfloat16", pairs(1)),
    "bfloat16 without autocast, 1 x 8": ("bfloat16", pairs(1, bf16=False)),
    "bfloat16, 1 x 8, reference first": ("bfloat16", pairs(1, precompute_ref_log_probs=True)),
    "bfloat16, 2 x 4": ("bfloat16", pairs(2)),
}
GRPO_TUNING = {
    "float32, 1 x 16": ("float32", answers(1, bf16=False)),
    "bfloat16, 1 x 16": ("bfloat16", answers(1)),
    "bfloat16 without autocast, 1 x 16": ("bfloat16", answers(1, bf16=False)),
    "bfloat16, 4 x 4": ("bfloat16", answers(4)),
    "bfloat16, 16 x 1": ("bfloat16", answers(16)),
    "bfloat16, 1 x 16, a group at a time": ("bfloat16", answers(1, generation_batch_size=GROUP_SIZE)),
    "bfloat16, 1 x 16, continuous batching": ("bfloat16", answers(1, **PAGED)),
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def fastest_setting(trl, tuning, device):
    trial = partial(trl, clock="process_time" if device == "cpu" else "perf_counter")
    return fastest({name: partial(trial, dtype=dtype, options=options) for name, (dtype, options) in tuning.items()})


def train(count_tokens, **settings):
    """`homespun train`, from a `Measured` that leaves out no step. It prints the plan beside the peak."""
    settings |= {"method": "lora", "lora_rank": 8, "lr": LR, "epochs": 1, "eval_every": 0}
    with tempfile.TemporaryDirectory() as folder:
        plan, _ = homespun("plan", folder, **settings)
        result, peak = homespun("train", folder, **settings)
        rows, events = (read_rows(Path(folder, result["path"], name)) for name in ("metrics.jsonl", "health.jsonl"))
    steps = [row for row in rows if "loss" in row]
    if "cpu" not in settings["device"]:
        peak = max(row["memory_bytes"] for row in steps)
    print(f"  planned {plan['peak_bytes'] / 1e9:.2f} GB, which is {plan['peak_bytes'] / peak:.2f}x the peak")
    seconds = [row["seconds"] for row in steps]
    if plan["scoring_ahead"]:
        [reference] = (event for event in events if event["kind"] == "reference")
        seconds[0] += reference["seconds"]
    return Measured(count_tokens(steps), seconds, peak).with_every_step()


def dpo(args, chats, folder):
    rows = [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": following[-1:]}
        for chat, following in pairwise(chats[: args.pairs + 2])
    ]
    data, val = write_rows(folder / "pairs.jsonl", rows[:-1]), write_rows(folder / "val-pairs.jsonl", rows[-1:])
    shared = {"model": args.model, "device": args.device, "seq_len": SEQ_LEN}
    trl = partial(peer, "dpo.py", **shared)
    few = write_rows(folder / "few-pairs.jsonl", rows[:PAIRS_IN_STEP])
    dtype, options = DPO_TUNING[args.dpo_best or fastest_setting(partial(trl, data=few), DPO_TUNING, args.device)]
    their_runs = []

    def theirs():
        their_runs.append(trl(data=data, dtype=dtype, options=options, clock="perf_counter"))
        return their_runs[-1]

    def ours(**more):
        settings = shared | {"objective": "dpo", "data": data, "val_data": val, "batch_size": PAIRS_IN_STEP}
        return train(lambda steps: their_runs[0].tokens, **settings | more)

    halved = {"half its memory": lambda: ours(memory_limit=their_runs[0].peak_bytes // 2)}
    return {"TRL": theirs, "homespun": ours} | (halved if args.half_memory else {})


def grpo(args, chats, folder):
    rows = [{"prompt": chat[:-1]} for chat in chats[: args.prompts + 1]]
    data, val = write_rows(folder / "prompts.jsonl", rows[:-1]), write_rows(folder / "val-prompts.jsonl", rows[-1:])
    shared = {"model": args.model, "device": args.device, "group_size": GROUP_SIZE, "max_new_tokens": args.new_tokens}
    trl = partial(peer, "grpo.py", **shared)
    few = write_rows(folder / "few-prompts.jsonl", rows[:PROMPTS_IN_STEP])
    dtype, options = GRPO_TUNING[args.grpo_best or fastest_setting(partial(trl, data=few), GRPO_TUNING, args.device)]

    def sampled_tokens(steps):
        return [round(ANSWERS_IN_STEP * row["completion_length"]) for row in steps]

    settings = shared | {"reward": REWARD, "data": data, "val_data": val, "batch_size": PROMPTS_IN_STEP}
    return {
        "TRL": partial(trl, data=data, dtype=dtype, options=options, clock="perf_counter"),
        "homespun": partial(train, sampled_tokens, **settings),
    }


if __name__ == "__main__":
    objectives = {"dpo": dpo, "grpo": grpo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with `messages`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--objectives", nargs="+", choices=objectives, default=list(objectives))
    parser.add_argument("--dpo-best", choices=DPO_TUNING, help="the winner of an earlier search, to skip it")
    parser.add_argument("--grpo-best", choices=GRPO_TUNING, help="likewise")
    parser.add_argument("--half-memory", action="store_true", help="also run DPO within half of TRL's peak")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pairs", type=int, default=2 * PAIRS_IN_STEP)
    parser.add_argument("--prompts", type=int, default=2 * PROMPTS_IN_STEP)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="0 only searches for TRL's best")
    args = parser.parse_args()
    chats = [row["messages"] for row in read_rows(args.data)]
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.objectives:
            print(name, flush=True)
            results = interleave(objectives[name](args, chats, Path(scratch)), args.rounds)
            for ours in results.keys() - {"TRL"} if args.rounds else ():
                compare({key: results[key] for key in (ours, "TRL")}, ours)
