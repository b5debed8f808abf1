"""/v1/chat/completions: from messages to a prompt, and from the tokens to reasoning, content and tool calls."""

import asyncio
import json
import secrets
import string
from contextlib import ExitStack
from typing import NamedTuple

from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.data.reply_parser import Content, Reasoning, ReplyParser, ToolCall
from homespun.data.reply_syntax import ReplySyntax, reply_syntax
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.serving.openai_api.errors import unsupported
from homespun.serving.openai_api.images import decode_images, image_files
from homespun.serving.openai_api.logprobs import TokenBytes, chat_logprobs
from homespun.serving.openai_api.messages import image_urls, read_messages
from homespun.serving.openai_api.parameters import ChatRequest
from homespun.serving.openai_api.responses import Generation, Kind, PromptAnswers
from homespun.serving.openai_api.template_options import template_options
from homespun.serving.openai_api.tools import ToolRules, failed_call, tool_rules
from homespun.serving.openai_api.validation import validate
from homespun.serving.openai_api.wire import Json
from homespun.serving.pool import ModelPool, Piece
from homespun.serving.refusals import BadPrompt

CHAT_COMPLETION = Kind("chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")

# A call's id comes back with its result, and Mistral's templates take only ids of nine letters and digits.
CALL_ID_LENGTH = 9


class ChatPrompt(NamedTuple):
    chat: Chat
    thinking: bool | None
    call_opening: str  # the start of a required call, which the prompt ends with
    syntax: ReplySyntax


async def start_chat(pool: ModelPool, body: Json, resources: ExitStack) -> Generation:
    request, chat, rules, images = await asyncio.to_thread(_read_request, body)
    prompter = await pool.prompter(request.model)
    prompt = await asyncio.to_thread(_fit_to_template, request, chat, rules, prompter.template)

    stream = await pool.generate(
        request.model,
        prompt.chat._replace(images=resources.enter_context(image_files(images))),
        request.samplers(request.max_completion_tokens or request.max_tokens),
        thinking=prompt.thinking,
        top_logprobs=request.top_logprobs if request.logprobs else None,
        answer_start=prompt.call_opening,
    )
    resources.enter_context(stream)

    token_bytes = TokenBytes(prompter.tokenizer) if request.logprobs else None
    choices = [
        ChatChoice(index, ReplyParser(prompt.syntax, chat.tools, prompt.call_opening), rules, token_bytes)
        for index in range(request.n)
    ]
    return Generation(request, CHAT_COMPLETION, [PromptAnswers(stream, choices)])


def _read_request(body: Json) -> tuple[ChatRequest, Chat, ToolRules, list[bytes]]:
    """All that can be checked without the model."""
    request = validate(ChatRequest, body)
    request.check()
    rules = tool_rules(request.tools, request.tool_choice, request.parallel_tool_calls)
    chat = Chat(read_messages(request.messages), tools=rules.offered or None)
    return request, chat, rules, decode_images(list(image_urls(request.messages)))


def _fit_to_template(request: ChatRequest, chat: Chat, rules: ToolRules, template: ChatTemplate) -> ChatPrompt:
    syntax = reply_syntax(template)
    if chat.tools:
        try:
            syntax.require_tools()
        except InputError as error:
            raise unsupported("tools", str(error)) from None
    if not syntax.calls and any(message.tool_calls for message in request.messages):
        raise unsupported("messages", "they have tool calls, and this model's chat template has no place for those.")

    renderer = template.replies_for(chat).renderer
    options = template_options(request.reasoning_effort, request.chat_template_kwargs, renderer, syntax.has_reasoning)
    chat = chat._replace(template_kwargs=options.variables or None)
    if not rules.requires_call:
        return ChatPrompt(chat, options.thinking, "", syntax)
    try:
        prompt_text = template.render_prompt(syntax.adapt(chat), options.thinking)
    except UnusableRow as error:
        raise BadPrompt(f"The prompt cannot be used: {error}.") from None
    try:
        return ChatPrompt(chat, options.thinking, syntax.call_opening(prompt_text, rules.named), syntax)
    except InputError as error:
        raise unsupported("tool_choice", str(error)) from None


class ChatChoice:
    """One answer, as the deltas of a stream and as a whole message. Without `token_bytes` it has no `logprobs`."""

    def __init__(self, index: int, parser: ReplyParser, rules: ToolRules, token_bytes: TokenBytes | None) -> None:
        self.finish_reason: str | None = None
        self.tokens = 0
        self.reasoning_tokens = 0
        self._index = index
        self._parser = parser
        self._rules = rules
        self._token_bytes = token_bytes
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []

    def start(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def add(self, piece: Piece) -> list[Json]:
        parts = self._parser.add(piece.text)
        self.tokens += 1
        self.reasoning_tokens += self._parser.is_reasoning
        if piece.finish_reason:
            parts += self._parser.finish()
        chunks = [self._chunk(self._take(part)) for part in parts if not self._has_its_one_call]

        if self._token_bytes and (logprobs := chat_logprobs(piece, self._token_bytes)):
            self._logprobs += logprobs
            chunks = chunks or [self._chunk({})]
            chunks[0]["logprobs"] = {"content": logprobs, "refusal": None}

        self.finish_reason = self._finish_reason(piece)
        if self.finish_reason:
            chunks.append(self._chunk({}) | {"finish_reason": self.finish_reason})
        return chunks

    def whole(self) -> Json:
        content = "".join(self._content)
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if self._reasoning:
            message |= _reasoning_fields("".join(self._reasoning))
        if self._calls:
            message |= {"content": content or None, "tool_calls": self._calls}
        logprobs = {"content": self._logprobs, "refusal": None} if self._token_bytes else None
        return {"index": self._index, "message": message, "logprobs": logprobs, "finish_reason": self.finish_reason}

    @property
    def _has_its_one_call(self) -> bool:
        return self._rules.single_call and bool(self._calls)

    def _take(self, part: Reasoning | Content | ToolCall) -> Json:
        """Add a part to the message, and return its delta."""
        if isinstance(part, Reasoning):
            self._reasoning.append(part.text)
            return _reasoning_fields(part.text)
        if isinstance(part, Content):
            self._content.append(part.text)
            return {"content": part.text}
        self._rules.check_call(part)
        function = {"name": part.name, "arguments": json.dumps(part.arguments, ensure_ascii=False)}
        call = {"id": _new_call_id(), "type": "function", "function": function}
        self._calls.append(call)
        return {"tool_calls": [{"index": len(self._calls) - 1} | call]}

    def _finish_reason(self, piece: Piece) -> str | None:
        if self._has_its_one_call or (self._calls and piece.finish_reason == "stop"):
            return "tool_calls"
        if self._rules.requires_call and piece.finish_reason == "stop":
            written = "".join(self._content)
            raise failed_call(f"`tool_choice` requires a call, but the model's is malformed: {written!r:.300}")
        return piece.finish_reason

    def _chunk(self, delta: Json) -> Json:
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}


def _reasoning_fields(text: str) -> Json:
    """OpenAI has no such field. Some clients read DeepSeek's name for it, and others OpenRouter's."""
    return {"reasoning_content": text, "reasoning": text}


def _new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
