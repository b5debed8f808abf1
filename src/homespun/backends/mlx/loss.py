"""Cross entropy a chunk of positions at a time, so that the full logits never exist."""

import mlx.core as mx


def capped(logits: mx.array, cap: float | None) -> mx.array:
    logits = logits.astype(mx.float32)
    return cap * mx.tanh(logits / cap) if cap else logits


def chunked_loss(
    hidden: mx.array,
    head: mx.array,
    head_grad: mx.array | None,
    targets: mx.array,
    scales: mx.array,
    chunk: int,
    cap: float | None = None,
) -> tuple[mx.array, mx.array, mx.array | None]:
    """The summed loss; then, weighted by `scales`, its gradient by `hidden`, and `head_grad` plus the head's.

    Each chunk's gradient is taken while its logits are at hand. A scale of 0 marks padding.
    """
    total = mx.zeros(())
    grads: list[mx.array] = []
    for start in range(0, len(hidden), chunk):
        h, target, scale = (x[start : start + chunk] for x in (hidden, targets[:, None], scales[:, None]))
        # Evaluation is lazy: unchained, the chunks would be started together and all their logits held at once.
        h = mx.depends(h, [total, *grads[-1:], *([] if head_grad is None else [head_grad])])
        logits = capped(h @ head.T, cap)
        top = logits.max(-1, keepdims=True)
        chosen = mx.take_along_axis(logits, target, -1)
        odds = mx.exp(mx.depends(logits, [chosen]) - top)
        mass = odds.sum(-1, keepdims=True)
        total = total + ((mx.log(mass) + top - chosen) * (scale != 0)).sum()
        grad_logits = (odds / mass).at[mx.arange(len(h)), target[:, 0]].add(-1)
        grad_logits = (grad_logits * (1 - (logits / cap) ** 2) if cap else grad_logits).astype(h.dtype)
        grads.append(((grad_logits @ head) * scale).astype(h.dtype))
        if head_grad is not None:
            head_grad = head_grad + grad_logits.T @ (h * scale).astype(h.dtype)
    return total, mx.concatenate(grads), head_grad


def chunked_scores(
    hidden: mx.array, head: mx.array, targets: mx.array, chunk: int, cap: float | None = None
) -> mx.array:
    """Two rows: each position's loss, and 1 where its target is the likeliest token."""
    scores = []
    for start in range(0, len(hidden), chunk):
        logits = capped(hidden[start : start + chunk] @ head.T, cap)
        chosen = mx.take_along_axis(logits, targets[start : start + chunk, None], -1)[:, 0]
        scores.append(mx.stack([mx.logsumexp(logits, -1) - chosen, chosen >= logits.max(-1)]))
        del logits, chosen
        mx.eval(scores[-1])
    return mx.concatenate(scores, 1)
