"""Update rules, as pure functions on the arrays of any framework.

The frameworks' own optimizers disagree on bias correction and on where weight decay goes, so neither is used
unless a test shows it equal to the rule here.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from homespun.model.network import Spec
from homespun.optim.storage import Ops, Tensor, decode, encode, join, split

State = dict[str, Tensor]

EPS = 1e-8
MOMENTUM = 0.95
# Keller Jordan's quintic, tuned to push all singular values near 1 in five rounds rather than to converge.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
SLOTS = {"adamw": ("mean", "square"), "muon": ("momentum",)}


class Rates(NamedTuple):
    """What changes from step to step. Compiled code receives these as arrays, and so is not compiled again."""

    lr: Any
    grad_scale: Any  # clipping, and the undoing of loss scaling
    count: Any  # updates applied, this one included


@dataclass(frozen=True)
class Optimizer:
    name: str
    weight_decay: float
    beta1: float
    beta2: float
    compensated: bool = False  # hidden matrices and their gradients are bfloat16
    eight_bit: bool = False

    def rule(self, spec: Spec) -> str:
        return self.name if spec.role == "matrix" else "adamw"

    def decay(self, spec: Spec) -> float:
        return self.weight_decay if len(spec.dims) > 1 else 0.0

    def storage(self, spec: Spec) -> str:
        """The type of a weight and of its gradient. The embedding's sums over too many chunks to be bfloat16."""
        return "bfloat16" if self.compensated and spec.role == "matrix" else "float32"

    def state(self, spec: Spec) -> dict[str, tuple[tuple[int, ...], str]]:
        """The dimensions and type of each tensor kept for one weight. All start at zero."""
        slots = {"residue": (spec.dims, "int16")} if self.storage(spec) == "bfloat16" else {}
        for slot in SLOTS[self.rule(spec)]:
            if self.eight_bit and len(spec.dims) > 1:
                slots[slot] = (spec.dims, "uint8" if slot == "square" else "int8")
                slots[f"{slot}_scale"] = ((spec.dims[0], 1), "float32")
            else:
                slots[slot] = (spec.dims, "float32")
        return slots

    def update(
        self, ops: Ops, spec: Spec, weight: Tensor, grad: Tensor, state: State, rates: Rates
    ) -> tuple[Tensor, State]:
        coded = [slot for slot in state if f"{slot}_scale" in state]
        state = state | {slot: decode(ops, state[slot], state[f"{slot}_scale"], slot == "square") for slot in coded}
        weight = join(ops, weight, state["residue"]) if "residue" in state else weight
        grad = ops.cast(grad, ops.xp.float32) * rates.grad_scale

        direction, new = RULES[self.rule(spec)](self, ops, grad, state, rates.count)
        weight = weight * (1 - rates.lr * self.decay(spec)) - rates.lr * direction

        for slot in coded:
            new[slot], new[f"{slot}_scale"] = encode(ops, new[slot], slot == "square", rates.count)
        if "residue" in state:
            weight, new["residue"] = split(ops, weight)
        return weight, new


def adamw(optimizer: Optimizer, ops: Ops, grad: Tensor, state: State, count: Any) -> tuple[Tensor, State]:
    beta1, beta2 = optimizer.beta1, optimizer.beta2
    mean = beta1 * state["mean"] + (1 - beta1) * grad
    square = beta2 * state["square"] + (1 - beta2) * grad * grad
    direction = mean / (1 - beta1**count) / (ops.xp.sqrt(square / (1 - beta2**count)) + EPS)
    return direction, {"mean": mean, "square": square}


def muon(optimizer: Optimizer, ops: Ops, grad: Tensor, state: State, count: Any) -> tuple[Tensor, State]:
    momentum = MOMENTUM * state["momentum"] + grad
    # An orthogonal matrix has entries of size 1/sqrt(longer side); AdamW's updates have about 0.2.
    scale = 0.2 * math.sqrt(max(grad.shape))
    return scale * orthogonalize(ops, grad + MOMENTUM * momentum), {"momentum": momentum}


def orthogonalize(ops: Ops, matrix: Tensor) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = ops.cast(matrix / (ops.xp.sqrt((matrix * matrix).sum()) + 1e-20), ops.fast)
    x = x.T if tall else x  # so that x @ x.T is the smaller square
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = ops.matmul(x, x.T)
        x = a * x + ops.matmul(b * gram + c * ops.matmul(gram, gram), x)
    return ops.cast(x.T if tall else x, matrix.dtype)


RULES = {"adamw": adamw, "muon": muon}
