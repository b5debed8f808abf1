"""The load-balancing loss: against transformers, and the same however a step is divided."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from family_support import our_name, tiny_config, tiny_model
from support import DEVICES, TINY, column, train
from test_new_families import engine_for

from homespun.data.batching import Example
from homespun.data.packing import split_micro_batches
from homespun.objectives.expert_balance import ExpertBalance
from homespun.optim.rules import Optimizer

LENGTHS = (40, 5, 23)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "micro_batch", "recompute"), [("qwen3-moe", 1, 3), ("qwen3.5-moe", 3, 0)])
def test_the_loss_and_its_gradient_are_those_of_one_batch_in_transformers(name, micro_batch, recompute, device):
    tokens = np.random.default_rng(0).integers(0, 297, (len(LENGTHS), max(LENGTHS)), np.int32)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    model = copy.deepcopy(tiny_model(name))
    model.zero_grad()
    output = model(torch.tensor(tokens).long(), attention_mask=mask.long(), output_router_logits=True, use_cache=False)
    output.aux_loss.backward()

    engine = engine_for(name, device, Optimizer("adamw", 0, 0.9, 0.95), recompute=recompute)
    examples = [Example(row[:length], row[:length]) for row, length in zip(tokens, LENGTHS, strict=True)]
    batches = split_micro_batches(examples, micro_batch, max(LENGTHS), engine.packs_sequences)
    assert sum(len(batch.inputs) for batch in batches) > sum(LENGTHS)  # some are padded
    balance = ExpertBalance.of(sum(engine.count_routing(batch) for batch in batches))
    assert balance.loss == pytest.approx(output.aux_loss.item(), abs=1e-5)
    for batch in batches:
        engine.forward_backward(replace(batch, router_grads=balance.probability_grads), scale=0)
    for key, parameter in model.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        error = np.abs(engine.get_tensor(f"{our_name(key)}:grad") - expected.numpy()).max()
        assert error < 1e-4 * max(expected.abs().max(), 0.01), key


def pretrain(name, coefficient=0.5, **settings):
    config = tiny_config("qwen3-moe", router_aux_loss_coef=coefficient, num_experts=5)
    config.to_json_file(f"{name}.json")
    no_sizes = {key: None for key in TINY if key in ("preset", "width", "layers", "heads", "kv_heads", "mlp_width")}
    settings = {"steps": 4, "batch_size": 4, "optimizer": "muon", "lr": 0.01} | settings
    train(name, model=f"{name}.json", from_scratch=True, **no_sizes | settings)


def assert_same_run(name, reference):
    for key in ("loss", "load_balancing_loss", "grad_norm"):
        assert column(name, key) == pytest.approx(column(reference, key), rel=2e-4), key


def test_a_run_balances_its_experts_whatever_the_micro_batch():
    pretrain("whole", micro_batch=4)
    pretrain("divided", micro_batch=1, recompute=3)
    assert_same_run("divided", "whole")
    pretrain("faint", coefficient=1e-9, micro_batch=4)
    assert column("faint")[0] == column("whole")[0]  # the loss is the cross entropy alone
    assert 2 < column("whole", "load_balancing_loss")[-1] < column("faint", "load_balancing_loss")[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "cluster",
    [{"device": "cpu,cpu", "shard": True}, pytest.param({"device": "cpu,mlx:cpu"}, marks=pytest.mark.mlx)],
    ids=["shards", "replicas"],
)
def test_two_processes_balance_their_experts_as_one_does(cluster):
    """With three rows, one shard has a micro-batch with no tokens."""
    pretrain("alone", batch_size=3, micro_batch=3)
    pretrain("together", batch_size=3, micro_batch=1, **cluster)
    assert_same_run("together", "alone")
