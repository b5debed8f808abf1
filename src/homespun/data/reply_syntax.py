"""How a model marks the parts of its reply, as worked out from what its chat template writes for small chats.

transformers has a parser too, but it needs a `response_template` that is written by hand for each model, which a
template of the user's own does not have.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from homespun.data import call_probing
from homespun.data.call_conventions import (
    TOOL_PLACEMENTS,
    Convention,
    find_convention,
    with_calls_in_content,
)
from homespun.data.call_probing import CALL, NAME, OTHER_CALL, OTHER_NAME, SCHEMA
from homespun.data.call_syntax import NAME_CHARACTER, CallSyntax, JsonCall, ToolCall
from homespun.data.channels import Channels, find_channels
from homespun.data.chat_renderer import QUESTION
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat, Message
from homespun.data.reasoning import REASONING, THINK_TAGS, ThoughtMarks, final_start_mark
from homespun.data.text_stream import Malformed
from homespun.data.tool_defaults import AddDefault, needed_defaults, with_defaults
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError

ANSWER, THOUGHT = "probe_answer", "probe_thought"
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": SCHEMA}}
    for name in (NAME, OTHER_NAME)
]


@dataclass(frozen=True)
class CallOpening:
    """The start of the template's reply for a call to the probe's tool, whose name is NAME."""

    prompt: str = ""  # after which it wrote that
    empty_thought: str = ""
    text: str = ""  # as far as the arguments


@dataclass(frozen=True)
class ReplySyntax:
    # Where a template has no place for reasoning, training puts it between <think> tags.
    marks: ThoughtMarks = THINK_TAGS
    has_reasoning: bool = False
    channels: Channels | None = None
    answer_start: str = ""  # what the template writes around an answer's text, such as <|START_RESPONSE|>
    answer_end: str = ""
    calls: tuple[CallSyntax, ...] = ()  # the template's own, and any other that such models are known to write
    example_calls: str = ""  # text with every marker of a call in it
    opening: CallOpening = CallOpening()
    tools_problem: str | None = "has no place for tools"
    convention: Convention | None = None  # for a template that leaves out calls
    place_tools: Callable[[Chat], Chat] | None = None  # for one that does not read `tools`
    tool_defaults: tuple[AddDefault, ...] = ()

    @property
    def has_tools(self) -> bool:
        """Whether the model can be shown tools, and its calls can be read."""
        return self.tools_problem is None

    def require_tools(self) -> None:
        if self.tools_problem:
            raise InputError(f"This model's chat template {self.tools_problem}. Leave out `tools`.")

    def adapt(self, chat: Chat) -> Chat:
        """The chat with its tools and calls where the template will not leave them out. Escape it first."""
        if chat.tools:
            chat = chat._replace(tools=[with_defaults(tool, self.tool_defaults) for tool in chat.tools])
        if self.place_tools and chat.tools:
            chat = self.place_tools(chat)
        if self.convention:
            chat = chat._replace(messages=[with_calls_in_content(one, self.convention) for one in chat.messages])
        return chat

    def call_opening(self, prompt: str, name: str | None = None) -> str:
        """The text to put after `prompt` so that the model goes on with a call: to any tool, or to this one."""
        self.require_tools()
        text = self.opening.text
        if name is None:
            text = text.partition(NAME)[0].rstrip(" ")
        elif NAME not in text:
            raise InputError("This model names a tool after its arguments, so it cannot be made to call a given one.")
        elif name and all(map(NAME_CHARACTER.match, name)):
            text = text.replace(NAME, name)
        else:
            raise InputError(f"{name!r:.80} cannot be a tool's name. Use letters, digits, `_` and `-`.")

        if _thought_state(prompt, self.marks) == _thought_state(self.opening.prompt, self.marks):
            return self.opening.empty_thought + text
        return self.marks.end + text if self.marks.is_open(prompt) else text

    def needs(self, token: str) -> bool:
        """Whether a reply could not be parsed without this special token."""
        return any(token in text for text in (*self.marks, self.example_calls))


_known: WeakKeyDictionary[ChatTemplate, ReplySyntax] = WeakKeyDictionary()


def reply_syntax(template: ChatTemplate) -> ReplySyntax:
    if template not in _known:
        syntax = _probe_answers(template)
        with contextlib.suppress(InputError):  # the template for tools is another one, which does not work
            syntax = _probe_tools(template, syntax)
        _known[template] = syntax
    return _known[template]


def _probe_answers(template: ChatTemplate) -> ReplySyntax:
    renderer = template.replies_for(Chat([QUESTION])).renderer
    syntax = ReplySyntax(renderer.marks or THINK_TAGS, has_reasoning=renderer.marks is not None)

    with_thought = _write(template, {"content": ANSWER, REASONING: THOUGHT})
    before_thought, _, rest = with_thought.reply.partition(THOUGHT)
    if channels := find_channels(before_thought):
        return replace(syntax, channels=channels, has_reasoning=True)
    start = before_thought.lstrip() or final_start_mark(with_thought.prompt)
    end = rest.partition(ANSWER)[0]
    if renderer.marks is None and renderer.reasoning_key and start and ANSWER in rest and end.strip():
        syntax = ReplySyntax(ThoughtMarks(start, end), has_reasoning=True)

    before, _, after = _write(template, {"content": ANSWER}).reply.partition(ANSWER)
    return replace(syntax, answer_start=syntax.marks.without_empty_thought(before), answer_end=after.strip())


def _probe_tools(template: ChatTemplate, syntax: ReplySyntax) -> ReplySyntax:
    """Calls are read even where tools are not listed, as a run's system prompt may have done that."""
    question = Chat([QUESTION], TOOLS)
    renderer = template.replies_for(question).renderer
    for place_tools in (None, *TOOL_PLACEMENTS):
        prompt = renderer.try_render(place_tools(question) if place_tools else question, add_generation_prompt=True)
        if NAME in prompt:
            syntax = replace(syntax, place_tools=place_tools)
            break
    lists_tools = NAME in prompt

    def can_render(tools: list[dict[str, Any]]) -> bool:
        return bool(renderer.try_render(syntax.adapt(Chat([QUESTION], tools)), add_generation_prompt=True))

    if lists_tools:
        syntax = replace(syntax, tool_defaults=needed_defaults(can_render))

    def write(calls: Sequence[ToolCall], content: str = "") -> Written:
        tool_calls = [call_probing.in_openai_form(call) for call in calls]
        return _write(template, {"content": content, "tool_calls": tool_calls}, syntax, lists_tools)

    if lists_tools and not write([CALL]).reply:
        syntax = replace(syntax, convention=find_convention(prompt, template.tokenizer))
    written = write([CALL])
    try:
        own = call_probing.probe_calls(lambda calls: _calls_of(write(calls).reply, syntax), bool(syntax.channels))
    except Malformed:
        problem = "writes tool calls in a way that cannot be read back" if written.reply else "cannot write a tool call"
        return replace(syntax, tools_problem=problem) if lists_tools else syntax

    writes_text_first = NAME in write([CALL], ANSWER).reply.partition(ANSWER)[2]
    own = replace(own, trailers=(written.last_token,), follows_text=own.is_marked or writes_text_first)
    text = syntax.marks.without_empty_thought(written.reply)
    empty_thought = written.reply.removesuffix(text)
    return replace(
        syntax,
        calls=_with_variants(own, template),
        example_calls=written.reply + write([CALL, OTHER_CALL]).reply,
        opening=CallOpening(written.prompt, empty_thought, call_probing.text_before_arguments(text, own)),
        tools_problem=None if lists_tools else "does not show tools to the model",
    )


def _with_variants(own: CallSyntax, template: ChatTemplate) -> tuple[CallSyntax, ...]:
    """What published models write, though their templates do not."""
    if own.closing == "<|/tool_call|>":  # Phi-4-mini
        return own, replace(own, opening="functools", closing="", follows_text=False)
    is_bare_json = not own.opening and isinstance(own.call, JsonCall)
    if is_bare_json and "<|python_tag|>" in template.tokenizer.specials:  # Llama 3
        bare = replace(own, trailers=(*own.trailers, ";"))
        return replace(bare, opening="<|python_tag|>", follows_text=True), bare
    return (own,)


@dataclass(frozen=True)
class Written:
    prompt: str = ""
    reply: str = ""  # without its last token, which is meant as the stop
    last_token: str = ""


def _write(template: ChatTemplate, answer: Message, syntax: ReplySyntax | None = None, tools: bool = False) -> Written:
    """What training would teach for this answer. It is empty if training would drop the row."""
    chat = Chat([QUESTION, {"role": "assistant"} | answer], TOOLS if tools else None)
    if syntax:
        chat = syntax.adapt(chat)
    replies = template.replies_for(chat)
    try:
        exchange = replies.exchange(chat)
    except UnusableRow:
        return Written()
    endings = [token for token in (replies.stops.token, *template.tokenizer.specials) if exchange.reply.endswith(token)]
    last_token = max(endings, key=len, default="")
    return Written(exchange.prompt, exchange.reply.removesuffix(last_token), last_token)


def _calls_of(reply: str, syntax: ReplySyntax) -> str:
    """The part of a reply that is left for `CallSyntax.read`."""
    if syntax.channels:
        body = re.split("|".join(map(re.escape, syntax.channels.header_ends)), reply)[-1]
        return re.split("|".join(map(re.escape, syntax.channels.message_ends)), body)[0]
    text = syntax.marks.without_empty_thought(reply).removeprefix(syntax.answer_start)
    return text.rstrip().removesuffix(syntax.answer_end)


def _thought_state(prompt: str, marks: ThoughtMarks) -> tuple[bool, bool]:
    return marks.is_open(prompt), marks.is_closed(prompt)
