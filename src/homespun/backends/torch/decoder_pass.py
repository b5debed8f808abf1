"""One micro-batch, or the next tokens of a generation, on the way through the decoder's layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from homespun.backends.torch import experts
from homespun.backends.torch.checkpointing import checkpoint
from homespun.backends.torch.cross_decoder import WantedTokens
from homespun.backends.torch.images import BatchImages
from homespun.backends.torch.layers import Layer, LayerInputs, Mixing, block
from homespun.backends.torch.linear import LoraInputs
from homespun.backends.torch.rotary import Rotation
from homespun.backends.wanted_tokens import last_mixing_layer, skips_unwanted
from homespun.model.architecture import ModelConfig


@dataclass
class DecoderPass:
    """All that the layers need beside their tensors and the residual stream. Each sequence has an entry for a layer."""

    config: ModelConfig
    dtype: torch.dtype
    tokens: int
    own_inputs: Sequence[Tensor]  # from a per-layer embedding, or else empty
    rotations: Sequence[Rotation | None]
    mixings: Sequence[Mixing]
    lora: LoraInputs
    wanted: Tensor | None  # the tokens whose outputs are needed, if not all
    images: BatchImages | None
    compile: bool = False
    checkpointed: range = range(0)
    mlp_tile: int = 0
    on_routing: experts.RoutingHook | None = None
    lent_kv: dict[int | None, Sequence[Tensor]] = field(default_factory=dict)  # by the layer that made them

    def __post_init__(self) -> None:
        if self.images:
            self.mixings = self.images.mixings(self.mixings)
        self.kv_sources = {attention.kv_source for attention in self.config.attentions}
        self.fewer = None
        if self.config.cross_decoder and self.wanted is not None and 0 < len(self.wanted) < self.tokens:
            self.fewer = WantedTokens(self.wanted, self.tokens)
        self.narrowing_layer = self._narrowing_layer()

    def _narrowing_layer(self) -> int | None:
        """The layer whose second half computes only the wanted tokens, if there is one."""
        if self.wanted is None:
            return None
        index = last_mixing_layer(self.config)
        attention = self.config.layers[index].attention
        if self.compile and attention and attention.output_gate == "feature":
            return None  # the gate is a view, and a copy of its rows would have other strides and be compiled again
        balances_experts = self.on_routing is not None
        is_worth_it = skips_unwanted(self.config, len(self.wanted) / self.tokens, self.mlp_tile, balances_experts)
        return index if is_worth_it else None

    def run_layer(self, index: int, x: Tensor, layer: Layer) -> Tensor:
        config = self.config.layers[index]
        inputs = LayerInputs(config, self.dtype, self.rotations[index], self.lora)
        mixing = self.mixings[index]
        own_input = self.own_inputs[index] if self.own_inputs else None
        fewer = self.fewer
        if fewer and index in self.config.cross_decoder:
            if index == self.config.cross_decoder.start and self.narrowing_layer is None:
                x = x.index_select(0, fewer.indices)
            inputs, mixing, own_input = fewer.inputs(inputs), fewer.mixing(mixing), fewer.select(own_input)
        run = partial(
            block,
            layer=layer,
            inputs=inputs,
            mixing=mixing,
            lends_kv=index in self.kv_sources,
            compile=self.compile,
            mlp_tile=self.mlp_tile,
            on_routing=self.on_routing,
            wanted=self.wanted if index == self.narrowing_layer else None,
        )
        borrowed_kv = self.lent_kv.get(config.attention.kv_source, ()) if config.attention else ()
        if index in self.checkpointed:
            run = partial(checkpoint, run)
            if self.compile and not x.requires_grad:  # or this layer would be compiled apart from the later ones
                x = x.detach().requires_grad_()
        x, *self.lent_kv[index] = run(x, own_input, *borrowed_kv)
        return self.images.after_layer(x, index) if self.images else x

    def select_wanted(self, x: Tensor) -> Tensor:
        """From the last layer's output."""
        is_selected = self.fewer is not None or self.narrowing_layer is not None
        return x if is_selected or self.wanted is None else x.index_select(0, self.wanted)

    def shared_tensors(self) -> list[Tensor]:
        """Those that a layer may read, and that outlive it."""
        tables = [table for rotation in self.rotations for table in rotation or () if table is not None]
        lent_kv = [tensor for kv in self.lent_kv.values() for tensor in kv]
        return [*tables, *lent_kv, *self.own_inputs]
