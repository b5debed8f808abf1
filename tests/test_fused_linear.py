"""The fused products that a GPU uses, forced on here, against the separate ones and against transformers with peft."""

import numpy as np
import peft
import pytest
import torch
from support import gradients_of, reference_model
from torch.utils._python_dispatch import TorchDispatchMode

from homespun.backends import fast_paths
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch import decoder, kernels, layers, linear
from homespun.backends.torch.kernels import cpu_matmul, onednn
from homespun.data.batching import Batch, Example
from homespun.hardware.devices import find_device
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig, quantize
from homespun.model.spec import ModelSpec
from homespun.optim.rules import Optimizer, Rates

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]
ALL = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
FOUR_BITS = dict.fromkeys(ALL, 4)
ROWS = np.random.default_rng(0).integers(0, 300, (2, 25), dtype=np.int32)
BATCH = Batch.of([Example(row[:-1], row[1:], row=index) for index, row in enumerate(ROWS)])
# Each case, and the matrix products in one layer's forward pass. A product with adapters takes three.
CASES = {
    "lora": ({"adapted": ALL}, 12),
    "biases": ({"adapted": ALL, "family": "qwen2"}, 12),
    "qk-norm": ({"adapted": ALL, "family": "qwen3"}, 12),
    "some-adapters": ({"adapted": ("q_proj", "v_proj")}, 10),
    "dropout": ({"adapted": ALL, "dropout": 0.3}, 21),
    "qlora": ({"adapted": ALL, "bits": FOUR_BITS}, 12),
    "mixed-bits": ({"adapted": ALL, "bits": FOUR_BITS | {"v_proj": 8}}, 18),
    "partly-quantized": ({"adapted": ALL, "bits": {"up_proj": 8}}, 15),
    "recomputed": ({"adapted": ALL, "bits": FOUR_BITS, "recompute": 2}, 12),
    "full": ({"family": "qwen2"}, 7),
    "full-bfloat16": ({"family": "qwen2", "precision": "bfloat16"}, 4),
    "qlora-bfloat16": ({"adapted": ALL, "bits": FOUR_BITS, "precision": "bfloat16"}, 12),
}


@pytest.fixture(autouse=True)
def pytorchs_own_products(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(onednn, "PREFER_ONEDNN", False)
    monkeypatch.setattr(cpu_matmul, "SUITS_PROCESSOR", False)
    yield
    fast_paths.set_disabled(())


def tiny_model(family="llama"):
    return reference_model(family, hidden_size=64, intermediate_size=96, head_dim=16)


def make_engine(device="cpu", family="llama", adapted=(), dropout=0.0, bits=None, fused=True, **execution):
    model = tiny_model(family)
    config = read_model_config(model.config.to_dict())
    short_names = {module: module.rpartition(".")[2] for module in [*ModelSpec(config).linears, "lm_head"]}
    modules = tuple(module for module, short in short_names.items() if short in adapted)
    quantized = {
        module: QuantConfig(bits=bits[short], group=32)
        for module, short in short_names.items()
        if short in (bits or {})
    }
    model_spec = ModelSpec(config, LoraConfig(4, 12, dropout, modules) if adapted else None, quantized)

    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for module, quant_config in quantized.items():
        parts = quantize(tensors[f"{module}.weight"], quant_config)
        tensors |= {f"{module}.{part}": array for part, array in parts.items()}
    rng = np.random.default_rng(0)
    for name, spec in model_spec.tensors.items():
        if spec.role == "adapter":
            tensors[name] = rng.normal(0, 0.1, spec.dims).astype(np.float32)
        elif spec.role == "noise":
            tensors[name] = model_spec.initial(name, seed=0)

    engine = open_engine(
        find_device(device), model_spec, ExecutionConfig(**execution), Optimizer("adamw", 0, 0.9, 0.95)
    )
    fast_paths.set_disabled(() if fused else ("fused_linear",))
    engine.load_tensors((name, tensors[name]) for name in model_spec.tensors)
    return engine


def loss_and_gradients(engine):
    for _ in range(2):  # the second micro-batch adds to the first
        engine.forward_backward(BATCH, 0.01)
    return engine.loss_and_grad_norm()[0], gradients_of(engine)


def assert_close(ours, expected, precision="float32"):
    tolerance = 1e-4 if precision == "float32" else 5e-2
    assert ours[0] == pytest.approx(expected[0], rel=tolerance / 10)
    assert ours[1].keys() == expected[1].keys()
    for name, grad in expected[1].items():
        assert np.linalg.norm(ours[1][name] - grad) < tolerance * np.linalg.norm(grad), name


class ProductCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_fused_products_equal_separate_ones(case, device):
    options, products = CASES[case]
    expected = loss_and_gradients(make_engine(device, fused=False, **options))
    engine = make_engine(device, **options)
    assert_close(loss_and_gradients(engine), expected, engine.execution.precision)

    fast_paths.set_disabled(["triton_quantized_matmul"])  # which would take the last layer's few tokens, uncounted
    with ProductCount() as counted:
        engine.model.forward(BATCH, torch.arange(4, device=device), engine.execution)
    assert counted.count == 2 * products


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("adapted", "precision"), [(ALL, "float32"), (("q_proj", "v_proj"), "float32"), ((), "bfloat16")]
)
def test_fused_products_equal_transformers_and_peft(adapted, precision, device):
    engine = make_engine(device, "qwen2", adapted, precision=precision)
    model = tiny_model("qwen2")
    if adapted:
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=12, target_modules=list(adapted)), model)
    parameters = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    for name, parameter in parameters.items():
        parameter.data = torch.tensor(engine.get_tensor(name))
    rows = torch.tensor(ROWS).long()
    logits = model(rows[:, :-1]).logits
    loss = 2 * torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum")
    (0.01 * loss).backward()
    expected = loss.item(), {name: parameter.grad.numpy() for name, parameter in parameters.items()}
    assert_close(loss_and_gradients(engine), expected, precision)


@pytest.mark.parametrize("device", DEVICES)
def test_joined_matrices_keep_their_names_through_generating_and_training(device):
    def run(fused):
        engine = make_engine(device, adapted=ALL, bits=FOUR_BITS | {"lm_head": 4}, fused=fused)
        logits = [engine.start_generation().extend([1, 2, 3])]
        engine.forward_backward(BATCH, 0.01)
        engine.optimizer_step(Rates(1e-3, 1.0, 1))
        replaced = "model.layers.0.self_attn.v_proj.scales"
        engine.load_tensors([(replaced, 2 * engine.get_tensor(replaced))])
        generation = engine.start_generation()
        logits += [generation.extend([1, 2, 3]), generation.extend([4])]
        frozen = engine.model_spec.tensors.keys() - engine.model_spec.trained.keys()
        return logits, {name: engine.get_tensor(name) for name in frozen}

    expected_logits, expected_tensors = run(fused=False)
    logits, tensors = run(fused=True)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)
    np.testing.assert_equal(tensors, expected_tensors)


@pytest.mark.parametrize("device", DEVICES)
def test_generation_dequantizes_the_head_in_slabs(device, monkeypatch):
    engine = make_engine(device, adapted=ALL, bits={"lm_head": 4})
    fast_paths.set_disabled(["triton_quantized_matmul", "cpu_kernels"])
    expected = engine.start_generation().extend([1, 2, 3])
    heights = []
    dequantize = kernels.dequantize
    monkeypatch.setattr(
        kernels, "dequantize", lambda codes, *rest: heights.append(len(codes)) or dequantize(codes, *rest)
    )
    monkeypatch.setattr(decoder, "HEAD_SLAB", 128 * 64)
    np.testing.assert_allclose(engine.start_generation().extend([1, 2, 3]), expected, atol=1e-5)
    assert heights == [128, 128, 44]


def test_gradients_that_have_no_buffer_go_through_autograd():
    """As under FSDP, whose gathered parameters start each backward pass with no gradient."""
    torch.manual_seed(0)
    shapes = {"weight": (8, 6), "lora_A": (2, 6), "lora_B": (8, 2)}
    module = {part: torch.randn(shape, requires_grad=True) for part, shape in shapes.items()}
    x = torch.randn(5, 6, requires_grad=True)
    ours = linear.linear(x, module, linear.LoraInputs(scale=3.0))
    expected = x @ (module["weight"] + 3 * module["lora_B"] @ module["lora_A"]).T
    grads = [torch.autograd.grad(y.square().sum(), [x, *module.values()]) for y in (ours, expected)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-3)


def compile_with(backend, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(layers, "compiled", lambda function: torch.compile(function, backend=backend, fullgraph=True))
    monkeypatch.setattr("homespun.backends.torch.engine.can_compile", lambda device: True)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["qlora", "dropout", "full-bfloat16"])
def test_compiled_fused_products_equal_separate_ones(case, device, monkeypatch):
    options, _ = CASES[case]
    expected = loss_and_gradients(make_engine(device, fused=False, **options))
    # Inductor's passes and partitioner, without the minute that a C++ compiler would add.
    compile_with("aot_eager_decomp_partition" if device == "cpu" else "inductor", monkeypatch)
    engine = make_engine(device, compile=True, **options)
    assert_close(loss_and_gradients(engine), expected, engine.execution.precision)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("compile", "fused"),
    [(False, True), *(pytest.param(True, fused, marks=pytest.mark.slow) for fused in (True, False))],
)
def test_qlora_keeps_no_dequantized_matrix(compile, fused, device, monkeypatch):
    compile_with("aot_eager_decomp_partition" if device == "cpu" else "inductor", monkeypatch)
    engine = make_engine(device, adapted=ALL, bits=FOUR_BITS, fused=fused, compile=compile)
    batch = Batch.of([Example(ROWS[0, :7], ROWS[0, 1:8])])  # so short that every activation is smaller than a matrix
    kept = []

    def keep(tensor):
        kept.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        engine.model.forward(batch, torch.arange(7, device=device), engine.execution)
    smallest_matrix = min(spec.inputs * spec.outputs for spec in engine.model_spec.linears.values())
    assert any(tensor.dtype == torch.uint8 for tensor in kept)
    assert max(tensor.numel() for tensor in kept if tensor.is_floating_point()) < smallest_matrix
