"""The kernels and compilers that are faster than plain operators, and the switch for each.

Every fast path has a plain twin that computes the same thing. The code that chooses between the two asks `enabled`.
A path that fails its self-test on a device is listed in `Device.disabled`, which the planner and the engine follow.
"""

from collections.abc import Callable, Iterable

# Each path's name, and what users are told that it is.
FAST_PATHS = {
    # Both back ends.
    "shared_prefixes": "computing a prompt once for all its answers",
    "overlap": "sending gradients during the backward pass",  # in a cluster on MLX's ring
    # PyTorch on any device.
    "compile": "torch.compile",
    "fused_adamw": "PyTorch's fused AdamW",
    "stacked_muon": "Muon on stacks of matrices",  # on a GPU
    # PyTorch on a CPU.
    "cpu_kernels": "Homespun's C++ kernels",
    "onednn": "oneDNN's matrix products",
    # PyTorch on CPUs and NVIDIA GPUs.
    "fused_linear": "the fused products of projections and their adapters",
    # PyTorch on NVIDIA GPUs.
    "grouped_mm": "PyTorch's grouped matrix product",
    "async_copies": "copies to and from pinned memory on a second stream",  # for offloading
    # Attention on NVIDIA GPUs.
    "flash_attention": "flash attention",
    "varlen_attention": "flash attention over packed sequences",
    "efficient_varlen_attention": "memory-efficient attention over packed sequences",
    "flex_attention": "flex attention",
    # Triton.
    "triton_dequantize": "the Triton kernel that dequantizes weights",
    "triton_quantized_matmul": "the Triton kernel that decodes from quantized weights",
    "triton_cross_entropy": "the Triton kernel for the loss",
    "triton_rms_norm": "the Triton kernels for RMSNorm",
    "triton_swiglu": "the Triton kernels for SwiGLU",
    "triton_rope": "the Triton kernel for rotary positions",
    "triton_decode_attention": "the Triton kernel for attention over a KV cache",
    "triton_experts": "the Triton kernels for experts",
    "fla_gated_delta": "fla-core's kernels for gated delta layers",
    # MLX.
    "mlx_compile": "mx.compile",
    "mlx_attention": "MLX's fused attention",
    "mlx_rms_norm": "MLX's fused RMS norm",
    "mlx_rope": "MLX's fused rotary positions",
    "mlx_cross_entropy": "MLX's fused cross entropy",
    "mlx_quantized_matmul": "MLX's quantized matrix product",
    "mlx_gated_delta": "MLX's kernel for the gated delta rule",
    "mlx_conv": "MLX's depthwise convolution",
    "mlx_sorted_experts": "MLX's products for tokens that are sorted by expert",
}

COMPILERS = ("compile", "mlx_compile")  # the paths that `ExecutionConfig.compile` asks for

_disabled: frozenset[str] = frozenset()  # a process computes on one device at a time
_listener: Callable[[str], None] | None = None


def enabled(name: str) -> bool:
    """Ask this last, once everything else says that the path applies."""
    assert name in FAST_PATHS, name
    if _listener is not None:
        _listener(name)
    return name not in _disabled


def set_disabled(names: Iterable[str]) -> None:
    global _disabled
    _disabled = frozenset(names)


def set_listener(listener: Callable[[str], None]) -> None:
    """`listener` gets every name that is asked from now on. So the self-test learns which paths a model reaches."""
    global _listener
    _listener = listener
