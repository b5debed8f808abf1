"""DPO, ORPO, SimPO and KTO against TRL's trainers, and against themselves on other back ends and micro-batches."""

import copy
import math

import datasets
import numpy as np
import pytest
import torch
import transformers
from chat_support import write_model
from preference_support import ROWS, TEMPLATE, prefer, rows_for, watching_steps
from support import GPUS, column, metrics

from homespun.data.batching import IGNORE_INDEX, Example
from homespun.errors import InputError
from homespun.objectives.kto import mismatched, warn_of_imbalance
from homespun.objectives.pairs import Orpo, Simpo
from homespun.settings.run_config import RunConfig
from homespun.training.job import Job

OBJECTIVES = {
    "dpo": {"beta": 0.2, "nll_weight": 0.3},
    "orpo": {"beta": 0.4},
    "simpo": {"beta": 1.5, "simpo_gamma": 0.7, "nll_weight": 0.2},
    "kto": {"beta": 0.2, "desirable_weight": 1.2, "undesirable_weight": 1.7},
}
TRL_METRICS = {
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
    "kl": "kl",
}


@pytest.fixture
def base(workplace):
    return write_model(template=TEMPLATE)


def trl_trainer(objective, model, reference, rows):
    import trl
    from trl.experimental import cpo, orpo

    settings = OBJECTIVES[objective]
    config = {"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    config |= {"per_device_train_batch_size": ROWS, "beta": settings["beta"]}
    inputs = {
        "train_dataset": datasets.Dataset.from_list(rows),
        # ORPOTrainer and CPOTrainer would add a first token that the template does not have.
        "processing_class": transformers.AutoTokenizer.from_pretrained("base", bos_token=None),
    }
    if objective == "dpo":
        args = trl.DPOConfig(**config, loss_type=["sigmoid", "sft"], loss_weights=[1, settings["nll_weight"]])
        return trl.DPOTrainer(model, reference, args, **inputs)
    if objective == "kto":
        return trl.KTOTrainer(model, reference, trl.KTOConfig(**config | settings), **inputs)
    config["remove_unused_columns"] = False
    if objective == "orpo":
        return orpo.ORPOTrainer(model, orpo.ORPOConfig(**config), **inputs)
    config |= {"loss_type": "simpo", "simpo_gamma": settings["simpo_gamma"], "cpo_alpha": settings["nll_weight"]}
    return cpo.CPOTrainer(model, cpo.CPOConfig(**config), **inputs)


def assert_same_gradient(ours, theirs, tolerance=1e-4):
    largest = max(np.abs(grad).max() for grad in theirs.values())
    assert largest > 1e-4
    for name, grad in theirs.items():
        np.testing.assert_allclose(ours[name], grad, rtol=0, atol=tolerance * largest, err_msg=name)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_loss_and_gradient_are_trls(objective, base, monkeypatch):
    """nll_weight, simpo_gamma, desirable_weight and undesirable_weight are all away from their defaults."""
    drawn = {}
    draw = Job.rows
    monkeypatch.setattr(Job, "rows", lambda job, step: drawn.setdefault(step, draw(job, step)))
    with watching_steps() as steps:
        prefer(objective=objective, method="full", steps=2, lr=3e-4, warmup=0, eval_every=0, **OBJECTIVES[objective])

    # KTO's mismatched answers depend on the order of the rows, so TRL is given ours.
    rows = [rows_for(objective)[example.source] for example in drawn[2] if example.branch == 0]
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda dataset, seed: dataset)
    model = copy.deepcopy(base)
    model.load_state_dict({name: torch.tensor(values) for name, values in steps[1].weights.items()}, strict=False)
    trainer = trl_trainer(objective, model, base, rows)
    model.train()
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()

    ours = metrics()[1]
    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradient(steps[1].grads, {name: weight.grad.numpy() for name, weight in model.named_parameters()})
    logged = (getattr(trainer, "_metrics", None) or trainer._stored_metrics)["train"]
    expected = {name: logged[theirs][0] for name, theirs in TRL_METRICS.items() if theirs in logged}
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert abs(expected["margin"]) > 0.01 and expected.get("kl", 1) > 0.01


def placements():
    """The default tier has each objective and each method once."""
    quick = {("dpo", "qlora"), ("orpo", "lora"), ("simpo", "full"), ("kto", "lora")}
    for objective in OBJECTIVES:
        for method in ("full", "lora", "qlora"):
            marks = () if (objective, method) in quick else pytest.mark.slow
            yield pytest.param(objective, method, "mlx:cpu", marks=marks)
        for gpu in GPUS:
            yield pytest.param(objective, "lora", *gpu.values, marks=gpu.marks)


@pytest.mark.parametrize(("objective", "method", "device"), list(placements()))
def test_neither_back_end_nor_micro_batch_matters(objective, method, device, base):
    settings = {"objective": objective, "method": method, "steps": 2, "optimizer": "sgd", "lr": 0.05, "warmup": 0}
    places = {"whole": ("cpu", 16), "apart": ("cpu", 1), "other": (device, 16), "other-apart": (device, 1)}
    grads = {}
    for name, (where, micro_batch) in places.items():
        with watching_steps() as steps:
            prefer(name, device=where, micro_batch=micro_batch, **settings, **OBJECTIVES[objective])
        grads[name] = steps[1].grads
        for key in ("loss", "margin", "val_loss", "val_margin"):
            assert column(name, key) == pytest.approx(column("whole", key), abs=2e-4)
        assert_same_gradient(grads[name], grads["whole"], tolerance=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_validation_is_a_step_without_its_update(objective, base):
    prefer(objective=objective, steps=3, eval_every=1, **OBJECTIVES[objective])
    if objective != "kto":  # whose mismatched answers differ with the order
        assert column(key="val_loss")[:-1] == pytest.approx(column(), abs=1e-4)
        assert column(key="val_preference_accuracy")[1:-1] == column(key="accuracy")[1:]
    for key in ("margin", "chosen_reward", "rejected_reward", "chosen_logprob", "rejected_logprob"):
        assert column(key=f"val_{key}")[:-1] == pytest.approx(column(key=key), abs=1e-3)
    assert column(key="val_margin")[-1] > column(key="val_margin")[0]


@pytest.mark.parametrize("objective", [Orpo, Simpo])
@pytest.mark.parametrize("chosen", [0.0, 1e-7, -1e-30, -1e4])
@pytest.mark.parametrize("rejected", [0.0, -1e4])
def test_extreme_logprobs_give_a_finite_loss_and_weights(objective, chosen, rejected):
    example = Example(np.array([1, 2, 3]), np.array([2, 3, 4]))
    rows = [example, example._replace(branch=1)]
    config = RunConfig.model_construct(beta=0.1, simpo_gamma=1.0)
    [term] = objective(config, None).loss(None, rows, rows, validating=False).terms
    value = term.evaluate([np.full(3, chosen), np.full(3, rejected)])
    assert math.isfinite(value.loss)
    assert (np.abs(value.weights) < 1e4).all()
    assert (value.weights[0] >= 0).all() and (value.weights[1] <= 0).all()


def test_a_mismatched_answer_is_cut_to_the_length_of_a_row():
    long_prompt = Example(np.array([1, 2, 3, 4]), np.array([IGNORE_INDEX] * 3 + [5]))
    long_answer = Example(np.array([6, 7, 8, 9]), np.array([7, 8, 9, 10]))
    cut, short = mismatched([long_prompt, long_answer], seq_len=5)
    assert (cut.inputs.tolist(), cut.targets.tolist()) == ([1, 2, 3, 4, 7], [IGNORE_INDEX] * 3 + [7, 8])
    assert (short.inputs.tolist(), short.targets.tolist()) == ([6], [5])
    assert mismatched([long_prompt], seq_len=5) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"beta": 0}, "With beta 0, dpo would"), ({"objective": "kto", "batch_size": 1}, "must be at least 2")],
)
def test_settings_that_cannot_learn_are_refused(settings, message, base):
    with pytest.raises(InputError, match=message):
        prefer(**settings)


def test_kto_says_which_weights_would_balance_the_labels(caplog):
    labels = np.array([True] + [False] * 4)
    warn_of_imbalance(labels, desirable_weight=4.5, undesirable_weight=1)
    assert not caplog.text
    warn_of_imbalance(labels, desirable_weight=1, undesirable_weight=1)
    assert "--desirable-weight from 4 to 5.32, or --undesirable-weight from 0.188 to 0.25" in caplog.text
