"""Rows that hold an answer which is labelled good or bad. A malformed row raises ValueError."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from homespun.data.cells import Fields, cell_text, first_filled, is_boolean, is_empty
from homespun.data.formats import (
    ANSWER_KEYS,
    MESSAGES_KEYS,
    Chat,
    find_format,
    messages_in,
    read_chat,
)
from homespun.data.pairs import answering_from
from homespun.data.unusable import UnusableRow

RATING_KEYS = ("kto_tag", "label")

BAD_NUMBERS = ("0", "0.0", "-1")
GOOD_LABELS = ("true", "1", "1.0", "+1", "yes", "y", "good", "desirable", "chosen", "up", "thumbs_up", "👍")
BAD_LABELS = ("false", *BAD_NUMBERS, "-1.0", "no", "n", "bad", "undesirable", "rejected", "down", "thumbs_down", "👎")
LABELS = dict.fromkeys(GOOD_LABELS, True) | dict.fromkeys(BAD_LABELS, False)
AMBIGUOUS_LABELS = ("no", "n", "down")  # these may as well be the classes of a task, or its short answers


def is_surely_labelled(fields: Fields, columns: Mapping[str, str]) -> bool:
    """A label that the user has mapped to `completion` is the answer, and is no longer among the fields."""
    if "label" in columns:
        return True
    if fields.keys().isdisjoint(RATING_KEYS) or "text" in columns or find_format(fields) is None:
        return False
    if not is_empty(fields.get("kto_tag")) or is_boolean(fields.get("label")):
        return True
    return may_be_labelled(fields, columns) and str(fields["label"]).strip() in BAD_NUMBERS


def may_be_labelled(fields: Fields, columns: Mapping[str, str]) -> bool:
    """Beside other column names than TRL's, a number or a word is as likely to be a topic or the index of a choice."""
    has_trl_names = "completion" in fields and columns.get("completion", "completion") == "completion"
    return has_trl_names and "label" in fields and "text" not in columns and find_format(fields) is not None


def labels_rate_answers(rows: Iterable[Fields]) -> bool:
    """Whether the `label` column of these rows, which have TRL's names, says that some of the answers are bad."""
    words = set()
    always_begin_the_answer = True
    for fields in rows:
        word = _label_word(fields.get("label"))
        answer = str(fields.get("completion")).strip().lower()
        if word in BAD_NUMBERS or (word in BAD_LABELS and word not in (*AMBIGUOUS_LABELS, answer)):
            return True
        always_begin_the_answer &= answer.startswith(word)
        words.add(word if word in LABELS or not word else "other")
    return not (always_begin_the_answer or "other" in words or words.isdisjoint(BAD_LABELS))


def is_labelled_bad(fields: Fields) -> bool:
    return _label_word(fields.get(rating_key(fields))) in BAD_LABELS


def rating_key(fields: Fields) -> str:
    return first_filled(fields, RATING_KEYS) or ("kto_tag" if "kto_tag" in fields else "label")


def read_label(fields: Fields) -> bool:
    """Whether the row's answer is good."""
    key = rating_key(fields)
    if key not in fields:
        raise ValueError(f"a labelled answer needs a `label`, and this row has {list(fields)!s:.120}")
    word = _label_word(fields[key])
    if not word:
        raise UnusableRow("no label")
    if word not in LABELS:
        raise ValueError(
            f"`{key}` is {fields[key]!r:.40}, and should be true or false, 1 or 0, yes or no, or good or bad "
            "(if that column does not rate the answers, rename it)"
        )
    return LABELS[word]


def read_labelled(fields: Fields) -> Chat:
    """The label is about the last answer."""
    chat = read_chat(fields)
    if first_filled(fields, MESSAGES_KEYS):
        return answering_from(chat, len(chat.messages) - 1)
    return answering_from(chat, _final_answers_start(fields, chat))


def _final_answers_start(fields: Fields, chat: Chat) -> int:
    key = first_filled(fields, ANSWER_KEYS)
    is_conversational = key and (not isinstance(fields[key], str) or messages_in(fields.get("prompt")))
    return len(chat.messages) - max(len(messages_in(fields[key])) if key and is_conversational else 0, 1)


def _label_word(value: Any) -> str:
    text = repr(value) if isinstance(value, list | dict) else cell_text(value, "label")
    return re.sub(r"(?<=[a-z])[ -](?=[a-z])", "_", text.strip().lower())
