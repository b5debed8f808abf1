"""Write the data of recipes/preferences.yaml: questions on who has what, each with a better and a worse answer.

    python examples/preferences.py

The chosen answer is the right name and nothing else. The rejected one is another person's name, or a whole sentence.
The names and things in the held-out files occur nowhere in the training file.
"""

import json
import random
from pathlib import Path

NAMES = "Abel Bianca Carlos Dina Edgar Freya Helga Jana Leila Marco Nora Oscar Petra Simon Tom Anna"
THINGS = "loom basket kettle ladder lamp drum kite map rope spoon brush clock hammer candle bucket scarf"
HELD_OUT_NAMES = "Rafael Sara Theo Vera Walter Emma David Lucy"
HELD_OUT_THINGS = "mirror saddle whistle blanket compass shovel violin key"


def pair(rng, names, things):
    people, belongings = rng.sample(names.split(), 3), rng.sample(things.split(), 3)
    facts = " ".join(f"{person} has the {thing}." for person, thing in zip(people, belongings, strict=True))
    right, wrong = rng.sample(range(3), 2)
    sentence = f"{people[right]} has the {belongings[right]}."
    return {
        "prompt": [{"role": "user", "content": f"{facts} Who has the {belongings[right]}?"}],
        "chosen": [{"role": "assistant", "content": people[right]}],
        "rejected": [{"role": "assistant", "content": rng.choice([people[wrong], sentence])}],
    }


def pairs(seed, count, names, things):
    rng = random.Random(seed)
    return [pair(rng, names, things) for _ in range(count)]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    write("pairs.jsonl", pairs(0, 320, NAMES, THINGS))
    write("pairs-val.jsonl", pairs(1, 100, HELD_OUT_NAMES, HELD_OUT_THINGS))
    test = pairs(2, 100, HELD_OUT_NAMES, HELD_OUT_THINGS)
    write("pairs-test.jsonl", [{"messages": row["prompt"] + row["chosen"]} for row in test])
