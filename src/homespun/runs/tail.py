"""Following a file of JSON lines that a run appends to, and now and then replaces."""

from collections.abc import Iterator
from pathlib import Path

from homespun.runs.metrics import parse_records
from homespun.runs.traces import Event

BLOCK_BYTES = 2**20
REMEMBERED_BYTES = 2**14  # dozens of rows. They hold timings, so no other run, and no step done again, has the same
START = b'{"kind": "start"'


class Tail:
    """The file is open only while a block is read, because Windows cannot replace a file that is open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0  # of the first line that has not been given yet
        self._last_bytes = b""  # those before `offset`

    def was_rewritten(self) -> bool:
        """Whether what has been read no longer holds, as after a resume or --overwrite. Inodes are reused."""
        remembered = len(self._last_bytes)
        return read_lines(self.path, self.offset - remembered, remembered) != self._last_bytes

    def skip_to(self, offset: int) -> None:
        """Go on with the first line that begins at `offset` or later."""
        if offset > self.offset:
            self._last_bytes = read_lines(self.path, offset - 1, 1)
            self.offset = offset - 1 + len(self._last_bytes)

    def blocks(self) -> Iterator[tuple[int, bytes]]:
        """The lines that are new and complete, a block at a time, each with its offset. It ends at a rewrite."""
        while True:
            # What was remembered is read again with the block, so that both are surely of one file.
            remembered = len(self._last_bytes)
            lines = read_lines(self.path, self.offset - remembered, remembered + BLOCK_BYTES)
            if len(lines) <= remembered or not lines.startswith(self._last_bytes):
                return
            offset = self.offset
            self.offset += len(lines) - remembered
            self._last_bytes = lines[-REMEMBERED_BYTES:]
            yield offset, lines[remembered:]


def read_lines(path: Path, offset: int, size: int) -> bytes:
    """These bytes and the rest of the line that they end in, without a last line that is still being written."""
    if size == 0:
        return b""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            content = file.read(size)
            if not content.endswith(b"\n"):
                content += file.readline()
    except FileNotFoundError:
        return b""
    return content[: content.rfind(b"\n") + 1]


class Starts:
    """The `start` events of health.jsonl. They are searched for, which is far quicker than parsing every line."""

    def __init__(self, path: Path) -> None:
        self._tail = Tail(path)
        self.events: list[Event] = []  # without those whose steps were all done again, so their steps rise
        self.latest_offset = 0  # of the line of the last one

    def update(self) -> None:
        if self._tail.was_rewritten():
            self._tail = Tail(self._tail.path)
            self.events = []
            self.latest_offset = 0
        for offset, block in self._tail.blocks():
            end = 0
            while (begin := block.find(START, end)) >= 0:
                end = block.index(b"\n", begin)
                for event in parse_records([block[begin:end]]):
                    self.events = [*(earlier for earlier in self.events if earlier["step"] < event["step"]), event]
                    self.latest_offset = offset + begin

    @property
    def latest(self) -> Event:
        """Empty if the run has never started."""
        return self.events[-1] if self.events else {}
