"""Homespun's own decoder in MLX. It computes whatever the model's config describes, and knows no family.

This file has what surrounds the layers: the embeddings, the wiring between layers, the final norm and the head.
"""

from collections.abc import Sequence
from functools import cache, partial

import mlx.core as mx

from homespun.backends.engine import ExecutionConfig
from homespun.backends.mlx import fused
from homespun.backends.mlx.attention import KeysAndValues
from homespun.backends.mlx.block_attention import BlockSparseAttention
from homespun.backends.mlx.decoder_cache import DecoderCache
from homespun.backends.mlx.feeds import Feeds, rows_of
from homespun.backends.mlx.kv_cache import LayerCache
from homespun.backends.mlx.layer import DecoderLayer, LayerWeights
from homespun.backends.mlx.linear import Module, dequantize, for_many_products, matmul
from homespun.backends.mlx.model import Chunk, ForwardOptions, ModelOutput, Weights, add_by_name
from homespun.backends.mlx.rotary import Positions
from homespun.backends.mlx.sequences import PackedSequences, Sequences, SharedSequences
from homespun.backends.wanted_tokens import last_mixing_layer, skips_unwanted
from homespun.model.quantization import PARTS
from homespun.model.spec import (
    EMBEDDING,
    PER_LAYER_NORM,
    PER_LAYER_PROJECTION,
    PER_LAYER_TABLE,
    ModelSpec,
    Modules,
    by_module,
)

LOOKED_UP = "output"  # stands beside a table's `weight`, for the tokens' rows: see `Decoder.differentiable_inputs`


class Decoder:
    """Implements the Model protocol."""

    def __init__(self, model_spec: ModelSpec, dtype: mx.Dtype) -> None:
        self.model_spec = model_spec
        self.config = config = model_spec.config
        self.dtype = dtype
        by_config = {layer: DecoderLayer(layer, model_spec.lora, dtype) for layer in set(config.layers)}
        self.layers = [by_config[layer] for layer in config.layers]
        self.kv_sources = {attention.kv_source for attention in config.attentions}
        self.table_widths = {EMBEDDING: config.width}
        if config.per_layer_embedding:
            self.table_widths[PER_LAYER_TABLE] = config.num_layers * config.per_layer_embedding.width
        self.trained_tables = [table for table in self.table_widths if f"{table}.weight" in model_spec.trained]
        self._names_by_layer: dict[tuple[str, ...], list[Modules[str]]] = {}

    def forward(
        self, weights: Weights, tokens: mx.array, positions: mx.array, noise: mx.array | None, options: ForwardOptions
    ) -> ModelOutput:
        decoder_pass = DecoderPass(self, tokens, noise, options)
        return decoder_pass.output(weights, decoder_pass.all_layers(weights), positions)

    def differentiable_inputs(self, weights: Weights, tokens: mx.array) -> Weights:
        """The matrices with a row for each token are left out, as MLX would make a gradient of that size for each.

        The loss adds to the head's gradient itself, and the rows that the tokens look up stand in for a table.
        """
        left_out = {f"{module}.weight" for module in (*self.table_widths, self.model_spec.head)}
        inputs = {name: weights[name] for name in self.model_spec.trained if name in weights and name not in left_out}
        for table in self.trained_tables:
            inputs[f"{table}.{LOOKED_UP}"] = self.look_up(weights, table, tokens)
        return inputs

    def add_gradients(self, grads: Weights, input_grads: Weights, tokens: mx.array) -> Weights:
        grads = add_by_name(grads, input_grads)
        for table in self.trained_tables:
            grads[f"{table}.weight"] = grads[f"{table}.weight"].at[tokens].add(grads.pop(f"{table}.{LOOKED_UP}"))
        return grads

    def new_cache(self, execution: ExecutionConfig, slots: int, capacity: int) -> DecoderCache:
        return DecoderCache(self.config, execution, slots, capacity)

    def next_logits(
        self, weights: Weights, chunks: Sequence[Chunk], wanted: Sequence[int], cache: DecoderCache
    ) -> mx.array | None:
        slots: list[int] = []
        last_tokens: list[mx.array] = []
        for tokens, options, feeds in cache.add(chunks):
            if last_tokens:  # so that one pass holds its activations at a time
                mx.eval(last_tokens, cache.arrays())
            x = DecoderPass(self, tokens, None, options, feeds, cache.layers).all_layers(weights)
            slots += feeds.slots
            last_tokens.append(feeds.last_tokens(x))
        if not wanted:
            return None
        hidden = self.final_norm(weights, rows_of(wanted, slots, last_tokens))
        return self.soft_capped(matmul(hidden, self.head(weights)))  # a quantized head stays quantized

    def by_layer(self, weights: Weights) -> list[LayerWeights]:
        """The names are parsed only once, as that would be a fifth of the host's time for a generated token."""
        names = tuple(weights)
        if names not in self._names_by_layer:
            _, self._names_by_layer[names] = by_module({name: name for name in names}, self.config)
        return [
            {role: {part: weights[name] for part, name in module.items()} for role, module in layer.items()}
            for layer in self._names_by_layer[names]
        ]

    def look_up(self, weights: Weights, table: str, tokens: mx.array) -> mx.array:
        """In float32. Of a quantized table, only the tokens' rows are dequantized."""
        if f"{table}.{LOOKED_UP}" in weights:
            return weights[f"{table}.{LOOKED_UP}"]
        rows = {part: array[tokens] for part, array in _module(weights, table).items()}
        return dequantize(rows, self.table_widths[table], mx.float32)

    def final_norm(self, weights: Weights, x: mx.array) -> mx.array:
        """From the last layer's residual stream to what the head reads."""
        return self.norm(x, weights, self.config.final_norm).astype(self.dtype)

    def head(self, weights: Weights) -> Module:
        return _module(weights, self.model_spec.head)

    def head_for_loss(self, weights: Weights) -> Module:
        return for_many_products(self.head(weights), self.config.width, self.dtype)

    def soft_capped(self, logits: mx.array) -> mx.array:
        """In float32."""
        return fused.soft_capped(logits.astype(mx.float32), self.config.logit_soft_cap)

    def norm(self, x: mx.array, weights: Weights, module: str) -> mx.array:
        """For the norms outside the layers."""
        last = self.config.layers[-1]
        return fused.rms_norm(x, weights[f"{module}.weight"], last.norm_eps, last.norm_offset)


class DecoderPass:
    """One micro-batch on its way through the layers. It holds no activations, so each stage can be called by itself."""

    def __init__(
        self,
        decoder: Decoder,
        tokens: mx.array,
        noise: mx.array | None,
        options: ForwardOptions,
        feeds: Feeds | None = None,
        caches: Sequence[LayerCache | None] = (),
    ) -> None:
        """`feeds` and `caches` are for generation."""
        self.decoder = decoder
        self.config = decoder.config
        self.tokens = tokens
        self.noise = noise
        self.options = options
        self.caches = caches
        rows, length = tokens.shape
        if feeds:
            self.sequences: Sequences = feeds
            self.positions = Positions(
                feeds.lengths, rows, feeds.first_positions, options.long_sequences, options.images
            )
        elif options.distinct:
            self.sequences = SharedSequences(options.packed_lengths, options.distinct)
            self.positions = Positions(options.packed_lengths, rows, computed=options.distinct.indices)
        else:
            self.sequences = PackedSequences(options.packed_lengths) if options.packed_lengths else Sequences()
            lengths = options.packed_lengths or (length,) * rows
            self.positions = Positions(lengths, rows, (), options.long_sequences, options.images)
        self.shared_attention = cache(BlockSparseAttention)  # layers with equal masks share their index arrays
        self.wanted = None  # if it is set, the residual stream has only these tokens after the last mixing layer
        if wanted := options.wanted:
            share = len(wanted.indices) / wanted.tokens
            if skips_unwanted(self.config, share, options.mlp_tile, balances_experts=options.on_routing is not None):
                self.wanted = wanted

    def all_layers(self, weights: Weights) -> mx.array:
        """From the tokens to the last layer's residual stream."""
        x, per_layer_inputs = self.embed(weights)
        layer_weights = self.decoder.by_layer(weights)
        keys_and_values: dict[int | None, KeysAndValues] = {None: []}  # by their source
        for index, layer in enumerate(self.config.layers):
            shared = keys_and_values[layer.attention.kv_source if layer.attention else None]
            per_layer_input = per_layer_inputs[index] if per_layer_inputs else None
            x, keys_and_values[index] = self.layer(index, layer_weights[index], x, shared, per_layer_input)
        return x

    def embed(self, weights: Weights) -> tuple[mx.array, list[mx.array]]:
        """The first residual stream, and each layer's own input if the model has those."""
        x = self.decoder.look_up(weights, EMBEDDING, self.tokens)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if self.options.images:
            x = self.options.images.replace_embeddings(x)
        return x, self._per_layer_inputs(weights, x)

    def layer(
        self,
        index: int,
        weights: LayerWeights,
        x: mx.array,
        shared: KeysAndValues,
        per_layer_input: mx.array | None = None,
    ) -> tuple[mx.array, KeysAndValues]:
        """The residual stream after a layer, and its keys and values if later layers borrow them."""
        options = self.options
        layer = self.decoder.layers[index]
        attention = layer.attention
        blockwise = None
        if attention and options.block_masks and options.block_masks[index]:
            blockwise = self.shared_attention(options.block_masks[index], attention.scale, attention.config.soft_cap)
        run = partial(
            layer.forward,
            sequences=self.sequences,
            positions=self.positions,
            blockwise=blockwise,
            cache=self.caches[index] if self.caches else None,
            shares=index in self.decoder.kv_sources,
            on_routing=options.on_routing,
            mlp_tile=options.mlp_tile,
            wanted=self.wanted if index >= last_mixing_layer(self.config) else None,
        )
        if 0 <= index - self.decoder.model_spec.first_trained < options.recompute:
            run = mx.checkpoint(run)
        x, keys_and_values = run(x, weights, self.noise, shared, per_layer_input)
        if options.images:
            x = options.images.after_layer(x, index)
        return x, keys_and_values

    def hidden(self, weights: Weights, x: mx.array, positions: mx.array) -> mx.array:
        """From the last layer's residual stream to what the head reads at these positions."""
        hidden = self.decoder.final_norm(weights, x)
        return hidden.squeeze(0) if self.wanted else self.sequences.whole(hidden).flatten(0, 1)[positions]

    def output(self, weights: Weights, x: mx.array, positions: mx.array) -> ModelOutput:
        head = self.decoder.head_for_loss(weights)
        return ModelOutput(self.hidden(weights, x, positions), head, self.config.logit_soft_cap)

    def cache_arrays(self, index: int) -> list[mx.array]:
        """In generation, what a layer leaves in its cache, not all of which its output needs."""
        layer_cache = self.caches[index] if self.caches else None
        return layer_cache.arrays() if layer_cache else []

    def _per_layer_inputs(self, weights: Weights, embedded: mx.array) -> list[mx.array]:
        """For each layer, (rows, length, the per-layer width)."""
        config = self.config
        decoder = self.decoder
        if config.per_layer_embedding is None:
            return []
        shape = (*self.tokens.shape, config.num_layers, config.per_layer_embedding.width)
        scaled = (embedded * config.width**-0.5).astype(decoder.dtype)
        projected = matmul(scaled, _module(weights, PER_LAYER_PROJECTION)).reshape(shape)
        looked_up = decoder.look_up(weights, PER_LAYER_TABLE, self.tokens)
        if self.options.images:
            looked_up = self.options.images.without_gradient(looked_up)
        normed = decoder.norm(projected, weights, PER_LAYER_NORM)
        inputs = (normed + looked_up.reshape(shape) * shape[-1] ** 0.5) * 0.5**0.5
        return list(mx.unstack(inputs.astype(decoder.dtype), axis=2))


def _module(weights: Weights, name: str) -> Module:
    """The arrays of a matrix outside the layers."""
    return {part: weights[f"{name}.{part}"] for part in PARTS if f"{name}.{part}" in weights}
