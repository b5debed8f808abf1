"""An operator-level trace of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity


@contextmanager
def profiled(folder: Path, device: torch.device) -> Iterator[None]:
    cuda = device.type == "cuda"
    with torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if cuda else [])]
    ) as profiler:
        yield
    profiler.export_chrome_trace(str(folder / "trace.json"))
    times = {
        (each.key, each.count): each.self_device_time_total if cuda else each.self_cpu_time_total
        for each in profiler.key_averages()
    }
    total = sum(times.values()) or 1
    costliest = sorted(times.items(), key=lambda pair: -pair[1])[:15]
    lines = [
        f"{micros / total:6.1%} {micros / 1000:9.1f} ms {count:6} calls  {name[:70]}\n"
        for (name, count), micros in costliest
    ]
    (folder / "table.txt").write_text("".join(lines), encoding="utf-8")
