"""Rows that hold a pair of a chosen and a rejected answer.

Each answer becomes a chat in which all that comes before it is context. A malformed row raises ValueError.
"""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from homespun.data.cells import Fields, cell_text, first_filled, is_boolean, is_empty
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

NO_PROMPT = "the pair has no prompt (name its column with --columns prompt=NAME)"
# Anthropic's HH-RLHF keeps a whole dialogue in one string.
TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


def is_pair(fields: Fields, columns: Mapping[str, str]) -> bool:
    """`fields` is a row under Homespun's names, and `columns` the setting by which it was renamed."""
    if "chosen" in columns or "rejected" in columns:
        return True
    # Whoever gives one side of the pairs another role in `columns` has said which answers to use.
    if PAIR_KEYS.isdisjoint(fields) or not PAIR_KEYS.isdisjoint(columns.values()):
        return False
    if any(_holds_answer(fields.get(key)) for key in PAIR_KEYS):
        return True
    has_both = all(fields.keys() & names for names in (CHOSEN_KEYS, REJECTED_KEYS))
    return has_both and find_format(fields) is None and "text" not in fields


def read_pair(fields: Fields) -> Pair:
    """The prompt is all that the two chats share. Raises UnusableRow if there is nothing to prefer."""
    if not fields.keys() & REJECTED_KEYS:
        raise ValueError(
            f"a pair needs `chosen` and `rejected`, and this row has {list(fields)!s:.120} "
            "(--objective sft trains on the chosen answers alone)"
        )
    chosen, rejected = (read_chat(side) for side in _sides(fields))
    if chosen == rejected:
        raise UnusableRow("the two answers are equal")
    shared = 0
    while shared < min(len(chosen.messages), len(rejected.messages)) - 1:
        if _unweighted(chosen.messages[shared]) != _unweighted(rejected.messages[shared]):
            break
        shared += 1
    if not (is_answer(chosen.messages[-1]) and is_answer(rejected.messages[-1])):
        raise UnusableRow("an empty answer")
    if any(chat.messages[shared]["role"] != "assistant" for chat in (chosen, rejected)):
        raise UnusableRow("the two answers have different prompts")
    return Pair(answering_from(chosen, shared), answering_from(rejected, shared))


def answering_from(chat: Chat, start: int) -> Chat:
    """The chat in which the messages before `start` are only context."""
    prompt = [message | {"weight": 0} for message in chat.messages[:start]]
    if not any(message["content"].strip() for message in prompt if message["role"] != "system"):
        raise UnusableRow("no prompt")
    return chat._replace(messages=prompt + chat.messages[start:])


def chosen_fields(fields: Fields) -> Fields:
    """A pair's row as an ordinary chat's, with the chosen answer."""
    return _sides(fields)[0]


def pair_columns(fields: Fields) -> set[str]:
    """The columns of a row that `read_pair` uses."""
    chosen_key, rejected_key = _side_key(fields, CHOSEN_KEYS), _side_key(fields, REJECTED_KEYS)
    used = {chosen_key, rejected_key}
    side = _sides(fields)[0]
    if row_format := find_format(side):
        used |= chat_columns(side, row_format)
    if chosen_key is None:
        used.add(first_filled(fields, ANSWER_KEYS))
    if "prompt" in side:
        used.add(_prompt_key(fields))
    elif (key := _prompt_key(fields)) and _is_within(fields[key], side.get("messages", [])):
        used.add(key)
    # A column of the same name may have been set aside for what `_sides` put there.
    return {
        key
        for key in used
        if key and key in fields and (key not in ("messages", "completion") or _is_read(key, fields))
    }


def _is_read(key: str, fields: Fields) -> bool:
    chosen_key = _side_key(fields, CHOSEN_KEYS)
    return chosen_key is None or key == _prompt_key(fields) or fields[key] == fields[chosen_key]


def _sides(fields: Fields) -> tuple[Fields, Fields]:
    """The row once with each answer, in one of the formats of chats."""
    chosen_key, rejected_key = _side_key(fields, CHOSEN_KEYS), _side_key(fields, REJECTED_KEYS)
    rejected = fields[rejected_key] if rejected_key else None
    if chosen_key is None:  # as in ms-swift: an ordinary chat, and another last answer
        if find_format(fields) is None:
            raise ValueError(f"a pair needs `chosen` and `rejected`, and this row has {list(fields)!s:.120}")
        key = first_filled(fields, MESSAGES_KEYS)
        return fields, _with_answer(fields | {key: messages_in(fields[key])[:-1]} if key else fields, rejected)

    chosen = fields[chosen_key]
    if _prompt_key(fields) is None and not messages_in(chosen):
        chosen, rejected = _texts_as_chats(fields, chosen_key, rejected_key)
    return _with_answer(fields, chosen), _with_answer(fields, rejected, like=chosen)


def _with_answer(fields: Fields, answer: Any, like: Any = None) -> Fields:
    """`answer` is a text, messages that follow the prompt, or a whole chat. A text after a whole chat `like` takes the
    place of that one's last message."""
    rest = {key: value for key, value in fields.items() if key not in (*MESSAGES_KEYS, *ANSWER_KEYS, *REASONING_KEYS)}
    answers = messages_in(answer)
    if _is_whole_chat(answers):
        return rest | {"messages": answers}
    prompt_key = _prompt_key(fields)
    if _is_whole_chat(messages_in(like)):
        return rest | {"messages": [*messages_in(like)[:-1], *(answers or [{"role": "assistant", "content": answer}])]}
    if prompt_key is None:
        raise ValueError(NO_PROMPT)
    if prompt_key in MESSAGES_KEYS:
        rest["prompt"] = fields[prompt_key]
    side = rest | {"completion": answers or ("" if is_empty(answer) else answer)}
    if prompt := messages_in(fields[prompt_key]):
        side["images"] = list(image_paths(rest | {"messages": prompt}))
    return side


def _texts_as_chats(fields: Fields, chosen_key: str, rejected_key: str | None) -> tuple[Any, Any]:
    """Two texts that each begin with the prompt."""
    texts = [cell_text(fields[key], key) if key else "" for key in (chosen_key, rejected_key)]
    if TRANSCRIPT_TURN.match(texts[0]):
        return _transcript(texts[0]), _transcript(texts[1])
    others = [value for key, value in fields.items() if key not in (chosen_key, rejected_key)]
    if any(isinstance(value, str) and " " in value.strip() for value in others):  # one of them may be the prompt
        raise ValueError(NO_PROMPT)
    prompt = commonprefix(texts)  # noqa: RUF071
    prompt = prompt[: max(map(prompt.rfind, " \n")) + 1]  # in whole words
    chosen, rejected = (
        [{"role": "user", "content": prompt.rstrip()}, {"role": "assistant", "content": text[len(prompt) :]}]
        for text in texts
    )
    return chosen, rejected


def _transcript(text: str) -> list[Message]:
    _, *parts = TRANSCRIPT_TURN.split(text)
    return [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]


def _is_whole_chat(messages: list[Any]) -> bool:
    try:
        return bool(messages) and read_message(messages[0])["role"] != "assistant"
    except UnusableRow:  # audio or video, which only a prompt has
        return True


def _is_within(prompt: Any, messages: list[Any]) -> bool:
    """Datasets of whole chats often repeat their prompt in a column."""
    start = messages_in(prompt)
    if start:
        return messages[: len(start)] == start
    return any(prompt in message.values() for message in messages if isinstance(message, dict))


def _prompt_key(fields: Fields) -> str | None:
    """Messages that end with an answer are a copy of the chosen chat, if there is another prompt."""
    messages_key, prompt_key = first_filled(fields, MESSAGES_KEYS), first_filled(fields, PROMPT_KEYS)
    if messages_key and prompt_key:
        last = messages_in(fields[messages_key])[-1:]
        return messages_key if _is_whole_chat(last) else prompt_key
    return messages_key or prompt_key or next((key for key in PROMPT_KEYS if key in fields), None)


def _side_key(fields: Fields, names: tuple[str, ...]) -> str | None:
    return first_filled(fields, names) or next((name for name in names if name in fields), None)


def _unweighted(message: Message) -> Message:
    return message | {"weight": 0}


def _holds_answer(value: Any) -> bool:
    return isinstance(value, str | bytes | list | dict) and not is_empty(value) and not is_boolean(value)
