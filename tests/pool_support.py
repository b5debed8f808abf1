"""Asking a `ModelPool` directly, without HTTP."""

import asyncio
import contextlib
import time

import pytest

from homespun.data.formats import Chat
from homespun.inference.sampler import BiasedSampler
from homespun.loading.pretrained import Pretrained
from homespun.serving.catalog import Catalog
from homespun.serving.pool import ModelPool, Placement

QUESTION = "Who cards the wool?"
# With few tokens to draw from, rounding hardly ever decides a draw.
SAMPLING = {"temperature": 1.0, "top_k": 4, "seed": 1}
END = 298  # of an answer, in chat_support's model


def asked(text=QUESTION):
    return Chat([{"role": "user", "content": text}])


def sampler(max_tokens=12, **options):
    return BiasedSampler(**{"max_tokens": max_tokens, **SAMPLING} | options)


def endless(max_tokens=400, **options):
    return sampler(max_tokens, logit_bias={0: -100, END: -100}, **options)


def pool_on(device="cpu", names=(), max_requests=256, **placement):
    return contextlib.closing(ModelPool(Catalog(names), Placement(device, **placement), max_requests))


async def pieces(pool, name, prompt=None, own_sampler=None, **options):
    prompt = asked() if prompt is None else prompt
    with await pool.generate(name, prompt, [own_sampler or sampler()], **options) as stream:
        return [piece async for piece in stream]


async def text(*arguments, **options):
    return "".join(piece.text for piece in await pieces(*arguments, **options))


def ask(*arguments, **options):
    return asyncio.run(text(*arguments, **options))


def together(coroutines):
    """Their results, or their errors."""

    async def gather():
        return await asyncio.wait_for(asyncio.gather(*coroutines, return_exceptions=True), 120)

    return asyncio.run(gather())


async def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        await asyncio.sleep(0.005)


@contextlib.contextmanager
def slow_loading():
    """A load that begins in this block goes on until the block ends. It gives a list with an entry for each load."""
    tensors = Pretrained.tensors
    loads = []
    is_slow = True

    def repeating(self, leave_out):
        loads.append(self.name)
        while is_slow:
            yield next(tensors(self))
            time.sleep(0.002)
        yield from tensors(self, leave_out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pretrained, "tensors", repeating)
        patch.setattr("homespun.serving.worker.LOADING_TURN_SECONDS", 0)
        try:
            yield loads
        finally:
            is_slow = False


def served(pool, name):
    [model] = [model for model in pool._worker.loaded.by_id.values() if model.id.name == name]
    return model
