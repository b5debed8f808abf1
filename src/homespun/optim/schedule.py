"""The learning rate over a run."""

import math
from dataclasses import dataclass

WSD_DECAY = 0.6  # the share of the run after warm-up over which `wsd` decays


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    warmup: float  # steps, or a share of the run if below 1
    floor: float  # a share of the peak

    def at_step(self, step: int, steps: int) -> float:
        """The peak falls on the last step of warm-up, and the floor on the last step of the run."""
        if self.kind == "rising":
            return self.at_time(step, (step - 1) / max(steps - 1, 1))
        warmup = max(1, round(self.warmup if self.warmup >= 1 else self.warmup * steps))
        return self._rate(step / warmup, (step - warmup) / max(steps - warmup, 1))

    def at_time(self, step: int, done: float) -> float:
        """For a run that ends by the clock. `done` is the share of its time that has passed after this step."""
        if self.kind == "rising":  # by equal factors, from the floor to the peak
            return self.peak * self.floor ** (1 - done)
        if 0 < self.warmup < 1:
            return self._rate(done / self.warmup, (done - self.warmup) / (1 - self.warmup))
        return self._rate(step / max(self.warmup, 1), done)

    def _rate(self, warmed: float, decayed: float) -> float:
        decayed = min(max(decayed, 0.0), 1.0)
        left = {
            "constant": 1.0,
            "linear": 1 - decayed,
            "cosine": (1 + math.cos(math.pi * decayed)) / 2,
            "wsd": min(1.0, (1 - decayed) / WSD_DECAY),
        }[self.kind]
        return self.peak * min(warmed, self.floor + (1 - self.floor) * left)
