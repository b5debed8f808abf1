"""LoRA's speed and memory beside TRL and mlx-lm: rank 8 on all linear layers, 8 chats a step, the loss on answers only.

Every trainer takes one epoch over the same chats, and every step counts. Loading and validation count on neither side.
The tokens are those of the chats: padding is left out, and a prefix that chats share counts once for each of them.
TRL's best is the fastest of the settings in TUNING, on two steps.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from common import compare, fastest, interleave, peer, print_tokens, train

SEQ_LEN = 1024  # TRL's default
CHATS_A_STEP = 8


def passes(chats, **more):
    sizes = {"per_device_train_batch_size": chats, "gradient_accumulation_steps": CHATS_A_STEP // chats}
    return sizes | {"gradient_checkpointing": False} | more


# The type of the frozen weights, and SFTConfig's options. By default TRL has autocast, fused AdamW and a chunked loss.
# `packing` would change the steps, and `padding_free` gives the same long rows without that.
TUNING = {
    "float32, 1 x 8": ("float32", passes(1, bf16=False)),
    "autocast, 1 x 8": ("float32", passes(1)),
    "bfloat16, 1 x 8": ("bfloat16", passes(1)),
    "bfloat16 without autocast, 1 x 8": ("bfloat16", passes(1, bf16=False)),
    "bfloat16, 2 x 4, grouped by length": ("bfloat16", passes(2, train_sampling_strategy="group_by_length")),
    "float32, 4 x 2, padding-free": ("float32", passes(4, padding_free=True, bf16=False)),
    "bfloat16, 2 x 4, padding-free": ("bfloat16", passes(2, padding_free=True)),
    "bfloat16, 4 x 2, padding-free": ("bfloat16", passes(4, padding_free=True)),
    "bfloat16, 8 x 1, padding-free": ("bfloat16", passes(8, padding_free=True)),
    "bfloat16, 1 x 8, compiled": ("bfloat16", passes(1, torch_compile=True)),
}
# Compiling is slow on a CPU, and here it counts as part of a step. So it is tried only if --trl-settings names it.
SEARCHED = [name for name, (_, options) in TUNING.items() if "torch_compile" not in options]


def first(count, source, folder):
    path = folder / f"{source.stem}-{count}.jsonl"
    path.write_text("".join(source.read_text(encoding="utf-8").splitlines(keepends=True)[:count]), encoding="utf-8")
    return path


def without_validation(model, data, device):
    """Homespun's settings for training on every chat, as the peers do. It always validates at the end, here briefly."""
    validation = {"val_data": data, "val_tokens": 50, "eval_every": 0}
    return {"model": model, "data": data, "device": device, "seq_len": SEQ_LEN} | validation


def one_epoch(model, data, device):
    return without_validation(model, data, device) | {"lora_rank": 8, "batch_size": CHATS_A_STEP, "epochs": 1}


def trl(args, data, setting, out=None, **more_options):
    dtype, options = TUNING[setting]
    job = {"model": args.model, "data": data, "device": args.device, "seq_len": SEQ_LEN, "out": out}
    return peer("sft.py", **job, dtype=dtype, options=options | more_options).with_every_step()


def fastest_trl_setting(args, folder):
    few = first(2 * CHATS_A_STEP, args.data, folder)
    return fastest({setting: partial(trl, args, few, setting) for setting in args.trl_settings})


def take_turns(peer_name, run_peer, settings, rounds, **variants):
    """The peer, Homespun, Homespun in half of the peer's memory, and Homespun with each variant's settings."""
    peaks = []

    def theirs():
        measured = run_peer()
        peaks.append(measured.peak_bytes)
        return measured

    def ours(**more):
        return train(**settings, **more)[0].with_every_step()

    trainers = {peer_name: theirs, "homespun": ours, "half its memory": lambda: ours(memory_limit=peaks[-1] // 2)}
    results = interleave(trainers | {name: partial(ours, **more) for name, more in variants.items()}, rounds)
    print_tokens(results)
    pairs = [("homespun", peer_name), ("half its memory", peer_name), *((name, "homespun") for name in variants)]
    for name, other in pairs:
        compare({key: results[key] for key in (name, other)}, name)


def against_trl(args, folder):
    setting = fastest_trl_setting(args, folder)
    print(f"TRL's best: {setting}", flush=True)
    data = first(args.chats, args.data, folder)
    ours = one_epoch(args.model, data, args.device)
    take_turns("TRL", partial(trl, args, data, setting), ours, args.rounds, qlora={"method": "qlora"})


def against_mlx_lm(args, folder):
    data = first(args.mlx_chats, args.data, folder)
    theirs = partial(peer, "mlx_lora.py", model=args.model, data=data, seq_len=SEQ_LEN, micro_batch=1)
    take_turns("mlx-lm", theirs, one_epoch(args.model, data, args.mlx_device), args.rounds)


def add_arguments(parser, chats):
    parser.add_argument("data", type=Path, help="JSONL with `messages`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=chats, help="the first of the data")
    parser.add_argument("--trl-settings", nargs="+", choices=TUNING, default=SEARCHED, metavar="NAME", help="to search")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)


if __name__ == "__main__":
    parts = {"trl": against_trl, "mlx-lm": against_mlx_lm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser, chats=40)
    parser.add_argument("--peers", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--mlx-device", default="mlx:cpu")
    parser.add_argument("--mlx-chats", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.peers:
            parts[name](args, Path(scratch))
