"""The Sequences protocol for Homespun's own decoder. All the feeds' tokens go through each projection together."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from homespun.backends.batch_generation import CacheShape, Feed
from homespun.backends.engine import ExecutionConfig
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.attention import distinct_patterns
from homespun.backends.torch.cached_attention import CachedAttention, Slot
from homespun.backends.torch.decoder import Decoder
from homespun.backends.torch.decoder_pass import DecoderPass
from homespun.backends.torch.kv_cache import KVCache, RecurrentState, joined
from homespun.backends.torch.layers import Mixing
from homespun.backends.torch.linear import lora_inputs
from homespun.backends.torch.packed_feeds import PackedFeeds
from homespun.data.batching import Batch, Example
from homespun.model.layers import AttentionConfig, GatedDeltaConfig, LayerConfig
from homespun.model.rope import rope_positions
from homespun.storage.safetensors_io import Array


class DecoderSequences:
    """The caches double in slots and in tokens as they are needed, and are freed when the last sequence has ended."""

    caches: dict[int, KVCache | RecurrentState]  # by layer, without those that borrow their keys and values
    reserved: CacheShape

    def __init__(self, decoder: Decoder, execution: ExecutionConfig, slots: int, capacity: int) -> None:
        self.decoder = decoder
        self.config = decoder.config
        self.execution = execution
        self.capacity = capacity
        self.slots = [Slot() for _ in range(slots)]
        self.patterns = distinct_patterns(self.config)
        self._free()

    @torch.inference_mode()
    def extend(self, feeds: Sequence[Feed], scored: Sequence[int]) -> Tensor | None:
        # An image's features and masks are placed for one sequence. One that is read again may be very long.
        together: list[Feed] = []
        passes = []
        for feed in feeds:
            if self._changes_frequencies(feed):  # every cached key is then wrong
                passes.append([feed._replace(tokens=self.slots[feed.slot].tokens + feed.tokens)])
                self._empty(feed.slot)
            elif feed.image_refs:
                passes.append([feed])
            else:
                together.append(feed)
        if together:
            passes.append(together)

        outputs = []
        order: list[int] = []
        for group in passes:
            packed = PackedFeeds(group, [len(slot.tokens) for slot in self.slots], self.decoder.device)
            outputs.append(self._forward(packed, reads_head=bool(scored) and group is passes[-1]))
            order += [span.slot for span in packed.spans]
        if not scored:
            return None
        hidden = joined(outputs)
        if order != list(scored):
            hidden = hidden[to_device(np.array([order.index(slot) for slot in scored]), hidden.device)]
        return self.decoder.logits(self.decoder.final_norm(hidden))

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        original = self.slots[source]
        if not original.tokens:
            return
        self.slots[target] = replace(original, tokens=list(original.tokens))
        self._reserve(target + 1, len(original.tokens))
        torch._foreach_copy_(self._contents(target), self._contents(source))

    @torch.inference_mode()
    def release(self, slot: int) -> None:
        self._empty(slot)
        if not any(other.tokens for other in self.slots):
            self._free()

    def weights_changed(self) -> None:
        self.lora = lora_inputs(self.decoder.model_spec.lora, self.decoder.device)._replace(narrowed={})

    def _forward(self, packed: PackedFeeds, reads_head: bool) -> Tensor:
        """The last layer's output at each feed's last token."""
        decoder = self.decoder
        ends = [span.end for span in packed.spans]
        self._reserve(max(span.slot for span in packed.spans) + 1, max(ends))
        batch = Batch.of([_example(feed) for feed in packed.feeds])
        positions = self._append(packed, batch)

        images = decoder.images(batch, self.execution, earlier_tokens=packed.spans[0].start)
        token_ids = images.token_ids if images else to_device(batch.inputs, decoder.device)
        x = decoder.embed(token_ids, images)
        last_tokens = np.cumsum(packed.lengths) - 1
        decoder_pass = DecoderPass(
            self.config,
            decoder.dtype,
            tokens=packed.tokens,
            own_inputs=decoder.own_inputs(x, decoder.per_layer_rows(token_ids)),
            rotations=decoder.rotations(positions, np.repeat(ends, packed.lengths)),
            mixings=self._mixings(packed),
            lora=self.lora,
            wanted=to_device(last_tokens, decoder.device) if packed.chunks else None,
            images=images,
        )
        return decoder.run_layers(x, decoder_pass, head_reads=int(reads_head))

    def _append(self, packed: PackedFeeds, batch: Batch) -> Array:
        """Adds the tokens to their slots, and returns their positions."""
        positions = rope_positions(self.config, batch)
        for feed, span in zip(packed.feeds, packed.spans, strict=True):
            slot = self.slots[feed.slot]
            positions[span.tokens] += slot.next_position
            slot.next_position = int(positions[span.tokens].max()) + 1
            slot.first_feed = slot.first_feed or len(feed.tokens)
            slot.tokens += feed.tokens
        return positions

    def _mixings(self, packed: PackedFeeds) -> list[Mixing]:
        is_custom = self.config.pattern is not None
        block = self.execution.attention_block
        attentions = {
            description: CachedAttention(description, pattern, is_custom, block, packed, self.slots)
            for description, pattern in self.patterns.items()
        }
        mixings = []
        for index, layer in enumerate(self.config.layers):
            source = layer.attention.kv_source if layer.attention else None
            cache = self.caches[index if source is None else source]
            if isinstance(cache, RecurrentState):
                mixings.append(Mixing(packed.lengths, advance=partial(cache.advance, packed)))
            else:
                assert layer.attention
                attention = partial(attentions[layer.attention], cache)
                mixings.append(Mixing(packed.lengths, attention, extend_cache=partial(cache.extend, packed)))
        return mixings

    def _changes_frequencies(self, feed: Feed) -> bool:
        """Whether these tokens take the sequence past the context within which LongRoPE has its short factors."""
        length = len(self.slots[feed.slot].tokens)
        limits = [rope.short_context for rope in self.decoder.ropes.values() if rope.short_context]
        return any(0 < length <= limit < length + len(feed.tokens) for limit in limits)

    # Memory

    def _reserve(self, slots: int, tokens: int) -> None:
        if tokens > self.capacity:
            raise ValueError(f"A sequence of {tokens} tokens is beyond the capacity of {self.capacity}.")
        grown = self.reserved.grown(slots, tokens)
        shape = CacheShape(min(grown.slots, len(self.slots)), min(grown.tokens, self.capacity))
        if shape != self.reserved:
            for cache in self.caches.values():
                cache.reserve(shape.slots, shape.tokens)
            self.reserved = shape

    def _contents(self, slot: int) -> list[Tensor]:
        tokens = len(self.slots[slot].tokens)
        return [x for cache in self.caches.values() for x in cache.contents(slot, tokens)]

    def _empty(self, slot: int) -> None:
        """Keys and values are zeroed too, since a mask would not hide a NaN from the next sequence."""
        if self.slots[slot].tokens:
            torch._foreach_zero_(self._contents(slot))
        self.slots[slot] = Slot()

    def _free(self) -> None:
        self.reserved = CacheShape()
        self.caches = {
            index: self._empty_cache(layer)
            for index, layer in enumerate(self.config.layers)
            if not layer.attention or layer.attention.kv_source is None
        }
        self.weights_changed()

    def _empty_cache(self, layer: LayerConfig) -> KVCache | RecurrentState:
        mixer = layer.mixer
        like = torch.empty(0, dtype=self.decoder.dtype, device=self.decoder.device)
        if isinstance(mixer, AttentionConfig):
            # A pattern finds each key by its position, so none can be dropped.
            return KVCache(mixer.kv_heads, mixer.head_dim, None if self.config.pattern else mixer.window, like)
        if isinstance(mixer, GatedDeltaConfig):
            shapes = [(mixer.conv_taps - 1, mixer.qkv_width), (mixer.value_heads, mixer.key_dim, mixer.value_dim)]
            return RecurrentState(shapes, like.float())
        return RecurrentState([(mixer.conv_taps - 1, self.config.width)], like)


def _example(feed: Feed) -> Example:
    inputs = np.array(feed.tokens)
    return Example(inputs=inputs, targets=inputs, image_refs=tuple(feed.image_refs))
