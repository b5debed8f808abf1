"""The Llama-family decoder in PyTorch, as functions of a dictionary of weights.

Activations are (tokens, features). The residual stream stays in float32, and each branch computes in the type of
the rotary tables. A layer is two halves around attention: they see no sequence boundaries, so compiling them once
serves every layer and every batch.
"""

from collections.abc import Callable

from torch import Tensor

from homespun.backends.torch.layers import Module, project, rms_norm, rotate, swiglu
from homespun.model.shape import Shape

Layer = dict[str, Module]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def before_attention(x: Tensor, layer: Layer, cos: Tensor, sin: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    h = rms_norm(x, layer["input_layernorm"], shape.norm_eps, cos.dtype)
    q, k, v = (project(h, layer[name]).unflatten(1, (-1, shape.head_dim)) for name in ("q_proj", "k_proj", "v_proj"))
    if shape.qk_norm:
        q = rms_norm(q, layer["q_norm"], shape.norm_eps, q.dtype)
        k = rms_norm(k, layer["k_norm"], shape.norm_eps, k.dtype)
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def after_attention(x: Tensor, attended: Tensor, layer: Layer, shape: Shape) -> Tensor:
    x = x + project(attended, layer["o_proj"])
    h = rms_norm(x, layer["post_attention_layernorm"], shape.norm_eps, attended.dtype)
    return x + project(swiglu(project(h, layer["gate_proj"]), project(h, layer["up_proj"])), layer["down_proj"])
