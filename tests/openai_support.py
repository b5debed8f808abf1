"""Calling /v1 with the official client, checking what comes back against its types, and scripting the answers."""

import json
from importlib.util import find_spec
from pathlib import Path

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving_support import pool_of

from homespun.backends.sampling import Sampled
from homespun.serving.pool import Piece

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
QUESTION = [{"role": "user", "content": "Who cards the wool?"}]


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def function(name, **more):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "parameters": schema} | more}


def chat(client, model="tuned", messages=QUESTION, **parameters):
    """The client itself takes any JSON for a response, so this validates it."""
    response = client.chat.completions.with_raw_response.create(model=model, messages=messages, extra_body=parameters)
    return ChatCompletion.model_validate_json(response.text, strict=True)


def complete(client, prompt="The weaver", model="tuned", **parameters):
    response = client.completions.with_raw_response.create(model=model, prompt=prompt, extra_body=parameters)
    return Completion.model_validate_json(response.text, strict=True)


def chat_chunks(client, model="tuned", messages=QUESTION, **parameters):
    create = client.chat.completions.with_streaming_response.create
    with create(model=model, messages=messages, stream=True, extra_body=parameters) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, last = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert last == "[DONE]"
    return [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]


def refusal(call, *arguments, **parameters):
    """The status, `code` and `param` of the error that a call ends with."""
    with pytest.raises(openai.APIStatusError) as caught:
        call(*arguments, **parameters)
    error = caught.value
    assert set(json.loads(error.response.text)["error"]) == {"message", "type", "param", "code"}
    return error.status_code, error.code, error.param


class Script:
    """The server's pool still checks and tokenizes each prompt, but answers with `texts`: a token for each.

    An exception among them is raised in its turn. `prompts` gains the text of each prompt.
    """

    def __init__(self, server, monkeypatch):
        self.texts = ["Yes."]
        self.finish_reason = "stop"
        self.prompts = []
        pool = pool_of(server)
        generate = pool.generate

        async def scripted(name, prompt, samplers, **options):
            tokenizer = (await pool.prompter(name)).tokenizer
            with await generate(name, prompt, samplers, **options) as real:
                self.prompts.append(tokenizer.decode(real.prompt_ids, special=True))
            return _ScriptedStream(self, real.prompt_tokens, len(samplers))

        monkeypatch.setattr(pool, "generate", scripted)


class _ScriptedStream:
    def __init__(self, script, prompt_tokens, answers):
        self.prompt_tokens = prompt_tokens
        self._script = script
        self._wanted = list(range(answers))

    async def __aiter__(self):
        for position, text in enumerate(self._script.texts, 1):
            finish_reason = self._script.finish_reason if position == len(self._script.texts) else None
            for index in list(self._wanted):
                if isinstance(text, Exception):
                    raise text
                yield Piece(index, text, Sampled(0, -1.0), finish_reason)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def cancel(self, index):
        self._wanted.remove(index)
