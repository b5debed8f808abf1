"""The Sequences protocol for a model that transformers defines.

Prompts are read one at a time. Where it is known to be safe, the sequences then decode together from one cache, in
which the shorter ones are padded on the left.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from homespun.backends.batch_generation import Feed
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.hf_causal_lm import HfCausalLM
from homespun.backends.torch.loss import full_logits

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # its name differs by version and architecture
# Where a config has one of these words, a token depends on the longest row or on its place in the padded cache.
DEPENDS_ON_PADDING = ("dynamic", "longrope", "chunked_attention", "llama_4_scaling_beta", "attn_temperature_tuning")
TRIAL_LENGTHS = (2, 19)


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None  # None while it is part of the shared cache


class HfSequences:
    """A model that returns no cache reads the whole sequence again each time."""

    def __init__(self, model: HfCausalLM, slots: int) -> None:
        self.model = model
        self.arguments = inspect.signature(model.hf.module.forward).parameters
        self.cache_argument = next((name for name in CACHE_ARGUMENTS if name in self.arguments), None)
        self.is_recurrent = any(isinstance(module, torch.nn.Conv1d) for module in model.layers.modules())
        self.slots = [_Slot() for _ in range(slots)]
        self.shared_cache: Any = None
        self.sharing: list[_Slot] = []  # whose rows the shared cache has

    @torch.no_grad()
    def extend(self, feeds: Sequence[Feed], scored: Sequence[int]) -> Tensor | None:
        decoding = {
            feed.slot: feed.tokens[0] for feed in feeds if len(feed.tokens) == 1 and self.slots[feed.slot].tokens
        }
        hidden: dict[int, Tensor] = {}
        if len(decoding) > 1 and self._can_batch():
            together = sorted(decoding)
            rows = self._decode([self.slots[slot] for slot in together], [decoding[slot] for slot in together])
            hidden = dict(zip(together, rows, strict=True))
        for feed in feeds:
            if feed.slot not in hidden:
                hidden[feed.slot] = self._read(self.slots[feed.slot], feed.tokens)
        return full_logits(torch.stack([hidden[slot] for slot in scored]), self.model.head()) if scored else None

    def copy(self, source: int, target: int) -> None:
        self._unshare(self.slots[source])
        self.slots[target] = copy.deepcopy(self.slots[source])

    def release(self, slot: int) -> None:
        self._unshare(self.slots[slot])
        self.slots[slot] = _Slot()

    def weights_changed(self) -> None:
        """Nothing is derived from them."""

    def _read(self, slot: _Slot, tokens: list[int]) -> Tensor:
        """Appends these to one sequence, and returns the last one's hidden state."""
        self._unshare(slot)
        if self.is_recurrent and len(tokens) > 1:  # some Mamba layers would forget their state, and not say so
            slot.cache = None
        start = len(slot.tokens)
        slot.tokens += tokens
        unread = slot.tokens
        options: dict[str, Any] = {"use_cache": True}
        if self.cache_argument and slot.cache is not None:
            unread = tokens
            options[self.cache_argument] = slot.cache
            if "position_ids" in self.arguments:  # not every model works them out from its cache
                options["position_ids"] = torch.arange(start, len(slot.tokens), device=self.model.device)[None]
        hidden, output = self.model.run(np.array([unread]), **options)
        if self.cache_argument:
            slot.cache = getattr(output, self.cache_argument, None)
        return hidden[0, -1]

    def _decode(self, slots: list[_Slot], tokens: list[int]) -> Tensor:
        """Appends one token to each sequence, and returns their hidden states."""
        lengths = np.array([len(slot.tokens) for slot in slots])[:, None]
        if list(map(id, slots)) != list(map(id, self.sharing)):
            self._share(slots)
        is_token = np.arange(lengths.max() + 1) >= lengths.max() - lengths
        options: dict[str, Any] = {
            str(self.cache_argument): self.shared_cache,
            "position_ids": to_device(lengths, self.model.device),
            "attention_mask": to_device(is_token.astype(np.int64), self.model.device),
        }
        hidden, _ = self.model.run(np.array(tokens)[:, None], use_cache=True, **options)
        for slot, token in zip(slots, tokens, strict=True):
            slot.tokens.append(token)
        return hidden[:, -1]

    def _share(self, slots: list[_Slot]) -> None:
        if self.sharing:
            self._unshare(self.sharing[0])
        longest = max(len(slot.tokens) for slot in slots)
        by_layer = zip(*(slot.cache.layers for slot in slots), strict=True)
        kv = [(_padded([x.keys for x in layers]), _padded([x.values for x in layers])) for layers in by_layer]
        self.shared_cache = _cache_with(slots[0].cache, kv, longest)
        self.sharing = slots
        for slot in slots:
            slot.cache = None

    def _unshare(self, member: _Slot) -> None:
        """If this sequence is in the shared cache, each of those in it gets its own row back."""
        if not any(slot is member for slot in self.sharing):
            return
        for row, slot in enumerate(self.sharing):
            length = len(slot.tokens)
            own = np.s_[row : row + 1, :, -length:]
            kv = [(layer.keys[own].clone(), layer.values[own].clone()) for layer in self.shared_cache.layers]
            slot.cache = _cache_with(self.shared_cache, kv, length)
        self.shared_cache = None
        self.sharing = []

    def _can_batch(self) -> bool:
        if self.model.decodes_in_batches is None:
            config = str(self.model.hf.module.config.to_dict() | {"_name_or_path": ""})  # with its defaults
            takes_padding = {"position_ids", "attention_mask"} <= self.arguments.keys()
            is_unsafe = self.is_recurrent or any(word in config for word in DEPENDS_ON_PADDING)
            self.model.decodes_in_batches = takes_padding and not is_unsafe and self._passes_trial()
        return self.model.decodes_in_batches

    def _passes_trial(self) -> bool:
        """Whether the cache holds only keys and values, and two sequences give together what they give alone."""
        vocab_size = self.model.model_spec.config.vocab_size
        trial = HfSequences(self.model, len(TRIAL_LENGTHS))
        slots = trial.slots
        for slot, length in zip(slots, TRIAL_LENGTHS, strict=True):
            trial._read(slot, [(5 + index) % vocab_size for index in range(length)])
        if not _holds_only_kv(slots[0].cache):
            return False
        alone = torch.stack([trial._read(copy.deepcopy(slot), [1]) for slot in slots]).float()
        try:
            together = trial._decode(slots, [1] * len(slots)).float()
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if "memory" in str(error).lower():
                raise
            return False
        return bool(((together - alone).norm(dim=1) <= self.model.rounding * alone.norm(dim=1)).all())


def _holds_only_kv(cache: Any) -> bool:
    if type(cache) is not DynamicCache:
        return False
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    return is_plain and all(layer.keys is not None and layer.keys.ndim == 4 for layer in cache.layers)


def _padded(rows: list[Tensor]) -> Tensor:
    """From (1, heads, tokens, head_dim) each, to one tensor in which they all end together."""
    longest = max(row.shape[2] for row in rows)
    return torch.cat([F.pad(row, (0, 0, longest - row.shape[2], 0)) for row in rows])


def _cache_with(like: Any, kv: list[tuple[Tensor, Tensor]], length: int) -> Any:
    """A cache of the same kind, with these keys and values for its layers, that has read `length` tokens."""
    cache = copy.copy(like)
    cache.layers = [copy.copy(layer) for layer in like.layers]
    for layer, (keys, values) in zip(cache.layers, kv, strict=True):
        layer.keys, layer.values = keys, values
        if isinstance(layer, DynamicSlidingWindowLayer):
            layer.cumulative_length = length
    return cache
