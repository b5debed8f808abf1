"""Write the two spreadsheets of docs/walkthrough.md: messages to a bicycle workshop, and the booking for each.

    python examples/bookings.py

The names and parts in bookings-test.csv occur nowhere in bookings.csv, so a model cannot get them right from memory.
"""

import csv
import json
import random

NAMES = "Abel Bianca Carlos Dina Edgar Freya Gil Helga Idris Jana Kasper Leila Marco Nora Oscar Petra"
PARTS = "chain brake saddle pedal bell tyre light spoke basket fork"
TEST_NAMES = "Rafael Sana Theo Ulla Vera Walter Yara Zeke"
TEST_PARTS = "crank mirror rack stand hub cable"
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
MESSAGES = [
    "Hi, it's {name}. My {part} broke. Can I come on {day}?",
    "{name} needs a new {part} by {day}.",
    "Could you look at the {part} on {day}? Thanks, {name}",
    "{day} would suit me. The {part} is loose again. {name}",
    "Please book {name} in for {day}, it's about the {part}.",
]


def write(path, count, names, parts):
    rng = random.Random(path)
    with open(path, "w", newline="", encoding="utf-8") as file:
        sheet = csv.writer(file)
        sheet.writerow(["message", "booking"])
        for _ in range(count):
            name, part, day = rng.choice(names), rng.choice(parts), rng.choice(DAYS)
            message = rng.choice(MESSAGES).format(name=name, part=part, day=day)
            sheet.writerow([message, json.dumps({"name": name, "part": part, "day": day[:3]})])


if __name__ == "__main__":
    write("bookings.csv", 60, NAMES.split(), PARTS.split())
    write("bookings-test.csv", 30, TEST_NAMES.split(), TEST_PARTS.split())
