"""The plan, the dry run and the guard, for objectives that do more than one pass over their rows."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_support import tune, write_model
from preference_support import pairs, prefer
from support import checkpoint, column, write_rows

import homespun
from homespun.backends.torch.engine import TorchEngine
from homespun.backends.torch.generation import TorchBatchGeneration
from homespun.errors import InputError
from homespun.planning.planner import execution_from_json

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
KV_BYTES_PER_TOKEN = 32 * 2 * 8 * 128 * 2


def plan_8b(**settings):
    Path("8b").mkdir(exist_ok=True)
    Path("8b/config.json").write_text(json.dumps(LLAMA_8B))
    usual = {"model": "8b", "method": "qlora", "hardware": "m3-max-64gb", "seq_len": 1024, "batch_size": 8}
    return homespun.plan(**usual | settings)


def step_seconds(plan):
    return plan.step_tokens / plan.tokens_per_second


def variety(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def reinforce(name="run", **settings):
    data = write_rows("prompts.jsonl", [{"prompt": pair["prompt"]} for pair in pairs()])
    usual = {"data": data, "reward": variety, "group_size": 4, "batch_size": 2, "max_new_tokens": 4, "steps": 2}
    return tune(name, **usual | {"precision": "float32", "eval_every": 0} | settings)


def stored_execution(name="run"):
    return checkpoint(name).state.execution


def test_a_pair_costs_less_than_two_rows_and_fits_one_micro_batch():
    sft, dpo = plan_8b(), plan_8b(objective="dpo")
    assert dpo.step_tokens == 2 * sft.step_tokens
    assert 1.3 < step_seconds(dpo) / step_seconds(sft) < 1.7  # half of each sequence is taken to be the prompt
    assert dpo.micro_batch >= 2
    assert dpo.scoring_ahead.by == "reference"
    assert plan_8b(objective="simpo").scoring_ahead is None
    assert (sft.scoring_ahead, sft.sampling, sft.generation_slots) == (None, None, 0)


def test_slots_follow_the_memory_and_take_turns_with_the_passes():
    roomy, tight = plan_8b(reward="exact"), plan_8b(reward="exact", memory_limit="13GB")
    assert roomy.generation_slots == roomy.sampling.answers == 64
    assert tight.fits and not tight.offload and 1 < tight.generation_slots < 64
    assert step_seconds(tight) > step_seconds(roomy)
    for plan in (roomy, tight):
        assert 1 < plan.sampling.bytes / (plan.generation_slots * 1024 * KV_BYTES_PER_TOKEN) < 1.6
        passes = sum(plan.parts[part] for part in ("activations", "attention", "loss"))
        assert passes + plan.parts.get("sampling", 0) == max(passes, plan.sampling.bytes)


def test_a_run_that_samples_is_not_sharded():
    with pytest.raises(InputError, match="sampling answers needs a whole model"):
        plan_8b(reward="exact", hardware="2xrtx4090", shard=True)


def test_the_plan_names_the_reference_pass_apart(cli):
    write_model()
    data = write_rows("pairs.jsonl", pairs(16))
    settings = {"model": "base", "data": data, "val_data": data, "batch_size": 4, "hardware": "rtx4090"}
    half, whole, twice = (homespun.plan(**settings, steps=steps).scoring_ahead.seconds for steps in (2, 4, 8))
    assert 2 * half == pytest.approx(whole) == twice  # a row is scored once, and only if the run reaches it

    status, out, _ = cli("plan", "--model", "base", "--data", str(data), "--hardware", "rtx4090")
    assert status == 0 and "the reference scores the data once, in about" in out


def test_the_dry_run_is_as_large_as_any_step(monkeypatch):
    write_model()
    sizes = []
    forward_backward = TorchEngine.forward_backward

    def watch(engine, batch, scale):
        sizes.append((batch.computed_tokens, len(batch.inputs), batch.weigh is not None))
        forward_backward(engine, batch, scale)

    monkeypatch.setattr(TorchEngine, "forward_backward", watch)
    prefer(steps=1, micro_batch=1, eval_every=0)
    assert len(sizes) > 2 and sizes[0] == tuple(np.max(sizes, axis=0))
    assert all(weighs_in_pass for *_, weighs_in_pass in sizes)  # so even the longest pair was not split


@pytest.mark.parametrize("from_call", [1, 5])  # in the dry run, and within a step
def test_a_shortage_while_sampling_halves_the_slots_and_changes_no_answer(from_call, monkeypatch, caplog):
    write_model()
    reinforce("roomy")
    step = TorchBatchGeneration.step
    calls = itertools.count(1)

    def hold_only_four(generation, feeds):
        if next(calls) >= from_call and any(feed.slot >= 4 for feed in feeds):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(generation, feeds)

    monkeypatch.setattr(TorchBatchGeneration, "step", hold_only_four)
    reinforce()
    assert caplog.text.count("Redoing the work with 4 answers sampled at a time") == 1
    assert stored_execution() == stored_execution("roomy") | {"generation_slots": 4}
    assert column(key="reward") == column("roomy", key="reward")
    np.testing.assert_allclose(column(key="grad_norm"), column("roomy", key="grad_norm"), rtol=1e-4)


def test_a_shortage_in_the_passes_leaves_the_slots(monkeypatch):
    write_model()
    forward_backward = TorchEngine.forward_backward

    def hold_only_one_row(engine, batch, scale):
        if engine.execution.micro_batch > 1:
            raise MemoryError
        forward_backward(engine, batch, scale)

    monkeypatch.setattr(TorchEngine, "forward_backward", hold_only_one_row)
    reinforce(micro_batch=2, steps=1)
    stored = stored_execution()
    assert (stored["micro_batch"], stored.pop("generation_slots")) == (1, 8)
    assert execution_from_json(stored).generation_slots == 0  # as in an older checkpoint

    start = json.loads(Path("runs/run/health.jsonl").read_text().splitlines()[0])
    assert start["costs"]["sampling"]["traffic"] > 0  # which the doctor holds the phase's time against
