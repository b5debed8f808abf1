"""A GPU's work at real sizes, counted on the meta device, and the plan against those counts."""

import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
from counted_jobs import (
    ADAMW,
    LONG_ROWS,
    LORA_1B,
    MUON,
    NO_FLASH,
    NO_TRITON,
    PRETRAIN_124M,
    QLORA_8B,
    Job,
    count_compiled_forward,
    count_generation,
    count_inference_peak,
    count_peak,
    count_step,
    long_row_job,
    plan_long_row,
)
from counting import Counter

from homespun.backends import time_terms
from homespun.backends.costs import costs_for
from homespun.backends.torch import cuda_costs, cuda_step_terms
from homespun.backends.torch.offload.stash import RamStash
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import rated_roofline
from homespun.offload.config import Offload
from homespun.planning.cluster import Member, plan_cluster
from homespun.planning.exchange import Link
from homespun.planning.memory import inference_bytes, memory_parts

GB = 1e9
MAX_EXCESS = 1.08  # of the plan over the counted peak
QWEN2 = (("model_type", "qwen2"),)  # with biases
QWEN3 = (("model_type", "qwen3"), ("head_dim", 128))  # with norms on the queries and the keys
MISTRAL = (("model_type", "mistral"), ("sliding_window", 1024))
T4 = {"hardware": "t4", "precision": "float16", "disabled": NO_FLASH}
WINDOWS = NO_TRITON + NO_FLASH

counted_step = cache(count_step)
counted_peak = cache(count_peak)


def without_triton(job):
    return replace(job, disabled=job.disabled + NO_TRITON)


def text(model, method, rows, length, **changes):
    """Full rows, by default in one micro-batch."""
    return Job(model, method, (length,) * rows, trained_share=1.0, **{"micro_batch": rows} | changes)


def test_the_counter_on_work_that_can_be_counted_by_hand():
    with Counter() as counter:
        x = torch.empty(128, 256, device="meta")
        size = 128 * 256 * 4
        with counter.phase() as counts:
            for _ in range(2):  # the second time, the results' shapes come from the counter's cache
                y = (x + 1).T.relu_()  # a read and a write, a view, and a read and a write in place
                product = x @ y
                del y
            product.sum().item()
    assert (counts.operators, counts.host_reads) == (7, 1)
    assert counts.flops == 2 * (2 * 128 * 256 * 128)
    assert counts.traffic == 2 * 4 * size + size // 2 + 4
    assert counts.peak == size + size + 2 * (size // 2)  # x, y, and both products


# Ceilings, a few percent above today's counts.


@pytest.mark.parametrize(
    ("job", "operators", "traffic"),
    [
        pytest.param(PRETRAIN_124M, 2600, 320, id="124m"),
        pytest.param(without_triton(PRETRAIN_124M), 3000, 640, id="124m-plain"),
        pytest.param(LORA_1B, 1620, 18, id="lora-1b"),
        pytest.param(without_triton(LORA_1B), 1780, 38, id="lora-1b-plain"),
        pytest.param(QLORA_8B, 3850, 106, id="qlora-8b"),
        pytest.param(without_triton(QLORA_8B), 4950, 200, id="qlora-8b-plain"),
    ],
)
def test_the_work_of_a_step_and_the_plans_count_of_it(job, operators, traffic):
    step = counted_step(job)
    assert step.passes.operators <= operators
    assert step.passes.traffic <= traffic * GB
    assert (step.passes.host_reads, step.update.host_reads, step.validation.host_reads) == (0, 1, 1)

    passes, update = costs_for(job.device).step_launches(job.workload, job.execution)
    for planned, counts in ((passes, step.passes), (update, step.update)):
        assert planned.traffic == pytest.approx(counts.traffic, rel=0.06)
        assert planned.operators == pytest.approx(counts.operators, rel=0.06, abs=3)
    cost = costs_for(job.device).step_cost(job.workload, job.execution)
    attention_flops = time_terms.attention_flops(job.workload, job.recompute)
    assert cost.forward_backward.flops - attention_flops == pytest.approx(step.passes.flops, rel=0.03)
    assert cost.update.flops == step.update.flops


def test_muon_takes_few_operators():
    assert counted_step(PRETRAIN_124M).update.operators <= 130


@pytest.mark.parametrize(("disabled", "operators", "traffic"), [((), 1050, 4.5), (NO_TRITON, 1700, 53)])
def test_the_work_of_generating_a_token_in_4_bits(disabled, operators, traffic):
    """With Triton the packed weights, 4.2 GB, are read once and nothing else of that size moves."""
    token = count_generation(replace(QLORA_8B, quantized_head=True, disabled=disabled), prompt_tokens=8).token
    assert token.operators <= operators
    assert token.traffic + token.matmul_traffic <= traffic * GB
    assert token.host_reads == 1


# The planned memory.

TRAINING = {
    "pretraining": replace(PRETRAIN_124M, micro_batch=16, layers=6),
    "pretraining-one-row": replace(PRETRAIN_124M, micro_batch=1, loss_chunk=256),
    "pretraining-recomputed": replace(PRETRAIN_124M, micro_batch=48, loss_chunk=512, layers=4, recompute=4),
    "full": text("1b", "full", 4, 2048, layers=4, recompute=1),
    "full-muon-peaks-in-the-update": text("8b", "full", 1, 256, layers=2, loss_chunk=64, optimizer=MUON),
    "full-lean": text("1b", "full", 2, 1024, layers=4, optimizer=replace(ADAMW, compensated=True, eight_bit=True)),
    "full-lean-t4": text("1b", "full", 1, 512, layers=6, optimizer=replace(MUON, compensated=True), **T4),
    "full-float32": text("1b", "full", 2, 2048, layers=3, precision="float32", config=QWEN2),
    "lora-chats": replace(LORA_1B, layers=8),
    "lora-dropout": replace(LORA_1B, micro_batch=8, layers=4, rank=64, dropout=0.1),
    "lora-qk-norm": text("1b", "lora", 2, 4096, layers=4, config=QWEN3),
    "lora-peaks-in-validation": text("1b", "lora", 1, 1024, layers=8, recompute=8),
    "lora-on-q-and-v": text("1b", "lora", 4, 2048, layers=4, adapted="[qv]_proj"),
    "lora-on-the-last-layers": text("1b", "lora", 4, 2048, layers=5, recompute=1, adapted=r"layers\.[2-4]\."),
    "lora-window": text("1b", "lora", 1, 8192, layers=4, config=MISTRAL),
    "lora-unfused": replace(LORA_1B, layers=4, disabled=("fused_linear", "fused_adamw")),
    "qlora-chats": replace(QLORA_8B, layers=6),
    "qlora-head": replace(QLORA_8B, layers=2, recompute=0, quantized_head=True),
    "qlora-8-bit-head": text("8b", "qlora", 1, 512, layers=3, recompute=3, loss_chunk=64, bits=8, quantized_head=True),
    "qlora-5-bit": text("1b", "qlora", 4, 2048, layers=4, recompute=3, loss_chunk=64, bits=5, quantized_head=True),
    "qlora-long-row": text("8b", "qlora", 1, 16384, layers=4, recompute=4, loss_chunk=256),
    "qlora-t4": replace(QLORA_8B, layers=4, recompute=2, **T4),
    "qlora-without-flash": replace(QLORA_8B, layers=4, recompute=0, disabled=NO_FLASH),
}


# The first layers of published models. fla-core's kernels cannot be counted, so gated delta layers take their twin.
NO_FLA = {"disabled": ("fla_gated_delta",)}
NEWER_FAMILIES = {
    "qwen3.5": text("Qwen3.5-2B", "lora", 4, 2048, layers=4, **NO_FLA),
    "qwen3.5-moe": text("Qwen3.5-35B-A3B", "qlora", 4, 2048, layers=4, recompute=4, loss_chunk=256, **NO_FLA),
    "qwen3-moe": text("Qwen3-30B-A3B", "full", 4, 2048, layers=2),
    "gemma4": text("gemma-4-E2B", "qlora", 4, 2048, layers=17, recompute=17, loss_chunk=256),
    "gemma4-moe": text("gemma-4-26B-A4B", "lora", 4, 2048, layers=6),
    "lfm2": text("LFM2-1.2B", "lora", 4, 2048, layers=4),
    "phi4": text("Phi-4-mini", "lora", 4, 2048, layers=3),
}


def assert_planned_well(total, counted):
    """The workspaces are for what the count leaves out, so the plan must cover the count without them."""
    assert counted <= total - cuda_costs.WORKSPACES
    assert total <= MAX_EXCESS * counted


@pytest.mark.parametrize("triton", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["triton", "plain"])
@pytest.mark.parametrize("name", TRAINING)
def test_the_planned_peak_of_training(name, triton):
    job = TRAINING[name] if triton else without_triton(TRAINING[name])
    assert_planned_well(sum(memory_parts(job.workload, job.device, job.execution).values()), count_peak(job))


@pytest.mark.parametrize("name", NEWER_FAMILIES)
def test_the_planned_peak_of_the_newer_families(name):
    job = NEWER_FAMILIES[name]
    assert_planned_well(sum(memory_parts(job.workload, job.device, job.execution).values()), count_peak(job))


@pytest.mark.slow
@pytest.mark.parametrize("storage", [{}, {"eight_bit": True}, {"compensated": True}, {"average": 0.9}], ids=str)
@pytest.mark.parametrize("name", ["adamw", "muon", "lion", "shampoo"])
@pytest.mark.parametrize("disabled", [(), ("fused_adamw", "stacked_muon")], ids=["fast", "plain"])
def test_the_plan_covers_every_update(name, storage, disabled):
    """The micro-batch is so small that the update is the peak."""
    optimizer = replace(ADAMW, name=name, **storage)
    job = text("124m", "full", 1, 32, layers=6, config=QWEN3, optimizer=optimizer, disabled=disabled)
    parts = memory_parts(job.workload, job.device, job.execution)
    assert count_peak(job) <= sum(parts.values()) - cuda_costs.WORKSPACES


@pytest.mark.parametrize("disabled", [(), pytest.param(WINDOWS, marks=pytest.mark.slow)], ids=["triton", "plain"])
@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job("1b", "full"), id="1b"),
        pytest.param(Job("8b", "qlora", rank=64, layers=16), id="qlora"),
        pytest.param(Job("8b", "qlora", layers=2, quantized_head=True), id="quantized-head"),
    ],
)
def test_the_planned_peak_of_inference(job, disabled):
    job = replace(job, disabled=disabled)
    assert_planned_well(inference_bytes(job.model_spec, job.device, job.precision), count_inference_peak(job))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "config"), [("full", QWEN3), ("qlora", ())])
def test_the_plan_follows_what_a_compiled_layer_keeps(method, config):
    """A dequantized matrix that the partitioner kept would be several times as large as all the rest."""
    execution = replace(text("8b", method, 1, 512).execution, compile=True)
    counted, planned = [], []
    for layers in (1, 2):
        job = text("8b", method, 1, 512, layers=layers, config=config)
        counted.append(count_compiled_forward(job))
        kernels = costs_for(job.device).kernels(job.workload, execution)
        planned.append(cuda_step_terms.kept_activations(job.workload, execution, kernels))
    assert planned[1] - planned[0] == pytest.approx(counted[1] - counted[0], rel=0.005)


# Tiles and offloading.

ACTIVATIONS = Offload(activations="ram")
WEIGHTS = Offload(layers=3, tables=True, weights_in="ram")
EVERYTHING = replace(WEIGHTS, activations="ram")
OPTIMIZER = Offload(optimizer=True)
LONG_ROW = text("8b", "qlora", 1, 32768, layers=3, recompute=3, mlp_tile=8192, loss_chunk=2048)
THREE_ROWS = text("8b", "qlora", 3, 16384, layers=3, recompute=3, micro_batch=1, loss_chunk=8192)
LONG_AND_OFFLOADED = {
    "tiles": LONG_ROW,
    "tiles-not-recomputed": replace(LONG_ROW, recompute=0),
    "tiles-dropout": replace(LONG_ROW, dropout=0.1),
    "tiles-full": text("1b", "full", 1, 32768, layers=3, recompute=1, mlp_tile=8192),
    "activations": replace(LONG_ROW, offload=ACTIVATIONS),
    "activations-not-recomputed": replace(LONG_ROW, recompute=0, offload=ACTIVATIONS),
    "activations-t4": replace(LONG_ROW, offload=ACTIVATIONS, **T4),
    "activations-peak-in-validation": text("8b", "qlora", 1, 2048, layers=3, recompute=3, offload=ACTIVATIONS),
    "weights": replace(THREE_ROWS, offload=WEIGHTS),
    "some-weights": replace(THREE_ROWS, recompute=1, offload=Offload(layers=2)),
    "everything": replace(THREE_ROWS, offload=EVERYTHING, quantized_head=True),
    "optimizer": text("1b", "full", 2, 2048, layers=3, offload=OPTIMIZER),
    "optimizer-peaks-in-the-update": text("8b", "full", 1, 64, layers=2, loss_chunk=64, offload=OPTIMIZER),
    "optimizer-and-activations": replace(LONG_ROW, method="full", offload=replace(ACTIVATIONS, optimizer=True)),
}
OFFLOADED_FAMILIES = {
    "qwen3.5-moe": replace(THREE_ROWS, model="Qwen3.5-35B-A3B", layers=4, recompute=4, offload=EVERYTHING, **NO_FLA),
    "gemma4": replace(LONG_ROW, model="gemma-4-E2B", layers=17, recompute=17, offload=ACTIVATIONS),
    "gemma4-moe": replace(LONG_ROW, model="gemma-4-26B-A4B", layers=6, recompute=0),
    "lfm2": replace(LONG_ROW, model="LFM2-1.2B", layers=2, recompute=2, offload=ACTIVATIONS),
}


@pytest.mark.parametrize("name", LONG_AND_OFFLOADED)
def test_the_plan_of_tiles_and_offloading(name):
    job = LONG_AND_OFFLOADED[name]
    step = counted_step(job)
    assert_planned_well(sum(memory_parts(job.workload, job.device, job.execution).values()), step.peak)

    cost = costs_for(job.device).step_cost(job.workload, job.execution).forward_backward
    attention_flops = time_terms.attention_flops(job.workload, job.recompute)
    assert cost.flops - attention_flops == pytest.approx(step.passes.flops, rel=0.03)
    if not job.offload.optimizer:  # whose steps wait on the bus
        passes, _ = costs_for(job.device).step_launches(job.workload, job.execution)
        assert passes.traffic == pytest.approx(step.passes.traffic, rel=0.06)
        assert passes.operators == pytest.approx(step.passes.operators, rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFLOADED_FAMILIES)
def test_the_planned_peak_of_the_newer_families_on_long_rows(name):
    """Gemma 4's per-layer inputs and the gated delta rule are planned with more to spare."""
    job = OFFLOADED_FAMILIES[name]
    planned = sum(memory_parts(job.workload, job.device, job.execution).values())
    assert 1 <= (planned - cuda_costs.WORKSPACES) / count_peak(job) <= 1.15


@pytest.mark.parametrize("recompute", [0, 3])
def test_the_plan_covers_the_activations_that_wait_in_ram(recompute, monkeypatch):
    waiting = [0]
    put, take = RamStash.put, RamStash.take

    def counted_put(stash, tensors):
        waiting.append(waiting[-1] + sum(map(len, tensors)))
        return put(stash, tensors)

    def counted_take(stash, ticket):
        tensors = take(stash, ticket)
        waiting.append(waiting[-1] - sum(map(len, tensors)))
        return tensors

    monkeypatch.setattr(RamStash, "put", counted_put)
    monkeypatch.setattr(RamStash, "take", counted_take)
    job = replace(THREE_ROWS, recompute=recompute, offload=replace(EVERYTHING, tables=False))
    count_step(job)
    planned = costs_for(job.device).offload_memory(job.workload, job.execution).saved
    assert 0.99 < planned / max(waiting) < 1.15


@pytest.mark.parametrize("is_card", [False, True], ids=["limit", "card"])
@pytest.mark.parametrize(
    ("tokens", "limit", "card"), [*LONG_ROWS[:2], pytest.param(*LONG_ROWS[2], marks=pytest.mark.slow)]
)
def test_long_rows_of_an_8b_qlora_fit_by_the_plan_and_by_the_count(tokens, limit, card, is_card):
    """A card's budget is its size less what its driver takes."""
    plan = plan_long_row(tokens, card) if is_card else plan_long_row(tokens, "rtx4090", memory_limit=f"{limit}GB")
    assert plan.fits and plan.peak_bytes <= limit * GB
    assert_planned_well(plan.peak_bytes, counted_peak(long_row_job(plan)))


# Paths that are off.


def test_a_card_without_triton_is_planned_without_it(monkeypatch):
    job = replace(QLORA_8B, recompute=0)
    in_table = job.device
    monkeypatch.setattr(cuda_costs, "installed", lambda package: package != "triton")
    monkeypatch.setattr(sys, "platform", "win32")
    here = replace(in_table, serial="a card in a Windows machine")

    def plan(device):
        costs = costs_for(device)
        sizes = memory_parts(job.workload, device, job.execution)
        return costs.options(job.workload).can_compile, sizes, costs.step_cost(job.workload, job.execution)

    assert plan(here) == plan(replace(in_table, disabled=WINDOWS))
    assert plan(in_table)[0] and not plan(here)[0]


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_a_cpu_is_planned_without_the_kernels_that_only_linux_builds(system, monkeypatch):
    job = Job("Qwen3.5-4B", "qlora", common_prefix=64, layers=4)
    cpu = Device("cpu", "a processor", "torch", "cpu", budget=10**11)

    def plan(device):
        sizes = memory_parts(job.workload, device, job.execution)
        return sizes, costs_for(device).step_cost(job.workload, job.execution)

    monkeypatch.setattr(sys, "platform", "linux")
    with_kernels, without = plan(cpu), plan(replace(cpu, disabled=("cpu_kernels",)))
    monkeypatch.setattr(sys, "platform", system)
    assert plan(cpu) == without != with_kernels


def test_without_flex_attention_a_pattern_is_planned_in_blocks():
    job = replace(PRETRAIN_124M, micro_batch=8)
    execution = replace(job.execution, attention="blockwise")
    flex, blocks = job.device, without_triton(job).device
    assert memory_parts(job.workload, flex, execution)["attention"] < 0.01 * GB
    assert memory_parts(job.workload, blocks, execution)["attention"] > 0.2 * GB


def test_sharded_chats_are_gathered_once_for_each_packed_micro_batch():
    """Each device's 8 chats fill one micro-batch of 4 rows."""
    job = QLORA_8B
    workload = replace(job.workload, batch_size=16).for_cluster(2, sharded=True, sync_every=1)
    link = 1e6  # so slow that nothing else takes time
    member = Member(job.device, job.execution, rated_roofline(job.device, job.precision))
    cluster = plan_cluster(workload, [member] * 2, Link.rated(link), uses_ring=False, sync_every=1)
    sent = link * workload.step_tokens / cluster.tokens_per_second
    # Half of the layers' 7 billion weights at 4.5 bits, for each of the two passes.
    assert sent == pytest.approx(6.98e9 * 4.5 / 8, rel=0.05)
