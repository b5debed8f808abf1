"""How many tokens a model can take in one sequence."""

import math
from typing import NamedTuple

from homespun.errors import InputError
from homespun.model.architecture import ModelConfig
from homespun.model.rope_config import RopeConfig

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")


class PromptTooLong(InputError):
    """The prompt leaves no room for an answer, in the model's context or in the memory."""


class Context(NamedTuple):
    tokens: float = math.inf  # a longer prompt is refused
    ends_answers: bool = True  # whether the prompt and its answer together must fit too

    def limit(self, tokens: int) -> int:
        """As many of these tokens, of a prompt and its answer, as a sequence may have."""
        return int(min(tokens, self.tokens)) if self.ends_answers else tokens

    def require_room(self, prompt_tokens: int, name: str) -> None:
        if prompt_tokens > self.tokens or self.limit(prompt_tokens + 1) == prompt_tokens:
            raise PromptTooLong(
                f"{name} has {prompt_tokens:,} tokens, which leaves no room for an answer in the model's context of "
                f"{self.tokens:,} tokens. Shorten it, or use a model with a longer context."
            )

    def truncate(self, prompt: list[int], answer_tokens: int) -> list[int]:
        """The end of the prompt, without what must go for the answer. Half of the context is always the prompt's."""
        room = max(self.tokens - answer_tokens, self.tokens / 2) if self.ends_answers else self.tokens
        return prompt[-int(room) :] if len(prompt) > room else prompt


def model_context(config: ModelConfig, trained_seq_len: int = 0) -> Context:
    """`trained_seq_len` is a run's `seq_len`, and 0 for a model that is not a run."""
    if config.library:
        return Context(_library_context(config))
    ropes = [attention.rope for attention in config.attentions if attention.rope]
    stated = min((_scaled_context(config.context, rope) for rope in ropes), default=config.context)
    if trained_seq_len < config.context:
        return Context(stated)
    # The context of such a run, as of any that was pretrained here, is only the length of its rows. Past that its text
    # gets worse by degrees, so an answer may go on for as long as was asked.
    return Context(math.inf if _extrapolates(config) else max(stated, trained_seq_len), ends_answers=False)


def _scaled_context(context: int, rope: RopeConfig) -> int:
    """With these two kinds of scaling, a config.json often keeps the context that the model had before."""
    if rope.scaling and rope.scaling.kind in ("linear", "yarn"):
        return max(context, int(rope.scaling.factor * rope.scaling.original_context))
    return context


def _library_context(config: ModelConfig) -> float:
    assert config.library
    text_config = config.library.text_config
    if not any(text_config.get(key) for key in CONTEXT_KEYS):  # a model without positions, such as Mamba
        return math.inf
    keys = text_config.get("rope_parameters") or {}
    if keys.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return config.context
    original_context = keys.get("original_max_position_embeddings") or config.context
    return max(config.context, int((keys.get("factor") or 1) * original_context))


def _extrapolates(config: ModelConfig) -> bool:
    """Whether attention is made to work on sequences longer than those it was trained on, as with windows or ALiBi."""
    if config.max_window and config.max_window < config.context:
        return True
    pattern = config.pattern
    return bool(pattern and ("window" in pattern.mask or "alibi" in pattern.score or pattern.code))
