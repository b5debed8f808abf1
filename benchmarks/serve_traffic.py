"""Requests for `serve.py`, and for the test of the server's memory: good ones, hang-ups and bad ones.

They go through http.client, which takes little of the processor that it shares with the server.
"""

import contextlib
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

CLIENTS = 8
CHAT = "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}


def chat(model, question, **options):
    return {"model": model, "messages": [{"role": "user", "content": question}]} | options


def connect(url):
    return contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=600))


def expect(status, response):
    if response.status != status:
        raise RuntimeError(f"Expected status {status}, but got {response.status}: {response.read()[:500]!r}")
    return response


def post(url, path, body, status=200):
    with connect(url) as connection:
        connection.request("POST", path, body if isinstance(body, str) else json.dumps(body), JSON)
        return expect(status, connection.getresponse()).read().decode()


def stream_answer(url, request):
    """The text of a streamed answer, and its number of tokens."""
    events = post(url, CHAT, request | {"stream": True, "stream_options": {"include_usage": True}})
    *chunks, usage = [json.loads(line[len("data: ") :]) for line in events.split("\n") if line.startswith("data: {")]
    if "error" in usage:
        raise RuntimeError(usage["error"]["message"])
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    return text, usage["usage"]["completion_tokens"]


@dataclass
class MixedTraffic:
    """Each kind of request is a method, which fails unless it gets the status that it should."""

    url: str
    models: list[str]
    context: int  # in tokens
    max_tokens: int

    def send(self, numbers):
        """One request for each number, which decides its kind, its model and its prompt."""
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(self._send_one, numbers))

    def _send_one(self, number):
        good = [self.whole, self.streamed, self.completion]
        hang_ups = [self.leaves_in_mid_stream, self.leaves_before_the_answer, self.leaves_in_mid_body]
        bad = [self.malformed, self.unknown_model, self.unknown_parameter, self.overlong_prompt, self.oversized_body]
        kinds = [*good, *good, *good, *hang_ups, *bad, self.page]
        rng = random.Random(number)
        # No two prompts are equal, so whatever is kept for each one shows as growth.
        question = f"Weaver {number} asks: " + "which wool, " * rng.randrange(6) + "and why?"
        request = chat(rng.choice(self.models), question, max_tokens=rng.randint(1, self.max_tokens), seed=number)
        kinds[number % len(kinds)](request)

    def whole(self, request):
        post(self.url, CHAT, request | {"logprobs": True, "top_logprobs": 2})

    def streamed(self, request):
        stream_answer(self.url, request | {"stop": ["wool"]})

    def completion(self, request):
        prompt = request.pop("messages")[0]["content"]
        post(self.url, "/v1/completions", request | {"prompt": prompt, "n": 2})

    def leaves_in_mid_stream(self, request):
        with connect(self.url) as connection:
            connection.request("POST", CHAT, json.dumps(request | {"max_tokens": None, "stream": True}), JSON)
            with expect(200, connection.getresponse()) as response:
                for _ in range(3):  # the role, a blank line, and the first token
                    response.readline()

    def leaves_before_the_answer(self, request):
        with connect(self.url) as connection:
            connection.request("POST", CHAT, json.dumps(request | {"max_tokens": None}), JSON)

    def leaves_in_mid_body(self, request):
        with connect(self.url) as connection:
            connection.request("POST", CHAT, " " * 100_000, JSON | {"Content-Length": "200000"})

    def malformed(self, request):
        post(self.url, CHAT, json.dumps(request)[:-1], status=400)

    def unknown_model(self, request):
        post(self.url, CHAT, request | {"model": f"model-{request['seed']}"}, status=404)

    def unknown_parameter(self, request):
        post(self.url, CHAT, request | {f"option_{request['seed']}": 1}, status=400)

    def overlong_prompt(self, request):
        post(self.url, CHAT, chat(request["model"], f"{request['seed']}" + " wool" * self.context), status=400)

    def oversized_body(self, request):
        with connect(self.url) as connection:
            connection.request("POST", CHAT, " " * 100_000, JSON | {"Content-Length": str(10**9)})
            expect(413, connection.getresponse()).read()

    def page(self, request):
        with connect(self.url) as connection:
            connection.request("GET", "/api/runs")
            expect(200, connection.getresponse()).read()
