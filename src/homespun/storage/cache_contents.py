"""Telling Homespun's entries from whatever else is in the folder that HOMESPUN_CACHE names."""

import re
from collections.abc import Iterator
from pathlib import Path

from homespun.storage.disk_usage import is_link, walk
from homespun.storage.files import cache_folder, partial_target

# The kinds of entry that can be made again, and what a user is told that they are. Two kinds are not here: `trusted`
# is the user's consent to run some code, and `hub-lists` names revisions that the hub may no longer offer.
KINDS = {
    "text": "tokenized data",
    "chats": "tokenized data",
    "bpe": "trained tokenizers",
    "demo": "the demo's corpus",
    "rows": "rows given in Python",
    "hub": "rows of hub datasets",
    "hub-blocks": "unfinished downloads",
    "received": "files from other machines",
    "received-models": "notes on files and runs",
    "packed": "packed base models",
    "teachers": "teachers' log-probabilities",
    "kernels": "compiled kernels",
    "selftest": "self-test verdicts",
    "mlx-lm-verdicts": "self-test verdicts",
    "rooflines": "measured speeds",
    "bandwidths": "measured speeds",
    "hf-models": "notes on files and runs",
    "surveys": "notes on files and runs",
    "image-names": "notes on files and runs",
    "left-out": "notes on files and runs",
    "digests": "notes on files and runs",
    "needs": "notes on files and runs",
}
FILE_KINDS = ("digests", "needs")  # An entry of any other kind is a folder.
ENTRY_NAME = re.compile(r"[0-9a-f]{24}")
# The last is a block's offset.
NAME_IN_ENTRY = re.compile(
    r"ready|incoming|lock|beaten|logprobs\.sqlite(-journal)?|(rates|listing|model|[0-9a-f]{24})\.json|\d+"
)


def entries(kind: str) -> Iterator[Path]:
    """The entries of one kind, whole or partial, without any that is or holds a link."""
    folder = cache_folder() / kind
    if not folder.is_dir() or is_link(folder):
        return
    for path in sorted(folder.iterdir()):
        if _is_named(path, ENTRY_NAME) and _looks_like_entry(kind, path):
            yield path


def _looks_like_entry(kind: str, path: Path) -> bool:
    if path.is_dir() == (kind in FILE_KINDS):
        return False
    inside = [each for each, _ in walk(path)]
    has_own_names = all(_is_named(each, NAME_IN_ENTRY) for each in inside if each.parent == path)
    return has_own_names and not any(map(is_link, inside))


def _is_named(path: Path, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(partial_target(path) or path.name))
