"""All that our decoder remembers of the sequences that are being generated, and which share a forward pass."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

import mlx.core as mx

from homespun.backends.engine import ExecutionConfig
from homespun.backends.mlx.block_attention import MaskSpec, mask_specs
from homespun.backends.mlx.feeds import FeedGroup, Feeds
from homespun.backends.mlx.kv_cache import KeyValueCache, LayerCache, RecurrentCache
from homespun.backends.mlx.model import Chunk, ForwardOptions
from homespun.backends.mlx.rotary import longrope_context
from homespun.model.architecture import ModelConfig
from homespun.model.block_mask import BlockMask, History
from homespun.model.layers import AttentionConfig, LayerConfig


class PassInputs(NamedTuple):
    tokens: mx.array  # (1, tokens)
    options: ForwardOptions
    feeds: Feeds


class SlotHistory:
    """What the host knows of one sequence."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.next_position = 0  # less than the number of tokens under M-RoPE, where an image takes fewer positions
        self.for_masks: dict[MaskSpec, History] = {}

    def extend(self, chunk: Chunk) -> None:
        self.tokens += chunk.tokens
        if chunk.images and chunk.images.mrope_positions is not None:
            self.next_position += int(chunk.images.mrope_positions.max()) + 1
        else:
            self.next_position += len(chunk.tokens)

    def block_masks(
        self, tokens: list[int], specs: Mapping[AttentionConfig, MaskSpec]
    ) -> dict[AttentionConfig, BlockMask]:
        """For tokens that are about to be added."""
        masks = {}
        for spec in set(specs.values()):
            history = self.for_masks.setdefault(spec, History(*spec))
            history.tokens += self.tokens[len(history.tokens) :]  # those that were decoded without a mask
            masks[spec] = history.extend(tokens, len(self.tokens))
        return {attention: masks[spec] for attention, spec in specs.items()}


class DecoderCache:
    """Implements the Cache protocol."""

    def __init__(self, config: ModelConfig, execution: ExecutionConfig, slots: int, capacity: int) -> None:
        self.config = config
        self.slots = slots
        self.capacity = capacity
        self.mlp_tile = execution.mlp_tile
        self.longrope_context = longrope_context(config)
        specs = zip(config.layers, mask_specs(config, execution), strict=False)  # there are none under fused attention
        self.mask_specs = {layer.attention: spec for layer, spec in specs if layer.attention and spec}
        self.histories: dict[int, SlotHistory] = {}  # of the slots that are in use
        self.layers = list(map(self._layer_cache, config.layers))

    def add(self, chunks: Sequence[Chunk]) -> list[PassInputs]:
        """Record the chunks, and return the forward passes that must now compute them.

        They share one, but for those that can be long and cannot be split.
        """
        alone = []
        together = []
        for chunk in chunks:
            earlier = self.histories[chunk.slot].tokens if chunk.slot in self.histories else []
            if earlier and self._is_long(len(earlier) + len(chunk.tokens)) and not self._is_long(len(earlier)):
                # LongRoPE's frequencies change now, and with them all that the slot holds.
                self.release(chunk.slot)
                alone.append([chunk._replace(tokens=earlier + chunk.tokens)])
            elif chunk.images:
                alone.append([chunk])
            else:
                together.append(chunk)
        return [self._add_pass(own) for own in (*alone, together) if own]

    def copy(self, source: int, target: int) -> None:
        if source not in self.histories:
            return
        history = self.histories[source]
        patterns = {id(spec.pattern): spec.pattern for spec in self.mask_specs.values()}  # which are shared
        self.histories[target] = deepcopy(history, patterns)

        attending = [layer for layer in self.layers if isinstance(layer, KeyValueCache)]
        contents = [layer.read(source, len(history.tokens)) for layer in attending]
        # The reading must have ended, or each write would copy every slot.
        mx.eval(contents)
        mx.synchronize()
        for layer, own in zip(attending, contents, strict=True):
            layer.write(target, own)
        for recurrent in self.layers:
            if isinstance(recurrent, RecurrentCache):
                recurrent.copy(source, target)

    def release(self, slot: int) -> None:
        history = self.histories.pop(slot, None)
        if history is None:
            return
        if not self.histories:
            self.layers = list(map(self._layer_cache, self.config.layers))
            return
        for layer in self.layers:
            if isinstance(layer, KeyValueCache):
                layer.erase(slot, len(history.tokens))
            elif layer:
                layer.release(slot)

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers if layer for array in layer.arrays()]

    def _layer_cache(self, layer: LayerConfig) -> LayerCache | None:
        if layer.attention is None:
            return RecurrentCache()
        if layer.attention.kv_source is not None:
            return None
        # A pattern is told each key's position, which a ring does not keep.
        return KeyValueCache(self.slots, self.capacity, None if self.config.pattern else layer.attention.window)

    def _is_long(self, length: int) -> bool:
        return self.longrope_context is not None and length > self.longrope_context

    def _add_pass(self, chunks: Sequence[Chunk]) -> PassInputs:
        by_slot = {chunk.slot: chunk for chunk in chunks}
        histories = {slot: self.histories.setdefault(slot, SlotHistory()) for slot in by_slot}
        first_positions = {slot: history.next_position for slot, history in histories.items()}
        feeds = Feeds(self._groups(chunks), first_positions)
        for chunk in chunks:
            histories[chunk.slot].extend(chunk)

        images = chunks[0].images
        long_sequences = tuple(self._is_long(len(histories[slot].tokens)) for slot in feeds.slots)
        options = ForwardOptions(mlp_tile=self.mlp_tile, long_sequences=long_sequences, images=images)
        tokens = [token for slot in feeds.slots for token in by_slot[slot].tokens]
        return PassInputs(images.token_ids if images else mx.array([tokens]), options, feeds)

    def _groups(self, chunks: Sequence[Chunk]) -> list[FeedGroup]:
        groups = []
        decoding = {}  # how many tokens each of those slots holds
        for slot, tokens, *_ in sorted(chunks, key=lambda chunk: chunk.slot):
            history = self.histories[slot]
            start = len(history.tokens)
            if len(tokens) == 1 and start and not self.config.pattern:
                decoding[slot] = start  # one query has too few scores for blocks to save anything
            else:
                groups.append(FeedGroup((slot,), (start,), len(tokens), history.block_masks(tokens, self.mask_specs)))
        if decoding:
            groups.append(FeedGroup(tuple(decoding), tuple(decoding.values()), length=1, block_masks={}))
        return groups
