"""Write the data of recipes/teacher.yaml: sums of two numbers, of whose answers a third are wrong.

    python examples/sums.py

The sums in sums-test.jsonl occur nowhere in sums.jsonl, in either order, and their answers are all right.
"""

import itertools
import json
import random

TRAIN_ROWS = 200
TEST_ROWS = 150
WRONG_SHARE = 1 / 3

rng = random.Random(0)


def write(path, pairs, wrong_share):
    with open(path, "w", encoding="utf-8") as file:
        for pair in pairs:
            a, b = rng.sample(pair, 2)
            total = a + b
            if rng.random() < wrong_share:
                total += rng.choice([-10, -2, -1, 1, 2, 10])
            row = {"prompt": f"What is {a} + {b}?", "completion": f"{a} + {b} = {total}"}
            file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    pairs = rng.sample(list(itertools.combinations(range(11, 90), 2)), TRAIN_ROWS + TEST_ROWS)
    write("sums.jsonl", pairs[:TRAIN_ROWS], WRONG_SHARE)
    write("sums-test.jsonl", pairs[TRAIN_ROWS:], wrong_share=0)
