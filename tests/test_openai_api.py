"""The routes under /v1, through the official client. test_openai_messages.py has tools, reasoning and images."""

import asyncio
import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import urlsplit

import openai
import pytest
import tokenizers
import torch
import transformers
from openai.types import Completion, Model, completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai_support import QUESTION, Script, chat, chat_chunks, complete, refusal
from serving_support import client_of, pool_of, serving, tiny_home, wait_until
from support import CPUS, GPUS

import homespun
from homespun.data.tokenizer import Tokenizer
from homespun.errors import HomespunError
from homespun.inference.scheduler import Scheduler
from homespun.serving.openai_api.logprobs import TokenBytes
from homespun.serving.openai_api.parameters import ChatRequest, CompletionRequest
from homespun.serving.refusals import ModelUnavailable, NoMemory, QueueFull

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # the client says this of /v1/completions

END_ID = 298
ENDLESS = {"logit_bias": {str(END_ID): -100}}
GREEDY = {"temperature": 0, "max_tokens": 12}
SEEDED = {"seed": 3, "max_tokens": 12}
AS_SERVED = {"temperature": 1.0, "gumbel_max": True}  # where the API's sampling is not that of `generate`


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with tiny_home(tmp_path_factory) as home:
        return home


@pytest.fixture(scope="module")
def server(home):
    with serving(home) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def tuned(home):
    return homespun.load(home / "runs" / "tuned", device="cpu")


@pytest.fixture(scope="module")
def tokenizer(home):
    return transformers.AutoTokenizer.from_pretrained(home / "base")


@contextlib.contextmanager
def sent(server, method, path, body=None):
    """For what the official client would not send."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        yield connection


def content(completion):
    return completion.choices[0].message.content


def test_models_are_listed_and_retrieved(client, server, monkeypatch):
    listed = {model.id: Model.model_validate(model.to_dict(), strict=True) for model in client.models.list()}
    assert {name: model.base for name, model in listed.items()} == {"base": None, "tuned": "base"}
    assert (listed["tuned"].chat, listed["tuned"].reads_images) == (True, False)

    catalog = pool_of(server).catalog
    from_hub = replace(catalog.model("base"), name="owner/model")
    monkeypatch.setattr(catalog, "models", lambda: {from_hub.name: from_hub})
    assert client.models.retrieve("owner/model").id == "owner/model"  # the client escapes the slash
    with sent(server, "GET", "/v1/models/owner/model") as connection:
        assert json.load(connection.getresponse())["id"] == "owner/model"


def test_only_listed_models_are_found(client, home):
    for name in ("tunde", str(home / "base"), "runs/tuned"):
        assert refusal(client.models.retrieve, name) == (404, "model_not_found", "model")
        assert refusal(chat, client, name) == (404, "model_not_found", "model")
        assert refusal(complete, client, model=name) == (404, "model_not_found", "model")


@pytest.mark.parametrize("device", CPUS + GPUS)
def test_both_routes_answer_as_generate_does(home, device):
    options = AS_SERVED | SEEDED
    expected = homespun.load(home / "runs" / "tuned", device=device).complete(QUESTION, **options)
    continued = homespun.load(home / "runs" / "tuned", device=device, chat=False).complete("The weaver", **options)
    with serving(home, device=device) as server, client_of(server) as client:
        answer = chat(client, **SEEDED)
        streamed = client.chat.completions.create(model="tuned", messages=QUESTION, stream=True, **SEEDED)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in streamed) == expected.text
        text = complete(client, **SEEDED)
        streamed = client.completions.create(model="tuned", prompt="The weaver", stream=True, **SEEDED)
        assert "".join(chunk.choices[0].text for chunk in streamed) == continued.text
        assert [model.id for model in client.models.list()] == ["base", "tuned"]

    assert (content(answer), text.choices[0].text) == (expected.text, continued.text)
    for response, completion in ((answer, expected), (text, continued)):
        counts = (completion.prompt_tokens, completion.completion_tokens)
        usage = response.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))
        assert (response.model, response.choices[0].finish_reason) == ("tuned", completion.finish_reason)


def test_a_stream_has_all_that_the_whole_response_has(client):
    parameters = {"n": 3, "logprobs": True, "top_logprobs": 2, **SEEDED}
    whole = chat(client, **parameters)
    *chunks, last = chat_chunks(client, stream_options={"include_usage": True}, **parameters)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        entries = [entry for part in own if part.logprobs for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
    assert all(chunk.choices and chunk.usage is None for chunk in chat_chunks(client, **SEEDED))


def test_each_choice_and_seed_has_its_own_answer(client):
    def texts(**parameters):
        return [choice.message.content for choice in chat(client, max_tokens=8, **ENDLESS, **parameters).choices]

    three = texts(n=3, seed=3)
    assert texts(n=3, seed=3) == three
    assert texts(seed=3) == three[:1]
    assert len({*three, *texts(seed=4), *texts(seed=-3), *texts(n=2)}) == 7


@pytest.mark.parametrize(
    "option", [{"temperature": 0.3}, {"top_p": 0.3}, {"top_k": 2}, {"min_p": 0.6}, {"repetition_penalty": 20}]
)
def test_sampling_options_are_those_of_generate(client, tuned, option):
    seeded = {"seed": 3, "max_tokens": 30}
    expected = tuned.generate(QUESTION, **AS_SERVED | option | seeded)
    assert content(chat(client, **option, **seeded)) == expected != content(chat(client, **seeded))


def test_the_edges_of_the_filters(client):
    assert content(chat(client, top_p=0, **SEEDED)) == content(chat(client, **GREEDY))
    assert content(chat(client, top_k=-1, **SEEDED)) == content(chat(client, **SEEDED))


def test_biases_and_penalties_change_the_logits(client, tokenizer):
    assert content(chat(client, logit_bias={tokenizer.encode("x")[0]: 100}, **GREEDY)) == "x" * 12
    assert refusal(chat, client, logit_bias={"300": 1})[0] == 400

    def distinct_tokens(**penalty):
        [choice] = chat(client, temperature=0, max_tokens=30, logprobs=True, **ENDLESS, **penalty).choices
        return len({entry.token for entry in choice.logprobs.content})

    for name in ("presence_penalty", "frequency_penalty"):
        assert distinct_tokens(**{name: -2}) < distinct_tokens(**{name: 2})


def test_why_an_answer_ends(client, tokenizer):
    x, y = tokenizer.convert_tokens_to_ids(["x", "y"])
    letters = {"logit_bias": {x: 100, y: 100}, "temperature": 2, "seed": 1, "max_tokens": 40}
    full = chat(client, **letters)
    assert (full.choices[0].finish_reason, full.usage.completion_tokens) == ("length", 40)
    before = content(full)[: content(full).index("xy")]
    for stop in ("xy", ["never", "xy"]):
        [choice] = chat(client, stop=stop, **letters).choices
        assert (choice.message.content, choice.finish_reason) == (before, "stop")
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chat_chunks(client, stop="xy", **letters)) == before
    )

    ended = chat(client, logit_bias={END_ID: 100}, logprobs=True)
    assert (content(ended), ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)
    assert ended.choices[0].logprobs.content == []

    assert chat(client, max_completion_tokens=3, **ENDLESS).usage.completion_tokens == 3
    assert complete(client, **ENDLESS).usage.completion_tokens == 16
    until_the_end = chat(client, messages=[{"role": "user", "content": "x" * 470}], **ENDLESS)
    assert (until_the_end.usage.total_tokens, until_the_end.choices[0].finish_reason) == (512, "length")


def test_an_overlong_prompt_is_refused_before_a_stream_begins(client):
    messages = [{"role": "user", "content": "x" * 600}]
    assert refusal(chat_chunks, client, messages=messages) == (400, "context_length_exceeded", "messages")
    assert refusal(complete, client, ["short", "x" * 600]) == (400, "context_length_exceeded", "prompt")


def test_prompts_may_be_texts_or_token_ids(client, tokenizer):
    prompts = ["The weaver", "Our dyer folds"]
    alone = [complete(client, prompt, n=2, **SEEDED) for prompt in prompts]
    expected = [choice.text for response in alone for choice in response.choices]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    for given in (prompts, ids):
        together = complete(client, given, n=2, **SEEDED)
        assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(expected))
        assert together.usage.total_tokens == sum(response.usage.total_tokens for response in alone)
    assert complete(client, ids[0], echo=True, **SEEDED).choices[0].text == prompts[0] + expected[0]
    assert complete(client, None, **SEEDED).choices == complete(client, "", **SEEDED).choices
    assert refusal(complete, client, [1, 300]) == (400, "invalid_prompt", "prompt")

    options = {"n": 2, "echo": True, "stream": True, "stream_options": {"include_usage": True}, **SEEDED}
    *chunks, last = client.completions.create(model="tuned", prompt=prompts, **options)
    assert Completion.model_validate(last.to_dict(), strict=True).usage == together.usage
    for index, text in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.text for part in own) == prompts[index // 2] + text
        assert [bool(part.finish_reason) for part in own] == [False] * (len(own) - 1) + [True]


def test_logprobs_are_those_of_transformers(client, home, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    options = {"temperature": 0.7, "seed": 0, "max_tokens": 20}
    ids = homespun.load(home / "base", device="cpu").complete(QUESTION, **AS_SERVED | options).token_ids
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(home / "base")(torch.tensor([prompt + ids])).logits
    logprobs = logits[0, len(prompt) - 1 : -1].log_softmax(-1)  # (answer's tokens, vocabulary)
    expected = pytest.approx(logprobs[range(20), ids].tolist(), abs=1e-4)
    expected_top = [pytest.approx(row, abs=1e-4) for row in logprobs.topk(3).values.tolist()]

    [choice] = chat(client, "base", logprobs=True, top_logprobs=3, **options).choices
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == expected
    assert [[likely.logprob for likely in entry.top_logprobs] for entry in entries] == expected_top
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == tokenizer.decode(ids)

    scores = complete(client, prompt, "base", logprobs=3, **options).choices[0].logprobs
    assert scores.token_logprobs == expected
    assert [list(top.values())[:3] for top in scores.top_logprobs] == expected_top
    assert [top[token] for token, top in zip(scores.tokens, scores.top_logprobs, strict=True)] == expected


def test_a_token_may_be_part_of_a_character(client, tokenizer):
    options = {"logit_bias": {tokenizer.encode("€")[0]: 100}, "max_tokens": 1}
    [entry] = chat(client, logprobs=True, **options).choices[0].logprobs.content
    assert (entry.token, entry.bytes, entry.top_logprobs) == ("\\xe2", [0xE2], [])
    assert complete(client, logprobs=0, **options).choices[0].logprobs.tokens == ["bytes:\\xe2"]


def test_text_offsets_count_characters_from_the_start_of_the_prompt(client, tokenizer):
    words = dict.fromkeys(tokenizer.encode("The weaver spins wool."), 100)
    [choice] = complete(client, "café", logprobs=0, logit_bias=words, **SEEDED).choices
    text, scores = "café" + choice.text, choice.logprobs
    ends = [*scores.text_offset[1:], len(text)]
    assert [text[start:end] for start, end in zip(scores.text_offset, ends, strict=True)] == scores.tokens
    assert "".join(scores.tokens) == choice.text


def test_the_bytes_of_tokens_spell_their_text(home):
    text = "".join(map(chr, range(256))) + " a € 🧶 \ufffd"
    vocabulary = {"</s>": 0, "▁": 1, "a": 2, "▁a": 3, "\ufffd": 4} | {f"<0x{n:02X}>": 5 + n for n in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    for tokenizer in (Tokenizer.open(home / "base"), Tokenizer(backend.to_str(), {"eos_token": "</s>"})):
        [ids] = tokenizer.encode_continuations([text])
        assert b"".join(map(TokenBytes(tokenizer).of, ids)) == text.encode()


def test_eight_overlapping_clients_each_get_their_lone_answer(server):
    def ask(number, barrier):
        messages = [{"role": "user", "content": "The weaver " * number + "spins?"}]
        options = {"seed": number, "temperature": number % 3 / 2, "max_tokens": 16 + number, **ENDLESS}
        barrier.wait()
        chunks = chat_chunks(clients[number], ("tuned", "base")[number % 2], messages, **options)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        clients = [stack.enter_context(client_of(server)) for _ in range(8)]
        alone = [ask(number, threading.Barrier(1)) for number in range(8)]
        assert list(threads.map(ask, range(8), [threading.Barrier(8)] * 8)) == alone
    assert len(set(alone)) == 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_place(server, monkeypatch, stream):
    pool = pool_of(server)
    body = json.dumps({"model": "tuned", "prompt": ["A", "B"], "n": 2, "stream": stream})
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "step", lambda *_, **__: threading.Event().wait(0.01) or [])  # no answer ever ends
        with sent(server, "POST", "/v1/completions", body):
            wait_until(lambda: pool.requests == 4)
        wait_until(lambda: pool.requests == 0)


def test_a_client_may_hang_up_while_its_model_loads(server, monkeypatch):
    events = []

    async def load_for_ever(*arguments, **options):
        events.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("ended")

    monkeypatch.setattr(pool_of(server), "generate", load_for_ever)
    with sent(server, "POST", "/v1/chat/completions", json.dumps({"model": "tuned", "messages": QUESTION})):
        wait_until(lambda: events == ["began"])
    wait_until(lambda: events == ["began", "ended"])


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (QueueFull("Full."), 429, "rate_limit_exceeded"),
        (NoMemory("No room."), 503, "insufficient_memory"),
        (ModelUnavailable("Damaged."), 503, "model_unavailable"),
    ],
)
def test_the_pools_refusals_have_their_statuses(client, server, monkeypatch, error, status, code):
    async def refuse(*arguments, **options):
        raise error

    monkeypatch.setattr(pool_of(server), "generate", refuse)
    with pytest.raises(openai.APIStatusError, match=str(error)) as caught:
        chat_chunks(client)
    assert (caught.value.status_code, caught.value.code) == (status, code)
    assert ("retry-after" in caught.value.response.headers) == (status == 429)


@pytest.mark.parametrize(
    ("error", "code"),
    [(HomespunError("The logits are NaN."), "generation_failed"), (KeyError("bug"), "internal_error")],
)
def test_a_failure_in_the_middle_of_an_answer_reaches_the_client(client, server, monkeypatch, caplog, error, code):
    Script(server, monkeypatch).texts = ["So far", error]
    assert refusal(chat, client) == (500, code, None)
    texts = []
    with pytest.raises(openai.APIError) as caught:
        for chunk in client.chat.completions.create(model="tuned", messages=QUESTION, stream=True):
            texts.append(chunk.choices[0].delta.content)
    assert ("".join(texts), caught.value.code, caught.value.type) == ("So far", code, "server_error")
    is_expected = isinstance(error, HomespunError)
    assert (str(error) in caught.value.message, str(error) in caplog.text) == (is_expected, not is_expected)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"model": "tuned", "prompt": "\xff"}',
        b'{"model": "tuned", "prompt": "\\ud800"}',
        b'{"model": "tuned", "prompt": "", "temperature": NaN}',
        pytest.param(b'{"metadata": ' + b"[" * 150 + b"]" * 150 + b"}", id="deep"),
        pytest.param(b"[" * 100_000, id="very deep"),
    ],
)
def test_a_body_that_is_not_a_json_object_is_refused(server, body):
    with sent(server, "POST", "/v1/completions", body) as connection:
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (400, "invalid_json")


def test_other_routes_and_methods_are_refused(client, server):
    assert refusal(client.embeddings.create, model="tuned", input="wool") == (404, "unknown_url", None)
    assert refusal(client.responses.create, model="tuned", input="wool") == (404, "unknown_url", None)
    assert refusal(client.models.delete, "tuned") == (405, "method_not_allowed", None)
    with sent(server, "GET", "/v1/chat/completions") as connection:
        response = connection.getresponse()
        assert (response.status, response.headers["allow"]) == (405, "POST")


def test_every_parameter_of_the_official_client_is_known():
    for model, official in ((ChatRequest, chat_create_params), (CompletionRequest, completion_create_params)):
        assert set(official.CompletionCreateParamsStreaming.__annotations__) <= set(model.model_fields)


def test_neutral_values_and_metadata_change_nothing(client):
    neutral = {
        "n": 1,
        "stop": [],
        "tools": [],
        "tool_choice": "auto",
        "functions": [],
        "function_call": "none",
        "modalities": ["text"],
        "response_format": {"type": "text"},
        "reasoning_effort": "none",
        "service_tier": "auto",
        "store": False,
        "stream_options": {"include_obfuscation": False},
        "verbosity": "medium",
        "prompt_cache_retention": "in_memory",
        "prompt_cache_key": "a",
        "safety_identifier": "b",
        "user": "c",
        "metadata": {"d": "e"},
    }
    expected = chat(client, **SEEDED).choices
    nulls = {name: None for name in ChatRequest.model_fields if name not in ("model", "messages")}
    assert chat(client, **neutral, **SEEDED).choices == chat(client, **nulls | SEEDED).choices == expected
    assert complete(client, best_of=1, suffix="", echo=False, **SEEDED).choices == complete(client, **SEEDED).choices


UNSUPPORTED = {
    "audio": {"format": "wav", "voice": "alloy"},
    "function_call": "auto",
    "functions": [{"name": "look_up"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "omni-moderation-latest"},
    "prediction": {"type": "content", "content": "wool"},
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "response_format": {"type": "json_object"},
    "service_tier": "priority",
    "store": True,
    "verbosity": "low",
    "web_search_options": {},
}


def test_what_cannot_be_honoured_is_refused_by_name(client):
    for name, value in UNSUPPORTED.items():
        assert refusal(chat, client, **{name: value}) == (400, "unsupported_parameter", name)
    for name, value in {"suffix": "wool", "best_of": 2, "echo": True}.items():
        assert refusal(complete, client, logprobs=0, **{name: value}) == (400, "unsupported_parameter", name)
    obfuscated = refusal(chat, client, stream_options={"include_obfuscation": True})
    assert obfuscated == (400, "unsupported_parameter", "stream_options.include_obfuscation")


def test_unknown_and_missing_parameters_are_named(client):
    with pytest.raises(openai.BadRequestError, match="Did you mean temperature"):
        chat(client, temprature=0)
    assert refusal(complete, client, tools=[]) == (400, "unknown_parameter", "tools")
    assert refusal(chat, client, messages=[QUESTION[0] | {"wieght": 0}])[1:] == (
        "unknown_parameter",
        "messages[0].wieght",
    )
    assert refusal(chat, client, messages=[{"content": "?"}])[1:] == ("missing_required_parameter", "messages[0].role")


@pytest.mark.parametrize(
    ("call", "parameters", "param"),
    [
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": ["Hello"]}, "messages[0]"),
        (chat, {"messages": [{"role": "user"}]}, "messages[0]"),
        (chat, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0]"),
        (chat, {"messages": [{"role": "user", "content": "\ufdd3"}]}, "messages[0].content[0].text"),
        (chat, {"temperature": 2.5}, "temperature"),
        (chat, {"temperature": "1"}, "temperature"),
        (chat, {"n": 0}, "n"),
        (chat, {"n": True}, "n"),
        (chat, {"seed": 2**64}, "seed"),
        (chat, {"stop": ["a", ""]}, "stop[1]"),
        (chat, {"max_tokens": 0}, "max_tokens"),
        (chat, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"logit_bias": {"wool": 1}}, "logit_bias"),
        (chat, {"logit_bias": {"5": 101}}, "logit_bias.5"),
        (complete, {"prompt": []}, "prompt"),
        (complete, {"prompt": [[]]}, "prompt[0]"),
        (complete, {"prompt": [1, "a"]}, "prompt[0]"),
        (complete, {"prompt": ["a", [-1]]}, "prompt[1]"),
        (complete, {"prompt": ["a", "b"], "n": 65}, "prompt"),
        (complete, {"logprobs": True}, "logprobs"),
    ],
)
def test_a_bad_value_is_refused_by_name(client, call, parameters, param):
    assert refusal(call, client, **parameters) == (400, "invalid_value", param)
