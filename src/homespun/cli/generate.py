"""`homespun generate`."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import homespun
from homespun.cli.flags import (
    ONE_OR_MORE,
    Checkpoint,
    Device,
    Json,
    MemoryLimit,
    Offload,
    Precision,
    Run,
    TrustRemoteCode,
)
from homespun.display.terminal import print_json, print_notice, print_result

if TYPE_CHECKING:
    from homespun.inference.loaded_model import LoadedModel

# A stop string may hold anything, so it is neither split at commas nor read as JSON.
STOP_STRINGS = Parameter(consume_multiple=(1, None), negative=(), json_list=False)
JSON_FIELDS = ("text", "prompt_tokens", "completion_tokens", "finish_reason")


def generate(
    *,
    run: Run,
    prompt: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    image: Annotated[list[str] | None, ONE_OR_MORE] = None,
    system: str | None = None,
    chat: bool | None = None,
    thinking: bool | None = None,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, STOP_STRINGS] = None,
    checkpoint: Checkpoint = "last",
    device: Device = "auto",
    precision: Precision = "auto",
    memory_limit: MemoryLimit = None,
    offload: Offload = "auto",
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Continue a prompt, or chat with a model.

    Args:
        prompt: A text to continue, or a message to answer. Without it, a chat model starts an interactive chat.
        image: Image files for a vision model. They go where the prompt says <image>, or else before it.
        system: The system prompt of a chat.
        chat: Whether to apply the chat template. The default follows how the model was trained.
        thinking: Whether a reasoning model thinks before it answers. The default is its chat template's.
        max_tokens: Stop after generating this many tokens.
        temperature: The sampling temperature. 0 is greedy decoding, which always takes the most likely token.
        top_p: Nucleus sampling: keep the most likely tokens, up to this total probability.
        top_k: Keep only this many of the most likely tokens. 0 keeps all.
        min_p: Keep only the tokens that have at least this fraction of the top token's probability.
        repetition_penalty: A value above 1 makes the tokens that have already appeared less likely.
        seed: The random seed, which makes sampling repeatable.
        stop: End the text before the first of these strings. In bash or zsh, $'\\n' is a line break.
    """
    from homespun.inference.sampler import Sampler  # importing NumPy would slow down `generate --help`

    # Building the sampler first refuses a bad option before the model is loaded.
    sampler = Sampler(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or (),
    )
    sampling = asdict(sampler)
    images = image or []
    model = homespun.load(
        run,
        system=system,
        chat=chat,
        thinking=thinking,
        checkpoint=checkpoint,
        device=device,
        precision=precision,
        memory_limit=memory_limit,
        offload=offload,
        trust_remote_code=trust_remote_code,
        images=bool(images),
    )
    if json:
        completion = model.complete(prompt or "", image=images, **sampling)
        print_json({name: getattr(completion, name) for name in JSON_FIELDS})
    elif prompt is None and model.chat:
        _chat(model, images, sampling)
    else:
        _print_as_it_comes(model.stream(prompt or "", image=images, **sampling))


def _chat(model: LoadedModel, images: Sequence[str], sampling: dict[str, Any]) -> None:
    """Answer each line of standard input. Only the answers go to standard output, so they can be piped."""
    print_notice("Type a message and press Enter. Ctrl-D ends the chat.\n> ", end="")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a bad byte is refused as it is in --prompt
    messages = []
    for line in sys.stdin:
        if line.strip():
            messages.append({"role": "user", "content": line.rstrip("\r\n")})
            answer = _print_as_it_comes(model.stream(messages, image=images, **sampling))
            messages.append({"role": "assistant", "content": answer})
        print_notice("> ", end="")
    print_notice()


def _print_as_it_comes(pieces: Iterable[str]) -> str:
    """Returns the whole text."""
    text = ""
    for piece in pieces:
        print_result(piece, end="")
        text += piece
    print_result()
    return text
