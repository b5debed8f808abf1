"""Local steps: the exchange of changes among any number of processes, and whole runs whose processes are threads."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import metrics
from test_every_objective import OBJECTIVES, USUAL, write_inputs
from thread_group import on_a_ring

import homespun
from homespun.cluster import delta_exchange
from homespun.cluster.delta_exchange import exchange_traffic, mean_deltas
from homespun.cluster.diloco import OUTER_LR, OUTER_MOMENTUM, DiLoCo
from homespun.cluster.load_balancing import LoadBalancer
from homespun.hardware.devices import find_device
from homespun.planning.planner import World, plan_run
from homespun.runs.checkpoints import FILES, OUTER, WEIGHTS
from homespun.runs.folder import RunFolder
from homespun.settings.schema import Settings
from homespun.training.run import Run
from homespun.training.startup import open_trainer

SIZES = (2, 3, 4, 5, 16, 64)


def exchange(deltas, shares):
    """From each rank's list of tensors: each rank's means, and the sizes of the messages that rank 0 sent."""

    def average(group):
        return list(mean_deltas(group, iter(deltas[group.rank]), shares)), group.sent

    means, sent = zip(*on_a_ring(average, len(deltas)), strict=True)
    return means, sent[0]


def random_shares(size):
    counts = np.random.default_rng(size).uniform(1, 10, size)
    return (counts / counts.sum()).astype(np.float32)


def relative_error(values, exact):
    return np.linalg.norm(values - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("size", SIZES)
def test_all_end_with_the_same_mean_and_more_processes_lose_no_more_than_two(size):
    random = np.random.default_rng(0)
    common = random.standard_normal((40, 50), np.float32)

    def tensors():
        """Changes that agree and that do not, of very different sizes, and ending within a group."""
        noise = random.standard_normal((3, 2001), np.float32)
        return [common + 0.01 * noise[0, :50], 1e-12 * noise[1], 1e4 * noise[2], np.zeros(70, np.float32), noise[0, 0]]

    deltas = [tensors() for _ in range(size)]
    shares = random_shares(size)
    means, _ = exchange(deltas, shares)
    assert len({b"".join(mean.tobytes() for mean in own) for own in means}) == 1

    *large, unchanged, scalar = means[0]
    *exact, _, exact_scalar = [np.tensordot(shares.astype(float), each, 1) for each in zip(*deltas, strict=True)]
    bounds = (0.05, 0.1) if size <= 3 else (0, 0.04)
    for mean, expected in zip(large, exact, strict=True):
        assert mean.dtype == np.float32 and mean.shape == expected.shape
        assert bounds[0] < relative_error(mean, expected) < bounds[1]
        assert np.vdot(mean, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.01)  # no bias
    assert not unchanged.any()
    assert scalar.shape == () and scalar == pytest.approx(exact_scalar, abs=1e-3)


@pytest.mark.parametrize("size", SIZES)
def test_traffic_does_not_grow_with_the_processes_and_is_as_planned(size):
    tensors = [np.ones(1024, np.float32)] * 64
    _, sent = exchange([tensors] * size, random_shares(size))
    planned = exchange_traffic(2**16, size)
    assert sum(sent) == pytest.approx(planned.sent_bytes, rel=0.01)
    assert len(sent) == planned.hops <= 2 * (size - 1)  # and not so many for each tensor
    bits = 8 * sum(sent) / 2**16
    assert bits < 17 and bits < 4.55 * (size - 1)  # never more than sending 4 bits to every other process


@pytest.mark.parametrize("size", [2, 4])
def test_changes_are_read_a_bucket_at_a_time(size, monkeypatch):
    monkeypatch.setattr(delta_exchange, "BUCKET_SIZE", 300)
    monkeypatch.setattr(delta_exchange, "MIN_CHUNK", 1)

    def average(group):
        read = []

        def deltas():
            for index, length in enumerate([100, 100, 100, 1000, 5]):
                read.append(index)
                yield np.full(length, index * group.rank, np.float32)

        shares = np.full(size, 1 / size, np.float32)
        return [(len(read), len(mean), mean.mean()) for mean in mean_deltas(group, deltas(), shares)]

    for results in on_a_ring(average, size):
        read, lengths, means = zip(*results, strict=True)
        assert (read, lengths) == ((3, 3, 3, 4, 5), (100, 100, 100, 1000, 5))
        assert means == pytest.approx(np.arange(5) * (size - 1) / 2, rel=1e-3)


# Whole runs.


class Recording(DiLoCo):
    """It keeps what each outer update began with."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rounds = []

    def sync_weights(self):
        if self.steps_since_sync:
            self.rounds.append((self.count_since_sync, flat(self.global_weights), weights_of(self.engine)))
        super().sync_weights()


def flat(tensors):
    return np.concatenate([tensors[name].reshape(-1) for name in sorted(tensors)])


def weights_of(engine):
    return flat({name: engine.get_tensor(name) for name in engine.model_spec.trained})


def train_in_threads(settings, size, until=None):
    """As a cluster's workers do, from the run's last checkpoint to the one of step `until`."""
    with Run(Settings(**settings)) as run:
        run.claim()
        if not run.resuming:
            run.create(run.load_job())
        jobs = [run.load_job() for _ in range(size)]
        checkpoints = [run.folder.checkpoints.last(*FILES) for _ in range(size)]
        [plan] = plan_run(jobs[0].workload, jobs[0].config, [find_device("cpu")], World(size, True, False)).devices

        def worker(group):
            def make_parallel(engine, saved):
                balancer = LoadBalancer(["thread"] * size, [1.0] * size, False, settings["sync_every"])
                return Recording(engine, group, balancer, settings["sync_every"], saved)

            folder = run.folder if group.rank == 0 else None
            job, checkpoint = jobs[group.rank], checkpoints[group.rank]
            with open_trainer(job, plan, folder, checkpoint, make_parallel=make_parallel) as trainer:
                for _ in trainer.train():
                    if trainer.state.step == until:
                        trainer.save_checkpoint()
                        break
                return trainer.parallel.rounds, weights_of(trainer.engine)

        return on_a_ring(worker, size)


def assert_follows_the_paper(results, momentum):
    """Each outer update is Nesterov's, with the processes' changes weighted by their denominators."""
    rounds_by_rank, weights = zip(*results, strict=True)
    assert len({own.tobytes() for own in weights}) == 1
    ends = [start for _, start, _ in rounds_by_rank[0][1:]] + [weights[0]]
    for round_by_rank, end in zip(zip(*rounds_by_rank, strict=True), ends, strict=True):
        counts, starts, local_weights = map(np.array, zip(*round_by_rank, strict=True))
        assert [(own != starts[0]).any() for own in local_weights] == (counts > 0).tolist()
        delta = np.average(starts - local_weights, axis=0, weights=counts)
        momentum = OUTER_MOMENTUM * momentum + delta
        expected = OUTER_LR * (delta + OUTER_MOMENTUM * momentum)
        assert relative_error(starts[0] - end, expected) < (0.1 if len(results) <= 3 else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_takes_local_steps(objective):
    """A step has three rows, so of four processes one has none."""
    write_inputs()
    settings = USUAL | OBJECTIVES[objective]
    results = train_in_threads(settings | {"name": "run", "sync_every": 2, "trust_remote_code": True}, size=4)
    assert len(results[0][0]) == 2
    assert_follows_the_paper(results, momentum=0)

    # The first step is computed with the same weights as on one device, so it reports the same.
    homespun.train(**settings | {"name": "plain", "steps": 1, "eval_every": 0})
    first, expected = metrics("run")[0], metrics("plain")[0]
    for key in expected.keys() - {"seconds", "memory_bytes", "grad_norm", "lr", "accuracy"}:
        assert first[key] == pytest.approx(expected[key], rel=2e-3, abs=1e-3), key


def test_the_outer_momentum_lasts_while_machines_come_and_go(caplog):
    write_inputs()
    settings = USUAL | {"data": "chats.jsonl", "val_data": "val-chats.jsonl", "name": "run"}
    settings |= {"steps": 6, "sync_every": 2, "eval_every": 0}
    folder = RunFolder(Path("runs/run"))

    def saved(file):
        tensors = folder.checkpoints.last().tensors(file)
        return flat({name: np.array(tensors[name]) for name in tensors if "noise" not in name})

    assert_follows_the_paper(train_in_threads(settings, size=4, until=2), momentum=0)
    momentum = saved(OUTER)
    assert_follows_the_paper(train_in_threads(settings, size=2, until=4), momentum)

    # One device goes on with the outer updates. What it adds to the momentum is the change of its own two steps.
    before, momentum = saved(WEIGHTS), saved(OUTER)
    homespun.train(**settings)
    assert "ordinary step" not in caplog.text
    delta = saved(OUTER) - OUTER_MOMENTUM * momentum
    assert relative_error(before - saved(WEIGHTS), OUTER_LR * (delta + OUTER_MOMENTUM * saved(OUTER))) < 1e-4

    # A run that has never had several devices takes ordinary steps.
    shutil.rmtree(folder.path)
    homespun.train(**settings | {"steps": 2})
    assert "ordinary step" in caplog.text and OUTER not in folder.checkpoints.last().checksums
