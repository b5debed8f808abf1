"""An answer's reasoning, which a row gives as `reasoning_content` or between <think> tags, and how models mark it."""

import re
from typing import NamedTuple

from homespun.data.formats import Message

REASONING = "reasoning_content"  # the key under which `read_chat` gives it


class ThoughtMarks(NamedTuple):
    """What a model writes before and after its reasoning."""

    start: str
    end: str

    def around(self, reasoning: str) -> str:
        return self.start + reasoning + self.end

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start.strip())

    def is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end.strip())

    def without_empty_thought(self, reply: str) -> str:
        start = re.escape(self.start.strip())
        end = re.escape(self.end.strip())
        return re.sub(rf"\A\s*({start})?\s*{end}\s*", "", reply)


THINK_TAGS = ThoughtMarks("<think>\n", "\n</think>\n\n")
KNOWN_MARKS = (
    ThoughtMarks("<seed:think>", "</seed:think>"),  # Seed-OSS
    ThoughtMarks("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    ThoughtMarks("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ThoughtMarks("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ThoughtMarks("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarks("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),  # Apriel
    THINK_TAGS,
)
KNOWN_STARTS = "|".join(re.escape(marks.start.strip()) for marks in KNOWN_MARKS)
FINAL_START_MARK = re.compile(rf"({KNOWN_STARTS}|<(think|thought|reason)\w*>)\s*\Z")


def final_start_mark(prompt: str) -> str:
    """The mark with which a prompt leaves a thought open, if it does."""
    match = FINAL_START_MARK.search(prompt)
    return match[0] if match else ""


def marks_in(template_source: str) -> ThoughtMarks | None:
    """The marks that a template knows. One that only removes reasoning may have no more than the closing tag."""
    for marks in KNOWN_MARKS:
        if marks.end.strip() in template_source:
            return marks
    if "<think>" in template_source:
        return THINK_TAGS
    return None


def split_reasoning(message: Message, marks: ThoughtMarks | None) -> tuple[str, str]:
    """A message's reasoning, and its content without that. `marks` are those that the template knows."""
    content: str = message["content"]
    if message["role"] != "assistant":
        return "", content
    if message.get(REASONING):
        return message[REASONING], content

    thought, closing_tag, answer = content.partition("</think>")
    # A model whose prompt ends with the opening tag does not write it, so data made from its answers may lack it.
    is_thought = thought.lstrip().startswith("<think>") or marks == THINK_TAGS
    if not closing_tag or not is_thought:
        return "", content
    return thought.strip().removeprefix("<think>").strip(), answer.lstrip()
