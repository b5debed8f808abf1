"""How many sequences can be generated at once in a given amount of memory."""

from bisect import bisect_right
from collections.abc import Sequence

from homespun.backends.layer_shape import LayerShape, layer_shapes
from homespun.backends.workload import FLOAT32, itemsize_of
from homespun.hardware.devices import Precision
from homespun.model.layers import AttentionConfig, ShortConvConfig
from homespun.model.spec import ModelSpec

PREFILL_CHUNK = 512  # prompt tokens in one forward pass, which bounds its activations
MAX_SLOTS = 64  # by then, reading the weights is a small part of a step
FILL = 0.85  # of the budget. An allocator cannot reuse all that a growing cache leaves behind
LOGIT_COPIES = 8  # of a row of logits, while it is sorted and sampled from
SCRATCH_LAYERS = 2  # a layer's cache is copied when it grows, and may be copied again when it is attended to


class CachePlanner:
    """The memory of a slot: one sequence's KV cache, recurrent state and logits."""

    def __init__(self, model_spec: ModelSpec, precision: Precision) -> None:
        self._config = model_spec.config
        self._layers = layer_shapes(model_spec, precision)
        self._itemsize = itemsize_of(precision)

    def cache_bytes(self, tokens: int) -> int:
        return sum(self._layer_bytes(layer, tokens) for layer in self._layers)

    def slot_bytes(self, tokens: int) -> int:
        """The cache, and the temporaries that grow with the number of slots."""
        cache = self.cache_bytes(tokens)
        scratch = SCRATCH_LAYERS * max(self._layer_bytes(layer, tokens) for layer in self._layers)
        if self._config.library:  # its cache is copied whole when a sequence joins the batch or leaves it
            scratch += cache
        return cache + scratch + LOGIT_COPIES * FLOAT32 * self._config.vocab_size

    def slots(self, budget: int, lengths: Sequence[int]) -> int:
        """For sequences of these lengths, prompt and answer together. Each slot has room for the longest.

        The result is at least 1: `capacity` says how long a sequence fits.
        """
        return max(1, min(int(FILL * budget) // self.slot_bytes(max(lengths)), len(lengths), MAX_SLOTS))

    def capacity(self, budget: int, wanted: int) -> int:
        """The most tokens, up to `wanted`, that one sequence can have within `budget` bytes."""
        return bisect_right(range(1, wanted + 1), budget, key=self.slot_bytes)

    def _layer_bytes(self, layer: LayerShape, tokens: int) -> int:
        mixer = layer.config.mixer
        if isinstance(mixer, AttentionConfig):
            if mixer.kv_source is not None:
                return 0
            if mixer.window and not self._config.pattern:
                tokens = min(tokens, mixer.window)
            return 2 * self._itemsize * layer.kv_width * tokens
        if isinstance(mixer, ShortConvConfig):
            return self._itemsize * (mixer.conv_taps - 1) * layer.width
        return FLOAT32 * (mixer.value_width * mixer.key_dim + (mixer.conv_taps - 1) * mixer.qkv_width)
