"""Write the data of recipes/teacher.yaml: a shop's customers ask for goods, and the answer is the aisle.

    python examples/aisles.py

aisles.jsonl has answers, but covers only a few goods of each aisle. aisles-prompts.jsonl covers all the goods, and has
no answers. aisles-test.jsonl asks, in new words, for the goods that aisles.jsonl lacks.
"""

import json
import random

AISLES = {
    "A": "apple pear mango plum cherry lemon peach grape melon banana apricot orange kiwi fig papaya lime",
    "B": "hammer wrench drill chisel saw pliers shovel axe screwdriver rake clamp crowbar mallet spade hoe trowel",
    "C": "shirt coat scarf sock jacket skirt glove sweater hat dress vest blouse tie cardigan robe raincoat",
    "D": "piano violin flute drum trumpet cello harp guitar banjo clarinet tuba oboe viola ukulele trombone accordion",
}
GOODS_WITH_ANSWERS = 5  # of each aisle
QUESTIONS = ["Where is the {}?", "I need a good {}.", "Do you sell this: {}?", "One {}, please.", "Find me some {}."]
TEST_QUESTIONS = ["Which way to the {}?", "I came for a new {}.", "Show me your best {}."]


def rows(questions, goods):
    return [
        {"system": "Give the aisle.", "prompt": question.format(good), "completion": aisle}
        for aisle, words in AISLES.items()
        for good in words.split()[goods]
        for question in questions
    ]


def write(path, rows):
    random.Random(0).shuffle(rows)
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    write("aisles.jsonl", rows(QUESTIONS, slice(GOODS_WITH_ANSWERS)))
    prompts = [{"system": row["system"], "prompt": row["prompt"]} for row in rows(QUESTIONS, slice(None))]
    write("aisles-prompts.jsonl", prompts)
    write("aisles-test.jsonl", rows(TEST_QUESTIONS, slice(GOODS_WITH_ANSWERS, None)))
