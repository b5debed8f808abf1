"""Choosing a job's tokenizer, and for chats a template whose stop token the model can learn."""

import logging
from pathlib import Path

import numpy as np

from homespun.data.chat_template import ChatTemplate, plain_template, with_stop_as_eos
from homespun.data.readers.files import content_key
from homespun.data.readers.rows import ReadOptions
from homespun.data.stored_rows import source_name
from homespun.data.tokenizer import COMMON_EOS_TOKENS, Tokenizer, read_special_tokens
from homespun.data.tokenizer_training import train_bpe
from homespun.errors import InputError
from homespun.loading.pretrained import Pretrained
from homespun.storage.cache import cached
from homespun.training.resolve import JobSpec

log = logging.getLogger(__name__)

MAX_COMPARED_TOKENS = 2048  # every pair of them is compared, so this bounds the time and the memory


def choose_tokenizer(spec: JobSpec, files: list[Path], download_weights: bool) -> Tokenizer:
    """Whether LoRA can learn the template's stop token shows only in the base's weights.

    Without `download_weights`, that check is left out where they are not on this machine yet.
    """
    if spec.parent:
        tokenizer = spec.parent.folder.tokenizer()
    else:
        tokenizer = spec.base.tokenizer if spec.base else _pretraining_tokenizer(spec, files)
    if not spec.data_kind.uses_chat_template or (spec.parent and spec.parent.manifest.chat):
        return tokenizer
    tokenizer = _with_template(tokenizer, spec.config.chat_template)
    stop_id = ChatTemplate(tokenizer, spec.learned_stop_ids).stop_id
    if spec.base and checks_stop_token(spec) and (download_weights or spec.base.has_local_weights):
        untrained = _untrained_tokens(spec.base)
        if stop_id in untrained:
            return _with_trained_stop_token(tokenizer, stop_id, untrained, spec.config.chat_template)
    return with_stop_as_eos(tokenizer, stop_id)


def checks_stop_token(spec: JobSpec) -> bool:
    """LoRA leaves the head frozen, so it cannot teach a token that the base never learned."""
    return spec.data_kind.uses_chat_template and spec.config.method != "full"


def _pretraining_tokenizer(spec: JobSpec, files: list[Path]) -> Tokenizer:
    config = spec.config
    if spec.named_tokenizer:
        size = spec.named_tokenizer.size
        if spec.settings.vocab_size not in (None, size):
            raise InputError(f"vocab_size is {spec.settings.vocab_size}, but tokenizer {config.tokenizer} has {size}.")
        return spec.named_tokenizer
    if spec.data_kind.uses_chat_template:
        raise InputError(
            f"{source_name(files[0])} holds chats, and {config.model} is an untrained preset. "
            "Fine-tune a trained --model, or name a --tokenizer."
        )

    vocab_size = config.vocab_size
    assert vocab_size
    read_options = ReadOptions.of(config)
    special_tokens = read_special_tokens(config.special_tokens)

    def train_into(folder: Path) -> None:
        train_bpe(files, vocab_size, read_options, special_tokens).save(folder)

    tokenizer = Tokenizer.open(
        cached("bpe", (content_key(files), vocab_size, read_options, special_tokens), train_into)
    )
    if tokenizer.size < vocab_size:
        log.info("The data has enough variety for only %d of the %d tokens asked for.", tokenizer.size, vocab_size)
    return tokenizer


def _with_template(tokenizer: Tokenizer, chat_template: str | None) -> Tokenizer:
    if chat_template is None and tokenizer.template:
        return tokenizer
    if chat_template is None or chat_template == "plain":
        return tokenizer.replace(chat_template=plain_template(tokenizer))
    try:
        return tokenizer.replace(chat_template=Path(chat_template).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"chat_template: cannot read {chat_template} ({error}).") from None


def _with_trained_stop_token(
    tokenizer: Tokenizer, stop_id: int, untrained: set[int], chat_template: str | None
) -> Tokenizer:
    """Fall back to the plain template, unless the user chose the one that cannot work."""
    stop_token = tokenizer.decode([stop_id], special=True)
    problem = f"The model has never learned {stop_token}, and LoRA cannot teach it a token"
    candidates = (tokenizer.config["eos_token"], *COMMON_EOS_TOKENS)
    trained = [token for token in candidates if tokenizer.specials.get(token, stop_id) not in untrained]
    if chat_template or not trained:
        raise InputError(f"{problem}. Use --method full, or a --chat-template with another stop token.")
    log.warning("%s, so its chat template is not used.", problem)
    return tokenizer.replace(chat_template=plain_template(tokenizer), eos_token=trained[0])


def _untrained_tokens(base: Pretrained) -> set[int]:
    """Special tokens whose rows in the head are zero or copies of another row, so that no input can single them out."""
    padding_ids = range(base.tokenizer.size, base.model_spec.config.vocab_size)
    ids = np.array([*base.tokenizer.specials.values(), *padding_ids][:MAX_COMPARED_TOKENS])
    rows = base.rows(base.model_spec.head, ids)  # (tokens, width)
    norms = np.linalg.norm(rows, axis=1)
    directions = rows / np.maximum(norms, 1e-12)[:, None]
    cosines = directions @ directions.T  # (tokens, tokens)
    np.fill_diagonal(cosines, -1)  # a row is no copy of itself
    is_untrained = (cosines.max(1) > 0.999) | (norms < 1e-6)
    return set(ids[is_untrained].tolist())
