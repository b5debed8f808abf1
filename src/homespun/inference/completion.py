"""What a prompt was answered with."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """One prompt's answer, with its tokens and why it ended."""

    index: int  # of the prompt, among those that were given together
    text: str
    token_ids: list[int]  # all that were generated, so also the end-of-text token or those of a stop string
    logprobs: list[float]  # of each token, in the model's own distribution: before the temperature and the filters
    prompt_tokens: int
    finish_reason: FinishReason  # "length" is `max_tokens` or the end of the model's context

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)
