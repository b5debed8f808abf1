"""How far a mean score can be trusted, and whether two models' scores on the same rows differ by more than chance."""

import math
from collections.abc import Sequence, Set
from statistics import NormalDist

import numpy as np

from homespun.storage.safetensors_io import Array

ALPHA = 0.05  # the intervals are of 95%, and a difference is significant below this p-value
RESAMPLES = 2000
PERMUTATIONS = 9999
VALUES_AT_ONCE = 2**22  # in a block of resamples


def interval(scores: Sequence[float], bounds: tuple[float, float] = (0.0, 1.0)) -> tuple[float, float]:
    """For the mean: Wilson's if the scores take two values or one, and otherwise a studentized bootstrap's.

    `bounds` are the worst and best scores known. They say what further rows might score, where these all score alike.
    """
    values = np.array(scores, np.float64)
    levels = np.unique(values)
    if len(levels) > 2:
        return _bootstrap_t(values)
    worst, best = float(levels[0]), float(levels[-1])
    if worst == best:
        _, unseen_share = _wilson(0, len(values))
        return worst - unseen_share * (worst - bounds[0]), best + unseen_share * (bounds[1] - best)
    low, high = _wilson(int((values == best).sum()), len(values))
    return worst + low * (best - worst), worst + high * (best - worst)


def score_bounds(levels: Set[float]) -> tuple[float, float]:
    """The `bounds` for `interval`, from every score that any of the models got."""
    return (0.0, 1.0) if levels <= {0.0, 1.0} else (min(levels), max(levels))


def paired_p_value(differences: Sequence[float]) -> float:
    """The two-sided chance of so large a total, if each row's difference were as likely to have the other sign.

    Where all the differences have one size, this is McNemar's exact test. Otherwise the signs are sampled.
    """
    changed = np.array([difference for difference in differences if difference != 0], np.float64)
    if len(np.unique(np.abs(changed))) <= 1:
        return _mcnemar(int((changed > 0).sum()), int((changed < 0).sum()))
    random = np.random.default_rng(0)
    observed = abs(changed.sum()) - 1e-9 * np.abs(changed).sum()  # a tie must not be lost to rounding
    as_large = 0
    for count in _blocks(PERMUTATIONS, len(changed)):
        signs = random.choice([-1.0, 1.0], (count, len(changed)))
        as_large += int((np.abs(signs @ changed) >= observed).sum())
    return (as_large + 1) / (PERMUTATIONS + 1)


def _wilson(passed: int, count: int) -> tuple[float, float]:
    z = NormalDist().inv_cdf(1 - ALPHA / 2)
    centre = (passed + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(passed * (count - passed) / count + z**2 / 4) / (count + z**2)
    return centre - margin, centre + margin


def _bootstrap_t(values: Array) -> tuple[float, float]:
    """It allows for skewed scores, which a few rows of a reward often are. It stays within the scores' range."""
    random = np.random.default_rng(0)
    mean = values.mean()
    spread = values.std()
    pivots = []
    for count in _blocks(RESAMPLES, len(values)):
        resamples = random.choice(values, (count, len(values)))
        spreads = np.maximum(resamples.std(1), 1e-9 * spread)  # a resample may repeat one score
        pivots.append((resamples.mean(1) - mean) / spreads)
    upper, lower = np.quantile(np.concatenate(pivots), [1 - ALPHA / 2, ALPHA / 2])
    return float(max(mean - upper * spread, values.min())), float(min(mean - lower * spread, values.max()))


def _mcnemar(better: int, worse: int) -> float:
    changed = better + worse
    ways = tail = 1
    for count in range(min(better, worse)):
        ways = ways * (changed - count) // (count + 1)
        tail += ways
    return min(1.0, 2 * tail / (1 << changed))


def _blocks(total: int, row_length: int) -> list[int]:
    size = max(1, VALUES_AT_ONCE // row_length)
    return [min(size, total - start) for start in range(0, total, size)]
