"""metrics.jsonl: one JSON object for each step and each validation."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from homespun.storage.files import write_blocks

Record = dict[str, Any]

TAIL_BYTES = 2**16  # hundreds of rows


def read_metrics(path: Path) -> Iterator[Record]:
    """A line that a kill cut short, or that is still being written, is skipped."""
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        yield from parse_records(file)


def latest_step(path: Path) -> int:
    return max((record["step"] for record in latest_records(path)), default=0)


def latest_records(path: Path) -> list[Record]:
    """Only the end of the file is read."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        return list(parse_records(file))


def parse_records(lines: Iterable[str | bytes]) -> Iterator[Record]:
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record


def write_metrics(path: Path, records: Iterable[Record]) -> None:
    write_blocks(path, (_json_line(record).encode() for record in records))


class MetricsLog:
    def __init__(self, path: Path, step: int, validated: int) -> None:
        """Continue from a checkpoint at `step`, whose latest validation was at step `validated`.

        Rows that were written after the checkpoint describe work that will be done again, so they are removed.
        """

        def kept_records() -> Iterator[Record]:
            for record in read_metrics(path):
                last_kept_step = validated if "val_loss" in record else step
                if record["step"] <= last_kept_step:
                    yield record

        write_metrics(path, kept_records())
        self.file = path.open("ab")

    def write(self, record: Record) -> None:
        self.file.write(_json_line(record).encode())
        self.file.flush()

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()


def _json_line(record: Record) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    row = dict(record)
    for key, value in record.items():
        if isinstance(value, float) and not math.isfinite(value):
            row[key] = None
    return json.dumps(row) + "\n"
