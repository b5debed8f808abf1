"""After the last mixer, only the tokens with targets are computed. Nor is the gradient of a frozen input."""

from dataclasses import replace

import numpy as np
import pytest
from counted_jobs import Job, count_step
from family_support import MODELS, tensors_of, tiny_model
from test_torch_families import SEQ_LEN, adapted, assert_close, chats, spec_of
from test_torch_objectives import rows
from test_torch_offload import cases, engine_for, everything, step

from homespun.backends import time_terms
from homespun.backends.torch import cuda_costs
from homespun.backends.wanted_tokens import skips_unwanted
from homespun.data.batching import Batch
from homespun.data.packing import split_micro_batches
from homespun.planning.memory import memory_parts

DEVICES = [
    "cpu",
    "mlx:cpu",
    pytest.param("cuda:0", marks=pytest.mark.cuda),
    pytest.param("mlx", marks=pytest.mark.metal),
]
LENGTHS = (50, 21, 9)  # 41 targets, which are padded to 64


def batch_of(lengths=LENGTHS):
    [batch] = split_micro_batches(chats(lengths), 2, SEQ_LEN, pack=True)
    return batch


def with_every_token(batch):
    """Weights of 0 in place of the missing targets."""
    return replace(batch, targets=batch.targets.clip(0), weights=batch.weights * (batch.targets >= 0))


def assert_skipping_changes_nothing(engine, batch):
    share = len(batch.loss_targets().positions) / batch.computed_tokens
    assert skips_unwanted(engine.model_spec.config, share, engine.execution.mlp_tile, balances_experts=False)
    assert_close(step(engine, [batch]), step(engine, [with_every_token(batch)]), 3e-4)
    every_loss = engine.score(with_every_token(batch))[0]
    np.testing.assert_allclose(engine.score(batch)[0], every_loss[batch.targets >= 0], atol=2e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", cases(["gemma4-small", "gemma4-moe", "qwen3.5", "lfm3"], ["gemma4-small"]))
def test_adapters_get_the_same_gradient_under_dropout(name, device):
    engine = engine_for(*adapted(name, dropout=0.2)[:2], device=device, recompute=4)
    assert_skipping_changes_nothing(engine, batch_of())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_so_do_all_the_weights_with_tiles_and_a_trained_token_that_answers_share(device):
    engine = engine_for(spec_of("gemma4-small"), tensors_of(tiny_model("gemma4-small")), device=device, mlp_tile=32)
    examples = [*rows()[:3], chats((100,))[0]._replace(targets=np.full(100, -1), row=3)]
    assert_skipping_changes_nothing(engine, Batch.of(examples, share=True))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_and_an_offloaded_model_with_a_row_for_each_chat(device):
    spec, tensors, _ = adapted("gemma4-small", dropout=0.2)
    engine = engine_for(spec, tensors, everything(spec), device=device)
    assert_skipping_changes_nothing(engine, Batch.of(chats((30, 30, 30))))


def test_a_mixture_that_is_balanced_skips_nothing():
    mixtures = [name for name in MODELS if name.endswith("-moe")]
    for config in (spec_of(name).config for name in mixtures):
        assert skips_unwanted(config, 0.5, 0, balances_experts=False)
        assert not skips_unwanted(config, 0.5, 0, balances_experts=True)
    assert mixtures


@pytest.mark.mlx
def test_mlx_multiplies_only_the_wanted_tokens(monkeypatch):
    from homespun.backends.mlx.layer import DecoderLayer

    lengths = []
    mlp = DecoderLayer._mlp
    monkeypatch.setattr(DecoderLayer, "_mlp", lambda self, x, *rest: lengths.append(x.shape[1]) or mlp(self, x, *rest))
    step(engine_for(*adapted("gemma4-small")[:2], device="mlx:cpu"), [batch_of()])
    assert lengths == [96, 64, 64, 64, 64]  # the last three layers borrow their keys and values


@pytest.mark.parametrize("recompute", [0, 1])
def test_a_card_multiplies_only_what_is_needed(recompute):
    job = Job("1b", "lora", (1024,), 0.25, layers=1, micro_batch=1, recompute=recompute, rank=1)
    [layer] = job.workload.layers
    qkv = layer.weights - layer.second_half.weights
    # The queries, keys and values have no backward product, since their input is frozen.
    products = (1 + recompute) * 1024 * qkv + (2 + recompute) * 256 * layer.second_half.weights
    counted = count_step(job).passes.flops / 2 - 2 * 256 * job.workload.head_weights
    assert counted == pytest.approx(products, rel=0.01)
    planned = time_terms.matmul_flops(job.workload, recompute) / 2 - 2 * 256 * job.workload.head_weights
    assert planned == products + 1024 * qkv


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [0, 2])
@pytest.mark.parametrize(("trained_share", "mlp_tile"), [(7 / 8, 0), (1 / 2, 2048)])
def test_picking_the_tokens_never_takes_more_memory_than_the_plan(trained_share, mlp_tile, recompute):
    sizes = {"micro_batch": 1, "loss_chunk": 512, "layers": 2, "recompute": recompute, "mlp_tile": mlp_tile}
    job = Job("8b", "qlora", (32768,), trained_share, **sizes)
    planned = sum(memory_parts(job.workload, job.device, job.execution).values())
    assert count_step(job).peak <= planned - cuda_costs.WORKSPACES
