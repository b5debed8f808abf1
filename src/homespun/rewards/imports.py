"""Which files a reward imports from its folder. Another machine needs those too, and none of the others."""

import ast
from collections.abc import Iterator
from pathlib import Path


def with_neighbours(file: Path) -> dict[str, Path]:
    """The file and what it imports from its folder, directly or not, each by its path within that folder.

    The standard library's modulefinder would fail on a folder without an `__init__.py` that has a module's name.
    """
    folder = file.resolve().parent
    found = {file.name: file}
    unread = [file.name]
    while unread:
        name = unread.pop()
        for module in _imported_modules(found[name], package=name.split("/")[:-1]):
            for candidate in _files_run_by_importing(module):
                if candidate not in found and (folder / candidate).is_file():
                    found[candidate] = folder / candidate
                    unread.append(candidate)
    return found


def _imported_modules(file: Path, package: list[str]) -> Iterator[list[str]]:
    """The parts of each one's full name. In `from a import b`, `b` may be a module too."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it fails on every machine alike
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            module = start + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


def _files_run_by_importing(module: list[str]) -> Iterator[str]:
    for length in range(1, len(module) + 1):
        stem = "/".join(module[:length])
        yield f"{stem}.py"
        yield f"{stem}/__init__.py"
