"""Formats in which a reply is a series of messages, each with a header that says what it holds."""

import re
from typing import NamedTuple


class Channels(NamedTuple):
    header_ends: tuple[str, ...]
    message_ends: tuple[str, ...]
    reasoning: re.Pattern[str]  # found in the header of a thought
    recipient: re.Pattern[str]  # found in the header of a call, with the tool's name as its group


KNOWN_CHANNELS = (
    # gpt-oss: <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.
    Channels(
        header_ends=("<|message|>",),
        message_ends=("<|end|>", "<|call|>", "<|return|>"),
        reasoning=re.compile(r"<\|channel\|>analysis"),
        recipient=re.compile(r"to=(?:functions\.)?([\w./-]+)"),
    ),
    # Muse: to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.
    Channels(
        header_ends=("<|message|>",),
        message_ends=("<|eom|>", "<|eot|>"),
        reasoning=re.compile(r"to=self<"),
        recipient=re.compile(r"to=(?!(?:self|user|commentary)<)([\w./-]+)"),
    ),
    # Inkling: <|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes.<|end_message|>
    Channels(
        header_ends=("<|content_text|>", "<|content_thinking|>", "<|content_invoke_tool_json|>"),
        message_ends=("<|end_message|>",),
        reasoning=re.compile(r"<\|content_thinking\|>"),
        recipient=re.compile(r"([\w./-]+)<\|content_invoke_tool_json\|>"),
    ),
)

MAX_HEADER_LENGTH = 200  # a model that has written this much without ending a header is not writing one
HEADER_WORDS = re.compile(r"<\|\w+\|>|assistant|analysis|commentary|final|to=(?:self|user)?|\s")


def find_channels(before_thought: str) -> Channels | None:
    """From the text that a template writes before an answer's reasoning."""
    for channels in KNOWN_CHANNELS:
        if before_thought.endswith(channels.header_ends) and channels.reasoning.search(before_thought):
            return channels
    return None
