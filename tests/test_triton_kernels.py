"""Each Triton kernel against float64 arithmetic: on an NVIDIA GPU, and on a CPU in Triton's interpreter.

Triton decides as it is imported whether to interpret, so one test here runs the CPU's cases in a process of their own.
To run them directly: TRITON_INTERPRET=1 pytest tests/test_triton_kernels.py
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import gradients_of, reference_model

from homespun.backends import fast_paths
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch import kernels
from homespun.backends.torch.kernels import gpu, plain, sdpa
from homespun.data.batching import Batch, Example
from homespun.hardware.devices import find_device, installed
from homespun.model import quantization
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.spec import ModelSpec
from homespun.optim.rules import Optimizer

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
TRITON_PATHS = [name for name in fast_paths.FAST_PATHS if name.startswith("triton_")]
# As a share of the largest value. The interpreter truncates to bfloat16, where a GPU rounds.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

pytestmark = pytest.mark.skipif(not installed("triton"), reason="needs Triton")


@pytest.fixture(params=["cpu"] if INTERPRETING else [pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device != "cpu" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    return request.param


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run."""
    names = []
    launch = gpu.launch

    def recording_launch(name, *args, **fixed):
        names.append(name)
        launch(name, *args, **fixed)

    monkeypatch.setattr(gpu, "launch", recording_launch)
    return names


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=TOLERANCE[dtype] * largest)


def exact(x):
    return x.detach().double().requires_grad_(x.requires_grad)


def random_matrix(rows, columns, bits, group, device, scale_dtype=torch.float16):
    """Its codes, scales and biases, and the float32 values that export takes them for."""
    codes = torch.randint(256, (rows, columns * bits // 8), dtype=torch.uint8)
    scales = (torch.randn(rows, columns // group) / 2**bits).to(scale_dtype)
    biases = torch.randn(scales.shape).to(scale_dtype)
    parts = {"weight": codes.numpy(), "scales": scales.float().numpy(), "biases": biases.float().numpy()}
    values = torch.from_numpy(quantization.dequantize(parts, quantization.QuantConfig(bits, group)))
    return [part.to(device) for part in (codes, scales, biases)], values.to(device)


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETING, reason="this is that process")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not cuda", __file__]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(("bits", "group"), [(2, 128), (3, 32), (4, 64), (4, 32), (5, 64), (6, 128), (8, 64)])
def test_dequantize_fills_its_slice_with_the_exported_values(device, dtype, bits, group, launched):
    parts, values = random_matrix(11, 640, bits, group, device, torch.bfloat16 if group == 32 else torch.float16)
    buffer = torch.full((14, 700), 7, dtype=dtype, device=device)
    out = buffer[2:13, 8:648]
    kernels.dequantize(*parts, 640, dtype, out=out)
    assert launched == ["dequantize"]
    if dtype == torch.bfloat16 and INTERPRETING:
        assert_near(out, values.double(), dtype)
    else:
        assert torch.equal(out, values.to(dtype))
    out.fill_(7)
    assert (buffer == 7).all()
    assert kernels.dequantize(*(part[:0] for part in parts), 640, dtype).shape == (0, 640)


def test_layouts_that_the_kernels_cannot_read_go_to_the_twin(device, launched):
    small_groups, small_values = random_matrix(6, 64, 4, 4, device)
    (codes, scales, biases), values = random_matrix(6, 64, 4, 32, device)
    misaligned = torch.cat([codes.new_zeros(1), codes.flatten()])[1:].view(codes.shape)
    identity = torch.eye(64, dtype=torch.float16, device=device)[:8]
    for parts, expected in [
        (small_groups, small_values),
        ((misaligned, scales, biases), values),
        ((codes[::2], scales[::2], biases[::2]), values[::2]),
    ]:
        assert torch.equal(kernels.quantized_linear(identity, *parts), expected.half().T[:8])
    assert launched == []


@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "bits", "expected_kernel"),
    [
        (1, 13, 1088, 4, "quantized_matvec"),
        (1, 1, 64, 3, "quantized_matvec"),
        (1, 9, 192, 8, "quantized_matvec"),
        (2, 35, 320, 4, "quantized_matmul"),
        (16, 5, 64, 6, "quantized_matmul"),
        (17, 32, 128, 2, "quantized_matmul"),
        (32, 7, 64, 8, "quantized_matmul"),
        (33, 7, 64, 4, "dequantize"),
        (0, 7, 64, 4, None),
    ],
)
def test_quantized_linear(device, dtype, tokens, rows, columns, bits, expected_kernel, launched):
    parts, values = random_matrix(rows, columns, bits, 64, device)
    x = torch.randn(tokens, columns + 3, device=device).to(dtype)[:, 3:].requires_grad_()
    grad = torch.randn(tokens, rows, device=device).to(dtype)
    out = kernels.quantized_linear(x, *parts)
    assert launched == ([expected_kernel] if tokens else [])
    out.backward(grad)
    assert_near(out, x.double() @ values.double().T, dtype)
    assert_near(x.grad, grad.double() @ values.double(), dtype)


@pytest.mark.parametrize(
    ("rows", "vocab_size", "cap"), [(5, 3, None), (5, 257, 30), (3, 8195, None), (3, 8195, 2.5), (0, 64, None)]
)
def test_cross_entropy(device, dtype, rows, vocab_size, cap, launched):
    logits = (torch.randn(rows, vocab_size) * torch.logspace(-1, 2, rows)[:, None] - 9).to(device, dtype)
    targets = torch.randint(vocab_size, (rows,), device=device)
    targets[:1] = vocab_size - 1
    reference = exact(logits).requires_grad_()
    expected = F.cross_entropy(cap * torch.tanh(reference / cap) if cap else reference, targets, reduction="none")
    expected.sum().backward()

    losses, grad = kernels.cross_entropy(logits, targets, compile=False, soft_cap=cap)
    assert launched == ["cross_entropy"]
    assert grad.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(losses[:, 0], expected.float(), rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(grad.double(), reference.grad, rtol=5 * TOLERANCE[dtype], atol=1e-6)


def test_cross_entropy_over_the_largest_vocabulary(device):
    logits = torch.randn(1, 262144, device=device)
    logits[0, :20000] = -torch.inf
    targets = torch.tensor([262143], device=device)
    expected = plain.cross_entropy(logits, targets)
    torch.testing.assert_close(kernels.cross_entropy(logits, targets, compile=False), expected, rtol=1e-4, atol=1e-9)


def test_cross_entropy_does_not_hide_an_overflow_or_a_bad_target(device):
    logits = torch.randn(5, 100, device=device).half()
    logits[1, 7] = torch.nan
    logits[2, 7] = torch.inf
    losses, _ = kernels.cross_entropy(logits, torch.tensor([0, 0, 0, 100, -1], device=device), compile=False)
    assert losses.isfinite().flatten().tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("weight_learns", [False, True])
@pytest.mark.parametrize("shape", [(37, 576), (2, 4100), (7, 3, 24), (1, 1, 8), (0, 64)], ids=str)
def test_rms_norm(device, dtype, shape, weight_learns, launched):
    # The residual stream is float32. Heads are in the compute type, and are a slice of a fused product.
    x_dtype = dtype if len(shape) == 3 else torch.float32
    wider = torch.randn(shape[0], shape[1] + 2, *shape[2:], device=device) * 300  # whose squares overflow float16
    x = wider.to(x_dtype)[:, 1:-1].requires_grad_()
    weight = torch.randn(shape[-1], device=device, requires_grad=weight_learns)
    grad = torch.randn(shape, device=device).to(dtype)
    exact_x, exact_weight = exact(x), exact(weight)
    expected = F.rms_norm(exact_x, shape[-1:], exact_weight, 1e4)
    expected.backward(grad.double())

    out = kernels.rms_norm(x, weight, 1e4, dtype)
    out.backward(grad)
    assert launched == ["rms_norm", "rms_norm_backward"]
    assert_near(out, expected, dtype)
    assert_near(x.grad, exact_x.grad, x_dtype)
    if weight_learns:
        assert_near(weight.grad, exact_weight.grad, torch.float32)


@pytest.mark.parametrize(
    ("layout", "activation"),
    [("apart", "silu"), ("transposed", "silu"), ("fused", "silu"), ("apart", "gelu_tanh"), ("fused", "gelu_tanh")],
)
@pytest.mark.parametrize(("tokens", "width"), [(3, 1100), (1, 1), (0, 8)])
def test_swiglu(device, dtype, tokens, width, layout, activation, launched):
    gate_up = (torch.randn(tokens, 2 * width, device=device) * 4).to(dtype).requires_grad_()
    grad = torch.randn(width, tokens, device=device).to(dtype).T
    reference = exact(gate_up)
    exact_gate = reference[:, :width]
    activated = F.silu(exact_gate) if activation == "silu" else F.gelu(exact_gate, approximate="tanh")
    expected = activated * reference[:, width:]
    expected.backward(grad.double())

    gate, up = gate_up.chunk(2, 1)
    if layout == "fused":
        out = kernels.fused_glu(gate_up, activation)
    else:
        out = kernels.glu(gate, up.contiguous() if layout == "apart" else up.T.contiguous().T, activation)
    out.backward(grad)
    assert launched == ["swiglu", "swiglu_backward"]
    assert_near(out, expected, dtype)
    assert_near(gate_up.grad, reference.grad, dtype)


@pytest.mark.parametrize(("tokens", "heads", "head_dim"), [(19, 3, 80), (5, 4, 64), (1, 1, 2), (0, 2, 16)])
def test_rope(device, dtype, tokens, heads, head_dim, launched):
    x = torch.randn(tokens, heads + 3, head_dim, device=device).to(dtype)[:, 1:-2].requires_grad_()
    cos, sin = torch.randn(2, tokens, 1, head_dim, device=device).to(dtype)
    grad = torch.randn(heads, tokens, head_dim, device=device).to(dtype).transpose(0, 1)  # as attention gives it
    reference = exact(x)
    expected = reference * cos.double() + reference.roll(head_dim // 2, -1) * sin.double()
    expected.backward(grad.double())

    out = kernels.apply_rope(x, cos, sin)
    out.backward(grad)
    assert launched == ["rope", "rope"]
    assert_near(out, expected, dtype)
    assert_near(x.grad, reference.grad, dtype)


def test_an_engine_trains_and_scores_as_it_does_on_the_twins(device, launched, monkeypatch):
    model = reference_model("qwen3", hidden_size=64, intermediate_size=128, head_dim=16, num_hidden_layers=1)
    config = read_model_config(model.config.to_dict())
    linears = ModelSpec(config).linears
    quant_config = quantization.QuantConfig(bits=4, group=32)
    lora = LoraConfig(rank=4, alpha=8, dropout=0, modules=tuple(linears))
    model_spec = ModelSpec(config, lora, dict.fromkeys(linears, quant_config))
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for module in linears:
        parts = quantization.quantize(tensors[f"{module}.weight"], quant_config)
        tensors |= {f"{module}.{part}": array for part, array in parts.items()}
    tensors |= {name: torch.randn(model_spec.tensors[name].dims).numpy() / 8 for name in model_spec.trained}
    row = np.arange(41, dtype=np.int32)

    def results(disabled):
        engine = open_engine(find_device(device), model_spec, ExecutionConfig(), Optimizer("adamw", 0.1, 0.9, 0.95))
        monkeypatch.setattr(fast_paths, "_disabled", frozenset(disabled))
        engine.load_tensors(tensors.items())
        engine.forward_backward(Batch.of([Example(row[:-1], row[1:])]), 1.0)
        scores, _ = engine.score(Batch.of([Example(row[:3], row[1:4])]))
        return engine.loss_and_grad_norm(), gradients_of(engine), scores

    expected = results(disabled=TRITON_PATHS)
    assert launched == []
    actual = results(disabled=())
    assert {"dequantize", "quantized_matmul", "cross_entropy", "rms_norm", "swiglu", "rope"} <= set(launched)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("head_dim", "soft_cap"), [(80, None), (128, 2.0)])
def test_decoding_attention(device, dtype, launched, head_dim, soft_cap):
    keys, values = torch.randn(2, 5, 2, 70, head_dim, device=device).to(dtype)
    q = torch.randn(3, 4, head_dim, device=device).to(dtype)
    slots, counts = (torch.tensor(x, device=device) for x in ([4, 0, 1], [1, 70, 33]))
    rows = sdpa.CachedRows(slots, slots, counts, longest=70)
    expected = sdpa.decode_attention(exact(q), exact(keys), exact(values), rows, soft_cap)
    assert_near(kernels.decode_attention(q, keys, values, rows, soft_cap), expected, dtype)
    assert launched == ["decode_attention"]


def test_a_layers_kernels_reach_tokens_beyond_32_bits(device):
    """As in the gate and up of 100,000 tokens at 8B. The values between the rows are never touched."""
    if device != "cpu" and torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GiB on the GPU")
    dense, grad, cos, sin = torch.randn(4, 3, 64, dtype=torch.float16, device=device)
    far_apart = torch.empty_strided((3, 64), (2**30 + 64, 1), dtype=torch.float16, device=device).copy_(dense)
    for operation in (
        lambda x: kernels.glu(x, x, "silu"),
        lambda x: kernels.rms_norm(x, cos[0], 1e-5, x.dtype),
        lambda x: kernels.apply_rope(x[:, None], cos[:, None], sin[:, None])[:, 0],
    ):
        results = []
        for x in (far_apart.requires_grad_(), dense.requires_grad_()):
            y = operation(x)
            results.append((y, *torch.autograd.grad(y, x, grad)))
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.cuda
def test_offsets_beyond_32_bits():
    vocab_size = 262144
    rows = 2**31 // vocab_size + 2
    if torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GiB on the GPU")
    logits = torch.zeros(rows, vocab_size, dtype=torch.float16, device="cuda")
    logits[-2:].normal_()
    targets = torch.randint(vocab_size, (rows,), device="cuda")
    expected = plain.cross_entropy(logits[-2:], targets[-2:])
    losses, grad = kernels.cross_entropy(logits, targets, compile=False)
    torch.testing.assert_close((losses[-2:], grad[-2:]), expected)


@pytest.mark.cuda
def test_a_kernel_runs_on_its_tensors_device_and_in_the_current_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    gate, up = torch.zeros(2, 64, 512, device=device)
    kernels.glu(gate, up, "silu")  # compiles
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)  # a kernel in another stream would get ahead, and read zeros
        gate.normal_()
        up.normal_()
        with torch.cuda.device(0):
            out = kernels.glu(gate, up, "silu")
        torch.testing.assert_close(out, F.silu(gate) * up)
