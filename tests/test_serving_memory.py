"""A server keeps to its memory, and leaves a live run the memory that it planned."""

import asyncio
import logging
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from chat_support import tune, write_model
from pool_support import ask, endless, eventually, pieces, pool_on, served, slow_loading, text, together
from serving_support import tiny_home, wait_until
from support import CPUS, QUICK, TINY, flags, start, wait_for_step

from homespun.backends.batch_generation import CacheShape
from homespun.hardware.devices import find_device
from homespun.inference.scheduler import Scheduler
from homespun.planning import claims
from homespun.planning.claims import RAM, Claim, live_claims, starting_run
from homespun.serving.batching import choose_batches
from homespun.serving.memory import Memory, weight_bytes
from homespun.serving.pool import UNTIL_CONTEXT_ENDS
from homespun.serving.refusals import MemoryClaimed, NoMemory, PromptTooLong

GB = 2**30


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with tiny_home(tmp_path_factory) as home:
        tune("full", method="full", steps=1)
        tune("other", method="full", steps=2)
        write_model("long", max_position_embeddings=131072)
    return home


@pytest.fixture
def home(built, workplace, monkeypatch):
    monkeypatch.chdir(built)
    monkeypatch.setattr("homespun.serving.worker.REVIEW_SECONDS", 0.01)


def limit_memory(monkeypatch, limit):
    """To so many bytes for weights and caches. A real limit would be lost beside what the process holds."""
    monkeypatch.setattr(Memory, "cache_budget", lambda self, models: limit - weight_bytes(models))


def cache_bytes(scheduler):
    """What the engine really holds."""
    generation = scheduler._generation
    if hasattr(generation, "cache"):
        return sum(array.nbytes for array in generation.cache.arrays())
    return sum(cache.keys.nbytes + cache.values.nbytes for cache in generation.sequences.caches.values())


@pytest.mark.parametrize("device", CPUS)
def test_answers_without_a_limit_share_the_memory_and_never_overrun_it(home, device, monkeypatch):
    monkeypatch.setattr("homespun.backends.batch_generation.MIN_CACHE_TOKENS", 8)
    with pool_on(device, ["long"]) as pool:
        pool.load("long")
        model = served(pool, "long")
        # Only the keys and values count here, so that the plan can be compared with the engine's arrays.
        model._slot_bytes = lambda tokens: 2 * 2 * 32 * 4 * tokens
        budget = model.cache_bytes(CacheShape(slots=1, tokens=100))
        limit_memory(monkeypatch, weight_bytes([model]) + budget)
        prompts = [[5 + index] * (1 + index) for index in range(5)]
        unlimited = endless(UNTIL_CONTEXT_ENDS)
        expected = [
            asyncio.run(pieces(pool, "long", prompt, replace(unlimited, max_tokens=65 - len(prompt)), top_logprobs=0))
            for prompt in prompts
        ]

        steps = []
        step = Scheduler.step

        def measured_step(self):
            new_tokens = step(self)
            steps.append((len(new_tokens), cache_bytes(self)))
            return new_tokens

        monkeypatch.setattr(Scheduler, "step", measured_step)
        answers = together([pieces(pool, "long", prompt, unlimited, top_logprobs=0) for prompt in prompts])
        for answer, alone in zip(answers, expected, strict=True):
            logprobs = [piece.sampled.logprob for piece in answer]
            assert logprobs == pytest.approx([piece.sampled.logprob for piece in alone], abs=1e-4)
            assert [piece.text for piece in answer] == [piece.text for piece in alone]
        assert {answer[-1].finish_reason for answer in answers} == {"length"}
        assert max(slots for slots, _ in steps) >= 2
        assert budget / 2 < max(held for _, held in steps) <= budget
        with pytest.raises(PromptTooLong, match="no room for their KV cache"):
            ask(pool, "long", [5] * 65)


def test_the_oldest_answer_always_has_a_slot_and_the_caches_fit():
    class Model:
        max_slots = 4

        def cache_bytes(self, shape):
            return shape.slots * shape.tokens

    class Answer:
        def __init__(self, length):
            self.length = length

    for trial in range(300):
        rng = random.Random(trial)
        models = [Model(), Model()]
        for model in models:
            model.reserved = CacheShape().grown(rng.randint(1, 4), rng.randint(1, 2048))
        answers = {Answer(rng.choice([9, 9, 300, 2048])): rng.choice(models) for _ in range(rng.randint(1, 12))}
        budget = rng.randint(2048, 12000)
        batches = choose_batches(answers, budget)

        oldest = next(iter(answers))
        assert batches.by_model[answers[oldest]][0] is oldest
        held = 0
        for model, chosen in batches.by_model.items():
            before = CacheShape() if model in batches.restarts else model.reserved
            held += model.cache_bytes(before.grown(len(chosen), max(answer.length for answer in chosen)))
            assert len(chosen) <= model.max_slots
        assert held <= budget


def test_the_model_that_was_used_least_recently_makes_room_and_a_busy_one_is_waited_for(home, monkeypatch):
    with pool_on() as pool:
        expected = {name: ask(pool, name, own_sampler=endless(40)) for name in ("full", "other", "base")}
    with pool_on() as pool:
        pool.load("full")
        one, cache = weight_bytes([served(pool, "full")]), served(pool, "full").bytes_for(1)
        limit_memory(monkeypatch, 2 * one + cache)
        for name in ("other", "full", "base"):
            ask(pool, name)
        assert pool.loaded == ["full", "base"]

        limit_memory(monkeypatch, one + cache)
        wait_until(lambda: pool.loaded == ["base"])  # as memory is short
        assert together([text(pool, name, own_sampler=endless(40)) for name in expected]) == list(expected.values())
        assert len(pool.loaded) == 1

        monkeypatch.setattr("homespun.serving.loaded_models.IDLE_SECONDS", 0)
        wait_until(lambda: not pool.loaded)


def test_a_long_answer_waits_for_the_memory_of_another_model_and_is_not_cut_short(home, monkeypatch):
    monkeypatch.setattr("homespun.backends.batch_generation.MIN_CACHE_TOKENS", 8)
    with pool_on() as pool:
        requests = [("full", [5] * 250, endless(10)), ("other", [5], endless(100))]
        expected = [ask(pool, *request) for request in requests]
        model = served(pool, "full")
        limit_memory(monkeypatch, 2 * weight_bytes([model]) + model.bytes_for(256) + model.bytes_for(128))

        async def main():
            with await pool.generate("other", [5], [endless(100)]) as short:
                return [await text(pool, *requests[0]), "".join([piece.text async for piece in short])]

        assert asyncio.run(main()) == expected
        assert pool.loaded == ["full"]


def test_the_memory_limit_holds(home):
    with pool_on(memory_limit="10MB") as pool, pytest.raises(NoMemory, match="memory_limit is 10"):
        pool.load("tuned")


def test_a_model_is_not_loaded_into_the_memory_that_a_run_has_yet_to_take(home, caplog):
    with pool_on() as pool:
        with claims._claim_file(Claim("/runs/big", untaken={RAM: find_device("cpu").budget + GB})) as write:
            with pytest.raises(MemoryClaimed, match="beside the live run big"):
                ask(pool, "tuned")
            pool.load("tuned")  # a server still starts, to show the run
            assert "beside the live run big" in caplog.text and not pool.loaded

            write(Claim("/runs/big", untaken={RAM: 2**20}))
            ask(pool, "tuned")
            write(Claim("/runs/big", untaken={RAM: 1000 * GB}))
            wait_until(lambda: not pool.loaded)
        ask(pool, "tuned")


def test_a_run_that_starts_has_the_idle_models_unloaded_before_it_measures_the_memory(home, monkeypatch):
    async def main(pool):
        with starting_run(Path("runs/new"), processes=1):
            assert not pool.loaded
            waiting = asyncio.create_task(text(pool, "tuned"))
            await eventually(lambda: pool._worker._line)
            await asyncio.sleep(0.1)
            assert not pool.loaded
            with claims._claim_file(Claim(str(Path("runs/new").resolve()))):  # it has made its plan
                await waiting

        monkeypatch.setattr("homespun.serving.worker.STARTING_RUN_SECONDS", 0)
        with starting_run(Path("runs/new"), processes=1), pytest.raises(MemoryClaimed, match="new is starting"):
            await text(pool, "tuned")

    with pool_on() as pool:
        pool.load("tuned")
        asyncio.run(main(pool))


def test_a_run_that_starts_ends_a_load_which_then_begins_again(home):
    async def main(pool):
        with slow_loading() as loads:
            waiting = asyncio.create_task(text(pool, "tuned"))
            await eventually(lambda: loads)
            with starting_run(Path("runs/new"), processes=1):
                assert not pool.loaded
            await eventually(lambda: len(loads) == 2)
        assert await waiting == await text(pool, "tuned")

    with pool_on() as pool:
        asyncio.run(main(pool))


def test_the_cores_of_a_live_run_are_left_to_it(home, monkeypatch):
    monkeypatch.setattr("homespun.hardware.limits.thread_count", lambda: 8)
    threads = [1]
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    with pool_on() as pool:

        def threads_used():
            ask(pool, "tuned")
            return threads[-1]

        for taken, left in [(6, 2), (8, 1), (0, 8)]:
            with claims._claim_file(Claim("/runs/busy", threads=taken)):
                wait_until(lambda left=left: threads_used() == left)


@pytest.mark.parametrize("spare", [0, 4 * GB])
def test_the_cpu_answers_while_a_run_needs_the_card(home, spare, monkeypatch, caplog):
    card = replace(find_device("cpu"), name="cuda:0", kind="cuda", serial="card", budget=20 * GB, held=0)
    measured = []

    def find(name, *_, **__):
        measured.append(name)
        return find_device("cpu") if name == "cpu" else card

    monkeypatch.setattr("homespun.serving.memory.single_device", find)
    monkeypatch.setattr("homespun.serving.memory.find_device", find)
    monkeypatch.setattr("homespun.serving.memory.card_serial", lambda name: RAM if name == "cpu" else "card")
    caplog.set_level(logging.INFO, "homespun")
    with pool_on("auto") as pool, pool_on("cuda:0") as only_on_card:
        with claims._claim_file(Claim("/runs/big", untaken={"card": 20 * GB}, spare={"card": spare})):
            ask(pool, "tuned")
            assert served(pool, "tuned").device.name == "cpu" and "Using the CPU" in caplog.text
            assert ("auto" in measured) == (spare > 0)  # even opening a card takes memory on it
            with pytest.raises(MemoryClaimed):
                ask(only_on_card, "tuned")
        wait_until(lambda: not pool.loaded)  # the next request gets the card


def test_a_claim_shrinks_by_what_its_run_keeps_holding(monkeypatch):
    monkeypatch.setattr(claims, "READING_SECONDS", 0.001)
    held = [GB]
    monkeypatch.setattr(claims.memory, "footprint", lambda: random.choice(held))
    device = replace(find_device("cpu"), budget=9 * GB, threads=3)
    plan = SimpleNamespace(
        device=device,
        workload=None,
        execution=SimpleNamespace(offload=None),
        summary=SimpleNamespace(peak_bytes=5 * GB),
    )
    with starting_run(Path("run"), processes=2), claims.claiming_memory(Path("run"), plan):
        assert any(claim.unplanned for claim in live_claims())
        with claims.claiming_memory(Path("run"), plan):
            held[:] = [2 * GB, 4 * GB]  # between its steps, and within them
            expected = Claim(str(Path("run").resolve()), untaken={RAM: 3 * GB}, spare={RAM: 4 * GB}, threads=3)
            wait_until(lambda: live_claims() == [expected] * 2)
    assert live_claims() == []


@pytest.mark.slow
def test_a_real_run_claims_its_plan_until_it_is_killed(monkeypatch, tmp_path):
    monkeypatch.setenv("HOMESPUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(claims, "MACHINE", claims.platform.node())
    with start("train", *flags(**TINY | {"name": "run", "steps": 10**6, "device": QUICK})) as process:
        try:
            wait_for_step(process, 2)
            [claim] = live_claims()
            assert (claim.name, claim.unplanned, claim.threads) == ("run", 0, 1)
            assert claim.spare[RAM] > 0
        finally:
            process.kill()
    assert live_claims() == []
