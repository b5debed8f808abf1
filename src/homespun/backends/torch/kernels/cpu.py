"""Building the C++ kernels, and calling those of cpu.cpp on PyTorch tensors."""

import ctypes
import logging
import os
import subprocess
import sys
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from homespun.backends.torch.shared_prefixes import SharedPrefixes
from homespun.hardware.devices import processor
from homespun.storage.cache import cached
from homespun.units import round_up

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
HEADERS = ("cpu_vectors.h", "cpu_tiles.h")
FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
TILE = 64  # a multiple of cpu_vectors.h's KEYS and QUERIES on every processor
NARROW_WIDTH = 256  # the widest head that `narrow_head` takes (tuned)
IS_BFLOAT = {torch.float32: False, torch.bfloat16: True}  # the kernels know no other type
NO_WINDOW = 2**30  # longer than any sequence, and safe to add to in an int32


@cache
def library(file_name: str = "cpu.cpp", more_flags: tuple[str, ...] = ()) -> Any:
    """This file's kernels, or None where they cannot be built. They are built once for each processor."""
    if sys.platform != "linux":  # elsewhere a second OpenMP runtime would load beside PyTorch's
        return None
    compiler = os.environ.get("CXX", "g++")
    source = FOLDER / file_name

    def build(folder: Path) -> None:
        command = [compiler, *FLAGS, str(source), *more_flags, "-o", str(folder / "kernels.so")]
        subprocess.run(command, check=True, capture_output=True, start_new_session=True)

    try:
        texts = [(FOLDER / name).read_text(encoding="utf-8") for name in (file_name, *HEADERS)]
        key = (texts, compiler, FLAGS + more_flags, processor())
        return ctypes.CDLL(str(cached("kernels", key, build) / "kernels.so"))
    except (OSError, subprocess.CalledProcessError):
        log.info(
            "No working C++ compiler (%s) was found. With one, training on a CPU is up to twice as fast.", compiler
        )
        return None


def cross_entropy(logits: Tensor, targets: Tensor, soft_cap: float | None = None) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient by the logits before their soft cap, which overwrites them."""
    logits = logits.contiguous()
    return _losses(logits, targets, None, soft_cap), logits


def score(logits: Tensor, targets: Tensor, soft_cap: float | None) -> tuple[Tensor, Tensor]:
    """Each row's loss, and a 1 where its target alone has the highest logit."""
    hits = torch.empty(len(logits))
    return _losses(logits.contiguous(), targets, hits, soft_cap), hits


def _losses(logits: Tensor, targets: Tensor, hits: Tensor | None, soft_cap: float | None) -> Tensor:
    losses = torch.empty(len(logits), 1)
    cap = float(soft_cap or 0)
    call("cross_entropy", logits, targets.contiguous(), losses, hits, *logits.shape, cap, IS_BFLOAT[logits.dtype])
    return losses


def is_narrow(head: Tensor) -> bool:
    """Whether `narrow_head` takes this (vocab_size, width) matrix."""
    vocab_size, width = head.shape
    fills_tiles = vocab_size % TILE == 0 and width % TILE == 0
    return head.dtype == torch.float32 and width <= NARROW_WIDTH and fills_tiles


def narrow_head(
    hidden: Tensor, head: Tensor, head_grad: Tensor, targets: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient by `hidden`, weighted by `scales`. Adds the head's gradient to `head_grad`."""
    hidden, head, targets, scales = (x.contiguous() for x in (hidden, head, targets, scales))
    rows = len(hidden)
    vocab_size, width = head.shape
    scratch = torch.empty(round_up(rows, TILE), vocab_size)
    losses = torch.empty(rows, 1)
    grad = torch.empty(hidden.shape)
    call("narrow_head", hidden, head, targets, scales, scratch, losses, grad, head_grad, rows, vocab_size, width)
    return losses, grad


def dequantize(codes: Tensor, scales: Tensor, biases: Tensor, out: Tensor) -> None:
    """For 4 or 8 bits, and a contiguous `out`."""
    columns = out.shape[1]
    bits = codes.shape[1] * 8 // columns
    group_size = columns // scales.shape[1]
    codes, scales, biases = (x.contiguous() for x in (codes, scales.float(), biases.float()))
    call("dequantize", codes, scales, biases, out, scales.numel(), group_size, bits, out.dtype == torch.bfloat16)


class _Matrix(ctypes.Structure):
    """`struct Matrix` in cpu_vectors.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("row_stride", "column_stride")),
        *((name, ctypes.c_int32) for name in ("rows", "columns", "bfloat")),
    )


def matrix(x: Tensor) -> _Matrix:
    """The last two axes of `x`, which must outlive the result."""
    return _Matrix(x.data_ptr(), *x.stride()[-2:], *x.shape[-2:], IS_BFLOAT[x.dtype])


def call(kernel: str, *arguments: object, source: str | None = None) -> None:
    """Tensors are passed as pointers, and floats as float32. Every kernel takes the number of threads last."""
    function = getattr(library(source) if source else library(), kernel)
    function(*map(_c_argument, arguments), torch.get_num_threads())


def _c_argument(x: object) -> object:
    if isinstance(x, float):
        return ctypes.c_float(x)
    return ctypes.c_void_p(x.data_ptr()) if isinstance(x, Tensor) else x


class Attention(torch.autograd.Function):
    """Causal attention within each sequence, on (tokens, heads, head_dim). It reads shared prefixes where they lie."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: tuple[int, ...],
        window: int | None,
        shared: SharedPrefixes | None = None,
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        log_sums = torch.empty(q.shape[1], sum(lengths))
        ctx.sequences = lengths, window, shared
        problem = _attention_problem(q, k, v, out, log_sums, lengths, window, shared)
        library().attention(ctypes.byref(problem))
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        q, k, v, out, log_sums = ctx.saved_tensors
        lengths, window, shared = ctx.sequences
        grad = grad.contiguous()
        grad_q = torch.empty_like(q)
        problem = _attention_problem(q, k, v, out, log_sums, lengths, window, shared)
        # A key's gradient is written once for each sequence and each thread's heads, so that no two share a sum.
        writers = problem.heads // problem.together
        grad_k, grad_v = (q.new_empty(log_sums.shape[1], writers, problem.dim) for _ in range(2))
        problem.grad_out = grad.data_ptr()
        problem.grad_q = grad_q.data_ptr()
        problem.grad_k = grad_k.data_ptr()
        problem.grad_v = grad_v.data_ptr()
        library().attention(ctypes.byref(problem))
        kv_heads = k.shape[1]
        if kv_heads < writers:
            grad_k = grad_k.unflatten(1, (kv_heads, -1)).sum(2)
            grad_v = grad_v.unflatten(1, (kv_heads, -1)).sum(2)
        if shared:
            grad_k = shared.sum_repeats(grad_k)
            grad_v = shared.sum_repeats(grad_v)
        return grad_q, grad_k, grad_v, None, None, None


# The fields of `struct Problem` in cpu.cpp, in its order.
_POINTERS = ("q", "k", "v", "out", "grad_out", "grad_q", "grad_k", "grad_v", "log_sums", "starts", "skip", "rows")
_INTEGERS = ("together", "sequences", "heads", "kv_heads", "dim", "window", "bfloat", "threads")


class _Problem(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in _POINTERS] + [(name, ctypes.c_int32) for name in _INTEGERS]


def _attention_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    lengths: tuple[int, ...],
    window: int | None,
    shared: SharedPrefixes | None,
) -> _Problem:
    heads, kv_heads, threads = q.shape[1], k.shape[1], torch.get_num_threads()
    # The heads that share keys go together, so that those are packed once, unless that would leave threads idle.
    work = [length * length for length in lengths]
    is_enough_work = kv_heads * sum(work) >= 2 * (threads - 1) * max(work, default=0)
    starts = (ctypes.c_int32 * (len(lengths) + 1))(0, *accumulate(lengths))
    return _Problem(
        q=q.data_ptr(),
        k=k.data_ptr(),
        v=v.data_ptr(),
        out=out.data_ptr(),
        log_sums=log_sums.data_ptr(),
        starts=ctypes.cast(starts, ctypes.c_void_p),  # which keeps them alive
        skip=shared.lengths.ctypes.data if shared else None,
        rows=shared.inverse.data_ptr() if shared else None,
        together=heads // kv_heads if is_enough_work else 1,
        sequences=len(lengths),
        heads=heads,
        kv_heads=kv_heads,
        dim=q.shape[2],
        window=window or NO_WINDOW,
        bfloat=q.dtype == torch.bfloat16,
        threads=threads,
    )
