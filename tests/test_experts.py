"""Experts that are quantized or have adapters, on each way to compute them. test_new_families.py has the plain ones."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chat_support import tune, write_chats, write_model
from support import column, mlx_peak_growth, tensors

from homespun.backends import fast_paths
from homespun.backends.torch import expert_products, experts, kernels
from homespun.backends.torch.arrays import from_numpy
from homespun.backends.torch.linear import LoraInputs
from homespun.hardware.devices import installed
from homespun.model.layers import ExpertsConfig
from homespun.model.lora import LoraConfig, dropout_mask
from homespun.model.quantization import QuantConfig, dequantize, quantize

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
WIDTH = 96
CONFIG = ExpertsConfig(count=6, top_k=2, width=32)
LORA = LoraConfig(rank=8, alpha=16, dropout=0.25, modules=())
FOUR_BITS = QuantConfig(bits=4, group=32)
METHODS = ["full", "lora", "qlora", "quantized"]
UNUSED = 1  # the expert that no token chooses


class Case:
    """A mixture's tensors and inputs, in NumPy."""

    def __init__(self, method, tokens, config=CONFIG, width=WIDTH):
        random = np.random.default_rng(0)

        def normal(*dims):
            return random.standard_normal(dims, np.float32) * dims[-1] ** -0.5

        self.config = config
        self.trained = {"full": ["weight"], "quantized": []}.get(method, ["lora_A", "lora_B"])
        self.x = normal(tokens, width) * width**0.5
        self.grad = normal(tokens, width)
        self.noise = random.integers(-(2**31), 2**31, tokens, np.int32)
        used = np.delete(np.arange(config.count), UNUSED)
        self.chosen = np.stack([random.choice(used, config.top_k, replace=False) for _ in range(tokens)])
        self.weights = random.random(self.chosen.shape, np.float32)
        self.layer = {}
        for role, (outputs, inputs, _, count) in config.projections(width).items():
            module = {"weight": normal(count, outputs, inputs)}
            if method in ("qlora", "quantized"):
                module = quantize(module["weight"], FOUR_BITS)
            if "lora" in method:
                module |= {"lora_A": normal(count, LORA.rank, inputs), "lora_B": normal(count, outputs, LORA.rank) / 4}
                module["noise"] = random.integers(-(2**31), 2**31, inputs, np.int32)
            self.layer[role] = module

    def torch_layer(self, device="cpu"):
        return {
            role: {
                part: from_numpy(array).to(device, copy=True).requires_grad_(part in self.trained)
                for part, array in module.items()
            }
            for role, module in self.layer.items()
        }

    def results(self, y, x, weights, layer):
        """The output, and every gradient."""
        y.backward(torch.tensor(self.grad).to(y))
        found = [y.detach(), x.grad, weights.grad, *(layer[role][part].grad for role in layer for part in self.trained)]
        return [tensor.float().cpu().numpy() for tensor in found]

    def expected(self):
        """Every expert computes every token, under autograd."""
        x, weights = (torch.tensor(array, requires_grad=True) for array in (self.x, self.weights))
        layer = self.torch_layer()

        def project(x, role):
            module = layer[role]
            matrices = torch.tensor(dequantize(self.layer[role], FOUR_BITS)) if "scales" in module else module["weight"]
            if "lora_A" not in module:
                return x @ matrices.mT
            dropped = x * dropout_mask(torch.tensor(self.noise), module["noise"], LORA.dropout) / (1 - LORA.dropout)
            return x @ matrices.mT + LORA.scale * dropped @ (module["lora_B"] @ module["lora_A"]).mT

        gate, up = project(x, "experts_gate_up").chunk(2, -1)
        outputs = project(F.silu(gate) * up, "experts_down")  # (experts, tokens, width)
        y = (outputs[self.chosen, np.arange(len(x))[:, None]] * weights[..., None]).sum(1)
        return self.results(y, x, weights, layer)

    def torch_mixture(self, layer, device="cpu", dtype=torch.float32):
        x = torch.tensor(self.x).to(device, dtype).requires_grad_()
        weights = torch.tensor(self.weights, device=device, requires_grad=True)
        routing = experts.Routing(torch.tensor(self.chosen, device=device), weights, probabilities=None)
        lora = LoraInputs(LORA.scale, LORA.dropout, torch.tensor(self.noise, device=device))
        return experts.mixture(x, routing, layer, self.config, lora), x, weights

    def on_torch(self, device="cpu", dtype=torch.float32):
        layer = self.torch_layer(device)
        for part in self.trained[:1]:  # the engine's tensors have a buffer for their gradient, and FSDP's have none
            layer["experts_down"][part].grad = torch.zeros_like(layer["experts_down"][part])
        return self.results(*self.torch_mixture(layer, device, dtype), layer)

    def mlx_mixture(self, dtype):
        """A function of the list of differentiable arrays, and that list."""
        import mlx.core as mx

        from homespun.backends.mlx import experts

        layer = {role: {part: mx.array(array) for part, array in module.items()} for role, module in self.layer.items()}
        names = [(role, part) for role in layer for part in self.trained]

        def mixture(x, weights, *trained):
            for (role, part), array in zip(names, trained, strict=True):
                layer[role][part] = array
            routing = experts.Routing(mx.array(self.chosen.astype(np.uint32))[None], weights[None], probabilities=None)
            lora = None if "weight" in self.trained else LORA
            return experts.mixture(x[None], routing, layer, self.config, lora, mx.array(self.noise)[None])[0]

        inputs = [mx.array(self.x).astype(dtype), mx.array(self.weights)]
        return mixture, inputs + [layer[role][part] for role, part in names]


def assert_close(found, expected, tolerance=1e-5):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert np.abs(ours - theirs).max() < tolerance * np.abs(theirs).max(), index


@pytest.fixture(autouse=True)
def all_paths_on():
    fast_paths.set_disabled(())
    yield
    fast_paths.set_disabled(())


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("method", METHODS)
def test_the_loop(method, tokens):
    case = Case(method, tokens)
    assert_close(case.on_torch(), case.expected())
    if tokens > 1:
        assert_close(case.on_torch(dtype=torch.bfloat16), case.expected(), 0.03)


@pytest.mark.skipif(not INTERPRETING, reason="the next test runs it")
@pytest.mark.parametrize(
    ("method", "tokens", "dtype", "tolerance"),
    [("qlora", 1, torch.float32, 1e-5), ("full", 18, torch.float32, 1e-5), ("quantized", 70, torch.bfloat16, 0.1)],
)
def test_tritons_kernels_in_the_interpreter(method, tokens, dtype, tolerance, monkeypatch):
    """Two experts get every token, which is more than a tile of them. The interpreter truncates to bfloat16."""
    monkeypatch.setattr(expert_products, "LoopedProducts", None)
    fast_paths.set_disabled(["triton_swiglu"])
    case = Case(method, tokens, ExpertsConfig(count=3, top_k=2, width=32))
    assert_close(case.on_torch(dtype=dtype), case.expected(), tolerance)


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETING or not installed("triton"), reason="needs Triton")
def test_tritons_kernels_in_a_process_that_interprets():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "in_the_interpreter"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_grouped_product_with_garbage_for_an_unused_expert(method, monkeypatch):
    """A CPU checks the operands' layouts as a GPU does, and then loops."""

    def as_on_blackwell(a, b, offs, grouped_mm=F.grouped_mm):
        product = grouped_mm(a, b, offs=offs)
        if product.ndim == 3:
            product[UNUSED] = torch.nan
        return product

    monkeypatch.setattr(F, "grouped_mm", as_on_blackwell)
    monkeypatch.setattr(expert_products, "has_grouped_mm", lambda x: True)
    monkeypatch.setattr(expert_products, "LoopedProducts", None)
    case = Case(method, tokens=37)
    assert_close(case.on_torch(dtype=torch.bfloat16), case.expected(), 0.03)


@pytest.mark.cuda
@pytest.mark.parametrize("disabled", [(), ("grouped_mm",), ("grouped_mm", "triton_experts")], ids=str)
@pytest.mark.parametrize("tokens", [1, 999])
@pytest.mark.parametrize("method", METHODS)
def test_each_path_of_an_nvidia_card(method, tokens, disabled):
    fast_paths.set_disabled(disabled)
    case = Case(method, tokens, ExpertsConfig(count=128, top_k=8, width=96), width=256)
    expected = case.expected()
    assert_close(case.on_torch("cuda"), expected)
    half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    assert_close(case.on_torch("cuda", half), expected, 0.03)


@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_is_never_waited_for(method):
    """The meta device makes a GPU's choices, and has no values to read."""
    if not installed("triton"):
        pytest.skip("needs Triton")
    case = Case(method, tokens=9)
    y, x, _ = case.torch_mixture(case.torch_layer("meta"), "meta", torch.bfloat16)
    y.backward(torch.empty_like(y))
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("method", METHODS)
def test_pytorch_keeps_little_more_than_the_first_product(method):
    case = Case(method, tokens=50)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        case.torch_mixture(case.torch_layer())
    ranks = 2 * LORA.rank if "lora" in method else 0
    assert sum(kept) == 50 * (WIDTH + CONFIG.top_k * (2 * CONFIG.width + 1 + ranks))


def test_a_generated_token_dequantizes_only_its_experts(monkeypatch):
    weights = []

    def counting(*arguments, dequantize=kernels.dequantize):
        matrix = dequantize(*arguments)
        weights.append(matrix.numel())
        return matrix

    monkeypatch.setattr(kernels, "dequantize", counting)
    case = Case("qlora", tokens=1)
    case.torch_mixture(case.torch_layer())
    assert sum(weights) == CONFIG.top_k * 3 * WIDTH * CONFIG.width


@pytest.fixture(params=["cpu", "cpu as a GPU", pytest.param("gpu", marks=pytest.mark.metal)])
def mx(request, monkeypatch):
    import mlx.core as mx

    mx.set_default_device(mx.gpu if request.param == "gpu" else mx.cpu)
    if request.param == "cpu as a GPU":
        monkeypatch.setattr("homespun.backends.mlx.fused.on_gpu", lambda: True)
        fast_paths.set_disabled(["mlx_compile"])
    return mx


@pytest.mark.mlx
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("method", METHODS)
def test_mlx(method, tokens, mx):
    case = Case(method, tokens)
    for dtype, tolerance in ((mx.float32, 1e-5), (mx.bfloat16, 0.05)):
        [y], grads = mx.vjp(*case.mlx_mixture(dtype), [mx.array(case.grad).astype(dtype)])
        assert y.dtype == dtype
        assert_close([np.array(array.astype(mx.float32)) for array in (y, *grads)], case.expected(), tolerance)


@pytest.mark.mlx
@pytest.mark.parametrize("tokens", [1, 16])
def test_mlx_holds_few_dequantized_experts_at_once(tokens, mx):
    """Through eight layers and back."""
    config = ExpertsConfig(count=32, top_k=2, width=128)
    layer_bytes = 4 * 3 * config.count * config.width * 128
    mixture, (x, weights) = Case("quantized", tokens, config, width=128).mlx_mixture(mx.float32)

    def layers(x):
        for _ in range(8):
            x = x + mixture(x, weights)
        return x.sum()

    mx.eval(x, weights)
    peak = mlx_peak_growth(lambda: mx.eval(mx.value_and_grad(layers)(x)))
    assert peak < (0.5 if tokens == 1 else 3) * layer_bytes


@pytest.mark.slow
@pytest.mark.mlx
def test_qlora_with_dropout_trains_the_experts_alike_on_both_back_ends():
    write_model(family="qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    write_chats()
    settings = {"method": "qlora", "lora_targets": ["experts"], "lora_dropout": 0.1, "optimizer_bits": 8, "steps": 4}
    tune("torch", device="cpu", lr=0.01, **settings)
    tune("mlx", device="mlx:cpu", lr=0.01, **settings)
    assert column("mlx") == pytest.approx(column("torch"), rel=1e-3)
    assert column("torch", "load_balancing_loss") == []
    assert np.abs(tensors("torch")["model.layers.0.mlp.experts.down_proj.lora_B.weight"]).max((1, 2)).all()
