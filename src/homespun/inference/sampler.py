"""The options of sampling. backends/sampling.py chooses each token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from homespun.backends.sampling import LogitFilters
from homespun.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Sampler(LogitFilters):
    max_tokens: int = 200
    seed: int | None = None
    stop: str | Sequence[str] = ()  # the text ends before the first of these strings

    def __post_init__(self) -> None:
        # The ranges of floats are written with `not`, so that NaN is refused too.
        if self.max_tokens < 1:
            raise InputError(f"max_tokens must be 1 or more, not {self.max_tokens}.")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise InputError(f"top_k must be 0 or more, not {self.top_k}.")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, not {self.min_p}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")
        if self.seed is not None and self.seed < 0:
            raise InputError(f"seed must be 0 or more, not {self.seed}.")
        if not isinstance(self.stop, Sequence) or not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise InputError(f"stop must be a string or a list of strings, and none may be empty, not {self.stop!r}.")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


@dataclass(frozen=True, kw_only=True)
class BiasedSampler(Sampler):
    """With the options of the OpenAI API that add to the logits. Its penalties count only the answer's own tokens."""

    presence_penalty: float = 0.0  # is subtracted from the logit of each token that the answer has
    frequency_penalty: float = 0.0  # likewise, once for each time that it has it
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by token id

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("presence_penalty", "frequency_penalty"):
            if not -2 <= getattr(self, name) <= 2:
                raise InputError(f"{name} must be from -2 to 2, not {getattr(self, name)}.")
        for token, bias in self.logit_bias.items():
            if token < 0 or not -100 <= bias <= 100:
                raise InputError(f"logit_bias must map token ids to values from -100 to 100, not {token} to {bias}.")

    @property
    def has_offsets(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias)
