"""Each CPU kernel against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from homespun.backends.torch import kernels
from homespun.backends.torch.kernels import cpu, plain

pytestmark = pytest.mark.skipif("cpu.library() is None", reason="no C++ compiler")


@pytest.mark.parametrize("seed", range(24))
def test_attention_kernel_equals_pytorch(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    lengths = tuple(rng.integers(1, 200, rng.integers(1, 4)).tolist())
    kv_heads = int(rng.integers(1, 3))
    head_dim = int(rng.choice([2, 16, 24, 64, 80]))
    heads = kv_heads * int(rng.integers(1, 4))
    window = [None, 1, 37, 90][seed % 4]
    dtype = torch.bfloat16 if seed % 3 == 0 else torch.float32
    q, k, v, grad = (torch.randn(sum(lengths), n, head_dim).to(dtype) for n in (heads, kv_heads, kv_heads, heads))

    def output_and_gradients(dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (q, k, v)]
        out = kernels.attention(*inputs, lengths, window)
        return [x.double() for x in (out, *torch.autograd.grad(out, inputs, grad.to(dtype)))]

    expected = output_and_gradients(torch.float64)  # which only PyTorch's kernel takes
    tolerance = 3e-2 if dtype == torch.bfloat16 else 2e-5
    torch.testing.assert_close(output_and_gradients(dtype), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("vocab_size", [3, 257, 4096])
def test_loss_kernel_equals_pytorch(vocab_size):
    torch.manual_seed(vocab_size)
    logits = torch.randn(9, vocab_size) * torch.logspace(-1, 2.5, 9)[:, None]
    targets = torch.randint(vocab_size, (9,))
    expected = plain.cross_entropy(logits, targets)
    torch.testing.assert_close(cpu.cross_entropy(logits.clone(), targets), expected, atol=2e-6, rtol=1e-5)

    logits[4, 1] = float("nan")
    losses, _ = cpu.cross_entropy(logits, targets)
    assert losses.isnan().flatten().tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize("vocab_size", [3, 4099])
def test_loss_kernel_with_a_soft_cap_equals_autograd(vocab_size):
    torch.manual_seed(vocab_size)
    logits = torch.randn(9, vocab_size) * torch.logspace(-1, 3, 9)[:, None]
    targets = torch.randint(vocab_size, (9,))
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(30 * (exact / 30).tanh(), targets, reduction="none")
    expected.sum().backward()
    losses, grad = cpu.cross_entropy(logits, targets, soft_cap=30.0)
    torch.testing.assert_close((losses[:, 0].double(), grad.double()), (expected, exact.grad), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "width"), [(5, 1), (3, 203), (0, 8)])
def test_geglu_kernel_equals_pytorch(tokens, width, dtype):
    torch.manual_seed(width)
    gate_up = (torch.randn(tokens, 2 * width) * torch.logspace(-1, 2, tokens)[:, None]).to(dtype).requires_grad_()
    grad = torch.randn(width, tokens).to(dtype).T
    exact = gate_up.detach().double().requires_grad_()
    expected = F.gelu(exact[:, :width], approximate="tanh") * exact[:, width:]
    expected.backward(grad.double())
    out = cpu.GeGlu.apply(*gate_up.chunk(2, 1))
    out.backward(grad)
    rtol = 1e-2 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close((out.double(), gate_up.grad.double()), (expected, exact.grad), atol=1e-4, rtol=rtol)


@pytest.mark.parametrize(("rows", "vocab_size", "width"), [(1, 64, 64), (70, 320, 128), (256, 128, 192)])
def test_narrow_head_kernel_equals_pytorch(rows, vocab_size, width):
    torch.manual_seed(rows)
    hidden = (torch.randn(rows, width) * torch.logspace(-1, 1, rows)[:, None]).requires_grad_()
    head = torch.randn(vocab_size, width, requires_grad=True)
    targets = torch.randint(vocab_size, (rows,))
    scales = torch.rand(rows)
    expected = torch.nn.functional.cross_entropy(hidden.double() @ head.double().T, targets, reduction="none")
    (expected * scales).sum().backward()

    assert cpu.is_narrow(head)
    head_grad = torch.ones_like(head)  # the kernel must add to it
    losses, grad = cpu.narrow_head(hidden, head, head_grad, targets, scales)
    actual = (losses[:, 0], grad, head_grad - 1)
    torch.testing.assert_close(actual, (expected.float(), hidden.grad, head.grad), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [4, 8])
def test_dequantize_kernel_equals_pytorch(bits, dtype):
    torch.manual_seed(bits)
    columns = 128
    codes = torch.randint(256, (5, columns * bits // 8), dtype=torch.uint8)
    scales, biases = torch.randn(2, 5, 4) / 2**bits
    actual, expected = torch.empty(2, 5, columns, dtype=dtype)
    cpu.dequantize(codes, scales, biases, actual)
    plain.dequantize(codes, scales, biases, expected)
    torch.testing.assert_close(actual, expected)
