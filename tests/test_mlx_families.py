"""The newer families on MLX as a Mac computes them: 16 bits, adapters, compiling, and the kernels of recurrent layers.

On `mlx:cpu` the GPU's branches are forced, which checks our side of them. The `metal` tests check Metal's kernels.
"""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from family_support import MODELS, SIZES, tensors_of, tiny_model
from test_mlx_fast_paths import (
    DEVICES,
    FOUR_BITS,
    as_on_a_gpu,  # noqa: F401 (a fixture)
    assert_close,
    chats,
    engine_of,
    loss_and_gradients,
)

from homespun.backends import fast_paths
from homespun.data.batching import Batch
from homespun.data.packing import split_micro_batches
from homespun.hardware.devices import import_mlx
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.spec import EMBEDDING, PER_LAYER_TABLE, ModelSpec

pytestmark = pytest.mark.mlx

ALL_PATHS = tuple(name for name in fast_paths.FAST_PATHS if name.startswith("mlx_"))
# Between them, these have every kind of layer.
FAMILIES = ["qwen3.5-moe", "gemma2", "gemma4-small", "lfm3", "phi4-longrope", "ministral3"]
PUBLISHED_DELTA_HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
PUBLISHED_DELTA_HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


def tiny(name, method="full", **changes):
    model_type, features = MODELS[name]
    model_spec = ModelSpec(read_model_config({"model_type": model_type} | SIZES | features | changes))
    if method == "full":
        return model_spec
    quantized = {}
    if method == "qlora":
        matrices = {module: model_spec.plain.get(f"{module}.weight") for module in (EMBEDDING, PER_LAYER_TABLE)}
        matrices |= {module: model_spec.plain[f"{module}.weight"] for module in model_spec.linears}
        quantized = {module: FOUR_BITS for module, spec in matrices.items() if spec and spec.dims[-1] % 64 == 0}
    return replace(model_spec, lora=LoraConfig(4, 8, 0.1, tuple(model_spec.linears)), quantized=quantized)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_packed_qlora_with_dropout_equals_the_twins_one_chat_at_a_time(name, device):
    model_spec = tiny(name, "qlora", **{"hidden_size_per_layer_input": 64} if name == "gemma4-small" else {})
    rows = chats((70, 9, 33))
    expected = loss_and_gradients(engine_of(model_spec, device, disabled=ALL_PATHS), *([chat] for chat in rows))
    for attention in ("fused", "blockwise"):
        engine = engine_of(model_spec, device, recompute=2, attention=attention, attention_block=32)
        assert_close(loss_and_gradients(engine, rows), expected, tolerance=3e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-small", "lfm3"])
def test_16_bits_lose_about_as_much_as_in_transformers(name, precision, device):
    rows = chats((30, 9))

    def by_transformers(dtype):
        model = copy.deepcopy(tiny_model(name)).to(dtype)
        model.zero_grad()
        for chat in rows:
            logits = model(torch.tensor(chat.inputs[None]).long(), use_cache=False).logits[0].float()
            torch.nn.functional.cross_entropy(logits, torch.tensor(chat.targets).long(), reduction="sum").backward()
        return np.concatenate([parameter.grad.float().numpy().ravel() for parameter in model.parameters()])

    fast_paths_off = ("mlx_cross_entropy",) if device == "mlx:cpu" else ()  # on a CPU it sums in 16 bits
    engine = engine_of(tiny(name), device, disabled=fast_paths_off, precision=precision)
    tensors = tensors_of(tiny_model(name))
    engine.load_tensors((key, tensors[key]) for key in engine.model_spec.tensors)
    engine.forward_backward(Batch.of(rows), 1.0)
    ours = np.concatenate([engine.get_tensor(f"{key}:grad").ravel() for key, _ in tiny_model(name).named_parameters()])
    exact = by_transformers(torch.float32)
    assert np.linalg.norm(ours - exact) < 3 * np.linalg.norm(by_transformers(getattr(torch, precision)) - exact)


@pytest.mark.metal  # a CPU would take minutes to build the kernels
@pytest.mark.parametrize("name", FAMILIES)
def test_a_compiled_pass_serves_other_tokens(name):
    plain, compiled = (engine_of(tiny(name), "mlx", compile=compile, recompute=1) for compile in (False, True))
    for rows in (chats((70, 70), seed) for seed in (0, 1)):
        assert_close(loss_and_gradients(compiled, rows), loss_and_gradients(plain, rows))


@pytest.mark.parametrize("device", DEVICES)
def test_longrope_goes_by_a_chats_length_without_its_padding(device):
    engine = engine_of(tiny("phi4-longrope"), device)
    long, short = chats((70, 64))  # the original context is 64 tokens
    [packed] = split_micro_batches([long, short], 2, 128, pack=True)
    assert packed.lengths[1] > 64
    alone = [engine.score(Batch.of([chat]))[0] for chat in (long, short)]
    np.testing.assert_allclose(engine.score(packed)[0], np.concatenate(alone), atol=1e-4)


def delta_inputs(rows, length, key_heads, heads, dim):
    """Each head has another decay, from none to one that leaves nothing."""
    rng = np.random.default_rng(0)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in rng.normal(size=(2, rows, length, key_heads, dim)))
    v = rng.normal(size=(rows, length, heads, dim))
    log_decay = -(rng.uniform(size=(rows, length, heads)) ** 8) * np.geomspace(1e-4, 1e3, heads)
    return [q, k, v, log_decay, rng.uniform(size=(rows, length, heads)), rng.normal(size=(rows, heads, dim, dim))]


def outputs_and_gradients(rule, inputs):
    mx = import_mlx()
    inputs = [mx.array(array, mx.float32) for array in inputs]
    cotangents = [mx.sin(inputs[2]), mx.sin(inputs[5])]
    outputs, gradients = mx.vjp(rule, inputs, cotangents)
    return dict(enumerate(map(np.array, [*outputs, *gradients])))


@pytest.mark.parametrize("repeats_a_key", [False, True])
def test_chunks_equal_mlxs_loop_over_tokens_under_any_decay(repeats_a_key):
    from homespun.backends.mlx.delta_rule import delta_rule

    mx = import_mlx()
    inputs = delta_inputs(rows=2, length=131, key_heads=2, heads=4, dim=8)
    if repeats_a_key:  # the worst case for the triangular system
        inputs[1][:] = inputs[1][:, :1]
        inputs[4][:] = 0.999

    def by_tokens(q, k, v, log_decay, beta, state):
        return mx.fast.gated_delta_update(q, k, v, mx.exp(log_decay), beta, state)

    assert_close(outputs_and_gradients(delta_rule, inputs), outputs_and_gradients(by_tokens, inputs), tolerance=2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "length", "calls"), [(2, 19, [(1, 8), (1, 8), (1, 3)] * 2), (3, 4, [(2, 4), (1, 4)])])
def test_the_delta_kernel_gets_few_tokens_a_call_and_equals_its_twin(rows, length, calls, device, monkeypatch):
    from homespun.backends.mlx import delta_rule

    mx = import_mlx()
    engine_of(tiny("lfm2"), device)  # which selects the device
    monkeypatch.setattr(delta_rule, "KERNEL_TOKENS", 8)
    if device == "mlx:cpu":  # where MLX computes any shape, slowly
        monkeypatch.setattr(delta_rule, "has_kernel", lambda *shape: True)
    inputs = delta_inputs(rows, length, *((2, 4, 8) if device == "mlx:cpu" else (16, 32, 128)))
    shapes = []
    kernel = mx.fast.gated_delta_update

    def recorded(q, *others, **options):
        shapes.append(q.shape[:2])
        return kernel(q, *others, **options)

    monkeypatch.setattr(mx.fast, "gated_delta_update", recorded)
    found = outputs_and_gradients(delta_rule.delta_rule, inputs)
    fast_paths.set_disabled(["mlx_gated_delta"])
    assert_close(found, outputs_and_gradients(delta_rule.delta_rule, inputs))
    assert shapes == calls


@pytest.mark.parametrize("device", DEVICES)
def test_heads_of_the_published_size_train_and_generate_as_with_the_twins(device):
    model_spec = tiny("qwen3.5", num_hidden_layers=1, layer_types=["linear_attention"], **PUBLISHED_DELTA_HEADS)
    asked = set()

    def results(disabled):
        engine = engine_of(model_spec, device, disabled=disabled)
        generation = engine.start_generation()
        generation.extend([1, 2, 3])
        lengths = (5, 5) if device == "mlx:cpu" else (300, 40, 9)
        return {"logits": generation.extend([4])} | loss_and_gradients(engine, chats(lengths))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast_paths, "_listener", asked.add)
        found = results(disabled=())
    assert {"mlx_gated_delta", "mlx_conv"} <= asked
    assert_close(found, results(disabled=("mlx_gated_delta", "mlx_conv")), tolerance=1e-3)


def test_only_layers_that_metal_cannot_fuse_get_a_block_mask():
    from homespun.backends.engine import ExecutionConfig
    from homespun.backends.mlx.block_attention import block_masks

    def masked(name, lengths, **changes):
        config = tiny(name, head_dim=64, **changes).config
        masks = block_masks(config, ExecutionConfig(attention="blockwise"), Batch.of(chats(lengths)))
        return [mask is not None for mask in masks]

    assert masked("gemma3", (12, 5)) == [False, False]
    assert masked("gemma3", (13, 5)) == [True, False]  # longer than the first layer's window
    assert masked("gemma4-unified", (12, 5), global_head_dim=512) == [False, True]
    assert masked("gemma2", (12, 5)) == [True, True]  # it has a soft cap


def test_kernels_in_the_passes_of_gated_delta_layers():
    from mlx_counting import count_step

    model_spec = tiny("qwen3.5", "lora", **PUBLISHED_DELTA_HEADS)
    model_spec = replace(model_spec, lora=replace(model_spec.lora, dropout=0.0))
    counts = count_step(model_spec)
    assert counts.passes.total() <= 1100  # two such layers and one of attention
    assert counts.token.total() <= 200
    assert count_step(model_spec, disabled=("mlx_gated_delta",)).passes.total() > 1.5 * counts.passes.total()


@pytest.mark.parametrize("value_heads", [16, 32, 48, 64])
def test_the_self_test_of_a_published_qwen_has_heads_that_reach_metals_kernel(value_heads):
    from homespun.backends.mlx.delta_kernel import backward_scratch
    from homespun.selftest.miniatures import GPU_DELTA_LAYER, layers_for_gpu

    config = tiny("qwen3.5", **PUBLISHED_DELTA_HEADS | {"linear_num_value_heads": value_heads}).config
    assert backward_scratch(layers_for_gpu(config)[0].mixer) > 0
    assert backward_scratch(GPU_DELTA_LAYER.mixer) > 0
