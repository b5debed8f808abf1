"""The generalized Jensen-Shannon divergence of GKD (arXiv 2306.13649), over the teacher's likeliest tokens.

All the other tokens count as one outcome. So the result is a lower bound of the divergence over the whole vocabulary,
and it is 0 where the student agrees with the teacher.
"""

import numpy as np

from homespun.storage.safetensors_io import Array

# What is left for the other tokens is a difference of float32 numbers. Below this it is rounding noise.
MIN_REST = 1e-5


def divergence(student: Array, teacher: Array, beta: float) -> tuple[Array, Array]:
    """From both models' log-probabilities, (positions, k): the divergence at each position, and its derivative.

    As in TRL, `beta` 0 gives the forward KL(teacher || student), and 1 the reverse.
    """
    log_q = _with_rest(student)
    log_p = _with_rest(teacher)
    q = np.exp(log_q)
    p = np.exp(log_p)
    if beta == 0:
        losses = p * (log_p - log_q)
        grads = -p
    elif beta == 1:
        losses = q * (log_q - log_p)
        grads = losses  # and q, which adds nothing, as the probabilities sum to 1
    else:
        log_mixture = np.logaddexp(np.log(beta) + log_p, np.log1p(-beta) + log_q)
        grads = (1 - beta) * q * (log_q - log_mixture)
        losses = beta * p * (log_p - log_mixture) + grads

    # What a token gains in probability, the rest loses.
    return losses.sum(-1), grads[:, :-1] - grads[:, -1:] * q[:, :-1] / q[:, -1:]


def _with_rest(logprobs: Array) -> Array:
    """(positions, k + 1), in float64."""
    logprobs = logprobs.astype(np.float64)
    rest = 1 - np.exp(logprobs).sum(-1, keepdims=True)
    return np.concatenate([logprobs, np.log(np.maximum(rest, MIN_REST))], axis=-1)
