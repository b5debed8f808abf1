"""Which of the files in a folder are trained on. Each of the others is left out with a reason.

A file that is named directly is never left out, so that a fault in it is an error.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from homespun.data import kinds
from homespun.data.columns import unknown_columns_advice
from homespun.data.kinds import CHAT, PREFERRED, TEXT, DataKind, detect_kind, kind_of
from homespun.data.readers.document_formats import LIBRARIES, document_blocks
from homespun.data.readers.files import content_key, format_of, is_document, is_file_name, list_folder
from homespun.data.readers.hub import is_remote, local_files
from homespun.data.readers.rows import ReadOptions, RowStats, read_rows
from homespun.data.selection_report import describe_left_out, report_files
from homespun.errors import InputError
from homespun.hardware.devices import installed
from homespun.storage.cache import cached
from homespun.storage.files import read_json, write_json

CACHE_FORMAT = 2  # raise it when a file that was left out could now be read
PROBED_ROWS = 100  # a table holds no training data if none of its first rows does

PACKAGE_FOLDERS = {"node_modules", "site-packages"}
ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|changelog|notice)\b", re.IGNORECASE)
HELD_OUT_NAME = re.compile(r"(valid|val|validation|dev|eval|test)[-_\d]*(of[-\d]+)?\.", re.IGNORECASE)
MESSAGE_PLACE = re.compile(r"^(, line \d+)?[,:]? ")  # what follows the file's name in an error


@dataclass(frozen=True)
class Selection:
    """What became of the files that folders and globs stand for."""

    used: list[Path]
    left_out: dict[Path, str]  # the reason for each

    def keep(self, files: Sequence[Path]) -> list[Path]:
        return [path for path in files if path not in self.left_out]


def usable_files(entries: Sequence[str], read_options: ReadOptions, tokens: int | None) -> list[Path]:
    """`local_files`, less those that are left out, for a command that has no run to resume."""
    kind = choose_kind(entries, read_options, tokens)
    selection = select_files(entries, "data", kind, read_options)
    require_files(entries, "data", selection)
    report_files("data", selection.used, selection.left_out)
    return selection.keep(local_files(entries, tokens=tokens))


def choose_kind(
    entries: Sequence[str], read_options: ReadOptions, hub_tokens: int | None, wanted: DataKind | None = None
) -> DataKind:
    """Files that are named directly decide. Otherwise the more specific kind does, unless another outweighs it.

    Beside chats, preference data is used only if that is the `wanted` kind.
    """
    folders = _folders(entries)
    named = [entry for entry in entries if entry not in folders]
    if named:
        return detect_kind(local_files(named, tokens=hub_tokens), read_options)

    sizes = defaultdict(list)  # of each kind's files
    for path, (kind_name, _) in _survey(_candidates(entries, "data")[0], read_options).items():
        # Scripts and a README often come with a dataset, and say nothing about its kind.
        if format_of(path) != "source" and not ABOUT_THE_DATA.match(path.name):
            sizes[kind_name].append(path.stat().st_size)
    if not sizes.keys() - {None}:  # the reasons are more use than a complaint about some setting for chats
        require_files(entries, "data", select_files(entries, "data", TEXT, read_options))
    present = [kind for kind in kinds.KINDS if sizes[kind.name]]
    preferences = [kind for kind in present if PREFERRED.reads(kind.name)]
    if wanted and (usable := [kind for kind in preferences if wanted.reads(kind.name)]):
        return usable[0]
    if CHAT in present:
        present = [kind for kind in present if kind not in preferences]
    chosen, *others = present or [TEXT]
    for kind in others:
        if len(sizes[kind.name]) > len(sizes[chosen.name]) and sum(sizes[kind.name]) > sum(sizes[chosen.name]):
            chosen = kind
    return chosen


def select_files(
    entries: Sequence[str], setting: str, kind: DataKind, read_options: ReadOptions, for_training: bool = False
) -> Selection:
    candidates, left_out = _candidates(entries, setting)
    used = []
    for path, (kind_name, problem) in _survey(candidates, read_options).items():
        if kind_name is None:
            left_out[path] = problem
        elif not kind.reads(kind_name):
            left_out[path] = (
                f"this is {kind_name} data, and the run's is {kind.name}. To train on it, name it in a run of its own."
            )
        else:
            used.append(path)
    if for_training:
        left_out |= _held_out_tables(used)
    for entry in entries:
        if is_file_name(entry):
            left_out.pop(Path(entry).expanduser(), None)
    return Selection([path for path in used if path not in left_out], left_out)


def require_files(entries: Sequence[str], setting: str, selection: Selection) -> None:
    """Refuse a folder of which every file was left out."""
    for entry in _folders(entries):
        listing = list_folder(entry, setting)
        if not selection.keep(listing.files):
            left_out = {path: selection.left_out[path] for path in listing.files} | listing.left_out
            raise InputError(f"{setting}: no file in {entry} can be used.\n{describe_left_out(left_out)}")


def _folders(entries: Sequence[str]) -> dict[str, None]:
    """The entries that are folders or globs, in order."""
    return dict.fromkeys(entry for entry in entries if not is_remote(entry) and not is_file_name(entry))


def _candidates(entries: Sequence[str], setting: str) -> tuple[list[Path], dict[Path, str]]:
    """The files that are worth opening, and the reasons for the rest."""
    files = []
    left_out: dict[Path, str] = {}
    for entry in _folders(entries):
        listing = list_folder(entry, setting)
        left_out |= listing.left_out
        for path in listing.files:
            if PACKAGE_FOLDERS.intersection(path.parts) - set(Path(entry).absolute().parts):
                left_out[path] = "part of an installed package. To use it, name its folder."
            else:
                files.append(path)
    return files, left_out


def _held_out_tables(files: Sequence[Path]) -> dict[Path, str]:
    """A table such as test.csv is not training data if it lies beside one such as train.csv."""
    tables = [path for path in files if not is_document(path)]
    split_folders = {path.parent for path in tables if path.name.lower().startswith("train")}
    reason = "its name marks it as held out. Pass it to --val-data, or name it in --data to train on it."
    return {path: reason for path in tables if path.parent in split_folders and HELD_OUT_NAME.match(path.name)}


def _survey(files: Sequence[Path], read_options: ReadOptions) -> dict[Path, tuple[str | None, str]]:
    """For each file, the name of its kind, or None and what is wrong. It is cached, as it may read a whole corpus."""
    if not files:
        return {}

    def write_verdicts(folder: Path) -> None:
        write_json(folder / "verdicts.json", {"verdicts": [_verdict(path, read_options) for path in files]})

    libraries = [installed(name) for name in (*LIBRARIES.values(), "python_calamine")]
    key = (CACHE_FORMAT, content_key(files), [path.name for path in files], read_options, libraries)
    verdicts = read_json(cached("surveys", key, write_verdicts) / "verdicts.json")["verdicts"]
    return dict(zip(files, verdicts, strict=True))


def _verdict(path: Path, read_options: ReadOptions) -> tuple[str | None, str]:
    try:
        if not is_document(path):
            return _table_verdict(path, read_options)
        for _ in document_blocks(path, RowStats()):
            if format_of(path) == "pdf":  # one page shows that it has text, but a wrong encoding can show anywhere
                break
        return TEXT.name, ""
    except InputError as error:
        return None, MESSAGE_PLACE.sub("", str(error).removeprefix(str(path)))


def _table_verdict(path: Path, read_options: ReadOptions) -> tuple[str | None, str]:
    """A bad first row does not rule out a table."""
    for row in islice(read_rows([path], read_options, RowStats(skip_bad_rows=True)), PROBED_ROWS):
        if kind := kind_of(row, read_options):
            return kind.name, ""
    for row in read_rows([path], read_options, RowStats()):  # this time a bad row raises, and so gives the reason
        fields = row.fields or {}
        advice = unknown_columns_advice(fields, read_options.columns)
        return None, f"none of its columns, {list(fields)!s:.120}, is known as text or a chat. {advice}."
    return None, "it has no rows."
