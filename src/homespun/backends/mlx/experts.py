"""A mixture of experts in MLX: the router, and the experts that it chooses.

Each token is copied once for each of its `top_k` experts, and the copies are sorted by expert. MLX's gathering products
then read each expert's matrix once. Of the arrays with that many rows, only the first product's output is kept for the
backward pass.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from homespun.backends import fast_paths
from homespun.backends.mlx import fused
from homespun.backends.mlx.checkpointing import keeping_only_inputs, kept
from homespun.backends.mlx.linear import Module, dequantize, quantization_of, quantized_product_dtype, trained_parts
from homespun.model.layers import ExpertsConfig
from homespun.model.lora import LoraConfig, dropout_mask
from homespun.model.quantization import PARTS


class Routing(NamedTuple):
    experts: mx.array  # (..., top_k)
    weights: mx.array  # (..., top_k) in float32, by which those experts' outputs are multiplied
    probabilities: mx.array  # (..., all experts) in float32
    tile: slice | None = None  # of the micro-batch's flattened tokens, if these are only some of them

    def select(self, per_token: mx.array) -> mx.array:
        """From the micro-batch's (rows, length) to these tokens'."""
        return per_token if self.tile is None else per_token.flatten()[None, self.tile]


RoutingHook = Callable[[Routing], Routing]  # sees each layer's routing, and returns the one to use


def route(router_input: mx.array, layer: Mapping[str, Module], config: ExpertsConfig, norm_eps: float) -> Routing:
    """It computes in float32, since 16 bits would leave many of the experts tied."""
    x = router_input.astype(mx.float32)
    if config.own_norms:
        x = fused.rms_norm(x, layer["router_scales"]["scale"].astype(mx.float32) * x.shape[-1] ** -0.5, norm_eps)
    probabilities = mx.softmax(x @ dequantize(layer["router"], x.shape[-1], mx.float32).T, -1)
    experts = mx.argpartition(-mx.stop_gradient(probabilities), config.top_k - 1, -1)[..., : config.top_k]
    weights = mx.take_along_axis(probabilities, experts, -1)
    if config.normalize_top_k:
        weights = weights / weights.sum(-1, keepdims=True)
    if config.own_norms:
        weights = weights * layer["router_scales"]["per_expert_scale"].astype(mx.float32)[experts]
    return Routing(experts, weights, probabilities)


def routing_totals(routing: Routing, counted: mx.array) -> mx.array:
    """One layer's term of `Engine.count_routing`. `counted` is (rows, length): how often each token counts."""
    chosen = mx.put_along_axis(mx.zeros_like(routing.probabilities), routing.experts, mx.array(1.0), -1)
    return (routing.select(counted)[..., None] * mx.stack([chosen, routing.probabilities])).sum((1, 2))


def add_probability_grads(routing: Routing, counted: mx.array, grads: mx.array) -> Routing:
    """The same routing, whose backward pass adds `grads` (experts,) to that of each counted token's probabilities."""
    counted = routing.select(counted)
    attach = mx.custom_function(lambda weights, probabilities: weights)
    attach.vjp(lambda inputs, grad, output: (grad, counted[..., None] * grads))
    return routing._replace(weights=attach(routing.weights, routing.probabilities))


def mixture(
    x: mx.array,
    routing: Routing,
    layer: Mapping[str, Module],
    config: ExpertsConfig,
    lora: LoraConfig | None,
    noise: mx.array | None,
) -> mx.array:
    """The weighted sum of each token's experts, from and to (rows, length, width) in the dtype of `x`."""
    copies = _SortedCopies(routing.experts.flatten(0, -2))
    copy_noise = None if noise is None else noise.flatten()[copies.tokens]

    def gate_up(module: Module, x: mx.array) -> mx.array:
        return _project(copies.spread(x), copies.experts, module, lora, copy_noise)

    def down(module: Module, projected: mx.array, weights: mx.array) -> mx.array:
        gate, up = mx.split(projected, 2, -1)
        hidden = fused.gated(config.activation, gate, up) * weights  # here, where a copy is narrowest
        return copies.sum_by_token(_project(hidden, copies.experts, module, lora, copy_noise))

    weights = routing.weights.flatten()[copies.order][:, None].astype(x.dtype)
    projected = _keeping_only_inputs(gate_up, layer["experts_gate_up"], lora, x.flatten(0, -2))
    return _keeping_only_inputs(down, layer["experts_down"], lora, projected, weights).reshape(x.shape)


class _SortedCopies:
    """From tokens to their copies and back. Each way is the other's gradient, which MLX would find by scattering."""

    def __init__(self, chosen: mx.array) -> None:
        """`chosen` is (tokens, top_k)."""
        self.order = mx.argsort(chosen.flatten())
        self.experts = chosen.flatten()[self.order]  # (copies,), as is the next
        self.tokens = tokens = self.order // chosen.shape[1]
        places = mx.argsort(self.order).reshape(chosen.shape)  # of each choice among the copies

        self.spread = mx.custom_function(lambda by_token: by_token[tokens])
        self.spread.vjp(lambda by_token, grad, output: grad[places].sum(1))
        self.sum_by_token = mx.custom_function(lambda by_copy: by_copy[places].sum(1))
        self.sum_by_token.vjp(lambda by_copy, grad, output: grad[tokens])


def _keeping_only_inputs(
    function: Callable[..., mx.array], module: Module, lora: LoraConfig | None, *inputs: mx.array
) -> mx.array:
    """`function(module, *inputs)`. Its backward pass computes again what it needs, which is not the main product."""

    def of_trees(inputs: Sequence[mx.array], trained: Module) -> mx.array:
        return function(module | trained, *inputs)

    return kept(partial(keeping_only_inputs, of_trees), inputs, trained_parts(module, lora), replayed_as=of_trees)


def _project(
    x: mx.array, experts: mx.array, module: Module, lora: LoraConfig | None, noise: mx.array | None
) -> mx.array:
    """`linear.project` on (copies, inputs), where each copy has the matrices of its own expert."""
    y = _matmul(x, experts, {part: module[part] for part in PARTS if part in module})
    if lora is None or "lora_A" not in module:
        return y
    scale = lora.scale
    if noise is not None:
        x = x * dropout_mask(noise, module["noise"], lora.dropout)
        scale = scale / (1 - lora.dropout)
    low_rank = scale * _matmul(x, experts, {"weight": module["lora_A"]})
    return y + _matmul(low_rank, experts, {"weight": module["lora_B"]})


def _matmul(x: mx.array, experts: mx.array, stack: Module) -> mx.array:
    columns = x.shape[-1]
    reads_codes = "scales" in stack and fused.gpu_uses("mlx_quantized_matmul")
    if reads_codes:
        dtype = quantized_product_dtype(x, stack)
    else:
        dtype = mx.float32 if mx.default_device() == mx.cpu else x.dtype  # a CPU's `gather_mm` has no other

    if stack["scales" if reads_codes else "weight"].dtype != dtype:  # then the stack is cast or dequantized
        if len(x) < len(stack["weight"]):  # which a generated token must not do to the experts that it skips
            stack = {part: array[experts] for part, array in stack.items()}
            experts = mx.arange(len(x), dtype=mx.uint32)
        # That waits for `x`. Otherwise MLX may do it for many layers long before they are needed.
        floats = ("scales", "biases") if "scales" in stack else ("weight",)
        stack = stack | {part: mx.depends(stack[part], [mx.stop_gradient(x)]) for part in floats}

    rows = x.astype(dtype)[:, None]  # each is a matrix of one row
    if reads_codes:
        bits, group_size = quantization_of(stack, columns)
        operands = [rows, stack["weight"], stack["scales"].astype(dtype), stack["biases"].astype(dtype)]
        product = partial(mx.gather_qmm, *operands, rhs_indices=experts, group_size=group_size, bits=bits)
    else:
        product = partial(mx.gather_mm, rows, dequantize(stack, columns, dtype).swapaxes(1, 2), rhs_indices=experts)
    y = _on_sorted_indices(product) if fast_paths.enabled("mlx_sorted_experts") else product()
    return y.squeeze(1).astype(x.dtype)


def _on_sorted_indices(product: Callable[..., mx.array]) -> mx.array:
    """Metal then multiplies a tile of copies at a time, with kernels of its own."""
    return product(sorted_indices=True)
