"""Calling the kernels of triton_kernels.py on PyTorch tensors.

Tile sizes follow from shapes and types alone. Nothing is tuned at run time, so results and start-up times repeat. The
sizes are chosen to fit every card's registers and shared memory, and have not been timed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from homespun.backends.torch.kernels.triton_launch import launch
from homespun.model.layers import Activation

WORD = 8  # the codes that a kernel loads at once
MAX_DECODED_TOKENS = 32  # the product's one tile of tokens. More go to cuBLAS, after dequantizing
MIN_DOT_SIDE = 16  # Triton's limit
MAX_NORM_WIDTH = 8192  # a whole row stays in registers, and a wider one would spill
TILE = 2048  # elements for a program of four warps, in the kernels that only stream through memory
NORM_STEPS = 8  # tiles that share one partial sum of a norm's weight gradient


def reads_layout(codes: Tensor, scales: Tensor, biases: Tensor, columns: int) -> bool:
    """Whether the kernels can read this quantized matrix."""
    group_size = columns // scales.shape[1]
    word_bytes = codes.shape[1] * WORD // columns
    is_dense = codes.is_contiguous() and scales.is_contiguous() and biases.is_contiguous()
    return group_size % WORD == 0 and is_dense and codes.storage_offset() % word_bytes == 0


def dequantize(codes: Tensor, scales: Tensor, biases: Tensor, out: Tensor) -> None:
    """The rows of `out` may be strided, but not its columns."""
    rows, columns = out.shape
    tile_rows, words = 8, 64
    grid = (_tiles(rows, tile_rows), _tiles(columns, words * WORD))
    fixed = {**_layout(codes, scales, columns), "ROWS": tile_rows, "WORDS": words}
    launch("dequantize", grid, (codes, scales, biases), (out,), rows, out.stride(0), **fixed)


def quantized_matmul(x: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """`x @ matrix.T` for at most MAX_DECODED_TOKENS tokens. The matrix is dequantized in registers."""
    tokens, columns = x.shape
    assert tokens <= MAX_DECODED_TOKENS
    rows = len(codes)
    out = x.new_empty(tokens, rows)
    inputs = (x.contiguous(), codes, scales, biases)
    fixed = _layout(codes, scales, columns)
    if tokens == 1:
        fixed |= {"ROWS": 8, "WORDS": min(128, _power_of_two(columns // WORD))}
        launch("quantized_matvec", (_tiles(rows, fixed["ROWS"]),), inputs, (out,), rows, **fixed)
    elif tokens > 1:
        # Triton uses no tensor cores for float32, or on the cards that need float16. There a long tile would spill.
        words = 32 if x.dtype == torch.bfloat16 else 4
        fixed |= {"ROWS": 32, "WORDS": words, "TOKENS": max(MIN_DOT_SIDE, _power_of_two(tokens)), "num_stages": 2}
        launch("quantized_matmul", (_tiles(rows, fixed["ROWS"]),), inputs, (out,), rows, tokens, **fixed)
    return out


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, counts: Tensor, soft_cap: float | None
) -> Tensor:
    """`q` is (sequences, heads, head_dim). Each sequence sees the first `counts` tokens of its row of the cache."""
    assert keys.is_contiguous() and values.is_contiguous()
    sequences, heads, head_dim = q.shape
    _, kv_heads, capacity, _ = keys.shape
    out = q.new_empty(q.shape)
    block = _power_of_two(head_dim)
    fixed = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": head_dim, "CAP": soft_cap or 0.0}
    fixed |= {"BLOCK": block, "KEYS": max(2 * TILE // block, 1)}
    inputs = (q.contiguous(), keys, values, slots, counts)
    launch("decode_attention", (sequences * heads,), inputs, (out,), capacity, **fixed)
    return out


def expert_matmul(x: Tensor, stack: Sequence[Tensor], ends: Tensor, width: int, transpose: bool) -> Tensor:
    """Each row of `x` times its expert's matrix or the transpose of that, which gives (rows, width).

    `stack` holds the matrices, or their codes, scales and biases. `ends` has the row after each expert's last.
    """
    rows, depth = x.shape
    experts = len(ends)
    out = x.new_empty(rows, width)
    fixed = {"DEPTH": depth, "WIDTH": width, "TRANSPOSE": transpose, "BITS": 0, "GROUP": 0}
    if len(stack) == 1:
        stack = [stack[0]] * 3  # the kernel does not read the last two
    else:
        inputs = depth if transpose else width
        fixed |= {"BITS": stack[0].shape[2] * 8 // inputs, "GROUP": inputs // stack[1].shape[2]}
    side, step = _expert_tile(x.dtype)
    tile_rows = side if rows > MIN_DOT_SIDE * experts else MIN_DOT_SIDE
    fixed |= {"EXPERTS": experts, "PADDED_EXPERTS": _power_of_two(experts), "num_stages": 2}
    fixed |= {"ROWS": tile_rows, "COLUMNS": _dot_side(width, side), "STEP": _dot_side(depth, step)}
    # The host does not know how the rows divide, so it allows for a part-filled tile in every expert.
    grid = (_tiles(width, fixed["COLUMNS"]), min(rows // tile_rows + experts, rows))
    launch("expert_matmul", grid, (x.contiguous(), *stack, ends), (out,), **fixed)
    return out


def add_expert_weight_grad(grad: Tensor, x: Tensor, ends: Tensor, total: Tensor) -> None:
    """Adds `grad.T @ x`, over each expert's rows, to that expert's matrix in `total`."""
    experts, outputs, inputs = total.shape
    side, step = _expert_tile(x.dtype)
    height, width = _dot_side(outputs, side), _dot_side(inputs, side)
    fixed = {"OUTPUTS": outputs, "INPUTS": inputs, "HEIGHT": height, "WIDTH": width, "STEP": step, "num_stages": 2}
    grid = (_tiles(inputs, width), _tiles(outputs, height), experts)
    launch("expert_weight_grad", grid, (grad.contiguous(), x.contiguous(), ends), (total,), **fixed)


def _expert_tile(dtype: torch.dtype) -> tuple[int, int]:
    """The side of a tile of results, and the terms that are summed at once. Without tensor cores, more would spill."""
    return (64, 64) if dtype == torch.bfloat16 else (32, 16)


def _dot_side(size: int, longest: int) -> int:
    return min(max(_power_of_two(size), MIN_DOT_SIDE), longest)


def cross_entropy(logits: Tensor, targets: Tensor, soft_cap: float | None) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient by the logits before their soft cap, which overwrites them."""
    logits = logits.contiguous()
    rows, vocab_size = logits.shape
    losses = logits.new_empty((rows, 1), dtype=torch.float32)
    block = min(4 * TILE, _power_of_two(vocab_size))
    fixed = {"VOCAB": vocab_size, "CAP": float(soft_cap or 0), "BLOCK": block, "num_warps": _warps(block)}
    launch("cross_entropy", (rows,), (logits, targets.contiguous()), (logits, losses), **fixed)
    return losses, logits


class RmsNorm(torch.autograd.Function):
    """On (tokens, width) or (tokens, heads, width)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm(x, weight, eps, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        x, scalars, fixed = _norm_tiling(x)
        learns = ctx.needs_input_grad[1]
        steps = NORM_STEPS if learns else 1
        programs = _tiles(scalars[0], steps * fixed["ROWS"])
        grad_x = x.new_empty(x.shape)
        weight_sums = x.new_empty((programs if learns else 0, x.shape[-1]), dtype=torch.float32)
        inputs = (x, weight.contiguous(), grad.contiguous())
        fixed |= {"STEPS": steps, "WEIGHT_LEARNS": learns}
        launch("rms_norm_backward", (programs,), inputs, (grad_x, weight_sums), *scalars, float(ctx.eps), **fixed)
        return grad_x, weight_sums.sum(0) if learns else None, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    x, scalars, fixed = _norm_tiling(x)
    out = x.new_empty(x.shape, dtype=dtype)
    grid = (_tiles(scalars[0], fixed["ROWS"]),)
    launch("rms_norm", grid, (x, weight.contiguous()), (out,), *scalars, float(eps), **fixed)
    return out


def _norm_tiling(x: Tensor) -> tuple[Tensor, tuple[int, int, int], dict[str, int]]:
    """The input, the kernels' `rows`, `token_stride` and `head_stride`, and their constants."""
    x = _with_dense_rows(x)
    width = x.shape[-1]
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    block = _power_of_two(width)
    fixed = {"HEADS": heads, "WIDTH": width, "ROWS": max(1, TILE // block), "BLOCK": block, "num_warps": _warps(block)}
    return x, (len(x) * heads, x.stride(0), head_stride), fixed


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
    """`x` is (tokens, heads, head_dim), and the tables are (tokens, 1, head_dim)."""
    x = _with_dense_rows(x)
    tokens, heads, head_dim = x.shape
    out = x.new_empty(x.shape)
    rows = tokens * heads
    block = _power_of_two(head_dim // 2)
    tile_rows = max(1, TILE // (2 * block))
    inputs = (x, cos.contiguous(), sin.contiguous())
    fixed = {"HEADS": heads, "HALF": head_dim // 2, "ROWS": tile_rows, "BLOCK": block, "BACKWARD": backward}
    launch("rope", (_tiles(rows, tile_rows),), inputs, (out,), rows, x.stride(0), x.stride(1), **fixed)
    return out


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`."""
    gate, up = _with_dense_rows(gate), _with_dense_rows(up)
    out = gate.new_empty(gate.shape)
    grid, fixed = _swiglu_tiling(gate, activation)
    launch("swiglu", grid, (gate, up), (out,), gate.stride(0), up.stride(0), **fixed)
    return out


def glu_backward(
    gate: Tensor, up: Tensor, grad: Tensor, grad_gate: Tensor, grad_up: Tensor, activation: Activation
) -> None:
    gate, up = _with_dense_rows(gate), _with_dense_rows(up)
    grid, fixed = _swiglu_tiling(gate, activation)
    strides = (gate.stride(0), up.stride(0), grad_gate.stride(0))
    launch("swiglu_backward", grid, (gate, up, grad.contiguous()), (grad_gate, grad_up), *strides, **fixed)


def _swiglu_tiling(gate: Tensor, activation: Activation) -> tuple[tuple[int, int], dict[str, int]]:
    tokens, width = gate.shape
    block = min(TILE // 2, _power_of_two(width))
    return (tokens, _tiles(width, block)), {"WIDTH": width, "BLOCK": block, "GELU": activation == "gelu_tanh"}


def _layout(codes: Tensor, scales: Tensor, columns: int) -> dict[str, int]:
    return {"COLUMNS": columns, "BITS": codes.shape[1] * 8 // columns, "GROUP": columns // scales.shape[1]}


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _power_of_two(size: int) -> int:
    """The smallest that is at least `size`."""
    return 1 << (size - 1).bit_length()


def _warps(block: int) -> int:
    """As many elements for each thread as in a TILE."""
    return 4 * max(1, block // TILE)
