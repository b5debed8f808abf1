"""Continuous batching, on an engine whose next token is a hash of all that its slot holds."""

import random
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from homespun.backends.sampling import Sampled
from homespun.errors import InputError
from homespun.inference import scheduler as scheduling
from homespun.inference.sampler import Sampler
from homespun.inference.scheduler import Request, Scheduler

VOCAB = 50
STOP = 0
RESUMED_PROMPT = list(range(1, 21))


def next_token(tokens, image_refs, uniform):
    return zlib.crc32(repr((tokens, list(image_refs), uniform)).encode()) % VOCAB


class HashingEngine:
    """It checks what `BatchGeneration` asks of its caller, and notes how many tokens each step's feeds had."""

    def __init__(self, prefix=0):
        self.model_spec = SimpleNamespace(prefix=prefix, config=SimpleNamespace(vocab_size=VOCAB))
        self.held, self.steps = {}, []

    def start_batch_generation(self, slots, capacity):
        self.slots, self.capacity = slots, capacity
        return self

    def step(self, feeds):
        assert len({feed.slot for feed in feeds}) == len(feeds) > 0
        self.steps.append([len(feed.tokens) for feed in feeds])
        results = []
        for feed in feeds:
            # What the first feed holds is for good, as the keys of images and of a two-way prefix are.
            first = (list(feed.image_refs), min(len(feed.tokens), self.model_spec.prefix))
            tokens, first = self.held.get(feed.slot, ([], first))
            assert not (tokens and feed.image_refs)
            assert not feed.image_refs or feed.draws or feed.tokens == RESUMED_PROMPT  # it is the whole prompt
            tokens = tokens + feed.tokens
            assert feed.tokens and 0 <= feed.slot < self.slots and len(tokens) <= self.capacity
            self.held[feed.slot] = tokens, first
            results.append([Sampled(next_token(tokens, first, draw.uniform)) for draw in feed.draws])
        return results

    def copy(self, source, target):
        assert target not in self.held
        self.held[target] = self.held[source]

    def release(self, slot):
        self.held.pop(slot, None)

    @property
    def computed(self):
        return sum(map(sum, self.steps))


def alone(request, capacity=10**6, prefix=0):
    """The tokens and the finish reason, from a plain loop."""
    uniforms = np.random.default_rng(request.sampler.seed)
    first = (list(request.image_refs), min(len(request.prompt), prefix))
    tokens = []
    while len(tokens) < min(request.sampler.max_tokens, capacity - len(request.prompt)):
        tokens.append(next_token([*request.prompt, *tokens], first, uniforms.random()))
        if tokens[-1] in request.stops:
            return tokens, "stop"
    return tokens, "length"


def run(requests, slots):
    engine = HashingEngine()
    scheduler = Scheduler(engine, slots, 2000, VOCAB)
    tokens = {request: [] for request in requests}
    for request in requests:
        scheduler.add(request)
    while scheduler.busy:
        for new in scheduler.step():
            tokens[new.request].append(new.sampled.token)
    assert list(tokens.values()) == [alone(request)[0] for request in requests]
    assert not engine.held
    return engine


def request(prompt, max_tokens=5, seed=0):
    return Request(prompt, Sampler(max_tokens=max_tokens, seed=seed))


@pytest.mark.parametrize("prefix", [0, 30, 10**9])
def test_requests_that_come_and_go_get_what_they_would_alone(prefix, monkeypatch):
    monkeypatch.setattr(scheduling, "PREFILL_CHUNK", 24)
    for trial in range(60):
        rng = random.Random(trial)
        parts = [rng.choices(range(VOCAB), k=length) for length in (1, 3, 20, 35)]
        unsent = [
            Request(
                prompt=[token for part in rng.choices(parts, k=rng.randint(1, 3)) for token in part],
                sampler=Sampler(max_tokens=rng.randint(1, 12), seed=rng.randrange(3)),
                stops={STOP},
                image_refs=rng.choice([(), (), (), ("a",), ("b",)]),
            )
            for _ in range(30)
        ]
        engine = HashingEngine(prefix)
        scheduler = Scheduler(engine, rng.randint(1, 9), 108, VOCAB)
        tokens = {}
        while unsent or scheduler.busy:
            for _ in range(min(rng.choice([0, 0, 1, 12]), len(unsent))):
                tokens[unsent[-1]] = []
                scheduler.add(unsent.pop())
            if tokens and rng.random() < 0.1:
                cancelled = rng.choice(list(tokens))
                scheduler.cancel(cancelled)
                del tokens[cancelled]
            steps, was_busy = len(engine.steps), scheduler.busy
            for new in scheduler.step():
                tokens[new.request].append(new.sampled.token)
                if new.finish_reason:
                    assert (tokens.pop(new.request), new.finish_reason) == alone(new.request, 108, prefix)
            assert len(engine.steps) == steps + was_busy
        assert not tokens and not engine.held


@pytest.mark.parametrize(("prefix", "image_refs"), [(0, ()), (30, ()), (10**9, ()), (0, ("a",))])
def test_a_request_that_lost_its_slot_goes_on_as_if_it_had_kept_it(prefix, image_refs):
    whole = Request(RESUMED_PROMPT, Sampler(max_tokens=9, seed=3), image_refs=image_refs)
    expected, _ = alone(whole, prefix=prefix)
    scheduler = Scheduler(HashingEngine(prefix), 4, 100, VOCAB)
    tokens = {replace(whole, answered=expected[:done]): expected[:done] for done in (0, 0, 1, 8)}
    for resumed in tokens:
        scheduler.add(resumed)
    while scheduler.busy:
        for new in scheduler.step():
            tokens[new.request].append(new.sampled.token)
    assert list(tokens.values()) == [expected] * 4


def test_a_finished_sequence_gives_its_slot_to_a_waiting_one():
    engine = run([request([1], max_tokens=12)] + [request([2 + n], max_tokens=3) for n in range(4)], slots=2)
    assert engine.steps == [[1, 1]] * 12


def test_prompts_are_read_in_bounded_chunks_while_others_decode():
    engine = run([request([1] * 10, 3), request([2] * 20, 3), request([3] * 1100, 1)], slots=3)
    assert engine.steps == [[10, 20, 482], [1, 1, 512], [1, 1, 106]]


@pytest.mark.parametrize("slots", [2, 3, 8, 24])
def test_a_prompt_that_a_group_has_is_computed_once(slots):
    engine = run([request([group] * 100, seed=seed) for seed in range(8) for group in range(3)], slots)
    assert engine.computed == 3 * 100 + 24 * 4
    engine = run([request([group] * 100, seed=seed) for group in range(3) for seed in range(8)], slots)
    assert engine.computed == 3 * 100 + 24 * 4


@pytest.mark.parametrize("slots", [4, 40])
def test_a_system_prompt_is_computed_once_for_all_groups(slots):
    requests = [request([49] * 600 + [group] * 30, seed=seed) for group in range(20) for seed in range(2)]
    assert run(requests, slots).computed == 600 + 20 * 30 + 40 * 4


def test_sharing_keeps_every_slot_generating():
    engine = run([request([49] * 40 + [n]) for n in range(16)], slots=16)
    assert engine.steps == [[40]] + [[1] * 16] * 5


def test_a_prompt_beyond_the_capacity_is_refused():
    with pytest.raises(InputError, match="from 1 to 7 tokens, not 8"):
        Scheduler(HashingEngine(), 1, 8, VOCAB).add(request([1] * 8))
