"""The second half of each layer by tiles of tokens, on PyTorch."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from family_support import tensors_of, tiny_model
from test_torch_families import SEQ_LEN, VARIED, adapted, assert_close, chats, engine_for, our_gradients, spec_of

from homespun.backends.torch import compiling, layers, linear
from homespun.data.packing import split_micro_batches
from homespun.model.spec import ModelSpec

TILE = 24  # which divides no micro-batch here


def whole_model(name):
    return spec_of(name), tensors_of(tiny_model(name))


def one_batch():
    (batch,) = split_micro_batches(chats(), 2, SEQ_LEN, pack=True)
    return batch


@pytest.mark.parametrize("name", VARIED)
def test_tiles_give_a_full_fine_tune_the_same_gradients(name):
    model = whole_model(name)
    assert_close(our_gradients(*model, chats(), mlp_tile=TILE, recompute=1), our_gradients(*model, chats()))


@pytest.mark.parametrize(("dropout", "fused"), [(0.3, False), (0.0, True)])
@pytest.mark.parametrize("name", ["gemma4-small", "qwen3.5-moe"])
def test_tiles_give_adapters_the_same_gradients(name, dropout, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(linear, "FUSING_DEVICES", ())
    spec, tensors, _ = adapted(name, quantized=True, dropout=dropout)
    assert_close(our_gradients(spec, tensors, chats(), mlp_tile=TILE), our_gradients(spec, tensors, chats()))


def test_an_mlp_is_trained_when_nothing_before_it_is():
    spec, tensors, _ = adapted("phi3")
    modules = tuple(module for module in spec.lora.modules if "layers.1.mlp" in module)
    spec = ModelSpec(spec.config, replace(spec.lora, modules=modules))
    assert_close(our_gradients(spec, tensors, chats(), mlp_tile=TILE), our_gradients(spec, tensors, chats()))


def test_tiles_count_and_balance_each_token_once():
    batch = one_batch()
    balanced = replace(batch, router_grads=np.linspace(-9, 9, 6, dtype=np.float32))
    spec, tensors = whole_model("qwen3-moe")
    counts, gradients = [], []
    for mlp_tile in (TILE, 0):
        engine = engine_for(spec, tensors, mlp_tile=mlp_tile, recompute=1)
        counts.append(engine.count_routing(batch))
        engine.forward_backward(balanced, 1.0)
        gradients.append({name: engine.get_tensor(f"{name}:grad") for name in spec.trained})
    np.testing.assert_allclose(*counts, rtol=1e-5)
    assert_close(*gradients)


def test_tiles_give_the_same_scores():
    model = whole_model("gemma4-small")
    tiled, whole = (engine_for(*model, mlp_tile=mlp_tile).score(one_batch())[0] for mlp_tile in (TILE, 0))
    np.testing.assert_allclose(tiled, whole, rtol=1e-4)


@pytest.mark.parametrize("recompute", [0, 2])
def test_each_token_goes_through_an_mlp_twice_and_within_a_tile(recompute, monkeypatch):
    sizes = []
    dense_mlp = layers._dense_mlp
    monkeypatch.setattr(layers, "_dense_mlp", lambda x, *others: sizes.append(len(x)) or dense_mlp(x, *others))
    spec, tensors = whole_model("phi3")
    our_gradients(spec, tensors, chats(), mlp_tile=TILE, recompute=recompute)
    assert max(sizes) == TILE
    in_last_layer = len(one_batch().loss_targets().positions)
    assert sum(sizes) == 2 * ((spec.config.num_layers - 1) * len(one_batch().inputs) + in_last_layer)


@pytest.mark.slow
def test_tiles_compile_once_for_all_batches(monkeypatch):
    without_inductor = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, options: without_inductor(function))
    compiling.compiled.cache_clear()
    torch._dynamo.reset()
    spec, tensors, _ = adapted("phi3", dropout=0.1)
    try:
        gradients = our_gradients(spec, tensors, chats(), compile=True, mlp_tile=TILE, recompute=1)
        assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(layers.after_mixer)) == 1
        with torch._dynamo.config.patch(error_on_recompile=True):
            our_gradients(spec, tensors, chats((101, 97)), compile=True, mlp_tile=TILE)
    finally:
        compiling.compiled.cache_clear()
        torch._dynamo.reset()
    assert_close(gradients, our_gradients(spec, tensors, chats()))
