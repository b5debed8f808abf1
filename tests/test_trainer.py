"""The stages of a run happen once, the objective reaches the loss, and `plan` agrees with `train`."""

import sys
from collections import Counter

import numpy as np
import pytest
from chat_support import tune, write_chats, write_model
from support import CPUS, TINY, column, interrupt, train

import homespun
from homespun.data.batching import IGNORE_INDEX
from homespun.loading.pretrained import Pretrained
from homespun.objectives.base import Mean, Term, TermValue
from homespun.objectives.next_token import NextToken

STAGES = ["resolve", "load_job", "plan_run", "choose_execution"]


def count_stages(work):
    """How often each stage is called, from wherever."""
    calls = Counter()

    def on_call(frame, event, argument):
        if event == "call" and frame.f_code.co_qualname in STAGES and "homespun" in frame.f_globals["__name__"]:
            calls[frame.f_code.co_qualname] += 1

    sys.setprofile(on_call)
    try:
        work()
    finally:
        sys.setprofile(None)
    return [calls[stage] for stage in STAGES]


def test_each_stage_happens_once():
    write_model()
    write_chats()
    assert count_stages(lambda: train("pretrained", steps=1)) == [1, 1, 1, 1]
    assert count_stages(lambda: interrupt(1, tune)) == [1, 1, 1, 2]  # chats are planned with and without sharing
    assert count_stages(tune) == [1, 1, 1, 0]  # a resume keeps the execution config that it had
    assert count_stages(lambda: homespun.plan(**TINY)) == [1, 1, 1, 1]


def test_a_template_that_only_downloaded_weights_show_to_be_unusable_is_replaced(monkeypatch):
    def forget_stop_token(model):
        model.get_input_embeddings().weight.data[298] = 0

    write_model(change=forget_stop_token, end="<|endoftext|>")
    write_chats()
    tune("local")
    monkeypatch.setattr(Pretrained, "has_local_weights", False)
    assert count_stages(tune) == [1, 2, 2, 4]
    assert column() == column("local")


class Weighted(NextToken):
    """Gives each target the weight that `weigh` has for it."""

    def __init__(self, weigh):
        self.weigh = weigh

    def step_loss(self, policy, step, rows, own_rows):
        examples = [row._replace(weights=self.weigh(row.targets).astype(np.float32)) for row in own_rows]
        return super().step_loss(policy, step, rows, own_rows)._replace(examples=examples)


class OnlyEven(NextToken):
    """Trains on the even token ids alone, without weights, and divides by the count of all targets."""

    def step_loss(self, policy, step, rows, own_rows):
        examples = [row._replace(targets=np.where(row.targets % 2, IGNORE_INDEX, row.targets)) for row in own_rows]
        return super().step_loss(policy, step, rows, own_rows)._replace(examples=examples)


class InTerms(NextToken):
    """The plain loss, as terms of two rows each."""

    has_terms = True

    def step_loss(self, policy, step, rows, own_rows):
        def evaluate(logprobs):
            return TermValue(-sum(map(np.sum, logprobs)), list(map(np.ones_like, logprobs)), {"rows": Mean(2)})

        terms = [Term(own_rows[start : start + 2], evaluate) for start in range(0, len(own_rows), 2)]
        return super().step_loss(policy, step, rows, own_rows)._replace(terms=terms)


@pytest.mark.parametrize("device", CPUS)
def test_an_objectives_weights_reach_the_loss_and_the_gradient(device, monkeypatch):
    objectives = {
        "plain": NextToken(),
        "tripled": Weighted(lambda targets: np.full(len(targets), 3)),
        "weighted": Weighted(lambda targets: targets % 2 == 0),
        "masked": OnlyEven(),
        "terms": InTerms(),
    }
    for name, objective in objectives.items():
        monkeypatch.setattr("homespun.training.job.choose_objective", lambda *_, chosen=objective: chosen)
        train(name, device=device, steps=1, micro_batch=3)
    for key in ("loss", "grad_norm"):
        assert column("tripled", key)[0] == pytest.approx(3 * column("plain", key)[0], rel=1e-5)
        assert column("weighted", key)[0] == pytest.approx(column("masked", key)[0], rel=1e-5)
        assert column("terms", key)[0] == pytest.approx(column("plain", key)[0], rel=1e-5)
    assert column("terms", "rows") == [2]
    assert column("weighted")[0] < 0.8 * column("plain")[0]


def test_free_heap_pages_do_not_count_against_the_budget(monkeypatch, caplog):
    heap = {"free": 0}

    def fill_heap(record):
        heap["free"] = 10**15

    monkeypatch.setattr("homespun.backends.torch.engine.TorchEngine.memory_used", lambda engine: 10**8 + heap["free"])
    monkeypatch.setattr("homespun.training.memory_guard.release_heap", lambda: heap.update(free=0))
    assert train(steps=2, on_record=fill_heap).steps == 2
    assert "Redoing" not in caplog.text


CONFLICTS = [
    ({"shard": True, "optimizer": "shampoo"}, "shampoo needs whole matrices"),
    ({"shard": True, "sync_every": 5}, "--sync-every needs a whole model"),
    ({"shard": True, "sample_prompts": "The"}, "--sample-prompts needs a whole model"),
    ({"sync_every": 50, "weight_storage": "bfloat16"}, "sync_every needs weight_storage float32"),
    ({"lr_sweep": "1e-4,1,10"}, "lr_sweep runs on one device"),
]


@pytest.mark.parametrize(("settings", "message"), CONFLICTS)
def test_plan_refuses_what_train_refuses(settings, message, monkeypatch):
    from homespun.hardware.devices import find_device

    monkeypatch.setattr("homespun.planning.budget.find_device_in_subprocess", find_device)
    with pytest.raises(homespun.InputError, match=message):
        homespun.plan(model="124m", hardware="2xa100", **settings)
    with pytest.raises(homespun.InputError, match=message):
        train(device="cpu,cpu", **settings)


def test_plan_does_not_count_on_sharding_that_train_would_refuse():
    cluster = {"model": "1b", "hardware": "4xt4", "optimizer": "adamw"}
    assert homespun.plan(**cluster).cluster.sharded
    assert not homespun.plan(**cluster, sample_prompts="The", offload="off").fits
    with pytest.raises(homespun.InputError, match="one operating system"):
        homespun.plan(model="124m", hardware="m3-max-64gb,rtx4090", shard=True)


def test_plan_refuses_a_full_disk_as_train_does(monkeypatch):
    from types import SimpleNamespace

    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(homespun.InputError, match="disk"):
        homespun.plan(**TINY)
    assert homespun.plan(model="124m", hardware="a100").fits  # another machine has another disk
