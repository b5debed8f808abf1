"""Which kernel computes, what a quantized product keeps and moves, and dequantizing in plain PyTorch."""

import subprocess
import sys

import pytest
import torch
from counting import Counter

from homespun.backends import fast_paths
from homespun.backends.torch import kernels
from homespun.backends.torch.kernels import onednn, plain, triton_launch
from homespun.model import quantization

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda), pytest.param("mps", marks=pytest.mark.metal)]


@pytest.fixture
def disable():
    yield lambda *names: fast_paths.set_disabled(names)
    fast_paths.set_disabled(())


def random_parts(rows, columns, bits=4, group=64, device="cpu"):
    codes = torch.randint(256, (rows, columns * bits // 8), dtype=torch.uint8, device=device)
    scales, biases = (torch.randn(rows, columns // group, device=device).half() for _ in range(2))
    return codes, scales, biases


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", quantization.READABLE_BITS)
def test_the_twin_gives_exactly_the_weights_that_export_merges_onto(bits, device, monkeypatch):
    for slab in ("CPU_SLAB", "MPS_SLAB", "GPU_SLAB"):
        monkeypatch.setattr(plain, slab, 1000)
    parts = random_parts(11, 192, bits, group=32)
    arrays = {name: part.numpy() for name, part in zip(quantization.PARTS, parts, strict=True)}
    expected = torch.from_numpy(quantization.dequantize(arrays, quantization.QuantConfig(bits, 32)))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        buffer = torch.zeros(13, 200, dtype=dtype, device=device)
        plain.dequantize(*(part.to(device) for part in parts), buffer[1:-1, 4:-4])
        assert torch.equal(buffer.cpu(), torch.nn.functional.pad(expected.to(dtype), (4, 4, 1, 1)))


@pytest.mark.parametrize("columns", [slice(None), slice(64, None)], ids=["rows", "rows and columns"])
def test_dequantize_fills_a_slice(columns):
    buffer = torch.zeros(9, 128)
    out = buffer[2:7, columns]
    parts = random_parts(*out.shape)
    assert kernels.dequantize(*parts, out.shape[1], torch.float32, out=out) is out
    assert torch.equal(out, kernels.dequantize(*parts, out.shape[1], torch.float32))
    assert buffer.count_nonzero() == out.count_nonzero()


@pytest.mark.parametrize(("disabled", "moved", "scratch"), [((), 2.6, 0), (("triton_dequantize",), 4.9, 80e6)])
def test_bytes_that_dequantizing_a_head_moves_and_holds(disabled, moved, scratch, disable):
    disable(*disabled)
    rows, columns = 128256, 4096
    parts = random_parts(rows, columns, device="meta")
    with Counter() as counter, counter.phase() as counts:
        kernels.dequantize(*parts, columns, torch.bfloat16)
    weights = rows * columns
    assert 2.5 * weights < counts.traffic <= moved * weights
    assert 2 * weights <= counts.peak <= 2 * weights + scratch


def test_decoding_reads_only_the_codes():
    parts = random_parts(4096, 4096, device="meta")
    for tokens, kernel in [(1, "triton_quantized_matvec"), (32, "triton_quantized_matmul")]:
        x = torch.empty(tokens, 4096, dtype=torch.bfloat16, device="meta")
        with Counter() as counter, counter.phase() as counts:
            kernels.quantized_linear(x, *parts)
        assert [name for name in counts.calls.elements() if name != "new_empty"] == [kernel]
        assert counts.traffic + counts.matmul_traffic < 0.6 * 4096**2


def test_the_opaque_product_is_a_sound_operator():
    x = torch.randn(5, 64, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    parts = random_parts(7, 64)
    torch.library.opcheck(torch.ops.homespun.quantized_linear, (x, *parts), test_utils=checks)
    torch.library.opcheck(
        torch.ops.homespun.quantized_linear_backward, (torch.randn(5, 7), *parts, 64), test_utils=checks
    )


def test_a_compiled_product_keeps_no_dequantized_matrix():
    from functorch.compile import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    def inductor_without_codegen(graph, inputs):
        """Inductor's own passes and partitioner, which decide what the forward pass keeps."""
        return compile_fx(graph, inputs, inner_compile=lambda part, *args, **kwargs: make_boxed_func(part.forward))

    def transparent(x, codes, scales, biases):
        levels = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, -1)
        return x @ (levels * scales.float()[..., None] + biases[..., None]).flatten(1).T

    def run(product):
        """The output, the input's gradient, and the bytes that were kept between the passes."""
        kept = []
        inputs = x.clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
            out = product(inputs, *parts)
        return out, torch.autograd.grad(out, inputs, grad)[0], sum(kept)

    parts = random_parts(96, 128)
    x, grad = torch.randn(40, 128), torch.randn(40, 96)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        *expected, kept_if_transparent = run(torch.compile(transparent, backend=inductor_without_codegen))
        compiled = torch.compile(kernels.quantized_linear, backend=inductor_without_codegen, fullgraph=True)
        assert kept_if_transparent >= 96 * 128 * 4
        for product in (kernels.quantized_linear, compiled):
            *actual, kept = run(product)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
            assert kept == sum(part.nbytes for part in parts)


def test_the_cpus_fast_paths_can_be_switched_off(disable, monkeypatch):
    monkeypatch.setattr(kernels, "library", object)
    monkeypatch.setattr(onednn, "PREFER_ONEDNN", True)
    a = torch.zeros(64, 64)
    for disabled in ((), ("cpu_kernels",), ("onednn",)):
        disable(*disabled)
        assert kernels.has_cpu_kernels(a.device, a.dtype) == ("cpu_kernels" not in disabled)
        assert onednn.is_faster(a, a) == ("onednn" not in disabled)


# test_experts.py turns off the kernels for experts.
@pytest.mark.parametrize(
    "path", [name for name in fast_paths.FAST_PATHS if name.startswith("triton_") and name != "triton_experts"]
)
def test_each_triton_path_has_a_switch_of_its_own(path, disable):
    def launched():
        x = torch.empty(4, 64, device="meta")
        heads = x.view(4, 1, 64)
        indices = torch.empty(4, dtype=torch.int64, device="meta")
        rows = kernels.sdpa.CachedRows(slice(4), indices, indices, longest=1)
        with Counter() as counter, counter.phase() as counts:
            kernels.dequantize(*random_parts(8, 64, device="meta"), 64, x.dtype)
            kernels.quantized_linear(x, *random_parts(8, 64, device="meta"))
            kernels.cross_entropy(x, torch.empty(4, dtype=torch.int64, device="meta"), compile=False)
            kernels.rms_norm(x, x[0], 1e-5, x.dtype)
            kernels.fused_glu(x, "silu")
            kernels.apply_rope(heads, heads, heads)
            kernels.decode_attention(heads, heads[:, None], heads[:, None], rows, soft_cap=None)
        return {name for name in counts.calls if name.startswith("triton_")}

    with_all = launched()
    disable(path)
    assert with_all - launched() == {path}


@pytest.mark.parametrize(("capability", "says"), [((6, 1), ""), ((8, 6), "without Triton's kernels")])
def test_a_card_without_a_working_triton_gets_the_twins(capability, says, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(triton_launch, "_supports", triton_launch._supports.__wrapped__)
    monkeypatch.setattr(triton_launch.log, "handlers", [caplog.handler])
    with caplog.at_level("INFO", triton_launch.log.name):
        assert not triton_launch.has_triton(torch.device("cuda:0"))
    assert says in caplog.text if says else not caplog.text


def test_a_cpu_never_imports_triton():
    program = """
import sys, torch
from homespun.backends.torch import kernels
x = torch.randn(4, 64, requires_grad=True)
codes, scales = torch.zeros(8, 32, dtype=torch.uint8), torch.ones(8, 1)
normed = kernels.rms_norm(x, x[0], 1e-5, x.dtype)
kernels.fused_glu(kernels.quantized_linear(normed, codes, scales, scales), "silu").sum().backward()
kernels.cross_entropy(x.detach(), torch.zeros(4, dtype=torch.int64), compile=False)
assert "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
