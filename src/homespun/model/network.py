"""Which tensors a model has, under their Hugging Face names, and which of them are trained."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from homespun.model.adapters import Lora
from homespun.model.packing import Packing
from homespun.model.shape import Shape
from homespun.tensors import Array

EMBEDDING = "model.embed_tokens"
T = TypeVar("T")
Role = Literal["embedding", "head", "matrix", "norm", "bias", "adapter", "codes", "levels", "noise"]
Modules = dict[str, dict[str, T]]


class Spec(NamedTuple):
    dims: tuple[int, ...]
    role: Role
    trained: bool

    @property
    def size(self) -> int:
        return math.prod(self.dims)


@dataclass(frozen=True)
class Network:
    """With `lora`, only the adapters are trained; without it, everything that is not packed."""

    shape: Shape
    lora: Lora | None = None
    packed: Mapping[str, Packing] = field(default_factory=dict)  # by module

    @property
    def head(self) -> str:
        return EMBEDDING if self.shape.tied else "lm_head"

    @property
    def prefix(self) -> int:
        """The most tokens that see each other both ways."""
        return self.shape.attention.prefix

    @cached_property
    def projections(self) -> dict[str, tuple[int, int, bool]]:
        """Outputs, inputs and bias of each linear map in a layer."""
        s = self.shape
        queries, keys = s.heads * s.head_dim, s.kv_heads * s.head_dim
        return {
            "self_attn.q_proj": (queries, s.width, s.qkv_bias),
            "self_attn.k_proj": (keys, s.width, s.qkv_bias),
            "self_attn.v_proj": (keys, s.width, s.qkv_bias),
            "self_attn.o_proj": (s.width, queries, s.out_bias),
            "mlp.gate_proj": (s.mlp_width, s.width, s.mlp_bias),
            "mlp.up_proj": (s.mlp_width, s.width, s.mlp_bias),
            "mlp.down_proj": (s.width, s.mlp_width, s.mlp_bias),
        }

    @cached_property
    def plain(self) -> dict[str, Spec]:
        """The tensors of this shape, unquantised and without adapters."""
        s = self.shape
        specs = {f"{EMBEDDING}.weight": Spec((s.vocab_size, s.width), "embedding", True)}
        norms = {"input_layernorm": s.width, "post_attention_layernorm": s.width}
        norms |= {"self_attn.q_norm": s.head_dim, "self_attn.k_norm": s.head_dim} if s.qk_norm else {}
        for layer in range(s.layers):
            for name, size in norms.items():
                specs[f"model.layers.{layer}.{name}.weight"] = Spec((size,), "norm", True)
            if s.pattern and s.pattern.reach:
                table = Spec((s.heads, 2 * s.pattern.reach + 1), "bias", True)
                specs[f"model.layers.{layer}.self_attn.relative_bias.weight"] = table
            for name, (outputs, inputs, bias) in self.projections.items():
                specs[f"model.layers.{layer}.{name}.weight"] = Spec((outputs, inputs), "matrix", True)
                if bias:
                    specs[f"model.layers.{layer}.{name}.bias"] = Spec((outputs,), "bias", True)
        specs["model.norm.weight"] = Spec((s.width,), "norm", True)
        if not s.tied:
            specs["lm_head.weight"] = Spec((s.vocab_size, s.width), "head", True)
        return specs

    @cached_property
    def tensors(self) -> dict[str, Spec]:
        return dict(self._base()) | dict(self._adapters())

    def _base(self) -> Iterator[tuple[str, Spec]]:
        for name, spec in self.plain.items():
            module = name.removesuffix(".weight")
            if packing := self.packed.get(module):
                rows, columns = spec.dims
                yield name, Spec((rows, columns * packing.bits // 32), "codes", False)
                yield f"{module}.scales", Spec((rows, columns // packing.group), "levels", False)
                yield f"{module}.biases", Spec((rows, columns // packing.group), "levels", False)
            else:
                yield name, spec._replace(trained=self.lora is None)

    def _adapters(self) -> Iterator[tuple[str, Spec]]:
        if self.lora is None:
            return
        for module in self.lora.modules:
            outputs, inputs = self.plain[f"{module}.weight"].dims
            yield f"{module}.lora_A.weight", Spec((self.lora.rank, inputs), "adapter", True)
            yield f"{module}.lora_B.weight", Spec((outputs, self.lora.rank), "adapter", True)
            if self.lora.dropout:
                yield f"{module}.noise", Spec((inputs,), "noise", False)

    @cached_property
    def trained(self) -> dict[str, Spec]:
        return {name: spec for name, spec in self.tensors.items() if spec.trained}

    @cached_property
    def first_trained(self) -> int:
        """The layer at which the backward pass can stop."""
        return min(int(module.split(".")[2]) for module in self.lora.modules) if self.lora else 0

    @cached_property
    def parameters(self) -> int:
        return sum(spec.size for spec in self.plain.values())

    def initial(self, name: str, seed: int) -> Array:
        """Each tensor has a stream of its own, so that it is the same on every back end and in any order."""
        spec = self.tensors[name]
        if spec.role in ("norm", "bias") or name.endswith("lora_B.weight"):
            return np.full(spec.dims, spec.role == "norm", np.float32)
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if spec.role == "noise":
            return random.integers(-(2**31), 2**31, spec.dims, np.int32)
        if spec.role == "adapter":  # as peft and mlx-lm start it
            return (random.uniform(-1, 1, spec.dims) / math.sqrt(spec.dims[1])).astype(np.float32)
        deviation = 0.5 / math.sqrt(spec.dims[1])
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= math.sqrt(2 * self.shape.layers)  # the residual stream sums this many branches
        values = random.standard_normal(spec.dims, np.float32)
        values *= deviation
        return values


def by_module(tensors: Mapping[str, T], layers: int) -> tuple[Modules[T], list[Modules[T]]]:
    """Group flat names for a decoder: `outer["model.norm"]["weight"]` and `inner[3]["q_proj"]["lora_A"]`."""
    outer: Modules[T] = {}
    inner: list[Modules[T]] = [{} for _ in range(layers)]
    for name, tensor in tensors.items():
        module, _, part = (name.removesuffix(".weight") if ".lora_" in name else name).rpartition(".")
        if module.startswith("model.layers."):
            _, _, layer, *path = module.split(".")
            inner[int(layer)].setdefault(path[-1], {})[part] = tensor
        else:
            outer.setdefault(module, {})[part] = tensor
    return outer, inner
