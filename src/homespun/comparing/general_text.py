"""The text on which forgetting is measured. A language model wrote general_text.txt for this purpose."""

from collections.abc import Sequence
from pathlib import Path

from homespun.comparing.contenders import Contender
from homespun.comparing.held_out import open_text_for
from homespun.data.dataset import Dataset
from homespun.data.kinds import detect_kind
from homespun.data.readers.hub import local_files
from homespun.data.readers.rows import ReadOptions
from homespun.data.stored_rows import source_name
from homespun.errors import InputError

BUILT_IN = Path(__file__).with_suffix(".txt")
MAX_TOKENS = 2**15  # of a larger text, evenly spaced passages are scored
READ_OPTIONS = ReadOptions(skip_bad_rows=False, columns={})


def general_text_files(entries: Sequence[str]) -> list[Path]:
    """The user's files, or else the built-in text."""
    files = local_files(entries, "general_text", tokens=MAX_TOKENS) if entries else [BUILT_IN]
    if detect_kind(files, READ_OPTIONS).uses_chat_template:
        raise InputError(f"general_text should be plain text, and {source_name(files[0])} holds chats.")
    return files


def open_general_text(files: Sequence[Path], contender: Contender, seq_len: int) -> Dataset:
    text = open_text_for(contender, files, READ_OPTIONS, seq_len)
    return text.split(MAX_TOKENS, contender.text_tokenizer)[1] if text.tokens > 2 * MAX_TOKENS else text
