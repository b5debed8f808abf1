"""One metric over a run of any length, in bounded memory and with its spikes. Unlike `Buckets`, it takes arrays."""

import numpy as np

from homespun.storage.safetensors_io import Array

# A point stands for one step or for several in a row. Its place is that of the last, and its mean is total / weight.
PLACE = ("step", "tokens", "seconds")
POINT = np.dtype([(name, float) for name in (*PLACE, "total", "weight", "low", "high")])
MAX_POINTS = 8192


class Points:
    def __init__(self, array: Array | None = None, width: int = 1) -> None:
        self.array = np.empty(0, POINT) if array is None else array
        self.width = width  # the steps that share a point: a power of 2, so that points stay put as the run grows

    def extended(self, points: Array) -> "Points":
        return Points(_merged(np.concatenate([self.array, points]), self.width), self.width).at_most(MAX_POINTS)

    def between(self, first: float, last: float) -> "Points":
        """Those that stand for any of these steps."""
        steps = self.array["step"]
        bucket_starts = (steps - 1) // self.width * self.width + 1
        return Points(self.array[(steps >= first) & (bucket_starts <= last)], self.width)

    def at_most(self, count: int) -> "Points":
        array, width = self.array, self.width
        while len(array) > count:
            width *= 2
            array = _merged(array, width)
        return Points(array, width)


def _merged(points: Array, width: int) -> Array:
    """Steps 1 to `width` become one point, and so on. The validation of step 0 stays by itself."""
    if width == 1 or len(points) == 0:
        return points
    buckets = (points["step"] - 1) // width
    is_new = np.append(True, buckets[1:] != buckets[:-1])
    firsts = np.flatnonzero(is_new)
    merged = points[np.append(is_new[1:], True)]  # a copy of the last of each bucket
    for name, combine in (("total", np.add), ("weight", np.add), ("low", np.minimum), ("high", np.maximum)):
        merged[name] = combine.reduceat(points[name], firsts)
    return merged
