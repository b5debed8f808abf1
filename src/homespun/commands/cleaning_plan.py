"""What `homespun clean` has found: what may go, and what stays although it looks as if it could."""

from dataclasses import dataclass, field
from pathlib import Path

from homespun.storage.leases import is_leased
from homespun.storage.locks import is_locked

LEFTOVER = "left by an interrupted write"
IN_USE = "in use by a running command"


@dataclass(frozen=True)
class Spare:
    path: Path
    reason: str
    leased_as: tuple[Path, ...] = ()  # a lease on any of these keeps it
    lock: Path | None = None  # and so does a process that holds this

    def is_in_use(self) -> bool:
        return is_leased(*self.leased_as) or (self.lock is not None and is_locked(self.lock))


@dataclass
class CleaningPlan:
    spare: dict[Spare, tuple[int, int] | None] = field(default_factory=dict)  # each with its `version`
    kept: dict[Path, str] = field(default_factory=dict)  # each with the reason

    def remove(self, spare: Spare) -> None:
        if spare.is_in_use():
            self.keep(spare.path, IN_USE)
        else:
            self.spare[spare] = version(spare.path)

    def keep(self, path: Path, reason: str) -> None:
        self.kept[path] = reason


def version(path: Path) -> tuple[int, int] | None:
    """It changes if the path is written again, as when a run resumes between the plan and the removal."""
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
