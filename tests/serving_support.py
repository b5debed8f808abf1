"""A real server on a free loopback port, over tiny runs. A module shares one like this:

@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tiny_home(tmp_path_factory) as home:
        ...  # train any more runs here
    with serving(home) as server:
        yield server
"""

import contextlib
import os
import time

import openai
import pytest
from chat_support import tune, write_chats, write_model
from support import write_corpus

import homespun


@contextlib.contextmanager
def empty_home(tmp_path_factory):
    """Work in a new folder with corpus.jsonl. A module's fixtures precede conftest's, so this has their patches."""
    home = tmp_path_factory.mktemp("home")
    with contextlib.chdir(home), pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr("homespun.training.launch.draw_runs", lambda folders, path: None)
        patch.setattr("homespun.selftest.verdicts._run_once", lambda device, trial: [])
        write_corpus("corpus.jsonl")
        yield home


@contextlib.contextmanager
def tiny_home(tmp_path_factory):
    """Like `empty_home`, with the chat model `base`, chats.jsonl, and the LoRA run `tuned`."""
    with empty_home(tmp_path_factory) as home:
        write_model()
        write_chats()
        tune("tuned", lr=0.01)
        yield home


def serving(home=".", run=None, **options):
    """A server over the runs in `home`, to be used in a `with` block. `options` are those of `homespun.serve`."""
    with contextlib.chdir(home):
        return homespun.serve(run, **{"port": 0, "device": "cpu"} | options)


def client_of(server, api_key="unused"):
    """The official client, which neither retries nor goes through a proxy."""
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=server.base_url, api_key=api_key, max_retries=0, timeout=120, http_client=http_client)


def pool_of(server):
    return server._pool


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
