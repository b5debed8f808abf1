"""Update rules against independent float64 versions, and the settings that go with them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CPUS,
    DEVICES,
    QUICK,
    assert_same_run,
    checkpoint,
    column,
    engine_for,
    gradients_of,
    interrupt,
    reference_model,
    tensors,
    train,
    write_rows,
)

import homespun
from homespun.data.batching import Batch, Example
from homespun.optim.rules import Optimizer, Rates
from homespun.optim.schedule import Schedule
from homespun.optim.shampoo import Shampoo

LR = 0.01
WEIGHT_DECAY = 0.3
BETA1 = 0.8
BETA2 = 0.9
MOMENTUM = 0.95
GRAD_SCALE = 0.5
EMA_DECAY = 0.6
STEPS = 6

SHAMPOO = Shampoo(block=24, every=2, start=2)
SHAMPOO_BLOCK_SIDES = {16: 16, 32: 16, 64: 22}  # for each side of the model's matrices
SHAMPOO_REFRESH_STEPS = (2, 3, 4, 6)


def muon_direction(grad, state):
    """Newton-Schulz acts on singular values alone, so this applies its polynomial to them directly."""
    state["momentum"] = MOMENTUM * state.get("momentum", 0) + grad
    u, values, vt = np.linalg.svd(grad + MOMENTUM * state["momentum"], full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * max(grad.shape) ** 0.5 * (u * values) @ vt


def lion_direction(grad, state):
    momentum = state.get("momentum", 0)
    state["momentum"] = BETA2 * momentum + (1 - BETA2) * grad
    return np.sign(BETA1 * momentum + (1 - BETA1) * grad)


def shampoo_direction(grad, state):
    count = state["count"] = state.get("count", 0) + 1
    mean = state["mean"] = BETA1 * state.get("mean", 0) + (1 - BETA1) * grad
    square = state["square"] = BETA2 * state.get("square", 0) + (1 - BETA2) * grad**2
    direction = mean / (1 - BETA1**count) / (np.sqrt(square / (1 - BETA2**count)) + 1e-8)

    height, width = (SHAMPOO_BLOCK_SIDES[side] for side in grad.shape)
    for top in range(0, grad.shape[0], height):
        for left in range(0, grad.shape[1], width):
            block = np.s_[top : top + height, left : left + width]
            block_state = state.setdefault((top, left), {})
            for side, product in (("left", grad[block] @ grad[block].T), ("right", grad[block].T @ grad[block])):
                block_state[side] = BETA2 * block_state.get(side, 0) + (1 - BETA2) * product
                if count in SHAMPOO_REFRESH_STEPS:
                    block_state[f"{side}_root"] = inverse_fourth_root(block_state[side])
            if count >= SHAMPOO.start:
                step = block_state["left_root"] @ mean[block] @ block_state["right_root"]
                direction[block] = step * np.linalg.norm(direction[block]) / np.linalg.norm(step)
    return direction


def inverse_fourth_root(matrix):
    damping = 1e-6 * np.linalg.norm(matrix, 2)
    u, values, vt = np.linalg.svd(matrix + damping * np.eye(len(matrix)))
    return u * values**-0.25 @ vt


class ReferenceOptimizer:
    """PyTorch's optimizer where it has one, and one of the functions above where it has none."""

    def __init__(self, name, weights, embedding_lr_ratio):
        self.weights = weights
        self.direction = {"muon": muon_direction, "lion": lion_direction, "shampoo": shampoo_direction}.get(name)
        self.states = {}  # of the weights that `direction` updates
        groups = []
        for key, weight in weights.items():
            if name == "lion" or (self.direction and "_proj" in key):
                self.states[key] = {}
                continue
            ratio = embedding_lr_ratio if "embed_tokens" in key or "lm_head" in key else 1
            groups.append({"params": [weight], "lr": LR * ratio, "weight_decay": self.decay(weight)})

        if not groups:
            self.pytorch = None
        elif name in ("sgd", "nesterov"):
            self.pytorch = torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=name == "nesterov")
        elif name == "adam":
            self.pytorch = torch.optim.Adam(groups, betas=(BETA1, BETA2))
        else:
            self.pytorch = torch.optim.AdamW(groups, betas=(BETA1, BETA2))

    def decay(self, weight):
        return WEIGHT_DECAY if weight.ndim > 1 else 0

    def step(self, grads):
        for key, weight in self.weights.items():
            weight.grad = torch.tensor(grads[key]).double() * GRAD_SCALE
            if key in self.states:
                direction = torch.tensor(self.direction(weight.grad.numpy(), self.states[key]))
                weight.data = weight.data * (1 - LR * self.decay(weight)) - LR * direction
        if self.pytorch:
            self.pytorch.step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["adamw", "muon", "adam", "sgd", "nesterov", "lion", "shampoo"])
def test_updates_equal_an_independent_computation(name, device):
    optimizer = Optimizer(
        name="sgd" if name == "nesterov" else name,
        weight_decay=WEIGHT_DECAY,
        beta1=BETA1,
        beta2=BETA2,
        momentum=MOMENTUM,
        nesterov=name != "sgd",
        average=EMA_DECAY if name in ("adam", "muon") else 0,
        shampoo=SHAMPOO,
        embedding_lr_ratio=1 if name == "lion" else 1.5,
    )
    model = reference_model()
    engine = engine_for(model, device, optimizer)
    weights = dict(model.double().named_parameters())
    reference = ReferenceOptimizer(name, weights, optimizer.embedding_lr_ratio)

    history = []
    for count in range(1, STEPS + 1):
        row = np.random.default_rng(count).integers(0, 300, 129, dtype=np.int32)
        engine.forward_backward(Batch.of([Example(row[:-1], row[1:])]), 1 / 16)
        reference.step(gradients_of(engine))
        engine.optimizer_step(Rates(lr=LR, grad_scale=GRAD_SCALE, count=count))
        engine.zero_grad()
        history.append({key: weight.detach().numpy().copy() for key, weight in weights.items()})

    for key in weights:
        np.testing.assert_allclose(engine.get_tensor(key), history[-1][key], atol=2e-5, err_msg=key)
        if optimizer.average:
            ages = np.arange(STEPS)[::-1]
            expected = np.average([snapshot[key] for snapshot in history], axis=0, weights=EMA_DECAY**ages)
            np.testing.assert_allclose(engine.get_tensor(f"{key}:average"), expected, atol=2e-5)


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "shampoo", "shampoo_block": 24, "shampoo_every": 3},
        {"optimizer": "lion", "optimizer_bits": 8},
        {"optimizer": "adam", "average": 0.7, "eval_every": 2},
        {"optimizer": "sgd", "nesterov": True},
    ],
    ids=lambda settings: settings["optimizer"],
)
def test_each_optimizer_learns_resumes_exactly_and_is_in_the_plan(settings, device):
    # The stop falls between two of Shampoo's refreshes, so the resumed run needs the saved roots.
    settings = {"device": device, "steps": 6, "layers": 1, "eval_every": 0} | settings
    train("whole", **settings)
    interrupt(4, **settings)
    train(**settings)
    assert_same_run("run", "whole")
    assert column()[-1] < column()[0] - 0.05
    checkpoint_bytes = sum(array.nbytes for array in tensors().values())
    assert homespun.plan(config="runs/run/config.yaml").disk_bytes == 4 * checkpoint_bytes


def test_the_average_is_the_model_and_leaves_training_alone():
    settings = {"val_data": "corpus.jsonl", "eval_every": 3, "layers": 1}
    train("plain", **settings)
    train(average=0.8, **settings)
    np.testing.assert_allclose(column(), column("plain"), atol=1e-5)
    assert homespun.eval("run", "corpus.jsonl").loss == pytest.approx(column(key="val_loss")[-1], abs=1e-5)
    assert column(key="val_loss")[-1] > column("plain", "val_loss")[-1] + 0.01


def test_early_stopping_resumes_with_its_count():
    write_rows("other.jsonl", [{"text": "QZ 19 XJ 77 " * 10}])
    settings = {"val_data": "other.jsonl", "steps": 60, "eval_every": 1, "patience": 3, "min_delta": 0.5, "layers": 1}
    assert train("whole", **settings).steps == 4
    interrupt(3, **settings)
    train(**settings)
    assert_same_run("run", "whole")
    assert train(**settings).steps == 4


@pytest.mark.parametrize(
    "device", [device if device == QUICK else pytest.param(device, marks=pytest.mark.slow) for device in CPUS]
)
def test_the_finder_plots_its_sweep_and_leaves_the_weights_alone(device, cli):
    settings = {"device": device, "steps": 2, "layers": 1}
    train(lr_sweep="1e-4,30,30", **settings)
    checksums = checkpoint().checksums
    status, out, _ = cli("find-lr", "--config", "runs/run/config.yaml", "--lr-sweep", "1e-4,30,30", "--json")
    assert status == 0
    assert checkpoint().checksums == checksums

    sweep = json.loads(out)
    steps_taken = len(sweep["rates"])
    assert steps_taken < 30  # it stops once the loss diverges
    np.testing.assert_allclose(sweep["rates"], np.geomspace(1e-4, 30, 30)[:steps_taken])
    assert 1e-3 < sweep["lr"] < 0.2
    assert Path(sweep["path"]).read_bytes().startswith(b"\x89PNG")

    train("given", lr=sweep["lr"], **settings)
    assert_same_run("run", "given")


@pytest.mark.parametrize(("init", "suggestion"), [("random", 0.002), ("bigram", 0.008)])
def test_the_finder_backs_off_from_the_lowest_loss_unless_it_starts_from_bigrams(init, suggestion, monkeypatch):
    rates = [0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064]
    losses = [7.0, 6.0, 5.0, 4.0, 5.0, 6.0, 7.0]
    monkeypatch.setattr("homespun.training.lr_finder._train_at_rising_rate", lambda *_: (rates, losses))
    train(steps=1, init=init, lr_sweep="0.001,0.064,10")
    assert column(key="lr") == [suggestion]


@pytest.mark.parametrize(
    "settings",
    [
        {"momentum": 0.5, "optimizer": "adamw"},
        {"shampoo_every": 5},
        {"min_delta": 0.1},
        {"optimizer": "sgd", "beta1": 0.5},
    ],
    ids=str,
)
def test_a_setting_of_another_optimizer_is_refused(settings):
    with pytest.raises(homespun.InputError, match="no effect"):
        train(**settings)


@pytest.mark.parametrize(("kind", "middle"), [("cosine", 0.55), ("linear", 0.55), ("wsd", 0.85), ("constant", 1.0)])
def test_peak_and_floor_land_where_configured(kind, middle):
    schedule = Schedule(kind, peak=0.01, warmup=2, floor=0.1)
    shares = np.array([schedule.at_step(step, 10) for step in range(1, 11)]) / 0.01
    last = 1 if kind == "constant" else 0.1
    np.testing.assert_allclose(shares[[0, 1, 5, 9]], [0.5, 1, middle, last])
    assert (np.diff(shares[1:]) <= 0).all()


def test_a_run_follows_its_schedule():
    train(schedule="cosine", steps=6, warmup=2, lr=0.01, min_lr_ratio=0.1, layers=1, eval_every=0)
    schedule = Schedule("cosine", peak=0.01, warmup=2, floor=0.1)
    np.testing.assert_allclose(column(key="lr"), [schedule.at_step(step, 6) for step in range(1, 7)])


def test_warmup_below_one_is_a_share():
    schedule = Schedule("cosine", peak=1.0, warmup=0.1, floor=0.0)
    assert [schedule.at_step(step, 200) for step in (10, 20)] == [0.5, 1.0]
    assert [schedule.at_time(7, done) for done in (0.05, 0.1, 1.0)] == [0.5, 1.0, 0.0]
    assert schedule.at_step(1, 1) == 1.0
