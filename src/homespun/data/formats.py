"""The row formats in which people keep chats, each turned into a list of OpenAI-style messages.

To add a format, write a function that turns such a row into messages, and list it in `ROW_FORMATS`.
Everything here reports a malformed row by raising ValueError. The caller adds the file and the line.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from homespun.data.cells import Fields, as_list, as_object, first_filled, is_empty, is_null, parse_json
from homespun.data.messages import (
    HAS_MEDIA,
    IMAGE_MARK,
    MEDIA_KEYS,
    REASONING_KEYS,
    Message,
    content_text,
    is_answer,
    is_image_part,
    is_message,
    is_reasoning,
    read_message,
)
from homespun.data.tool_calls import read_tools
from homespun.data.unusable import UnusableRow

__all__ = ["IMAGE_MARK", "Chat", "Fields", "Message", "find_format", "is_answer", "read_chat"]

# The names that each column goes by, in order of preference.
MESSAGES_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "question", "instruction", "query", "input")
ANSWER_KEYS = ("completion", "answer", "output", "response")
CONTEXT_KEYS = ("input", "context")
SYSTEM_KEYS = ("system", "system_prompt", "system_message")
TOOLS_KEYS = ("tools", "functions")
IMAGES_KEYS = ("images", "image")

# Homespun's own names for the columns of text and of chats.
NAMES = ("text", "messages", "system", "prompt", "context", "reasoning", "completion", "tools", "history", "images")

# Where an image part of a message may keep its path.
IMAGE_PART_KEYS = ("image", "path", "url", "image_url", "value")

MEDIA_FILE = re.compile(r"\.(wav|mp3|flac|ogg|opus|m4a|aac|mp4|avi|mov|mkv|webm|mpe?g|gif)\b", re.IGNORECASE)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    images: tuple[str, ...] = ()  # their paths, in the order of the IMAGE_MARKs in the messages
    template_kwargs: dict[str, Any] | None = None  # the row's `chat_template_kwargs`, such as `enable_thinking`


@dataclass(frozen=True)
class RowFormat:
    description: str  # for error messages
    required_columns: tuple[tuple[str, ...], ...]  # each with all the names that it goes by
    read_messages: Callable[[Fields], list[Message]]
    optional_columns: Callable[[Fields], list[str]] = lambda fields: []  # those of a row that `read_messages` uses too

    def matches(self, fields: Fields) -> bool:
        return all(fields.keys() & names for names in self.required_columns)

    def is_filled(self, fields: Fields) -> bool:
        return all(first_filled(fields, names) for names in self.required_columns)


def _read_conversation(fields: Fields) -> list[Message]:
    """OpenAI's `messages` and ShareGPT's `conversations`."""
    key = _pick_key(fields, MESSAGES_KEYS)
    return [read_message(value) for value in as_list(fields[key], key)]


def _read_prompt_and_answer(fields: Fields) -> list[Message]:
    """TRL's prompt and completion, as text or as lists of messages, and Alpaca's instruction, input and output."""
    prompt_key = _pick_key(fields, PROMPT_KEYS)
    answer_key = _pick_key(fields, ANSWER_KEYS)
    prompt_messages = messages_in(fields[prompt_key])
    if prompt_messages:
        # Earlier answers inside the prompt are context, not something to learn.
        messages = [read_message(value) | {"weight": 0} for value in prompt_messages]
    else:
        messages = [*_read_history(fields), {"role": "user", "content": _prompt_text(fields, prompt_key)}]

    # After a prompt of plain text, an answer that looks like messages in JSON is still the text to learn.
    answer = fields[answer_key]
    answer_messages = messages_in(answer) if prompt_messages or not isinstance(answer, str) else []
    if answer_messages:
        answers = [read_message(value) for value in answer_messages]
        if not prompt_messages and answers[0]["role"] != "assistant":
            raise ValueError(f"`{answer_key}` holds a whole chat, so name its column with --columns messages=NAME")
    elif isinstance(answer, list):
        answers = [read_message({"role": "assistant", "content": answer})]
    else:
        answers = [{"role": "assistant", "content": content_text(answer, answer_key)}]

    if reasoning_key := _reasoning_key(fields):
        reasoning = content_text(fields[reasoning_key], reasoning_key)
        # Without its answer, the reasoning would teach the model to think and then say nothing.
        if is_answer(answers[0]) and reasoning.strip() and not _spells_out(answers[0], reasoning):
            answers[0]["reasoning_content"] = reasoning
    return messages + answers


def _beside_prompt_and_answer(fields: Fields) -> list[str]:
    reasoning_key = _reasoning_key(fields)
    keys = [reasoning_key] if reasoning_key else []
    if not messages_in(fields[_pick_key(fields, PROMPT_KEYS)]):
        keys += ["instruction", *CONTEXT_KEYS, "history"]
    return keys


# A row is read in the first format whose columns it fills. Every format may also have a system prompt, tools, images
# and `chat_template_kwargs`.
ROW_FORMATS = [
    RowFormat("`messages`", (MESSAGES_KEYS,), _read_conversation),
    RowFormat("a prompt and an answer", (PROMPT_KEYS, ANSWER_KEYS), _read_prompt_and_answer, _beside_prompt_and_answer),
]

# Every column name that means something here. The readers recognize a table's header by them.
KNOWN_KEYS = frozenset([*NAMES, *IMAGES_KEYS, *SYSTEM_KEYS]).union(
    name for row_format in ROW_FORMATS for names in row_format.required_columns for name in names
)


def describe_formats() -> str:
    return ", or ".join(row_format.description for row_format in ROW_FORMATS)


def find_format(fields: Fields) -> RowFormat | None:
    """A table that mixes formats has the columns of them all, with nothing in those that a row does not use."""
    matching = [row_format for row_format in ROW_FORMATS if row_format.matches(fields)]
    if not matching:
        return None
    filled = [row_format for row_format in matching if row_format.is_filled(fields)]
    if not filled and not is_empty(fields.get("text")):
        required_keys = [key for row_format in matching for names in row_format.required_columns for key in names]
        if not first_filled(fields, required_keys):
            return None
    return (filled or matching)[0]


def read_chat(fields: Fields) -> Chat:
    """Raises UnusableRow for a chat with audio or video, whose answers make no sense without them."""
    row_format = find_format(fields)
    if row_format is None:
        raise ValueError(f"a chat needs {describe_formats()}, and this row has {list(fields)!s:.120}")
    messages = row_format.read_messages(fields)
    if _has_media(fields, messages):
        raise UnusableRow(HAS_MEDIA)

    system_key = first_filled(fields, SYSTEM_KEYS)
    starts_with_system = len(messages) > 0 and messages[0]["role"] == "system"
    if system_key and not starts_with_system:
        messages.insert(0, {"role": "system", "content": content_text(fields[system_key], system_key)})

    images = image_paths(fields)
    if images and _count_image_marks(messages) == 0:
        # LLaMA-Factory writes <image> in the text where an image goes. In a row without images it stays text.
        messages = [message | {"content": message["content"].replace("<image>", IMAGE_MARK)} for message in messages]
    marks = _count_image_marks(messages)
    if marks != len(images):
        raise ValueError(
            f"the row names {len(images)} image files, but its messages have {marks} <image> tags or image parts"
        )

    tools_key = first_filled(fields, TOOLS_KEYS)
    tools = read_tools(fields[tools_key], tools_key) if tools_key else []
    template_kwargs = as_object(fields.get("chat_template_kwargs"), "chat_template_kwargs")
    return Chat(messages=messages, tools=tools or None, images=images, template_kwargs=template_kwargs or None)


def chat_columns(fields: Fields, row_format: RowFormat) -> set[str]:
    """The columns of a row that `read_chat` uses."""
    used = {_pick_key(fields, names) for names in row_format.required_columns}
    used.update(row_format.optional_columns(fields))
    used.add("chat_template_kwargs")
    for names in (TOOLS_KEYS, IMAGES_KEYS):
        if key := first_filled(fields, names):
            used.add(key)
    if system_key := first_filled(fields, SYSTEM_KEYS):
        own_system = own_system_prompt(fields)
        if own_system is None or own_system == fields[system_key]:
            used.add(system_key)
    return used


def own_system_prompt(fields: Fields) -> str | None:
    """That which a row's messages start with, and which wins over a `system` column."""
    key = first_filled(fields, (*MESSAGES_KEYS, *PROMPT_KEYS))
    messages = messages_in(fields[key]) if key else []
    try:
        first = read_message(messages[0]) if messages else None
    except (ValueError, UnusableRow):  # `read_chat` reports it
        return None
    return first["content"] if first and first["role"] == "system" else None


def messages_in(value: Any) -> list[Any]:
    """The messages in a cell that holds one, or a list of them, or that list as JSON. Any other cell has none."""
    if isinstance(value, str) and value.startswith("["):
        try:
            value = parse_json(value, "messages")
        except ValueError:
            return []
    values = value if isinstance(value, list) else [value]
    return values if values and is_message(values[0]) else []


def image_paths(fields: Fields) -> tuple[str, ...]:
    """From the row's `images`, or else from the image parts of its messages."""
    key = first_filled(fields, IMAGES_KEYS)
    column = fields[key] if key else []
    is_single = isinstance(column, dict) or (isinstance(column, str) and not column.startswith("["))
    entries = [column] if is_single else as_list(column, "images")
    if not entries and fields.keys() & MESSAGES_KEYS:
        entries = _images_in_messages(fields)

    paths = []
    for entry in entries:
        path = entry
        if isinstance(entry, dict):  # OpenAI's {"url": ...}, or the {"path": ...} of the datasets library
            path = entry.get("url") or entry.get("path")
        if not isinstance(path, str) or path.startswith(("http:", "https:", "data:")):
            raise ValueError("each image should be the path of a local file")
        paths.append(path.removeprefix("file://"))
    return tuple(paths)


def _pick_key(fields: Fields, names: Sequence[str]) -> str:
    """Which of a column's names to read. A table that mixes formats has them all, with nulls in those not in use."""
    present = [name for name in names if name in fields]
    # An empty answer is not replaced by another column, which may hold a draft or only the final number.
    is_unused = is_null if names == ANSWER_KEYS else is_empty
    for name in present:
        if not is_unused(fields[name]):
            return name
    return present[0]


def _prompt_text(fields: Fields, prompt_key: str) -> str:
    prompt = content_text(fields[prompt_key], prompt_key)
    # An instruction goes before the question that it is about, unless the prompt was made from it.
    instruction = content_text(fields.get("instruction"), "instruction")
    paragraphs = [prompt] if instruction in prompt else [instruction, prompt]
    # `input` is the prompt where it stands alone, and context beside any other prompt column.
    paragraphs += [content_text(fields.get(key), key) for key in CONTEXT_KEYS if key != prompt_key]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _read_history(fields: Fields) -> list[Message]:
    messages = []
    for pair in as_list(fields.get("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("`history` should be a list of [prompt, answer] pairs")
        messages.append({"role": "user", "content": content_text(pair[0], "history")})
        messages.append({"role": "assistant", "content": content_text(pair[1], "history")})
    return messages


def _reasoning_key(fields: Fields) -> str | None:
    for key in REASONING_KEYS:
        if isinstance(fields.get(key), str) and is_reasoning(fields[key]):
            return key
    return None


def _spells_out(answer: Message, reasoning: str) -> bool:
    """Some datasets have the reasoning both in a column and inside the answer."""
    return "</think>" in answer["content"] and reasoning.strip() in answer["content"]


def _has_media(fields: Fields, messages: list[Message]) -> bool:
    """A column called `video` may also hold only a title, and <video> in a row without such a column is HTML."""
    key = first_filled(fields, MEDIA_KEYS)
    if key is None or fields[key] == "[]":
        return False
    if isinstance(fields[key], list | dict | bytes) or MEDIA_FILE.search(str(fields[key])):
        return True
    return any(tag in message["content"] for message in messages for tag in ("<audio>", "<video>"))


def _count_image_marks(messages: list[Message]) -> int:
    return sum(message["content"].count(IMAGE_MARK) for message in messages)


def _images_in_messages(fields: Fields) -> list[Any]:
    key = _pick_key(fields, MESSAGES_KEYS)
    images = []
    for message in as_list(fields[key], key):
        if not isinstance(message, dict) or not isinstance(message.get("content"), list):
            continue
        for part in filter(is_image_part, message["content"]):
            values = [part[name] for name in IMAGE_PART_KEYS if part.get(name)]
            if values:
                images.append(values[0])
    return images
