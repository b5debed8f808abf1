"""A prefix that different chats have in common, such as a system prompt, is computed once in a micro-batch."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from chat_support import tune, write_model
from counted_jobs import Job, count_step
from family_support import tensors_of, tiny_model
from support import CPUS, column, write_rows
from test_counts import NO_FLA, T4
from test_objective_plans import stored_execution
from test_torch_families import SEQ_LEN, spec_of
from test_torch_objectives import assert_matches_transformers
from test_torch_offload import cases, engine_for

import homespun
from homespun.backends import time_terms
from homespun.backends.costs import costs_for
from homespun.backends.torch import cuda_costs
from homespun.data.batching import IGNORE_INDEX, Batch, Example
from homespun.data.packing import MAX_SHARING, common_prefix, split_micro_batches
from homespun.planning.memory import memory_parts
from homespun.planning.planner import execution_to_json, plan_run
from homespun.settings.schema import Settings


def prompted(system, length, own, seed, untrained=2):
    """A chat of `length` tokens of one of the system prompts, and `own` tokens that no other begins with."""
    prompt = np.random.default_rng(system).integers(0, 297, length)
    tokens = np.concatenate([prompt, [seed], np.random.default_rng(seed).integers(0, 297, own)]).astype(np.int32)
    targets = np.where(np.arange(len(tokens) - 1) < length + untrained, IGNORE_INDEX, tokens[1:]).astype(np.int32)
    return Example(tokens[:-1], targets, row=seed)


def two_prompts():
    return [prompted(row % 2, (40, 25)[row % 2], own, row) for row, own in enumerate((9, 20, 5, 11, 7))]


def packed(examples, rows=1, row_length=SEQ_LEN, row_sharing=4):
    return split_micro_batches(examples, rows, row_length, pack=True, share=True, row_sharing=row_sharing)


# Packing.


def test_each_of_several_system_prompts_counts_once():
    [batch] = packed(two_prompts())
    assert sorted(batch.shared) == [0, 0, 25, 40, 40]
    assert batch.computed_tokens == SEQ_LEN < sum(batch.unpadded_lengths)
    assert common_prefix(two_prompts()) == (25 + 40 + 40) / 4


@pytest.mark.parametrize("row_sharing", [1, 1.5, 4])
@pytest.mark.parametrize("seed", range(3))
def test_micro_batches_stay_within_what_the_plan_counts(seed, row_sharing):
    rng = np.random.default_rng(seed)
    systems = rng.integers(0, 4, 60)
    examples = [prompted(system, 30 * system, rng.integers(3, 30), row) for row, system in enumerate(systems)]
    batches = packed(examples, rows=2, row_sharing=row_sharing)
    assert sorted(key for batch in batches for key in batch.keys) == [example.key for example in examples]
    assert [batch.computed_tokens for batch in batches] == sorted((b.computed_tokens for b in batches), reverse=True)
    for batch in batches:
        assert batch.loss_targets().real <= batch.computed_tokens <= 2 * SEQ_LEN
        assert sum(batch.unpadded_lengths) <= row_sharing * 2 * SEQ_LEN
        if distinct := batch.distinct_tokens():
            assert np.array_equal(batch.inputs[distinct.indices][distinct.inverse], batch.inputs)
            assert np.array_equal(batch.positions()[distinct.indices][distinct.inverse], batch.positions())
    if row_sharing > 1:
        assert len(batches) < len(split_micro_batches(examples, 2, SEQ_LEN, pack=True))


def test_sharing_stops_at_a_trained_token_and_at_another_dropout_mask():
    first, second = prompted(0, 40, 9, seed=1), prompted(0, 40, 9, seed=2)

    def shared(second):
        return Batch.of([first, second], share=True, across_rows=True).shared

    assert shared(second) == (0, 40)
    assert shared(prompted(0, 40, 9, seed=2, untrained=-10)) == (0, 30)
    assert not shared(prompted(0, 40, 9, seed=2, untrained=-40))
    assert not shared(second._replace(dropout_seed=1))


def test_a_prefix_that_saves_next_to_nothing_is_not_shared():
    assert not any(batch.shared for batch in packed([prompted(0, 2, 60, row) for row in range(2)]))


def test_pairs_share_their_prompt_and_the_system_prompt_before_it():
    examples = []
    for row in range(3):
        chosen = prompted(0, 40, 12, row, untrained=5)
        rejected = chosen._replace(inputs=np.concatenate([chosen.inputs[:46], [299] * 6]), branch=1)
        examples += [chosen, rejected]
    [batch] = packed(examples)
    assert (batch.shared, batch.branches) == ((0, 46, 40, 46, 40, 46), (0, 1) * 3)


# The engines.


@pytest.mark.parametrize("name", cases(["gemma3", "qwen3.5", "lfm3"], quick=["gemma3"]))
def test_pytorch_equals_transformers(name):
    [batch] = packed(two_prompts())
    engine = engine_for(spec_of(name), tensors_of(tiny_model(name)))
    assert_matches_transformers(engine, tiny_model(name), batch, in_pass=False)


@pytest.mark.mlx
def test_mlx_sums_the_gradients_of_few_and_of_many_copies():
    import mlx.core as mx

    from homespun.backends.mlx.gather import Gather

    counts = np.array([2, 40, 1, 3, 2, 0, 4, 5])
    indices = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    grad = np.random.default_rng(1).normal(size=len(indices)).astype(np.float32)
    gather = Gather(indices, len(counts))
    _, [found] = mx.vjp(gather, [mx.zeros(len(counts))], [mx.array(grad)])
    np.testing.assert_allclose(found, np.bincount(indices, grad), atol=1e-5)
    assert sum(copies.size for copies, _ in gather.copies_by_class) < 2 * len(indices)


# Whole runs.


@pytest.fixture
def computed(monkeypatch):
    """Tiny chats with a long system prompt. The list gets the share of each micro-batch's tokens that is computed."""
    write_model()
    system = {"role": "system", "content": "The weaver cards the wool, and the spinner spins it. " * 6}
    turns = [({"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "wool " * n}) for n in range(1, 9)]
    write_rows("chats.jsonl", [{"messages": [system, *turn]} for turn in turns])
    shares = []

    def recorded(*arguments):
        batches = split_micro_batches(*arguments)
        shares.extend(batch.computed_tokens / len(batch.inputs) for batch in batches)
        return batches

    monkeypatch.setattr("homespun.cluster.parallel.split_micro_batches", recorded)
    return shares


@pytest.mark.parametrize("device", CPUS)
def test_a_run_computes_its_system_prompt_once_and_has_the_same_losses(device, computed, monkeypatch):
    tune("shared", device=device, steps=2, lr=0.01)
    assert max(computed[0], np.median(computed)) < 0.5  # the first is a validation's
    assert stored_execution("shared")["row_sharing"] > 2

    computed.clear()
    monkeypatch.setattr("homespun.backends.workload.Workload.with_row_sharing", lambda workload: None)
    tune("whole", device=device, steps=2, lr=0.01)
    assert min(computed) == 1
    for key in ("loss", "grad_norm", "val_loss"):
        assert column("shared", key) == pytest.approx(column("whole", key), rel=1e-4)


def test_eval_computes_the_system_prompt_once(computed, monkeypatch):
    shared = homespun.eval("base", "chats.jsonl", device="cpu", seq_len=1024)
    assert computed[0] < 0.5
    monkeypatch.setattr("homespun.data.packing.MIN_SAVING", 1)
    assert shared.loss == pytest.approx(homespun.eval("base", "chats.jsonl", device="cpu", seq_len=1024).loss, rel=1e-5)
    assert computed[-1] == 1


def test_nothing_is_shared_under_dropout_or_where_everything_is_trained(computed):
    usual = {"model": "base", "data": "chats.jsonl", "device": "cpu", "batch_size": 8}
    speed = homespun.plan(**usual).tokens_per_second
    assert speed > 1.25 * homespun.plan(**usual, lora_dropout=0.1).tokens_per_second
    tune("dropout", steps=1, lora_dropout=0.1)
    tune("all", steps=1, train_on="all")
    assert min(computed) == 1


# The plan for a card.

SYSTEM_PROMPT = {"lengths": (1024,) * 31 + (1000,), "common_prefix": 768, "micro_batch": 4, "trained_share": 0.25}
ON_A_CARD = {
    "lora": Job("1b", "lora", layers=3, **SYSTEM_PROMPT),
    "recomputed": Job("8b", "qlora", layers=2, recompute=2, loss_chunk=256, **SYSTEM_PROMPT),
    "peaks-in-attention": Job("8b", "qlora", layers=2, recompute=2, loss_chunk=64, mlp_tile=512, **SYSTEM_PROMPT),
    "t4": Job("8b", "qlora", layers=2, recompute=2, loss_chunk=64, mlp_tile=512, **SYSTEM_PROMPT, **T4),
    "qwen3.5": Job("Qwen3.5-2B", "lora", layers=4, recompute=4, loss_chunk=64, **SYSTEM_PROMPT, **NO_FLA),
    "lfm2": Job("LFM2-1.2B", "lora", layers=3, recompute=3, loss_chunk=64, **SYSTEM_PROMPT),
}


@pytest.mark.parametrize("name", cases(ON_A_CARD, quick=["lora"]))
def test_the_plan_covers_the_count_and_knows_the_saving(name):
    """It adds one mixer's whole sequences to the peak, wherever that is. So it has more to spare than usual."""
    job = ON_A_CARD[name]
    step = count_step(job)
    planned = sum(memory_parts(job.workload, job.device, job.execution).values())
    assert 1 <= (planned - cuda_costs.WORKSPACES) / step.peak < 1.4
    if name == "lora":
        assert step.passes.flops < 0.6 * count_step(replace(job, common_prefix=0)).passes.flops
        flops = costs_for(job.device).step_cost(job.workload, job.execution).forward_backward.flops
        assert flops - 4 / 3 * time_terms.attention_flops(job.workload, 0) == pytest.approx(step.passes.flops, rel=0.05)


def test_a_card_shares_only_where_that_is_faster_and_keeps_to_its_choice():
    def planned(job, resumed=None):
        [plan] = plan_run(job.workload, Settings(), [job.device], resumed=resumed).devices
        assert plan.workload.row_sharing == plan.execution.row_sharing
        return plan

    job = Job("124m", "lora", layers=2, **SYSTEM_PROMPT)
    plan = planned(job)
    assert plan.execution.row_sharing == MAX_SHARING
    assert not planned(replace(job, common_prefix=40)).execution.row_sharing
    assert not planned(replace(job, disabled=("shared_prefixes",))).execution.row_sharing

    stored = execution_to_json(plan.execution)
    assert planned(job, SimpleNamespace(placement=plan.placement, execution=stored)).execution == plan.execution
    del stored["row_sharing"]  # as in an older checkpoint
    assert not planned(job, SimpleNamespace(placement=plan.placement, execution=stored)).execution.row_sharing
