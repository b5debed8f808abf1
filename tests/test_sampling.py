"""The choice of a token, made with each framework's own arrays."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from support import DEVICES

from homespun.backends.sampling import Draw, LogitFilters, SamplingOps, choose_tokens, token_weights
from homespun.backends.torch.arrays import to_device
from homespun.hardware.devices import import_mlx

NOTHING_SEEN = np.zeros(6, bool)


@pytest.fixture(params=DEVICES)
def ops(request):
    if not request.param.startswith("mlx"):
        return SamplingOps(torch, lambda x: x.sort().values, partial(to_device, device=torch.device(request.param)))
    mx = import_mlx()
    mx.set_default_device(mx.cpu if request.param == "mlx:cpu" else mx.gpu)
    from homespun.backends.mlx.generation import OPS

    return OPS


def choose(ops, logits, uniform, **filters):
    draw = Draw(LogitFilters(**filters), NOTHING_SEEN, uniform)
    return choose_tokens(ops, ops.to_device(np.array([logits], np.float32)), [[draw]])[0][0].token


@pytest.mark.parametrize("seed", range(5))
def test_filters_equal_transformers(ops, seed):
    filters = LogitFilters(
        temperature=1.7, top_p=0.99 - 0.07 * seed, top_k=10 + 15 * seed, min_p=0.1 * (seed % 2), repetition_penalty=1.4
    )
    logits = np.random.default_rng(seed).normal(0, 2, 60).astype(np.float32)
    scores = torch.tensor(logits[None])
    for warp in (
        transformers.RepetitionPenaltyLogitsProcessor(filters.repetition_penalty),
        transformers.TemperatureLogitsWarper(filters.temperature),
        transformers.TopKLogitsWarper(filters.top_k),
        transformers.TopPLogitsWarper(filters.top_p),
        transformers.MinPLogitsWarper(filters.min_p),
    ):
        scores = warp(torch.arange(20)[None], scores)
    draw = Draw(filters, np.arange(60) < 20, 0.0)
    [weights] = np.array(token_weights(ops, ops.to_device(logits[None]), [draw]).tolist())
    np.testing.assert_allclose(weights / weights.sum(), scores.softmax(-1)[0], atol=1e-6)


def test_each_token_gets_its_share_of_the_draws(ops):
    logits = np.log([0.01, 0.2, 0.02, 0.4, 0.2, 0.01, 100])  # the last is padding
    tokens = [choose(ops, logits, (n + 0.5) / 40, temperature=1, top_k=3) for n in range(40)]
    assert tokens == [1] * 10 + [3] * 20 + [4] * 10
    assert [choose(ops, logits, end, temperature=1, top_k=3) for end in (0.0, 1 - 2**-53)] == [1, 4]


def choose_many(ops, logits, count, **filters):
    seen = np.zeros(len(logits), bool)
    draws = [Draw(LogitFilters(temperature=1, **filters), seen, u) for u in np.random.default_rng(0).random(count)]
    [chosen] = choose_tokens(ops, ops.to_device(np.array([logits], np.float32)), [draws])
    return np.array([sampled.token for sampled in chosen])


def test_gumbel_max_gives_each_token_its_share_across_blocks(ops):
    shares = {0: 0.1, 3: 0.3, 512: 0.05, 515: 0.35, 1099: 0.2}
    logits = np.full(1100, -5.0)
    logits[list(shares)] = np.log(list(shares.values()))
    counts = np.bincount(choose_many(ops, logits, 3000, top_k=5, gumbel_max=True))
    assert set(np.flatnonzero(counts)) == set(shares)
    assert counts[list(shares)] / 3000 == pytest.approx(list(shares.values()), abs=0.025)


def test_rounding_does_not_change_what_gumbel_max_draws(ops):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, 8192)
    logits[0] = 9  # half of the probability
    rounded = logits + np.eye(1, 8192)[0] * 1e-4

    def changed(**filters):
        return (choose_many(ops, logits, 300, **filters) != choose_many(ops, rounded, 300, **filters)).sum()

    assert changed(gumbel_max=True) == 0
    assert changed() > 10


@pytest.mark.parametrize("filters", [{"temperature": 0}, {"temperature": 1e-60}, {"top_p": 1e-12}, {"min_p": 1}])
def test_extreme_options_give_the_likeliest_token(ops, filters):
    assert choose(ops, [0, 1, 3, 2, -1, 0], 0.99, **filters) == 2


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(ops, bad, temperature):
    assert choose(ops, [0, 1, bad, 2, -1, 0], 0.5, temperature=temperature) == len(NOTHING_SEEN)


def test_rows_with_different_options_choose_what_they_would_alone(ops):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (7, 40)).astype(np.float32)
    logits[2, 5] = np.nan
    options = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.7, "repetition_penalty": 3}]
    draws = [
        [Draw(LogitFilters(**options[(row + n) % 3]), rng.random(36) < 0.5, rng.random()) for n in range(row % 4)]
        for row in range(7)
    ]
    together = choose_tokens(ops, ops.to_device(logits), draws)
    for row, own, chosen in zip(logits, draws, together, strict=True):
        assert chosen == [choose_tokens(ops, ops.to_device(row[None]), [[draw]])[0][0] for draw in own]
    assert [sampled.token for sampled in together[2]] == [36, 36]


def test_scores_are_of_the_models_own_distribution(ops):
    logits = np.random.default_rng(0).normal(0, 2, (3, 8)).astype(np.float32)
    filters = LogitFilters(temperature=3, top_k=4, repetition_penalty=2)
    draws = [[Draw(filters, ~NOTHING_SEEN, 0.6, top_logprobs=count)] for count in (0, 2, 9)]
    for row, [draw], [sampled] in zip(logits, draws, choose_tokens(ops, ops.to_device(logits), draws), strict=True):
        reference = torch.distributions.Categorical(logits=torch.tensor(row[:6]))
        values, tokens = reference.logits.topk(min(draw.top_logprobs, 6))
        assert sampled.logprob == pytest.approx(reference.logits[sampled.token].item(), abs=1e-5)
        assert sampled.entropy == pytest.approx(reference.entropy().item(), abs=1e-5)
        assert [token for token, _ in sampled.top] == tokens.tolist()
        assert [logprob for _, logprob in sampled.top] == pytest.approx(values.tolist(), abs=1e-5)


def test_nothing_as_large_as_the_vocabulary_is_uploaded_without_a_penalty(ops):
    uploads = []
    counting = ops._replace(to_device=lambda array: uploads.append(array.size) or ops.to_device(array))
    draws = [[Draw(LogitFilters(top_p=0.9), np.zeros(500, bool), 0.5, top_logprobs=2)]] * 4
    choose_tokens(counting, ops.to_device(np.zeros((4, 500), np.float32)), draws)
    assert uploads == [4, 4]
