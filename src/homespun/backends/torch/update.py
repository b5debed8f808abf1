"""Applying the update rules to PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from homespun.backends.torch.matmul import matmul
from homespun.model.network import Spec
from homespun.optim.rules import EPS, Ops, Optimizer, Rates


class Updater:
    """The gradients and optimizer state of the trained weights."""

    def __init__(self, optimizer: Optimizer, specs: dict[str, Spec], device: torch.device, dtype: torch.dtype) -> None:
        self.optimizer, self.specs, self.device = optimizer, specs, device
        # Newton-Schulz tolerates bfloat16's rounding, but would underflow float16's range.
        self.ops = Ops(torch, Tensor.to, matmul, dtype if dtype == torch.bfloat16 else torch.float32)
        # One buffer for all gradients: zeroing it and taking its norm are then one kernel each.
        self.flat = torch.zeros(sum(spec.size for spec in specs.values()), device=device)
        pieces = self.flat.split([spec.size for spec in specs.values()])
        self.grads = {name: piece.view(specs[name].dims) for name, piece in zip(specs, pieces, strict=True)}
        self.state = {
            name: {
                slot: torch.zeros(dims, dtype=getattr(torch, kind), device=device)
                for slot, (dims, kind) in optimizer.state(spec).items()
            }
            for name, spec in specs.items()
        }

    def norm(self) -> Tensor:
        # In pieces, because the CPU kernel's single running sum loses digits over millions of values.
        return torch.stack(torch._foreach_norm(self.flat.split(2**16 if self.flat.is_cpu else 2**30))).norm()

    @torch.no_grad()
    def apply(self, weights: dict[str, Tensor], rates: Rates, compiled: Callable[[Any], Any]) -> None:
        as_arrays = Rates(*(torch.full((), float(rate), device=self.device) for rate in rates))
        # On a CPU the rules that are left are all matmul, and compiling them would gain nothing.
        update = self.optimizer.update if self.flat.is_cpu else compiled(self.optimizer.update)
        fused: dict[float, list[str]] = {}
        for name, spec in self.specs.items():
            if self.optimizer.rule(spec) == "adamw":
                fused.setdefault(self.optimizer.decay(spec), []).append(name)
                continue
            state = self.state[name]
            weight, new_state = update(self.ops, spec, weights[name].detach(), self.grads[name], state, as_arrays)
            torch._foreach_copy_([weights[name], *state.values()], [weight, *(new_state[slot] for slot in state)])
        for decay, names in fused.items():
            self._fused_adamw([weights[name] for name in names], names, decay, rates, as_arrays.count)

    def _fused_adamw(self, weights: list[Tensor], names: list[str], decay: float, rates: Rates, count: Tensor) -> None:
        """PyTorch's kernel stands in for the rule: it updates in place, with no temporaries."""
        grads = [self.grads[name] for name in names]
        if rates.grad_scale != 1:
            torch._foreach_mul_(grads, rates.grad_scale)
        means, squares = ([self.state[name][slot] for name in names] for slot in ("mean", "square"))
        torch._fused_adamw_(
            *(weights, grads, means, squares, [], [count] * len(names)),
            lr=rates.lr,
            beta1=self.optimizer.beta1,
            beta2=self.optimizer.beta2,
            weight_decay=decay,
            eps=EPS,
            amsgrad=False,
            maximize=False,
        )
