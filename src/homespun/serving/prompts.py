"""From what a client sent to the scheduler's requests. All that is wrong with it is found here, before any loading."""

import math
from collections.abc import Sequence
from dataclasses import replace

from homespun.data.formats import Chat
from homespun.data.unusable import UnusableRow
from homespun.inference.context import Context
from homespun.inference.prompter import EncodedPrompt, Prompter
from homespun.inference.sampler import BiasedSampler, Sampler
from homespun.inference.scheduler import Request
from homespun.loading.vocabulary import require_embedded
from homespun.serving.opened_models import OpenedModel
from homespun.serving.refusals import BadPrompt, PromptTooLong

UNTIL_CONTEXT_ENDS = 2**31 - 1  # a Sampler's `max_tokens`, for a request that sets none
MAX_PROMPT_TOKENS = 2**20  # for a model whose context has no end
PIECE_CHARACTERS = 2**16
SPLIT_TOKENS = 64  # at most so many are gained where a text is cut in two

Prompt = Chat | str | Sequence[int]


def served_context(prompter: Prompter) -> Context:
    """`generate` lets some runs answer past their context. Apps ask for far more than they need, so here none may."""
    return prompter.context._replace(ends_answers=True)


def encode(prompter: Prompter, prompt: Prompt, thinking: bool | None, answer_start: str) -> EncodedPrompt:
    """Raises BadPrompt or PromptTooLong."""
    try:
        if isinstance(prompt, Chat):
            text = prompter.render(prompt, thinking, keep_tools=True) + answer_start
            _refuse_huge(prompter, text)
            encoded = prompter.encode_rendered(text, prompt.images)
        elif thinking is not None or answer_start:
            raise ValueError("only a chat has thinking, or an answer to begin")
        elif isinstance(prompt, str):
            _refuse_huge(prompter, prompt)
            # A chat model is sent a text by clients that apply its template themselves.
            encoded = prompter.encode_text(prompt, parse_special_tokens=prompter.chat)
        else:
            encoded = EncodedPrompt(list(prompt), is_chat=False)
            if not encoded.ids:
                raise ValueError("it has no tokens")
            _require_known(encoded.ids, prompter)
        served_context(prompter).require_room(len(encoded.ids), "The prompt")
        require_embedded(encoded.ids, prompter.tokenizer, prompter.config.vocab_size, "it")
    except PromptTooLong:
        raise
    except (UnusableRow, ValueError) as error:
        raise BadPrompt(f"The prompt cannot be used: {str(error).removesuffix('.')}.") from None
    return encoded


def request_for(model: OpenedModel, prompt: EncodedPrompt, sampler: Sampler, top_logprobs: int | None) -> Request:
    prompter = model.prompter
    if isinstance(sampler, BiasedSampler):
        try:
            _require_known(list(sampler.logit_bias), prompter)
        except ValueError as error:
            raise BadPrompt(f"logit_bias cannot be used: {error}.") from None
    if sampler.max_tokens == UNTIL_CONTEXT_ENDS and math.isinf(prompter.context.tokens):
        # Nothing else would end it, as with Mamba or ALiBi. A longer prompt gets a context's worth.
        room = prompter.config.context - len(prompt.ids)
        sampler = replace(sampler, max_tokens=room if room > 0 else prompter.config.context)
    if prompt.is_chat and model.chat_stops:
        sampler = replace(sampler, stop=[*sampler.stop_strings, *model.chat_stops])
    return prompter.request(prompt, sampler, top_logprobs)


def _require_known(ids: Sequence[int], prompter: Prompter) -> None:
    size = min(prompter.tokenizer.size, prompter.config.vocab_size)
    for token in ids:
        if not 0 <= token < size:
            raise ValueError(f"the model's token ids are from 0 to {size - 1}, not {token}")


def _refuse_huge(prompter: Prompter, text: str) -> None:
    """Tokenizing takes a hundred times the memory of the text. So a long one is first counted, a piece at a time."""
    text.encode()  # no tokenizer takes a lone surrogate, and this error says where it is
    if len(text) <= PIECE_CHARACTERS:
        return
    limit = int(min(prompter.context.tokens, MAX_PROMPT_TOKENS))
    tokens = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        tokens += prompter.count_tokens(text[start : start + PIECE_CHARACTERS]) - SPLIT_TOKENS
        if tokens > limit:
            raise PromptTooLong(
                f"The prompt has more than the {limit:,} tokens of the model's context. "
                "Shorten it, or use a model with a longer context."
            )
