"""Which tensors a model has, under their Hugging Face names, which of them are trained, and how they start."""

import math
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from homespun.model.architecture import ModelConfig
from homespun.model.layers import LayerConfig, Projection
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig
from homespun.model.tensors import LAYERS, LinearSpec, TensorSpec, decoder_layer_index
from homespun.storage.safetensors_io import Array

EMBEDDING = "model.embed_tokens"
# The modules of a PerLayerEmbedding.
PER_LAYER_TABLE = "model.embed_tokens_per_layer"
PER_LAYER_PROJECTION = "model.per_layer_model_projection"
PER_LAYER_NORM = "model.per_layer_projection_norm"
# The matrices whose outputs are added to the residual stream. The last is GPT-2's name for both.
RESIDUAL_WEIGHTS = ("o_proj.weight", "down_proj.weight", "c_proj.weight")
RESIDUAL_ROLES = ("o_proj", "delta_out_proj", "conv_out_proj", "down_proj", "experts_down")  # in our own decoder
# In the gated delta rule, a head's state decays by about exp(-rate * step) a token. These ranges are Mamba-2's, and
# give memories from one token to a thousand.
DECAY_RATES = (1, 16)
DECAY_STEPS = (0.001, 0.1)

T = TypeVar("T")
Modules = dict[str, dict[str, T]]


@dataclass(frozen=True)
class ModelSpec:
    """With `lora`, only the adapters are trained. Without it, everything that is not quantized is, unless `frozen`."""

    config: ModelConfig
    lora: LoraConfig | None = None
    quantized: Mapping[str, QuantConfig] = field(default_factory=dict)  # by module
    train_tower: bool = False
    frozen: bool = False  # for a model that only scores and generates, so that all of it can be streamed

    @property
    def head(self) -> str:
        """The module whose weight makes the logits."""
        if self.config.library:
            return self.config.library.head
        return EMBEDDING if self.config.tied else "lm_head"

    @property
    def prefix(self) -> int:
        """The most tokens that see each other both ways."""
        return self.config.pattern.prefix if self.config.pattern else 0

    @cached_property
    def projections(self) -> dict[str, Projection]:
        """The linear maps of the last layer, which stands for all of them in estimates of memory and time."""
        if not self.config.library:
            layer = self.config.layers[-1]
            return {layer.path(role): projection for role, projection in layer.projections(self.config.width).items()}
        return {
            name: Projection(outputs=outputs, inputs=inputs, bias=False)  # biases are too small to estimate
            for name, (outputs, inputs) in self.config.library.layer_matrices.items()
        }

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """Everything that an engine holds. This order sets the layout of the gradient buffer."""
        return dict(self._base_tensors()) | dict(self._adapter_tensors())

    @cached_property
    def trained(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.tensors.items() if spec.trained}

    @cached_property
    def base_names(self) -> set[str]:
        """The tensors that are not part of an adapter."""
        return {name for name, _ in self._base_tensors()}

    @property
    def saved(self) -> list[str]:
        """What a checkpoint holds. A frozen tower is in it, so that a full fine-tune needs no base."""
        return list(self.trained if self.lora else self.tensors)

    @cached_property
    def plain(self) -> dict[str, TensorSpec]:
        """The model's tensors as they would be with no quantization and no adapters."""
        config = self.config
        if config.library:
            return config.library.tensors
        specs = {f"{EMBEDDING}.weight": TensorSpec((config.vocab_size, config.width), "embedding", trained=True)}
        for index, layer in enumerate(config.layers):
            for name, spec in self._layer_tensors(layer):
                specs[f"{LAYERS}{index}.{name}"] = spec
        if per_layer := config.per_layer_embedding:
            all_layers = config.num_layers * per_layer.width
            specs[f"{PER_LAYER_TABLE}.weight"] = TensorSpec(
                (per_layer.vocab_size, all_layers), "embedding", trained=True
            )
            specs[f"{PER_LAYER_PROJECTION}.weight"] = TensorSpec((all_layers, config.width), "matrix", trained=True)
            specs[f"{PER_LAYER_NORM}.weight"] = TensorSpec((per_layer.width,), "norm", trained=True)
        specs[f"{config.final_norm}.weight"] = TensorSpec((config.width,), "norm", trained=True)
        if not config.tied:
            specs["lm_head.weight"] = TensorSpec((config.vocab_size, config.width), "head", trained=True)
        return specs | self.tower

    @property
    def tower(self) -> dict[str, TensorSpec]:
        """The tensors of the vision tower, if there is one."""
        return self.config.tower.tensors if self.config.tower else {}

    @cached_property
    def parameters(self) -> int:
        return sum(spec.size for spec in self.plain.values())

    @cached_property
    def linears(self) -> dict[str, LinearSpec]:
        """The modules that can take adapters."""
        config = self.config
        if config.library:
            return config.library.linears
        decoder_path = config.tower.decoder_path if config.tower else "model"
        linears = {}
        for index, layer in enumerate(config.layers):
            for role, projection in layer.projections(config.width).items():
                name = layer.path(role)
                linears[f"{LAYERS}{index}.{name}"] = LinearSpec(
                    outputs=projection.outputs,
                    inputs=projection.inputs,
                    path=f"{decoder_path}.layers.{index}.{name}",
                    experts=projection.experts,
                )
        if config.tower:
            linears |= config.tower.linears
        return linears

    @cached_property
    def first_trained(self) -> int:
        """The layer at which the backward pass can stop."""
        if self.lora is None or self.tower_learns:
            return 0
        return min(layer_of(module) for module in self.lora.modules)

    @cached_property
    def balanced_experts(self) -> int:
        """How many experts a layer has, if training adds the load-balancing loss, or else 0. LoRA trains no router."""
        if self.lora or not self.config.load_balancing:
            return 0
        return max((layer.experts.count for layer in self.config.layers if layer.experts), default=0)

    @cached_property
    def tower_learns(self) -> bool:
        return any(self.in_tower(name) for name in self.trained)

    def in_tower(self, name: str) -> bool:
        """Whether a tensor, a module or an adapter belongs to the vision tower."""
        module, _, _ = name.partition(".lora_")
        return name in self.tower or f"{module}.weight" in self.tower

    def plain_name(self, name: str) -> str:
        """A tensor's name in `plain`, which for the scales and biases of a quantized matrix is that matrix's."""
        return f"{name.rpartition('.')[0]}.weight" if self.tensors[name].role == "levels" else name

    def published(self, name: str) -> str:
        """A tensor's name in a model folder. A decoder that is part of a larger model has longer names there."""
        if self.config.tower and name.startswith("model.") and name not in self.tower:
            return self.config.tower.decoder_prefix + name.removeprefix("model.")
        return name

    def internal(self, name: str) -> str:
        """The reverse of `published`, for every spelling that transformers has used."""
        if self.config.tower:
            name = re.sub(r"^model\.(language_model|text_model)\.", "model.", name)
            return self._tower_name(name)
        if self.config.library and name not in self.plain:
            prefix = self.config.library.base_prefix
            return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
        return name

    def _tower_name(self, name: str) -> str:
        """The spelling in `tower` of one of its tensors, modules or adapters. Any other name stays as it is."""
        module = _without_wrappers(name)
        while module:
            if module in self._tower_modules:
                return self._tower_modules[module] + _without_wrappers(name).removeprefix(module)
            module = module.rpartition(".")[0]
        return name

    @cached_property
    def _tower_modules(self) -> dict[str, str]:
        modules = (name.rpartition(".")[0] for name in self.tower)
        return {_without_wrappers(module): module for module in modules}

    def initial(self, name: str, seed: int) -> Array:
        """Each tensor has a random stream of its own, so that it is the same on every back end and in any order."""
        spec = self.tensors[name]
        library = self.config.library
        if library and name in library.initial_vectors:
            return np.full(spec.dims, library.initial_vectors[name], np.float32)
        if spec.role == "norm":
            return np.full(spec.dims, 1 - self._norm_offset(name), np.float32)

        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if self._layer_role(name) == "delta_decay":
            if name.endswith("A_log"):
                return np.log(random.uniform(*DECAY_RATES, spec.dims)).astype(np.float32)
            shortest, longest = DECAY_STEPS
            steps = np.exp(random.uniform(math.log(shortest), math.log(longest), spec.dims))
            return np.log(np.expm1(steps)).astype(np.float32)  # the step is softplus(dt_bias)
        if spec.role == "bias" or name.endswith("lora_B.weight"):
            return np.full(spec.dims, 0, np.float32)
        if spec.role == "noise":
            return random.integers(-(2**31), 2**31, spec.dims, np.int32)
        if spec.role == "adapter":  # as peft and mlx-lm start it
            return (random.uniform(-1, 1, spec.dims) / math.sqrt(spec.dims[-1])).astype(np.float32)
        values = random.standard_normal(spec.dims, np.float32)
        values *= self._initial_std(name)  # in place, since the embedding can be large
        return values

    def _initial_std(self, name: str) -> float:
        """At the start, a matrix's outputs are half the size of its inputs."""
        dims = self.tensors[name].dims
        linear = self.linears.get(name.removesuffix(".weight"))
        fan_in = dims[0] if linear and linear.flipped else dims[-1]
        std = 0.5 / math.sqrt(fan_in)
        if name.endswith(RESIDUAL_WEIGHTS) or self._layer_role(name) in RESIDUAL_ROLES:
            std /= math.sqrt(2 * self.config.num_layers)  # the residual stream sums this many branches
        return std

    def _norm_offset(self, name: str) -> float:
        has_no_offset = self._layer_role(name) in ("delta_norm", "router_scales", "layer")
        if self.config.library or name in self.tower or has_no_offset:
            return 0
        return self.config.layers[-1].norm_offset

    def _layer_role(self, name: str) -> str | None:
        """The role of a tensor's module, if that is in a layer of our own decoder."""
        index = decoder_layer_index(name)
        if index is None or self.config.library:
            return None
        path, _, _ = name.removeprefix(f"{LAYERS}{index}.").rpartition(".")
        return self.config.layers[index].roles.get(path)

    def _layer_tensors(self, layer: LayerConfig) -> Iterator[tuple[str, TensorSpec]]:
        width = self.config.width
        for role, size in layer.norms(width).items():
            yield f"{layer.path(role)}.weight", TensorSpec((size,), "norm", trained=True)
        pattern = self.config.pattern
        if pattern and pattern.reach and layer.attention:
            dims = (layer.attention.heads, 2 * pattern.reach + 1)  # a column for each distance from -reach to reach
            yield f"{layer.path('relative_bias')}.weight", TensorSpec(dims, "bias", trained=True)
        for role, projection in layer.projections(width).items():
            stack = (projection.experts,) if projection.experts else ()
            matrix = TensorSpec((*stack, projection.outputs, projection.inputs), "matrix", trained=True)
            yield f"{layer.path(role)}.weight", matrix
            if projection.bias:
                yield f"{layer.path(role)}.bias", TensorSpec((projection.outputs,), "bias", trained=True)
        for (role, part), spec in layer.other_tensors(width).items():
            yield f"{layer.path(role)}.{part}".removeprefix("."), spec

    def _base_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        for name, spec in self.plain.items():
            module = name.removesuffix(".weight")
            quant_config = self.quantized.get(module)
            if quant_config is None:
                in_frozen_tower = name in self.tower and not self.train_tower
                is_frozen = self.frozen or self.lora is not None or in_frozen_tower
                yield name, spec._replace(trained=spec.trained and not is_frozen)
                continue
            *rows, columns = spec.dims
            words = columns * quant_config.bits // 32  # codes are stored as uint32
            groups = columns // quant_config.group
            yield name, TensorSpec((*rows, words), "codes", trained=False)
            yield f"{module}.scales", TensorSpec((*rows, groups), "levels", trained=False)
            yield f"{module}.biases", TensorSpec((*rows, groups), "levels", trained=False)

    def _adapter_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        if self.lora is None:
            return
        for module in self.lora.modules:
            linear = self.linears[module]
            stack = (linear.experts,) if linear.experts else ()
            rank = self.lora.rank
            yield f"{module}.lora_A.weight", TensorSpec((*stack, rank, linear.inputs), "adapter", trained=True)
            yield f"{module}.lora_B.weight", TensorSpec((*stack, linear.outputs, rank), "adapter", trained=True)
            if self.lora.dropout:
                yield f"{module}.noise", TensorSpec((linear.inputs,), "noise", trained=False)


def _without_wrappers(name: str) -> str:
    """mlx-vlm and the versions of transformers differ in what they call the modules around a vision tower."""
    name = re.sub(r"^(model\.|language_model\.)+", "", name)
    return re.sub(r"^(visual|vision_tower\.vision_model)\.", "vision_tower.", name)


def layer_of(module: str) -> int:
    """The first number in a name, or 0. Unlike `decoder_layer_index`, it suits any library's names and a tower's."""
    return next((int(part) for part in module.split(".") if part.isdigit()), 0)


def by_module(tensors: Mapping[str, T], config: ModelConfig) -> tuple[Modules[T], list[Modules[T]]]:
    """Groups flat names for a decoder, as in `outer["model.norm"]["weight"]` and `layers[3]["q_proj"]["lora_A"]`.

    A layer's modules go by their roles.
    """
    outer: Modules[T] = {}
    layers: list[Modules[T]] = [{} for _ in config.layers]
    for name, tensor in tensors.items():
        if ".lora_" in name:
            name = name.removesuffix(".weight")
        module, _, part = name.rpartition(".")
        index = decoder_layer_index(module)
        if index is None:
            outer.setdefault(module, {})[part] = tensor
            continue
        _, _, path = module.removeprefix(LAYERS).partition(".")
        layers[index].setdefault(config.layers[index].roles[path], {})[part] = tensor
    return outer, layers
