"""What the objectives ask of the MLX engine: soft targets, the top tokens, weighing in the pass, and shared prefixes.

On `mlx:cpu` the GPU's branches are forced, which checks our side of them. The `metal` tests check Metal's kernels.
"""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from chat_support import write_model
from family_support import our_name, tensors_of, tiny_model
from support import gradients_of, mlx_peak_growth
from test_mlx_families import tiny
from test_mlx_fast_paths import ADAMW, DEVICES, as_on_a_gpu, assert_close, engine_of  # noqa: F401 (a fixture)
from test_mlx_offload import engines, everything, several_slabs, step  # noqa: F401 (fixtures)
from transformers import AutoModelForCausalLM

from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.data.batching import IGNORE_INDEX, Batch, Example, SoftTargets
from homespun.data.packing import split_micro_batches
from homespun.hardware.devices import find_device, import_mlx
from homespun.loading.sources import open_model
from homespun.model.spec import ModelSpec

pytestmark = pytest.mark.mlx

K = 3
SCALE = 0.01  # as in `step`
# Between them, the first four have every kind of layer. The second item is whether the targets are soft.
FAMILIES = [("qwen3.5-moe", False), ("gemma4-small", True), ("lfm3", False), ("ministral3", True)]
OTHER_FAMILIES = [("gemma2", False), ("gemma4-moe", True), ("phi3", True), ("qwen3.5", True), ("gemma4-small", False)]


def rows(soft=False, answers=((9, 4, 6), (5,), (7, 7)), prompts=(33, 3, 6)):
    """The answers of a row have their first token in common, so a trained position is shared too."""
    rng = np.random.default_rng(0)
    examples = []
    for row, (prompt, lengths) in enumerate(zip(prompts, answers, strict=True)):
        prefix = rng.integers(0, 297, prompt + 1, np.int32)
        for branch, length in enumerate(lengths):
            tokens = np.concatenate([prefix, rng.integers(0, 297, length - 1, np.int32)])
            targets = np.where(np.arange(len(tokens) - 1) < prompt - 1, IGNORE_INDEX, tokens[1:])
            ids = np.stack([rng.choice(300, K, replace=False) for _ in range(length)])
            soft_targets = SoftTargets(ids, rng.normal(size=ids.shape).astype(np.float32)) if soft else None
            examples.append(Example(tokens[:-1], targets, None, row, row, branch=branch, soft_targets=soft_targets))
    return examples


def packed(examples, share=True):
    [batch] = split_micro_batches(examples, 1, 512, pack=True, share=share)
    assert bool(batch.shared) == share
    return batch


def in_order(examples, batch):
    by_key = {example.key: example for example in examples}
    return [by_key[key] for key in batch.keys]


def weights_from(cross_entropies):
    """The derivative of sum(sin(cross entropies))."""
    return np.cos(cross_entropies)


def by_transformers(model, examples):
    """The trained positions' log-probabilities, the cross entropies, and the gradient of the sum of their sines."""
    model = copy.deepcopy(model)
    model.zero_grad()
    logprobs = []
    for example in examples:
        logits = model(torch.tensor(example.inputs[None]).long(), use_cache=False).logits[0]
        logprobs.append(logits.log_softmax(-1)[example.targets != IGNORE_INDEX])
    logprobs = torch.cat(logprobs)
    batch = Batch.of(examples)
    ids = batch.soft_targets.ids if batch.soft_targets else batch.targets[batch.targets != IGNORE_INDEX, None]
    losses = -logprobs.gather(1, torch.tensor(ids).long()).squeeze(1)
    (SCALE * losses.sin().sum()).backward()
    grads = {our_name(name): parameter.grad.numpy() for name, parameter in model.named_parameters()}
    return logprobs.detach(), losses.detach().numpy(), grads


def assert_equals_transformers(engine, model, examples, batch):
    logprobs, losses, grads = by_transformers(model, examples)
    np.testing.assert_allclose(engine.score(batch)[0], losses, atol=2e-4)
    for k in (2, 40):  # by groups of the vocabulary, and from all of it
        ids, top = engine.top_logprobs(batch, k)
        np.testing.assert_allclose(top, logprobs.topk(k).values, atol=2e-4)
        np.testing.assert_allclose(top, np.take_along_axis(logprobs.numpy(), ids, 1), atol=2e-4)
    for weighed in (replace(batch, weigh=weights_from), batch.with_weights(weights_from(losses))):
        found = step(engine, [weighed])
        assert found["loss and norm"][0] == pytest.approx((losses * weights_from(losses)).sum(), abs=2e-2)
        assert_close(found, {name: grad for name, grad in grads.items() if np.abs(grad).max() > 1e-6}, tolerance=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "soft"), FAMILIES + [pytest.param(*case, marks=pytest.mark.slow) for case in OTHER_FAMILIES]
)
def test_shared_prefixes_and_late_weights_equal_transformers(name, soft, device):
    attention = "blockwise" if soft else "fused"
    engine = engine_of(tiny(name), device, attention=attention, attention_block=32, recompute=1)
    engine.execution = replace(engine.execution, loss_chunk=24)
    tensors = tensors_of(tiny_model(name))
    engine.load_tensors((key, tensors[key]) for key in engine.model_spec.tensors)
    batch = packed(rows(soft))
    assert_equals_transformers(engine, tiny_model(name), in_order(rows(soft), batch), batch)


@pytest.mark.parametrize("device", DEVICES)
def test_an_mlx_lm_model_with_a_biased_head_equals_transformers(device):
    write_model(family="phi", tie_word_embeddings=False)
    base = open_model("base")
    engine = open_engine(find_device(device), ModelSpec(base.model_spec.config), ExecutionConfig(loss_chunk=8), ADAMW)
    engine.load_tensors(base.tensors())
    examples = rows(soft=True, answers=[(7, 7)], prompts=[6])
    assert_equals_transformers(engine, AutoModelForCausalLM.from_pretrained("base"), examples, Batch.of(examples))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "method", "soft"),
    [("gemma2", "qlora", True), ("lfm3", "lora", False), ("smollm3", "full", False), ("smollm3", "full", True)],
)
def test_offloading_shares_and_weighs_as_whole_sequences_with_given_weights(name, method, soft, device, engines):  # noqa: F811
    model_spec = tiny(name, method)
    if model_spec.lora:  # with dropout, the cross entropies in training are not those of `score`
        model_spec = replace(model_spec, lora=replace(model_spec.lora, dropout=0.1 * soft))
    resident, offloaded = engines(model_spec, device, offload=everything(model_spec))
    shared = packed(rows(soft))
    whole = replace(shared, shared=())
    seen = []

    def weigh(cross_entropies):
        seen.append(cross_entropies.copy())
        return weights_from(cross_entropies)

    found = [step(engine, [Batch.empty(), replace(shared, weigh=weigh)]) for engine in (resident, offloaded)]
    assert len(seen) == 2
    expected = step(resident, [whole.with_weights(weights_from(seen[0]))])
    for results in found:
        assert_close(results, expected, tolerance=3e-4)
    for ask in (lambda engine, batch: engine.score(batch), lambda engine, batch: engine.top_logprobs(batch, 2)):
        for ours, plain in zip(ask(offloaded, shared), ask(resident, whole), strict=True):
            np.testing.assert_allclose(ours, plain, atol=2e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_shared_prefix_counts_once_for_each_branch_in_balancing_the_experts(device):
    engine = engine_of(tiny("qwen3-moe"), device)
    shared = replace(packed(rows()), router_grads=np.linspace(-0.1, 0.1, 6, dtype=np.float32))
    whole = replace(shared, shared=())
    np.testing.assert_allclose(engine.count_routing(shared), engine.count_routing(whole), rtol=1e-5)
    assert_close(step(engine, [shared]), step(engine, [whole]))


@pytest.mark.parametrize("device", DEVICES)
def test_branches_of_one_length_share_under_a_window(device):
    engine = engine_of(tiny("phi3", "lora"), device, attention="blockwise", attention_block=16, compile=True)
    examples = rows(answers=[(7, 7)], prompts=[20])
    assert_close(step(engine, [Batch.of(examples, share=True)]), step(engine, [Batch.of(examples)]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1e-7, 1e5])
def test_float16_takes_soft_weights_beyond_its_range(size, device):
    """What counts is their product with the scale."""
    batch = packed(rows(soft=True))
    results = []
    for precision in ("float16", "float32"):
        engine = engine_of(tiny("gemma2", "lora"), device, precision=precision)
        engine.forward_backward(batch.with_weights(size * batch.soft_targets.weights), 1 / size)
        results.append(gradients_of(engine))
    assert_close(*results, tolerance=0.03)


def test_a_batch_without_targets_is_still_weighed():
    engine = engine_of(tiny("smollm3"))
    shapes = []
    empty = replace(Batch.empty(), weigh=lambda cross_entropies: shapes.append(cross_entropies.shape))
    engine.forward_backward(empty, 1.0)
    engine.forward_backward_by_layer([empty], 1.0, lambda: None)
    assert shapes == [(0,), (0,)]
    assert [array.shape for array in engine.top_logprobs(empty, 5)] == [(0, 5), (0, 5)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "recompute", "head_products"), [("lora", 0, 0), ("lora", 2, 0), ("full", 0, 1)])
def test_weighing_repeats_no_layer_and_holds_no_more_memory(method, recompute, head_products, device, monkeypatch):
    from mlx.utils import tree_flatten
    from mlx_counting import kernels

    mx = import_mlx()
    engine = engine_of(tiny("smollm3", method), device, recompute=recompute)
    batch = packed(rows(answers=[(30, 30)], prompts=[120]))
    counts = Counter()
    evaluate = mx.eval

    def count_and_evaluate(*trees):
        counts.update(kernels([array for _, array in tree_flatten(trees)]))  # an evaluated array has no graph left
        evaluate(*trees)

    def products_and_peak(batch):
        def passes():
            engine.forward_backward(batch, 1.0)
            engine.synchronize()

        engine.zero_grad()
        engine.synchronize()
        counts.clear()
        peak = mlx_peak_growth(passes)
        return counts["Matmul"] + counts["AddMM"], peak

    monkeypatch.setattr(mx, "eval", count_and_evaluate)
    monkeypatch.setattr(mx, "async_eval", count_and_evaluate)
    products, _ = products_and_peak(batch)
    weighed_products, weighed_peak = products_and_peak(replace(batch, weigh=weights_from))
    assert weighed_products == products + head_products
    assert any(weighed_peak < 1.1 * products_and_peak(batch)[1] for _ in range(20))
