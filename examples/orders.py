"""The data and the rewards of recipes/rewards.yaml: questions about an order, each with the number that answers it.

    python examples/orders.py

The goods in orders-test.jsonl occur nowhere in orders.jsonl.
"""

import json
import random
import re

GOODS = "chairs lamps tables rugs mirrors shelves stools clocks"
TEST_GOODS = "spoons plates cups bowls kettles jars"


def right_number(completions, answer, **columns):
    """The first number counts. If the last did, the model would learn to repeat the order until it is cut off."""
    numbers = [re.findall(r"\d+", text)[:1] for text in completions]
    return [found == [str(right)] for found, right in zip(numbers, answer, strict=True)]


def one_sentence(completions, **columns):
    return [text.endswith(".") and text.count(".") == 1 for text in completions]


def write(path, count, goods):
    rng = random.Random(path)
    with open(path, "w", encoding="utf-8") as file:
        for _ in range(count):
            order = dict(zip(rng.sample(goods, 3), rng.sample(range(11, 100), 3), strict=True))
            first, second, third = (f"{number} {name}" for name, number in order.items())
            asked = rng.choice(list(order))
            question = f"We ordered {first}, {second} and {third}. How many {asked} did we order?"
            print(json.dumps({"prompt": question, "answer": order[asked]}), file=file)


if __name__ == "__main__":
    write("orders.jsonl", 400, GOODS.split())
    write("orders-test.jsonl", 100, TEST_GOODS.split())
