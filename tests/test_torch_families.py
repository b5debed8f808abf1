"""The newer families on PyTorch under the settings that test_new_families.py leaves at their defaults."""

import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from counting import Counter, as_cuda
from family_support import our_name, tensors_of, tiny_config, tiny_model

from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch import compiling, linear
from homespun.data.batching import IGNORE_INDEX, Example
from homespun.data.packing import split_micro_batches
from homespun.errors import InputError
from homespun.hardware.devices import find_device
from homespun.hardware.known_devices import known_device
from homespun.model.config import read_model_config, trust_and_apply_pattern
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig, dequantize, quantize
from homespun.model.spec import EMBEDDING, PER_LAYER_PROJECTION, PER_LAYER_TABLE, ModelSpec
from homespun.optim.rules import Optimizer
from homespun.planning.execution import choose_precision
from homespun.planning.memory import requires_blockwise

ADAMW = Optimizer("adamw", 0, 0.9, 0.95)
SEQ_LEN = 128
# Between them, these have nearly every feature of a layer.
VARIED = ["gemma4-small", "gemma4-moe", "qwen3.5-moe", "lfm3", "phi4-longrope"]


def chats(lengths=(70, 21, 9)):
    """Only the second half of each is trained on."""
    examples = []
    for length in lengths:
        tokens = np.random.default_rng(length).integers(0, 297, length + 1, dtype=np.int32)
        targets = np.where(np.arange(length) < length // 2, IGNORE_INDEX, tokens[1:]).astype(np.int32)
        examples.append(Example(tokens[:-1], targets, dropout_seed=length))
    return examples


def spec_of(name):
    return ModelSpec(read_model_config(tiny_model(name).config.to_dict()))


def engine_for(spec, tensors, **execution):
    cpu = find_device("cpu")
    if requires_blockwise(spec.config, cpu, SEQ_LEN):
        execution["attention"] = "blockwise"
    engine = open_engine(cpu, spec, ExecutionConfig(**execution), ADAMW)
    engine.load_tensors((name, tensors[name]) for name in spec.tensors)
    return engine


def our_gradients(spec, tensors, examples, rows=2, **execution):
    engine = engine_for(spec, tensors, **execution)
    for batch in split_micro_batches(examples, rows, SEQ_LEN, pack=True):
        engine.forward_backward(batch, 1.0)
    return {name: engine.get_tensor(f"{name}:grad") for name in spec.trained}


def backward_in_transformers(model, examples):
    model.zero_grad()
    for example in examples:
        logits = model(torch.tensor(example.inputs[None]).long(), use_cache=False).logits[0]
        targets = torch.tensor(example.targets).long()
        F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum").backward()


def their_gradients(name, examples):
    model = tiny_model(name)
    backward_in_transformers(model, examples)
    return {our_name(key): parameter.grad.numpy().copy() for key, parameter in model.named_parameters()}


def assert_close(gradients, expected, tolerance=1e-4):
    assert gradients.keys() == expected.keys()
    for name, grad in gradients.items():
        assert np.linalg.norm(grad - expected[name]) < tolerance * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize(("recompute", "attention"), [(0, "fused"), (3, "fused"), (5, "blockwise")])
def test_layers_that_borrow_keys_skip_the_tokens_without_targets(recompute, attention):
    spec = spec_of("gemma4-small")
    assert spec.config.cross_decoder == range(2, 5)
    tensors = tensors_of(tiny_model("gemma4-small"))
    gradients = our_gradients(spec, tensors, chats(), recompute=recompute, attention=attention, attention_block=16)
    assert_close(gradients, their_gradients("gemma4-small", chats()))


def test_padding_does_not_take_a_sequence_past_longropes_short_context():
    examples = chats((70, 60))  # the second is padded to 90 tokens, and the short context has 64
    gradients = our_gradients(spec_of("phi4-longrope"), tensors_of(tiny_model("phi4-longrope")), examples)
    assert_close(gradients, their_gradients("phi4-longrope", examples))


def adapted(name, quantized=False, dropout=0.0):
    """A spec with an adapter on every linear map, its tensors, and the dequantized tensors of its base."""
    base = spec_of(name)
    dense = tensors_of(tiny_model(name))
    tensors = dict(dense)
    quant_config = QuantConfig(bits=4, group=32)
    tables = [EMBEDDING, *([PER_LAYER_TABLE, PER_LAYER_PROJECTION] if base.config.per_layer_embedding else [])]
    modules = [*base.linears, *tables] if quantized else []
    for module in modules:
        parts = quantize(dense[f"{module}.weight"], quant_config)
        tensors |= {f"{module}.{part}": array for part, array in parts.items()}
        dense[f"{module}.weight"] = dequantize(parts, quant_config)
    lora = LoraConfig(rank=2, alpha=3, dropout=dropout, modules=tuple(base.linears))
    spec = ModelSpec(base.config, lora, dict.fromkeys(modules, quant_config))
    rng = np.random.default_rng(0)
    for key, tensor_spec in spec.tensors.items():
        if tensor_spec.role == "adapter":
            tensors[key] = rng.normal(0, 0.1, tensor_spec.dims).astype(np.float32)
        elif tensor_spec.role == "noise":
            tensors[key] = spec.initial(key, seed=0)
    return spec, tensors, dense


@pytest.mark.parametrize(("quantized", "fused"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("name", VARIED)
def test_adapters_get_the_gradients_that_transformers_gives_the_merged_weights(name, quantized, fused, monkeypatch):
    if not fused:  # as on MPS, where each map has a product of its own
        monkeypatch.setattr(linear, "FUSING_DEVICES", ())
    spec, tensors, dense = adapted(name, quantized)
    pairs = {module: [tensors[f"{module}.lora_{part}.weight"] for part in "AB"] for module in spec.lora.modules}
    for module, (a, b) in pairs.items():
        dense[f"{module}.weight"] = dense[f"{module}.weight"] + spec.lora.scale * b @ a
    model = copy.deepcopy(tiny_model(name))
    parameters = {our_name(key): parameter for key, parameter in model.named_parameters()}
    for key, parameter in parameters.items():
        parameter.data = torch.from_numpy(dense[key])
    backward_in_transformers(model, chats())

    expected = {}
    for module, (a, b) in pairs.items():
        grad = spec.lora.scale * parameters[f"{module}.weight"].grad.numpy()
        expected[f"{module}.lora_A.weight"] = b.swapaxes(-1, -2) @ grad
        expected[f"{module}.lora_B.weight"] = grad @ a.swapaxes(-1, -2)
    assert_close(our_gradients(spec, tensors, chats(), recompute=int(quantized)), expected, tolerance=3e-4)


@pytest.mark.parametrize("name", ["gemma4-small", "qwen3.5-moe"])
def test_dropout_depends_neither_on_the_packing_nor_on_recomputing(name):
    spec, tensors, _ = adapted(name, dropout=0.3)
    packed = our_gradients(spec, tensors, chats())
    # Weights of 0 in place of missing targets keep every token in every layer.
    weighted = [chat._replace(targets=chat.targets.clip(0), weights=chat.targets >= 0) for chat in chats()]
    alone = [our_gradients(spec, tensors, [chat], recompute=spec.config.num_layers) for chat in weighted]
    assert_close(packed, {key: sum(gradients[key] for gradients in alone) for key in packed})
    with pytest.raises(AssertionError):
        assert_close(packed, our_gradients(*adapted(name)[:2], chats()), tolerance=0.1)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.3), ("float16", 0.05)])
@pytest.mark.parametrize("name", ["gemma4-small", "qwen3.5", "lfm3"])
def test_16_bits_give_nearly_the_same_gradient(name, precision, tolerance):
    gradients = our_gradients(spec_of(name), tensors_of(tiny_model(name)), chats(), precision=precision)
    expected = their_gradients(name, chats())
    ours, theirs = (np.concatenate([each[key].ravel() for key in expected]) for each in (gradients, expected))
    assert 0 < np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gemma3", "bfloat16"), ("gemma4-small", "bfloat16"), ("qwen3.5", "bfloat16"), ("phi3", "float16")],
)
def test_families_that_overflow_float16_are_not_given_it(name, expected):
    assert choose_precision("auto", known_device("m1"), spec_of(name).config) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-small", "qwen3-moe"])
def test_each_part_of_a_layer_compiles_whole_and_once_for_all_batches(name, monkeypatch):
    without_inductor = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, options: without_inductor(function))
    compiling.compiled.cache_clear()
    torch._dynamo.reset()
    spec, tensors, _ = adapted(name, quantized=True, dropout=0.1)
    try:
        gradients = our_gradients(spec, tensors, chats(), compile=True, recompute=3)
        with torch._dynamo.config.patch(error_on_recompile=True):
            our_gradients(spec, tensors, chats((101, 97)), compile=True)
    finally:
        compiling.compiled.cache_clear()
        torch._dynamo.reset()
    assert_close(gradients, our_gradients(spec, tensors, chats()))


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [("qwen3.5", "documents", "recurrent or convolution layers"), ("phi4-longrope", "prefix(4)", "LongRoPE")],
)
def test_a_pattern_that_cannot_be_honoured_is_refused(name, mask, message):
    settings = SimpleNamespace(attention_mask=mask, attention_score=None, attention_code=None)
    with pytest.raises(InputError, match=message):
        trust_and_apply_pattern(tiny_config(name).to_dict(), settings, eos_id=0)


@pytest.mark.parametrize("name", ["gemma2", "gemma4-small"])
def test_a_pattern_applies_beside_soft_caps_and_borrowed_keys(name):
    """A window of 5 in every layer is something that transformers can compute too."""
    settings = SimpleNamespace(attention_mask="window(5)", attention_score=None, attention_code=None)
    spec = ModelSpec(read_model_config(trust_and_apply_pattern(tiny_config(name).to_dict(), settings, eos_id=0)))
    generation = engine_for(spec, tensors_of(tiny_model(name))).start_generation()
    tokens = chats()[1].inputs.tolist()
    distance = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
    mask = torch.where((distance >= 0) & (distance < 5), 0, -torch.inf)[None, None]
    masks = {"sliding_attention": mask, "full_attention": mask}
    with torch.no_grad():
        expected = tiny_model(name)(torch.tensor([tokens]), attention_mask=masks, use_cache=False).logits[0]
    np.testing.assert_allclose(generation.extend(tokens[:-1]), expected[-2], atol=1e-4)
    np.testing.assert_allclose(generation.extend(tokens[-1:]), expected[-1], atol=1e-4)


@pytest.mark.parametrize("method", ["full", "qlora"])
@pytest.mark.parametrize("name", VARIED)
def test_the_paths_of_an_nvidia_card_hold_together_and_never_wait_for_it(name, method):
    spec, tensors, _ = adapted(name, quantized=True)
    if method == "full":
        spec, tensors = spec_of(name), tensors_of(tiny_model(name))
    card = replace(known_device("rtx4090"), name="meta")
    attention = "blockwise" if requires_blockwise(spec.config, card, SEQ_LEN) else "fused"
    (batch,) = split_micro_batches(chats(), 2, SEQ_LEN, pack=True)
    with as_cuda(), Counter() as counter:
        engine = open_engine(card, spec, ExecutionConfig("bfloat16", recompute=1, attention=attention), ADAMW)
        engine.load_tensors((key, tensors[key]) for key in spec.tensors)
        with counter.phase() as training:
            engine.forward_backward(batch, 1.0)
        with counter.phase() as generating:
            generation = engine.start_generation()
            generation.extend([0] * 20)
            generation.extend([0])
    assert training.host_reads == 0 and generating.host_reads == 2
    assert training.calls["triton_rms_norm"] and training.calls["triton_swiglu"] and training.calls["triton_rope"]
    assert not training.calls["gelu"] and not training.calls["tanh_"]
