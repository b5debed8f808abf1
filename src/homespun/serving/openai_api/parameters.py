"""Every parameter of the two routes that generate. Each is honoured, or refused unless its value asks for nothing."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from homespun.inference.sampler import BiasedSampler
from homespun.serving.openai_api.errors import invalid, unsupported
from homespun.serving.openai_api.messages import ChatMessage
from homespun.serving.openai_api.tools import Tool
from homespun.serving.openai_api.validation import Array, Parameters, only
from homespun.serving.pool import UNTIL_CONTEXT_ENDS

MAX_CHOICES = 128  # of one request, over all its prompts
MAX_STOPS = 32
MAX_STOP_LENGTH = 500
MAX_TOP_LOGPROBS = 20
SEED_RANGE = 2**64

NO_PROMPT_CACHE = "no prompt is kept after its request."
OLD_FUNCTIONS = "it is deprecated. Use `tools` and `tool_choice`."
NO_GRAMMAR = "sampling is not constrained to a format. For JSON, offer a tool and name it in `tool_choice`."


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    """A text or a list of token ids is one prompt."""
    if value is None:
        return [""]
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_token_ids else _as_list(value)


def _check_prompt(prompt: Any) -> Any:
    is_token_ids = isinstance(prompt, list) and prompt and all(type(token) is int and token >= 0 for token in prompt)
    if not (isinstance(prompt, str) or is_token_ids):
        raise ValueError("a prompt should be a text, or a list of one or more token ids")
    return prompt


def _check_token_ids(biases: dict[str, float]) -> dict[str, float]:
    if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in biases):
        raise ValueError("each key should be a token id")
    return biases


Count = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[Array[StopString], Field(max_length=MAX_STOPS), BeforeValidator(_as_list)]
Prompt = Annotated[Any, AfterValidator(_check_prompt)]  # a text, or token ids
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Parameters):
    include_usage: bool = False
    include_obfuscation: Annotated[Any, only(False, because="chunks are never padded.")] = None


class GenerationRequest(Parameters):
    """What the two routes share. The defaults are OpenAI's, and not those of `homespun generate`."""

    model: str
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: StopStrings = Field(default_factory=list)
    seed: Annotated[int, Field(ge=-SEED_RANGE // 2, lt=SEED_RANGE)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Probability = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[str, Bias], AfterValidator(_check_token_ids)] = Field(default_factory=dict)
    user: str = ""  # it says who asks, and changes no answer

    # OpenAI lacks these. They are as in vLLM.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0

    def samplers(self, max_tokens: int | None) -> list[BiasedSampler]:
        """One for each choice of a prompt."""
        keeps_only_likeliest = self.top_p == 0
        return [
            BiasedSampler(
                max_tokens=min(max_tokens or UNTIL_CONTEXT_ENDS, UNTIL_CONTEXT_ENDS),
                seed=self._choice_seed(choice),
                gumbel_max=True,  # the other requests in a batch change the rounding, and must not change the answer
                stop=tuple(self.stop),
                temperature=0.0 if keeps_only_likeliest else self.temperature,
                top_p=1.0 if keeps_only_likeliest else self.top_p,
                top_k=max(self.top_k, 0),
                min_p=self.min_p,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            )
            for choice in range(self.n)
        ]

    def _choice_seed(self, choice: int) -> int | None:
        """No choice repeats another, even of another seed."""
        return None if self.seed is None else self.seed % SEED_RANGE + choice * SEED_RANGE


class ChatRequest(GenerationRequest):
    messages: Annotated[Array[ChatMessage], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Array[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"  # `tool_rules` reads it
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)  # as in vLLM, and in training data

    # These describe the request, and change no answer.
    metadata: dict[str, Any] = Field(default_factory=dict)
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    audio: Annotated[Any, only(because="the models write only text.")] = None
    function_call: Annotated[Any, only("none", because=OLD_FUNCTIONS)] = None
    functions: Annotated[Any, only([], because=OLD_FUNCTIONS)] = None
    modalities: Annotated[Any, only(["text"], because="the models write only text.")] = None
    moderation: Annotated[Any, only(because="there is no moderation model.")] = None
    prediction: Annotated[Any, only(because="there is no speculative decoding.")] = None
    prompt_cache_options: Annotated[Any, only({}, because=NO_PROMPT_CACHE)] = None
    prompt_cache_retention: Annotated[Any, only("in_memory", because=NO_PROMPT_CACHE)] = None
    response_format: Annotated[Any, only({"type": "text"}, because=NO_GRAMMAR)] = None
    service_tier: Annotated[Any, only("auto", "default", because="all requests are served alike.")] = None
    store: Annotated[Any, only(False, because="completions are not stored.")] = None
    verbosity: Annotated[Any, only("medium", because="ask for a length in the messages instead.")] = None
    web_search_options: Annotated[Any, only(because="the server does not search the web.")] = None

    def check(self) -> None:
        """Refuse parameters that contradict each other."""
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs` to be true.")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise invalid("max_tokens", "it differs from `max_completion_tokens`. Give only one of them.")


class CompletionRequest(GenerationRequest):
    prompt: Annotated[Array[Prompt], Field(min_length=1), BeforeValidator(_as_prompts)]
    max_tokens: Count = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Count = 1
    suffix: Annotated[Any, only("", because="a text can only be continued at its end.")] = None

    def check(self) -> None:
        """Refuse parameters that contradict each other, or that cannot be honoured together."""
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"a request may ask for {MAX_CHOICES} choices, over all its prompts.")
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "choices are not ranked. Ask for `n` of them, with `logprobs`.")
        if self.echo and self.logprobs is not None:
            raise unsupported(
                "echo", "with `logprobs` it would score the prompt, and only generated tokens are scored."
            )
