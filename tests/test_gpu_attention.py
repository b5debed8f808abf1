"""Which kernel a GPU's attention goes to, and what it is told. Without a GPU, stand-ins do what the kernels do."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, engine_for, gradients_of, reference_model, train
from torch.nn.attention import SDPBackend

import homespun
from homespun.backends import fast_paths
from homespun.backends.torch import compiling, flex, kernels
from homespun.backends.torch.block_attention import BlockSparseAttention
from homespun.backends.torch.hf_attention import choose_kernels_for
from homespun.backends.torch.kernels import sdpa
from homespun.data.batching import Batch, Example
from homespun.data.packing import split_micro_batches
from homespun.hardware.devices import Device, find_device
from homespun.model import block_mask
from homespun.model.config import read_model_config
from homespun.model.masks import AttentionPattern
from homespun.optim.rules import Optimizer
from homespun.planning.execution import choose_precision
from homespun.planning.memory import requires_blockwise

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def dense_attention(q, k, v, lengths, window):
    """The definition, with every score, in float32."""
    sequence = torch.repeat_interleave(torch.tensor(lengths)).to(q.device)
    position = torch.arange(len(q), device=q.device)
    distance = position[:, None] - position
    visible = (sequence[:, None] == sequence) & (distance >= 0) & (distance < (window or len(q)))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v.float())


def assert_equals_dense(lengths, window, dtype, head_dim=64, kv_heads=2, device="cpu"):
    """The output and the three gradients, each to within 2% of its norm in 16 bits."""
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(sum(lengths), n, head_dim).to(device, dtype) for n in (4, kv_heads, kv_heads, 4))
    cu_seqlens = torch.tensor(np.cumsum((0, *lengths)), dtype=torch.int32, device=device)
    narrow = [x.clone().requires_grad_() for x in (q, k, v)]
    wide = [x.float().clone().requires_grad_() for x in (q, k, v)]
    out = kernels.attention(*narrow, lengths, window, cu_seqlens)
    expected = dense_attention(*wide, lengths, window)
    ours = [out, *torch.autograd.grad(out, narrow, grad)]
    theirs = [expected, *torch.autograd.grad(expected, wide, grad.float())]
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for name, got, wanted in zip(("out", "q", "k", "v"), ours, theirs, strict=True):
        assert (got.float() - wanted).norm() < tolerance * wanted.norm(), name


@pytest.fixture(autouse=True)
def all_paths_on_afterwards():
    yield
    fast_paths.set_disabled(())


@pytest.fixture
def card(monkeypatch):
    """CPU tensors take a GPU's branches. `calls` lists the kernels that they reach."""
    card = SimpleNamespace(kernels={FLASH, EFFICIENT}, calls=[], key_shapes=[])
    real_sdpa = F.scaled_dot_product_attention

    def called(kernel, k):
        card.calls.append(kernel)
        card.key_shapes.append(tuple(k.shape))

    def lengths_of(cu_seqlens, longest):
        lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
        assert cu_seqlens.dtype == torch.int32
        assert longest == max(lengths)
        return lengths

    def varlen_attn(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size, enable_gqa=False):
        called("varlen", k)
        assert enable_gqa or q.shape == k.shape
        left, right = window_size
        assert right == 0
        return dense_attention(q, k, v, lengths_of(cu_seq_q, max_q), left + 1).to(q.dtype)

    def efficient(q, k, v, cu_seqlens_q, max_seqlen_q, custom_mask_type, window_size, **rest):
        assert custom_mask_type == 1
        assert q.shape == k.shape == v.shape
        return dense_attention(q[0], k[0], v[0], lengths_of(cu_seqlens_q, max_seqlen_q), window_size)[None].to(q.dtype)

    def efficient_forward(q, k, v, **options):
        called("efficient varlen", k)
        return efficient(q, k, v, **options), *torch.zeros(3), 0, 0

    def efficient_backward(grad, *inputs, **options):
        leaves = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            return *torch.autograd.grad(efficient(*leaves, **options), leaves, grad), None

    def dispatching_sdpa(q, k, v, attn_mask=None, **options):
        """In the order of PyTorch on Hopper. Autocast would give the queries the type of the values."""
        can_flash = FLASH in card.kernels and attn_mask is None and v.dtype != torch.float32 and q.shape[-1] <= 256
        if can_flash and torch.backends.cuda.cudnn_sdp_enabled():
            called("cudnn", k)
        elif can_flash and torch.backends.cuda.flash_sdp_enabled():
            called("flash", k)
        else:
            called("efficient" if q.shape[1] == k.shape[1] else "math", k)
        return real_sdpa(q, k, v, attn_mask, **options)

    monkeypatch.setattr(kernels, "has_cpu_kernels", lambda device, dtype: False)
    monkeypatch.setattr(sdpa, "on_gpu", lambda x: True)
    monkeypatch.setattr(sdpa, "_pytorch_allows", lambda backend, *arguments: backend in card.kernels)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", efficient_forward)
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_backward", efficient_backward)
    monkeypatch.setattr(F, "scaled_dot_product_attention", dispatching_sdpa)
    return card


@pytest.mark.parametrize(("lengths", "window"), [((8, 8), None), ((8, 8), 4), ((10, 6), None), ((10, 6), 4)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "head_dim", "lacks", "disabled", "rows_kernel", "packed_kernel"),
    [
        (torch.bfloat16, 64, None, (), "flash", "varlen"),
        (torch.float32, 64, None, (), "efficient", "efficient varlen"),
        (torch.float16, 64, FLASH, (), "efficient", "efficient varlen"),  # Windows, and a T4
        (torch.bfloat16, 320, None, (), "efficient", "efficient varlen"),
        (torch.bfloat16, 20, None, (), "efficient", "efficient"),
        (torch.bfloat16, 64, None, ("flash_attention",), "efficient", "efficient varlen"),
        (torch.bfloat16, 64, None, ("varlen_attention",), "flash", "efficient varlen"),
        (torch.bfloat16, 64, FLASH, ("efficient_varlen_attention",), "efficient", "efficient"),
    ],
)
def test_each_card_gets_its_best_kernel(
    card, dtype, head_dim, lacks, disabled, rows_kernel, packed_kernel, lengths, window
):
    card.kernels.discard(lacks)
    fast_paths.set_disabled(disabled)
    assert_equals_dense(lengths, window, dtype, head_dim)
    assert set(card.calls) == {packed_kernel if window or lengths == (10, 6) else rows_kernel}
    assert len(card.calls) == 1 or packed_kernel == "efficient"


def test_keys_are_repeated_only_for_a_varlen_attn_without_grouped_heads(card, monkeypatch):
    from torch.nn.attention.varlen import varlen_attn

    def older(*arguments, window_size):
        return varlen_attn(*arguments, window_size=window_size)

    assert_equals_dense((10, 6), None, torch.bfloat16)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", older)
    assert_equals_dense((10, 6), None, torch.bfloat16)
    assert card.key_shapes == [(16, 2, 64), (16, 4, 64)]


def test_cudnn_gets_only_the_shapes_of_pretraining(card):
    assert_equals_dense((128, 128), None, torch.bfloat16)
    assert_equals_dense((131,), None, torch.bfloat16)
    q = torch.zeros(128, 4, 64, dtype=torch.bfloat16)
    sdpa.cached_attention(q[:1], q, q, None)
    assert card.calls == ["cudnn", "flash", "flash"]


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("flash", [True, False])
def test_a_new_token_needs_no_mask_and_no_copy_of_the_cache(card, flash, window):
    if not flash:
        card.kernels.remove(FLASH)
    torch.manual_seed(0)
    q, k, v = (torch.randn(16, heads, 64).bfloat16() for heads in (4, 2, 2))
    expected = dense_attention(q, k, v, (16,), window)
    for start, end in [(0, 9), (9, 15), (15, 16)]:
        out = sdpa.cached_attention(q[start:end], k[:end], v[:end], window)
        torch.testing.assert_close(out.float(), expected[start:end], atol=3e-2, rtol=0)
    assert card.calls[-1] == ("flash" if flash else "efficient")
    assert card.key_shapes[-1] == (1, 2, window or 16, 64)


@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.bfloat16, "_varlen_attn"), (torch.float32, "_efficient_attention_forward")]
)
def test_pytorchs_operators_accept_the_calls(dtype, kernel):
    """The meta device checks the arguments against the real signatures."""
    q, k, v = (torch.empty(16, heads, 64, dtype=dtype, device="meta", requires_grad=True) for heads in (4, 2, 2))
    cu_seqlens = torch.empty(3, dtype=torch.int32, device="meta")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kernels.attention(q, k, v, (10, 6), None, cu_seqlens).sum().backward()
    assert any(event.name.endswith(kernel) for event in profile.events())
    assert k.grad.shape == k.shape


def batch_of(*lengths):
    rows = [np.random.default_rng(length).integers(0, 16, length + 1, dtype=np.int32) for length in lengths]
    return Batch.of([Example(row[:-1], row[1:]) for row in rows])


@pytest.mark.parametrize(("precision", "kernel"), [("bfloat16", "flash"), ("float32", "efficient")])
def test_a_transformers_model_gets_the_same_kernels(card, precision, kernel):
    model = reference_model("granite")
    batch = batch_of(21)
    logits = model(torch.tensor(batch.inputs[None])).logits[0]
    loss = F.cross_entropy(logits, torch.tensor(batch.targets).long(), reduction="sum")
    loss.backward()
    assert set(card.calls) == {"math"}  # left to itself

    engine = engine_for(model, "cpu", Optimizer("adamw", 0, 0.9, 0.95), precision=precision, recompute=1)
    assert engine.model.model_spec.config.library
    card.calls.clear()  # of the pass that tries the model out
    engine.forward_backward(batch, 1.0)
    assert card.calls == [kernel] * 3  # two layers, and one of them again
    name = "model.layers.0.self_attn.k_proj.weight"
    expected = model.get_parameter(name).grad.numpy()
    error = np.linalg.norm(gradients_of(engine)[name] - expected) / np.linalg.norm(expected)
    assert error < (1e-4 if precision == "float32" else 0.1)


def test_other_transformers_models_in_the_process_are_left_alone(card):
    choose_kernels_for(reference_model())
    reference_model()(torch.zeros(1, 8, dtype=torch.long))
    assert set(card.calls) == {"math"}


def card_with(**fields):
    return Device(name="cuda:0", label="Tesla T4", backend="torch", kind="cuda", budget=2**34, **fields)


def test_a_plain_window_is_planned_on_a_varlen_kernel():
    config = read_model_config(reference_model("mistral", sliding_window=16).config.to_dict())
    assert not requires_blockwise(config, card_with(), seq_len=64)
    assert requires_blockwise(config, card_with(disabled=("efficient_varlen_attention",)), seq_len=64)


def test_gemma_3_gets_float32_on_a_card_without_bfloat16():
    gemma = read_model_config(reference_model("gemma3_text", head_dim=8).config.to_dict())
    llama = read_model_config(reference_model().config.to_dict())
    assert choose_precision("auto", card_with(half="float16"), gemma) == "float32"
    assert choose_precision("auto", card_with(half="bfloat16"), gemma) == "bfloat16"
    assert choose_precision("auto", card_with(half="float16"), llama) == "float16"


def test_an_overflow_in_float16_is_not_blamed_on_the_learning_rate(monkeypatch):
    real_glu = kernels.fused_glu
    monkeypatch.setattr(kernels, "fused_glu", lambda *inputs: real_glu(*inputs) + 40_000 + 40_000)
    train("wide", steps=2)
    with pytest.raises(homespun.HomespunError, match="--precision float32") as raised:
        train("narrow", steps=2, precision="float16")
    assert "--lr" not in str(raised.value)


@pytest.mark.parametrize("mask", ["causal", "documents and window(40)", "prefix(20) and not first(2)"])
@pytest.mark.parametrize("lengths", [(70, 3, 5, 50, 64), (75, 75)], ids=str)
def test_live_and_full_blocks_are_those_of_the_whole_mask(mask, lengths):
    batch = batch_of(*lengths)
    batch.targets[:19] = -100
    layout = block_mask.make_block_mask(AttentionPattern(mask, eos_id=7), 2, 8, batch)
    indices = np.arange(layout.length)
    cells, same_sequence = block_mask.cells(layout.token_info, 2, *layout.grid(indices, indices))
    seen = layout.pattern.sees(cells) & same_sequence
    for i, j in np.ndindex(layout.live.shape):
        block = seen[..., 8 * i : 8 * i + 8, 8 * j : 8 * j + 8]
        assert layout.live[i, j] == (block.any() or i == j)
        assert layout.full[i, j] == (block.all() and block.shape[-1] == 8)


def test_the_hosts_work_on_a_mask_grows_linearly_with_the_packed_sequences(monkeypatch):
    real_cells = block_mask.cells
    tried = []

    def counting_cells(token_info, heads, row, head, query, key):
        tried[-1] += query.size * key.size
        return real_cells(token_info, heads, row, head, query, key)

    monkeypatch.setattr(block_mask, "cells", counting_cells)
    for pairs in (4, 32):
        tried.append(0)
        assert block_mask.make_block_mask(
            AttentionPattern("first(9)"), 2, 128, batch_of(*[200, 226] * pairs)
        ).live.any()
    assert tried[1] < 10 * tried[0]


def attend_with_pattern(pattern, *lengths, allow_flex=True):
    layout = block_mask.make_block_mask(pattern, 4, flex.BLOCK, batch_of(*lengths))
    torch.manual_seed(0)
    q, k, v = (torch.randn(sum(lengths), heads, 16) for heads in (4, 2, 2))
    return BlockSparseAttention(layout, torch.device("cpu"), allow_flex)(q, k, v)


@pytest.fixture
def flex_backend(monkeypatch):
    """Sets what stands for Inductor, and lets flex_attention be chosen on a CPU."""
    real_compile = torch.compile
    monkeypatch.setattr(flex, "_failed", set())
    monkeypatch.setattr(flex, "can_run", lambda q, layout: q.device not in flex._failed)

    def set_backend(backend):
        torch._dynamo.reset()
        monkeypatch.setattr(compiling, "OPTIONS", None)
        monkeypatch.setattr(
            torch, "compile", lambda function, **options: real_compile(function, backend=backend, **options)
        )
        flex._compiled_attention.cache_clear()

    yield set_backend
    flex._compiled_attention.cache_clear()


@pytest.mark.slow
def test_one_flex_graph_serves_every_packing(flex_backend):
    graphs = []

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return graph

    flex_backend(counting_backend)
    pattern = AttentionPattern("documents and window(200) or first(300)", "alibi", eos_id=7)
    for lengths in [(300, 50), (100, 20, 400), (135,), (256, 128)]:
        expected = attend_with_pattern(pattern, *lengths, allow_flex=False)
        torch.testing.assert_close(attend_with_pattern(pattern, *lengths), expected, atol=1e-5, rtol=1e-5)
    assert len(graphs) == 1
    assert not flex._failed


@pytest.mark.slow
def test_flex_attentions_backward_pass_is_traced_with_a_variable_length(flex_backend, monkeypatch):
    """PyTorch refuses it on a CPU only because Inductor has no kernel for it there."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    flex_backend("aot_eager")
    layout = block_mask.make_block_mask(AttentionPattern("first(70)", "relative(3)"), 4, flex.BLOCK, batch_of(140, 30))
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(170, 4, 16), (170, 2, 16), (170, 2, 16), (4, 7)]]
    flexed, looped = (BlockSparseAttention(layout, torch.device("cpu"), allow)(*leaves) for allow in (True, False))
    assert not flex._failed
    gradients = [torch.autograd.grad(out.square().sum(), leaves) for out in (flexed, looped)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_flex_attention_that_cannot_be_compiled_gives_way_to_the_blockwise_loop(flex_backend, caplog):
    def failing_backend(graph, inputs):
        raise RuntimeError("out of resource: shared memory")

    flex_backend(failing_backend)
    pattern = AttentionPattern("first(9)")
    for _ in range(2):
        assert torch.equal(attend_with_pattern(pattern, 30, 20), attend_with_pattern(pattern, 30, 20, allow_flex=False))
    assert caplog.text.count("flex_attention failed") == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    "disabled", [(), ("varlen_attention",), ("flash_attention", "efficient_varlen_attention")], ids=str
)
@pytest.mark.parametrize("window", [None, 3, 150])
@pytest.mark.parametrize("lengths", [(333, 1, 70, 517), (256, 256)], ids=str)
@pytest.mark.parametrize(("head_dim", "kv_heads"), [(64, 2), (128, 1), (64, 4)])
def test_both_passes_on_a_card_equal_a_dense_reference(head_dim, kv_heads, lengths, window, disabled):
    fast_paths.set_disabled(disabled)
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    assert_equals_dense(lengths, window, dtype, head_dim, kv_heads, device="cuda")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("window", [None, 24])
def test_gradients_of_chats_in_16_bits_follow_transformers_in_float32(window, device):
    """With grouped heads of 64, which reach the fused kernels of every GPU."""
    model = reference_model("mistral", head_dim=64, sliding_window=window)
    rows = [np.random.default_rng(length).integers(0, 300, length + 1, dtype=np.int32) for length in (70, 9, 41)]
    for row in map(torch.tensor, rows):
        F.cross_entropy(model(row[None, :-1]).logits[0], row[1:].long(), reduction="sum").backward()

    precision = find_device(device).half or "bfloat16"
    engine = engine_for(model, device, Optimizer("adamw", 0, 0.9, 0.95), precision=precision)
    for batch in split_micro_batches([Example(row[:-1], row[1:]) for row in rows], 2, 128, engine.packs_sequences):
        engine.forward_backward(batch, 1.0)
    for name, parameter in model.named_parameters():
        error = np.linalg.norm(engine.get_tensor(f"{name}:grad") - parameter.grad.numpy())
        assert error < 0.08 * parameter.grad.norm(), name


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_card_is_found_to_have_the_kernels_that_it_has(dtype):
    q = torch.zeros(16, 4, 64, dtype=dtype, device="cuda")
    if torch.version.hip:
        pytest.skip("ROCm's kernels depend on more than the card")
    can_flash = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0)
    sdpa._pytorch_allows.cache_clear()
    with torch.inference_mode():
        assert sdpa.has_flash(q) == (can_flash and dtype == torch.float16)
        assert sdpa.has_efficient_varlen(q)
