"""Rows that hold a pair of a chosen and a rejected answer.

Each answer becomes a chat in which all that comes before it is context. A malformed row raises ValueError.
"""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from homespun.data.cells import Fields, as_list, cell_text, first_filled, is_boolean, is_empty
from homespun.data.formats import (
    ANSWER_KEYS,
    MESSAGES_KEYS,
    PROMPT_KEYS,
    Chat,
    Message,
    chat_columns,
    find_format,
    image_paths,
    is_answer,
    messages_in,
    read_chat,
)
from homespun.data.messages import REASONING_KEYS, read_message
from homespun.data.unusable import UnusableRow

SPELLINGS = ("{}", "{}_response", "response_{}", "{}_answer", "{}_completion", "{}_output", "{}_messages")
CHOSEN_KEYS = tuple(spelling.format("chosen") for spelling in SPELLINGS)
REJECTED_KEYS = tuple(spelling.format("rejected") for spelling in SPELLINGS)
PAIR_KEYS = frozenset((*CHOSEN_KEYS, *REJECTED_KEYS))
SIDE_REASONING_KEYS = ("chosen_reasoning", "rejected_reasoning")

NO_PROMPT = "the pair has no prompt (name its column with --columns prompt=NAME)"
# Anthropic's HH-RLHF keeps a whole dialogue in one string.
TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


class _Sides(NamedTuple):
    """A pair's row once with each answer, in one of the formats of chats."""

    chosen: Fields
    rejected: Fields
    columns: set[str]  # those of the row that were moved to other keys


def is_pair(fields: Fields, columns: Mapping[str, str]) -> bool:
    """`fields` is a row under Homespun's names, and `columns` the setting by which it was renamed."""
    if "chosen" in columns or "rejected" in columns:
        return True
    # Whoever gives one side of the pairs another role in `columns` has said which answers to use.
    if PAIR_KEYS.isdisjoint(fields) or "text" in columns or not PAIR_KEYS.isdisjoint(columns.values()):
        return False
    if any(_holds_answer(fields.get(key)) for key in PAIR_KEYS):
        return True
    has_both = all(fields.keys() & names for names in (CHOSEN_KEYS, REJECTED_KEYS))
    return has_both and find_format(fields) is None and "text" not in fields


def read_pair(fields: Fields) -> Pair:
    """The prompt is all that the two chats share. Raises UnusableRow if there is nothing to prefer."""
    if not fields.keys() & REJECTED_KEYS:
        advice = " (--objective sft trains on the chosen answers alone)" if fields.keys() & CHOSEN_KEYS else ""
        raise ValueError(_lacks_a_side(fields) + advice)
    sides = _sides(fields)
    chosen, rejected = read_chat(sides.chosen), read_chat(sides.rejected)
    if not (is_answer(chosen.messages[-1]) and is_answer(rejected.messages[-1])):
        raise UnusableRow("an empty answer")
    if chosen == rejected:
        raise UnusableRow("the two answers are equal")
    shared = 0
    while shared < min(len(chosen.messages), len(rejected.messages)) - 1:
        if _unweighted(chosen.messages[shared]) != _unweighted(rejected.messages[shared]):
            break
        shared += 1
    if any(chat.messages[shared]["role"] != "assistant" for chat in (chosen, rejected)):
        raise UnusableRow("the two answers have different prompts")
    return Pair(answering_from(chosen, shared), answering_from(rejected, shared))


def answering_from(chat: Chat, start: int) -> Chat:
    """The chat in which the messages before `start` are only context."""
    prompt = [_unweighted(message) for message in chat.messages[:start]]
    if not any(message["content"].strip() for message in prompt if message["role"] != "system"):
        raise UnusableRow("no prompt")
    return chat._replace(messages=prompt + chat.messages[start:])


def chosen_fields(fields: Fields) -> Fields:
    """A pair's row as an ordinary chat's, with the chosen answer."""
    return _sides(fields).chosen


def pair_columns(fields: Fields) -> set[str]:
    """The columns of a row that `read_pair` uses."""
    sides = _sides(fields)
    row_format = find_format(sides.chosen)
    used = chat_columns(sides.chosen, row_format) if row_format else set()
    # Under some names the chat has what `_sides` put there, and not the row's own value.
    return sides.columns | {key for key in used if key in fields and fields[key] == sides.chosen.get(key)}


def _sides(fields: Fields) -> _Sides:
    chosen_key, rejected_key = _side_key(fields, CHOSEN_KEYS), _side_key(fields, REJECTED_KEYS)
    rejected = fields[rejected_key] if rejected_key else None
    prompt_key = _prompt_key(fields)
    columns = {key for key in (chosen_key, rejected_key, prompt_key, *SIDE_REASONING_KEYS) if key}
    shared = {key: value for key, value in fields.items() if key not in (*MESSAGES_KEYS, *ANSWER_KEYS, *REASONING_KEYS)}
    chosen_reasoning, rejected_reasoning = map(fields.get, SIDE_REASONING_KEYS)

    if chosen_key is None:  # as in ms-swift: an ordinary chat, and another last answer
        if prompt_key is None or find_format(fields) is None:
            raise ValueError(_lacks_a_side(fields))
        prompt = _prompt_in(fields, prompt_key)
        return _Sides(fields, _chat_row(shared, prompt, rejected, rejected_reasoning), columns)

    chosen = fields[chosen_key]
    if prompt_key is None and not messages_in(chosen):
        chosen, rejected = _texts_as_chats(fields, chosen_key, rejected_key)
    if _is_whole_chat(messages_in(chosen)):
        prompt = messages_in(chosen)[:-1]
        if prompt_key and not _is_within(fields[prompt_key], messages_in(chosen)):
            columns.remove(prompt_key)
    elif prompt_key:
        prompt = _prompt_in(fields, prompt_key)
    else:
        raise ValueError(NO_PROMPT)
    return _Sides(
        chosen=_chat_row(shared, prompt, chosen, chosen_reasoning),
        rejected=_chat_row(shared, prompt, rejected, rejected_reasoning),
        columns=columns,
    )


def _chat_row(shared: Fields, prompt: list[Any] | None, answer: Any, reasoning: Any) -> Fields:
    """`answer` is a text, messages or a whole chat. Without `prompt`, the prompt is among the `shared` columns."""
    messages = messages_in(answer)
    if _is_whole_chat(messages):
        if not is_empty(reasoning):
            messages = [*messages[:-1], messages[-1] | {"reasoning": reasoning}]
        return shared | {"messages": messages}
    row = shared | {"completion": messages or ("" if is_empty(answer) else answer), "reasoning": reasoning}
    if prompt is None:
        return row
    return row | {"prompt": prompt, "images": list(image_paths(shared | {"messages": prompt}))}


def _prompt_key(fields: Fields) -> str | None:
    """Messages that end with an answer are a copy of the chosen chat, and give way to another prompt."""
    messages_key, prompt_key = first_filled(fields, MESSAGES_KEYS), first_filled(fields, PROMPT_KEYS)
    if messages_key and prompt_key and _ends_with_answer(messages_in(fields[messages_key])):
        return prompt_key
    return messages_key or _side_key(fields, PROMPT_KEYS)


def _prompt_in(fields: Fields, key: str) -> list[Any] | None:
    """The prompt's messages, or None if it is text."""
    if key not in MESSAGES_KEYS:
        return messages_in(fields[key]) or None
    messages = as_list(fields[key], key)
    return messages[:-1] if _ends_with_answer(messages) else messages


def _texts_as_chats(fields: Fields, chosen_key: str, rejected_key: str | None) -> list[list[Message]]:
    """Two texts that each begin with the prompt."""
    texts = [cell_text(fields[key], key) if key else "" for key in (chosen_key, rejected_key)]
    if TRANSCRIPT_TURN.match(texts[0]):
        return [_transcript(text) for text in texts]
    others = [value for key, value in fields.items() if key not in (chosen_key, rejected_key)]
    if any(isinstance(value, str) and " " in value.strip() for value in others):  # one of them may be the prompt
        raise ValueError(NO_PROMPT)
    start = commonprefix(texts)  # noqa: RUF071
    length = max(map(start.rfind, " \n")) + 1  # in whole words
    prompt = {"role": "user", "content": start[:length].rstrip()}
    return [[prompt, {"role": "assistant", "content": text[length:]}] for text in texts]


def _transcript(text: str) -> list[Message]:
    _, *parts = TRANSCRIPT_TURN.split(text)
    return [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]


def _is_whole_chat(messages: list[Any]) -> bool:
    return bool(messages) and not _is_from_assistant(messages[0])


def _ends_with_answer(messages: list[Any]) -> bool:
    return bool(messages) and _is_from_assistant(messages[-1])


def _is_from_assistant(message: Any) -> bool:
    try:
        return bool(read_message(message)["role"] == "assistant")
    except UnusableRow:  # for audio or video, which only a prompt has
        return False


def _is_within(prompt: Any, messages: list[Any]) -> bool:
    """Datasets of whole chats often repeat their prompt in a column."""
    if start := messages_in(prompt):
        return messages[: len(start)] == start
    return any(prompt in message.values() for message in messages if isinstance(message, dict))


def _lacks_a_side(fields: Fields) -> str:
    return f"a pair needs `chosen` and `rejected`, and this row has {list(fields)!s:.120}"


def _side_key(fields: Fields, names: tuple[str, ...]) -> str | None:
    return first_filled(fields, names) or next((name for name in names if name in fields), None)


def _unweighted(message: Message) -> Message:
    return message | {"weight": 0}


def _holds_answer(value: Any) -> bool:
    return isinstance(value, str | bytes | list | dict) and not is_empty(value) and not is_boolean(value)
