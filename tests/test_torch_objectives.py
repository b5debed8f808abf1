"""What the objectives ask of the PyTorch engine, against plain autograd on transformers' models."""

import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from counting import Counter, as_cuda
from family_support import MODELS, SIZES, our_name, randomize, tensors_of, tiny_config, tiny_model
from test_torch_families import ADAMW, SEQ_LEN, adapted, assert_close, spec_of
from test_torch_offload import cases, engine_for, everything, small_pieces, step  # noqa: F401

from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch import compiling, kernels
from homespun.data.batching import IGNORE_INDEX, Batch, Example, SoftTargets
from homespun.data.packing import MAX_SHARING, split_micro_batches
from homespun.hardware.known_devices import known_device
from homespun.model.config import read_model_config, trust_and_apply_pattern
from homespun.model.spec import ModelSpec
from homespun.objectives.base import Term, TermValue
from homespun.objectives.terms import TermValues

K = 5


def answers(row, prompt_length, lengths, soft=False):
    """A row's examples, whose answers have their first token in common too."""
    rng = np.random.default_rng(row)
    start = rng.integers(0, 297, prompt_length + 1)
    examples = []
    for branch, length in enumerate(lengths):
        tokens = np.concatenate([start, [branch], rng.integers(0, 297, length - 2)]).astype(np.int32)
        targets = np.where(np.arange(1, len(tokens)) < prompt_length, IGNORE_INDEX, tokens[1:]).astype(np.int32)
        weights = rng.normal(size=len(targets)).astype(np.float32)
        ids = np.stack([rng.permutation(297)[:K] for _ in range(length)])
        soft_targets = SoftTargets(ids, rng.normal(size=ids.shape).astype(np.float32)) if soft else None
        examples.append(Example(tokens[:-1], targets, weights, row, row, branch=branch, soft_targets=soft_targets))
    return examples


def rows(soft=False):
    return [*answers(0, 37, (9, 30, 4), soft), *answers(1, 5, (20, 3), soft), *answers(2, 11, (6,), soft)]


def one_batch(engine, examples):
    [batch] = split_micro_batches(examples, 2, SEQ_LEN, pack=True, share=engine.shares_prefixes)
    return batch


def their_logprobs(model, batch):
    """(trained positions, vocabulary), each sequence computed by itself."""
    sequences = np.split(batch.inputs, np.cumsum(batch.lengths)[:-1])
    logits = [
        torch.nn.functional.pad(
            model(torch.tensor(tokens[None, :real]).long(), use_cache=False).logits[0], (0, 0, 0, len(tokens) - real)
        )
        for tokens, real in zip(sequences, batch.unpadded_lengths, strict=True)
    ]
    return torch.cat(logits)[batch.targets != IGNORE_INDEX].log_softmax(-1)


def their_losses(logprobs, batch):
    if batch.soft_targets:
        return -logprobs.gather(1, torch.tensor(batch.soft_targets.ids))
    return -logprobs.gather(1, torch.tensor(batch.targets[batch.targets != IGNORE_INDEX, None]).long())[:, 0]


def own_weights(batch):
    return batch.soft_targets.weights if batch.soft_targets else batch.weights[batch.targets != IGNORE_INDEX]


def weighing(batch):
    """For the loss `sum(weights * sin(cross entropies))`."""
    return replace(batch, weigh=lambda losses: own_weights(batch) * np.cos(losses))


def assert_matches_transformers(engine, model, batch, in_pass):
    model.zero_grad()
    logprobs = their_logprobs(model, batch)
    losses = their_losses(logprobs, batch)
    (0.5 * torch.tensor(own_weights(batch)) * (losses.sin() if in_pass else losses)).sum().backward()
    expected = {our_name(name): parameter.grad.numpy() for name, parameter in model.named_parameters()}
    losses = losses.detach().numpy()
    expected["loss"] = (own_weights(batch) * (np.cos(losses) if in_pass else 1) * losses).sum()

    assert_close(step(engine, [weighing(batch) if in_pass else batch]), expected, 2e-4)
    np.testing.assert_allclose(engine.score(batch)[0], losses, atol=1e-4)
    ids, top = engine.top_logprobs(batch, K)
    np.testing.assert_allclose(top, logprobs.topk(K).values.detach(), atol=1e-4)
    np.testing.assert_allclose(top, np.take_along_axis(logprobs.detach().numpy(), ids, 1), atol=1e-4)


@pytest.mark.parametrize("name", cases(MODELS, ["gemma4-small", "qwen3.5-moe", "lfm3", "gemma2", "phi4-longrope"]))
def test_every_family_weighs_soft_targets_after_a_shared_prompt_as_transformers_would(name):
    engine = engine_for(spec_of(name), tensors_of(tiny_model(name)), recompute=1)
    examples = rows(soft=True)
    assert engine.shares_prefixes == (name != "phi4-longrope")
    batch = Batch.of(examples, share=True)
    assert batch.shared == (0, 38, 38, 0, 6, 0)
    assert_matches_transformers(engine, tiny_model(name), batch, in_pass=True)


@pytest.mark.parametrize(("soft", "in_pass"), [(False, False), (False, True), (True, False)])
def test_pytorchs_own_operators_do_the_same(soft, in_pass, monkeypatch):
    monkeypatch.setattr(kernels, "has_cpu_kernels", lambda *_: False)
    engine = engine_for(spec_of("gemma3"), tensors_of(tiny_model("gemma3")), mlp_tile=32)
    batch = one_batch(engine, rows(soft))
    assert batch.computed_tokens % 32 == 0 < len(batch.inputs) - batch.computed_tokens
    assert_matches_transformers(engine, tiny_model("gemma3"), batch, in_pass)


@pytest.mark.parametrize("model_type", ["phi", pytest.param("cohere", marks=pytest.mark.slow)])
def test_a_librarys_head_may_have_a_bias_or_a_scale(model_type):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomize(model)
    engine = engine_for(ModelSpec(read_model_config(config.to_dict())), tensors_of(model))
    assert not engine.shares_prefixes
    [batch] = split_micro_batches(answers(0, 20, (9, 30), soft=True), 2, SEQ_LEN, pack=False)
    assert_matches_transformers(engine, model, batch, in_pass=True)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("offloaded", [False, True])
def test_adapters_get_the_same_gradient_in_one_pass_as_from_whole_sequences_that_were_scored_first(soft, offloaded):
    """With dropout, a frozen and quantized head, and the balancing of experts."""
    spec, tensors, _ = adapted("gemma4-moe", quantized=True, dropout=0.2)
    router_grads = np.linspace(0, 1, 6, dtype=np.float32)
    examples = rows(soft)
    halves = [examples[:3], examples[3:]]
    whole = [replace(Batch.of(half), router_grads=router_grads) for half in halves]
    shared = [replace(Batch.of(half, share=True), router_grads=router_grads) for half in halves]
    plain = engine_for(spec, tensors)
    engine = engine_for(spec, tensors, everything(spec)) if offloaded else plain

    weights = []

    def recorded(batch):
        def weigh(losses):
            weights.append(own_weights(batch) * np.cos(losses))
            return weights[-1]

        return replace(batch, weigh=weigh)

    in_one_pass = step(engine, [recorded(batch) for batch in shared])
    weighed = [batch.with_weights(each) for batch, each in zip(whole, weights, strict=True)]
    assert_close(in_one_pass, step(plain, weighed))

    for ours, expected in zip(engine.score(shared[0]), plain.score(whole[0]), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    for ours, expected in zip(engine.top_logprobs(shared[0], K), plain.top_logprobs(whole[0], K), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    np.testing.assert_allclose(engine.count_routing(shared[0]), plain.count_routing(whole[0]), rtol=1e-4)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("offloaded", [False, True])
def test_a_frozen_head_hands_over_the_losses_that_scoring_gives(soft, offloaded):
    spec, tensors, _ = adapted("gemma3")
    engine = engine_for(spec, tensors, everything(spec)) if offloaded else engine_for(spec, tensors)
    batch = one_batch(engine, rows(soft))
    weights = own_weights(batch) * np.cos(engine.score(batch)[0])
    assert_close(step(engine, [weighing(batch)]), step(engine, [batch.with_weights(weights)]))


def assert_sharing_changes_nothing(engine, tolerance=1e-4):
    expected = step(engine, [Batch.of(rows())])
    assert_close(step(engine, [Batch.of(rows(), share=True)]), expected, tolerance)


@pytest.mark.parametrize(("mask", "shares"), [("window(9) or first(2)", True), ("prefix(40)", False)])
def test_a_pattern_shares_a_prompt_unless_it_attends_to_later_tokens(mask, shares):
    settings = SimpleNamespace(attention_mask=mask, attention_score="relative(4)", attention_code=None)
    spec = ModelSpec(read_model_config(trust_and_apply_pattern(tiny_config("smollm3").to_dict(), settings, eos_id=0)))
    tensors = {name: spec.initial(name, seed=0) for name in spec.tensors} | tensors_of(tiny_model("smollm3"))
    engine = engine_for(spec, tensors, attention_block=16)
    assert engine.shares_prefixes == shares
    assert_sharing_changes_nothing(engine)


@pytest.mark.slow
def test_batches_with_and_without_shared_prefixes_and_untrained_tokens_have_one_compilation(monkeypatch):
    without_inductor = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, options: without_inductor(function))
    monkeypatch.setattr("homespun.backends.torch.engine.can_compile", lambda device: True)
    compiling.compiled.cache_clear()
    torch._dynamo.reset()
    engine = engine_for(*adapted("smollm3", dropout=0.1)[:2], compile=True)
    try:
        whole = Batch.of(rows())
        step(engine, [replace(whole, targets=whole.targets.clip(0))])
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_sharing_changes_nothing(engine)
    finally:
        compiling.compiled.cache_clear()
        torch._dynamo.reset()


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "bfloat16", 0.1),
        ("cpu", "float16", 0.02),
        pytest.param("cuda:0", "float32", 0.01, marks=pytest.mark.cuda),
        pytest.param("cuda:0", "float16", 0.02, marks=pytest.mark.cuda),
        pytest.param("mps", "float16", 0.02, marks=pytest.mark.metal),
    ],
)
def test_16_bits_and_gpus_give_nearly_the_same_gradient_for_large_weights(device, precision, tolerance, soft):
    spec, tensors, _ = adapted("gemma3")
    engine = engine_for(spec, tensors, device=device, precision=precision)

    def gradient(engine):
        engine.zero_grad()
        for batch in split_micro_batches(rows(soft), 2, SEQ_LEN, engine.packs_sequences, engine.shares_prefixes):
            engine.forward_backward(replace(batch, weigh=lambda _, batch=batch: 1e5 * own_weights(batch)), 1e-5)
        return {"all": np.concatenate([engine.get_tensor(f"{name}:grad").ravel() for name in spec.trained])}

    assert_close(gradient(engine), gradient(engine_for(spec, tensors)), tolerance)


@pytest.mark.parametrize("name", ["smollm3", "qwen3.5"])
def test_on_a_card_a_pair_takes_one_read_and_the_products_of_its_distinct_tokens(name):
    spec, tensors, _ = adapted(name)
    card = replace(known_device("rtx4090"), name="meta")
    pair = answers(0, 192, (32, 33))
    counts = {}
    with as_cuda(), Counter() as counter:
        engine = open_engine(card, spec, ExecutionConfig("bfloat16"), ADAMW)
        engine.load_tensors((key, tensors[key]) for key in spec.tensors)
        for share in (True, False):
            [batch] = split_micro_batches(pair, 4, SEQ_LEN, pack=True, share=share)
            with counter.phase() as counts[share]:
                engine.forward_backward(weighing(batch), 1.0)
    assert counts[True].host_reads == 1
    if name == "smollm3":  # without fla-core, the delta rule's own products are among those counted
        assert counts[True].flops < 0.7 * counts[False].flops


@pytest.mark.parametrize(("micro_batch", "has_dropout", "scored"), [(2, False, 0), (1, False, 2), (2, True, 2)])
def test_a_pair_is_scored_first_only_if_it_is_split_or_under_dropout(micro_batch, has_dropout, scored):
    pair, [single] = answers(0, 20, (70, 70)), answers(1, 5, (5,))
    terms = [Term(each, lambda logprobs: TermValue(0.0, logprobs)) for each in (pair, [single])]
    asked = []

    def logprobs(examples):
        asked.extend(examples)
        return [np.zeros(70) for _ in examples]

    batches = split_micro_batches([*pair, single], micro_batch, SEQ_LEN, pack=True, share=True)
    TermValues(terms).weigh(batches, logprobs, has_dropout)
    assert len(asked) == scored


@pytest.mark.parametrize(("pack", "share"), [(True, True), (True, False), (False, False)])
def test_a_pair_stays_in_one_micro_batch(pack, share):
    lengths = np.random.default_rng(0).integers(2, 60, (20, 3))
    examples = [example for row, (prompt, *pair) in enumerate(lengths) for example in answers(row, prompt, pair)]
    batches = split_micro_batches(examples, 2, SEQ_LEN, pack, share)
    assert sorted(key for batch in batches for key in batch.keys) == [example.key for example in examples]
    for batch in batches:
        assert batch.branches == (0, 1) * (len(batch.branches) // 2)
        assert batch.rows[::2] == batch.rows[1::2]
        assert batch.computed_tokens <= 2 * SEQ_LEN
        assert bool(batch.shared) == share


def test_a_large_group_is_split_where_its_whole_sequences_would_be_too_many():
    batches = split_micro_batches(answers(0, 100, [2] * 12), 1, SEQ_LEN, pack=True, share=True)
    assert [len(batch.lengths) for batch in batches] == [5, 5, 2]
    assert all(sum(batch.unpadded_lengths) <= MAX_SHARING * SEQ_LEN for batch in batches)


def test_nothing_is_shared_between_rows_unasked_or_between_different_dropout_masks():
    first, second = answers(0, 20, (5, 5))
    assert Batch.of([first, second], share=True).shared == (0, 21)
    assert Batch.of([first, first._replace(branch=1)], share=True).shared == (0, len(first.inputs) - 1)
    assert not Batch.of([first, second._replace(row=1)], share=True).shared
    assert not Batch.of([first, second._replace(dropout_seed=1)], share=True).shared
