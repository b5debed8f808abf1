"""Searching for a peer's best settings, and for the length of run at which Homespun reaches the peer's loss."""

import json
import math
import threading

import numpy as np

PRECISIONS = ["float32", "bfloat16"]
LENGTH_RATIO = math.sqrt(2)  # between the tokens of one run of Homespun's and the next
SAME_LOSS = 0.01  # two trials that end this close count as a tie


class Results:
    """Measurements by key, kept in a file so that a long benchmark can go on after a stop.

    `setup` has whatever they all depend on. The file keeps the results of each setup apart.
    """

    def __init__(self, path, **setup):
        self.path = path
        self.setups = json.loads(path.read_text()) if path.exists() else {}
        self.known = self.setups.setdefault(describe(setup), {})
        self.shown = set()
        self.lock = threading.Lock()

    def get(self, key, measure):
        value = self.known[key] if key in self.known else measure()
        with self.lock:
            self.known[key] = value
            self.path.write_text(json.dumps(self.setups, indent=1))
            if key not in self.shown:
                self.shown.add(key)
                print(f"  {key}: {value}", flush=True)
        return value


def describe(settings):
    return ", ".join(f"{key}={value}" for key, value in sorted(settings.items()))


def climb(best, keys, costs, allowed=lambda settings: True):
    """Double or halve one of the settings at a time, until each costs less than both of its neighbours.

    `costs` takes a list of settings and returns the cost of each. It is asked again for ones that it has measured.
    """
    while True:
        start = best
        for key in keys:
            while (better := cheapest([best, *filter(allowed, neighbours(best, key))], costs)) != best:
                best = better
        if best == start:
            return best


def neighbours(settings, key):
    value = settings[key]
    half = value // 2 if isinstance(value, int) else value / 2
    return [settings | {key: other} for other in (half, 2 * value) if other > 0]


def cheapest(candidates, costs):
    return candidates[np.argmin(costs(candidates))]


def steadier(best, costs):
    """These settings at half their learning rate, if that does about as well.

    The best rate of one trial can be on the edge of diverging, and then another run at it ends far higher.
    """
    lower = best | {"lr": best["lr"] / 2}
    best_loss, lower_loss = costs([best, lower])
    return lower if lower_loss - best_loss < SAME_LOSS else best


def seconds_a_token(speed):
    """As the `costs` of a search, from a function that gives the tokens a second of some settings."""
    return lambda candidates: [1 / speed(**settings) for settings in candidates]


def fastest_mode(speed, micro_batch, precisions, compiles):
    modes = [{"precision": precision, "compile": compiled} for precision in precisions for compiled in compiles]
    return cheapest([mode | {"micro_batch": micro_batch} for mode in modes], seconds_a_token(speed))


def fastest_micro_batch(speed, mode, batch_size):
    start = mode | {"micro_batch": math.gcd(mode["micro_batch"], batch_size)}
    return climb(start, ["micro_batch"], seconds_a_token(speed), lambda each: batch_size % each["micro_batch"] == 0)


def runs_around(target, measure, tokens, limits):
    """Runs that get shorter or longer, from this many tokens, until their losses lie on both sides of the target.

    A decaying learning rate makes the end of a short run better than the middle of a long one, so each length needs a
    whole run. They come back shortest first. The search also ends at the `limits` of the tokens.
    """
    runs = [measure(tokens)]
    is_ahead = runs[0]["loss"] <= target
    while (runs[-1]["loss"] <= target) == is_ahead:
        tokens = round(tokens / LENGTH_RATIO if is_ahead else tokens * LENGTH_RATIO)
        if not limits[0] <= tokens <= limits[1]:
            break
        runs.append(measure(tokens))
    return runs[::-1] if is_ahead else runs


def seconds_to_reach(target, runs, clock="seconds"):
    """Read off between the first run that reaches the target and the one before it. It is infinite if none does."""
    index = next((index for index, run in enumerate(runs) if run["loss"] <= target), None)
    if index is None:
        return math.inf
    if index == 0:
        return runs[0][clock]
    short, long = runs[index - 1 : index + 1]
    share = (short["loss"] - target) / (short["loss"] - long["loss"])
    return short[clock] ** (1 - share) * long[clock] ** share  # the loss falls with the logarithm of the time


def length_to_start_from(runs, target):
    """For the next round, whose target will be close to this one's."""
    return min(runs, key=lambda run: abs(run["loss"] - target))["tokens"]
