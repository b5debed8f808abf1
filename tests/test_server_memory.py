"""A thousand requests, with hang-ups and bad ones, leave nothing behind."""

import gc
import logging
import runpy
from collections import Counter
from pathlib import Path

import psutil
import pytest
from serving_support import pool_of, serving, tiny_home, wait_until

from homespun.hardware.memory import release_heap

TRAFFIC = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/serve_traffic.py"))
WARM_UP = 100


def is_idle(server):
    state = server._uvicorn.server_state
    return not state.connections and not state.tasks and pool_of(server).requests == 0


def settled(server):
    """The resident memory, and the number of objects of each type, once every request has ended."""
    wait_until(lambda: is_idle(server))
    # A model drops its empty slots if its last client hung up, and otherwise keeps them.
    for model in server.models:
        TRAFFIC["stream_answer"](server.url, TRAFFIC["chat"](model, "Who?", max_tokens=1))
    wait_until(lambda: is_idle(server))
    gc.collect()
    release_heap()
    return psutil.Process().memory_info().rss, Counter(type(each).__qualname__ for each in gc.get_objects())


@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_requests(tmp_path_factory, caplog, monkeypatch):
    # oneDNN's cache of kernels is bounded, but takes most of these requests to fill.
    monkeypatch.setattr("homespun.backends.torch.kernels.onednn.PREFER_ONEDNN", False)
    with tiny_home(tmp_path_factory) as home, serving(home) as server:
        traffic = TRAFFIC["MixedTraffic"](server.url, server.models, context=512, max_tokens=3)
        traffic.send(range(WARM_UP))
        memory_before, objects_before = settled(server)
        caplog.clear()

        traffic.send(range(WARM_UP, WARM_UP + 1000))
        memory, objects = settled(server)
        assert server._uvicorn.config.app.app.held_bytes == 0

    # Each kind of request was sent 55 times or more, so an object that one kind leaves behind would show.
    assert {name: count for name, count in (objects - objects_before).items() if count >= 50} == {}
    assert memory - memory_before < 10e6
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []
