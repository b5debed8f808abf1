"""Each CPU kernel against PyTorch."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from homespun.backends.torch import kernels
from homespun.backends.torch.kernels import cpu, cpu_matmul, cpu_rows, head_loss, plain, row_autograd

pytestmark = pytest.mark.skipif("cpu.library() is None", reason="no C++ compiler")

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("seed", range(24))
def test_attention_kernel_equals_pytorch(seed, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 5)  # which decides whether heads go together
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    lengths = tuple(rng.integers(1, 200, rng.integers(1, 4)).tolist())
    kv_heads = int(rng.integers(1, 3))
    head_dim = int(rng.choice([2, 7, 16, 24, 64, 80]))
    heads = kv_heads * int(rng.integers(1, 4))
    window = [None, 1, 37, 90][seed % 4]
    dtype = torch.bfloat16 if seed % 3 != 0 else torch.float32
    q, k, v, grad = (torch.randn(sum(lengths), n, head_dim).to(dtype) for n in (heads, kv_heads, kv_heads, heads))

    def output_and_gradients(dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (q, k, v)]
        out = kernels.attention(*inputs, lengths, window)
        return [x.double() for x in (out, *torch.autograd.grad(out, inputs, grad.to(dtype)))]

    expected = output_and_gradients(torch.float64)  # which only PyTorch's kernel takes
    tolerance = 3e-2 if dtype == torch.bfloat16 else 2e-5
    torch.testing.assert_close(output_and_gradients(dtype), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_kernel_stays_finite_with_huge_scores(dtype):
    torch.manual_seed(0)
    inputs = [(1e6 * torch.randn(64, 4, 8)).to(dtype).requires_grad_() for _ in range(3)]
    out = kernels.attention(*inputs, (64,), None)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out, inputs, torch.ones_like(out))))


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


@pytest.mark.parametrize("soft_cap", [None, 30.0])
@pytest.mark.parametrize("vocab_size", [3, 257])
def test_scoring_kernel_equals_pytorch(vocab_size, soft_cap):
    torch.manual_seed(vocab_size)
    hidden, head = torch.randn(40, 8), torch.randn(vocab_size, 8)
    targets = (hidden @ head.T).argmax(1, keepdim=True)
    targets[::2] = torch.randint(vocab_size, (20, 1))
    hidden[1] = 0  # a tie
    expected_losses, expected_hits = head_loss.linear_scores(hidden.double(), head.double(), targets, None, soft_cap)
    losses, hits = head_loss.linear_scores(hidden, head, targets, None, soft_cap)
    torch.testing.assert_close(losses, expected_losses)
    assert hits.tolist() == expected_hits.tolist() and hits[3] and not hits[1]


def assert_same_with_gradients(ours, reference, inputs, dtype):
    """`reference` computes in float64. The output's gradient is not contiguous."""
    exact = [x.double().requires_grad_() for x in inputs]
    expected = reference(*exact)
    grad = torch.randn(expected.shape[::-1]).to(dtype).transpose(0, -1)
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = ours(*inputs)
    assert out.dtype == dtype
    actual = [x.double() for x in (out, *torch.autograd.grad(out, inputs, grad))]
    rtol = 1e-2 if torch.bfloat16 in (dtype, *(x.dtype for x in inputs)) else 1e-5
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=rtol)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("tokens", "width"), [(5, 1), (3, 203), (0, 8)])
def test_glu_kernels_equal_pytorch(tokens, width, activation, dtype):
    torch.manual_seed(width)
    gate_up = (torch.randn(tokens, 2 * width) * torch.logspace(-1, 2, tokens)[:, None]).to(dtype)
    activate = F.silu if activation == "silu" else partial(F.gelu, approximate="tanh")
    for ours in (
        lambda x: row_autograd.Glu.apply(cpu_rows, *x.chunk(2, 1), activation),
        lambda x: row_autograd.FusedGlu.apply(cpu_rows, x, activation),
    ):
        assert_same_with_gradients(ours, lambda x: activate(x[:, :width]) * x[:, width:], [gate_up], dtype)


@pytest.mark.parametrize(("x_dtype", "dtype"), list(product(DTYPES, DTYPES)), ids=str)
@pytest.mark.parametrize("shape", [(70, 48), (33, 3, 21), (0, 16)], ids=str)
def test_norm_kernels_equal_pytorch(shape, x_dtype, dtype):
    torch.manual_seed(0)
    width = shape[-1]
    x = torch.randn(*shape[:-1], 2 * width).to(x_dtype)[..., :width]
    assert_same_with_gradients(
        lambda x, weight: cpu_rows.RmsNorm.apply(x, weight, 0.1, dtype),
        lambda x, weight: F.rms_norm(x, [width], weight, 0.1),
        [x, torch.randn(width).to(dtype)],
        dtype,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [2, 16, 80])
def test_rope_kernel_equals_pytorch(head_dim, dtype):
    torch.manual_seed(0)
    x = torch.randn(9, 5, head_dim).to(dtype)[:, 1:4]  # as the keys lie in a joined product
    angles = torch.randn(9, 1, head_dim // 2)
    cos = torch.cat([angles.cos(), angles.cos()], -1).to(dtype)
    sin = torch.cat([-angles.sin(), angles.sin()], -1).to(dtype)
    assert_same_with_gradients(
        lambda x: row_autograd.Rope.apply(cpu_rows, x, cos, sin),
        lambda x: plain.apply_rope(x, cos.double(), sin.double()),
        [x],
        dtype,
    )


def in_random_layout(rng, *shape, dtype):
    """Small whole numbers, whose sums are exact. They may be transposed, and have NaN on all sides."""
    *stack, rows, columns = shape
    is_transposed = rng.integers(2)
    if is_transposed:
        rows, columns = columns, rows
    whole = torch.full((*stack, rows + 2, columns + int(rng.integers(2, 4))), torch.nan, dtype=dtype)
    x = whole[..., 1:-1, 1 : 1 + columns].random_(-3, 4)
    return whole, x.mT if is_transposed else x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (5, 8, 70),
        (13, 33, 8),
        (131, 64, 97),
        (40, 2200, 90),
        (140, 1101, 601),
        (1100, 30, 600),
        (3, 40, 300, 170),
    ],
    ids=str,
)
def test_matmul_kernel_equals_pytorch(sizes, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    *stack, rows, depth, columns = sizes
    for threads, out_dtype, beta in product((1, 2, 6), DTYPES, (0, 2)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        _, a = in_random_layout(rng, *stack, rows, depth, dtype=dtype)
        _, b = in_random_layout(rng, *stack, depth, columns, dtype=dtype)
        whole, out = in_random_layout(rng, *stack, rows, columns, dtype=out_dtype)
        expected = beta * out.float() + 0.5 * a.float() @ b.float()
        if not beta:
            out.fill_(torch.nan)
        cpu_matmul.addmm_(out, a, b, beta, alpha=0.5)
        assert torch.equal(out, expected.to(out_dtype))
        assert whole.isnan().sum() == whole.numel() - out.numel()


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
