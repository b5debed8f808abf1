"""Which answers get a slot in the next step, when the models on one device share the memory for their KV caches.

No slot is sized for the longest that its answer could get: a cache grows with its sequences. When the caches would
outgrow the memory, the newest answers lose their slots and are computed again later, as in vLLM. The oldest answer
comes first, so none waits for ever.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from homespun.backends.batch_generation import CacheShape
from homespun.planning.kv_cache import FILL
from homespun.serving.answers import Answer
from homespun.serving.served_model import ServedModel


class Batches(NamedTuple):
    by_model: dict[ServedModel, list[Answer]]
    restarts: list[ServedModel]  # whose caches must be freed first, since they cannot shrink
    left_out: list[Answer]  # for lack of memory
    too_long: list[Answer]  # those of them that were first in line, and do not fit even as the only answer


def choose_batches(answers: Mapping[Answer, ServedModel], budget: int) -> Batches:
    """`answers` has the oldest first. `budget` is the bytes for all the caches."""
    by_model: dict[ServedModel, list[Answer]] = {}
    shapes: dict[ServedModel, CacheShape] = defaultdict(CacheShape)
    left_out = []
    too_long = []
    used = 0
    for answer, model in answers.items():
        slots = len(by_model.get(model, ())) + 1
        if slots > model.max_slots:
            continue
        shape = shapes[model].grown(slots, answer.length)
        with_answer = used + model.cache_bytes(shape) - model.cache_bytes(shapes[model])
        if with_answer <= (FILL * budget if by_model else budget):
            by_model.setdefault(model, []).append(answer)
            shapes[model] = shape
            used = with_answer
            continue
        left_out.append(answer)
        if not by_model:
            too_long.append(answer)

    # A cache keeps the shape that earlier answers gave it, which may be more than these need.
    excess = {
        model: model.cache_bytes(model.reserved.grown(*shapes[model])) - model.cache_bytes(shapes[model])
        for model in by_model
    }
    restarts = []
    for model in sorted(excess, key=excess.__getitem__, reverse=True):
        if excess[model] and used + sum(excess.values()) > FILL * budget:
            restarts.append(model)
            excess[model] = 0
    return Batches(by_model, restarts, left_out, too_long)
