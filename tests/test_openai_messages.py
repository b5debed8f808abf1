"""What a chat can hold besides text, on /v1/chat/completions: tools, reasoning and images."""

import base64
import contextlib
import copy
import io
import json
import os
import shutil
import socket
import tempfile
from itertools import product

import openai
import pytest
import transformers
from chat_support import tune, write_model
from openai_support import QUESTION, Script, chat, chat_chunks, function, refusal, trl_template
from PIL import Image
from serving_support import client_of, empty_home, pool_of, serving, wait_until
from support import write_rows
from vision_support import write_vision_model

import homespun
from homespun.data import images
from homespun.data.chat_renderer import Renderer
from homespun.serving.openai_api.errors import ApiError
from homespun.serving.openai_api.images import ImageUrl, decode_images
from homespun.serving.openai_api.template_options import template_options
from homespun.serving.served_model import ServedModel

TOOLS = [function("weather", description="Today's weather."), function("time")]
THOUGHT = ["<think>", "\nIt needs", " a tool.\n", "</think>", "\n\n"]
NAMED = {"type": "function", "function": {"name": "time"}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with empty_home(tmp_path_factory) as home:
        write_vision_model()
        shutil.move("base", "vision")
        write_model("qwen", trl_template("qwen3"), max_position_embeddings=4096)
        return home


@pytest.fixture(scope="module")
def server(home):
    with serving(home, [home / name for name in ("qwen", "text", "vision")]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def script(server, monkeypatch):
    return Script(server, monkeypatch)


@pytest.fixture(scope="module")
def render(home):
    """A prompt as transformers writes it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "qwen")
    return lambda messages, **options: tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **options
    )


def call_text(name, city):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'city': city}})}\n</tool_call>"


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)["city"]) for call in message.tool_calls or []]


def test_roles_and_parts_reach_the_template(client, script, render):
    parts = [{"type": "text", "text": "Who "}, {"type": "text", "text": "cards?"}]
    given = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "ada"},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "user", "content": "Why?"},
    ]
    chat(client, "qwen", given)
    turns = [("system", "Be brief."), ("user", "Who cards?"), ("assistant", "No."), ("user", "Why?")]
    assert script.prompts == [render([{"role": role, "content": text} for role, text in turns])]


def test_reasoning_is_apart_from_the_content(client, script):
    script.texts = [*THOUGHT, "Ada", " does."]
    answer = chat(client, "qwen")
    message = answer.choices[0].message
    assert (message.reasoning_content, message.reasoning) == ("It needs a tool.",) * 2
    assert message.content == "Ada does."
    assert (answer.usage.completion_tokens, answer.usage.completion_tokens_details.reasoning_tokens) == (7, 3)

    deltas = [chunk.choices[0].delta.to_dict() for chunk in chat_chunks(client, "qwen")]
    for key in ("reasoning_content", "reasoning", "content"):
        assert "".join(delta.get(key, "") for delta in deltas) == getattr(message, key)


def test_thinking_is_switched_as_the_template_does_it(client, script, render):
    chat(client, "qwen", reasoning_effort="none")
    chat(client, "qwen", chat_template_kwargs={"enable_thinking": False})
    chat(client, "qwen", reasoning_effort="high")
    off, on = render(QUESTION, enable_thinking=False), render(QUESTION, enable_thinking=True)
    assert script.prompts == [off, off, on] != [on] * 3
    assert refusal(chat, client, "text", reasoning_effort="high") == (400, "unsupported_parameter", "reasoning_effort")


@pytest.mark.parametrize(
    ("template", "effort", "kwargs", "expected"),
    [
        ("gptoss", "low", {}, (None, {"reasoning_effort": "low"})),
        ("gptoss", None, {"model_identity": "A loom."}, (None, {"model_identity": "A loom."})),
        ("gptoss", "none", {}, "reasoning_effort"),
        ("gptoss", "max", {}, "reasoning_effort"),
        ("mistral_medium_3_5", "high", {}, (None, {"reasoning_effort": "high"})),
        ("mistral_medium_3_5", None, {"enable_thinking": False}, (False, {})),
        ("qwen3_thinking_2507", None, {"enable_thinking": True}, (None, {})),
        ("qwen3_thinking_2507", None, {"enable_thinking": False}, "chat_template_kwargs.enable_thinking"),
        ("qwen3_thinking_2507", "low", {}, "reasoning_effort"),
        ("qwen3", "low", {"enable_thinking": False}, "reasoning_effort"),
        ("qwen3", None, {"enable_thinking": "no"}, "chat_template_kwargs.enable_thinking"),
        ("qwen3", None, {"colour": "red"}, "chat_template_kwargs.colour"),
        ("qwen3", None, {"tools": []}, "chat_template_kwargs.tools"),
    ],
)
def test_a_template_gets_only_the_options_that_it_reads(template, effort, kwargs, expected):
    """`expected` is the switch and the variables, or else the parameter that is refused."""
    renderer = Renderer(trl_template(template), {"bos_token": "<s>", "eos_token": "</s>"})
    try:
        outcome = template_options(effort, kwargs, renderer, has_reasoning=True)
    except ApiError as error:
        outcome = error.param
    assert outcome == expected


def test_calls_come_back_and_their_results_go_in(client, script, render):
    script.texts = [*THOUGHT, *call_text("weather", "Århus"), "\n", *call_text("time", "Oslo")]
    [choice] = chat(client, "qwen", tools=TOOLS).choices
    with client.chat.completions.stream(model="qwen", messages=QUESTION, tools=TOOLS) as stream:
        [streamed] = stream.get_final_completion().choices
    assert calls_in(choice.message) == calls_in(streamed.message) == [("weather", "Århus"), ("time", "Oslo")]
    assert (choice.finish_reason, streamed.finish_reason, choice.message.content) == ("tool_calls", "tool_calls", None)
    assert chat_chunks(client, "qwen", tools=TOOLS)[-1].choices[0].finish_reason == "tool_calls"
    assert set(script.prompts) == {render(QUESTION, tools=TOOLS)}

    calls = [{"name": "weather", "arguments": {"city": "Århus"}}, {"name": "time", "arguments": {"city": "Oslo"}}]
    calling = {"role": "assistant", "content": "", "reasoning_content": "It needs a tool.", "tool_calls": calls}
    results = [{"role": "tool", "content": text} for text in ("Rain.", "Noon.")]
    # Apps send back the client's own objects, and may send the results in any order.
    for returned, as_dict in product((choice.message, streamed.message), (False, True)):
        message = returned.model_dump() if as_dict else returned
        ids = [call.id for call in returned.tool_calls]
        assert len(set(ids)) == 2
        answered = [result | {"tool_call_id": call_id} for result, call_id in zip(results, ids, strict=True)]
        chat(client, "qwen", [*QUESTION, message, *reversed(answered)], tools=TOOLS)
        assert script.prompts[-1] == render([*QUESTION, calling, *results], tools=TOOLS)


def test_without_parallel_calls_an_answer_ends_at_its_first(client, script):
    script.texts = [call_text("weather", "Århus"), "\n", call_text("time", "Oslo"), "", RuntimeError("read too far")]
    for choice in chat(client, "qwen", tools=TOOLS, parallel_tool_calls=False, n=2).choices:
        assert (calls_in(choice.message), choice.finish_reason) == ([("weather", "Århus")], "tool_calls")


def test_a_call_that_is_cut_off_stays_content(client, script):
    script.texts, script.finish_reason = [call_text("time", "Oslo")[:30]], "length"
    [choice] = chat(client, "qwen", tools=TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls) == (script.texts[0], None)
    assert choice.finish_reason == "length"


@pytest.mark.parametrize("tool_choice", ["required", NAMED])
def test_a_required_call_is_begun_in_the_prompt(client, script, render, tool_choice):
    assert refusal(chat, client, "qwen", tools=TOOLS, tool_choice=tool_choice) == (500, "tool_use_failed", None)
    opening = script.prompts[0].removeprefix(render(QUESTION, tools=TOOLS))
    opening = opening[opening.index("<tool_call>") :]
    assert ("time" in opening) == (tool_choice == NAMED)

    script.texts = list(call_text("time", "Oslo").removeprefix(opening))
    [choice] = chat(client, "qwen", tools=TOOLS, tool_choice=tool_choice).choices
    assert (calls_in(choice.message), choice.message.content) == ([("time", "Oslo")], None)


def test_the_prompt_shows_only_the_tools_that_may_be_called(client, script, render):
    script.texts = [call_text("time", "Oslo")]
    assert chat(client, "qwen", tools=TOOLS, tool_choice="none").choices[0].message.content == script.texts[0]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    assert calls_in(chat(client, "qwen", tools=TOOLS, tool_choice=allowed).choices[0].message) == [("time", "Oslo")]
    assert script.prompts == [render(QUESTION), render(QUESTION, tools=TOOLS[1:])]

    script.texts = [call_text("weather", "Oslo")]
    assert refusal(chat, client, "qwen", tools=TOOLS, tool_choice=allowed) == (500, "tool_use_failed", None)
    assert calls_in(chat(client, "qwen", tools=TOOLS[1:]).choices[0].message) == [("weather", "Oslo")]


def test_a_strict_tool_gets_only_arguments_that_fit_its_schema(client, script):
    strict = [function("time", strict=True)]
    script.texts = [call_text("time", "Oslo")]
    assert calls_in(chat(client, "qwen", tools=strict).choices[0].message) == [("time", "Oslo")]
    script.texts = [call_text("time", 5)]
    assert refusal(chat, client, "qwen", tools=strict) == (500, "tool_use_failed", None)
    assert calls_in(chat(client, "qwen", tools=TOOLS).choices[0].message) == [("time", 5)]


def test_bad_tools_are_refused_by_name(client):
    def refused(model="qwen", **parameters):
        status, _, param = refusal(chat, client, model, **parameters)
        assert status == 400
        return param

    assert refused("text", tools=TOOLS) == "tools"  # its template would leave them out
    assert refused(tools=[{"type": "custom", "custom": {"name": "a"}}]) == "tools[0].type"
    assert refused(tools=[function("<|im_end|>")]) == "tools[0].function.name"
    assert refused(tools=TOOLS * 2) == "tools[2].function.name"
    assert refused(tools=[function("a", strict=True, parameters={"type": 5})]) == "tools[0].function.parameters"
    assert refused(tool_choice="required") == "tool_choice"
    for tool_choice in ("any", NAMED, {"type": "function"}, function("weather") | {"force": True}):
        assert refused(tools=TOOLS[:1], tool_choice=tool_choice) == "tool_choice"
    calling = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "time", "arguments": "{"}}]}
    assert refused(messages=[*QUESTION, calling]) == "messages[1]"
    calling["tool_calls"][0]["function"]["arguments"] = "{}"
    assert refused("text", messages=[*QUESTION, calling]) == "messages"


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def encoded(image, image_format="PNG"):
    file = io.BytesIO()
    image.save(file, image_format)
    return file.getvalue()


def showing(*urls, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def test_images_are_seen_as_generate_sees_them(client, home, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = homespun.load(home / "vision", device="cpu", images=True)
    scores = []
    for names in ("ab", "ba"):
        paths = [home / "data" / f"{name}.png" for name in names]
        expected = model.complete("What is it?", image=paths, temperature=0, max_tokens=4)
        messages = showing(*(data_url(path.read_bytes()) for path in paths))
        answer = chat(client, "vision", messages, temperature=0, max_tokens=4, logprobs=True)
        scores.append([entry.logprob for entry in answer.choices[0].logprobs.content])
        assert scores[-1] == pytest.approx(expected.logprobs, abs=1e-4)
        assert answer.usage.prompt_tokens == expected.prompt_tokens
    assert scores[0] != pytest.approx(scores[1], abs=1e-3)

    assert refusal(chat, client, "text", messages) == (400, "invalid_prompt", "messages")
    with client.chat.completions.create(model="vision", messages=messages, stream=True) as stream:
        next(stream)
    wait_until(lambda: not list(tmp_path.glob("homespun-images-*")))


def test_a_hang_up_that_removes_an_image_in_mid_step_fails_no_other_answer(client, server, home, monkeypatch):
    staying, leaving = (showing(data_url((home / "data" / f"{name}.png").read_bytes())) for name in "ab")
    options = {"model": "vision", "temperature": 0, "max_tokens": 4}
    expected = client.chat.completions.create(messages=staying, **options).choices[0].message.content
    step, load = ServedModel.step, images.load
    removed = []

    def only_together(self, answers, *arguments):
        if len(answers) == 2 or removed:
            step(self, answers, *arguments)

    def after_the_hang_up(path):
        if not removed:  # it is the first request's
            removed.append(path)
            first.close()
            wait_until(lambda: not os.path.exists(path))
        return load(path)

    monkeypatch.setattr(ServedModel, "step", only_together)
    first = client.chat.completions.create(messages=leaving, stream=True, **options)
    monkeypatch.setattr(images, "load", after_the_hang_up)
    assert client.chat.completions.create(messages=staying, **options).choices[0].message.content == expected
    assert removed and pool_of(server).requests == 0


def test_nothing_that_a_request_names_is_fetched_or_opened(client, script, home):
    path = home / "data" / "a.png"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        for named in (url, str(path), path.as_uri(), "data/a.png"):
            refused = refusal(chat, client, "vision", showing(named))
            assert refused == (400, "unsupported_parameter", "messages[0].content[0].image_url.url")
        script.texts = [call_text("time", "Oslo")]
        assert refusal(chat, client, "qwen", tools=[function("time", strict=True, parameters={"$ref": url})])[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()

    # These are the ways in which a row of training data names its images.
    assert refusal(chat, client, "vision", images=[str(path)]) == (400, "unknown_parameter", "images")
    part = {"type": "image", "image": str(path)}
    assert refusal(chat, client, "vision", [{"role": "user", "content": [part]}])[2] == "messages[0].content[0].type"
    chat(client, "vision", showing(text=f"<image>{path}"))
    assert f"<image>{path}" in script.prompts[-1]


def test_a_bad_image_is_refused(client, home):
    whole = (home / "data" / "a.png").read_bytes()
    huge = encoded(Image.new("1", (8001, 8000)))
    for url, reason in {
        "data:image/png;base64,!": "base64",
        data_url(b"%!PS-Adobe-3.0 EPSF-3.0"): "format",
        data_url(whole[: len(whole) // 2]): "truncated",
        data_url(huge): "64,000,000 pixels",
    }.items():
        with pytest.raises(openai.BadRequestError, match=reason) as caught:
            chat(client, "vision", showing(url))
        assert (caught.value.code, caught.value.param) == ("invalid_image", "messages[0].content[0].image_url")
    assert refusal(chat, client, "vision", showing(*[data_url(whole)] * 65)) == (400, "invalid_value", "messages")


def test_an_image_in_low_detail_is_made_small():
    url = data_url(encoded(Image.new("RGB", (1024, 600)), "JPEG"))
    decoded = decode_images([("image", ImageUrl(url=url, detail=detail)) for detail in ("low", "high")])
    assert [Image.open(io.BytesIO(content)).size for content in decoded] == [(512, 300), (1024, 600)]


def _places(value):
    """Every container inside a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@pytest.mark.slow
def test_no_value_in_any_place_makes_the_server_fail(client, script, home):
    calling = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "time", "arguments": "{}"}}]}
    sampling = {"seed": 1, "top_k": 2, "max_tokens": 1, "stop": ["a"], "logit_bias": {"5": 1}}
    with_tools = {
        "model": "qwen",
        "messages": [*copy.deepcopy(QUESTION), calling, {"role": "tool", "content": "12", "tool_call_id": "a"}],
        "tools": [function("time", strict=True)],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [copy.deepcopy(NAMED)]}},
        "chat_template_kwargs": {"enable_thinking": True},
    }
    with_image = {"model": "vision", "messages": showing(data_url((home / "data" / "c.png").read_bytes()))}
    text = {"model": "text", "prompt": [[1], "a"], "echo": True, **sampling}
    for path, body in (("/chat/completions", with_tools), ("/chat/completions", with_image), ("/completions", text)):
        client.post(path, body=body, cast_to=object)
        for container, key in _places(body):
            original = container[key]
            for container[key] in (None, True, -1, 10**30, 1e300, "", "\0/../é", [], [[]], {}, {"type": []}):
                with contextlib.suppress(openai.BadRequestError, openai.NotFoundError):
                    client.post(path, body=body, cast_to=object)
            container[key] = original


@pytest.mark.slow
def test_a_run_that_was_taught_to_reason_and_call_does_both():
    write_model("base", trl_template("qwen3"), max_position_embeddings=2048)
    tools = [function("time")]
    call = {"function": {"name": "time", "arguments": {"city": "Oslo"}}}
    calling = {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]}
    result = {"role": "tool", "content": "12"}
    answer = {"role": "assistant", "content": "Noon.", "reasoning_content": "So."}
    hurried = [{"role": "user", "content": "Now!"}]  # a required call comes without reasoning, so that is taught too
    chats = [[*QUESTION, calling, result, answer], [*hurried, calling | {"reasoning_content": ""}]]
    write_rows("calls.jsonl", [{"messages": messages, "tools": tools} for messages in chats])
    tune("caller", data="calls.jsonl", method="full", steps=150, batch_size=2, seq_len=1024, lr=0.01, eval_every=0)

    with serving() as server, client_of(server) as client:
        options = {"tools": tools, "temperature": 0, "max_tokens": 200}
        [first] = chat(client, "caller", **options).choices
        assert (first.message.reasoning_content, calls_in(first.message)) == ("Ask.", [("time", "Oslo")])
        messages = [*QUESTION, first.message, result | {"tool_call_id": first.message.tool_calls[0].id}]
        [second] = chat(client, "caller", messages, **options).choices
        assert (second.message.reasoning_content, second.message.content) == ("So.", "Noon.")
        assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
        [forced] = chat(client, "caller", hurried, tool_choice=NAMED, **options).choices
        assert calls_in(forced.message) == [("time", "Oslo")]
