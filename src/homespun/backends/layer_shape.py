"""All that the memory and the time of one layer depend on. The planner adds them up over a model's layers."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from homespun.model.layers import AttentionConfig, GatedDeltaConfig, LayerConfig, MlpConfig, Projection
from homespun.model.spec import ModelSpec
from homespun.model.tensors import LAYERS

DELTA_CHUNK = 64  # tokens for which the gated delta rule solves one triangular system
# Tokens times value heads in a slab, which is what PyTorch's plain operators compute of that rule at once. A GPU needs
# larger ones to stay busy.
DELTA_SLABS = {"cpu": 2**12, "gpu": 2**16}


@dataclass(frozen=True, eq=False)
class LayerShape:
    """Equal layers of a model share one object, so what is cached for one serves the others."""

    config: LayerConfig  # for a library's model, a Llama layer of its sizes
    width: int
    projections: dict[str, Projection]  # by role, or by a library's own names
    adapter_inputs: dict[str, int]  # for each linear map that has an adapter, the values that it reads of one token
    trains_weights: bool
    storage: str  # the type of a trained matrix
    bits: int  # of a quantized one, or 0
    rank: int
    dropout: bool

    def trains(self, *roles: str) -> bool:
        """Whether any of these linear maps has a gradient to compute, for which it keeps its input."""
        return self.trains_weights or any(role in self.adapter_inputs for role in roles)

    # Attention's sizes, which are 0 in a layer without it.

    @cached_property
    def heads(self) -> int:
        return self.config.attention.heads if self.config.attention else 0

    @cached_property
    def query_width(self) -> int:
        attention = self.config.attention
        return attention.heads * attention.head_dim if attention else 0

    @cached_property
    def kv_width(self) -> int:
        attention = self.config.attention
        return attention.kv_heads * attention.head_dim if attention else 0

    @cached_property
    def qkv_roles(self) -> tuple[str, ...]:
        return tuple(role for role in ("qkv_proj", "q_proj", "k_proj", "v_proj") if role in self.projections)

    @property
    def mixed_width(self) -> int:
        """Of the mixer's output. Attention's has yet to be projected, and that of the others is projected already."""
        return self.query_width or self.width

    @cached_property
    def mixer_values(self) -> int:
        """For one token, the inputs and the output of the operation that mixes tokens."""
        if self.delta:
            return self.delta.qkv_width + 2 * self.delta.value_width
        return 2 * (self.query_width + self.kv_width) or 4 * self.width

    @property
    def delta(self) -> GatedDeltaConfig | None:
        return self.config.mixer if isinstance(self.config.mixer, GatedDeltaConfig) else None

    # Counts of weights.

    @cached_property
    def weights(self) -> int:
        return sum(max(linear.experts, 1) * linear.outputs * linear.inputs for linear in self.projections.values())

    @cached_property
    def active_weights(self) -> int:
        """Those that one token is multiplied by."""
        return sum(
            _visits(self.config, linear) * linear.outputs * linear.inputs for linear in self.projections.values()
        )

    @cached_property
    def second_half(self) -> "LayerShape":
        """With only the linear maps that come after the mixer, which are those that tiles go through."""
        mixer_roles = set(self.config.mixer.projections(self.width)) - {"o_proj"}
        projections = {role: linear for role, linear in self.projections.items() if role not in mixer_roles}
        adapter_inputs = {role: size for role, size in self.adapter_inputs.items() if role in projections}
        return replace(self, projections=projections, adapter_inputs=adapter_inputs)

    @cached_property
    def largest_matrix(self) -> int:
        """Each expert's matrix counts by itself."""
        return max(linear.outputs * linear.inputs for linear in self.projections.values())


def total(layers: Iterable[LayerShape], of_layer: Callable[[LayerShape], float]) -> float:
    return sum(count * of_layer(shape) for shape, count in Counter(layers).items())


def largest(layers: Iterable[LayerShape], of_layer: Callable[[LayerShape], float]) -> float:
    return max((of_layer(shape) for shape in set(layers)), default=0)


def plain_delta_bytes(config: GatedDeltaConfig) -> float:
    """What the chunked gated delta rule holds for each token at the peak of its backward pass, on either back end."""
    vectors = 5 * (config.key_dim + config.value_dim)
    triangles = 8 * DELTA_CHUNK
    states = 3 * config.key_dim * config.value_dim / DELTA_CHUNK
    return 4 * (config.value_heads * (vectors + triangles + states) + 5 * config.qkv_width)  # all in float32


def layer_shapes(model_spec: ModelSpec, storage: str) -> tuple[LayerShape, ...]:
    config = model_spec.config
    lora = model_spec.lora
    bits = [quant.bits for module, quant in model_spec.quantized.items() if module.startswith(LAYERS)]

    def shape(layer: LayerConfig, projections: dict[str, Projection], adapter_inputs: dict[str, int]) -> LayerShape:
        return LayerShape(
            config=layer,
            width=config.width,
            projections=projections,
            adapter_inputs=adapter_inputs,
            trains_weights=lora is None,
            storage=storage,
            bits=max(bits, default=0),
            rank=lora.rank if lora else 0,
            dropout=bool(lora and lora.dropout),
        )

    adapted_modules = set(lora.modules if lora else ())
    if config.library:  # its last layer stands for all
        sizes = config.library.layer_sizes
        attention = AttentionConfig(sizes.heads, sizes.kv_heads, sizes.head_dim, rope=None)
        projections = {name: Projection(*dims) for name, dims in config.library.layer_matrices.items()}
        inputs = {module.rpartition(".")[2]: model_spec.linears[module].inputs for module in sorted(adapted_modules)}
        return (shape(LayerConfig(attention, MlpConfig(sizes.mlp_width), 0), projections, inputs),) * config.num_layers

    distinct: dict[tuple[LayerConfig, tuple[str, ...]], LayerShape] = {}
    shapes = []
    for index, layer in enumerate(config.layers):
        projections = layer.projections(config.width)
        adapted = tuple(role for role in projections if f"{LAYERS}{index}.{layer.path(role)}" in adapted_modules)
        if (layer, adapted) not in distinct:
            inputs = {role: _visits(layer, projections[role]) * projections[role].inputs for role in adapted}
            distinct[layer, adapted] = shape(layer, projections, inputs)
        shapes.append(distinct[layer, adapted])
    return tuple(shapes)


def _visits(layer: LayerConfig, linear: Projection) -> int:
    """How many of this map's matrices one token goes through."""
    return layer.experts.top_k if layer.experts and linear.experts else 1
