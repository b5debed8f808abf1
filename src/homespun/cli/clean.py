"""`homespun clean`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import homespun
from homespun.cli.flags import Json
from homespun.display.columns import print_columns
from homespun.display.terminal import print_json, print_result
from homespun.errors import HomespunError
from homespun.storage.cache_contents import KINDS
from homespun.storage.files import cache_folder
from homespun.units import size

if TYPE_CHECKING:
    from homespun.commands.cleaning import Cleaning, Item

Yes = Annotated[bool, Parameter(negative=(), show_default=False)]


def clean(*runs: str, yes: Yes = False, json: Json = False) -> None:
    """Show the moved-aside runs, spare checkpoints and unused caches. With --yes, remove them.

    Args:
        runs: Clean only these runs and their moved-aside copies, and leave the cache alone.
        yes: Remove what is listed. Without it, nothing is changed.
    """
    cleaning = homespun.clean(*runs, yes=yes)
    if json:
        print_json(cleaning)
    else:
        _print_cleaning(cleaning)
    if cleaning.failed:
        failures = "".join(f"\n  {item.path}: {item.reason}" for item in cleaning.failed)
        raise HomespunError(f"These could not be removed. Once that is fixed, run the same command again.{failures}")


def _print_cleaning(cleaning: "Cleaning") -> None:
    _print_items("Removed" if cleaning.freed else "Would remove", cleaning.items)
    _print_items("Kept", cleaning.kept)
    if cleaning.freed and (cleaning.items or cleaning.failed):
        print_result(f"Freed {size(cleaning.bytes)}.")
    elif cleaning.items:
        print_result(f"That would free {size(cleaning.bytes)}. Nothing was removed: add --yes to do it.")
    else:
        print_result("There is nothing to remove.")


def _print_items(title: str, items: Sequence["Item"]) -> None:
    """The cache's entries are many and their names say nothing, so they get a line for each reason."""
    if not items:
        return
    cache = cache_folder()
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for item in items:
        is_entry = item.path.parent.parent == cache and item.path.parent.name in KINDS
        sizes[str(cache if is_entry else item.path), item.reason] += item.bytes
    print_result(f"{title}:")
    print_columns([("", size(total), *line) for line, total in sizes.items()], right_aligned=(1,))
    print_result()
