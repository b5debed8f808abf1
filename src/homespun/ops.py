"""Functions for attention patterns. Like the operators, they work on the arrays of NumPy, PyTorch and MLX alike."""

import sys
from typing import Any

__all__ = ["abs", "exp", "log", "maximum", "minimum", "tanh", "where"]


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return _library(condition).where(condition, chosen, otherwise)


def minimum(one: Any, other: Any) -> Any:
    return where(one < other, one, other)


def maximum(one: Any, other: Any) -> Any:
    return where(one > other, one, other)


def abs(x: Any) -> Any:
    return _library(x).abs(x)


def exp(x: Any) -> Any:
    return _library(x).exp(x)


def log(x: Any) -> Any:
    return _library(x).log(x)


def tanh(x: Any) -> Any:
    return _library(x).tanh(x)


def _library(x: Any) -> Any:
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return sys.modules["torch"]
    if "mlx.core" in sys.modules and isinstance(x, sys.modules["mlx.core"].array):
        return sys.modules["mlx.core"]
    return sys.modules["numpy"]
