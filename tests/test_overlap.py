"""Summing the gradient during the backward pass, against a made-up peer and on a real ring."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from family_support import tiny_config
from link_support import closed_port
from support import DEVICES, GPUS, column, train

from homespun.backends import fast_paths, gradient_buckets
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.cluster import collectives, gradient_exchange
from homespun.cluster.collectives import PeerLost, ProcessGroup
from homespun.cluster.gradient_exchange import GradientExchange
from homespun.data.batching import Batch, Example
from homespun.errors import HomespunError
from homespun.hardware.devices import find_device
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.spec import EMBEDDING, ModelSpec
from homespun.optim.rules import Optimizer

ADAMW = Optimizer("adamw", 0.0, 0.9, 0.95)
LARGEST = 10_000  # values in an all-reduce, so that a tiny model has many buckets, and its embedding two pieces


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(gradient_buckets, "MAX_VALUES", LARGEST)
    monkeypatch.setattr(gradient_exchange, "gradient_buckets", partial(gradient_buckets.gradient_buckets, min_values=0))
    yield
    fast_paths.set_disabled(())


def model_spec(family, lora=False, **changes):
    config = read_model_config(tiny_config(family, **changes).to_dict())
    adapters = LoraConfig(rank=2, alpha=4, dropout=0, modules=tuple(ModelSpec(config).linears))
    return ModelSpec(config, adapters if lora else None)


def new_engine(device, spec, optimizer=ADAMW, **execution):
    engine = open_engine(find_device(device), spec, ExecutionConfig(**execution), optimizer)
    random = np.random.default_rng(0)
    engine.load_tensors((name, 0.1 * random.standard_normal(t.dims, np.float32)) for name, t in spec.tensors.items())
    return engine


def random_batch(seed, length=32):
    tokens = np.random.default_rng(seed).integers(0, 300, length + 1, np.int32)
    return Batch.of([Example(tokens[:-1], tokens[1:])])


class Peer(ProcessGroup):
    """The other of two processes. What it adds depends on a value's place in the traffic, so any other order shows."""

    def __init__(self):
        super().__init__(rank=0, size=2)
        self.sent = []
        self.meetings = 0

    def _all_reduce(self, values):
        self.sent.append(values.copy())
        values += len(self.sent) + np.arange(len(values)) % 7

    def _all_gather(self, data):
        self.meetings += 1
        return np.stack([data, data])


def gradients(engine):
    return {name: engine.get_tensor(f"{name}:grad").astype(np.float32) for name in engine.model_spec.trained}


def summed_step(engine, overlap, micro_batches=2):
    """What was sent, the gradient afterwards, and how many buckets went to the second thread."""
    fast_paths.set_disabled(() if overlap else ["overlap"])
    engine.zero_grad()
    peer = Peer()
    exchange = GradientExchange(engine, peer)
    for seed in range(1, micro_batches):
        engine.forward_backward(random_batch(seed), 0.5)
    exchange.forward_backward(random_batch(0), 0.5)
    handed_over = len(exchange.sums)
    assert exchange.finish()
    return peer.sent, gradients(engine), handed_over


def test_buckets_hold_every_tensor_once_in_the_order_of_the_backward_pass():
    spec = model_spec("phi3", num_hidden_layers=3, tie_word_embeddings=False)
    buckets = gradient_buckets.gradient_buckets(spec)
    names = [name for bucket in buckets for name in bucket.names]
    assert sorted(names) == sorted(spec.trained)
    assert (names[0], names[-1]) == ("lm_head.weight", f"{EMBEDDING}.weight")
    assert list(dict.fromkeys(bucket.layer for bucket in buckets)) == [2, 1, 0, gradient_buckets.NO_LAYER]
    for bucket in buckets:
        assert len(bucket.names) == 1 or sum(spec.trained[name].size for name in bucket.names) <= LARGEST


CASES = {
    "a tied head": ("qwen3.5", {}, {}),
    "borrowed keys, with checkpoints": ("gemma4-small", {}, {"recompute": 5}),
    "adapters in bfloat16": ("smollm3", {"lora": True}, {"precision": "bfloat16"}),
    "bfloat16 storage": ("smollm3", {}, {"optimizer": replace(ADAMW, compensated=True)}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_overlapping_sends_and_leaves_what_its_plain_twin_does(device, case):
    family, changes, options = CASES[case]
    engine = new_engine(device, model_spec(family, **changes), **options)
    tolerance = 0 if find_device(device).kind == "cpu" else 0.02  # a GPU's atomic additions come in any order
    for micro_batches in (1, 2):
        sent, summed, handed_over = summed_step(engine, True, micro_batches)
        plain_sent, plain_summed, none = summed_step(engine, False, micro_batches)
        assert none == 0 and (handed_over > 3 or device == "mps")
        assert list(map(len, sent)) == list(map(len, plain_sent)) and max(map(len, sent)) <= LARGEST
        for ours, plain in zip([*sent, *summed.values()], [*plain_sent, *plain_summed.values()], strict=True):
            assert np.abs(ours - plain).max() <= tolerance * np.abs(plain).max()
        assert all(gradient.max() > 0.5 for gradient in summed.values())  # the peer's part has arrived


@pytest.mark.mlx
def test_both_back_ends_send_the_same():
    spec = model_spec("smollm3")
    from_torch, from_mlx = (summed_step(new_engine(device, spec), overlap=True)[0] for device in ("cpu", "mlx:cpu"))
    for ours, theirs in zip(from_torch, from_mlx, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_pytorch_hands_over_a_layer_before_it_computes_the_one_below():
    engine = new_engine("cpu", model_spec("smollm3", num_hidden_layers=3))
    buckets = gradient_buckets.gradient_buckets(engine.model_spec)
    first_layer = "model.layers.0.mlp.up_proj.weight:grad"
    is_early = []
    engine.forward_backward_in_buckets(
        random_batch(0), 1.0, buckets, lambda _: is_early.append(not engine.get_tensor(first_layer).any())
    )
    assert is_early == [bucket.layer > 0 for bucket in buckets]


@pytest.mark.mlx
@pytest.mark.parametrize(("family", "lora"), [("smollm3", True), ("smollm3", False), ("gemma4-small", False)])
def test_mlx_hands_over_early_and_holds_no_more_than_in_one_evaluation(family, lora):
    spec = model_spec(family, lora, **({"num_hidden_layers": 6} if family == "smollm3" else {}))
    engine = new_engine("mlx:cpu", spec)
    import mlx.core as mx

    def one_peak(passes):
        engine.zero_grad()
        engine.synchronize()
        gc.collect()  # other tests' arrays must not go between two readings
        mx.reset_peak_memory()
        passes(random_batch(0, length=256), 1.0)
        engine.synchronize()
        return mx.get_peak_memory()

    held = []
    in_buckets = partial(
        engine.forward_backward_in_buckets,
        buckets=gradient_buckets.gradient_buckets(spec, min_values=0),
        on_complete=lambda _: held.append(mx.get_active_memory()),
    )
    # MLX allocates ahead of its worker thread, so a peak depends on how the two were scheduled.
    plain = max(one_peak(engine.forward_backward) for _ in range(3))
    assert any(one_peak(in_buckets) <= 1.05 * plain for _ in range(10))
    assert held[0] > 2 * held[-1]  # the first layers' activations were still there


def test_a_cards_copies_wait_for_its_kernels_and_are_waited_for(monkeypatch):
    """On stand-ins for CUDA, where nothing happens until it is waited for."""
    import torch

    from homespun.backends.torch import bucket_sums

    on_card = [torch.zeros(3, 5, dtype=torch.bfloat16), torch.zeros(4)]
    queued = []
    copy = torch.Tensor.copy_

    def run_queued():
        while queued:
            copy(*queued.pop(0))

    computed = mock.Mock(synchronize=lambda: [gradient.fill_(2) for gradient in on_card])
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: computed)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: mock.Mock(synchronize=run_queued))
    monkeypatch.setattr(torch.cuda, "stream", mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source, non_blocking: queued.append((target, source)))

    sum_bucket = bucket_sums.SumsFromCard(torch.device("cpu"))(on_card)
    assert not queued and not on_card[1].any()  # the backward pass has waited for nothing
    sum_bucket(Peer().all_reduce)
    assert torch.cat([gradient.view(-1) for gradient in on_card]).tolist() == (3 + np.arange(19) % 7).tolist()


def test_the_processes_meet_only_while_one_may_still_be_computing():
    peer = Peer()
    assert GradientExchange(new_engine("cpu", model_spec("smollm3")), peer).finish()  # as with no rows
    assert peer.meetings == 1 < len(peer.sent)


@pytest.mark.parametrize("device", [device for device in DEVICES if device not in GPUS])
def test_running_out_of_memory_in_mid_exchange_keeps_the_order_and_voids_the_step(device, monkeypatch):
    engine = new_engine(device, model_spec("smollm3"))
    usual, _, _ = summed_step(engine, overlap=True)
    engine.zero_grad()
    peer = Peer()
    exchange = GradientExchange(engine, peer)
    send = exchange._send

    def send_two(sum_bucket):
        if len(exchange.sums) == 2:
            raise MemoryError
        send(sum_bucket)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(exchange, "_send", send_two)
        exchange.forward_backward(random_batch(0), 1.0)
    engine.zero_grad()
    exchange.forward_backward(random_batch(0), 1.0)
    assert not exchange.finish()
    assert list(map(len, peer.sent)) == list(map(len, usual))
    assert exchange.finish()  # the next one is whole again


def test_a_group_that_has_failed_is_not_used_again():
    peer = Peer()
    peer._all_reduce = mock.Mock(side_effect=RuntimeError("[ring] connection reset"))
    exchange = GradientExchange(new_engine("cpu", model_spec("smollm3")), peer)
    exchange.forward_backward(random_batch(0), 1.0)
    with pytest.raises(PeerLost, match="connection reset"):
        exchange.finish()
    exchange.thread.shutdown()
    assert peer._all_reduce.call_count == 1


# Small collectives.


def in_a_pair(function):
    barrier = threading.Barrier(2, timeout=20)
    slots = [None, None]

    class Pair(Peer):
        def _all_gather(self, data):
            self.meetings += 1
            slots[self.rank] = data
            barrier.wait()
            gathered = np.stack(slots)
            barrier.wait()
            return gathered

    groups = [Pair(), Pair()]
    groups[1].rank = 1
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, groups))


def test_json_of_a_size_that_has_come_before_takes_one_round_trip():
    def round_trips(group):
        counts = []
        for length in (10, 900, 1000, 50_000, 10):
            before = group.meetings
            assert group.all_gather_json("a" * length * group.rank) == ["", "a" * length]
            counts.append(group.meetings - before)
        return counts

    assert in_a_pair(round_trips) == [[1, 2, 1, 2, 1]] * 2


def test_json_beyond_the_limit_is_refused_by_all_before_it_is_sent(monkeypatch):
    monkeypatch.setattr(collectives, "MAX_JSON_BYTES", 10_000)

    def refused(group):
        with pytest.raises(HomespunError, match="too long"):
            group.all_gather_json("a" * 6000 * group.rank)
        return group.meetings

    assert in_a_pair(refused) == [1, 1]


@pytest.mark.parametrize("transport", ["ring", "gloo"])
def test_a_group_of_one_needs_no_transport(transport):
    group = collectives.init_process_group(transport, 0, [closed_port()], "cpu")
    values = np.arange(5, dtype=np.float32)
    for result in (group.all_reduce(values.copy()), group.pass_on(values), group.broadcast(values)):
        np.testing.assert_array_equal(result, values)
    assert group.all_gather_json({"step": 3}) == [{"step": 3}]


# Real processes.

COLLECTIVES = """
import sys, time
import numpy as np
from homespun.cluster.addresses import parse_address
from homespun.cluster.collectives import init_process_group

rank = int(sys.argv[2])
group = init_process_group(sys.argv[1], rank, [parse_address(text, "listen") for text in sys.argv[3:]], "cpu")
ramp = np.arange(3_000_000, dtype=np.int32)  # more than a socket holds, and than one bucket
assert np.array_equal(group.pass_on(ramp + rank), ramp + (rank - 1) % group.size)
assert group.all_gather(np.array([rank, 7.5])).tolist() == [[other, 7.5] for other in range(group.size)]
for root, hops in ((2, 1), (1, 2)):
    relayed = group.relay((ramp + rank).view(np.uint8), root, hops).view(np.int32)
    assert np.array_equal(relayed, ramp + (root if (rank - root) % group.size <= hops else rank))
started = time.process_time()
time.sleep(1 if rank == 0 else 0)
assert not group.all_agree(rank > 0)
assert time.process_time() - started < 0.1, "it spun while it waited"
"""


@pytest.mark.parametrize(
    "transport", [pytest.param("ring", marks=pytest.mark.mlx), pytest.param("gloo", marks=pytest.mark.slow)]
)
def test_three_processes_pass_arrays_on_and_sleep_while_they_wait(transport):
    addresses = set()
    while len(addresses) < 3:
        addresses.add(str(closed_port()))

    def process(rank):
        command = [sys.executable, "-c", COLLECTIVES, transport, str(rank), *sorted(addresses)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    with ThreadPoolExecutor(3) as pool:
        for done in pool.map(process, range(3)):
            assert done.returncode == 0, done.stderr


# Python runs this in each worker as it starts. Rank 1 runs out of memory in its second exchange, when one bucket has
# gone, and its gradient overflows in a later one, as it might in float16.
MISHAPS = """
import functools, itertools, os
from homespun.backends.gradient_buckets import gradient_buckets
from homespun.cluster import gradient_exchange
from homespun.cluster.gradient_exchange import GradientExchange
from homespun.training.trainer import Trainer

gradient_exchange.gradient_buckets = functools.partial(gradient_buckets, min_values=0)
Trainer._loss_scale = lambda trainer, step: 1024.0
forward_backward, send = GradientExchange.forward_backward, GradientExchange._send
passes = 0

def overflowing(exchange, batch, scale):
    global passes
    passes += exchange.group.rank == 1
    if passes == 5:
        open("overflowed", "w").close()
    forward_backward(exchange, batch, float("inf") if passes == 5 else scale)

def running_out(exchange, sum_bucket):
    if passes == 2 and exchange.sums:
        raise MemoryError
    send(exchange, sum_bucket)

GradientExchange.forward_backward, GradientExchange._send = overflowing, running_out
"""


@pytest.mark.slow
@pytest.mark.mlx
def test_a_ring_matches_one_device_through_a_shortage_and_an_overflow(monkeypatch, tmp_path, caplog):
    settings = {"steps": 8, "batch_size": 24, "optimizer": "adamw", "micro_batch": 4}
    train("alone", **settings)
    Path("sitecustomize.py").write_text(MISHAPS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    train(**settings, device="cpu,mlx:cpu")
    assert "ran out of memory. Redoing the work" in caplog.text and Path("overflowed").exists()
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column("run", key), column("alone", key), rtol=1e-4)
