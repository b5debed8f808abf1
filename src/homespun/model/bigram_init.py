"""Initial weights with which a model already predicts the next token from the current one.

A short run otherwise spends much of its time learning what a count of the corpus's bigrams tells at once. Smoothed
towards the unigram distribution p, a bigram model has

    log P(next | current) = log p(next) + log(1 + count(current, next) / (SMOOTHING * p(next))) + a constant.

The second term is a sparse matrix, and is close to the pointwise mutual information (PMI). Its leading singular
vectors become the embedding, as in word vectors from an SVD (Levy and Goldberg, 2014). The head is then fitted to both
terms by least squares.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from homespun.storage.safetensors_io import Array

MAX_TOKENS = 2**23  # that are counted. This bounds the time and the memory for a large corpus
POWER_ITERATIONS = 2
RIDGE = 1e-5  # of the largest eigenvalue. A small corpus has fewer independent directions than the model is wide

# These were tuned on the `2m` preset.
SMOOTHING = 400  # how many tokens' worth of the unigram distribution is added to the counts after each token
EMBEDDING_RMS = 0.1
BIAS_SHARE = 0.25  # of an embedding's squared length, which all tokens have in common
NOISE = 0.1  # beside a length of 1. It tells apart the tokens that the counts cannot


class SparseMatrix(NamedTuple):
    """(vocab_size, vocab_size), with its entries in the order of their rows."""

    rows: Array
    columns: Array
    values: Array

    def transposed(self) -> "SparseMatrix":
        order = np.argsort(self.columns, kind="stable")
        return SparseMatrix(self.columns[order], self.rows[order], self.values[order])

    def __matmul__(self, dense: Array) -> Array:
        product = np.zeros_like(dense)
        starts = np.searchsorted(self.rows, np.arange(len(dense) + 1, dtype=np.int32)).tolist()
        for row, (start, end) in enumerate(pairwise(starts)):
            if start < end:
                product[row] = self.values[start:end] @ dense.take(self.columns[start:end], axis=0)
        return product


def count_bigrams(pieces: Iterable[tuple[Array, Array]], vocab_size: int) -> SparseMatrix:
    """Each piece has tokens, and the token after each of them. Pieces are read until there are `MAX_TOKENS`."""
    keys = np.empty(MAX_TOKENS, np.min_scalar_type(vocab_size**2))  # pages that stay unused take no memory
    filled = 0
    for tokens, next_tokens in pieces:
        piece = (tokens.astype(np.int64) * vocab_size + next_tokens)[: MAX_TOKENS - filled]
        keys[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == MAX_TOKENS:
            break

    # This is np.unique, without its copy of the keys.
    keys = keys[:filled]
    keys.sort()
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    counts = np.diff(starts, append=filled).astype(np.float32)
    rows, columns = np.divmod(keys[starts], vocab_size)
    return SparseMatrix(rows.astype(np.int32), columns.astype(np.int32), counts)


def embedding_and_head(counts: SparseMatrix, vocab_size: int, width: int, seed: int) -> tuple[Array, Array]:
    """Each is (vocab_size, width). The head reads the embedding after an RMSNorm whose weights are 1."""
    random = np.random.default_rng(seed)
    occurrences = np.bincount(counts.columns, counts.values, vocab_size) + 1
    unigrams = (occurrences / occurrences.sum()).astype(np.float32)
    pmi = counts._replace(values=np.log1p(counts.values / (SMOOTHING * unigrams[counts.columns])))

    # An error in a frequent token costs more. Both fits weigh the current token's row by this.
    row_weights = unigrams[:, None] ** 0.25
    column_weights = unigrams[:, None] ** 0.5
    pmi_transposed = pmi.transposed()

    # A randomized SVD of the weighted matrix. `features` ends as U sqrt(S) in a random basis, without the row weights.
    right = random.standard_normal((vocab_size, width), np.float32)
    for _ in range(POWER_ITERATIONS):
        left = _with_singular_values(row_weights * (pmi @ (column_weights * right)), power=0)
        right = _with_singular_values(column_weights * (pmi_transposed @ (row_weights * left)), power=0)
    features = _with_singular_values(row_weights * (pmi @ (column_weights * right)), power=0.5) / row_weights
    features = _unit_rms(features - unigrams @ features)
    features += NOISE * random.standard_normal(features.shape, np.float32)

    # A Llama's head has no bias. So every embedding gets the same mean, by which the head adds log p(next).
    mean = BIAS_SHARE**0.5
    hidden = _unit_rms(features - features.mean(1, keepdims=True)) * (1 - BIAS_SHARE) ** 0.5 + mean

    weighted = row_weights**2 * hidden
    head = (pmi_transposed @ weighted) @ _matrix_power(hidden.T @ weighted, -1)
    head += np.log(unigrams)[:, None] / (mean * width)
    head -= unigrams @ head  # which changes no probability, and keeps the logits small
    return hidden * EMBEDDING_RMS, head


def _with_singular_values(x: Array, power: float) -> Array:
    """From U S V.T to U S**power V.T. U alone would have signs that depend on the machine's rounding."""
    return np.asarray(x @ _matrix_power(x.T @ x, (power - 1) / 2))


def _matrix_power(gram: Array, power: float) -> Array:
    eigenvalues, vectors = np.linalg.eigh(gram.astype(np.float64))
    eigenvalues = eigenvalues.clip(0) + RIDGE * eigenvalues.max()
    return np.asarray(vectors * eigenvalues**power @ vectors.T, np.float32)


def _unit_rms(x: Array) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-30))
