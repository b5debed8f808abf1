"""Each family beyond Llama's against transformers, on each back end, with inputs longer than any window or chunk."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from family_support import MODELS, our_name, tensors_of, tiny_model
from support import DEVICES

from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.data.batching import Example
from homespun.data.packing import split_micro_batches
from homespun.hardware.devices import find_device
from homespun.model.config import read_model_config
from homespun.model.spec import ModelSpec
from homespun.optim.rules import Optimizer
from homespun.planning.memory import requires_blockwise

LENGTHS = (150, 5, 37)
SEQ_LEN = 160


def examples(seed=0):
    rows = [np.random.default_rng([seed, length]).integers(0, 297, length + 1, dtype=np.int32) for length in LENGTHS]
    return [Example(row[:-1], row[1:]) for row in rows]


def spec_of(name):
    return ModelSpec(read_model_config(tiny_model(name).config.to_dict()))


def engine_for(name, device, optimizer=None, **execution):
    model_spec = spec_of(name)
    target = find_device(device)
    attention = "blockwise" if requires_blockwise(model_spec.config, target, SEQ_LEN) else "fused"
    engine = open_engine(target, model_spec, ExecutionConfig(attention=attention, **execution), optimizer)
    tensors = tensors_of(tiny_model(name))
    engine.load_tensors((name, tensors[name]) for name in model_spec.tensors)
    return engine


def batches(engine, rows):
    return split_micro_batches(rows, len(rows), SEQ_LEN, engine.packs_sequences)


@cache
def expected_loss_and_gradients(name):
    """Each sequence goes through transformers alone."""
    model = tiny_model(name)
    model.zero_grad()
    loss = 0
    for example in examples():
        logits = model(torch.tensor(example.inputs[None]).long(), use_cache=False).logits[0]
        loss += F.cross_entropy(logits, torch.tensor(example.targets).long(), reduction="sum") / sum(LENGTHS)
    loss.backward()
    return loss.item(), {our_name(key): parameter.grad.clone() for key, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_the_tensors_are_those_of_transformers(name):
    model_spec = spec_of(name)
    assert model_spec.config.is_native_text_model
    expected = {key: array.shape for key, array in tensors_of(tiny_model(name)).items()}
    if model_spec.config.tied:
        del expected["lm_head.weight"]
    assert {key: spec.dims for key, spec in model_spec.tensors.items()} == expected
    assert set(model_spec.trained) == {our_name(key) for key, _ in tiny_model(name).named_parameters()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recompute", [0, 99])
@pytest.mark.parametrize("name", MODELS)
def test_packed_loss_and_gradients_equal_transformers(name, recompute, device):
    loss, gradients = expected_loss_and_gradients(name)
    recompute = min(recompute, spec_of(name).config.num_layers)
    engine = engine_for(name, device, Optimizer("adamw", 0, 0.9, 0.95), recompute=recompute)
    for batch in batches(engine, examples()):
        engine.forward_backward(batch, 1 / sum(LENGTHS))
    assert engine.loss_and_grad_norm()[0] / sum(LENGTHS) == pytest.approx(loss, abs=1e-5)
    for key, expected in gradients.items():
        error = np.abs(engine.get_tensor(f"{key}:grad") - expected.numpy()).max()
        assert error < 1e-4 * max(expected.abs().max(), 0.1), key


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_changing_one_packed_sequence_leaves_its_neighbours_alone(name, device):
    engine = engine_for(name, device)

    def losses(rows):
        return np.concatenate([engine.score(batch)[0] for batch in batches(engine, rows)])

    first, middle, last = examples()
    changed = ~np.isclose(losses([first, middle, last]), losses([examples(seed=1)[0], middle, last]), atol=1e-5, rtol=0)
    assert LENGTHS[0] - 2 <= changed.sum() <= LENGTHS[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_generation_gives_the_logits_of_transformers(name, device):
    tokens = examples()[0].inputs.tolist()
    generation = engine_for(name, device).start_generation()
    # Under LongRoPE all keys change when a sequence outgrows the original context, which here is 64 tokens.
    for start, end in [(0, 1), (1, 2), (2, 30), (30, 31), (31, 110), (110, 111), (111, 112), (112, 150)]:
        with torch.no_grad():
            expected = tiny_model(name)(torch.tensor([tokens[:end]]), use_cache=False).logits[0, -1]
        np.testing.assert_allclose(generation.extend(tokens[start:end]), expected, atol=1e-4)
