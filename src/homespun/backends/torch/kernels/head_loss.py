"""The output head's product and its loss, for one chunk of positions. A CPU has kernels that do both at once."""

import torch
from torch import Tensor

from homespun.backends.torch import kernels
from homespun.backends.torch.kernels import cpu, plain


def log_probs(hidden: Tensor, head: Tensor, soft_cap: float | None) -> Tensor:
    """(positions, vocab_size) in float32."""
    return torch.log_softmax(plain.soft_cap_(kernels.matmul(hidden, head.T), soft_cap), -1, dtype=torch.float32)


def linear_scores(
    hidden: Tensor, head: Tensor, own: Tensor, soft_ids: Tensor | None, soft_cap: float | None
) -> tuple[Tensor, Tensor]:
    """The losses of `soft_ids`, or else of each position's `own` target, and whether that is the likeliest token.

    The ids and the losses are (positions, targets of each). A tie is no hit, or a model that gives every token the same
    logit would be always right.
    """
    if soft_ids is None and kernels.has_cpu_kernels(hidden.device, hidden.dtype):
        return cpu.score(kernels.matmul(hidden, head.T), own, soft_cap)
    by_token = log_probs(hidden, head, soft_cap)
    losses = -by_token.gather(1, own if soft_ids is None else soft_ids)
    own_log_probs = by_token.gather(1, own)[:, 0]
    return losses, own_log_probs > by_token.scatter_(1, own, -torch.inf).amax(-1)


def linear_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    head_grad: Tensor | None,
    targets: Tensor,
    scales: Tensor,
    soft_cap: float | None,
    compile: bool,
) -> tuple[Tensor, Tensor]:
    """Each position's loss under the logits `hidden @ head.T`, and the gradient of `sum(scales * losses)` by `hidden`.

    The gradient by `head` is added to `head_grad`. The losses and `scales` are (positions, 1).
    """
    is_narrow = not soft_cap and cpu.is_narrow(head) and not kernels.uses_triton("triton_cross_entropy", head)
    if head_grad is not None and is_narrow and kernels.has_cpu_kernels(head.device, head.dtype):
        return cpu.narrow_head(hidden, head, head_grad, targets, scales)

    losses, grad_logits = kernels.cross_entropy(kernels.matmul(hidden, head.T), targets, compile, soft_cap)
    return losses, _through_head(grad_logits, scales, hidden, head, head_grad)


def linear_soft_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    head_grad: Tensor | None,
    targets: Tensor,
    scales: Tensor,
    soft_cap: float | None,
    compile: bool,
) -> tuple[Tensor, Tensor]:
    """`linear_cross_entropy` where the targets, their scales and their losses are (positions, k)."""
    logits = kernels.matmul(hidden, head.T)
    target_logits = plain.soft_cap_(logits.gather(1, targets).float(), soft_cap)
    first_losses, grad_logits = kernels.cross_entropy(logits, targets[:, 0].contiguous(), compile, soft_cap)
    losses = first_losses + (target_logits[:, :1] - target_logits)

    # The gradient is the probabilities times the sum of the scales, less each target's own scale. Those differences
    # are taken in float32, since they are small where the model agrees with its targets.
    shares, sizes = plain.normalized(scales)
    total = shares.sum(1, keepdim=True)
    at_targets = total * torch.exp(-losses) - shares
    if soft_cap:
        at_targets *= plain.cap_slope(target_logits, soft_cap)
    grad_logits.mul_(total).scatter_(1, targets, at_targets.to(grad_logits.dtype))
    return losses, _through_head(grad_logits, sizes, hidden, head, head_grad)


def _through_head(
    grad_logits: Tensor, scales: Tensor, hidden: Tensor, head: Tensor, head_grad: Tensor | None
) -> Tensor:
    """The scales multiply the narrow side of each product, which is cheaper than scaling the logits' gradient."""
    grad_hidden = (kernels.matmul(grad_logits, head) * scales).to(hidden.dtype)
    if head_grad is not None:
        kernels.add_product(head_grad, grad_logits.T, (hidden * scales).to(hidden.dtype))
    return grad_hidden
