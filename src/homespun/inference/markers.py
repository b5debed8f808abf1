"""Which special tokens are shown in generated text. Without its markers, reasoning would run into the answer."""

import re
from collections.abc import Sequence

from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.data.reasoning import final_start_mark
from homespun.data.reply_syntax import reply_syntax
from homespun.data.tokenizer import CONFIG_ROLES, Tokenizer
from homespun.data.unusable import UnusableRow

REASONING_MARKER = re.compile("think|thought|reason|channel|inner", re.IGNORECASE)
PROMPT_END_TOKENS = 32  # enough to spell out a marker byte by byte

PLAIN_CHAT = Chat([{"role": role, "content": "?"} for role in ("user", "assistant", "user")])


def reasoning_markers(tokenizer: Tokenizer) -> set[int]:
    return {token_id for token, token_id in tokenizer.specials.items() if REASONING_MARKER.search(token)}


def answer_markers(template: ChatTemplate) -> set[int]:
    """All the special tokens, such as those around reasoning and tool calls, but those that frame every message."""
    tokenizer = template.tokenizer
    try:
        framing = set(template.encode_prompt(PLAIN_CHAT))
    except UnusableRow:
        framing = set()
    syntax = reply_syntax(template)
    if syntax.channels or framing & reasoning_markers(tokenizer):
        # In such a format, as in gpt-oss's channels, the framing is what tells the reasoning from the answer.
        framing = set()
    # A default system prompt may spell out how to call a tool.
    framing -= {token_id for token, token_id in tokenizer.specials.items() if syntax.needs(token)}
    roles = [tokenizer.config.get(f"{role}_token") for role in CONFIG_ROLES]
    return {token_id for token, token_id in tokenizer.specials.items() if token not in roles} - framing


def opened_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """The marker that some templates end a prompt with, so that the model writes only the one that closes it."""
    return final_start_mark(tokenizer.decode(prompt[-PROMPT_END_TOKENS:], special=True))
