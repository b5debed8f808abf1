"""A tokenizer in GGUF's terms: its vocabulary, its merges or scores, and the tokens that begin and end a text."""

import contextlib
import json
import logging
import re
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from gguf import GGUFWriter, TokenType

from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.data.tokenizer import Tokenizer
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.exporters.gguf_pre_tokenizers import TokenizerJson, pre_tokenizer_name
from homespun.loading.pretrained import Pretrained

log = logging.getLogger(__name__)

SPACE = "▁"  # as SentencePiece spells it
# llama.cpp's parser of Gemma 4's answers looks for these in the text, from which it drops control tokens.
GEMMA4_MARKUP = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)
# A file has no flag for tokens that swallow the whitespace after them. llama.cpp makes all special tokens but these do
# so if the model's name holds `phi-3` or `phi3`, and it then fails unless the vocabulary has these and `</s>`.
PHI3_PLAIN_TOKENS = {"<unk>", "<s>", "<|endoftext|>"}


class Prompt(NamedTuple):
    text: str
    ids: list[int]  # as in training


def add_tokenizer(writer: GGUFWriter, model: Pretrained) -> str:
    """Returns the text of the BOS that Ollama will put before every prompt, or nothing if it puts none."""
    definition = json.loads(model.tokenizer.definition)
    vocab_size = model.model_spec.config.vocab_size
    if model.tokenizer.size > vocab_size:
        log.warning(
            "The GGUF file leaves out the tokens that the model's embedding has no row for: %r (%d in all).",
            model.tokenizer.backend.id_to_token(model.tokenizer.size - 1),
            model.tokenizer.size - vocab_size,
        )
    prompts = _sample_prompts(model)
    bos_id = _bos_id(model)
    begins_with_bos = prompts[0].ids[0] == bos_id  # in a chat the template alone decides that
    adds_bos = begins_with_bos and bool(model.tokenizer.bos_ids)
    if not _is_sentencepiece(definition):
        _add_byte_level_bpe(writer, definition, vocab_size)
    elif writer.arch == "gemma4" and begins_with_bos and _is_like_gemma4(model.tokenizer, definition):
        _add_gemma4_bpe(writer, definition, vocab_size)
        # llama.cpp adds a BOS for this kind whatever the file says. Ollama obeys the file, and writes one in a chat.
        adds_bos = not model.chat
    else:
        _add_sentencepiece(writer, definition, vocab_size)
        writer.add_add_space_prefix(_choose_space_prefix(model.tokenizer, prompts))
    _warn_of_stripping(model.tokenizer, prompts)
    writer.add_bos_token_id(bos_id)
    writer.add_add_bos_token(adds_bos)
    _add_stops(writer, model)
    if model.chat and model.tokenizer.template:
        writer.add_chat_template(model.tokenizer.template)
    return model.tokenizer.decode([bos_id], special=True) if adds_bos else ""


def model_name(model: Pretrained) -> str:
    """The name in the file. It holds `phi3` exactly if the tokenizer needs that: see PHI3_PLAIN_TOKENS."""
    name = model.path.name if Path(model.name).is_absolute() else model.name
    name_without_phi3 = re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    if not _strips_like_phi3(model.tokenizer):
        return name_without_phi3
    return f"{name} (phi3)" if name == name_without_phi3 else name


def _strips_like_phi3(tokenizer: Tokenizer) -> bool:
    added = tokenizer.backend.get_added_tokens_decoder().values()
    stripping = {token.content for token in added if token.rstrip}
    return "</s>" in stripping and {token.content for token in added} - stripping == PHI3_PLAIN_TOKENS


def _warn_of_stripping(tokenizer: Tokenizer, prompts: list[Prompt]) -> None:
    if _strips_like_phi3(tokenizer):
        return
    for token in tokenizer.backend.get_added_tokens_decoder().values():
        content = re.escape(token.content)
        for strips, pattern in ((token.lstrip, rf"\s{content}"), (token.rstrip, rf"{content}\s")):
            if strips and any(re.search(pattern, prompt.text) for prompt in prompts):
                log.warning(
                    "The tokenizer drops whitespace beside %s and llama.cpp keeps it, so a few tokens of a prompt "
                    "will differ from training. --format hf is exact.",
                    token.content,
                )
                return


def _sample_prompts(model: Pretrained) -> list[Prompt]:
    """Prompts like those that the model will be served: a text, or else a chat of one turn and one of two."""
    tokenizer = model.tokenizer
    prompts = []
    if model.chat:
        template = ChatTemplate(tokenizer)
        for roles in (["user"], ["user", "assistant", "user"]):
            chat = Chat([{"role": role, "content": "Some words"} for role in roles])
            with contextlib.suppress(UnusableRow):
                prompts.append(Prompt(template.render_prompt(chat), template.encode_prompt(chat)))
    bos = tokenizer.decode(tokenizer.bos_ids, special=True)
    return prompts or [Prompt(f"{bos}Some words", tokenizer.bos_ids + tokenizer.encode("Some words"))]


def _choose_space_prefix(tokenizer: Tokenizer, prompts: list[Prompt]) -> bool:
    """llama.cpp puts a space before every stretch of text between special tokens, or before none.

    A tokenizer may put one before the first stretch only, so the choice that gives the ids of training is tried out.
    """

    def agreement(space_prefix: bool) -> float:
        theirs = [token for prompt in prompts for token in _llama_cpp_ids(tokenizer, prompt.text, space_prefix)]
        ours = [token for prompt in prompts for token in prompt.ids]
        return SequenceMatcher(a=theirs, b=ours, autojunk=False).ratio()

    best = max((False, True), key=agreement)
    if agreement(best) < 1:
        log.warning(
            "llama.cpp cannot put spaces around this chat template's special tokens as the tokenizer does, so a few "
            "tokens of a prompt will differ from training. --format hf is exact."
        )
    return best


def _llama_cpp_ids(tokenizer: Tokenizer, text: str, space_prefix: bool) -> list[int]:
    added = {token.content: token_id for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()}
    added |= tokenizer.specials
    pattern = "|".join(re.escape(token) for token in sorted(added, key=len, reverse=True))
    strips = _strips_like_phi3(tokenizer)
    ids = []
    strips_next = False
    for stretch in re.split(f"({pattern})", text):
        if strips_next:
            stretch = stretch.lstrip()
        strips_next = strips and stretch in added and stretch not in PHI3_PLAIN_TOKENS
        if stretch in added:
            ids.append(added[stretch])
        elif stretch:
            ids += tokenizer.encode_continuations([f" {stretch}" if space_prefix else stretch])[0]
    return ids


def _is_sentencepiece(definition: TokenizerJson) -> bool:
    return definition["model"]["type"] == "BPE" and bool(definition["model"].get("byte_fallback"))


def _add_byte_level_bpe(writer: GGUFWriter, definition: TokenizerJson, vocab_size: int) -> None:
    pre_tokenizer = pre_tokenizer_name(definition)
    if pre_tokenizer is None:
        raise InputError(
            "This tokenizer splits or normalizes text in a way that llama.cpp does not know, so a GGUF file would "
            "tokenize differently. Use --format hf. A tokenizer from `homespun tokenizer` always converts."
        )
    tokens, token_types = _vocabulary(definition, vocab_size)
    merges = [" ".join(pair) for pair in _merges(definition)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges(merges or ["Ā Ā"])  # llama.cpp needs at least one, and this joins two zero bytes


def _is_like_gemma4(tokenizer: Tokenizer, definition: TokenizerJson) -> bool:
    """llama.cpp's `gemma4` tokenizer adds no space, and never merges a newline with anything but newlines."""
    merged = ["".join(pair) for pair in _merges(definition)]
    crosses_lines = any("\n" in token and token.strip("\n") for token in merged)
    return bool(merged) and not crosses_lines and not tokenizer.adds_space


def _add_gemma4_bpe(writer: GGUFWriter, definition: TokenizerJson, vocab_size: int) -> None:
    """SentencePiece's spelling and byte tokens, with merges in place of scores."""
    tokens, token_types = _vocabulary(definition, vocab_size)
    for token_id, token in enumerate(tokens):
        if token in GEMMA4_MARKUP:
            token_types[token_id] = TokenType.USER_DEFINED
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) for pair in _merges(definition)])
    writer.add_add_space_prefix(False)


def _add_sentencepiece(writer: GGUFWriter, definition: TokenizerJson, vocab_size: int) -> None:
    tokens, token_types = _vocabulary(definition, vocab_size)
    # SentencePiece has no merges. It joins the pair with the highest score first, so early merges score highest.
    merges = _merges(definition)
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])


def _bos_id(model: Pretrained) -> int:
    """llama.cpp gives this token to the template as `bos_token`, even where the tokenizer itself adds none."""
    tokenizer = model.tokenizer
    if tokenizer.bos_ids:
        return tokenizer.bos_ids[0]
    named_id = tokenizer.backend.token_to_id(tokenizer.config.get("bos_token") or "")
    if named_id is not None and named_id < model.model_spec.config.vocab_size:
        return int(named_id)
    return tokenizer.eos_id


def _add_stops(writer: GGUFWriter, model: Pretrained) -> None:
    tokenizer = model.tokenizer
    writer.add_eos_token_id(tokenizer.eos_id)
    # GGUF has room for two more stop tokens, which it calls the end of a turn and the end of a message.
    other_stops = sorted(model.stops - {tokenizer.eos_id})
    if len(other_stops) >= 1:
        writer.add_eot_token_id(other_stops[0])
    if len(other_stops) >= 2:
        writer.add_eom_token_id(other_stops[1])
    if len(other_stops) >= 3:
        log.warning(
            "A GGUF file has room for three stop tokens, so llama.cpp may not stop at %s. The Modelfile has them all.",
            " or ".join(tokenizer.decode([stop], special=True) for stop in other_stops[2:]),
        )


def _vocabulary(definition: TokenizerJson, vocab_size: int) -> tuple[list[str], list[TokenType]]:
    """The text and the type of each row of the embedding, which may have more or fewer rows than there are tokens."""
    tokens = {token_id: f"[PAD{token_id}]" for token_id in range(vocab_size)}
    token_types = dict.fromkeys(range(vocab_size), TokenType.UNUSED)
    has_byte_tokens = _is_sentencepiece(definition)
    for token, token_id in definition["model"]["vocab"].items():
        is_byte = has_byte_tokens and re.fullmatch("<0x..>", token) is not None
        tokens[token_id] = token
        token_types[token_id] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in definition["added_tokens"]:
        # Gemma lists its runs of spaces as added tokens too. llama.cpp would print a user-defined one as it is spelt.
        is_spaces = has_byte_tokens and not added["special"] and not added["content"].strip(SPACE)
        if is_spaces and added["content"] in definition["model"]["vocab"]:
            continue
        tokens[added["id"]] = added["content"]
        token_types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return [tokens[row] for row in range(vocab_size)], [token_types[row] for row in range(vocab_size)]


def _merges(definition: TokenizerJson) -> list[list[str]]:
    """As pairs. Older files write each as one string with a space in it."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in definition["model"]["merges"]]
