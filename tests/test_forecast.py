"""The planner's model of a cluster's traffic, and what it says of whether the cluster pays."""

import json
import logging
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from thread_group import on_a_ring

import homespun
from homespun.cli.app import execute
from homespun.cluster.addresses import Address
from homespun.cluster.collectives import LinkSpeed
from homespun.cluster.load_balancing import ADVICE_STEP, LoadBalancer
from homespun.cluster.parallel import DeviceTimes
from homespun.cluster.worker_ipc import Assignment
from homespun.hardware.known_devices import known_device, rated_roofline
from homespun.planning.cluster import Member, plan_cluster
from homespun.planning.exchange import Link
from homespun.planning.planner import World, plan_run
from homespun.settings.schema import Settings
from homespun.training import cluster_forecast
from homespun.training.cluster_forecast import announce_forecast, survey_cluster
from homespun.training.job import workload_of
from homespun.training.resolve import resolve

GIGABIT = 125e6
JOB = {"model": "30m", "steps": 10_000}
PAIR = ("m3-max-64gb", "rtx3060")


def pretraining(**settings):
    spec = resolve(Settings(**JOB | settings))
    return spec, workload_of(spec).with_assumed_data()


@pytest.fixture(scope="module")
def card():
    spec, workload = pretraining(tie_embeddings=False)
    plan = plan_run(workload, spec.config, [known_device("rtx3060")]).tightest
    return workload, Member(plan.device, plan.execution, rated_roofline(plan.device, plan.execution.precision))


def waiting_seconds(workload, members, link, sync_every=1):
    workload = workload.for_cluster(len(members), False, sync_every)
    plan = plan_cluster(workload, members, link, True, sync_every)
    return plan.exchange_share * workload.whole_step_tokens / plan.tokens_per_second


def test_only_the_last_backward_pass_hides_the_exchange(card):
    workload, member = card
    member = member._replace(execution=replace(member.execution, micro_batch=workload.batch_size // 2))
    in_pieces = member._replace(execution=replace(member.execution, micro_batch=1))
    plain = member._replace(device=replace(member.device, disabled=("overlap",)))
    link = Link(10 * GIGABIT, hop_seconds=0)
    whole = 4 * workload.trained_parameters / link.bytes_per_second  # each of two sends half of it twice
    embedding = 4 * workload.head_weights / link.bytes_per_second

    assert waiting_seconds(workload, [member, plain], link) == pytest.approx(whole)  # one is enough to prevent it
    hidden = waiting_seconds(workload, [member] * 2, link)
    assert embedding <= hidden < 0.5 * whole
    assert hidden < waiting_seconds(workload, [in_pieces] * 2, link) < whole


def test_local_steps_wait_no_longer_among_more_devices(card):
    workload, member = card
    link = Link(GIGABIT, hop_seconds=0)
    waits = [waiting_seconds(workload, [member] * count, link, sync_every=50) for count in (8, 64)]
    assert waits[0] < waits[1] < 1.1 * waits[0]


def test_the_last_process_of_a_cluster_is_planned_with_its_outer_state():
    spec, workload = pretraining(model="2m", sync_every=10)
    fresh, left = (
        plan_run(workload, spec.config, [known_device("m1-8gb")], World(was_cluster=was_cluster)).tightest.summary
        for was_cluster in (False, True)
    )
    assert "exchange" not in fresh.parts
    assert left.parts["exchange"] > 2 * 4 * workload.trained_parameters  # the shared weights and their momentum


def test_latency_counts_for_every_hop(card):
    workload, member = card
    # Of 100 steps among four: 3 hops in each, and in the outer update 3 for the counts and 6 for each bucket.
    buckets = -(-workload.trained_parameters // 2**21)
    near, far = (waiting_seconds(workload, [member] * 4, Link(GIGABIT, hop), sync_every=100) for hop in (0, 0.01))
    assert 100 * (far - near) == pytest.approx(0.01 * (300 + 3 + 6 * buckets))


@pytest.mark.parametrize("processes", [2, 5])
def test_a_links_latency_is_not_taken_for_a_low_bandwidth(processes):
    hops, values = 2 * (processes - 1), 2**18
    large_seconds = hops * (0.005 + 4 * values / processes / GIGABIT)
    speed = LinkSpeed(latency_seconds=hops * 0.005, bytes_per_second=4 * values / large_seconds)
    assert Link.measured(speed, values, processes, True, False)[:2] == pytest.approx((GIGABIT, 0.005))


def test_each_remedy_gives_what_a_plan_with_it_says():
    job = JOB | {"hardware": ",".join(PAIR), "link": "2.5Gbit", "batch_size": 64}
    cluster = homespun.plan(**job).cluster
    assert not cluster.beats_best_alone and cluster.tunnelled
    assert cluster.best_device == "cuda:0 (rtx3060)"
    alone = homespun.plan(**JOB, hardware="rtx3060", batch_size=64).tokens_per_second
    assert cluster.speedup == pytest.approx(cluster.tokens_per_second / alone)

    kinds = []
    for remedy in cluster.remedies:
        words = shlex.split(remedy.change)
        change = {words[0][2:].replace("-", "_"): int(words[1])} if remedy.is_flag else {"link": words[-1]}
        changed = homespun.plan(**job | change).cluster
        assert (remedy.speedup, remedy.tokens_per_second) == pytest.approx((changed.speedup, changed.tokens_per_second))
        assert changed.beats_best_alone
        kinds += change
    assert kinds == ["sync_every", "batch_size", "link"]


@pytest.mark.slow
def test_a_full_fine_tune_is_told_of_lora_and_of_nothing_that_it_cannot_do():
    config = {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192}
    config |= {"num_attention_heads": 32, "vocab_size": 32_000, "max_position_embeddings": 4096}
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(config))
    job = {"model": "base", "hardware": "2xrtx4090", "machines": 2, "steps": 1000}

    def remedies(**settings):
        return {remedy.change: remedy for remedy in homespun.plan(**job | settings, method="full").cluster.remedies}

    lora = homespun.plan(**job, method="lora").cluster
    assert lora.beats_best_alone
    assert remedies()["--method lora"].speedup == pytest.approx(lora.speedup)
    assert "--sync-every" in str(remedies(link="2.5Gbit"))
    for obstacle in ({"steps": 50}, {"weight_storage": "bfloat16"}, {"average": 0.99}):
        assert "--sync-every" not in str(remedies(link="2.5Gbit", **obstacle))


@pytest.mark.slow
def test_a_device_that_only_slows_the_others_is_named():
    job = JOB | {"link": "10Gbit", "machines": 2, "batch_size": 256}
    cluster = homespun.plan(**job, hardware="2xrtx4090,m1-8gb").cluster
    [remedy] = [remedy for remedy in cluster.remedies if remedy.change == "leaving out mlx (m1-8gb)"]
    without = homespun.plan(**job, hardware="2xrtx4090").tokens_per_second
    assert remedy.tokens_per_second == pytest.approx(without)


def test_machines_that_join_are_planned_through_the_tunnel_and_whole(capsys):
    joined = homespun.plan(
        model="1b", hardware="4xt4", optimizer="adamw", link="100Gbit", machines=4, offload="off"
    ).cluster
    assert joined.tunnelled and not joined.sharded and joined.link_bytes_per_second < 100 * GIGABIT
    with pytest.raises(homespun.InputError, match="list the devices of all"):
        homespun.plan(**JOB, hardware="t4", machines=2)

    execute(["plan", "--model", "30m", "--steps", "20", "--hardware", "m1-8gb,h100", "--link", "100Mbit"])
    printed = capsys.readouterr().out
    assert "slower than cuda:0 (h100) alone" in printed and "No one change makes it pay" in printed


def test_a_run_says_what_plan_does_and_later_only_a_line(caplog, monkeypatch):
    monkeypatch.setattr(cluster_forecast, "measured_roofline", rated_roofline)
    spec, workload = pretraining()
    job = SimpleNamespace(workload=workload, config=spec.config)
    devices = [known_device(name) for name in PAIR]
    run_plans = [plan_run(workload, spec.config, [device], World(2, True, False)) for device in devices]
    rated = Link.rated(300e6 / 8, tunnelled=True)

    def survey(group):
        # Two hops, and half of the values in each.
        group.measure_link = lambda values: LinkSpeed(rated.seconds(0, 2), 4 * values / rated.seconds(4 * values, 2))
        addresses = [Address("127.0.0.1", port) for port in (1, 2)]
        assignment = Assignment(group.rank, 0, "ring", addresses, ["the Mac", "the PC"], devices[group.rank])
        return survey_cluster(group, assignment, 1, job, run_plans[group.rank])[0]

    cluster, _ = on_a_ring(survey, 2)
    assert cluster.link == pytest.approx(rated)
    planned = homespun.plan(**JOB, hardware=",".join(PAIR), link="300Mbit").cluster

    caplog.set_level(logging.INFO)
    caplog.clear()
    assert announce_forecast(cluster, spec, run_plans[0], is_first_start=True)
    assert caplog.records[-1].levelno == logging.WARNING
    assert f"slower than the PC alone: {planned.speedup:.2f}x" in caplog.text
    assert all(f"{remedy.speedup:.2f}x  {remedy.change}" in caplog.text for remedy in planned.remedies)

    caplog.clear()
    announce_forecast(cluster, spec, run_plans[0], is_first_start=False)
    [line] = caplog.text.splitlines()
    assert f"{planned.speedup:.2f}x" in line and "Starting over with --sync-every" in line

    caplog.clear()
    assert not announce_forecast(replace(cluster, link=Link.rated(1e10)), spec, run_plans[0], is_first_start=True)
    assert "faster than the PC alone" in caplog.text and caplog.records[-1].levelno == logging.INFO


def test_step_10_measures_what_the_forecast_warned_of_and_does_not_repeat_it(caplog):
    caplog.set_level(logging.INFO)
    balancer = LoadBalancer(["the Mac", "the PC"], [1, 3], sharded=False, local_steps=1)
    balancer.was_warned = True
    times = DeviceTimes(np.array([100, 300]), compute_seconds=np.ones(2), exchange_seconds=np.full(2, 3.0))
    for _ in range(ADVICE_STEP):
        balancer.record(times, [100, 300], [1.0, 1.0])
    assert caplog.messages == [
        "Measured over 10 steps: 0.33x the speed of the PC, with 75% of a step spent on communication."
    ]
