"""Training a byte-level BPE tokenizer, which can encode any text."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as HfTokenizer

from homespun.data.readers.documents import read_documents
from homespun.data.readers.files import file_versions, require_unchanged
from homespun.data.readers.rows import ReadOptions, RowStats
from homespun.data.stored_rows import source_name
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError

log = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"  # serves as BOS, EOS and padding, unless the user names special tokens

# Qwen2's pre-tokenizer pattern, which llama.cpp knows as `qwen2`. A GGUF file can only name a pattern, not hold one.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The tokenizer learns from a sample of the text, sized by its vocabulary. A larger sample changes few merges.
SAMPLE_CHARACTERS_PER_TOKEN = 4096
MIN_SAMPLE_CHARACTERS = 8192 * SAMPLE_CHARACTERS_PER_TOKEN


def train_bpe(
    files: Sequence[Path], vocab_size: int, read_options: ReadOptions, specials: Mapping[str, str]
) -> Tokenizer:
    """`specials` are special tokens by role. The result is smaller than `vocab_size` if the text has little variety."""
    versions = file_versions(files)
    # Reading everything once to count it also finds bad rows before the slow part.
    characters = sum(len(piece) for piece in _read_pieces(files, read_options))
    if characters == 0:
        other_files = " or the other files" if len(files) > 1 else ""
        raise InputError(f"There is no text in {source_name(files[0])}{other_files}.")
    log.info("Training a tokenizer of %s tokens", f"{vocab_size:,}")
    sample_characters = max(SAMPLE_CHARACTERS_PER_TOKEN * vocab_size, MIN_SAMPLE_CHARACTERS)
    sample = _sample_evenly(_read_pieces(files, read_options), share=sample_characters / characters)
    tokenizer = _train(sample, vocab_size, specials)
    require_unchanged(versions)
    return tokenizer


def byte_tokenizer(specials: Mapping[str, str] | None = None) -> Tokenizer:
    """A BPE without merges: the 256 bytes and the special tokens."""
    return _train(iter(()), vocab_size=256 + 1, specials=specials or {})


def _read_pieces(files: Sequence[Path], read_options: ReadOptions) -> Iterator[str]:
    for document in read_documents(files, read_options, RowStats(read_options.skip_bad_rows)):
        yield from document


def _sample_evenly(pieces: Iterator[str], share: float) -> Iterator[str]:
    """Take a piece whenever the characters taken so far are no more than `share` of those seen."""
    seen = 0
    taken = 0
    for piece in pieces:
        if taken <= seen * share:
            taken += len(piece)
            yield piece
        seen += len(piece)


def _train(pieces: Iterator[str], vocab_size: int, specials: Mapping[str, str]) -> Tokenizer:
    backend: Any = HfTokenizer(models.BPE())
    split_words = pre_tokenizers.Split(Regex(SPLIT), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split_words, to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(specials.values()) or [END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(pieces, trainer)

    # transformers would otherwise remove spaces before punctuation when it decodes.
    tokenizer = Tokenizer(backend.to_str(), {"clean_up_tokenization_spaces": False})
    if specials:
        return tokenizer.with_specials(specials)
    return tokenizer.replace(bos_token=END_OF_TEXT, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT)
