"""Small tokenizers that are built as each family's is, in real llama.cpp; and the Modelfile for newer templates."""

import json
from itertools import pairwise
from pathlib import Path

import gguf
import pytest
from chat_support import CHATML, chat, write_model
from llama_cpp_support import ids_in_llama_cpp, prompt_from_modelfile, write_family
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

import homespun
from homespun.data.chat_template import ChatTemplate
from homespun.data.formats import Chat
from homespun.loading.sources import open_model

KNOWN_TEXT = (
    "The weaver's  1234567 café, I'LL spin! McWool parseHTMLPage x86_64 path/to/file;\n/usr\n\n\n    if (a != b) {\r\n"
    "\t\treturn 3.14159;  \n }   Привет, мир 漢字 don't   "
)
TEXT = f"{KNOWN_TEXT}\n 🧶 Ωμέγα unseen"  # its end needs single bytes
MARKS = " नमस्ते दुनिया สวัสดี"  # Qwen3.5 keeps combining marks in their words
# The pattern, what Split does with its matches, and `ignore_merges`.
BYTE_LEVEL = {
    "qwen3.5": (QWEN3_5, "isolated", False),
    "smollm3": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+",
        "isolated",
        True,
    ),
    "lfm2.5": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s",
        "isolated",
        False,
    ),
    "phi4-mini": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        "removed",
        False,
    ),
    "tekken": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        "isolated",
        True,
    ),
}
VOCAB_SIZE = 700
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m['role'] }}\n{{ m['content'] }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>assistant\n<|channel>thought\n<channel|>{% endif %}"
)
PHI3_TEMPLATE = (
    "{% for m in messages %}<|{{ m['role'] }}|>\n{{ m['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def use_tokenizer(tokenizer, **config):
    tokenizer.save("base/tokenizer.json")
    Path("base/tokenizer_config.json").write_text(json.dumps(config))


def trained_sentencepiece(specials):
    """A BPE with byte tokens, which is left without a normalizer. As in the published ones, no token spans lines."""
    draft = Tokenizer(models.BPE())
    lines = KNOWN_TEXT.replace(" ", "▁").split("\n")
    draft.train_from_iterator([*lines, "\n\n", "▁▁▁▁"] * 2, trainers.BpeTrainer(vocab_size=160, show_progress=False))
    model = json.loads(draft.to_str())["model"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    merges = [tuple(pair) for pair in model["merges"]]
    return Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))


def export_and_check_chat(text=TEXT):
    messages = [{"role": "system", "content": "Be brief."}, *chat("Who spins?", "The weaver.", text)["messages"]]
    folder = homespun.export("base", "out", format="gguf")
    expected = ChatTemplate(open_model("base").tokenizer).encode_prompt(Chat(messages))
    fields = {name: field.contents() for name, field in gguf.GGUFReader(folder / "model.gguf").fields.items()}
    prompt = prompt_from_modelfile(folder, messages)
    if fields["tokenizer.ggml.model"] == "gemma4":  # llama.cpp adds its BOS, and Ollama does not
        prompt = prompt.removeprefix("<bos>")
    assert ids_in_llama_cpp(folder, prompt) == expected
    return fields


@pytest.mark.parametrize("kind", BYTE_LEVEL)
def test_llama_cpp_splits_text_as_each_family_does(kind):
    pattern, behavior, ignore_merges = BYTE_LEVEL[kind]
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    split = pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained without splitting, it has merges across every boundary, so that a wrong boundary changes the ids.
    tokenizer.pre_tokenizer = to_bytes
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(map("".join, pairwise(KNOWN_TEXT + MARKS)), trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])

    definition = json.loads(tokenizer.to_str())
    vocab = definition["model"]["vocab"]
    vocab["Ġunseen"] = len(vocab)  # no merge gives it, so only `ignore_merges` finds it
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    write_model(vocab_size=VOCAB_SIZE)
    use_tokenizer(tokenizer, eos_token="<|im_end|>", chat_template=CHATML)
    # Under the two rules that split by case, older versions of llama.cpp end a word at a combining mark.
    export_and_check_chat(TEXT if kind in ("phi4-mini", "tekken") else TEXT + MARKS)


@pytest.mark.parametrize(
    ("family", "adds_bos", "kind"),
    [("gemma3", True, "llama"), ("gemma4-unified", True, "gemma4"), ("gemma4-unified", False, "gemma4")],
)
def test_llama_cpp_tokenizes_as_gemma_does(family, adds_bos, kind):
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    tokenizer = trained_sentencepiece(specials)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁")])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    write_family(family, vocab_size=VOCAB_SIZE, bos_token_id=2, eos_token_id=[1, 5])
    use_tokenizer(tokenizer, bos_token="<bos>", eos_token="<eos>", chat_template=GEMMA_TEMPLATE)

    fields = export_and_check_chat()
    assert fields["tokenizer.ggml.model"] == kind
    assert fields["tokenizer.ggml.add_bos_token"] == (kind == "llama")  # Ollama would give Gemma 4 a second BOS
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (1, 5)
    assert 'PARAMETER stop "<turn|>"' in Path("out/Modelfile").read_text()
    # Only a normal token is printed with spaces in place of ▁.
    assert fields["tokenizer.ggml.token_type"][tokenizer.token_to_id("▁▁")] == gguf.TokenType.NORMAL


@pytest.mark.parametrize("strips", [True, False])
def test_special_tokens_swallow_whitespace_only_where_the_tokenizer_says_so(strips, caplog):
    tokenizer = trained_sentencepiece(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    markers = ["</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens([AddedToken(text, rstrip=strips, normalized=False) for text in markers])
    write_model(vocab_size=VOCAB_SIZE)
    use_tokenizer(tokenizer, eos_token="<|end|>", chat_template=PHI3_TEMPLATE)
    if not strips:  # llama.cpp goes by the name, which here would mislead it
        Path("base").rename("my-Phi-3")
        Path("base").symlink_to("my-Phi-3")
    export_and_check_chat()
    assert "differ from training" not in caplog.text


def test_whitespace_that_llama_cpp_would_keep_is_named(caplog):
    write_model()
    definition = json.loads(Path("base/tokenizer.json").read_text())
    for token in definition["added_tokens"]:
        token["rstrip"] = token["content"] == "<|im_end|>"
    Path("base/tokenizer.json").write_text(json.dumps(definition))
    homespun.export("base", "out", format="gguf")
    assert "drops whitespace beside <|im_end|>" in caplog.text
