"""Dividing a step among unequal devices, whose times are made up."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from homespun.cluster.distributed import Distributed
from homespun.cluster.load_balancing import ADVICE_STEP, LoadBalancer
from homespun.cluster.parallel import DeviceTimes, LocalWork
from homespun.cluster.row_assignment import Load, Pace, RowCosts, assign_greedily, assign_rows, share_work
from homespun.data.batching import IGNORE_INDEX, Example
from homespun.errors import HomespunError
from homespun.model.config import read_model_config
from homespun.model.spec import ModelSpec

SMOLLM2_135M = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2_135M |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
MODEL = ModelSpec(read_model_config(SMOLLM2_135M | {"max_position_embeddings": 8192}))
# Near those of LoRA on that model, with one thread of PyTorch in bfloat16 and one of MLX in float32.
PYTORCH, MLX = Pace(fixed=0.14, per_token=0.0023), Pace(fixed=0.08, per_token=0.0075)


def chats(random, count):
    lengths = random.lognormal(np.log(140), 0.8, count).clip(20, 1024).astype(int).tolist()
    return [Load(work=length, tokens=length) for length in lengths]


def works(rows, owners, devices):
    return [share_work(list(itertools.compress(rows, np.equal(owners, device)))) for device in range(devices)]


def slowest(rows, owners, paces):
    return max(pace.seconds(work) for pace, work in zip(paces, works(rows, owners, len(paces)), strict=True))


def take_step(balancer, rows, paces, noise=1.0, exchange=0.0):
    """Each device's work, and the step's seconds."""
    shares = works(rows, balancer.assign(rows), len(paces))
    seconds = noise * np.array([pace.seconds(work) for pace, work in zip(paces, shares, strict=True)])
    balancer.record(
        DeviceTimes(np.array(shares), seconds, seconds.max() - seconds + exchange), shares, seconds.tolist()
    )
    return shares, seconds.max()


def new_balancer(*estimates):
    return LoadBalancer(["first", "second", "third"][: len(estimates)], estimates, sharded=False, local_steps=1)


def test_a_row_costs_more_for_its_targets_and_its_length():
    def cost(length, targets):
        trained = np.where(np.arange(length) < targets, 0, IGNORE_INDEX)
        return RowCosts(MODEL)([Example(np.zeros(length, int), trained)]).work

    assert cost(1000, 1000) - cost(1000, 1) == pytest.approx(1000 * 28.3 / 106.2, abs=2)  # the head's, to the layers'
    assert cost(2000, 1) / 2000 == pytest.approx(1 + 2000 * 576 * 30 / 106.2e6, rel=0.01)
    assert cost(1000, 0) == cost(10, 0)  # prompts


@pytest.mark.parametrize(("devices", "count"), [(2, 8), (3, 5), (5, 1)])
def test_a_few_rows_are_divided_in_the_best_way(devices, count):
    random = np.random.default_rng(0)
    paces = [Pace(fixed=0.1 * device, per_token=0.002) for device in range(devices)]  # so that none gets a margin
    for _ in range(5):
        rows = chats(random, count)
        best = min(slowest(rows, owners, paces) for owners in itertools.product(range(devices), repeat=count))
        assert slowest(rows, assign_rows(rows, paces), paces) == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("devices", [1, 2, 7, 64])
def test_many_rows_are_divided_no_worse_than_greedily_and_equal_ones_in_turn(devices):
    paces = [PYTORCH] * devices
    rows = chats(np.random.default_rng(0), 100)
    greedy = assign_greedily([row.work for row in rows], paces)
    assert slowest(rows, assign_rows(rows, paces), paces) <= slowest(rows, greedy, paces)
    assert assign_rows([Load(64, 64)] * 100, paces) == [row % devices for row in range(100)]
    assert assign_rows([], paces) == []


def test_shares_follow_a_change_in_speed_and_ride_out_a_stall():
    balancer = new_balancer(1.0, 1.0)
    rows = [Load(64, 64)] * 20

    def rows_after(steps, *rates):
        for _ in range(steps):
            shares, _ = take_step(balancer, rows, [Pace(0.0, 1 / rate) for rate in rates])
        return [share // 64 for share in shares]

    assert rows_after(3, 300, 100) == [15, 5]
    assert rows_after(15, 100, 400) == [4, 16]
    rows_after(1, 100, 0.4)
    assert rows_after(1, 100, 400)[1] >= 12
    assert rows_after(15, 100, 400) == [4, 16]


def test_a_device_that_was_too_slow_for_a_row_is_tried_again():
    balancer = new_balancer(1.0, 1.0)
    rows = [Load(64, 64)] * 4
    fast, slow = Pace(0.0, 0.003), Pace(0.0, 0.05)
    assert [take_step(balancer, rows, [fast, slow])[0] for _ in range(3)][-1] == [256, 0]
    assert [take_step(balancer, rows, [fast, fast])[0] for _ in range(120)][-1] == [128, 128]


def test_a_device_that_has_had_no_rows_keeps_its_planned_share_of_the_others_speed():
    balancer = new_balancer(1e6, 1e5)  # both far above the truth
    for _ in range(3):
        assert take_step(balancer, [Load(64, 64)] * 2, [PYTORCH, MLX])[0] == [128, 0]


def test_the_fixed_part_of_a_devices_time_is_learned():
    random = np.random.default_rng(0)
    balancer = new_balancer(1.0, 1.0)
    paces = [Pace(fixed=1.0, per_token=0.001), Pace(fixed=0.0, per_token=0.003)]
    for _ in range(60):
        take_step(balancer, chats(random, 8), paces, noise=random.lognormal(0, 0.04, 2))
    first, second = (device.pace for device in balancer.speeds.devices)
    assert first == pytest.approx(paces[0], rel=0.15)
    assert second.fixed < 0.2 and second.per_token == pytest.approx(0.003, rel=0.15)


@pytest.mark.parametrize(("batch_size", "least"), [(8, 0.94), (32, 0.97)])
def test_an_unequal_pair_is_kept_busy(batch_size, least):
    random = np.random.default_rng(0)
    balancer = new_balancer(1.0, 1.0)
    steps = [chats(random, batch_size) for _ in range(60)]
    together = [take_step(balancer, rows, [PYTORCH, MLX], random.lognormal(0, 0.04, 2))[1] for rows in steps]
    alone = [sum(pace.seconds(share_work(rows)) for rows in steps[2:]) for pace in (PYTORCH, MLX)]
    assert 1 / sum(together[2:]) > least * sum(1 / seconds for seconds in alone)


@pytest.mark.parametrize(
    ("second", "exchange", "advice"),
    [
        (MLX, 0.1, []),
        (MLX, 5.0, ["--sync-every", "first alone would be faster"]),
        (Pace(0.0, 1.0), 0.1, ["second gets no share", "first alone would be faster"]),
    ],
)
def test_advice(second, exchange, advice, caplog):
    balancer = new_balancer(1 / PYTORCH.per_token, 1 / second.per_token)
    for _ in range(ADVICE_STEP):
        take_step(balancer, [Load(128, 128)] * 16, [PYTORCH, second], exchange=exchange)
    assert len(caplog.messages) == len(advice)
    assert all(words in message for words, message in zip(advice, caplog.messages, strict=True))


def test_processes_that_divided_a_step_differently_stop():
    engine = SimpleNamespace(model_spec=MODEL, loss_and_grad_norm=lambda: (1.0, 1.0))
    rows = [Example(np.zeros(64, int), np.zeros(64, int))] * 4
    reports = []

    def report_from(*estimates, validations=1):
        group = SimpleNamespace(rank=0, size=2, waiting=lambda slow: nullcontext())
        group.all_gather_json = lambda report: (reports.append(report), [reports[0], report])[1]
        process = Distributed(engine, group, new_balancer(*estimates))
        for _ in range(validations):
            process.share(rows[:3])
        process.gather_step(LocalWork(64, 64, lambda: 1.0, process.share(rows)), compute_seconds=1.0)

    report_from(1.0, 1.0)
    report_from(1.0, 1.0, validations=2)  # as when its memory guard repeats one
    with pytest.raises(HomespunError, match="divided a step's rows differently"):
        report_from(3.0, 1.0)
