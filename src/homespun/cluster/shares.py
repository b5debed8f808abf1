"""Dividing a step among devices of unequal speed."""

from collections.abc import Sequence

import numpy as np

from homespun.tensors import Array

MEMORY = 0.8  # the weight of earlier steps in a device's speed


def deal(lengths: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """A device for each example: the longest first, each to the device that would finish it soonest."""
    owners, loads = [0] * len(lengths), [0] * len(speeds)
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        finishes = ((load + lengths[place]) / speed for load, speed in zip(loads, speeds, strict=True))
        _, owners[place] = min(zip(finishes, range(len(speeds)), strict=True))
        loads[owners[place]] += lengths[place]
    return owners


class Speeds:
    """Every process feeds this the same numbers, so all of them deal alike."""

    def __init__(self, guesses: Sequence[float]) -> None:
        self.rates = np.array(guesses, float)
        self.measured = np.zeros(len(guesses), bool)

    def record(self, tokens: Array, seconds: Array) -> None:
        worked = tokens > 0
        fresh = tokens / np.maximum(seconds, 1e-9)
        known = np.where(self.measured, MEMORY * self.rates + (1 - MEMORY) * fresh, fresh)
        # An idle device is slowly thought better of, so that one which was only busy for a while gets work again.
        self.rates = np.where(worked, known, np.minimum(self.rates * 1.02, self.rates.max()))
        self.measured |= worked
