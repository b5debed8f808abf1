"""Greedy generation for 16 prompts of unequal length: together, one at a time, and with the peers' batches.

All run in one process and by turns. Each writes the same number of tokens, and its time includes reading the prompts.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import numpy as np
import transformers
from common import spread

from homespun.inference.generator import open_generator
from homespun.inference.sampler import Sampler

PROMPTS = [
    "The history of weaving begins with",
    "A loom is",
    "To dye wool with indigo, first",
    "def count_threads(warp, weft):",
    "In 1804, Jacquard showed a machine that read punched cards. Its effect on the silk trade of Lyon was",
    "Question: Why does linen feel cooler than cotton?\nAnswer:",
    "Once upon a time, in a village at the foot of the mountains, there lived an old spinner who",
    "Sheep are shorn in",
    "The three basic weaves are plain, twill and satin. They differ in",
    "Dear Ms. Okafor,\n\nThank you for your order of twelve skeins. We are sorry to say that",
    "Cotton grows best where",
    "If one scarf takes 350 metres of yarn and a ball holds 200 metres, then five scarves need",
    "Silk comes from",
    "When the power loom reached Lancashire, the hand weavers, whose wages had been among the best, found",
    "Instructions for washing a wool sweater:\n1.",
    "Felt is not woven. Instead,",
]


def together(generator, count):
    completions = generator.complete(PROMPTS, Sampler(max_tokens=count, temperature=0))
    return [completion.token_ids for completion in sorted(completions, key=lambda completion: completion.index)]


def one_at_a_time(generator, count):
    sampler = Sampler(max_tokens=count, temperature=0)
    return [next(generator.complete([prompt], sampler)).token_ids for prompt in PROMPTS]


def with_transformers(model, tokenizer, count):
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(model.device)
    return model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)[:, -count:].tolist()


def with_mlx_lm(model, tokenizer, count):
    from mlx_lm import batch_generate

    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    return batch_generate(model, tokenizer, prompts, max_tokens=count, return_token_ids=True).token_ids


def ours(model, device, precision):
    """It does not stop at the end-of-text token."""
    return replace(open_generator(model, "last", device, precision, chat=False, system=None), stops=())


def peers(name, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    torch_device = {"mlx": "mps", "mlx:cpu": "cpu"}.get(device, device)
    found = {}
    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(torch_device)
        found[f"transformers in {dtype}"] = partial(with_transformers, model, tokenizer)
    if device.startswith("mlx"):
        import mlx_lm

        model, mlx_tokenizer = mlx_lm.load(name)
        mlx_tokenizer.eos_token_ids = set()
        found["mlx-lm"] = partial(with_mlx_lm, model, mlx_tokenizer)
    return found


def tokens_per_second(generate, count):
    start = time.perf_counter()
    answers = generate(count)
    return sum(map(len, answers)) / (time.perf_counter() - start), answers


def count_equal(answers, others):
    return f"{sum(a == b for a, b in zip(answers, others, strict=True))} of {len(PROMPTS)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=48, help="for each prompt")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    generator = ours(args.model, args.device, "auto")
    generators = {"together": partial(together, generator), "one at a time": partial(one_at_a_time, generator)}
    if generator.engine.execution.precision == "float32" and args.device == "cpu":
        generators["together in bfloat16"] = partial(together, ours(args.model, args.device, "bfloat16"))
    generators |= peers(args.model, args.device)

    for generate in generators.values():
        generate(2)  # this compiles kernels
    speeds = {name: [] for name in generators}
    answers = {}
    for number in range(1, args.rounds + 1):
        for name, generate in generators.items():
            speed, answers[name] = tokens_per_second(generate, args.tokens)
            speeds[name].append(speed)
            print(f"  round {number}, {name}: {speed:.1f} tokens/s", flush=True)
    batched = [name for name in generators if name.startswith("together")]
    for name in batched:
        for other in generators:
            if other not in batched:
                print(f"{name} against {other}: {spread(np.divide(speeds[name], speeds[other]))}")

    if generator.engine.execution.precision != "float32":
        generator = ours(args.model, args.device, "float32")
        answers["together"] = together(generator, args.tokens)
        answers["one at a time"] = one_at_a_time(generator, args.tokens)
    for name in ("one at a time", "transformers in float32"):
        print(f"In float32, the same answers as {name}: {count_equal(answers['together'], answers[name])}")
