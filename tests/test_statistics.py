"""The intervals and the paired test of `compare`, against SciPy and in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from homespun.comparing import statistics
from homespun.comparing.statistics import interval, paired_p_value


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 400)
    monkeypatch.setattr(statistics, "PERMUTATIONS", 199)


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 30), (14, 30), (30, 30), (1, 1000)])
def test_the_interval_of_a_share_is_wilsons(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert interval([1] * right + [0] * (rows - right)) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("better", "worse"), [(1, 0), (5, 0), (6, 0), (3, 3), (4, 13), (1100, 1000)])
def test_rows_that_pass_or_fail_get_mcnemars_exact_test(better, worse):
    expected = stats.binomtest(better, better + worse).pvalue
    assert paired_p_value([1] * better + [-1] * worse + [0] * 7) == pytest.approx(expected)


def test_other_scores_get_a_permutation_test():
    differences = np.array([0.1, 0.3, -0.2, 0.4, 0.1, -0.1, 0.6, 0.2, 0.0, 0.3])
    exact = stats.permutation_test([differences], np.mean, permutation_type="samples").pvalue
    assert paired_p_value(differences) == pytest.approx(exact, abs=0.01)


def test_scores_that_never_vary():
    unseen = stats.binomtest(0, 4).proportion_ci(method="wilson").high
    assert interval([2.5] * 4, bounds=(0.5, 3.5)) == pytest.approx((2.5 - 2 * unseen, 2.5 + unseen))
    assert paired_p_value([0, 0]) == 1


SCORES = {  # how to draw 30 scores, and their true mean
    "a coin": (lambda random: random.random(30) < 0.5, 0.5),
    "mostly right": (lambda random: random.random(30) < 0.9, 0.9),
    "minus one or two": (lambda random: np.where(random.random(30) < 0.2, 2, -1), -0.4),
    "part marks": (lambda random: random.binomial(5, 0.85, 30) / 5, 0.85),
    "normal": (lambda random: random.normal(3, 2, 30), 3),
    "skewed": (lambda random: random.exponential(2, 30), 2),
}


@pytest.mark.parametrize("kind", SCORES)
def test_intervals_cover_the_truth(kind, few_resamples):
    draw, truth = SCORES[kind]
    random = np.random.default_rng(0)
    intervals = [interval(draw(random)) for _ in range(500)]
    assert 0.92 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.985


@pytest.mark.parametrize("passes_or_fails", [True, False])
def test_equal_models_seldom_differ_and_a_better_one_is_found(passes_or_fails, few_resamples):
    random = np.random.default_rng(0)

    def share_significant(advantage):
        ease = random.normal(size=(500, 60))  # of each row, for both models
        scores = ease + random.normal(size=(2, 500, 60)) + np.array([advantage, 0])[:, None, None]
        first, second = (scores > 0).astype(float) if passes_or_fails else scores
        return np.mean([paired_p_value(differences) < 0.05 for differences in first - second])

    assert 0.01 <= share_significant(0) <= 0.07
    assert share_significant(1) > 0.8
