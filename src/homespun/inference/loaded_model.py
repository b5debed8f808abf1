"""What `homespun.load` returns: a model that stays in memory and answers any number of prompts."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from homespun.inference.completion import Completion
from homespun.inference.generator import Generator
from homespun.inference.sampler import Sampler

# A text, or one conversation as a list of messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[dict[str, Any]]
Images = str | Path | Sequence[str | Path]


class SamplingOptions(TypedDict, total=False):
    """The keyword arguments that control sampling. `Sampler` has their defaults and checks their values."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str]


class LoadedModel:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def __repr__(self) -> str:
        return f"LoadedModel(chat={self.chat})"

    @property
    def chat(self) -> bool:
        """Whether a text prompt is answered through the chat template. Otherwise it is continued."""
        return self._generator.chat

    # A string is also a sequence of strings, so the two signatures overlap. The first one that matches counts.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt = "", *, image: Images = (), **sampling: Unpack[SamplingOptions]
    ) -> str: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, image: Images = (), **sampling: Unpack[SamplingOptions]
    ) -> list[str]: ...

    def generate(self, prompt: Any = "", *, image: Images = (), **sampling: Unpack[SamplingOptions]) -> str | list[str]:
        """The generated text for one prompt, or a list of texts for a list of prompts.

        A list of messages is one prompt. The prompts of a list are answered as a batch, each with the same images and
        options. So with a `seed`, each gets the text that it would get alone.
        """
        if _is_one_prompt(prompt):
            return "".join(self.stream(prompt, image=image, **sampling))
        completions = self._complete(list(prompt), image, sampling)
        return [completion.text for completion in completions]

    @overload
    def complete(  # type: ignore[overload-overlap]
        self, prompt: Prompt = "", *, image: Images = (), **sampling: Unpack[SamplingOptions]
    ) -> Completion: ...

    @overload
    def complete(
        self, prompt: Sequence[Prompt], *, image: Images = (), **sampling: Unpack[SamplingOptions]
    ) -> list[Completion]: ...

    def complete(
        self, prompt: Any = "", *, image: Images = (), **sampling: Unpack[SamplingOptions]
    ) -> Completion | list[Completion]:
        """Like `generate`, but each text comes with its tokens, their log-probabilities, and why it ended."""
        if _is_one_prompt(prompt):
            return self._complete([prompt], image, sampling)[0]
        return self._complete(list(prompt), image, sampling)

    def stream(self, prompt: Prompt = "", *, image: Images = (), **sampling: Unpack[SamplingOptions]) -> Iterator[str]:
        """Yield the text for one prompt piece by piece, as it is generated."""
        return self._generator.stream(prompt, Sampler(**sampling), _as_list(image))

    def _complete(self, prompts: list[Prompt], image: Images, sampling: SamplingOptions) -> list[Completion]:
        completions = self._generator.complete(prompts, Sampler(**sampling), _as_list(image))
        return sorted(completions, key=lambda completion: completion.index)


def _as_list(image: Images) -> Sequence[str | Path]:
    return [image] if isinstance(image, str | Path) else image


def _is_one_prompt(prompt: Prompt | Sequence[Prompt]) -> bool:
    return isinstance(prompt, str) or any(isinstance(item, Mapping) for item in prompt)
