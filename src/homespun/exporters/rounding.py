"""Checking that an export's smaller dtype does not round a LoRA fine-tune away."""

import math
from dataclasses import dataclass

import numpy as np

from homespun.errors import HomespunError
from homespun.loading.pretrained import Pretrained
from homespun.storage.safetensors_io import Array

MAX_SHARE_LOST = 0.25  # of the change that the adapters make; a matter of judgement


@dataclass
class RoundingCheck:
    """Compares three versions of each adapted matrix: the `base`, the `exact` merge, and the merge as `stored`."""

    model: Pretrained
    change_squared: float = 0.0  # the sum of |exact - base|^2
    error_squared: float = 0.0  # the sum of |stored - exact|^2
    stored_along_change: float = 0.0  # the sum of (stored - base) . (exact - base)

    def add(self, name: str, rows: slice, exact: Array, stored: Array) -> None:
        base = self.model.frozen(name, rows).astype(np.float32)
        stored = stored.astype(np.float32)
        change = exact - base
        self.change_squared += float(np.vdot(change, change))
        self.error_squared += float(np.vdot(stored - exact, stored - exact))
        self.stored_along_change += float(np.vdot(stored - base, change))

    def share_lost(self, quantized: bool) -> float:
        if not self.change_squared:
            return 0.0
        if quantized:
            # Quantizing is known to add noise, so what matters is whether the change survives beneath it. It does not
            # if the base was quantized the same way, because each weight is then rounded back to its old value.
            return 1 - self.stored_along_change / self.change_squared
        return math.sqrt(self.error_squared / self.change_squared)

    def require_fine_tune_kept(self, storage: str, quantized: bool) -> None:
        lost = self.share_lost(quantized)
        if lost > MAX_SHARE_LOST:
            raise HomespunError(
                f"Exporting with {storage} would round away {lost:.0%} of what the fine-tune changed. "
                "Use a larger --dtype or more --quant-bits, or keep the adapters separate with --format adapter."
            )
