"""`init: bigram`, against plain counts and a Markov chain whose probabilities are known."""

from collections import Counter

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from support import CPUS, TINY, column, train

import homespun
from homespun.model import bigram_init
from homespun.model.bigram_init import count_bigrams, embedding_and_head
from homespun.settings.schema import Settings
from homespun.training.job import load_new_job
from homespun.training.resolve import resolve

VOCAB_SIZE = 40


def markov_chain(length, seed=0):
    """The tokens, and the probabilities of each one's successors. Tokens that are equal modulo 5 behave alike."""
    random = np.random.default_rng(seed)
    transitions = random.dirichlet(np.full(VOCAB_SIZE, 0.2), size=5)[np.arange(VOCAB_SIZE) % 5]
    thresholds = transitions.cumsum(1)
    tokens = [0]
    for draw in random.random(length):
        tokens.append(min(int(thresholds[tokens[-1]].searchsorted(draw)), VOCAB_SIZE - 1))
    return np.array(tokens), transitions


def counts_of(tokens, vocab_size=VOCAB_SIZE):
    return count_bigrams([(tokens[:-1], tokens[1:])], vocab_size)


def log_probs(embedding, head):
    logits = embedding / np.sqrt((embedding**2).mean(1, keepdims=True)) @ head.T
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("vocab_size", [3, 16, 256, 2**16, 151_936])  # the keys' type changes between these
def test_the_counts_are_exact_and_stop_at_the_limit(vocab_size, monkeypatch):
    monkeypatch.setattr(bigram_init, "MAX_TOKENS", 250)
    random = np.random.default_rng(vocab_size)
    tokens, next_tokens = random.choice([0, 1, vocab_size - 1], (2, 400)).astype(np.int32)
    counts = count_bigrams(zip(np.split(tokens, 4), np.split(next_tokens, 4), strict=True), vocab_size)
    expected = Counter(zip(tokens[:250], next_tokens[:250], strict=True))
    assert list(zip(*counts, strict=True)) == sorted((*pair, count) for pair, count in expected.items())


def test_the_sparse_products_equal_dense_ones():
    counts = counts_of(markov_chain(60)[0])
    dense = np.zeros((VOCAB_SIZE, VOCAB_SIZE))
    dense[counts.rows, counts.columns] = counts.values
    x = np.random.default_rng(0).standard_normal((VOCAB_SIZE, 3))
    np.testing.assert_allclose(counts @ x, dense @ x, atol=1e-9)
    np.testing.assert_allclose(counts.transposed() @ x, dense.T @ x, atol=1e-9)


def test_the_fit_comes_close_to_the_chain_that_made_the_data():
    tokens, transitions = markov_chain(60_000)
    fitted = log_probs(*embedding_and_head(counts_of(tokens), VOCAB_SIZE, width=16, seed=0))
    loss = -fitted[tokens[:-1], tokens[1:]].mean()
    best = -np.log(transitions[tokens[:-1], tokens[1:]]).mean()
    unigram = -np.log(np.bincount(tokens)[tokens] / len(tokens)).mean()
    assert loss - best < (unigram - best) / 4


@pytest.mark.parametrize(("length", "width"), [(5000, 16), (5000, 64), (3, 16), (1, 2)])
def test_rounding_does_not_change_the_weights_even_with_few_tokens(length, width):
    """So each machine of a cluster can compute them for itself, and each process of a sharded run its own rows."""
    counts = counts_of(markov_chain(length)[0])
    jitter = np.random.default_rng(0).uniform(1 - 2e-7, 1 + 2e-7, len(counts.values)).astype(np.float32)
    weights = embedding_and_head(counts, VOCAB_SIZE, width, seed=0)
    others = embedding_and_head(counts._replace(values=counts.values * jitter), VOCAB_SIZE, width, seed=0)
    for one, other in zip(weights, others, strict=True):
        assert one.dtype == np.float32 and np.isfinite(one).all()
        np.testing.assert_allclose(one, other, atol=1e-3)


@pytest.mark.parametrize("device", CPUS)
def test_a_run_starts_as_the_fitted_model_and_ahead_of_a_random_one(device):
    train(device=device, steps=1)
    train("random", device=device, steps=1, init="random")
    job = load_new_job(resolve(Settings(**TINY)))
    tensors = dict(job.initial_tensors({}))
    fitted = log_probs(tensors["model.embed_tokens.weight"], tensors["lm_head.weight"])
    expected = -np.mean([fitted[row.inputs, row.targets] for row in job.rows(1)])
    assert column()[0] == pytest.approx(expected, abs=2e-3)  # the norm's epsilon is the difference
    assert column()[0] < column("random")[0] / 2


def test_the_validation_data_is_not_counted(monkeypatch):
    counted = []

    def spy(pieces, vocab_size):
        counted.append(count_bigrams(pieces, vocab_size))
        return counted[0]

    monkeypatch.setattr("homespun.training.bigram_start.count_bigrams", spy)
    monkeypatch.setattr("homespun.training.bigram_start.ROWS_AT_ONCE", 1)
    job = load_new_job(resolve(Settings(**TINY)))
    dict(job.initial_tensors({}))
    assert job.holds_out and job.val.tokens > job.config.seq_len
    assert job.train.tokens <= counted[0].values.sum() < job.train.tokens + job.config.seq_len


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (2, 2, False, "bigram")),
        ({"tie_embeddings": True}, (2, 2, True, "random")),
        ({"init": "random"}, (2, 2, False, "random")),
        ({"kv_heads": 4}, (8, 4, False, "bigram")),  # these three count on the heads that `2m` was released with
        ({"head_dim": 16}, (8, 8, False, "bigram")),
        ({"width": 512}, (8, 8, False, "bigram")),
        ({"model": "124m"}, (12, 4, True, "random")),
        ({"model": "124m", "init": "bigram"}, (12, 4, False, "bigram")),
        ({"model": "124m", "tie_embeddings": False}, (12, 4, False, "bigram")),
    ],
)
def test_the_head_and_the_init_follow_each_other(given, expected):
    config = resolve(Settings(data="corpus.jsonl", **given)).config
    assert (config.heads, config.kv_heads, config.tie_embeddings, config.init) == expected


def test_it_is_refused_where_it_cannot_apply():
    write_model()
    write_chats()
    with pytest.raises(homespun.InputError, match="init bigram needs an output head of its own"):
        train(init="bigram", tie_embeddings=True)
    with pytest.raises(homespun.InputError, match="init would have no effect: base has its own weights"):
        tune(init="random")
    with pytest.raises(homespun.InputError, match="init bigram is for the presets"):
        tune(init="bigram", from_scratch=True)
