"""Triton's kernels compile for each generation of NVIDIA card, and fit it. This needs no card.

The real dispatch runs on meta tensors, and Triton is given a driver that only names a target. So Triton compiles the
very constants and specializations that a run would launch.
"""

import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from homespun.backends.torch import kernels
from homespun.backends.torch.kernels import gpu
from homespun.model.quantization import READABLE_BITS

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="interpreting")]

# KiB for one thread block, by compute capability, from the CUDA programming guide.
SHARED_MEMORY = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}
REGISTERS = 2**16  # for one thread block, on all of them
MAX_SPILL = 32  # bytes for a thread. The assembler spills a few registers by choice, to fit more threads


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def both_passes(out):
    out.backward(torch.empty_like(out))


def quantized_products(dtype, bits, tokens):
    rows, columns = 14336, 4096
    scales = meta(rows, columns // 64, dtype=torch.float16)
    codes = meta(rows, columns * bits // 8, dtype=torch.uint8)
    for count in tokens:
        kernels.quantized_linear(meta(count, columns, dtype=dtype), codes, scales, scales)


def expert_products(dtype):
    """Qwen3-30B-A3B's gate and up, for a token and for a micro-batch: quantized, trained, and an adapter's A."""
    experts, outputs, inputs = 128, 1536, 2048
    ends = meta(experts, dtype=torch.int32)
    scales = meta(experts, outputs, inputs // 64, dtype=torch.float16)
    quantized = [meta(experts, outputs, inputs // 2, dtype=torch.uint8), scales, scales]
    gpu.expert_matmul(meta(8, inputs, dtype=dtype), quantized, ends, outputs, transpose=True)
    x = meta(9000, inputs, dtype=dtype)
    for stack in (quantized, *([meta(experts, height, inputs, dtype=torch.float32)] for height in (outputs, 8))):
        y = gpu.expert_matmul(x, stack, ends, stack[0].shape[1], transpose=True)
        gpu.expert_matmul(y, stack, ends, inputs, transpose=False)
        if len(stack) == 1:
            gpu.add_expert_weight_grad(y, x, ends, stack[0])


def decode_attention(dtype, head_dim, soft_cap):
    cache = meta(16, 8, 1000, head_dim, dtype=dtype)
    indices = meta(16, dtype=torch.int64)
    gpu.decode_attention(meta(16, 32, head_dim, dtype=dtype), cache, cache, indices, indices, soft_cap)


def launch_all(dtype):
    """Each kernel, with each of its branches, at the shapes of an 8B model."""
    tokens = 2615
    quantized_products(dtype, 4, (1, 2, gpu.MAX_DECODED_TOKENS, tokens))
    expert_products(dtype)

    targets = meta(tokens, dtype=torch.int64)
    kernels.cross_entropy(meta(tokens, 262144, dtype=dtype), targets, compile=False, soft_cap=30.0)
    kernels.cross_entropy(meta(tokens, 50257, dtype=dtype), targets, compile=False)

    residual = meta(tokens, 4096, dtype=torch.float32).requires_grad_()
    both_passes(kernels.rms_norm(residual, meta(4096, dtype=torch.float32), 1e-5, dtype))
    q = meta(tokens, 48, 128, dtype=dtype)[:, :32].requires_grad_()
    both_passes(kernels.rms_norm(q, meta(128, dtype=torch.float32).requires_grad_(), 1e-5, dtype))
    table = meta(tokens, 1, 128, dtype=dtype)
    both_passes(kernels.apply_rope(q, table, table))
    for activation in ("silu", "gelu_tanh"):
        both_passes(kernels.fused_glu(meta(tokens, 2 * 14336, dtype=dtype).requires_grad_(), activation))
    decode_attention(dtype, head_dim=128, soft_cap=None)
    decode_attention(dtype, head_dim=512, soft_cap=50.0)


def launch_extremes(dtype):
    """The other widths of code, and the widest norm."""
    for bits in READABLE_BITS:
        quantized_products(dtype, bits, (1, gpu.MAX_DECODED_TOKENS, 100))
    widest = meta(100, gpu.MAX_NORM_WIDTH, dtype=torch.float32).requires_grad_()
    both_passes(kernels.rms_norm(widest, meta(gpu.MAX_NORM_WIDTH, dtype=torch.float32).requires_grad_(), 1e-5, dtype))


@pytest.fixture
def compile_for(monkeypatch, pytestconfig):
    """A function that makes launches compile for a card. It returns the list to which their binaries are added."""
    from triton.backends.compiler import GPUTarget

    from homespun.backends.torch.kernels import triton_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(pytestconfig.cache.mkdir("triton")))  # keyed by source and version
    binaries = []

    def compile_only(name, grid, inputs, outputs, *scalars, **fixed):
        binaries.append(getattr(triton_kernels, name).warmup(*inputs, *outputs, *scalars, grid=grid, **fixed))

    def start(capability):
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: f"sm{capability}",  # under which Triton files what it compiles
            get_current_stream=lambda device: None,
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(gpu, "launch", compile_only)
        return binaries

    return start


def assert_fits(binary, capability, tmp_path):
    assert binary.metadata.target.arch == capability
    assert binary.metadata.shared <= SHARED_MEMORY[capability] * 1024, binary.name

    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    assert registers * 32 * binary.metadata.num_warps <= REGISTERS, binary.name
    assert stack <= MAX_SPILL, f"{binary.name} spills registers"


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(75, torch.float16), (75, torch.float32), *((capability, torch.bfloat16) for capability in (86, 89, 90, 120))],
    ids=str,
)
def test_every_kernel_compiles_and_fits(capability, dtype, compile_for, tmp_path):
    from homespun.backends.torch.kernels import triton_kernels

    binaries = compile_for(capability)
    launch_all(dtype)
    written = {name for name, value in vars(triton_kernels).items() if isinstance(value, triton.JITFunction)}
    assert {binary.name for binary in binaries} == {name for name in written if not name.startswith("_")}
    for binary in binaries:
        assert_fits(binary, capability, tmp_path)


@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.float16), (86, torch.bfloat16)], ids=str)
def test_the_extremes_compile_and_fit(capability, dtype, compile_for, tmp_path):
    binaries = compile_for(capability)
    launch_extremes(dtype)
    assert len(binaries) == 3 * len(READABLE_BITS) + 2
    for binary in binaries:
        assert_fits(binary, capability, tmp_path)
