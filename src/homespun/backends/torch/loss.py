"""Cross entropy a chunk of positions at a time, so that the full logits never exist."""

from collections.abc import Callable

import torch
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.compiling import any_length, compiled
from homespun.backends.torch.matmul import add_product, matmul

Softmax = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def softmax_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's loss, and its gradient by the logits."""
    log_p = torch.log_softmax(logits, -1, dtype=torch.float32)
    loss = -log_p.gather(1, targets[:, None])
    p = log_p.exp_()
    if torch.compiler.is_compiling():  # a comparison fuses into the same loop, where a scatter would not
        p = p - (torch.arange(p.shape[1], device=p.device) == targets[:, None]).float()
    else:
        p.scatter_add_(1, targets[:, None], p.new_full((len(p), 1), -1.0))
    return loss, p.to(logits.dtype)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def softmax_for(hidden: Tensor, compile: bool) -> Softmax:
    if kernels.serves(hidden):
        return kernels.cross_entropy
    return _compiled_softmax if compile else softmax_loss


def _compiled_softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    any_length(logits, targets)  # the last chunk is shorter
    return compiled(softmax_loss)(logits, targets)


def chunked_loss(
    hidden: Tensor,
    head: Tensor,
    head_grad: Tensor | None,
    targets: Tensor,
    scales: Tensor,
    chunk: int,
    softmax: Softmax,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss, and the gradient by `hidden` of the loss weighted by `scales`. The head's goes to `head_grad`.

    Each chunk's gradient is taken while its logits are at hand, so they are neither kept nor computed twice.
    A scale of 0 marks padding.
    """
    total = hidden.new_zeros((), dtype=torch.float32)
    grads = []
    for h, target, scale in zip(hidden.split(chunk), targets.split(chunk), scales[:, None].split(chunk), strict=True):
        if head_grad is not None and not cap and kernels.is_narrow(head):
            loss, grad = kernels.narrow_head(h, head, head_grad, target, scale)
        else:
            logits = capped(matmul(h, head.T), cap)
            slope = 1 - (logits / cap) ** 2 if cap else None
            loss, grad_logits = softmax(logits, target)
            grad_logits = grad_logits if slope is None else grad_logits.mul_(slope)
            grad = (matmul(grad_logits, head) * scale).to(h.dtype)
            if head_grad is not None:
                add_product(head_grad, grad_logits.T, (h * scale).to(h.dtype))
            del logits, slope, grad_logits  # before the next chunk's logits are made
        total += (loss * (scale != 0)).sum()
        grads.append(grad)
    return total, torch.cat(grads)


def chunked_scores(hidden: Tensor, head: Tensor, targets: Tensor, chunk: int, cap: float | None = None) -> Tensor:
    """Two rows: each position's loss, and 1 where its target is the likeliest token."""
    scores = []
    for h, target in zip(hidden.split(chunk), targets[:, None].split(chunk), strict=True):
        log_p = torch.log_softmax(capped(matmul(h, head.T), cap), -1, dtype=torch.float32)
        chosen = log_p.gather(1, target)[:, 0]
        scores.append(torch.stack([-chosen, (chosen >= log_p.amax(-1)).float()]))
        del log_p
    return torch.cat(scores, 1)
