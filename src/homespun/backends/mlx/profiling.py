"""What a step computes. MLX times no single operation, so this is its graph, and on a Mac a capture for Xcode."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx


@contextmanager
def profiled(folder: Path) -> Iterator[Path]:
    """Yields the file to which the engine writes a pass's graph."""
    capture = mx.default_device() == mx.gpu and os.environ.get("MTL_CAPTURE_ENABLED") == "1"
    graph = folder / "graph.dot"
    graph.touch()
    if capture:
        mx.metal.start_capture(str(folder / "step.gputrace"))
    try:
        yield graph
    finally:
        if capture:
            mx.synchronize()
            mx.metal.stop_capture()
    counts = Counter(re.findall(r'label ?="([^"]+)", shape=rectangle', graph.read_text(encoding="utf-8")))
    lines = [f"{count:6} in a pass  {name[:70]}\n" for name, count in counts.most_common(15)]
    note = "MLX does not time operations. On a Mac, MTL_CAPTURE_ENABLED=1 adds a GPU capture that Xcode times.\n"
    (folder / "table.txt").write_text("".join(lines) + note, encoding="utf-8")
