"""How long, in what batches and at what rate to fine-tune on a few dozen rows.

    python benchmarks/small_data.py --rows 64 --chats dolly.jsonl --grid 1,8,5e-4 3,4,5e-4

Each entry of the grid is EPOCHS,BATCH_SIZE,LR, or `default`. Three tasks are made from a seed, and their test rows use
words that the training rows lack. `--chats` adds open-ended chats, which show overfitting in their test loss.
"""

import argparse
import contextlib
import json
import random
import tempfile
from pathlib import Path

import homespun
from homespun.data.dataset import DatasetOptions
from homespun.data.kinds import CHAT
from homespun.data.readers.rows import ReadOptions
from homespun.inference.loading import load_engine
from homespun.loading.sources import open_model
from homespun.scoring.loglikelihood import LoglikelihoodScorer
from homespun.settings.schema import Settings

TEST_ROWS = 40
SEQ_LEN = 512
MAX_CHAT_CHARACTERS = 400

PEOPLE = """Ada Boris Chen Dara Emeka Farah Gus Hana Ivan Jun Kofi Lena Milo Nadia Omar Pia Quinn Rosa Sven Tariq Uma
Viktor Wanda Ximena Yusuf Zoe Anil Bea Cyrus Dmitri Elif Fiona Goran Hugo Ines Jorge"""
TOPICS = """budget hiring safety travel design pricing launch audit training roadmap security payroll marketing research
billing support privacy testing"""
ANIMALS = """heron otter badger falcon rabbit beaver lizard pigeon weasel turtle raven ferret salmon eagle toad fox swan
hedgehog"""
PLACES = """bridge meadow harbor orchard quarry canal forest marsh station garden tower beach farm lake mill church
school cliff"""
THINGS = {
    "K1": "apple pear mango plum cherry lemon peach grape melon banana apricot orange",
    "K2": "hammer wrench drill chisel saw pliers shovel axe screwdriver rake clamp crowbar",
    "K3": "shirt coat scarf sock jacket skirt glove sweater hat dress vest blouse",
    "K4": "piano violin flute drum trumpet cello harp guitar banjo clarinet tuba oboe",
}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]


def pick(rng, words, test):
    """Every third word is kept for the test rows."""
    return rng.choice([word for index, word in enumerate(words.split()) if (index % 3 == 0) == test])


def rewrite(rng, test):
    person, topic = pick(rng, PEOPLE, test), pick(rng, TOPICS, test)
    day, hour = rng.choice(DAYS), rng.randint(1, 6)
    patterns = [
        f"Meet {person} on {day} at {hour}pm about {topic}.",
        f"{day} {hour}pm: {topic} call with {person}",
        f"{person} wants to discuss {topic} at {hour}pm on {day}.",
        f"Put {topic} with {person} down for {day}, {hour}pm.",
    ]
    return rng.choice(patterns), f"{day[:3].upper()} {hour + 12}h | {topic} | {person}"


def classify(rng, test):
    label = rng.choice(list(THINGS))
    person, thing = pick(rng, PEOPLE, test), pick(rng, THINGS[label], test)
    patterns = [f"{person} lost the {thing}.", f"Where is {person}'s {thing}?", f"A new {thing} for {person}."]
    return rng.choice(patterns), label


def extract(rng, test):
    person, animal, place = (pick(rng, words, test) for words in (PEOPLE, ANIMALS, PLACES))
    count = rng.randint(2, 9)
    number = rng.choice([count, NUMBERS[count - 2]])
    patterns = [
        f"{person} saw {number} {animal}s by the {place}.",
        f"At the {place}, {number} {animal}s, says {person}.",
        f"{number} {animal}s were near the {place} when {person} came.",
        f"{person} here. The {place} has {number} {animal}s today.",
    ]
    return rng.choice(patterns), f"animal={animal}; n={count}; at={place}; by={person}"


TASKS = {"rewrite": rewrite, "classify": classify, "extract": extract}


def task_rows(name, count, seed, test):
    rng = random.Random(f"{name} {seed} {test}")
    rows = []
    for _ in range(count):
        prompt, answer = TASKS[name](rng, test)
        turns = {"system": "Log it.", "user": prompt, "assistant": answer}
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    return rows


def short_chats(path):
    chats = [json.loads(line)["messages"] for line in path.read_text(encoding="utf-8").splitlines()]
    return [{"messages": chat} for chat in chats if sum(len(turn["content"]) for turn in chat) <= MAX_CHAT_CHARACTERS]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def score(run, path, device):
    """The loss, and how many answers greedy decoding gets wholly right: those whose every token is the first choice."""
    model = open_model(run)
    options = DatasetOptions(SEQ_LEN, ReadOptions.of(Settings()), "answers", model.stops)
    [examples] = CHAT.open([path], model.tokenizer, options).in_order(TEST_ROWS)
    scorer = LoglikelihoodScorer(load_engine(model, device, "auto", SEQ_LEN, None, "auto"), model.tokenizer, SEQ_LEN)
    scores = scorer.score(examples)
    loss = sum(row.loss for row in scores) / sum(row.tokens for row in scores)
    return loss, sum(row.hits == row.tokens for row in scores)


def trial(arguments, entry, train_rows, test_rows):
    settings = {}
    if entry != "default":
        epochs, batch_size, lr = entry.split(",")
        settings = {"epochs": float(epochs), "batch_size": int(batch_size), "lr": float(lr)}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run = homespun.train(
            model=arguments.model,
            data=write_rows(Path(folder, "train.jsonl"), train_rows),
            val_data=write_rows(Path(folder, "val.jsonl"), test_rows[:2]),  # so that every row is trained on
            eval_every=0,
            seed=arguments.seed,
            device=arguments.device,
            **settings,
        )
        loss, right = score(run.path, write_rows(Path(folder, "test.jsonl"), test_rows), arguments.device)
    return f"{run.steps:4} steps, test loss {loss:.3f}, {right} of {len(test_rows)} wholly right"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="*", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--chats", type=Path, help="a JSONL file whose rows have `messages`")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--grid", nargs="+", default=["1,8,5e-4", "default"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    rows, seed = arguments.rows, arguments.seed
    splits = {
        name: (task_rows(name, rows, seed, test=False), task_rows(name, TEST_ROWS, seed, test=True))
        for name in arguments.tasks
    }
    if arguments.chats:
        chats = short_chats(arguments.chats)
        splits["chats"] = (chats[:rows], chats[-TEST_ROWS:])
    for entry in arguments.grid:
        for name, (train_rows, test_rows) in splits.items():
            print(f"{name:8} {rows} rows, {entry:12} {trial(arguments, entry, train_rows, test_rows)}", flush=True)


if __name__ == "__main__":
    main()
