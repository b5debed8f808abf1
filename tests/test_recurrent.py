"""The gated delta rule and the short convolution on PyTorch, against transformers' modules, on each path."""

import copy
import os
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
import transformers
from family_support import randomize, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode

from homespun.backends import fast_paths
from homespun.backends.batch_generation import Feed
from homespun.backends.torch import kernels
from homespun.backends.torch.kernels import fla_delta, plain_delta
from homespun.backends.torch.kv_cache import RecurrentState
from homespun.backends.torch.linear import LoraInputs
from homespun.backends.torch.packed_feeds import PackedFeeds
from homespun.backends.torch.recurrent import gated_delta, short_conv
from homespun.hardware.devices import installed
from homespun.model.config import read_model_config
from homespun.model.layers import DEFAULT_PATHS, GatedDeltaConfig

# Longer than two chunks, shorter than the convolution, and ending just at the end of a chunk.
LENGTHS = (150, 1, 2, 39, 64, 65)
WIDTH = 64
# Each mixer's family, and its changes to the tiny config.
MIXERS = {
    "delta": ("qwen3.5", {}),
    "delta, odd sizes": (
        "qwen3.5",
        {
            "linear_num_key_heads": 3,
            "linear_num_value_heads": 3,
            "linear_key_head_dim": 20,
            "linear_value_head_dim": 70,
        },
    ),
    "delta, published sizes": ("qwen3.5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "conv with a bias": ("lfm2", {}),
    "conv of 7 taps": ("lfm3", {}),
}
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
needs_fla = pytest.mark.skipif(not installed("fla"), reason="needs fla-core")


class Mixer:
    """transformers' module on the CPU, and ours with a copy of its weights."""

    def __init__(self, name, device="cpu", dtype=torch.float32):
        family, changes = MIXERS[name]
        config = tiny_config(family, **changes)
        self.config = read_model_config(config.to_dict()).layers[0].mixer
        self.device, self.dtype = device, dtype
        torch.manual_seed(0)
        layer = transformers.AutoModel.from_config(config).layers[0]
        randomize(layer)
        prefix = "linear_attn" if isinstance(self.config, GatedDeltaConfig) else "conv"
        self.theirs = layer.get_submodule(prefix)
        copied = copy.deepcopy(layer).to(device)
        self.weights = copied.get_submodule(prefix)
        paths = {role: path for role, path in DEFAULT_PATHS.items() if path.startswith(prefix)}
        self.layer = {
            role: dict(copied.get_submodule(path).named_parameters(recurse=False)) for role, path in paths.items()
        }

    def ours(self, x, lengths, state=None, compile=False):
        x = x.to(self.device, self.dtype)
        if isinstance(self.config, GatedDeltaConfig):
            return gated_delta(x, self.layer, self.config, 1e-6, LoraInputs(), lengths, None, state, compile)
        return short_conv(x, self.layer, self.config, LoraInputs(), lengths, None, state, compile)

    def assert_agrees(self, lengths=LENGTHS, tolerance=1e-4, compile=False):
        x, grad = torch.randn(2, sum(lengths), WIDTH)

        def results(module, function):
            leaf = x.clone().requires_grad_()
            module.zero_grad()
            y = function(leaf).float().cpu()
            y.backward(grad)
            return {"output": y, "input": leaf.grad} | {name: p.grad.cpu() for name, p in module.named_parameters()}

        expected = results(self.theirs, lambda x: torch.cat([self.theirs(row[None])[0] for row in x.split(lengths)]))
        actual = results(self.weights, lambda x: self.ours(x, lengths, compile=compile))
        for name, value in expected.items():
            assert (actual[name] - value).norm() <= tolerance * value.norm(), name


@pytest.fixture
def plain(monkeypatch):
    """With slabs so small that LENGTHS fill several, of which the last has a single token."""
    monkeypatch.setattr(plain_delta, "slab_tokens", lambda config, device: 160)
    monkeypatch.setattr(fast_paths, "_disabled", frozenset({"cpu_kernels", "fla_gated_delta"}))


@pytest.fixture(params=["plain", "c++"])
def path(request, monkeypatch):
    if request.param == "plain":
        request.getfixturevalue("plain")
    elif kernels.library() is None:
        pytest.skip("needs a C++ compiler")
    else:
        monkeypatch.delattr(plain_delta, "gated_delta")


@pytest.mark.parametrize("name", MIXERS)
def test_packed_outputs_and_gradients_equal_transformers(name, path):
    Mixer(name).assert_agrees()


@pytest.mark.parametrize("name", ["delta", "conv with a bias"])
@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=pytest.mark.cuda), "mps"])
def test_they_do_on_a_gpu(name, device, plain):
    Mixer(name, device).assert_agrees()


@pytest.mark.parametrize("name", ["delta", "conv with a bias"])
def test_bfloat16_is_close(name, path):
    Mixer(name, dtype=torch.bfloat16).assert_agrees(tolerance=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delta", "conv with a bias"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_one_compilation_serves_every_packing(name, device, plain):
    mixer = Mixer(name, device)
    mixer.assert_agrees((70, 30), compile=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        mixer.assert_agrees((20, 3, 100), compile=True)


def test_strong_decay_and_repeated_keys_cost_no_accuracy(path):
    """The reference is the rule token by token, in float64. Running sums of these decays reach -100,000."""
    config = GatedDeltaConfig(key_heads=1, value_heads=1, key_dim=16, value_dim=16, conv_taps=1)
    torch.manual_seed(0)
    qkv, gate, grad = torch.randn(100, 48), torch.randn(100, 16), torch.randn(100, 16)
    qkv[40:, 16:32] = qkv[40, 16:32]
    log_decay = torch.full((100, 1), -0.01)
    log_decay[[3, 9, 35], 0] = torch.tensor([-1e5, -95, -3e3])
    by_token = [qkv, gate, log_decay, torch.full((100, 1), 0.99)]

    def by_tokens(qkv, gate, log_decay, beta):
        q, k, v = torch.nn.functional.silu(qkv).chunk(3, 1)
        q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        state, rows = qkv.new_zeros(16, 16), []
        for t in range(100):
            state = state * log_decay[t].exp()
            state = state + torch.outer(k[t], beta[t] * (v[t] - k[t] @ state))
            rows.append(q[t] / 4 @ state)
        return torch.nn.functional.rms_norm(torch.stack(rows), [16], eps=1e-6) * torch.nn.functional.silu(gate)

    def ours(*tensors):
        inputs = plain_delta.DeltaInputs(*tensors, conv_weight=torch.ones(48, 1), norm_weight=torch.ones(16))
        return kernels.gated_delta(inputs, config, 1e-6, (100,), compile=False)

    def results(function, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in by_token]
        y = function(*leaves)
        y.backward(grad.to(dtype))
        return y, *(leaf.grad for leaf in leaves)

    for actual, expected in zip(results(ours, torch.float32), results(by_tokens, torch.float64), strict=True):
        assert (actual - expected).abs().max() < 2e-5 * expected.abs().max()


@pytest.mark.parametrize("name", ["delta", "conv of 7 taps"])
def test_changing_one_sequence_leaves_the_others_exactly_alone(name, path):
    mixer = Mixer(name)
    x = torch.randn(sum(LENGTHS), WIDTH)
    changed = x.clone()
    changed[: LENGTHS[0]] *= -10
    assert torch.equal(mixer.ours(x, LENGTHS)[LENGTHS[0] :], mixer.ours(changed, LENGTHS)[LENGTHS[0] :])


@pytest.mark.parametrize("name", ["delta", "conv of 7 taps"])
@torch.inference_mode()
def test_a_state_continues_a_sequence(name, plain):
    mixer = Mixer(name)
    pieces = (2, 1, 200, 1, 1, 30)
    x = torch.randn(sum(pieces), WIDTH)
    config = mixer.config
    shapes = [(config.conv_taps - 1, WIDTH)]
    if name == "delta":
        shapes = [(config.conv_taps - 1, config.qkv_width), (config.value_heads, config.key_dim, config.value_dim)]
    state = RecurrentState(shapes, like=x)
    state.reserve(slots=1, tokens=len(x))
    outputs = []
    for piece in x.split(pieces):
        packed = PackedFeeds([Feed(0, [0] * len(piece))], [sum(map(len, outputs))], x.device)
        outputs.append(mixer.ours(piece, (), partial(state.advance, packed)))
    actual = torch.cat(outputs)
    torch.testing.assert_close(actual, mixer.theirs(x[None])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["delta", "conv of 7 taps"])
def test_the_backward_pass_keeps_little_beside_the_projections_outputs(name, path):
    mixer = Mixer(name)
    mixer.weights.requires_grad_(False)
    saved = []

    def pack(tensor):
        detached = tensor.detach()
        saved.append(weakref.ref(detached))
        return detached

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = mixer.ours(torch.randn(sum(LENGTHS), WIDTH, requires_grad=True), LENGTHS)

    def storages(tensors):
        return {(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors if x is not None}

    kept = storages(reference() for reference in saved) - storages(mixer.weights.parameters())
    projected = sum(sizes.outputs for role, sizes in mixer.config.projections(WIDTH).items() if "in_proj" in role)
    assert 1 <= sum(size for _, size in kept) / (len(y) * projected * 4) < 1.2


def test_a_gpu_gets_a_few_operators_for_each_chunk_and_none_for_each_token():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += not operator.is_view
            return operator(*args, **kwargs or {})

    mixer = Mixer("delta", "meta")

    def operators(chunks):
        x = torch.empty(chunks * plain_delta.CHUNK, WIDTH, device="meta", requires_grad=True)
        with Counter() as counter:
            mixer.ours(x, (len(x) - 9, 9)).sum().backward()
        return counter.count

    operators(1)  # which makes the constants and the weights' gradients
    assert operators(12) - operators(2) == 3 * 10  # forward, recomputed and backward


@needs_fla
@pytest.mark.cuda
def test_fla_is_used_in_bfloat16_and_agrees():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    mixer = Mixer("delta, published sizes", "cuda:0", torch.bfloat16)
    assert fla_delta.applies(torch.empty(1, device="cuda:0", dtype=torch.bfloat16), mixer.config)
    mixer.assert_agrees(tolerance=0.05)


@needs_fla
@pytest.mark.slow
def test_fla_agrees_in_tritons_interpreter(request, monkeypatch, plain):
    if not INTERPRETING:  # Triton decides as it is imported
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::{request.node.name}"]
        child = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert child.returncode == 0 and "1 passed" in child.stdout, child.stdout
        return
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    class Index(int):
        """A loop's counter is a tensor in a compiled kernel, and a bare int in the interpreter."""

        def to(self, dtype):
            return int(self)

    monkeypatch.setattr(chunk_delta_h, "range", lambda *bounds: map(Index, range(*bounds)), raising=False)
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [0.0])  # there is no GPU to time
    monkeypatch.setattr(fla_delta, "applies", lambda x, config: True)
    monkeypatch.delattr(plain_delta, "gated_delta")
    Mixer("delta").assert_agrees((70, 2, 9))
