"""Rows as prompts for a model to answer, each with its reference answer if it has one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from homespun.data.cells import Fields, first_filled
from homespun.data.formats import (
    ANSWER_KEYS,
    IMAGE_MARK,
    MESSAGES_KEYS,
    PROMPT_KEYS,
    Chat,
    Message,
    find_format,
    is_answer,
    messages_in,
    read_chat,
)
from homespun.data.image_tokens import locate_image
from homespun.data.preferences import has_bad_answer, preferred_fields
from homespun.data.readers.rows import ReadOptions, Row, RowStats, read_rows
from homespun.data.stored_rows import place
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError


@dataclass(frozen=True)
class PromptRow:
    path: Path
    line: int
    number: int  # among all the rows that were read, from 1, as in a ChatDataset's index
    prompt: Chat  # its images have absolute paths
    reference: Message | None
    columns: Fields  # under the file's own names, and under Homespun's
    is_conversational: bool  # whether the file gives the prompt as messages, and not as a string

    @property
    def place(self) -> str:
        return place(self.path, self.line)

    @property
    def chat(self) -> Chat:
        """The prompt followed by the reference."""
        answers = [self.reference] if self.reference else []
        return self.prompt._replace(messages=self.prompt.messages + answers)

    @property
    def prompt_as_given(self) -> str | list[Message]:
        """A string or a list of messages, whichever the file has."""
        messages = [
            {key: value for key, value in message.items() if key != "weight"}
            | {"content": message["content"].replace(IMAGE_MARK, "<image>")}
            for message in self.prompt.messages
        ]
        return messages if self.is_conversational else messages[-1]["content"]


def is_bare_prompt(fields: Fields) -> bool:
    """Whether a row has a prompt, and no column for an answer or a text."""
    return "text" not in fields and lacks_answer(fields)


def lacks_answer(fields: Fields) -> bool:
    return find_format(fields) is None and bool(fields.keys() & PROMPT_KEYS)


def read_prompts(files: Sequence[Path], options: ReadOptions, row_stats: RowStats) -> Iterator[PromptRow]:
    """A chat's last answer is its reference, and the messages before that are its prompt.

    Of a pair, the chosen answer is the reference. An answer that is labelled bad is none.
    """
    for row in read_rows(files, options, row_stats):
        if row.fields is None:
            raise InputError(f"{row.path} is plain text, and has no prompts.")
        try:
            yield prompt_row_of(row, options, number=row_stats.read)
        except (ValueError, TypeError) as error:
            row_stats.reject(row.path, row.line, str(error))
        except UnusableRow as error:
            row_stats.drop(row.path, row.line, str(error))


def _is_other_data(answer: object) -> bool:
    """A list of numbers or of accepted answers is no reply, but a reward function can make use of it."""
    return isinstance(answer, list) and not all(isinstance(part, dict) for part in answer)


def prompt_row_of(row: Row, options: ReadOptions, number: int = 0) -> PromptRow:
    fields = preferred_fields(row, options)
    has_no_reference = lacks_answer(fields) or any(_is_other_data(fields.get(key)) for key in ANSWER_KEYS)
    chat = read_chat(fields | {"completion": ""} if has_no_reference else fields)
    messages = chat.messages
    answer_turns = [turn for turn, message in enumerate(messages) if turn > 0 and is_answer(message)]
    reference = None
    if answer_turns:
        reference = messages[answer_turns[-1]]
        messages = messages[: answer_turns[-1]]
    elif messages and messages[-1]["role"] == "assistant":  # an answer that is empty, or not to be trained on
        messages = messages[:-1]
    if not any(message["content"].strip() for message in messages):
        raise UnusableRow("no prompt")

    image_count = sum(message["content"].count(IMAGE_MARK) for message in chat.messages[: len(messages) + 1])
    images = tuple(locate_image(name, row.path.parent) for name in chat.images[:image_count])
    prompt_key = first_filled(fields, (*MESSAGES_KEYS, *PROMPT_KEYS))
    return PromptRow(
        path=row.path,
        line=row.line,
        number=number,
        prompt=chat._replace(messages=messages, images=images),
        reference=None if has_bad_answer(row, options) else reference,
        columns=fields | (row.original or {}),
        is_conversational=bool(prompt_key and messages_in(fields[prompt_key])),
    )
