"""How many sequences an engine generates at once, and how long they may be, within its plan for the KV cache."""

from collections.abc import Sequence
from typing import NamedTuple

from homespun.backends.engine import Engine
from homespun.errors import InputError
from homespun.planning.kv_cache import CachePlanner
from homespun.planning.memory import SCORING_TOKENS


class CacheSize(NamedTuple):
    slots: int
    capacity: int  # tokens in each


def cache_size(engine: Engine, lengths: Sequence[int]) -> CacheSize:
    """For sequences that may reach these lengths. The capacity is less than the longest only if that does not fit."""
    planner = CachePlanner(engine.model_spec, engine.execution.precision)
    budget = engine.execution.kv_cache
    if not budget:  # the cache then takes the place of a micro-batch of scoring
        return CacheSize(planner.slots(planner.slot_bytes(SCORING_TOKENS), lengths), max(lengths))
    return CacheSize(planner.slots(budget, lengths), planner.capacity(budget, max(lengths)))


def require_cache_room(engine: Engine, prompt_tokens: int, name: str) -> None:
    capacity = cache_size(engine, [prompt_tokens + 1]).capacity
    if capacity <= prompt_tokens:
        raise InputError(
            f"{name} has {prompt_tokens:,} tokens, and the memory has room for a KV cache of only {capacity:,}. "
            "Shorten it, or use a larger --memory-limit, a quantized model or --offload on."
        )
