"""Which entries of the cache this process is using. Each is leased, so that `homespun clean` leaves it alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from homespun.storage.leases import Lease


class _Use:
    def __init__(self) -> None:
        self.leases: dict[Path, Lease] = {}
        self.report: Callable[[Path], None] = lambda entry: None


_whole_process = _Use()
_open_blocks: list[_Use] = []


def use(entry: Path) -> Path:
    """Lease an entry, which may not exist yet, until the end of `using_cache`, or else of the process."""
    for each in list(_open_blocks) or [_whole_process]:  # blocks of other threads cannot be told from this one's
        if entry not in each.leases:
            each.leases[entry] = Lease(entry)
            each.report(entry)
    return entry


@contextmanager
def using_cache() -> Iterator[None]:
    """The entries that are used in this block are free again after it, even if the process is a notebook's."""
    block = _Use()
    _open_blocks.append(block)
    try:
        yield
    finally:
        _open_blocks.remove(block)
        for lease in block.leases.values():
            lease.release()


def report_use(report: Callable[[Path], None]) -> None:
    """Call `report` with each entry that the innermost block has used, and with each that it goes on to use."""
    innermost = _open_blocks[-1] if _open_blocks else _whole_process
    innermost.report = report
    for entry in list(innermost.leases):
        report(entry)
