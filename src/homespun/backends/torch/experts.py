"""A mixture of experts on PyTorch: the router, and the experts that it chooses.

Each token becomes `top_k` rows, one for each of its experts, and the rows are sorted by expert. Autograd would keep
several tensors with that many rows, so the backward pass is written out. It keeps only the first product's output.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.expert_products import expert_products
from homespun.backends.torch.linear import MATRIX_PARTS, LoraInputs, Module
from homespun.backends.torch.main_grad import grad_buffer
from homespun.model.layers import Activation, ExpertsConfig
from homespun.model.lora import dropout_mask


class Routing(NamedTuple):
    experts: Tensor  # (tokens, top_k)
    weights: Tensor  # (tokens, top_k) in float32, by which those experts' outputs are multiplied
    probabilities: Tensor  # (tokens, all experts) in float32
    tokens: slice = slice(None)  # which of the micro-batch's these are


RoutingHook = Callable[[Routing], None]  # sees the routing of each layer or tile, and again when that is recomputed


def route(router_input: Tensor, layer: Mapping[str, Module], config: ExpertsConfig, norm_eps: float) -> Routing:
    """It computes in float32, since 16 bits would leave many of the experts tied."""
    x = router_input.float()
    if config.own_norms:
        scale = layer["router_scales"]["scale"].float() * x.shape[1] ** -0.5
        x = kernels.rms_norm(x, scale, norm_eps, torch.float32)
    probabilities = torch.softmax(x @ layer["router"]["weight"].float().T, -1)
    weights, experts = probabilities.topk(config.top_k)
    if config.normalize_top_k:
        weights = weights / weights.sum(-1, keepdim=True)
    if config.own_norms:
        weights = weights * layer["router_scales"]["per_expert_scale"].expand_as(probabilities).gather(1, experts)
    return Routing(experts, weights, probabilities)


def routing_totals(routing: Routing, counted: Tensor) -> Tensor:
    """One layer's term of `Engine.count_routing`. `counted` is (tokens,): how many times each token counts."""
    chosen = torch.zeros_like(routing.probabilities).scatter_(1, routing.experts, 1)
    return (counted[routing.tokens, None] * torch.stack([chosen, routing.probabilities])).sum(1)


def add_probability_grads(routing: Routing, counted: Tensor, grads: Tensor) -> None:
    """Have the backward pass add `grads` (experts,) to the gradient of a token's probabilities, each time it counts."""
    times = counted[routing.tokens, None]
    routing.probabilities.register_hook(lambda grad: grad + times * grads)


def mixture(
    x: Tensor, routing: Routing, layer: Mapping[str, Module], config: ExpertsConfig, lora: LoraInputs
) -> Tensor:
    """The weighted sum of each token's experts, from and to (tokens, width) in the type of `x`."""
    rows = _SortedRows(routing.experts, x, [layer["experts_gate_up"], layer["experts_down"]])
    gate_up = _ExpertLinear(layer["experts_gate_up"], rows, lora)
    down = _ExpertLinear(layer["experts_down"], rows, lora)
    trained = [*gate_up.trained.values(), *down.trained.values()]
    return _Mixture.apply(x, routing.weights, rows, gate_up, down, config.activation, *trained)


class _SortedRows:
    """The way from tokens to their rows and back. Both are gathers, so a GPU adds in the same order every time."""

    def __init__(self, chosen: Tensor, x: Tensor, modules: list[Module]) -> None:
        experts, self.order = chosen.flatten().sort(stable=True)
        self.tokens = self.order // chosen.shape[1]  # (rows,)
        self.places = self.order.argsort().view_as(chosen)  # (tokens, top_k): the row of each choice
        self.products = expert_products(experts, x, modules)

    def spread(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.tokens)

    def sum_by_token(self, by_row: Tensor) -> Tensor:
        """`embedding_bag` gathers and sums at once, with no second tensor of rows."""
        return F.embedding_bag(self.places, by_row, mode="sum")


class _ExpertLinear:
    """One linear map of every expert, with its adapters."""

    def __init__(self, module: Module, rows: _SortedRows, lora: LoraInputs) -> None:
        self.module = module
        self.rows = rows
        self.lora = lora
        self.stack = [module[part] for part in MATRIX_PARTS if part in module]
        self.trained = {part: tensor for part, tensor in module.items() if tensor.requires_grad}
        self.scale = lora.scale if lora.token_noise is None else lora.scale / (1 - lora.dropout)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapters' (rows, rank) for the backward pass."""
        products = self.rows.products
        y = products.forward(x, self.stack)
        if "lora_A" not in self.module:
            return y, None
        low_rank = products.forward(self._dropout(x), [self.module["lora_A"]]).mul_(self.scale)
        return y.add_(products.forward(low_rank, [self.module["lora_B"]])), low_rank

    def backward(self, grad: Tensor, x: Tensor, low_rank: Tensor | None) -> tuple[Tensor, list[Tensor | None]]:
        """The gradient of `x`, and those of `trained` that could not be added to a buffer, as under FSDP."""
        products = self.rows.products
        grad_x = products.input_grad(grad, self.stack, x.shape[1])
        factors = {"weight": (grad, x)}  # of each part's gradient
        if low_rank is not None:
            grad_low_rank = products.input_grad(grad, [self.module["lora_B"]], low_rank.shape[1]).mul_(self.scale)
            grad_x += self._dropout(products.input_grad(grad_low_rank, [self.module["lora_A"]], x.shape[1]))
            factors |= {"lora_A": (grad_low_rank, self._dropout(x)), "lora_B": (grad, low_rank)}

        returned: list[Tensor | None] = []
        for part, tensor in self.trained.items():
            buffer = grad_buffer(tensor)
            total = torch.zeros_like(tensor) if buffer is None else buffer
            products.add_weight_grad(total, *factors[part])
            returned.append(total if buffer is None else None)
        return grad_x, returned

    def _dropout(self, x: Tensor) -> Tensor:
        """A token has one mask for all its experts."""
        if self.lora.token_noise is None:
            return x
        return x * self.rows.spread(dropout_mask(self.lora.token_noise, self.module["noise"], self.lora.dropout))


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        rows: _SortedRows,
        gate_up: _ExpertLinear,
        down: _ExpertLinear,
        activation: Activation,
        *trained: Tensor,
    ) -> Tensor:
        """`trained` are the tensors of the two maps. Autograd sees only those that are arguments."""
        row_weights = weights.flatten()[rows.order, None].to(x.dtype)
        projected, first_low_rank = gate_up.forward(rows.spread(x))
        y, second_low_rank = down.forward(_hidden(projected, row_weights, activation))
        ctx.save_for_backward(x, row_weights, projected, first_low_rank, second_low_rank)
        ctx.parts = rows, gate_up, down, activation
        return rows.sum_by_token(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, row_weights, projected, first_low_rank, second_low_rank = ctx.saved_tensors
        rows, gate_up, down, activation = ctx.parts
        inputs = projected.detach().requires_grad_(), row_weights.detach().requires_grad_()
        with torch.enable_grad():
            hidden = _hidden(*inputs, activation)
        grad_hidden, down_grads = down.backward(rows.spread(grad), hidden.detach(), second_low_rank)
        grad_projected, grad_row_weights = torch.autograd.grad(hidden, inputs, grad_hidden)
        del hidden, grad_hidden
        x_rows = rows.spread(x) if gate_up.trained else x  # a frozen map reads only the width
        grad_rows, gate_up_grads = gate_up.backward(grad_projected, x_rows, first_low_rank)
        del x_rows, grad_projected
        grad_weights = grad_row_weights.flatten()[rows.places].float()
        return rows.sum_by_token(grad_rows), grad_weights, None, None, None, None, *gate_up_grads, *down_grads


def _hidden(projected: Tensor, row_weights: Tensor, activation: Activation) -> Tensor:
    """The router's weights are applied here, where a row is narrowest."""
    return kernels.fused_glu(projected, activation) * row_weights
