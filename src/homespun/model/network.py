"""Which tensors a model has, under their Hugging Face names, and which of them are trained."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from homespun.model.shape import Shape
from homespun.tensors import Array

EMBEDDING = "model.embed_tokens"
T = TypeVar("T")
Role = Literal["embedding", "head", "matrix", "norm", "bias"]


class Spec(NamedTuple):
    dims: tuple[int, ...]
    role: Role
    trained: bool

    @property
    def size(self) -> int:
        return math.prod(self.dims)


@dataclass(frozen=True)
class Network:
    shape: Shape

    @property
    def head(self) -> str:
        return EMBEDDING if self.shape.tied else "lm_head"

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
    def tensors(self) -> dict[str, Spec]:
        s = self.shape
        specs = {f"{EMBEDDING}.weight": Spec((s.vocab_size, s.width), "embedding", True)}
        norms = {"input_layernorm": s.width, "post_attention_layernorm": s.width}
        norms |= {"self_attn.q_norm": s.head_dim, "self_attn.k_norm": s.head_dim} if s.qk_norm else {}
        for layer in range(s.layers):
            for name, size in norms.items():
                specs[f"model.layers.{layer}.{name}.weight"] = Spec((size,), "norm", True)
            for name, (outputs, inputs, bias) in self.projections.items():
                specs[f"model.layers.{layer}.{name}.weight"] = Spec((outputs, inputs), "matrix", True)
                if bias:
                    specs[f"model.layers.{layer}.{name}.bias"] = Spec((outputs,), "bias", True)
        specs["model.norm.weight"] = Spec((s.width,), "norm", True)
        if not s.tied:
            specs["lm_head.weight"] = Spec((s.vocab_size, s.width), "head", True)
        return specs

    @cached_property
    def trained(self) -> dict[str, Spec]:
        return {name: spec for name, spec in self.tensors.items() if spec.trained}

    @property
    def parameters(self) -> int:
        return sum(spec.size for spec in self.tensors.values())

    def flops_per_token(self, seq_len: int) -> float:
        """Useful work of a forward and backward pass. Recomputation does not count."""
        s = self.shape
        matrices = s.layers * sum(outputs * inputs for outputs, inputs, _ in self.projections.values())
        return 6.0 * (matrices + s.vocab_size * s.width) + 6.0 * s.layers * s.heads * s.head_dim * seq_len

    def initial(self, name: str, seed: int) -> Array:
        """Each tensor has a stream of its own, so that it is the same on every back end and in any order."""
        spec = self.tensors[name]
        if spec.role in ("norm", "bias"):
            return np.full(spec.dims, spec.role == "norm", np.float32)
        deviation = 0.5 / math.sqrt(spec.dims[1])
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= math.sqrt(2 * self.shape.layers)  # the residual stream sums this many branches
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(spec.dims, np.float32)
        values *= deviation
        return values


def by_module(tensors: Mapping[str, T], layers: int) -> tuple[dict[str, dict[str, T]], list[dict[str, dict[str, T]]]]:
    """Group flat names for a decoder: `outer["model.norm"]["weight"]` and `inner[3]["q_proj"]["weight"]`."""
    outer: dict[str, dict[str, T]] = {}
    inner: list[dict[str, dict[str, T]]] = [{} for _ in range(layers)]
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if module.startswith("model.layers."):
            _, _, layer, *path = module.split(".")
            inner[int(layer)].setdefault(path[-1], {})[part] = tensor
        else:
            outer.setdefault(module, {})[part] = tensor
    return outer, inner
