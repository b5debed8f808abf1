"""What an export tells its caller: where it is, and what quantizing cost."""

import sys
from dataclasses import dataclass
from typing import Literal

from homespun.results import readable

if sys.platform == "win32":  # before Python 3.12, only these two can be subclassed
    from pathlib import WindowsPath as SystemPath
else:
    from pathlib import PosixPath as SystemPath

ENOUGH_KEPT = 0.75  # a smaller share gets a warning; a matter of judgement


@readable
@dataclass(frozen=True)
class Gain:
    """How much of a fine-tune's gain over its base a quantized export keeps. What is not known is None."""

    summary: str  # all of this in plain words, or why it was not measured
    measure: Literal["loss", "margin"] | None = None  # what the next three are
    base: float | None = None
    run: float | None = None
    export: float | None = None
    kept: float | None = None  # (export - base) / (run - base), if the run's gain is beyond noise
    kept_error: float | None = None  # half the width of its 95% interval
    rows: int = 0
    held_out: bool = False  # if not, the rows are training rows

    @property
    def is_poor(self) -> bool:
        return self.kept is not None and self.kept < ENOUGH_KEPT


class ExportPath(SystemPath):
    """The export's folder."""

    bits_per_weight: float | None = None  # of a GGUF model
    gain: Gain | None = None  # of a quantized export of a run
    url: str | None = None  # of the repository that it was pushed to
