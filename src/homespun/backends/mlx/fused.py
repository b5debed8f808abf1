"""MLX's fused operators and its compiler, each beside the plain operations that stand in where it is switched off."""

import math

import mlx.core as mx

from homespun.backends import fast_paths
from homespun.backends.mlx.checkpointing import Tree, is_keeping, kept, kept_with_gradient, vjp
from homespun.model.layers import Activation

NO_WINDOW = -1  # as MLX's fused attention spells it
# GELU's tanh approximation is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def on_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def gpu_uses(fast_path: str) -> bool:
    """For the paths that pay only on a GPU."""
    return on_gpu() and fast_paths.enabled(fast_path)


def rms_norm(x: mx.array, weight: mx.array | None, eps: float, offset: float = 0) -> mx.array:
    """It multiplies by `offset + weight`. Without a weight, the result has the type of `x`."""
    if weight is not None and offset:
        weight = offset + weight.astype(mx.float32)
    if fast_paths.enabled("mlx_rms_norm"):
        return mx.fast.rms_norm(x, weight, eps)
    wide = x.astype(mx.float32)
    normed = wide * mx.rsqrt(wide.square().mean(-1, keepdims=True) + eps)
    return normed.astype(x.dtype) if weight is None else normed * weight


def rope(x: mx.array, periods: mx.array, offsets: mx.array | int) -> mx.array:
    """`x` is (rows, heads, length, head_dim), and `offsets` are the first position of all rows or of each.

    `periods` are positions per radian, for each rotated pair.
    """
    if fast_paths.enabled("mlx_rope"):
        return mx.fast.rope(
            x, dims=2 * len(periods), traditional=False, base=None, scale=1.0, offset=offsets, freqs=periods
        )
    positions = mx.array(offsets).reshape(-1, 1, 1, 1) + mx.arange(x.shape[2])[:, None]
    return rotate(x, positions / periods)


def rotate(x: mx.array, angles: mx.array) -> mx.array:
    """With n angles, each of the first n features turns with the one n further on. Any others stay as they are."""
    pairs = angles.shape[-1]
    cos, sin = mx.cos(angles), mx.sin(angles)
    first, second, *rest = mx.split(x, [pairs] if 2 * pairs == x.shape[-1] else [pairs, 2 * pairs], -1)
    return mx.concatenate([first * cos - second * sin, first * sin + second * cos, *rest], -1).astype(x.dtype)


def soft_capped(x: mx.array, cap: float | None) -> mx.array:
    return cap * mx.tanh(x / cap) if cap else x


def causal_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    window: int | None,
    soft_cap: float | None = None,
    key_mask: mx.array | None = None,
) -> mx.array:
    """Of (rows, heads, length, head_dim). The queries are those of the last positions.

    With one query in each row, `key_mask` may say which keys it sees instead, as (rows, 1, 1, keys).
    """
    rows, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    if window is None or keys <= window:  # a window that hides nothing must not cost the fused backward pass
        window = NO_WINDOW
    # A CPU's exponentials are too slow to compute twice, and MLX's operator does not give out its probabilities.
    keeps_probabilities = is_keeping() and not on_gpu()
    if not soft_cap and not keeps_probabilities and fast_paths.enabled("mlx_attention"):
        if key_mask is not None:
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=key_mask)
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal", window_size=window)

    distance = mx.arange(keys - queries, keys)[:, None] - mx.arange(keys)
    visible = distance >= 0
    if window != NO_WINDOW:
        visible = visible & (distance < window)
    if key_mask is not None:
        visible = key_mask[:, None]
    grouped_q = (q * scale).reshape(rows, kv_heads, heads // kv_heads, queries, head_dim)

    def scores(q: mx.array, k: mx.array) -> mx.array:
        return soft_capped(q @ k[:, :, None].swapaxes(-1, -2), soft_cap)

    def softmax(q: mx.array, k: mx.array) -> mx.array:
        return mx.softmax(mx.where(visible, scores(q, k), -mx.inf), -1, precise=True)

    def softmax_backward(inputs: Tree, grad: mx.array, probabilities: mx.array) -> Tree:
        weighted = grad * probabilities
        return vjp(scores, inputs, weighted - probabilities * weighted.sum(-1, keepdims=True))

    if not keeps_probabilities:
        return (softmax(grouped_q, k) @ v[:, :, None]).reshape(q.shape)
    probabilities = kept_with_gradient(softmax, softmax_backward, grouped_q, k)
    return kept(mx.matmul, probabilities, v[:, :, None]).reshape(q.shape)


def gated(activation: Activation, gate: mx.array, up: mx.array) -> mx.array:
    """`activation(gate) * up`."""
    return swiglu(gate, up) if activation == "silu" else geglu(gate, up)


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    """On a CPU, compiling would cost a run of g++, and a second sigmoid would cost more than keeping the first."""
    if gpu_uses("mlx_compile"):
        return _compiled_swiglu(gate, up)
    return _swiglu(gate, up)


def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


# This is one kernel in scoring and generation. While MLX differentiates, it fuses only if the whole pass is compiled.
_compiled_swiglu = mx.custom_function(mx.compile(_swiglu, shapeless=True))


@_compiled_swiglu.vjp  # type: ignore[untyped-decorator]
def _swiglu_backward(inputs: tuple[mx.array, mx.array], grad: mx.array, output: mx.array) -> tuple[mx.array, mx.array]:
    """From the two inputs alone, where MLX's own would also keep the sigmoid and the SiLU."""
    gate, up = mx.depends(list(inputs), [grad])  # or the compiler would share those with the forward pass
    sigmoid = mx.sigmoid(gate)
    silu = gate * sigmoid
    return grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu


def geglu(gate: mx.array, up: mx.array) -> mx.array:
    if gpu_uses("mlx_compile"):
        return _compiled_geglu(gate, up)
    return _plain_geglu(gate, up)


def _geglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * _gelu_sigmoid(gate).astype(gate.dtype) * up


def _gelu_sigmoid(x: mx.array) -> mx.array:
    x = x.astype(mx.float32)  # the cube would overflow float16
    return mx.sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x.square()))


def _geglu_backward(inputs: tuple[mx.array, mx.array], grad: mx.array, output: mx.array) -> tuple[mx.array, mx.array]:
    """From the two inputs alone, where MLX's own would keep five more arrays of their size."""
    gate, up = mx.depends(list(inputs), [grad])
    x = gate.astype(mx.float32)
    sigmoid = _gelu_sigmoid(x)
    gelu = x * sigmoid
    slope = sigmoid + gelu * (1 - sigmoid) * (GELU_LINEAR + 3 * GELU_CUBIC * x.square())
    return grad * up * slope.astype(gate.dtype), grad * gelu.astype(gate.dtype)


_plain_geglu = mx.custom_function(_geglu)
_plain_geglu.vjp(_geglu_backward)
_compiled_geglu = mx.custom_function(mx.compile(_geglu, shapeless=True))
_compiled_geglu.vjp(_geglu_backward)
