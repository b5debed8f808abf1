"""/v1/completions: continuing texts or token ids, with no chat template."""

import asyncio
from contextlib import ExitStack

from homespun.serving.openai_api.logprobs import CompletionLogprobs, TokenBytes
from homespun.serving.openai_api.parameters import CompletionRequest
from homespun.serving.openai_api.responses import Generation, Kind, PromptAnswers
from homespun.serving.openai_api.validation import validate
from homespun.serving.openai_api.wire import Json
from homespun.serving.pool import ModelPool, Piece

COMPLETION = Kind("cmpl", whole="text_completion", chunk="text_completion")


async def start_completion(pool: ModelPool, body: Json, resources: ExitStack) -> Generation:
    """If the pool refuses one of the prompts, `resources` ends those that it has accepted."""
    request = await asyncio.to_thread(validate, CompletionRequest, body)
    request.check()
    tokenizer = (await pool.prompter(request.model)).tokenizer
    token_bytes = None if request.logprobs is None else TokenBytes(tokenizer)
    samplers = request.samplers(request.max_tokens)

    prompts = []
    for number, prompt in enumerate(request.prompt):
        stream = await pool.generate(request.model, prompt, samplers, top_logprobs=request.logprobs)
        resources.enter_context(stream)
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, special=True)
        choices = []
        for index in range(number * request.n, (number + 1) * request.n):
            logprobs = CompletionLogprobs(token_bytes, len(text)) if token_bytes else None
            choices.append(TextChoice(index, text if request.echo else "", logprobs))
        prompts.append(PromptAnswers(stream, choices))
    return Generation(request, COMPLETION, prompts)


class TextChoice:
    """One continuation, as the chunks of a stream and as a whole. It begins with `echo`."""

    def __init__(self, index: int, echo: str, logprobs: CompletionLogprobs | None) -> None:
        self.finish_reason: str | None = None
        self.tokens = 0
        self.reasoning_tokens = 0  # a text is not searched for any
        self._index = index
        self._echo = echo
        self._logprobs = logprobs
        self._texts: list[str] = []

    def start(self) -> list[Json]:
        return [self._entry(self._echo, None)] if self._echo else []

    def add(self, piece: Piece) -> list[Json]:
        self.tokens += 1
        self.finish_reason = piece.finish_reason
        self._texts.append(piece.text)
        logprobs = self._logprobs.add(piece) if self._logprobs else None
        return [self._entry(piece.text, logprobs)] if piece.text or logprobs or self.finish_reason else []

    def whole(self) -> Json:
        return self._entry(self._echo + "".join(self._texts), self._logprobs.whole if self._logprobs else None)

    def _entry(self, text: str, logprobs: Json | None) -> Json:
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": self.finish_reason}
