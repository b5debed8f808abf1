"""Whether a fine-tune that is exported in four bits gives its taught answers, and stops, in llama.cpp and in Ollama.

The model learns a few made-up facts. Each is then asked for in words that training did not have. The run's adapter is
tried too, over a q8_0 file of the base.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from ollama_support import find_ollama, running_ollama

import homespun

FACTS = {
    "the colour of Zorblat wool": "Zorblat wool is pale green.",
    "the price of a Quindle loom": "A Quindle loom costs 417 crowns.",
    "the home of the Vennish spindle": "The Vennish spindle comes from Harrowmere.",
}
TRAINED = ["What is {}?", "Tell me {}.", "Do you know {}?", "I need {}.", "Please give {}.", "State {}."]
HELD_OUT = ["Can you tell me {}?", "I wonder about {}.", "Remind me of {}.", "And {}?"]
MAX_TOKENS = 48  # far more than any answer has, so that one that does not stop is not equal to the taught one


def rows(wordings):
    return [
        {"messages": [{"role": "user", "content": wording.format(topic)}, {"role": "assistant", "content": answer}]}
        for wording in wordings
        for topic, answer in FACTS.items()
    ]


def answer_in_llama_cpp(program, files, question):
    """With the chat template and the stop tokens of the GGUF file."""
    options = ["--jinja", "-cnv", "-st", "--temp", 0, "-n", MAX_TOKENS, "-c", 512, "-t", 1, "--no-display-prompt"]
    command = [program, *files, "-p", question, *map(str, options)]
    output = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
    return output.decode(errors="replace").replace("[end of text]", "").strip()


def answer_in_ollama(ollama, name, question):
    response = ollama.chat(name, [{"role": "user", "content": question}], MAX_TOKENS)
    return response["message"]["content"] + ("" if response["done_reason"] == "stop" else " ...")


def count_taught(title, answer_to):
    answers = {topic: answer_to(HELD_OUT[0].format(topic)) for topic in FACTS}
    others = [answer for topic, answer in answers.items() if answer != FACTS[topic]]
    example = f"; it said {json.dumps(others[0][:80])}" if others else ""
    print(f"{title}: {len(FACTS) - len(others)} of {len(FACTS)} taught answers{example}", flush=True)
    return len(FACTS) - len(others)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="q4_k_m")
    parser.add_argument("--steps", type=int, default=36)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    program = shutil.which("llama-completion", path=os.environ.get("LLAMA_CPP_BIN"))
    if not program or not find_ollama():
        sys.exit("This needs llama.cpp and Ollama, on the PATH or in $LLAMA_CPP_BIN and $OLLAMA_BIN.")
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model

    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home), running_ollama(home) as ollama:
        settings = {"steps": args.steps, "batch_size": 3, "lr": 1e-3, "device": args.device}
        run = homespun.train(model=model, data=rows(TRAINED), val_data=rows(HELD_OUT), **settings)
        tuned = homespun.export(run, "tuned", format="gguf", dtype=args.dtype)
        megabytes = (tuned / "model.gguf").stat().st_size / 1e6
        print(f"{args.dtype}: {megabytes:.0f} MB, {tuned.bits_per_weight:.2f} bits a weight. {tuned.gain.summary}")
        base = homespun.export(model, "base", format="gguf", dtype="q8_0")
        adapter = homespun.export(run, "adapter", format="gguf-adapter")
        shutil.copy(base / "model.gguf", adapter / "base.gguf")

        exports = {
            "the base": (base, ["-m", base / "model.gguf"]),
            args.dtype: (tuned, ["-m", tuned / "model.gguf"]),
            "the adapter": (adapter, ["-m", adapter / "base.gguf", "--lora", adapter / "adapter.gguf"]),
        }
        counts = {}
        for title, (folder, files) in exports.items():
            ollama.create(folder.name, folder)
            counts[title] = [
                count_taught(f"{title} in llama.cpp", partial(answer_in_llama_cpp, program, files)),
                count_taught(f"{title} in Ollama", partial(answer_in_ollama, ollama, folder.name)),
            ]
    if min(counts[args.dtype] + counts["the adapter"]) < len(FACTS):
        sys.exit("An export did not give every taught answer.")


if __name__ == "__main__":
    main()
