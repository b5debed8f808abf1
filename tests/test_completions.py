"""Batches of prompts as users see them: their text and scores, stop strings, the context and the KV cache's plan."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from chat_support import write_model
from scripted_engine import SHAPE, scripted_engine
from support import DEVICES, reference_model, train

import homespun
from homespun.data.tokenizer_training import byte_tokenizer
from homespun.inference.cache_size import cache_size
from homespun.inference.context import Context, model_context
from homespun.inference.generator import Generator, open_generator
from homespun.inference.sampler import Sampler
from homespun.model.config import read_model_config
from homespun.model.spec import ModelSpec
from homespun.planning.kv_cache import MAX_SLOTS, CachePlanner

SHARED = "Our dyer folds flax. " * 6
PROMPTS = ["The", SHARED + "A spinner", "A spinner cards soft café silk.", SHARED, "The", SHARED + "The weaver"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_has_the_tokens_and_log_probabilities_of_transformers(device):
    reference = write_model(template=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    model = homespun.load("base", device=device, precision="float32")
    for prompt, completion in zip(PROMPTS, model.complete(PROMPTS, temperature=0, max_tokens=5), strict=True):
        ids = tokenizer.encode(prompt)
        with torch.no_grad():
            logits = reference(torch.tensor([ids + completion.token_ids])).logits[0, len(ids) - 1 : -1]
        logprobs, tokens = logits.log_softmax(-1).max(-1)
        assert completion.token_ids == tokens.tolist()
        np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)
        assert (completion.prompt_tokens, completion.completion_tokens) == (len(ids), 5)
        assert completion.finish_reason == "length"

    options = {"seed": 3, "max_tokens": 5, "top_p": 0.9, "repetition_penalty": 1.3}
    assert model.generate(PROMPTS, **options) == [model.generate(prompt, **options) for prompt in PROMPTS]


def scripted(written):
    tokenizer = byte_tokenizer()
    engine = scripted_engine([*tokenizer.encode(written), tokenizer.eos_id])
    return Generator(engine, tokenizer, [tokenizer.eos_id], chat=False)


@pytest.mark.parametrize(
    ("stop", "pieces", "tokens"),
    [
        ("ENDS", ["a", "EN ", "é", "E"], 11),
        (["DS", "é"], ["a", "E", "N", " "], 6),
        ("a", [], 1),
        ("Sz!", ["a", "E", "N", " ", "é", "E", "E", "N", "D", "Sz"], 13),
    ],
)
def test_a_stop_string_across_tokens_is_never_shown(stop, pieces, tokens):
    written = "aEN éEENDSz"
    assert list(scripted(written).stream("?", Sampler(stop=stop))) == pieces
    [completion] = scripted(written).complete(["?"], Sampler(stop=stop))
    assert (completion.text, completion.finish_reason) == ("".join(pieces), "stop")
    assert completion.completion_tokens == tokens


def test_a_special_token_can_be_a_stop_string():
    tokenizer = byte_tokenizer()
    [special] = tokenizer.specials
    engine = scripted_engine([*tokenizer.encode("a"), tokenizer.eos_id, *tokenizer.encode("b")])
    [completion] = Generator(engine, tokenizer, [], chat=False).complete(["?"], Sampler(stop=special, max_tokens=3))
    assert (completion.text, completion.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("stop", ["", ["a", ""], [1], 1])
def test_a_bad_stop_is_refused(stop):
    with pytest.raises(homespun.InputError, match="stop must be"):
        Sampler(stop=stop)


def test_the_command_takes_stop_strings_and_counts_tokens(cli):
    write_model(template=None)
    command = ["generate", "--run", "base", "--prompt", "The", "--device", "cpu", "--seed", 1, "--max-tokens", 12]
    whole = json.loads(cli(*command, "--json")[1])
    assert whole | {"text": ""} == {"text": "", "prompt_tokens": 1, "completion_tokens": 12, "finish_reason": "length"}
    stop = whole["text"][5:8]
    before = whole["text"].partition(stop)[0]
    stopped = json.loads(cli(*command, "--json", "--stop", '["x", "y"]', f"--stop={stop}")[1])
    assert (stopped["text"], stopped["finish_reason"]) == (before, "stop")
    assert homespun.generate("base", "The", device="cpu", seed=1, max_tokens=12, stop=stop) == before


def test_the_context_refuses_a_prompt_and_ends_an_answer(caplog):
    write_model(template=None, max_position_embeddings=16)
    generator = open_generator("base", "last", "cpu", "auto", None, None)
    greedy = Sampler(temperature=0)
    with pytest.raises(homespun.InputError, match=r"Prompt 2 of 2 has 16 tokens.* context of 16 tokens"):
        generator.complete(["The", "~" * 16], greedy)
    completions = list(generator.complete(["~" * 15, "~" * 10], greedy))
    assert [(each.completion_tokens, each.finish_reason) for each in completions] == [(1, "length"), (6, "length")]
    assert "2 answers ended early, at 16 tokens" in caplog.text
    [truncated] = generator.complete(["~" * 40], replace(greedy, max_tokens=6), truncate=True)
    assert (truncated.prompt_tokens, truncated.token_ids) == (10, completions[1].token_ids)


def rope(kind, **keys):
    return {"rope_scaling": {"rope_type": kind, "factor": 4.0} | keys}


LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("changes", "trained_seq_len", "expected"),
    [
        ({}, 0, Context(64)),
        ({}, 32, Context(64)),
        ({}, 64, Context(64, ends_answers=False)),
        ({}, 100, Context(100, ends_answers=False)),
        (rope("linear"), 0, Context(256)),
        (rope("yarn", original_max_position_embeddings=64), 0, Context(256)),
        (rope("yarn", original_max_position_embeddings=16), 0, Context(64)),
        (rope("llama3", **LLAMA3), 0, Context(64)),
        (rope("dynamic"), 0, Context(256)),
        ({"model_type": "mistral", "sliding_window": 8}, 0, Context(64)),
        ({"model_type": "mistral", "sliding_window": 8}, 64, Context(math.inf, ends_answers=False)),
    ],
)
def test_the_context_follows_training_and_scaled_rope(changes, trained_seq_len, expected):
    config = read_model_config(SHAPE | {"model_type": "llama", "max_position_embeddings": 64} | changes)
    assert model_context(config, trained_seq_len) == expected


def test_a_librarys_model_has_a_context_only_if_it_has_positions():
    sizes = {"hidden_size": 2048, "num_hidden_layers": 1, "vocab_size": 300}
    mamba, gpt2 = transformers.MambaConfig(**sizes), transformers.GPT2Config(n_positions=48, n_head=2, **sizes)
    assert model_context(read_model_config(mamba.to_dict())) == Context(math.inf)
    assert model_context(read_model_config(gpt2.to_dict())) == Context(48)


def test_a_pretrained_run_writes_as_much_as_was_asked():
    train(steps=1, eval_every=0)
    generator = replace(open_generator("run", "last", "cpu", "auto", None, None), stops=())
    [completion] = generator.complete(["~" * 30], Sampler(max_tokens=8))
    assert completion.prompt_tokens + completion.completion_tokens > generator.context.tokens == 32
    with pytest.raises(homespun.InputError, match="context of 32 tokens"):
        generator.stream("~" * 33, Sampler())


@pytest.mark.parametrize(
    ("family", "changes", "tokens"), [("llama", {}, 20), ("mistral", {"sliding_window": 6}, 6)], ids=["full", "window"]
)
def test_the_planned_cache_is_as_large_as_that_of_transformers(family, changes, tokens):
    model = reference_model(family, **changes)
    cache = model(torch.zeros(1, tokens, dtype=int), past_key_values=transformers.DynamicCache()).past_key_values
    planner = CachePlanner(ModelSpec(read_model_config(model.config.to_dict())), "float32")
    assert planner.cache_bytes(20) == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def test_slots_and_lengths_stay_within_the_plan(caplog):
    write_model(template=None)
    generator = open_generator("base", "last", "cpu", "auto", None, None)
    engine = generator.engine
    planner = CachePlanner(engine.model_spec, "float32")
    assert cache_size(engine, [30, 10] * 100) == (MAX_SLOTS, 30)
    assert cache_size(engine, [30, 10]) == (2, 30)

    engine.execution = replace(engine.execution, kv_cache=4 * planner.slot_bytes(30))
    assert cache_size(engine, [30, 10] * 100) == (3, 30)
    engine.execution = replace(engine.execution, kv_cache=planner.slot_bytes(12))
    [completion] = generator.complete(["~" * 10], Sampler(temperature=0))
    assert (completion.completion_tokens, completion.finish_reason) == (2, "length")
    assert "all the KV cache that fits in memory" in caplog.text
    with pytest.raises(homespun.InputError, match=r"has 20 tokens.* KV cache of only 12\."):
        generator.stream("~" * 20, Sampler())
