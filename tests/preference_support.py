"""Tiny preference data, and a look at each step's weights and gradient."""

import contextlib
from typing import NamedTuple

import pytest
from chat_support import CHATML, chat, tune
from support import write_rows

from homespun.cluster.parallel import SingleDevice

# TRL trains on whatever follows an answer's stop token too, so this template has nothing there.
TEMPLATE = CHATML.replace("<|im_end|>\n", "<|im_end|>")
ROWS = 5


def answer(text):
    return [{"role": "assistant", "content": text}]


def pairs(count=ROWS):
    return [
        {
            "prompt": chat("The weaver " * (1 + n % 4) + f"{n}?")["messages"],
            "chosen": answer("spins" + " wool." * (1 + n * 3 % 5)),
            "rejected": answer("folds" + " flax." * (1 + n * 2 % 7)),
        }
        for n in range(count)
    ]


def labelled(count=ROWS):
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if n % 3 != 1 else "rejected"], "label": n % 3 != 1}
        for n, pair in enumerate(pairs(count))
    ]


def rows_for(objective, count=ROWS):
    return labelled(count) if objective == "kto" else pairs(count)


def prefer(name="run", objective="dpo", rows=ROWS, **settings):
    data = write_rows(f"{objective}-{rows}.jsonl", rows_for(objective, rows))
    usual = {"data": data, "objective": objective, "batch_size": ROWS, "lr": 3e-3, "precision": "float32"}
    return tune(name, **usual | settings)


class Seen(NamedTuple):
    weights: dict
    grads: dict


@contextlib.contextmanager
def watching_steps():
    """Yields a list that gets what each step has just before its update."""
    steps = []
    update = SingleDevice.optimizer_step

    def watch(parallel, rates):
        engine = parallel.engine
        names = engine.model_spec.trained
        steps.append(Seen(*({name: engine.get_tensor(name + slot).copy() for name in names} for slot in ("", ":grad"))))
        update(parallel, rates)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SingleDevice, "optimizer_step", watch)
        yield steps
