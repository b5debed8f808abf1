import numpy as np
import pytest
import torch
from support import DEVICES, column, engine_for, gradients_of, reference_model, train

from homespun.data.batches import Batch, Example
from homespun.optim.rules import Optimizer, Rates
from homespun.optim.schedule import Schedule


def float64_muon(weight, grad, state, lr, decay):
    """Newton-Schulz acts on singular values alone, so this applies its polynomial to them directly."""
    state["m"] = 0.95 * state.get("m", 0) + grad
    u, s, vt = np.linalg.svd(grad + 0.95 * state["m"], full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return weight * (1 - lr * decay) - lr * 0.2 * max(weight.shape) ** 0.5 * (u * s) @ vt


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_updates_equal_an_independent_computation(name, device):
    model = reference_model()
    engine = engine_for(model, device, Optimizer(name, 0.3, 0.8, 0.9))
    weights = dict(model.double().named_parameters())
    by_muon = {key: {} for key in weights if name == "muon" and "_proj" in key}
    groups = [{"params": [w], "weight_decay": 0.3 * (w.ndim > 1)} for key, w in weights.items() if key not in by_muon]
    adamw = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-8)
    for count in (1, 2, 3):
        row = np.random.default_rng(count).integers(0, 300, 129, dtype=np.int32)
        engine.accumulate(Batch.of([Example(row[:-1], row[1:])]), 1.0)
        for key, grad in gradients_of(engine).items():
            weights[key].grad = torch.tensor(grad).double() * 0.5
            if key in by_muon:
                new = float64_muon(weights[key].detach().numpy(), weights[key].grad.numpy(), by_muon[key], 0.01, 0.3)
                weights[key].data = torch.tensor(new)
        adamw.step()
        engine.step(Rates(0.01, 0.5, count))
    for key, weight in weights.items():
        np.testing.assert_allclose(engine.dump(key), weight.detach().numpy(), atol=1e-5, err_msg=key)


@pytest.mark.parametrize(("kind", "middle"), [("cosine", 0.55), ("linear", 0.55), ("wsd", 0.85), ("constant", 1.0)])
def test_peak_and_floor_land_where_configured(kind, middle):
    train(schedule=kind, steps=10, warmup=2, lr=0.01, min_lr_ratio=0.1, micro_batch=1)
    rates = np.array(column(key="lr")) / 0.01
    np.testing.assert_allclose(rates[[0, 1, 5, 9]], [0.5, 1, middle, 1 if kind == "constant" else 0.1])
    assert (np.diff(rates[1:]) <= 0).all()


def test_warmup_below_one_is_a_share():
    schedule = Schedule("cosine", 1.0, 0.1, 0.0)
    assert [schedule.at_step(step, 200) for step in (10, 20)] == [0.5, 1.0]
    assert [schedule.at_time(7, done) for done in (0.05, 0.1, 1.0)] == [0.5, 1.0, 0.0]
    assert schedule.at_step(1, 1) == 1.0
