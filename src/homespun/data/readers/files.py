"""From what the user typed to a list of files, and from the files to a digest of their content."""

import glob
import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from homespun.errors import InputError
from homespun.storage.digests import file_digest
from homespun.storage.files import cache_folder, fingerprint

# Run folders of the first release know only these suffixes.
FIRST_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
    ".markdown": "text",
}
# Markup and source code, which are read as the text that they are.
SOURCE_SUFFIXES = (
    ".rst .tex .adoc .org .mdx .qmd .rmd .py .pyi .js .mjs .jsx .ts .tsx .vue .css .scss .c .h .cc .cpp .hpp .cu .cs "
    ".java .kt .scala .go .rs .swift .m .rb .php .pl .lua .r .jl .hs .ml .ex .exs .erl .clj .lisp .el .dart .zig .f90 "
    ".sql .sh .bash .zsh .ps1"
)
FORMATS = {
    **FIRST_FORMATS,
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "spreadsheet"),
    ".pdf": "pdf",
    ".docx": "docx",
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys(SOURCE_SUFFIXES.split(), "source"),
}
DOCUMENT_FORMATS = ("text", "source", "pdf", "docx", "html")
COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
READABLE = (
    "Homespun reads .txt .md .rst .html .pdf .docx and source code as documents, and .jsonl .json .csv .tsv .parquet "
    ".xlsx .xls .ods as rows"
)


FileVersions = Mapping[Path, tuple[int, str]]  # when each file was last written, and its digest


@dataclass
class FolderListing:
    """What a folder or a glob stands for, as far as names can tell."""

    files: list[Path] = field(default_factory=list)  # those of a known format
    left_out: dict[Path, str] = field(default_factory=dict)  # the other files and folders, each with the reason
    linked: set[Path] = field(default_factory=set)  # the files that are reached through a link to a folder


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    for suffix in COMPRESSION_SUFFIXES:
        name = name.removesuffix(suffix)
    return FORMATS.get(os.path.splitext(name)[1])


def is_document(path: Path) -> bool:
    """Whether the whole file is one document, and not a table of rows."""
    return format_of(path) in DOCUMENT_FORMATS


def is_file_name(pattern: str) -> bool:
    """Whether it names one file directly, and is not a folder or a glob."""
    return os.path.isfile(os.path.expanduser(pattern))


def find_files(patterns: Sequence[str], setting: str = "data") -> list[Path]:
    """Each file once, in an order that does not depend on the file system. Errors name `setting`."""
    files = [file for pattern in patterns for file in _files_matching(pattern, setting)]
    if len(files) == 1:
        return files
    by_real_path: dict[str, Path] = {}
    for file in files:
        by_real_path.setdefault(os.path.realpath(file), file)
    return list(by_real_path.values())


def _files_matching(pattern: str, setting: str) -> list[Path]:
    if not is_file_name(pattern):
        return list_folder(pattern, setting).files
    path = Path(pattern).expanduser()
    if not format_of(path):
        raise InputError(f"{setting}: {path} has an unsupported file type. {READABLE}.")
    return [path]


def list_folder(pattern: str, setting: str = "data") -> FolderListing:
    """`pattern` is a folder or a glob."""
    path = Path(pattern).expanduser()
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not pattern or not matches:  # An empty pattern would stand for the current folder.
        raise InputError(f"{setting}: {pattern!r} does not exist.")

    listing = FolderListing()
    visited: set[Path] = set()
    for match in matches:
        if match.is_dir():
            _add_folder(match, listing, visited)
        else:
            _add_file(match, listing)
    listing.files = list(dict.fromkeys(listing.files))
    for file in listing.files:  # A glob can match a file inside a folder that is left out.
        listing.left_out.pop(file, None)
    if not listing.files:
        raise InputError(f"{setting}: {pattern} has no file of a known type. {READABLE}.")
    return listing


def _add_folder(top: Path, listing: FolderListing, visited: set[Path]) -> None:
    """Each real folder is visited once, so links cannot loop. Links come last, so a folder goes by its own name."""
    first_new = len(listing.files)
    above = top.resolve().parents
    pending = deque([(top, False)])
    while pending:
        folder, is_linked = pending.popleft()
        real_folder = folder.resolve()
        if real_folder in visited:
            continue
        if real_folder in above:
            listing.left_out[folder] = "a link to a folder above this one. To use it, name it."
            continue
        visited.add(real_folder)
        try:
            children = sorted(folder.iterdir())
        except OSError as error:
            listing.left_out[folder] = f"it cannot be read: {error.strerror}."
            continue
        for child in children:
            if child.name.startswith("."):
                listing.left_out[child] = "hidden. To use it, name it."
            elif not os.path.isdir(child):
                _add_file(child, listing)
                if is_linked:
                    listing.linked.add(child)
            elif os.path.exists(child / "run.json") or child.resolve() == cache_folder().resolve():
                # Otherwise `--data .` would take in its own metrics, and differ at each resume.
                listing.left_out[child] = "Homespun's own folder."
            elif child.is_symlink():
                pending.append((child, True))
            else:
                pending.appendleft((child, is_linked))
    listing.files[first_new:] = sorted(listing.files[first_new:], key=Path.as_posix)


def _add_file(path: Path, listing: FolderListing) -> None:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        listing.left_out[path] = "it cannot be opened. Check its permissions, or where the link points."
    elif format_of(path):
        listing.files.append(path)
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        listing.left_out[path] = "an image is used only where a chat names it."
    else:
        listing.left_out[path] = "a type that Homespun does not read. To use it, save it as .txt, .docx, .pdf or .csv."


def newly_found_files(pattern: str) -> set[Path]:
    """The files of a folder or a glob that the first release passed over, and that its runs therefore lack."""
    listing = list_folder(pattern)
    first_formats = set(FIRST_FORMATS.values())
    return {path for path in listing.files if path in listing.linked or format_of(path) not in first_formats}


def file_versions(files: Sequence[Path]) -> FileVersions:
    """Taken before the files are read, for `require_unchanged` afterwards."""
    versions = {}
    for path in files:
        digest = file_digest(path)
        versions[path] = (path.stat().st_mtime_ns, digest)
    return versions


def require_unchanged(versions: FileVersions) -> None:
    """What was read from a file while it changed belongs to neither version, so it must not be cached or trained on."""
    for path, version in file_versions(list(versions)).items():
        if version != versions[path]:
            raise InputError(f"{path} changed while it was being read. Once it is complete, run the command again.")


def content_key(files: Sequence[Path]) -> str:
    """A digest that changes when any byte does, and not when the files move. Run folders store it."""
    return fingerprint([(_stored_format(path), file_digest(path)) for path in files])


def _stored_format(path: Path) -> str | None:
    """Source code had no format when runs first stored the digest of their `attention_code`."""
    file_format = format_of(path)
    return None if file_format == "source" else file_format
