"""Homespun's own decoder on PyTorch. It computes each layer from its LayerConfig, and knows no model family."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from homespun.backends.engine import ExecutionConfig
from homespun.backends.shared_prefixes import can_share_prefixes
from homespun.backends.torch import experts, kernels
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.attention import batch_mixings
from homespun.backends.torch.checkpointing import backward
from homespun.backends.torch.decoder_pass import DecoderPass
from homespun.backends.torch.embeddings import StreamedTable, Table, per_layer_inputs
from homespun.backends.torch.fused_linear import matrix_product
from homespun.backends.torch.images import BatchImages
from homespun.backends.torch.kernels.plain import soft_cap_
from homespun.backends.torch.layers import Layer, norm
from homespun.backends.torch.linear import MATRIX_PARTS, lora_inputs
from homespun.backends.torch.loss import Head
from homespun.backends.torch.model import LayerCallback, ModelOutput
from homespun.backends.torch.offload.streamed_head import streamed_logits
from homespun.backends.torch.offload.weight_stream import WeightStream
from homespun.backends.torch.rotary import Rope, Rotation
from homespun.backends.torch.shared_prefixes import SharedPrefixes
from homespun.backends.torch.weights import Weights
from homespun.data.batching import Batch, DistinctTokens, ImageRef
from homespun.model.layers import AttentionConfig
from homespun.model.rope import rope_positions
from homespun.model.spec import EMBEDDING, PER_LAYER_TABLE, ModelSpec, by_module
from homespun.storage.safetensors_io import Array

if TYPE_CHECKING:
    from homespun.backends.torch.vision import VisionTower

HEAD_SLAB = 2**25  # weights of a quantized head that generation dequantizes at once: fewer than in an 8B model's MLP


class Started(NamedTuple):
    """A micro-batch as it enters the first layer."""

    x: Tensor
    decoder_pass: DecoderPass
    # After the backward pass, this takes the gradients on to the tables and the tower. None if none of them learns.
    add_gradients: Callable[[], None] | None


class Decoder:
    """The Model protocol."""

    def __init__(
        self,
        model_spec: ModelSpec,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        stream: WeightStream | None = None,
    ) -> None:
        """`stream` has the tensors that `weights` lacks. Only offload/by_layer.py can train with it."""
        self.model_spec = model_spec
        self.config = model_spec.config
        self.weights = weights
        self.stream = stream
        self.device = device
        self.dtype = dtype
        self.modules, _ = by_module(weights.tensors, self.config)  # those outside the layers
        self.embedding = self._table(EMBEDDING, self.config.width, self.config.embedding_scale)
        self.per_layer_table = None
        if per_layer := self.config.per_layer_embedding:
            all_layers = self.config.num_layers * per_layer.width
            self.per_layer_table = self._table(PER_LAYER_TABLE, all_layers, math.sqrt(per_layer.width))
        descriptions = dict.fromkeys(attention for attention in self.config.attentions if attention.rope)
        self.ropes = {description: Rope(description, device, dtype) for description in descriptions}

    @cached_property
    def tower(self) -> "VisionTower":
        from homespun.backends.torch.vision import VisionTower  # transformers is optional

        return VisionTower(self.model_spec, self.weights.tensors, self.device, self.dtype)

    def forward(
        self,
        batch: Batch,
        positions: Tensor,
        execution: ExecutionConfig,
        on_layer_done: LayerCallback | None = None,
        on_routing: experts.RoutingHook | None = None,
    ) -> ModelOutput:
        assert not (self.stream and torch.is_grad_enabled())
        x, decoder_pass, add_gradients = self.start(batch, positions, execution, on_routing)
        if decoder_pass.compile and self.model_spec.first_trained == 0 and not x.requires_grad:
            x = x.detach().requires_grad_()  # or the first layer would be compiled apart from the others
        hidden = self.final_norm(self.run_layers(x, decoder_pass, on_layer_done))

        def full_backward(grad_hidden: Tensor) -> None:
            backward(hidden, grad_hidden)
            if add_gradients:
                add_gradients()

        return ModelOutput(hidden, full_backward)

    def start(
        self, batch: Batch, positions: Tensor, execution: ExecutionConfig, on_routing: experts.RoutingHook | None = None
    ) -> Started:
        """It is training if gradients are enabled. Checkpointing begins at the first layer that is trained."""
        training = torch.is_grad_enabled()
        distinct = self._distinct_tokens(batch)
        computed = distinct.indices if distinct else slice(None)
        shared = SharedPrefixes(distinct, batch.shared, self.device) if distinct else None
        if training and batch.router_grads is not None:
            counted = self._balanced_tokens(batch)
            grads = to_device(batch.router_grads, self.device)
            on_routing = partial(experts.add_probability_grads, counted=counted, grads=grads)
        images = self.images(batch, execution)
        token_ids = images.token_ids if images else to_device(batch.inputs[computed], self.device)
        embedded = self.embed(token_ids, images)
        table_rows = self.per_layer_rows(token_ids)
        tower_learns = training and images is not None and self.model_spec.tower_learns
        embedded.requires_grad_(tower_learns or (training and self.embedding.is_trained))
        if images:
            images.deepstack.requires_grad_(tower_learns)

        first_trained = self.model_spec.first_trained
        sequence_lengths = np.repeat(batch.unpadded_lengths, batch.lengths)
        lora = lora_inputs(self.model_spec.lora, self.device, training_batch=batch if training else None)
        if shared and lora.token_noise is not None:
            lora = lora._replace(token_noise=lora.token_noise[shared.indices])
        decoder_pass = DecoderPass(
            self.config,
            self.dtype,
            tokens=len(embedded),
            own_inputs=self.own_inputs(embedded, table_rows, execution.mlp_tile),
            rotations=self.rotations(rope_positions(self.config, batch)[computed], sequence_lengths[computed]),
            mixings=batch_mixings(self.config, batch, execution, self.device, shared),
            lora=lora,
            wanted=shared.inverse[positions] if shared else positions,
            images=images,
            compile=training and execution.compile,  # scoring is too small a share of a run to repay compiling
            checkpointed=range(first_trained, first_trained + execution.recompute) if training else range(0),
            mlp_tile=execution.mlp_tile,
            on_routing=on_routing,
        )

        def add_gradients() -> None:
            if images and tower_learns:
                assert embedded.grad is not None
                self.tower.backward(batch.image_refs, images.features_grad(embedded.grad), execution)
            for table, rows in ((self.embedding, embedded), (self.per_layer_table, table_rows)):
                if table and rows is not None and rows.grad is not None:
                    if images:  # they train no row of a table
                        rows.grad[images.slots] = 0
                    table.add_gradient(token_ids, rows.grad)

        learns = any(tensor.requires_grad for tensor in (embedded, *decoder_pass.own_inputs))
        return Started(embedded, decoder_pass, add_gradients if learns else None)

    def count_routing(self, batch: Batch, execution: ExecutionConfig) -> Tensor:
        """As in the Engine protocol."""
        counted = self._balanced_tokens(batch)
        totals: list[Tensor] = []

        def count(routing: experts.Routing) -> None:
            totals.append(experts.routing_totals(routing, counted))

        first_position = torch.zeros(1, dtype=torch.int64, device=self.device)  # no hidden state is read
        self.forward(batch, first_position, execution, on_routing=count)
        return torch.stack(totals).sum(0)

    def head(self) -> Head:
        table = Table(self.modules[self.model_spec.head], self.config.width)
        return Head(weight=table.matrix(self.dtype), weight_grad=table.grad, soft_cap=self.config.logit_soft_cap)

    def prefetch_images(self, image_refs: Iterable[ImageRef]) -> None:
        self.tower.prefetch(image_refs)

    def images(self, batch: Batch, execution: ExecutionConfig, earlier_tokens: int = 0) -> BatchImages | None:
        if not batch.image_refs:
            return None
        return BatchImages(self.config, batch, self.tower.features(batch.image_refs, execution), earlier_tokens)

    def embed(self, token_ids: Tensor, images: BatchImages | None) -> Tensor:
        """(tokens, width) in float32, with the tower's features in place of the image placeholders."""
        embedded = self.embedding.look_up(token_ids)
        if images:
            embedded[images.slots] = images.embeddings.float()
        return embedded

    def per_layer_rows(self, token_ids: Tensor) -> Tensor | None:
        """The tokens' rows of the per-layer table, if there is one. Like `embed`, it starts autograd's graph."""
        table = self.per_layer_table
        if table is None:
            return None
        return table.look_up(token_ids).requires_grad_(table.grad is not None and torch.is_grad_enabled())

    def rotations(self, positions: Array, sequence_lengths: Array) -> list[Rotation | None]:
        """One for each layer. The arguments are those of `Rope.rotation`."""
        positions_on_device = to_device(positions.astype(np.float32), self.device)
        by_description: dict[AttentionConfig | None, Rotation] = {
            description: rope.rotation(positions_on_device, sequence_lengths)
            for description, rope in self.ropes.items()
        }
        return [by_description.get(layer.attention) for layer in self.config.layers]

    def own_inputs(self, embedded: Tensor, table_rows: Tensor | None, tile: int = 0) -> Sequence[Tensor]:
        if table_rows is None:
            return ()
        return per_layer_inputs(embedded, table_rows, self.modules, self.config, self.dtype, tile)

    def run_layers(
        self, x: Tensor, decoder_pass: DecoderPass, on_layer_done: LayerCallback | None = None, head_reads: int = 1
    ) -> Tensor:
        """The output for the tokens that are wanted."""
        layers = range(self.config.num_layers)
        if self.stream:
            self.stream.expect(layers, head_reads)

        def run_layer(index: int, x: Tensor, resident: Layer) -> Tensor:
            # Once a layer's input has its gradient, the layer's weights have theirs. That does not hold for the first
            # layer: its input is a leaf, which autograd may serve before the norm's weight.
            if on_layer_done and x.grad_fn is not None:
                x.register_hook(lambda grad: on_layer_done(index))
            return decoder_pass.run_layer(index, x, self.whole_layer(index, resident))

        return decoder_pass.select_wanted(self.weights.run_layers(x, [partial(run_layer, index) for index in layers]))

    def whole_layer(self, index: int, resident: Layer) -> Layer:
        return self.stream.fetch_layer(index, resident) if self.stream else resident

    def final_norm(self, x: Tensor) -> Tensor:
        return norm(x, self.modules[self.config.final_norm], self.config.layers[-1], self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        """For generation. Unlike `head`, this leaves it to the kernel to widen or dequantize the matrix."""
        if self.stream and self.stream.slabs:
            logits = streamed_logits(self.stream, hidden)
        else:
            logits = self._resident_logits(hidden)
        return soft_cap_(logits.float(), self.config.logit_soft_cap)

    def _distinct_tokens(self, batch: Batch) -> DistinctTokens | None:
        return batch.distinct_tokens() if batch.shared and can_share_prefixes(self.config) else None

    def _balanced_tokens(self, batch: Batch) -> Tensor:
        """How many times the load-balancing loss counts each token that is computed."""
        distinct = self._distinct_tokens(batch)
        counted = batch.balanced_tokens()
        return to_device(distinct.total(counted) if distinct else counted, self.device)

    def _resident_logits(self, hidden: Tensor) -> Tensor:
        module = self.modules[self.model_spec.head]
        parts = [module[part] for part in MATRIX_PARTS if part in module]
        if len(parts) == 1 or kernels.decodes_quantized(hidden, *parts) or kernels.decodes_on_cpu(hidden, parts):
            return matrix_product(hidden, parts)
        slabs = zip(*(part.split(HEAD_SLAB // self.config.width) for part in parts), strict=True)
        return torch.cat([matrix_product(hidden, slab) for slab in slabs], 1)

    def _table(self, module: str, width: int, scale: float) -> Table:
        if self.stream and module in self.stream.tables:
            return StreamedTable(partial(self.stream.rows, module), width, scale)
        return Table(self.modules[module], width, scale)
