"""The setting `columns`: applying it to a row, finding the columns that go unused, and suggesting a value for it.

A `Mapping` goes from Homespun's name for a column to the file's.
"""

import shlex
from typing import Any

from homespun.data.cells import Fields, first_filled, is_empty
from homespun.data.formats import (
    ANSWER_KEYS,
    CONTEXT_KEYS,
    MESSAGES_KEYS,
    NAMES,
    PROMPT_KEYS,
    SYSTEM_KEYS,
    chat_columns,
    find_format,
    messages_in,
    own_system_prompt,
)
from homespun.data.labels import RATING_KEYS
from homespun.data.messages import REASONING_KEYS
from homespun.data.pairs import CHOSEN_KEYS, REJECTED_KEYS, is_pair, pair_columns

Mapping = dict[str, str]

# What the setting can map a file's columns to.
COLUMNS = (*NAMES, "chosen", "rejected", "label")

# The columns that would compete with one that the user has named, and so are set aside.
RIVALS = {
    "prompt": tuple(key for key in PROMPT_KEYS if key not in CONTEXT_KEYS),
    "completion": (*ANSWER_KEYS, *MESSAGES_KEYS),
    "messages": MESSAGES_KEYS,
    "system": SYSTEM_KEYS,
    "reasoning": REASONING_KEYS,
    "chosen": CHOSEN_KEYS,
    "rejected": REJECTED_KEYS,
    "label": RATING_KEYS,
}

# These names only guide suggestions.
LABEL_KEYS = ("label", "labels", "label_text", "class", "category", "sentiment", "intent", "target", "summary")
THOUGHT_KEYS = (*REASONING_KEYS, "thought", "thoughts", "rationale", "cot", "complex_cot", "chain_of_thought")
ID_KEYS = ("", "id", "idx", "index", "uuid", "url", "date", "source")


def rename_columns(file_fields: Fields, columns: Mapping) -> Fields:
    """The row under Homespun's names."""
    if not columns:
        return file_fields
    replaced = set(columns.values())
    for name in columns:
        replaced.update(RIVALS.get(name, ()))
    kept = {key: value for key, value in file_fields.items() if key not in replaced}
    renamed = {name: file_fields[name_in_file] for name, name_in_file in columns.items()}
    return kept | renamed


def used_columns(fields: Fields, columns: Mapping) -> set[str] | None:
    """The file's names for the columns that training uses, of a renamed row. None if it is neither text nor a chat."""
    row_format = None if "text" in columns else find_format(fields)
    if is_pair(fields, columns):
        used = pair_columns(fields)
    elif row_format:
        used = chat_columns(fields, row_format)
    elif "text" in fields:
        used = {"text"}
    else:
        return None
    return {columns.get(name, name) for name in used}


def columns_flag(columns: Mapping) -> str:
    return "--columns " + shlex.quote(",".join(f"{name}={name_in_file}" for name, name_in_file in columns.items()))


def flag_that_uses(key: str, file_fields: Fields, columns: Mapping) -> str:
    """The whole `--columns` flag under which an unused column would be used, or nothing if there is none."""
    if not key or "," in key:  # The flag has no way to write these.
        return ""
    for mapping in _mappings_for(key, file_fields, columns):
        if key in (used_columns(rename_columns(file_fields, mapping), mapping) or ()):
            return columns_flag(mapping)
    return ""


def _mappings_for(key: str, file_fields: Fields, columns: Mapping) -> list[Mapping]:
    """Those that might put a column to use, the likeliest first."""
    value = file_fields[key]
    fields = rename_columns(file_fields, columns)
    if is_pair(fields, columns):
        is_free = isinstance(value, str) and not _is_id(key) and is_empty(fields.get("context"))
        return (
            [columns | {"context": key}] if is_free and not any(side in key for side in ("chosen", "rejected")) else []
        )
    if messages_in(value):
        return [{"messages": key}]
    if isinstance(value, list | dict):
        return []

    if "text" in columns or find_format(fields) is None:
        text_key = columns.get("text", "text")
        if key in (*PROMPT_KEYS, "title"):
            return [{"prompt": key, "completion": text_key}]
        return [{"prompt": text_key, "completion": key}]

    if key in SYSTEM_KEYS:
        return [columns | {"system": key}]
    if key == "text":
        return [{"text": key}]
    others = {name: name_in_file for name, name_in_file in columns.items() if name_in_file != key}
    names = []
    if key in ANSWER_KEYS:
        names.append("completion")
    if key in THOUGHT_KEYS:
        names.append("reasoning")
    if is_empty(fields.get("context")):
        names.append("context")
    if not first_filled(fields, SYSTEM_KEYS) and own_system_prompt(fields) is None:
        names.append("system")
    return [*(others | {name: key} for name in names), others | {"context": key}, {"text": key}]


def unknown_columns_advice(fields: Fields, columns: Mapping | None = None) -> str:
    """What to do about a row that is neither text nor a chat, as a sentence without its full stop."""
    in_file = {(columns or {}).get(key, key): value for key, value in fields.items()}
    for key, value in in_file.items():
        if messages_in(value):
            return f"To train on its chats, pass {columns_flag({'messages': key})}"

    cells = {key: value for key, value in in_file.items() if not isinstance(value, list | dict) and key}
    texts = [key for key, value in cells.items() if _is_words(value) and not _is_id(key)]
    if not texts:
        for key, value in in_file.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                return f"If the rows are inside `{key}`, save that list as a file by itself"
        return "Name its columns with --columns prompt=NAME,completion=NAME or --columns text=NAME"

    as_text = columns_flag({"text": max(texts, key=lambda key: len(cells[key]))})
    answer_key = (columns or {}).get("completion") or first_filled(cells, (*ANSWER_KEYS, *LABEL_KEYS))
    prompt_key = (columns or {}).get("prompt") or first_filled(cells, PROMPT_KEYS)
    free_keys = (key for key in texts if key not in (prompt_key, answer_key))
    pair = {"prompt": prompt_key or next(free_keys, "")}
    pair["completion"] = answer_key or next(free_keys, "")
    if not all(pair.values()):
        return f"To train on it as plain text, pass {as_text}"
    advice = f"For prompts and answers pass {columns_flag(pair)}, or for plain text {as_text}"
    if third_key := next(free_keys, ""):
        triple = {"prompt": pair["prompt"], "chosen": pair["completion"], "rejected": third_key}
        advice += f", or if the second answer is worse than the first {columns_flag(triple)}"
    return advice


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and any(character.isalpha() for character in value)


def _is_id(key: str) -> bool:
    return key in ID_KEYS or key.endswith("_id")
