"""From a chat to the texts that are trained on, each with the places of its replies."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix

from homespun.data.chat_replies import Replies
from homespun.data.formats import Chat, is_answer


@dataclass
class ExampleText:
    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)  # the characters that are trained on
    messages: int = 0  # how many of the chat's messages it covers
    notes: list[str] = field(default_factory=list)
    seams: list[int] = field(default_factory=list)  # the ends of prompts that a token must not reach across


def example_texts(chat: Chat, replies: Replies, train_on: str, to_end: bool = False) -> Iterator[ExampleText]:
    """Answers share an example for as long as each prompt goes on from the reply before it.

    Where the template rewrites earlier turns, as it does when it removes their reasoning, a new example starts.
    """
    turns = [turn for turn, message in enumerate(chat.messages) if turn > 0 and is_answer(message)]
    if train_on == "last":
        turns = turns[-1:]

    example = ExampleText()
    trained_before = ""
    for turn in turns:
        prompt, reply, notes = replies.exchange(chat._replace(messages=chat.messages[: turn + 1]))
        if not prompt.startswith(example.text):
            yield _all_trained(example, trained_before) if train_on == "all" else example
            trained_before = example.text
            example = ExampleText()
        example.text = prompt + reply
        example.spans.append((len(prompt), len(example.text)))
        example.messages = turn + 1
        example.notes += notes
        if replies.marks.is_open(prompt):
            example.seams.append(len(prompt))

    if train_on == "all" or chat.images or to_end:
        whole = replies.renderer.try_render(chat)
        if whole.startswith(example.text):
            if to_end and example.messages == len(chat.messages):
                example.spans[-1] = (example.spans[-1][0], len(whole))
            example.text = whole
            example.messages = len(chat.messages)
        elif train_on == "all" and example.messages < len(chat.messages):
            example.notes.append("messages after the last answer left out")
    yield _all_trained(example, trained_before) if train_on == "all" else example


def _all_trained(example: ExampleText, trained_before: str) -> ExampleText:
    """Every token is trained on, except for the start that the example before it had too."""
    start = min(len(commonprefix([example.text, trained_before])), example.spans[0][0])  # noqa: RUF071
    example.spans = [(start, len(example.text))]
    return example
