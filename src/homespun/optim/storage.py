"""Leaner ways to store weights and optimizer state. Updates are always computed in float32."""

from collections.abc import Callable
from typing import Any, NamedTuple

Tensor = Any
State = dict[str, Tensor]
GOLDEN = 0.6180339887


class Ops(NamedTuple):
    """The few operations that the frameworks spell differently."""

    xp: Any  # the module, for functions that they spell alike
    cast: Callable[[Tensor, Any], Tensor]
    matmul: Callable[[Tensor, Tensor], Tensor]
    addmm: Callable[..., Tensor]  # beta * first + alpha * second @ third
    amax: Callable[..., Tensor]
    fast: Any  # the type for Newton-Schulz
    in_float64: Callable[
        [Callable[[Any, Tensor], Tensor], Tensor], Tensor
    ]  # calls a function with a module and an array


def split(ops: Ops, exact: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bfloat16, and the 16 bits that it leaves out. Together they are exact, so no update is lost."""
    xp = ops.xp
    bits = exact.view(xp.int32)
    high = (bits + 0x8000) >> 16
    return ops.cast(high, xp.int16).view(xp.bfloat16), ops.cast(bits - (high << 16), xp.int16)


def join(ops: Ops, weight: Tensor, residue: Tensor) -> Tensor:
    xp = ops.xp
    return (ops.cast(weight, xp.float32).view(xp.int32) + ops.cast(residue, xp.int32)).view(xp.float32)


def encode(ops: Ops, values: Tensor, squared: bool, count: Any) -> tuple[Tensor, Tensor]:
    """Eight bits a value and a scale for each row. Taking roots first spends the codes on small values too."""
    xp = ops.xp
    roots = xp.sqrt(xp.sqrt(values) if squared else xp.abs(values))
    scale = ops.amax(roots, -1)[..., None] / (255 if squared else 127) + 1e-30
    # Rounding at a threshold that moves from step to step lets a change smaller than one code add up.
    codes = xp.floor(roots / scale + (count * GOLDEN) % 1)
    if squared:  # never 0, as it is divided by
        return ops.cast(xp.clip(codes, 1, 255), xp.uint8), scale
    return ops.cast(xp.sign(values) * xp.clip(codes, 0, 127), xp.int8), scale


def decode(ops: Ops, codes: Tensor, scale: Tensor, squared: bool) -> Tensor:
    roots = ops.cast(codes, ops.xp.float32) * scale
    values = roots * ops.xp.abs(roots)
    return values * values if squared else values
